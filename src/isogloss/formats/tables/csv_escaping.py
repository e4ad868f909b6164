"""Escaping text for the cells of a delimited file, so that a spreadsheet shows it as text."""

import re

# A spreadsheet would run these as formulas, or take the quote as the start of a longer cell.
FORMULA_START = re.compile(r"""'*\s*[=+\-@"\t\r]""")
# Quoting also keeps a spreadsheet that splits at other marks from finding a formula inside.
NEEDS_QUOTES = re.compile(r'["\t\r\n,;]|^#|^\s|\s$')


def escape_formula(word: str) -> str:
    """Return `word`, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{word}" if FORMULA_START.match(word) else word


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `escape_formula` adds."""
    return cell[1:] if cell.startswith("'") and FORMULA_START.match(cell) else cell


def escape_cell(cell: str) -> str:
    """Return `cell`, quoted if it contains a quote, a delimiter or a line break."""
    return '"' + cell.replace('"', '""') + '"' if NEEDS_QUOTES.search(cell) else cell
