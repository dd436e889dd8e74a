"""The general path: a Gymnasium environment in each slot."""

import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from covey import usercode
from covey.control import spaces
from covey.control.slots import Description, Ids, Outcome, Pulse, Rewards

Env = gymnasium.Env[Any, Any]

# Without some limit, one policy that never reaches the goal would hold up the run for ever.
FALLBACK_LIMIT = 10_000


def _seed_globals(seed: int | None) -> None:
    """For environments that ignore `np_random`. This process is theirs alone, so nothing else is upset."""
    random.seed(seed)
    np.random.seed(seed)


class GymSlots:
    def __init__(self, first: Env, make: Callable[[], Env], limit: int | None, pulse: Pulse) -> None:
        """`limit` is a time limit to add to the environment's own."""
        unlimited = limit is None and not (first.spec and first.spec.max_episode_steps)
        self._limit = FALLBACK_LIMIT if unlimited else limit
        self._envs, self._make, self._pulse = {0: first}, make, pulse
        self._elapsed: dict[int, int] = {}
        self._earned: list[tuple[Ids, NDArray[np.float64]]] = []
        self.description = Description(
            spaces.observation_space(first.observation_space),
            spaces.action_space(first.action_space),
            imposed_limit=FALLBACK_LIMIT if unlimited else None,
        )
        self._features = self.description.observations.features
        self._dtype = np.uint8 if self.description.observations.pixels else None

    def reset(self, ids: Ids, seeds: NDArray[np.int64]) -> Outcome:
        outcome = Outcome.blank(len(ids), self._features, self._dtype)
        for row, (slot, seed) in enumerate(zip(ids.tolist(), seeds.tolist(), strict=True)):
            self._pulse(slot)
            self._elapsed[slot] = 0
            try:
                if slot not in self._envs:
                    _seed_globals(None)  # or every worker's copy would pick the same "random" port
                    self._envs[slot] = self._make()
                    self._pulse(slot)
                _seed_globals(seed)
                result = self._envs[slot].reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise TypeError("reset must return (observation, info), as Gymnasium's API has it")
                outcome.features[row] = self.description.observations.flatten(result[0])
            except Exception as error:
                self._fail(outcome, row, slot, error)
        return outcome

    def step(self, ids: Ids, actions: NDArray[Any]) -> Outcome:
        outcome = Outcome.blank(len(ids), self._features, self._dtype)
        features, terminated, truncated, _ = outcome
        reward = np.zeros(len(ids))
        self._earned.append((ids, reward))
        flatten = self.description.observations.flatten
        plain = actions.tolist() if self.description.actions.kind == "Discrete" else None
        for row, slot in enumerate(ids.tolist()):
            self._pulse(slot)
            self._elapsed[slot] += 1
            try:
                result = self._envs[slot].step(plain[row] if plain else actions[row, ...])
                if len(result) != 5 or result[1] is None:
                    raise TypeError("step must return (observation, reward, terminated, truncated, info)")
                features[row] = flatten(result[0])
                reward[row : row + 1] = result[1]  # through a slice, which takes an array of one as well
                if result[2]:
                    terminated[row] = True
                if result[3] or self._elapsed[slot] == self._limit:
                    truncated[row] = True
            except Exception as error:
                self._fail(outcome, row, slot, error)
        return outcome

    def rewards(self) -> Rewards:
        ids, reward = map(np.concatenate, zip(*self._earned, strict=True))
        self._earned.clear()
        return Rewards(ids, reward, np.zeros((0, len(ids))))

    def environment(self, slot: int) -> Env:
        return self._envs[slot]

    def close(self) -> None:
        for slot in list(self._envs):
            self._pulse(slot)
            self._discard(slot)

    def _fail(self, outcome: Outcome, row: int, slot: int, error: Exception) -> None:
        outcome.terminated[row] = True
        outcome.errors[slot] = f"raised {usercode.describe(error)}"
        self._discard(slot)  # its state is anyone's guess now

    def _discard(self, slot: int) -> None:
        with suppress(Exception):
            self._envs.pop(slot).close()
