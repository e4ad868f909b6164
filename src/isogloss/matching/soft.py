"""Soft matching among nearest neighbours, for problems too large for a dense transport plan."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import softmax
from isogloss.core.pairs import Pairs
from isogloss.matching.base import Matching
from isogloss.matching.csls_search import CslsCandidates, search_csls_candidates


@dataclass(frozen=True)
class SoftMatcher:
    """Pairs each row of both sides with its `k` nearest neighbours, weighted by a softmax of their CSLS scores.

    `level` is the inverse temperature of the softmax. The objective is the mean similarity to those neighbours.
    """

    backend: Backend
    k: int = 10

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
        """Return weighted pairs of each row of `x` (n, d) and of `y` (m, d) with its `k` candidates in the other.

        `level` is the inverse temperature of the weights. The objective is the sum of both sides' mean CSLS offsets.
        """
        forward, backward = search_csls_candidates(self.backend, x, y, self.k, self.k)
        pairs = _compute_soft_pairs(forward, level) + _compute_soft_pairs(backward, level).reversed()
        return Matching(pairs, float(forward.query_offsets.mean() + backward.query_offsets.mean()))


def _compute_soft_pairs(candidates: CslsCandidates, inverse_temperature: float) -> Pairs:
    """Return all (query, candidate) pairs, with softmax weights that sum to 1 for each query."""
    weights = softmax(inverse_temperature * candidates.compute_scores())
    return Pairs(np.arange(len(weights)).repeat(weights.shape[1]), candidates.nearest.indices.ravel(), weights.ravel())
