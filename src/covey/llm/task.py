"""A language task, open for work: its problems, the engine that plays them, and evaluation."""

import copy
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, TypeVar

import torch

from covey import usercode
from covey.errors import RunError, UsageError
from covey.llm import hardware, hub
from covey.llm.chat import Chat, as_messages, with_system
from covey.llm.engine import Engine, Limits, Members, check_prompt
from covey.llm.episodes import Episode, Player, Rules
from covey.llm.guard import Guard, TaskFailed
from covey.llm.kl import kl_to_base
from covey.llm.methods import LanguageMethod
from covey.llm.model import LanguageModel
from covey.llm.network import Network
from covey.llm.quantization import Format
from covey.llm.settings import LanguageModelSettings
from covey.llm.summary import summarise, transcript
from covey.llm.tasks.protocol import LanguageTaskSettings, Message, Problem
from covey.recipe.settings import Recipe
from covey.run.protocols import Evaluation

log = logging.getLogger(__name__)
T = TypeVar("T")

_ROWS = {"cpu": 256, "mps": 256, "cuda": 4096}  # without compute.chunk; more would save little
_MODEL_FILES = (".json", ".jinja", ".safetensors")
_TEMPLATE_TOKENS = 512  # more than a chat template adds to a prompt


class LanguageTask:
    def __init__(self, recipe: Recipe, directory: Path) -> None:
        assert isinstance(recipe.task, LanguageTaskSettings)  # the catalog pairs them
        self._recipe, self._settings = recipe, recipe.task
        self.max_tokens = recipe.task.max_tokens
        trains = recipe.budget.steps != 0
        self._method = recipe.method if trains and isinstance(recipe.method, LanguageMethod) else None
        self._needs = recipe.method.space_class().needs if isinstance(recipe.method, LanguageMethod) else None
        self._device = hardware.find_device(recipe.compute.device)
        self._guard, self._unhurried = Guard(directory, recipe.task.timeout), Guard(directory, None)
        known = set(usercode.imported_files())
        self._source = self._opened(self._settings.open)
        self._held_out = self._opened(
            lambda: self._source.problems.evaluation(recipe.eval.seed, recipe.eval.episodes)
        )
        if trains:
            self._opened(lambda: self._source.problems.training(recipe.seed, 0, 1))
        self.packages: tuple[str, ...] = (
            "numpy",
            "tokenizers",
            "torch",
            "transformers",
            *self._source.packages,
        )
        self.files = sorted({*self._source.files, *set(usercode.imported_files()) - known})
        self.versions = {"device": hardware.device_name(self._device)}
        self.inference_seconds = 0.0
        self.scored = False  # whether an evaluation has given any reward
        self._threads = torch.get_num_threads()
        torch.set_num_threads(recipe.compute.workers or self._threads)

    def first_model(self, start: LanguageModel | None) -> LanguageModel:
        """Load the model, after every check that can be made without its weights."""
        model = self._described(start)
        base = model.description
        outline, self._chat = (
            hub.outline(base.name, base.revision, base.dtype, base.quantize),
            model.load_chat(),
        )
        taken = outline.bytes() + sum(weight.nbytes for weight in model.weights.values())
        if method := self._method:
            taken = max(taken, outline.bytes() + resolve_name(method.trainer).bytes(method, outline))
            way_out = 'Use a smaller model, model.dtype = "bfloat16", fewer method.layers, or lora-es.'
            what = f"{method.name} on {base.name} in {base.quantize or base.dtype}"
            hardware.require(taken, self._device, what, way_out)
        if base.quantize:
            self.packages += ("torchao",)
        self._check_prompts(self._chat, outline)

        network = model.load_network(self._device)
        self.spare = hardware.spare(self._device, taken)
        limits = Limits(self._recipe.compute.chunk or _ROWS[self._device.type], self.spare)
        self.engine = Engine(network, self._chat.stops(network.module), limits)
        if base.revision:
            self.versions[base.name] = base.revision
        else:
            self.files += sorted(path for path in Path(base.name).iterdir() if path.suffix in _MODEL_FILES)
        return model

    def training(self, step: int, count: int) -> list[Problem]:
        try:
            with self._guard():
                return self._source.problems.training(self._recipe.seed, step, count)
        except TaskFailed as failure:
            raise RunError(f"The task failed to make a problem.\n{failure}") from None

    def play(
        self, members: Members, count: int, problems: Sequence[Problem], temperature: float, seed: str
    ) -> list[Episode]:
        """Each of `count` members on each problem, member by member, all with the same random numbers."""
        return self.within_memory(
            count * len(problems), lambda: self._play(members, count, problems, temperature, seed)
        )

    def evaluate(self, model: LanguageModel) -> Evaluation:
        settings = self._recipe.eval
        members = model.members(self.engine.network)
        episodes = self.play(members, 1, self._held_out, settings.temperature, f"evaluation {settings.seed}")
        whole = [episode for episode in episodes if not math.isnan(episode.reward)]
        metrics = summarise(episodes, by_turn=True)
        turns = [turn for episode in whole for turn in episode.turns]
        metrics["kl"] = (
            0.0 if model.is_base() else self.within_memory(len(turns), lambda: kl_to_base(self.engine, turns))
        )
        self.scored |= bool(whole)
        return Evaluation.of([episode.reward for episode in episodes], metrics, [*map(transcript, episodes)])

    def close(self) -> None:
        torch.set_num_threads(self._threads)

    def within_memory(self, rows: int, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except RuntimeError as error:
                if "out of memory" not in str(error):  # MPS has no class of its own for it
                    raise
            if not (rows := min(self.engine.limits.rows, rows) // 2):
                raise RunError(
                    "The device ran out of memory with one row in the batch. Lower task.max_tokens or "
                    "compute.chunk, or use a smaller model."
                )
            log.warning(f"The device ran out of memory, so the batch is cut to {rows} rows.")
            self.engine.limits.rows = rows

    def _opened(self, call: Callable[[], T]) -> T:
        try:
            with self._unhurried():
                return call()
        except TaskFailed as failure:
            raise UsageError(f"Cannot open the task {self._settings.name}.\n{failure}") from None

    def _described(self, start: LanguageModel | None) -> LanguageModel:
        settings = self._recipe.model
        assert isinstance(settings, LanguageModelSettings)
        model = start or LanguageModel.named(settings, self._device)
        if settings.init and settings.name and settings.name != model.description.name:
            raise UsageError(
                f'model.name = "{settings.name}", but the model to start from is built on '
                f"{model.description.name}. Leave model.name out, or set it to that."
            )
        changes = {"system": self._settings.system, "max_tokens": self._settings.max_tokens}
        changes |= {"dtype": settings.dtype} if settings.dtype != "auto" else {}
        changes |= settings.model_dump(include={"chat"}, exclude_unset=True)
        model = replace(model, description=model.description.model_copy(update=changes))
        form = self._format(settings.quantize, model.description.quantize)
        if form and self._needs == "codes" and model.adapter and not model.description.quantize:
            model = model.merged(model.load_network(torch.device("cpu")))  # so that it is rounded only once
        return model.converted(form)

    def _format(self, asked: Format | Literal["none"] | None, present: Format | None) -> Format | None:
        needs = self._needs if self._method else None  # any model can be scored
        if asked is None:
            if (needs, present) == ("codes", "int4"):
                raise UsageError(
                    'The model to start from is in int4. Set model.quantize = "int4" too: the defaults of '
                    "method.sigma and method.lr follow it."
                )
            return None if needs == "floats" else present or ("int8" if self._needs == "codes" else None)
        if needs and (needs == "floats") != (asked == "none"):
            others = 'quantized-es or a LoRA adapter, or model.quantize = "none"'
            raise UsageError(
                f'model.quantize = "{asked}", but {self._recipe.method.name} trains {needs} here. '
                f"Use {others if needs == 'floats' else 'int8 or int4, or full-es'}."
            )
        return None if asked == "none" else asked

    def _check_prompts(self, chat: Chat, outline: Network) -> None:
        shapes = set()
        for problem in [*self._held_out, *self._source.problems.listed()]:
            if (prompt := self._first_prompt(problem)) is None:
                continue
            messages = with_system(prompt, self._settings.system)
            roles = tuple(str(message["role"]) for message in messages)  # a template may refuse some
            # A token has a byte or more, so most prompts need no tokenising.
            most = len(str(messages).encode(errors="replace")) + _TEMPLATE_TOKENS
            if roles not in shapes or most >= outline.context:
                shapes.add(roles)
                check_prompt(chat.encode(messages, problem.label), outline, f"The prompt of {problem.label}")

    def _first_prompt(self, problem: Problem) -> list[Message] | None:
        try:
            with self._guard():
                return as_messages(next(self._source.play(copy.deepcopy(problem.data))))
        except TaskFailed:  # playing it will say so, as task.on_error asks
            return None

    def _play(
        self, members: Members, count: int, problems: Sequence[Problem], temperature: float, seed: str
    ) -> list[Episode]:
        @lru_cache(4096)  # members share prompts
        def encode(text: str, label: str) -> list[int]:
            return self._chat.encode(json.loads(text), label)

        rules = Rules(
            play=self._source.play,
            guard=self._guard,
            encode=lambda messages, label: encode(json.dumps(messages), label),
            decode=self._chat.decode,
            network=self.engine.network,
            system=self._settings.system,
            max_tokens=self._settings.max_tokens,
            temperature=temperature,
            stop_on_error=self._settings.on_error == "stop",
        )
        players = [
            Player(rules, problem, member, f"{seed} {index}")
            for member in range(count)
            for index, problem in enumerate(problems)
        ]
        requests = [request for player in players if (request := player.start())]
        started = time.perf_counter()
        self.engine.generate(members, requests)
        self.inference_seconds += time.perf_counter() - started - rules.seconds
        return [player.episode for player in players]
