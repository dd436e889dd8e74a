"""A v1 taskset. The reward is the reply's share of vowels."""

import asyncio
import random
import sys
import time

import verifiers.v1 as vf
from verifiers.v1.clients.base import build_async_openai

__all__ = ["Vowels"]


class TaskConfig(vf.TaskConfig):
    mode: str = ""
    other: int = 0


class Config(vf.TasksetConfig):
    split: str = "train"
    count: int = 60
    task: TaskConfig = TaskConfig()


class Task(vf.Task[vf.TaskData, vf.State, TaskConfig]):
    @vf.reward(weight=2.0)
    async def vowels(self, trace):
        return sum(letter in "aeiou" for letter in trace.last_reply) / 12

    @vf.reward
    async def bonus(self, trace, runtime):
        match self.config.mode:
            case "raise":
                raise ValueError("the grader is out")
            case "exit":
                sys.exit(3)
            case "hang":
                await asyncio.sleep(600)
            case "slow":
                time.sleep(0.2)
            case "execute":
                return 1.0 + (await runtime.run(["true"], {})).exit_code
            case "write":
                await runtime.write("../outside", b"")
            case "maths":
                return vf.verify_boxed_math_answer(r"\boxed{\frac{8}{2}}", "4")
            case "judge":
                judge = vf.Judge(vf.JudgeConfig(api_key_var="ANOTHER_KEY"))
                assert build_async_openai(judge.config).base_url.host == "127.0.0.1"  # or do not ask it
                await judge.complete(trace.last_reply)
        return 0.25

    @vf.metric
    async def letters(self, trace):
        return len(trace.last_reply)


class Vowels(vf.Taskset[Task, Config]):
    def load(self):
        draw = random.Random(self.config.split)
        for _ in range(self.config.count):
            prompt = f"{self.config.split} {''.join(draw.choices('bcdfg', k=8))}?"
            yield Task(vf.TaskData(prompt=prompt), self.config.task)
