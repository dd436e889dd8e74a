"""Groups the runs that differ only in their seed, and ranks the groups on each task."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from covey.recipe.settings import SPACINGS
from covey.recipe.validation import spell
from covey.reports.intervals import Estimate
from covey.reports.rewards import Reward, differences, short
from covey.reports.runs import Run

# These settings do not change a score.
_IGNORED_KEYS = (
    "seed",
    "checkpoint.",
    "log.",
    *(f"eval.{key}" for key in SPACINGS),
    "eval.replies",
    "task.timeout",
    "compute.timeout",
)
_RESOURCE_KEYS = ("compute.workers", "compute.ray", "compute.cores")  # a continued sweep may change them
_LABEL_KEYS = ("method.name", "model.name", "model.init")  # preferred in a label
_EVALUATION_KEYS = ("task.system", "eval.")


@dataclass(eq=False)
class Group:
    runs: list[Run]
    settings: dict[str, str]  # values formatted as text
    label: str = ""

    @cached_property
    def scored(self) -> list[Run]:
        """The runs that count towards the score. Unfinished runs are left out if any run has finished."""
        evaluated = [run for run in self.runs if run.evaluations]
        counted = [run for run in evaluated if run.finished] or evaluated
        # The seed of an evaluation trained nothing, so one stands for all.
        return _one_for_each_seed(counted)[: None if self.trains else 1]

    @cached_property
    def each_seed(self) -> list[Run]:
        """The scored runs, and a run for each other seed, however far it got."""
        return _one_for_each_seed([*sorted(self.runs, key=lambda run: run.last["step"]), *self.scored])

    @property
    def trains(self) -> bool:
        return self.runs[0].trains

    @property
    def failed(self) -> bool:
        """Whether any episode of a last evaluation failed, so that the mean of the rest is too high."""
        return any(run.failed for run in self.runs)

    @property
    def finished(self) -> bool:
        return any(run.finished for run in self.scored)

    @cached_property
    def seeds(self) -> int:
        return len(self.scored)

    @cached_property
    def rewards(self) -> list[float]:
        """Each scored run's last reward."""
        return [run.evaluations[-1]["eval/reward"] for run in self.scored]

    @cached_property
    def score(self) -> Estimate | None:
        """The reward of the last evaluation, estimated over seeds or, with one seed, over episodes."""
        if self.seeds != 1:
            return Estimate.of(self.rewards) if self.rewards else None
        row = self.scored[0].evaluations[-1]
        count = row.get("eval/episodes", 1) - row.get("eval/failed", 0)
        return Estimate(row["eval/reward"], row.get("eval/stderr") or 0.0, count)

    def mean(self, key: str, before: bool = False) -> float | None:
        """Return a metric's mean over the seeds, at the last evaluation or `before` training."""
        rows = (run.baseline if before else run.evaluations[-1] for run in self.scored)
        values = [row[key] for row in rows if row.get(key) is not None]
        return fmean(values) if values else None

    def caveats(self) -> list[str]:
        """Return the reasons why the score may mislead."""
        caveats = []
        if unfinished := sum(not run.finished for run in self.runs):
            caveats.append(f"{unfinished} unfinished")
        if self.failed:
            caveats.append("last evaluation had failures")
        return caveats

    def remarks(self) -> list[str]:
        faults = dict.fromkeys(finding.fault for run in self.runs for finding in run.findings)
        return [*self.caveats(), *faults]


