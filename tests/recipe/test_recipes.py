import copy
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey import UsageError
from covey.recipe import loading
from covey.recipe.validation import to_toml, validate

TEXT = """seed = 3
task = { name = "gym:Hopper-v5", args = { ctrl_cost_weight = 0.5 } }
[method]
name = "ars"
population = 16
sigma = 0.025
[budget]
steps = 300
minutes = 5
"""
BASE = tomllib.loads(TEXT)


def resolve(*words, source=BASE):
    return validate(loading.override(loading.read(source), loading.parse_overrides(words)))


def test_a_task_is_enough_and_the_run_ends():
    recipe = resolve("task.name=gym:CartPole-v1", source={})
    assert (recipe.method.name, recipe.budget.steps) == ("auto-es", 1000)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("1e-3", 0.001),
        (".5", 0.5),
        ("False", False),
        ("word", "word"),
        ('"3"', "3"),
        ("a=b", "a=b"),
        ("2026-01-02", "2026-01-02"),
        ("[1, 2]", [1, 2]),
        ("{ a = 1 }", {"a": 1}),
        ("1\nseed = 5", "1\nseed = 5"),
    ],
)
def test_override_values_are_toml_or_bare_words(text, value):
    assert resolve(f"task.args.Key={text}").task.args == {"ctrl_cost_weight": 0.5, "Key": value}


def test_another_method_starts_from_its_own_defaults_in_any_order():
    recipe = resolve("method.lr=0.5", "method.name=openes")
    assert (recipe.method.population, recipe.method.lr, recipe.model.hidden) == (64, 0.5, (64, 64))
    assert resolve("method.name=ars").method.population == 16


def test_budget_keys_replace_the_whole_budget():
    assert resolve("budget.samples=1e6", "budget.reward=0").tables()["budget"] == {
        "samples": 10**6,
        "reward": 0,
    }


def test_zero_is_a_value():
    recipe = resolve("seed=0", "method.shift=0", "method.lr=0", "budget.steps=0", "eval.every=0")
    assert {recipe.seed, recipe.method.shift, recipe.method.lr, recipe.budget.steps, recipe.eval.every} == {0}
    pbt = resolve("method.name=pbt", "method.learner.entropy=0").method
    assert pbt.learner.entropy == 0 and "entropy" not in pbt.search


def test_a_dict_is_not_changed():
    source = copy.deepcopy(BASE)
    resolve("task.args.more=1", "method.name=openes", "budget.steps=1", source=source)
    assert source == BASE


def test_paths_are_relative_to_whatever_names_them(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/r.toml").write_text('task.name = "env.py:Env"\nmodel.init = "../old"')
    recipe = resolve(source="sub/r.toml")
    assert (recipe.task.name, recipe.model.init) == (f"{tmp_path}/sub/env.py:Env", f"{tmp_path}/old")
    assert resolve("task.name=env.py:Env", source="sub/r.toml").task.name == f"{tmp_path}/env.py:Env"


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("method.sigm=1", "Did you mean method.sigma?"),
        ("sigma=1", "Did you mean method.sigma?"),
        ("methd.sigma=1", "Did you mean method?"),
        ("method.l2=1", "not a setting of ars"),
        ("method.name=arz", 'Did you mean "ars"?'),
        ("method=openes", 'Write method.name = "openes"'),
        ("method.population=15", "mirrored pairs, so use 14 or 16"),
        ("method.population=1e12", "less than or equal to 1000000"),
        ("method.elite_fraction=4", "less than or equal to 1"),
        ("method.sigma=-1", "method.sigma = -1: should be greater than 0"),
        ("method.sigma=nan", "finite"),
        ("method.sigma=0,1", "should be a valid number"),
        ("method.sigma=true", "should be a number"),
        ("model.hidden=64", "should be a list"),
        ("model.hidden=[64,", "not a TOML value"),
        ("model.bins=1", "2 or more"),
        ("task.on_error=skip", "'stop' or 'rank-last'"),
        ("seed=-1", "seed = -1"),
        ("seed", "Write key=value"),
    ],
)
def test_a_mistake_names_its_cause(word, message):
    with pytest.raises(UsageError) as caught:
        resolve(word)
    assert message in str(caught.value)


def test_a_reward_budget_that_is_never_checked_is_refused():
    with pytest.raises(UsageError, match="only checked at evaluations"):
        resolve("budget.reward=1", "eval.every=0")


def test_arguments_that_cannot_be_saved_are_refused():
    with pytest.raises(UsageError, match=r"task\.args\.hook cannot be saved"):
        validate(loading.read({"task": {"name": "gym:X", "args": {"hook": print}}}))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "# A title\n\n" + TEXT.replace("\n", "  \n\n").rstrip(),
        TEXT.replace("[method]", "[Method]").replace("sigma", "SIGMA").replace('"ars"', '"ARS"'),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    (tmp_path / "r.toml").write_bytes(text.encode())
    assert resolve(source="r.toml") == resolve()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (b"My recipe\n" + TEXT.encode(), "line 1"),
        (b"#" * 1_000_001, "too large"),
        (b"Seed = 1\n" + TEXT.encode(), "set twice"),
        (b"", "task.name is required"),
    ],
    ids=["utf-16", "title", "huge", "twice", "empty"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, data, message):
    (tmp_path / "r.toml").write_bytes(data)
    with pytest.raises(UsageError, match=message):
        resolve(source="r.toml")


@pytest.mark.parametrize("name", loading.shipped())
def test_a_resolved_recipe_resolves_to_itself(name):
    text = to_toml(resolve(source=name))
    assert to_toml(resolve(source=tomllib.loads(text))) == text


KEYS = ["seed", "task", "task.args", "task.args.a.b", "task.name", "method", "method.name", "model.hidden"]
VALUES = ["{}", "[]", "{a=1}", "{a={b=1}}", "[[1]]", "1e999", "-0", "9" * 5000, "a.py:B", "~nobody", "\0"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([*KEYS, "model.init", "seed.x", "budget", "."]) | st.text(max_size=5),
            st.sampled_from(VALUES) | st.text(max_size=8),
        ),
        max_size=3,
    )
)
def test_any_overrides_give_a_recipe_that_can_be_saved_or_a_message(pairs):
    try:
        recipe = resolve(*map("=".join, pairs))
    except UsageError:
        return
    assert tomllib.loads(to_toml(recipe))["seed"] == recipe.seed


def test_a_no_break_space_is_named(tmp_path):
    (tmp_path / "pasted.toml").write_text("seed =\xa03\n")
    with pytest.raises(UsageError, match=r"line 1.*no-break spaces"):
        loading.read("pasted.toml")
