import json
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from covey.errors import UsageError
from covey.llm.tasks import tables

NAMES = ("prompt", "answer")
ROWS = [{"prompt": "Add 1, 2; then stop", "answer": "03"}, {"prompt": "Café?", "answer": "yes"}]
CSV = 'prompt,answer\n"Add 1, 2; then stop",03\nCafé?,yes\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(name, content=None):
    path = Path(name).absolute()
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return tables.read(str(path), "train", NAMES)


def cells(table):
    return [row.data for row in table.rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", CSV.replace("prompt,answer", " Prompt , ANSWER")),
        ("a.csv", "My questions, version 2\n\n" + CSV.replace("\n", "\n,\n\n")),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv", CSV.replace("Café", "prompt,answer\nCafé")),
        ("a.csv", 'prompt;answer\n"Add 1, 2; then stop";03\nCafé?;yes'),
        ("a.csv", "sep=:\nprompt:answer\nAdd 1, 2; then stop:03\nCafé?:yes"),
        ("a.csv", ',prompt,answer\n0,"Add 1, 2; then stop",03\n1,Café?,yes'),
        ("a.csv", CSV + "Total,3\n\n"),
        ("a.tsv", "prompt\tanswer\nAdd 1, 2; then stop\t03\nCafé?\tyes\n"),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("prompt", "Prompt ")),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
    ],
)
def test_files_give_the_same_rows_however_they_were_saved(name, content):
    assert cells(read(name, content)) == ROWS


def test_long_cells_and_line_separators_survive():
    text = "a\u2028b\x85" + "c" * 300_000
    assert cells(read("a.jsonl", json.dumps({"prompt": text}, ensure_ascii=False))) == [{"prompt": text}]
    assert cells(read("a.csv", f"prompt\n{text}")) == [{"prompt": text}]


def test_labels_name_the_line_on_which_a_row_starts():
    table = read("a.csv", 'Title\nprompt,answer\n"two\nlines",1\n\nlast,2\n')
    assert [row.label for row in table.rows] == ["line 3 of a.csv", "line 6 of a.csv"]
    assert read("a.jsonl", "\n" + JSONL).rows[0].label == "line 2 of a.jsonl"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", None, "Cannot read task.train.*No such file"),
        ("a.csv", "", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", CSV + "one, two,3\n", "line 4 of a.csv.*3 cells.*double quotes"),
        ("a.csv", CSV + "alone\n", "line 4 of a.csv.*1 cells"),
        ("a.csv", CSV + '"open,1\nnext,2\n', "line 4 of a.csv.*never closed"),
        ("a.csv", "prompt,answer,answer\na,b,c\n", 'line 1 of a.csv.*two columns are called "answer"'),
        ("a.csv", "Prompt,PROMPT\na,b\n", 'two columns are called "prompt"'),
        ("a.jsonl", JSONL + '{"a": 1, "a": 2}', 'line 3 of a.jsonl.*two columns are called "a"'),
        ("a.jsonl", JSONL + '{"prompt": ', "line 3 of a.jsonl.*not valid"),
        ("a.jsonl", JSONL + "3", "line 3 of a.jsonl.*not an object"),
        ("a.json", '[\n{"a": 1},\n]', "line [23] of a.json.*not valid"),
        ("a.csv", CSV.encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", "prompt\nhi".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.xlsx", b"PK", "CSV UTF-8"),
        ("a.parquet", CSV, "not a whole Parquet file"),
    ],
)
def test_a_bad_file_is_explained(name, content, message):
    with pytest.raises(UsageError, match=message):
        read(name, content)


def test_a_missing_column_names_those_that_exist():
    with pytest.raises(UsageError, match=r'no column "prompt", only "q", "a"\. Set it'):
        read("a.csv", "Title\nq;a\n1;2\n").require("prompt", "Set it.")


def test_parquet_keeps_types():
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "answer": 4}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert read("a.parquet").rows == [("row 1 of a.parquet", rows[0])]


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_BYTES"])
def test_too_much_is_refused(limit, monkeypatch):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    monkeypatch.setattr(tables, limit, 1)
    for name, content in [("a.csv", CSV), ("a.parquet", None)]:
        with pytest.raises(UsageError, match="over the limit"):
            read(name, content)


def test_a_folder_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    file = tmp_path / "data" / "train.jsonl"
    file.parent.mkdir()
    file.write_text(JSONL)
    table = read("data")
    assert (cells(table), table.files) == (ROWS, [file])
    with pytest.raises(UsageError, match=r'task\.test: Unknown split "test"'):
        tables.read(str(file.parent), "test", NAMES)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("me/sums", ("me/sums", None, "test")),
        ("me/sums:easy@dev", ("me/sums", "easy", "dev")),
        ("me/sums@train[:10]", ("me/sums", None, "train[:10]")),
    ],
)
def test_a_hub_name_has_a_config_and_a_split(source, expected, monkeypatch):
    def load(name, config, split):
        assert (name, config, split) == expected
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load)
    assert cells(tables.read(source, "test", NAMES)) == ROWS


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (ConnectionError("unreachable"), "Check the network"),
        (datasets.exceptions.DatasetNotFoundError("unknown"), "hub name"),
        (ValueError("Config name is missing"), "CONFIG"),
    ],
)
def test_a_hub_failure_is_explained(error, advice, monkeypatch):
    def load(*args, **kwargs):
        raise error

    monkeypatch.setattr(datasets, "load_dataset", load)
    with pytest.raises(UsageError, match=f'(?s)"me/sums" for task.train: {error}.*{advice}'):
        tables.read("me/sums", "train", NAMES)
