import tomllib
from functools import reduce
from pathlib import Path

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.errors import UsageError
from covey.recipe import loading
from covey.recipe.validation import to_toml, validate
from covey.sweeps.plan import plan

TASK = 'task.name = "gym:CartPole-v1"\n'


def nested(depth, wrap):
    return reduce(lambda inner, _: wrap(inner), range(depth), 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task.args" + ".a" * 300 + " = 1", "limit is 32 levels"),
        ("task.args" + ' . "a#"' * 300 + " = 1", "limit is 32 levels"),
        ("[task.args" + ".a" * 300 + "]", "limit is 32 levels"),
        ("task.args = " + "{a = " * 300 + "1" + "}" * 300, "limit is 32 levels"),
        ("task.args.a = " + "[" * 300 + "]" * 300, "limit is 32 levels"),
        ("task.args.a = " + "[" * 100_000, "limit is 32 levels"),
        ("".join(f"k{n}{'.a' * 30} = 1\n" for n in range(2000)), "50,000 tables"),
        ("seed = 0x" + "f" * 10_000, "over 300 digits"),
    ],
    ids=range(8),
)
def test_a_file_past_a_limit_is_refused(text, message):
    Path("a.toml").write_text(TASK + text)
    with pytest.raises(UsageError, match=message):
        loading.read("a.toml")


@pytest.mark.parametrize(
    "word",
    [
        "task.args" + ".a" * 50_000 + "=1",
        "task.args.a={" + "a." * 50_000 + "a=1}",
        "task.args.a=" + "[" * 300 + "]" * 300,
        "task.args.a=" + "{a=" * 5000 + "1" + "}" * 5000,
    ],
    ids=range(4),
)
def test_a_deep_override_is_refused_in_a_command_and_in_a_sweep(word):
    with pytest.raises(UsageError, match="limit is 32 levels"):
        loading.override({}, loading.parse_overrides([word]))
    with pytest.raises(UsageError, match="limit is 32 levels") as refusal:
        plan(["task.name=gym:CartPole-v1", "seed=0,1", word], zipped=False)
    assert len(str(refusal.value)) < 500


def test_a_dict_past_a_limit_is_refused():
    endless = {}
    endless["a"] = endless
    for args in (endless, nested(2000, lambda x: {"a": x}), {"a": nested(2000, lambda x: (x,))}):
        with pytest.raises(UsageError, match="limit is 32 levels"):
            loading.read({"task": {"args": args}})
    with pytest.raises(UsageError, match="too large"):
        loading.read({"task.args.a": nested(10, lambda x: [x] * 1000)})


def test_a_recipe_is_refused_if_its_run_could_not_read_it_back():
    def recipe(numbers):
        return validate(loading.read({"task.name": "gym:CartPole-v1", "task.args.a": [0.5] * numbers}))

    Path("a.toml").write_text(to_toml(recipe(60_000)))
    assert len(loading.read("a.toml")["task"]["args"]["a"]) == 60_000
    with pytest.raises(UsageError, match=r"recipe\.toml is over 1,000,000 characters"):
        recipe(120_000)


def test_a_sweep_with_more_runs_than_can_be_printed_is_refused():
    with pytest.raises(UsageError, match="up to 10,000"):
        plan([f"task.args.a{n}=0,1,2,3,4,5,6,7,8,9" for n in range(4400)], zipped=False)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(['"', "'", "\\", "#", "\n", "a." * 40 + "a=1"])).map("".join), st.booleans())
def test_dots_in_strings_and_comments_are_no_keys(text, multiline):
    written = tomli_w.dumps({"task": {"system": text}}, multiline_strings=multiline) + "# " + "a." * 40
    Path("a.toml").write_text(written)
    assert loading.read("a.toml") == tomllib.loads(written)
    Path("a.toml").write_text(written + "\n" + "a." * 40 + "a = 1")
    with pytest.raises(UsageError, match="A key in"):
        loading.read("a.toml")
