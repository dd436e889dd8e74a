"""Builds the Covey policy that acts as a Stable-Baselines3 policy's `predict(deterministic=True)` does."""

from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from covey.control.envs.spaces import action_space, observation_space
from covey.control.policy.heads import Continuous
from covey.control.policy.normalizer import Moments
from covey.control.policy.policy import Architecture, Policy
from covey.control.policy.sb3 import pickles, vec_normalize
from covey.control.policy.sb3.archive import Archive, reading
from covey.errors import UsageError


class _Family(NamedTuple):
    """The policy classes of one module."""

    layers: tuple[str, ...]  # the prefixes of the acting network's tensors, from input to output
    activation: str = "ReLU"  # this and the next are defaults, which policy_kwargs can replace
    squash: bool = False
    off_policy: bool = True
    masked: bool = False


_ACTOR_CRITIC = _Family(
    ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "action_net."), "Tanh", off_policy=False
)
_SAC = _Family(("actor.latent_pi.", "actor.mu."), squash=True)
_FAMILIES = {
    "stable_baselines3.common.policies": _ACTOR_CRITIC,  # PPO, A2C and TRPO
    "stable_baselines3.sac.policies": _SAC,
    "stable_baselines3.td3.policies": _Family(("actor.mu.",), squash=True),  # and DDPG
    "stable_baselines3.dqn.policies": _Family(("q_net.q_net.",)),
    "sb3_contrib.tqc.policies": _SAC,
    "sb3_contrib.qrdqn.policies": _Family(("quantile_net.quantile_net.",)),
    "sb3_contrib.common.maskable.policies": _ACTOR_CRITIC._replace(masked=True),
}
_ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "LeakyReLU": "leaky_relu", "ELU": "elu", "SiLU": "silu"}
# The statistics count as so many observations that training does not move them. ES soon sees more than
# VecNormalize did, and would shift the policy's inputs faster than its small steps can follow.
_SEEN = 2**40
_FLATTENERS = ("FlattenExtractor", "CombinedExtractor")
_WAY_OUT = "Train an MlpPolicy in its place, or leave model.init out to train a new policy in Covey."
_NO_IMAGES = "Leave model.init out, and Covey trains a convolutional policy of its own."


def load(path: Path, normalize: bool | None = None) -> Policy:
    """Load the zip at `path`. `normalize` is the recipe's model.normalize, if it gives one."""
    with reading(path, "a run folder or a model that Stable-Baselines3 saved"):
        archive = Archive(path)
        family, options = _family(archive), archive.data["policy_kwargs"]
        seen = pickles.space(archive.pickled("observation_space"))
        actions = action_space(pickles.space(archive.pickled("action_space")))
        _check_features(archive, seen)
        observations, layers = observation_space(seen), _layers(archive, family)
        if family.layers[0].startswith("quantile_net"):  # an action's value is the mean of its quantiles
            layers[-1] = layers[-1].reshape(len(layers[-1]), -1, actions.features).mean(axis=1)
        widths = [observations.features, *(layer.shape[1] for layer in layers[:-1]), actions.features]
        if [x.shape for x in layers] != [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]:
            raise _unsupported(archive, f"has layers that do not lead from {observations} to {actions}")
        squash = bool(options.get("squash_output", family.squash))
        if actions.kind == "Box":
            layers[-1] = _in_head_units(archive, layers[-1], Continuous(actions, squash))
        weights = np.concatenate([layer.ravel() for layer in layers], dtype=np.float32)
        if not np.isfinite(weights).all():
            raise UsageError(f"{path} has weights that are NaN or infinite. Use an earlier checkpoint.")
        activation = _activation(archive, family)
        clips_mean = family is _SAC and options.get("use_sde")  # before the tanh
        statistics = vec_normalize.statistics(archive, seen, family.off_policy, normalize)
        architecture = Architecture(
            observations=observations,
            actions=actions,
            hidden=tuple(widths[1:-1]),
            activation=activation,
            bias=True,
            squash=squash,
            bins=0,
            normalize=statistics is not None,
            std_floor=0.0,
            obs_clip=statistics.clip if statistics else 0.0,
            mask=actions.features * family.masked,
            output_clip=max(options.get("clip_mean", 2.0), 0) if clips_mean else 0.0,
        )
        return Policy(architecture, weights, _moments(architecture, statistics))


