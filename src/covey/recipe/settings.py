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
from covey.reference import Reference


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


AUTO = "auto"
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
        """A setting's docstring, or else its description.

        Read on demand: pydantic's `use_attribute_docstrings` would parse source at every start.
        """
        owner = next(base for base in cls.__mro__ if key in inspect.get_annotations(base))
        for pair in pairwise(ast.iter_child_nodes(_definition(owner))):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))) if name == key:
                    return text
        return cls.model_fields[key].description or ""


@cache
def _definition(cls: type) -> ast.stmt:
    return ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]


class TaskSettings(Settings):
    """What to train on."""

    name: str = Field(min_length=1)
    """One of the tasks in `covey list`."""
    timeout: Real = Field(60.0, gt=0)
    """Seconds that one call of the task's code (a reset, a step, a reward) may take before it has hung."""
    on_error: Annotated[Literal["stop", "rank-last"], AnyCase] = "stop"
    """When an episode raises, hangs or crashes: "stop" the run, or "rank-last" and count it."""


class EnvironmentSettings(TaskSettings):
    """A control task. `covey show TASK` lists a language task's settings."""

    args: dict[str, Any] = Field(default={})
    """Keyword arguments for gymnasium.make or for your class. max_episode_steps sets the time limit."""


class ModelSettings(Settings):
    init: str | None = None
    """A run folder (its latest model) or one of its checkpoint folders, to start from."""


