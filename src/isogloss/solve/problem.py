"""The input and the output of a method."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from isogloss.compute import Backend, CsrMatrix, DeviceArray, DeviceMatrix
from isogloss.core.arrays import Floats, Indices, group_by_label
from isogloss.core.keys import has_word_keys
from isogloss.core.pairs import Pairs
from isogloss.evaluation.validator import AlignmentValidator
from isogloss.maps import Maps, SecondMoments, get_stored_matrices
from isogloss.matching.base import DevicePairs, Matches, TransportPlan
from isogloss.normalize import UNIT, Action, Transform, make_linear_transform
from isogloss.space import Space

MIN_SPARSE_PAIRS_PER_ROW = 1.5  # above this density, summing each source row's partners first is faster; set by hand


@dataclass(frozen=True)
class Problem:
    """Two spaces to align.

    Attributes:
        source: The source vectors, under the preprocessing applied so far.
        target: The target vectors, likewise.
        dictionary: Known pairs of a source row and a target row, or None.
        start: An earlier solution to initialize from, or None.
    """

    source: Space
    target: Space
    dictionary: Pairs | None = None
    start: Solution | None = None

    @cached_property
    def judge(self) -> AlignmentValidator:
        """The validator that gives a `Verdict` on any alignment of these two spaces."""
        return AlignmentValidator(self.source.to_raw(), self.target.to_raw(), self.dictionary)

    @property
    def backend(self) -> Backend:
        """The backend that stores both spaces and computes on them."""
        return self.source.backend

    @property
    def has_seeds(self) -> bool:
        """Whether `dictionary` or `start` is set."""
        return self.dictionary is not None or self.start is not None

    @property
    def has_words(self) -> bool:
        """Whether the keys of both spaces are words, as opposed to ids or row numbers."""
        return has_word_keys(self.source.vectors.vocabulary, self.target.vectors.vocabulary)

    def common_size(self, words: int | None) -> int:
        """Return the minimum of `words` and the row counts of both spaces. None or 0 sets no limit."""
        return min(words or len(self.source), len(self.source), len(self.target))

    def over(self, source: Space, target: Space) -> Problem:
        """Return this problem with its spaces replaced by `source` and `target`, which must number rows alike."""
        return replace(self, source=source, target=target)

    def each(self, view: Callable[[Space], Space]) -> Problem:
        """Return this problem with each space replaced by `view(space)`. The two calls run in parallel."""
        return self.over(*self.backend.map_parallel(view, [self.source, self.target]))

    def normalized(self, actions: Iterable[Action], words: int | None = None) -> Problem:
        """Return this problem with `actions` fitted to each space's first `words` rows (None: all) and applied."""
        return self.each(lambda space: space.apply_normalization(actions, words))

    def mapped(self, maps: Maps, words: int | None, unit: bool = False) -> tuple[DeviceMatrix, DeviceMatrix]:
        """Return the first `words` rows (None: all) of each space times its matrix in `maps`.

        With `unit`, the returned rows are scaled to unit length.
        """
        x, y = self.source.get_top_rows(words), self.target.get_top_rows(words)
        source_matrix, target_matrix = get_stored_matrices(maps)
        return self.backend.project_rows(x, source_matrix, unit), self.backend.project_rows(y, target_matrix, unit)

    def cross(self, matches: Matches) -> Floats:
        """Return X'PY, of shape (source dimensions, target dimensions).

        X and Y are the source and target rows. P holds the weights of `matches`, which are pairs or a transport plan.
        """
        return np.asarray(self.backend.to_host(self.compute_cross_on_device(matches)), np.float64)

    def compute_cross_on_device(self, matches: Matches) -> DeviceArray:
        """Return the result of `cross` on the device."""
        backend = self.backend
        if isinstance(matches, DevicePairs) and matches.device_indices:
            sides = zip((self.source, self.target), matches.row_counts, matches.device_indices, strict=True)
            return backend.compute_cross_product_on_device(*(space.get_top_rows(n)[rows] for space, n, rows in sides))
        if isinstance(matches, Pairs) and len(matches):
            source_count, target_count = int(matches.source.max()) + 1, int(matches.target.max()) + 1
            if len(matches) > MIN_SPARSE_PAIRS_PER_ROW * max(source_count, target_count):
                x, y = self.source.get_top_rows(source_count), self.target.get_top_rows(target_count)
                if len(x) > len(y):  # the dense product has a term for each row of its left factor
                    return _compute_sparse_cross(backend, y, matches.reversed(), x).T
                return _compute_sparse_cross(backend, x, matches, y)
        x, y = self.source.get_rows(matches.source), self.target.get_rows(matches.target)
        if isinstance(matches, TransportPlan):
            return backend.compute_cross_product_on_device(x, backend.project_rows(backend.to_device(matches.mass), y))
        return backend.compute_cross_product_on_device(x, y, matches.weights)

    def moments(self, pairs: Pairs) -> SecondMoments:
        """Return the weighted X'X, X'Y and Y'Y, where X and Y are the source and target rows of `pairs`."""

        def compute_gram(side: tuple[Space, Indices]) -> tuple[DeviceMatrix, Indices, Floats]:
            """Return the distinct rows of one side, the index of each pair's row among them, and their Gram matrix."""
            distinct, inverse = np.unique(side[1], return_inverse=True)
            rows = side[0].get_rows(distinct)
            return rows, inverse, self.backend.compute_cross_product(rows, rows, np.bincount(inverse, pairs.counts))

        sides = [(self.source, pairs.source), (self.target, pairs.target)]
        (x, i, xx), (y, j, yy) = self.backend.map_parallel(compute_gram, sides)
        xy = _compute_sparse_cross(self.backend, x, Pairs(i, j, pairs.weights), y)
        return SecondMoments(xx, np.asarray(self.backend.to_host(xy), np.float64), yy)

    def solution(self, maps: Maps, pairs: Pairs) -> Solution:
        """Return the `Solution` that applies `maps` after this problem's preprocessing, with the matching `pairs`."""
        return Solution(
            self.source.append_steps(make_linear_transform(maps.source)),
            self.target.append_steps(make_linear_transform(maps.target)),
            pairs,
            (self.source.transform, self.target.transform),
        )


def _compute_sparse_cross(backend: Backend, x: DeviceMatrix, pairs: Pairs, y: DeviceMatrix) -> DeviceArray:
    """Return X'PY on the device, where P holds the weights of `pairs`, by summing the partners of each row of `x`."""
    indptr, order = group_by_label(pairs.source, len(x))
    return backend.compute_sparse_cross_product(x, CsrMatrix(indptr, pairs.target[order], pairs.counts[order]), y)


@dataclass(frozen=True)
class Solution:
    """Two aligned spaces.

    Attributes:
        source: The source vectors, transformed into the shared space.
        target: The target vectors, likewise.
        pairs: The last matching, as rows of `source` and `target`.
        preprocessing: The steps that precede the fitted matrix in the source's and in the target's transform.
            `Problem.solution` sets it.
    """

    source: Space
    target: Space
    pairs: Pairs
    preprocessing: tuple[Transform, Transform] = ((), ())

    def at_unit_length(self) -> tuple[Space, Space]:
        """Return `source` and `target` with rows scaled to unit length, so that dot products are cosines."""
        return self.source.append_steps(UNIT), self.target.append_steps(UNIT)

    def swap_sides(self) -> Solution:
        """Return this solution with the source and the target exchanged."""
        return Solution(self.target, self.source, self.pairs.reversed(), self.preprocessing[::-1])
