"""Kernels that maintain the top-k scores of each row and each column of `x @ y.T`.

They take upper bounds on the scores, from int8 or from BLAS. Each query has a min-heap of keys and a pruning
threshold: the larger of its heap's minimum and its initial threshold. Pairs whose bounds reach a threshold are
scored by `compute_dot`, so the results are bitwise identical for either source of bounds.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from isogloss.compute.int8_tile import TILE_ROW_COUNT, compute_tile_bounds
from isogloss.compute.intrinsics import (
    LANE_COUNT,
    TILE_COLUMN_COUNT,
    compare_to_thresholds,
    compute_dot,
    count_greater,
    merge_maxima,
    prefetch_row,
)
from isogloss.compute.jit import compile_inline, compile_kernel
from isogloss.compute.quantization import QuantizedPanels
from isogloss.compute.topk_keys import MAX_INDEX
from isogloss.core.arrays import Floats, Indices

type Span = tuple[int, int]  # (start, stop)

RESCORE_BATCH_SIZE = 48  # buffered pairs that trigger exact scoring; set by hand
MAX_SEEDED_K = 48  # a larger heap is not seeded, since the lanes would not separate its candidates; set by hand
STRIP_PANEL_COUNT = 3  # panels of x that share each load of a panel of y; chosen by timing
STRIP_ROW_COUNT = STRIP_PANEL_COUNT * TILE_ROW_COUNT
NO_SLACK = np.float32(-0.0)  # the IEEE additive identity, so LLVM removes the addition


class Heaps(NamedTuple):
    """The state of several top-k searches over one product.

    Attributes:
        forward_count: The number of leading searches whose queries are rows. The others' queries are columns.
        row_terms: (searches, rows) The thresholds of a forward search, or the offsets of a backward one.
        column_terms: (searches, columns + TILE_COLUMN_COUNT) The offsets of a forward search, or the thresholds of
            a backward one. The padding allows a full vector load at the last column.
        keys: All heaps, concatenated. `topk_keys` describes a key.
        starts: (searches,) The index in `keys` of each search's first heap.
        heap_sizes: (searches,) The k of each search.
    """

    forward_count: int
    row_terms: Floats
    column_terms: Floats
    keys: Indices
    starts: Indices
    heap_sizes: Indices


class RescoreBuffer(NamedTuple):
    """One thread's buffer of (row, column) pairs that reached a threshold and await their exact `scores`.

    `lane_maxima` and `lane_ranks` are scratch space for `_estimate_cutoff`.
    """

    rows: Indices
    columns: Indices
    scores: Floats
    lane_maxima: Floats
    lane_ranks: Indices

    @classmethod
    def create_empty(cls) -> RescoreBuffer:
        """Return an uninitialized buffer with capacity for one batch plus one row of a tile."""
        size = RESCORE_BATCH_SIZE + TILE_COLUMN_COUNT
        lanes = np.empty(TILE_COLUMN_COUNT, np.float32), np.empty(TILE_COLUMN_COUNT, np.int32)
        return cls(np.empty(size, np.int64), np.empty(size, np.int64), np.empty(size, np.float32), *lanes)


class RowBounds(NamedTuple):
    """The bounds of row `i` in a block. Those of the block's t-th tile of columns are at `start + t * stride`."""

    i: int
    bounds: Floats
    start: int
    stride: int


@compile_inline
def _push_heap(keys: Indices, start: Any, heap_size: Any, score: Any, index: Any) -> Any:
    """Insert (`score`, `index`) into the min-heap at `keys[start]` if it beats the root. Return the root's score.

    The heap is `keys[start : start + heap_size]`, and is updated in place. Each int64 key packs a score and an index.
    """
    bits = np.int64(np.float32(score + np.float32(0)).view(np.int32))
    key = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32) | (MAX_INDEX - index)
    if key > keys[np.uint64(start)]:
        parent, child, last = start, start + 1, start + heap_size - 1
        while child <= last:
            child += keys[np.uint64(min(child + 1, last))] < keys[np.uint64(child)]
            if keys[np.uint64(child)] >= key:
                break
            keys[np.uint64(parent)] = keys[np.uint64(child)]
            parent, child = child, 2 * child + 1 - start
        keys[np.uint64(parent)] = key
    bits = keys[np.uint64(start)] >> 32
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(np.float32)


@compile_inline
def _find_candidates(heaps: Heaps, bounds: Floats, start: int, slack: Any, i: int, first_column: int) -> Any:
    """Return a mask whose bit b is set if the pair (i, first_column + b) may enter a heap of any search.

    The pair's score is at most `bounds[start + b] + slack`.
    """
    mask, (search_count, stride) = np.uint64(0), heaps.column_terms.shape
    for s in range(heaps.forward_count):
        mask |= compare_to_thresholds(
            bounds, start, slack, heaps.column_terms, heaps.row_terms[s, np.uint64(i)], s * stride + first_column
        )
    for s in range(heaps.forward_count, search_count):
        mask |= compare_to_thresholds(
            bounds, start, slack, heaps.row_terms[s, np.uint64(i)], heaps.column_terms, s * stride + first_column
        )
    return mask


