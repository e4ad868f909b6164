"""Parsing tables into streams of Arrow record batches: Parquet, Arrow, delimited text, JSON and data frames."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import batched, chain
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from msgspec import Raw
from pyarrow import compute, csv, parquet

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import MAX_LINE_BYTES, PrefixedReader, check_cell_count, wrap_read_errors
from isogloss.formats.files.unsupported import reject_unsupported_format
from isogloss.formats.tables.dialects import Dialect
from isogloss.formats.tables.json_records import iter_json_records

BATCH_ROWS = 2048
PARQUET_BUFFER_BYTES = 1 << 22
PART_SUFFIXES = ({".parquet", ".pq"}, {".arrow", ".feather"})
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Batches(NamedTuple):
    """A table that is being parsed.

    Attributes:
        batches: Its record batches, which can be consumed once. An empty binary table has one empty batch.
        row_count: The total, if the format declares it.
        first_line: The line number of the first row, if the table is text.
        dialect: That of delimited text, whose columns are all strings.
    """

    batches: Iterator[Any]
    row_count: int | None = None
    first_line: int | None = None
    dialect: Dialect | None = None


def list_parts(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory`, or else its Arrow files, with part 2 before part 10.

    Symbolic links are followed. Names that start with a dot or an underscore are skipped, as Spark does, and so are
    the caches of a Hugging Face data set.
    """
    if directory.is_dir():
        reject_unsupported_format(directory)
    paths, visited = [], set()
    for parent, children, names in directory.walk(follow_symlinks=True):
        visited.add(parent.resolve())
        children[:] = [name for name in children if name[0] not in "._" and (parent / name).resolve() not in visited]
        paths += [parent / name for name in names if not re.match(r"[._]|cache-.*\.arrow", name)]
    paths.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(30), path.as_posix()))
    return next(filter(None, ([path for path in paths if path.suffix.lower() in s] for s in PART_SUFFIXES)), [])


def read_part_batches(paths: Sequence[Path], location: Path) -> Batches:
    """Stream the Parquet or Arrow files `paths`, which hold the content of the file or directory `location`.

    A directory level NAME=VALUE adds a string column, as in Hive's partitioning.
    """

    def is_parquet(path: Path) -> bool:
        with wrap_read_errors(path), path.open("rb") as file:
            return path.suffix.lower() in PART_SUFFIXES[0] or file.read(4) == b"PAR1"

    def iter_batches() -> Iterator[Any]:
        """Yield the record batches of each part, with its Hive partition values appended as string columns."""
        for path in paths:
            levels = path.relative_to(location).parts[:-1] if location.is_dir() else ()
            partition = dict(level.split("=", 1) for level in levels if "=" in level)
            with wrap_read_errors(path if location.is_dir() else location):
                for batch in _iter_parquet(path) if is_parquet(path) else _iter_arrow(path):
                    for name, value in partition.items():
                        if name not in batch.schema.names:
                            cell = pa.scalar(None if value == HIVE_NULL else unquote(value), pa.string())
                            batch = batch.append_column(name, pa.repeat(cell, len(batch)))
                    yield batch

    def count_rows(path: Path) -> int:
        with wrap_read_errors(path if location.is_dir() else location):
            return int(parquet.read_metadata(path).num_rows)

    return Batches(iter_batches(), sum(map(count_rows, paths)) if is_parquet(paths[0]) else None)


