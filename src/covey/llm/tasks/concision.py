"""Concision (after arXiv 2509.24372): easy questions, to be answered correctly and briefly."""

from random import Random
from typing import Annotated, Any, Literal

from pydantic import Field

from covey.llm.graders.concision_judge import gives_fact, gives_number
from covey.llm.tasks.answers import answer_in
from covey.llm.tasks.generated import Generated
from covey.llm.tasks.protocol import MaxTokens, Play
from covey.recipe.settings import AnyCase, Real, Whole


def _pairs(text: str) -> dict[str, str]:
    return {left: right.replace("_", " ") for left, right in (pair.split(":") for pair in text.split())}


_CAPITALS = _pairs(
    """Argentina:Buenos_Aires Australia:Canberra Austria:Vienna Belgium:Brussels Bulgaria:Sofia
    Canada:Ottawa Chile:Santiago China:Beijing Croatia:Zagreb Cuba:Havana Denmark:Copenhagen Ecuador:Quito
    Egypt:Cairo England:London Estonia:Tallinn Ethiopia:Addis_Ababa Finland:Helsinki France:Paris
    Germany:Berlin Ghana:Accra Greece:Athens Hungary:Budapest Iceland:Reykjavik Iran:Tehran Iraq:Baghdad
    Ireland:Dublin Italy:Rome Jamaica:Kingston Japan:Tokyo Jordan:Amman Kenya:Nairobi Latvia:Riga
    Lebanon:Beirut Lithuania:Vilnius Morocco:Rabat Nepal:Kathmandu Nigeria:Abuja Norway:Oslo
    Pakistan:Islamabad Peru:Lima Poland:Warsaw Portugal:Lisbon Romania:Bucharest Russia:Moscow
    Scotland:Edinburgh Senegal:Dakar Serbia:Belgrade Slovakia:Bratislava Spain:Madrid Sweden:Stockholm
    Syria:Damascus Thailand:Bangkok Tunisia:Tunis Turkey:Ankara Uganda:Kampala Uruguay:Montevideo
    Venezuela:Caracas Vietnam:Hanoi Wales:Cardiff Zimbabwe:Harare"""
)
_OPPOSITES = _pairs(
    """alive:dead awake:asleep big:small black:white cheap:expensive clean:dirty day:night deep:shallow
    early:late east:west fast:slow female:male friend:enemy full:empty good:bad happy:sad heavy:light
    high:low hot:cold inside:outside internal:external king:queen long:short loose:tight love:hate
    maximum:minimum north:south odd:even positive:negative private:public push:pull rich:poor rough:smooth
    safe:dangerous soft:hard strong:weak summer:winter thick:thin top:bottom true:false up:down
    vertical:horizontal war:peace wet:dry wide:narrow win:lose young:old"""
)
_FACTS = {
    "capitals": ("What is the capital of {}?", _CAPITALS),
    "opposites": ("What is the opposite of {}?", _OPPOSITES),
}
_ANSWERS = {answer.casefold() for _, facts in _FACTS.values() for answer in facts.values()} | set(_OPPOSITES)
_SYNONYMS = _pairs(
    """asleep:sleeping bad:evil dangerous:unsafe dead:deceased dirty:unclean,filthy
    enemy:foe expensive:costly hard:firm,loud hate:hatred night:nighttime sad:unhappy
    small:little,tiny smooth:gentle tight:taut hanoi:ha_noi lisbon:lisboa rome:roma vienna:wien"""
)
_ALSO_RIGHT = {answer: words.split(",") for answer, words in _SYNONYMS.items()}

Kind = Annotated[Literal["sums", "differences", "capitals", "opposites"], AnyCase]


class Concision(Generated):
    """Answer easy questions correctly, in as few tokens as possible."""

    max_tokens: MaxTokens = 48
    kinds: tuple[Kind, ...] = Field(("sums", "differences", "capitals", "opposites"), min_length=1)
    """The questions to ask: "sums", "differences", "capitals" (of countries) and "opposites"."""
    max_number: Whole = Field(15, ge=5, le=10**12)
    """The largest number in a sum or a difference."""
    length_cost: Real = Field(0.8, ge=0, le=1)
    """The share of a right answer's reward that a reply of task.max_tokens loses."""
    length_only: bool = False
    """Reward only length: minus the difference in characters from the answer. Correctness is ignored."""

    def problem(self, random: Random) -> dict[str, str]:
        kind = random.choice(self.kinds)
        if kind in _FACTS:
            question, facts = _FACTS[kind]
            subject, answer = random.choice(list(facts.items()))
            return {"kind": kind, "question": question.format(subject), "answer": answer}
        # The operands have a fixed order, or a held-out sum could be a training sum reversed.
        b, a = sorted(random.sample(range(1, self.max_number + 1), 2))
        if kind == "sums":
            return {"kind": kind, "question": f"What is {a} + {b}?", "answer": str(a + b)}
        if a == 2 * b:  # repeating the question would answer it
            return self.problem(random)
        return {"kind": kind, "question": f"What is {a} - {b}?", "answer": str(a - b)}

    def play(self, problem: dict[str, Any]) -> Play:
        reply = yield problem["question"]
        right = float(_is_right(answer_in(reply, None), problem))
        reply.note(exact=right, format=bool(reply.strip()) and not reply.truncated)
        if self.length_only:
            return {"brevity": -abs(len(reply) - len(problem["answer"]))}
        return {
            "correct": right,
            "brevity": -right * self.length_cost * len(reply.token_ids) / self.max_tokens,
        }

    def demonstrate(self, problem: dict[str, str]) -> list[str]:
        return [problem["answer"]]


def _is_right(reply: str, problem: dict[str, str]) -> bool:
    question, answer = problem["question"], problem["answer"].casefold()
    if problem["kind"] not in _FACTS:
        return gives_number(reply, question, answer)
    return gives_fact(reply, question, [answer, *_ALSO_RIGHT.get(answer, [])], _ANSWERS)
