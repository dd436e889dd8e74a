"""The tables of a recipe. Each setting's docstring is what `covey show` prints."""

import ast
import inspect
import re
import textwrap
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from covey import catalog
from covey.reference import DEVICE_PREFIXES, Reference


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


AUTO = "auto"
SPACINGS = {"every", "samples", "minutes"}  # the keys of eval that say when to evaluate
HOST_ONLY = "This task runs on the CPU. Leave compute.device out, or use a jax:, mjx: or playground: task."

Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Width = Annotated[Whole, Field(ge=1)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63)]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def meaning(cls, key: str) -> str:
        """Return a setting's help on one line: its docstring, or else its field's description.

        The source is read on demand. Pydantic's `use_attribute_docstrings` would parse it at every start.
        """
        owner = next(base for base in cls.__mro__ if key in inspect.get_annotations(base))
        for pair in pairwise(ast.iter_child_nodes(_definition(owner))):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name == key:
                    return " ".join(text.split())
        return cls.model_fields[key].description or ""


@cache
def _definition(cls: type) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]


TopP = Annotated[
    Real,
    Field(
        gt=0,
        le=1,
        description="Sample only among the likeliest tokens that hold this share of the probability.",
    ),
]


class TaskSettings(Settings):
    """The task to train on."""

    name: str = Field(min_length=1)
    """The name of the task. `covey list` shows the choices."""
    timeout: Real = Field(60.0, gt=0)
    """Seconds that one call of the task's code (a reset, a step, a reward) may take before it times out."""
    on_error: Annotated[Literal["stop", "rank-last"], AnyCase] = "stop"
    """What to do when an episode raises, hangs or crashes: "stop" ends the run, and "rank-last" counts the
    failure and ranks the member last.
    """


class WrapperSettings(Settings):
    name: str = Field(min_length=1)
    """A class of gymnasium.wrappers, or your own "module:Name" or "file.py:Name"."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for it."""


class EnvironmentSettings(TaskSettings):
    """The settings of a control task. `covey show TASK` lists those of a language task."""

    args: dict[str, Any] = Field(default={})
    """Keyword arguments for gymnasium.make or for your class. max_episode_steps sets the time limit."""
    draft: bool = False
    """Train a MuJoCo robot on cheaper physics for as long as that transfers. Evaluation uses the true
    physics.
    """
    wrappers: tuple[WrapperSettings, ...] | None = Field(None, max_length=100)
    """Gymnasium wrappers, from the inside out. Each is a name, such as "TimeAwareObservation", "module:Name"
    or "file.py:Name", or a table with its arguments, such as {name = "ClipReward", args = {max_reward =
    1}}.
    """

    randomize: bool | None = None
    """Whether each episode of a playground: task draws its masses, frictions and so on, with Playground's
    domain randomiser if the task has one. The default is true.
    """

    @model_validator(mode="before")
    @classmethod
    def _randomized_by_default(cls, table: Any) -> Any:
        if str(table.get("name")).startswith("playground:"):
            return {"randomize": True} | table
        if "randomize" in table:
            raise ValueError("task.randomize is for playground: tasks. Leave it out.")
        return table

    @field_validator("wrappers", mode="before")
    @classmethod
    def _as_tables(cls, wrappers: Any) -> Any:
        listed = wrappers if isinstance(wrappers, list | tuple | None) else [wrappers]
        return [{"name": x} if isinstance(x, str) else x for x in listed] if listed else None

    @model_validator(mode="after")
    def _can_be_wrapped(self) -> Self:
        if self.wrappers and self.name.startswith(DEVICE_PREFIXES):
            raise ValueError("task.wrappers is for Gymnasium environments. Use a gym: task, or leave it out.")
        return self


class ModelSettings(Settings):
    init: str | None = None
    """The model to start from: a run folder, for its latest model, or one of its checkpoint folders. For a
    policy, it can also be a zip that Stable-Baselines3 saved.
    """


