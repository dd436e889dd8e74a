"""Without Ray: copies of a trainer share its steps, and stay equal to it by its updates alone."""

import pickle
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tiny
from covey.cluster.transfer import Listing, Snapshot, relocated
from covey.cluster.update_log import UpdateLog
from covey.control.es.trainer import ControlEsTrainer, ControlTrial
from covey.evolution.search import Search
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.assembly import assembled
from covey.run.protocols import merge_results
from runs import quick_for, recipe, slow


def sent(value):
    return pickle.loads(pickle.dumps(value))


def assert_copies_keep_up(alone, driver, copy):
    for _ in range(2):
        before, row = driver.checksum(), alone.step()
        row.pop("train/inference", None)
        parts = [sent(copy.score(members)) for members in driver.partition(3)]
        reduction = driver.reduce(merge_results(reversed(parts)))
        assert driver.checksum() == before
        assert reduction.metrics | driver.update(reduction.update) == row
        copy.update(sent(driver.last_update))
        assert alone.checksum() == driver.checksum() == copy.checksum() != before

    alone.step()
    snapshot = sent(Snapshot.of(alone.model(), alone.state()))
    copy.load_model(snapshot.model())
    copy.restore(snapshot.state)
    alone.step()
    copy.update(alone.last_update)
    assert copy.checksum() == alone.checksum()
    np.testing.assert_equal(copy.state(), alone.state())


@pytest.mark.parametrize("method", quick_for("ars", "cma-es"))
def test_control_copies_keep_up(method):
    resolved = validate(loading.read(recipe("Track", method=method)))
    with assembled(resolved, Path.cwd(), None, None) as (task, alone):
        assert_copies_keep_up(alone, *(ControlEsTrainer(resolved, task, alone.model()) for _ in range(2)))


@pytest.mark.parametrize(
    "method",
    [{"name": "openes"}, slow({"name": "openes", "rank": 2}), slow({"name": "cma-es"}), slow({"name": "ga"})],
)
def test_a_device_makes_the_members_of_its_part_as_the_host_would(method, monkeypatch):
    tables = {"task": {"name": "jax:Pendulum-v1"}, "model": {"hidden": [4]}, "compute": {"ray": "local"}}
    resolved = validate(loading.read(tables | {"method": method | {"population": 8, "episodes": 2}}))
    with assembled(resolved, Path.cwd(), None, None) as (_, trainer):
        trainer.step()
        on_host = trainer.score(range(1, 5), ControlTrial(resolved.method.sigma, trainer.model().moments))
        monkeypatch.delattr(Search, "members")
        rewards = trainer.score(range(1, 5)).episodes.reward  # it cuts two mirrored pairs
    assert len(set(rewards)) == 8
    np.testing.assert_allclose(rewards, on_host.episodes.reward, rtol=1e-4)


def test_workers_on_gpus_are_not_checked_and_get_the_weights_every_fifty_steps():
    log = UpdateLog(SimpleNamespace(last_update=None), exact=False)
    stale = []
    for step in range(1, 121):
        log.record(step - 1)
        stale += [step] * log.is_stale(step - 1)
    assert stale == [50, 100] and log.checksum is None


def test_copies_of_auto_es_on_draft_physics_keep_up():
    tables = {"task": {"name": "gym:Hopper-v5", "draft": True}, "compute": {"workers": 1}}
    with ExitStack() as stack:
        opened = (assembled(validate(loading.read(tables)), Path.cwd(), None, None) for _ in range(3))
        assert_copies_keep_up(*(stack.enter_context(one)[1] for one in opened))


@pytest.mark.parametrize("method", ["lora-es", "lowrank-es", "full-es", "quantized-es"])
def test_language_copies_keep_up(llama, method):
    assert_copies_keep_up(*(tiny.opened(tiny.recipe(llama, method=method))[1] for _ in range(3)))


def test_what_travels_does_not_grow_with_the_policy():
    def size(hidden):
        tables = loading.read(recipe("Track") | {"model": {"hidden": hidden}})
        with assembled(validate(tables), Path.cwd(), None, None) as (_, trainer):
            result = trainer.score(range(8))
            trainer.update(trainer.reduce(result).update)
            return len(pickle.dumps((result, trainer.last_update)))

    assert size([2]) == size([200, 200])


def test_a_folder_of_data_is_relocated_with_its_files():
    listing = Listing({"/a/data/1.csv": ""}, "/a", [])
    assert listing.paths({"train": "/a/data", "test": "owner/name"}) == {"/a/data", "/a/data/1.csv"}


def test_a_rewards_helpers_are_listed_in_a_second_run_too(llama):
    Path("helper_of_reward.py").write_text("ONE = 1.0\n")
    Path("r.py").write_text(
        "from helper_of_reward import ONE\n\ndef f(completions): return [ONE for _ in completions]"
    )
    Path("d.csv").write_text("prompt\n" + "".join(f"{n}?\n" for n in range(40)))
    tables = tiny.recipe(llama) | {"task": {"name": "dataset", "train": "d.csv", "reward": "r.py:f"}}
    for _ in range(2):
        assert "helper_of_reward.py" in {path.name for path in tiny.opened(tables)[0].files}


def test_only_the_users_files_are_relocated():
    tables = {"name": "mjx:/a/b.py:C", "train": "/a/d.csv", "reward": ["/a/b.py:f", "exact"], "x": "/a/e"}
    assert relocated(tables, {"/a/b.py", "/a/d.csv"}, "/r") == {
        "name": "mjx:/r/a/b.py:C",
        "train": "/r/a/d.csv",
        "reward": ["/r/a/b.py:f", "exact"],
        "x": "/a/e",
    }
