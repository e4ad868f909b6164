"""Kernels between the lines of a word2vec text file and float32 rows.

CSV libraries cannot take words that hold spaces or invalid UTF-8, and are several times slower on rows
this wide. The reading kernel takes only regular lines and marks the others for its caller to parse.
"""

import sys
from itertools import pairwise
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from isogloss.compute.intrinsics import load_word
from isogloss.compute.jit import compile_inline, compile_kernel
from isogloss.core.arrays import Bytes, Floats, Indices

TAB, NEWLINE, RETURN, SPACE, PLUS, MINUS, POINT, ZERO, LETTER_E = b"\t\n\r +-.0e"
POWERS_OF_TEN = 10.0 ** np.arange(100)
INTEGER_POWERS_OF_TEN = 10 ** np.arange(18)
THREE_DIGIT_TEXT = np.frombuffer(b"".join(b"%03d" % value for value in range(1000)), np.uint8)
TRAILING_ZERO_COUNTS = (np.arange(1000)[:, None] % [10, 100] == 0).sum(axis=1, dtype=np.uint8)
BYTE_ONES = np.uint64(0x0101010101010101)
IS_LITTLE_ENDIAN = sys.byteorder == "little"
MAX_NUMBER_BYTES = 17
IRREGULAR = -1


@compile_inline
def _load_byte(text: Bytes, offset: int) -> Any:
    """Return `text[offset]` as an int64. `offset` must not be negative."""
    return np.int64(text[np.uint64(offset)])  # an unsigned index spares the check for a negative one


@compile_inline
def _read_digits(text: Bytes, offset: int, value: int) -> tuple[int, int]:
    """Append the decimal digits at `text[offset:]` to `value`. Return the offset after them and the new value."""
    while (_load_byte(text, offset) >= ZERO) & (_load_byte(text, offset) <= ZERO + 9):
        value = 10 * value + _load_byte(text, offset) - ZERO
        offset += 1
    return offset, value


