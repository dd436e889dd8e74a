"""The folder from which a function's search goes on after a kill. Nothing in it is a pickle.

`search.json` has the arguments, `state.safetensors` the search after its last whole step, and `values.jsonl`
the evaluations that have finished since.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from covey.errors import RunError, UsageError, printable
from covey.run.protocols import Arrays
from covey.system import files
from covey.system.lock import LOCK, locked

FORMAT = 1
_ARGUMENTS, _STATE, _VALUES = "search.json", "state.safetensors", "values.jsonl"
_ELSEWHERE = "choose another out"


class _Search(files.Record):
    search_format: int
    function: str  # a digest of f's code and the values that it uses, or empty for ask and tell
    arguments: dict[str, str]  # each as JSON


class SearchFolder:
    def __init__(self, out: str | os.PathLike[str], function: str = "") -> None:
        if not isinstance(out, str | os.PathLike) or out == "":
            raise UsageError(f"out is {out!r:.80}. It must be the path of a folder.")
        self._path, self._function = Path(out).expanduser().absolute(), function
        self.is_edited = False  # whether the saved search began with another digest of f
        self._held = False
        self._digest = b""  # of the state which was read or written last

    def __str__(self) -> str:
        return str(self._path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create the folder if need be, and keep other searches out of it. The blocks may nest."""
        if self._held:
            yield
            return
        with ExitStack() as stack:
            try:
                self._require_own()
                self._path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked(self._path))
                except UsageError:
                    raise UsageError(f"Another search is running in {self}. Wait, or {_ELSEWHERE}.") from None
            except OSError as error:
                raise UsageError(f"{self} cannot be the search's folder: {error.strerror}.") from None
            self._held = True
            stack.callback(setattr, self, "_held", False)
            yield

    def open(self, arguments: dict[str, Any]) -> Arrays | None:
        """Record the arguments of a new search, or check those of a saved one and return its state."""
        texts = {name: json.dumps(value, default=_plain) for name, value in arguments.items()}
        search = _Search(search_format=FORMAT, function=self._function, arguments=texts)
        with self.held():
            if (self._path / _ARGUMENTS).exists():
                saved = self._read_search()
                if (self._path / _STATE).exists() or (self._path / _VALUES).exists():
                    self._require_same(saved, search)
                    search = saved
            files.write_record(self._path / _ARGUMENTS, search)
            if not (self._path / _STATE).exists():
                return None
            self._digest = self._saved_digest()
            with suppress(safetensors.SafetensorError):
                arrays = safetensors.numpy.load_file(self._path / _STATE)
                if arrays.pop("digest", np.empty(0)).tobytes() == _digest(arrays):
                    return arrays
        raise self._damaged(_STATE)

    def save(self, arrays: Arrays) -> None:
        digest = _digest(arrays)
        with self.held(), self._writing():
            if self._saved_digest() != self._digest:
                raise UsageError(
                    f"Another optimizer has changed the search in {self}. Make a new one with the same "
                    "arguments, which continues from there."
                )
            arrays = {**arrays, "digest": np.frombuffer(digest, np.uint8)}
            files.replace(self._path / _STATE, files.as_safetensors(arrays))
            self._digest = digest
            self.forget_values()

    def values(self) -> dict[str, float]:
        """Return the values that were recorded since the last `save`, by their keys."""
        values: dict[str, float] = {}
        with suppress(FileNotFoundError):
            for line in (self._path / _VALUES).read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a kill may have cut the line short
                    values |= json.loads(line)
        return values

    def record(self, values: dict[str, float]) -> None:
        with self._writing(), (self._path / _VALUES).open("a") as file:
            file.write(f"\n{json.dumps(values)}")  # the line break comes first, to end a line that was cut

    def forget_values(self) -> None:
        (self._path / _VALUES).unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"The search cannot be saved in {self}: {error.strerror}. Once that is mended, the same call "
                "continues it."
            ) from None

    def _saved_digest(self) -> bytes:
        with (
            suppress(FileNotFoundError, safetensors.SafetensorError),
            safetensors.safe_open(self._path / _STATE, "np") as file,
        ):
            return bytes(file.get_tensor("digest"))
        return b""

    def _require_own(self) -> None:
        if not self._path.exists() or (self._path / _ARGUMENTS).exists():
            return
        for name in sorted(os.listdir(self._path)):
            if not name.startswith(LOCK) and name != _ARGUMENTS + files.PARTIAL:
                raise UsageError(
                    f"{self} holds {printable(name)}, and no search. Give out a new or empty folder."
                )

    def _read_search(self) -> _Search:
        try:
            saved = files.read_record(self._path / _ARGUMENTS, _Search)
        except UsageError:
            raise self._damaged(_ARGUMENTS) from None
        if saved.search_format > FORMAT:
            raise UsageError(f"A newer Covey wrote the search in {self}. Upgrade, or {_ELSEWHERE}.")
        return saved

    def _require_same(self, saved: _Search, search: _Search) -> None:
        for name, old in saved.arguments.items():
            if (new := search.arguments.get(name, "unset")) != old:
                difference = printable(f"{name} = {old:.200}, and this call has {new:.200}")
                raise UsageError(
                    f"The search in {self} has {difference}. Only steps and restarts may grow: give the same "
                    f"arguments, or {_ELSEWHERE}."
                )
        self.is_edited = saved.function != search.function

    def _damaged(self, name: str) -> UsageError:
        return UsageError(
            f"{self._path / name} is not as Covey wrote it. Restore it from a copy, or {_ELSEWHERE}."
        )


def _plain(value: Any) -> Any:
    """Spell a setting of a user's method that JSON does not know. A repr could hold an address."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else type(value).__name__


def _digest(arrays: Arrays) -> bytes:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.digest()
