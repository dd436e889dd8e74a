"""The user's own language task, `file.py:Name`."""

from typing import Any

from pydantic import Field

from covey.errors import UsageError
from covey.llm.tasks.generated import Drawn
from covey.llm.tasks.protocol import LanguageTaskSettings, TaskSource
from covey.reference import Reference


class Custom(LanguageTaskSettings):
    """Your own language task: a class with problem(random) and play(problem). sft needs demonstrate too."""

    args: dict[str, Any] = Field(default={})
    """Keyword arguments for your class."""

    def open(self) -> TaskSource:
        reference = Reference.parse(self.name)
        assert reference
        reference.require("task.name")
        task = reference.load()(**self.args)
        for method in ("problem", "play"):
            if not callable(getattr(task, method, None)):
                raise UsageError(
                    f"{reference.name} has no method `{method}`. A language task needs problem(random) and "
                    "play(problem); for a control task, leave out model.name and use a control method."
                )
        problems = Drawn(task.problem)
        problems.check_repeats()
        demonstrate = getattr(task, "demonstrate", None)
        return TaskSource(problems, task.play, reference.files, may_draw=True, demonstrate=demonstrate)
