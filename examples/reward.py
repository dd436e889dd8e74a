"""A reward function of your own, as TRL would take it: be right, and be brief.

Use it with `task.name=dataset task.train=examples/sums.csv task.reward=examples/reward.py:brief`.
"""

import re


def brief(completions, completion_ids, answer, **columns):
    """0 unless the last number is the answer, then from 1 for no tokens down to 0.2 for 32 or more."""
    return [
        (re.findall(r"\d+", text)[-1:] == [str(right)]) * (1 - 0.8 * min(len(ids) / 32, 1))
        for text, ids, right in zip(completions, completion_ids, answer, strict=True)
    ]
