"""An environment of the classic API, of one turn or several."""

import datasets
import verifiers as vf


class Again(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content="again?")]


def load_environment(turns=1, test=False, fault=False):
    def vowels(completion):
        replies = [message["content"] for message in completion if message["role"] == "assistant"]
        return sum(letter in "aeiou" for letter in "".join(replies))

    def bonus():
        if fault:
            raise ValueError("the grader is out")
        return 1.0

    def rows(split):
        return datasets.Dataset.from_list([{"question": f"{split} {n}?", "answer": ""} for n in range(40)])

    parts = {"dataset": rows("train"), "eval_dataset": rows("test") if test else None}
    parts["rubric"] = vf.Rubric(funcs=[vowels, bonus], weights=[1.0, 0.25])
    return vf.SingleTurnEnv(**parts) if turns == 1 else Again(max_turns=turns, **parts)
