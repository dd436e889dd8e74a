"""Importing the user's code, listing its files, and describing what it raised."""

import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.errors import UsageError, suggest

_NOT_THE_USERS = (Path(__file__).resolve().parent, Path(sysconfig.get_path("stdlib")).resolve())
_IMPORTED_WITH: dict[str, set[Path]] = {}


def load(file: str, name: str) -> Any:
    before = set(sys.modules)
    module = _import(Path(file))
    _IMPORTED_WITH.setdefault(file, set()).update(_files(sys.modules.keys() - before))
    if not callable(getattr(module, name, None)):
        mine = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UsageError(f'{file} has no class or function "{name}". {suggest(name, mine) if mine else ""}')
    return getattr(module, name)


def _import(path: Path) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    # As for a script, its neighbours come first. Later they come last, or a rich.py would hide that package.
    sys.path.insert(0, str(root))
    sys.path += [folder for folder in {str(root), str(path.parent)} if folder not in sys.path[1:]]
    try:
        if root != path.parent:  # part of a package, so it may import relatively
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        # Under a name of its own, or a file called random.py would replace that module.
        spec = importlib.util.spec_from_file_location(f"covey_user_{path.stem.replace('.', '_')}", path)
        assert spec and spec.loader  # holds for any .py file
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    finally:
        sys.path.remove(str(root))


def imported_files() -> list[Path]:
    """The modules now imported that belong neither to Python nor to an installed package."""
    return _files(list(sys.modules))


def imported_with(file: str) -> list[Path]:
    """A file that has been loaded, and the user's modules that it was the first to import."""
    return sorted(path for path in {Path(file), *_IMPORTED_WITH.get(file, ())} if path.is_file())


def _files(modules: Iterable[str]) -> list[Path]:
    return own(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in modules)


def describe(error: BaseException) -> str:
    """The exception, and the line of the user's code that it came from, in place of a traceback."""
    summary = f"{type(error).__name__}: {error}"[:2000].removesuffix(": ")
    if isinstance(error, UsageError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if own([frame.filename])]
    if not frames:
        return summary
    return f"{summary}\nat {frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}"


def own(files: Iterable[object]) -> list[Path]:
    paths = {Path(file) for file in files if isinstance(file, str) and "-packages" not in file}
    real = {path.resolve() for path in paths if path.is_file()}
    return sorted(path for path in real if not any(map(path.is_relative_to, _NOT_THE_USERS)))
