"""Every name that a user's program or recipe can hold. Lines of public.txt are added, and never removed."""

import dataclasses
import inspect
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

import typer.main

import covey
from covey import catalog, cli
from covey.llm.tasks import answer_key
from covey.recipe import es, loading
from covey.recipe.settings import TABLES, Recipe

PINNED = Path(__file__).with_name("public.txt")
# What the docs give of each class. The rest of it is Covey's own.
MEMBERS = {
    "covey:JaxEnv": "reset observe step render observation_space action_space max_episode_steps "
    "survival_bonus observe_critic figures",
    "covey:Learner": "explore update init optimizer trainable descend actor ordinary_rewards",
    "covey:Optimizer": "__init__ ask tell result converges",
    "covey:Pbt": "select space",
    "covey:Robot": "xml model reset observe reward done fields frame_skip max_episode_steps survival_bonus "
    "dt xp first_state next_state control observe_critic figures action_size curriculum_samples",
    "covey:Strategy": "member update init spread fitted noise weighted_noise key",
    "covey.control.policy.policy:Policy": "act act_with_state",
    "covey.control.envs.robot:Random": "uniform normal progress",
    "covey.control.rollout.types:Transitions": "observation action reward terminated truncated "
    "next_observation",
    "covey.evolution.optimizer:Result": "x fitness mean evaluations steps restarts stop feasible",
    "covey.evolution.strategy:State": "mean own step",
    "covey.hybrid.pbt.pbt:Roster": "parents settings velocity",
    "covey.hybrid.pbt.search_space:HyperparameterSpace": "names multiplied positions values",
    "covey.llm.language_model:LanguageModel": "generate",
    "covey.llm.tasks.protocol:Reply": "note token_ids truncated after_thinking",
    "covey.rl.learner:State": "actor own",
    "covey.rl.learner:Trained": "parameters",
    "covey.rl.networks:Actor": "__call__ action stochastic greedy log_prob entropy critic",
    "covey.rl.networks:Critic": "__call__ init",
}
# The names under which public.txt lists these classes.
TWINS = {
    "covey.hybrid.pbt.search_space:HyperparameterSpace": "Space",
    "covey.rl.learner:State": "State (of a learner)",
}


def arguments(name, function):
    """A line for each, so that one more argument only adds a line."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = place if argument.kind is argument.POSITIONAL_OR_KEYWORD else argument.kind.description
        yield f"{name}({where}: {argument.replace(annotation=argument.empty)})"


def python():
    for name in covey.__all__:
        yield f"covey.{name}"
        if inspect.isfunction(value := getattr(covey, name)):
            yield from arguments(f"covey.{name}", value)
    for path, members in MEMBERS.items():
        cls = resolve_name(path)
        owner = TWINS.get(path, cls.__name__)
        for member in {*dir(cls), *inspect.get_annotations(cls)} & set(members.split()):
            yield (name := f"{owner}.{member}")
            if inspect.isfunction(value := getattr(cls, member, None)):
                yield from arguments(name, value)


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield f"covey {name}"
        yield from (f"covey {name} {flag}" for one in command.params for flag in one.opts if flag[0] == "-")


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def recipes():
    yield from (f"recipe {name}" for name in loading.shipped())
    yield from (f"task {name}" for name in catalog.TASK_FORMS)
    yield from (f"task jax:{name}" for name in resolve_name("covey.control.jax_envs.classic:CLASSIC"))
    yield from (f"task dataset: reward = {x}" for x in answer_key.BUILT_IN)
    owners = TABLES | {
        "model (language)": resolve_name(catalog.LANGUAGE.model_settings),
        "top": Recipe,
        "task Atari, args": resolve_name("covey.control.envs.atari:Preprocessing"),
        "schedule": es.Schedule,
        "task verifiers": catalog.task_settings(catalog.VERIFIERS, catalog.LANGUAGE),
        **{f"task {name}": resolve_name(cls) for name, cls in catalog.LANGUAGE_TASKS.items()},
        **{f"method {name}": catalog.method_class(name) for name in catalog.METHODS},
    }
    for owner, cls in owners.items():
        for key, field in cls.model_fields.items():
            yield f"{owner}: {key}"
            yield from (f"{owner}: {key} = {choice}" for choice in choices(field.annotation))
    for name, cls in catalog.STOCK_ROBOTS.items():
        yield from (f"task gym:{name}: args.{field.name}" for field in dataclasses.fields(resolve_name(cls)))


def present():
    return {*python(), *commands(), *recipes()}


def test_no_public_name_is_gone():
    assert not set(PINNED.read_text().splitlines()) - present()


def test_a_new_public_name_is_pinned():
    assert not present() - set(PINNED.read_text().splitlines())
