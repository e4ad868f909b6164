"""The `RankSearch` of the CPU: full products while the map changes quickly, and cached candidates after that."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, Neighbours, TopKRequest
from isogloss.core.arrays import Floats, Indices
from isogloss.matching.candidate_cache import CandidateCache, SearchOperands, SearchSide
from isogloss.matching.rank_search import ExactRankSearch, RankRequest

# All set by hand.
# Caches are built once the fraction of nearest neighbours that an iteration retains is high and has stopped growing.
MIN_STABLE_RECALL, MAX_STABLE_RECALL_GAIN = 0.7, 0.01
MAX_STALE_FRACTION = 0.3  # above this fraction of stale queries, a full product is faster than refreshing them
MAX_EXCESS_ERROR = 2.0  # in tolerances: the summed excess of the audited error rates at which all caches are rebuilt
MAX_AUDIT_INTERVAL = 8  # in iterations


class _DirectionCaches(NamedTuple):
    """The cached candidates of one direction's queries."""

    by_similarity: CandidateCache
    by_csls: CandidateCache


@dataclass
class CachedRankSearch:
    """A `RankSearch` on the host, which rescores cached candidates. `NeighbourMatcher` describes the attributes."""

    backend: Backend
    k: int
    caution: float
    tolerance: float
    _nearest: list[Neighbours] = field(default_factory=list, init=False)  # each side's last top k
    _offsets: dict[int, Floats] = field(default_factory=dict, init=False)  # the last ones that each side requested
    _recall: float = field(default=0.0, init=False)  # of the previous top k, in the last full search
    _is_stable: bool = field(default=False, init=False)  # whether new caches would last
    _caches: list[_DirectionCaches] = field(default_factory=list, init=False)
    _operands: list[SearchOperands] = field(default_factory=list, init=False)
    _cache_age: int = field(default=0, init=False)  # in iterations
    _excess_error: float = field(default=0.0, init=False)

    def compute_top_similarities(self, x: Floats, y: Floats, keep_probability: float) -> list[Floats]:
        """Return the top `k` dot products of each row of `x` with `y`, shape (n, k), and of `y` with `x`, (m, k).

        If they come from the caches, they are approximate. If the caches are rebuilt, a lower `keep_probability`
        makes the CSLS lists deeper.
        """
        if self._nearest and [len(side.indices) for side in self._nearest] != [len(x), len(y)]:
            raise ValueError(f"a matcher serves one stage, but its row counts changed to {len(x)} and {len(y)}")
        if self._is_stable:
            old_x, old_y = self._operands[0] if self._operands else (None, None)
            sides = SearchSide.from_rows(self.backend, x, y, old_x), SearchSide.from_rows(self.backend, y, x, old_y)
            self._operands = [SearchOperands(*sides), SearchOperands(*sides[::-1])]
        if self._caches and not self._update_candidates():
            self._is_stable, self._recall = self._cache_age > 1, 0.0
            self._caches = self._build_caches(keep_probability) if self._is_stable else []
        if not self._is_stable:
            self._search_in_full(x, y)
        else:
            self._caches = self._caches or self._build_caches(keep_probability)
            lists = (side.by_similarity.current for side in self._caches)
            self._nearest = [Neighbours(indices[:, : self.k], scores[:, : self.k]) for indices, scores in lists]
        return [side.scores for side in self._nearest]

    def select_by_rank(self, x: Floats, y: Floats, requests: dict[int, RankRequest]) -> dict[int, Neighbours]:
        """Return, by side, the index and score of the candidate at each query's 0-based rank in `requests`.

        Both arrays have shape (queries,). `x` and `y` are the rows of the last `compute_top_similarities`.
        """
        self._offsets = {side: request.offsets for side, request in requests.items()}
        if self._caches:
            return {side: self._select_cached(side, *request[:2]) for side, request in requests.items()}
        requests = {side: _add_thresholds(request, self._nearest[side]) for side, request in requests.items()}
        return ExactRankSearch(self.backend, self.k).select_by_rank(x, y, requests)

    def _search_in_full(self, x: Floats, y: Floats) -> None:
        """Set `_nearest` by an exact search, and set `_is_stable` from how well the previous neighbours held up."""
        views = zip([(x, y), (y, x)], self._nearest, strict=False)
        rescored = [self.backend.compute_similarities(*view, previous.indices) for view, previous in views]
        thresholds = [scores.min(axis=1) for scores in rescored] if rescored else (None, None)
        self._nearest = self.backend.search_top_k(x, y, *([TopKRequest(self.k, None, side)] for side in thresholds))
        if rescored:
            previous_recall, self._recall = self._recall, float(np.mean(rescored[0] >= self._nearest[0].scores[:, -1:]))
            self._is_stable = MIN_STABLE_RECALL < self._recall < previous_recall + MAX_STABLE_RECALL_GAIN

    def _get_zero_offsets(self, side: int) -> Floats:
        """Return a zero for each candidate of `side`."""
        return np.zeros(len(self._operands[side].candidates.rows), np.float32)

    def _update_candidates(self) -> bool:
        """Update the `by_similarity` caches incrementally. Return False if they need a full search instead.

        They do if over `MAX_STALE_FRACTION` of the queries are stale, or if the accumulated excess of the sampled error
        rate is over `MAX_EXCESS_ERROR` times `tolerance`. That rate is sampled in the first `MAX_AUDIT_INTERVAL`
        iterations of the caches, whenever it has an excess, and otherwise once in that interval.
        """
        self._cache_age += 1
        sides = [(self._caches[s].by_similarity, self._operands[s], self._get_zero_offsets(s)) for s in range(2)]
        stale = [cache.rescore_queries(operands, zeros, self.k - 1) for cache, operands, zeros in sides]
        if sum(map(len, stale)) > MAX_STALE_FRACTION * sum(len(zeros) for *_, zeros in sides):
            return False
        for (cache, operands, zeros), queries in zip(sides, stale, strict=True):
            self._refresh_stale_queries(cache, operands, zeros, queries)
        if self._excess_error or self._cache_age < MAX_AUDIT_INTERVAL or not self._cache_age % MAX_AUDIT_INTERVAL:
            error_rate = sum(cache.estimate_error_rate(operands, self.k) for cache, operands, _ in sides) / 2
            # One small sample is too noisy to compare with the tolerance, so the excess is accumulated (CUSUM).
            self._excess_error = max(0.0, self._excess_error + error_rate - self.tolerance)
        return self._excess_error <= MAX_EXCESS_ERROR * self.tolerance

    def _refresh_stale_queries(
        self, cache: CandidateCache, operands: SearchOperands, offsets: Floats, stale: Indices
    ) -> None:
        """Refresh the queries at the indices `stale` in `cache`, unless they are too few to matter.

        Any search reads all candidates, so it is deferred while the stale fraction is within `tolerance`.
        """
        if len(stale) > self.tolerance * len(cache.counts):
            cache.refresh_queries(operands, offsets, stale)

    def _build_caches(self, keep_probability: float) -> list[_DirectionCaches]:
        """Return all four caches from one product. The previous call's CSLS offsets approximate the new ones."""
        self._cache_age, self._excess_error = 0, 0.0
        depth, csls_depth = 5 * self.k + 14, int(min(48 + 6.4 / keep_probability, 256))
        zeros = [self._get_zero_offsets(side) for side in range(2)]
        offsets = [self._offsets.get(side, zeros[side]) for side in range(2)]
        thresholds = [[cache.cached.next_thresholds for cache in side] for side in self._caches]
        requests = (
            [TopKRequest(depth, None, by_similarity), TopKRequest(csls_depth, side_offsets, by_csls)]
            for side_offsets, (by_similarity, by_csls) in zip(offsets, thresholds or ((None, None),) * 2, strict=True)
        )
        x, y = self._operands[0]
        results = self.backend.search_top_k(x.rows, y.rows, *requests)
        return [
            _DirectionCaches(
                CandidateCache(self.backend, operands, zeros[side], results[2 * side], self.caution),
                CandidateCache(self.backend, operands, offsets[side], results[2 * side + 1], self.caution),
            )
            for side, operands in enumerate(self._operands)
        ]

    def _select_cached(self, side: int, offsets: Floats, ranks: Indices) -> Neighbours:
        """Return each query's candidate at its 0-based CSLS rank in `ranks`, and the score. `side` 0 is forward."""
        (known, cache), operands = self._caches[side], self._operands[side]
        stale = cache.rescore_queries(operands, offsets, ranks, known)
        self._refresh_stale_queries(cache, operands, offsets, stale[ranks[stale] < cache.depth])
        entries = np.arange(len(ranks)), np.minimum(ranks, cache.depth - 1)
        indices, scores = cache.current.indices[entries], cache.current.scores[entries]
        if len(batch := np.flatnonzero((ranks >= cache.depth) & (ranks < len(offsets)))):
            depth = int(ranks[batch].max()) + 1
            result = self.backend.top_k(operands.queries.rows[batch], operands.candidates.rows, depth, offsets)
            indices[batch], scores[batch] = (array[np.arange(len(batch)), ranks[batch]] for array in result)
        return Neighbours(indices, scores)


def _add_thresholds(request: RankRequest, nearest: Neighbours) -> RankRequest:
    """Return `request` with the score at each query's rank among its `nearest`, or -inf for a rank beyond them."""
    scores = np.sort(nearest.scores - request.offsets[nearest.indices], axis=1)[:, ::-1]
    padded = np.c_[scores, np.full(len(scores), -np.inf, np.float32)]
    return request._replace(initial_thresholds=padded[np.arange(len(scores)), request.ranks.clip(max=scores.shape[1])])
