"""Detects what a spreadsheet leaves among the rows: repeated headers, units, totals and error values.

None of these should be trained on, but each could also be a real row. So a suspicious row is refused with its
line number, and the only row that is ever dropped is an exact copy of the header.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from covey.errors import UsageError, printable
from covey.llm.graders import units
from covey.llm.tasks.data_files.columns import folded
from covey.llm.tasks.protocol import Problem

_SHORT = 60  # characters; a longer cell is no label, unit or error value
_SAMPLE = 200  # rows that show what a column usually holds
_USUAL = 10  # a value that this many of those rows hold is a class or a rating
_FOOT = 6  # rows at the end in which a summary is tested against the numbers above it

_ERROR = re.compile(
    r"#(N/[ADB]|NV|\u041d/\u0414|GETTING_DATA|#{4,}|¿?(NAME|NOM|NOME|NOMBRE|NAAM|ИМЯ)\?|¡?(DIV/0|ДЕЛ/0|VALUE|REF|NUM"
    r"|NULL|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|PYTHON|ERROR|WERT|BEZUG|ZAHL|VALEUR|VALORE?|NOMBRE"
    r"|RIF|ЗНАЧ|ССЫЛКА)!)|Err:[57]\d\d"
)
_MISSING = ("NA", "<NA>", "NaN", "nan", "NULL", "\\N", "#n/a")  # as R, pandas and databases write no value
_ABOUT_SPREADSHEETS = re.compile(
    r"\b(excel|spreadsheets?|google sheets|libreoffice|[vhx]lookup)\b|=[A-Z]+\(|=\w+/0", re.IGNORECASE
)
_STATISTIC = (
    r"(grand |sub-? ?|overall )?(totals?|sums?|averages?|avg|mean|median|count|min|max|minimum|maximum"
    r"|overall|summary|variance|std?\.? ?dev|std|standard deviation|Σ|∑|summe|gesamt(summe|ergebnis)?"
    r"|mittelwert|durchschnitt|somme|moyenne|suma|soma|promedio|totale|totaal"
    r"|итого|всего|合计|合計|总计|平均)"
)
_REMARK = r"\((n ?= ?\d+|\d+ [^\W\d]+|[^\d,'\"(\[]*)\)"  # (n=8) or (kg), but not the arguments of max(3, 4)
_LABEL = re.compile(rf"[\s*]*{_STATISTIC}( ?{_REMARK})?[\s*:.=]*", re.IGNORECASE)
_LONGER_LABEL = re.compile(rf"([^\W\d]+ ){{0,2}}{_STATISTIC}( [^\W\d]+){{0,3}}:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\u2212(]?[$€£¥]?(\d[\d,.\s]*(?:[eE][-+]?\d+)?)\)?\s?(%|[$€£¥]|[^\W\d]{1,10})?")
_NOTHING = re.compile(r"[-\u2013\u2014=_:\s]*|n/?a|=\w+\(.*\)", re.IGNORECASE)
_UNIT = re.compile(
    r"[-\u2013\u2014=_:\s]*|[(\[<]([^\W\d][\w /%°^.]*|[-%$€£°]\w?)[)\]>]|units?:?|n/?a|none|[%$€£#]|°[cf]"
    r"|(free )?text|str|string|words?|number|numeric|int|integer|int64|float|float64|object|bool|boolean"
    r"|label|category|date|count|points?|usd|eur|gbp|[kcm]?m[23²³]?|[km]?g|m?s|min|h|m?l|k?m/[sh]",
    re.IGNORECASE,
)
_FEW_WORDS = re.compile(r"[^\W\d]+( [^\W\d]+)?")


def checked(rows: list[Problem], used: Sequence[str]) -> list[Problem]:
    """Return `rows` without repeated headers. `used` are the columns that the task reads, prompts first."""
    if not (rows and used):
        return rows
    sample = rows[:_SAMPLE]

    @cache
    def holds_words(column: str) -> bool:
        """Whether the column is a list of single words, among which "total" or "prompt" is just one more."""
        return _mostly(sample, column, lambda cell: cell.replace("_", "").isalpha())

    @cache
    def holds_numbers(column: str) -> bool:
        cells = [cell for row in sample if (cell := _text(row.data.get(column))) not in _MISSING]
        return len(cells) > 2 and all(map(_NUMBER.fullmatch, cells))

    names = set(map(folded, used))
    first_letters = {name[:1] for name in names} | {name[:1].upper() for name in names} | set('\ufeff" ')
    kept = []
    for index, row in enumerate(rows):
        is_header = False
        for column, cell in row.data.items():
            if not isinstance(cell, str) or len(cell) > _SHORT:
                continue
            if _ERROR.fullmatch(cell) and column in used:
                _refuse_error(row, column)
            elif cell in _MISSING and column in used and holds_numbers(column):
                raise _no_value(row, column, "a missing value among numbers")
            elif (match := _LABEL.fullmatch(cell)) or index >= len(rows) - _FOOT:
                # Outside the prompts, "sum" may well be an answer or a category.
                plain = bool(match) and column == used[0] and not holds_words(column)
                _refuse_summary(rows, index, column, used, plain)
            if column == used[0] and cell[:1] in first_letters and folded(cell) in names:
                is_header = _repeats_header(row, used, all(map(holds_words, used)))
        if not is_header:
            kept.append(row)
    _refuse_units(kept[:_SAMPLE], used)
    return kept


def _text(cell: Any) -> str:
    """Return a cell as short text. A list of messages or a long text becomes "?", which matches nothing."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    text = "?" if isinstance(cell, list | dict | bytes) else str(cell)
    return text.strip() if len(text) <= _SHORT else "?"


