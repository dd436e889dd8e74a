"""Classes, functions and rows in place of the files that a recipe names."""

import csv
import importlib
import json
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import covey
import tiny
from covey import UsageError
from covey.objects import fingerprint, held
from covey.recipe import loading
from runs import ROOT, command, recipe, slow, timeless, train

SOURCE = """
import gymnasium
import numpy as np

WAGE = 1.0
noise = np.random.default_rng()

class Paid(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    bonus = 0

    def __init__(self, tax=0):
        self.tax = tax

    def reset(self, *, seed=None, options=None):
        return noise.uniform(-1, 1, 1), {}

    def step(self, action):
        return np.zeros(1), WAGE + self.bonus - self.tax + sum({0 for _ in "ab"}), True, False, {}
"""


def defined(source=SOURCE, name="Paid"):
    """As in a notebook's cell: no module has it."""
    exec(source, namespace := {"__name__": "__main__"})
    return namespace[name]


def tables(task, **changes):
    return recipe("Track", steps=1) | {"task": {"name": task}} | changes


def name_of(thing, key="task.name"):
    return loading.flatten(loading.read({key: thing}))[key]


@pytest.fixture
def module(monkeypatch):
    Path("paid.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("paid")
    del sys.modules["paid"]


def test_each_run_keeps_its_own_version_of_a_class_and_needs_it_only_to_play(monkeypatch):
    first = train(tables(defined()), "first")
    richer = defined(SOURCE.replace("WAGE = 1.0", "WAGE = 5.0"))
    with pytest.raises(UsageError, match=r"another task.name.*covey.resume"):
        train(tables(richer), "first")
    assert covey.evaluate(first).rewards == [1.0] * 4
    assert {path.suffix for path in first.rglob("*.*")} <= {
        ".toml",
        ".json",
        ".jsonl",
        ".safetensors",
        ".lock",
        "",
    }

    monkeypatch.setattr(held, "_HELD", {})  # as in another process
    assert covey.load(first).act([0.5]).shape == (1,) and covey.export(first, "policy.onnx").is_file()
    with pytest.raises(UsageError, match=r'"task.name": Paid.*task.name=file.py:Paid'):
        covey.evaluate(first)
    covey.resume(first, {"task.name": richer, "budget.steps": 2}, progress=False)
    assert covey.metrics(first)[-1]["eval/reward"] == 5


@pytest.mark.slow
def test_a_score_with_other_values_of_an_object_is_ranked_apart():
    run = train(tables(paid := defined()), "run")
    covey.evaluate(run, out="same")
    paid.step.__globals__["WAGE"] = 2.0
    covey.evaluate(run, out="richer")
    with covey.report([run, "same", "richer"], "table.seeds.csv").open() as file:
        tasks = {row["run"]: row["task"] for row in csv.DictReader(file)}
    assert tasks["run"] == tasks["same"] != tasks["richer"]


def test_an_importable_class_is_named_by_its_module(module):
    assert name_of(module.Paid) == f"{Path('paid.py').resolve()}:Paid"
    cartpole = importlib.import_module("gymnasium.envs.classic_control.cartpole")
    assert name_of(cartpole.CartPoleEnv) == f"python:{cartpole.__name__}:CartPoleEnv"
    assert isinstance(covey.make(cartpole.CartPoleEnv).unwrapped, cartpole.CartPoleEnv)
    assert type(covey.make(module.Paid).unwrapped) is module.Paid


@pytest.mark.parametrize("change", ["paid.WAGE = 3.0", slow("paid.Paid.bonus = 2")])
def test_workers_see_a_constant_that_the_program_has_changed(module, change):
    exec(change, {"paid": module})
    assert covey.evaluate(tables(module.Paid)).reward == 3


@pytest.mark.parametrize(
    "cell",
    [
        "paid.WAGE = 3.0\nclass Task(paid.Paid): pass",
        "paid.WAGE = 3.0\nTask = outer.Outer",
        slow("paid.WAGE = 3.0\nTask = lambda: outer.Outer()"),
        slow("paid.Paid.step = lambda self, _: (paid.np.zeros(1), 3.0, True, False, {})\nTask = paid.Paid"),
    ],
)
def test_workers_see_a_change_in_a_module_that_the_object_uses(module, cell):
    Path("outer.py").write_text("import paid\nclass Outer(paid.Paid): pass")
    importlib.invalidate_caches()
    try:
        assert covey.evaluate(tables(defined(f"import paid, outer\n{cell}", "Task"))).reward == 3
    finally:
        del sys.modules["outer"]


def test_a_modules_own_state_is_no_change(module):
    source = (
        "MADE = 0\n_ready = False\ndef make():\n    global MADE, _ready\n    MADE += 1\n    _ready = True"
    )
    Path("paid.py").write_text(f"{SOURCE}\n{source}")
    importlib.reload(module).make()
    assert name_of(module.Paid).endswith("paid.py:Paid")


def test_a_class_whose_file_was_edited_is_still_the_one_that_was_given(module):
    Path("paid.py").write_text(f"# A remark\n{SOURCE}")
    assert name_of(module.Paid).endswith("paid.py:Paid")
    Path("paid.py").write_text(SOURCE.replace("WAGE + self", "5 * WAGE + self"))
    assert covey.evaluate(tables(module.Paid)).reward == 1


@pytest.mark.slow
def test_a_robot_of_a_changed_module_finds_its_xml(monkeypatch):
    (folder := Path("robots_here")).mkdir()
    (folder / "cart.xml").write_text((ROOT / "examples" / "cart.xml").read_text())
    (folder / "my_cart.py").write_text((ROOT / "examples" / "cart.py").read_text() + "\nWIND = 1")
    monkeypatch.syspath_prepend(folder.resolve())
    cart = importlib.import_module("my_cart")
    cart.WIND = 2
    assert covey.evaluate(tables(cart.Cart)).reward > 0


def test_a_digest_follows_what_the_code_does_and_not_where_it_stands():
    digest = fingerprint.of_code
    assert digest(defined()) == digest(defined("\n\n# A remark\n" + SOURCE))
    edits = [
        ("WAGE = 1.0", "WAGE = 2.0"),
        ("bonus = 0", "bonus = 1"),
        ("tax=0", "tax=1"),
        ("- self", "+ self"),
    ]
    others = [defined(SOURCE.replace(*edit)) for edit in edits]
    others += [partial(defined(), tax=tax) for tax in (1, 2, np.ones(5000), np.arange(5000) != 2500)]
    others += [(lambda x: lambda: gymnasium.make(x))(name) for name in ("CartPole-v1", "Acrobot-v1")]
    assert len({*map(digest, [defined(), *others])}) == len(others) + 1


def test_a_digest_ignores_a_variable_named_as_an_attribute_and_a_log():
    source = SOURCE.replace("self.tax = tax", "self.tax = tax; LOG.append(tax)")
    first, later = (defined(f"{source}\ntax = {n}\nLOG = {[0] * n}") for n in (0, 1))
    assert name_of(first) == name_of(later)


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, answer{0}): return answer{0}",
        "def f(x: (int, str)[{0}]): return x",
        "import pandas; X = pandas.DataFrame(dict(a=[0] * 50 + [{0}] + [0] * 50)); f = lambda: X",
        "import pandas; X = pandas.Series(['a'] * 50 + ['{0}'] + ['a'] * 50); f = lambda: X",
        slow("import jax; X = jax.random.key({0}); f = lambda: X"),
        slow("import torch; X = torch.ones(2).to_sparse() * {0}; f = lambda: X"),
        slow("import torch; X = torch.ones(2, requires_grad=True) + {0}e-6; f = lambda: X"),
    ],
)
def test_a_digest_covers_signatures_and_whole_tables(source):
    first, again, other = (name_of(defined(source.format(n), "f"), "task.reward") for n in (0, 0, 1))
    assert first == again != other


