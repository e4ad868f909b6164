"""Reading dictionaries from files and Python values."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError
from isogloss.core.table import NUMERAL, check_column_names, match_names
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.tables.csv_escaping import unescape_formula
from isogloss.formats.tables.table_io import collect_rows, flatten_batches, parse_rows

log = logging.getLogger(__name__)

# A reviewer's marks in a sample of a lexicon.
MARK_COLUMN = "correct"
MARKS = dict.fromkeys(["yes", "y", "true", "1", "✓", "✔"], True)
MARKS |= dict.fromkeys(["no", "n", "false", "0", "✗", "✘"], False)

type DictionaryLike = Dictionary | PathLike | Iterable[Sequence[str]] | Mapping[str, str | Iterable[str]]


def load_dictionary(path: PathLike, encoding: str = "utf-8-sig", *, columns: Sequence[str] = ()) -> Dictionary:
    """Return the translations in a file.

    Args:
        path: Delimited text, a workbook, JSON, Parquet or TBX. See [the formats](formats.md#dictionaries).
        encoding: That of delimited text.
        columns: The source column and the target column, each as a name or as a position counted from 1.
    """
    columns = check_column_names("columns", columns, 2)
    parsed = parse_rows(Path(path), encoding)
    rows = collect_rows(((line, list(map(unescape_formula, cells))) for line, cells in parsed.rows), path)
    if rows and all(sum(map(bool, cells)) < 2 for cells in rows.values()):
        raise InputError(f"{path}, line {min(rows)}: expected a word and its translation, but found one column.")
    rows = _drop_phrases(rows, path) if parsed.delimiter == " " and not columns else rows
    dictionary = Dictionary.from_table(rows, parsed.header)
    for index in match_names(dictionary.header, MARK_COLUMN):  # a blank record is reported as skipped
        records = [
            cells if MARKS.get(cells[index].lower(), True) else [""] * len(cells) for cells in dictionary.records
        ]
        dictionary = replace(dictionary, records=records)
    return replace(dictionary, name=str(path), columns=columns)


def as_dictionary(value: Any) -> Dictionary:
    """Return `value` as a `Dictionary`. It may be a path, pairs of words, a mapping or a data frame."""
    if isinstance(value, Dictionary):
        return value
    if hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns"):
        from isogloss.formats.tables.record_batches import read_frame_batches

        parsed = flatten_batches(read_frame_batches(value, "of words").batches)
        records = [cells for _, cells in parsed.rows]
        if records and len(records[0]) < 2:
            raise InputError("A dictionary needs a column of words and one of translations, got one column.")
        return Dictionary(records, header=parsed.header or [""] * len(records and records[0]))
    return load_dictionary(value) if isinstance(value, str | os.PathLike) else Dictionary.of(value)


def _drop_phrases(rows: dict[int, list[str]], path: PathLike) -> dict[int, list[str]]:
    """Return the space-delimited `rows` without those of over two words, where the translation's start is unknown."""
    ambiguous = {n for n, cells in rows.items() if len(cells) > 2 and not any(map(NUMERAL.fullmatch, cells[:3:2]))}
    if ambiguous:
        first = min(ambiguous)
        cause = f"{path}, line {first}: {' '.join(rows[first])[:60]!r} has more than two words and no tab between them"
        if len(ambiguous) > len(rows) / 2:
            raise InputError(f"{cause}. Separate the columns with tabs.")
        log.warning(f"{cause}; {len(ambiguous):,} such lines were skipped. Separate the columns with tabs.")
    return {number: cells for number, cells in rows.items() if number not in ambiguous}
