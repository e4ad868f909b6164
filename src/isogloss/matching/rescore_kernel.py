"""The kernel that rescores cached candidate lists, and the int16 rows that it reads."""

from math import isnan, nan, sqrt
from typing import NamedTuple

import numpy as np
from numpy import uint64

from isogloss.compute.backend import Neighbours
from isogloss.compute.intrinsics import LANE_COUNT, compute_int16_dot, count_greater, prefetch_row
from isogloss.compute.jit import compile_fastmath_kernel, compile_inline, compile_kernel
from isogloss.compute.quantization import allocate_aligned, compute_max_magnitude
from isogloss.core.arrays import Floats, Indices

MAX_CODE = 32767
# All set by hand.
DRIFT_SAMPLE_SIZE = 10  # the minimum number of entries that are rescored, on which a list's drift is measured
PREFETCH_SIZE = 32  # the entries of a list that are prefetched
PREFETCH_DISTANCE = 2  # in candidate rows
MIN_DRIFT = 1e-5  # a smaller score change is rounding


class Int16Rows(NamedTuple):
    """Rows as `codes[i] * scales[i]`, zero-padded to a multiple of `LANE_COUNT` columns.

    Rescoring is limited by memory bandwidth, which int16 halves. A dot product of unit rows changes by about 3e-6.
    """

    codes: Indices
    scales: Floats

    @classmethod
    def allocate_rows(cls, row_count: int, dimension_count: int) -> Int16Rows:
        """Return uninitialized storage for a matrix of shape (`row_count`, `dimension_count`)."""
        shape = row_count, dimension_count + -dimension_count % LANE_COUNT
        return cls(allocate_aligned(shape, np.int16), np.empty(row_count, np.float32))


class RescoreScratch(NamedTuple):
    """One thread's scratch space.

    Attributes:
        similarities: (candidates,) The current query's known dot products, and NaN elsewhere.
        scores: The new scores of the current list, in its cached order.
        integers: The candidates that await a dot product, and later the rank of each score.
        tie_counts: The number of entries that have been given each rank.
    """

    similarities: Floats
    scores: Floats
    integers: Indices
    tie_counts: Indices

    @classmethod
    def create_empty(cls, candidate_count: int, depth: int) -> RescoreScratch:
        """Return scratch space for lists of `depth` entries among `candidate_count` candidates."""
        integers = np.zeros((2, depth + LANE_COUNT), np.int32)
        return cls(np.full(candidate_count, nan, np.float32), np.zeros(depth + LANE_COUNT, np.float32), *integers)


@compile_fastmath_kernel
def quantize_to_int16(rows: Floats, codes: Indices, scales: Floats) -> None:
    """Store `rows` (n, d) in the `codes` and `scales` of an `Int16Rows`."""
    for i in range(len(rows)):
        scales[i] = compute_max_magnitude(rows, i) / MAX_CODE
        inverse = np.float32(1) / scales[i]
        for axis in range(rows.shape[1]):
            codes[i, axis] = np.int32(np.rint(rows[i, axis] * inverse))
        for offset in range(codes.shape[1] - rows.shape[1]):
            codes[i, uint64(rows.shape[1] + offset)] = 0


@compile_inline
def _prefetch_lists(tables: tuple[Neighbours, ...], query: int) -> None:
    """Prefetch about the first `PREFETCH_SIZE` entries of the list of `query` in each of `tables`."""
    for lists in tables:
        prefetch_row(lists.indices, query, PREFETCH_SIZE)
        prefetch_row(lists.scores, query, PREFETCH_SIZE)


@compile_inline
def _score_entries(
    x: Int16Rows,
    i: int,
    y: Int16Rows,
    offsets: Floats,
    indices: Indices,
    start: int,
    stop: int,
    scratch: RescoreScratch,
) -> None:
    """Store in `scratch.scores[start:stop]` the scores of query `i` for the candidates `indices[i, start:stop]`."""
    similarities, scores, pending, _ = scratch
    pending_count = 0
    for position in range(start, stop):  # without a branch, which would be mispredicted
        j = pending[uint64(pending_count)] = indices[i, uint64(position)]
        pending_count += isnan(similarities[uint64(j)])
    for index in range(min(PREFETCH_DISTANCE, pending_count)):
        prefetch_row(y.codes, pending[index], y.codes.shape[1])
    for index in range(pending_count):
        if index + PREFETCH_DISTANCE < pending_count:
            prefetch_row(y.codes, pending[index + PREFETCH_DISTANCE], y.codes.shape[1])
        j = uint64(pending[index])
        similarities[j] = compute_int16_dot(x.codes, i, y.codes, j, y.codes.shape[1]) * x.scales[i] * y.scales[j]
    for position in range(start, stop):
        j = uint64(indices[i, uint64(position)])
        scores[uint64(position)] = similarities[j] - offsets[j]


