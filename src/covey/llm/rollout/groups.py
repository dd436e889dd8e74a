"""Rewards that are given to a group of episodes at once: all the replies to one problem."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from covey.llm.model.chat import Chat
from covey.llm.rollout.episodes import Episode, task_failed
from covey.llm.rollout.guard import Guard, TaskFailed
from covey.llm.tasks.protocol import GradeGroup, Problem, Reply
from covey.llm.tasks.seeding import seeded

# The replies in which an evaluation looks for rewards that depend on the rest of the group.
_TRIAL_REPLIES = 64

Parts = Mapping[str, float | None]
# Plays more episodes of each problem with the same model, to fill the rest of its group.
Sample = Callable[[Sequence[Problem]], list[list[Episode]]]


@dataclass(frozen=True)
class GroupGrader:
    grade: GradeGroup
    guard: Guard
    chat: Chat
    stop_on_error: bool

    def graded(self, problem: Problem, group: Sequence[Episode]) -> list[Episode]:
        """Return the episodes with their complete rewards. Failed episodes are left out of the grading."""
        return self._graded(problem, group, needed=len(group))

    def evaluated(
        self, problems: Sequence[Problem], episodes: Sequence[Episode], sample: Sample, size: int
    ) -> list[Episode]:
        """Return each problem's episode with the reward that it earns in a group of `size`.

        A reply that was graded alone would win every majority vote. However, most rewards ignore the rest of
        the group, and sampling it is costly. So the first few problems decide whether the others need groups.
        """
        count = math.ceil(_TRIAL_REPLIES / size)
        done: list[Episode] = []
        relative = len(problems) <= count  # with no problems after the trial, there is nothing to find out
        for part in slice(count), slice(count, None):
            asked = problems[part]
            others = sample(asked) if asked and (relative or not done) else [[] for _ in asked]
            for problem, episode, rest in zip(asked, episodes[part], others, strict=True):
                group = [episode, *rest]
                together = self._graded(problem, group, needed=1)
                relative = relative or (bool(rest) and self._differs_alone(problem, group, together))
                done.append(together[0])
        return done

    def _graded(self, problem: Problem, group: Sequence[Episode], needed: int) -> list[Episode]:
        """Under task.on_error = "stop", a failure of any of the first `needed` episodes stops the run."""
        indices = [index for index, episode in enumerate(group) if episode.pending is not None]
        done = [replace(episode, pending=None) for episode in group]

        def grade_together(indices: list[int]) -> None:
            for index, parts in zip(indices, self._call(problem, [group[i] for i in indices]), strict=True):
                done[index].set_reward({**(group[index].pending or {}), **parts})

        def give_up(failed: list[int], failure: TaskFailed) -> None:
            if self.stop_on_error and min(failed) < needed:
                raise task_failed(problem, "", failure) from None

        try:
            grade_together(indices)
        except TaskFailed as failure:
            if len(indices) == 1 or max(indices) < needed:
                give_up(indices, failure)
            # One reply that breaks the reward function must not cost the other replies their rewards.
            gradable = []
            for index in indices if len(indices) > 1 else ():
                if self._alone(problem, group[index]) is None:
                    give_up([index], failure)
                else:
                    gradable.append(index)
            try:
                grade_together(gradable)
            except TaskFailed as again:
                give_up(gradable, again)
        return done

    def _differs_alone(self, problem: Problem, group: Sequence[Episode], graded: Sequence[Episode]) -> bool:
        for before, after in zip(group, graded, strict=True):
            if before.pending is None:
                continue
            alone = replace(before, pending=None)
            if (parts := self._alone(problem, before)) is not None:
                alone.set_reward({**before.pending, **parts})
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
        # Rebuild the replies from their completions, because a Ray worker sends no `Reply`.
        completions = [episode.turns[-1].completion for episode in group]
        replies = [Reply(one.decoded(self.chat), one.tokens, one.truncated) for one in completions]
        with self.guard(episodes=len(group)), seeded(ascii([problem.label, replies])):
            return self.grade(problem.data, replies)
