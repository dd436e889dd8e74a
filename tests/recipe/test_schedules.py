import tomllib

import jax
import numpy as np
import optax
import pytest

import covey
from covey import UsageError
from covey.recipe import loading
from covey.recipe.es import Schedule
from covey.recipe.validation import to_toml, validate
from runs import assert_same_state, leaves, recipe, train

REFERENCES = {
    "constant": optax.constant_schedule(0.5),
    "linear": optax.linear_schedule(0.5, 0.02, 10),
    "cosine": optax.cosine_decay_schedule(0.5, 10, alpha=0.04),
    "exponential": optax.exponential_decay(0.5, 10, 0.04, end_value=0.02),
    "harmonic": lambda step: 1 / np.interp(step, [0, 10], [2, 50]),
}
CONTROL, LANGUAGE = {"task.name": "gym:Hopper-v5"}, {"task.name": "wordle", "model.name": "a/b"}


def resolve(*words, source=CONTROL):
    return validate(loading.override(loading.read(source), loading.parse_overrides(words)))


@pytest.mark.parametrize("shape", REFERENCES)
def test_a_schedule_is_its_reference_in_numpy_and_under_jit(shape):
    schedule, steps = Schedule(shape=shape, final=0.02, steps=10), np.array([0, 1, 5, 9, 10, 11, 2**31 - 1])
    expected = REFERENCES[shape](steps)
    np.testing.assert_allclose(schedule.at(0.5, steps), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda s: schedule.at(0.5, s))(np.uint32(steps)), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("first", "table", "last"),
    [
        (0.5, {"shape": "cosine"}, 0.05),
        (0.5, {"shape": "linear", "final": 0}, 0),
        (0.0, {"shape": "linear", "final": 0.3}, 0.3),
        (0.0, {"shape": "harmonic"}, 0),
        (1e-9, {"shape": "harmonic", "final": 1}, 1),
    ],
)
def test_where_a_schedule_ends_in_float32(first, table, last):
    assert Schedule(**table).at(first, jax.numpy.uint32(200)) == pytest.approx(last)


@pytest.mark.parametrize(
    ("saved", "words", "expected"),
    [
        (None, ["=Cosine"], ("cosine", None, 200)),
        (None, ['={shape = "linear", final = 0, steps = 5}'], ("linear", 0, 5)),
        (None, ["=cosine", ".Steps=5"], ("cosine", None, 5)),
        ("cosine", [".steps=5"], ("cosine", None, 5)),
        ({"shape": "linear", "steps": 5}, [".final=0.5"], ("linear", 0.5, 5)),
        ({"shape": "linear", "steps": 5}, ["=cosine"], ("cosine", None, 5)),
    ],
)
def test_a_word_a_table_and_dotted_keys_add_up_and_are_saved(saved, words, expected):
    source = CONTROL | ({"method.lr_schedule": saved} if saved else {})
    resolved = resolve(*(f"method.lr_schedule{word}" for word in words), source=source)
    assert tuple(dict(resolved.method.lr_schedule).values()) == expected
    assert resolve(source=tomllib.loads(to_toml(resolved))).method == resolved.method


def test_a_dotted_key_adjusts_the_methods_own_schedule():
    schedule = resolve("method.lr_schedule.final=0.001", source=LANGUAGE).method.lr_schedule
    assert dict(schedule) == {"shape": "harmonic", "final": 0.001, "steps": 60}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lr_schedule.stepz=5", "Did you mean method.lr_schedule.steps?"),
        ("lr_schedule.steps=5", "method.lr_schedule.shape is required"),
        ("lr_schedule=cosin", "method.lr_schedule.shape = \"cosin\": should be 'constant', 'linear'"),
        ("lr_schedule=0.5", "should be a shape or a table"),
        ('sigma_schedule={shape="linear",steps=0}', "method.sigma_schedule.steps = 0"),
        ('sigma_schedule={shape="exponential",final=0}', "never reaches 0"),
    ],
)
def test_a_mistake_names_its_cause(word, message):
    with pytest.raises(UsageError) as caught:
        resolve(f"method.{word}")
    assert message in str(caught.value)


def test_a_larger_budget_resumes_a_schedule_where_it_was():
    changes = {
        "method.sigma_schedule": "cosine",
        "method.lr_schedule": {"shape": "linear", "final": 0, "steps": 4},
    }
    uninterrupted = train(recipe("Track", steps=6), "uninterrupted", changes | {"checkpoint.keep_every": 1})
    run = covey.resume(train(recipe("Track", steps=2), "run", changes), {"budget.steps": 6}, progress=False)
    assert_same_state(run, uninterrupted)
    third, fourth = (covey.load(uninterrupted, step=step).weights for step in (3, 4))
    assert (third != fourth).all()
    assert (fourth == leaves(uninterrupted)["weights"]).all()
