"""Imports the user's code, lists the files that it depends on, and describes its exceptions."""

import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from covey.errors import UsageError, suggest

_NOT_THE_USERS = (Path(__file__).resolve().parent, Path(sysconfig.get_path("stdlib")).resolve())
# Most names can be ruled out without asking the file system: those folders, and "<frozen os>" and the like.
_NOT_THE_USERS_NAMES = ("<", *(f"{folder}{os.sep}" for folder in _NOT_THE_USERS))
_PREFIX = "covey_user_"
_IMPORTED_WITH: dict[str, set[Path]] = {}
_OPENED: dict[Path, bool] = {}  # each file that the user's code opened, and whether it was only read
# The modules that the user's files import, each with its path and its source at that time.
_HELPERS: dict[str, tuple[Path, bytes]] = {}
_ADOPTED: ContextVar[dict[str, ModuleType]] = ContextVar("adopted")  # by file
_LOADED: ContextVar[dict[str, ModuleType]] = ContextVar("loaded")  # the files that `once` has seen


def load(file: str, name: str) -> Any:
    """Import one of the user's files, and return the class or function called `name`."""
    root = _root(Path(file))
    _forget_outdated(root)
    known = set(sys.modules)
    try:
        with working_for(file):
            loaded = _LOADED.get({})
            module = loaded[file] = (
                loaded.get(file) or _ADOPTED.get({}).get(file) or _import(Path(file), root)
            )
    finally:
        for key in sys.modules.keys() - known:
            if not key.startswith(_PREFIX):
                paths = (path for path in _files([key]) if path.is_relative_to(root) and path.suffix == ".py")
                _HELPERS.update((key, (path, path.read_bytes())) for path in paths)
    if not callable(getattr(module, name, None)):
        defined = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise UsageError(
            f'{file} has no class or function "{name}". {suggest(name, defined) if defined else ""}'
        )
    return getattr(module, name)


@contextmanager
def adopting() -> Iterator[None]:
    """Inside this block, `load` takes the modules that are given to `adopt`, and does not run them again."""
    token = _ADOPTED.set({})
    try:
        yield
    finally:
        _ADOPTED.reset(token)


def adopt(file: str, module: ModuleType) -> None:
    _ADOPTED.get({})[file] = module


@contextmanager
def once() -> Iterator[None]:
    """Run each file only once inside this block, so that the functions from one file share its globals."""
    token = _LOADED.set({})
    try:
        yield
    finally:
        _LOADED.reset(token)


@contextmanager
def working_for(file: str) -> Iterator[None]:
    """Record in `imported_with(file)` the user's files that are imported or read inside this block."""
    watch_reads()
    modules, earlier = set(sys.modules), _OPENED.copy()
    _OPENED.clear()  # a file that the calling script wrote still counts as an input here
    try:
        yield
        _IMPORTED_WITH.setdefault(file, set()).update(_files(sys.modules.keys() - modules), _read_files())
    finally:
        _OPENED.update({path: _OPENED.get(path, True) and only_read for path, only_read in earlier.items()})


def _root(path: Path) -> Path:
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


def _forget_outdated(root: Path) -> None:
    """Unload the user's modules if one was edited or belongs to another project.

    Python imports a module only once, so a program that trains a second time would otherwise run old code.
    """

    def outdated(name: str, path: Path, text: bytes) -> bool:
        here = root.joinpath(*name.split("."))
        others = {x.resolve() for x in (here.with_suffix(".py"), here / "__init__.py") if x.is_file()} - {
            path
        }
        return bool(others) or not path.is_file() or path.read_bytes() != text

    if any(outdated(name, *helper) for name, helper in _HELPERS.items()):
        for name in _HELPERS:  # all of them, since one may hold objects that it imported from another
            sys.modules.pop(name, None)
        _HELPERS.clear()


def _import(path: Path, root: Path) -> ModuleType:
    # During the import the file's folder comes first, as it does for a script. Afterwards it comes last, so
    # that a user's rich.py does not hide that package.
    sys.path.insert(0, str(root))
    sys.path += [folder for folder in {str(root), str(path.parent)} if folder not in sys.path[1:]]
    try:
        if root != path.parent:  # the file is in a package, so it may use relative imports
            return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
        # The prefix stops a file called random.py from replacing the standard module.
        spec = importlib.util.spec_from_file_location(_PREFIX + path.stem.replace(".", "_"), path)
        assert spec and spec.loader  # holds for any .py file
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    finally:
        sys.path.remove(str(root))


def imported_files() -> list[Path]:
    """Return the user's imported modules and the data files that the user's code has read."""
    return sorted({*_files(list(sys.modules)), *_read_files()})


@cache
def watch_reads() -> None:
    """Start recording the files that the user's code reads, such as a table of reward weights."""
    sys.addaudithook(_note_open)


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    # An error here would surface in the `open` call that is being audited.
    with suppress(OSError, ValueError):
        name = os.path.abspath(os.fsdecode(arguments[0]))
        if name.endswith((".py", ".pyc")) or not _may_be_users(name) or not (caller := _caller()):
            return
        path = Path(name)
        # Record only the project's files, not system files, caches or the data of installed packages.
        for folder in (caller.parent, Path.cwd()):
            if path.is_relative_to(folder) and not re.search(r"(^|/)[._]", str(path.relative_to(folder))):
                _OPENED[path] = _OPENED.get(path, True) and not arguments[2] & (os.O_WRONLY | os.O_RDWR)


def _caller() -> Path | None:
    """Return the user's file that led to the current call, or None if Covey's own code did."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        file = frame.f_code.co_filename
        if file.startswith(str(_NOT_THE_USERS[0])):
            return None
        if user_files([file]):
            return Path(file)
    return None


def _read_files() -> set[Path]:
    return set(user_files(str(path) for path, only_read in list(_OPENED.items()) if only_read))


def imported_with(file: str) -> list[Path]:
    """Return a loaded file, with the user's files that it read or was the first to import."""
    return sorted(path for path in {Path(file), *_IMPORTED_WITH.get(file, ())} if path.is_file())


def _files(modules: Iterable[str]) -> list[Path]:
    return user_files(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in modules)


def describe(error: BaseException) -> str:
    """Return an exception and the line of the user's code that raised it, to show instead of a traceback."""
    summary = f"{type(error).__name__}: {error}"[:2000].removesuffix(": ")
    if isinstance(error, UsageError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_code(frame.filename)]
    if not frames:
        return summary
    return f"{summary}\nat {frames[-1].filename}, line {frames[-1].lineno}, in {frames[-1].name}"


def is_users_code(filename: str) -> bool:
    """Return whether a traceback's file is the user's. A notebook's cell is, although it is on no disk."""
    return bool(re.search(r"ipykernel_\d+|^<ipython-", filename)) or bool(user_files([filename]))


def user_files(files: Iterable[object]) -> list[Path]:
    """Return those of `files` that exist and do not belong to Covey, Python or an installed package."""
    paths = {Path(file) for file in files if isinstance(file, str) and _may_be_users(file)}
    real = {path.resolve() for path in paths if path.is_file()}
    return sorted(path for path in real if not any(map(path.is_relative_to, _NOT_THE_USERS)))


def _may_be_users(file: str) -> bool:
    return "-packages" not in file and not file.startswith(_NOT_THE_USERS_NAMES)
