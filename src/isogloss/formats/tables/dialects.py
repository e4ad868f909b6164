"""The dialect of delimited text. Every reader takes its delimiter from `find_delimiter`."""

import csv
import re
from typing import NamedTuple

from isogloss.formats.files.inputs import MAX_LINE_BYTES

QUOTED_CELL = re.compile(r'(?<![^\s,;|])"(?![\s,;|])(?:[^"]|"")*+"(?![^\s,;|])')
DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*$', re.MULTILINE)  # Excel's convention
POSTGRES_NULL = r"\N"

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))


class Dialect(NamedTuple):
    """How a table of vectors is written as delimited text.

    Attributes:
        delimiter: The character between cells.
        is_quoted: True for CSV quoting, where a quote is escaped by doubling it. False for PostgreSQL's COPY text,
            whose cells are read verbatim, with their quotes and backslash escapes.
        null: The unquoted text of a null cell: empty, or a backslash and N.
        names: The column names. Without a header they are numbers from 1, and "key" for a first column of keys.
        has_header: Whether `preamble` contains the names.
        preamble: The bytes before the first row: byte-order mark, titles and header.
        newline: The line ending.
    """

    delimiter: str
    is_quoted: bool
    null: str
    names: list[str]
    has_header: bool
    preamble: bytes
    newline: str


def find_delimiter(text: str) -> str:
    """Return the delimiter of the rows in `text`, or a space if no other occurs in most of them.

    A tab or `::` wins, since cells rarely contain one. Of semicolon, comma and bar, the one in the most rows wins.
    The sniffers of DuckDB, CleverCSV and `csv` prefer equal row lengths, and so split ragged lists at the wrong mark.
    """
    if declared := DECLARED_DELIMITER.match(text):
        return declared[1]
    rows = [row for row in re.split("[\r\n]+", QUOTED_CELL.sub("\0", text)) if row.strip("\t ,;")]
    counts = {mark: sum(mark in row.strip("\t ") for row in rows) for mark in ("\t", " :: ", *";,|")}
    marks = [mark for mark, count in counts.items() if count > len(rows) / 2]
    if not marks:
        return "::" if rows and all("::" in row and " " not in row for row in rows) else " "
    if marks[0] in {"\t", " :: "}:
        return marks[0].strip(" ")
    return max(marks, key=lambda mark: (counts[mark], f"{mark}\0" in rows[-1]))  # a tie goes to the one before a quote
