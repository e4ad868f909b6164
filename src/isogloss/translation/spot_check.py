"""The spot check: a random sample of translations, which the user marks as correct or not."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isogloss.core.errors import InputError
from isogloss.core.table import Table, match_names
from isogloss.evaluation.intervals import compute_wilson_interval
from isogloss.formats.tables.table_io import read_table
from isogloss.formats.wordlists.dictionary_reader import MARK_COLUMN, MARKS
from isogloss.translation.translator import Translation, write_lexicon


@dataclass(frozen=True)
class SpotCheck:
    """The result of a marked review sheet.

    Attributes:
        precision: `correct_rows / marked_rows`.
        interval: The 90% Wilson interval of `precision`.
        correct_rows: The number of rows marked as correct.
        marked_rows: The number of rows with a mark.
        unmarked_rows: The number of rows without a mark, which do not count.
    """

    precision: float
    interval: tuple[float, float]
    correct_rows: int
    marked_rows: int
    unmarked_rows: int


def write_review_sheet(entries: Sequence[Translation], path: Path, row_count: int, seed: int) -> int:
    """Write up to `row_count` of `entries`, drawn with `seed`, to the table `path`, and return how many.

    The rows are in random order, so the first rows of a partly marked sheet are a random sample too.
    """
    indices = np.random.default_rng(seed).permutation(len(entries))[:row_count]
    write_lexicon([(*entries[index], "") for index in indices], path, [*Translation._fields, MARK_COLUMN])
    return len(indices)


def is_review_sheet(table: Table) -> bool:
    """Return True if `table` has the columns source, target and correct."""
    return {"source", "target", MARK_COLUMN} <= set(map(str.lower, table.split_header([MARK_COLUMN]).header))


def score_review_sheet(path: Path) -> SpotCheck:
    """Return the precision of the marked rows of the review sheet `path`.

    Raises:
        InputError: No row is marked, or a mark is not a key of `MARKS`.
    """
    sheet = read_table(path).split_header([MARK_COLUMN])  # `load_dictionary` would blank the rows marked as wrong
    column = match_names(sheet.header, MARK_COLUMN)[0]
    cells = [record[column] for record in sheet.records]
    marks = {line: mark for line, mark in zip(sheet.lines, cells, strict=True) if mark}
    for line, mark in marks.items():
        if mark.lower() not in MARKS:
            raise InputError(f"{sheet.name}, line {line}: {MARK_COLUMN} must be yes, no, 1, 0 or empty, got {mark!r}.")
    if not marks:
        raise InputError(f"{sheet.name} has no marks. Write yes or no in the column {MARK_COLUMN} of each row.")
    correct_count = sum(MARKS[mark.lower()] for mark in marks.values())
    precision = correct_count / len(marks)
    interval = compute_wilson_interval(precision, len(marks))
    return SpotCheck(precision, interval, correct_count, len(marks), len(cells) - len(marks))
