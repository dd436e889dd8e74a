"""Reads a run folder. Reading needs no lock, so a run can be read while it trains."""

import itertools
import json
import logging
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import Field, field_validator
from pydantic_core import from_json

from covey.errors import UsageError
from covey.objects import held
from covey.recipe import loading
from covey.recipe.settings import Recipe
from covey.recipe.validation import validate
from covey.reference import Reference
from covey.run import checkpoint, migration
from covey.run.diagnostics.monitor import Finding
from covey.run.places import Places, first_place
from covey.run.protocols import Row
from covey.run.provenance import FORMAT, Provenance, Versioned
from covey.system import files

log = logging.getLogger(__name__)


class EvalConditions(files.Record):
    """The eval settings that a score depends on. Scores are comparable only if these are equal."""

    seed: int
    episodes: int
    temperature: float
    top_p: float = 1.0


class Best(files.Record):
    step: int
    reward: float | None
    failed: int
    eval: EvalConditions


class CheckpointIndex(files.Record):
    """The contents of checkpoints/index.json. Replacing this one file commits a checkpoint."""

    # The latest row is also stored here, because an evaluation may be added to it after the commit.
    row: Row
    metrics_bytes: int  # the length of metrics.jsonl before that row
    best: Best
    kept: list[int]
    findings: list[Finding] = Field(default=[])
    seconds: dict[str, float] = Field(default={})  # by activity, over all resumes
    baseline: Row | None = None  # step 0's evaluation, if a change caused it to be repeated
    former_bests: list[int] = Field(default=[])  # the steps that were best before each such change

    @field_validator("row")
    @classmethod
    def _has_counters(cls, row: Row) -> Row:
        if not all(isinstance(row.get(key), int | float) for key in ("step", "seconds", "samples")):
            raise ValueError("a row needs its counters")
        return row

    @property
    def latest(self) -> int:
        return int(self.row["step"])

    @property
    def steps(self) -> set[int]:
        return {self.latest, self.best.step, *self.kept, *self.former_bests}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.recipe_file = self.path / "recipe.toml"
        self.provenance_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.transcripts = self.path / "transcripts"
        self.index_file = self.checkpoints / "index.json"

    @classmethod
    def holding(cls, checkpoint: Path) -> Self | None:
        """Return the run that contains a checkpoint, or None if the checkpoint was copied out of its run."""
        run = cls(checkpoint.resolve().parent.parent)
        return run if run.provenance_file.is_file() and run.owns(checkpoint) else None

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def transcript(self, step: int) -> Path:
        return self.transcripts / f"step-{step:06d}.jsonl"

    def is_run(self) -> bool:
        """Return whether either marker file exists, so that a run that lost one is reported as damaged."""
        return self.provenance_file.exists() or self.index_file.exists()

    def owns(self, path: Path) -> bool:
        contents = (
            self.recipe_file,
            self.provenance_file,
            self.metrics_file,
            self.checkpoints,
            self.transcripts,
        )
        return any(path.resolve().is_relative_to(entry.resolve()) for entry in contents)

    def provenance(self) -> Provenance:
        if not self.path.exists():
            raise UsageError(f"There is no run folder at {self.path}. `covey train --out` makes one.")
        if not self.is_run():
            raise UsageError(f"{self.path} is not a run folder: it has no run.json. Name the --out of a run.")
        version = files.read_record(self.provenance_file, Versioned).format
        if version > FORMAT:
            raise UsageError(
                f"{self.path} has run format {version}, and this Covey reads up to {FORMAT}. Upgrade Covey."
            )
        record = files.read_record(self.provenance_file, Provenance)
        if record.places:
            return record
        place = first_place(self.path, record.directory, list(record.latest.files))
        return record.model_copy(update={"places": [place]})

    def places(self) -> Places:
        """Return the resolver for the run's recorded paths, which follows a copied or moved project."""
        record = self.provenance()
        return Places(self.path, record.places, record.latest.files)

    def directory(self) -> Path:
        """Return the task's working directory: where the run started, or that folder in a copied project."""
        record, places = self.provenance(), self.places()
        # A folder exists at every position above the run, so only the user's files can reveal a copy.
        copied = any(places.find(file) != file for file in record.files)
        started = Path(places.find(record.directory) if copied else record.directory)
        return started if started.is_dir() else Path.cwd()

    def edited_files(self) -> list[str]:
        """Return the user's files that have changed since the run last trained."""
        return self.provenance().latest.edited_files(self.places())

    def other_args(self, recipe: Recipe) -> str | None:
        """Return the task.args with which the run last trained, as TOML, if the recipe's differ."""
        stored, given = (x.get("task", {}).get("args", {}) for x in (self.tables(), recipe.tables()))
        earlier, now = (tomli_w.dumps(x) for x in (stored, given))
        return None if tomllib.loads(earlier) == tomllib.loads(now) else earlier

    def has_other_args(self, recipe: Recipe) -> bool:
        """Return whether the latest checkpoint was trained with other task.args than the recipe has."""
        index, changed = self.index(), self.provenance().last_step_of_other_args
        return bool(index and index.latest == changed) or self.other_args(recipe) is not None

    def outdated(self, step: int) -> bool:
        """Return whether anything has changed since `step` was scored, so that its score may differ now."""
        return not all(change.precedes(step) for change in self.provenance().changes) or bool(
            self.edited_files()
        )

    def note_edits(self, consequence: str) -> None:
        now = held.digests(self.tables())
        objects = [
            f"{held.label_of(name)} or a value that it uses"
            for name, x in now.items()
            if not name.endswith(x)
        ]
        if edited := self.edited_files() + objects:
            log.warning(f"Since this run last trained, {' and '.join(edited)} changed. {consequence}")

    def rows(self) -> Iterator[Row]:
        """Yield the metrics of every step up to the latest checkpoint."""
        if index := self.index():
            with self.metrics_file.open("rb") as file:
                try:
                    yield from map(json.loads, itertools.islice(file, index.latest))
                except ValueError:
                    raise files.damaged(self.metrics_file, "has a line that is not JSON") from None
            yield index.row

    def logged(self) -> list[Row]:
        """Return every complete row of metrics, including those after the latest checkpoint."""
        *lines, _ = self.metrics_file.read_bytes().split(b"\n") if self.metrics_file.is_file() else [b""]
        try:
            rows: list[Row] = from_json(b"[%b]" % b",".join(line for line in lines if line.strip()))
        except ValueError:
            raise files.damaged(self.metrics_file, "has a line that is not JSON") from None
        return rows

    def episodes(self, step: int) -> list[Row]:
        """Return the transcripts of a step's evaluation, if it has any."""
        try:
            with self.transcript(step).open("rb") as file:
                return [*map(json.loads, file)]
        except FileNotFoundError:
            return []
        except ValueError:
            raise files.damaged(self.transcript(step), "has a line that is not JSON") from None

    def methods(self) -> dict[str, str]:
        return loading.method_names(self.tables())

    def recipe(self, replacements: Mapping[str, str] | None = None) -> Recipe:
        """Return the run's recipe. `replacements` names methods to use instead of importing the user's."""
        tables = self.tables()
        if any(map(Reference.parse, self.methods().values())):  # an error may come from the user's file
            return validate(loading.override(tables, replacements or {}))
        with self._reading_recipe():
            return validate(tables)

    def index(self) -> CheckpointIndex | None:
        """Return the checkpoint index, or None if the run stopped before its first checkpoint."""
        # Step 0 is committed before step 1 is logged, so a second row means that the index was lost.
        if not self.index_file.exists() and not self._has_trained():
            return None
        return files.read_record(self.index_file, CheckpointIndex)

    def choose(self, best: bool = False, step: int | None = None) -> Path:
        """Return the folder of the latest checkpoint, the best one, or that of a given step."""
        if best and step is not None:
            raise UsageError("Choose either the best model or a step, not both.")
        self.provenance()
        index = self.index()
        if index is None:
            raise UsageError(f"{self.path} has no checkpoint yet. `covey resume {self.path}` continues it.")
        if step is None:
            step = index.best.step if best else index.latest
        if step not in index.steps:
            steps = [str(kept) for kept in sorted(index.steps)]
            listed = ", ".join(steps if len(steps) <= 20 else [*steps[:10], "...", *steps[-10:]])
            raise UsageError(
                f"{self.path} has no checkpoint of step {step}, only of {listed}. "
                "checkpoint.keep_every keeps more."
            )
        return self.checkpoint(step)

    def model(self, best: bool = False, step: int | None = None) -> tuple[Any, Path]:
        """Return a model and the checkpoint that it came from."""
        while True:
            folder = self.choose(best, step)
            try:
                return checkpoint.load_model(folder), folder
            except (UsageError, OSError):
                if self.choose(best, step) == folder:  # otherwise a running trainer just replaced it
                    raise

    def tables(self) -> loading.Tables:
        """Return the recipe's tables with current paths, without importing anything that they name."""
        places = self.places()
        if not self.recipe_file.is_file():
            raise files.damaged(self.recipe_file, "is missing")
        with self._reading_recipe():
            return places.recipe(migration.completed(loading.read(self.recipe_file)))

    @contextmanager
    def _reading_recipe(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(
                f"The run folder is damaged: {self.recipe_file} is no recipe.\n{error}"
            ) from None

    def _has_trained(self) -> bool:
        if not self.metrics_file.is_file():
            return any(path != self.checkpoint(0) for path in self.checkpoints.glob("step-*"))
        with self.metrics_file.open("rb") as file:
            return bool(file.readline() and file.readline())


def read_recipe(source: loading.Source) -> loading.Tables:
    """Read a recipe's tables. If it is a run's own recipe.toml, resolve its paths as that run does."""
    tables = loading.read(source)
    if not isinstance(source, Mapping):
        file = Path(source).expanduser()
        if (run := RunFolder(file.parent)).recipe_file == file:
            with suppress(UsageError):  # the file is the user's, in a folder that is not a run
                return run.places().recipe(tables)
    return tables
