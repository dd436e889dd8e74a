"""The problems that a language model has already seen, which decide what it may be evaluated on."""

import logging
from collections.abc import Set
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import PlainSerializer

from covey.errors import UsageError
from covey.llm.tasks.protocol import Problem, Problems
from covey.recipe.settings import EvalSettings
from covey.run.folder import RunFolder
from covey.system import files

FILE = "history.json"

Keys = Annotated[frozenset[int], PlainSerializer(sorted, return_type=list[int])]

log = logging.getLogger(__name__)


class History(files.Record):
    """Covers a run and its ancestors by model.init. A problem and its near-duplicate twins share a key."""

    trained: Keys = frozenset()  # the whole training split, whether or not a step has drawn each problem
    chose: Keys = frozenset()  # the problems on which evaluation chose the best checkpoint
    eval_seed: int | None = None  # the run's own eval.seed; any other asks for fresh problems
    has_fresh: bool = False  # whether the run's task has fresh problems left
    # The `fingerprint` of a training split that was made without regard for twins, and must stay as it is.
    split_by_text: int | None = None

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self | None:
        """Read a history. All of a run's models use the latest, so they are scored on the same problems."""
        if run := RunFolder.holding(folder):
            with suppress(UsageError):  # a running trainer has just replaced that checkpoint
                return files.read_record(run.choose() / FILE, cls)
        return files.read_record(folder / FILE, cls) if (folder / FILE).exists() else None

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.model_dump_json())

    def split(self, problems: Problems) -> Problems:
        """Return the problems with their earlier split, if the model was trained on exactly these."""
        if self.split_by_text is None:
            return problems
        by_text = problems.split_by_text()
        return by_text if fingerprint(by_text.training_keys()) == self.split_by_text else problems

    def held_out(self, problems: Problems, settings: EvalSettings, trains: bool) -> list[Problem]:
        """Return the problems to evaluate on. Those that chose a run's best model are not fresh."""
        seed, count = settings.seed, settings.episodes
        usual = problems.evaluation(seed, count)
        if not (unseen := problems.evaluation(seed, count, self.trained)):
            raise UsageError(
                "The model was trained on every one of the evaluation problems, or on a twin that differs "
                "only in letter case, punctuation or the system message, so no score would be a held-out "
                "one. Set task.test to a file of other rows; to train on, do so in a new run with model.init."
            )
        if unseen != usual:
            log.warning(
                "Problems that the model was trained on, and their twins, are left out of the evaluation. "
                f"It has {len(unseen):,} others."
            )
        if trains or self.eval_seed in (None, seed):
            return unseen
        if fresh := problems.evaluation(seed, count, self.trained | self.chose):
            if fresh != unseen:
                log.warning(
                    f"The problems that chose the run's best model are left out, and {len(fresh):,} fresh "
                    "ones are scored. With --step 0, the run's first model is scored on the same ones."
                )
            return fresh
        cause = (
            f"eval.seed = {seed} finds no fresh problems: all that are held out chose the run's best model."
        )
        if not settings.temperature:
            raise UsageError(
                f"{cause} Set task.test to a file of other rows, or widen a task that makes up its problems. "
                f"eval.seed = {self.eval_seed} repeats the run's own evaluation."
            )
        log.warning(f"{cause} Only the sampled replies are new.")
        return unseen

    def with_trained(self, problems: Problems) -> Self:
        return self.model_copy(update={"trained": self.trained | problems.training_keys()})

    def with_evaluated(self, problems: Problems, held_out: list[Problem], seed: int) -> Self:
        chose = self.chose | {*map(problems.key, held_out)}
        has_fresh = bool(problems.evaluation(seed + 1, 1, self.trained | chose))
        return self.model_copy(update={"chose": chose, "eval_seed": seed, "has_fresh": has_fresh})


def fingerprint(keys: Set[int]) -> int:
    return sum(keys) % 2**64
