"""A policy, with everything that it needs to act: spaces, normaliser, network and action scaling.

On the host a policy runs in NumPy, because a population's matrix products are so small that a jitted call
costs more to dispatch than it saves.
"""

from __future__ import annotations

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self

import numpy as np
import tomli_w
from numpy.typing import ArrayLike, NDArray
from pydantic import BeforeValidator
from safetensors.numpy import load

from covey.control.envs.batched import Deployment
from covey.control.envs.layout import Layout, joined
from covey.control.envs.spaces import Space
from covey.control.policy.conv import Conv, Filters, default_filters
from covey.control.policy.custom import CustomNetwork, NetworkCode
from covey.control.policy.distributions import ActionNoise, Exploration
from covey.control.policy.heads import Head, make_head
from covey.control.policy.mlp import Activation, Mlp
from covey.control.policy.network import A, Carry, Forward, Layers, Network
from covey.control.policy.normalizer import Moments
from covey.control.policy.recurrent import Recurrent
from covey.errors import UsageError
from covey.reference import Reference
from covey.system import files
from covey.system.files import Record, read_record

# If a feature's mean is this many standard deviations from zero, float32 rounds the feature by 1/250 of one.
FAR = 2.0**16
# A model whose file has no "still" array was trained to read any feature with a smaller deviation as 0.
_LEGACY_MIN_STD = 1e-7

# Arrays that a network needs and training does not change: a "reference" batch, or a traced "graph".
Frozen = Mapping[str, NDArray[Any]]
_FROZEN = "frozen."


Standardizer = tuple[ArrayLike, ArrayLike]  # what to subtract from the features, and then multiply them by


class Params(NamedTuple):
    """The part of a policy that training changes. Compiled code builds one from its own arguments."""

    layers: Layers
    standardizer: Standardizer
    forward: Forward  # applies the layers


class PolicyStep(NamedTuple, Generic[A]):
    """The result of `Policy.step`, with one row for each episode."""

    action: A  # in the form that the environment takes
    carry: Carry[A]
    sample: A  # the same action in a learner's units, which is what RL records


