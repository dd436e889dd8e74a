"""The commands as Python functions. `covey.__all__` says which are public."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from covey import catalog, usercode
from covey.errors import RunError, UsageError, nearest
from covey.recipe import loading
from covey.recipe.settings import EnvironmentSettings, Recipe
from covey.recipe.validation import validate
from covey.run import out_files
from covey.run.assembly import open_task
from covey.run.continuing import TASK_ARGS, changeable, with_earlier_defaults
from covey.run.folder import RunFolder, read_recipe
from covey.run.launch import launch
from covey.run.loop import Callback
from covey.run.protocols import Evaluation, Model, Row
from covey.run.starting_model import starting_model
from covey.run.transcripts import as_text
from covey.system import signals

if TYPE_CHECKING:
    import gymnasium

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, Any] | None

_INFERENCE_KEYS = ("model.network", "model.dtype", "model.chat", "model.quantize")
_CHOSEN_EARLIER = "Its best model was chosen before that; `covey resume` with a larger budget chooses again."

log = logging.getLogger(__name__)


@usercode.adopting()
def train(
    recipe: loading.Source,
    overrides: Overrides = None,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    callback: Callback | None = None,
) -> Path:
    """Train a model by a recipe, and return the path of the run folder.

    Args:
        recipe: The path of a TOML file, the name of a shipped recipe, or a dict of settings. A dict may
            hold a class or a function in place of `file.py:Name`, and rows in place of a data file.
        overrides: Settings that replace the recipe's, by the command line's keys, such as `{"method.sigma":
            0.05}`.
        out: The run folder. The default is a new folder under `runs/`. If `out` already holds a run of this
            recipe, that run continues.
        progress: Whether to show progress, on stderr or in a notebook's cell.
        callback: A function that gets each row of metrics as a dict. If it returns True, the run is evaluated
            and saved there, and ends. If it raises, the run is saved, and `train` raises the same error.

    Raises:
        UsageError: The recipe, the task or the folder has a mistake.
        RunError: The run could not continue. Its last checkpoint is intact.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "method.name": "ars", "budget.steps": 1}
    >>> print(covey.train(recipe, {"compute.workers": 1}, out="runs/cartpole", progress=False))
    runs/cartpole
    """
    tables = loading.override(read_recipe(recipe), overrides or {})
    resolved = validate(tables)
    if out is None:
        return launch(resolved, None, progress, callback=callback).run.path
    run = RunFolder(out)
    return launch(
        with_earlier_defaults(run, resolved, tables), run.path, progress, callback=callback
    ).run.path


@usercode.adopting()
def resume(
    run: PathLike, overrides: Overrides = None, *, progress: bool = True, callback: Callback | None = None
) -> Path:
    """Continue a run from its latest checkpoint, exactly as if it had not stopped, and return its path.

    Args:
        run: The run folder.
        overrides: New values for settings that do not affect the steps already taken, such as the budget, or
            new paths for your files if they have moved. A control task may also get other `task.args`.
        progress: Whether to show progress.
        callback: As for `train`.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
    >>> run = covey.train(recipe, progress=False)
    >>> covey.resume(run, {"budget.steps": 2}, progress=False) == run
    True
    """
    folder, overrides = RunFolder(run), loading.read(overrides or {})
    recipe = validate(loading.override(folder.recipe(loading.method_names(overrides)).tables(), overrides))
    new_args = recipe.field == catalog.CONTROL
    _check_overrides(
        (*changeable(recipe), *[TASK_ARGS] * new_args, *loading.MOVABLE),
        overrides,
        "resume",
        "To change it, train a new run with model.init set to this one.",
    )
    return launch(recipe, folder.path, progress, folder.directory(), True, callback).run.path


def load(run: PathLike, *, best: bool = False, step: int | None = None) -> Any:
    """Load a run's latest model, or another of its checkpoints.

    A policy has `.act(observation)`, and a language model has `.generate(prompt)`.

    Args:
        run: The run folder.
        best: Whether to load the model with the best evaluation instead of the latest.
        step: Load the model of this step instead. `checkpoint.keep_every` sets which steps are kept.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
    >>> policy = covey.load(covey.train(recipe, progress=False), best=True)
    >>> int(policy.act([0.0, 0.0, 0.1, 0.0])) in (0, 1)
    True
    """
    folder = RunFolder(run)
    model, _ = folder.model(best, step)
    if best:
        folder.note_edits(_CHOSEN_EARLIER)
    return model


@usercode.adopting()
def make(
    task: loading.Source | Callable[..., object], *, render_mode: str | None = None, **args: Any
) -> "gymnasium.Env[Any, Any]":
    """Return a control task as a Gymnasium environment, to try its reward or to run an export.

    `reset(seed=i)` starts episode i of a run's evaluation, if its `eval.seed` is 0.

    Args:
        task: A `task.name` or an environment's class, a dict of the task's settings, a recipe, or a run.
        render_mode: "rgb_array", for pictures from `render()`.
        **args: Entries of `task.args`, which replace those of the recipe or the run.

    >>> import covey
    >>> env = covey.make("jax:Pendulum-v1", max_episode_steps=1)
    >>> observation, info = env.reset(seed=0)
    >>> observation, reward, terminated, truncated, info = env.step([0.5])
    >>> truncated
    True
    """
    from covey.control import gymnasium_env

    task = {"name": task} if callable(task) else task
    tables = loading.override({"task": _task_table(task)}, {"task": {"args": args}} if args else {})
    if catalog.task_field(str(tables["task"].get("name"))) == catalog.LANGUAGE:
        raise UsageError(f"covey.make is for control tasks, and {tables['task']['name']} is a language task.")
    directory = (
        Path.cwd() if isinstance(task, Mapping) or not os.path.isdir(task) else RunFolder(task).directory()
    )
    return gymnasium_env.make(cast(EnvironmentSettings, validate(tables).task), render_mode, directory)


def _task_table(task: loading.Source) -> loading.Tables:
    if isinstance(task, Mapping):
        tables = loading.read({"task": task} if "name" in task else task)
    elif os.path.isdir(task):
        tables = RunFolder(task).tables()
    elif ":" in os.fspath(task) and not os.path.exists(task):
        tables = loading.read({"task.name": os.fspath(task)})
    elif loading.is_recipe(task):
        tables = read_recipe(task)
    else:
        raise UsageError(
            f'"{task}" is no control task, recipe or run folder. For one of Gymnasium\'s, write "gym:{task}".'
        )
    return dict(tables.get("task", {}))


@usercode.adopting()
def evaluate(
    run: loading.Source,
    overrides: Overrides = None,
    *,
    best: bool = False,
    step: int | None = None,
    out: PathLike | None = None,
) -> Evaluation:
    """Score a run's model, or a recipe's untrained one.

    The result has the mean `.reward` and its `.stderr`, each episode's reward in `.rewards` (NaN for one that
    failed), and the task's other `.metrics`.

    Args:
        run: The run folder, or a recipe.
        overrides: Other task, eval or compute settings, such as `{"eval.seed": 1}` for other episodes.
        best: Whether to score the model with the best evaluation instead of the latest.
        step: Score the model of this step instead.
        out: Also keep the result in this folder, as a run of no steps that a report can show.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "eval.episodes": 3, "compute.workers": 1}
    >>> len(covey.evaluate(recipe).rewards)
    3
    """
    recipe, start, directory = _evaluation_setup("eval", run, overrides, best, step)
    if out is not None:
        if (folder := RunFolder(out)).index_file.exists():
            raise UsageError(f"{out} already holds a run. Choose a new folder for --out.")
        result = launch(recipe, folder.path, False, directory).evaluation
        assert result  # a new run is evaluated at step 0
    else:
        start = start or starting_model(recipe)
        with signals.held(), closing(open_task(recipe, directory)) as task:
            result = task.evaluate(task.first_model(start))
    if result.reward is None:
        raise RunError("Every evaluation episode failed or gave NaN, so there is no score. Check the task.")
    return result


def has_fresh_episodes(run: PathLike) -> bool:
    """Return whether the next eval.seed is known to give episodes that did not help choose the best model."""
    folder = RunFolder(run)
    if folder.transcripts.exists():
        from covey.llm.history import History

        history = History.of_checkpoint(folder.choose())
        return bool(history and history.has_fresh)
    # If all episodes have always earned the same reward, the seed may have no effect on them.
    rows = (row for row in folder.rows() if row.get("eval/reward") is not None)
    return any(
        row["eval/episodes"] == 1 or row["eval/stderr"] > 1e-9 * abs(row["eval/reward"]) for row in rows
    )


def watch(
    run: Path,
    overrides: Overrides,
    best: bool,
    step: int | None,
    out: Path | None,
    seconds: float,
    size: str | None = None,
    camera: str | None = None,
) -> str:
    """Film a policy, or list a language model's transcripts. Return the text to print."""
    folder = RunFolder(run)
    chosen = int(folder.choose(best, step).name.rpartition("-")[2])
    if not folder.transcripts.exists():
        from covey.control.envs.view import View
        from covey.control.video.video import film

        view = View.parse(size, camera)
        if out:
            out_files.check_target(out, out_files.VIDEO)
        recipe, policy, directory = _evaluation_setup("watch", run, overrides, best, step)
        out = out or folder.path / "video.mp4"
        log.warning(f"The video shows {film(recipe, policy, directory, out, seconds, view)}.")
        return str(out)
    if size or camera:
        raise UsageError("A language model has transcripts, and no video. Leave --size and --camera out.")
    if out and out.suffix.lower() in (".mp4", ".gif"):
        raise UsageError(
            "A language model has transcripts, and no video. Name a text file, or leave --out out."
        )
    if out:
        out_files.check_target(out, out_files.TRANSCRIPTS)
    saved = [] if overrides or folder.outdated(chosen) else folder.episodes(chosen)
    text = as_text(saved or evaluate(run, overrides, best=best, step=step).transcripts)
    if out:
        out_files.deliver(out, f"{text}\n".encode())
    return str(out or text)


