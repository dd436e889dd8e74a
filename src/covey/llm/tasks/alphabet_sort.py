"""Keeping a list sorted over several turns, which needs the earlier turns to be remembered."""

from collections.abc import Iterator
from random import Random
from statistics import fmean
from typing import Annotated, Literal, Self, TypedDict

from pydantic import Field, model_validator

from covey.llm.tasks.answers import answer_in, similarity, tagged
from covey.llm.tasks.generated import Generated
from covey.llm.tasks.protocol import MaxTokens, Play
from covey.recipe.settings import AnyCase, Real, Whole

_GIVEN_NAMES = """
    Aisha Alice Amir Anna Ben Boris Carlos Chloe Clara Daniel David Diego Elena Emma Eric Fatima Felix Frank
    George Grace Hannah Hugo Ian Irene Ivan James Julia Karen Kenji Laura Leo Lucy Maria Mark Mei Nadia Nina
    Noah Olga Omar Oscar Paul Peter Priya Rachel Ravi Rosa Sam Sara Sofia Tara Tom Uma Vera Victor Wendy
    William Yara Yusuf Zoe
"""
_SURNAMES = """
    Adams Ahmed Allen Baker Brown Chen Clark Cohen Costa Davis Diaz Edwards Evans Fischer Flores Garcia Green
    Gupta Hall Harris Huang Ito Jensen Johnson Jones Khan Kim Kumar Lee Lopez Miller Moore Murphy Nguyen
    Novak Okafor Olsen Park Patel Perez Quinn Reed Rossi Sato Silva Singh Smith Tanaka Taylor Turner Usman
    Vargas Walker Wang White Wilson Yang Young Zhang Ziegler
"""
_MAX_NAMES = 60  # the length of each list
_MARK = " // new name!"


class Names(TypedDict):
    by: str  # "first" or "last"
    turns: list[list[str]]


class AlphabetSort(Generated):
    """Keep a list of names in alphabetical order as each turn adds more."""

    max_tokens: MaxTokens = 384
    min_turns: Whole = Field(2, ge=1, le=20)
    """The fewest turns in an episode."""
    max_turns: Whole = Field(3, ge=1, le=20)
    """The most turns in an episode."""
    min_names: Whole = Field(1, ge=1, le=20)
    """The fewest names that a turn adds."""
    max_names: Whole = Field(5, ge=1, le=20)
    """The most names that a turn adds."""
    sort_by: Annotated[Literal["first", "last", "either"], AnyCase] = "either"
    """Sort by "first" name or "last" name. With "either", each problem picks one."""
    similarity_power: Real = Field(4.0, gt=0, le=100)
    """The power that similarity is raised to. A higher one pays less for a list that is nearly right."""
    power_per_turn: bool = True
    """Raise each turn's similarity to the power and then average. false averages first."""
    tags: bool = True
    """Ask for the list in tags, with new names marked. false grades the whole reply, with no marks."""

    @model_validator(mode="after")
    def _can_be_drawn(self) -> Self:
        self._check_order("min_turns", "max_turns")
        self._check_order("min_names", "max_names")
        longest = self.max_turns * self.max_names
        both = f"task.max_turns = {self.max_turns} and task.max_names = {self.max_names}"
        if longest == 1:
            raise ValueError(f"{both} leave nothing to sort. Raise either.")
        if longest > _MAX_NAMES:
            raise ValueError(f"{both} need up to {longest} names, and there are {_MAX_NAMES}. Lower either.")
        return self

    def problem(self, random: Random) -> Names:
        turns = random.randint(self.min_turns, self.max_turns)
        sizes = [random.randint(self.min_names, self.max_names) for _ in range(turns)]
        # No given name or surname comes twice, so there are no ties to break.
        given, surnames = (random.sample(names.split(), sum(sizes)) for names in (_GIVEN_NAMES, _SURNAMES))
        return {
            "by": random.choice(("first", "last")) if self.sort_by == "either" else self.sort_by,
            "turns": [[f"{given.pop()} {surnames.pop()}" for _ in range(size)] for size in sizes],
        }

    def play(self, problem: Names) -> Play:
        scores: list[float] = []
        for turn, (gold, tag) in enumerate(self._sorted_lists(problem)):
            reply = yield self._prompt(turn, problem["turns"][turn], problem["by"], tag)
            answer = answer_in(reply, tag if self.tags else None)
            scores.append(similarity(_tidied(answer), _tidied(gold)))
            reply.note(exact=min(scores) == 1, format=bool(answer))
        if self.power_per_turn:
            return {"similarity": fmean(score**self.similarity_power for score in scores)}
        return {"similarity": fmean(scores) ** self.similarity_power}

    def demonstrate(self, problem: Names) -> list[str]:
        return [
            tagged(f"\n{gold}\n", tag) if self.tags else gold for gold, tag in self._sorted_lists(problem)
        ]

    def _sorted_lists(self, problem: Names) -> Iterator[tuple[str, str]]:
        """Yield each turn's right list, and the tag that goes around it."""
        part = 0 if problem["by"] == "first" else 1
        names: list[str] = []
        for turn, new in enumerate(problem["turns"]):
            names = sorted(names + new, key=lambda name: name.split()[part])
            marked = new if turn and self.tags else []
            gold = "\n".join(name + _MARK if name in marked else name for name in names)
            yield gold, "combined_alphabetical_sorted" if turn else "alphabetical_sorted"

    def _prompt(self, turn: int, new: list[str], by: str, tag: str) -> str:
        if turn == 0:
            ask = f"Sort these names alphabetically by {by} name"
        else:
            ask = f"Add these names, and sort all the names so far by {by} name"
        if self.tags:
            how = f"Write one name a line, in <{tag}></{tag}> tags."
            how += f' Put "{_MARK}" after each name just added.' if turn else ""
        else:
            how = "Reply with only the names, one a line."
        return f"{ask}: {', '.join(new)}\n{how}"


def _tidied(text: str) -> str:
    return "\n".join(line.strip() for line in text.lower().splitlines() if line.strip())
