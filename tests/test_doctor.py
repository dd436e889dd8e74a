import pytest

from covey import RunError, cli
from covey.control.policy.policy import Policy
from covey.doctor import control, examine, language
from covey.doctor.checks import Mismatch
from covey.llm.model.multi_lora import Grouping
from runs import command


def test_a_wrong_result_and_a_crash_are_named_and_fail_the_command(monkeypatch, capsys):
    monkeypatch.setattr(examine, "findings", lambda: examine.of("gpus:troubled", "all"))
    with pytest.raises(RunError, match="2 of the checks"):
        cli.doctor()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[-5:]]
    assert lines.pop(0) == "ok fallen back slow. Warp failed."
    assert lines[:2] == ["ok fine quick", "absent missing Install it."]
    assert lines[2].startswith("WRONG off It differs by nan") and lines[3].startswith(
        "WRONG crashing Its process ended with signal 6"
    )


def test_the_check_of_control_notices_a_policy_that_is_slightly_off(monkeypatch):
    act = Policy.act
    check = next(control.checks())
    assert check.run().endswith("steps a second")
    monkeypatch.setattr(Policy, "act", lambda policy, observation: act(policy, observation) + 0.01)
    with pytest.raises(Mismatch):
        check.run()


def test_the_check_of_an_engine_notices_adapters_that_are_too_weak(monkeypatch):
    language._saved.cache_clear()
    add, check = Grouping.add, next(language.checks())
    assert check.run().endswith("tokens a second")
    monkeypatch.setattr(
        Grouping, "add", lambda self, x, down, up, scale, out: add(self, x, down, up, 0.98, out)
    )
    with pytest.raises(Mismatch):
        check.run()


def test_vllm_is_checked_in_a_dtype_that_it_serves_on_a_gpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: False)
    monkeypatch.setattr(language.hardware, "cuda_count", lambda: 1)
    monkeypatch.setattr(language, "find_spec", lambda _: True)
    monkeypatch.setattr(language, "_replies", lambda _, device, settings: (device, settings["model.dtype"]))
    assert [*language.checks()][-1].run() == ("cuda:0", "float16")


@pytest.mark.slow
def test_this_machine_is_in_order():
    done = command("doctor")
    assert done.returncode == 0 and done.stdout.count("\nok ") >= 9, done.stdout