def _evaluation_setup(
    command: str, source: loading.Source, overrides: Overrides, best: bool, step: int | None
) -> tuple[Recipe, Any, Path]:
    """Return a recipe of no steps, the run's model if `source` is a run, and the working directory."""
    start, directory, overrides = None, Path.cwd(), loading.read(overrides or {})
    if isinstance(source, Mapping) or loading.is_recipe(source):
        if best or step is not None:
            raise UsageError("--best and --step choose among a run's checkpoints, and this is a recipe.")
        tables = loading.override(read_recipe(source), overrides)
    else:
        run = RunFolder(source)
        if not run.path.exists() and (match := nearest(os.fspath(source), loading.shipped())):
            raise UsageError(f'There is no run folder at {run.path}. Did you mean the recipe "{match}"?')
        # A score does not depend on the method, so the file of a user's method need not exist.
        replacements = {"method.name": catalog.CONTROL.default_method}
        # The run may have needed its GPU only for updates.
        if run.tables().get("compute", {}).get("device") != "cpu":
            replacements["compute.device"] = "auto"
        tables = loading.override(run.recipe(replacements).tables(), overrides)
        start, checkpoint = run.model(best, step)
        run.note_edits("The model is scored on them as they are today.")
        tables["model"] = {"init": str(checkpoint.resolve())} | overrides.get("model", {})
        changed = _check_overrides(
            ("task.", "eval.", "compute.", "log.", *_INFERENCE_KEYS),
            overrides,
            command,
            "For other episodes, set eval.seed.",
        )
        if "task.name" not in changed:
            directory = run.directory()
    if validate(tables).compute.ray:  # this also validates the budget, which is dropped below
        log.warning("The evaluation runs on this machine: compute.ray is for training.")
        own = {key: x for key, x in tables["compute"].items() if key not in ("workers", "device")}
        tables["compute"] = own | overrides.get("compute", {}) | {"ray": False}
    tables["task"] = {key: x for key, x in tables["task"].items() if key != "draft"}  # that is for training
    logged = overrides.get("log", {}) if start else tables.get("log", {})
    return validate(tables | {"budget": {"steps": 0}, "log": logged}), start, directory


