"""From a row to the model's prompt, and from the model's tokens to what is graded."""

import csv
import json
from pathlib import Path

import pyarrow.parquet
import pytest

import tiny
from covey import UsageError
from covey.llm.engine.protocol import Completion

TEMPLATE = (
    "{% for name, x in [('t', tools), ('d', documents)] if x is not none %}"
    "{{ name }}{{ x | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m | tojson }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)


def model_with(folder, template=TEMPLATE, special=()):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens([*'{}[]":,\\#<>/_*'])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tiny.save(folder, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    return folder, tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(tmp_path_factory.mktemp("model"), special=["<think>", "</think>", "[TOOL_CALLS]"])


def written(rows, suffix=".jsonl"):
    path, columns = Path(f"rows{suffix}"), list(dict.fromkeys(key for row in rows for key in row))
    if suffix == ".parquet":
        table = pyarrow.table({key: [row.get(key) for row in rows] for key in columns})
        pyarrow.parquet.write_table(table, path)
    elif suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(
                {k: x if isinstance(x, str) else json.dumps(x) for k, x in r.items()} for r in rows
            )
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {"name": "dataset", "train": str(path), "test": str(path)}


def scripted(model, task, text="a", truncated=False, chat=None):
    """The prompts and the evaluation of a model that always says `text`."""
    folder, tokenizer = model
    opened, trainer = tiny.opened(tiny.recipe(folder, steps=0) | {"task": task}, {"model.chat": chat or {}})
    tokens = tokenizer.encode(text, add_special_tokens=False) + [tiny.END] * (not truncated)
    prompts = []

    def generate(members, requests, more):
        for request in requests:
            while request:
                prompts.append(list(request.prompt))
                request = request.on_complete(Completion(tokens, truncated=truncated))

    opened.engine.generate = generate
    return prompts, opened.evaluate(trainer.model())


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_rows_fields_reach_the_prompt_as_in_transformers(model, suffix):
    fields = [
        {"tools": [tool("add", a={"type": "number"})], "chat_template_kwargs": {"opening": "so"}},
        {"tools": [tool("find", city={"type": "string"})], "documents": [{"title": "a", "text": "b"}]},
        {"tools": [], "chat_template_kwargs": {"opening": None}},
        {},
    ]
    rows = [{"prompt": f"{n}?", "answer": "a", **own} for n, own in enumerate(fields)]
    prompts, _ = scripted(model, written(rows, suffix), chat={"opening": "well"})
    assert prompts == [
        model[1].apply_chat_template(
            [{"role": "user", "content": row["prompt"]}],
            tools=row.get("tools") or None,
            documents=row.get("documents"),
            opening="so" if row is rows[0] else "well",
            add_generation_prompt=True,
        )["input_ids"]
        for row in rows
    ]


def test_a_message_keeps_its_own_keys_and_gains_none_from_parquet(model):
    def asked(**arguments):
        call = {"role": "user", "content": "a", "extra": arguments}
        return [call, {"role": "tool", "content": json.dumps(arguments), "name": "add"}]

    rows = [{"prompt": prompt, "answer": "a"} for prompt in (asked(a=1), asked(b=2))]
    assert scripted(model, written(rows, ".parquet"))[0] == scripted(model, written(rows))[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [tool("add")]}, 'line 3 of rows.jsonl comes with "tools"'),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 'line 3 .* "enable_thinking"'),
        ({"tools": "[{'name': 'add'}]"}, 'line 3 of rows.jsonl, "tools" is not a list of JSON'),
        ({"chat_template_kwargs": [1]}, '"chat_template_kwargs" is not an object'),
        ({"prompt": "a" * 10_000}, "line 3 of rows.jsonl has 10,000 characters"),
    ],
)
def test_a_row_that_cannot_reach_the_model_whole_is_refused_at_the_start(llama, fields, message):
    rows = [{"prompt": f"{n}?", "answer": "a", "documents": "just a column"} for n in range(3)]
    task = written([*rows[:2], rows[2] | fields])
    with pytest.raises(UsageError, match=message):
        tiny.opened(tiny.recipe(llama, steps=0) | {"task": task})


@pytest.mark.parametrize(("reward", "draft"), [("math", r"\boxed{42}"), ("exact", "42")])
def test_a_draft_in_thinking_that_the_template_opened_earns_nothing(model, reward, draft):
    task = written([{"prompt": "q", "answer": "42"}]) | {"reward": reward}

    def earned(text, truncated, opening="<think>"):
        return scripted(model, task, text, truncated, {"opening": opening})[1].reward

    assert (earned(draft, True), earned(f"41</think>{draft}", False)) == (0, 1)
    assert (earned(f"<think>{draft}", True, ""), earned(draft, True, "")) == (0, 1)


def test_a_special_token_is_graded_recorded_and_shown_again(model):
    task = written([{"prompt": "q", "answer": "[TOOL_CALLS]"}])
    _, evaluation = scripted(model, task, "[TOOL_CALLS]")
    assert (evaluation.reward, evaluation.transcripts[0]["messages"][-1]["content"]) == (1, "[TOOL_CALLS]")
    prompts, _ = scripted(model, tiny.recipe(model[0], turns=2)["task"], "[TOOL_CALLS]")
    assert model[1].convert_tokens_to_ids("[TOOL_CALLS]") in prompts[1]
