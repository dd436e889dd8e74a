"""Language tasks that a tiny random model can play, well or badly."""

import math
import socket
import sys
import time
import urllib.request
import zlib
from pathlib import Path


class Vowels:
    """The reward is the reply's share of vowels."""

    def __init__(self, turns=1, longest=12):
        self.turns, self.longest = turns, longest

    def problem(self, random):
        return {"text": "".join(random.choices("bcdfg ", k=random.randint(2, self.longest)))}

    def play(self, problem):
        total = 0
        for turn in range(self.turns):
            reply = yield problem["text"][turn:] + "?"
            share = sum(letter in "aeiou" for letter in reply) / 6
            reply.note(exact=share == 1, format=1, turn=turn)
            total += share
        problem.clear()  # its own copy
        return {"vowels": total / self.turns, "bonus": 0.25}


class Taught(Vowels):
    """Only "hello" earns anything, and the task demonstrates that."""

    def __init__(self, turns=1, replies=None):
        super().__init__(turns)
        self.replies = replies or ["hello"] * turns

    def play(self, problem):
        right = 0
        for turn in range(self.turns):
            right += (yield problem["text"][turn:] + "?") == "hello"
        return right / self.turns

    def demonstrate(self, problem):
        return self.replies


class Rescaled(Vowels):
    """1 for a reply with a vowel and otherwise 0, in another unit and from another zero."""

    def __init__(self, unit=1.0, offset=0.0):
        super().__init__()
        self.unit, self.offset = unit, offset

    def play(self, problem):
        reply = yield problem["text"]
        return self.unit * (self.offset + any(letter in "aeiou" for letter in reply))


class Lottery(Vowels):
    def play(self, problem):
        reply = yield problem["text"]
        return zlib.crc32(f"{problem} {reply}".encode()) / 2**32


class Easy(Vowels):
    def play(self, problem):
        (yield problem["text"]).note(exact=True)
        return 1.0


class Hostile(Vowels):
    """Two turns, whose text and names would do harm if they did not stay text."""

    ATTACK = "</script><script>window.hacked=1</script><img src=x onerror='window.hacked=1'>\x1b[2J"

    def play(self, problem):
        for turn in range(2):
            reply = yield self.ATTACK[41:] if turn else self.ATTACK[:41] + problem["text"]
            reply.note(invalid_word="a" in reply, invalid_repeat=turn)
        return {self.ATTACK: sum(letter in "aeiou" for letter in reply) / 6}


class PromptAlone(Vowels):
    def play(self, problem):
        yield problem["text"]
        return 0.35 * len(problem["text"])


class Faulty(Vowels):
    """Goes wrong on replies that hold the given letters, and only once a file called `armed` exists."""

    def __init__(self, fault, on="", armed=False):
        super().__init__()
        self.fault, self.on, self.armed = fault, on, armed

    def play(self, problem):
        reply = yield problem["text"]
        print("hello from the task")
        if (not self.on or set(self.on) & set(reply)) and (not self.armed or Path("armed").exists()):
            return self.go_wrong()
        return -1 - len(set(reply))

    def go_wrong(self):
        if self.fault == "raise":
            raise ValueError("the \x1b[31mjudge is out")
        if self.fault == "hang":
            Path("hanging").touch()
            time.sleep(600)
        if self.fault == "wait":
            with socket.create_server(("127.0.0.1", 0)) as silent:
                urllib.request.urlopen(f"http://127.0.0.1:{silent.getsockname()[1]}")
        if self.fault == "exit":
            sys.exit(3)
        return {"nan": math.nan, "none": None, "inf": math.inf, "text": "good"}[self.fault]


class Endless(Vowels):
    def play(self, problem):
        while True:
            yield "again " * 50 if problem.pop("begun", False) else "go"
            problem["begun"] = True


class NoGenerator(Vowels):
    def play(self, problem):
        return 1.0