def metrics(run: PathLike) -> list[Row]:
    """Return a run's rows of metrics, one for each step from 0. The run may still be training.

    Only the rows of evaluated steps have `eval/reward`. `pandas.DataFrame(rows)` makes a table of them.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
    >>> [row["step"] for row in covey.metrics(covey.train(recipe, progress=False))]
    [0, 1]
    """
    folder = RunFolder(run)
    folder.provenance()  # this refuses a folder that is no run
    return folder.logged()


def export(
    run: PathLike, out: PathLike, *, best: bool = False, step: int | None = None, merge: bool = False
) -> Path:
    """Write a policy as an ONNX file, or a language model as a PEFT folder, and return its path.

    Args:
        run: The run folder.
        out: The file or folder to write.
        best: Whether to export the model with the best evaluation instead of the latest.
        step: Export the model of this step instead.
        merge: Whether to write a whole language model, and not its adapter.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
    >>> print(covey.export(covey.train(recipe, progress=False), "policy.onnx"))
    policy.onnx
    """
    model: Model = load(run, best=best, step=step)
    out_files.check_outside(target := Path(out).expanduser())
    try:
        usage = model.export(target, merge)
    except OSError as error:
        raise out_files.unwritable(target, error) from None
    if usage:
        log.warning(usage)
    return target


def report(
    runs: PathLike | Iterable[PathLike], out: PathLike = "report.html", *, score: float | None = None
) -> Path:
    """Compare runs, and return the path of the page, table or figure.

    Args:
        runs: A run folder, a folder of them such as a sweep's, or several of either.
        out: The file to write. Its suffix chooses a page (.html), a table (.csv) or a figure (.svg or .pdf).
            The tables of each seed and of each evaluation end in .seeds.csv and .curves.csv.
        score: The reward for which each run's time is given.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1, "compute.workers": 1}
    >>> print(covey.report(covey.train(recipe, progress=False)))
    report.html
    """
    from covey.reports import output

    folders = [Path(x).expanduser() for x in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    for note in output.write(folders, target := Path(out).expanduser(), score):
        log.warning(note)
    return target


def _check_overrides(allowed: tuple[str, ...], overrides: Overrides, command: str, advice: str) -> set[str]:
    """Return the keys that `overrides` sets, and refuse any that does not start with one of `allowed`."""
    keys = set(loading.flatten(loading.read(overrides or {})))
    for key in sorted(keys):
        if not key.startswith(allowed):
            names = ", ".join(f"{name}*" if name.endswith(".") else name for name in allowed)
            raise UsageError(f"{command} cannot change {key}, only {names}. {advice}")
    return keys
