"""Writing vectors as a table. Rows that were read from a table keep all their other columns."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from isogloss.core.errors import InputError
from isogloss.formats.tables.csv_escaping import escape_formula
from isogloss.formats.vectors.arrow_writer import write_arrow
from isogloss.formats.vectors.stream import Block, Columns, VectorStream
from isogloss.formats.vectors.text_table_writer import write_delimited, write_json_lines

DELIMITED_SUFFIXES, JSON_SUFFIXES = {".csv", ".tsv"}, {".jsonl", ".ndjson"}


def write_table(
    stream: VectorStream, file: IO[bytes], path: Path, suffix: str, template: Path | None = None
) -> Generator[int]:
    """Write `stream` to `file` as a table, and yield each block's row count.

    Args:
        path: The output, as messages name it.
        suffix: The format to write.
        template: The file or directory that `stream` was read from, whose dialect or compression is kept.
    """
    if stream.columns is None:
        stream = _add_batches(stream, path, suffix in DELIMITED_SUFFIXES)
    if suffix in DELIMITED_SUFFIXES:
        return write_delimited(stream, file, path, suffix, template)
    if suffix in JSON_SUFFIXES:
        return write_json_lines(stream, file)
    return write_arrow(stream, file, path, suffix in {".parquet", ".pq"}, template)


def _add_batches(stream: VectorStream, path: Path, is_delimited: bool) -> VectorStream:
    """Return `stream` as if read from a table of its keys and vectors. Delimited text gets a column per dimension."""
    key_name = {"row numbers": None, "ids": "id"}.get(stream.kind or "words", "word")
    vector_names = list(map(str, range(stream.dimensions))) if is_delimited else ["vector"]

    def add_batch(block: Block) -> Block:
        keys = map(escape_formula, block.words) if is_delimited and key_name == "word" else block.words
        try:
            arrays = {key_name: pa.array(list(keys), pa.string())} if key_name else {}
        except UnicodeEncodeError as error:
            raise InputError(f"Cannot write {path}: the word {error.object!r} is not UTF-8. Choose .vec.") from None
        batch = pa.record_batch(arrays | dict.fromkeys(vector_names, pa.nulls(len(block.matrix))))
        return block._replace(batch=batch, is_null=np.zeros(len(batch), np.bool_))

    start = int(key_name is not None)
    columns = Columns(list(range(start, start + len(vector_names))), 0 if key_name else None)
    return replace(stream, blocks=map(add_batch, stream.blocks), columns=columns)
