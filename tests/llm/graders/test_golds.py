"""Which answers the `exact` and `math` rewards take for each kind of gold answer."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from covey.errors import UsageError
from covey.llm.graders import exact, maths, numerals, symbolic
from covey.llm.tasks.dataset import Dataset
from dialogue import played

TIMES, APOSTROPHE, MINUS = "\N{MULTIPLICATION SIGN}", "\N{RIGHT SINGLE QUOTATION MARK}", "\N{MINUS SIGN}"


def by_math(gold, answer):
    return maths.equal(maths.gold(exact.answer_text(gold)), maths.marked(rf"So \boxed{{{answer}}}."))


both_rewards = pytest.mark.parametrize("pays", [exact.matches, by_math], ids=["exact", "math"])


def mistakes(pays, right, wrong):
    """The answers that are graded wrongly, so that a failure shows them all."""
    return [answer for answer in right if not pays(answer)] + [answer for answer in wrong if pays(answer)]


# Each row is a gold answer, the answers that are right, and the answers that are wrong.
SHARED = [
    ("0.0000003", ["3e-7", "0.00000030"], ["0", "0.0000004", "3e-8"]),
    (f"3.2{TIMES}10⁻¹⁹", ["3.2e-19", "32 x 10^-20"], [f"7.4{TIMES}10⁻³¹", "0", "3.2e19"]),
    ("1e3", ["1000", "1,000", "1 000", "1000.0"], ["1", "3", "1.000"]),
    ("2.5e-05", ["0.000025", "2.5E-5"], ["0.00025", "0.0000251"]),
    ("0.50", ["0.5", ".5"], ["0.51", "50", "0,5"]),
    ("2.50", ["2.5"], ["2.05"]),
    ("12", ["12.0", "12.", "+12", "$12"], ["-12", "1 2", "12 or 13", "12, 13", "12 million", "12M", ""]),
    ("-3", [f"{MINUS}3"], ["3"]),
    ("(4.00)", ["-4"], ["4"]),
    ("1,000", ["1000"], ["1", "1.000"]),
    ("1.234", ["1.2340"], ["1,234", "1234"]),
    ("1,5", [], ["1.5", "15"]),
    (0.1 + 0.2, ["0.3"], ["0.30001"]),
    (
        "12345678901234567890",
        ["12,345,678,901,234,567,890"],
        ["12345678901234567891", "1.2345678901234567e19"],
    ),
    ("02134", [], ["2134"]),
    ("+15551234567", [], ["15551234567"]),
    ("555-1234", [], ["-679", "556-1235"]),
    ("1.2.10", [], ["1.2.1"]),
    ("$1,200.50", ["1200.5", "1200.50 dollars"], ["€1200.50", "1200.50 cents"]),
    ("5 km", ["5km", "5.0 km", "5 kilometres", "5 KM"], ["5 m", "5 mk", "5 km/h", "5 km²", "5000 m"]),
    ("5 mW", ["5 milliwatts"], ["5 MW", "5 W"]),
    ("mW", [], ["MW"]),
    ("the 12th, at 10 mm", ["THE 12TH, AT 10 MM"], []),
    ("1990 - 1995", [], ["1991 - 1996", "-5"]),
    ("$10-$20", [], ["$20-$30", "-10"]),
    ("30°15'", [], ["15°30'"]),
    ("10 BC", [], ["10 CB", "10 AD"]),
    ("A+", ["a+"], ["A", "A-"]),
    ("9.8 m/s²", ["9.8 m s^-2", "9.80 meters per second squared"], ["9.8 m/s", "9.8 m"]),
    ("20 °C", ["20°C", "20 degrees Celsius"], ["20 °F"]),
    ("50%", ["50 %", "50.0 percent"], ["5%", "0.5%"]),
    ("2 h 30 min", [], ["30 h 2 min", "1 h 60 min"]),
    ("3:30", ["03:30", "3:30:00"], ["1:10", "0.1", "3:30 pm", "3:03"]),
    ("3:30 PM", ["15:30", "3:30 p.m."], ["3:30 AM", "3:30"]),
    (time(15, 30), ["3:30pm", "15:30"], ["15:31"]),
    (timedelta(hours=26, minutes=5), ["26:05"], ["2:05"]),
    ("2:1", [], ["4:2", "1:2", "2"]),
    ("2024-03-01", ["March 1, 2024", "1st of March 2024", "2024/3/1"], ["2024-01-03", "2020", "03/01/2024"]),
    (datetime(2024, 3, 25), ["2024-03-25", "25/03/2024", "3/25/2024"], ["2024-03-25 10:00", "March 25"]),
    (datetime(2024, 3, 1, 9, 5), ["2024-03-01T09:05", "March 1, 2024 at 9:05 am"], ["2024-03-01"]),
    ("01/02/2024", ["1/2/2024"], ["02/01/2024", "2024-01-02", "2024-02-01", "1/4048"]),
    (True, ["true", "TRUE"], ["false", "1"]),
    (Decimal("1.10"), ["1.1"], ["1.01"]),
    ("east", ["East", "east."], ["seat", "east or west", "not east"]),
    ("no", ["No"], ["on"]),
    ("New York", ["new  york"], ["York New"]),
    ("H2O", [], ["O2H", "2HO"]),
    (f"don{APOSTROPHE}t", ["don't"], ["dont"]),
    ("東京", [], ["京東"]),
]


@both_rewards
@pytest.mark.parametrize(("gold", "right", "wrong"), SHARED, ids=[str(row[0]) for row in SHARED])
def test_each_kind_is_compared_as_that_kind(pays, gold, right, wrong):
    assert not mistakes(lambda answer: pays(gold, answer), [exact.answer_text(gold), *right], wrong)


@pytest.mark.parametrize(
    ("gold", "wrong"),
    [("007", "7"), ("7", "007"), ("1/2", "2/4"), ("four", "4"), ("5 km", "5"), ("5", "5%"), ("Hi.", "Hi")],
)
def test_exact_asks_for_the_form_too(gold, wrong):
    assert exact.matches(gold, gold) and not exact.matches(gold, wrong)


@pytest.mark.parametrize("reward", ["exact", "math"])
@pytest.mark.parametrize(
    ("column", "right", "wrong"),
    [
        (["1.10", "2.35"], ["1.1"], ["1.01"]),
        (["1.10", "4.00", "2.3"], ["1.1"], []),
        (["12.0", "1.2.3", "Lima", "east"], ["12"], []),
        (["3.10", "2.7"], [], ["3.1"]),
        (["3.10", "3.11"], [], ["3.1"]),
        (["1.20", "1.2.3"], [], ["1.2"]),
        (["1,234", "2,5"], ["1.234"], ["1234"]),
        (["1.000", "2,5"], ["1000"], ["1"]),
        (["1.234,50 €", "12"], ["1234.5", "€1,234.50"], ["1.2345", "123450"]),
        (["-1 234,5", "0,25"], ["-1234.5"], ["1234.5"]),
        (["1,234", "2.5"], ["1234"], ["1.234"]),
        (["1,234", "5,000", "2,3"], ["1234"], ["1.234"]),
        (["1,5", "Lima"], [], ["1.5", "15"]),
        (["(3)", "12"], ["-3"], ["3"]),
        (["3-", "12"], ["-3"], ["3"]),
        (["(3)", "(1)"], [], ["-3"]),
    ],
    ids=str,
)
def test_the_column_shows_what_an_ambiguous_cell_is(reward, column, right, wrong, tmp_path):
    pays = first_row_of(tmp_path, reward, "Which?", column)
    assert not mistakes(pays, [column[0], *right], wrong)


@pytest.mark.parametrize("reward", ["exact", "math"])
def test_a_prompt_that_asks_for_a_version_makes_its_answer_one(reward, tmp_path):
    pays = first_row_of(tmp_path, reward, "Which version added match?", ["3.10", "0.50"])
    assert not mistakes(pays, ["3.10"], ["3.1"])


def test_pairs_of_roots_stay_sets_though_they_look_like_decimals(tmp_path):
    assert not mistakes(first_row_of(tmp_path, "math", "Solve.", ["2,3", "1,4"]), ["3, 2"], ["2, 4"])


def first_row_of(folder, reward, prompt, column):
    """Whether an answer is paid, as a function, for the first row of a CSV file with this answer column."""
    prompts = [prompt, *(f"Question {number}" for number in range(1, len(column)))]
    lines = [f"{one};{cell}" for one, cell in zip(prompts, column, strict=True)]
    (folder / "rows.csv").write_text("\n".join(["prompt;answer", *lines]), encoding="utf-8")
    source = Dataset(name="dataset", train=str(folder / "rows.csv"), reward=reward).open()
    (row,) = (row for _, row in source.problems.listed() if row["prompt"] == prompt)
    form = "{}" if reward == "exact" else r"\boxed{{{}}}"
    return lambda answer: played(source.play(row), form.format(answer)).reward == 1


MATHEMATICS = [
    ("18", [r"\$18", "18 dollars", r"18\text{ m}", "eighteen", "x = 18", r"\sqrt{324}", r"\boxed{18}"], []),
    ("18", ["9 + 9 = 18 eggs", r"\textbf{18}", "18 or 18.0", r"18^\circ", "18 eggs a day"], []),
    ("18", [], ["18 x", "18 squared", "18 and a half", "18 is wrong", r"18\pi", "18!", "x > 18", "19-1"]),
    ("18", [], [r"\text{not } 18", r"18 \text{ or more}", r"18 \pm 1", "17 = 18", "18k", "36:2"]),
    ("18", [r"\approx 18", "18 (approx.)"], ["18 lakh"]),
    ("1990-1995", ["1990 - 1995"], ["1995-1990"]),
    (r"0.1\overline{6}", ["1/6", "0.166667"], ["0.16"]),
    (r"\frac{1}{2}mv^2", ["0.5 m v^2"], ["0.5 m v"]),
    ("abc/2", [r"\frac{abc}{2}"], [r"\frac{ab}{2}"]),
    ("NaCl + H2O", ["H2O + NaCl"], ["NaCl + HO2"]),
    ("60 mph", ["60 miles an hour"], ["60 miles a day"]),
    ("025", ["25"], ["52"]),
    ("1500000", ["1.5 million", "one million five hundred thousand"], ["1.5"]),
    ("0.5", ["1/2", r"\frac12", r"\dfrac{2}{4}", r"50\%", "½", "2^{-1}"], [r"0.5\%", "0.5000001"]),
    (r"\frac{1}{3}", ["0.333333", "0.3333333333333333", "1:3"], ["0.33", "0.333334"]),
    (1 / 3, ["1/3", "0.333333"], ["0.3"]),
    (r"1\frac{1}{2}", ["1.5", "1 1/2", "3/2"], ["0.5"]),
    (r"12.5\%", ["12.5", "0.125", "1/8"], ["1.25"]),
    (r"\sqrt{2}", ["1.414214", "√2", "sqrt(2)", r"\frac{2}{\sqrt2}"], ["1.41", "1.414215"]),
    (r"2\sqrt{3}\text{ cm}", [r"\sqrt{12}", r"\sqrt{12} \, \mathrm{cm}"], [r"2\sqrt{3}\text{ m}"]),
    (r"15\mbox{ cm}^2", ["15", "15 square centimeters"], ["15 cm"]),
    (r"90^\circ", ["90", "90 degrees"], ["90 radians"]),
    ("18 apples", ["18", "18 apples left"], ["18 pears"]),
    ("2t", [r"t \cdot 2"], ["2", "2s"]),
    ("2m", ["m + m"], ["2"]),
    (r"2\pi", ["2π", "2 pi", "6.283185"], [r"2\pi h", "2"]),
    ("xy", ["yx"], ["x"]),
    ("ab", [r"b \cdot a"], ["a + b"]),
    (r"\text{(C)}", ["C", "(c)", r"\textbf{(C)}"], ["B", "B or C"]),
    (r"\text{Evelyn}", ["evelyn"], ["Evenly"]),
    ("x = east", [], ["x = seat"]),
    ("3:4", ["3 : 4", "a:b = 3:4", r"\frac{3}{4}"], ["4:3"]),
    ("40_9", ["40_{9}", "40"], ["40_8"]),
    ("1, -2", ["-2, 1", r"x = 1 \text{ or } x = -2"], ["1", "1, -2, 3"]),
    (r"\left( 3, \frac{\pi}{2} \right)", [r"(3, \pi/2)"], [r"(\pi/2, 3)"]),
    ("30", ["£30", "30m"], ["£30m", "$30 m", "£30k", "£30bn"]),
    ("£30m", ["£30m", "£30 m"], ["30", "£30", "$30m"]),
    ("infinity", [r"\infty", r"\text{Infinity}"], [r"-\infty"]),
    (r"(-\infty, 2] \cup (3, \infty)", [r"(3,\infty)\cup(-\infty,2]"], [r"(-\infty, 2) \cup (3, \infty)"]),
    ("y = 2x + 3", ["y = 3 + 2x", "2x - y + 3 = 0"], ["y = 2x"]),
    ("6 - 5i", ["-5i + 6"], ["6 + 5i"]),
    (r"\begin{pmatrix} 1/3 \\ 0 \end{pmatrix}", [r"\begin{pmatrix} 0.333333 \\ 0 \end{pmatrix}"], []),
    (r"\begin{pmatrix} 1 \\ 0 \end{pmatrix}", [], [r"\begin{pmatrix} 1 \\ 0.0000001 \end{pmatrix}"]),
    ("(1e-9, 2)", ["(0.000000001, 2)"], ["(0, 2)", "(2e-9, 2)"]),
    (r"\{0.0000001, 5\}", [r"\{5, 10^{-7}\}"], [r"\{0.0000002, 5\}"]),
    ("(3:30, 5)", [], ["(1:10, 5)"]),
    (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}", "0", "0.0"]),
    (r"\pi \cdot 10^{-40}", [r"\frac{\pi}{10^{40}}", "3.141593e-40"], [r"\sqrt{2} \cdot 10^{-40}"]),
    ("10^{-20} x", [r"\frac{x}{10^{20}}"], ["10^{-21} x", "0"]),
    ("10^{30} + 1", ["1" + "0" * 29 + "1"], ["10^{30}", r"1.0 \cdot 10^{30}"]),
    (r"\sqrt{3 + 2\sqrt{2}}", [r"1 + \sqrt{2}"], [r"1 + \sqrt{2} + 10^{-50}"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), MATHEMATICS, ids=[str(row[0]) for row in MATHEMATICS])
def test_math_takes_any_expression_of_the_same_value(gold, right, wrong):
    maths.check([("the row", exact.answer_text(gold))])
    assert not mistakes(lambda answer: by_math(gold, answer), right, wrong)


@pytest.mark.parametrize(
    ("gold", "reply", "right"),
    [
        ("18", r"\boxed{17} or \boxed{18}", False),
        ("18", r"$\boxed{16}$, $\boxed{17}$, $\boxed{18}$", False),
        ("18", r"It is \boxed{17}. Or maybe it is \boxed{18}.", False),
        ("18", r"\boxed{18}, or perhaps 19.", False),
        ("18", "#### 17\n#### 18", False),
        ("18", r"Monday has \boxed{9}, so the two days have \boxed{18}.", True),
        ("18", "\\boxed{18}\n\\boxed{18}", True),
        ("120", r"\boxed{120} or 2 hours", True),
        ("0.5", r"\boxed{\frac{1}{2}} or \boxed{0.5}", True),
        ("1, 2", r"\boxed{2} and \boxed{1}", True),
        ("east", "The sun rises there.\n#### East", True),
        ("east", "#### West\n#### East", False),
        ("east", "#### East\nThat was a heading.", False),
    ],
)
def test_answers_offered_side_by_side_are_one_list(gold, reply, right):
    assert maths.equal(gold, maths.marked(reply)) == right


def test_a_solution_with_no_marked_answer_is_refused():
    with pytest.raises(UsageError, match=r"In row 2, .* inside \\boxed"):
        maths.check([("row 1", "east"), ("row 2", "Add the first to the second, and so on. " * 4)])


decimals = st.builds(
    lambda digits, power: Decimal(digits).scaleb(power), st.integers(-(10**12), 10**12), st.integers(-40, 40)
)


def spellings(value):
    mantissa, power = f"{value:e}".split("e")
    padded = f"{value:f}" + ("000" if value.as_tuple().exponent < 0 else ".000")
    return [f"{value:f}", f"{value:,f}", f"{value:E}", padded, f"{mantissa} {TIMES} 10^{int(power)}"]


@both_rewards
@settings(max_examples=40, deadline=None)
@given(value=decimals, other=decimals)
def test_a_number_in_any_spelling_is_itself_and_no_other(pays, value, other):
    last_digit = Decimal(1).scaleb(value.as_tuple().exponent)
    changed = {value + last_digit, value * 10, -value, other, Decimal(0)} - {value}
    for gold in [*spellings(value), value, float(value)]:
        wrong = [text for number in changed for text in spellings(number)]
        assert not mistakes(lambda answer, gold=gold: pays(gold, answer), spellings(value), wrong)


@both_rewards
@given(day=st.dates(date(1000, 1, 1)), other=st.dates(date(1000, 1, 1)))
def test_a_date_in_any_spelling_is_itself_and_no_other(pays, day, other):
    assume(day != other)
    forms = ["%Y-%m-%d", "%Y/%m/%d", "%B %d, %Y", "%d %b %Y", "%Y-%m-%d 00:00:00"]
    right, wrong = ([one.strftime(form) for form in forms] for one in (day, other))
    for gold in [day, datetime.combine(day, time()), *right]:
        assert not mistakes(lambda answer, gold=gold: pays(gold, answer), right, wrong)


@both_rewards
@given(word=st.text("abcdefghijklmnopqrstuvw", min_size=3, max_size=9), data=st.data())
def test_a_word_is_not_its_anagram(pays, word, data):
    anagram = "".join(data.draw(st.permutations(word)))
    assert pays(word, anagram) == (anagram == word)


@settings(max_examples=8, deadline=None)
@given(st.integers(1, 999), st.integers(-60, 60), st.sampled_from(["({}, 1)", r"\{{{}, -1\}}", "{} x"]))
def test_a_value_of_any_size_counts_inside_an_expression(digits, power, form):
    gold = form.format(f"{Decimal(digits).scaleb(power):f}")
    assert by_math(gold, form.format(rf"{digits} \cdot 10^{{{power}}}"))
    assert not by_math(gold, form.format(rf"{digits + 1} \cdot 10^{{{power}}}"))


@pytest.mark.parametrize(
    ("words", "value"),
    [("zero", 0), ("Twenty-one", 21), ("minus four", -4), ("a hundred and five", 105), ("two three", None)],
)
def test_numbers_in_words(words, value):
    assert numerals.number(words) == (None if value is None else Fraction(value))


@given(
    st.text("019 .,:-/e$%^{}\\mkx°", max_size=12) | st.text(), st.text("019 .,:-/e$%^{}\\mkx°", max_size=12)
)
def test_no_text_raises_and_every_gold_earns_its_own_reward(gold, answer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(symbolic, "equal", lambda *pair: False)
        assert exact.matches(gold, gold) and maths.equal(gold, gold)
        assert {exact.matches(gold, answer), maths.equal(gold, answer)} <= {True, False}


def test_common_answers_do_not_need_math_verify(monkeypatch):
    monkeypatch.delattr(symbolic, "equal")
    right = [r"\frac{36}{2}", r"18 \text{ eggs}", "1.8e1", r"\$18"]
    assert not mistakes(lambda answer: by_math(18, answer), right, ["17 eggs", "I do not know", "3:30"])
