"""Files past a limit are refused without being loaded, which a cap on a child process's memory shows."""

import gzip
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from covey.errors import UsageError
from covey.llm.tasks import data_files
from covey.llm.tasks.data_files import limits
from covey.system import memory

NAMES = ("prompt", "answer")
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
from covey.errors import UsageError
from covey.llm.tasks import data_files
from covey.recipe import loading
for file in sys.argv[1:]:
    try:
        loading.read(file) if file.endswith(".toml") else data_files.read(file, "train", ("prompt", "answer"))
    except UsageError as error:
        print(error)
"""


def refusals(*names):
    files = [Path(name).absolute() for name in names]
    return subprocess.check_output([sys.executable, "-c", CAPPED, *files], text=True).splitlines()


def write(name, prompt, count):
    """`count` equal rows."""
    row = json.dumps({"prompt": prompt, "answer": "1"})
    if name.endswith(".parquet"):
        column = pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, count), [prompt])
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), name, store_schema=False)
    elif name.endswith(".xlsx"):
        book = openpyxl.Workbook()
        book.active.append(NAMES)
        book.save("header.xlsx")
        rows = f'<row><c t="inlineStr"><is><t>{prompt}</t></is></c></row>'.encode() * count
        with (
            zipfile.ZipFile("header.xlsx") as old,
            zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
        ):
            for part in old.namelist():
                new.writestr(part, old.read(part).replace(b"</sheetData>", rows + b"</sheetData>"))
    elif name.endswith(".json"):
        Path(name).write_text(f"[{','.join([row] * count)}]")
    else:
        text = "prompt,answer\n" + f"{prompt},1\n" * count if ".csv" in name else f"{row}\n" * count
        Path(name).write_bytes(gzip.compress(text.encode(), 1) if name.endswith(".gz") else text.encode())
    return name


def read(name, names=NAMES, others=()):
    return data_files.read(str(Path(name).absolute()), "train", names, others)


FORMATS = ["a.csv", "a.jsonl", "a.json", "a.jsonl.gz", "a.parquet", "a.xlsx"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_at_the_limits_is_read_and_one_past_them_is_refused(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    monkeypatch.setattr(limits, "MAX_CELL_CHARACTERS", 4)
    assert len(read(write(name, "Why?", 3)).rows) == 3
    with pytest.raises(UsageError, match="over the limit of 3 rows"):
        read(write(name, "Why?", 4))
    with pytest.raises(UsageError, match=r'(line|row) [12] of a.*"prompt" has 5 characters'):
        read(write(name, "What?", 1))
    assert read(name, ["answer"], ["prompt"]).rows[0].data["prompt"] == "What?"


@pytest.mark.parametrize("name", FORMATS)
def test_the_size_that_counts_is_the_unpacked_one(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 50_000)
    with pytest.raises(UsageError, match="GiB, unpacked"):
        read(write(name, "x" * 1000, 100))


@pytest.mark.parametrize("name", FORMATS[:-1])
def test_rows_that_cannot_fit_in_memory_are_refused(name, monkeypatch):
    monkeypatch.setattr(memory, "total", lambda: 10_000)
    with pytest.raises(UsageError, match="does not fit in memory"):
        read(write(name, "Why?", 100))


def test_small_files_that_would_take_gigabytes_are_refused_under_a_cap():
    Path("a.toml").write_text("a." * 100_000 + "a = 1")
    key, parquet, cell = refusals(
        "a.toml", write("a.parquet", "x" * 10**6, 5000), write("a.csv", "x" * 10**7, 1)
    )
    assert "limit is 32 levels" in key
    assert "limit of 2 GiB" in parquet
    assert "limit of 2,000,000" in cell


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_too_many_rows_and_too_long_a_row_are_refused_under_a_cap(name):
    rows, row = refusals(write(name, "Why?", 5_000_001), write(f"long-{name}", "x" * 10**8, 1))
    assert "5,000,000 rows" in rows or "1,048,576 rows" in rows
    assert "over the limit" in row
