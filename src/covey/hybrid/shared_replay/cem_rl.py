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
    """CEM-RL: half of each generation trains against a shared critic, and the strategy is refitted."""

    learner_kind: ClassVar[tuple[type[ReplayLearner], str]] = Ddpg, '"td3" or "ddpg"'
    strategy_defaults: ClassVar[dict[str, Tables]] = {
        "cem": {"sigma": 0.03},
        "vanilla-es": {"elite_fraction": 0.5},
    }
    explores: ClassVar[bool] = False

    rl_members: Whole | None = Field(None, ge=1)
    """The number of members that RL trains in each generation. The default is half of the population."""
    member_batch: Whole | None = Field(None, ge=1, le=2**20)
    """The number of samples of a critic batch for each RL member. The default divides the batch equally."""

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        elites = self.sized_strategy.elites if isinstance(self.strategy, Ga) else 0
        if self.rl_actors > (most := self.population - elites):
            kept = f", and the GA keeps {elites} as they are" if elites else ""
            raise ValueError(
                f"method.rl_members = {self.rl_actors} is too many: method.population is {self.population}"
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
    def rl_actors(self) -> int:
        return self.rl_members or self.population // 2

    def train_actors(
        self, learner: Any, state: DdpgState, members: jax.Array, repeat: Repeat
    ) -> tuple[DdpgState, jax.Array, Metrics]:
        actors = jax.vmap(learner.actor.parameters)(members)
        # The actors get new optimisers and targets, while the critics keep theirs.
        start = state._replace(actor=jax.vmap(learner.trainable)(actors), target_actor=actors)
        end, metrics = repeat(partial(self.update, learner), start)
        state = state._replace(critics=end.critics, target_critics=end.target_critics)
        return state, jax.vmap(learner.actor.weights)(end.actor.parameters), metrics

    def update(
        self, learner: Ddpg, state: DdpgState, batch: Transitions, key: jax.Array, count: jax.Array
    ) -> tuple[DdpgState, Metrics]:
        """The paper trains the critic under one actor after another. Here each has a share of every batch."""
        share = self.member_batch or -(-learner.batch // self.rl_actors)
        rows = jnp.resize(jnp.arange(learner.batch), (self.rl_actors, share))
        keys = jax.random.split(key, self.rl_actors)
        actions = jax.vmap(learner.next_action)(state.target_actor, batch.next_observation[rows], keys)
        # An actor that has diverged gives its share to one that has not.
        finite = jnp.isfinite(actions).all(axis=(1, 2))
        source = jnp.where(finite, jnp.arange(self.rl_actors), finite.argmax())
        shares = jax.tree.map(lambda x: x[rows[source].ravel()], batch)
        state, metrics = learner.critic_step(state, shares, actions[source].reshape(shares.action.shape))
        actor_steps = jax.vmap(learner.actor_step, (_EACH, None), _EACH)
        return learner.when_due(count, actor_steps, state, batch), metrics
