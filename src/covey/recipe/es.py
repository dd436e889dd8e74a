"""The settings that evolution strategies share, for policies and language models alike."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from covey.recipe.settings import AnyCase, Real, Settings, Whole

MOST_MEMBERS = 1_000_000

_BY_RATIO = ("exponential", "harmonic")  # these shapes can neither reach 0 nor leave it


class Schedule(Settings):
    """A schedule moves a setting from its own value at step 0 to `final`."""

    shape: Annotated[Literal["constant", "linear", "cosine", "exponential", "harmonic"], AnyCase]
    """The shape of the curve: "constant", "linear", "cosine", "exponential" or "harmonic"."""
    final: Real | None = Field(None, ge=0)
    """The value at the end of the schedule and afterwards. The default is a tenth of the initial value."""
    # This is separate from budget.steps, because a larger budget must not change the steps already taken.
    steps: Whole = Field(200, ge=1, le=2**31 - 1)
    """The number of steps that the schedule takes to reach its final value."""

    def at(self, first: Any, step: Any) -> Any:
        """Return the value at `step`, which is an array of any library. `first` may be an array too."""
        if self.shape == "constant":
            return first
        xp, last = step.__array_namespace__(), first / 10 if self.final is None else self.final
        done = xp.minimum(step / self.steps, 1)
        ratio = 0.1 if self.final is None else last / (first + (first == 0))  # 0 stays 0, with no branch
        if self.shape == "exponential":
            return first * ratio**done
        if self.shape == "harmonic":
            return first / (1 - done + done / ratio)
        done = (1 - xp.cos(xp.pi * done)) / 2 if self.shape == "cosine" else done
        return first * (1 - done) + last * done

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        if not isinstance(value, str | dict | Schedule):
            raise ValueError("should be a shape or a table")
        return {"shape": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _reaches_its_end(self) -> Self:
        if self.final == 0 and self.shape in _BY_RATIO:
            raise ValueError('this shape never reaches 0, so raise final, or use "linear" or "cosine"')
        return self


CONSTANT = Schedule.model_construct(shape="constant")

_SCHEDULE = 'over the run: a shape such as "cosine", or a table of shape, final and steps.'

SIGMA = (
    "The standard deviation of the noise on each weight. "
    'Outside a hybrid, "auto" tries several values before the first step and picks one.'
)

Population = Annotated[
    Whole, Field(ge=2, le=MOST_MEMBERS, description="The number of members. A mirrored pair counts as two.")
]
SigmaSchedule = Annotated[Schedule, Field(description=f"How sigma changes {_SCHEDULE}")]
LrSchedule = Annotated[Schedule, Field(description=f"How lr changes {_SCHEDULE}")]


def unpaired(population: int) -> str:
    """Return the error message for an odd population of mirrored members."""
    return f"members come in mirrored pairs, so use {population - 1} or {population + 1}"
