"""Deciding whether a text file of vectors is in word2vec's format or is a table, and which row is its header."""

import csv
import io
import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from isogloss.core.table import NUMBER, match_names
from isogloss.formats.files.inputs import PREFIX_BYTES, STDIN, open_decompressed, split_suffix, strip_bom
from isogloss.formats.tables.dialects import POSTGRES_NULL, Dialect, find_delimiter
from isogloss.formats.tables.json_records import JSON_START

SAMPLE_ROW_COUNT = 24  # the rows, with a vector, that decide the layout; set by hand
WORD2VEC_HEADER = re.compile(rb"\s*(\d{1,18})[ \t]+(\d{1,18})[ \t\r]*(?:\n|\Z)")
INTEGER = re.compile(r"\s*[-+]?\d+\s*", re.ASCII)
# A vector in one cell, as JSON, pgvector, PostgreSQL's arrays, NumPy and torch print it, or with no brackets.
BRACKETED_LIST = re.compile(r"\s*(array\(|tensor\()?[\[{(]\s*(np\.\w+\()?[-+]?[\d.][-+\d.eE]*+\)?[,;\s].*", re.DOTALL)
BARE_LIST = re.compile(r"\s*(?:[-+]?\d*\.\d[-+\deE]*+|-?\d++)(?:[,;| ] *[-+]?[\d.][-+\d.eE]*+){2,}+\s*")
LONE_VECTOR = re.compile(rb'"?[\[{(][-+\d\s.,eE]{3,}[\]})]"?\s*')  # a row of a table with one column
SPARSE_VECTOR = re.compile(r'\{\s*"?\d+"?\s*:\s*[-\d.].*|\(\d+, ?\[.*', re.DOTALL)  # pgvector's sparsevec, Spark

type Layout = Literal["word2vec", "bare numbers", "json"] | Dialect


def detect_layout(prefix: bytes, path: Path) -> Layout:
    """Return the layout of the text file `path`, which starts with `prefix`.

    Text that fits no other layout is "word2vec", whose reader reports what is wrong with it.
    """
    content = strip_bom(prefix)
    if WORD2VEC_HEADER.match(content) or content[:400].count(0) > 10:  # UTF-16, or a binary format
        return "word2vec"
    if JSON_START.match(content) or JSON_START.match(content.partition(b"\n")[2]):
        return "json"
    lines = content.splitlines(keepends=True)
    text = b"".join(lines[:-1] if len(prefix) >= PREFIX_BYTES and len(lines) > 2 else lines).decode("latin-1")
    delimiter = find_delimiter(text[: text.find("\n", 1 << 16) + 1 or None])[0]
    delimiter = "\t" if lines and LONE_VECTOR.fullmatch(lines[:3][-1]) else delimiter
    # Between spaces a quote is a word, unless it opens the file, as R writes it.
    is_quoted = _has_quoted_cells(prefix, path) if delimiter == "\t" else delimiter != " " or re.match(r'"\S', text)
    rows = _split_rows(text, delimiter, bool(is_quoted))
    vector_rows = dict(islice((row for row in rows.items() if _find_vector_cells(row[1])), SAMPLE_ROW_COUNT))
    is_table = split_suffix(path)[1] in {".csv", ".tsv"} and delimiter != " "
    is_dense = len(vector_rows.keys() & list(rows)[:SAMPLE_ROW_COUNT]) >= min(len(rows), SAMPLE_ROW_COUNT) / 4
    if not rows or not (is_table or is_dense or (vector_rows and delimiter == "\t")):
        return "word2vec"
    example = [*(vector_rows or rows).values()][-1]
    first = next((number for number, cells in vector_rows.items() if not _is_counting(cells, example)), len(lines))
    header, first = _find_header(rows, first, example, delimiter)
    data = [cells for number, cells in rows.items() if number >= first][:SAMPLE_ROW_COUNT]
    if header is None and delimiter in "\t " and not match_names(example, BRACKETED_LIST):
        if _is_keyless(data):
            return "bare numbers"
        if delimiter == " " or all(NUMBER.fullmatch(number) for number in " ".join(example[1:]).split()):
            return "word2vec"
    if header is None:
        names = ["1" if _is_keyless(data) else "key", *map(str, range(2, len(example) + 1))]
    else:  # R omits the name of the column of row names
        names = [""] * (len(example) - len(header)) + [n.encode("latin-1").decode(errors="replace") for n in header]
    preamble = prefix[: len(prefix) - len(content)] + b"".join(lines[:first])
    null = POSTGRES_NULL if any(POSTGRES_NULL in cells for cells in rows.values()) else ""
    newline = "\r\n" if lines[0].endswith(b"\r\n") else "\n"
    return Dialect(delimiter, bool(is_quoted), null, list(map(str.strip, names)), header is not None, preamble, newline)


