"""An environment of the classic API, of one turn or several."""

import datasets
import verifiers as vf


class Again(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **_):
        return [vf.UserMessage(content="again?")]


class Judge(vf.Rubric):
    async def score_group(self, states):
        for place, state in enumerate(states):
            state["reward"] = place


def load_environment(mixed=False, **settings):
    return vf.EnvGroup([_environment(**settings)]) if mixed else _environment(**settings)


def _environment(turns=1, test=False, fault=False, group=None):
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
    if group == "function":
        parts["rubric"].add_reward_func(lambda completions: [1.0] * len(completions))
    if group == "method":
        parts["rubric"] = Judge(funcs=[vowels])
    return vf.SingleTurnEnv(**parts) if turns == 1 else Again(max_turns=turns, **parts)
