"""--out replaces only an earlier output of the same kind."""

import shutil
from pathlib import Path

import onnx
import pytest

import covey
import tiny
from covey import UsageError, api
from covey.reports import output
from runs import command, recipe, train


def report(run, out):
    output.write([run], out)


def export(run, out):
    covey.export(run, out)


def watch(run, out):
    api.watch(run, {}, False, None, out, 1)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    return train(recipe("Painted", 0, length=3), tmp_path_factory.mktemp("painted"))


@pytest.fixture(scope="module")
def spoken(tmp_path_factory, llama):
    return train(tiny.recipe(llama, steps=0), tmp_path_factory.mktemp("spoken"))


@pytest.mark.parametrize(
    ("write", "source", "name"),
    [
        (report, "painted", "out.html"),
        (report, "painted", "out.csv"),
        (report, "painted", "out.seeds.csv"),
        (report, "painted", "out.curves.csv"),
        (report, "painted", "out.svg"),
        (report, "painted", "out.pdf"),
        (export, "painted", "out.onnx"),
        (watch, "painted", "out.mp4"),
        (watch, "painted", "out.gif"),
        (watch, "spoken", "out.txt"),
    ],
)
def test_only_an_earlier_output_or_an_empty_file_is_replaced(request, write, source, name):
    run, out, beside = request.getfixturevalue(source), Path(name), Path(f"{name}.partial")
    beside.write_text("mine")
    out.touch()
    write(run, out)
    first = out.stat().st_ino
    write(run, out)
    assert out.stat().st_ino != first

    out.write_text("prompt,answer\n")
    Path(f"link{out.suffix}").symlink_to(out)
    for target in (out, Path(f"link{out.suffix}")):
        with pytest.raises(UsageError, match="would be lost"):
            write(run, target)
    assert (out.read_text(), beside.read_text()) == ("prompt,answer\n", "mine")
    assert len(list(Path().iterdir())) == 3


def test_an_output_of_another_kind_or_maker_is_kept(run):
    export(run, policy := Path("policy.onnx"))
    with pytest.raises(UsageError, match="no report"):
        report(run, shutil.copy(policy, Path("policy.html")))
    model = onnx.load(policy)
    model.producer_name = "pytorch"
    onnx.save(model, policy)
    with pytest.raises(UsageError, match="no exported policy"):
        export(run, policy)


@pytest.mark.parametrize("name", ["run.json", "recipe.toml", "checkpoints/new.html", "transcripts"])
def test_the_files_of_another_run_are_kept(run, name):
    other = Path(shutil.copytree(run, "other"))
    for write in (report, export):
        with pytest.raises(UsageError, match="inside the run"):
            write(run, other / name)


def test_a_sweep_keeps_a_sweep_json_that_is_not_its_own():
    Path("sweep.json").write_text('{"mine": 1}')
    result = command("sweep", "hopper-ars", "seed=0,1", "--out", ".")
    assert result.returncode == 2 and "would be lost" in result.stderr
    assert Path("sweep.json").read_text() == '{"mine": 1}'
