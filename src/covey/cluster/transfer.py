"""What a worker is sent once, and not at each step: the user's files, and a snapshot of the trainer."""

import glob
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from covey import catalog
from covey.reference import file_of, with_file
from covey.run.protocols import Arrays, Model
from covey.system.files import sha256


class Snapshot(NamedTuple):
    """A model and a trainer's state in a checkpoint's formats, so a worker starts as a resumed run does."""

    kind: str
    files: dict[str, bytes]
    state: Arrays

    @classmethod
    def of(cls, model: Model, state: Arrays) -> Self:
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder))
            return cls(model.kind, {path.name: path.read_bytes() for path in Path(folder).iterdir()}, state)

    def model(self) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self.files.items():
                Path(folder, name).write_bytes(data)
            model: Model = catalog.model_class(self.kind).load(Path(folder))
            return model


class Listing(NamedTuple):
    """The user's files, as the driver has them."""

    hashes: dict[str, str]
    directory: str
    imports: list[str]  # the entries of sys.path that contain any of the files

    @classmethod
    def of(cls, hashes: dict[str, str], directory: Path) -> Self:
        entries = [Path(entry).resolve() for entry in sys.path]
        imports = [str(entry) for entry in entries if any(Path(x).is_relative_to(entry) for x in hashes)]
        return cls(hashes, str(directory), imports)

    def read(self) -> dict[str, bytes]:
        return {path: Path(path).read_bytes() for path in self.hashes}

    def is_here(self) -> bool:
        try:
            return Path(self.directory).is_dir() and all(sha256(Path(x)) == h for x, h in self.hashes.items())
        except OSError:
            return False

    def write(self, files: Mapping[str, bytes], root: str) -> None:
        """Write each file at its full path below `root`, so that the files find each other as before."""
        Path(root + self.directory).mkdir(parents=True)
        for path, data in files.items():
            Path(root + path).parent.mkdir(parents=True, exist_ok=True)
            Path(root + path).write_bytes(data)
        for folder, _, _ in list(os.walk(root)):  # link what this node has beside the files, such as meshes
            for entry in glob.iglob(glob.escape(folder.removeprefix(root)) + "/*", include_hidden=True):
                with suppress(FileExistsError):
                    os.symlink(entry, root + entry)

    def paths(self, task: Mapping[str, Any]) -> set[str]:
        """Return the listed files, and any folders of them that the task names as its data."""
        named = (str(task.get(key)) for key in ("train", "test"))
        return {*self.hashes, *(x for x in named if any(Path(y).is_relative_to(x) for y in self.hashes))}


def relocated(value: Any, paths: Collection[str], root: str) -> Any:
    """Put `root` before each of `paths` in a part of a recipe, whether alone or as in `mjx:PATH:Name`."""
    if isinstance(value, dict):
        return {key: relocated(x, paths, root) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [relocated(x, paths, root) for x in value]
    if isinstance(value, str) and (file := file_of(value)) in paths:
        return with_file(value, root + file)
    return value
