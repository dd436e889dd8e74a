"""Finding the answer in a reply, and measuring how near it is to the right one."""

from difflib import SequenceMatcher


def answer_in(reply: str, tag: str | None) -> str:
    """What the tag holds, or with no tag the whole reply, after any thinking. Empty if there is no answer.

    A reply with several answers has none, so that listing candidates earns nothing.
    """
    said = reply.rpartition("</think>")[2]
    if "<think>" in said:  # cut off while thinking
        return ""
    if tag is None:
        return said.strip()
    if said.count(f"</{tag}>") != 1:
        return ""
    _, opened, content = said.partition(f"</{tag}>")[0].rpartition(f"<{tag}>")
    return content.strip() if opened else ""


def similarity(answer: str, gold: str) -> float:
    """difflib's ratio with its defaults, as in published scores. It is not symmetric."""
    # Matching is worse than linear, so the tail of a runaway answer counts in its length but matches nothing.
    head = answer[: 2 * len(gold) + 1000]
    matched = sum(block.size for block in SequenceMatcher(None, head, gold).get_matching_blocks())
    return 2 * matched / (len(answer) + len(gold))
