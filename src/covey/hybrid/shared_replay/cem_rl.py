"""CEM-RL (Pourchot and Sigaud 2019, arXiv 1810.01222), with its learners trained at once."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, model_validator

from covey.evolution.ga import Ga
from covey.hybrid.shared_replay.settings import Repeat, SharedReplay
from covey.lazy import jax, jnp
from covey.recipe.loading import Tables
from covey.recipe.settings import Whole
from covey.rl.learner import Metrics
from covey.rl.learners.ddpg import Ddpg, DdpgState
from covey.rl.learners.off_policy import ReplayLearner

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions

_EACH: Any = DdpgState(0, None, 0, None)  # type: ignore[arg-type]  # the actors are stacked, the critics shared


class CemRl(SharedReplay):
    """CEM-RL: half of each generation climbs a shared critic, and the strategy is refitted to the result."""

    learner_kind: ClassVar[tuple[type[ReplayLearner], str]] = Ddpg, '"td3" or "ddpg"'
    strategy_defaults: ClassVar[dict[str, Tables]] = {
        "cem": {"sigma": 0.03},
        "vanilla-es": {"elite_fraction": 0.5},
    }
    explores: ClassVar[bool] = False

    rl_members: Whole | None = Field(None, ge=1)
    """Members that RL trains in each generation. Unset: half of them."""
    member_batch: Whole | None = Field(None, ge=1, le=2**20)
    """Samples of a batch that the critics learn from under each of them. Unset: an equal part of it."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        elites = self.evolving.elites if isinstance(self.strategy, Ga) else 0
        if self.places > (most := self.population - elites):
            kept = f", and the GA keeps {elites} as they are" * bool(elites)
            raise ValueError(
                f"method.rl_members = {self.places} is too many: method.population is {self.population}"
                f"{kept}. Use at most {most}."
            )
        return self

    @model_validator(mode="after")
    def _has_steps(self) -> Self:
        if type(self.learner).update is not Ddpg.update:
            raise ValueError(
                f"cem-rl would never call the update of {self.learner.name}. It composes one from "
                "next_action, critic_step, actor_step and when_due: override those, or use erl."
            )
        return self

    @property
    def places(self) -> int:
        return self.rl_members or self.population // 2

    def trained(
        self, learner: Any, state: DdpgState, members: jax.Array, repeat: Repeat
    ) -> tuple[DdpgState, jax.Array, Metrics]:
        actors = jax.vmap(learner.actor.parameters)(members)
        # Their optimisers and targets start anew, and the critics go on.
        start = state._replace(actor=jax.vmap(learner.trainable)(actors), target_actor=actors)
        end, metrics = repeat(partial(self.update, learner), start)
        state = state._replace(critics=end.critics, target_critics=end.target_critics)
        return state, jax.vmap(learner.actor.weights)(end.actor.parameters), metrics

    def update(
        self, learner: Ddpg, state: DdpgState, batch: Transitions, key: jax.Array, count: jax.Array
    ) -> tuple[DdpgState, Metrics]:
        """The paper trains the critic under one actor after another. Here each has a share of every batch."""
        share = self.member_batch or -(-learner.batch // self.places)
        rows = jnp.resize(jnp.arange(learner.batch), (self.places, share))
        keys = jax.random.split(key, self.places)
        actions = jax.vmap(learner.next_action)(state.target_actor, batch.next_observation[rows], keys)
        # An actor that has diverged gives its share to one that has not.
        sound = jnp.isfinite(actions).all(axis=(1, 2))
        source = jnp.where(sound, jnp.arange(self.places), sound.argmax())
        shares = jax.tree.map(lambda x: x[rows[source].ravel()], batch)
        state, metrics = learner.critic_step(state, shares, actions[source].reshape(shares.action.shape))
        actor_steps = jax.vmap(learner.actor_step, (_EACH, None), _EACH)
        return learner.when_due(count, actor_steps, state, batch), metrics
