"""The private APIs of dependencies that docs/contributing.md lists are as Covey expects them."""

import inspect
import random
import re
import subprocess
import sys
from importlib.metadata import distribution
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np
import pytest

from runs import ROOT

CHECKS = []  # the file in src/covey that relies on an API, and a function that says whether it still may


def relied_on_by(file):
    return lambda check: CHECKS.append(pytest.param(file, check, id=f"{file}-{check.__name__}"))


def defined(file, owner, *names):
    for name in names:
        CHECKS.append(pytest.param(file, lambda x=f"{owner}.{name}": resolve_name(x), id=f"{file}-{name}"))


def in_source(file, package, path, *phrases):
    """For what cannot be run here: Box2D may be missing, and Ray would contact other machines."""
    for phrase in phrases:

        def check(phrase=phrase):
            return phrase in distribution(package).locate_file(path).read_text()

        CHECKS.append(pytest.param(file, check, id=f"{file}-{phrase}"))


defined("usercode.py", "sys", "_getframe")
defined("control/device/cache.py", "jax.experimental.compilation_cache.compilation_cache", "reset_cache")
defined("llm/graders/expressions.py", "math_verify.grader", "safe_sympy_doit")
defined("llm/tasks/verifiers/patches.py", "math_verify", "parser.timeout", "grader.timeout")
defined("llm/tasks/verifiers/v1.py", "verifiers.v1.utils.generic", "deep_merge")
defined("llm/tasks/verifiers/harness.py", "verifiers.v1.dialects.chat", "message_to_wire")
defined("llm/tasks/verifiers/harness.py", "verifiers.v1.harnesses.utils.mcp", "connect_mcp", "call_mcp")
defined("llm/tasks/verifiers/patches.py", "verifiers.v1.mcp.launch", "serve_in_runtime")
defined("llm/model/survey.py", "transformers.cache_utils", "DynamicLayer", "DynamicSlidingWindowLayer")
defined("llm/model/hub.py", "transformers.LlamaForCausalLM", "_supports_sdpa")
defined("llm/engine/step_runner.py", "torch._dynamo", "maybe_mark_dynamic")
defined("run/progress.py", "rich.console.Console", "on_broken_pipe")
in_source("control/envs/gym_batch.py", "gymnasium", "gymnasium/envs/box2d/bipedal_walker.py", "def _destroy(")
in_source(
    "control/jax_envs/warp.py",
    "mujoco-mjx",
    "mujoco/mjx/warp/types.py",
    "sensor_plain_types: int",
    "sensor_maybe_plain_types: int",
    "overflow: jax.Array",
    "run_rne_postconstraint",
)
in_source(
    "control/jax_envs/playground.py",
    "playground",
    "mujoco_playground/_src/wrapper.py",
    "env.unwrapped._mjx_model = mjx_model",
)
in_source("control/device/cache.py", "jax", "jax/_src/lru_cache.py", '_CACHE_SUFFIX = "-cache"')
in_source(
    "control/device/cache.py",
    "jax",
    "jax/_src/compiler.py",
    "Error reading persistent compilation cache entry for ",
    "Error writing persistent compilation cache entry",
)
in_source(
    "llm/graders/expressions.py",
    "math-verify",
    "math_verify/grader.py",
    "if sympy_numeric_eq(",
    "if sympy_symbolic_eq(",
)
in_source("cluster/connection.py", "ray", "ray/_private/services.py", "ray_constants.ENABLE_RAY_CLUSTER")
in_source(
    "cluster/connection.py",
    "ray",
    "ray/dashboard/modules/usage_stats/usage_stats_head.py",
    "~/ray_bootstrap_config.yaml",
)


@relied_on_by("control/envs/randomness.py")
def global_generators():
    return random.random.__self__ is random._inst and np.random.rand.__self__ is np.random.mtrand._rand


@relied_on_by("control/envs/importing.py")
def system_entropy():
    with patch.object(random, "_urandom", wraps=random._urandom) as urandom:
        np.random.default_rng()
    return urandom.called


