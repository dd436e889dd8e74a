"""The zip that `model.save` writes: the algorithm's attributes as JSON, and the policy's tensors."""

import base64
import io
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.control.policy.sb3 import pickles
from covey.errors import UsageError

_MOST_BYTES = 2**28
_STORAGES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8"}


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Refuse the file if anything goes wrong. Its bytes decide which exception is raised, so any can be."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:200]
        raise UsageError(
            f"{path} is damaged, or is not {what} ({cause}). Copy it again, or load and save it with a "
            "current Stable-Baselines3."
        ) from None


def check_size(path: Path, size: int) -> None:
    if size > _MOST_BYTES:
        raise UsageError(
            f"{path} holds {size / 2**20:,.0f} MiB to read, and the limit is {_MOST_BYTES // 2**20} MiB. "
            "Use a smaller model."
        )


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as outer:
            if not {"data", "policy.pth"} <= set(outer.namelist()):
                raise UsageError(
                    f"{path} is a zip, but not a model of Stable-Baselines3: it lacks data or policy.pth. "
                    "Name the file that model.save wrote. If this is a packed run or folder, unpack it first."
                )
            self.data: dict[str, Any] = json.loads(self._read(outer, "data"))
            self._state_dict = self._read(outer, "policy.pth")

    def pickled(self, key: str) -> Any:
        """Return the description of an attribute that JSON could not hold, or None if it has no value."""
        entry = self.data.get(key)
        return entry and pickles.described(base64.b64decode(entry[":serialized:"]))

    def tensors(self, prefixes: tuple[str, ...]) -> dict[str, NDArray[np.float64]]:
        """Return the policy's tensors whose names start with one of the prefixes, in their saved order."""
        tensors, size = {}, 0
        with zipfile.ZipFile(io.BytesIO(self._state_dict)) as inner:
            folder = inner.namelist()[0].partition("/")[0]
            for name, record in pickles.described(self._read(inner, f"{folder}/data.pkl")).items():
                if not name.startswith(prefixes):
                    continue
                (_, storage, key, *_), offset, shape, strides = record.args[:4]
                dtype, data = np.dtype(_STORAGES[storage.name]), self._read(inner, f"{folder}/data/{key}")
                # Tensors can share a storage or repeat its elements, so the file's size is no bound.
                size += max(len(data), dtype.itemsize * math.prod(map(int, shape)))
                check_size(self.path, size)
                start, *steps = (dtype.itemsize * int(x) for x in (offset, *strides))
                tensors[name] = np.ndarray(shape, dtype, data, start, steps).astype(np.float64)
        return tensors

    def _read(self, archive: zipfile.ZipFile, name: str) -> bytes:
        info = archive.getinfo(name)
        check_size(self.path, info.file_size)
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it has an unusual compression")  # which zipfile would expand without a bound
        with archive.open(info) as member:
            return member.read(info.file_size)
