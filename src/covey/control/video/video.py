"""Filming a policy's first evaluation episode, as MP4 or GIF."""

import io
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import chdir, closing, nullcontext, redirect_stdout
from fractions import Fraction
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from covey import seeds, usercode
from covey.control.envs import randomness
from covey.control.envs.importing import keeping_globals
from covey.control.policy.policy import Policy
from covey.control.task import ControlTask
from covey.control.video import frames
from covey.errors import UsageError
from covey.recipe.settings import EnvironmentSettings, Recipe
from covey.reference import Reference
from covey.run.out_files import deliver
from covey.system.environ import variables

_MARK = "Filmed by Covey"  # by which --out knows a video that it may replace
_FASTEST = 30  # frames a second
_SMALLEST = 320  # pixels on the longer side
_NO_DISPLAY = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
_UNDRAWN = (
    "It draws no picture. Give a gymnasium.Env a render() that returns a [height, width, 3] array of bytes, "
    "and a covey.JaxEnv a render(state)."
)


class _Reel:
    """The frames of a take, as they are needed, and an account of it."""

    def __init__(self, moments: Iterator[frames.VideoFrame], seconds: float) -> None:
        first = next(moments)
        self._moments, self._seconds = itertools.chain([first], moments), seconds
        self._every = math.ceil(1 / (first.pace * _FASTEST) - 1e-9)
        self.rate = 1 / (first.pace * self._every)
        self.steps, self.reward, self.cut = 0, 0.0, False

    def __iter__(self) -> Iterator[Image.Image]:
        for step, moment in enumerate(self._moments):
            self.steps, self.reward = step, self.reward + moment.reward
            if self.steps % self._every == 0 or moment.last:
                yield _frame(moment)
            if self.steps * moment.pace > self._seconds:
                self.cut = True
                return


def film(recipe: Recipe, start: Policy, directory: Path, out: Path, seconds: float) -> str:
    """Write the video, and say what it shows."""
    if not (encode := {".mp4": _mp4, ".gif": _gif}.get(out.suffix.lower())):
        raise UsageError(f"{out} should end in .mp4 or .gif, which says what kind of video to write.")
    recipe = _with_twin(recipe)
    assert isinstance(recipe.task, EnvironmentSettings)
    seed = int(seeds.evaluation_seeds(recipe.eval.seed, 1)[0])
    with closing(ControlTask(recipe, directory)) as task:
        policy, device = task.first_model(start), task.device
    take = frames.on_device(device.env, policy, seed) if device else frames.on_host(recipe.task, policy, seed)
    try:
        with (
            chdir(directory),
            patch.object(sys, "path", [str(directory), *sys.path]),
            variables(_NO_DISPLAY),
            redirect_stdout(sys.stderr),
            keeping_globals(),
            nullcontext() if device else randomness.redirected(),
            closing(take),
        ):
            reel = _Reel(take, seconds)
            video = encode(reel, reel.rate)
    except Exception as error:
        raise UsageError(f"Cannot film {recipe.task.name}. {usercode.describe(error)}") from None
    deliver(out, video)
    ending = f"; the episode goes on past --seconds {seconds:g}" * reel.cut
    return f"{reel.steps:,} steps, with a reward of {reel.reward:.6g}{ending}"


def _with_twin(recipe: Recipe) -> Recipe:
    """A jax: or mjx: task is filmed on its twin on the host, which can be drawn and need not be compiled."""
    kind, _, name = recipe.task.name.partition(":")
    if kind in ("jax", "mjx"):
        task = recipe.task.model_copy(update={"name": name if Reference.parse(name) else f"gym:{name}"})
        recipe = recipe.model_copy(update={"task": task})
    compute = recipe.compute.model_copy(update={"device": "cpu", "workers": 1})
    return recipe.model_copy(update={"compute": compute})


def _frame(moment: frames.VideoFrame) -> Image.Image:
    try:
        pixels = np.asarray(moment.picture())
    except NotImplementedError:
        raise UsageError(_UNDRAWN) from None
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
        raise UsageError(_UNDRAWN)
    image, scale = Image.fromarray(pixels).convert("RGB"), math.ceil(_SMALLEST / max(pixels.shape[:2]))
    # H.264 needs even sides.
    width, height = (side * scale + side * scale % 2 for side in image.size)
    return image.resize((width, height), Image.Resampling.NEAREST)


def _mp4(frames: Iterable[Image.Image], rate: float) -> bytes:
    import av

    with av.open(buffer := io.BytesIO(), "w", "mp4") as container:
        container.metadata["comment"] = _MARK
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1000))
        for number, frame in enumerate(frames):
            if not number:
                stream.width, stream.height, stream.pix_fmt = *frame.size, "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
        container.mux(stream.encode())
    return buffer.getvalue()


def _gif(frames: Iterable[Image.Image], rate: float) -> bytes:
    first, *rest = (
        frame.quantize(64, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE) for frame in frames
    )
    options = {"duration": 1000 / rate, "loop": 0, "comment": _MARK}
    first.save(buffer := io.BytesIO(), "GIF", save_all=True, append_images=rest, **options)
    return buffer.getvalue()
