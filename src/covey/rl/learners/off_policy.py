"""The bases of learners with a replay buffer, and of those with critics of continuous actions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field

from covey.errors import UsageError
from covey.lazy import jax, jnp, optax
from covey.recipe.settings import Real, Whole
from covey.rl.learner import Band, Batch, Envs, Layers, Learner, Metrics, Rollout, Trained

if TYPE_CHECKING:
    from covey.control.rollout.types import Transitions
    from covey.rl.networks import Actor

Capacity = Annotated[
    Whole, Field(ge=1, le=2**30, description="The capacity of the replay buffer, in samples.")
]
# The rewards that a critic of action values can fit quickly. It starts near 0 and moves by about lr.
CRITICS_BAND = Band(least=0.3, most=20, offset=2)


class ReplayLearner(Learner):
    """The base class of an off-policy learner, whose `update` runs on many replay batches in each step.

    Args:
        batch: The number of samples in each update.
        buffer: The capacity of the replay buffer, in samples.
        updates: The number of updates in a step. The default is one for each sample collected.
        warmup: The number of samples to collect before the first update.
        random_warmup: Whether the warm-up takes uniformly random actions.

    It also has the settings of `covey.Learner`.

    Example:
        This learner is Q-learning without a target network.

        >>> import covey, jax
        >>> class QLearning(covey.ReplayLearner):
        ...     def explore(self, state):
        ...         return self.actor.greedy(epsilon=0.1)
        ...
        ...     def update(self, state, batch, key, count):
        ...         best = self.actor(state.actor.parameters, batch.next_observation).max(axis=1)
        ...         target = batch.reward + self.discount * best * ~batch.terminated
        ...
        ...         def loss(parameters):
        ...             values = self.actor(parameters, batch.observation)
        ...             chosen = jax.numpy.take_along_axis(values, batch.action, axis=1)[:, 0]
        ...             return ((chosen - target) ** 2).mean()
        ...
        ...         gradient = jax.grad(loss)(state.actor.parameters)
        ...         return state._replace(actor=self.descend(state.actor, gradient)), {}
        >>> QLearning(name="q-learning", rollout=20).updates_per_step
        20
    """

    model_defaults: ClassVar[dict[str, Any]] = {
        "hidden": (256, 256),
        "activation": "relu",
        "obs_clip": 10.0,
    }
    # The policy's own samples are worth more than random ones, and a new critic would mislead it.
    tuning_defaults: ClassVar[dict[str, Any]] = {"random_warmup": False, "hold": 5_000, "lr": 3e-4}
    default_samples: ClassVar[int] = 30_000
    samples_per_update: ClassVar[int] = 1

    envs: Envs = 1
    rollout: Rollout = 50
    batch: Batch = 256
    buffer: Capacity = 1_000_000
    updates: Whole | None = Field(None, ge=1, le=10_000_000)
    """The number of gradient updates in a step. The default is one per sample, or for dqn one per two."""
    warmup: Whole = Field(1000, ge=0, le=2**31 - 1)
    """The number of samples to collect before the first update."""
    random_warmup: bool = True
    """Collect the warm-up samples with uniformly random actions instead of the policy's."""

    @property
    def updates_per_step(self) -> int:
        return self.updates or max(1, self.samples_per_step // self.samples_per_update)


class ActorCritic(ReplayLearner):
    model_defaults: ClassVar[dict[str, Any]] = ReplayLearner.model_defaults | {"squash": True}
    critics: ClassVar[int] = 2

    critic: Layers = (256, 256)
    tau: Real = Field(0.005, gt=0, le=1)
    """The Polyak coefficient: how far a target network moves toward the trained one in each update."""

    @property
    def ordinary_rewards(self) -> Band:
        return CRITICS_BAND

    def fitted(self, actor: Actor) -> Self:
        architecture = actor.policy.architecture
        if architecture.actions.kind != "Box":
            others = '"dqn", "ppo" or "a2c"' if architecture.actions.kind == "Discrete" else '"ppo" or "a2c"'
            problem = f"continuous actions, and this task's are {architecture.actions}. Use {others}"
        elif architecture.bins:
            problem = 'continuous actions, and the policy picks from bins. Leave model.bins out, or use "ppo"'
        elif not actor.head.bounded.all():  # type: ignore[union-attr]
            problem = f'bounded actions, and this task\'s are {architecture.actions}. Use "ppo" or "a2c"'
        else:
            return super().fitted(actor)
        raise UsageError(f'method.name = "{self.name}" needs {problem}.')

    def new_critics(self, key: jax.Array, small: bool = False) -> Trained:
        network = self.actor.critic(self.critic, "relu", actions=True)
        return self.trainable([network.init(one, small) for one in jax.random.split(key, self.critics)])

    def values(self, critics: list[Any], observation: jax.Array, action: jax.Array) -> jax.Array:
        """Return each critic's values, [critics, batch]."""
        network = self.actor.critic(self.critic, "relu", actions=True)
        return jnp.stack([network(one, observation, action) for one in critics])

    def update_critics(
        self, critics: Trained, batch: Transitions, target: jax.Array
    ) -> tuple[Trained, Metrics]:
        def loss(parameters: list[Any]) -> jax.Array:
            return ((self.values(parameters, batch.observation, batch.action) - target) ** 2).mean()

        error, gradient = jax.value_and_grad(loss)(critics.parameters)
        return self.descend(critics, gradient), {"critic_loss": error, "value": target.mean()}

    def polyak_update(self, target: Any, trained: Trained) -> Any:
        return optax.incremental_update(trained.parameters, target, self.tau)