class PolicySettings(ModelSettings):
    """The policy. A method may change these defaults, and with model.init they come from that model."""

    network: str = "auto"
    """The network: "mlp", "conv" or your own "file.py:Name". "auto" picks "conv" for pixels and "mlp" for
    other observations.
    """
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for your own network's class."""
    conv: tuple[tuple[Width, Width, Width], ...] | None = Field(None, min_length=1, max_length=100)
    """The convolutional layers, each as [filters, kernel, stride]. The default is [[16, 8, 4], [32, 4, 2]],
    or smaller layers for small images.
    """
    reference: Whole = Field(128, ge=2, le=100_000)
    """The number of observations in the reference batch that normalises a "conv" network."""
    hidden: tuple[Width, ...] = Field((), max_length=100)
    """The widths of the dense hidden layers, which follow any convolutions. For an MLP, [] gives a linear
    policy.
    """
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    """The activation of the dense hidden layers: "tanh" or "relu". Convolutions always use "relu"."""
    skip: bool = False
    """Whether an MLP with hidden layers also adds a linear map of its inputs to its outputs."""
    memory: Whole = Field(0, ge=0, le=4096)
    """The number of recurrent units, with which an MLP remembers its episode. For ES, PPO and A2C."""
    history: Whole = Field(1, ge=1, le=1000)
    """The number of recent observations that the policy sees at once."""
    bias: bool = True
    """Whether the layers have biases."""
    squash: bool = False
    """Whether to bring bounded actions into range with tanh, instead of clipping them."""
    bins: Whole = Field(0, ge=0, le=1000)
    """Discretise each continuous action into this many evenly spaced values. 0 leaves actions continuous."""
    normalize: bool = True
    """Whether to standardise observations by their running mean and standard deviation. A "conv" network
    never does.
    """
    std_floor: Real = Field(0.0, ge=0)
    """A lower bound on the standard deviation that an observation is divided by."""
    obs_clip: Real = Field(0.0, ge=0)
    """Clip standardised observations to plus or minus this value. 0 turns clipping off."""

    @field_validator("network")
    @classmethod
    def _known_network(cls, network: str) -> str:
        if Reference.parse(network):
            return network
        if network.endswith(".py"):
            raise ValueError(f'needs the name of a class too, as in "{network}:MyNetwork"')
        if network.lower() not in ("auto", "mlp", "conv"):
            raise ValueError("is not a network")
        return network.lower()

    @model_validator(mode="after")
    def _suits_its_network(self) -> Self:
        if self.args and not Reference.parse(self.network):
            raise ValueError('model.args is for model.network = "file.py:Name". Set that, or leave it out.')
        if self.conv and self.network not in ("auto", "conv"):
            raise ValueError('model.conv is for model.network = "conv". Set that, or leave it out.')
        return self

    @model_validator(mode="after")
    def _bins_offer_a_choice(self) -> Self:
        if self.bins == 1:
            raise ValueError("model.bins = 1 leaves nothing to choose. Use 2 or more, or 0 for no bins.")
        return self


