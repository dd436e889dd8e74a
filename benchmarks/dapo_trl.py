"""DAPO against TRL's GRPOTrainer on SmolLM2-135M: the loss and gradient of one batch, then whole runs.

    .venv-peers/bin/python benchmarks/dapo_trl.py [loss|runs ...] [--steps N] [--seeds N]

Both sides get the same settings, problems and first adapter. TRL has no dynamic sampling, so that is off.
Covey scores both results, on the same held-out problems. The first step of a run is not timed.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import datasets
import numpy as np
import peft
import torch
import transformers
import trl
from speed import spread
from trl.rewards import get_soft_overlong_punishment

import covey
from covey.llm.tasks.protocol import Reply
from covey.llm.trainers import dapo_loss
from covey.llm.trainers.dapo import DapoTrainer
from covey.recipe import loading
from covey.recipe.validation import validate
from covey.run.assembly import open_task
from covey.run.provenance import cpu_name

# A whole number of tokens, as TRL needs.
SAME = {"method.dynamic_sampling": False, "method.overlong": 0.25}


def opened(overrides: dict) -> tuple:
    recipe = validate(loading.override(loading.read("concision-dapo"), SAME | overrides))
    task = open_task(recipe, Path.cwd())
    return recipe, task, DapoTrainer(recipe, task, task.first_model(None))


def peer(recipe, task, trainer, steps: int, out: Path, rollouts=None, **options) -> trl.GRPOTrainer:
    """Build TRL's trainer from our trainer's present adapter, on the problems of its first steps."""
    method, limit = recipe.method, recipe.task.max_tokens
    trainer.model().export(out / "start", merge=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.model.name)
    problems = [task.training(number, 1)[0].data for number in range(steps * method.prompts)]
    rows = [{"prompt": [{"role": "user", "content": x["question"]}], "problem": x} for x in problems]

    def reward(completions, completion_ids, problem, **_):
        rewards = []
        for completion, ids, one in zip(completions, completion_ids, problem, strict=True):
            next(play := recipe.task.play(one))
            try:
                play.send(Reply(completion[0]["content"], ids, ids[-1] != tokenizer.eos_token_id))
            except StopIteration as end:
                rewards.append(sum(end.value.values()))
        return rewards

    cache = round(method.overlong * limit)
    settings = {
        "per_device_train_batch_size": method.prompts * method.group,
        "num_generations": method.group,
        "max_completion_length": limit,
        "temperature": method.temperature,
        "learning_rate": method.lr,
        "epsilon": method.clip,
        "epsilon_high": method.clip_high,
        "beta": method.kl,
        "loss_type": "dapo" if method.loss == "token" else "grpo",
        "max_grad_norm": method.max_grad_norm,
        "max_steps": steps,
        "seed": recipe.seed,
    }
    plain = {"lr_scheduler_type": "constant", "shuffle_dataset": False, "use_bias_correction_kl": False}
    quick = {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "save_strategy": "no"}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
    return trl.GRPOTrainer(
        peft.PeftModel.from_pretrained(base, out / "start", is_trainable=True),
        reward_funcs=[reward, *[get_soft_overlong_punishment(limit, cache)] * bool(cache)],
        args=trl.GRPOConfig(out, **settings | plain | quick | quiet | options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        rollout_func=rollouts,
    )


def loss(overrides: dict, out: Path) -> None:
    """Compare our loss with TRL's after one update, when the ratios differ from 1 and some are clipped."""
    recipe, task, trainer = opened(overrides)
    groups = trainer.sample()
    turns = [episode.turns[0] for group in groups for episode in group]
    played = {"prompt_ids": [x.prompt for x in turns], "completion_ids": [x.completion.tokens for x in turns]}
    theirs = peer(recipe, task, trainer, 1, out, lambda *_: played | {"logprobs": None}, num_iterations=2)
    theirs.model.train()
    theirs.current_gradient_accumulation_steps = 1
    rows = [row for row in theirs.train_dataset for _ in range(recipe.method.group)]
    inputs = theirs._generate_and_score_completions(rows)

    trainer.apply(groups)
    batch = dapo_loss.samples(groups, recipe.method, recipe.task.max_tokens)
    gradient, terms = trainer._optimizer.gradient(batch, lambda: None)
    peft.set_peft_model_state_dict(theirs.model, trainer.model().adapter.tensors())
    (value := theirs._compute_loss(theirs.model, inputs)).backward()
    expected = {key.replace(".default", ""): x.grad for key, x in theirs.model.named_parameters()}
    ours = trainer._space.model_of(gradient).adapter.tensors()
    a, b = (torch.cat([side[key].ravel() for key in ours]) for side in (ours, expected))
    print(
        f"{overrides or 'dapo'}: loss {terms['loss']:.6f}, TRL {value.item():.6f}; the gradients differ by "
        f"{(a - b).norm() / b.norm():.1e} of their norm; {terms['clipped']:.1%} of tokens are clipped",
        flush=True,
    )


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        self.times.append(time.perf_counter())


def runs(steps: int, seeds: int, out: Path) -> None:
    ratios = []
    for seed in range(seeds):
        recipe, task, trainer = opened({"seed": seed})
        theirs, clocks = peer(recipe, task, trainer, steps, out), (Clock(), Clock())
        with closing(task):
            for _ in range(steps):
                trainer.step()
                clocks[0].on_step_end()
            ours = task.evaluate(trainer.model())
        theirs.add_callback(clocks[1])
        theirs.train()
        theirs.save_model(out / "trl")
        other = covey.evaluate("concision-dapo", {"model.name": str(out / "trl")})
        seconds = [statistics.fmean(np.diff(clock.times)) for clock in clocks]
        ratios.append(seconds[1] / seconds[0])
        for name, score, each in zip(("Covey", "TRL"), (ours, other), seconds, strict=True):
            print(
                f"seed {seed}, {name}: {score.reward:.3f} ± {score.stderr:.3f} after {steps} steps of "
                f"{each:.1f} s, {score.metrics['length']:.1f} tokens a reply",
                flush=True,
            )
    print(f"A step is {spread(ratios, '.2f')} times as fast as TRL's; target 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of loss and runs; by default both")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as out:
        if "loss" in options.names or not options.names:
            loss({}, Path(out))
            loss({"method.preset": "grpo", "method.overlong": 0, "method.temperature": 0.8}, Path(out))
        if "runs" in options.names or not options.names:
            runs(options.steps, options.seeds, Path(out))


if __name__ == "__main__":
    main()
