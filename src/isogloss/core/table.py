"""Tables of text cells, and the column selector that every reader shares."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median_low
from typing import Self

from isogloss.core.errors import InputError

NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE | re.ASCII)
NUMERAL = re.compile(r"[-+]?[.,]?\d[-+\d.,'eE\s]*%?")  # also grouped digits, dates and percentages
WORD_COLUMN = re.compile(r"(word|token|term|lemma)s?|vocab(ulary)?", re.IGNORECASE)
ID_COLUMN = re.compile(r"_?(id|key|uuid|pk)s?", re.IGNORECASE)
SAMPLE_ROW_COUNT = 300  # the rows that decide a column's type; set by hand
MAX_TITLE_COUNT = 20
MAX_LISTED_NAMES = 12
METADATA_COLUMN = (
    r"(id|no|pos|part|field|domain|subject|context|status|note|comment|definition|description)s?([\W_].*)?"
)
LIST_SEPARATOR = "\x1f"  # joins the items of a cell that was a list


def format_names(names: Sequence[object]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, quoted, comma-separated and cut to 40 characters each."""
    listed = ", ".join(repr(name if isinstance(name, int) else str(name)[:40]) for name in names[:MAX_LISTED_NAMES])
    return listed + ", ..." * (len(names) > MAX_LISTED_NAMES)


def match_names(names: Sequence[str], pattern: re.Pattern[str] | str, among: Iterable[int] | None = None) -> list[int]:
    """Return the indices in `among` (default: all) of the `names` that match `pattern`. A string ignores case."""
    pattern = re.compile(pattern, re.IGNORECASE) if isinstance(pattern, str) else pattern
    return [index for index in (range(len(names)) if among is None else among) if pattern.fullmatch(names[index])]


def check_column_names(parameter: str, names: Sequence[str], *counts: int) -> tuple[str, ...]:
    """Return the column `names` as strings, or raise InputError unless there are none or one of `counts`."""
    if isinstance(names, str) or len(names) not in {0, *counts}:
        raise InputError(f"{parameter} must list {' or '.join(map(str, counts))} columns, got {names!r}.")
    return tuple(map(str, names))


def select_column(
    location: object, role: str, option: str, names: Sequence[str], requested: str | None, *evidence: Sequence[int]
) -> int:
    """Return the index of the one column that has a role.

    Args:
        location: The table, as messages name it.
        role: What the column holds, such as "keys".
        option: The command-line option that names the column.
        names: The name of each column.
        requested: The caller's choice, which overrides `evidence`: a name, or a position counted from 1.
        evidence: Lists of candidate indices, strongest first. The first list that is not empty decides.

    Raises:
        InputError: The deciding list has several candidates, or every list is empty.
    """
    if requested is not None:
        evidence = (
            [index for index, name in enumerate(names) if name == requested],
            match_names(names, re.escape(requested)),
            [index for index in range(len(names)) if str(index + 1) == requested],
        )
    candidates = next(filter(None, evidence), ())
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"any of {format_names([names[index] for index in candidates])} could hold the {role}"
    else:
        missing = f"of {role}" if requested is None else repr(requested)
        cause = f"there is no column {missing} among {format_names(names)}"
    raise InputError(f"{location}: {cause}. Choose one with {option}.")


@dataclass(frozen=True)
class Table:
    """Rows of text cells.

    Attributes:
        records: The rows, all of one length.
        name: What messages call the table.
        lines: The line number of each record, if the records come from a file.
        header: The column names, if they are known.
    """

    records: Sequence[Sequence[str]]
    name: str = "the table"
    lines: Sequence[int] = ()
    header: Sequence[str] = ()

    @classmethod
    def from_rows(
        cls, rows: Mapping[int, Sequence[str]], header: Sequence[str] = (), name: str = "", is_trimmed: bool = True
    ) -> Self:
        """Return the table of `rows` by line number, padded to one length. `is_trimmed` drops leading empty columns."""
        width = max(len(header), max(map(len, rows.values()), default=0))
        start = next((i for i in range(width) if any(i < len(cells) and cells[i] for cells in rows.values())), 0)
        start *= is_trimmed and not header
        records = [
            (cells if len(cells) == width else [*cells, *[""] * (width - len(cells))])[start:]
            for cells in rows.values()
        ]
        return cls(records, name or cls.name, list(rows), header)

    @cached_property
    def sample(self) -> list[Sequence[str]]:
        """At most `SAMPLE_ROW_COUNT` evenly spaced records, transposed into columns."""
        records = self.records[:: 1 + len(self.records) // SAMPLE_ROW_COUNT]
        return list(zip(*records, strict=True)) or [()] * len(self.header)

    @property
    def column_names(self) -> Sequence[str]:
        """The header, or else the positions counted from 1."""
        return self.header or [str(index + 1) for index in range(len(self.sample))]

    @cached_property
    def numeric_columns(self) -> list[int]:
        """The indices of the columns in which numbers are over 90% of the filled cells and a quarter of all."""
        counts = ((len(match_names(cells, NUMERAL)), len(cells), cells.count("")) for cells in self.sample)
        return [i for i, (count, total, empty) in enumerate(counts) if count > max(0.9 * (total - empty), total / 4)]

    def check_encoding(self, index: int, text: str) -> None:
        """Raise InputError if `text`, from the record `index` of a file, has bytes that could not be decoded."""
        if self.lines and not text.isascii() and re.search("[\udc80-\udcff]", text):
            raise InputError(f"{self.name}, line {self.lines[index]}: the text is not UTF-8. Save the file as UTF-8.")

    def split_header(
        self, names: Collection[str | None] = (), is_header: Callable[[Sequence[str]], object] = lambda _: False
    ) -> Self:
        """Return the table with its header row and any titles above it removed from the records.

        A row is a header only on positive evidence: it contains one of `names` (ignoring case), `is_header` accepts
        its cells, or it has text above a numeric column. Only rows up to the first of typical length are examined.
        """
        if self.header or not self.records:
            return self
        expected = {name.lower() for name in names if name and not name.isdecimal()}
        typical_count = median_low(sum(map(bool, cells)) for cells in zip(*self.sample, strict=True))
        table = self
        for index, cells in enumerate(self.records[:MAX_TITLE_COUNT]):
            if (count := sum(map(bool, cells))) < min(2, typical_count):  # a title
                continue
            below = replace(self, records=self.records[index + 1 :], lines=self.lines[index + 1 :], header=cells)
            is_typed = len(cells) > 1 and any(
                cells[i] and not NUMERAL.fullmatch(cells[i]) for i in below.numeric_columns
            )
            table = below if is_typed or expected & set(map(str.lower, cells)) or is_header(cells) else table
            if count >= typical_count:
                break
        return table

    def format_selection(self, **columns: Sequence[int]) -> str:
        """Return the report of a file's reading: its rows, the `columns` of each role, and the rows that lack one."""
        used = [f"{role} in {format_names([self.column_names[i] for i in at])}" for role, at in columns.items()]
        rows = zip(self.lines, self.records, strict=True)
        gapped = ((line, cells) for line, cells in rows if not all(cells))
        skipped = [line for line, cells in gapped if not all(any(cells[i] for i in at) for at in columns.values())]
        rest = f"; skipped {len(skipped):,} without them (line {format_names(skipped)})" * bool(skipped)
        return (
            f"{self.name}: {len(self.records):,} rows from line {min(self.lines, default=1)}; {', '.join(used)}{rest}."
        )