class MethodSettings(Settings):
    """The training method. `covey show METHOD` lists a method's own settings."""

    trainer: ClassVar[str]  # the import path of the method's trainer
    model_defaults: ClassVar[dict[str, Any]] = {}
    tuning_defaults: ClassVar[dict[str, Any]] = {}  # the method's defaults in a run with model.init
    # Whether updates use the device even if the task runs on the host.
    updates_on_device: ClassVar[bool] = False
    distributable: ClassVar[bool] = False  # whether the trainer is `Distributable`
    # Keys that a resume may change, as no past step depends on them.
    changeable: ClassVar[tuple[str, ...]] = ()
    trains_memory: ClassVar[bool] = True  # whether it can train a policy with model.memory
    probes_by_default: ClassVar[bool] = False  # whether sigma defaults to "auto"; needs `distributable`
    lr_follows_sigma: ClassVar[bool] = False  # whether lr is a distance in weight space, as sigma is
    # For each key that selects the defaults of other keys, those other keys.
    dependent_keys: ClassVar[dict[str, tuple[str, ...]]] = {}
    # Groups of keys that exclude each other. An override from one drops a recipe's keys of the others.
    alternative_keys: ClassVar[tuple[tuple[str, ...], ...]] = ()

    name: str = catalog.CONTROL.unnamed_method
    """The name of the method. `covey list` shows the choices. The default for a language task is lora-es,
    and a recipe that gives only settings of ars, and no name, means ars.
    """

    _probed: tuple[str, ...] = ()

    @property
    def probed(self) -> tuple[str, ...]:
        """The keys whose value is "auto". They hold their defaults until the sigma probe has run."""
        return self._probed

    def probing(self, *keys: str) -> Self:
        """Return a copy in which exactly `keys` are "auto"."""
        method = self.model_copy()
        method._probed = keys
        return method

    def at_sigma(self, sigma: float) -> Self:
        """Return a copy with this sigma, in which the other "auto" settings are scaled in proportion."""
        own = dict(self)
        scaled = {key: float(f"{own[key] * sigma / own['sigma']:.3g}") for key in self._probed}
        return self.model_copy(update=scaled | {"sigma": sigma}).probing()

    @classmethod
    def guarded(cls) -> Any:
        """Return the class to use in place of this one when the user wrote it."""
        return cls

    @classmethod
    def implied(cls, table: dict[str, Any], compute: dict[str, Any]) -> dict[str, Any]:
        """Return the method's table with what follows from how it was written, such as from any "auto"."""
        return table

    @classmethod
    def completed(cls, table: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """Return the method's table, with the defaults that depend on its other keys and on `model`."""
        return cls.tuning_defaults | table if model.get("init") else table

    @classmethod
    def suited_model(cls, completed: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults of the model table, given the method's completed table."""
        return cls.model_defaults

    @property
    def episodes_per_step(self) -> int:
        """The largest number of episodes that the method asks its task to run at once."""
        raise NotImplementedError

    @property
    def persistent_envs(self) -> int:
        """The number of environments whose episodes continue from one training step to the next."""
        return 0

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        """Return the default budget and eval settings, which depend on the size of the method's steps."""
        return {"budget": {}, "eval": {}}

    def check_memory(self) -> None:
        """Raise ValueError unless this method can train a policy with memory."""
        if not self.trains_memory:
            raise ValueError(
                f"{self.name} learns from single steps, so it cannot train a policy with model.memory. Use "
                "ppo, a2c or an evolution strategy, or give it recent observations with model.history = 4."
            )

    def check_engine(self) -> None:
        """Raise ValueError unless vLLM can generate for this method."""
        raise ValueError("compute.engine is for language models. Leave it out.")


class BudgetSettings(Settings):
    """Training stops at the first limit reached. The default is 200 steps; auto-es and RL have their own."""

    steps: Whole | None = Field(None, ge=0)
    """The number of steps: generations for ES, and rounds of collecting and updating for RL."""
    samples: Whole | None = Field(None, ge=0)
    """The number of environment steps or generated tokens in training, summed over all members."""
    minutes: Real | None = Field(None, ge=0)
    """Minutes of training, not counting evaluation."""
    reward: Real | None = None
    """Stop when the evaluation reward reaches this value. If this is the only limit, a run that never reaches
    it never ends.
    """

    @model_validator(mode="before")
    @classmethod
    def _always_ends(cls, table: Any) -> Any:
        return {"steps": 200} if table == {} else table


class EvalSettings(Settings):
    """Evaluation uses episodes that training never sees. The first and last steps are always evaluated."""

    every: Whole = Field(10, ge=0)
    """The number of steps between evaluations; auto-es and RL have their own default. 0 evaluates only the
    first and last steps.
    """
    samples: Whole | None = Field(None, ge=1)
    """Evaluate each time training has used this many more samples, in place of the default eval.every."""
    minutes: Real | None = Field(None, gt=0)
    """Evaluate each time training has taken this many more minutes, in place of the default eval.every."""
    episodes: Whole = Field(32, ge=1, le=100_000)
    """The number of episodes in each evaluation."""
    seed: Seed = 0
    """The seed that picks the evaluation episodes. It is independent of the run's seed."""
    temperature: Real = Field(0.0, ge=0)
    """The sampling temperature of a language model in evaluation. 0 is greedy decoding."""
    top_p: TopP = 1.0
    replies: Whole = Field(1, ge=1, le=1024)
    """Above 1, a language model also samples this many replies to each problem, for eval/pass@K and
    eval/majority. They are drawn at eval.temperature, or at 1 if that is 0.
    """


class CheckpointSettings(Settings):
    """When to save checkpoints. Step 0, the best step and the last step are always kept."""

    minutes: Real = Field(5.0, ge=0)
    """Minutes of wall-clock time between checkpoints. 0 saves every step."""
    keep_every: Whole = Field(0, ge=0)
    """Also keep the checkpoint of every step that is a multiple of this number. 0 keeps no extra ones."""


class LogSettings(Settings):
    """Where to send the metrics, in addition to the run folder."""

    tensorboard: bool = False
    """Whether to write TensorBoard logs in the run folder. This needs the tensorboard extra."""
    wandb: str | None = Field(None, min_length=1)
    """The Weights & Biases project that receives the metrics and the recipe. This needs the wandb extra."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _from_boolean(cls, project: Any) -> Any:
        return ("covey" if project else None) if isinstance(project, bool) else project


class ComputeSettings(Settings):
    """Where the work is done. These settings change a result by rounding at most."""

    workers: Whole | None = Field(None, ge=1, le=100_000)
    """The number of cores to use or, with compute.ray, of Ray workers. The default is as many as fit."""
    chunk: Whole | None = Field(None, ge=1)
    """The largest number of episodes in one batch. The default is 128 robots, 32 other environments, or what
    suits the device.
    """
    device: Annotated[str, AnyCase] = "auto"
    """The device for language models, device tasks and RL: "cpu", "cuda", "cuda:N" or "mps". "auto" prefers a
    GPU.
    """
    engine: Annotated[Literal["torch", "vllm"], AnyCase] = "torch"
    """The engine that generates a language model's replies: "torch", or "vllm" for LoRA adapters."""
    physics: Annotated[Literal["auto", "jax", "warp"], AnyCase] = "auto"
    """What steps an mjx: or playground: task: "warp" for MuJoCo Warp, or "jax". "auto" takes Warp on a GPU,
    if it is installed and can run the model.
    """
    ray: str | None = None
    """Distribute ES members over Ray workers: "local" for this machine, a cluster's "HOST:PORT", or "auto" to
    find the cluster.
    """
    cores: Whole | None = Field(None, ge=1, le=1024)
    """The number of cores for each Ray worker. Unset: a whole node's, or its share for each GPU; but 1 with
    compute.workers, with "local" and in a sweep.
    """
    timeout: Real = Field(600.0, gt=0)
    """Seconds without an answer after which vLLM or a Ray worker counts as hung."""

    @property
    def worker_cores(self) -> int:
        return self.cores or 1

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", device):
            raise ValueError("is not a device")
        return device

    @field_validator("ray", mode="before")
    @classmethod
    def _known_cluster(cls, ray: Any) -> str | None:
        if ray in (None, False):  # false lets an override turn Ray off
            return None
        if not re.fullmatch(r"local|auto|([\w.-]+|\[[\da-f:]+\]):\d{1,5}", address := str(ray).lower()):
            raise ValueError("is not the address of a cluster's head, such as 10.0.0.1:6379")
        return address

    @model_validator(mode="after")
    def _suits_ray(self) -> Self:
        if self.ray and self.device not in ("auto", "cpu", "cuda"):
            raise ValueError('Ray gives each worker its GPU, so compute.device is "auto", "cpu" or "cuda".')
        if not (self.ray and self.ray != "local") and (self.workers or 0) > 1024:
            raise ValueError("compute.workers is over 1024, which needs a cluster. Set compute.ray.")
        return self


class Recipe(Settings):
    """All the settings of a run."""

    seed: Seed = 0
    """The seed of the initial weights, the noise and the training episodes."""
    task: SerializeAsAny[TaskSettings]
    model: SerializeAsAny[ModelSettings]
    method: SerializeAsAny[MethodSettings]
    budget: BudgetSettings
    eval: EvalSettings
    checkpoint: CheckpointSettings
    compute: ComputeSettings
    log: LogSettings

    @model_validator(mode="after")
    def _can_end(self) -> Self:
        is_spaced = any(getattr(self.eval, key) for key in SPACINGS)
        if not is_spaced and self.budget.model_dump(exclude_none=True).keys() == {"reward"}:
            raise ValueError(
                "budget.reward is only checked at evaluations, and eval.every = 0 has none. "
                "Set eval.every, or add another budget."
            )
        return self

    @model_validator(mode="after")
    def _suits_its_field(self) -> Self:
        for key in ("temperature", "top_p", "replies") if self.field == catalog.CONTROL else ():
            if getattr(self.eval, key) != EvalSettings.model_fields[key].default:
                raise ValueError(f"eval.{key} is for language models. Leave it out.")
        if isinstance(self.model, PolicySettings) and self.model.memory:
            self.method.check_memory()
        if self.task.name.startswith("gym:") and self.device_unused:
            raise ValueError(HOST_ONLY)
        return self

    @model_validator(mode="after")
    def _suits_its_compute(self) -> Self:
        if self.compute.ray and not self.method.distributable:
            raise ValueError(
                f"compute.ray shares the members of an evolution strategy, and {self.method.name} needs "
                "gradients or a buffer in one place. Set compute.ray = false."
            )
        if self.compute.engine != "torch":
            self.method.check_engine()
        return self

    @property
    def device_unused(self) -> bool:
        """Whether compute.device names a device that would have nothing to do if the task ran on the host."""
        return self.compute.device not in ("auto", "cpu") and not self.method.updates_on_device

    @property
    def field(self) -> catalog.Field:
        return catalog.method_field(self.method.name)

    def tables(self) -> dict[str, Any]:
        """Return the recipe as plain TOML data, with every default filled in."""
        tables = self.model_dump(exclude_none=True)
        tables["method"] |= dict.fromkeys(self.method.probed, AUTO)
        if self.model.init:  # unset keys take that model's values, not the defaults
            tables["model"] = self.model.model_dump(exclude_unset=True)
        return tables


# The tables of a control recipe. In any one recipe, the task and the method choose the first three classes.
TABLES: dict[str, type[Settings]] = {
    "task": EnvironmentSettings,
    "model": PolicySettings,
    "method": MethodSettings,
    "budget": BudgetSettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "compute": ComputeSettings,
    "log": LogSettings,
}
