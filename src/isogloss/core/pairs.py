"""Weighted pairs of row indices between two spaces."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from isogloss.core.arrays import Floats, Indices, Mask


@dataclass(frozen=True, eq=False)
class Pairs:
    """Pairs of row indices. Supports `len`, NumPy-style indexing, and concatenation with `+`.

    Attributes:
        source: (pairs,) Row indices in the source space.
        target: (pairs,) Row indices in the target space.
        weights: (pairs,), or None for all ones. A pair of weight 2 is equivalent to a pair that occurs twice.
    """

    source: Indices
    target: Indices
    weights: Floats | None = None

    @classmethod
    def of(cls, rows: Iterable[tuple[int, int]]) -> Self:
        """Return unweighted pairs from `rows`, an iterable of (source index, target index) tuples."""
        source, target = np.array(list(rows), np.int64).reshape(-1, 2).T
        return cls(source, target)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, selection: Indices | Mask | slice) -> Pairs:
        weights = None if self.weights is None else self.weights[selection]
        return Pairs(self.source[selection], self.target[selection], weights)

    def __add__(self, other: Pairs) -> Pairs:
        weights = None
        if self.weights is not None or other.weights is not None:
            weights = np.r_[self.counts, other.counts]
        return Pairs(np.r_[self.source, other.source], np.r_[self.target, other.target], weights)

    @property
    def counts(self) -> Floats:
        """`weights`, or an array of ones if it is None."""
        return np.ones(len(self), np.float32) if self.weights is None else self.weights

    def weighted(self, weight: float) -> Pairs:
        """Return the same pairs with their weights multiplied by `weight`."""
        return replace(self, weights=self.counts * weight)

    def reversed(self) -> Pairs:
        """Return the pairs with source and target swapped."""
        return Pairs(self.target, self.source, self.weights)

    def within(self, sources: int, targets: int) -> Pairs:
        """Return the pairs whose source index is below `sources` and whose target index is below `targets`."""
        return self[(self.source < sources) & (self.target < targets)]

    def among(self, other: Pairs) -> Mask:
        """Return a (pairs,) mask that is True for each pair that also occurs in `other`."""
        keys, other_keys = (pairs.source.astype(np.int64) << 32 | pairs.target for pairs in (self, other))
        return np.isin(keys, other_keys)

    def holds(self, sources: Indices, candidates: Indices) -> Mask:
        """Return a mask shaped like `candidates` that is True where (`sources[i]`, `candidates[i, c]`) is a pair."""
        return Pairs(sources.repeat(candidates.shape[1]), candidates.ravel()).among(self).reshape(candidates.shape)

    def apart_from(self, other: Pairs) -> Pairs:
        """Return the pairs whose source is not a source of `other` and whose target is not a target of `other`."""
        return self[~np.isin(self.source, other.source) & ~np.isin(self.target, other.target)]

    def hold_out(self, words: int, seed: int = 0) -> tuple[Pairs, Pairs]:
        """Return (training pairs, held-out pairs). The latter are all pairs of `words` random source rows.

        The random priority of a row depends only on `seed` and its index. Dictionaries with the same source space
        therefore hold out mostly the same rows, which keeps the union of held-out rows small.
        """
        sources = np.unique(self.source)
        random_keys = np.random.default_rng(seed).random(int(sources.max(initial=0)) + 1)[sources]
        is_held_out = np.isin(self.source, sources[random_keys.argsort()[:words]])
        return self[~is_held_out], self[is_held_out]

    @property
    def source_words(self) -> int:
        """The number of distinct source rows."""
        return len(np.unique(self.source))

    def one_to_one(self) -> Pairs:
        """Return a greedy one-to-one subset: each pair, in order, whose source and target are both still unused."""
        used_sources: set[int] = set()
        used_targets: set[int] = set()
        is_retained = np.zeros(len(self), np.bool_)
        for index, (i, j) in enumerate(zip(self.source.tolist(), self.target.tolist(), strict=True)):
            if i not in used_sources and j not in used_targets:
                used_sources.add(i)
                used_targets.add(j)
                is_retained[index] = True
        return self[is_retained]


NO_PAIRS = Pairs.of([])
