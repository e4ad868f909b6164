"""Tables as rows of text cells, read from and written to any supported format."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from isogloss.core.table import ID_COLUMN, LIST_SEPARATOR, Table, match_names, select_column
from isogloss.formats.files.inputs import check_cell_count, split_suffix
from isogloss.formats.files.outputs import get_output_format, open_atomic_output, open_compressed
from isogloss.formats.tables.csv_escaping import escape_cell, escape_formula, unescape_formula
from isogloss.formats.tables.delimited import split_delimited
from isogloss.formats.tables.json_records import JSON_SUFFIXES, iter_json_objects
from isogloss.formats.tables.roles import TEXT_COLUMN, select_key_column, select_text_column
from isogloss.formats.tables.workbooks import WORKBOOK_SUFFIXES, read_workbook, write_workbook

type Cell = str | float | None

TEXT_SHEETS = (".tsv", ".csv", ".jsonl", ".json")
SHEETS = (*TEXT_SHEETS, ".xlsx")
ARROW_SUFFIXES = {".parquet", ".pq", ".arrow", ".feather"}
SAMPLE_ROW_COUNT = 1000
LINE_BREAK = re.compile(r"[\0\r\n]")


class Rows(NamedTuple):
    """The line number and cells of each row, the column names if the format has them, and the delimiter of text."""

    rows: Iterator[tuple[int, list[str]]]
    header: Sequence[str] = ()
    delimiter: str = ""


def is_table_file(path: Path) -> bool:
    """Return True if the suffix of `path` is that of a table, and not of plain text."""
    return split_suffix(path)[1] in {*SHEETS, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES, *ARROW_SUFFIXES, ".tbx"}


def parse_rows(path: Path, encoding: str = "utf-8-sig", is_free_text: bool = False) -> Rows:
    """Return the rows of the table `path`, in the format that its suffix implies. See `split_delimited`."""
    suffix = split_suffix(path)[1]
    if suffix in WORKBOOK_SUFFIXES:
        return Rows(enumerate((list(map(_format_cell, row)) for row in read_workbook(path)), 1))
    if suffix in JSON_SUFFIXES:
        return _flatten_objects(iter_json_objects(path))
    if suffix in {".tbx", ".xml"}:
        from isogloss.formats.tables.tbx import iter_tbx_concepts

        return _flatten_objects(iter_tbx_concepts(path), None)
    if suffix in ARROW_SUFFIXES or path.is_dir():
        from isogloss.formats.tables.record_batches import list_parts, read_part_batches

        return flatten_batches(read_part_batches(list_parts(path) or [path], path).batches)
    delimiter, rows = split_delimited(path, encoding, is_free_text)
    return Rows(rows, (), delimiter)


def collect_rows(rows: Iterable[tuple[int, list[str]]], location: object) -> dict[int, list[str]]:
    """Return the `rows` that are not blank by line number, within the limit on cells."""
    collected, width = {}, 0
    for count, (number, cells) in enumerate(rows, 1):
        if len(cells) > width or count % SAMPLE_ROW_COUNT == 0:
            check_cell_count(location, count * (width := max(width, len(cells), 1)))
        if any(cells):
            collected[number] = cells
    return collected


def read_table(path: Path, encoding: str = "utf-8-sig", is_free_text: bool = False) -> Table:
    """Return the whole table `path`. In delimited text and workbooks, a header is still among the records."""
    parsed = parse_rows(path, encoding, is_free_text)
    return Table.from_rows(collect_rows(parsed.rows, path), parsed.header, str(path))


def stream_columns(path: Path, **requested: str | None) -> Iterator[tuple[str, ...]]:
    """Yield the cells that have the given roles from each row of the table `path`, in constant memory.

    Each keyword is a role, and its value names the column or is None. The roles `text` and `key` are then found by
    evidence, and a table without keys gives row numbers from 0. Any other role is the column of that name.
    """
    parsed = parse_rows(path, is_free_text=True)
    rows = (row for row in parsed.rows if any(row[1]))
    table = Table.from_rows(dict(islice(rows, SAMPLE_ROW_COUNT)), parsed.header, str(path), is_trimmed=False)
    labels = f"{TEXT_COLUMN}|{ID_COLUMN.pattern}"
    table = table.split_header([*requested, *requested.values()], lambda cells: match_names(cells, labels))
    names = table.column_names
    samples = [[cells[index] for cells in table.records] for index in range(len(names))]
    columns: dict[str, int | None] = {}
    for role in sorted(requested, key="key".__eq__):
        if role == "text":
            columns[role] = select_text_column(path, names, samples, requested[role])
        elif role == "key":
            unused = [() if index in columns.values() else cells for index, cells in enumerate(samples)]
            columns[role] = select_key_column(path, names, unused, requested[role])
        else:
            columns[role] = select_column(path, role, "its header", names, requested[role] or role)
    indices = [columns[role] for role in requested]
    for number, cells in enumerate(chain(table.records, (cells for _, cells in rows))):
        yield tuple(
            str(number) if index is None else unescape_formula(cells[index]) if index < len(cells) else ""
            for index in indices
        )


def flatten_batches(batches: Iterable[Any]) -> Rows:
    """Return the rows of Arrow record `batches`, without their columns of vectors."""
    textual = (
        b.select([i for i, f in enumerate(b.schema) if not re.search("list<.*(float|double)", str(f.type))])
        for b in batches
    )
    return _flatten_objects(chain.from_iterable(batch.to_pylist() for batch in textual))


def _flatten_objects(objects: Iterator[Mapping[Any, object]], sample_count: int | None = SAMPLE_ROW_COUNT) -> Rows:
    """Return a row for each of `objects`, with a column for each dotted name in the first `sample_count`."""

    def iter_leaves(members: Mapping[Any, object], prefix: str = "") -> Iterator[tuple[str, str]]:
        for name, value in members.items():
            if isinstance(value, dict):
                yield from iter_leaves(value, f"{prefix}{name}.")
            else:
                yield f"{prefix}{name}", _format_cell(value)

    records = (dict(iter_leaves(members)) for members in objects)
    sample = list(islice(records, sample_count))
    names = list(dict.fromkeys(chain.from_iterable(sample)))
    rows = ([record.get(name, "") for name in names] for record in chain(sample, records))
    return Rows(enumerate(rows, 1), () if all(map(str.isdecimal, names)) else names)


def _format_cell(value: object) -> str:
    """Return a typed value as text. A workbook stores an integer as a float."""
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(_format_cell, value))
    if isinstance(value, float) and (value.is_integer() or math.isnan(value)):
        return "" if math.isnan(value) else str(int(value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value).strip(" \t")


def get_sheet_format(path: Path) -> str:
    """Return the suffix of the format in which `write_sheet` would write a lexicon to `path`."""
    return get_output_format(path, (*SHEETS, ".tbx"), TEXT_SHEETS)


def write_sheet(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[Cell]], names: Sequence[str] = ("source", "target")
) -> None:
    """Write a table such that a spreadsheet runs no formula in it. TBX takes its languages from the space `names`."""
    suffix = get_sheet_format(path)
    with open_atomic_output(path) as output, open_compressed(output, path) as file:
        if suffix == ".xlsx":
            write_workbook(file, path, [header, *rows])
        elif suffix == ".tbx":
            from isogloss.formats.tables.tbx import write_tbx

            write_tbx(file, header, rows, names)
        elif suffix in JSON_SUFFIXES:
            objects = [json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) for row in rows]
            text = "[\n" + ",\n".join(objects) + "\n]\n" if suffix == ".json" else "".join(f"{o}\n" for o in objects)
            file.write(text.encode("utf-8", "backslashreplace"))
        else:
            for row in (header, *rows):
                line = ("," if suffix == ".csv" else "\t").join(map(_encode_cell, row))
                file.write(f"{line}\n".encode("utf-8", "surrogateescape"))


def _encode_cell(cell: Cell) -> str:
    """Return `cell` as text, which is "" for None. A string has its line breaks and any formula escaped."""
    if isinstance(cell, str):
        return escape_cell(escape_formula(LINE_BREAK.sub(lambda match: ascii(match[0])[1:-1], cell)))
    return "" if cell is None else str(cell)
