"""Covey trains control policies and language models with evolution strategies."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from covey.api import evaluate, export, load, make, metrics, report, resume, train
    from covey.control.envs.jax_env import JaxEnv
    from covey.control.envs.robot import Robot
    from covey.errors import RunError, UsageError
    from covey.evolution.maximize import maximize
    from covey.evolution.optimizer import Optimizer
    from covey.evolution.strategy import Strategy
    from covey.hybrid.pbt.pbt import Pbt
    from covey.rl.learner import Learner
    from covey.rl.learners.off_policy import ReplayLearner
    from covey.sweeps.function import sweep

__all__ = [
    "JaxEnv",
    "Learner",
    "Optimizer",
    "Pbt",
    "ReplayLearner",
    "Robot",
    "RunError",
    "Strategy",
    "UsageError",
    "evaluate",
    "export",
    "load",
    "make",
    "maximize",
    "metrics",
    "report",
    "resume",
    "sweep",
    "train",
]

# These are imported on first use, because the command line and each worker need only part of the package.
_MODULES = {
    "JaxEnv": "covey.control.envs.jax_env",
    "Learner": "covey.rl.learner",
    "Optimizer": "covey.evolution.optimizer",
    "Pbt": "covey.hybrid.pbt.pbt",
    "ReplayLearner": "covey.rl.learners.off_policy",
    "Robot": "covey.control.envs.robot",
    "RunError": "covey.errors",
    "Strategy": "covey.evolution.strategy",
    "UsageError": "covey.errors",
    "evaluate": "covey.api",
    "export": "covey.api",
    "load": "covey.api",
    "make": "covey.api",
    "maximize": "covey.evolution.maximize",
    "metrics": "covey.api",
    "report": "covey.api",
    "resume": "covey.api",
    "sweep": "covey.sweeps.function",
    "train": "covey.api",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'covey' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
