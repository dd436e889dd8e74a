"""Decides whether another process would get the same class or function by importing it."""

import ast
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from covey import usercode


def module_of(thing: Any) -> ModuleType | None:
    """Return the module that has `thing` under its own name. A script or a notebook does not count."""
    name, module = getattr(thing, "__qualname__", None), sys.modules.get(getattr(thing, "__module__", ""))
    is_main = module is sys.modules["__main__"]
    is_found = isinstance(name, str) and getattr(module, name, None) is thing
    return module if is_found and not is_main and getattr(module, "__file__", None) else None


def users_file(module: ModuleType) -> Path | None:
    """Return the module's source, if that is the user's and not an installed package's."""
    return next((path for path in usercode.user_files([module.__file__]) if path.suffix == ".py"), None)


def changed_modules(used: Iterable[str]) -> set[str]:
    """Return the user's modules, among `used` and their imports, that another process would find different.

    A notebook often sets a constant, as in `config.WIND = 3`, which a process that imports the file would not
    see. Nor would it in any module that imports that one.
    """
    importers, changed = defaultdict[str, set[str]](set), set[str]()
    waiting = [*(seen := {*used})]
    for name in waiting:
        module = sys.modules.get(name)
        is_file = module is not sys.modules["__main__"] and hasattr(module, "__file__")
        if not (module and is_file and (file := users_file(module))):
            continue
        if _is_changed(module, file):
            changed.add(name)
        for imported in {*map(_home, [*vars(module).values()])}:
            importers[imported].add(name)
            waiting += {imported} - seen
            seen.add(imported)
    while affected := {name for one in changed for name in importers[one]} - changed:
        changed |= affected
    return changed


def _home(value: object) -> str:
    """Return the name of a module, or of the one that defines a function, a class or an object's class."""
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if isinstance(value, FunctionType | type) else type(value)).__module__


def _is_changed(module: ModuleType, file: Path) -> bool:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # it is being edited
        return True
    written = {*_behaviour(compile(tree, file, "exec", dont_inherit=True))}
    classes = (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__)
    functions = (x for owner in (module, *classes) for x in vars(owner).values() if type(x) is FunctionType)
    own = (x.__code__ for x in functions if x.__code__.co_filename == module.__file__)
    is_outdated = not all(written.issuperset(_behaviour(code)) for code in own)  # edited, and not reloaded
    return is_outdated or _differs(tree, module, _own_state(tree))


def _behaviour(code: CodeType) -> Iterator[object]:
    """Describe some code, and each function inside it, without their line numbers."""
    yield code.co_name, code.co_code, code.co_names, *(x for x in code.co_consts if type(x) is not CodeType)
    for inner in (x for x in code.co_consts if type(x) is CodeType):
        yield from _behaviour(inner)


def _own_state(tree: ast.Module) -> set[str]:
    """Return the names of the module's counters, and of the private variables that its functions set."""
    names: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.AugAssign(ast.Name(name) | ast.Attribute(ast.Name(), name), value=ast.Constant(1)):
                names.add(name)
            case ast.Global(declared):
                names.update(name for name in declared if name.startswith("_"))
    return names


def _differs(tree: ast.Module | ast.ClassDef, owner: object, state: set[str]) -> bool:
    """Return whether a module or a class has another constant than its file says, or a notebook's code."""
    if any(_home(value) == "__main__" for value in [*vars(owner).values()]):
        return True
    statements = (x for x in tree.body if not isinstance(x, ast.FunctionDef | ast.ClassDef))
    stores = (x for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Name))
    assignments = Counter(x.id for x in stores if isinstance(x.ctx, ast.Store))
    for statement in tree.body:
        match statement:
            case ast.ClassDef(name=name) if _differs(statement, vars(owner).get(name, object), state):
                return True
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                try:
                    written = ast.literal_eval(value)
                except (ValueError, TypeError):
                    continue
                # None or an empty container is a place for the module's own state, and not a constant.
                is_constant = assignments[name] == 1 and name not in state and written not in (None, [], {})
                if is_constant and _is_other(vars(owner).get(name, written), written):
                    return True
    return False


def _is_other(value: object, written: object) -> bool:
    """A class may wrap what its body says, as an enum does, so only plain values are compared."""
    is_plain = isinstance(value, bool | int | float | str | list | tuple | dict) or hasattr(value, "dtype")
    return is_plain and repr(value) != repr(written) and not hasattr(value, "_name_")
