"""Exact CSLS and inverted softmax over whole vocabularies, without the full source-target product.

Both rules score a target by its similarity minus an offset. A lower bound on the offset gives an upper bound on
the score, so the exact offset is computed only for targets whose upper bound reaches a query's top k.
"""

import math

import numpy as np

from isogloss.compute import Backend, DeviceMatrix, Neighbours, TopKRequest
from isogloss.compute.topk_keys import sort_candidates
from isogloss.core.arrays import Floats, Indices, Mask
from isogloss.core.pairs import Pairs
from isogloss.retrieval.offset_bounds import EXACT, MIN_BATCH_SIZE, ROUNDING_MARGIN, BoundedOffsets

# All set by hand. They affect speed and memory, but not results.
CANDIDATE_BATCH_ELEMENTS = 1_000_000  # queries times candidates in one batch
DEPTH_GROWTH_FACTOR = 4  # multiplies the candidate count of a query that is searched again
MIN_TIE_COUNT = 16  # a candidate list that ends in this many equal scores enables deduplication of the targets


def compute_csls_offsets(similarities: Floats, k: int) -> Floats:
    """Return half the mean of the first `k` columns of `similarities`, whose rows are sorted in descending order."""
    return np.asarray(similarities[:, :k].mean(axis=1) / 2)


