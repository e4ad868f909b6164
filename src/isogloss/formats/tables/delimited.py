"""Splitting the delimited text of word lists into cells, without importing pyarrow."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path

from isogloss.formats.files.inputs import iter_lines, split_suffix
from isogloss.formats.files.unsupported import reject_unsupported_format
from isogloss.formats.tables.dialects import DECLARED_DELIMITER, find_delimiter

BLANKS = " \t\N{NO-BREAK SPACE}"
COMMENT = re.compile(r"(#+|//) +\S|#+\w[^\t,;|]*$")
SPACED_COMMENT = re.compile(r"(#+|//) +\S+ +[^\d\s]")  # between spaces, "#" may be a word before its translation
SAMPLE_LINE_COUNT = 1000


def split_delimited(path: Path, encoding: str, is_free_text: bool) -> tuple[str, Iterator[tuple[int, list[str]]]]:
    """Return the delimiter of the text file `path`, and an iterator of each row's line number and cells.

    With `is_free_text`, no line is a comment, and only a tab delimits unless the suffix is .csv.

    The delimiter is inferred from the first `SAMPLE_LINE_COUNT` lines.
    """
    lines = iter_lines(path, encoding)
    sample = list(islice(lines, SAMPLE_LINE_COUNT))
    reject_unsupported_format(path, "\n".join(sample[:9]).encode(errors="replace"))
    delimiter = find_delimiter("\n".join(line for line in sample if not COMMENT.match(line)))
    if is_free_text:
        delimiter = "\t" if split_suffix(path)[1] != ".csv" else "," if delimiter in {" ", "::"} else delimiter
    comment = SPACED_COMMENT if delimiter == " " else COMMENT

    def iter_rows() -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based line number and the stripped cells of each row that is not a comment."""
        (numbered,) = tee(enumerate(chain(sample, lines), 1), 1)
        for number, line in numbered:
            if (number == 1 and DECLARED_DELIMITER.match(line)) or (not is_free_text and comment.match(line)):
                continue
            mark = "\t" if delimiter == " " and "\t" in line.rstrip() else delimiter  # concatenated files mix the two
            cells = line.split(mark)
            if '"' in line and len(mark) == 1:
                # A quoted cell may continue on later lines, but a quote that is a whole cell is more likely a word.
                following = () if '"' in cells or mark == " " else (f"{text}\n" for _, text in tee(numbered, 1)[0])
                reader = csv.reader(chain([f"{line}\n"], following), delimiter=mark, skipinitialspace=True, strict=True)
                with suppress(csv.Error):  # then the quote is part of a word
                    cells = next(reader)
                    list(islice(numbered, reader.line_num - 1))
                del following, reader  # the lookahead would otherwise buffer the rest of the file
            yield number, [cell.strip(BLANKS) or cell.strip(" \t") for cell in cells if cell or mark != " "]

    return delimiter, iter_rows()
