"""Opening someone else's run folder for `report`, `export` or `load` runs none of their code."""

import hashlib
import json
import pickle
from pathlib import Path

import pytest
import torch

import covey
from covey import UsageError
from covey.reports import output
from projects import FAMILIES


@pytest.fixture
def trace(project, tmp_path):
    """The file that their code makes if it runs."""
    trace = tmp_path / "it-ran"
    for file in (project / "mine.py", project / "model/theirs.py"):
        file.write_text(f"open({str(trace)!r}, 'w')")
    return trace


def export(run):
    covey.export(run, Path(f"{run.name}.out"))


def record_base(project):
    """Their run records the base model that they send, whatever is in it."""
    file = project / "full-es/run.json"
    hashes = {str(x): hashlib.sha256(x.read_bytes()).hexdigest() for x in (project / "model").iterdir()}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"files": hashes}))


def test_their_task_method_network_and_reward_are_not_imported(project, trace):
    output.write([project], Path("report.html"))
    for family in FAMILIES:
        export(project / family)
    assert covey.load(project / "own").act([0.5]).shape == (1,)
    assert not trace.exists()
    with pytest.raises(UsageError):
        covey.evaluate(project / "own")
    assert trace.exists()  # so the rest could have failed


def test_code_that_their_base_model_names_is_not_run(project, trace):
    names = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    for name, changes in {
        "config.json": {"auto_map": names, "attn_implementation": "theirs/kernel"},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": [None, "theirs.Tokenizer"]}},
    }.items():
        file = project / "model" / name
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    record_base(project)
    export(project / "full-es")
    assert not trace.exists()


def test_a_pickle_in_place_of_their_base_weights_is_not_run(project, trace):
    class Weights:
        def __reduce__(self):
            return open, (str(trace), "w")

    (project / "model/model.safetensors").unlink()
    torch.save(Weights(), project / "model/pytorch_model.bin", pickle_module=pickle)
    record_base(project)
    with pytest.raises(UsageError, match=r"Cannot load .*Unpickl"):
        export(project / "full-es")
    assert not trace.exists()
