"""Importing the models in sb3_models. Stable-Baselines3 itself gave their expected actions and rewards."""

import base64
import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import covey
from covey.control.policy.onnx_export import to_onnx
from covey.control.policy.policy import Policy
from covey.control.policy.sb3 import pickles
from covey.control.policy.sb3.convert import load
from exports import mean_reward
from runs import ROOT, SMALL_METHODS, assert_same_state, quick_for, rows, slow, train
from sb3_spaces import SPACES

MODELS = Path(__file__).with_name("sb3_models")
EXPECTED = json.loads((MODELS / "expected.json").read_text())


def tables(name, init=None, steps=0):
    task = EXPECTED[name]["task"]
    if isinstance(task, str):
        task = {"name": f"gym:{task}"}
    else:
        args = dict(zip(("observations", "actions", "masked"), task, strict=False))
        task = {"name": f"{ROOT}/tests/sb3_spaces.py:Spaces", "args": args}
    return {
        "task": task,
        "model": {"init": str(init or MODELS / f"{name}.zip")},
        "budget": {"steps": steps},
        "eval": {"episodes": 1},
        "compute": {"workers": 1},
    }


def assert_acts_as(name, policy):
    mask = EXPECTED[name]["mask"]
    for observation, action in EXPECTED[name]["pairs"]:
        np.testing.assert_allclose(policy.act(observation, mask=mask), action, atol=1e-5)


def copied(name, to="model.zip", statistics=None):
    for source, target in ((f"{name}.zip", to), (f"{name}_vecnormalize.pkl", statistics)):
        if target:
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(MODELS / source, target)
    return Path(to).resolve()


