"""Whatever a command scores is a problem that the model has not trained on."""

import hashlib
import json
import random
import shutil
from contextlib import closing
from pathlib import Path

import pytest

import covey
import tiny
from covey import api, cli
from covey.errors import UsageError
from covey.run.assembly import open_task
from covey.run.folder import RunFolder
from projects import unpacked
from runs import rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


def said(numbers, form="say {}?"):
    return [form.format(n) for n in numbers]


def write(name, prompts):
    Path(name).write_text("prompt,answer\n" + "".join(f"{prompt},a\n" for prompt in prompts))
    return name


def train(model, out="run", start=None, episodes=32, **task):
    recipe = tiny.recipe(model, steps=1)
    recipe["task"] = {"name": "dataset", "max_tokens": 2} | task
    recipe["eval"]["episodes"] = episodes
    recipe["model"] = {"init": str(start)} if start else recipe["model"]
    return covey.train(recipe, out=out, progress=False)


def prompts(transcripts):
    return {episode["messages"][0]["content"] for episode in transcripts}


def scored(run, overrides=None, best=False, step=None):
    return prompts(covey.evaluate(run, overrides, best=best, step=step).transcripts)


def logged(run, step):
    return prompts(RunFolder(run).episodes(step))


def suggestions(run, capsys):
    cli._print_summary(run)
    return capsys.readouterr().out


@pytest.fixture
def run(model):
    return train(
        model, train=write("train.csv", said(range(20))), test=write("test.csv", said(range(20, 24)))
    )


def test_trained_rows_and_their_twins_are_left_out_of_another_file(run):
    other = {"task.test": write("other.csv", said([1, 2, 50, 51]) + said([3], "SAY {}"))}
    assert scored(run, other) == scored(run, other, step=0) == {*said([50, 51])}
    assert "say 1?" not in api.watch(run, other, False, None, None, 1)
    with pytest.raises(UsageError, match="trained on every one"):
        scored(run, {"task.test": "train.csv"})
    with pytest.raises(UsageError, match="trained on every one"):
        scored(run, {"task.test": write("twins.csv", said(range(5), "Say {}."))})
    base = RunFolder(run).recipe().tables()
    assert len(scored(base, {"task.test": "train.csv"})) == 20  # the base model has seen none


def test_rows_that_move_to_the_test_file_are_left_out(run):
    write("train.csv", said([*range(10), 20]))
    write("test.csv", said([*range(10, 20), 21, 22]))
    assert scored(run) == {*said([21, 22])}
    covey.resume(run, {"budget.steps": 2}, progress=False)
    assert logged(run, 2) == {*said([21, 22])}
    assert scored(run, {"task.test": write("other.csv", said([15, 20, 23]))}) == {"say 23?"}


def test_the_history_follows_model_init_and_stays_out_of_exports(model, run):
    start = shutil.copytree(RunFolder(run).choose(), "alone")
    shutil.rmtree(run)
    files = {"train": write("b.csv", said(range(30, 40))), "test": write("c.csv", said([5, 60]))}
    child = train(model, "child", start, **files)
    assert logged(child, 1) == {"say 60?"}
    assert scored(child, {"task.test": write("d.csv", said([6, 31, 61]))}) == {"say 61?"}
    covey.export(child, Path("exported"))
    digest = str(json.loads((RunFolder(child).choose() / "history.json").read_text())["trained"][0])
    assert not any(digest.encode() in file.read_bytes() for file in Path("exported").iterdir())


def test_an_export_is_not_scored_on_the_rows_that_its_run_trained_on(run):
    covey.export(run, Path("exported"))
    files = {"train": write("b.csv", said(range(30, 40))), "test": write("c.csv", said([5, 60]))}
    assert logged(train("exported", "child", **files), 0) == {"say 60?"}


def test_no_fresh_score_is_offered_or_given_when_every_held_out_row_chose(run, capsys):
    assert "eval.seed" not in suggestions(run, capsys)
    with pytest.raises(UsageError, match="no fresh problems"):
        scored(run, {"eval.seed": 1}, best=True)
    assert scored(run) == scored(run, {"eval.seed": 1, "eval.temperature": 1}) == logged(run, 1)


def test_another_seed_gives_only_problems_that_chose_nothing(model, capsys):
    run = train(model, name="concision")
    assert "eval.seed=1" in suggestions(run, capsys)
    fresh, whole = scored(run, {"eval.seed": 1}, best=True), scored(run, {"eval.episodes": 1000})
    assert fresh and fresh == whole - logged(run, 1)
    assert scored(run) == logged(run, 1)
    covey.resume(run, {"budget.steps": 2, "eval.seed": 7}, progress=False)
    assert set() < scored(run, {"eval.seed": 8}, step=0) <= whole - logged(run, 1) - logged(run, 2)


