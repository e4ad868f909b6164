"""Reading word2vec's text and binary formats, GloVe's text without a header, and bare numbers."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import IO

import numpy as np

from isogloss.compute.threads import map_streaming
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.core.vectors import check_dimensions, find_invalid_row
from isogloss.formats.files.inputs import BLOCK_BYTES, MAX_LINE_BYTES, split_suffix, strip_bom
from isogloss.formats.vectors.stream import TRAIN_ADVICE, Block, VectorStream
from isogloss.formats.vectors.text_layout import WORD2VEC_HEADER

log = logging.getLogger(__name__)

NUMBER = re.compile(rb"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
NOT_TEXT = re.compile(rb"[^\t-\r -~]")


def read_word2vec(prefix: bytes, file: IO[bytes], path: Path, encoding: str = "utf-8") -> VectorStream:
    """Return the stream of the text or binary vectors in `prefix` and the rest of `file`, with words in `encoding`."""
    prefix = strip_bom(prefix)
    if not prefix.strip():
        raise InputError(f"{path} is empty.")
    if header := WORD2VEC_HEADER.match(prefix):
        declared_count, dimensions, prefix = int(header[1]), int(header[2]), prefix[header.end() :]
    else:
        declared_count, dimensions = None, _count_dimensions(prefix, path)
    check_dimensions(dimensions, f"{path}, line 1")
    reader = _Reader(file, path, encoding, dimensions, declared_count)
    if header and _is_binary(prefix, dimensions, split_suffix(path)[1]):
        return VectorStream(dimensions, declared_count, reader.iter_binary_blocks(prefix))
    return VectorStream(
        dimensions, declared_count, reader.iter_text_blocks(prefix, header[0].count(b"\n") if header else 0)
    )


def read_bare_numbers(prefix: bytes, file: IO[bytes], path: Path) -> VectorStream:
    """Return the stream of the keyless rows in `prefix` and the rest of `file`, as `np.savetxt` writes them."""
    lines = strip_bom(prefix).splitlines(keepends=True)
    skipped = next(n for n, line in enumerate(lines) if line.strip() and NUMBER.fullmatch(line.split()[0]))
    check_dimensions(dimensions := mode(len(line.split()) for line in lines[skipped:][:9] if line.strip()), path)
    reader = _Reader(file, path, "ascii", dimensions, None, has_words=False)
    return VectorStream(dimensions, None, reader.iter_text_blocks(b"".join(lines[skipped:]), skipped), "row numbers")


def _count_trailing_numbers(line: bytes) -> int:
    """Count the numbers that end a line. The first field is a word even if it looks like one."""
    fields = line.split()[:0:-1]
    return next((count for count, field in enumerate(fields) if not NUMBER.fullmatch(field)), len(fields))


def _count_dimensions(prefix: bytes, path: Path) -> int:
    """Return the most common count of trailing numbers in the first 9 lines of `prefix`, which must not be 0."""
    if dimensions := mode(map(_count_trailing_numbers, prefix.strip().split(b"\n", 9)[:9])):
        return dimensions
    found = "text that is not UTF-8, or another format" if b"\0" in prefix else repr(prefix[:40])[1:]
    raise InputError(f"{path}, line 1: expected a word and its numbers; found {found}. {TRAIN_ADVICE}")


def _is_binary(body: bytes, dimensions: int, suffix: str) -> bool:
    """Return True if `body`, the bytes after the header, holds rows of `dimensions` binary floats instead of text.

    Unless the first line ends in decimal numbers, the `suffix` ".bin" or a non-text byte in the first row decides.
    """
    if _count_trailing_numbers(body.lstrip().partition(b"\n")[0]) >= max(2, dimensions // 2):
        return False
    return suffix == ".bin" or bool(NOT_TEXT.search(body.partition(b" ")[2][: 4 * dimensions]))


def _split_irregular_line(line: bytes, dimensions: int) -> tuple[bytes, list[bytes]]:
    """Return the word and the last `dimensions` fields of `line`, or raise ValueError with the cause."""
    if b"\r" in line.strip():
        raise ValueError("lines end in a bare carriage return; save the file with LF or CRLF")
    word, *fields = line.rsplit(None, dimensions)
    if len(fields) == dimensions - 1 and line[:2].isspace():  # the word is itself a blank
        word, fields = line[:1], [word.strip(), *fields]
    if len(fields) < dimensions:
        raise ValueError(f"expected {dimensions} numbers but found {_count_trailing_numbers(line)}")
    if surplus_count := _count_surplus_numbers(word, line[len(word) : len(word) + 1], fields):
        raise ValueError(f"expected {dimensions} numbers but found {dimensions + surplus_count}")
    for field in fields:
        if not NUMBER.fullmatch(field):
            raise ValueError(f"expected {dimensions} numbers but found {repr(field[:30])[1:]} among them")
    return word.lstrip() or word, fields


def _count_surplus_numbers(word: bytes, separator: bytes, fields: list[bytes]) -> int:
    """Count the numbers in the phrase `word` that may be surplus values, or a row that lost its line break."""
    if separator == b"\t" and b"\t" not in word:
        return 0
    parts = word.split()[1:]
    numbers = [part for part in parts if NUMBER.fullmatch(part)]
    is_lone = len(numbers) == 1 and (numbers[0] != parts[-1] or (numbers[0].isdigit() and b"." in fields[0]))
    return 0 if is_lone else len(numbers)  # as in "web 2.0 site", or "route 66" before decimals


class _InvalidLineError(Exception):
    """Its arguments are the index of a line within its chunk, and what is wrong with the line."""


@dataclass(frozen=True)
class _Reader:
    file: IO[bytes]
    path: Path
    encoding: str
    dimensions: int
    declared_count: int | None
    has_words: bool = True

    def iter_text_blocks(self, prefix: bytes, line_count: int) -> Iterator[Block]:
        """Yield the blocks of a text file, starting with the bytes `prefix`, and then check the header's row count.

        `line_count` is the number of lines before `prefix`, for the line numbers in error messages.
        """
        row_count, ends_cleanly = 0, True

        def iter_chunks() -> Iterator[bytes]:
            nonlocal ends_cleanly
            chunk = prefix
            while chunk:
                chunk += self.file.readline(MAX_LINE_BYTES)
                ends_cleanly = chunk.endswith(b"\n")
                yield chunk if ends_cleanly else chunk + b"\n"
                chunk = self.file.read(BLOCK_BYTES)

        try:
            for block, lines in map_streaming(self._parse_chunk, iter_chunks()):
                line_count += lines
                row_count += len(block.words)
                yield (
                    block
                    if self.has_words
                    else Block(RowNumbers(range(row_count - len(block.words), row_count)), block.matrix)
                )
        except _InvalidLineError as invalid:
            position, cause = invalid.args
            cause = cause if self.has_words else cause.replace(", in the row of '-'", "").replace(" of '-'", "")
            raise InputError(f"{self.path}, line {line_count + position + 1}: {cause}.") from None
        self._check_count(row_count, f"line {line_count}", ends_cleanly)

    def _parse_chunk(self, chunk: bytes) -> tuple[Block, int]:
        """Return the block of the complete lines in `chunk`, without blank ones, and the number of lines.

        Raises `_InvalidLineError` with the 0-based index in `chunk` of a line that is malformed or has an invalid
        value.
        """
        from isogloss.formats.vectors import float_text_kernels  # which loads numba

        if not self.has_words:  # a placeholder word makes the lines regular
            chunk = b"".join(b"-\t" + line if line.strip() else line for line in chunk.splitlines(keepends=True))
        text = np.frombuffer(chunk, np.uint8)
        lines = int(np.count_nonzero(text == float_text_kernels.NEWLINE))
        matrix = np.empty((lines, self.dimensions), np.float32)
        line_starts, word_ends = np.empty(lines + 1, np.int64), np.empty(lines, np.int64)
        float_text_kernels.read_lines(text, matrix, line_starts, word_ends)
        starts = line_starts.tolist()
        words = [chunk[a : max(a, b)] for a, b in zip(starts, word_ends.tolist(), strict=False)]
        for row in np.flatnonzero(word_ends == float_text_kernels.IRREGULAR).tolist():
            if (line := chunk[starts[row] : starts[row + 1]]).isspace():
                matrix[row] = 0
                continue
            try:
                words[row], fields = _split_irregular_line(line, self.dimensions)
            except ValueError as error:
                raise _InvalidLineError(row, f"{error}, in the row of {self._format_word(line)}") from None
            matrix[row] = np.clip([float(field) for field in fields], -1e38, 1e38)
        if (invalid := find_invalid_row(matrix)) is not None:
            raise _InvalidLineError(
                invalid, f"the row of {self._format_word(words[invalid])} holds NaN or a huge value"
            )
        if not all(words):
            matrix, words = matrix[[bool(word) for word in words]], list(filter(None, words))
        return self._make_block(words, matrix), lines

    def iter_binary_blocks(self, prefix: bytes) -> Iterator[Block]:
        """Yield the blocks of a binary file, starting with the bytes `prefix`, and then check the header's row count.

        Each row is a word, a space and `dimensions` little-endian float32 values.
        """
        row_bytes, row_count, chunk = 4 * self.dimensions, 0, prefix
        while True:
            words, values, offset = [], [], 0
            while (space_offset := chunk.find(b" ", offset)) >= 0 and space_offset + row_bytes < len(chunk):
                words.append(chunk[offset:space_offset].lstrip(b"\n"))
                offset = space_offset + 1 + row_bytes
                values.append(chunk[space_offset + 1 : offset])
            matrix = np.frombuffer(bytearray().join(values), "<f4").reshape(-1, self.dimensions)
            if (invalid := find_invalid_row(matrix)) is not None:
                cause = f"the row of {self._format_word(words[invalid])} holds NaN or a huge value"
                raise InputError(f"{self.path}, row {row_count + invalid + 1}: {cause}.")
            row_count += len(words)
            yield self._make_block(words, matrix)
            if not (more := self.file.read(BLOCK_BYTES)):
                break
            chunk = chunk[offset:] + more
        if chunk[offset:].strip():
            raise InputError(f"{self.path}, row {row_count + 1}: the file is truncated. Download it again.")
        self._check_count(row_count, f"row {row_count}", ends_cleanly=True)

    def _make_block(self, words: list[bytes], matrix: Floats) -> Block:
        """Return the block of `matrix` and the decoded `words`. Undecodable bytes become surrogate escapes."""
        return Block([word.decode(self.encoding, "surrogateescape") for word in words], matrix)

    def _format_word(self, line: bytes) -> str:
        """Return the first 40 bytes of the first word of `line`, decoded and quoted for an error message."""
        return repr((line.split(None, 1) or [line])[0][:40].decode(self.encoding, "replace"))

    def _check_count(self, row_count: int, location: str, ends_cleanly: bool) -> None:
        """Warn if `row_count` differs from the header's count, or raise InputError at `location` if rows are missing.

        If the file `ends_cleanly` at a row boundary, a shortfall of up to 1% or 2 rows is only a warning.
        """
        if self.declared_count is None or row_count == self.declared_count:
            return
        counts = f"the header declares {self.declared_count:,} rows and there are {row_count:,}"
        tolerance = max(2, self.declared_count // 100) if ends_cleanly else 0
        if row_count < self.declared_count - tolerance:
            raise InputError(f"{self.path}, {location}: the file is truncated; {counts}. Download it again.")
        log.warning(f"{self.path}: {counts}.")
