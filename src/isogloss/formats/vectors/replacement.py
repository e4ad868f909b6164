"""Replacing the vectors in a record batch, at any depth of nesting, while every other value stays as it is."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from isogloss.formats.tables.json_records import split_json
from isogloss.formats.vectors.float_text_kernels import as_lines
from isogloss.formats.vectors.stream import Block, Columns
from isogloss.formats.vectors.table_columns import DIMENSION_NAME


def plan_columns(names: Sequence[str], columns: Columns, dimensions: int) -> tuple[list[str], list[int], list[int]]:
    """Return the output's column names, the indices of the input columns that are copied, and the column order.

    The order indexes the copied columns followed by the new vector columns. If the input has a column for each
    dimension and `dimensions` differs from their count, they are replaced by newly numbered ones.
    """
    vector = columns.vector
    copied = sorted(set(range(len(names))) - set(vector))
    if len(vector) in {1, dimensions}:
        return list(names), copied, np.argsort([*copied, *vector]).tolist()
    stem = numbered[1] if (numbered := DIMENSION_NAME.fullmatch(names[vector[0]])) else "dimension"
    unordered = [*(names[index] for index in copied), *(f"{stem}{number}" for number in range(dimensions))]
    order = np.argsort([*copied, *[min(vector)] * dimensions], kind="stable").tolist()
    return [unordered[index] for index in order], copied, order


def is_from_json(batch: Any) -> bool:
    """Return True if `batch` was parsed from JSON, so that each column holds JSON text or is entirely absent."""
    return all(field.type == pa.json_() or field.type == pa.null() for field in batch.schema)


def format_vectors(block: Block) -> list[bytes | None]:
    """Return each vector of `block` as decimals separated by spaces, or None where the row has no vector."""
    assert block.is_null is not None
    lines = zip(as_lines(block.matrix), block.is_null.tolist(), strict=True)
    return [None if is_null else bytes(line[:-1]) for line, is_null in lines]


def replace_json_vectors(cells: Any, block: Block, path: Sequence[str | int]) -> list[bytes | None]:
    """Return the JSON texts in the array `cells`, with the value at `path` replaced by each vector of `block`."""

    def replace_value(text: Raw, path: Sequence[str | int], numbers: bytes) -> Raw:
        if not path:
            return Raw(b"[%b]" % numbers.replace(b" ", b","))
        members = split_json(text)
        members[path[0]] = replace_value(members[path[0]], path[1:], numbers)
        return Raw(msgspec.json.encode(members if isinstance(path[0], str) else list(members.values())))

    rows = zip(cells.storage.cast(pa.binary()).to_pylist(), format_vectors(block), strict=True)
    return [text if numbers is None else bytes(replace_value(Raw(text), path, numbers)) for text, numbers in rows]


def replace_arrow_vectors(cells: Any, block: Block, path: Sequence[str | int]) -> Any:
    """Return the Arrow array `cells`, with the field at `path` replaced by the vectors of `block`."""
    if not path:
        return _build_lists(cells, block)
    if isinstance(cells.type, pa.JsonType):
        return pa.array(replace_json_vectors(cells, block, path), cells.type)
    mask = cells.is_null()
    if pa.types.is_struct(cells.type):
        fields, children = list(cells.type), [cells.field(index) for index in range(cells.type.num_fields)]
        index = cells.type.get_field_index(path[0])
        children[index] = replace_arrow_vectors(children[index], block, path[1:])
        fields[index] = fields[index].with_type(children[index].type)
        return pa.StructArray.from_arrays(children, fields=fields, mask=mask)
    # The reader has checked that each list has at most one item.
    has_item = np.asarray(cells.value_lengths().fill_null(0)) > 0
    assert block.is_null is not None
    items = replace_arrow_vectors(
        cells.flatten(), block._replace(matrix=block.matrix[has_item], is_null=block.is_null[has_item]), path[1:]
    )
    list_type = _get_list_type(cells.type, items.type)
    return type(cells).from_arrays(np.r_[0, has_item.cumsum()], items, list_type, mask=mask)


def _get_list_type(previous: Any, value_type: Any, list_size: int = -1) -> Any:
    """Return a list type like `previous` whose items have `value_type`. A fixed size becomes `list_size`."""
    field = previous.value_field.with_type(value_type) if hasattr(previous, "value_field") else value_type
    if pa.types.is_large_list(previous):
        return pa.large_list(field)
    return pa.list_(field, list_size if pa.types.is_fixed_size_list(previous) else -1)


def _build_lists(previous: Any, block: Block) -> Any:
    """Return the vectors of `block` as lists like `previous`, in float32 unless those are float64.

    A row with no vector stays null, or stays an empty list.
    """
    assert block.is_null is not None
    is_double = getattr(previous.type, "value_type", None) == pa.float64()
    matrix = block.matrix.astype(np.float64 if is_double else np.float32, copy=False)
    list_type = _get_list_type(previous.type, pa.from_numpy_dtype(matrix.dtype), matrix.shape[1])
    is_null = block.is_null & np.asarray(previous.is_null()) if hasattr(previous, "offsets") else block.is_null
    mask = pa.array(is_null) if is_null.any() else None
    if pa.types.is_fixed_size_list(list_type):
        return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), type=list_type, mask=mask)
    values = pa.array((matrix[~block.is_null] if block.is_null.any() else matrix).ravel())
    array_class = pa.LargeListArray if pa.types.is_large_list(list_type) else pa.ListArray
    return array_class.from_arrays(np.r_[0, (~block.is_null).cumsum()] * matrix.shape[1], values, list_type, mask=mask)
