"""Folders of runs that a released Covey wrote, with the user's files that they name."""

import hashlib
import json
import shutil
from pathlib import Path

FORMAT_1 = Path(__file__).with_name("release") / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")  # its runs name the files of FORMAT_1
FAMILIES = sorted(path.parent.name for path in FORMAT_1.glob("*/run.json"))
OTHER_METHODS = sorted(f"methods/{path.name}" for path in FORMAT_1.glob("methods/*"))
LATER_FORMATS = sorted(f"format-2/{path.parent.name}" for path in FORMAT_2.glob("*/run.json"))
STORED_AT = "/project"


def relocate(project, old, new):
    """Runs name files by their absolute paths, and a checkpoint holds the hashes of its own."""
    for pattern in ("recipe.toml", "run.json", "model.json", "sweep.json"):
        for file in project.rglob(pattern):
            file.write_text(file.read_text().replace(old, new))
    for manifest in project.rglob("checkpoint.json"):
        record = json.loads(manifest.read_text())
        record["sha256"]["model.json"] = hashlib.sha256(
            manifest.with_name("model.json").read_bytes()
        ).hexdigest()
        manifest.write_text(json.dumps(record, indent=1) + "\n")


def unpacked(folder):
    project = shutil.copytree(FORMAT_1, folder / "project")
    shutil.copytree(FORMAT_2, project / FORMAT_2.name)
    relocate(project, STORED_AT, str(project))
    return project
