"""Exact top-k search on the CPU. Threads process `x @ y.T` in blocks, so the product is never stored in full."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import pairwise

import numpy as np

from isogloss.compute.backend import Neighbours, TopKRequest
from isogloss.compute.int8_tile import TILE_ROW_COUNT, get_instruction_set
from isogloss.compute.intrinsics import TILE_COLUMN_COUNT
from isogloss.compute.quantization import QuantizedPanels, compute_rounding_bound
from isogloss.compute.threads import limit_blas_threads, map_parallel, split_range
from isogloss.compute.topk_kernels import STRIP_ROW_COUNT, Heaps, RescoreBuffer, Span, scan_panels, scan_product
from isogloss.compute.topk_keys import EMPTY_KEY, UNUSED_KEY, unpack_keys
from isogloss.core.arrays import Floats, Indices, PreparedRows, as_read_only

# These constants were set by hand. They affect time and memory, never the results.
BLOCK_ROW_COUNT, BLOCK_COLUMN_COUNT = 768, 768  # the shape of the block that a thread processes in one kernel call
QUANTIZATION_BATCH_ELEMENTS = 1 << 25  # the most elements of y that are quantized in one batch
MIN_SPLIT_SPAN_COUNT = 8  # from this many column blocks, rows are divided among all threads even if they are few
MIN_INT8_SIZE = 48  # with fewer rows, columns or dimensions, quantization costs more than it saves
MAX_RESCORE_FRACTION = 0.2  # if a larger fraction of a block needs exact scores, BLAS is faster than int8
THRESHOLD_SAMPLE_STRIDE = 16  # initial thresholds are estimated from one candidate in this many
MIN_K_FOR_THRESHOLD_SAMPLE = 20  # for a smaller k, the heaps start without thresholds


def search_blocked(
    x: Floats, y: Floats, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest]
) -> list[Neighbours]:
    """Implement `Backend.search_top_k`. A query whose initial threshold was too high is repeated without one."""
    operands = [(x, y)] * len(forward) + [(y, x)] * len(backward)
    requests = [_add_thresholds(request, *pair) for request, pair in zip([*forward, *backward], operands, strict=True)]
    results = _run_searches(x, y, requests, len(forward))
    for request, result, (queries, candidates) in zip(requests, results, operands, strict=True):
        if not result.scores.size:
            continue
        depths, thresholds = _get_depths(request, *result.scores.shape), request.initial_thresholds
        last_entries = np.arange(len(queries)), depths - 1
        if thresholds is not None and len(failed := np.flatnonzero(result.scores[last_entries] < thresholds)):
            retry = [request._replace(initial_thresholds=None, depths=depths[failed])]
            result.indices[failed], result.scores[failed] = _run_searches(queries[failed], candidates, retry, 1)[0]
        if np.isneginf(result.scores[last_entries]).any():  # an unfilled heap slot, whose index is out of bounds
            raise FloatingPointError("a similarity score is NaN")
    return results


def _get_depths(request: TopKRequest, query_count: int, heap_size: int) -> Indices:
    """Return the number of valid results for each query of `request`, which is at most `heap_size`."""
    return np.full(query_count, heap_size) if request.depths is None else np.minimum(request.depths, heap_size)


def _get_or_compute[Value](rows: Floats, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, cached on `rows` under `key` if `rows` is a `PreparedRows`."""
    cached: dict[Hashable, Value] = rows.derived if isinstance(rows, PreparedRows) else {}
    if key not in cached:
        cached[key] = compute()
    return cached[key]


def _add_thresholds(request: TopKRequest, queries: Floats, candidates: Floats) -> TopKRequest:
    """Return `request` with initial thresholds from a sample of `candidates`, if it has none and its k is large.

    Without thresholds, a heap inserts many candidates that it later evicts.

    The sample is every `THRESHOLD_SAMPLE_STRIDE`-th candidate, and k must lie between `MIN_K_FOR_THRESHOLD_SAMPLE` and
    half of the sample size.
    """
    stride = THRESHOLD_SAMPLE_STRIDE
    is_k_in_range = MIN_K_FOR_THRESHOLD_SAMPLE <= request.k <= len(candidates) // (2 * stride)
    if request.initial_thresholds is not None or request.depths is not None or not is_k_in_range:
        return request
    # The number of top-k candidates in the sample is about Poisson, so add two standard deviations to its mean.
    mean = request.k / stride
    offsets = None if request.offsets is None else request.offsets[::stride]
    sample_request = TopKRequest(math.ceil(mean + 2 * math.sqrt(mean) + 0.5), offsets)
    sample = _get_or_compute(candidates, "sample", lambda: as_read_only(candidates[::stride]).view(PreparedRows))
    return request._replace(initial_thresholds=_run_searches(queries, sample, [sample_request], 1)[0].scores[:, -1])


