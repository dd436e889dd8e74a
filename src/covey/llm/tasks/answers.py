"""Finding the answer in a reply, and measuring how near it is to the right one."""

from difflib import SequenceMatcher

from covey.llm.tasks.protocol import Reply


def answer_in(reply: str, tag: str | None) -> str:
    """What the tag holds, or with no tag the whole reply, after any thinking. Empty if there is no answer.

    A reply with different answers has none, so that listing candidates earns nothing.
    """
    said = (reply if isinstance(reply, Reply) else Reply(reply)).after_thinking
    if tag is None:
        return said.strip()
    pieces = [piece.rpartition(f"<{tag}>") for piece in said.split(f"</{tag}>")[:-1]]
    # An empty pair of tags is the prompt's, echoed.
    answers = {content.strip() for _, _, content in pieces} - {""}
    return answers.pop() if len(answers) == 1 and all(opened for _, opened, _ in pieces) else ""


def similarity(answer: str, gold: str) -> float:
    """difflib's ratio with its defaults, as in published scores. It is not symmetric."""
    # Matching is worse than linear, so the tail of a runaway answer counts in its length but matches nothing.
    head = answer[: 2 * len(gold) + 1000]
    matched = sum(block.size for block in SequenceMatcher(None, head, gold).get_matching_blocks())
    return 2 * matched / (len(answer) + len(gold))
