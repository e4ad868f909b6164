"""Writing a table of vectors as delimited text or JSON lines."""

import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
from msgspec import Raw

from isogloss.compute.threads import map_streaming
from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import split_suffix
from isogloss.formats.tables.csv_escaping import escape_cell
from isogloss.formats.tables.dialects import Dialect
from isogloss.formats.vectors.replacement import (
    format_vectors,
    is_from_json,
    plan_columns,
    replace_arrow_vectors,
    replace_json_vectors,
)
from isogloss.formats.vectors.stream import Block, Columns, VectorStream

# The text before the first number, the separator after it, and the text after the last number.
VECTOR_TEXT = re.compile(r"([^-+.\d]*)[-+.\deE]+([,;| ] ?).*[\d.] *([^\d.]*)", re.DOTALL)
_encode_json = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def write_json_lines(stream: VectorStream, file: IO[bytes]) -> Generator[int]:
    """Write `stream` to `file` as one JSON object a line, and yield each block's row count."""
    columns = stream.columns
    assert columns is not None

    def serialize_block(block: Block) -> tuple[int, bytes]:
        names, copied, order = plan_columns(block.batch.schema.names, columns, stream.dimensions)
        keeps_none = not is_from_json(block.batch)  # there, None is an absent field and null is `Raw`
        lines = []
        for vector, *values in zip(_iter_json_vectors(block, columns), *_get_values(block, copied), strict=True):
            members = zip(names, map((values + vector).__getitem__, order), strict=True)
            lines.append(_encode_json({name: value for name, value in members if value is not None or keeps_none}))
        return len(lines), b"\n".join([*lines, b""])

    for row_count, text in map_streaming(serialize_block, stream.blocks):
        file.write(text)
        yield row_count


def _get_values(block: Block, indices: list[int]) -> list[list[Any]]:
    """Return the Python values of each column of `block.batch` whose index is in `indices`."""
    return [_convert_to_python(block.batch.column(index)) for index in indices]


def _convert_to_python(cells: Any) -> list[Any]:
    """Return the values of the Arrow array `cells`. JSON text becomes `Raw`, so that it is copied exactly."""
    values: list[Any] = cells.to_pylist()
    return [text and Raw(text.encode()) for text in values] if isinstance(cells.type, pa.JsonType) else values


def _iter_json_vectors(block: Block, columns: Columns) -> Iterator[list[Any]]:
    """Yield, for each row of `block`, the JSON values of the output's vector columns."""
    cells = block.batch.column(columns.vector[0])
    if len(columns.vector) > 1:
        empty = [None] * block.matrix.shape[1]
        yield from (list(map(Raw, numbers.split())) if numbers else empty for numbers in format_vectors(block))
    elif isinstance(cells.type, pa.JsonType):
        yield from ([text and Raw(text)] for text in replace_json_vectors(cells, block, columns.nested_path))
    elif columns.nested_path:
        yield from ([value] for value in replace_arrow_vectors(cells, block, columns.nested_path).to_pylist())
    else:
        yield from ([numbers and Raw(b"[%b]" % numbers.replace(b" ", b","))] for numbers in format_vectors(block))


def write_delimited(
    stream: VectorStream, file: IO[bytes], path: Path, suffix: str, template: Path | None
) -> Generator[int]:
    """Write `stream` to `file` as CSV or TSV, and yield each block's row count. See `write_table` for the parameters.

    Delimited input keeps its dialect, unless `suffix` asks for another delimiter than that of `template`.
    """
    columns = stream.columns
    assert columns is not None
    dialect, delimiter = columns.dialect, "," if suffix == ".csv" else "\t"
    is_preserved = dialect is not None and (
        (dialect.delimiter == "\t") == (suffix == ".tsv") or (template and split_suffix(template)[1]) == suffix
    )
    if dialect is None or not is_preserved:
        dialect = Dialect(delimiter, True, "", [], dialect is None or dialect.has_header, b"", "\n")
    serializer = _DelimitedSerializer(dialect, columns, is_preserved)
    expected_names = None
    for row_count, names, text in map_streaming(serializer.serialize_block, stream.blocks):
        if expected_names is None:
            file.write(serializer.serialize_header(expected_names := names))
        if names != expected_names:
            raise InputError(f"Cannot write {path}: later rows have other columns than the first. Choose .jsonl.")
        file.write(text)
        yield row_count


class _DelimitedSerializer:
    """Formats rows in `dialect`. If that `is_preserved` from the input, so is the notation of the vectors."""

    def __init__(self, dialect: Dialect, columns: Columns, is_preserved: bool) -> None:
        self.dialect, self.columns, self.is_preserved = dialect, columns, is_preserved
        self.delimiter, self.newline = dialect.delimiter.encode(), dialect.newline.encode()
        self.special = re.compile(f'["\r\n{re.escape(dialect.delimiter)}]')
        example = columns.example if is_preserved else ""
        notation = VECTOR_TEXT.fullmatch(example)
        self.opening, self.separator, self.closing = map(str.encode, notation.groups() if notation else "[,]")
        self.has_decimal_comma = len(columns.vector) > 1 and "," in example

    def serialize_header(self, names: list[str]) -> bytes:
        """Return the bytes before the first row of a table with the columns `names`."""
        if names == self.dialect.names or not self.dialect.has_header:
            return self.dialect.preamble
        return self.delimiter.join(self._format_cell(name or None) for name in names) + self.newline

    def serialize_block(self, block: Block) -> tuple[int, list[str], bytes]:
        """Return the row count of `block`, its output's column names, and its rows as text."""
        names, copied, order = plan_columns(block.batch.schema.names, self.columns, block.matrix.shape[1])
        lines = []
        for vector, *values in zip(self._iter_vector_cells(block), *_get_values(block, copied), strict=True):
            cells = [*map(self._format_cell, values), *vector]
            lines.append(self.delimiter.join(map(cells.__getitem__, order)))
        return len(lines), names, self.newline.join([*lines, b""])

    def _format_cell(self, value: Any) -> bytes:
        """Return `value` as one UTF-8 cell of the dialect: its null marker for None, and JSON for a non-string."""
        if value is not None and not isinstance(value, str):
            text = _encode_json(value).decode()
            value = None if text == "null" else msgspec.json.decode(text) if text[0] == '"' else text
        if value is None or not self.dialect.is_quoted:
            return str(self.dialect.null if value is None else value).encode()
        if value == self.dialect.null or self.special.search(value):
            return b'"%b"' % value.replace('"', '""').encode()
        return str(value if self.is_preserved else escape_cell(value)).encode()

    def _iter_vector_cells(self, block: Block) -> Iterator[list[bytes]]:
        """Yield, for each row of `block`, the cells of the output's vector columns."""
        if self.columns.nested_path:
            yield from (list(map(self._format_cell, values)) for values in _iter_json_vectors(block, self.columns))
            return
        is_wide, old_cells = len(self.columns.vector) > 1, block.batch.column(self.columns.vector[0])
        separator = b"," if self.has_decimal_comma else b"" if is_wide else self.separator
        pattern = b'"%b"' if self.dialect.is_quoted and self.delimiter in separator else b"%b"
        for index, numbers in enumerate(format_vectors(block)):
            if numbers is None:
                cell = self._format_cell(old_cells[index].as_py() if self.is_preserved else None)
                yield [cell] * (block.matrix.shape[1] if is_wide else 1)
            elif not is_wide:
                yield [pattern % (self.opening + numbers.replace(b" ", separator) + self.closing)]
            elif self.has_decimal_comma:
                yield [pattern % number for number in numbers.replace(b".", b",").split()]
            else:
                yield numbers.split()