@relied_on_by("control/envs/registry.py")
def retired_environments():
    import gymnasium

    return gymnasium.registry["Hopper-v3"].entry_point.__name__.startswith("_raise_")


@relied_on_by("control/jax_envs/repeatability.py")
def callbacks_in_a_program():
    import jax

    return "callback" in jax.jit(lambda x: jax.pure_callback(np.sin, x, x)).lower(np.float32(0)).as_text()


@relied_on_by("control/device/compilation.py")
def small_loops():
    import jax

    from covey.control.device.compilation import one_kernel

    def loop(x):
        return jax.lax.while_loop(lambda x: x < 100, lambda x: 2 * x + 1, x)

    return one_kernel(loop, jax.devices("cpu")[0], np.float32(0))


@relied_on_by("control/device/hardware.py")
def xla_flags():

    # XLA aborts on a flag that it does not know. The child inherits the flags from conftest.py.
    return not subprocess.run(
        [sys.executable, "-c", "import jax; jax.devices()"], capture_output=True
    ).returncode


@relied_on_by("control/jax_envs/mjx_physics.py")
def tendon_jacobian():
    import mujoco
    from mujoco import mjx

    model = mujoco.MjModel.from_xml_string(
        '<mujoco><worldbody><body><joint name="a"/><geom size="1"/></body></worldbody>'
        '<tendon><fixed><joint joint="a" coef="1"/></fixed></tendon></mujoco>'
    )
    return mjx.make_data(model)._impl.ten_J.shape == (1, 1)


@relied_on_by("llm/model/cpu_matmul.py")
def onednn_product():
    import torch

    x, weight = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3)
    return torch.equal(torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""), x @ weight.T)


@relied_on_by("llm/model/attention.py")
def choice_of_attention():
    from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention

    return "config._attn_implementation" in inspect.getsource(Qwen2Attention.forward)


@relied_on_by("llm/model/rope.py")
def rotary_embedding():
    from transformers.models.phi3.modeling_phi3 import Phi3Model

    return "Phi3RotaryEmbedding(" in inspect.getsource(Phi3Model.__init__)


@relied_on_by("llm/engine/packed_runner.py")
def rotations_by_keyword():
    from transformers.models.llama.modeling_llama import LlamaModel

    return "position_embeddings=position_embeddings" in inspect.getsource(LlamaModel.forward)


@relied_on_by("llm/model/quantization.py")
def quantized_codes():
    import torch

    from covey.llm.model.quantization import quantize

    layers = {form: torch.nn.Linear(32, 2) for form in ("int8", "int4")}
    for form, layer in layers.items():
        quantize(layer, form)
    return all({"qdata", "scale"} <= set(x.weight.__tensor_flatten__()[0]) for x in layers.values())


@relied_on_by("llm/tasks/verifiers/patches.py")
def ways_to_run_a_program():
    """A new method that starts a process would get past `task.execute = false`."""
    from verifiers.v1.runtimes.subprocess import SubprocessRuntime

    methods = {name: x for name, x in vars(SubprocessRuntime).items() if inspect.isfunction(x)}
    starting = {name for name, x in methods.items() if "create_subprocess" in inspect.getsource(x)}
    return starting == {"run", "run_background", "open_process"} and "write" in methods


@pytest.mark.parametrize(("file", "check"), CHECKS)
def test_a_private_api_is_unchanged(file, check):
    advice = f"A private API that src/covey/{file} relies on has changed. See docs/contributing.md."
    try:
        holds = check()
    except Exception as error:
        raise AssertionError(advice) from error
    assert holds, advice


def test_the_manual_names_the_same_files():
    table = (ROOT / "docs/contributing.md").read_text().partition("## Private APIs")[2].partition("\n|")[2]
    files = set(re.findall(r"`([\w/]+\.py)`", table))
    assert files == {check.values[0] for check in CHECKS}
    assert all((ROOT / "src/covey" / file).exists() for file in files)
