"""The `covey` command. Results go to stdout, and progress, notes and errors to stderr.

Each command imports only what it needs, so that help and error messages appear at once.
"""

import gc
import io
import json
import logging
import math
import os
import shlex
import signal
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.errors import RunError, UsageError, printable
from covey.reference import Reference
from covey.system import memory, signals, streams

app = typer.Typer(
    help="Train control policies and language models with evolution strategies. Try: covey train hopper-ars",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Best = Annotated[bool, typer.Option("--best", help="Take the best model instead of the latest.")]
Step = Annotated[int | None, typer.Option(metavar="N", help="Take the model of a kept step.")]


def _argument(metavar: str, meaning: str) -> Any:
    return typer.Argument(metavar=metavar, help=meaning, show_default=False)


@app.command()
def train(
    words: Annotated[
        list[str] | None,
        _argument(
            "[RECIPE] [key=value ...]", "A TOML file or a shipped recipe's name, and settings to override."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one under runs/.")
    ] = None,
) -> None:
    """Train by a recipe, or continue its run in --out."""
    from covey import api

    _print_summary(api.train(*_source_and_overrides(words), out=out))


@app.command()
def resume(
    run: Run,
    words: Annotated[
        list[str] | None, _argument("[key=value ...]", "New budget, eval, checkpoint, compute or log keys.")
    ] = None,
) -> None:
    """Continue a run from its latest checkpoint."""
    from covey import api
    from covey.recipe.loading import parse_overrides

    _print_summary(api.resume(run, parse_overrides(words or [])))


@app.command("eval")
def evaluate(
    words: Annotated[
        list[str] | None,
        _argument("[RUN|RECIPE] [key=value ...]", "What to score, and task, eval or compute settings."),
    ] = None,
    best: Best = False,
    step: Step = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also keep the result, as a run folder.")
    ] = None,
) -> None:
    """Score a run's model, or a recipe's untrained one."""
    from covey import api
    from covey.run.progress import figure, score

    result = api.evaluate(*_source_and_overrides(words), best=best, step=step, out=out)
    if as_json:
        figures = {key: getattr(result, key) for key in ("reward", "stderr", "episodes", "metrics")}
        print(json.dumps(figures | {"rewards": [x if math.isfinite(x) else None for x in result.rewards]}))
        return
    lines = [f"reward {score(result.row())} over {result.episodes} episodes"]
    lines += [f"  {name} {figure(value)}" for name, value in result.metrics.items() if value is not None]
    print(printable("\n".join(lines)))


@app.command()
def export(
    run: Run,
    out: Annotated[
        Path, typer.Option(metavar="PATH", help="The file or folder to write.", show_default=False)
    ],
    best: Best = False,
    step: Step = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Write a whole language model, not its adapter.")
    ] = False,
) -> None:
    """Write a policy as ONNX, or a language model as a PEFT or transformers folder."""
    from covey import api

    api.export(run, out, best=best, step=step, merge=merge)
    print(printable(str(out)))


@app.command()
def watch(
    run: Run,
    words: Annotated[list[str] | None, _argument("[key=value ...]", "Other task or eval settings.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="An .mp4 or .gif, or a text file. Default: RUN/video.mp4, or stdout."
        ),
    ] = None,
    best: Best = False,
    step: Step = None,
    seconds: Annotated[int, typer.Option(metavar="N", min=1, max=600, help="The longest video.")] = 20,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="The video's size, such as 640x480.")
    ] = None,
    camera: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of the MuJoCo model's cameras.")
    ] = None,
) -> None:
    """Film a policy, with no display, or show a language model's transcripts."""
    from covey import api
    from covey.recipe.loading import parse_overrides

    out = out and out.expanduser()
    print(printable(api.watch(run, parse_overrides(words or []), best, step, out, seconds, size, camera)))


@app.command()
def report(
    runs: Annotated[list[Path], _argument("RUN...", "Run folders, or folders of them such as a sweep's.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="An .html page, an .svg or .pdf figure, or a .csv, .seeds.csv or .curves.csv table.",
        ),
    ] = Path("report.html"),
    score: Annotated[
        float | None, typer.Option(metavar="REWARD", help="Give each run's time to this reward.")
    ] = None,
) -> None:
    """Compare runs in one offline page, a table or a figure."""
    from covey import api

    api.report(runs, out, score=score)
    print(printable(str(out)))


@app.command()
def sweep(
    words: Annotated[
        list[str], _argument("[RECIPE...] key=a,b,c ...", "Recipes, and the values to try for each setting.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the runs.", show_default=False)],
    zipped: Annotated[
        bool, typer.Option("--zip", help="Take the values in step, not in every combination.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Runs at once. Default: what the cores hold.")
    ] = None,
) -> None:
    """Train one run for each combination, or continue the sweep in --out, and rank them."""
    from covey.sweeps.plan import plan

    planned, out = plan(words, zipped), out.expanduser()

    from covey.sweeps import results, runner

    failures = runner.run(planned, out, jobs)
    print(printable(results.results(out, planned.runs, failures)))
    if not results.begun(out, planned.runs):
        raise UsageError(f"No run of the sweep could start. {next(iter(failures.values()))}")
    print(printable(f"\nNext:\n  covey report {shlex.quote(str(out))} --out report.html"))
    if failures:
        raise RunError(
            f"{len(failures)} of {len(planned.runs)} runs failed. The same command tries them again."
        )