@compile_inline
def _store_sorted(indices: Indices, i: int, count: int, scratch: RescoreScratch, output: Neighbours) -> None:
    """Store the first `count` of `indices[i]` and of `scratch.scores` in row `i` of `output`, by descending score.

    An entry's position is the number of greater scores, which takes no branch to count. Ties keep their order.
    """
    _, scores, ranks, tie_counts = scratch
    for start in range(0, count, LANE_COUNT):
        count_greater(scores, count, start, ranks)
    for position in range(count):
        tie_counts[position] = 0
    for position in range(count):
        rank = uint64(ranks[position])
        slot = rank + uint64(tie_counts[rank])
        tie_counts[rank] += 1
        output.indices[i, slot], output.scores[i, slot] = indices[i, position], scores[position]


@compile_kernel
def rescore_candidates(
    x: Int16Rows,
    y: Int16Rows,
    offsets: Floats,
    query_range: tuple[int, int],
    ranks: Indices,
    probe_variances: Floats,
    drift_factors: tuple[float, float],
    cached: Neighbours,
    current: Neighbours,
    counts: Indices,
    is_stale: Indices,
    known: Neighbours,
    known_counts: Indices,
    scratch: RescoreScratch,
) -> None:
    """Rescore the start of each list in `cached`, and store it in `current` in its new order.

    A query's squared drift is the mean of two mean squared score changes: that of its probes, and that of its first
    entries. Its cutoff is the cached score at its rank, lowered by the mean loss of those entries.

    Args:
        x: The queries.
        y: The candidates.
        offsets: (candidates,) Subtracted from each candidate's dot product.
        query_range: The half-open range of queries to process.
        ranks: (queries,) The 0-based rank down to which each list must be correct.
        probe_variances: (queries,) The mean squared score change of each query's probes.
        drift_factors: Entries are rescored down to the first factor times the drift below the cutoff. A list is
            stale if it ends less than the second factor times the drift below the cutoff.
        cached: The lists at their last exact search.
        current: Receives the rescored entries.
        counts: Receives the number of rescored entries.
        is_stale: Receives whether each list is stale.
        known: The first `known_counts[i]` entries are dot products that need not be computed again.
        known_counts: (queries,)
        scratch: This thread's scratch space.
    """
    depth = cached.indices.shape[1]
    for i in range(query_range[0], query_range[1]):
        _prefetch_lists((cached, current, known), min(i + 2, len(ranks) - 1))
        for position in range(known_counts[i]):
            scratch.similarities[uint64(known.indices[i, position])] = known.scores[i, position]
        sample_size = min(max(ranks[i] + 1, DRIFT_SAMPLE_SIZE), depth)
        _score_entries(x, i, y, offsets, cached.indices, 0, sample_size, scratch)
        change_sum = squared_sum = np.float32(0)
        for position in range(sample_size):
            change = scratch.scores[position] - cached.scores[i, position]
            change_sum, squared_sum = change_sum + change, squared_sum + change * change
        drift = sqrt((probe_variances[i] + squared_sum / sample_size) / 2) - MIN_DRIFT
        cutoff, count = cached.scores[i, ranks[i]] + min(change_sum / sample_size, 0), sample_size
        while count < depth and cached.scores[i, uint64(count)] > cutoff - drift_factors[0] * drift:
            count += 1
        _score_entries(x, i, y, offsets, cached.indices, sample_size, count, scratch)
        _store_sorted(cached.indices, i, count, scratch, current)
        counts[i] = count
        is_stale[i] = count == depth and not cached.scores[i, depth - 1] <= cutoff - drift_factors[1] * drift
        for position in range(count):
            scratch.similarities[uint64(cached.indices[i, position])] = nan
        for position in range(known_counts[i]):
            scratch.similarities[uint64(known.indices[i, position])] = nan
