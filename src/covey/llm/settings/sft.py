"""The settings of supervised fine-tuning."""

from typing import ClassVar

from pydantic import Field

from covey.llm.settings.gradient import GradientMethod
from covey.recipe.es import LrSchedule, Schedule
from covey.recipe.settings import Real, Whole


class Sft(GradientMethod):
    """Supervised fine-tuning on a task's right replies, for a LoRA adapter or the weights themselves."""

    trainer: ClassVar[str] = "covey.llm.trainers.sft:SftTrainer"
    weights_lr: ClassVar[float] = 5e-5

    prompts: Whole = Field(8, ge=1, le=100_000)
    """The number of problems that a step learns from, each with all of its turns."""
    lr: Real = Field(1e-3, ge=0, le=1000)
    """Adam's learning rate. With lora = false the default is 5e-5."""
    lr_schedule: LrSchedule = Schedule.model_construct(shape="cosine", steps=80)

    @property
    def episodes_per_step(self) -> int:
        return self.prompts