def test_a_task_of_ones_own_that_is_edited_is_not_scored_on_what_it_trained_on(model):
    code = (
        "class Say:\n"
        "    def problem(self, random):\n"
        "        return {'question': f'say {random.randrange(60)}?', 'answer': 'a'}\n"
        "    def play(self, problem):\n"
        "        return len((yield problem['question']))\n"
    )
    Path("before.py").write_text(code)
    Path("after.py").write_text(code.replace("'a'", "'b'"))  # every problem has another hash
    run = train(model, name="before.py:Say")
    assert set() < scored(run, {"task.name": "after.py:Say"}) <= logged(run, 1)


def without_history(run):
    for manifest in Path(run).rglob("checkpoint.json"):
        record = json.loads(manifest.read_text())
        del record["sha256"]["history.json"]
        manifest.write_text(json.dumps(record))
        manifest.with_name("history.json").unlink()
    return run


def test_a_stored_run_has_its_history_rebuilt(tmp_path):
    run = unpacked(tmp_path) / "lora-es"
    whole = {"task.test": str(run.parent / "rows.csv"), "eval.episodes": 100}
    every = (run.parent / "rows.csv").read_text().splitlines()[1:]
    assert scored(run, whole) == {prompt for prompt in every if hashed_out(prompt)}
    fresh = scored(run, {"eval.seed": 1, "eval.episodes": 100})
    assert fresh == scored(run, whole) - logged(run, 0)


def hashed_out(prompt):
    return int(hashlib.sha256(f"user: {prompt}".encode()).hexdigest()[:16], 16) % 10 == 0


def test_a_stored_run_with_twins_keeps_its_training_rows_and_is_scored_without_them(model):
    every = said(range(100)) + said(range(60), "Say {}")
    run = without_history(train(model, train=write("rows.csv", every)))
    trained = {prompt for prompt in every if not hashed_out(prompt)}
    numbers = {prompt[4:].rstrip("?") for prompt in trained}
    clean = {prompt for prompt in every if prompt[4:].rstrip("?") not in numbers}
    assert clean < {*every} - trained and scored(run) == clean
    covey.resume(run, {"budget.steps": 2}, progress=False)
    assert logged(run, 2) == clean and rows(run)[-1]["eval/episodes"] == len(clean)
    with closing(open_task(RunFolder(run).recipe(), Path.cwd())) as task:
        task.first_model(covey.load(run))
        assert {problem.data["prompt"] for problem in task.training(0, 500)} == trained


def test_a_stored_run_inherits_from_the_run_that_it_started_from(model, run):
    child = without_history(
        train(model, "child", without_history(run), train=write("b.csv", said(range(30, 60))))
    )
    other = {"task.test": write("other.csv", said([1, 70]))}
    assert scored(child, other) == {"say 70?"}
    shutil.rmtree(run)
    assert scored(Path(child).rename(run), other) == {*said([1, 70])}  # its model.init now names itself


def test_a_stored_run_whose_rows_are_gone_is_scored_only_on_its_own_test_file(run):
    without_history(run)
    write("test.csv", said([1, 20, 21]))
    assert scored(run) == {*said([20, 21])}
    write("train.csv", said(range(2, 20)))
    with pytest.raises(UsageError, match="no record of the rows"):
        scored(run)
    write("test.csv", said(range(20, 24)))
    assert scored(run) == {*said(range(20, 24))}


def test_a_task_that_draws_from_the_global_generators_repeats(model):
    Path("loose.py").write_text(
        "import random, numpy\n"
        "class Say:\n"
        "    def problem(self, _):\n"
        "        return f'say {random.randrange(99)} {numpy.random.randint(99)}'\n"
        "    def play(self, problem):\n"
        "        yield problem\n"
        "        return random.random() + numpy.random.rand()\n"
    )
    before = random.getstate()
    run = train(model, name="loose.py:Say")
    again = covey.evaluate(run).transcripts
    assert again == RunFolder(run).episodes(1) and len({episode["reward"] for episode in again}) == 32
    assert random.getstate() == before


def test_a_task_whose_problems_the_seed_does_not_decide_is_refused(model):
    Path("counter.py").write_text(
        "class Say:\n"
        "    count = 0\n"
        "    def problem(self, random):\n"
        "        self.count += 1\n"
        "        return f'say {self.count}'\n"
        "    def play(self, problem):\n"
        "        return len((yield problem))\n"
    )
    with pytest.raises(UsageError, match="same seed"):
        train(model, name="counter.py:Say")
