"""Compact storage and lookup for millions of strings.

A Python list and dict take about 140 bytes for each word, and every normalized lookup table takes as much again. Here
the strings share one UTF-8 buffer with offsets, as in an Arrow array, and a lookup table is 12 bytes for each. The
buffers are NumPy's, because importing pyarrow would take a quarter of a short command's time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self, overload

import numpy as np

from isogloss.core.arrays import Indices, Mask

BLOCK_SIZE = 1 << 15  # strings that exist as Python objects at one time; set by hand
SEPARATOR = b"\n"
IS_OTHER_BYTE = ~np.isin(np.arange(256), list(b"abcdefghijklmnopqrstuvwxyz0123456789"))


@dataclass(frozen=True, eq=False)
class StringArray(Sequence[str]):
    """An immutable sequence of strings.

    Attributes:
        data: The strings in UTF-8, each followed by a line feed. Lone surrogates are allowed.
        starts: The offset in `data` of each string.
        stops: The offset after each string.
        is_contiguous: True if the strings are the lines of `data`, in order, so that a slice is decoded at once.
    """

    data: bytes
    starts: Indices
    stops: Indices
    is_contiguous: bool = False

    @classmethod
    def from_lines(cls, data: bytes) -> Self:
        """Return the lines of `data`, each of which ends in a line feed."""
        bounds = np.r_[0, np.flatnonzero(np.frombuffer(data, np.uint8) == ord(SEPARATOR)) + 1]
        return cls(data, bounds[:-1], bounds[1:] - 1, True)

    @classmethod
    def from_strings(cls, strings: Sequence[str]) -> Self:
        """Return an array of `strings`, which may contain line feeds."""
        lines = cls.from_lines("\n".join([*strings, ""]).encode("utf-8", "surrogatepass"))
        if len(lines) == len(strings):
            return lines
        lengths = np.array([len(string.encode("utf-8", "surrogatepass")) for string in strings])
        stops = (lengths + 1).cumsum() - 1
        return cls(lines.data, stops - lengths, stops)

    def __len__(self) -> int:
        return len(self.starts)

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> list[str]: ...
    def __getitem__(self, rows: int | slice) -> str | list[str]:
        if not isinstance(rows, slice):
            return self.data[self.starts[rows] : self.stops[rows]].decode("utf-8", "surrogatepass")
        starts, stops = self.starts[rows], self.stops[rows]
        if self.is_contiguous and rows.step in {None, 1} and len(starts):
            return self.data[starts[0] : stops[-1]].decode("utf-8", "surrogatepass").split("\n")
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return [self.data[start:stop].decode("utf-8", "surrogatepass") for start, stop in spans]

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(self.iter_blocks())

    def iter_blocks(self) -> Iterator[list[str]]:
        """Yield the strings in lists of at most BLOCK_SIZE."""
        return (self[start : start + BLOCK_SIZE] for start in range(0, len(self), BLOCK_SIZE))

    def select_rows(self, rows: Indices) -> StringArray:
        """Return the strings at the indices `rows`, sharing `data`."""
        return StringArray(self.data, self.starts[rows], self.stops[rows])

    def find_plain_rows(self) -> Mask:
        """Return whether each string has only the characters a to z and 0 to 9."""
        is_other = IS_OTHER_BYTE[np.frombuffer(self.data, np.uint8)]
        other_offsets = np.flatnonzero(is_other)  # which include the line feed after each string
        return np.asarray(other_offsets[other_offsets.searchsorted(self.starts)] == self.stops)

    def scan_for(self, string: str) -> int | None:
        """Return the first index of `string` by a linear scan, or None. The array must be contiguous."""
        line = string.encode("utf-8", "surrogatepass") + SEPARATOR
        offset = 0 if self.data.startswith(line) else self.data.find(SEPARATOR + line) + 1 or None
        return None if offset is None or "\n" in string else int(self.starts.searchsorted(offset))


class HashIndex:
    """Finds the first of `strings` whose form under `normalize` equals a query, through their sorted hashes."""

    def __init__(self, strings: StringArray, normalize: Callable[[Sequence[str]], Sequence[str]] = list) -> None:
        self._strings, self._normalize = strings, normalize
        forms = chain.from_iterable(map(normalize, strings.iter_blocks()))
        hashes = np.fromiter(map(hash, forms), np.int64, len(strings))
        self._rows: Indices = hashes.argsort().astype(np.int32 if len(strings) < 2**31 else np.int64)
        self._hashes = hashes[self._rows]

    def __reduce__(self) -> tuple[Any, ...]:
        return HashIndex, (self._strings, self._normalize)  # another process hashes strings differently

    def find_row(self, form: str) -> int | None:
        """Return the lowest index of a string whose normalized form is `form`, or None."""
        start, stop = self._hashes.searchsorted(hash(form)), self._hashes.searchsorted(hash(form), "right")
        for row in sorted(self._rows[start:stop].tolist()):
            if self._normalize([self._strings[row]])[0] == form:
                return int(row)
        return None

    def find_distinct_rows(self) -> Indices:
        """Return the index of the first string of each normalized form, in ascending order."""
        has_equal_hash = np.flatnonzero(self._hashes[1:] == self._hashes[:-1])
        colliding_rows: Indices = np.unique(self._rows[np.r_[has_equal_hash, has_equal_hash + 1]])
        forms = self._normalize(self._strings.select_rows(colliding_rows)[:])
        is_distinct = np.ones(len(self._rows), np.bool_)
        is_distinct[colliding_rows] = False
        is_distinct[list(dict(zip(forms[::-1], colliding_rows[::-1].tolist(), strict=True)).values())] = True
        return np.flatnonzero(is_distinct)


class NormalizedIndex:
    """A `HashIndex` under `normalize` that leaves out the plain strings, which `normalize` must not change.

    Most words of many vocabularies are plain, and the lookup of the unnormalized strings finds those.
    """

    def __init__(self, strings: StringArray, normalize: Callable[[Sequence[str]], Sequence[str]]) -> None:
        self._is_plain = strings.find_plain_rows()
        self._rows = np.flatnonzero(~self._is_plain)
        self._index = HashIndex(strings.select_rows(self._rows), normalize)

    def find_row(self, form: str, exact_row: int | None) -> int | None:
        """Return the lowest index of a string whose normalized form is `form`, or None.

        `exact_row` is the lowest index of a string that equals `form`, or None.
        """
        rows = [] if (index := self._index.find_row(form)) is None else [int(self._rows[index])]
        return min(rows + ([exact_row] if exact_row is not None and self._is_plain[exact_row] else []), default=None)