class Architecture(Record):
    """The contents of model.json: the two spaces, and the recipe's model settings."""

    observations: Space
    actions: Space
    hidden: tuple[int, ...]
    activation: Activation
    bias: bool
    squash: bool
    bins: int
    normalize: bool
    std_floor: float
    obs_clip: float
    network: str = "mlp"
    skip: bool = False
    output_clip: float = 0.0  # a bound on an MLP's outputs, which only an imported policy has
    memory: int = 0
    history: int = 1  # this and the next two are as in `Layout`
    privileged: int = 0
    mask: int = 0
    deployment: Deployment = Deployment()
    conv: Filters | None = None
    reference: int = 128
    double: bool = False  # whether the environment declares observations that float32 cannot hold
    # The arguments are stored as TOML, which is hashable and keeps every value that a recipe can hold.
    args: Annotated[str, BeforeValidator(lambda x: tomli_w.dumps(x) if isinstance(x, dict) else x)] = ""

    @classmethod
    def of(cls, observations: Space, actions: Space, **settings: Any) -> Self:
        """Build an architecture from a recipe's model settings, choosing any "auto" from the observations."""
        if settings["network"] == "auto":
            settings["network"] = "conv" if observations.pixels or settings["conv"] else "mlp"
        if settings["network"] == "conv":
            if not observations.image:
                raise UsageError(
                    f"Convolutions need a Box of 2 to 4 dimensions, and the observations are {observations}. "
                    "Leave model.network and model.conv out, or wrap the environment to give only its image."
                )
            settings |= {"conv": settings["conv"] or default_filters(observations.image), "normalize": False}
        if settings.get("memory") and settings["network"] != "mlp":
            raise UsageError(
                f'model.memory is for an MLP, and this policy\'s network is "{settings["network"]}". Give it '
                'recent observations with model.history = 4, or set model.network = "mlp".'
            )
        return cls(observations=observations, actions=actions, **settings)

    @property
    def layout(self) -> Layout:
        return Layout(self.observations, self.history, self.privileged, self.mask)

    @property
    def state_size(self) -> int:
        """The size of the state that `act_with_state` and an export pass from one step to the next.

        With a history, that state starts with a 1 once the episode has begun, and the earlier observations
        follow. The memory comes last.
        """
        earlier = (self.history - 1) * self.observations.features
        return bool(earlier) + earlier + self.memory

    def head(self) -> Head:
        return make_head(self.actions, self.squash, self.bins)

    def code(self) -> NetworkCode | None:
        """Return the user's network class, if the policy has one. Its file is not imported yet."""
        if not Reference.parse(self.network):
            return None
        return NetworkCode(self.network, self.layout.inputs, self.head().outputs, tomllib.loads(self.args))

    def make_network(self, frozen: Frozen) -> Network:
        if code := self.code():
            return CustomNetwork(code, frozen["graph"].tobytes())
        widths = [*self.hidden, self.head().outputs]
        if self.conv and (image := self.layout.image):
            return Conv(image, self.conv, widths, self.activation, self.bias, frozen.get("reference"))
        inputs = self.layout.inputs + self.memory
        mlp = Mlp([inputs, *widths], self.activation, self.bias, self.skip, self.output_clip)
        return Recurrent(self.layout.inputs, self.memory, mlp) if self.memory else mlp


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained control model, as `covey.load` returns it. A policy is immutable."""

    kind: ClassVar[str] = "policy"

    architecture: Architecture
    weights: NDArray[np.float32]  # flat, in the order that the network gives them
    moments: Moments
    frozen: Frozen = field(default_factory=dict)

    @classmethod
    def new(cls, architecture: Architecture, rng: np.random.Generator, **frozen: NDArray[Any]) -> Self:
        weights = architecture.make_network(frozen).init(rng)
        moments = Moments.empty(architecture.layout.features, architecture.double)
        return cls(architecture, weights, moments, frozen)

    def trained(self, weights: NDArray[np.float32], moments: Moments) -> Self:
        """Return this policy with new weights and moments, reusing the cached values that still hold."""
        policy = type(self)(self.architecture, weights, moments, self.frozen)
        normalizer = ("standardizer", "distance") if moments is self.moments else ()
        for name in ("head", "network", "layout", *normalizer):
            vars(policy)[name] = getattr(self, name)
        return policy

    def act(self, observation: Any, *, mask: Any = None) -> Any:
        """Choose an action, without exploration.

        Args:
            observation: An observation as the environment gives it, or a batch of them as one array.
            mask: The environment's action mask, if the policy was trained with one.

        Returns:
            An action that the environment accepts, or a batch of them.

        >>> import covey
        >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
        >>> policy = covey.load(covey.train(recipe, progress=False))
        >>> policy.act([0.0, 0.1, 0.0, -0.1]) in (0, 1)
        True
        """
        if self.architecture.state_size:
            raise UsageError(
                "This policy remembers its episode, so it needs its state. Start each episode with "
                "state = None, and call: action, state = policy.act_with_state(observation, state)"
            )
        return self.act_with_state(observation, mask=mask)[0]

    def act_with_state(self, observation: Any, state: Any = None, *, mask: Any = None) -> tuple[Any, Any]:
        """Do as `act`, for a policy with `model.memory` or `model.history`, and also return its next state.

        Args:
            observation: As for `act`.
            state: What the previous call returned. None, or a row of zeros, starts a new episode.
            mask: As for `act`.
        """
        architecture, space = self.architecture, self.architecture.observations
        try:
            batched = not space.children and np.ndim(observation) == len(space.shape) + 1
            batched = batched and np.shape(observation)[1:] == space.shape
            latest = np.stack([space.flatten(one) for one in (observation if batched else [observation])])
            latest = latest.astype(np.float64)
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(f"This policy takes observations of {space}. Here: {error!r}") from None
        n, layout, size = len(latest), self.layout, architecture.state_size
        state = np.zeros((n, size)) if state is None else _rows("state", state, n, size)
        kept, memory = np.hsplit(state, [size - architecture.memory])
        earlier = (
            np.where(kept[:, :1], kept[:, 1:], np.tile(latest, layout.history - 1)) if kept.size else kept
        )
        allowed = _rows("mask", mask, n, layout.mask) != 0 if layout.mask else np.ones((n, 0))
        if layout.mask and not allowed.any(axis=1).all():
            raise UsageError("The mask allows no action. Allow at least one.")
        features = np.hstack([earlier, latest, np.zeros((n, layout.privileged)), allowed])
        carry: Carry[NDArray[Any]] = (memory.astype(np.float32),) if architecture.memory else ()
        action, carry, _ = self.step(self.own_params, carry, features)
        state = np.hstack([np.ones_like(kept[:, :1]), features[:, space.features : layout.inputs], *carry])
        if batched:
            return action, state
        return action[0].item() if architecture.actions.kind == "Discrete" else action[0, ...], state[0]

    def step(
        self,
        params: Params,
        carry: Carry[A],
        observation: A,
        exploration: tuple[Exploration, ActionNoise] | None = None,
    ) -> PolicyStep[A]:
        """Act for one step in a batch of episodes, in NumPy or JAX. Every rollout acts through this method.

        Args:
            params: One set of weights that all the episodes share, or one set for each episode.
            carry: The result of `initial_carry`, or the carry from the previous step.
            observation: Flat features that have not been standardised, of shape [episodes, features].
            exploration: The distribution from which RL samples the actions, and the noise for this step.
        """
        x = self.standardized(observation, params.standardizer)
        if inputs := self._inputs:
            outputs, hidden, carry = params.forward(params.layers, carry, x[:, inputs])
            outputs = self.layout.masked(outputs, observation)
        else:
            outputs, hidden, carry = params.forward(params.layers, carry, x)
        head = self.head
        if exploration is None:
            sample = choice = head.choose(outputs)
        else:
            distribution, noise = exploration
            sample, choice = distribution.draw(head, outputs, hidden, noise)
        return PolicyStep(head.emit(choice), carry, sample)

    def params(self, weights: ArrayLike, standardizer: Standardizer | None = None) -> Params:
        """Prepare `weights` [sets, size] for `step`. The standardizer defaults to this policy's."""
        return Params(self.network.layers(weights), standardizer or self.standardizer, self.network.step)

    def initial_carry(self, episodes: int) -> Carry[Any]:
        """Return the carry with which this many episodes start. It is empty if the network has no memory."""
        return self.network.initial_carry(episodes)

    def reset_carry(self, carry: Carry[NDArray[Any]], starting: NDArray[np.bool_]) -> Carry[NDArray[Any]]:
        """Return `carry` with the initial carry in the rows where a new episode is `starting`."""
        pairs = zip(self.initial_carry(len(starting)), carry, strict=True)
        return tuple(np.where(starting.reshape(-1, *[1] * (old.ndim - 1)), new, old) for new, old in pairs)

    def standardized(self, features: Any, standardizer: Standardizer) -> Any:
        """Standardise and clip features, in NumPy or JAX.

        The standardizer is an argument so that compiled code does not freeze it as a constant.
        """
        architecture = self.architecture
        x: Any
        if not architecture.normalize:
            return features.astype(np.float32)
        if self.distance > FAR and isinstance(features, np.ndarray):
            x = (features - self.offset).astype(np.float32)
        else:
            x = features.astype(np.float32)
            x -= standardizer[0]
        x *= standardizer[1]
        if limit := architecture.obs_clip:
            xp = x.__array_namespace__()
            x = xp.minimum(xp.maximum(x, -limit), limit)
        return x

    @cached_property
    def standardizer(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The offset to subtract from the features and the scale to apply. One-hot features stay 0 or 1."""
        scale = 1 / np.maximum(self.moments.divisor(), self.architecture.std_floor)
        scale[self.layout.categorical()] = 1
        return self.offset.astype(np.float32), scale.astype(np.float32)

    @cached_property
    def offset(self) -> NDArray[np.float64]:
        """The standardizer's offset, before it is rounded to float32."""
        return np.where(self.layout.categorical(), 0, self.moments.mean)

    @cached_property
    def distance(self) -> float:
        """The largest distance of any feature's mean from zero, in standard deviations."""
        return float(abs(self.offset * self.standardizer[1]).max())

    @cached_property
    def layout(self) -> Layout:
        return self.architecture.layout

    @cached_property
    def _inputs(self) -> slice | None:
        """The columns that the network sees, if a row has others too."""
        return slice(self.layout.inputs) if self.layout.inputs < self.layout.features else None

    @cached_property
    def head(self) -> Head:
        return self.architecture.head()

    @cached_property
    def network(self) -> Network:
        return self.architecture.make_network(self.frozen)

    @cached_property
    def own_params(self) -> Params:
        return self.params(self.weights[None])

    def save(self, folder: Path) -> None:
        seen, mean, m2, still, _ = self.moments
        arrays = {"weights": self.weights, "seen": np.array(seen), "mean": mean, "m2": m2}
        arrays["still"] = np.full(len(mean), still, np.int64)
        arrays |= {_FROZEN + name: array for name, array in self.frozen.items()}
        (folder / "model.json").write_text(self.architecture.model_dump_json(), encoding="utf-8")
        (folder / "model.safetensors").write_bytes(files.as_safetensors(arrays))

    @classmethod
    def load(cls, folder: Path) -> Self:
        arrays = load((folder / "model.safetensors").read_bytes())
        architecture = read_record(folder / "model.json", Architecture)
        if architecture.code():
            from covey.run.folder import RunFolder  # imported late, so that workers start without it

            if run := RunFolder.holding(folder):
                network = run.places().find(architecture.network)
                architecture = architecture.model_copy(update={"network": network})
        moments = Moments(int(arrays["seen"]), arrays["mean"], arrays["m2"], double=architecture.double)
        if (still := arrays.get("still")) is None:
            ignored = np.maximum(moments.std(), architecture.std_floor) < _LEGACY_MIN_STD
            still = np.where(ignored | moments.constant(), moments.seen, 0)
        frozen = {name.removeprefix(_FROZEN): x for name, x in arrays.items() if name.startswith(_FROZEN)}
        return cls(architecture, arrays["weights"], moments._replace(still=still), frozen)

    def export(self, out: Path, merge: bool) -> None:
        from covey.control.policy.onnx_export import to_onnx
        from covey.run.out_files import POLICY, check_target, deliver

        if merge:
            raise UsageError("--merge is for language models, and this is a policy. Leave it out.")
        check_target(out, POLICY)
        deliver(out, to_onnx(self))

    def __repr__(self) -> str:
        architecture = self.architecture
        if code := architecture.code():
            # An export includes this text, so it must not reveal the user's folders.
            middle = Path(code.name).name
        else:
            middle = f"{'conv -> ' if architecture.conv else ''}{list(architecture.hidden)}"
            middle += " and a skip" if isinstance(self.network, Mlp) and self.network.skip_from else ""
        if architecture.memory:
            middle = f"{architecture.memory} recurrent units -> {middle}"
        seen = f"{architecture.history} x " * (architecture.history > 1) + str(architecture.observations)
        return f"Policy({seen} -> {middle} -> {architecture.actions})"


def _rows(name: str, value: Any, n: int, width: int) -> NDArray[np.float64]:
    rows = joined(() if value is None else value).astype(float)
    if rows.size != n * width:
        raise UsageError(
            f"This policy takes a {name} of {width} numbers with each observation, and was given {rows.size} "
            f"for {n}. Pass it as {name}=..."
        )
    return rows.reshape(n, width)