def _unsupported(archive: Archive, fault: str, way_out: str = _WAY_OUT) -> UsageError:
    return UsageError(f"{archive.path} {fault[:300]}, which Covey cannot import. {way_out}")


def _family(archive: Archive) -> _Family:
    module = archive.data["policy_class"]["__module__"]
    if module == "sb3_contrib.common.recurrent.policies":
        way_out = "Leave model.init out, and train a new policy with model.memory."
        raise _unsupported(archive, "has a recurrent policy", way_out)
    if module not in _FAMILIES:
        way_out = "Use an MlpPolicy of PPO, A2C, SAC, TD3, DDPG, DQN, TRPO, TQC, QR-DQN or MaskablePPO."
        raise _unsupported(archive, f"has a policy class from the module {module}", way_out)
    return _FAMILIES[module]


def _class_name(archive: Archive, option: str, module: str, default: str) -> str:
    """Return the name of a class in policy_kwargs, where it is also stored as text, without its `module`."""
    text = str(archive.data["policy_kwargs"].get(option, default))
    return text.removeprefix("<class '").removesuffix("'>").removeprefix(f"{module}.")


def _activation(archive: Archive, family: _Family) -> Any:
    name = _class_name(archive, "activation_fn", "torch.nn.modules.activation", family.activation)
    if name not in _ACTIVATIONS:
        way_out = f"Use a policy whose activation_fn is one of {', '.join(_ACTIVATIONS)}."
        raise _unsupported(archive, f"has the activation {name}", way_out)
    return _ACTIVATIONS[name]


def _check_features(archive: Archive, space: spaces.Space[Any]) -> None:
    """Refuse a policy that does more to an observation than flatten it."""
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if isinstance(part, spaces.Box) and len(part.shape) == 3 and part.dtype == np.uint8:
            raise _unsupported(archive, "has a policy for images", _NO_IMAGES)
    if archive.pickled("policy_class").name.endswith("CnnPolicy"):
        raise _unsupported(archive, "has a CnnPolicy", _NO_IMAGES)
    module = "stable_baselines3.common.torch_layers"
    if (name := _class_name(archive, "features_extractor_class", module, _FLATTENERS[0])) not in _FLATTENERS:
        raise _unsupported(archive, f"has the features extractor {name}")
    if archive.data["policy_kwargs"].get("features_extractor_kwargs", {}).get("normalized_image"):
        raise _unsupported(archive, "has a policy for images", _NO_IMAGES)


def _layers(archive: Archive, family: _Family) -> list[NDArray[np.float64]]:
    """Return each layer as `Mlp` stores it: the [inputs, outputs] matrix, and the bias as one more row."""
    tensors = archive.tensors(family.layers)
    names = [name for prefix in family.layers for name in tensors if name.startswith(prefix)]
    modules = dict.fromkeys(name.rpartition(".")[0] for name in names)
    return [np.vstack([tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]]) for name in modules]


def _in_head_units(archive: Archive, layer: NDArray[np.float64], head: Continuous) -> NDArray[np.float64]:
    """Convert the last layer. Unless it is squashed, it gives the environment's units, and not [-1, 1]."""
    if head.integer or (head.squash and not head.bounded.all()):
        raise _unsupported(archive, f"has the actions {head.space}", "Use a bounded Box of floats.")
    if head.squash:
        return layer
    return np.vstack([layer[:-1], layer[-1] - head.centre]) / np.where(head.scale > 0, head.scale, 1)


def _moments(architecture: Architecture, statistics: vec_normalize.Statistics | None) -> Moments:
    empty = Moments.empty(architecture.layout.features)
    if statistics is None:
        return empty
    mean, variance = (np.pad(x, (0, architecture.mask)) for x in (statistics.mean, statistics.variance))
    return empty._replace(seen=_SEEN, mean=mean, m2=_SEEN * variance)
