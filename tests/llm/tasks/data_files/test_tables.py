import csv
import gzip
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.errors import UsageError
from covey.llm.tasks import data_files

NAMES = ("prompt", "answer")
ROWS = [{"prompt": "Add 1, 2; then stop", "answer": "03"}, {"prompt": "Café?", "answer": "yes"}]
CSV = 'prompt,answer\n"Add 1, 2; then stop",03\nCafé?,yes\n'
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(name, content=None):
    path = Path(name).absolute()
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return data_files.read(str(path), "train", NAMES)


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
        ("a.csv", CSV.replace("Café", "\ufeffPROMPT,Answer\nCafé")),
        ("a.csv", "Questions, second edition\n" + CSV),
        ("a.csv", "# Exported,today\nAuthor:,me\n" + CSV),
        ("a.csv", "Details,Values\n\n" + CSV),
        ("a.csv", 'prompt, answer\n"Add 1, 2; then stop", 03 \n Café? , "yes"'),
        ("a.csv", 'prompt,answer\n"Add 1, 2; then stop",03,\nCafé?,yes'),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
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
        ("a.json", '[{"a": 1} {"a": 2}]', "line 1 of a.json.*not valid"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "line 2 of a.json.*More follows"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2 of a.json.*not valid"),
        ("a.json", '[{"a": 1}, 2]', "row 2 of a.json.*not an object"),
        ("a.jsonl", '{"a": ' + "[" * 200 + "]" * 200 + "}", "line 1 of a.jsonl.*limit of 100 deep"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-10], "Cannot read.*ended"),
        ("a.xls", b"PK", "CSV UTF-8"),
        ("a.xlsx", b"PK", "not a whole Excel workbook"),
        ("a.csv", "Apple?,red\nprompt,answer\nSky?,blue\n", "line 1 of a.csv.*row above the header"),
        ("a.csv", "prompt,answer,note\nOne?,1,\nOne, two?,3,\n", "line 3 of a.csv.*4 cells"),
        ("a.csv", CSV + "answer,prompt\n4,Four?\n", "line 4 of a.csv.*second header"),
        ("a.csv", "prompt,answer\nhot,cold\nprompt,answer\nup,down\n", "line 3 of a.csv.*second header"),
        ("a.tsv", 'prompt\tanswer\n"One\t1\nTwo\t2\nInch"\t3\n', "line 2 of a.tsv.*joins 3 lines"),
        ("a.tsv", 'prompt\tanswer\nOne\t"1\n\nTwo\t2"\n', "line 2 of a.tsv.*joins 2 lines"),
        ("a.csv", CSV + '"One,1\nTwo,2\nA 12",3\n', "line 4 of a.csv.*joins 3 lines"),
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


def test_a_float32_keeps_its_short_spelling():
    table = pyarrow.table({"prompt": ["A tenth?"], "answer": pyarrow.array([0.1], "float32")})
    pyarrow.parquet.write_table(table, "a.parquet")
    assert cells(read("a.parquet")) == [{"prompt": "A tenth?", "answer": 0.1}]


def save(name, rows):
    """`rows` under the header prompt, answer, as the format's usual library writes them."""
    objects = [dict(zip(NAMES, row, strict=True)) for row in rows]
    if name.endswith("sv"):
        with open(name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="," if name.endswith("csv") else "\t").writerows([NAMES, *rows])
    elif name.endswith("xlsx"):
        book = openpyxl.Workbook()
        for row in [NAMES, *rows]:
            book.active.append(row)
        book.save(name)
    elif name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(objects), name)
    else:
        lines = "\n".join(map(json.dumps, objects))
        Path(name).write_text(lines if name.endswith("jsonl") else json.dumps(objects))
    return objects