def _has_quoted_cells(prefix: bytes, path: Path) -> bool:
    """Return True if tab-separated text has CSV quoting, judging by its first cell that starts with a quote.

    PostgreSQL never quotes, while pandas first does so wherever a cell needs it, which may be far into the file.
    """
    with open_decompressed(path) if path != STDIN and path.is_file() else io.BytesIO(prefix) as file:
        for offset, block in enumerate(iter(lambda: file.read(PREFIX_BYTES) + file.readline(PREFIX_BYTES), b"")):
            if b'"' in block and (start := re.search(rb'(?<![^\t\n\xbf])"', block)):
                rest = block[start.start() :] + file.read(PREFIX_BYTES)
                cell = re.match(rb'"((?:[^"]|"")*+)"(?![^\t\r\n])', rest)
                is_early = offset == 0 and block.count(b"\n", 0, start.start()) < 2  # R quotes all text
                return bool(cell and cell[1] != b"\t" and (is_early or re.search(rb'["\s,;#]|^$', cell[1])))
            if b"\t\\N" in block or (offset == 0 and block.count(b"\t", 0, 1 << 16) > 1 << 12):
                return False  # a null of PostgreSQL, or a number in each cell
    return False


def _split_rows(text: str, delimiter: str, is_quoted: bool) -> dict[int, list[str]]:
    """Return the cells of the leading rows of `text` that are not blank, by the number of lines before each."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quotechar='"' if is_quoted else None)
    rows, line_count, cell_count = {}, 0, 0
    with suppress(csv.Error):
        for cells in reader:
            if any(map(str.strip, cells)):
                rows[line_count] = cells if delimiter != " " or is_quoted else list(filter(None, cells))
            line_count, cell_count = reader.line_num, cell_count + len(cells)
            if len(rows) > SAMPLE_ROW_COUNT and cell_count > 20_000:
                break
    return rows


def _find_vector_cells(cells: list[str]) -> list[int]:
    """Return the indices of the cells that hold a whole vector, or else of at least two numbers."""
    lists = chain.from_iterable(match_names(cells, pattern) for pattern in (BRACKETED_LIST, BARE_LIST, SPARSE_VECTOR))
    numbers = match_names(cells, NUMBER)
    return list(lists) or (numbers if len(numbers) > 1 else [])


def _is_counting(cells: list[str], example: list[str]) -> bool:
    """Return True if the numbers in `cells` count up, as pandas names columns, unlike those of the row `example`."""
    numbers = [float(cells[index].replace(",", ".")) for index in match_names(cells, NUMBER)]
    is_counting = any(numbers == list(range(start, start + len(numbers))) for start in (0, 1))
    has_decimals = match_names(example, NUMBER) != match_names(example, INTEGER)
    return (
        is_counting and _find_vector_cells(cells) == match_names(cells, NUMBER) and (has_decimals or len(numbers) > 3)
    )


def _find_header(
    rows: dict[int, list[str]], first: int, example: list[str], delimiter: str
) -> tuple[list[str] | None, int]:
    """Return the header, if any, and the line of the first row, given the line `first` of the first vector.

    A header has text where the row `example` has its vector. A row with a null there is data, and any other a title.
    """
    column = (_find_vector_cells(example) or [len(example) - 1])[-1] - len(example)
    above = {n: cells for n, cells in rows.items() if n < first and 0 <= len(example) - len(cells) <= 1}
    above = {n: cells for n, cells in above.items() if len(cells) >= -column and cells[0][:1] + delimiter != "# "}
    named = [n for n, cells in above.items() if cells[column] not in {"", POSTGRES_NULL}]
    header = max(named, key=lambda n: sum(map(bool, above[n])), default=None)
    nulls = (n for n, cells in above.items() if n > (header or -1) and n not in named and len(cells) == len(example))
    if header is not None and not _find_vector_cells(example):
        return above[header], min((n for n in rows if n > header), default=first)
    return None if header is None else above[header], next(nulls, first)


def _is_keyless(rows: list[list[str]]) -> bool:
    """Return True if the first column is a dimension. Integers are ids if they increase, or precede decimals."""
    cells = [row[0] for row in rows]
    if len(match_names(cells, INTEGER)) < len(cells):
        return len(match_names(cells, NUMBER)) == len(cells)
    is_increasing = list(map(int, cells)) == sorted(set(map(int, cells)))
    has_decimals = not all(INTEGER.fullmatch(cell) for row in rows for cell in row[1:] if cell.strip())
    return not is_increasing and not (has_decimals and len(set(cells)) == len(cells))
