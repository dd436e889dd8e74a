"""The settings that the language methods which use gradients share."""

from contextlib import suppress
from typing import ClassVar, Self

from pydantic import Field, TypeAdapter, ValidationError, model_validator

from covey.llm.settings.es import Adapted, LanguageMethod
from covey.recipe.loading import Tables
from covey.recipe.settings import Real, Whole

_BOOL = TypeAdapter(bool)


class GradientMethod(Adapted):
    """A method that trains a LoRA adapter, or the weights themselves, with Adam."""

    weights_lr: ClassVar[float]  # the default of method.lr with lora = false
    dependent_keys: ClassVar[dict[str, tuple[str, ...]]] = {"lora": ("lr",)}

    lora: bool = True
    """False trains the weights themselves: all of them, unless targets or layers narrows that."""
    max_grad_norm: Real = Field(1.0, gt=0)
    """A gradient with a larger norm is scaled down to this norm."""
    pass_tokens: Whole | None = Field(None, ge=1)
    """Gradients accumulate over passes of this many tokens, or of one turn. Unset: sized to the memory."""

    @classmethod
    def completed(cls, table: Tables, model: Tables) -> Tables:
        with suppress(ValidationError):  # validating the whole table will report the error
            if not _BOOL.validate_python(table.get("lora")):
                return {"lr": cls.weights_lr} | table
        return table

    @property
    def has_adapter(self) -> bool:
        return self.lora

    @model_validator(mode="after")
    def _has_an_adapter(self) -> Self:
        if not self.lora and (self.alpha or self.rank != Adapted.model_fields["rank"].default):
            raise ValueError("With method.lora = false there is no adapter. Leave method.rank and alpha out.")
        return self

    def check_engine(self) -> None:
        (Adapted if self.lora else LanguageMethod).check_engine(self)