class PolicySettings(ModelSettings):
    """The policy. A method may bring defaults of its own; with model.init, they are that model's."""

    network: str = "auto"
    """One of "mlp", "conv" and your own "file.py:Name". "auto" is "conv" for pixels, and otherwise "mlp"."""
    args: dict[str, Any] = Field(default={})
    """Keyword arguments for your own network's class."""
    conv: tuple[tuple[Width, Width, Width], ...] | None = Field(None, min_length=1, max_length=100)
    """Convolutions as [filters, kernel, stride]. Unset: [[16, 8, 4], [32, 4, 2]], less for small images."""
    reference: Whole = Field(128, ge=2, le=100_000)
    """Observations in the reference batch that normalises a "conv" network."""
    hidden: tuple[Width, ...] = Field((), max_length=100)
    """Widths of the dense hidden layers, after any convolutions. For an MLP, [] is a linear policy."""
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    """After each dense hidden layer: "tanh" or "relu". Convolutions have "relu"."""
    bias: bool = True
    """Whether the layers have biases."""
    squash: bool = False
    """Bring bounded actions into range with tanh, instead of clipping them."""
    bins: Whole = Field(0, ge=0, le=1000)
    """Pick each continuous action from this many evenly spaced values. 0 leaves it continuous."""
    normalize: bool = True
    """Standardise observations by their running mean and standard deviation. A "conv" network never does."""
    std_floor: Real = Field(0.0, ge=0)
    """The least standard deviation that an observation is divided by."""
    obs_clip: Real = Field(0.0, ge=0)
    """Clip standardised observations to plus or minus this. 0 does not clip."""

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
    """How to train. `covey show METHOD` lists a method's own settings."""

    trainer: ClassVar[str]  # the class that runs it
    model_defaults: ClassVar[dict[str, Any]] = {}
    tuning_defaults: ClassVar[dict[str, Any]] = {}  # its own, in a run that starts from model.init
    updates_on_device: ClassVar[bool] = False  # even if the task runs on the host
    divisible: ClassVar[bool] = False  # whether its trainer is `Divisible`
    changeable: ClassVar[tuple[str, ...]] = ()  # its keys that change no step that has been taken
    probes_by_default: ClassVar[bool] = False  # for sigma, where it is `divisible`
    lr_follows_sigma: ClassVar[bool] = False  # whether lr is a distance, as sigma is
    switches: ClassVar[dict[str, tuple[str, ...]]] = {}  # its keys that choose the defaults of others

    name: str = catalog.CONTROL.default_method
    """One of the methods in `covey list`. A language task's default is lora-es."""

    _probed: tuple[str, ...] = ()

    @property
    def probed(self) -> tuple[str, ...]:
        """The settings that are "auto". Until the probe has chosen, they hold their defaults."""
        return self._probed

    def probing(self, *keys: str) -> Self:
        method = self.model_copy()
        method._probed = keys
        return method

    def at_sigma(self, sigma: float) -> Self:
        """With the settings that are "auto" scaled to suit that."""
        own = dict(self)
        scaled = {key: float(f"{own[key] * sigma / own['sigma']:.3g}") for key in self._probed}
        return self.model_copy(update=scaled | {"sigma": sigma}).probing()

    @classmethod
    def guarded(cls) -> Any:
        """The class to use in place of this one, if it is the user's own."""
        return cls

    @classmethod
    def completed(cls, table: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """A recipe's table, with the defaults that depend on the rest of it and on the `model` table."""
        return cls.tuning_defaults | table if model.get("init") else table

    @classmethod
    def suited_model(cls, completed: dict[str, Any]) -> dict[str, Any]:
        return cls.model_defaults

    @property
    def episodes_per_step(self) -> int:
        """The most episodes that the method asks of its task at once."""
        raise NotImplementedError

    @property
    def standing(self) -> int:
        """The environments whose episodes run on from one step to the next."""
        return 0

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        """The budget and eval settings that suit the size of its steps."""
        return {"budget": {}, "eval": {}}

    def check_engine(self) -> None:
        """Raise ValueError unless vLLM can generate for this method."""
        raise ValueError("compute.engine is for language models. Leave it out.")


class BudgetSettings(Settings):
    """When to stop: at the first limit reached. With none set, after 200 steps; RL has its own default."""

    steps: Whole | None = Field(None, ge=0)
    """For ES, generations; for RL, rounds of collecting and updating."""
    samples: Whole | None = Field(None, ge=0)
    """Environment steps or generated tokens in training, over all members."""
    minutes: Real | None = Field(None, ge=0)
    """Training time, without evaluation."""
    reward: Real | None = None
    """Evaluation reward. On its own, it lets a run that never gets there go on for ever."""

    @model_validator(mode="before")
    @classmethod
    def _always_ends(cls, table: Any) -> Any:
        return {"steps": 200} if table == {} else table


class EvalSettings(Settings):
    """Evaluation, on episodes that training never sees. The first and last steps always have one."""

    every: Whole = Field(10, ge=0)
    """Steps between evaluations; RL has its own default. 0 evaluates only the first and the last."""
    episodes: Whole = Field(32, ge=1, le=100_000)
    """Episodes in each evaluation."""
    seed: Seed = 0
    """Picks the episodes. It is independent of the run's seed."""
    temperature: Real = Field(0.0, ge=0)
    """Of a language model's replies. 0 is greedy."""


class CheckpointSettings(Settings):
    """What is saved, besides step 0, the best step and the last."""

    minutes: Real = Field(5.0, ge=0)
    """Wall-clock time between saves. 0 saves every step."""
    keep_every: Whole = Field(0, ge=0)
    """Also keep every step that is a multiple of this. 0 keeps none."""


class LogSettings(Settings):
    """Where the metrics go besides the run folder."""

    tensorboard: bool = False
    """Write them for TensorBoard, in the run folder. It needs the tensorboard extra."""
    wandb: str | None = Field(None, min_length=1)
    """Send them, and the recipe, to this Weights & Biases project. It needs the wandb extra."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _switched(cls, project: Any) -> Any:
        return ("covey" if project else None) if isinstance(project, bool) else project


class ComputeSettings(Settings):
    """Where the work is done. These change a result by rounding at most."""

    workers: Whole | None = Field(None, ge=1, le=100_000)
    """Cores to use, or with compute.ray, Ray workers. Unset: as many as there is room for."""
    chunk: Whole | None = Field(None, ge=1)
    """The most episodes in one batch. Unset: 128 robots, 32 environments, or what suits the device."""
    device: Annotated[str, AnyCase] = "auto"
    """For language models, device tasks and RL: "cpu", "cuda", "cuda:N" or "mps". "auto" prefers a GPU."""
    engine: Annotated[Literal["torch", "vllm"], AnyCase] = "torch"
    """What generates a language model's replies: "torch", or for LoRA adapters "vllm"."""
    ray: str | None = None
    """Share ES members among Ray workers: "local", a cluster's "HOST:PORT", or "auto" to find it."""
    cores: Whole = Field(1, ge=1, le=1024)
    """Of each Ray worker."""
    timeout: Real = Field(600.0, gt=0)
    """Seconds without an answer after which vLLM, or a Ray worker, has hung."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", device):
            raise ValueError("is not a device")
        return device

    @field_validator("ray", mode="before")
    @classmethod
    def _known_cluster(cls, ray: Any) -> str | None:
        if ray in (None, False):  # so that an override can turn it off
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
    """Everything that decides a run."""

    seed: Seed = 0
    """Decides the first weights, the noise and the training episodes."""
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
        if self.eval.every == 0 and self.budget.model_dump(exclude_none=True).keys() == {"reward"}:
            raise ValueError(
                "budget.reward is only checked at evaluations, and eval.every = 0 has none. "
                "Set eval.every, or add another budget."
            )
        return self

    @model_validator(mode="after")
    def _suits_its_field(self) -> Self:
        if self.field == catalog.CONTROL and self.eval.temperature:
            raise ValueError("eval.temperature is for language models. Leave it out.")
        if self.task.name.startswith("gym:") and self.misplaced:
            raise ValueError(HOST_ONLY)
        return self

    @model_validator(mode="after")
    def _suits_its_compute(self) -> Self:
        if self.compute.ray and not self.method.divisible:
            raise ValueError(
                f"compute.ray shares the members of an evolution strategy, and {self.method.name} needs "
                "gradients or a buffer in one place. Set compute.ray = false."
            )
        if self.compute.engine == "vllm":
            self.method.check_engine()
        return self

    @property
    def misplaced(self) -> bool:
        """Whether, on a host task, the device that is named would have nothing to do."""
        return self.compute.device not in ("auto", "cpu") and not self.method.updates_on_device

    @property
    def field(self) -> catalog.Field:
        return catalog.method_field(self.method.name)

    def tables(self) -> dict[str, Any]:
        """The recipe as plain TOML data, with every default filled in."""
        tables = self.model_dump(exclude_none=True)
        tables["method"] |= dict.fromkeys(self.method.probed, AUTO)
        if self.model.init:  # what was left unset belongs to that model, not to the defaults
            tables["model"] = self.model.model_dump(exclude_unset=True)
        return tables


# As a control recipe has them. The task and the method of a recipe decide its own first three.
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
