"""The user's reward functions, called as TRL's GRPOTrainer calls them."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

from covey import usercode
from covey.errors import UsageError
from covey.llm.tasks import data_files
from covey.llm.tasks.protocol import Reply, TrainerState
from covey.reference import Reference

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")

Rewards = list[float | None]


class RewardFunction:
    def __init__(self, reference: Reference) -> None:
        file, name = reference.file, reference.name
        reference.require("task.reward")
        try:
            self._function = reference.load()
        except (Exception, SystemExit) as error:
            raise UsageError(f"Cannot load task.reward: {usercode.describe(error)}") from None
        self.files, self._name = reference.files, name if reference.is_object else f"{Path(file).name}:{name}"
        parameters = inspect.signature(self._function).parameters.values()
        if inspect.isclass(self._function) or any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise UsageError(f"{self._name} must be a function such as `def {name}(completions, **columns)`.")
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def check(self, table: data_files.Table) -> None:
        for name, parameter in self.named.items():
            if parameter.default is parameter.empty and name not in SUPPLIED:
                table.require(
                    name,
                    f"{self._name} asks for it. Name each parameter after a column or one of "
                    f"{', '.join(SUPPLIED)}, or give it a default.",
                )

    def __call__(
        self, prompt: Any, replies: Sequence[Reply], row: dict[str, Any], state: TrainerState
    ) -> Rewards | Callable[[], Awaitable[Rewards]]:
        """Return the rewards of all the replies to one row's prompt, or a way to await them."""
        completions = [
            str(reply) if isinstance(prompt, str) else copy.deepcopy([*reply.earlier, reply.message])
            for reply in replies
        ]
        # Cells are copied, so that a function which changes one affects neither the data nor other replies.
        offered: dict[str, Any] = {
            name: [copy.deepcopy(cell) for _ in replies]
            for name, cell in (row | {"prompts": prompt}).items()
            if self._takes(name)
        }
        offered |= {"completions": completions, "completion_ids": [list(one.token_ids) for one in replies]}
        logged = defaultdict[str, list[float]](list)
        offered |= {"trainer_state": state, "log_extra": partial(_log_extra, replies)}
        offered["log_metric"] = partial(_log_metric, replies, logged)
        call = partial(self._function, **{name: x for name, x in offered.items() if self._takes(name)})
        result = None if inspect.iscoroutinefunction(self._function) else call()
        if not (inspect.iscoroutinefunction(self._function) or inspect.isawaitable(result)):
            return self._checked(result, len(replies))

        async def awaited() -> Rewards:
            return self._checked(await (result or call()), len(replies))

        return awaited

    def _checked(self, result: object, count: int) -> Rewards:
        values = _unwrapped(result)
        if isinstance(values, list | tuple) and len(values) == count:
            values = [_unwrapped(value) for value in values]
            if all(value is None or isinstance(value, Real | Decimal) for value in values):
                return [None if value is None else float(value) for value in values]
        raise TypeError(
            f"{self._name} must return a list with one number or None for each completion. It was given "
            f"{count}, and returned {repr(result)[:200]}."
        )

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self.named


def _unwrapped(value: Any) -> Any:
    """Convert NumPy and torch values to Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _log_metric(replies: Sequence[Reply], logged: dict[str, list[float]], name: str, value: float) -> None:
    """Note the mean of a call's values on each of its replies, so that a step logs the mean of them all."""
    logged[name].append(float(value))
    for reply in replies:
        reply.note(**{f"metrics/{name}": fmean(logged[name])})


def _log_extra(replies: Sequence[Reply], column: str, values: Sequence[object]) -> None:
    if len(values) != len(replies):
        raise ValueError(
            f"log_extra needs one value for each completion, and got {len(values)} for {len(replies)}"
        )
    for reply, value in zip(replies, values, strict=True):
        reply.extras[str(column)] = str(_unwrapped(value))
