"""Streaming the keys and vectors of a table's record batches."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from isogloss.compute.threads import map_streaming
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError
from isogloss.core.keys import KeyKind, RowNumbers
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import check_dimensions, find_invalid_row
from isogloss.formats.tables.csv_escaping import unescape_formula
from isogloss.formats.tables.record_batches import Batches
from isogloss.formats.tables.roles import classify_keys, select_text_column
from isogloss.formats.vectors.fields import (
    InvalidRowError,
    convert_to_floats,
    convert_to_lists,
    convert_to_strings,
    get_field,
    is_string,
)
from isogloss.formats.vectors.stream import Block, Columns, VectorStream
from isogloss.formats.vectors.table_columns import (
    SAMPLE_ROW_COUNT,
    Field,
    list_fields,
    select_key_field,
    select_vector_fields,
)

MAX_NULL_BATCH_COUNT = 200  # how far to look ahead for a first vector in an unnamed column; set by hand


def stream_table(
    table: Batches, source: VectorSource, needs_keys: bool = True, default_dimensions: int | None = None
) -> VectorStream:
    """Return the stream of the vectors in `table`. The parameters are those of `open_vectors`."""
    location, is_legacy = source.path, source.legacy_columns
    requested_key = None if source.words else source.key
    leading, (name, vector, packed_type), dimensions = _find_vectors(table.batches, source)
    if not (dimensions := dimensions or default_dimensions or 0):
        raise InputError(f"{location} holds no vectors: the column {name!r} has no values.")
    check_dimensions(dimensions, location)
    paths, names = [field.path for field in vector], leading[-1].schema.names
    first = next((batch for batch in leading if len(batch)), leading[0])
    range_index = None if is_legacy else _get_range_index(first, table.row_count)

    def append_index(batch: Any, start: int) -> Any:
        if range_index is None:
            return batch
        return batch.append_column(range_index[0], pa.array(range_index[1][start : start + len(batch)], pa.int64()))

    excluded = set(paths)
    others = [f for f in list_fields(append_index(first[:SAMPLE_ROW_COUNT], 0), is_legacy) if f.path not in excluded]
    key = select_key_field(others, requested_key, location, is_legacy) if needs_keys or requested_key else None
    kind: KeyKind = classify_keys(key.name, convert_to_strings(key.cells)) if key else "row numbers"
    clean_key = key and _make_key_cleaner(key, kind == "words" and bool(table.first_line), is_legacy)

    def read_block(item: tuple[int, Any]) -> Block:
        """Return the validated block for `item`, which is the index of a record batch's first row and that batch."""
        start, batch = item
        try:
            if not table.first_line and (absent := {names[path[0]] for path in paths} - set(batch.schema.names)):
                raise InvalidRowError(0, f"its part has no column {min(absent)!r}")
            batch = _conform_batch(batch, names)
            matrix, is_null = _read_matrix([get_field(batch, path) for path in paths], dimensions, packed_type)
            if (index := find_invalid_row(matrix)) is not None:
                raise InvalidRowError(index, "its vector holds NaN, a huge value or a gap")
            keys: Sequence[str] = RowNumbers(range(start, start + len(batch)))
            if key is not None:
                keys = _read_keys(append_index(batch, start), key, is_null, clean_key)
            return Block(keys, matrix, batch, is_null)
        except InvalidRowError as invalid:
            index, cause = invalid.args
            row = f"line {table.first_line + start + index}" if table.first_line else f"row {start + index + 1}"
            raise InputError(f"{location}, {row}: {cause}.") from None

    example = next(iter(vector[0].cells.drop_null()[:1].to_pylist()), "") if is_string(vector[0].cells) else ""
    columns = Columns(
        [path[0] for path in paths],
        key.path[0] if key and key.path[0] < len(names) else None,
        paths[0][1:],
        f"{name}:{packed_type}" if packed_type else name,
        key.name if key else None,
        table.dialect,
        example,
    )
    blocks = map_streaming(read_block, _iter_with_offsets(leading, table.batches))
    return VectorStream(dimensions, table.row_count, blocks, kind, columns=columns)


