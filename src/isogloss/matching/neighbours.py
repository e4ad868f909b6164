"""Matching by nearest neighbours under CSLS, with VecMap's stochastic dictionary induction (dropout)."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from isogloss.compute import Backend, DeviceArray, DeviceMatrix, TopKRequest, as_numpy, get_namespace
from isogloss.core.pairs import Pairs
from isogloss.matching.base import DevicePairs, Matching, select_mutual_pairs
from isogloss.matching.csls_search import search_csls_candidates
from isogloss.matching.rank_search import ExactRankSearch, RankRequest, RankSearch

type Direction = Literal["forward", "backward", "union", "mutual"]

MAX_UNCONDITIONAL_COLUMNS = 256  # up to this width, a product for all queries is faster than a wait; set by hand


def build_pairs(forward: DeviceArray, backward: DeviceArray, direction: Direction) -> Pairs:
    """Return the pairs that result from each row's best match.

    Args:
        forward: The best target of each source row, of shape (n,).
        backward: The best source of each target row, of shape (m,).
        direction: Use one direction, both ("union", in which a mutual pair occurs twice) or their intersection.
    """
    xp = get_namespace(forward)
    source_indices, target_indices = (xp.arange(len(side), device=side.device) for side in (forward, backward))
    sides = [(source_indices, forward), (backward, target_indices)]
    if direction == "mutual":
        return select_mutual_pairs(*(Pairs(*map(as_numpy, side)) for side in sides))
    source, target = map(xp.concat, zip(*(sides[side] for side in _get_sides(direction)), strict=True))
    return Pairs(source, target) if xp is np else DevicePairs.from_device(source, target, (len(forward), len(backward)))


def _get_sides(direction: Direction) -> list[int]:
    """Return the sides whose rows are queries under `direction`: 0 is the source, and 1 the target."""
    return {"forward": [0], "backward": [1]}.get(direction, [0, 1])


def find_nearest_pairs(
    backend: Backend, x: DeviceMatrix, y: DeviceMatrix, direction: Direction = "mutual", k: int = 10
) -> Pairs:
    """Return the exact best matches between the rows of `x` (n, d) and `y` (m, d), combined by `direction`.

    The score is CSLS with neighbourhood size `k`, or the dot product if `k` is 0.
    """
    sides = search_csls_candidates(backend, x, y, max(k, 1), max(k, 1))
    forward, backward = (side.nearest for side in sides)
    if k:  # the best match by CSLS can be outside the k nearest, so exactness takes a second product
        forward, backward = backend.search_top_k(x, y, *([TopKRequest(1, side.candidate_offsets)] for side in sides))
    return build_pairs(forward.indices[:, 0], backward.indices[:, 0], direction)


@dataclass
class NeighbourMatcher:
    """Matches each row to its best candidate by CSLS, where each candidate is kept with probability `level`.

    No dropout mask is built: the rank of the best kept candidate has a geometric distribution, and is sampled
    directly. The objective is the mean similarity to the nearest neighbour.

    Attributes:
        backend: The backend that holds the rows.
        rng: The generator that samples the ranks.
        direction: How the two directions are combined; see `build_pairs`.
        k: The CSLS neighbourhood size. 0 ranks by the dot product.
        caution: The margin that a cached candidate needs to stay valid, as a multiple of the estimated score
            drift. Infinity makes every call exact.
        tolerance: The estimated fraction of wrong neighbourhoods above which all cached candidates are recomputed.
    """

    backend: Backend
    rng: np.random.Generator
    direction: Direction = "union"
    k: int = 10
    caution: float = 4.0
    tolerance: float = 0.004

    @cached_property
    def _search(self) -> RankSearch:
        """The search for this backend: full products on an accelerator, and cached candidates on the CPU."""
        if self.backend.is_accelerator or self.caution == math.inf:
            return ExactRankSearch(self.backend, max(self.k, 1))
        from isogloss.matching.cached_rank_search import CachedRankSearch  # imports numba

        return CachedRankSearch(self.backend, max(self.k, 1), self.caution, self.tolerance)

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float = 1.0) -> Matching:
        """Return the pairs of each row of `x` (n, d) and `y` (m, d) with its best kept candidate, in `direction`.

        `level` is the probability with which a candidate is kept. Candidates are ranked by CSLS, or by similarity if
        `k` is 0. The objective is the mean similarity of a row to its nearest neighbour, before any is dropped.
        """
        views, sides = [(x, y), (y, x)], _get_sides(self.direction)
        nearest = self._search.compute_top_similarities(x, y, level)
        xp = get_namespace(nearest[0])
        offsets = [scores.mean(axis=1) / 2 if self.k else xp.zeros_like(scores[:, 0]) for scores in nearest]
        ranks, first_dropped = self._sample_ranks(len(x), len(y), level)
        requests = {side: RankRequest(offsets[1 - side], *ranks[side]) for side in sides}
        matches = [xp.zeros_like(side_ranks) for side_ranks, _ in ranks]
        for side, (indices, scores) in self._search.select_by_rank(x, y, requests).items():
            matches[side][:] = indices
            if level < 1:
                is_negative = (scores <= 0) | (ranks[side][0] >= len(views[side][1]))
                self._match_first_dropped(
                    *views[side], offsets[1 - side], *first_dropped[side], is_negative, matches[side]
                )
        pairs = build_pairs(matches[0], matches[1], self.direction)
        objective = float(sum(nearest[side][:, 0].mean(dtype=self.backend.sum_dtype) for side in sides)) / len(sides)
        if math.isnan(objective):
            raise FloatingPointError("a similarity score is NaN")
        return Matching(pairs, objective)

    def _sample_ranks(self, n: int, m: int, keep_probability: float) -> list[list[tuple[DeviceArray, int]]]:
        """Return the 0-based positions of the first kept and of the first dropped candidate, in one transfer.

        Each is a list of (positions, their maximum), for the `n` source rows and then for the `m` target rows.
        """
        samples = self.rng.geometric(keep_probability, n + m) - 1
        dropped = self.rng.geometric(1 - keep_probability, n + m) - 1 if keep_probability < 1 else samples
        samples = np.concat([samples, dropped])
        on_device, bounds = self.backend.to_device_indices(samples), pairwise(np.cumsum([0, n, m, n, m]).tolist())
        parts = [(on_device[start:stop], int(samples[start:stop].max())) for start, stop in bounds]
        return [parts[:2], parts[2:]]

    def _match_first_dropped(
        self,
        queries: DeviceMatrix,
        candidates: DeviceMatrix,
        offsets: DeviceArray,
        positions: DeviceArray,
        max_position: int,
        is_negative: DeviceArray,
        matches: DeviceArray,
    ) -> None:
        """Set `matches` to the first dropped candidate where `is_negative`, which means that no kept one scores > 0.

        VecMap gives a dropped candidate the score 0, so the first one is then the argmax. All candidates with a
        positive score must have been dropped; among the others, the first dropped one is at `positions`.
        """
        xp, stop = get_namespace(matches), min(max_position + 1, len(candidates))
        is_unconditional = self.backend.is_accelerator and stop <= MAX_UNCONDITIONAL_COLUMNS
        rows = slice(None) if is_unconditional else xp.argwhere(is_negative)[:, 0]
        is_positive = self.backend.project_rows(queries[rows], candidates[:stop].T) > offsets[:stop]
        is_dropped = is_positive | (xp.arange(stop, device=matches.device) >= positions[rows, None])
        matches[rows] = xp.where(is_negative[rows], (1 * is_dropped).argmax(axis=1), matches[rows])
