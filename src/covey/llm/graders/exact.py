"""The `exact` reward: whether a reply is the answer in a table's cell."""

import re
from datetime import timedelta
from decimal import Decimal

from covey.llm.graders import golds
from covey.llm.graders.answer_column import AnswerColumn, with_decimal_point
from covey.llm.graders.spelling import typed


def answer_text(answer: object) -> str:
    """Return an answer cell as a reply would spell it, or "" if the cell holds no single answer."""
    if isinstance(answer, float | Decimal):
        value = Decimal(str(answer))
        return format(value, "f") if value.is_finite() else ""
    if isinstance(answer, timedelta) and answer.days > 0:  # in hours, as a spreadsheet shows it
        hours, rest = str(answer - timedelta(answer.days)).split(":", 1)
        return f"{24 * answer.days + int(hours)}:{rest}"
    return "" if answer is None or isinstance(answer, list | dict) else str(answer).strip()


def rules_out(answer: object, start: str) -> bool:
    """Whether no reply that begins with `start` can match the answer. If that is unsure, return False."""
    text = answer_text(answer)
    # A later token may complete the last character, or add an accent to it.
    if not (start := typed(start)).isascii() or not typed(text).isascii():
        return False
    if f"{typed(text)}.".casefold().startswith(start.casefold()):
        return False
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return start[0].isalpha()
    return not re.search(r"\d", text) and isinstance(golds.read(text, False), golds.Words)


def matches(answer: object, reply: str, column: AnswerColumn | None = None) -> bool:
    """Whether the reply is the answer. `column`, if given, settles what an ambiguous cell means."""
    text = answer_text(answer)
    if column and isinstance(answer, str):
        if text in column.versions:
            return golds.same_words(text, reply)
        if golds.same_words(text, reply):
            return True
        text = column.numbers.get(text, text)
        if column.decimal_commas and "," in reply and len(reply) <= golds.LONGEST:
            reply = with_decimal_point(reply)
    return golds.equal(text, reply, mathematics=False)
