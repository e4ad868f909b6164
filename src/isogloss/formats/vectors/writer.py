"""Writing vectors in constant memory, in the format that the output's suffix implies."""

import io
import re
import shutil
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from isogloss.compute.threads import map_streaming
from isogloss.core.errors import InputError
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.core.vector_source import WORD_LIST_SUFFIX
from isogloss.formats.files.inputs import COMPRESSION_FORMATS, PathLike
from isogloss.formats.files.outputs import get_output_format, is_device, open_atomic_output, open_compressed
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.vectors.faiss_index import write_faiss_index
from isogloss.formats.vectors.stream import Block, VectorStream, stream_vectors
from isogloss.formats.vectors.word2vec import NUMBER

COMPRESSIBLE_FORMATS = (".vec", ".bin", ".csv", ".tsv", ".jsonl", ".ndjson")
FORMATS = (*COMPRESSIBLE_FORMATS, ".npy", ".faiss", ".parquet", ".pq", ".arrow", ".feather", ".ipc")
UNWRITABLE_CHARACTER = re.compile(r"[\0\r\n]")


def save_vectors(vectors: object, path: PathLike) -> None:
    """Write `vectors` to `path` without loss, in the [format](formats.md#vectors) that its suffix implies."""
    write_stream(stream_vectors(as_vectors(vectors, "vectors")), Path(path))


def get_vector_format(path: Path) -> str:
    """Return the suffix of the vector format to write to `path`. It is ".vec" for ".txt" and for no suffix."""
    return get_output_format(path, FORMATS, COMPRESSIBLE_FORMATS)


def is_table(path: Path) -> bool:
    """Return True if the suffix of the output `path` is that of a table format."""
    return get_vector_format(path) not in {".vec", ".bin", ".npy", ".faiss"}


def list_output_files(path: Path) -> list[Path]:
    """Return every file that writing vectors to `path` replaces."""
    return [path, path.with_suffix(WORD_LIST_SUFFIX)] if get_vector_format(path) in {".npy", ".faiss"} else [path]


def write_stream(
    stream: VectorStream, path: Path, progress: ProgressCallback = ignore_progress, template: Path | None = None
) -> None:
    """Write `stream` to `path` atomically and without loss, reporting the rows written to `progress`.

    A table keeps the dialect or compression of `template`, the file that `stream` was read from.
    """
    suffix, row_count = get_vector_format(path), 0
    with ExitStack() as stack:
        if is_table(path):
            from isogloss.formats.vectors.table_writer import write_table  # pyarrow takes a while to import

            file = stack.enter_context(open_compressed(stack.enter_context(open_atomic_output(path)), path))
            block_lengths = write_table(stream, file, path, suffix, template)
        elif suffix == ".faiss":
            block_lengths = write_faiss_index(stream, path)
        else:
            block_lengths = write_rows(stream, path, suffix)
        for count in stack.enter_context(closing(block_lengths)):
            row_count += count
            progress(Progress(f"writing {path.name}", row_count, stream.expected_rows))


