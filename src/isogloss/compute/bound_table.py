"""Candidate lists from one-byte upper bounds on `x @ y.T`, for repeated searches with changing offsets.

The bounds do not depend on the offsets, so a table that fits in memory is computed once. A search then reads one byte
for each pair, and scores only the pairs that it lists.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from isogloss.compute.byte_codes import decode_scores, encode_row
from isogloss.compute.int8_tile import TILE_ROW_COUNT, InstructionSet, compute_tile_bounds
from isogloss.compute.intrinsics import TILE_COLUMN_COUNT, compare_to_thresholds, compute_dot, prefetch_row
from isogloss.compute.jit import compile_fastmath_kernel, compile_inline
from isogloss.compute.quantization import QuantizedPanels
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Bytes, Floats, Indices, as_read_only

STEP_COUNT = 126  # the codes between 0 and the largest dot product that a row can have
# All set by hand.
MAX_TABLE_BYTES = 1 << 28  # a larger table is not stored, and each search computes the rows that it needs
BLOCK_ROW_COUNT = 192  # rows in one parallel task
GROUPS_PER_CANDIDATE = 2.5  # the groups of columns whose maxima give a first estimate of a row's cutoff
STRIP_PANEL_COUNT = 12  # panels of y that stay in the L2 cache, and whose codes are written consecutively
BISECTION_COUNT = 6
ERROR_DEVIATIONS = 4  # the standard deviations of the quantization error that `likely_excess` allows for


class CandidateLists(NamedTuple):
    """The `columns` (rows, depth), their exact `similarities`, and a bound on all other columns' scores (rows,).

    A score is a similarity minus an offset. A list that is not full is padded with similarities of -inf.
    """

    columns: Indices
    similarities: Floats
    thresholds: Floats


class BoundTable:
    """Upper bounds on the dot products of the rows of `x` (n, d) with those of `y` (m, d), for m >= 64.

    Attributes:
        likely_excess: (n,) An amount by which each row's bounds almost surely exceed its dot products. The bounds
            allow for quantization errors that are parallel to the other row, but the actual ones are nearly random.
    """

    def __init__(self, x: Floats, y: Floats, instruction_set: InstructionSet) -> None:
        self._x, self._y, self._instruction_set = as_read_only(x), as_read_only(y), instruction_set
        self._y_panels = QuantizedPanels.from_rows(y, instruction_set.as_candidate_limits(), TILE_COLUMN_COUNT)
        x_norms, y_norms = (np.sqrt(np.vecdot(rows, rows)) for rows in (x, y))
        self._steps = np.maximum(x_norms * y_norms.max() / STEP_COUNT, 1e-30)
        self._width = len(y) + -len(y) % TILE_COLUMN_COUNT
        self._is_stored = len(x) * self._width <= MAX_TABLE_BYTES
        x_terms, y_terms = QuantizedPanels.from_rows(x, instruction_set, 1).terms[:, :, 0], self._y_panels.terms
        y_error, y_norm = (y_terms[:, term].ravel()[: len(y)].min() for term in (1, 2))
        safe_fraction = max(0, 1 - ERROR_DEVIATIONS / math.sqrt(2 * x.shape[1]))
        self.likely_excess = safe_fraction * (x_terms[:, 1] * y_norm + x_terms[:, 2] * y_error)
        self._codes = np.empty((len(x) * self._is_stored, self._width), np.uint8)
        blocks = split_range(len(self._codes), 4 * BLOCK_ROW_COUNT)
        map_parallel(lambda block: self._compute_codes(block, self._codes[block]), blocks)

    def _compute_codes(self, rows: slice | Indices, codes: Bytes) -> None:
        """Store the bounds of `rows` in `codes`."""
        x_panels = QuantizedPanels.from_rows(self._x[rows], self._instruction_set, TILE_ROW_COUNT)
        tile = np.empty((TILE_ROW_COUNT, TILE_COLUMN_COUNT), np.float32)
        _fill_codes(x_panels, self._y_panels, self._steps[rows], tile, codes)

    def list_candidates(self, row_indices: Indices, depth: int, offsets: Floats) -> CandidateLists:
        """Return, for each of `row_indices`, up to `depth` columns with the highest bounds minus `offsets` (m,)."""
        shape = len(row_indices), depth
        lists = CandidateLists(np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32), np.empty(shape[0]))
        padded_offsets = np.r_[offsets, np.full(self._width - len(offsets), np.inf, np.float32)]
        tile_count = min(math.ceil(GROUPS_PER_CANDIDATE * depth / TILE_COLUMN_COUNT), len(offsets) // TILE_COLUMN_COUNT)
        group_count = tile_count * TILE_COLUMN_COUNT

        def list_block(block: slice) -> None:
            rows = code_rows = row_indices[block]
            codes = self._codes if self._is_stored else np.empty((len(rows), self._width), np.uint8)
            if not self._is_stored:
                self._compute_codes(rows, codes)
                code_rows = np.arange(len(rows))
            scratch = (
                np.empty(self._width, np.float32),
                np.empty(group_count, np.float32),
                np.empty(self._width, np.int32),
            )
            output = lists.columns[block], lists.similarities[block], lists.thresholds[block]
            _fill_lists(self._x, self._y, rows, codes, code_rows, self._steps, padded_offsets, *scratch, *output)

        map_parallel(list_block, split_range(len(row_indices), BLOCK_ROW_COUNT))
        return lists


@compile_fastmath_kernel
def _fill_codes(x: QuantizedPanels, y: QuantizedPanels, steps: Floats, tile: Floats, codes: Bytes) -> None:
    """Store in `codes` the bound of each pair of rows of `x` and `y`, in units of the row's `steps`, rounded up."""
    step_count = x.codes.shape[1]
    for first_panel in range(0, len(y.codes), STRIP_PANEL_COUNT):
        for x_panel in range(len(x.codes)):
            first_row = x_panel * TILE_ROW_COUNT
            for y_panel in range(first_panel, min(first_panel + STRIP_PANEL_COUNT, len(y.codes))):
                compute_tile_bounds(
                    step_count, x.codes[x_panel], x.terms[x_panel], y.codes[y_panel], y.terms[y_panel], tile
                )
                for i in range(first_row, min(first_row + TILE_ROW_COUNT, len(codes))):
                    start = i * codes.shape[1] + y_panel * TILE_COLUMN_COUNT
                    encode_row(tile, i - first_row, steps[i], codes, start)


