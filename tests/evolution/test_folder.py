"""`out`: a search goes on from its folder."""

import dataclasses

import numpy as np
import pytest

import covey
from covey import RunError, UsageError
from runs import quick_for

X0 = np.zeros(4)
MIXED = {"bounds": (-3, 300), "integers": [0], "constraints": lambda x: x[1] - 0.3}


class Killed(BaseException):
    pass


def sphere(x):
    return -((x - 0.5) ** 2).sum()


def mortal(seen, lifetime=10**9):
    lives = iter(range(lifetime))

    def f(x):
        if next(lives, None) is None:
            raise Killed
        seen.append(x.tolist())
        return np.nan if x[2] > 20 else sphere(x)

    return f


def assert_same(one, other):
    np.testing.assert_equal(dataclasses.asdict(one), dataclasses.asdict(other))


@pytest.mark.parametrize("method", quick_for("cma-es"))
def test_a_broken_search_repeats_no_evaluation_and_has_the_unbroken_result(method):
    whole, parts, arguments = [], [], {"method": method, "steps": 12 if method == "cma-es" else 120, **MIXED}
    expected = covey.maximize(mortal(whole), X0, **arguments)
    for lifetime in (0, 1, 2, 11, len(whole) - 30, 15):  # the last ends before the mean is evaluated
        with pytest.raises(Killed):
            covey.maximize(mortal(parts, lifetime), X0, out="search", **arguments)
    for _ in range(2):
        assert_same(covey.maximize(mortal(parts), X0, out="search", **arguments), expected)
    assert parts == whole


def test_the_steps_may_grow_but_not_shrink():
    for steps in (0, 3, 7):
        result = covey.maximize(sphere, X0, steps=steps, out="search")
        assert_same(result, covey.maximize(sphere, X0, steps=steps))
    with pytest.raises(UsageError, match="Give steps=7 or more"):
        covey.maximize(sphere, X0, steps=5, out="search")


@pytest.mark.slow
def test_the_restarts_may_grow_but_not_shrink():
    for restarts in (0, 1, 1, 2):
        result = covey.maximize(sphere, X0, restarts=restarts, out="search")
        assert_same(result, covey.maximize(sphere, X0, restarts=restarts))
    with pytest.raises(UsageError, match="Give restarts=2 or more"):
        covey.maximize(sphere, X0, out="search")


def test_a_search_that_its_callback_ended_stays_ended():
    for _ in range(2):
        assert covey.maximize(sphere, X0, callback=lambda result: result.steps == 2, out="search").steps == 2


def test_ask_and_tell_goes_on_and_an_outdated_optimizer_cannot_overwrite_it():
    plain, outdated = covey.Optimizer(X0), covey.Optimizer(X0, out="search")
    for _ in range(3):
        for optimizer in (plain, covey.Optimizer(X0, out="search")):
            optimizer.tell([sphere(x) for x in optimizer.ask()])
    with pytest.raises(UsageError, match="Another optimizer has changed"):
        outdated.tell([sphere(x) for x in outdated.ask()])
    assert_same(covey.Optimizer(X0, out="search").result, plain.result)
    with pytest.raises(UsageError, match='caller = "Optimizer"'):
        covey.maximize(sphere, X0, out="search")


@pytest.mark.parametrize(
    "change",
    [
        {"x0": X0 + 1},
        {"sigma": [1, 1, 1, 2]},
        {"seed": 1},
        {"method": "snes"},
        {"population": 16},
        {"bounds": (-9, 9)},
        {"integers": [1]},
        {"constraints": lambda x: -1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_arguments_are_refused_and_nothing_is_lost(change, tmp_path):
    covey.maximize(sphere, X0, steps=1, out="search")
    before = {path: path.read_bytes() for path in tmp_path.glob("search/*")}
    with pytest.raises(UsageError, match=f"has {next(iter(change))} = "):
        covey.maximize(sphere, **{"x0": X0} | change, out="search")
    assert {path: path.read_bytes() for path in tmp_path.glob("search/*")} == before


def test_other_functions_are_noticed(caplog):
    covey.maximize(sphere, X0, steps=1, constraints=lambda x: -1, out="search")
    covey.maximize(mortal([]), X0, steps=1, constraints=lambda x: -1, out="search")
    assert not caplog.text  # it has the same values

    def shifted(offset, noise=lambda: 0):
        return lambda x: sphere(x) + offset + noise()

    covey.maximize(shifted(0), X0, steps=1, out="shifted")
    with pytest.raises(UsageError, match="is of another function"):
        covey.maximize(shifted(1), X0, steps=1, out="shifted")
    covey.maximize(shifted(0, np.random.default_rng(0).random), X0, steps=1, out="shifted")
    assert caplog.text.count("f has been edited") == 1
    with pytest.raises(UsageError, match="breaks these constraints"):
        covey.maximize(sphere, X0, steps=1, constraints=lambda x: 1, out="search")


def test_a_function_that_never_worked_leaves_the_folder_free():
    with pytest.raises(RunError):
        covey.maximize(lambda x: np.nan, X0, out="search")
    assert covey.maximize(sphere, X0, seed=1, steps=1, out="search").evaluations == 10


def test_a_folder_that_holds_something_else_or_is_in_use_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, message in ((".", "holds notes.txt"), ("notes.txt", "Not a directory"), (3, "path of a folder")):
        with pytest.raises(UsageError, match=message):
            covey.maximize(sphere, X0, out=out)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(UsageError, match="Another search is running"):
        covey.maximize(lambda x: covey.maximize(sphere, X0, out="search"), X0, out="search")


def test_a_torn_line_is_evaluated_again_and_a_damaged_state_is_refused(tmp_path):
    seen, values, state = [], tmp_path / "search/values.jsonl", tmp_path / "search/state.safetensors"
    with pytest.raises(Killed):
        covey.maximize(mortal(seen, 4), X0, out="search")
    values.write_bytes(values.read_bytes()[:-3])
    result = covey.maximize(mortal(seen), X0, steps=2, out="search")
    assert_same(result, covey.maximize(sphere, X0, steps=2))
    assert len(seen) == result.evaluations + 1
    data = state.read_bytes()
    for damaged in (data[:-9], data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]):
        state.write_bytes(damaged)
        with pytest.raises(UsageError, match=r"state\.safetensors is not as Covey wrote it"):
            covey.maximize(sphere, X0, out="search")
