"""Checks that a local folder still holds the model that a run or an adapter was built on.

A hub model needs none of this, because its commit fixes its files.
"""

import os
from collections.abc import Callable
from pathlib import Path

from covey.errors import UsageError
from covey.run.folder import RunFolder
from covey.run.places import export_places
from covey.system.files import sha256

Hashes = dict[str, str]  # the SHA-256 of each file, by its path inside the folder

# These are the files that transformers reads. Any other file in the folder, such as a score, may change.
TOKENIZER = (
    "tokenizer*.json",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "chat_template.*",
    "additional_chat_templates/*",
)
MODEL = (
    *TOKENIZER,
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*.index.json",
    "*.safetensors",
    "pytorch_model*.bin",
)
# Every run has recorded the files with these endings. Only some runs have recorded the others.
_ALWAYS_RECORDED = (".json", ".jinja", ".safetensors")


def model_files(folder: Path, patterns: tuple[str, ...] = MODEL) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def identify(
    name: str,
    recorded: Hashes | None,
    patterns: tuple[str, ...] = MODEL,
    moved: Callable[[str], str] | None = None,
) -> tuple[str, Hashes | None]:
    """Find the model that was recorded at `name`, and return its folder and hashes.

    If no hashes were recorded, whatever model is in the folder is accepted.
    """
    if not os.path.isabs(name):
        return name, None
    expected, changes = Path(moved(name) if moved else name), {}
    places = dict.fromkeys([*export_places(expected), *export_places(Path(name))] if recorded else [expected])
    for folder in filter(Path.is_dir, places):
        found = {str(path.relative_to(folder)): sha256(path) for path in model_files(folder, patterns)}
        changes[folder] = recorded and _change(recorded, found, patterns)
        if not changes[folder]:
            return str(folder), found
    if change := changes.get(expected):
        raise UsageError(
            f"Cannot load the model that training started from, because {expected} holds another: {change}. "
            "Put the original files back. To build on what is there now, train a new run with it as "
            "model.name."
        )
    return name, recorded  # the folder is missing, which is an error only once its files are needed


def was_at(name: str, original: str) -> bool:
    """Whether a model is at `original`, or has been set aside from there."""
    return name == original or Path(name) in export_places(Path(original))


def recorded_by_run(run: RunFolder, checkpoint: Path, name: str) -> Hashes | None:
    """Return the base model's hashes from run.json, for a checkpoint that does not hold them itself."""
    provenance, step = run.provenance(), int("0" + "".join(filter(str.isdecimal, checkpoint.resolve().name)))
    current = [provenance, *(change for change in provenance.changes if change.step < step)][-1]
    paths = {Path(path): digest for path, digest in current.files.items()}
    return {path.name: digest for path, digest in paths.items() if path.parent == Path(name)} or None


def _change(recorded: Hashes, found: Hashes, patterns: tuple[str, ...]) -> str | None:
    for name, digest in recorded.items():
        if found.get(name) != digest and any(map(Path(name).match, patterns)):
            return f"{name} {'has changed' if name in found else 'is gone'}"
    added = (name for name in found if name not in recorded and "/" not in name)
    return next((f"{name} is new" for name in added if name.endswith(_ALWAYS_RECORDED)), None)