def _iter_with_offsets(leading: list[Any], rest: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    """Yield each batch with the index of its first row. `leading` is emptied, so that its batches are freed."""
    start = 0
    for batch in chain((leading.pop(0) for _ in range(len(leading))), rest):
        yield start, batch
        start += len(batch)


def _make_key_cleaner(key: Field, is_escaped: bool, is_legacy: bool) -> Callable[[str], str] | None:
    """Return the function that undoes what a format added to every key: ".0", padding, or a formula's escape."""
    if not is_legacy and key.kind == "float":
        return lambda text: text.removesuffix(".0")
    if not is_legacy and is_escaped and all(text != text.strip() for text in convert_to_strings(key.cells)):
        return str.strip
    return unescape_formula if is_escaped else None


def _read_keys(batch: Any, key: Field, is_null: NDArray[np.bool_], clean: Callable[[str], str] | None) -> list[str]:
    """Return the keys of `batch`, passed through `clean`. Only a row that `is_null` may lack one."""
    keys = convert_to_strings(get_field(batch, key.path))
    if not all(keys) and (unnamed := [index for index, text in enumerate(keys) if not (text or is_null[index])]):
        raise InvalidRowError(unnamed[0], f"it has no {key.name or 'key'}")
    return list(map(clean, keys)) if clean else keys


def _find_vectors(
    batches: Iterator[Any], source: VectorSource
) -> tuple[list[Any], tuple[str, list[Field], str | None], int]:
    """Read `batches` up to the first that has a vector. Return them, the selected fields and the dimension count."""
    leading: list[Any] = []
    selection, dimensions, error = None, 0, InputError(f"{source.path} holds no vectors.")
    for batch in batches:
        leading.append(_conform_batch(batch, leading[-1].schema.names) if leading else batch)
        fields = [field for field in list_fields(leading[-1], source.legacy_columns) if field.name != source.key]
        try:
            _, vector, packed_type = selection = select_vector_fields(
                fields, source.column, source.path, source.legacy_columns
            )
            if dimensions := len(vector) if len(vector) > 1 else _count_dimensions(vector[0], packed_type):
                break
        except InvalidRowError as invalid:
            raise InputError(f"{source.path}: {invalid.args[1]}.") from None
        except InputError as failure:  # text has no types, so a column that is null so far may hold the vectors
            selection, error = None, failure
            if all(field.kind != "null" for field in fields) or len(leading) > MAX_NULL_BATCH_COUNT:
                break
    if selection is None:
        raise error
    return leading, selection, dimensions


def iter_texts(stream: VectorStream, location: object, column: str | None = None) -> Iterator[tuple[Block, list[str]]]:
    """Yield each block of the table `stream` with the text of each row, from `column` or the evident text column."""
    if stream.columns is None:
        raise InputError(f"{location} is not a table, so it has no column of texts.")
    path = None
    for block in stream.blocks:
        if path is None:
            fields = [
                f for f in list_fields(block.batch[:SAMPLE_ROW_COUNT]) if f.kind == "other" and is_string(f.cells)
            ]
            names, samples = [field.name for field in fields], [convert_to_strings(field.cells) for field in fields]
            path = fields[select_text_column(location, names, samples, column)].path
        yield block, convert_to_strings(get_field(block.batch, path))


def _get_range_index(batch: Any, row_count: int | None) -> tuple[str, range] | None:
    """Return the name and labels of a pandas RangeIndex, which is stored as metadata, unless it is the default.

    The index is read from the schema of `batch`. The result is None if its length is not `row_count`.
    """
    for index in (batch.schema.pandas_metadata or {}).get("index_columns", ()):
        labels = range(index["start"], index["stop"], index["step"]) if isinstance(index, dict) else range(0)
        if labels and len(labels) == row_count and (index["name"] or labels != range(len(labels))):
            return str(index["name"] or "__index__"), labels
    return None


def _conform_batch(batch: Any, names: list[str]) -> Any:
    """Return `batch` with the columns `names` first and in that order. Parts and JSON objects may omit columns."""
    if (present := batch.schema.names) == names:
        return batch
    for name in (name for name in names if name not in present):
        batch = batch.append_column(name, pa.nulls(len(batch)))
    return batch.select([*names, *(name for name in present if name not in names)])


def _count_dimensions(field: Field, packed_type: str | None) -> int:
    """Return the most common length among the first `SAMPLE_ROW_COUNT` vectors in `field`, or 0 if it has none."""
    if field.kind not in {"floats", "integers", "null"} and not (packed_type or field.cells.type.num_fields):
        raise InvalidRowError(0, f"the column {field.name!r} does not hold vectors")
    lists = convert_to_lists(field.cells.drop_null()[:SAMPLE_ROW_COUNT], packed_type)
    lengths = np.asarray(compute.list_value_length(lists).drop_null())
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax()) or getattr(lists.type, "list_size", 0)


def _read_matrix(columns: list[Any], dimensions: int, packed_type: str | None) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the (rows, dimensions) matrix in `columns`, and a mask of the rows with no vector, which are zero."""
    if len(columns) > 1:
        matrix = np.array([convert_to_floats(cells) for cells in columns]).T.copy()
        is_null = np.zeros(len(matrix), np.bool_)
        if np.isnan(matrix[:, 0]).any():
            is_null = np.isnan(matrix).all(axis=1) & np.isin(convert_to_strings(columns[0]), ["", r"\N"])
            matrix[is_null] = 0
        return matrix, is_null
    lists = convert_to_lists(columns[0], packed_type)
    lengths = np.asarray(compute.list_value_length(lists).fill_null(0))
    if len(wrong := np.flatnonzero((lengths != dimensions) & (lengths != 0))):
        raise InvalidRowError(wrong[0], f"expected {dimensions} numbers but found {lengths[wrong[0]]}")
    try:
        values = convert_to_floats(lists.flatten(), dimensions).reshape(-1, dimensions)
    except InvalidRowError as invalid:
        raise InvalidRowError(np.flatnonzero(lengths)[invalid.args[0]], invalid.args[1]) from None
    if len(values) == len(lengths):
        return values, lengths == 0
    matrix = np.zeros((len(lengths), dimensions), np.float32)
    matrix[lengths > 0] = values
    return matrix, lengths == 0
