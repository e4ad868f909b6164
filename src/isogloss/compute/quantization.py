"""int8 quantization of rows, with the terms that bound the error of their dot products.

With x = x' + e and y = y' + f, where x' and y' are the quantized rows, x.y - x'.y' = e.y + x'.f. That is at most
|e| |y| + |x'| |f|, for rows of any norm.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from isogloss.compute.int8_tile import FLOAT_TERM_COUNT, SEGMENT_STEP_COUNT, InstructionSet
from isogloss.compute.intrinsics import CACHE_LINE_BYTES
from isogloss.compute.jit import compile_fastmath_kernel, compile_inline
from isogloss.core.arrays import Floats, Indices, as_read_only

MIN_ROW_MAGNITUDE = 1e-30  # keeps the scale of an all-zero row invertible in float32


def compute_rounding_bound(dimension_count: int) -> float:
    """Return a bound on the difference between two float32 summation orders of a dot product of unit vectors."""
    return (dimension_count + 16) * 2.0**-23


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.integer[Any]]) -> Indices:
    """Return an uninitialized array of `shape` and `dtype` that starts on a cache-line boundary."""
    buffer = np.empty(np.dtype(dtype).itemsize * math.prod(shape) + CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][: len(buffer) - CACHE_LINE_BYTES].view(dtype).reshape(shape)


@compile_inline
def compute_max_magnitude(rows: Floats, i: int) -> Any:
    """Return the largest absolute value in `rows[i]`, or `MIN_ROW_MAGNITUDE` if that is larger."""
    max_bits = np.int32(0)
    for axis in range(rows.shape[1]):  # the maximum of the bit patterns vectorizes; a float maximum does not
        max_bits = max(max_bits, np.int32(np.float32(rows[i, axis]).view(np.int32) & 0x7FFFFFFF))
    return np.maximum(np.int32(max_bits).view(np.float32), MIN_ROW_MAGNITUDE)


class QuantizedPanels(NamedTuple):
    """Quantized rows, interleaved in panels of `panel_size` rows for vector loads.

    A row is cut into segments of at most `SEGMENT_STEP_COUNT` int32 words. Each word holds two codes from the first
    half of its segment and two from the second, so that each int16 lane of the AVX2 tile sums one half.

    Attributes:
        codes: (panels, ceil(dimensions / 4), panel_size) The int32 words.
        terms: (panels, 4 + segments, panel_size) For each row: its scale, a bound on the norm of its quantization
            error, and a bound on its norm before or after quantization. Then the sums of its codes without the zero
            point, as bit patterns: one int32 for the row, and for each segment an int16 for each half.
    """

    codes: Indices
    terms: Floats

    @classmethod
    def allocate_panels(cls, row_count: int, dimension_count: int, panel_size: int) -> QuantizedPanels:
        """Return panels for `row_count` rows, with uninitialized codes on a cache-line boundary and zero terms."""
        shape = -(-row_count // panel_size), -(-dimension_count // 4), panel_size
        term_count = FLOAT_TERM_COUNT + 1 - (-shape[1] // SEGMENT_STEP_COUNT)
        return cls(allocate_aligned(shape, np.int32), np.zeros((shape[0], term_count, panel_size), np.float32))

    @classmethod
    def from_rows(cls, rows: Floats, limits: InstructionSet, panel_size: int) -> QuantizedPanels:
        """Return new panels of `panel_size` rows after `store_rows(rows, limits)`."""
        panels = cls.allocate_panels(len(rows), rows.shape[1], panel_size)
        panels.store_rows(rows, limits)
        return panels

    def store_rows(self, rows: Floats, limits: InstructionSet) -> None:
        """Quantize `rows` into these panels, with the `max_code`, `zero_point` and `max_half_norm` of `limits`."""
        row_bytes = np.zeros(4 * self.codes.shape[1], np.uint8)
        settings = limits.max_code, limits.zero_point, limits.max_half_norm, compute_rounding_bound(rows.shape[1])
        scratch = row_bytes, row_bytes.view(np.uint16)
        _quantize_rows(as_read_only(rows), *settings, *scratch, *self, self.terms.view(np.int32))


@compile_fastmath_kernel
def _quantize_rows(
    rows: Floats,
    max_code: int,
    zero_point: int,
    max_half_norm: float,
    rounding_bound: float,
    row_bytes: Indices,
    row_pairs: Indices,
    codes: Indices,
    terms: Floats,
    integer_terms: Indices,
) -> None:
    """Quantize `rows`, of shape (n, d), into `codes` and `terms` in place. `QuantizedPanels` gives their layout.

    Each row is scaled so that no code exceeds `max_code` in magnitude and no half segment exceeds `max_half_norm` in
    norm. `zero_point` is then added to each code. `rounding_bound` times a row's norm is added to its error bound.

    `row_bytes` is uint8 scratch space for one row, and `row_pairs` is its uint16 view. `integer_terms` is the int32
    view of `terms`.
    """
    step_count, dimension_count = codes.shape[1], rows.shape[1]
    for i in range(len(rows)):
        panel, lane = divmod(i, codes.shape[2])
        scale = np.float32(compute_max_magnitude(rows, i) / max_code)
        inverse = np.float32(1) / scale
        squared_norm = max_squared_half = np.float32(0)
        for first_step in range(0, step_count, SEGMENT_STEP_COUNT):
            half_size = 2 * min(SEGMENT_STEP_COUNT, step_count - first_step)
            for half in range(2):
                start, squared_half = 4 * first_step + half * half_size, np.float32(0)
                for offset in range(min(half_size, dimension_count - start)):
                    value = rows[i, np.uint64(start + offset)] * inverse
                    squared_half += value * value
                squared_norm, max_squared_half = squared_norm + squared_half, max(max_squared_half, squared_half)
        shrinkage = np.float32(max(1.0, np.sqrt(max_squared_half) / max_half_norm))
        scale *= shrinkage
        inverse = np.float32(1) / scale
        squared_error, row_sum = np.float32(0), 0
        for segment in range(terms.shape[1] - FLOAT_TERM_COUNT - 1):
            first_step = segment * SEGMENT_STEP_COUNT
            word_count, half_sums = min(SEGMENT_STEP_COUNT, step_count - first_step), 0
            for half in range(2):
                start, half_sum = 4 * first_step + 2 * half * word_count, np.float32(0)
                for offset in range(min(2 * word_count, dimension_count - start)):
                    value = rows[i, np.uint64(start + offset)] * inverse
                    rounded = np.rint(value)
                    squared_error += (value - rounded) * (value - rounded)
                    half_sum += rounded
                    row_bytes[np.uint64(start + offset)] = np.int32(rounded) + np.int32(zero_point)
                row_sum += int(half_sum)
                half_sums |= (int(half_sum) & 0xFFFF) << 16 * half
            integer_terms[panel, FLOAT_TERM_COUNT + 1 + segment, lane] = half_sums
            for word in range(word_count):
                low = np.uint64(2 * first_step + word)
                high = row_pairs[low + np.uint64(word_count)]
                codes[panel, np.uint64(first_step + word), lane] = row_pairs[low] | high << 16
        norm = (np.sqrt(squared_norm) / shrinkage + np.sqrt(squared_error)) * scale
        terms[panel, 0, lane] = scale
        terms[panel, 1, lane] = np.sqrt(squared_error) * scale + rounding_bound * norm
        terms[panel, 2, lane] = norm
        integer_terms[panel, FLOAT_TERM_COUNT, lane] = row_sum
