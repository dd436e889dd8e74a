"""The `exact` reward: whether a reply is the answer in a table's cell."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from covey.llm.tasks import maths

_RESPELT = re.compile(r"-?\d+\.0+|-?\d(\.\d+)?E[+-]\d\d")  # 12 as a spreadsheet may save it


def answer_text(answer: Any) -> str:
    """An answer cell as a reply would spell it. Empty if it holds no single answer."""
    if isinstance(answer, float):
        return format(Decimal(repr(answer)), "f") if math.isfinite(answer) else ""
    return "" if answer is None or isinstance(answer, list | dict) else str(answer).strip()


def matches(answer: Any, reply: str) -> bool:
    text = answer_text(answer)
    if text and type(answer) in (int, float, Decimal):  # a table may well store 4 as 4.0
        return (value := maths.number(reply)) is not None and value == maths.number(text)
    if _RESPELT.fullmatch(text.upper()) and maths.number(reply) == Decimal(text):
        return True
    ours, theirs = (unicodedata.normalize("NFC", side).casefold().split() for side in (text, reply))
    return ours == theirs
