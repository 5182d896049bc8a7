"""Escape user-supplied text for CSV, Markdown and LaTeX."""

import re

# The non-ASCII characters that pdfLaTeX typesets without a package: Latin, Greek and some symbols.
PDFLATEX_CHARACTERS = (
    "\xb0\xb1\xb5\xc0-\xcf\xd1-\xdd\xdf-\xef\xf1-\xfd\xff-\u0103\u0106-\u010f\u0112-\u0117"
    "\u011a-\u0121\u0130\u0131\u0139\u013a\u013d\u013e\u0141-\u0148\u014c-\u0165\u016a-\u0171"
    "\u0174-\u017e\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9\u2013\u2014\u2018\u2019\u201c\u201d"
    "\u2113\u221e\u2264\u2265"
)


def escape_csv(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return (
        f"'{cell}"
        if cell.lstrip().startswith(("=", "+", "-", "@")) or cell[:1] in ("\t", "\r")
        else cell
    )


def escape_markdown(text: str) -> str:
    """Escape `text` for a Markdown table cell, replacing newlines with spaces."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", _collapse_whitespace(text))


def escape_latex(text: str) -> str:
    """Escape `text`. Under pdfLaTeX, an unsupported character is typeset as its code point."""
    from pylatexenc import latexencode  # imported lazily, to shorten startup

    def escape_unsupported(match: re.Match[str]) -> str:
        return rf"\ifdefined\Umathcode {match[0]}\else<U+{ord(match[0]):04X}>\fi".translate(
            {ord("<"): r"\textless{}", ord(">"): r"\textgreater{}"}
        )

    custom_rules = [
        (re.compile(f"[^ -~{PDFLATEX_CHARACTERS}]"), escape_unsupported),
        (re.compile(r"\|"), r"\\textbar"),
        # Append "{}" to prevent ligatures such as "--". The braces also keep "[" and "*" from
        # being parsed as an argument of a preceding "\\".
        (re.compile(r"[\[*`']|-(?=-)"), r"\g<0>{}"),
    ]
    rules = [
        latexencode.UnicodeToLatexConversionRule(latexencode.RULE_REGEX, custom_rules),
        "defaults",
    ]
    return latexencode.UnicodeToLatexEncoder(
        conversion_rules=rules, replacement_latex_protection="braces-all"
    ).unicode_to_latex(_collapse_whitespace(text))


def escape_latex_title(title: str) -> str:
    """Escape a threat's `title`, and typeset its norm as a math symbol."""
    return re.sub(
        r"^L(inf|\d)\b",
        lambda norm: r"$\ell_\infty$" if norm[1] == "inf" else rf"$\ell_{norm[1]}$",
        escape_latex(title),
    )


def _collapse_whitespace(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text)
