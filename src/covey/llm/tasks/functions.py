"""The user's reward functions, called as TRL's GRPOTrainer calls them."""

import asyncio
import copy
import inspect
import os
import threading
from collections.abc import Awaitable, Sequence
from decimal import Decimal
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from covey import usercode
from covey.errors import UsageError
from covey.llm.tasks import data_files
from covey.llm.tasks.protocol import Reply
from covey.reference import Reference

SUPPLIED = ("prompts", "completions", "completion_ids")


class RewardFunction:
    def __init__(self, reference: Reference) -> None:
        file, name = reference.file, reference.name
        if not Path(file).is_file():
            raise UsageError(f"task.reward names {file}, which does not exist.")
        try:
            self._function = reference.load()
        except (Exception, SystemExit) as error:
            raise UsageError(f"Cannot load task.reward: {usercode.describe(error)}") from None
        self.file, self._name = Path(file), f"{Path(file).name}:{name}"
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

    def __call__(self, prompt: Any, replies: Sequence[Reply], row: dict[str, Any]) -> list[float | None]:
        """Return the rewards of a group, which is all the replies to one row's prompt."""
        texts = [str(reply) for reply in replies]
        completions: list[Any] = (
            texts if isinstance(prompt, str) else [[{"role": "assistant", "content": x}] for x in texts]
        )
        # Cells are copied, so that a function which changes one affects neither the data nor other replies.
        offered = {
            name: [copy.deepcopy(cell) for _ in replies]
            for name, cell in (row | {"prompts": prompt}).items()
            if self._takes(name)
        }
        offered |= {"completions": completions, "completion_ids": [list(one.token_ids) for one in replies]}
        result = self._function(**{name: column for name, column in offered.items() if self._takes(name)})
        if inspect.isawaitable(result):
            result = asyncio.run_coroutine_threadsafe(_awaited(result), _loop(os.getpid())).result()
        values = _unwrapped(result)
        if isinstance(values, list | tuple) and len(values) == len(replies):
            values = [_unwrapped(value) for value in values]
            if all(value is None or isinstance(value, Real | Decimal) for value in values):
                return [None if value is None else float(value) for value in values]
        raise TypeError(
            f"{self._name} must return a list with one number or None for each completion. It was given "
            f"{len(replies)}, and returned {repr(result)[:200]}."
        )

    def _takes(self, name: str) -> bool:
        return self._takes_any or name in self.named


def _unwrapped(value: Any) -> Any:
    """Convert NumPy and torch values to Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """Return the process's one event loop. An async client stays bound to the loop that it first ran on."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
