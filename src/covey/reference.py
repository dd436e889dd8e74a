"""How a recipe names the user's own code: `file.py:Name`, or `python:...` for an object of the program's."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from covey import usercode
from covey.errors import UsageError
from covey.objects import held

DEVICE_PREFIXES = ("jax:", "mjx:", "playground:")
CONTROL_PREFIXES = ("gym:", *DEVICE_PREFIXES)
_MJX = "mjx:"


@dataclass(frozen=True)
class Reference:
    """A class or function in one of the user's files. Parsing one reads no file and imports nothing.

    >>> from covey.reference import Reference
    >>> reference = Reference.parse("rewards/brief.py:reward")
    >>> reference.file, reference.name
    ('rewards/brief.py', 'reward')
    >>> Reference.parse("gym:Hopper-v5") is None
    True
    """

    file: str  # for an object that was given from Python, its whole name
    name: str
    prefix: str = ""  # "mjx:" for a robot that runs on MJX

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the reference that `text` spells, or None if it names no code of the user's."""
        file, _, name = text.rpartition(":")
        if text.startswith(held.PREFIX) and (label := held.label_of(text) or (":" in file and name)):
            return None if label == held.ROWS else cls(text, label)
        return cls(file, name) if file.endswith(".py") and not text.startswith(CONTROL_PREFIXES) else None

    @classmethod
    def parse_task(cls, text: str) -> Self | None:
        """Like `parse`, but also accept `mjx:file.py:Name`, which only a task can be."""
        reference = cls.parse(text.removeprefix(_MJX))
        return replace(reference, prefix=_MJX) if reference and text.startswith(_MJX) else reference

    @property
    def is_object(self) -> bool:
        return self.file.startswith(held.PREFIX)

    @property
    def files(self) -> list[Path]:
        return [] if self.is_object else [Path(self.file)]

    def exists(self) -> bool:
        return held.is_held(self.file) if self.is_object else Path(self.file).is_file()

    def require(self, key: str, advice: str = "") -> None:
        """Refuse code that is not there. `key` is the setting that names it, and `advice` is for a file."""
        if self.is_object:
            held.require(key, self.file)
        elif not self.exists():
            raise UsageError(f"{key} names {self.file}, and there is no such file. {advice}".strip())

    def at(self, file: str) -> Self:
        """Return the same reference to a file in another place."""
        return self if self.is_object else replace(self, file=file)

    def load(self) -> Any:
        """Import the file, and return the class or function."""
        return held.get(self.file) if self.is_object else usercode.load(self.file, self.name)

    def __str__(self) -> str:
        return self.prefix + (self.file if self.is_object else f"{self.file}:{self.name}")


def file_of(text: str) -> str:
    """Return the file of a reference. Any other text, such as a plain path, is returned as it is."""
    reference = Reference.parse_task(text)
    return reference.file if reference else text


def with_file(text: str, file: str) -> str:
    """Return a reference, or a plain path, with another file in place of its own."""
    reference = Reference.parse_task(text)
    return str(reference.at(file)) if reference else file