@compile_inline
def _decode_row(codes: Bytes, step: Any, offsets: Floats, scores: Floats, maxima: Floats) -> Any:
    """Store in `scores` the bounds in `codes` minus `offsets`, and return a first estimate of their cutoff.

    That is the mean of the maxima of `len(maxima)` interleaved groups, which about 0.6 scores per group exceed.
    """
    slot, total = 0, np.float32(0)
    for group in range(len(maxima)):
        maxima[group] = -np.inf
    for start in range(0, len(scores), TILE_COLUMN_COUNT):
        decode_scores(codes, start, step, offsets, scores, maxima, slot)
        slot = 0 if slot + TILE_COLUMN_COUNT == len(maxima) else slot + TILE_COLUMN_COUNT
    for group in range(len(maxima)):
        total += maxima[group]
    return total / np.float32(len(maxima))


@compile_inline
def _raise_cutoff(scores: Floats, count: int, depth: int, cutoff: Any) -> Any:
    """Return a cutoff, found by bisection above `cutoff`, that at most `depth` of `scores[:count]` exceed."""
    if count <= depth:
        return cutoff
    high = cutoff
    for index in range(count):
        high = max(high, scores[index])
    for _ in range(BISECTION_COUNT):
        middle, above_count = (cutoff + high) * np.float32(0.5), np.int32(0)
        for index in range(count):
            above_count = np.int32(above_count + (scores[index] > middle))
        cutoff, high = (middle, high) if above_count > depth else (cutoff, middle)
    return high


@compile_fastmath_kernel
def _fill_lists(
    x: Floats,
    y: Floats,
    rows: Indices,
    codes: Bytes,
    code_rows: Indices,
    steps: Floats,
    offsets: Floats,
    scores: Floats,
    maxima: Floats,
    survivors: Indices,
    columns: Indices,
    similarities: Floats,
    thresholds: Floats,
) -> None:
    """Fill `columns`, `similarities` and `thresholds`, the fields of `CandidateLists`, for `rows` of `x`.

    `codes[code_rows[r]]` holds the bounds of `rows[r]`, in units of its entry in `steps`. `offsets` is infinite beyond
    the last row of `y`. `scores`, `maxima` and `survivors` are scratch space.
    """
    zero = np.float32(0)
    for r, i in enumerate(rows):
        cutoff, count = _decode_row(codes[code_rows[r]], steps[i], offsets, scores, maxima), 0
        for start in range(0, len(scores), TILE_COLUMN_COUNT):
            mask = compare_to_thresholds(scores, start, zero, zero, cutoff, 0)
            while mask:
                j = survivors[np.uint64(count)] = start + np.int64(trailing_zeros(mask))
                scores[np.uint64(count)] = scores[np.uint64(j)]
                mask, count = mask & (mask - np.uint64(1)), count + 1
        thresholds[r] = cutoff = _raise_cutoff(scores, count, columns.shape[1], cutoff)
        listed_count = 0
        for index in range(count):
            survivors[np.uint64(listed_count)] = survivors[index]
            listed_count += scores[index] > cutoff
        for index in range(listed_count):
            prefetch_row(y, survivors[min(index + 2, listed_count - 1)], y.shape[1])
            columns[r, index], similarities[r, index] = (
                survivors[index],
                compute_dot(x, i, y, survivors[index], y.shape[1]),
            )
