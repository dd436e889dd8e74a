"""Judges whether a free-form reply to a `concision` question gives the right answer, and no other."""

import re
import unicodedata
from collections.abc import Collection
from fractions import Fraction

from covey.llm.graders import numerals
from covey.llm.graders.spelling import typed

# Words that frame an answer without being one.
_FILLERS = """a actually also always am an answer be believe called certainly city commonly considered correct
    course current d definitely difference easy equal equals final generally guess here hmm i is it its known
    ll located no of official often oh ok okay result s simply so sum sure that the therefore think this to
    total typically usually wait well will word would yes as antonym or maybe perhaps possibly probably
    alternatively could might being boxed but country nation has in republic text"""
# Words that make a phrase a description, where a list of guesses has none.
_LINKS = "are at because but by for from has have in is means on since the was where which while with"
_PLACES = """act africa america asia britain east europe great kingdom middle north oceania ontario south
    turkiye uk united"""
_COURTESIES = """anything bye cheers done enjoy explanation goodbye great help helps hope luck please question
    thank thanks you"""
_FRAME, _DESCRIBING = set(_FILLERS.split()), set(_LINKS.split())
_ABOUT_A_NAME = (_DESCRIBING - {"is", "but"}) | {"a", "the"}  # as in "It is on the Pacific"
_HARMLESS = set(_PLACES.split()) | set(_COURTESIES.split())

_SENTENCE_END = re.compile(r"(?<=[.!?])[*\"')]*\s|\n")
_LIST_MARKER = re.compile(r"(?<=\n)\d\. (?=[a-z*])|^1\. (?=[a-z*].*\n+2\. )")
_DOUBT = re.compile(r"\b(?:or|nor|not|never|wrong|incorrect)\b|n't")
_CONTRAST = re.compile(r"(?<=\w)[\"'*]*(?:,| and| \() ?not [\w ]+\)?[.!]?$")  # "Lima, not Cusco"
_SECOND_GUESS = re.compile(r"\W*(?:or|maybe|perhaps|possibly|alternatively)\b")
_ASIDE = re.compile(r",[^,]*, (?=is\b)|(?<=\bthe )\w+ (?=capital is\b)")  # also "the Peruvian capital"
_NAME = re.compile(r"(?<=[\w,] )[A-Z]\w+")  # with a capital letter inside a sentence
_PARTICLES = {"de", "del", "el", "es", "la"}  # of names such as Rio de Janeiro
_NUMBER = re.compile(rf"(?:(?<!\d)(?<!\d )-)?\b\d+(?:[.,]\d+)*(?: {numerals.SCALE}| and a half|[a-z]+)?")
_ONLY_NUMBERS = re.compile(r"[\d\s,;.?!]+")
_LONGEST_GUESS = 2  # words


def gives_number(reply: str, question: str, answer: str) -> bool:
    """The first sentence with a number of its own decides, unless a later one offers another number."""
    asked = {numerals.number(number) for number in _NUMBER.findall(question)}
    frame, right, answered = _FRAME | set(_words(question)), Fraction(answer), False
    for sentence in map(numerals.with_digits, _sentences(reply)):
        found = {numerals.number(number[:50]) for number in _NUMBER.findall(sentence)}
        if not _ONLY_NUMBERS.fullmatch(sentence):  # in a bare list, the question's numbers are guesses too
            found -= asked
        if not answered and found:
            if found != {right} or _DOUBT.search(sentence):
                return False
            answered = True
        elif found - {right}:
            stated = sentence.rpartition("=")[2] if _restates(sentence, asked) else sentence
            is_bare = all(word in frame or word.isdigit() for word in _words(stated))
            if _SECOND_GUESS.match(sentence) or (is_bare and not re.search(r"\d ?[-+*/=] ?\d", stated)):
                return False
    return answered


def _restates(sentence: str, asked: Collection[Fraction | None]) -> bool:
    """Whether the sentence is the question's own sum, with a result."""
    return {numerals.number(number[:50]) for number in _NUMBER.findall(sentence.rpartition("=")[0])} == asked


def gives_fact(reply: str, question: str, answers: Collection[str], others: Collection[str]) -> bool:
    """Whether the answer is the first new thing said, with no rival offered beside it or later.

    Each of `answers` is right. `others` answer other questions of the same kind. Both are in lower case.
    """
    asked = set(_words(question))
    frame = _FRAME | asked
    is_right = re.compile(rf"\b(?:{'|'.join(answers)})\b")
    names, capitalised = (set(_words(" ".join(re.findall(one, reply)))) for one in (_NAME, r"\b[A-Z]\w+"))
    answered = False
    for sentence in _sentences(reply):
        sentence = is_right.sub("_", _ASIDE.sub(" ", sentence.replace("_", " ")))  # "_" is the right answer
        said = _words(sentence)
        new = [word for word in said if word not in frame]
        rivals = [word for word in new if word != "_" and word not in _HARMLESS]
        on_topic = bool({"capital", "opposite", "answer", "_"} & set(said))
        only_names = names.intersection(rivals) and capitalised.issuperset(set(rivals) - _PARTICLES)
        if only_names and _ABOUT_A_NAME.isdisjoint(said):  # as in "Actually, it is Cusco"
            return False
        if not answered and new and on_topic:
            if new[0] != "_" or (rivals and _is_list(sentence.partition("_")[2], frame, others)):
                return False
            if _DOUBT.search(sentence) and (rivals or new.count("_") < 2):  # "small or little" is sure
                return False
            answered = True
        elif rivals and not set(new) & set(_COURTESIES.split()):
            names_other = " ".join(rivals[:2]) in others or rivals[0] in others
            is_fragment = not (frame | _DESCRIBING) & set(said) and not sentence.endswith(":")
            is_guess = len(rivals) <= _LONGEST_GUESS and "_" not in new
            if is_guess and (names_other or is_fragment or on_topic or _SECOND_GUESS.match(sentence)):
                return False
            if is_fragment and sum(word in others for word in rivals) > 1:
                return False
    return answered


def _is_list(rest: str, frame: Collection[str], others: Collection[str]) -> bool:
    """Whether what follows the answer in its sentence is more guesses, and not a description."""
    for index, item in enumerate(re.split(r"[,;/|&(]|\band\b| - ", rest)):
        said = _words(item)
        if _DESCRIBING & set(said) or said[:1] in (["a"], ["an"]):
            return False
        rivals = [word for word in said if word not in frame and word != "_" and word not in _HARMLESS]
        # One word straight after the answer may belong to it, as in "cold weather".
        if rivals and (rivals[0] in others or (len(rivals) <= _LONGEST_GUESS if index else len(rivals) > 1)):
            return True
    return False


def _sentences(reply: str) -> list[str]:
    """Split a reply into sentences in lower case and without accents, so that Reykjavík is Reykjavik."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", reply.casefold()))
    return [_CONTRAST.sub("", typed(one)) for one in _SENTENCE_END.split(_LIST_MARKER.sub("", plain))]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