def edited(data, member, change):
    """Return a zip in which `change` has been applied to the member whose name ends in `member`."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(member) else old.read(name))
    return out.getvalue()


def edited_model(member, change):
    Path("model.zip").write_bytes(edited((MODELS / "ppo.zip").read_bytes(), member, change))
    return Path("model.zip")


def with_blob(key, blob):
    def change(text):
        data = json.loads(text)
        data[key][":serialized:"] = base64.b64encode(blob).decode()
        return json.dumps(data)

    return edited_model("data", change)


def with_tensors(member, change):
    return edited_model("policy.pth", lambda inner: edited(inner, member, change))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_saved_import_and_its_export_act_as_predict_does(name, tmp_path):
    load(MODELS / f"{name}.zip").save(tmp_path)
    policy = Policy.load(tmp_path)
    assert_acts_as(name, policy)
    observations, actions = zip(*EXPECTED[name]["pairs"], strict=True)
    assert len(np.unique(actions, axis=0)) > 1
    if name == "ppo_dict":
        observations = [spaces.flatten(SPACES["dict"], x) for x in observations]
    feed = {"observation": np.float32(observations)}
    if mask := EXPECTED[name]["mask"]:
        feed["action_mask"] = np.array([mask] * len(actions))
    (exported,) = onnxruntime.InferenceSession(to_onnx(policy)).run(None, feed)
    np.testing.assert_allclose(exported, actions, atol=1e-5)


@pytest.mark.parametrize("name", quick_for("ppo_dict", among=list(EXPECTED)))
def test_eval_scores_what_stable_baselines3_scored(name):
    result = covey.evaluate(tables(name))
    assert result.reward == pytest.approx(EXPECTED[name]["reward"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("ppo_normalized", "auto-es"),
        slow("ppo_normalized", "ppo"),
        slow("ppo_sde", "ars"),
        slow("sac_sde", "sac"),
        slow("a2c", "a2c"),
        slow("dqn", "dqn"),
        slow("maskable", "ppo"),
    ],
)
def test_a_run_starts_from_the_zip_and_then_does_without_it(name, method):
    has_statistics = (MODELS / f"{name}_vecnormalize.pkl").exists()
    copied(name, "zoo/model.zip", "zoo/vecnormalize.pkl" if has_statistics else None)
    recipe = tables(name, "zoo/model", 4) | {"method": SMALL_METHODS[method], "checkpoint": {"keep_every": 1}}
    whole, broken = train(recipe, "whole"), train(recipe, "broken", {"budget.steps": 2})
    shutil.rmtree("zoo")
    assert rows(whole)[0]["eval/reward"] == pytest.approx(EXPECTED[name]["reward"], rel=1e-5)
    assert_acts_as(name, covey.load(whole, step=0))
    assert_same_state(covey.resume(broken, {"budget.steps": 4}, progress=False), whole)
    assert mean_reward(broken, 1) == pytest.approx(rows(whole)[-1]["eval/reward"], rel=1e-4)


@pytest.mark.slow
def test_training_does_not_move_the_statistics():
    run = train(tables("ppo_normalized", steps=3) | {"method": SMALL_METHODS["ars"]}, "run")
    first, last = load(MODELS / "ppo_normalized.zip"), covey.load(run)
    assert (last.weights != first.weights).any()
    np.testing.assert_allclose(last.standardizer, first.standardizer, rtol=1e-6)


@pytest.mark.slow
def test_the_default_method_improves_an_import():
    run = train(tables("sac_sde", steps=40), "run")
    assert rows(run)[-1]["eval/reward"] > EXPECTED["sac_sde"]["reward"] + 20


@pytest.mark.slow
def test_an_import_plays_on_a_device():
    recipe = tables("sac") | {"eval": {"episodes": 256}}
    host, device = (covey.evaluate(recipe, {"task.name": f"{x}:Pendulum-v1"}) for x in ("gym", "jax"))
    assert device.reward == pytest.approx(host.reward, abs=4 * host.stderr)


def test_neither_torch_nor_stable_baselines3_is_needed():
    code = (
        "import pathlib, sys; sys.modules.update(torch=None, stable_baselines3=None, cloudpickle=None);"
        "from covey.control.policy.sb3.convert import load; load(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", code, MODELS / "ppo_normalized.zip"], check=True)


@pytest.mark.parametrize("name", ["ppo_normalized", "sac_normalized"])
@pytest.mark.parametrize(
    ("model", "statistics"),
    [
        ("model", "model_vecnormalize.pkl"),
        ("model.zip", "vec_normalize.pkl"),
        ("rl_model_500_steps.zip", "rl_model_vecnormalize_500_steps.pkl"),
        ("Task-v1_1/Task-v1.zip", "Task-v1_1/Task-v1/vecnormalize.pkl"),
        ("Task-v1_1/best_model.zip", "Task-v1_1/Task-v1/vecnormalize.pkl"),
    ],
)
def test_the_statistics_are_found_where_they_are_usually_saved(name, model, statistics, caplog):
    assert_acts_as(name, load(copied(name, model, statistics)))
    assert statistics in caplog.text


@pytest.mark.parametrize("name", ["ppo_normalized", "ppo_dict", "td3", "ddpg"])
def test_a_policy_that_shows_its_need_of_statistics_is_refused_without_them(name):
    with pytest.raises(covey.UsageError, match=r"behind VecNormalize.*model_vecnormalize\.pkl"):
        load(copied(name, statistics="other/vecnormalize.pkl"))


def test_a_policy_that_may_need_statistics_gets_a_warning_without_them(caplog):
    load(copied("sac_normalized"))
    assert "gets raw observations" in caplog.text


def test_the_recipe_can_say_that_only_rewards_were_normalised():
    recipe = tables("ppo_rewards_only", copied("ppo_rewards_only"))
    with pytest.raises(covey.UsageError, match=r"model\.normalize = false"):
        train(recipe, "run")
    assert_acts_as("ppo_rewards_only", covey.load(train(recipe, "run", {"model.normalize": False})))


def test_the_statistics_of_another_model_are_not_used():
    copied("ddpg", statistics="vecnormalize.pkl")
    assert_acts_as("ppo_sde", load(copied("ppo_sde")))
    with pytest.raises(covey.UsageError, match="may not be those of"):
        load(copied("sac_sde"))
    assert_acts_as("sac_sde", load(copied("sac_sde"), normalize=False))
    assert load(copied("sac_sde"), normalize=True).architecture.normalize
    with pytest.raises(covey.UsageError, match=r"has statistics of Box\(\(2,\)\)"):
        load(copied("td3"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gelu", "activation GELU.*one of Tanh, ReLU"),
        ("extractor", "features extractor __main__.Own"),
        ("lstm", "recurrent policy.*model.memory"),
        ("image", "policy for images"),
    ],
)
def test_a_policy_that_would_act_differently_is_refused(name, message):
    with pytest.raises(covey.UsageError, match=message):
        load(MODELS / f"{name}.zip")


def test_spaces_that_the_two_libraries_treat_differently_are_refused():
    with pytest.raises(covey.UsageError, match="does not start at 0"):
        load(with_blob("observation_space", pickle.dumps(spaces.Discrete(3, start=1))))
    with pytest.raises(covey.UsageError, match="Box of floats"):
        load(with_blob("action_space", pickle.dumps(spaces.Box(0, 5, (1,), np.int64))))


def test_a_policy_class_of_the_users_is_refused():
    model = edited_model("data", lambda text: text.replace(b"stable_baselines3.common.policies", b"mine"))
    with pytest.raises(covey.UsageError, match="class from the module mine"):
        load(model)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.name": "gym:CartPole-v1"}, r"observations are Box\(\(3,\)\).*task\.wrappers"),
        ({"model.init": "missing.zip"}, "There is no file at"),
        ({"model.init": __file__}, "is not a run folder or a model that Stable-Baselines3 saved"),
    ],
)
def test_a_wrong_task_or_path_is_refused_before_anything_is_written(overrides, message):
    with pytest.raises(covey.UsageError, match=message):
        train(tables("ppo"), "run", overrides)
    assert not Path("run").exists()


class Trap:
    """Makes a file when it is unpickled."""

    def __reduce__(self):
        return exec, ("open('sprung', 'w').close()",)


def test_no_pickle_is_run():
    trap = pickle.dumps(Trap())
    assert_acts_as("ppo", load(with_blob("lr_schedule", trap)))
    assert_acts_as("ppo", load(with_blob("policy_class", trap)))
    for key in ("observation_space", "action_space"):
        with pytest.raises(covey.UsageError, match=r"builtins\.exec stands where"):
            load(with_blob(key, trap))
    with pytest.raises(covey.UsageError):
        load(with_tensors("data.pkl", lambda _: trap))
    Path("model_vecnormalize.pkl").write_bytes(trap)
    with pytest.raises(covey.UsageError, match="not a saved VecNormalize"):
        load(copied("ppo_normalized"))
    assert not Path("sprung").exists()
    pickle.loads(trap)
    assert Path("sprung").exists()


@pytest.mark.parametrize(
    "blob",
    [
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # a memo of two billion entries
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",  # a terabyte that is not there
        b"\x80\x04\x82\x01.",  # an extension code
        b"\x80\x04N" + b"\x85" * 10**6 + b".",  # tuples a million deep
    ],
    ids=["memo", "bytes", "extension", "depth"],
)
def test_a_pickle_that_would_exhaust_the_machine_is_refused(blob):
    with pytest.raises(covey.UsageError, match="damaged"):
        load(with_blob("action_space", blob))


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_and_spaces_are_read_under_any_protocol(protocol):
    for space in SPACES.values():
        assert pickles.space(pickles.described(pickle.dumps(space, protocol))) == space
    array = np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3))
    np.testing.assert_array_equal(pickles.array(pickles.described(pickle.dumps(array, protocol))), array)
    with pytest.raises(ValueError, match="does not hold numbers"):
        pickles.array(pickles.described(pickle.dumps(np.array([None]), protocol)))


def test_a_damaged_zip_is_refused():
    whole = (MODELS / "ppo.zip").read_bytes()
    for data in (b"", whole[: len(whole) // 2], whole[:200] + bytes(50) + whole[250:]):
        Path("model.zip").write_bytes(data)
        with pytest.raises(covey.UsageError, match="damaged"):
            load(Path("model.zip"))
    with pytest.raises(covey.UsageError, match="damaged"):
        load(with_tensors("data/1", lambda data: data[:-4]))
    with pytest.raises(covey.UsageError, match="NaN"):
        load(with_tensors("data/1", lambda data: b"\xff" * len(data)))
    with pytest.raises(covey.UsageError, match="layers that do not lead from"):
        load(with_blob("action_space", pickle.dumps(spaces.Discrete(10**12))))
    with pytest.raises(covey.UsageError, match=r"lacks data or policy\.pth"):
        load(Path(shutil.make_archive("other", "zip", MODELS, "make.py")))


def test_an_oversized_zip_is_refused_unread():
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", "")
        archive.getinfo("policy.pth").file_size = 2**31
    with pytest.raises(covey.UsageError, match=r"2,048 MiB.*limit is 256 MiB"):
        load(Path("model.zip"))
