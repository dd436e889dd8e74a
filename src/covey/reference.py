"""How a recipe names the user's own code: `file.py:Name`."""

from dataclasses import dataclass, replace
from typing import Any, Self

from covey import usercode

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

    file: str
    name: str
    prefix: str = ""  # "mjx:" for a robot that runs on MJX

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Return the reference that `file.py:Name` spells, or None for any other text."""
        file, _, name = text.rpartition(":")
        return cls(file, name) if file.endswith(".py") and not text.startswith(CONTROL_PREFIXES) else None

    @classmethod
    def parse_task(cls, text: str) -> Self | None:
        """Like `parse`, but also accept `mjx:file.py:Name`, which only a task can be."""
        reference = cls.parse(text.removeprefix(_MJX))
        return replace(reference, prefix=_MJX) if reference and text.startswith(_MJX) else reference

    def at(self, file: str) -> Self:
        """Return the same reference to a file in another place."""
        return replace(self, file=file)

    def load(self) -> Any:
        """Import the file, and return the class or function."""
        return usercode.load(self.file, self.name)

    def __str__(self) -> str:
        return f"{self.prefix}{self.file}:{self.name}"


def file_of(text: str) -> str:
    """Return the file of a reference. Any other text, such as a plain path, is returned as it is."""
    reference = Reference.parse_task(text)
    return reference.file if reference else text


def with_file(text: str, file: str) -> str:
    """Return a reference, or a plain path, with another file in place of its own."""
    reference = Reference.parse_task(text)
    return str(reference.at(file)) if reference else file