@compile_inline
def _read_short_fraction(text: Bytes, start: int) -> tuple[Any, Any]:
    """Return the offset after the first 0 to 8 digits at `text[start:]`, and their value as a fraction of 10 ** 8.

    The eight bytes are processed as one little-endian integer, since a loop would mispredict its end.
    """
    digits = load_word(text, start) ^ (BYTE_ONES * np.uint64(ZERO))
    is_other = (digits | (digits + BYTE_ONES * np.uint64(128 - 10))) & (BYTE_ONES * np.uint64(128))
    digits &= ((is_other & (np.uint64(0) - is_other)) >> np.uint64(7)) - np.uint64(1)  # clears all from the first other
    pairs = (digits * np.uint64(10) + (digits >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
    halves = (pairs * np.uint64(100) + (pairs >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
    value = (halves * np.uint64(10_000) + (halves >> np.uint64(32))) & np.uint64(0xFFFFFFFF)
    return start + (np.int64(trailing_zeros(is_other)) >> 3), np.int64(value)


@compile_inline
def _read_number(text: Bytes, start: int) -> tuple[int, float]:
    """Return the offset after the number at `text[start:]`, and its value, or NaN if it is not a plain decimal."""
    negative = _load_byte(text, start) == MINUS
    start += negative
    if IS_LITTLE_ENDIAN and start + 10 < len(text) and _load_byte(text, start + 1) == POINT:  # the usual form
        unit, (offset, fraction) = _load_byte(text, start) - ZERO, _read_short_fraction(text, start + 2)
        if (unit >= 0) & (unit <= 9) & (_load_byte(text, offset) <= SPACE):
            return offset, (unit * 10**8 + fraction) / 1e8 * (1 - 2 * negative)
    offset, mantissa = _read_digits(text, start, 0)
    digits, exponent = offset - start, 0
    if _load_byte(text, offset) == POINT:
        point = offset + 1
        offset, mantissa = _read_digits(text, point, mantissa)
        exponent = point - offset
        digits -= exponent
    value = float(mantissa)
    if digits > 18:  # the integer overflowed
        value = 0.0
        for position in range(start, offset):
            if _load_byte(text, position) != POINT:
                value = 10 * value + (_load_byte(text, position) - ZERO)
    if _load_byte(text, offset) | 32 == LETTER_E:
        sign = _load_byte(text, offset + 1)
        first = offset + 1 + ((sign == MINUS) | (sign == PLUS))
        offset, power = _read_digits(text, first, 0)
        exponent += -power if sign == MINUS else power
        digits *= 0 < offset - first < 4
    if not digits or abs(exponent) >= len(POWERS_OF_TEN) or _load_byte(text, offset) > SPACE:
        return offset, np.nan
    value = value / POWERS_OF_TEN[-exponent] if exponent <= 0 else value * POWERS_OF_TEN[exponent]
    return offset, value * (1 - 2 * negative)


@compile_kernel
def read_lines(text: Bytes, matrix: Floats, starts: Indices, word_ends: Indices) -> None:
    """Parse one line into each row of `matrix`. `text` ends with a newline.

    A regular line is a word without blanks, then exactly one row of decimals. For any other line,
    `word_ends` gets IRREGULAR. `starts` has one more entry than there are lines.

    `matrix` (lines, d), `starts` and `word_ends` are written in place. The last two hold byte offsets into `text`.
    """
    offset = 0
    for line in range(matrix.shape[0]):
        starts[line] = offset
        while _load_byte(text, offset) > SPACE:
            offset += 1
        word_ends[line] = offset
        is_regular = offset > starts[line]
        for column in range(matrix.shape[1]):
            if (_load_byte(text, offset) != SPACE) & (_load_byte(text, offset) != TAB):
                is_regular = False
                break
            offset, value = _read_number(text, offset + 1)
            matrix[line, column] = value
            is_regular &= not np.isnan(value)
        while _load_byte(text, offset) != NEWLINE:
            rest = _load_byte(text, offset)
            is_regular &= (rest == SPACE) | (rest == TAB) | (rest == RETURN)
            offset += 1
        offset += 1
        if not is_regular:
            word_ends[line] = IRREGULAR
    starts[matrix.shape[0]] = offset


@compile_inline
def _round_to_digits(magnitude: float, exponent: int, digits: int) -> tuple[int, float]:
    """Return `magnitude`, of decimal `exponent`, as an integer of `digits` digits, and the value that this encodes."""
    shift = digits - 1 - exponent
    if shift >= 0:
        mantissa = int(magnitude * POWERS_OF_TEN[shift] + 0.5)
        return mantissa, mantissa / POWERS_OF_TEN[shift]
    mantissa = int(magnitude / POWERS_OF_TEN[-shift] + 0.5)
    return mantissa, mantissa * POWERS_OF_TEN[-shift]


@compile_inline
def _store_byte(out: Bytes, offset: int, byte: int) -> None:
    """Set `out[offset]` to `byte`. `offset` must not be negative."""
    out[np.uint64(offset)] = byte


@compile_inline
def _write_triple(out: Bytes, offset: int, value: int) -> int:
    """Write `value`, in [0, 999], as three ASCII digits at `out[offset:]`, and return the offset after them."""
    for digit_index in range(3):
        _store_byte(out, offset + digit_index, _load_byte(THREE_DIGIT_TEXT, 3 * value + digit_index))
    return offset + 3


@compile_inline
def _divmod_thousand(value: int) -> tuple[int, int]:
    """Return `divmod(value, 1000)` for a `value` in [0, 2**32)."""
    high = int(np.uint32(value) // np.uint32(1000))  # far cheaper than a signed division
    return high, value - 1000 * high


@compile_inline
def _write_digits(out: Bytes, offset: int, value: int, digits: int) -> int:
    """Write `value` as 6 or 9 `digits` at `out[offset]`, and return the offset after them."""
    high, last = _divmod_thousand(value)
    first, middle = _divmod_thousand(high)
    if digits == 9:
        offset = _write_triple(out, offset, first)
    return _write_triple(out, _write_triple(out, offset, middle), last)


@compile_inline
def _write_magnitude(out: Bytes, offset: int, magnitude: float, lossless: bool) -> int:
    """Write the positive `magnitude` at `out[offset:]` as printf's %g does, and return the offset after it.

    It has 6 significant digits, or 9 if `lossless` is true and 6 would change its float32 value.
    """
    exponent = (int(np.float64(magnitude).view(np.int64) >> 52) - 1023) * 1233 >> 12  # log10(2) is 1233 / 4096
    exponent += (magnitude * POWERS_OF_TEN[max(-exponent - 1, 0)]) >= POWERS_OF_TEN[max(exponent + 1, 0)]
    digits = 6
    mantissa, rounded = _round_to_digits(magnitude, exponent, digits)
    if lossless and np.float32(rounded) != np.float32(magnitude):
        digits = 9
        mantissa, rounded = _round_to_digits(magnitude, exponent, digits)
    if mantissa == INTEGER_POWERS_OF_TEN[digits]:
        mantissa, exponent = mantissa // 10, exponent + 1
    scientific = exponent < -4 or exponent >= digits
    if exponent < 0 and not scientific:  # most values; a fixed number of steps keeps this branch predictable
        for digit_index, byte in enumerate((ZERO, POINT, ZERO, ZERO, ZERO)):
            _store_byte(out, offset + digit_index, byte)
        end = _write_digits(out, offset + 1 - exponent, mantissa, digits)
        last = _divmod_thousand(mantissa)[1]
        if last:
            return end - int(_load_byte(TRAILING_ZERO_COUNTS, last))
    else:
        end, leading = _write_digits(out, offset + 1, mantissa, digits), 1 if scientific else exponent + 1
        for position in range(offset, offset + leading):
            out[position] = out[position + 1]
        out[offset + leading] = POINT
    while out[end - 1] == ZERO:
        end -= 1
    end -= int(out[end - 1] == POINT)
    if scientific:
        out[end], out[end + 1] = LETTER_E, MINUS if exponent < 0 else PLUS
        out[end + 2], out[end + 3] = ZERO + abs(exponent) // 10, ZERO + abs(exponent) % 10
        end += 4
    return end


@compile_kernel
def write_rows(matrix: Floats, lossless: bool, out: Bytes, ends: Indices) -> None:
    """Write each row of `matrix` (n, d) into the byte buffer `out`, as space-separated decimals and a newline.

    `ends` (n,) receives the offset in `out` after each row. `lossless` is passed to `_write_magnitude`.
    """
    offset = 0
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            value = np.float64(matrix[row, column])
            _store_byte(out, offset, MINUS)
            offset += np.signbit(value)
            _store_byte(out, offset, ZERO)
            offset = _write_magnitude(out, offset, abs(value), lossless) if value else offset + 1
            _store_byte(out, offset, SPACE)
            offset += 1
        out[offset - 1] = NEWLINE
        ends[row] = offset


def as_lines(matrix: Floats, lossless: bool = True) -> list[memoryview]:
    """Return each row of `matrix` as a line of space-separated decimals, with 6 digits unless `lossless`."""
    text, ends = np.empty(matrix.size * MAX_NUMBER_BYTES, np.uint8), np.zeros(len(matrix) + 1, np.int64)
    write_rows(np.require(matrix, np.float32, ["C", "W"]), lossless, text, ends[1:])
    return [text.data[start:stop] for start, stop in pairwise(ends.tolist())]
