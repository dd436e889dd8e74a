"""A stand-in for nvidia-smi, and checks for the doctor that go wrong in each way."""

import logging
import os
from pathlib import Path

from covey.doctor.checks import Check, Finding, expect


def pretend(monkeypatch, count, driver="580.95.05"):
    """Put a program on the PATH that answers as nvidia-smi does on a machine with these GPUs."""
    program = Path("bin/nvidia-smi").resolve()
    program.parent.mkdir(exist_ok=True)
    answer = f'case "$1" in *index) echo $n;; *) echo {driver};; esac'
    program.write_text(f"#!/bin/sh\nfor n in {' '.join(map(str, range(count)))}; do {answer}; done\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def falling_back():
    logging.getLogger("covey.control.device.physics").warning("Warp failed.")
    return "slow"


def troubled():
    yield Check("fallen back", falling_back)
    yield Check("fine", lambda: "quick")
    yield Finding("absent", "missing", "Install it.")
    yield Check("off", lambda: expect("It differs", float("nan"), 0.1))
    yield Check("crashing", os.abort)
    yield Check("never reached", lambda: "quick")