@compile_inline
def _push_candidate(heaps: Heaps, score: Any, i: Any, j: Any) -> None:
    """Push the pair (`i`, `j`), with dot product `score`, in every search whose threshold it reaches.

    The keys and the thresholds in `heaps` are updated in place.
    """
    row, column = np.uint64(i), np.uint64(j)
    for s in range(len(heaps.heap_sizes)):
        row_term, column_term, heap_size = heaps.row_terms[s, row], heaps.column_terms[s, column], heaps.heap_sizes[s]
        if s < heaps.forward_count:
            if score - column_term >= row_term:
                min_score = _push_heap(heaps.keys, heaps.starts[s] + i * heap_size, heap_size, score - column_term, j)
                heaps.row_terms[s, row] = max(row_term, min_score)
        elif score - row_term >= column_term:
            min_score = _push_heap(heaps.keys, heaps.starts[s] + j * heap_size, heap_size, score - row_term, i)
            heaps.column_terms[s, column] = max(column_term, min_score)


@compile_inline
def _buffer_candidates(
    buffer: RescoreBuffer, count: int, mask: Any, i: int, first_column: int, stop_column: int
) -> int:
    """Append the pairs (i, first_column + b) for each set bit b of `mask` to the `count` pairs in `buffer`.

    Columns from `stop_column` on are skipped. Returns the new count.
    """
    if stop_column - first_column < TILE_COLUMN_COUNT:
        mask &= (np.uint64(1) << np.uint64(stop_column - first_column)) - np.uint64(1)
    while mask:
        buffer.rows[np.uint64(count)], buffer.columns[np.uint64(count)] = (
            i,
            first_column + np.int64(trailing_zeros(mask)),
        )
        mask &= mask - np.uint64(1)
        count += 1
    return count


@compile_inline
def _rescore_buffer(heaps: Heaps, x: Floats, y: Floats, buffer: RescoreBuffer, count: int) -> None:
    """Compute the exact scores of the first `count` pairs in `buffer`, and push them to `heaps`.

    The dot products have a branch-free loop of their own, so that the processor can pipeline them.

    The pairs index the rows of `x` (n, d) and `y` (m, d). `buffer.scores` is overwritten.
    """
    for index in range(count):
        prefetch_row(y, buffer.columns[min(index + 2, count - 1)], y.shape[1])
        buffer.scores[index] = compute_dot(x, buffer.rows[index], y, buffer.columns[index], x.shape[1])
    for index in range(count):
        _push_candidate(heaps, buffer.scores[index], buffer.rows[index], buffer.columns[index])