SUMS = [("What is 1 + 1?", "2"), ("What is 2 + 3?", "5"), ("What is 4 + 4?", "8"), ("What is 5 + 5?", "10")]
LENGTHS = [("apple", "5"), ("fig", "3"), ("banana", "6"), ("cherries", "8")]
FORMATS = ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet", "a.xlsx"]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("rows", "place", "extra", "message"),
    [
        (SUMS, 4, ("Total", "25"), "summary"),
        (SUMS, 4, ("SUM:", "1,234"), "summary"),
        (SUMS, 4, ("Average", "6.25"), "summary"),
        (SUMS, 4, ("Average answer", "6.3"), "summary"),
        (SUMS, 4, ("Total (4 rows)", ""), "summary"),
        (SUMS, 2, ("Subtotal", "7"), "summary"),
        (LENGTHS, 4, ("Total", "22"), "summary"),
        ([("France", "Paris"), ("Peru", "Lima")], 2, ("Count", "2"), "summary"),
        (SUMS, 0, ("(text)", "[kg]"), "units"),
        (SUMS, 0, ("-", "apples"), "units"),
        (SUMS, 0, ("---", "---"), "units"),
        (SUMS, 0, ("Question", "mg/dL"), "units"),
        (SUMS, 4, ("Std. Dev.", "3.5"), "summary"),
        (SUMS, 2, ("What is 3 + 3?", "NA"), "missing value"),
        ([("Who?", "Me"), ("Where?", "Here")], 0, ("string", "string"), "units"),
        (SUMS, 1, ("What is 1 / 0?", "#DIV/0!"), "error value"),
        (SUMS, 3, ("#REF!", "3"), "error value"),
        ([("Who?", "Me")], 1, ("Where?", "#N/A"), "error value"),
    ],
)
def test_what_a_spreadsheet_leaves_behind_is_refused_with_its_line(name, rows, place, extra, message):
    save(name, [*rows[:place], extra, *rows[place:]])
    number = place + (2 if name.endswith(("sv", "xlsx")) else 1)
    with pytest.raises(UsageError, match=f"In (line|row) {number} of {name}.*{message}"):
        read(name)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "rows",
    [
        [*SUMS, ("Another word for sum?", "total")],
        [*SUMS, ("Sum the numbers 20 and 5", "25"), ("Total legs of a spider", "8")],
        [*SUMS, ("Total", "A French oil company")],
        [*LENGTHS, ("total", "5"), ("sum", "3"), ("prompt", "6"), ("mean", "4")],
        [("text", "texte"), ("cat", "chat"), ("sum", "somme"), ("total", "total")],
        [("(2+3)", "5"), *SUMS],
        [("km", "m"), ("kg", "g")],
        [*SUMS, ("What is the largest prime?", "n/a"), ("Its tag?", "#1")],
        [("Say hi", "hi"), *SUMS],
        [("1 2", "sum"), ("3", "max"), ("7", "not a sum"), ("10", "sum")],
        [("Where is Cuba?", "NA"), ("Where is Peru?", "SA"), ("Where is Chad?", "AF")],
        [("Hello, Ann\nHow are you?", "Well"), ("def f():\n\treturn 1", "1"), ('"Hi," I said', '5"')],
        [(f"Sort: {n},1\nAnswer:", "1") for n in range(5)],
        [("Tom has $1,000.\nHe spends $200. What is left?", "800"), *SUMS],
        [("max(3, 4)", "4"), *SUMS, ("sum([1, 2])", "3"), ("count('aa')", "2")],
        [("Average" if n == 5 else f"Film {n} was fine", str(n % 2)) for n in range(30)],
    ],
)
def test_honest_rows_are_read(name, rows):
    expected = save(name, rows)
    assert cells(read(name)) == expected


def test_the_ways_out_of_a_refusal_work():
    table = read("a.csv", 'prompt,answer\nWhich?,"#N/A "\n"a,b\n1,2","c"\nWhat does VLOOKUP give?,#N/A\n')
    assert [row["answer"] for row in cells(table)] == ["#N/A ", "c", "#N/A"]


def test_the_answer_may_be_the_first_column():
    assert cells(read("a.csv", "answer,prompt\n2,One and one?\ntotal,All of it?\n"))[1]["answer"] == "total"


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(*[st.text(' \t\n",;x1').map(lambda s: f"{s}q?{s}")] * 2), min_size=1, max_size=4))
def test_quoted_cells_are_read_as_they_were_written(rows):
    for name, separator in [("a.csv", ","), ("a.tsv", "\t")]:
        with open(name, "w", newline="") as file:
            csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([NAMES, *rows])
        assert [tuple(row.values()) for row in cells(read(name))] == rows


@pytest.mark.parametrize("chunk", [1, 2, 3, 7, 50])
def test_an_array_is_the_same_wherever_its_text_is_cut(chunk, monkeypatch):
    monkeypatch.setattr(data_files.text, "CHUNK", chunk)
    rows = [{"prompt": "é😀 \\ ] ," * n + "?", "answer": [1.5e-7, True, None, {"a": -12}]} for n in range(9)]
    assert cells(read("a.json", json.dumps(rows, indent=chunk % 2 or None) + "\n")) == rows


def test_a_folder_is_read_by_split(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    file = tmp_path / "data" / "train.jsonl"
    file.parent.mkdir()
    file.write_text(JSONL)
    table = read("data")
    assert (cells(table), table.files) == (ROWS, [file])
    with pytest.raises(UsageError, match=r'task\.test: Unknown split "test"'):
        data_files.read(str(file.parent), "test", NAMES)
    file.unlink()
    file.with_name("train.tsv").write_text('prompt\tanswer\n"One\t1\nInch"\t3\n')
    with pytest.raises(UsageError, match=r"line 2 of train\.tsv.*joins 2 lines"):
        read("data")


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
    assert cells(data_files.read(source, "test", NAMES)) == ROWS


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
        data_files.read("me/sums", "train", NAMES)
