"""A v1 environment of two seats. The partner speaks first, and the player answers."""

import verifiers.v1 as vf
from echo_v1 import Numbers

__all__ = ["Numbers", "Pair"]


class Config(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    partner: vf.AgentConfig = vf.AgentConfig()


class Pair(vf.Env[Config]):
    async def run(self, task, agents):
        opening = await agents.partner.run(task)
        answer = await agents.player.run(task.with_data(prompt=opening.last_reply))
        answer.record_reward("letters", len(answer.last_reply), 1.0)
