"""What `shift` needs to know about a sequence of periods, whether they are given as vectors or as text."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats, Indices, Mask

NEIGHBOUR_COUNT = 5


class Comparisons(NamedTuple):
    """Parallel arrays with one entry for each comparison of a word between an earlier and a later period.

    Attributes:
        is_step: False for the comparison of a word's first period with its last across others that have it.
    """

    words: Indices
    since: Indices
    until: Indices
    is_step: Mask

    @classmethod
    def from_presence(cls, is_present: Mask) -> Comparisons:
        """Compare each word between its successive periods in the (periods, words) mask, and its first and last."""
        words, periods = np.nonzero(is_present.T)
        steps = np.flatnonzero(words[:-1] == words[1:])
        _, starts, period_counts = np.unique(words, return_index=True, return_counts=True)
        firsts, lasts = starts[period_counts > 2], (starts + period_counts - 1)[period_counts > 2]
        earlier, later = np.concatenate([steps, firsts]), np.concatenate([steps + 1, lasts])
        return cls(words[earlier], periods[earlier], periods[later], np.arange(len(earlier)) < len(steps))

    def group_by_periods(self, indices: Indices | None = None) -> Iterator[tuple[int, int, Indices]]:
        """Yield each pair of period indices, and the comparisons among `indices` (default: all) that are of it."""
        indices = np.arange(len(self.words)) if indices is None else indices
        base = int(self.until.max()) + 1
        keys = self.since[indices] * base + self.until[indices]
        for key in np.unique(keys).tolist():
            yield key // base, key % base, indices[keys == key]


class Changes(NamedTuple):
    """The result of each of `Comparisons`. `q_values` is None without a permutation null."""

    scores: Floats
    distances: Floats
    is_beyond_noise: Mask
    q_values: Floats | None = None


class Usage(NamedTuple):
    """The fields of `Period` that only text provides."""

    occurrences: int | None = None
    frequency: float | None = None
    examples: tuple[str, ...] = ()


class Periods(ABC):
    """Periods over one numbering of words.

    Attributes:
        names: The name of each period.
        words: The word of each word index.
        followed_words: The words that the caller follows, as they are spelled in `words`.
        is_present: (periods, words). True where a period has enough evidence of a word to compare it.
    """

    backend: Backend
    names: list[str]
    words: list[str]
    followed_words: list[str]
    is_present: Mask

    @abstractmethod
    def measure_changes(self, comparisons: Comparisons) -> Changes:
        """Return the score, distance and significance of `comparisons`. Call it before the other methods."""

    @abstractmethod
    def compute_distances(self, since: int, until: int, words: Indices) -> Floats:
        """Return the distance of each of `words` between the periods `since` and `until`, which both have it."""

    @abstractmethod
    def get_rows(self, period: int, words: Indices) -> DeviceMatrix:
        """Return the unit vectors of `words`, all of which `period` has."""

    def describe_usage(self, words: Indices, since: Indices, until: Indices) -> dict[tuple[int, int], Usage]:
        """Return the usage by (period, word index), with examples of the change from `since` to `until`."""
        return {}

    def find_neighbours(self, period: int, words: Indices) -> dict[int, list[str]]:
        """Return the `NEIGHBOUR_COUNT` nearest words in `period`, by word index, for those of `words` that it has."""
        queries, candidates = words[self.is_present[period, words]], np.flatnonzero(self.is_present[period])
        if not len(queries):
            return {}
        k = min(NEIGHBOUR_COUNT + 1, len(candidates))
        nearest = self.backend.top_k(self.get_rows(period, queries), self.get_rows(period, candidates), k).indices
        return {
            word: [self.words[other] for other in row if other != word][:NEIGHBOUR_COUNT]
            for word, row in zip(queries.tolist(), candidates[nearest].tolist(), strict=True)
        }
