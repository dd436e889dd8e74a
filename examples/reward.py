"""A reward function of your own, as TRL would take it: be right, and be brief.

Use it with `task.name=dataset task.train=examples/sums.csv task.reward=examples/reward.py:brief`.
"""

import re


def is_right(text, answer):
    """Whether the last number is the answer. A reply that ends with a list or with "or" has not chosen."""
    number = r"(?:(?<!\w)-)?\d+(?:\.\d+)?"
    numbers, gaps = re.findall(number, text), re.split(number, text)[1:-1]
    hedged = gaps and re.fullmatch(r"[\s,.;?]*(or\b.*)?", gaps[-1], re.IGNORECASE)
    return bool(numbers) and not hedged and float(numbers[-1]) == float(answer)


def brief(completions, completion_ids, answer, **columns):
    """0 unless the last number is the answer, then from 1 for no tokens down to 0.2 for 32 or more."""
    return [
        is_right(text, right) * (1 - 0.8 * min(len(ids) / 32, 1))
        for text, ids, right in zip(completions, completion_ids, answer, strict=True)
    ]