def _iter_parquet(path: Path) -> Iterator[Any]:
    """Yield the Parquet file `path` as record batches of at most `BATCH_ROWS` rows, even if it has no rows."""
    # In pyarrow's default of nanoseconds, an INT96 timestamp after the year 2262 overflows.
    options = {"buffer_size": PARQUET_BUFFER_BYTES, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with parquet.ParquetFile(path, **options) as file:
        yield from file.iter_batches(BATCH_ROWS) if file.metadata.num_rows else _split_batches(file.schema_arrow, ())


def _iter_arrow(path: Path) -> Iterator[Any]:
    """Yield the record batches of `path`, a memory-mapped Arrow IPC file or stream, as `_split_batches` splits them."""
    with pa.memory_map(str(path)) as file:
        is_file = file.read_at(6, 0) == b"ARROW1"
        reader = pa.ipc.open_file(file) if is_file else pa.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield from _split_batches(reader.schema, batches)


def _split_batches(schema: Any, batches: Any) -> Iterator[Any]:
    """Yield `batches` in slices of at most BATCH_ROWS rows, or one empty batch of `schema` if there are no rows."""
    slices = (batch.slice(start, BATCH_ROWS) for batch in batches for start in range(0, len(batch), BATCH_ROWS))
    yield next(slices, None) or pa.RecordBatch.from_pylist([], schema)
    yield from slices


def make_json_columns(records: Sequence[Mapping[Any, Raw]], location: object) -> dict[Any, Any]:
    """Return one array of type `pa.json_()` for each field of `records`. A cell is null where its field is absent."""
    names = dict.fromkeys(chain.from_iterable(records))
    check_cell_count(location, len(names) * len(records))
    return {name: pa.array([bytes(r[name]) if name in r else None for r in records], pa.json_()) for name in names}


def read_json_batches(prefix: bytes, file: IO[bytes], path: Path) -> Batches:
    """Stream JSON records, with each value as its exact JSON text. Typed columns would change mixed values."""

    def iter_batches() -> Iterator[Any]:
        for records in batched(iter_json_records(prefix, file, path), BATCH_ROWS, strict=False):
            with wrap_read_errors(path):
                batch = pa.record_batch({str(name): cells for name, cells in make_json_columns(records, path).items()})
                batch.validate(full=True)  # the encoding of undecoded values is not yet checked
            yield batch

    return Batches(iter_batches(), first_line=1)


def read_delimited_batches(prefix: bytes, file: IO[bytes], path: Path, dialect: Dialect) -> Batches:
    """Stream delimited text with every cell as a string, so that the id 007 and the word null are unchanged."""
    names, skipped_count = list(map(str, range(len(dialect.names)))), len(dialect.preamble.splitlines())
    errors: list[str] = []

    def handle_invalid_row(row: Any) -> str:
        if not row.text.strip(f"{dialect.delimiter} \t"):
            return "skip"
        counts = f"expected {row.expected_columns} columns but found {row.actual_columns}"
        errors.append(f"{path}, line {skipped_count + row.number}: {counts}.")
        return "error"

    options = (
        csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES, column_names=names),
        csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.is_quoted and '"',
            newlines_in_values=dialect.is_quoted,
            invalid_row_handler=handle_invalid_row,
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[dialect.null],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )

    def iter_batches() -> Iterator[Any]:
        """Yield the record batches without their empty rows. A parse error becomes an InputError."""
        try:
            with csv.open_csv(PrefixedReader(file, path, prefix[len(dialect.preamble) :]), *options) as reader:
                for batch in reader:
                    if all(cells.null_count for cells in batch.columns):  # spreadsheets save empty rows as ",,,"
                        batch = batch.filter(reduce(compute.or_, (cells.is_valid() for cells in batch.columns)))
                    yield batch.rename_columns(dialect.names)
        except pa.ArrowInvalid as error:
            if row := re.search(r"Row #(\d+).*invalid UTF8", str(error)):
                errors.append(f"{path}, line {skipped_count + int(row[1])}: the text is not UTF-8. Save it as UTF-8.")
            if "straddl" in str(error):
                errors.append(f"{path}: a row must be under {MAX_LINE_BYTES >> 20} MiB. Check for an unclosed quote.")
            if "Empty CSV" in str(error):
                yield from _split_batches(pa.schema([(name, pa.string()) for name in dialect.names]), ())
                return
            raise InputError(errors[0] if errors else f"Cannot read {path}: {str(error)[:200]}") from None

    return Batches(iter_batches(), None, skipped_count + 1, dialect)


def read_frame_batches(frame: Any, name: object) -> Batches:
    """Stream a pandas or polars frame or an Arrow table. A pandas index is a column, unless it counts from 0."""
    with wrap_read_errors(f"the table {name}"):
        if hasattr(frame, "reset_index"):
            table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=list(frame.index[:1]) != [0] or None)
        else:
            table = pa.table(frame)
    return Batches(_split_batches(table.schema, table.to_batches()), len(table))
