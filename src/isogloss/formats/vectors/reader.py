"""Reading vectors from any supported file, whose format is identified by its content."""

import io
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from isogloss.core.errors import InputError, check_count
from isogloss.core.keys import RowNumbers, is_alphabetical, make_keys
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.core.storage import allocate_matrix
from isogloss.core.table import check_column_names, format_names
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import SourceRowIndex, Vectors
from isogloss.formats.files.inputs import PREFIX_BYTES, PathLike, ensure_seekable, open_decompressed, split_suffix
from isogloss.formats.files.unsupported import reject_unsupported_format
from isogloss.formats.tables.dialects import Dialect
from isogloss.formats.vectors.faiss_index import is_faiss_index, stream_faiss_index
from isogloss.formats.vectors.matrices import is_matrix, stream_matrix
from isogloss.formats.vectors.models import FASTTEXT_MAGIC, is_spacy, read_fasttext, read_spacy
from isogloss.formats.vectors.stream import TRAIN_ADVICE, Block, VectorStream, stream_vectors
from isogloss.formats.vectors.text_layout import detect_layout
from isogloss.formats.vectors.word2vec import read_bare_numbers, read_word2vec
from isogloss.formats.wordlists.frequencies import make_frequency_key
from isogloss.formats.wordlists.vocabulary_reader import read_word_list

log = logging.getLogger(__name__)

