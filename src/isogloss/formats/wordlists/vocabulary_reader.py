"""Reading the keys of a bare matrix: a word list, with or without counts and a header, or a tokenizer's JSON."""

import csv
import json
import logging
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from isogloss.core.errors import InputError
from isogloss.core.table import ID_COLUMN, NUMERAL, WORD_COLUMN, Table, match_names
from isogloss.core.vector_source import VectorSource
from isogloss.formats.files.inputs import open_decompressed, split_suffix
from isogloss.formats.tables.roles import select_key_column
from isogloss.formats.tables.table_io import parse_rows

log = logging.getLogger(__name__)

WORD_WITH_COUNT = re.compile(r'\s*(?:(\S+?)[ ,;]+"?\d+"?|\d+ +(\S+))\s*')
KEY_COLUMN = re.compile(rf"{WORD_COLUMN.pattern}|{ID_COLUMN.pattern}|label|name|text|.*[_ ](id|key)", re.IGNORECASE)
SAMPLE_LINE_COUNT, MAX_OUTLIER_COUNT = 1000, 5  # set by hand
MAX_PADDING_FRACTION = 0.01  # models round their vocabularies up by at most this fraction, or a few hundred rows


def read_word_list(source: VectorSource, row_count: int) -> list[str]:
    """Return the keys in `source.word_list` for a matrix of `row_count` rows. A tokenizer may omit final padding."""
    assert source.word_list is not None
    with open_decompressed(path := source.word_list) as file:  # JSON may be one line, above the limit on lines
        text = file.read().decode("utf-8-sig", "surrogateescape")
    if not source.literal and (text.lstrip()[:1] in {"{", "["} or split_suffix(path)[1] == ".json"):
        try:
            return _parse_json_vocabulary(json.loads(text), source, row_count)
        except json.JSONDecodeError as error:  # in a plain list the bracket is a word, as in [PAD]
            if split_suffix(path)[1] == ".json":
                raise InputError(f"{path}, line {error.lineno}: this is not JSON ({error.msg}).") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    while len(lines) > row_count and not lines[-1].strip():
        lines.pop()
    if source.literal:
        words = lines
    elif _has_columns(lines, split_suffix(path)[1]):
        words = _read_key_column(path, source.key, row_count)
    else:
        words = _parse_single_column(lines, source, row_count)
    if len(words) != row_count:
        raise InputError(f"{path} lists {len(words):,} words, but {source.path} has {row_count:,} rows.")
    return words


def _parse_json_vocabulary(content: Any, source: VectorSource, row_count: int) -> list[str]:
    """Return the words of `content` in row order, for the matrix of `row_count` rows in `source`.

    `content` is a list, a mapping between words and row indices in either direction, or a tokenizer.json. The matrix
    may end in padding rows without words: `MAX_PADDING_FRACTION` of it or 512, but at most a tenth. Any other
    difference in length raises InputError.
    """
    try:
        added = {}
        if isinstance(content, dict) and isinstance(content.get("model"), dict):  # a whole tokenizer.json
            added = {token["id"]: token["content"] for token in content.get("added_tokens", ())}
            content = content["model"]["vocab"]
        if isinstance(content, list):
            by_row = dict(enumerate(entry[0] if isinstance(entry, list) else entry for entry in content))
        elif all(isinstance(row, int) for row in content.values()):
            by_row = {row: word for word, row in content.items()}
        else:
            by_row = {int(row): word for row, word in content.items()}
        by_row |= added
        words = [str(by_row[row]) for row in range(len(by_row))]
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise InputError(f"{source.word_list}: expected a list of words, or each word's row from 0.") from error
    if not 0 <= row_count - len(words) <= min(row_count // 10, max(512, MAX_PADDING_FRACTION * row_count)):
        raise InputError(f"{source.word_list} lists {len(words):,} words, but {source.path} has {row_count:,} rows.")
    if row_count > len(words):
        log.warning(f"{source.path}: the last {row_count - len(words):,} rows have no word, and were left out.")
    return words


def _has_columns(lines: list[str], suffix: str) -> bool:
    """Return True if nearly all `lines` have columns. Otherwise each line is one word, whatever it contains."""

    def is_nearly_all(matches: Sequence[object]) -> bool:
        return len(matches) >= max(3, 0.7 * len(filled), len(filled) - MAX_OUTLIER_COUNT)

    if sum(map(str.isalnum, lines[:SAMPLE_LINE_COUNT])) > MAX_OUTLIER_COUNT:
        return False
    filled = [line for line in lines if line.strip()]
    counted = [match[1] or match[2] for line in filled if (match := WORD_WITH_COUNT.fullmatch(line))]
    is_numbered = len(set(counted)) <= len(counted) / 2  # as "chapter 1" and "chapter 2" are
    marks = "\t,;" if suffix == ".csv" else "\t"
    is_split = any(is_nearly_all([line for line in filled if mark in line.rstrip()]) for mark in marks)
    return is_split or (is_nearly_all(counted) and not is_numbered)


def _parse_single_column(lines: list[str], source: VectorSource, row_count: int) -> list[str]:
    """Return the word on each of `lines`. If there are `row_count` + 1, a first line that is a header is dropped."""
    if source.word_list and source.word_list.suffix.lower() == ".csv":
        lines = ["".join(cells) for cells in csv.reader(lines)]
    if all(line.endswith(" ") for line in lines):  # blanks can distinguish two tokens, but not if all have them
        lines = [line.rstrip(" ") or line for line in lines]
    is_named = KEY_COLUMN.fullmatch(lines[0].strip()) or lines[0] in {"", "0", "x", str(row_count), source.key}
    return lines[1:] if len(lines) == row_count + 1 and is_named else lines


def _read_key_column(path: Path, key: str | None, row_count: int) -> list[str]:
    """Return the keys in the table `path`. It has a header only if it has a row more than the matrix."""
    rows = {line: cells for line, cells in parse_rows(path).rows if len(cells) > 1 and any(cells)}
    table = Table.from_rows(dict(dropwhile(lambda row: sum(map(bool, row[1])) < 2, rows.items())), name=str(path))
    if ragged := [line for line in table.lines if len(rows[line]) != len(rows[table.lines[-1]])]:
        raise InputError(f"{path}, line {ragged[0]}: expected {len(rows[table.lines[-1]])} columns.")
    if len(table.records) == row_count + 1:
        table = table.split_header(is_header=lambda cells: not match_names(cells, NUMERAL, table.numeric_columns))
    columns = [list(cells) for cells in zip(*table.records, strict=True)] or [[""]]
    is_restricted = not (key or table.header) and len(table.numeric_columns) < len(columns)
    samples = [() if is_restricted and i in table.numeric_columns else cells for i, cells in enumerate(columns)]
    index = select_key_column(path, table.column_names, samples, key)
    index = next(i for i, cells in enumerate(samples) if cells) if index is None else index
    for cells in columns[index + 1 :]:  # words that state their rows may come in any order
        if all(map(str.isdecimal, cells)) and sorted(map(int, cells)) == list(range(len(cells))):
            return [word for _, word in sorted(zip(map(int, cells), columns[index], strict=True))]
    return columns[index]
