"""The MuJoCo files that a task depends on. MuJoCo reads them in C, where Python cannot see it happen."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from covey import usercode

_SUFFIXES = (".xml", ".urdf", ".mjb")
_QUOTED = re.compile(r"""["']/?([^"'{}\n]{1,200}\.(?:xml|urdf|mjb))["']""")


def model_files(xml: object, code: Iterable[Path], args: dict[str, Any]) -> list[Path]:
    """Return the user's model files, with the files that they include and their meshes.

    `xml` is the model that the environment is known to have. The environment may also load a model by itself,
    so every model that its `code` or its `args` name counts too.
    """
    if not (mujoco := sys.modules.get("mujoco")):
        return []
    given = (value for value in args.values() if isinstance(value, str) and value.endswith(_SUFFIXES))
    models = {model for model in (xml, *given, *_named_in(code)) if usercode.user_files([model])}
    files = list(models)
    for model in models:
        with suppress(mujoco.FatalError):  # the file is not MJCF
            files += mujoco.mju_getXMLDependencies(model)
    return usercode.user_files(files)


def _named_in(code: Iterable[Path]) -> Iterator[str]:
    for file in code:
        for name in _QUOTED.findall(file.read_text(errors="replace")) if file.suffix == ".py" else ():
            yield from (name, f"/{name}", str(file.parent / name))
            yield from map(str, file.parent.glob(f"*/{Path(name).name}"))  # as in HERE / "assets" / name
