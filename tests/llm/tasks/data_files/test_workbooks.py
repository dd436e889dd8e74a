import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from covey.errors import UsageError
from covey.llm.tasks import data_files
from covey.llm.tasks.data_files.number_formats import displayed

HEADER = ("prompt", "answer")
MOMENT = datetime.datetime(2024, 3, 1, 15, 4, 5)


def save(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")


def edit(old, new, part="xl/worksheets/sheet1.xml"):
    """Change the workbook's XML, to make what other programs write."""
    with zipfile.ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for name, xml in (parts | {part: parts[part].replace(old, new)}).items():
            archive.writestr(name, xml)


def read(split="train"):
    return data_files.read(str(Path("a.xlsx").absolute()), split, HEADER).rows


def answers(split="train"):
    return [row.data["answer"] for row in read(split)]


def test_the_table_is_found_below_a_title_and_among_notes():
    table = [
        ["My sums"],
        [],
        [None, "Prompt", "ANSWER "],
        [None, "  One?", 1],
        [],
        [None, "Two?_x000D_\n", True],
    ]
    save(notes=[["Made by", "me"]], data=table, hidden=[HEADER, ("Old?", 0)], empty=[])
    assert read() == [
        ('row 4 of sheet "data" of a.xlsx', {"prompt": "  One?", "answer": "1"}),
        ('row 6 of sheet "data" of a.xlsx', {"prompt": "Two?\n", "answer": "TRUE"}),
    ]


def test_no_sheet_is_chosen_on_a_guess():
    save(Test=[HEADER, ("Two?", 2)], Train=[HEADER, ("One?", 1)])
    assert (answers("train"), answers("test")) == (["1"], ["2"])
    save(train=[HEADER, ("One?", 1)], more=[HEADER, ("Two?", 2)])
    with pytest.raises(UsageError, match='several sheets: "train", "more"'):
        read()


def test_rows_past_the_recorded_size_of_the_sheet_are_read():
    save(data=[HEADER, ("One?", 1), ("Two?", 2)])
    edit('ref="A1:B3"', 'ref="A1:A2"')
    assert answers() == ["1", "2"]


def test_a_formula_gives_its_stored_result_or_is_refused():
    save(data=[(*HEADER, "note"), ("One?", 1, "=1/0"), ("Two?", "=1+1", "#N/A")])
    with pytest.raises(UsageError, match=r'row 3 of a\.xlsx, "answer" is a formula'):
        read()
    edit("<f>1+1</f><v></v>", "<f>1+1</f><v>0</v>")  # as XlsxWriter stores every formula
    with pytest.raises(UsageError, match="is a formula"):
        read()
    edit('fullCalcOnLoad="1"', "", "xl/workbook.xml")
    assert answers() == ["1", "0"]


def test_a_row_of_nothing_but_formulas_is_not_taken_for_an_empty_one():
    save(data=[HEADER, ("One?", 1), ("=A2", "=B2")])
    with pytest.raises(UsageError, match=r'row 3 of a\.xlsx, "prompt" is a formula'):
        read()


def test_cells_are_read_with_their_formats():
    book = openpyxl.Workbook()
    book.active.append(HEADER)
    for value, code in [(0.125, "0.0%"), (MOMENT, "mm-dd-yy"), (datetime.time(3, 30), "h:mm"), (7, "000")]:
        book.active.append(("What?", value))
        book.active.cell(book.active.max_row, 2).number_format = code
    book.save("a.xlsx")
    assert answers() == ["12.5%", "2024-03-01", "3:30", "007"]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (12.0, "General", "12"),
        (1200, "General", "1200"),
        (0, "General", "0"),
        (0.1 + 0.2, "General", "0.3"),
        (-3e-7, "General", "-0.0000003"),
        (3.2e-19, "General", "3.2E-19"),
        (5, "@", "5"),
        (5, 'General" kg"', "5 kg"),
        (0.5, "0.00", "0.50"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (1.5, "0.0##", "1.5"),
        (0.07, "0%", "7%"),
        (7, '0"%"', "7%"),
        (-1234567.891, "#,##0.00", "-1,234,567.89"),
        (1234567, '0.0,,"M"', "1.2M"),
        (3, '"$"#,##0.00_);("$"#,##0.00)', "$3.00"),
        (-4, "#,##0.00_);[Red](#,##0.00)", "(4.00)"),
        (-4, "0;[Red]0", "-4"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "0"),
        (9.5, "#,##0.00\\ [$€-407]", "9.50 €"),
        (5551234, "000\\-0000", "555-1234"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.0009999, "0.0E+00", "1.0E-03"),
        (12345, "##0.0E+0", "12.3E+3"),
        (1.5, "# ?/?", "1 1/2"),
        (1 / 3, "# ??/??", "1/3"),
        (0.5, "# ?/8", "4/8"),
        (MOMENT, "dd/mm/yyyy", "01/03/2024"),
        (MOMENT, "d-mmm-yy", "1-Mar-24"),
        (MOMENT, "[$-409]dddd\\, mmmm\\ d\\,\\ yyyy;@", "Friday, March 1, 2024"),
        (MOMENT, "yyyy-mm-dd h:mm:ss", "2024-03-01 15:04:05"),
        (MOMENT.time(), "h:mm AM/PM", "3:04 PM"),
        (datetime.time(0, 1, 2, 500_000), "mm:ss.0", "01:02.5"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_a_value_is_shown_as_its_format_says(value, code, shown):
    assert displayed(value, code) == shown
