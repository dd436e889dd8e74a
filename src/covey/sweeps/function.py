"""`covey.sweep`, the Python form of the command."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from covey import usercode
from covey.errors import RunError, UsageError
from covey.recipe.loading import Source
from covey.recipe.naming import with_names
from covey.recipe.validation import spell
from covey.run.progress import Progress
from covey.sweeps import results, runner
from covey.sweeps.plan import Value, planned


@usercode.adopting()
def sweep(
    recipe: Source | Iterable[Source],
    values: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    zip: bool = False,
    jobs: int | None = None,
    progress: bool = True,
) -> list[Path]:
    """Train one run for each combination of values, or continue the sweep in `out`. Return the runs' folders.

    Args:
        recipe: A recipe, as `train` takes it, or several.
        values: By dotted key, a list of the values to try. Anything else is one value for all the runs. So a
            setting that is itself a list needs two pairs of brackets, as in `{"model.hidden": [[32, 32]]}`.
        out: The folder of the runs.
        zip: Whether to take the values in step, and not in every combination.
        jobs: The number of runs at once. The default is what the cores or the GPUs hold.
        progress: Whether to show progress, and the ranking at the end.

    Raises:
        RunError: Some runs failed. The others are finished, and the same call tries those again.

    >>> import covey
    >>> recipe = {"task.name": "gym:CartPole-v1", "budget.steps": 1}
    >>> [run.name for run in covey.sweep(recipe, {"seed": [0, 1]}, out="runs/seeds", progress=False)]
    ['seed=0', 'seed=1']
    """
    if not (jobs is None or (isinstance(jobs, int) and jobs > 0)):
        raise UsageError(f"jobs = {jobs!r} must be a whole number, 1 or more.")
    sources = [recipe] if isinstance(recipe, str | os.PathLike | Mapping) else list(recipe)
    plan = planned(sources, {key: _axis(key, x) for key, x in (values or {}).items()}, zip)
    failures = runner.run(plan, folder := Path(out).expanduser(), jobs, progress)
    if progress:
        Progress(visible=True).say(results.results(folder, plan.runs, {}))
    if failures:
        name, cause = next(iter(failures.items()))
        raise RunError(
            f"{len(failures)} of {len(plan.runs)} runs failed, and the same call tries them again. The first "
            f"was {name}: {cause}"
        )
    return [folder / name for name in plan.runs]


def _axis(key: str, given: Any) -> list[Value]:
    given = _plain(given)
    is_list = isinstance(given, list | tuple | range)
    is_rows = (
        key in ("task.train", "task.test") and is_list and any(isinstance(x, Mapping) for x in given[:1])
    )
    named = [with_names({key: _plain(x)})[key] for x in (given if is_list and not is_rows else [given])]
    if not named:
        raise UsageError(f"{key} has no values to try. Give it some, or leave it out.")
    return [Value(x if isinstance(x, str) else spell(x).replace(" ", ""), x) for x in named]


def _plain(value: Any) -> Any:
    """Convert NumPy's arrays and numbers, such as those of `logspace`, and paths."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value