def test_a_class_that_is_named_in_the_notebook_gets_its_digest_too(monkeypatch):
    for source in SOURCE, SOURCE.replace("bonus = 0", "bonus = 1"):
        monkeypatch.setattr(sys.modules["__main__"], "Paid", defined(source), raising=False)
        assert name_of("mjx:python:__main__:Paid") == f"mjx:{name_of(defined(source))}"
    with pytest.raises(UsageError, match="defines no Unpaid"):
        name_of("mjx:python:__main__:Unpaid")


def test_an_array_is_a_list_of_settings_and_no_argument_of_a_task():
    assert name_of(np.array([4, 4]), "model.hidden") == [4, 4]
    with pytest.raises(UsageError, match=r"task.args.tax cannot be saved"):
        covey.evaluate(tables(defined()), {"task.args.tax": np.ones(2)})


def test_the_advice_for_a_lambda_can_be_followed():
    with pytest.raises(UsageError, match=r'as lambda.*"task.name": function.*file.py:function'):
        covey.evaluate(tables("python:lambda@00000000"))


@pytest.mark.parametrize(
    ("key", "thing", "message"),
    [
        ("task.name", defined()(), "instance of Paid. Give the class, or a function that makes one"),
        ("task.train", ["What is 2 + 2?"], "Row 1 of task.train .* as a dict"),
        ("task.train", iter([]), "Give a file, a list of dicts"),
        ("task.train", range(5_000_001), "over the limit of 5,000,000 rows"),
        ("task.reward", [object()], "Give a function"),
    ],
)
def test_the_wrong_kind_of_object_is_refused(key, thing, message):
    with pytest.raises(UsageError, match=message):
        name_of(thing, key)


def test_what_keeps_a_class_from_a_worker_is_named():
    source = SOURCE.replace("WAGE = 1.0", "import threading; WAGE = threading.Lock()")
    with pytest.raises(UsageError, match=r"Paid cannot be sent to a worker, because WAGE, of type lock"):
        held.packed(name_of(defined(source)))


