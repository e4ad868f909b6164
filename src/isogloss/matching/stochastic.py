"""Stochastic dictionary induction among a fixed number of nearest neighbours, from one search in each direction."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.matching.base import Matching
from isogloss.matching.csls_search import search_csls_candidates
from isogloss.matching.mutual import CSLS_K
from isogloss.matching.neighbours import build_pairs


@dataclass(frozen=True)
class StochasticMatcher:
    """Matches each row of both sides to its best kept neighbour by CSLS, where each is kept with probability `level`.

    This approximates `NeighbourMatcher`, which ranks all rows. The objective is the mean highest similarity.

    Attributes:
        backend: The backend that holds the rows.
        rng: The generator that samples the rank of the best kept neighbour, which has a geometric distribution.
        depth: The number of nearest neighbours that are ranked. A sampled rank is taken modulo this number.
    """

    backend: Backend
    rng: np.random.Generator
    depth: int

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
        """Return the pairs of each row of `x` (n, d) and of `y` (m, d) with one of its `depth` candidates.

        The candidate's CSLS rank is drawn from a geometric distribution with the keep probability `level`, modulo the
        depth. The objective is the mean score of the top candidates.
        """
        sides, matches = search_csls_candidates(self.backend, x, y, CSLS_K, self.depth), []
        for side in sides:
            scores = side.compute_scores()
            rows, ranks = np.arange(len(scores)), (self.rng.geometric(level, len(scores)) - 1) % scores.shape[1]
            selected_scores = np.sort(scores, axis=1)[rows, -1 - ranks]  # several times faster than argsort
            matches.append(side.nearest.indices[rows, (scores == selected_scores[:, None]).argmax(axis=1)])
        objective = np.mean([side.nearest.scores[:, 0].mean(dtype=np.float64) for side in sides])
        return Matching(build_pairs(matches[0], matches[1], "union"), float(objective))
