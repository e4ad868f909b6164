"""The int8 tile product in LLVM IR, for each supported instruction set, and the selection of that set."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy._core._multiarray_umath import __cpu_features__ as numpy_cpu_features  # type: ignore[import-not-found]

from isogloss.compute.intrinsics import (
    BYTE,
    FLOAT,
    INT,
    LONG,
    SHORT,
    TILE_COLUMN_COUNT,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_multiply_add,
    get_arguments,
)

TILE_ROW_COUNT = 6  # the accumulators of this many rows fit in registers
SEGMENT_STEP_COUNT = 32  # four-byte steps that AVX2 sums in int16. More would need coarser codes; chosen by timing
# A half segment has 2 * SEGMENT_STEP_COUNT codes. By Cauchy-Schwarz, the dot product of two fits in int16 if each has
# a norm of at most sqrt(32767) after rounding, which changes each code by at most 0.5.
MAX_INT16_HALF_NORM = 181 - 0.5 * math.sqrt(2 * SEGMENT_STEP_COUNT)
FLOAT_TERM_COUNT = 3  # the rows of `QuantizedPanels.terms` that precede the code sums


def _make_accumulator(name: str) -> Callable[..., Any]:
    """Return an `InstructionSet.accumulate` function that emits the single LLVM intrinsic `name`."""
    return lambda builder, sums, x, y: emit_call(builder, name, sums.type, sums, x, y)


def _accumulate_avx2(builder: Any, sums: Any, x: Any, y: Any) -> Any:
    """Return the int16 `sums` plus the two-byte dot products of `x` and `y`, modulo 2^16."""
    return builder.add(sums, emit_call(builder, "x86.avx2.pmadd.ub.sw", sums.type, x, y))


class InstructionSet(NamedTuple):
    """The int8 dot-product instructions of one processor family.

    Attributes:
        feature: LLVM's name for the CPU feature.
        lane_count: The number of int32 lanes in a vector register.
        register_count: The number of accumulator registers for each row of a tile.
        accumulate: Emits code that adds to each lane the dot product of four bytes of x and four of y.
        max_code: x is quantized to integers in [-max_code, max_code].
        zero_point: Added to the codes of x, for instructions that read x as unsigned.
        max_half_norm: The limit on the norm of a half segment's codes. If finite, a lane holds two int16 sums.
    """

    feature: str
    lane_count: int
    register_count: int
    accumulate: Callable[..., Any]
    max_code: int = 127
    zero_point: int = 128
    max_half_norm: float = math.inf

    def as_candidate_limits(self) -> InstructionSet:
        """Return this set with the quantization limits of y, which is signed and uses all eight bits."""
        return self._replace(max_code=127, zero_point=0)


INSTRUCTION_SETS = (
    InstructionSet("avx512vnni", 16, 4, _make_accumulator("x86.avx512.vpdpbusd.512")),
    InstructionSet("avxvnni", 8, 2, _make_accumulator("x86.avx512.vpdpbusd.256")),
    InstructionSet("avx2", 8, 2, _accumulate_avx2, 63, 64, MAX_INT16_HALF_NORM),  # 7 bits, or pmaddubsw would saturate
    InstructionSet("dotprod", 4, 4, _make_accumulator("aarch64.neon.sdot.v4i32.v16i8"), zero_point=0),
)


def _get_target_features() -> list[str]:
    """Return the features of numba's target, such as "+avx2". NUMBA_CPU_FEATURES restricts them.

    LLVM reports no host features on macOS and can omit "dotprod" on Linux, so NumPy's detection supplies that one.
    """
    features = [name for name in cpu_target.target_context.codegen().magic_tuple()[2].split(",") if name]
    return features + ["+dotprod"] * numpy_cpu_features.get("ASIMDDP", False)


@cache
def get_instruction_set() -> InstructionSet | None:
    """Return the fastest instruction set that the processor supports, or None."""
    features = _get_target_features()
    return next((candidate for candidate in INSTRUCTION_SETS if f"+{candidate.feature}" in features), None)


def enable_features(function: Any, features: Sequence[str]) -> None:
    """Let the LLVM `function` use the CPU `features`, which replace those of the target machine."""
    set.add(function.attributes, f'"target-features"="{",".join(features)}"')  # llvmlite rejects string attributes


def _emit_steps(builder: Any, instruction_set: InstructionSet, steps: Any, x: Any, y: Any, initial: Any) -> Any:
    """Emit the inner loop over the (start, stop) `steps` of the panels `x` and `y`, and return the sums.

    `initial` maps a register's first column to its initial sums, and the result maps (row, column) to the final ones.
    """
    lane_count = instruction_set.lane_count
    byte_vector = ir.VectorType(BYTE, 4 * lane_count)
    sums = {(i, j): cgutils.alloca_once_value(builder, initial[j]) for i in range(TILE_ROW_COUNT) for j in initial}
    with cgutils.for_range_slice(builder, *steps, LONG(1)) as (step, _):
        x_step = builder.gep(x, [builder.mul(step, LONG(TILE_ROW_COUNT))])
        y_step = builder.gep(y, [builder.mul(step, LONG(TILE_COLUMN_COUNT))])
        y_codes = {j: emit_load(builder, y_step, j, byte_vector) for j in initial}
        for i in range(TILE_ROW_COUNT):
            word = emit_load(builder, x_step, i, INT)
            x_codes = builder.bitcast(emit_broadcast(builder, word, lane_count), byte_vector)
            for j in initial:
                total = instruction_set.accumulate(builder, builder.load(sums[i, j]), x_codes, y_codes[j])
                builder.store(total, sums[i, j])
    return {key: builder.load(total) for key, total in sums.items()}


def _emit_products(
    builder: Any, instruction_set: InstructionSet, step_count: Any, x: Any, y: Any, y_terms: Any, columns: range
) -> Any:
    """Return the int32 dot products of the codes of `x` and `y` by (row, column), for the registers at `columns`."""
    int_vector = ir.VectorType(INT, instruction_set.lane_count)

    def load_initial_sums(term: Any, vector: Any) -> dict[int, Any]:
        """Return the sums that cancel the zero point of x."""
        code_sums = builder.gep(y_terms, [builder.mul(term, LONG(TILE_COLUMN_COUNT))])
        factor = vector([-instruction_set.zero_point] * vector.count)
        return {j: builder.mul(emit_load(builder, code_sums, j, vector), factor) for j in columns}

    if instruction_set.max_half_norm == math.inf:
        initial = load_initial_sums(LONG(FLOAT_TERM_COUNT), int_vector)
        return _emit_steps(builder, instruction_set, (LONG(0), step_count), x, y, initial)
    # Widening once for each segment, instead of at each step, halves the number of multiplications.
    short_vector = ir.VectorType(SHORT, 2 * int_vector.count)
    ones = short_vector([1] * short_vector.count)
    totals = {
        (i, j): cgutils.alloca_once_value(builder, int_vector(None)) for i in range(TILE_ROW_COUNT) for j in columns
    }
    with cgutils.for_range_slice(builder, LONG(0), step_count, LONG(SEGMENT_STEP_COUNT)) as (start, segment):
        stop = emit_call(builder, "smin.i64", LONG, builder.add(start, LONG(SEGMENT_STEP_COUNT)), step_count)
        initial = load_initial_sums(builder.add(segment, LONG(FLOAT_TERM_COUNT + 1)), short_vector)
        for key, sums in _emit_steps(builder, instruction_set, (start, stop), x, y, initial).items():
            widened = emit_call(builder, "x86.avx2.pmadd.wd", int_vector, sums, ones)
            builder.store(builder.add(builder.load(totals[key]), widened), totals[key])
    return {key: builder.load(total) for key, total in totals.items()}


def emit_tile(builder: Any, instruction_set: InstructionSet, step_count: Any, arrays: Sequence[Any]) -> None:
    """Emit code that stores an upper bound on the dot product of each row of an x panel with each row of a y panel.

    Args:
        builder: The LLVM IR builder.
        instruction_set: The instructions to use.
        step_count: The number of four-byte words in a row.
        arrays: Pointers to the codes and terms of x, the codes and terms of y (see `QuantizedPanels`), and the
            (TILE_ROW_COUNT, TILE_COLUMN_COUNT) float32 output.
    """
    x, x_terms, y, y_terms, bounds = arrays
    lane_count = instruction_set.lane_count
    float_vector, width = ir.VectorType(FLOAT, lane_count), lane_count * instruction_set.register_count
    with cgutils.for_range_slice(builder, LONG(0), LONG(TILE_COLUMN_COUNT), LONG(width)) as (first, _):
        y, y_terms, bounds = (builder.gep(array, [first]) for array in (y, y_terms, bounds))
        products = _emit_products(builder, instruction_set, step_count, x, y, y_terms, range(0, width, lane_count))
        for (i, j), product in products.items():
            scale, error, norm = (
                emit_broadcast(builder, emit_load(builder, x_terms, t * TILE_ROW_COUNT + i, FLOAT), lane_count)
                for t in range(FLOAT_TERM_COUNT)
            )
            y_scale, y_error, y_norm = (
                emit_load(builder, y_terms, t * TILE_COLUMN_COUNT + j, float_vector) for t in range(FLOAT_TERM_COUNT)
            )
            slack = emit_multiply_add(builder, error, y_norm, builder.fmul(norm, y_error))
            estimate = builder.fmul(builder.sitofp(product, float_vector), y_scale)
            bound = emit_multiply_add(builder, estimate, scale, slack)
            builder.store(bound, emit_address(builder, bounds, i * TILE_COLUMN_COUNT + j, float_vector), align=4)


def _compute_tile_bounds(_: Any, step_count: Any, x: Any, x_terms: Any, y: Any, y_terms: Any, bounds: Any) -> Any:
    """Store in `bounds` the upper bounds for one panel of `x` and one of `y`. See `emit_tile`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        step_count, *arrays = get_arguments(context, builder, signature, values)
        if instruction_set := get_instruction_set():
            if instruction_set.feature == "dotprod":
                enable_features(builder.function, _get_target_features())
            emit_tile(builder, instruction_set, step_count, arrays)

    return types.void(types.int64, x, x_terms, y, y_terms, bounds), generate_code


compute_tile_bounds = intrinsic(_compute_tile_bounds)
