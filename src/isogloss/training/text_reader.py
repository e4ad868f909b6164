"""Reading raw text as segments: the lines, paragraphs or table cells that a context window never crosses."""

import codecs
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import batched
from pathlib import Path
from typing import IO

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import STDIN, open_decompressed
from isogloss.formats.tables.table_io import is_table_file, stream_columns
from isogloss.training.tokenizer import check_segmented

log = logging.getLogger(__name__)

BLOCK_CHARACTERS = 1 << 20
TABLE_BATCH_SIZE = 128  # rows
SAMPLE_CHARACTERS = 20_000
PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
# Text counts as hard-wrapped if nearly all lines are short and some are blank. All set by hand.
MAX_WRAPPED_LINE_LENGTH, MIN_SHORT_LINE_FRACTION, MIN_BLANK_LINE_FRACTION = 100, 0.95, 0.02
# Other encodings of European languages exceed this fraction of undecodable characters. Set by hand.
MAX_UNDECODABLE_FRACTION = 0.002


def list_text_files(path: Path) -> list[Path]:
    """Return `path` itself, or the files under that directory in sorted order, without hidden ones."""
    if not path.is_dir():
        if path != STDIN and not path.exists():
            raise InputError(f"Cannot read {path}: there is no such file or directory.")
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    if not (files := sorted(file for file in visible if file.is_file())):
        raise InputError(f"The directory {path} contains no files.")
    return files


def read_segments(path: Path, column: str | None = None) -> Iterator[list[str]]:
    """Yield the segments of one file, in batches of bounded size.

    Args:
        path: Plain text in UTF-8 or UTF-16, which may be compressed, or a table. A segment of plain text is a
            line, or a paragraph if the text is hard-wrapped. A segment of a table is a cell.
        column: The table's text column, if it cannot be inferred.
    """
    if is_table_file(path):
        rows = stream_columns(path, text=column)
        yield from ([text for (text,) in batch] for batch in batched(rows, TABLE_BATCH_SIZE, strict=False))
        return
    with open_decompressed(path) as file:
        is_wrapped = None
        for block in _read_blocks(file, path):
            is_wrapped = _is_hard_wrapped(block) if is_wrapped is None else is_wrapped
            yield PARAGRAPH_BREAK.split(block) if is_wrapped else block.split("\n")


def check_segmented_batches(batches: Iterable[list[str]], path: Path) -> Iterator[list[str]]:
    """Yield `batches`, the text of `path`, or raise `InputError` if their start lacks spaces between words."""
    sample = ""
    for segments in batches:
        if len(sample) < SAMPLE_CHARACTERS:
            sample = " ".join([sample, *segments])[:SAMPLE_CHARACTERS]
            check_segmented(sample, path)
        yield segments


def _read_blocks(file: IO[bytes], path: Path) -> Iterator[str]:
    """Yield the decoded text in blocks that end at a line break, or at a space if a line exceeds a block.

    Raises InputError if `file` contains NUL, or if over `MAX_UNDECODABLE_FRACTION` of it so far cannot be decoded.
    """
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    is_utf16 = buffered.peek(2)[:2] in {codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE}
    text = io.TextIOWrapper(buffered, "utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    remainder, undecodable_count, character_count = "", 0, 0
    while block := text.read(BLOCK_CHARACTERS):
        undecodable_count += block.count("\N{REPLACEMENT CHARACTER}")
        character_count += len(block)
        if "\0" in block:
            raise InputError(f"{path} is a binary file, expected plain text or a table. Export it as UTF-8 text.")
        if undecodable_count > MAX_UNDECODABLE_FRACTION * character_count:
            raise InputError(
                f"{path} is not UTF-8 text: {undecodable_count:,} of its first {character_count:,} characters cannot"
                " be decoded. Convert it, for example with: iconv -f WINDOWS-1252 -t UTF-8"
            )
        block, remainder = remainder + block, ""
        if len(block) >= BLOCK_CHARACTERS and (separator := next((s for s in "\n " if s in block), None)):
            block, _, remainder = block.rpartition(separator)
        yield block
    if remainder:
        yield remainder
    if undecodable_count:
        log.warning(f"{path}: skipped {undecodable_count:,} characters that are not valid UTF-8.")


def _is_hard_wrapped(text: str) -> bool:
    """Return True if `text` has paragraphs that are wrapped at a fixed width and separated by blank lines.

    At least `MIN_BLANK_LINE_FRACTION` of the lines must be blank, and `MIN_SHORT_LINE_FRACTION` must have at most
    `MAX_WRAPPED_LINE_LENGTH` characters.
    """
    lengths = [len(line.strip()) for line in text.strip().split("\n")]
    short_count = sum(length <= MAX_WRAPPED_LINE_LENGTH for length in lengths)
    has_blank_lines = lengths.count(0) >= MIN_BLANK_LINE_FRACTION * len(lengths)
    return has_blank_lines and short_count >= MIN_SHORT_LINE_FRACTION * len(lengths)
