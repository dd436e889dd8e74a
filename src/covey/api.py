"""What the commands do, as functions. `train`, `resume` and `load` are public."""

import logging
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from covey import catalog
from covey.errors import RunError, UsageError, nearest
from covey.recipe import loading
from covey.recipe.settings import Recipe
from covey.recipe.validation import validate
from covey.run import out_files
from covey.run.assembly import open_task
from covey.run.continuing import changeable, with_earlier_defaults
from covey.run.folder import RunFolder, read_recipe
from covey.run.launch import launch, starting_model
from covey.run.protocols import Evaluation, Model
from covey.run.transcripts import as_text
from covey.system import signals

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None

_FILM = "covey.control.video.video:film"
_PLAYING = ("model.network", "model.dtype", "model.chat", "model.quantize")  # how a saved model is run
_CHOSEN_EARLIER = "Its best model was chosen before that; `covey resume` with a larger budget chooses again."

log = logging.getLogger(__name__)


def train(
    recipe: loading.Source, overrides: Overrides = None, *, out: PathLike | None = None, progress: bool = True
) -> Path:
    """Train by a recipe (a TOML file, a shipped recipe's name or a dict) and return the run folder.

    `overrides` has the command line's keys, such as `{"method.sigma": 0.05}`. If `out` already holds a
    run of this recipe, that run continues.
    """
    tables = loading.override(read_recipe(recipe), overrides or {})
    resolved = validate(tables)
    if out is None:
        return launch(resolved, None, progress).path
    run = RunFolder(out)
    return launch(
        with_earlier_defaults(run, resolved, loading.flatten(tables).keys()), run.path, progress
    ).path


def resume(run: PathLike, overrides: Overrides = None, *, progress: bool = True) -> Path:
    """Continue a run from its latest checkpoint, exactly as it would have gone on."""
    folder = RunFolder(run)
    methods = loading.method_names(loading.read(overrides or {}))
    recipe = validate(loading.override(folder.recipe(methods).tables(), overrides or {}))
    _only(
        (*changeable(recipe), *loading.MOVABLE),
        overrides,
        "resume",
        "To change it, train a new run with model.init set to this one.",
    )
    return launch(recipe, folder.path, progress, folder.directory()).path


def load(run: PathLike, *, best: bool = False, step: int | None = None) -> Any:
    """A run's latest model, its best, or that of a kept step.

    A policy has `.act(observation)`, and a language model `.generate(prompt)`.
    """
    folder = RunFolder(run)
    model, _ = folder.model(best, step)
    if best:
        folder.note_edits(_CHOSEN_EARLIER)
    return model


def evaluate(
    source: loading.Source, overrides: Overrides, best: bool, step: int | None, out: Path | None
) -> Evaluation:
    """Score a run's model, or the model that a recipe starts from. `out` keeps that as a run of no steps."""
    recipe, start, directory = _subject("eval", source, overrides, best, step)
    if out is not None:
        if RunFolder(out).pointer_file.exists():
            raise UsageError(f"{out} already holds a run. Choose a new folder for --out.")
        *_, row = launch(recipe, out, False, directory).rows()
        result = Evaluation.from_row(row)
    else:
        start = start or starting_model(recipe)
        with signals.held(), closing(open_task(recipe, directory)) as task:
            result = task.evaluate(task.first_model(start))
    if result.reward is None:
        raise RunError("Every evaluation episode failed or gave NaN, so there is no score. Check the task.")
    return result


def has_fresh_episodes(run: PathLike) -> bool:
    """Whether the next eval.seed is known to give episodes that had no part in choosing the best model."""
    folder = RunFolder(run)
    if folder.transcripts.exists():
        from covey.llm.history import History

        history = History.of_checkpoint(folder.choose())
        return bool(history and history.has_fresh)
    # If episodes have always scored alike, the seed may well change nothing in them.
    rows = (row for row in folder.rows() if row.get("eval/reward") is not None)
    return any(
        row["eval/episodes"] == 1 or row["eval/stderr"] > 1e-9 * abs(row["eval/reward"]) for row in rows
    )


