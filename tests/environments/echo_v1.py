"""An endless v1 environment of three turns. The user says each reply back, and rewards their length."""

import itertools

import verifiers.v1 as vf

__all__ = ["Echo", "Numbers"]


class Task(vf.Task[vf.TaskData, vf.State, vf.TaskConfig]):
    pass


class Numbers(vf.Taskset[Task, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (Task(vf.TaskData(prompt=f"{n}?", system_prompt="echo")) for n in itertools.count())


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Echo(vf.Env[Config]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as interaction:
            replies = [(await interaction.turn()).last_reply]
            for _ in range(2):
                replies.append((await interaction.turn(f"you said {replies[-1]}.")).last_reply)
        interaction.trace.record_reward("letters", len(set("".join(replies))), 0.5)