@app.command()
def doctor() -> None:
    """Check each installed path on each device of this machine, and show its speed."""
    from covey.doctor import examine

    print(printable("\n".join(examine.machine())), end="\n\n", flush=True)
    wrong = 0
    for verdict, path, detail in examine.findings():
        print(printable(f"{verdict:8}{path:32}{detail}"), flush=True)
        wrong += verdict == "WRONG"
    if wrong:
        raise RunError(f"{wrong} of the checks went wrong. Do not train on those paths until they pass.")


@app.command("list")
def listing() -> None:
    """List the methods, tasks and shipped recipes."""
    from covey import manual

    print(manual.listing())


@app.command()
def show(name: Annotated[str, _argument("NAME", "A method, task, recipe or recipe table.")]) -> None:
    """Show each setting, its default and its meaning."""
    from covey import manual

    print(printable(manual.show(name)))


def _source_and_overrides(words: list[str] | None) -> tuple[Any, dict[str, Any]]:
    """Return the recipe or run, if the first word names one, and the overrides."""
    from covey.recipe.loading import is_source, parse_overrides

    if words and is_source(words[0]):
        return words[0], parse_overrides(words[1:])
    return {}, parse_overrides(words or [])


def _print_summary(path: Path) -> None:
    from covey import api
    from covey.run.folder import RunFolder
    from covey.run.progress import figure, score

    run, name = RunFolder(path), shlex.quote(str(path))
    index = run.index()
    assert index is not None
    last, best = index.row, index.best
    lines = [
        f"Run:    {path}",
        f"Before: reward {score(index.baseline or next(run.rows()))}",
        f"After:  reward {score(last)} at step {last['step']}, "
        f"from {last['samples']:,} samples in {last['seconds']:.0f} s of training",
    ]
    if best.reward not in (None, last.get("eval/reward")) and best.step != last["step"]:
        lines.append(f"Best:   reward {figure(best.reward)} at step {best.step}; --best selects it")
    if run.edited_files():  # a finished run was not scored again, so its scores may be out of date
        lines[1:] = [
            f"Your files have changed since it was scored. `covey eval {name}` scores it on today's."
        ]
    exported = "model" if run.transcripts.exists() else "policy.onnx"
    tables = run.tables()
    schedule = tables["method"].get("lr_schedule", {})
    lr_is_zero = schedule.get("final") == 0 and last["step"] >= schedule["steps"]
    lines.append("Next:")
    if api.has_fresh_episodes(path):
        lines.append(f"  covey eval {name} eval.seed={best.eval.seed + 1}")
    if not Reference.parse_task(tables["task"]["name"]):  # a user's task may be unable to render
        lines.append(f"  covey watch {name}")
    lines += [f"  covey report {name} --out report.html", f"  covey export {name} --out {exported}"]
    if not lr_is_zero:
        lines.append(f"  covey resume {name} budget.steps={max(2 * last['step'], 100)}")
    print(printable("\n".join(lines)))


def _print_labelled(label: str, message: object) -> None:
    text = textwrap.indent(printable(str(message)), " " * (len(label) + 2)).lstrip()
    with suppress(OSError):  # stderr may be a file on the disk that is full
        sys.stderr.write(f"{label}: {text}\n")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _print_labelled("note", record.getMessage())


def main() -> None:
    # Imports make many objects and no garbage, and collecting during them takes a sixth of the wait for an
    # error.
    gc.set_threshold(50_000)
    streams.reopen_closed()
    memory.spare_address_space()
    notes = logging.getLogger("covey")
    notes.handlers, notes.propagate = [_NoteHandler()], False
    # A reply may have characters that the terminal cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for number in (signal.SIGTERM, *signals.WARNINGS):
        signal.signal(number, signals.exit_on)
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="covey", standalone_mode=False)
    except typer.TyperException as error:
        _print_labelled("error", f"{error.format_message()} See `covey --help`.")
        status = 2
    except (UsageError, RunError) as error:
        _print_labelled("error", error)
        status = 2 if isinstance(error, UsageError) else 1
    except (KeyboardInterrupt, typer.Abort):
        status = 128 + signal.SIGINT
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:  # a panic in a Rust library does not derive from Exception
        if not memory.ran_out(error):
            raise
        _print_labelled(
            "error",
            f"There is not enough memory ({type(error).__name__}: {str(error)[:300]}), and "
            f"{memory.describe()}. Allow more, or use a smaller model, population or buffer.",
        )
        status = 1
    if signals.left_running.is_set():
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # skips the collection at exit, which is slow for the same reason
    sys.exit(status)
