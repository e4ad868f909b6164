"""Writing a table of vectors as Parquet or as an Arrow file."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from isogloss.compute.threads import map_streaming
from isogloss.core.errors import InputError
from isogloss.formats.tables.record_batches import list_parts
from isogloss.formats.vectors.replacement import is_from_json, plan_columns, replace_arrow_vectors
from isogloss.formats.vectors.stream import Block, Columns, VectorStream

ROW_GROUP_BYTES = 1 << 25
# Schema metadata that repeats the type of each column, and is wrong once the vectors' type changes.
TYPE_METADATA_PREFIXES = (b"huggingface", b"org.apache.spark", b"parquet.avro", b"avro.schema")


def write_arrow(
    stream: VectorStream, file: IO[bytes], path: Path, is_parquet: bool, template: Path | None
) -> Generator[int]:
    """Write `stream` to `file`, and yield each row group's length. `write_table` describes the parameters."""
    assert stream.columns is not None
    batches = map_streaming(partial(_build_batch, stream.columns), stream.blocks)
    if (first := next(batches, None)) is None:
        raise InputError(f"Cannot write {path}: there are no rows.")
    batch, vector_names, json_names = first
    schema = _infer_schema(batch, json_names)
    tables = _group_batches((batch for batch, _, _ in chain([first], batches)), schema, path)
    if not is_parquet and "dictionary<" in schema.to_string():
        yield from _write_unified(tables, schema, file, path)
        return
    options = _get_parquet_options(schema, vector_names, template) if is_parquet else {}
    with (parquet.ParquetWriter if is_parquet else pa.ipc.new_file)(file, schema, **options) as writer:
        for table in tables:
            writer.write_table(table)
            yield len(table)


def _build_batch(columns: Columns, block: Block) -> tuple[Any, list[str], list[str]]:
    """Return the batch of `block` with its new vectors, the names of their columns, and those of JSON values."""
    batch, old_field = block.batch, block.batch.schema.field(columns.vector[0])
    names, copied, order = plan_columns(batch.schema.names, columns, block.matrix.shape[1])
    if len(columns.vector) == 1:
        vectors = [replace_arrow_vectors(batch.column(columns.vector[0]), block, columns.nested_path)]
    else:
        value_type = pa.float64() if old_field.type == pa.float64() else pa.float32()
        vectors = [pa.array(cells, value_type, mask=block.is_null) for cells in np.ascontiguousarray(block.matrix.T)]
    arrays = [*map(batch.column, copied), *vectors]
    fields = [*map(batch.schema.field, copied), *[old_field.with_type(vectors[0].type)] * len(vectors)]
    is_retyped = vectors[0].type != old_field.type or len(vectors) != len(columns.vector)
    metadata = {
        key: value
        for key, value in (batch.schema.metadata or {}).items()
        if not (is_retyped and key.startswith(TYPE_METADATA_PREFIXES))
    }
    schema = pa.schema([fields[index].with_name(name) for name, index in zip(names, order, strict=True)], metadata)
    vector_names = [name for name, index in zip(names, order, strict=True) if index >= len(copied)]
    json_names = [batch.schema.names[index] for index in copied] if is_from_json(batch) else []
    return pa.record_batch([arrays[index] for index in order], schema), vector_names, json_names


def _decode_json(cells: Any) -> list[Any]:
    """Return the Python value of each JSON text in the Arrow array `cells`. Null and empty cells are unchanged."""
    return [text and msgspec.json.decode(text) for text in cells.to_pylist()]


def _infer_schema(batch: Any, json_names: list[str]) -> Any:
    """Return the schema of `batch`, with the plain type of each JSON column whose values all have one.

    Objects and mixed values stay JSON, since a struct would add fields to some rows and change the type of others.
    """
    fields = list(batch.schema)
    for index in (index for index, field in enumerate(fields) if field.name in json_names):
        fields[index] = fields[index].with_type(pa.json_())
        with suppress(pa.ArrowException, OverflowError):
            inferred = pa.array(_decode_json(batch.column(index))).type
            if not any(kind in str(inferred) for kind in ("struct", "null")):
                fields[index] = fields[index].with_type(inferred)
    return pa.schema(fields, batch.schema.metadata)


def _group_batches(batches: Iterator[Any], schema: Any, path: Path) -> Iterator[Any]:
    """Yield tables of about ROW_GROUP_BYTES with `schema`, or raise InputError if a batch does not fit it."""

    def convert_column(cells: Any, field: Any) -> Any:
        is_decoded = isinstance(cells.type, pa.JsonType) and cells.type != field.type
        return (pa.array(_decode_json(cells)) if is_decoded else cells).cast(field.type)

    group, byte_count = [], 0
    for batch in batches:
        if batch.schema != schema:
            try:
                if batch.schema.names != schema.names:
                    raise ValueError(f"new column {batch.schema.names[-1]!r}")
                batch = pa.record_batch(list(map(convert_column, batch.columns, schema, strict=True)), schema)
            except (ValueError, OverflowError, pa.ArrowException) as error:
                cause = f"later rows have other columns or types than the first ({str(error)[:100]})"
                raise InputError(f"Cannot write {path}: {cause}. Choose .jsonl.") from None
        group.append(batch)
        if (byte_count := byte_count + batch.nbytes) >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group, schema)
            group, byte_count = [], 0
    if group:
        yield pa.Table.from_batches(group, schema)


def _write_unified(tables: Iterator[Any], schema: Any, file: IO[bytes], path: Path) -> Iterator[int]:
    """Write an Arrow file through a temporary Arrow stream, since the file format allows one dictionary a column."""
    with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        with pa.ipc.new_stream(spool_path := f"{directory}/stream", schema) as spool:
            for table in tables:
                spool.write_table(table)
                yield len(table)
        with pa.memory_map(spool_path) as mapped, pa.ipc.new_file(file, schema) as writer:
            writer.write_table(pa.ipc.open_stream(mapped).read_all().unify_dictionaries())


def _get_parquet_options(schema: Any, vector_names: list[str], template: Path | None) -> dict[str, Any]:
    """Return writer options that keep each column's codec and INT96 timestamps, as the Parquet `template` has them."""
    chunks = []
    with suppress(pa.ArrowException, OSError, IndexError):  # the template is not Parquet, or has no rows
        if template and (template.is_dir() or template.is_file()):
            row_group = parquet.read_metadata(list_parts(template)[0] if template.is_dir() else template).row_group(0)
            chunks = list(map(row_group.column, range(row_group.num_columns)))
    codecs = {chunk.path_in_schema: chunk.compression.replace("UNCOMPRESSED", "NONE") for chunk in chunks}
    default_codec = next((codec for codec in codecs.values() if codec != "NONE"), "NONE" if codecs else "SNAPPY")
    parquet.write_metadata(schema, buffer := pa.BufferOutputStream())
    leaves = parquet.read_metadata(pa.BufferReader(buffer.getvalue())).schema
    prefixes = tuple(f"{name}." for name in vector_names)
    # A dictionary, statistics and compression gain nothing on mapped vectors, and would double the time.
    others = [
        leaf.path
        for leaf in map(leaves.column, range(len(leaves)))
        if not (leaf.physical_type in {"FLOAT", "DOUBLE"} and f"{leaf.path}.".startswith(prefixes))
    ]
    return {
        "use_dictionary": others,
        "write_statistics": others,
        "compression": {leaf_path: codecs.get(leaf_path, default_codec) for leaf_path in others},
        "use_deprecated_int96_timestamps": any(chunk.physical_type == "INT96" for chunk in chunks),
    }