class HubnessCorrection(BoundedOffsets):
    """Ranks targets by similarity minus an offset, and computes each exact offset on demand."""

    def top_k(self, queries: DeviceMatrix, k: int, until: Pairs | None = None) -> Neighbours:
        """Return each query's `k` best targets and their scores, both of shape (queries, k).

        Args:
            queries: Mapped source rows, of shape (queries, d).
            k: The number of targets per query.
            until: (query index, target index) pairs. If given, a query's result is exact only down to its
                first such target, which is sufficient to compute that target's rank.
        """
        return self._rank_targets(queries, np.arange(len(queries)), k, _compute_depth(k), until)[0]

    def _rank_targets(
        self, queries: DeviceMatrix, query_ids: Indices, k: int, depth: int, until: Pairs | None, *extra: TopKRequest
    ) -> list[Neighbours]:
        """Return `top_k`'s result, followed by those of the `extra` requests, which use the same product.

        `query_ids` are the queries' indices in `until`. A query is searched again with a larger `depth` if a
        target outside its `depth` candidates could be in its result.
        """
        results, batch_size = [], max(1, CANDIDATE_BATCH_ELEMENTS // depth)
        for batch in (slice(start, start + batch_size) for start in range(0, max(1, len(queries)), batch_size)):
            bounds = self.offsets.copy()  # a snapshot remains a valid lower bound if another thread raises offsets
            requests = [TopKRequest(depth, bounds), *extra]
            candidates, *extra_results = self.backend.search_top_k(queries[batch], self.targets, requests)
            with self._lock:
                best, is_complete = self._rerank_candidates(query_ids[batch], candidates, bounds, k, until)
            if len(retry := np.flatnonzero(~is_complete)):
                arguments = queries[batch][retry], query_ids[batch][retry], k, DEPTH_GROWTH_FACTOR * depth, until
                best.indices[retry], best.scores[retry] = self._rank_targets(*arguments)[0]
            results.append([best, *extra_results])
        return [Neighbours(*map(np.concatenate, zip(*parts, strict=True))) for parts in zip(*results, strict=True)]

    def _rerank_candidates(
        self, query_ids: Indices, candidates: Neighbours, bounds: Floats, k: int, until: Pairs | None
    ) -> tuple[Neighbours, Mask]:
        """Refine offsets until the top `k` of `candidates`, which were scored with `bounds`, have exact scores.

        Returns:
            Those top `k`, and for each query whether no target outside `candidates` can outscore them.
        """
        min_spread = np.ptp(candidates.scores[:, -MIN_TIE_COUNT:], axis=1).min(initial=1)
        if min_spread < ROUNDING_MARGIN and len(self.targets) > MIN_TIE_COUNT:
            self._enable_deduplication()
        indices, initial_bounds = candidates.indices, bounds[candidates.indices]
        thresholds = candidates.scores[:, -1:] if indices.shape[1] < len(self.targets) else -np.inf
        while True:
            ranked = sort_candidates(indices, candidates.scores - (self.offsets[indices] - initial_bounds))
            best = Neighbours(ranked.indices[:, :k], ranked.scores[:, :k])
            is_required = np.ones(best.indices.shape, np.bool_)
            if until is not None:
                is_stop = until.holds(query_ids, best.indices)
                is_required = is_stop.cumsum(axis=1) - is_stop == 0
            is_complete = np.asarray(((best.scores >= thresholds) | ~is_required).all(axis=1))
            is_inexact = is_required & is_complete[:, None] & (self._levels[best.indices] != EXACT)
            if not (is_pending := is_inexact.any(axis=1)).any():
                return best, is_complete
            if len(loose := self._select_bounds_to_refine(ranked.indices[is_pending], is_required[is_pending])):
                self._refine_bounds(loose)
            else:
                by_rank = ranked.indices[is_pending].T.ravel()
                padding = by_rank[self._levels[by_rank] != EXACT][:MIN_BATCH_SIZE]
                self.compute_exact_offsets(np.r_[best.indices[is_inexact], padding])


def _compute_depth(k: int) -> int:
    """Return the initial candidate count, which usually includes the top `k`."""
    return 4 * k + 28


class Csls(HubnessCorrection):
    """Cross-domain similarity local scaling (Conneau et al. 2018), halved and without the query's own offset.

    A target's offset is half its mean similarity to its `k` nearest sources.
    """

    def __init__(
        self, backend: Backend, sources: DeviceMatrix, targets: DeviceMatrix, k: int = 10, bounds: Floats | None = None
    ) -> None:
        self.k, self.term_count = k, min(k, len(sources))
        super().__init__(backend, sources, targets, bounds)

    def search_with_query_offsets(self, queries: DeviceMatrix, k: int) -> tuple[Neighbours, Floats]:
        """Return `top_k(queries, k)` and each query's offset. The full CSLS score is `2 * (score - offset)`."""
        query_ids = np.arange(len(queries))
        best, nearest = self._rank_targets(queries, query_ids, k, _compute_depth(k), None, TopKRequest(self.k))
        return best, compute_csls_offsets(nearest.scores, self.k)

    def _compute_terms(self, targets: DeviceMatrix, sources: DeviceMatrix) -> Floats:
        return self.backend.top_k(targets, sources, self.k).scores

    def _reduce_terms(self, terms: Floats) -> Floats:
        if terms.shape[1] > self.term_count:
            terms = np.partition(terms, -self.term_count, axis=1)[:, -self.term_count :]
        return compute_csls_offsets(terms, self.k)


class InvertedSoftmax(HubnessCorrection):
    """Inverted softmax (Smith et al. 2017), as its logarithm divided by the inverse temperature `beta`."""

    def __init__(self, backend: Backend, sources: DeviceMatrix, targets: DeviceMatrix, beta: float = 1.0) -> None:
        self.beta = beta
        super().__init__(backend, sources, targets)

    def _compute_terms(self, targets: DeviceMatrix, sources: DeviceMatrix) -> Floats:
        return self.backend.compute_log_sum_exp(targets, sources, self.beta)[:, None] - math.log(len(self.sources))

    def _reduce_terms(self, terms: Floats) -> Floats:
        return np.asarray(np.logaddexp.reduce(terms, axis=1, dtype=np.float64) / self.beta)

    def _compute_loose_bounds(self) -> Floats:
        """Also bound each offset by the mean similarity (Jensen's inequality), which is tighter for small `beta`."""
        mean = self.backend.to_host(self.sources).mean(axis=0, dtype=np.float64)
        mean_similarities = self.backend.to_host(self.backend.project_rows(self.targets, mean[:, None]))[:, 0]
        return np.asarray(np.maximum(super()._compute_loose_bounds(), mean_similarities - ROUNDING_MARGIN))
