"""The `f1` reward: the overlap between the words of a reply and those of an answer.

It follows SQuAD (Rajpurkar et al. 2016, arXiv 1606.05250), and extends it to text that is not English.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from covey.llm.graders import exact
from covey.llm.graders.spelling import typed

_ARTICLES = ("a", "an", "the")
# Thai, Lao, Tibetan, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U000323af"
)
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")
# The first group is a decimal point or a minus sign. Without those, 3.5 would be 35 and -5 would be 5.
_SIGN = re.compile(r"((?<=\d)\.(?=\d)|(?<![^\s(])[-.](?=\d))|[^\w\s]|_")


def right_answers(cell: object) -> list[str]:
    """Return the answers in a cell, which holds one, a list, or a list under "text" as SQuAD's files do."""
    if isinstance(cell, dict):
        cell = cell.get("text")
    return [text for text in map(exact.answer_text, cell if isinstance(cell, list) else [cell]) if text]


def score(answers: Sequence[str], reply: str) -> float:
    """Return the harmonic mean of precision and recall, for the answer that gives the highest."""
    return max(
        2 * (Counter(wanted) & Counter(given)).total() / (len(wanted) + len(given))
        for wanted, given in _compared(answers, reply)
    )


def matches(answers: Sequence[str], reply: str) -> bool:
    """Whether the reply has the words of an answer in the same order, which SQuAD calls an exact match."""
    return any(wanted == given for wanted, given in _compared(answers, reply))


def _compared(answers: Sequence[str], reply: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield each answer's tokens with the reply's. Articles or signs count if an answer has nothing else."""
    for answer in answers:
        split = next((way for way in (_without_articles, _words, _characters) if way(answer)), list)
        yield split(answer), split(reply)


def _without_articles(text: str) -> list[str]:
    return [word for word in _words(text) if word not in _ARTICLES]


def _words(text: str) -> list[str]:
    return _WORD.findall(_SIGN.sub(_unless_punctuation, typed(text).casefold()))


def _characters(text: str) -> list[str]:
    return list(typed(text).replace(" ", ""))


def _unless_punctuation(sign: re.Match[str]) -> str:
    is_punctuation = sign[0] in string.punctuation or unicodedata.category(sign[0]).startswith("P")
    return sign[1] or ("" if is_punctuation else sign[0])
