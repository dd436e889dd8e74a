"""One checkpoint: an immutable folder that holds a model and the trainer's state."""

import shutil
from pathlib import Path
from typing import Any

from covey import catalog
from covey.run import files
from covey.run.protocols import Arrays, Trainer

MANIFEST = "checkpoint.json"
STATE = "state.safetensors"


class Manifest(files.Record):
    kind: str
    sha256: dict[str, str]


def write(folder: Path, trainer: Trainer) -> None:
    from safetensors.numpy import save

    shutil.rmtree(folder, ignore_errors=True)  # left by a save that was never committed
    folder.mkdir(parents=True)
    model = trainer.model()
    model.save(folder)
    (folder / STATE).write_bytes(save(trainer.state()))
    written = sorted(folder.iterdir())
    for path in written:
        files.sync(path)
    hashes = {path.name: files.sha256(path) for path in written}
    files.write_record(folder / MANIFEST, Manifest(kind=model.kind, sha256=hashes))
    files.sync(folder.parent)


def load_model(folder: Path) -> Any:
    manifest = files.read_record(folder / MANIFEST, Manifest)
    _verify(folder, {name: digest for name, digest in manifest.sha256.items() if name != STATE})
    return catalog.model_class(manifest.kind).load(folder)


def load_state(folder: Path) -> Arrays:
    from safetensors.numpy import load

    _verify(folder, {STATE: files.read_record(folder / MANIFEST, Manifest).sha256.get(STATE, "")})
    return load((folder / STATE).read_bytes())


def _verify(folder: Path, hashes: dict[str, str]) -> None:
    for name, digest in hashes.items():
        if not (folder / name).is_file():
            raise files.damaged(folder / name, "is missing")
        if files.sha256(folder / name) != digest:
            raise files.damaged(folder / name, "has changed since it was saved")
