"""Decides whether a policy was trained behind VecNormalize, and finds the statistics that it was given.

The zip holds neither the statistics nor a flag. Its only evidence is two observations: `_last_obs`, as the
policy saw it, and `_last_original_obs`. On-policy algorithms set the second only behind VecNormalize.
Off-policy ones always set it: behind VecNormalize to the same observation, and otherwise to the one before.
"""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from covey.control.envs.spaces import observation_space
from covey.control.policy.sb3 import pickles
from covey.control.policy.sb3.archive import Archive, check_size, reading
from covey.errors import UsageError

log = logging.getLogger(__name__)
_RAW = "If the policy was trained on raw observations, set model.normalize = false."


class Statistics(NamedTuple):
    """Each array has an entry for each feature. One-hot and binary features have mean 0 and variance 1."""

    mean: NDArray[np.float64]
    variance: NDArray[np.float64]  # with VecNormalize's epsilon
    clip: float


class _LastStep(NamedTuple):
    """The two observations, as the Box features [environments, features] of each."""

    seen: NDArray[Any]
    original: NDArray[Any]


def statistics(
    archive: Archive, space: spaces.Space[Any], off_policy: bool, normalize: bool | None
) -> Statistics | None:
    """Return the statistics, or None for raw observations. `normalize` is the recipe's, if it gives one."""
    boxes = {key: part for key, part in _parts(space).items() if isinstance(part, spaces.Box)}
    seen, original = archive.pickled("_last_obs"), archive.pickled("_last_original_obs")
    if not boxes or (seen is not None and original is None):
        return None
    last = None if seen is None else _LastStep(_features(seen, boxes), _features(original, boxes))
    is_certain = original is not None and (not off_policy or (last is not None and _differ(last, boxes)))
    path, own_name = _find(archive.path), _own_name(archive.path)
    if normalize is False and not (is_certain and path == own_name):
        return None
    if path is None:
        where = f"Copy the file that VecNormalize.save wrote to {own_name}."
        if is_certain:
            raise UsageError(
                f"{archive.path} was trained behind VecNormalize, whose statistics are not in the zip, and "
                f"were not found beside it. {where} {_RAW}"
            )
        log.warning(
            f"{archive.path} does not show whether it was trained behind VecNormalize, and no statistics lie "
            f"beside it, so it gets raw observations. If it needs them, copy them to {own_name}."
        )
        return None
    found = _read(path, space)
    if found is None:
        return None
    if not (is_certain or normalize or path == own_name or (last and _explain(found, last, space))):
        raise UsageError(
            f"The VecNormalize statistics in {path} may not be those of {archive.path}. If they are, set "
            f"model.normalize = true. {_RAW}"
        )
    log.warning(f"Observations are standardised by the VecNormalize statistics in {path}.")
    return found


def _parts(space: spaces.Space[Any]) -> dict[str | None, spaces.Space[Any]]:
    """Return the entries of a Dict, or any other space under the key None."""
    return {**space.spaces} if isinstance(space, spaces.Dict) else {None: space}  # type: ignore[dict-item]


def _features(record: Any, boxes: dict[str | None, spaces.Box]) -> NDArray[Any]:
    arrays = (pickles.array(record if key is None else record[key]) for key in boxes)
    return np.hstack([x.reshape(len(x), -1) for x in arrays])


def _differ(last: _LastStep, boxes: dict[str | None, spaces.Box]) -> bool:
    """Return whether the two observations cannot both be the environment's own."""
    low, high = (np.hstack([getattr(x, side).ravel() for x in boxes.values()]) for side in ("low", "high"))
    seen_fits, original_fits = (((low <= x) & (x <= high)).all() for x in last)
    return bool(last.seen.dtype != last.original.dtype or (original_fits and not seen_fits))


def _explain(found: Statistics, last: _LastStep, space: spaces.Space[Any]) -> bool:
    """Return whether standardising the original observation brings it nearer to the one that was seen."""
    box = ~observation_space(space).categorical()
    standardized = ((last.original - found.mean[box]) / found.variance[box] ** 0.5).clip(
        -found.clip, found.clip
    )
    return bool(2 * np.linalg.norm(standardized - last.seen) < np.linalg.norm(last.original - last.seen))


def _own_name(model: Path) -> Path:
    """Return the place for one model's statistics. For a checkpoint, it is where CheckpointCallback saves."""
    stem = model.name.removesuffix(".zip")
    if checkpoint := re.fullmatch(r"(.*)_(\d+_steps)", stem):
        return model.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl")
    return model.with_name(f"{stem}_vecnormalize.pkl")


def _find(model: Path) -> Path | None:
    folder = model.parent
    # RL Zoo keeps the statistics of all the models in ENV_1 in the folder ENV_1/ENV.
    zoo = [
        x for x in sorted(folder.glob("*/vecnormalize.pkl")) if folder.name.startswith(x.parent.name + "_")
    ]
    own = [_own_name(model), folder / model.name.removesuffix(".zip") / "vecnormalize.pkl"]
    shared = [folder / "vecnormalize.pkl", folder / "vec_normalize.pkl"]
    return next((path for path in (*own, *zoo, *shared) if path.is_file()), None)


def _read(path: Path, space: spaces.Space[Any]) -> Statistics | None:
    """Read a pickled VecNormalize. Return None if it standardised only the rewards."""
    with reading(path, "a saved VecNormalize"):
        check_size(path, path.stat().st_size)
        state = pickles.described(path.read_bytes()).state
        theirs, ours = observation_space(pickles.space(state["observation_space"])), observation_space(space)
        if theirs != ours:
            raise UsageError(
                f"{path} has statistics of {theirs}, but the policy's observations are {ours}. Put this "
                "policy's own statistics in its place. Frames that were stacked after VecNormalize cannot be "
                f"imported. {_RAW}"
            )
        if not state["norm_obs"]:
            return None
        running = state["obs_rms"] if isinstance(space, spaces.Dict) else {None: state["obs_rms"]}
        means, variances = [], []
        for key, part in _parts(space).items():
            if key in running:
                mean, variance = (pickles.array(running[key].state[x]).ravel() for x in ("mean", "var"))
                variance = variance + pickles.array(state["epsilon"])
            elif isinstance(part, spaces.Box):
                raise UsageError(
                    f"{path} leaves the observation {key!r} out of norm_obs_keys, and Covey standardises and "
                    "clips either every Box or none. Use a policy that was trained in one of those ways."
                )
            else:
                mean, variance = np.zeros(spaces.flatdim(part)), np.ones(spaces.flatdim(part))
            means.append(mean)
            variances.append(variance)
        mean, variance = (np.hstack(x, dtype=np.float64).reshape(ours.features) for x in (means, variances))
        clip = float(pickles.array(state["clip_obs"]))
        if not (np.isfinite([mean, variance]).all() and (variance > 0).all() and clip > 0):
            raise ValueError("its statistics are not finite and positive")
        return Statistics(mean, variance, clip if np.isfinite(clip) else 0.0)
