"""Rewards that are given to a group of episodes at once: all the replies to one problem."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from covey.llm.model.chat import Chat
from covey.llm.rollout.episodes import Episode, task_failed
from covey.llm.rollout.guard import Guard, TaskFailed
from covey.llm.tasks.chance import seeded
from covey.llm.tasks.protocol import GradeGroup, Problem, Reply

_TRIAL_REPLIES = 64  # in which an evaluation looks for a reward that depends on the rest of its group

Parts = Mapping[str, float | None]
# For each of these problems, more episodes of the same model, which fill the rest of a group.
Sample = Callable[[Sequence[Problem]], list[list[Episode]]]


@dataclass(frozen=True)
class GroupGrader:
    grade: GradeGroup
    guard: Guard
    chat: Chat
    stop_on_error: bool

    def graded(self, problem: Problem, group: Sequence[Episode]) -> list[Episode]:
        """The same episodes with their whole rewards. Those that had failed take no part."""
        return self._graded(problem, group, needed=len(group))

    def evaluated(
        self, problems: Sequence[Problem], episodes: Sequence[Episode], sample: Sample, size: int
    ) -> list[Episode]:
        """Each problem's one episode, with the reward that it earns in a group of `size`.

        Alone, a reply would win every majority vote. Most rewards ignore the rest of the group, though, and
        sampling it is costly. So the first few problems show whether the others need theirs.
        """
        count = math.ceil(_TRIAL_REPLIES / size)
        done: list[Episode] = []
        relative = len(problems) <= count  # with no problem left over, there is nothing to find out
        for some in slice(count), slice(count, None):
            asked = problems[some]
            others = sample(asked) if asked and (relative or not done) else [[] for _ in asked]
            for problem, episode, rest in zip(asked, episodes[some], others, strict=True):
                group = [episode, *rest]
                together = self._graded(problem, group, needed=1)
                relative = relative or (bool(rest) and self._differs_alone(problem, group, together))
                done.append(together[0])
        return done

    def _graded(self, problem: Problem, group: Sequence[Episode], needed: int) -> list[Episode]:
        """Under task.on_error = "stop", a failure of any of the first `needed` episodes stops the run."""
        places = [place for place, episode in enumerate(group) if episode.pending is not None]
        done = [replace(episode, pending=None) for episode in group]

        def settle(places: list[int]) -> None:
            for place, parts in zip(places, self._call(problem, [group[i] for i in places]), strict=True):
                done[place].settle({**(group[place].pending or {}), **parts})

        def give_up(lost: list[int], failure: TaskFailed) -> None:
            if self.stop_on_error and min(lost) < needed:
                raise task_failed(problem, "", failure) from None

        try:
            settle(places)
        except TaskFailed as failure:
            if len(places) == 1 or max(places) < needed:
                give_up(places, failure)
            # One reply that breaks the function must not take the others' rewards with it.
            sound = []
            for place in places if len(places) > 1 else ():
                if self._alone(problem, group[place]) is None:
                    give_up([place], failure)
                else:
                    sound.append(place)
            try:
                settle(sound)
            except TaskFailed as again:
                give_up(sound, again)
        return done

    def _differs_alone(self, problem: Problem, group: Sequence[Episode], graded: Sequence[Episode]) -> bool:
        for before, after in zip(group, graded, strict=True):
            if before.pending is None:
                continue
            alone = replace(before, pending=None)
            if (parts := self._alone(problem, before)) is not None:
                alone.settle({**before.pending, **parts})
            if (alone.parts, alone.omitted) != (after.parts, after.omitted):
                return True
        return False

    def _alone(self, problem: Problem, episode: Episode) -> Parts | None:
        try:
            return self._call(problem, [episode])[0]
        except TaskFailed:
            return None

    def _call(self, problem: Problem, group: Sequence[Episode]) -> Sequence[Parts]:
        if not group:
            return []
        # From the tokens, which are all that a Ray worker sends of a reply.
        completions = [episode.turns[-1].completion for episode in group]
        replies = [Reply(self.chat.decode(one.content), one.tokens, one.truncated) for one in completions]
        with self.guard(episodes=len(group)), seeded(ascii([problem.label, replies])):
            return self.grade(problem.data, replies)
