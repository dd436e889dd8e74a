"""How a hybrid's parts are written, and what is refused."""

from pathlib import Path

import pytest

from covey import UsageError
from covey.recipe import loading
from covey.recipe.validation import validate
from hybrids import method_of
from runs import train


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("cem-rl", {"rl_members": 11}, "rl_members = 11 is too many.*at most 10"),
        ("cem-rl", {"rl_members": 10, "strategy": "ga"}, "the GA keeps 1 as they are. Use at most 9"),
        ("cem-rl", {"strategy.elite_fraction": 1.1}, "method.strategy.elite_fraction = 1.1"),
        ("cem-rl", {"strategy": "openes", "population": 5}, "pairs.*4 or 6"),
        ("cem-rl", {"learner": "sac"}, 'cannot be part of cem-rl. Use "td3" or "ddpg"'),
        ("cem-rl", {"learner.noise": 0.3}, "noise would have no effect"),
        ("erl", {"population": 1}, "method.population = 1"),
        ("erl", {"learner": "ppo"}, "a learner with a replay buffer"),
        ("erl", {"strategy": "cma-es"}, 'Use one of "ga", "cem"'),
        ("erl", {"updates": "often"}, 'method.updates = "often"'),
        ("erl", {"learner.taux": 0.1}, "method.learner.tau"),
        ("erl", {"learner.buffer": 2**30}, "method.learner.buffer = .* fit"),
        ("erl", {"learner": "dqn"}, 'method.learner.name = "dqn" needs one discrete action'),
        ("pbt", {"population": 1}, "method.population = 1"),
        ("pbt-cso", {"population": 5}, "pairs, so use 4 or 6"),
        ("pbt", {"search.lr": [0.1, 0.1]}, "an empty range"),
        ("pbt", {"search.lr": [0.1, 0.01]}, "an empty range"),
        ("pbt", {"search.lr": []}, "should be two numbers"),
        ("pbt", {"search.discount": [0.9, 2]}, "method.search.discount = 2"),
        ("pbt", {"search.batch": [8, 64]}, "Members share shapes.*Search any of: .*lr"),
        ("pbt", {"search.noise": [0.1, 1]}, "read only at the start"),
        ("pbt", {"search.lr": [0.01, 0.1], "learner.lr": 0.1}, "gives each member its own"),
        ("pbt", {"learner": "ars"}, 'any RL learner, such as "ppo", or "openes"'),
        ("ppo", {"learner.lr": 0.1}, "method.learner is not a setting of ppo"),
        ("pbt", {"learner.lr": [0.01, 0.1]}, "a range goes in method.search.lr"),
    ],
)
def test_what_cannot_work_is_refused_before_any_folder_is_made(name, changes, message):
    made = {"task.name": "jax:Pendulum-v1", "method.name": name}
    with pytest.raises(UsageError, match=message):
        train(made, "run", {f"method.{key}": x for key, x in changes.items()})
    assert not Path("run").exists()


def test_a_part_is_a_word_or_a_table_and_its_settings_leave_with_its_name():
    def changed(overrides):
        return validate(loading.override(loading.read("pendulum-erl"), overrides)).method

    assert method_of("erl", learner="SAC") == method_of("erl", Learner={"Name": "sac"})
    assert changed({"method.learner": "td3", "method.learner.tau": 0.1}).learner.discount == 0.98
    assert changed({"method.learner.name": "sac"}).learner.discount == 0.99
    assert changed({"method.strategy.population": 6}).sized_strategy.population == 6
