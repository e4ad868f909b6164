"""The fields of a record batch, nested ones included, and their conversion to keys and matrices."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import compute

from isogloss.core.arrays import Floats
from isogloss.core.table import NUMBER
from isogloss.formats.tables.json_records import split_json
from isogloss.formats.tables.record_batches import make_json_columns

type FieldPath = tuple[Any, ...]
"""A column's index, followed by a name for each level of struct or JSON object, and 0 for each level of list."""

PACKED_TYPES = ("float32", "float16", "bfloat16", "float64", "int8", "uint8", "bits")
MAX_DEPTH = 8
MAX_MEMBER_COUNT = 200  # an object with more members is data, such as token weights, and not a record; set by hand
JSON_CONTAINER = re.compile(r'\{(?!\s*"\d+"\s*:\s*-?\d)|\[\s*[\[{]')  # neither a vector nor a sparse one


class InvalidRowError(Exception):
    """Its arguments are the index of a row within its batch, and what is wrong with the row."""


def is_string(cells: Any) -> bool:
    """Return True if the Arrow array `cells` holds strings."""
    return cells.type in {pa.string(), pa.large_string()}


def _split_children(cells: Any) -> dict[Any, Any]:
    """Return the arrays one level inside `cells`, by name. Of a list of containers, only item 0 is returned.

    A JSON object with more than `MAX_MEMBER_COUNT` members counts as empty.
    """
    if isinstance(cells.type, pa.JsonType):
        texts = cells.storage.to_pylist()
        records = [split_json(text.encode()) if text and JSON_CONTAINER.match(text) else {} for text in texts]
        children = make_json_columns([r if len(r) <= MAX_MEMBER_COUNT or 0 in r else {} for r in records], "A field")
        return {name: child for name, child in children.items() if isinstance(name, str) or name < 2}
    if pa.types.is_struct(cells.type):
        return {field.name: child for field, child in zip(cells.type, cells.flatten(), strict=True)}
    if type(cells) in {pa.ListArray, pa.LargeListArray} and cells.type.value_type.num_fields:
        lengths, starts = np.asarray(cells.value_lengths().fill_null(0)), np.asarray(cells.offsets)[:-1]
        return {index: cells.values.take(pa.array(starts + index, mask=lengths <= index)) for index in (0, 1)}
    return {}


def _decode_values(cells: Any) -> Any:
    """Return `cells` without dictionary encoding, views or extension types. A JSON scalar becomes its text."""
    if isinstance(cells.type, pa.JsonType):
        texts = (None if text == "null" else text for text in cells.storage.to_pylist())
        return pa.array([msgspec.json.decode(t) if t and t[0] == '"' else t for t in texts], pa.string())
    if isinstance(cells, pa.ExtensionArray) and not isinstance(cells.type, pa.UuidType):
        return cells.storage
    if pa.types.is_dictionary(cells.type):
        return cells.dictionary_decode()
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def iter_fields(cells: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    """Yield the path and decoded values of each leaf field in the array `cells`, whose own path is `path`.

    A field whose path has `MAX_DEPTH` components counts as a leaf.
    """
    children = _split_children(cells) if len(path) < MAX_DEPTH else {}
    if not children:
        yield path, _decode_values(cells)
    for name, child in children.items():
        yield from () if name == 1 else iter_fields(child, (*path, name))


def get_field(batch: Any, path: FieldPath) -> Any:
    """Return the decoded values of the field of `batch` at `path`, which are null where the field is absent."""
    cells = batch.column(path[0])
    for name in path[1:]:
        children = _split_children(cells)
        if 1 in children and children[1].null_count < len(cells):
            raise InvalidRowError(children[1].is_valid().index(True).as_py(), "it holds several vectors, not one")
        cells = children.get(name, pa.nulls(len(cells)))
    return _decode_values(cells)


def convert_to_strings(cells: Any) -> list[str]:
    """Return the values of `cells` as strings: empty for null, and hexadecimal for bytes that are not text."""

    def format_value(value: object) -> str:
        if isinstance(value, bytes):
            text = value.decode(errors="replace")
            return text if text.isprintable() and "\N{REPLACEMENT CHARACTER}" not in text else value.hex()
        return "" if value is None else str(value)

    return [value if type(value) is str else format_value(value) for value in cells.to_pylist()]


def convert_to_lists(cells: Any, packed_type: str | None) -> Any:
    """Return a list array with each row's numbers, from lists, from text, or from bytes of type `packed_type`."""
    if packed_type:
        from ml_dtypes import bfloat16

        dtype = {"bits": np.uint8, "bfloat16": bfloat16}.get(packed_type, packed_type)
        rows: list[Any] = cells.to_pylist()
        for index, row in enumerate(rows):
            try:
                content = base64.b64decode(row, validate=True) if isinstance(row, str) else bytes(row or b"")
                values = np.frombuffer(content, dtype)
            except (ValueError, TypeError) as error:
                raise InvalidRowError(index, f"its vector is not packed {packed_type} ({error})") from None
            rows[index] = np.float32(2.0 * np.unpackbits(values) - 1 if packed_type == "bits" else values)
        return pa.array(rows, pa.list_(pa.float32()))
    if not is_string(cells):
        return pa.nulls(len(cells), pa.list_(pa.float32())) if cells.type == pa.null() else cells
    example = cells.drop_null()[:1].to_pylist()
    if example and re.search(r"np\.|dtype|device", example[0]):
        cells = compute.replace_substring_regex(cells, r"np\.\w+\(|\)|,\s*(dtype|device)=.*", "")
    cells = compute.ascii_trim(cells, "[]{}() \t\r\narytenso\\N")  # also array(, tensor( and \N
    cells = compute.if_else(compute.equal(cells, ""), None, cells)
    separator = re.search("[,;|]", max(cells[:64].to_pylist(), key=lambda text: len(text or ""), default="") or ",")
    return compute.split_pattern(cells, separator[0]) if separator else compute.ascii_split_whitespace(cells)


def convert_to_floats(cells: Any, values_per_row: int = 1) -> Floats:
    """Return `cells` as float32, with NaN for null. Text may have blanks around it and a decimal comma."""
    if is_string(cells):
        # Parsing through float64 rounds as the other readers do, so a fingerprint is independent of the format.
        for clean in (lambda text: text, compute.ascii_trim_whitespace, _normalize_numbers):
            with suppress(pa.ArrowInvalid):
                return convert_to_floats(clean(cells).cast(pa.float64()))
        index, text = next((i, t) for i, t in enumerate(cells.to_pylist()) if t and not NUMBER.fullmatch(t))
        cause = "NumPy abbreviated the vector when it was saved" if text.strip() == "..." else "expected a number"
        raise InvalidRowError(index // values_per_row, f"{cause}; found {text[:30]!r}")
    return np.asarray(cells.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))


def _normalize_numbers(cells: Any) -> Any:
    """Return the Arrow strings `cells` trimmed, with points for decimal commas, and null for empty or NULL markers."""
    cells = compute.replace_substring(compute.utf8_trim_whitespace(cells), ",", ".")
    return compute.if_else(compute.is_in(cells, pa.array(["", r"\N"], cells.type)), None, cells)
