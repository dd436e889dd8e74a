import gc
import os
import secrets
import shutil
import tempfile
from importlib import import_module
from importlib.metadata import version

import hypothesis
import pytest

from runs import recipe, train

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("seeded")

gc.set_threshold(100_000)  # with JAX and torch both loaded, a full collection is slow

# Before JAX starts: several devices to shard over, and a compile cache that is not the user's.
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
if "PYTEST_XDIST_WORKER" not in os.environ:  # pytest's workers inherit it, and so share it
    _CACHE = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"  # the tests share the cores
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before Covey does
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # for the tests' clusters, and not the user's
# Covey's flags, since a test may start JAX before it does. Then less optimisation: compiling is most of a
# test's time. XLA aborts on a flag that it does not know.
_FLAGS = import_module("covey.control.device.hardware").XLA_FLAGS | {"--xla_backend_optimization_level": 0}
if version("jaxlib").startswith("0.10."):
    _FLAGS["--xla_cpu_use_fusion_emitters"] = "false"
os.environ["XLA_FLAGS"] = " ".join(f"{name}={value}" for name, value in _FLAGS.items())


@pytest.fixture(autouse=True)
def _scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    return train(recipe("Track", steps=6), tmp_path_factory.mktemp("finished"), {"checkpoint.keep_every": 3})


@pytest.fixture
def run(_finished, tmp_path):
    """A finished run of six steps on Track, to do anything with."""
    return shutil.copytree(_finished, tmp_path / "finished")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny random language model."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"))