@compile_inline
def _estimate_cutoff(heaps: Heaps, row: RowBounds, columns: Span, buffer: RescoreBuffer) -> Any:
    """Return a value that the bounds minus the offsets of a few more than the first search's k candidates reach.

    It is the k-th largest of the maxima of the `TILE_COLUMN_COUNT` lanes, over the whole tiles of `columns`.
    """
    maxima, ranks = buffer.lane_maxima, buffer.lane_ranks
    for lane in range(TILE_COLUMN_COUNT):
        maxima[lane] = -np.inf
    for tile in range((columns[1] - columns[0]) // TILE_COLUMN_COUNT):
        first_column = columns[0] + tile * TILE_COLUMN_COUNT
        merge_maxima(row.bounds, row.start + tile * row.stride, heaps.column_terms, first_column, maxima)
    for start in range(0, TILE_COLUMN_COUNT, LANE_COUNT):
        count_greater(maxima, TILE_COLUMN_COUNT, start, ranks)
    cutoff_lane, cutoff_rank = 0, -1
    for lane in range(TILE_COLUMN_COUNT):
        is_closer = (ranks[lane] < heaps.heap_sizes[0]) & (ranks[lane] > cutoff_rank)
        cutoff_lane, cutoff_rank = lane if is_closer else cutoff_lane, ranks[lane] if is_closer else cutoff_rank
    return maxima[cutoff_lane]


@compile_inline
def _seed_heaps(heaps: Heaps, x: Floats, y: Floats, row: RowBounds, columns: Span, buffer: RescoreBuffer) -> None:
    """Push the most promising candidates of `row`, and replace their bounds by NaN so that they are not pushed again.

    An empty heap would otherwise accept many candidates that it later evicts. The `buffer` must be empty.
    """
    cutoff, count = _estimate_cutoff(heaps, row, columns, buffer), 0
    for tile in range((columns[1] - columns[0]) // TILE_COLUMN_COUNT):
        start, first_column = row.start + tile * row.stride, columns[0] + tile * TILE_COLUMN_COUNT
        mask = compare_to_thresholds(row.bounds, start, NO_SLACK, heaps.column_terms, cutoff, first_column)
        previous_count, count = count, _buffer_candidates(buffer, count, mask, row.i, first_column, columns[1])
        for index in range(previous_count, count):
            row.bounds[np.uint64(start + buffer.columns[index] - first_column)] = np.nan
        if count >= RESCORE_BATCH_SIZE:
            break
    _rescore_buffer(heaps, x, y, buffer, count)


@compile_inline
def _scan_row(
    heaps: Heaps, x: Floats, y: Floats, row: RowBounds, slack: Any, columns: Span, buffer: RescoreBuffer, count: int
) -> tuple[int, int]:
    """Buffer the candidates of `row` whose bounds plus `slack` reach a threshold, and rescore each full batch.

    `buffer` already holds `count` pairs. Returns the new count, and the number of pairs that were added.
    """
    added_count, start = 0, row.start
    has_empty_heap = heaps.forward_count > 0 and heaps.row_terms[0, np.uint64(row.i)] == -np.inf
    if has_empty_heap and heaps.heap_sizes[0] <= MAX_SEEDED_K and columns[1] - columns[0] >= TILE_COLUMN_COUNT:
        _rescore_buffer(heaps, x, y, buffer, count)
        _seed_heaps(heaps, x, y, row, columns, buffer)
        count = 0
    for first_column in range(columns[0], columns[1], TILE_COLUMN_COUNT):
        mask = _find_candidates(heaps, row.bounds, start, slack, row.i, first_column)
        if mask:
            previous_count, count = count, _buffer_candidates(buffer, count, mask, row.i, first_column, columns[1])
            added_count += count - previous_count
            if count >= RESCORE_BATCH_SIZE:
                _rescore_buffer(heaps, x, y, buffer, count)
                count = 0
        start += row.stride
    return count, added_count


@compile_kernel
def scan_panels(
    heaps: Heaps,
    x: Floats,
    y: Floats,
    rows: Span,
    columns: Span,
    buffer: RescoreBuffer,
    x_panels: QuantizedPanels,
    y_panels: QuantizedPanels,
    bounds: Floats,
) -> int:
    """Update `heaps` with the block `rows` x `columns` of `x @ y.T`, pruning by int8 bounds.

    `x_panels` and `y_panels` are the block's quantized rows. `buffer` and `bounds` are scratch space, the latter for
    `STRIP_ROW_COUNT` rows of whole tiles. Returns the number of pairs that were scored exactly.
    """
    count = rescored_count = 0
    step_count, tile_size = x_panels.codes.shape[1], TILE_ROW_COUNT * TILE_COLUMN_COUNT
    for first_panel in range(0, len(x_panels.codes), STRIP_PANEL_COUNT):
        for y_panel in range(len(y_panels.codes)):
            codes, terms = y_panels.codes[y_panel], y_panels.terms[y_panel]
            for x_panel in range(first_panel, min(first_panel + STRIP_PANEL_COUNT, len(x_panels.codes))):
                tiles = bounds[(y_panel * STRIP_PANEL_COUNT + x_panel - first_panel) * tile_size :]
                compute_tile_bounds(step_count, x_panels.codes[x_panel], x_panels.terms[x_panel], codes, terms, tiles)
        first_row = rows[0] + first_panel * TILE_ROW_COUNT
        for i in range(first_row, min(first_row + STRIP_ROW_COUNT, rows[1])):
            row = RowBounds(i, bounds, (i - first_row) * TILE_COLUMN_COUNT, STRIP_PANEL_COUNT * tile_size)
            count, added_count = _scan_row(heaps, x, y, row, NO_SLACK, columns, buffer, count)
            rescored_count += added_count
    _rescore_buffer(heaps, x, y, buffer, count)
    return rescored_count


@compile_kernel
def scan_product(
    heaps: Heaps, x: Floats, y: Floats, rows: Span, columns: Span, buffer: RescoreBuffer, product: Floats, slack: Any
) -> None:
    """Update `heaps` with the block `rows` x `columns` of `x @ y.T`, pruning by its BLAS product.

    `product` is the flattened block, with an absolute error of at most `slack`. `buffer` is scratch space.
    """
    count = 0
    for i in range(rows[0], rows[1]):
        row = RowBounds(i, product, (i - rows[0]) * (columns[1] - columns[0]), TILE_COLUMN_COUNT)
        count = _scan_row(heaps, x, y, row, slack, columns, buffer, count)[0]
    _rescore_buffer(heaps, x, y, buffer, count)
