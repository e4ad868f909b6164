"""Selecting the fields of a table that hold its vectors and its keys."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from isogloss.core.errors import InputError
from isogloss.core.table import ID_COLUMN, NUMBER, format_names, match_names, select_column
from isogloss.formats.tables.dialects import POSTGRES_NULL
from isogloss.formats.tables.roles import select_key_column
from isogloss.formats.vectors.fields import PACKED_TYPES, FieldPath, convert_to_strings, is_string, iter_fields
from isogloss.formats.vectors.stream import TRAIN_ADVICE
from isogloss.formats.vectors.text_layout import BARE_LIST, BRACKETED_LIST, INTEGER, SPARSE_VECTOR

type FieldKind = Literal["floats", "integers", "bytes", "sparse", "float", "integer", "null", "other"]

DIMENSION_NAME = re.compile(r"(.*?)(\d+(?:\.0*)?(?:e\+\d+)?)", re.IGNORECASE)
VECTOR_NAME = re.compile(r".*(emb|vec)[^.]*|(.*\.)?values", re.IGNORECASE)
# Set by hand: the rows that decide a key, the cells that decide a type, and the length below which a list of floats
# is more likely coordinates than an embedding.
SAMPLE_ROW_COUNT, SAMPLE_CELL_COUNT, MIN_EMBEDDING_LENGTH = 1000, 20, 16


class Field(NamedTuple):
    """A column or a nested field: its dotted name, its path, what it holds, and its values in one batch."""

    name: str
    path: FieldPath
    kind: FieldKind
    cells: Any


def list_fields(batch: Any, is_legacy: bool = False) -> list[Field]:
    """Return the leaf fields of `batch`. With `is_legacy`, omit nested ones, which release 0.2 did not read."""
    fields = [
        Field(".".join(map(str, (name, *path[1:]))), path, _classify_values(cells), cells)
        for index, name in enumerate(batch.schema.names)
        for path, cells in iter_fields(batch.column(index), (index,))
        if len(path) == 1 or not is_legacy
    ]
    sparse = {field.path[:-1] for field in fields if field.path[-1] == "indices" and field.cells.drop_null()}
    return [field._replace(kind="sparse") if field.path[:-1] in sparse else field for field in fields]


def _classify_values(cells: Any) -> FieldKind:
    """Return what an Arrow array holds: by its type, or for strings by what most of the first values look like."""
    if is_string(cells) or cells.type == pa.null():
        sample = [text for text in cells.drop_null()[:SAMPLE_CELL_COUNT].to_pylist() if text not in {"", POSTGRES_NULL}]
        if not sample or len(match_names(sample, INTEGER)) == len(sample):
            return "integer" if sample else "null"
        list_kind: FieldKind = "floats" if any("." in text for text in sample) else "integers"
        patterns: dict[re.Pattern[str], FieldKind] = {
            NUMBER: "float", SPARSE_VECTOR: "sparse", BRACKETED_LIST: list_kind, BARE_LIST: "integers",
        }  # fmt: skip
        return next((kind for p, kind in patterns.items() if len(match_names(sample, p)) > len(sample) / 2), "other")
    if pa.types.is_map(cells.type):
        return "sparse" if pa.types.is_floating(cells.type.item_type) else "other"
    item_type = getattr(cells.type, "value_type", None)
    if item_type == pa.uint8() or "binary" in str(cells.type).partition("<")[0]:
        return "bytes"
    if pa.types.is_floating(item_type or cells.type):
        return "floats" if item_type else "float"
    if pa.types.is_integer(item_type or cells.type):
        return "integers" if item_type else "integer"
    return "other"


def _group_numbered(fields: Sequence[Field], is_legacy: bool) -> dict[str, list[Field]]:
    """Return each run of numbered columns, such as V1 to V300, under a name such as "V*", ordered by number."""
    by_stem = defaultdict(list)
    for field in fields:
        if len(field.path) == 1 and (match := DIMENSION_NAME.fullmatch(field.name)):
            by_stem[match[1]].append((field.path if is_legacy else float(match[2]), field))
    groups = {}
    for stem, members in by_stem.items():
        # Text between the first and last numeric columns is corrupt data, which must be reported and not skipped.
        if len(span := [index for index, (_, field) in enumerate(members) if field.kind in {"float", "integer"}]) > 1:
            groups[f"{stem}*"] = [field for _, field in sorted(members[span[0] : span[-1] + 1], key=lambda m: m[0])]
    return groups


def select_vector_fields(
    fields: Sequence[Field], requested: str | None, location: object, is_legacy: bool
) -> tuple[str, list[Field], str | None]:
    """Return the name of the vectors, their one field or their field for each dimension, and their packed type.

    Args:
        fields: The table's fields, apart from a key that the caller named.
        requested: A field, the stem of numbered columns, a range FIRST:LAST, or FIELD:TYPE for packed bytes.
        location: The table, as messages name it.
        is_legacy: Apply the rules of release 0.2.
    """
    names = [field.name for field in fields]
    first, _, last = (requested or "").rpartition(":")
    if first and requested not in names and first in names and last in names:
        return f"{first}:{last}", list(fields[names.index(first) : names.index(last) + 1]) or [fields[0]], None
    packed_type = last if requested not in names and last in PACKED_TYPES else None
    groups = _group_numbered(fields, is_legacy)
    if is_legacy and len(unnumbered := [field for field in fields if field.kind == "float"]) > 1:
        groups[""] = unnumbered
    members, names = [[field] for field in fields] + list(groups.values()), names + list(groups)
    stems = {name.rstrip("_.-*"): name for name in groups}
    if requested is not None and requested not in names:
        requested = first if packed_type else stems.get(requested.rstrip("_.-"), requested)

    def find_fields(*kinds: FieldKind) -> list[int]:
        return [index for index, field in enumerate(fields) if field.kind in kinds]

    named = match_names(names, VECTOR_NAME, find_fields("floats", "integers", "bytes"))
    named += match_names(names, r"(.*\.)?(embedding|vector)s?", find_fields("null"))
    long = [index for index in find_fields("floats") if _estimate_length(fields[index]) >= MIN_EMBEDDING_LENGTH]
    numbered = [index for index in range(len(fields), len(names)) if names[index]]
    real = [index for index in numbered if any(field.kind == "float" for field in members[index])]
    # Lists of integers are more often token ids than vectors, so they rank after floats.
    evidence: list[Sequence[int]] = [
        sorted({*named, *long}) * (not is_legacy),
        find_fields("floats"),
        real,
        find_fields("integers", "bytes"),
        numbered,
    ]
    evidence += [range(len(fields), len(names)), find_fields("sparse")[:1]]
    if requested is None and not any(evidence):
        advice = f"Name it, or a range FIRST:LAST, with --column. {TRAIN_ADVICE}"
        raise InputError(f"{location} has no evident column of vectors among {format_names(names)}. {advice}")
    index = select_column(location, "vectors", "--column", names, requested, *evidence)
    _check_dense(members[index][0], packed_type, location, is_legacy)
    return names[index], members[index], packed_type


def _estimate_length(field: Field) -> int:
    """Return the length of the first non-null value of `field`, or its count of decimal points if it is a string."""
    value = next(iter(field.cells.drop_null()[:1].to_pylist()), ())
    return value.count(".") if isinstance(value, str) else len(value)


def _check_dense(field: Field, packed_type: str | None, location: object, is_legacy: bool) -> None:
    """Raise InputError if `field` holds sparse vectors, or bytes whose type the caller has not given."""
    if field.kind == "sparse":
        advice = "Reduce them to dense ones, as with sklearn.decomposition.TruncatedSVD(300).fit_transform(matrix)"
        raise InputError(f"{location}: {field.name!r} holds sparse vectors. {advice}.")
    if field.kind == "bytes" and not (packed_type or is_legacy):
        advice = f"Give their type with --column {field.name}:TYPE, one of {', '.join(PACKED_TYPES)}"
        raise InputError(f"{location}: {field.name!r} holds bytes, which may be packed numbers. {advice}.")


def select_key_field(fields: Sequence[Field], requested: str | None, location: object, is_legacy: bool) -> Field | None:
    """Return the field among `fields` that identifies the rows, or None if none does.

    It is the field named `requested`, or else is inferred from the first `SAMPLE_ROW_COUNT` rows.
    """

    def is_eligible(field: Field) -> bool:
        """Return True if the type of `field` can hold keys: strings, integers, UUIDs or, unless legacy, other ids."""
        arrow_type = field.cells.type
        is_decimal, is_binary = pa.types.is_decimal(arrow_type), field.kind == "bytes" and not arrow_type.num_fields
        is_plain = is_string(field.cells) or field.kind == "integer" or isinstance(arrow_type, pa.UuidType)
        if field.kind == "float" and ID_COLUMN.fullmatch(field.name):  # pandas stores ids with gaps as floats
            return not is_legacy
        if is_decimal or is_binary:
            return not is_legacy and (is_binary or arrow_type.scale <= 0)
        return is_plain and field.kind in {"integer", "other"} and 0 not in field.path[1:]

    fields = [field for field in fields if field.name == requested or is_eligible(field)]
    samples = [convert_to_strings(field.cells[:SAMPLE_ROW_COUNT]) for field in fields]
    # MongoDB wraps a typed value in an object, as in _id.$oid.
    names = [field.name if field.name == requested else field.name.partition(".$")[0] for field in fields]
    nested = [index for index, field in enumerate(fields) if len(field.path) > 1 and "." in names[index]]
    index = select_key_column(location, names, samples, requested, nested, is_legacy)
    return None if index is None else fields[index]