def watch(
    run: Path, overrides: Overrides, best: bool, step: int | None, out: Path | None, seconds: float
) -> str:
    """Film a policy, or list a language model's transcripts. It returns what to print."""
    folder = RunFolder(run)
    chosen = int(folder.choose(best, step).name.rpartition("-")[2])
    if not folder.transcripts.exists():
        if out:
            out_files.check_target(out, out_files.VIDEO)
        recipe, policy, directory = _subject("watch", run, overrides, best, step)
        out = out or folder.path / "video.mp4"
        log.warning(f"The video shows {resolve_name(_FILM)(recipe, policy, directory, out, seconds)}.")
        return str(out)
    if out and out.suffix.lower() in (".mp4", ".gif"):
        raise UsageError(
            "A language model has transcripts, and no video. Name a text file, or leave --out out."
        )
    if out:
        out_files.check_target(out, out_files.TRANSCRIPTS)
    saved = [] if overrides or folder.outdated(chosen) else folder.episodes(chosen)
    text = as_text(saved or evaluate(run, overrides, best, step, None).transcripts)
    if out:
        out_files.deliver(out, f"{text}\n".encode())
    return str(out or text)


def _subject(
    command: str, source: loading.Source, overrides: Overrides, best: bool, step: int | None
) -> tuple[Recipe, Any, Path]:
    """A recipe of no steps, the model if it is a run's, and the directory to work in."""
    start, directory = None, Path.cwd()
    if isinstance(source, Mapping) or loading.is_recipe(source):
        if best or step is not None:
            raise UsageError("--best and --step choose among a run's checkpoints, and this is a recipe.")
        tables = loading.override(read_recipe(source), overrides or {})
    else:
        run = RunFolder(source)
        if not run.path.exists() and (match := nearest(os.fspath(source), loading.shipped())):
            raise UsageError(f'There is no run folder at {run.path}. Did you mean the recipe "{match}"?')
        # A score does not depend on the method, so that of the user's own need not be there.
        stand_ins = {"method.name": catalog.CONTROL.default_method}
        # A GPU may have been for its updates alone.
        if run.tables().get("compute", {}).get("device") != "cpu":
            stand_ins["compute.device"] = "auto"
        tables = loading.override(run.recipe(stand_ins).tables(), overrides or {})
        start, checkpoint = run.model(best, step)
        run.note_edits("The model is scored on them as they are today.")
        tables["model"] = {"init": str(checkpoint.resolve())} | loading.read(overrides or {}).get("model", {})
        changed = _only(
            ("task.", "eval.", "compute.", "log.", *_PLAYING),
            overrides,
            command,
            "For other episodes, set eval.seed.",
        )
        if "task.name" not in changed:
            directory = run.directory()
    if validate(tables).compute.ray:  # it checks the budget too, which is dropped next
        log.warning("The evaluation runs on this machine: compute.ray is for training.")
        own = {key: x for key, x in tables["compute"].items() if key not in ("workers", "device")}
        tables["compute"] = own | loading.read(overrides or {}).get("compute", {}) | {"ray": False}
    logged = loading.read(overrides or {}).get("log", {}) if start else tables.get("log", {})
    return validate(tables | {"budget": {"steps": 0}, "log": logged}), start, directory


def export(run: PathLike, out: Path, best: bool, step: int | None, merge: bool) -> str | None:
    """It returns how to call the export, where that needs saying."""
    model: Model = load(run, best=best, step=step)
    out_files.check_outside(out)
    try:
        return model.export(out, merge)
    except OSError as error:
        raise out_files.unwritable(out, error) from None


def _only(allowed: tuple[str, ...], overrides: Overrides, command: str, way_out: str) -> set[str]:
    """The keys that `overrides` sets, all of which must start with one of `allowed`."""
    keys = set(loading.flatten(loading.read(overrides or {})))
    for key in sorted(keys):
        if not key.startswith(allowed):
            names = ", ".join(name + "*" * name.endswith(".") for name in allowed)
            raise UsageError(f"{command} cannot change {key}, only {names}. {way_out}")
    return keys
