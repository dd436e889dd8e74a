"""The history of a run whose checkpoints hold none, rebuilt from its recipe and its files."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from covey.errors import UsageError
from covey.llm.history import History, fingerprint
from covey.llm.tasks.dataset import Dataset
from covey.llm.tasks.gsm8k import Gsm8k
from covey.llm.tasks.protocol import LanguageTaskSettings, Problems
from covey.recipe.loading import moved
from covey.recipe.settings import Recipe
from covey.run.folder import RunFolder
from covey.run.provenance import Dependencies
from covey.system.files import sha256

# Changing these settings leaves a task's problems as they are.
_SAME_PROBLEMS = {*LanguageTaskSettings.model_fields, "reward"} - {"name"}

log = logging.getLogger(__name__)


def rebuild_history(
    run: RunFolder, task: LanguageTaskSettings, problems: Problems, descendants: tuple[Path, ...] = ()
) -> History:
    """Rebuild a run's history. `task` and `problems` are what its model will now be scored on.

    `descendants` are the runs that start from this one by model.init.
    """
    recipe, index = run.recipe(), run.index()
    history, own = _inherited(recipe, task, problems, (*descendants, run.path.resolve())), recipe.task
    if not (index and index.latest and isinstance(own, LanguageTaskSettings)):
        return history
    if isinstance(own, Dataset | Gsm8k):
        return _with_rows(history, run, _relocated(own, task), task, problems)
    if own.name != task.name and not moved(own.name, task.name):
        return history  # its problems cannot be made without running code that the user has not named
    return _after(history, recipe, _problems(own.model_copy(update={"name": task.name}), task, problems))


def _inherited(
    recipe: Recipe, task: LanguageTaskSettings, problems: Problems, descendants: tuple[Path, ...]
) -> History:
    """Return the history of the run in model.init, unless that is unreadable or a descendant replaced it."""
    start = Path(recipe.model.init or descendants[-1]).resolve()
    run = RunFolder.holding(start) or RunFolder(start)
    with suppress(UsageError):
        if run.path not in descendants:
            return History.of_checkpoint(run.choose()) or rebuild_history(run, task, problems, descendants)
    return History()


def _after(history: History, recipe: Recipe, problems: Problems) -> History:
    by_text, seed = problems.split_by_text(), recipe.eval.seed
    held_out = by_text.evaluation(seed, recipe.eval.episodes)
    history = history.with_trained(by_text).with_evaluated(by_text, held_out, seed)
    if by_text.training_keys() == problems.training_keys() and [*by_text.listed()] == [*problems.listed()]:
        return history
    return history.model_copy(update={"split_by_text": fingerprint(by_text.training_keys())})


def _problems(own: LanguageTaskSettings, task: LanguageTaskSettings, problems: Problems) -> Problems:
    same = own.model_dump(exclude=_SAME_PROBLEMS) == task.model_dump(exclude=_SAME_PROBLEMS)
    return problems if same else own.problems()


def _relocated(own: Dataset | Gsm8k, task: LanguageTaskSettings) -> Dataset | Gsm8k:
    """Return the task with the new path of each file that has moved."""
    current = {key: getattr(task, key, None) for key in ("train", "test")}
    return own.model_copy(update={key: x for key, x in current.items() if moved(getattr(own, key), x)})


def _with_rows(
    history: History, run: RunFolder, own: Dataset | Gsm8k, task: LanguageTaskSettings, problems: Problems
) -> History:
    record = run.provenance()
    train_is_known, test_is_known = (
        all(_is_as_recorded(name, one) for one in (record, *record.changes)) for name in (own.train, own.test)
    )
    try:
        if test_is_known:
            history = _after(history, run.recipe(), _problems(own, task, problems))
        else:  # any row of task.train may have been trained on, and any of task.test may have chosen the best
            all_rows = own.model_copy(update={"test": None}).problems()
            tested = problems.listed() if getattr(task, "test", None) == own.test else ()
            trained = history.trained | {*map(all_rows.key, all_rows.listed())}
            chose, seed = history.chose | {*map(problems.key, tested)}, run.recipe().eval.seed
            history = History(trained=trained, chose=chose, eval_seed=seed)
        if train_is_known:
            return history
        cause = f"{own.train} has changed since."
    except UsageError as error:
        cause = str(error).splitlines()[0]
    unknown = (
        f"{run.path} holds no record of the rows that it trained on, and they cannot be read again: {cause}"
    )
    # The run never trained on its own test rows or, if it had none, on the rows that a hash holds out.
    test = getattr(task, "test", None)
    if isinstance(task, Dataset | Gsm8k) and not (test == own.test and _is_as_recorded(test, record.latest)):
        raise UsageError(
            f"{unknown}\nSo the evaluation rows may be among them. Put the file back as it was; or, if you "
            "know that they are not, export the model and name the export as model.name."
        )
    log.warning(f"{unknown} Twins of those rows may be evaluated on.")
    return history


def _is_as_recorded(name: str | None, record: Dependencies) -> bool:
    """Whether a file or folder still has its recorded hashes. Any other name is a data set on the hub."""
    if not (name and os.path.isabs(name)):
        return True
    files = [name] if not os.path.isdir(name) else [x for x in record.files if Path(x).is_relative_to(name)]
    hashes = {(Path(file).name, digest) for file, digest in record.files.items()}
    return all(os.path.isfile(file) and (Path(file).name, sha256(Path(file))) in hashes for file in files)
