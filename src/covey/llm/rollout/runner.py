"""A language task at run time: its problems, the engine that plays them, and evaluation."""

import json
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, TypeVar

import loky
import torch

from covey import catalog, usercode
from covey.errors import RunError, UsageError
from covey.llm.engine.choice import open_engine
from covey.llm.engine.protocol import Engine, Limits, Members
from covey.llm.history import History
from covey.llm.language_model import LanguageModel
from covey.llm.model import hardware, hub
from covey.llm.model.chat import Encoded
from covey.llm.model.reply_rules import ReplyRules
from covey.llm.rebuilt_history import rebuild_history
from covey.llm.rollout import prompt_checks, toolbox, vllm_setup
from covey.llm.rollout.demonstrations import Demonstrations
from covey.llm.rollout.episodes import Episode, EpisodeRunner, Rollout, next_requests
from covey.llm.rollout.groups import GroupGrader
from covey.llm.rollout.guard import Guard, TaskFailed
from covey.llm.rollout.initial_model import model_for
from covey.llm.rollout.kl import kl_to_base
from covey.llm.rollout.metrics import summarise, transcript
from covey.llm.rollout.tool_loop import ToolLoop
from covey.llm.rollout.variety import pass_and_majority
from covey.llm.search.adapter_shape import AdapterShape
from covey.llm.settings.dapo import Dapo, Joint
from covey.llm.settings.es import Adapted, LanguageEs, LanguageMethod
from covey.llm.settings.sft import Sft
from covey.llm.tasks.protocol import LanguageTaskSettings, Problem, TrainerState
from covey.recipe.settings import Recipe
from covey.reference import Reference
from covey.run.folder import RunFolder
from covey.run.protocols import Evaluation
from covey.system import memory, timing

log = logging.getLogger(__name__)
T = TypeVar("T")

# The default compute.chunk; larger batches would save little time.
_ROWS = {"cpu": 256, "mps": 256, "cuda": 4096}
_LARGEST_GROUP = 16  # in an evaluation; an ES population may be far larger


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0


