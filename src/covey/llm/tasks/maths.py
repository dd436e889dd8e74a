"""Finding the answer that a reply marks, and comparing it with the gold one.

Plain numbers are compared here. Anything else goes to math-verify in a child process (this module, run as
a program): its own timeout works only in a main thread, and a thread that computes 9^9^9 cannot be stopped.
"""

import atexit
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from covey.errors import RunError, UsageError, printable

PACKAGES = ("math-verify", "sympy")
DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
CPU_SECONDS = 3.0  # for one comparison; not wall time, or a busy machine would change a reward
_LONGEST = 500  # characters in an answer
_CHECKED = 20  # symbolic gold answers parsed at the start, at 10 ms or more each
_PLAIN = re.compile(rf"\$?(-?)(?:\\?\$)?({DIGITS})\$?\.?", re.ASCII)
_NO_UNIT = re.compile(r"illion|thousand|hundred|\b(?:or|not)\b|\d (?:[a-z]|pi)$")
# Markdown headings start the same way: "#### Step 2" and "#### 2. Add them" mark nothing.
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+(?!\**(?:\d+\. +\**)?[A-Za-z]{2})(\S.*)")


def marked(text: str) -> str | None:
    r"""What the last \boxed{} holds, or else what follows the last ####."""
    opened: list[int | None] = []
    box = None
    for token in re.finditer(r"(\\boxed\s*\{)|\\.|[{}]", text):
        if token[1] or token[0] == "{":
            opened.append(token.end() if token[1] else None)
        elif token[0] == "}" and opened and (start := opened.pop()) is not None:
            box = slice(start, token.start())
    found = [text[box]] if box else _HASHES.findall(text)
    return (found[-1].strip() or None) if found else None


def gold(solution: str) -> str:
    """The answer of a worked solution, or the whole of a bare one."""
    return marked(solution) or solution.rpartition("####")[2].strip()


def number(text: str) -> Fraction | None:
    """The value of a plain number, such as -1,250.5 or $18."""
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,| )(?=\d{3}(?!\d))", ",", text.replace("\u2212", "-").strip())
    match = _PLAIN.fullmatch(text) if len(text) <= _LONGEST else None
    return Fraction(match[1] + match[2].replace(",", "")) if match else None


def equal(expected: str, answer: str | None) -> bool:
    if answer is None or len(answer) > _LONGEST:
        return False
    if answer == expected:
        return True
    ours, theirs = number(expected), number(answer)
    if ours is not None and theirs is None:
        if _NO_UNIT.search(answer):  # math-verify would skip these inside \text{}
            return False
        if len({number(side) for side in answer.split("=")} - {None}) > 1:  # it would read "17=18" as 18
            return False
        theirs = number(re.sub(r"(?: +[A-Za-z]+){0,5}\.?$", "", answer.replace("**", "")))
    if ours is not None and theirs is not None:
        return round(ours, 6) == round(theirs, 6)  # as math-verify rounds
    if theirs is None and re.fullmatch(r"\d+(\s+\d+)+", answer):  # math-verify would add them up
        return False
    return _verified(expected, answer)


def check(answers: Iterable[tuple[str, str]]) -> None:
    """Refuse gold answers, each given after its label, that cannot be graded."""
    symbolic = [(label, answer) for label, answer in answers if number(answer) is None]
    for index, (label, answer) in enumerate(symbolic):
        if not 0 < len(answer) <= _LONGEST or (index < _CHECKED and not _verified(answer, answer)):
            raise UsageError(
                f'In {label}, the answer "{printable(answer[:80])}" cannot be read as mathematics. '
                r"Write a number or LaTeX, alone, inside \boxed{} or after ####."
            )


@lru_cache(maxsize=4096)  # members often agree
def _verified(expected: str, answer: str) -> bool:
    return _verifier(os.getpid()).ask(expected, answer)


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, expected: str, answer: str) -> bool:
        with self._lock:
            verdict = b""
            try:
                if self._child is None or self._child.poll() is not None:
                    self._start()
                verdict = self._exchange([expected, answer])
            finally:
                if not verdict:  # out of time, or interrupted with an answer still to come
                    self._stop()
            return verdict == b"1"

    def _start(self) -> None:
        self._stop()
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # out of Ctrl-C's reach; it ends when its input does
        )
        if self._exchange(["1/2", "0.5"]) != b"1":
            raise RunError(
                "math-verify does not work. Reinstall it: pip install --force-reinstall math-verify."
            )

    def _exchange(self, pair: list[str]) -> bytes:
        assert self._child and self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            os.write(self._child.stdin.fileno(), json.dumps(pair).encode() + b"\n")
        return os.read(self._child.stdout.fileno(), 1)

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with child:
                child.kill()


@cache
def _verifier(process: int) -> _Verifier:
    """One for each process, so that a fork does not share its parent's pipes."""
    return _Verifier()


def _serve(seconds: float) -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def parsed(answer: str) -> Any:
        # LaTeX only: math-verify's other reader hands the text to eval.
        latex = [LatexExtractionConfig(boxed_match_priority=0)]
        return parse(rf"\boxed{{{answer}}}", latex, "no_fallback", "first_match", parsing_timeout=None)

    logging.disable()
    sys.stdout = sys.stderr
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside C code
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        same = verify(*map(parsed, json.loads(line)), timeout_seconds=None)
        with suppress(BrokenPipeError):
            os.write(1, b"1" if same else b"0")


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
