"""MUSE's dictionary induction: frequent words are matched against whole vocabularies by exact CSLS."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats, Indices
from isogloss.core.pairs import Pairs
from isogloss.matching.base import Matching, select_mutual_pairs
from isogloss.matching.neighbours import Direction
from isogloss.retrieval.hubness import Csls

CRITERION_VOCABULARY_SIZE = 10_000  # the words in the unsupervised criterion of Conneau et al. (2018)


@dataclass(frozen=True)
class LexiconMatcher:
    """Induces pairs as MUSE does: each direction is filtered by frequency and margin before the two are combined.

    The objective is MUSE's unsupervised criterion, the mean cosine of the frequent forward pairs. A pair's margin
    is its CSLS score minus that of the query's second best candidate.

    Attributes:
        backend: The backend that holds the rows.
        direction: How the two directions are combined. Unlike VecMap's, this union counts a mutual pair once.
        k: The CSLS neighbourhood size.
        max_rank: Both row indices of a pair must be below this. 0 means no limit.
        max_size: The maximum number of pairs per direction, by descending margin. 0 means no limit.
        min_size: The number of pairs per direction that are exempt from `threshold`.
        threshold: The margin that the other pairs must exceed. 0 disables the filter.
    """

    backend: Backend
    direction: Direction = "forward"
    k: int = 10
    max_rank: int = CRITERION_VOCABULARY_SIZE
    max_size: int = 0
    min_size: int = 0
    threshold: float = 0.0

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float = 1.0) -> Matching:
        """Return the filtered pairs of `x` (n, d) and `y` (m, d) in `direction`. `level` is unused.

        The objective is the mean cosine of the forward matches that lie within the first `CRITERION_VOCABULARY_SIZE`
        rows of both spaces, or -1 if there are none.
        """
        targets, margins = self._find_best(x, y, self.max_rank and max(self.max_rank, CRITERION_VOCABULARY_SIZE))
        frequent = Pairs(np.arange(len(targets)), targets).within(CRITERION_VOCABULARY_SIZE, CRITERION_VOCABULARY_SIZE)
        cosines = self.backend.compute_similarities(x[frequent.source], y, frequent.target[:, None])
        criterion = float(cosines.mean(dtype=np.float64)) if len(frequent) else -1.0
        forward = self._filter_pairs(targets, margins)
        if self.direction == "forward":
            return Matching(forward, criterion)
        backward = self._filter_pairs(*self._find_best(y, x, self.max_rank)).reversed()
        mutual = select_mutual_pairs(forward, backward)
        union = forward + backward[~np.isin(backward.target, mutual.target)]
        return Matching({"backward": backward, "mutual": mutual, "union": union}[self.direction], criterion)

    def _find_best(self, x: DeviceMatrix, y: DeviceMatrix, query_count: int) -> tuple[Indices, Floats]:
        """Return the best row of `y` and its margin for the first `query_count` rows of `x`, or for all if 0."""
        needs_margins = bool(self.max_size or self.threshold)
        indices, scores = Csls(self.backend, x, y, self.k).top_k(x[: query_count or None], 1 + needs_margins)
        return indices[:, 0], 2 * (scores[:, 0] - scores[:, -1])

    def _filter_pairs(self, targets: Indices, margins: Floats) -> Pairs:
        """Return the pairs (i, `targets[i]`) that pass the rank, size and margin limits, by descending margin."""
        order = np.argsort(-margins, kind="stable")
        pairs = Pairs(order, targets[order])
        if self.max_rank:
            pairs = pairs.within(self.max_rank, self.max_rank)
        pairs = pairs[: self.max_size or None]
        if self.threshold:
            pairs = pairs[(margins[pairs.source] > self.threshold) | (np.arange(len(pairs)) < self.min_size)]
        return pairs
