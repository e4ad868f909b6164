"""Reading word similarity ratings and analogy questions."""

import logging
from collections.abc import Sequence
from pathlib import Path

from isogloss.core.errors import InputError
from isogloss.core.table import NUMBER, check_column_names, match_names, select_column
from isogloss.formats.files.inputs import read_lines
from isogloss.formats.tables.table_io import read_table

log = logging.getLogger(__name__)

WORD_COLUMN = r"(word|term|w)[ _]?[12]"
RATING_COLUMN = r".*(sim|score|rating|human|mean|gold).*"


def read_ratings(
    path: Path, encoding: str, lowercase: bool, columns: Sequence[str] = ()
) -> list[tuple[str, str, float]]:
    """Return (word, word, rating) for each row of the table `path`. `columns` may name the three columns."""
    requested = check_column_names("columns", columns, 3) or (None, None, None)
    table = read_table(path, encoding).split_header(requested, lambda row: match_names(row, WORD_COLUMN))
    names = table.column_names
    others = [index for index in range(len(names)) if index not in table.numeric_columns]
    words = sorted(match_names(names, WORD_COLUMN), key=lambda index: names[index][-1]) or others[:2]
    rest = [index for index in range(len(names)) if index not in words]
    numeric = [index for index in rest if index in table.numeric_columns and index > max(words, default=0)]
    evidence = words[:1], words[1:2], (match_names(names, RATING_COLUMN, rest) or numeric or rest[-1:])[:1]
    first, second, rating = (
        select_column(path, role, "columns=(WORD, WORD, RATING)", names, name, candidates)
        for role, name, candidates in zip(("words", "second words", "ratings"), requested, evidence, strict=True)
    )
    log.info(table.format_selection(words=[first], partners=[second], ratings=[rating]))
    ratings = []
    for line, cells in zip(table.lines, table.records, strict=True):
        a, b = (cells[index].lower() if lowercase else cells[index] for index in (first, second))
        if a and b and not NUMBER.fullmatch(cells[rating]):
            raise InputError(f"{path}, line {line}: expected two words and a rating, got {cells[rating][:30]!r}.")
        ratings += [(a, b, float(cells[rating].replace(",", ".")))] if a and b else []
    return ratings


def read_analogies(path: Path, encoding: str, lowercase: bool) -> dict[str, list[list[str]]]:
    """Return the four-word questions in `path` by category, which a line that starts with a colon names."""
    categories: dict[str, list[list[str]]] = {}
    category = "questions"
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), 1):
        if line.startswith(": "):
            category = line[2:].strip()
        elif len(words := (line.lower() if lowercase else line).split()) == 4:
            categories.setdefault(category, []).append(words)
        elif words:
            raise InputError(f"{path}, line {number}: expected four words, or a category after ': '.")
    return categories
