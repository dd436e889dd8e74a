"""Atari games as `gym:ALE/Game-v5`, with the standard preprocessing (Machado et al. 2018)."""

import inspect
import math
import re
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from pydantic import Field, ValidationError

from covey import catalog
from covey.control.envs import arguments
from covey.errors import UsageError, nearest
from covey.recipe.settings import Settings, Whole
from covey.recipe.validation import spell

PREFIX = "gym:ALE/"
_SCREEN_ONLY = {"noop_max", "screen_size", "stack_size", "terminal_on_life_loss"}


class Preprocessing(Settings):
    """The keys of task.args that Covey reads. The rest go to the game."""

    obs_type: Literal["grayscale", "rgb", "ram"] = "grayscale"
    """The observation: screens in "grayscale" or "rgb", or the console's 128 bytes of "ram"."""
    frameskip: Whole = Field(4, ge=1)
    """The number of frames for which each action is held."""
    noop_max: Whole = Field(30, ge=0, le=10_000)
    """The largest number of no-op frames at the start of an episode."""
    screen_size: Whole = Field(84, ge=1, le=210)
    """The side of the square that the screen is resized to."""
    stack_size: Whole = Field(4, ge=1, le=1000)
    """The number of screens stacked in an observation."""
    terminal_on_life_loss: bool = False
    """Whether an episode ends with the first life."""


def check(env_id: str, args: dict[str, Any]) -> None:
    catalog.require("Atari needs", "atari", "ale_py", "cv2")
    games = _games()
    if env_id not in games.values():
        match = nearest(_game(env_id), games)
        hint = f'Did you mean "{games[match]}"?' if match else 'A name looks like "ALE/Pong-v5".'
        raise UsageError(f'There is no Atari game "{env_id}". {hint}')
    known = [*Preprocessing.model_fields, *inspect.signature(import_module("ale_py").AtariEnv).parameters]
    arguments.check_known(env_id, args, known)
    if _preprocessing(args).obs_type == "ram" and (unused := sorted(args.keys() & _SCREEN_ONLY)):
        raise UsageError(f'task.args.{unused[0]} is for screens, not for obs_type = "ram". Leave it out.')


def meant(env_id: str) -> str | None:
    """Return the game that an older or shorter name, such as PongNoFrameskip-v4, stands for."""
    return _games().get(_game(env_id)) if find_spec("ale_py") else None


def limit(env_id: str, args: dict[str, Any]) -> int | None:
    """Return the game's own time limit in steps, which Gymnasium does not know."""
    frames = (gymnasium.spec(env_id).kwargs | args)["max_num_frames_per_episode"]
    return math.ceil(frames / _preprocessing(args).frameskip) if type(frames) is int and frames > 0 else None


def make(env_id: str, args: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    ale = import_module("ale_py")
    ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)  # or each emulator prints a banner
    ours = _preprocessing(args)
    game = {key: value for key, value in args.items() if key not in Preprocessing.model_fields}
    game |= {"obs_type": ours.obs_type, "disable_env_checker": True}
    if ours.obs_type == "ram":
        return gymnasium.make(env_id, frameskip=ours.frameskip, **game)
    screens = AtariPreprocessing(
        gymnasium.make(env_id, frameskip=1, **game),
        noop_max=ours.noop_max,
        frame_skip=ours.frameskip,
        screen_size=ours.screen_size,
        terminal_on_life_loss=ours.terminal_on_life_loss,
        grayscale_obs=ours.obs_type == "grayscale",
    )
    return FrameStackObservation(screens, ours.stack_size)


def _preprocessing(args: dict[str, Any]) -> Preprocessing:
    try:
        return Preprocessing(**{key: args[key] for key in Preprocessing.model_fields if key in args})
    except ValidationError as error:
        problem = error.errors()[0]
    key, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    raise UsageError(
        f"task.args.{key} = {spell(args[key])}: {reason}.\ntask.args.{key}: {Preprocessing.meaning(key)}"
    )


def _games() -> dict[str, str]:
    import_module("ale_py")  # the import registers the games
    return {_game(env_id): env_id for env_id in gymnasium.registry if env_id.startswith("ALE/")}


def _game(env_id: str) -> str:
    return re.sub(r"^ale/|noframeskip|deterministic|-ram|-v\d+$|_", "", env_id.lower())