def test_an_object_that_cannot_reach_a_worker_is_named_before_anything_is_written():
    lock = threading.Lock()

    def locked_boat():
        with lock:
            return defined()()

    for start in train, lambda x, out: covey.sweep(x, {"seed": [0, 1]}, out=out):
        with pytest.raises(UsageError, match=r"locked_boat cannot be sent.*because lock, of type lock"):
            start(tables(locked_boat), "run")
    assert not Path("run").exists()


ROWS = [{"prompt": f"{n} and {n + 1}?", "answer": str(n), "weight": 1 + n % 3} for n in range(24)]


@pytest.mark.parametrize("form", ["list", slow("Dataset"), slow("DataFrame")])
def test_rows_and_a_reward_function_train_as_their_files_do(llama, form):
    import datasets
    import pandas

    source = "def long(completions, weight): return [len(x) * w for x, w in zip(completions, weight)]"
    Path("reward.py").write_text(source)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {"list": list, "Dataset": datasets.Dataset.from_list, "DataFrame": pandas.DataFrame}[form](ROWS)

    def history(out, rows, reward):
        task = {"name": "dataset", "train": rows, "reward": ["exact", reward], "max_tokens": 4}
        return timeless(train(tiny.recipe(llama, steps=1) | {"task": task}, out))

    given = history("objects", data, defined(source, "long"))
    assert given == history("files", "rows.jsonl", "reward.py:long") and given[0]["eval/parts/long"] > 0


@pytest.mark.slow
def test_a_data_set_keeps_its_transform():
    import datasets

    data = datasets.Dataset.from_list(ROWS).with_transform(
        lambda batch: {"prompt": [x.upper() for x in batch["prompt"]]}
    )
    assert held.get(name_of(data, "task.train"))[1] == {"prompt": "1 AND 2?"}


@pytest.mark.slow
def test_a_language_task_and_a_wrapper_can_be_objects_in_a_sweep(llama):
    class Short:
        def problem(self, random):
            return f"{random.randrange(10**6)}?"

        def play(self, problem):
            yield problem
            return 7

    def doubled(env):
        return gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward)

    language = tiny.recipe(llama, steps=1) | {"task": {"name": Short, "max_tokens": 2}}
    control = tables(defined()) | {"task.wrappers": ["ClipAction", doubled]}
    runs = covey.sweep([language, control], out="sweep", progress=False)
    assert [covey.metrics(run)[-1]["eval/reward"] for run in runs] == [7, 2]


SCRIPT = """
import sys
from dataclasses import dataclass
import covey
{}
print(covey.train({} | {{"budget.steps": 2, "eval.episodes": 2, "compute.workers": 1}}, out=sys.argv[1]))
"""
OWN = {
    "a robot": ("cart.py", '{"task.name": Cart, "method.name": "ars"}', "task.name=cart.py:Cart"),
    "a robot on MJX": (
        "cart.py",
        '{"task.name": "mjx:python:__main__:Cart", "method.name": "ars", "task.args.max_episode_steps": 5}',
        "task.name=mjx:cart.py:Cart",
    ),
    "a JAX environment": (
        "hover.py",
        '{"task.name": Hover, "method.name": "ars"}',
        "task.name=hover.py:Hover",
    ),
    "a strategy": (
        "simple_es.py",
        '{"task.name": "gym:CartPole-v1", "method.name": SimpleEs}',
        "method.name=simple_es.py:SimpleEs",
    ),
    "a strategy on Ray": (
        "simple_es.py",
        '{"task.name": "gym:CartPole-v1", "method.name": SimpleEs, "compute.ray": "local"}',
        "method.name=simple_es.py:SimpleEs",
    ),
    "a learner in PBT": (
        "reinforce.py",
        '{"task.name": "jax:CartPole-v1", "method": {"name": "pbt", "population": 2, "learner": Reinforce}}',
        "method.learner.name=reinforce.py:Reinforce",
    ),
    "a network": (
        "gated.py",
        '{"task.name": "jax:CartPole-v1", "method.name": "ars", "model.network": Gated}',
        "model.network=gated.py:Gated",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("file", "settings", "as_file"), OWN.values(), ids=OWN)
def test_a_scripts_object_trains_and_the_commands_go_on_from_there(file, settings, as_file):
    for name in file, "cart.xml":
        Path(name).write_text((ROOT / "examples" / name).read_text())
    Path("script.py").write_text(SCRIPT.format(Path(file).read_text(), settings))
    for _ in range(2):  # the second process finds the run done, so it gave the object the same name
        done = subprocess.run([sys.executable, "script.py", "run"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert "used up its budget" in done.stderr
    for words in ("report", "run"), ("export", "run", "--out", "policy.onnx"):
        assert command(*words).returncode == 0
    refused = command("resume", "run", "budget.steps=3")
    assert refused.returncode == 2 and "was given from Python" in refused.stderr, refused.stderr
    resumed = command("resume", "run", "budget.steps=3", as_file)
    assert resumed.returncode == 0 and "scoring has changed" not in resumed.stderr, resumed.stderr
    assert len(covey.metrics("run")) == 4
