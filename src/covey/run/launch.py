"""Starts the training loop for a recipe and a folder, as a new run or to continue the one that is there."""

import itertools
import logging
import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from covey.errors import RunError, UsageError
from covey.recipe.settings import Recipe
from covey.run import checkpoint, loggers, out_files, provenance
from covey.run.assembly import assembler
from covey.run.continuing import check_same, is_done
from covey.run.folder import RunFolder
from covey.run.loop import Callback, Loop
from covey.run.progress import Progress
from covey.run.protocols import TASK_CHANGED, Evaluation
from covey.run.starting_model import starting_model
from covey.run.writer import RunWriter
from covey.system import files, memory, signals, streams
from covey.system.lock import LOCK, locked

_IGNORED_FILES = (
    f"{LOCK}*",
    f"*.json{files.PARTIAL}",
    ".DS_Store",
    "lost+found",
    "*.log",
    "*.out",
    "*.err",
    "log.txt",
)

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    run: RunFolder
    evaluation: Evaluation | None = None  # the last that this call made


def launch(
    recipe: Recipe,
    out: Path | None,
    progress: bool,
    directory: Path | None = None,
    resumes: bool = False,
    callback: Callback | None = None,
) -> Outcome:
    """Train to the end of the budget. Nothing is written until the recipe is known to work.

    If the user asked to resume the run in `out`, it may go on with other task.args or other objects.
    """
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback is {callback!r:.100}. Give a function, which is called with each row.")
    started = time.perf_counter()
    streams.reopen_closed()
    memory.spare_address_space()
    loggers.require(recipe.log)
    check_lasting(out or Path("runs"))
    if recipe.compute.worker_cores > 1 and not (recipe.compute.ray or recipe.compute.workers):
        log.warning("compute.cores counts only with compute.ray. Without Ray, set compute.workers.")
    with signals.held(), ExitStack() as stack:
        writer = (
            _lock_for_writing(RunFolder(out), recipe, stack, resumes)
            if out is not None and _holds_run(out)
            else None
        )
        if writer and writer.index:
            start, state = writer.run.model()[0], checkpoint.load_state(writer.run.choose())
            directory, row = writer.run.directory(), writer.index.row
            if is_done(writer.run, recipe):
                with _with_resume_advice(writer):
                    writer.write_row(row)
                log.warning(
                    f"{out} has used up its budget, so nothing was run or changed. A larger budget continues "
                    "it, and `covey eval` scores it."
                )
                if writer.run.other_args(recipe) is not None:
                    log.warning(
                        "The new task.args were not applied. Give them together with a larger budget."
                    )
                writer.run.note_edits("The scores in its log are those from before that.")
                return Outcome(writer.run)
            if writer.run.has_other_args(recipe):
                import numpy as np  # late, so that a mistake in a recipe is reported without waiting for it

                state[TASK_CHANGED] = np.array(True)
        else:
            start, state, directory = starting_model(recipe), None, directory or Path.cwd()

        task, trainer = stack.enter_context(assembler(recipe.compute)(recipe, directory, start, state))

        signals.check()
        writer = writer or _lock_for_writing(RunFolder(out or _new_folder(recipe)), recipe, stack)
        if writer.index and state is None:
            raise UsageError(f"Another process has just written a run in {out}. Repeat the command to go on.")
        with _with_resume_advice(writer), Progress(progress) as display:
            writer.begin(recipe, provenance.dependencies(task, recipe.tables()), str(directory))
            display.say(f"{recipe.method.name} on {recipe.task.name}, in {writer.run.path}")
            output = stack.enter_context(loggers.opened(recipe, writer.run))
            loop = Loop(recipe, task, trainer, writer, time.perf_counter() - started)
            loop.run(display, output, callback)
    if loop.failure:  # it keeps its type, by which a tuner such as Optuna knows a pruned trial
        loop.failure.add_note(_resume_advice(writer))
        raise loop.failure
    return Outcome(writer.run, loop.evaluation)


def _holds_run(out: Path) -> bool:
    """Return whether `out` holds a run. Refuse a folder that holds anything else."""
    try:
        if RunFolder(out).is_run():
            return True
    except OSError as error:
        raise unusable(out, error) from None
    check_empty(out)
    return False


def check_lasting(out: Path) -> None:
    """Refuse a location that another run, or Ray, would delete."""
    out_files.check_outside(out)
    if "/runtime_resources/working_dir_files/" in os.path.realpath(out):
        raise UsageError(
            f"{out} is in a Ray job's working directory, which Ray deletes, so the run would be lost. "
            "Give --out an absolute path on a disk that lasts."
        )


def check_empty(out: Path) -> None:
    try:
        names = {path.name for path in out.iterdir()} if out.exists() else set()
    except OSError as error:
        raise unusable(out, error) from None
    # A job script may write its own log in the folder.
    others = [name for name in sorted(names) if not any(fnmatch(name, pattern) for pattern in _IGNORED_FILES)]
    if others:
        raise UsageError(
            f"{out} holds files that are not a run's, such as {others[0]}. "
            "Choose a new or empty folder for --out."
        )


def _lock_for_writing(run: RunFolder, recipe: Recipe, stack: ExitStack, resumes: bool = False) -> RunWriter:
    if run.provenance_file.exists():
        run.provenance()  # check this before leaving a lock file in a folder that is not Covey's
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(run.path))
    except OSError as error:
        raise unusable(run.path, error) from None
    writer = RunWriter(run)
    if writer.index:  # a run without a checkpoint has nothing to lose
        check_same(run, recipe, resumes)
    return writer


def _new_folder(recipe: Recipe) -> Path:
    names = "-".join(
        table.name.rpartition(":")[2].partition("@")[0] for table in (recipe.task, recipe.method)
    )
    plain = re.sub(r"\W+", "-", names).lower()
    stem = f"{plain}-{time.strftime('%Y%m%d-%H%M%S')}"
    for copy in itertools.count(1):
        path = Path("runs", stem if copy == 1 else f"{stem}-{copy}")
        try:
            path.parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
        except OSError as error:
            raise unusable(path, error) from None
    return path


def unusable(out: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot use {out} as a run folder: {error.strerror}. Choose another --out.")


@contextmanager
def _with_resume_advice(writer: RunWriter) -> Iterator[None]:
    """Add to any error or interruption which step was saved and how to resume from it."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Could not write {error.filename or writer.run.path}: {error.strerror}. "
            f"Free some disk space or mend the cause.\n{_resume_advice(writer)}"
        ) from None
    except RunError as error:
        raise RunError(f"{error}\n{_resume_advice(writer)}") from None
    except (KeyboardInterrupt, SystemExit):
        log.warning(f"Interrupted. {_resume_advice(writer)}")
        raise


def _resume_advice(writer: RunWriter) -> str:
    if writer.index is None:
        return "Nothing had been trained yet."
    path = shlex.quote(str(writer.run.path))
    return f"Step {writer.index.latest} is saved, and `covey resume {path}` goes on from it."