MAX_ELEMENTS = 2**35
MIN_MAPPED_BYTES = 1 << 28  # a smaller matrix is copied, so that its file may be overwritten while it is in use
ARROW_MAGICS = (b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff")  # Parquet, and Arrow's file and stream formats


def load_vectors(
    path: PathLike,
    name: str | None = None,
    *,
    max_words: int | None = None,
    words: PathLike | None = None,
    frequencies: PathLike | None = None,
    frequency_columns: Sequence[str] = (),
    key: str | None = None,
    column: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Vectors:
    """Return the vectors in a file. Of a repeated key, the first row is kept.

    Args:
        path: A file in any [format](formats.md#vectors), a directory of Parquet or Arrow parts, or a spaCy pipeline.
        name: What alignments call this space. The default is the file's stem.
        max_words: Read only this many of the most frequent words; about 200,000 suits published files. A file in
            alphabetical order is read whole.
        words: The word list of a bare matrix. The default is a `.words` file beside it, if any.
        frequencies: A frequency list or a language code, by which to sort the rows.
        frequency_columns: The frequency list's column of words, and optionally its column of counts or ranks.
        key: The column that identifies a table's rows, such as "id" or "metadata.id".
        column: The column that holds its vectors: a name, the stem of numbered columns, a range "first:last", or
            "name:float16" for packed bytes.
        progress: Called with the number of rows read.
    """
    source = make_vector_source(path, max_words, words, frequencies, key, column, frequency_columns)
    return read_vector_source(source, name or get_default_name(Path(path)), progress)


def make_vector_source(
    path: PathLike,
    max_words: int | None = None,
    words: PathLike | None = None,
    frequencies: PathLike | None = None,
    key: str | None = None,
    column: str | None = None,
    frequency_columns: Sequence[str] = (),
) -> VectorSource:
    """Return the validated arguments of `load_vectors`, with absolute paths."""
    is_language = isinstance(frequencies, str) and frequencies.isalpha() and not Path(frequencies).is_file()
    return VectorSource(
        Path(path).absolute(),
        None if max_words is None else check_count("max_words", max_words, 1),
        None if words is None else Path(words).absolute(),
        None if frequencies is None else str(frequencies) if is_language else Path(frequencies).absolute(),
        key,
        column,
        frequency_columns=check_column_names("frequency_columns", frequency_columns, 1, 2),
    )


def get_default_name(path: Path) -> str:
    """Return the stem of `path`, ignoring compression suffixes."""
    return path.resolve().name.removesuffix(".parquet") if path.is_dir() else split_suffix(path)[0]


@contextmanager
def open_vectors(
    source: VectorSource, encoding: str = "utf-8", needs_keys: bool = True, default_dimensions: int | None = None
) -> Iterator[VectorStream]:
    """Yield a stream of every row of a file, in the file's order.

    Args:
        source: The file, its word list and its columns.
        encoding: That of the words in word2vec's formats.
        needs_keys: If False, a table's rows are numbered unless `source.key` is given, so no key can be ambiguous.
        default_dimensions: The dimension count of a table that is empty or all null, which is otherwise an error.
    """
    with ExitStack() as stack:
        stream = _open_stream(source, stack, encoding, needs_keys, default_dimensions)
        if isinstance(stream.blocks, Generator):  # no thread may still be reading when the file is closed
            stack.enter_context(closing(stream.blocks))
        yield stream if source.words is None else _attach_word_list(stream, source)


def _open_stream(
    source: VectorSource, stack: ExitStack, encoding: str, needs_keys: bool, default_dimensions: int | None
) -> VectorStream:
    """Return the stream from the reader of the source's format. `stack` takes over the open files."""
    path, is_directory = source.path, source.path.is_dir()
    if is_directory and is_spacy(path):
        return stream_vectors(read_spacy(source))
    file: IO[bytes] = io.BytesIO() if is_directory else stack.enter_context(open_decompressed(path))
    reject_unsupported_format(path, prefix := file.read(PREFIX_BYTES))
    is_binary = prefix.startswith((*ARROW_MAGICS, FASTTEXT_MAGIC)) or is_matrix(prefix) or is_faiss_index(prefix)
    seekable = stack.enter_context(ensure_seekable(path, prefix, file)) if is_binary else path
    if is_matrix(prefix) or is_faiss_index(prefix):
        return (stream_matrix if is_matrix(prefix) else stream_faiss_index)(seekable, source)
    layout = "word2vec" if is_binary or is_directory or source.literal else detect_layout(prefix, path)
    if is_directory or prefix.startswith(ARROW_MAGICS) or layout == "json" or isinstance(layout, Dialect):
        # Only a table pays for importing pyarrow.
        from isogloss.formats.tables import record_batches
        from isogloss.formats.vectors.table_reader import stream_table

        if isinstance(layout, Dialect):
            table = record_batches.read_delimited_batches(prefix, file, path, layout)
        elif layout == "json":
            table = record_batches.read_json_batches(prefix, file, path)
        elif parts := record_batches.list_parts(path) if is_directory else [seekable]:
            table = record_batches.read_part_batches(parts, path)
        else:
            raise InputError(f"{path} holds neither Parquet parts nor one spaCy pipeline. {TRAIN_ADVICE}")
        return stream_table(table, source, needs_keys, default_dimensions)
    if source.column is not None or (source.key is not None and source.words is None):
        raise InputError(f"{path} is not a table, so it has no columns for --key or --column to name.")
    if prefix.startswith(FASTTEXT_MAGIC):
        return stream_vectors(read_fasttext(seekable, path))
    if layout == "bare numbers":
        return read_bare_numbers(prefix, file, path)
    return read_word2vec(prefix, file, path, encoding)


def _attach_word_list(stream: VectorStream, source: VectorSource) -> VectorStream:
    """Return `stream` keyed by `source.words`. The rows are counted first, since the count reveals a header."""
    if stream.kind != "row numbers":
        raise InputError(f"{source.path} has words of its own, so it takes no word list.")
    if stream.mapped is not None:
        words = read_word_list(source, len(stream.mapped[1]))
    else:
        with open_vectors(replace(source, words=None, key=None), needs_keys=False) as counted:
            words = read_word_list(source, sum(len(block.words) for block in counted.blocks))

    def iter_blocks() -> Iterator[Block]:
        start = 0
        for block in stream.blocks:
            keys = words[start : start + len(block.words)]
            yield Block(keys, block.matrix[: len(keys)])
            start += len(keys)

    mapped = stream.mapped and (words, stream.mapped[1])
    return VectorStream(stream.dimensions, len(words), iter_blocks(), mapped=mapped)


def read_vector_source(
    source: VectorSource, name: str, progress: ProgressCallback = ignore_progress, limits_tables: bool = True
) -> Vectors:
    """Return the rows that `source` describes, as the space `name`. Their `origin` has the limit that was applied.

    With `limits_tables` False, `source.max_words` is only a default, which does not apply to a table.
    """
    null_rows: list[int] = []
    with open_vectors(source) as stream:
        if stream.columns is not None and not limits_tables:
            source = replace(source, max_words=None)
        reported = replace(stream, blocks=_report_progress(stream, source, progress, null_rows))
        if source.frequencies is None:
            vectors = collect_vectors(reported, source.path, source.max_words, by_rank=not source.literal)
        else:
            vectors = _collect_by_frequency(reported, source)
    if columns := stream.columns:
        keys = "no keys" if columns.key_name is None else f"keys in {columns.key_name!r}"
        nulls = f"; {len(null_rows):,} have no vector (row {format_names(null_rows)})" * bool(null_rows)
        log.info(f"{source.path}: {len(vectors):,} rows; vectors in {columns.vector_name!r}, {keys}{nulls}.")
    is_limited = len(vectors) == source.max_words
    total = stream.expected_rows if is_limited else len(vectors)
    if repeat_count := len(vectors) - len(distinct := vectors.vocabulary.distinct_rows):
        log.warning(f"{source.path}: {repeat_count:,} rows repeat an earlier word and were left out.")
    source = replace(source, max_words=None) if len(vectors) > (source.max_words or len(vectors)) else source
    vectors = vectors.select(distinct).renamed(name)
    vectors.origin, vectors.file_rows = source, SourceRowIndex(distinct, total)
    return vectors


def _report_progress(
    stream: VectorStream, source: VectorSource, progress: ProgressCallback, null_rows: list[int]
) -> Iterator[Block]:
    """Yield the blocks of `stream`, calling `progress` for each and adding the rows with no vector to `null_rows`."""
    limit = None if source.frequencies else source.max_words
    total, row_count = min(filter(None, (stream.expected_rows, limit)), default=None), 0
    for block in stream.blocks:
        null_rows += [] if block.is_null is None else (np.flatnonzero(block.is_null) + row_count + 1).tolist()
        row_count += len(block.words)
        progress(Progress(f"reading {source.path.name}", min(row_count, total or row_count), total))
        yield block


def collect_vectors(stream: VectorStream, path: object, max_words: int | None = None, by_rank: bool = False) -> Vectors:
    """Return the first `max_words` rows of `stream`, repeated keys included. `path` names it in messages.

    With `by_rank`, the limit is meant to keep the most frequent words, so an alphabetical file is read whole.

    A memory-mapped matrix of at least `MIN_MAPPED_BYTES` is not copied. Raises InputError if the rows hold more than
    `MAX_ELEMENTS` values.
    """

    def check_size(row_count: int) -> None:
        if row_count > (limit := MAX_ELEMENTS // stream.dimensions):
            raise InputError(
                f"{path} is too large to hold: the limit at {stream.dimensions} dimensions is {limit:,} words. "
                "Read fewer with --max-words, and with --frequencies if the most frequent do not come first. "
                "`isogloss apply` streams a file of any size."
            )

    if stream.mapped is not None and stream.mapped[1].nbytes >= MIN_MAPPED_BYTES:
        all_keys, stored = stream.mapped
        check_size(row_count := _resolve_limit(stream, path, all_keys, max_words, by_rank) or len(all_keys))
        keys = RowNumbers(range(row_count)) if stream.kind == "row numbers" else all_keys[:row_count]
        return Vectors(keys, stored[:row_count], str(path))
    expected_count = min(filter(None, (stream.expected_rows, max_words)), default=0)
    check_size(expected_count if stream.expected_rows else 0)
    words: list[str] = []
    row_count, matrix = 0, allocate_matrix(min(expected_count, MAX_ELEMENTS // stream.dimensions), stream.dimensions)
    for block in stream.blocks:
        words += () if stream.kind == "row numbers" else block.words
        start, row_count = row_count, row_count + len(block.words)
        if max_words is not None and row_count > max_words:
            max_words = _resolve_limit(stream, path, words, max_words, by_rank)
            row_count = max_words or row_count
        check_size(max(row_count, 0 if max_words else stream.expected_rows or 0))
        if row_count > len(matrix):
            filled, matrix = matrix[:start], allocate_matrix(2 * row_count, stream.dimensions)
            matrix[:start] = filled
            del filled
        matrix[start:row_count] = block.matrix[: row_count - start]
        if row_count < start + len(block.words):
            break
    if not row_count:
        raise InputError(f"{path} holds no vectors.")
    keys = RowNumbers(range(row_count)) if stream.kind == "row numbers" else make_keys(words[:row_count], stream.kind)
    return Vectors(keys, matrix[:row_count], str(path), compose=stream.compose)


def _resolve_limit(
    stream: VectorStream, path: object, words: Sequence[str], max_words: int | None, by_rank: bool
) -> int | None:
    """Return and log the number of rows to keep, or None for all, given the `words` read so far."""
    if max_words is None or (stream.mapped is not None and max_words >= len(stream.mapped[0])):
        return None
    if by_rank and stream.kind in {None, "words"} and is_alphabetical(words):
        log.warning(f"{path} is in alphabetical order, so all of it is read. --frequencies keeps its frequent words.")
        return None
    total = f" of {stream.expected_rows:,}" if stream.expected_rows else ""
    level, unit = (logging.INFO, "words") if stream.columns is None else (logging.WARNING, "rows")
    log.log(level, f"{path}: using the first {max_words:,}{total} {unit}.")
    return max_words


def _collect_by_frequency(stream: VectorStream, source: VectorSource) -> Vectors:
    """Return the `source.max_words` most frequent rows, buffering at most twice as many. Unlisted words go last."""
    sort_key = make_frequency_key(source)

    def select_most_frequent(blocks: list[Block]) -> Vectors:
        vectors = collect_vectors(replace(stream, expected_rows=None, blocks=iter(blocks), mapped=None), source.path)
        order = np.array(sorted(range(len(vectors)), key=lambda row: sort_key(vectors.words[row]))[: source.max_words])
        return Vectors(vectors.vocabulary.select(order).as_ranked(), vectors.rows[order], compose=stream.compose)

    if stream.kind == "row numbers":
        raise InputError(f"{source.path} has no words to sort by frequency. Name its word list with --words.")
    buffered: list[Block] = []
    for block in stream.blocks:
        buffered.append(block)
        if source.max_words and sum(len(part.words) for part in buffered) > 2 * source.max_words:
            buffered = list(stream_vectors(select_most_frequent(buffered)).blocks)
    vectors = select_most_frequent(buffered)
    if sort_key(vectors.words[0])[0] == np.inf:
        raise InputError(f"No word of {source.path} is in the frequency list {source.frequencies}.")
    return vectors