def write_rows(
    stream: VectorStream, path: Path, suffix: str, lossless: bool = True, encoding: str = "utf-8"
) -> Generator[int]:
    """Write `stream` to `path` as word2vec text, word2vec binary or .npy, and yield each block's row count.

    Args:
        suffix: ".vec", ".bin" or ".npy", whatever `path` ends in.
        lossless: Write as many digits as float32 needs, instead of 6.
        encoding: That of the words.
    """
    format_header = partial(
        _format_npy_header if suffix == ".npy" else _format_word2vec_header, dimensions=stream.dimensions
    )
    encode = {".npy": _encode_npy_rows, ".bin": _encode_binary_rows}.get(suffix) or partial(
        _encode_text_rows, lossless=lossless
    )

    def serialize_block(block: Block) -> tuple[list[bytes], bytes]:
        words = _encode_words(block.words, encoding)
        return words, encode(words, block)

    with ExitStack() as stack:
        file, *word_lists = (
            stack.enter_context(open_atomic_output(output_path))
            for output_path in (list_output_files(path) if suffix == ".npy" else [path])
        )
        # The header holds the number of rows, which is certain only at the end.
        writes_directly = (
            stream.expected_rows is not None and path.suffix.lower() not in COMPRESSION_FORMATS and not is_device(path)
        )
        body = (
            file
            if writes_directly
            else stack.enter_context(TemporaryFile(dir=None if is_device(path) else path.parent))
        )
        row_count, header_size = 0, body.write(format_header(stream.expected_rows or 0))
        for words, data in map_streaming(serialize_block, stream.blocks):
            body.write(data)
            for word_list in word_lists:
                word_list.write(b"\n".join([*words, b""]))
            row_count += len(words)
            yield len(words)
        if writes_directly and len(format_header(row_count)) == header_size:
            file.seek(0)
            file.write(format_header(row_count))
        else:
            if writes_directly:
                body = _spool_to_file(file, stack.enter_context(TemporaryFile(dir=path.parent)))
            compressed_file = stack.enter_context(open_compressed(file, path))
            compressed_file.write(format_header(row_count))
            body.seek(header_size)
            shutil.copyfileobj(body, compressed_file)


def _spool_to_file(file: IO[bytes], spool: IO[bytes]) -> IO[bytes]:
    """Move the content of `file` to `spool`, leaving `file` empty, and return `spool`."""
    file.seek(0)
    shutil.copyfileobj(file, spool)
    file.seek(0)
    file.truncate()
    return spool


def _encode_words(words: Sequence[str], encoding: str) -> list[bytes]:
    """Return `words` in `encoding`. Raise InputError if one is empty, has a line break or NUL, or cannot be encoded."""
    for word in words:
        if not word or UNWRITABLE_CHARACTER.search(word):
            raise InputError(
                f"The word {word!r} cannot be written: it is empty, or holds a line break or NUL. Parquet can hold it."
            )
    try:
        return [word.encode(encoding, "surrogateescape") for word in words]
    except UnicodeEncodeError as error:
        raise InputError(f"The word {error.object!r} cannot be written in {encoding}.") from None


def _format_word2vec_header(row_count: int, dimensions: int) -> bytes:
    """Return the first line of a word2vec file, which declares `row_count` and `dimensions`."""
    return b"%d %d\n" % (row_count, dimensions)


def _format_npy_header(row_count: int, dimensions: int) -> bytes:
    """Return the .npy version 1.0 header of a C-order float32 matrix of shape (`row_count`, `dimensions`)."""
    buffer = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (row_count, dimensions)}
    np.lib.format.write_array_header_1_0(buffer, layout)
    return buffer.getvalue()


def _encode_npy_rows(words: list[bytes], block: Block) -> bytes:
    """Return the matrix of `block` as little-endian float32 bytes. `words` is unused."""
    return block.matrix.astype("<f4", copy=False).tobytes()


def _encode_binary_rows(words: list[bytes], block: Block) -> bytes:
    """Return `words` and the rows of `block` in binary word2vec format, with underscores for spaces in a word."""
    # The format ends a word at its first blank, so phrases are joined as word2vec itself joins them.
    entries = zip(words, block.matrix.astype("<f4", copy=False), strict=True)
    return b"".join(b"%b %b\n" % (word.replace(b" ", b"_"), row.tobytes()) for word, row in entries)


def _encode_text_rows(words: list[bytes], block: Block, lossless: bool) -> bytes:
    """Return `words` and the rows of `block` as word2vec text. With `lossless`, every float32 value round-trips."""
    from isogloss.formats.vectors import float_text_kernels  # which loads numba

    parts: list[bytes | memoryview] = []
    for word, line in zip(words, float_text_kernels.as_lines(block.matrix, lossless), strict=True):
        holds_number = b" " in word and any(map(NUMBER.fullmatch, word.split()[1:]))
        parts += word, b"\t" if holds_number else b" ", line  # the tab shows where the word ends
    return b"".join(parts)
