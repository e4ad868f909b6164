"""The bidirectional neighbour search and CSLS scoring that the exact, mutual and soft matchers share."""

from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, DeviceMatrix, Neighbours, TopKRequest
from isogloss.compute.topk_keys import sort_candidates
from isogloss.core.arrays import Floats, Indices
from isogloss.retrieval.hubness import compute_csls_offsets


class CslsCandidates(NamedTuple):
    """The nearest candidates of one side's rows (the queries) among the rows of the other side.

    Attributes:
        nearest: The candidates and their similarities, of shape (queries, depth), in descending order.
        query_offsets: The CSLS offset of each query.
        candidate_offsets: The CSLS offset of each row of the other side.
    """

    nearest: Neighbours
    query_offsets: Floats
    candidate_offsets: Floats

    def compute_scores(self) -> Floats:
        """Return each similarity minus its candidate's offset, of shape (queries, depth). This ranks as CSLS does."""
        return np.asarray(self.nearest.scores - self.candidate_offsets[self.nearest.indices])

    def find_best(self) -> tuple[Indices, Floats]:
        """Return each query's best candidate by CSLS, and half of that pair's CSLS score."""
        scores = self.compute_scores()
        best = np.arange(len(scores)), scores.argmax(axis=1)
        return self.nearest.indices[best], scores[best] - self.query_offsets


type CandidatePair = tuple[CslsCandidates, CslsCandidates]


def search_csls_candidates(
    backend: Backend,
    x: DeviceMatrix,
    y: DeviceMatrix,
    k: int,
    depth: int,
    previous: CandidatePair | None = None,
    rescore_only: bool = False,
) -> CandidatePair:
    """Return the forward (`x` to `y`) and backward candidates, from at most one matrix product.

    Args:
        backend: The backend that holds `x` and `y`.
        x: Mapped source rows, of shape (n, d).
        y: Mapped target rows, of shape (m, d).
        k: The CSLS neighbourhood size.
        depth: The number of candidates per row, at least `k`.
        previous: The result for the same rows under a similar map, which supplies pruning thresholds.
        rescore_only: Rescore the candidates of `previous` instead of searching.
    """
    if previous and rescore_only:
        forward, backward = (
            sort_candidates(side.nearest.indices, backend.compute_similarities(*view, side.nearest.indices))
            for view, side in zip([(x, y), (y, x)], previous, strict=True)
        )
    else:
        thresholds = [side.nearest.next_thresholds for side in previous] if previous else (None, None)
        forward, backward = backend.search_top_k(x, y, *([TopKRequest(depth, None, side)] for side in thresholds))
    x_offsets, y_offsets = (compute_csls_offsets(nearest.scores, k) for nearest in (forward, backward))
    return CslsCandidates(forward, x_offsets, y_offsets), CslsCandidates(backward, y_offsets, x_offsets)
