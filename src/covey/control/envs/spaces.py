"""Gymnasium's spaces as plain data, which a policy saves, compares and uses without Gymnasium."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covey.errors import UsageError
from covey.system.files import Record

_LEAST_SIDE = 5  # bytes in a smaller grid are read as a vector


class Image(NamedTuple):
    """An image's layout. Planes are channels that come before the height and width."""

    planes: int
    height: int
    width: int
    channels: int


class Space(Record):
    kind: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Tuple", "Dict"]
    shape: tuple[int, ...] = ()
    # These fields are flat, with an entry for each element. Observations have no bounds, and are float32
    # unless they are pixels.
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    children: tuple[tuple[int | str, Space], ...] = ()

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def features(self) -> int:
        """The length of a flattened value, in which every category is one-hot."""
        if self.children:
            return sum(child.features for _, child in self.children)
        return sum(self.counts) or self.elements

    @property
    def image(self) -> Image | None:
        """This space's layout as an image, or None if it cannot be one."""
        match self.shape if self.kind in ("Box", "MultiBinary") else ():
            case height, width:
                return Image(1, height, width, 1)
            case first, middle, last:
                # Two equal axes are the sides. Otherwise the channels are at the shorter end.
                if first != middle and (middle == last or first < last):
                    return Image(first, middle, last, 1)
                return Image(1, first, middle, last)
            case frames, height, width, channels:
                return Image(frames, height, width, channels)
        return None

    @property
    def pixels(self) -> bool:
        return self.dtype == "uint8" and self.image is not None

    def categorical(self) -> NDArray[np.bool_]:
        """Return which features are one-hot or binary."""
        if self.children:
            return np.concatenate([child.categorical() for _, child in self.children])
        return np.full(self.features, self.kind != "Box")

    def categories(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return, for each one-hot feature, the element that it encodes and the value that turns it on."""
        values = [start + np.arange(count) for start, count in zip(self.starts, self.counts, strict=True)]
        return np.repeat(np.arange(self.elements), self.counts), np.concatenate(values)

    def flatten(self, value: Any) -> NDArray[Any]:
        """Return one value as features, laid out as by `gymnasium.spaces.flatten`."""
        if self.children:
            return np.concatenate([child.flatten(value[key]) for key, child in self.children])
        flat = np.asarray(value).ravel()
        if flat.size != self.elements:
            raise ValueError(f"an observation has shape {np.shape(value)}, but its space is {self}")
        if not self.counts:
            return flat
        features, offset = np.zeros(self.features), 0
        for category, start, count in zip(flat.tolist(), self.starts, self.counts, strict=True):
            if not start <= category < start + count:
                raise ValueError(f"the observation {value} is outside its space, {self}")
            features[offset + int(category) - start] = 1
            offset += count
        return features

    def __str__(self) -> str:
        if self.children:
            return f"{self.kind}({', '.join(f'{key}: {child}' for key, child in self.children)})"
        if self.counts:
            start = f", start={min(self.starts)}" if any(self.starts) else ""
            return f"{self.kind}({', '.join(map(str, self.counts))}{start})"
        bounds = f"{min(self.low):g}, {max(self.high):g}, " if self.low else ""
        return f"{self.kind}({bounds}{self.shape}{f', {self.dtype}' if self.low else ''})"


def observation_space(space: Any) -> Space:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and space.spaces:
        children = tuple((key, observation_space(child)) for key, child in space.spaces.items())
        return Space(kind="Dict", children=children)
    if isinstance(space, spaces.Tuple) and space.spaces:
        return Space(kind="Tuple", children=tuple(enumerate(map(observation_space, space.spaces))))
    plain = Space(
        **_array(space, "observations", "Box, Discrete, MultiDiscrete, MultiBinary, Tuple and Dict")
    )
    if plain.image and space.dtype == np.uint8 and min(plain.image.height, plain.image.width) >= _LEAST_SIDE:
        return plain.model_copy(update={"dtype": "uint8"})
    return plain


def action_space(space: Any) -> Space:
    fields = _array(space, "actions", "Box, Discrete, MultiDiscrete and MultiBinary")
    if fields["kind"] == "Box":
        fields |= {"low": _flat(space.low), "high": _flat(space.high)}
    actions = Space(**fields, dtype=space.dtype.name)
    if (actions.low and actions.low == actions.high) or set(actions.counts) == {1}:
        raise UsageError(
            f"The environment's actions are {actions}, which holds only one action, so a policy has nothing "
            "to choose. Give action_space a range, or several choices."
        )
    return actions


def _array(space: Any, role: str, supported: str) -> dict[str, Any]:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "counts": _flat(space.n), "starts": _flat(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        counts, starts = _flat(space.nvec), _flat(space.start)
        return {"kind": "MultiDiscrete", "shape": space.shape, "counts": counts, "starts": starts}
    if isinstance(space, spaces.Box | spaces.MultiBinary) and 0 not in space.shape:
        return {"kind": "Box" if isinstance(space, spaces.Box) else "MultiBinary", "shape": space.shape}
    raise UsageError(
        f"The environment's {role} are {space}. Covey takes non-empty gymnasium.spaces {supported}: "
        "wrap the environment to convert them."
    )


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
