"""The user's own network: it learns, its model stands without its file, and its mistakes are named."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest

import covey
from covey import UsageError
from covey.control.policy.custom import CustomNetwork, NetworkCode
from covey.control.policy.tracing import trace
from runs import ROOT, assert_same_state, recipe, rows, train

EXAMPLE = ROOT / "examples" / "gated.py"
TEMPLATE = """import numpy as np
class Net:
    def __init__(self, inputs, outputs):
        self.shape = inputs, outputs
    def init(self, rng):
        return {init}
    def __call__(self, weights, x):
        xp, w = x.__array_namespace__(), weights["w"]
        return {call}
"""


def written(call="x @ w", init='{"w": np.zeros(self.shape)}'):
    Path("net.py").write_text(TEMPLATE.format(call=call, init=init))
    return NetworkCode("net.py:Net", 3, 2, {})


def gated_recipe(file, steps):
    return recipe("Track", steps) | {"model": {"network": f"{file}:Gated", "args": {"width": 5}}}


@pytest.fixture(scope="module")
def orphan(tmp_path_factory):
    """A run whose network's file has since been changed into one that must not be imported."""
    folder = tmp_path_factory.mktemp("orphan")
    file = shutil.copy(EXAMPLE, folder)
    run = train(gated_recipe(file, 4), folder / "run")
    Path(file).write_text("raise SystemError('it was imported')")
    return run


@pytest.mark.slow
def test_the_example_learns_and_its_file_is_recorded():
    tables = {"task.name": "gym:CartPole-v1", "model.network": f"{EXAMPLE}:Gated", "compute.workers": 1}
    run = train(tables | {"budget": {"steps": 20, "reward": 300}, "eval": {"every": 2, "episodes": 4}}, "run")
    assert rows(run)[0]["eval/reward"] < 20 and rows(run)[-1]["eval/reward"] >= 300
    assert [*json.loads((run / "run.json").read_text())["files"]] == [str(EXAMPLE)]


