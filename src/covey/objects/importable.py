"""Decides whether another process would get the same class or function by importing it."""

import ast
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType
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


def is_changed(module: ModuleType) -> bool:
    """Return whether a constant of the user's module, or of a class in it, differs from what its file says.

    A notebook often sets one, as in `envs.WIND = 3`, which a process that imports the file would not see.
    """
    if not (file := users_file(module)):
        return False
    try:
        return _differs(ast.parse(file.read_bytes()), module)
    except SyntaxError:  # it is being edited
        return True


def _differs(tree: ast.Module | ast.ClassDef, owner: object) -> bool:
    statements = (x for x in tree.body if not isinstance(x, ast.FunctionDef | ast.ClassDef))
    stores = (x for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Name))
    assignments = Counter(x.id for x in stores if isinstance(x.ctx, ast.Store))
    for statement in tree.body:
        match statement:
            case ast.ClassDef(name=name) if _differs(statement, vars(owner).get(name, object)):
                return True
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                try:
                    written = ast.literal_eval(value)
                except (ValueError, TypeError):
                    continue
                # None or an empty container is a place for the module's own state, and not a constant.
                is_constant = assignments[name] == 1 and written not in (None, [], {})
                if is_constant and _is_other(vars(owner).get(name, written), written):
                    return True
    return False


def _is_other(value: object, written: object) -> bool:
    """A class may wrap what its body says, as an enum does, so only plain values are compared."""
    is_plain = isinstance(value, bool | int | float | str | list | tuple | dict) or hasattr(value, "dtype")
    return is_plain and repr(value) != repr(written) and not hasattr(value, "_name_")