class LanguageTask:
    # `first_model` sets these three.
    engine: Engine
    _rules: ReplyRules
    spare: int  # bytes for a batch, which a trainer may divide between its members and the engine

    def __init__(self, recipe: Recipe, directory: Path) -> None:
        assert isinstance(recipe.task, LanguageTaskSettings)  # the catalog pairs them
        self._recipe, self._settings = recipe, recipe.task
        self.max_tokens = recipe.task.max_tokens
        trains = recipe.budget.steps != 0
        self._method = recipe.method if trains and isinstance(recipe.method, LanguageMethod) else None
        if recipe.compute.engine == "vllm":
            vllm_setup.check_settings(recipe.task, self._method)
            catalog.require('compute.engine = "vllm" needs', "vllm", "vllm")
        self._device = hardware.find_device(recipe.compute.device)
        self.guard, self._untimed_guard = Guard(directory, recipe.task.timeout), Guard(directory, None)
        known = set(usercode.imported_files())
        with ExitStack() as stack, usercode.once():
            self.source = self._while_opening(self._settings.open)
            stack.callback(self.source.close)
            tools = self._while_opening(partial(toolbox.load, recipe.task.tools or ()))
            loop = ToolLoop(self.source.play, tools, recipe.task.tool_turns, self.guard)
            references = filter(None, map(Reference.parse, recipe.task.tools or ()))
            files = [*self.source.files, *(file for one in references for file in one.files)]
            may_draw = self.source.may_draw or bool(tools)
            self.source = replace(self.source, play=loop, files=files, may_draw=may_draw)
            self._problems = self.source.problems
            self._held_out = self._while_opening(
                lambda: self._problems.evaluation(recipe.eval.seed, recipe.eval.episodes)
            )
            if trains:
                self._while_opening(lambda: self._problems.training(recipe.seed, 0, 1))
            self._resources = stack.pop_all()
        self.supervisors: Sequence[str] = ()
        self.packages: tuple[str, ...] = (
            "numpy",
            "tokenizers",
            "torch",
            "transformers",
            *self.source.packages,
        )
        earlier = (path for file in self.source.files for path in usercode.imported_with(str(file)))
        self.files = sorted({*self.source.files, *earlier, *set(usercode.imported_files()) - known})
        self.versions = hardware.describe(self._device)
        self.inference_seconds = 0.0
        self.run_step: int | None = None  # set by a method whose parts each count only their own steps
        self.scored = False  # whether an evaluation has given any reward
        self._resources.callback(torch.set_num_threads, torch.get_num_threads())
        # PyTorch counts the machine's cores, and loky also heeds a container's quota.
        torch.set_num_threads(recipe.compute.workers or min(torch.get_num_threads(), loky.cpu_count()))

    @staticmethod
    def gpu_dtype() -> str:
        """Return what model.dtype = "auto" means on this machine's GPU."""
        return hardware.find_dtype("auto", hardware.find_device("cuda"))

    def first_model(self, start: LanguageModel | None) -> LanguageModel:
        """Load the model, after every check that can be made without its weights."""
        model = model_for(self._recipe, start, self._device)
        model = replace(model, history=self._while_opening(partial(self._hold_out, model.history)))
        base = model.description
        outline = hub.outline(base.name, base.revision, base.dtype, base.quantize)
        self.chat = model.load_chat()
        taken = outline.bytes() + sum(weight.nbytes for weight in model.weights.values())
        if method := self._method:
            if isinstance(method, Adapted) and method.has_adapter and model.adapter:
                method = AdapterShape.chosen(method, outline, model.adapter).as_settings(method, outline)
            taken = max(taken, outline.bytes() + resolve_name(method.trainer).bytes(method, outline))
            way_out = 'Use a smaller model, model.dtype = "bfloat16", fewer method.layers, or lora-es.'
            what = f"{method.name} on {base.name} in {base.quantize or base.dtype}"
            hardware.require(taken, self._device, what, way_out)
        if base.quantize:
            self.packages += ("torchao",)
        hub.read_generation_config(outline, base.name, base.revision)
        self._rules = ReplyRules(self.chat, outline, base.choices, base.stop)
        problems = [*self._held_out, *self._problems.listed()]
        contexts = prompt_checks.first_contexts(self.source, problems, self.guard, self._settings.system)
        prompt_checks.check(contexts, self.chat, outline, self._rules)
        if isinstance(self._method, Sft):
            demonstrations = Demonstrations(self._settings, self.source, self.guard, self.chat, outline)
            demonstrations.check(self._problems, partial(self.training, 0))

        rows = self._recipe.compute.chunk or _ROWS[self._device.type]
        if self._recipe.compute.engine == "vllm":
            engine = vllm_setup.start(self._recipe, model, self.chat, self._device, rows, taken)
            self.engine = self._resources.enter_context(closing(engine))
            self.packages += ("vllm",)
        else:
            network = model.load_network(self._device)
            limits = Limits(rows, hardware.spare(self._device, taken))
            self.engine = open_engine(network, self.chat.stops(network.module), limits)
            self.versions |= {"engine": "packed" if network.structure.packs else "padded"}
        self.spare = self.engine.limits.memory
        self.versions |= {base.name: base.revision} if base.revision else {}
        self.files += model.base_files()
        self.files += [Path(x)] if (x := getattr(self._recipe.model, "template", None)) else []
        return model

    def training(self, step: int, count: int) -> list[Problem]:
        try:
            with self.guard():
                return self._problems.training(self._recipe.seed, step, count)
        except TaskFailed as failure:
            raise RunError(f"The task failed to make a problem.\n{failure}") from None

    @timing.part("generation")
    def play(
        self,
        members: Members,
        count: int,
        problems: Sequence[Problem],
        sampling: Sampling,
        seed: str,
        early_stop: bool = False,
    ) -> list[Episode]:
        """Play each of `count` members on each problem, and return the episodes member by member.

        All members get the same random numbers. The rewards are complete only after each problem's episodes
        have gone through `graded` together.
        """
        return self.within_memory(
            count * len(problems), lambda: self._play(members, count, problems, sampling, seed, early_stop)
        )

    def graded(
        self, problems: Sequence[Problem], groups: Sequence[Sequence[Episode]], step: int
    ) -> list[list[Episode]]:
        """Add the group rewards to all of a step's episodes of each problem. `step` steps are done."""
        state = TrainerState(step if self.run_step is None else self.run_step, self._recipe.budget.steps)
        if (grader := self._group_grader(state)) is None:
            return [list(group) for group in groups]
        with timing.part("grading"):
            return grader.graded(problems, groups)

    def evaluate(self, model: LanguageModel) -> Evaluation:
        return self.merge_evaluations(self.evaluate_shard(model, range(len(self._held_out))))

    def partition(self, workers: int) -> list[range]:
        """Return one shard, because one large batch is fastest and others would round differently."""
        return [range(len(self._held_out))]

    def evaluate_shard(self, model: LanguageModel, problems: range) -> Evaluation:
        settings, members = self._recipe.eval, model.members(self.engine.network)
        held_out = self._held_out[problems.start : problems.stop]
        sampling = Sampling(settings.temperature, settings.top_p)
        episodes = self.play(members, 1, held_out, sampling, f"evaluation {settings.seed}")
        if grader := self._group_grader(TrainerState()):
            size = self._group_size()
            episodes = grader.evaluated(
                held_out, episodes, partial(self._sample_groups, members, size - 1), size
            )
        metrics = summarise(episodes, by_turn=True)
        turns = [turn for episode in episodes if not math.isnan(episode.reward) for turn in episode.turns]
        kl = partial(kl_to_base, self.engine, members, turns)
        metrics["kl"] = 0.0 if model.is_base() else self.within_memory(len(turns), kl)
        if settings.replies > 1:
            groups = self._sample_groups(members, settings.replies, held_out)
            metrics |= pass_and_majority(
                grader.graded(held_out, groups) if grader else groups, self.source.graded_by_exact
            )
        return Evaluation.of([episode.reward for episode in episodes], metrics, [*map(transcript, episodes)])

    def merge_evaluations(self, *shards: Evaluation) -> Evaluation:
        (evaluation,) = shards
        self.scored |= evaluation.reward is not None
        return evaluation

    def close(self) -> None:
        self._resources.close()

    def within_memory(self, rows: int, work: Callable[[], T]) -> T:
        """Run `work`, which has `rows` sequences. If memory runs out, halve the batch for good and retry."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if not memory.ran_out(error):  # only CUDA has an exception class for this
                    raise
            if not (rows := min(self.engine.limits.rows, rows) // 2):
                raise RunError(
                    "The device ran out of memory with one row in the batch. Lower task.max_tokens or "
                    "compute.chunk, or use a smaller model."
                )
            log.warning(f"The device ran out of memory, so the batch is cut to {rows} rows.")
            self.engine.limits.rows = rows

    def _hold_out(self, past: History | RunFolder) -> History:
        """Choose the held-out problems for a model with this past, and return the model's new history."""
        settings, trains = self._recipe.eval, self._recipe.budget.steps != 0
        history = (
            past if isinstance(past, History) else rebuild_history(past, self._settings, self.source.problems)
        )
        self._problems = history.split(self.source.problems)
        if trains:  # twins of this run's training rows are excluded, like those of earlier runs
            history = history.with_trained(self._problems)
        self._held_out = history.held_out(self._problems, settings, trains)
        return history.with_evaluated(self._problems, self._held_out, settings.seed) if trains else history

    def _group_grader(self, state: TrainerState) -> GroupGrader | None:
        if (grade := self.source.grade_group) is None:
            return None
        return GroupGrader(grade, self.guard, self.chat, self._settings.on_error == "stop", state)

    def _group_size(self) -> int:
        """Return the group size for evaluation. It follows training, since a reward may rely on the size."""
        method = self._recipe.method
        method = method.learner if isinstance(method, Joint) else method
        if isinstance(method, Dapo):
            return method.group
        return min(method.population, _LARGEST_GROUP) if isinstance(method, LanguageEs) else _LARGEST_GROUP

    def _sample_groups(
        self, members: Members, count: int, problems: Sequence[Problem]
    ) -> list[list[Episode]]:
        """Play `count` more episodes of each problem. They are sampled, since greedy ones would be equal."""
        settings = self._recipe.eval
        seed = f"evaluation group {settings.seed}"
        played = self.play(
            members, 1, [*problems] * count, Sampling(settings.temperature or 1.0, settings.top_p), seed
        )
        return [played[number :: len(problems)] for number in range(len(problems))]

    def _while_opening(self, call: Callable[[], T]) -> T:
        try:
            with self._untimed_guard():
                return call()
        except TaskFailed as failure:
            raise UsageError(f"Cannot open the task {self._settings.name}.\n{failure}") from None

    def _play(
        self,
        members: Members,
        count: int,
        problems: Sequence[Problem],
        sampling: Sampling,
        seed: str,
        early_stop: bool,
    ) -> list[Episode]:
        @lru_cache(4096)  # members share prompts
        def encode(text: str, label: str) -> Encoded:
            messages, arguments = json.loads(text)
            return self.chat.prompt(messages, label, arguments)

        rollout = Rollout(
            play=self.source.play,
            guard=self.guard,
            encode=lambda messages, label, arguments: encode(json.dumps([messages, arguments]), label),
            chat=self.chat,
            network=self.engine.network,
            system=self._settings.system,
            max_tokens=self._settings.max_tokens,
            rules=self._rules,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop_on_error=self._settings.on_error == "stop",
            grouped=self.source.grade_group is not None,
            may_draw=self.source.may_draw,
            hopeless=self.source.hopeless if early_stop else None,
            openings=members.openings,
        )
        runners = [
            EpisodeRunner(rollout, problem, member, f"{seed} {index}")
            for member in range(count)
            for index, problem in enumerate(problems)
        ]
        started = time.perf_counter()
        refill = partial(next_requests, rollout, deque(runners), self.source.background or len(runners))
        # A background episode runs outside the guard, so the directory and stdout are also set here.
        with self.guard.surroundings():
            self.engine.generate(members, refill(), refill)
        self.inference_seconds += time.perf_counter() - started - rollout.seconds
        return [runner.episode for runner in runners]