def _run_searches(x: Floats, y: Floats, requests: Sequence[TopKRequest], forward_count: int) -> list[Neighbours]:
    """Return the results of one pass over `x @ y.T`. The first `forward_count` requests have `x` as queries."""
    heaps = _create_heaps(len(x), len(y), requests, forward_count)
    tables = [
        keys.reshape(-1, heap_size)
        for keys, heap_size in zip(np.split(heaps.keys, heaps.starts[1:]), heaps.heap_sizes, strict=True)
    ]
    unused_slots = [
        (keys, np.arange(keys.shape[1]) >= request.depths[:, None])
        for keys, request in zip(tables, requests, strict=True)
        if request.depths is not None
    ]
    for keys, is_unused in unused_slots:
        keys[is_unused] = UNUSED_KEY
    is_large = y.size > QUANTIZATION_BATCH_ELEMENTS
    for batch in split_range(len(y), QUANTIZATION_BATCH_ELEMENTS // y.shape[1]) if is_large else [slice(0, len(y))]:
        _BlockedSearch(x, y, batch, heaps).update_heaps()
    for keys, is_unused in unused_slots:
        keys[is_unused] = EMPTY_KEY
    return map_parallel(unpack_keys, tables)


def _create_heaps(row_count: int, column_count: int, requests: Sequence[TopKRequest], forward_count: int) -> Heaps:
    """Return empty heaps that hold the initial thresholds and offsets of `requests`."""
    row_terms = np.zeros((len(requests), row_count), np.float32)
    column_terms = np.zeros((len(requests), column_count + TILE_COLUMN_COUNT), np.float32)
    shapes = []
    for s, request in enumerate(requests):
        thresholds, offsets = (row_terms[s], column_terms[s, :column_count])[:: 1 if s < forward_count else -1]
        thresholds[:] = -np.inf if request.initial_thresholds is None else request.initial_thresholds
        offsets[:] = 0 if request.offsets is None else request.offsets
        shapes.append((len(thresholds), min(request.k, len(offsets))))
    key_counts, heap_sizes = np.prod(shapes, axis=1), np.array([heap_size for _, heap_size in shapes])
    keys = np.full(key_counts.sum(), EMPTY_KEY)
    return Heaps(forward_count, row_terms, column_terms, keys, key_counts.cumsum() - key_counts, heap_sizes)


def _compute_max_norm(rows: Floats) -> float:
    """Return the largest Euclidean norm among `rows`, of shape (n, d)."""
    return math.sqrt(np.vecdot(rows, rows).max())


class _BlockedSearch:
    """One pass over `x @ y[batch].T`. A thread owns the heaps of its rows, and locks those of a column block."""

    def __init__(self, x: Floats, y: Floats, batch: slice, heaps: Heaps) -> None:
        self.x, self.y, self.heaps = as_read_only(x), as_read_only(y), heaps
        self.spans = list(pairwise([*range(batch.start, batch.stop, BLOCK_COLUMN_COUNT), batch.stop]))
        has_backward = heaps.forward_count < len(heaps.heap_sizes)
        self.locks = [threading.Lock() if has_backward else nullcontext() for _ in self.spans]
        self.instruction_set = get_instruction_set() if min(*x.shape, len(y)) >= MIN_INT8_SIZE else None
        spans = self.spans if self.instruction_set else []
        self.y_panels = _get_or_compute(y, (batch.start, len(spans)), lambda: map_parallel(self._quantize_y, spans))
        self.get_max_norm = cache(lambda span: _compute_max_norm(y[slice(*span)]))

    def _quantize_y(self, span: Span) -> QuantizedPanels:
        """Return the rows `y[span[0]:span[1]]` quantized to int8, in panels of `TILE_COLUMN_COUNT` rows."""
        assert self.instruction_set
        limits = self.instruction_set.as_candidate_limits()
        return QuantizedPanels.from_rows(self.y[slice(*span)], limits, TILE_COLUMN_COUNT)

    def update_heaps(self) -> None:
        """Push every pair that can be in a top k to the heaps."""
        with limit_blas_threads() as thread_count:  # no result depends on the blocks, so few rows can use every thread
            is_long = len(self.spans) >= MIN_SPLIT_SPAN_COUNT
            block_size = min(BLOCK_ROW_COUNT, max(STRIP_ROW_COUNT, -(-len(self.x) // thread_count)))
            blocks = split_range(len(self.x), block_size if is_long else BLOCK_ROW_COUNT)
            map_parallel(self._scan_row_block, list(enumerate(blocks)))

    def _scan_row_block(self, task: tuple[int, slice]) -> None:
        """Scan one row block against every column block, switching from int8 to BLAS if int8 prunes too little.

        `task` is the block's index and its slice of `x`. The switch happens once a column block other than the first
        needs exact scores for over `MAX_RESCORE_FRACTION` of its pairs.
        """
        block_index, block = task
        rows, int8 = self.x[block], self.instruction_set
        x_panels = QuantizedPanels.from_rows(rows, int8, TILE_ROW_COUNT) if int8 else None
        bounds = np.empty(max(len(rows), STRIP_ROW_COUNT) * (BLOCK_COLUMN_COUNT + TILE_COLUMN_COUNT), np.float32)
        buffer = RescoreBuffer.create_empty()
        get_rounding_bound = cache(lambda: compute_rounding_bound(rows.shape[1]) * _compute_max_norm(rows))
        # Adjacent row blocks start half of the columns apart, which reduces lock contention.
        for step, index in enumerate(np.roll(np.arange(len(self.spans)), block_index * (len(self.spans) // 2 + 1))):
            span = self.spans[index]
            pair_count = len(rows) * (span[1] - span[0])
            if x_panels is None:
                np.matmul(rows, self.y[slice(*span)].T, out=bounds[:pair_count].reshape(len(rows), -1))
            with self.locks[index]:
                arguments = self.heaps, self.x, self.y, (block.start, block.stop), span, buffer
                if x_panels is None:
                    scan_product(*arguments, bounds, np.float32(get_rounding_bound() * self.get_max_norm(span)))
                    continue
                rescored_count = scan_panels(*arguments, x_panels, self.y_panels[index], bounds)
            if step and rescored_count > MAX_RESCORE_FRACTION * pair_count:  # step 0 starts with empty heaps
                x_panels = None