def _mostly(rows: list[Problem], column: str, test: Callable[[str], object]) -> bool:
    return 2 * sum(bool(test(_text(row.data.get(column)))) for row in rows) > len(rows)


def _shown(row: Problem, used: Sequence[str]) -> str:
    return printable(", ".join(f'"{_text(row.data.get(column))}"' for column in used))


def _refuse_error(row: Problem, column: str) -> None:
    if not any(_ABOUT_SPREADSHEETS.search(str(cell)) for cell in row.data.values()):
        raise _no_value(row, column, "a spreadsheet's error value")


def _no_value(row: Problem, column: str, what: str) -> UsageError:
    return UsageError(
        f'In {row.label}, "{printable(column)}" is {row.data[column]}, {what}. Correct it, or delete the '
        f'row. If that text is meant, write it as "{row.data[column]} ", in quotes and with a space after it.'
    )


def _repeats_header(row: Problem, used: Sequence[str], among_words: bool) -> bool:
    """Whether the row is a copy of the header, as files that were joined have. Refuses a doubtful one."""
    cells = {column: folded(_text(cell)) for column, cell in row.data.items()}
    same = all(cell == folded(column) for column, cell in cells.items())
    if same and len(cells) > 1 and not among_words:
        return True
    named = set(map(folded, used)) <= set(cells.values()) and len(used) > 1
    if named or (same and not among_words):
        raise UsageError(
            f"In {row.label}, the row ({_shown(row, used)}) looks like a second header. Delete it, and check "
            "that the columns below it are in the same order. If it is a problem, reword it."
        )
    return False


def _refuse_summary(rows: list[Problem], index: int, column: str, used: Sequence[str], plain: bool) -> None:
    """Refuse a row with a label such as "Total" in `column`, and only figures beside it.

    Unless the label is `plain`, it could well be a prompt, so the figures must bear the suspicion out.
    """
    row = rows[index]
    label = row.data[column]
    others = [other for other in used if other != column] or [other for other in row.data if other != column]
    beside = {other: _text(row.data.get(other)) for other in others}
    figures = {other: cell for other, cell in beside.items() if not _NOTHING.fullmatch(cell)}
    if not all(map(_NUMBER.fullmatch, figures.values())):
        return
    at_foot = index >= len(rows) - _FOOT
    # In the body of a long file, "Average" with a rating that many rows have is a review.
    if index > 0 and not at_foot and all(_is_usual(rows, other, cell) for other, cell in beside.items()):
        return
    if not plain:
        bare = bool(_LABEL.fullmatch(label))
        if not at_foot or not (bare or _LONGER_LABEL.fullmatch(label)):
            return
        if any(above.data.get(column) == label for above in rows[:index]):
            return
        if not any(_sums_up(rows[:index], other, cell, bare) for other, cell in figures.items()):
            return
    raise UsageError(
        f'In {row.label}, the row "{printable(label)}" looks like a summary of the rows above it, and not '
        "like a problem. Delete it. If it is a problem, reword it, for example as a question."
    )


def _is_usual(rows: list[Problem], column: str, cell: str) -> bool:
    return sum(_text(row.data.get(column)) == cell for row in rows[:_SAMPLE]) >= _USUAL


def _sums_up(above: list[Problem], column: str, cell: str, bare: bool) -> bool:
    """Whether `cell` is the sum or mean of the column. Beside a `bare` label, it may also count texts."""
    if bare and above and not _mostly(above[:_SAMPLE], column, _NUMBER.fullmatch):
        return True
    numbers = [x for row in above if (x := _value(_text(row.data.get(column)))) is not None]
    if (value := _value(cell)) is None or len(numbers) < (2 if bare else 3):
        return False
    decimals = re.search(r"\.(\d+)", cell)
    rounding = 0.51 * 10.0 ** -len(decimals[1]) if decimals else 0.0
    total = sum(numbers)
    # Small whole numbers equal the mean of their column by chance too often.
    statistics = [total, total / len(numbers)] if bare or decimals else [total]
    return any(math.isclose(value, one, abs_tol=rounding) for one in statistics)


def _value(cell: str) -> float | None:
    if not (match := _NUMBER.fullmatch(cell)):
        return None
    try:
        return float(re.sub(r"[,\s]", "", match[1])) * (-1 if cell[0] in "-\u2212(" else 1)
    except ValueError:
        return None


def _refuse_units(sample: list[Problem], used: Sequence[str]) -> None:
    """Refuse a first row that describes the columns, and is unlike the rows below it."""
    if len(sample) < 2:
        return
    first, *below = [[_text(row.data.get(column)) for column in used] for row in sample]
    if not any(first):
        return  # the task says which cell is empty

    def only_units(cells: list[str]) -> bool:
        return all(map(_UNIT.fullmatch, cells))

    rest = [cell for cell in first if not (_UNIT.fullmatch(cell) or units.read(cell, any_words=False))]
    terse = len(rest) < len(first) and all(map(_FEW_WORDS.fullmatch, rest))
    heads_numbers = len(below) > 2 and any(
        cell and all(_NUMBER.fullmatch(cells[index]) for cells in below) for index, cell in enumerate(first)
    )
    among_words = len(used) == 1 and _mostly(sample[1:], used[0], str.isalpha)
    if (terse and heads_numbers) or (only_units(first) and not (among_words or any(map(only_units, below)))):
        raise UsageError(
            f"In {sample[0].label}, the row ({_shown(sample[0], used)}) looks like the units or types of the "
            "columns, and not like a problem. Delete it. If it is a problem, move it further down."
        )
