"""Approximate mutual nearest neighbours under CSLS, from a single matrix product."""

from dataclasses import dataclass, field

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.pairs import Pairs
from isogloss.matching.base import Matching
from isogloss.matching.csls_search import CandidatePair, search_csls_candidates
from isogloss.matching.neighbours import build_pairs

CSLS_K = 10  # the neighbourhood size of Conneau et al. (2018)
CANDIDATE_COUNT = 24  # the nearest neighbours per row that CSLS reranks; set by hand


@dataclass
class MutualMatcher:
    """Pairs the rows that are each other's best match by CSLS among their `CANDIDATE_COUNT` nearest neighbours.

    A pair's weight rises linearly from 0 to 2 with the rank of its CSLS score. The objective is the mean margin
    of a row's highest similarity over the mean of its `CSLS_K` highest. Unlike the mean similarity, it does not
    rise when a map only concentrates the rows.

    Attributes:
        backend: The backend that holds the rows.
        reuse: The number of calls per full search. The calls in between rescore the previous candidates.
    """

    backend: Backend
    reuse: int = 1
    _call_count: int = field(default=0, init=False)
    _candidates: CandidatePair | None = field(default=None, init=False)

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float = 1.0) -> Matching:
        """Return `match_rows(x, y)` as a `Matching`. `level` is unused."""
        return Matching(*self.match_rows(x, y))

    def match_rows(self, x: DeviceMatrix, y: DeviceMatrix) -> tuple[Pairs, float]:
        """Return the weighted mutual pairs of the rows of `x` (n, d) and `y` (m, d), and the objective.

        Each row is matched by CSLS, with `CSLS_K` neighbours, among its `CANDIDATE_COUNT` candidates. The weights rise
        linearly from 0 to 2 with the rank of a pair's score.
        """
        rescore_only = self._call_count % self.reuse > 0
        sides = search_csls_candidates(self.backend, x, y, CSLS_K, CANDIDATE_COUNT, self._candidates, rescore_only)
        self._candidates, self._call_count = sides, self._call_count + 1
        (forward, forward_scores), (backward, backward_scores) = (side.find_best() for side in sides)
        # A row's best match may have been found only in the other direction, so both directions are pooled.
        pooled = build_pairs(forward, backward, "union")[
            np.argsort(-np.r_[forward_scores, backward_scores], kind="stable")
        ]
        source_best, target_best = (np.unique(rows, return_index=True)[1] for rows in (pooled.source, pooled.target))
        mutual = source_best[np.isin(source_best, target_best)]
        pairs, ranks = pooled[mutual], np.argsort(-mutual).argsort()
        margins = [np.mean(side.nearest.scores[:, 0] - 2 * side.query_offsets) for side in sides]
        return Pairs(pairs.source, pairs.target, (2 * ranks + 1) / max(len(pairs), 1)), float(np.mean(margins))
