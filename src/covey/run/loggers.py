"""Copies the metrics to TensorBoard and Weights & Biases. The run folder remains the primary record."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from covey import catalog
from covey.errors import UsageError
from covey.recipe.settings import LogSettings, Recipe
from covey.run.folder import RunFolder
from covey.run.protocols import Row
from covey.system import signals
from covey.system.environ import variables

Output = Callable[[Row], None]

log = logging.getLogger(__name__)


def require(settings: LogSettings) -> None:
    for name, wanted in settings:
        if wanted:
            catalog.require(f"log.{name} needs", name, name)


@contextmanager
def opened(recipe: Recipe, run: RunFolder) -> Iterator[Output]:
    def write(row: Row) -> None:
        numbers = {key: x for key, x in row.items() if x is not None and not key.startswith("probe/")}
        for name, output in list(outputs.items()):
            try:
                output(numbers)
            except Exception as error:
                log.warning(f"log.{name} has failed, and the run goes on without it: {error}")
                del outputs[name]

    with ExitStack() as stack:
        openers = {"tensorboard": _tensorboard, "wandb": _wandb}
        outputs = {name: stack.enter_context(openers[name](recipe, run)) for name, on in recipe.log if on}
        yield write


@contextmanager
def _tensorboard(recipe: Recipe, run: RunFolder) -> Iterator[Output]:
    from tensorboard.summary import Writer

    def write(row: Row) -> None:
        for key in row.keys() - {"step"}:
            writer.add_scalar(key, row[key], row["step"])

    writer = Writer(str(run.path / "tensorboard"))
    try:
        yield write
    finally:
        writer.close()


@contextmanager
def _wandb(recipe: Recipe, run: RunFolder) -> Iterator[Output]:
    # The id is stored in the folder, so a resume reuses it and a new run at the same path does not.
    if not (marker := run.path / "wandb" / "run-id").exists():
        marker.parent.mkdir(exist_ok=True)
        marker.write_text(secrets.token_hex(8))
    with variables({"WANDB_ERROR_REPORTING": "false"}):
        import wandb

        try:
            with signals.kept(), signals.immediate():
                wandb_run = wandb.init(
                    project=recipe.log.wandb,
                    name=run.path.resolve().name,
                    id=marker.read_text(),
                    resume="allow",
                    dir=run.path,
                    config=recipe.tables(),
                    settings=wandb.Settings(console="off", disable_git=True, quiet=True),
                )
        except wandb.Error as error:
            raise UsageError(
                f"log.wandb cannot start: {error}\nCheck the project's name and `wandb login`, or set "
                "log.wandb = false."
            ) from None
        with wandb_run:
            # W&B's own step counter cannot go back to the last checkpoint after a kill.
            wandb_run.define_metric("*", step_metric="step")
            yield wandb_run.log