class Comparison:
    """The groups on one task and reward, best first. Groups with failures or no finished run come last."""

    def __init__(self, task: str, runs: Iterable[Run], variant: Reward) -> None:
        """`variant` holds what distinguishes this reward from others on the same task."""
        self.task, self.variant, groups = task, variant, _grouped(runs)
        self.title = ", ".join([task, *(f"{key} = {value}" for key, value in variant.items())])
        self.axes = _distinguishing([group for group in groups if group.trains])
        for group in groups:
            group.label = _label(group, self.axes)
        labels = Counter(group.label for group in groups)
        for group in groups:
            if labels[group.label] > 1:  # labels can clash because paths are cut to their last part
                group.label += f" ({group.runs[0].name})"
        self.groups = sorted(
            groups, key=lambda one: (not one.finished, one.failed, -one.score.mean if one.score else math.inf)
        )
        self.runs = [run for group in self.groups for run in group.runs]
        self.differing = _differing(self.groups)

    def verdict(self) -> str:
        scores = [
            (group, group.score)
            for group in self.groups
            if group.score and group.finished and not group.failed
        ]
        if len(scores) < 2:
            return ""
        (best, top), rivals = scores[0], len(scores) - 1
        close = [group.label for group, score in scores[1:] if not top.beats(score, rivals)]
        if len(close) == rivals:
            verdict = "The differences are within noise, so this ranking may be chance."
        elif close:
            listed = "; ".join(close[:5]) + (f"; and {len(close) - 5} more" if len(close) > 5 else "")
            verdict = f"The lead of {best.label} is within noise over: {listed}. It beats the rest."
        else:
            verdict = f"{best.label} is clearly ahead of all the others."
        if any(group.seeds == 1 and group.trains for group, _ in scores):
            verdict += (
                " With one seed, an interval covers only the evaluation's episodes, and another seed may "
                "rank otherwise: try seed=0,1,2."
            )
        elif close and all(group.trains for group, _ in scores):
            verdict += " More seeds might tell them apart."
        return verdict

    def warnings(self) -> list[str]:
        """Return a warning if anything makes the comparison unfair."""
        causes = [
            f"{key} ({', '.join(dict.fromkeys(group.settings.get(key, 'unset') for group in self.groups))})"
            for key in self.differing
            if key.startswith(_EVALUATION_KEYS)
        ]
        if not causes and len({row.get("eval/episodes") for run in self.runs for row in run.evaluations}) > 1:
            causes.append("the number of evaluation episodes")
        opening = "The comparison is unfair: the runs were evaluated differently, by"
        return [f"{opening} {'; '.join(causes)}."] if causes else []


def compare(runs: Iterable[Run]) -> list[Comparison]:
    """Return one comparison for each task and reward."""
    tasks = defaultdict(list)
    for run in runs:
        tasks[short("task.name", run.settings.get("task.name"))].append(run)
    comparisons = []
    for task, some in tasks.items():
        keys, variants = differences([run.reward for run in some]), defaultdict(list)
        for run in some:
            variants[tuple((key, run.reward.get(key, "unset")) for key in keys)].append(run)
        comparisons += [Comparison(task, alike, dict(variant)) for variant, alike in variants.items()]
    return comparisons


def why_apart(comparisons: Sequence[Comparison]) -> list[str]:
    """Return the reasons why there is more than one ranking."""
    keys = dict.fromkeys(key for comparison in comparisons for key in comparison.variant)
    causes = []
    if len({comparison.task for comparison in comparisons}) > 1:
        causes.append("are on different tasks")
    if keys:
        causes.append(f"may have different rewards, since they differ in {', '.join(keys)}")
    return [f"These runs {x}, so a comparison across them is unfair. Each is ranked apart." for x in causes]


def _grouped(runs: Iterable[Run]) -> list[Group]:
    described = {
        run: {key: _spelt(key, x) for key, x in run.settings.items() if not key.startswith(_IGNORED_KEYS)}
        for run in runs
    }
    without_resources = {
        run: {key: x for key, x in values.items() if key not in _RESOURCE_KEYS}
        for run, values in described.items()
    }
    # Resource settings separate groups only if nothing else tells the runs apart, as in a sweep over them.
    distinct = {(run.seed, *values.items()) for run, values in without_resources.items()}
    alike: dict[frozenset[tuple[str, str]], Group] = {}
    for run, settings in (described if len(distinct) < len(without_resources) else without_resources).items():
        alike.setdefault(frozenset(settings.items()), Group([], settings)).runs.append(run)
    return list(alike.values())


def _one_for_each_seed(runs: Iterable[Run]) -> list[Run]:
    """Keep the last run of each seed, since a second one adds no evidence."""
    return sorted({run.seed: run for run in runs}.values(), key=lambda run: run.seed)


def _spelt(key: str, value: object) -> str:
    if key in (
        "task.name",
        "task.reward",
        "task.tools",
        "task.test",
    ):  # within a comparison, these have the same contents
        return short(key, value)
    return value if isinstance(value, str) else spell(value)


def _differing(groups: Sequence[Group]) -> list[str]:
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    return [key for key in keys if len({group.settings.get(key) for group in groups}) > 1]


def _distinguishing(groups: Sequence[Group]) -> list[str]:
    """Return a few keys that are enough to tell the groups apart."""
    chosen: list[str] = []

    def kinds(keys: list[str]) -> int:
        return len({tuple(map(group.settings.get, keys)) for group in groups})

    for key in sorted(_differing(groups), key=lambda key: key not in _LABEL_KEYS):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def _label(group: Group, axes: list[str]) -> str:
    if not group.trains:
        return f"{group.runs[0].name} (evaluation)"
    words = [
        ("" if key == "method.name" else f"{key.removeprefix('method.')}=") + short(key, group.settings[key])
        for key in axes
        if key in group.settings
    ]
    return " ".join(words) or short("method.name", group.settings.get("method.name", group.runs[0].name))
