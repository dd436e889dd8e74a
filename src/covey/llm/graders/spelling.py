"""Removes the differences of typography and markup that do not change an answer."""

import re
import unicodedata

# Unicode's own compatibility form (NFKC) is too wide for answers: it turns 10² into 102.
_KEYBOARD = {
    **dict.fromkeys(map(ord, "\u2018\u2019\u201a\u02bc\u00b4\u2032"), "'"),
    **dict.fromkeys(map(ord, "\u201c\u201d\u201e"), '"'),
    **dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-"),
    **dict.fromkeys(map(ord, "\u00ad\u200b\u2060\ufeff"), ""),  # invisible
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full-width ASCII
    ord("\N{HORIZONTAL ELLIPSIS}"): "...",
    ord("\N{MICRO SIGN}"): "\N{GREEK SMALL LETTER MU}",
    ord("\N{DEGREE CELSIUS}"): "°C",
    ord("\N{DEGREE FAHRENHEIT}"): "°F",
}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed)\s*\{([^{}]*)\}")
_MARKUP = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^(\*\*|`)(.+?)\1", r"\2"),
        (r"^(?:\$\$?(.*?[^\\])\$\$?|\\[(\[](.*)\\[)\]])\.?$", r"\1\2"),
        (r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d{3}(?!\d))", ","),
        (r"(?<!\\)\\(?:[ ,;:!]|q?quad\b|displaystyle\b)|~", " "),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b", "°"),
        (r"\\([$%&_])", r"\1"),
        (r"^(?:\\approx|≈)| \(approx\w*\.?\)$", ""),
        (r"(?<=\d)\^\{ ?(st|nd|rd|th) ?\}", r"\1"),
        (r"\\mu\s+(?=[A-Za-z]+$)", "\N{GREEK SMALL LETTER MU}"),
        (r"(?i)^([+-]?)infinity$", r"\1\\infty"),
        (r"\\Omega$", "\N{GREEK CAPITAL LETTER OMEGA}"),
    ]
]


def typed(text: str) -> str:
    """Return the text as a keyboard would type it: straight quotes, plain hyphens and single spaces."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_KEYBOARD).split())


def with_carets(text: str) -> str:
    """Rewrite superscripts with carets, so that 10⁻³ becomes 10^{-3}."""
    return re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻]+", lambda raised: f"^{{{raised[0].translate(_SUPERSCRIPTS)}}}", text)


def without_markup(text: str) -> str:
    """Remove a final full stop, and the LaTeX and Markdown that only set the font and spacing."""
    text, found = with_carets(typed(text)), 1
    while found:
        text, found = _TEXT_COMMAND.subn(r" \1 ", text)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text.strip())
    return re.sub(r"(?<!\.)(?<!\\right) ?\.$", "", " ".join(text.split()))