def test_a_model_acts_and_is_exported_and_scored_without_its_code(orphan):
    policy, seen = covey.load(orphan), np.random.default_rng(0).normal([3, -1], 1, (20, 2))
    network, flat = runpy.run_path(str(EXAMPLE))["Gated"](2, 1, width=5), iter(policy.weights)
    first = network.init(np.random.default_rng(0))
    weights = {key: np.fromiter(flat, float, x.size).reshape(x.shape) for key, x in first.items()}
    expected = network(weights, (seen - policy.moments.mean) / policy.moments.std()).clip(-1, 1)
    covey.export(orphan, Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    assert expected.std() > 0.01
    for actions in (policy.act(seen), session.run(["action"], {"observation": seen.astype(np.float32)})[0]):
        np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert covey.evaluate(orphan).reward == rows(orphan)[-1]["eval/reward"]


def test_resuming_is_exact_and_refuses_a_network_that_computes_something_else(orphan):
    file = Path(shutil.copy(EXAMPLE, "."))
    run = train(gated_recipe(file, 2), "run")
    file.write_text(EXAMPLE.read_text().replace("xp.tanh", "xp.sin"))
    with pytest.raises(UsageError, match="does not compute what the model was saved with"):
        covey.resume(run, {"budget.steps": 4}, progress=False)
    file.unlink()
    covey.resume(run, {"budget.steps": 4, "compute.chunk": 3}, progress=False)
    assert_same_state(run, orphan)


def test_in_a_copied_project_a_model_uses_the_copy_of_its_file(orphan):
    copy = shutil.copytree(orphan.parent, Path.cwd() / "copy")
    assert covey.load(copy / "run").architecture.network == f"{copy / EXAMPLE.name}:Gated"


def test_a_model_starts_another_run_with_its_file_in_a_new_place(orphan):
    run = train(gated_recipe(EXAMPLE, 0), "run", {"model.init": str(orphan)})
    assert rows(run)[0]["eval/reward"] == rows(orphan)[-1]["eval/reward"]
    assert covey.load(run).architecture.network == f"{EXAMPLE}:Gated"
    with pytest.raises(UsageError, match="does not compute"):
        train(gated_recipe(EXAMPLE, 0), "other", {"model.init": str(orphan), "model.args.width": 6})


def test_a_run_that_inherited_its_network_resumes_with_the_file_in_a_new_place(orphan):
    run = train(recipe("Track", 1), "run", {"model.init": str(orphan)})
    Path("other.py").write_text(EXAMPLE.read_text().replace("xp.tanh", "xp.sin"))
    with pytest.raises(UsageError, match="does not compute"):
        covey.resume(run, {"budget.steps": 2, "model.network": "other.py:Gated"}, progress=False)
    covey.resume(run, {"budget.steps": 2, "model.network": f"{EXAMPLE}:Gated"}, progress=False)
    assert rows(run)[-1]["step"] == 2
    assert covey.load(run).architecture.network == f"{EXAMPLE}:Gated"


def test_jax_computes_the_same_and_differentiates_it(orphan):
    saved = covey.load(orphan)
    moved = saved.architecture.model_copy(update={"network": f"{EXAMPLE}:Gated"})
    network, rng = replace(saved, architecture=moved).network, np.random.default_rng(0)
    weights, x = rng.standard_normal((3, network.size), np.float32), rng.standard_normal((4, 2), np.float32)

    def outputs(weights):
        return network(network.layers(weights[None]), weights.__array_namespace__().asarray(x))

    np.testing.assert_allclose(jax.jit(jax.vmap(outputs))(weights), [*map(outputs, weights)], atol=1e-5)
    assert jax.jit(jax.grad(lambda w: outputs(w).sum()))(weights[0])[-1] == 4  # the bias, once a row


def test_it_trains_on_a_device_which_needs_its_code():
    file = Path(shutil.copy(EXAMPLE, "."))
    tables = gated_recipe(file, 6) | {"task": {"name": "jax:CartPole-v1"}}
    run = train(tables, "run", {"method.population": 32, "eval.every": 0})
    assert rows(run)[-1]["eval/reward"] > 100
    file.unlink()
    with pytest.raises(UsageError, match=r"give its new place as model\.network"):
        covey.evaluate(run)
    found = covey.evaluate(run, {"model.network": f"{EXAMPLE}:Gated"})
    assert found.reward == rows(run)[-1]["eval/reward"]


def test_an_output_does_not_depend_on_the_rest_of_the_batch():
    written("xp.sum(w) * xp.sum(x, axis=1, keepdims=True)", '{"w": np.ones(1001)}')
    code, rng = NetworkCode("net.py:Net", 1001, 1, {}), np.random.default_rng(0)
    network = CustomNetwork(code, trace(code))
    weights, x = rng.standard_normal((9, 1001), np.float32), rng.standard_normal((9, 1001), np.float32)
    alone = [network(network.layers(weights[[i]]), x[[i]])[0] for i in range(9)]
    np.testing.assert_array_equal(network(network.layers(weights), x), alone)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"call": "x"}, r"returned shape \(7, 3\).*here \(7, 2\)"),
        ({"call": "None"}, "returned NoneType"),
        ({"call": "x @ weights['v']"}, r"raised KeyError: 'v'\nat .*net.py, line 9"),
        ({"call": "np.tanh(x @ w)"}, r"cannot be traced.*\nat .*net.py, line 9.*\nUse only the array API"),
        ({"call": "x @ w if xp.max(x) > 0 else -x @ w"}, "cannot be traced"),
        ({"call": "(x - xp.mean(x, axis=0)) @ w"}, "depend only on that row"),
        ({"call": "x @ w + np.random.rand()"}, "no random numbers"),
        ({"call": "x @"}, "could not be imported: SyntaxError"),
        ({"init": "1 / 0"}, r"raised ZeroDivisionError.*\nat .*net.py, line 6"),
        ({"init": "np.zeros(self.shape)"}, "flat dict of finite arrays"),
        ({"init": "{'w': {'a': 1}}"}, "flat dict of finite arrays"),
        ({"init": "{'w': np.full(self.shape, np.nan)}"}, "flat dict of finite arrays"),
    ],
)
def test_a_mistake_in_the_code_is_named(source, message):
    with pytest.raises(UsageError, match=message):
        trace(written(**source))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("gone.py:Net", {}, "a file that does not exist"),
        ("net.py:Nett", {}, 'Did you mean "Net"'),
        ("net.py:Net", {"depth": 2}, "could not be made.*depth"),
    ],
)
def test_a_mistake_in_naming_it_is_named(name, args, message):
    written()
    with pytest.raises(UsageError, match=message):
        trace(NetworkCode(name, 3, 2, args))
