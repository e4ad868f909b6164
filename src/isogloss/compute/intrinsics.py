"""numba intrinsics in LLVM IR: comparison masks, branch-free selection, fixed-order dot products and prefetching."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_COLUMN_COUNT = 64  # the candidates in one int8 tile, and the bits of a comparison mask
LANE_COUNT = 32  # the values in one step of a vector loop; changing it changes the rounding of every score
CACHE_LINE_BYTES = 64
BYTE, SHORT, INT, LONG, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`, and return its result."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)


def emit_address(builder: Any, array: Any, index: Any, ir_type: Any) -> Any:
    """Return the address of `array[index]` as a pointer to `ir_type`."""
    return builder.bitcast(builder.gep(array, [LONG(index) if isinstance(index, int) else index]), ir_type.as_pointer())


def emit_load(builder: Any, array: Any, index: Any, ir_type: Any) -> Any:
    """Emit an unaligned load of one `ir_type` value from `array[index]`, and return it."""
    return builder.load(emit_address(builder, array, index, ir_type), align=1)


def _emit_shuffle(builder: Any, vector: Any, lanes: Sequence[int]) -> Any:
    """Return the vector of the elements of `vector` at the indices `lanes`."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT, len(lanes))(list(lanes)))


def emit_broadcast(builder: Any, value: Any, lane_count: int) -> Any:
    """Return a vector of `lane_count` copies of `value`."""
    return _emit_shuffle(
        builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, INT(0)), [0] * lane_count
    )


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` for float32 vectors, fused where the processor supports it."""
    return emit_call(builder, f"fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_int16_pair_dots(builder: Any, a: Any, b: Any) -> Any:
    """Return the int32 dot product of each pair of adjacent lanes of the int16 vectors `a` and `b`."""
    lane_count = a.type.count
    products = builder.mul(*(builder.sext(vector, ir.VectorType(INT, lane_count)) for vector in (a, b)))
    return builder.add(*(_emit_shuffle(builder, products, range(first, lane_count, 2)) for first in (0, 1)))


def _emit_lane_sum(builder: Any, vector: Any) -> Any:
    """Return the sum of the lanes of the float32 `vector`, added pairwise in a fixed order."""
    while half := vector.type.count // 2:
        vector = builder.fadd(*(_emit_shuffle(builder, vector, range(first, first + half)) for first in (0, half)))
    return builder.extract_element(vector, INT(0))


def get_data(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    """Return the data pointer of `value` if `numba_type` is an array type, and otherwise `value` itself."""
    return (
        context.make_array(numba_type)(context, builder, value).data if isinstance(numba_type, types.Array) else value
    )


def get_arguments(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return `get_data` for each of the `values` that an intrinsic with `signature` receives."""
    return [get_data(context, builder, *argument) for argument in zip(signature.args, values, strict=True)]


def _compare_to_thresholds(
    _: Any, scores: Any, start: Any, slack: Any, offsets: Any, thresholds: Any, first: Any
) -> Any:
    """Return a 64-bit mask whose bit b is set if `scores[start + b] + slack - offsets >= thresholds`.

    Each of `offsets` and `thresholds` is a scalar, or an array that is read at the flat index `first + b`.
    """
    vector = ir.VectorType(FLOAT, TILE_COLUMN_COUNT)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def load_operand(position: int, index: Any) -> Any:
            data = get_data(context, builder, signature.args[position], values[position])
            return (
                emit_broadcast(builder, data, TILE_COLUMN_COUNT)
                if data.type == FLOAT
                else emit_load(builder, data, index, vector)
            )

        bounds = builder.fadd(load_operand(0, values[1]), load_operand(2, None))
        mask = builder.fcmp_ordered(">=", builder.fsub(bounds, load_operand(3, values[5])), load_operand(4, values[5]))
        return builder.bitcast(mask, LONG)

    return types.uint64(scores, types.int64, types.float32, offsets, thresholds, types.int64), generate_code


def emit_merge_maxima(builder: Any, maxima: Any, start: Any, values: Any) -> None:
    """Emit code that replaces each float in `maxima`, from the index `start`, by its lane of `values` if larger."""
    previous = emit_load(builder, maxima, start, values.type)
    larger = builder.select(builder.fcmp_ordered(">", values, previous), values, previous)
    builder.store(larger, emit_address(builder, maxima, start, values.type), align=4)


def _merge_maxima(_: Any, scores: Any, start: Any, offsets: Any, first: Any, maxima: Any) -> Any:
    """Raise each of the 64 `maxima[b]` to `scores[start + b] - offsets[first + b]`. The indices are flat."""
    vector = ir.VectorType(FLOAT, TILE_COLUMN_COUNT)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        scores, start, offsets, first, maxima = get_arguments(context, builder, signature, values)
        differences = builder.fsub(
            emit_load(builder, scores, start, vector), emit_load(builder, offsets, first, vector)
        )
        emit_merge_maxima(builder, maxima, 0, differences)

    return types.void(scores, types.int64, offsets, types.int64, maxima), generate_code


def _update_lane_maxima(
    _: Any, maxima: Any, query: Any, scores: Any, row: Any, first_position: Any, score_mask: Any
) -> Any:
    """Merge `scores[row]` into `maxima[query]`, which holds the two largest int32 keys of each of 64 lanes.

    The key of lane b is `int(scores[row, b]) & score_mask | first_position + b`.
    """
    vector = ir.VectorType(INT, TILE_COLUMN_COUNT)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        maxima, query, scores, row, first_position, score_mask = get_arguments(context, builder, signature, values)
        floats = emit_load(builder, scores, builder.mul(row, LONG(vector.count)), ir.VectorType(FLOAT, vector.count))
        position, mask = (emit_broadcast(builder, value, vector.count) for value in (first_position, score_mask))
        keys = builder.and_(builder.fptosi(floats, vector), mask)
        keys = builder.or_(keys, builder.or_(position, vector(list(range(vector.count)))))
        maxima = builder.gep(maxima, [builder.mul(query, LONG(2 * vector.count))])
        for start in (0, vector.count):
            stored = emit_load(builder, maxima, start, vector)
            larger, keys = (
                emit_call(builder, f"{op}.v{vector.count}i32", vector, stored, keys) for op in ("smax", "smin")
            )
            builder.store(larger, emit_address(builder, maxima, start, vector), align=4)

    return types.void(maxima, types.int64, scores, types.int64, types.int32, types.int32), generate_code


def _compute_dot(_: Any, x: Any, i: Any, y: Any, j: Any, length: Any) -> Any:
    """Return `x[i] @ y[j]` for contiguous matrices with `length` columns, in a fixed order of summation."""
    vector = ir.VectorType(FLOAT, LANE_COUNT)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, i, right, j, size = get_arguments(context, builder, signature, values)
        rows = [builder.gep(matrix, [builder.mul(row, size)]) for matrix, row in ((left, i), (right, j))]
        tail_length = builder.and_(size, LONG(LANE_COUNT - 1))
        tail_start, sums = builder.sub(size, tail_length), cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range_slice(builder, LONG(0), tail_start, LONG(LANE_COUNT)) as (offset, _):
            a, b = (emit_load(builder, row, offset, vector) for row in rows)
            builder.store(emit_multiply_add(builder, a, b, builder.load(sums)), sums)
        lane_indices = ir.VectorType(INT, LANE_COUNT)(list(range(LANE_COUNT)))
        tail_mask = builder.icmp_signed(
            "<", lane_indices, emit_broadcast(builder, builder.trunc(tail_length, INT), LANE_COUNT)
        )
        name = f"masked.load.v{LANE_COUNT}f32.p0"
        a, b = (
            emit_call(builder, name, vector, emit_address(builder, row, tail_start, vector), tail_mask, vector(None))
            for row in rows
        )
        total = emit_multiply_add(builder, a, b, builder.load(sums))
        return _emit_lane_sum(builder, total)

    return types.float32(x, types.int64, y, types.int64, types.int64), generate_code


def _compute_int16_dot(_: Any, x: Any, i: Any, y: Any, j: Any, length: Any) -> Any:
    """Return `x[i] @ y[j]` as float32, for contiguous int16 matrices whose `length` is a multiple of `LANE_COUNT`."""
    floats = ir.VectorType(FLOAT, LANE_COUNT // 2)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, i, right, j, size = get_arguments(context, builder, signature, values)
        rows = [builder.gep(matrix, [builder.mul(row, size)]) for matrix, row in ((left, i), (right, j))]
        sums = cgutils.alloca_once_value(builder, floats(None))
        with cgutils.for_range_slice(builder, LONG(0), size, LONG(LANE_COUNT)) as (offset, _):
            pair_sums = emit_int16_pair_dots(
                builder, *(emit_load(builder, row, offset, ir.VectorType(SHORT, LANE_COUNT)) for row in rows)
            )
            builder.store(builder.fadd(builder.load(sums), builder.sitofp(pair_sums, floats)), sums)
        return _emit_lane_sum(builder, builder.load(sums))

    return types.float32(x, types.int64, y, types.int64, types.int64), generate_code


def _count_greater(_: Any, scores: Any, count: Any, start: Any, ranks: Any) -> Any:
    """Set `ranks[p]` to the number of `scores[:count]` above `scores[p]`, for `LANE_COUNT` positions from `start`."""
    integers = ir.VectorType(INT, LANE_COUNT)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        scores, count, start, ranks = get_arguments(context, builder, signature, values)
        lane_scores = emit_load(builder, scores, start, ir.VectorType(FLOAT, LANE_COUNT))
        totals = cgutils.alloca_once_value(builder, integers(None))
        with cgutils.for_range(builder, count) as loop:
            other = emit_broadcast(builder, emit_load(builder, scores, loop.index, FLOAT), LANE_COUNT)
            is_greater = builder.zext(builder.fcmp_ordered(">", other, lane_scores), integers)
            builder.store(builder.add(builder.load(totals), is_greater), totals)
        builder.store(builder.load(totals), emit_address(builder, ranks, start, integers), align=4)

    return types.void(scores, types.int64, types.int64, ranks), generate_code


def _load_word(_: Any, text: Any, offset: Any) -> Any:
    """Return the eight bytes at `text[offset:]` as one uint64, in the processor's byte order."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        text, offset = get_arguments(context, builder, signature, values)
        return emit_load(builder, text, offset, LONG)

    return types.uint64(text, types.int64), generate_code


def _prefetch_row(_: Any, y: Any, j: Any, length: Any) -> Any:
    """Prefetch the first `length` values of `y[j]`, since the hardware prefetcher cannot predict an indexed access."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        matrix, j, size = get_arguments(context, builder, signature, values)
        column_count = builder.extract_value(context.make_array(y)(context, builder, values[0]).shape, 1)
        row, step = builder.gep(matrix, [builder.mul(j, column_count)]), LONG(8 * CACHE_LINE_BYTES // y.dtype.bitwidth)
        with cgutils.for_range_slice(builder, LONG(0), size, step) as (offset, _):
            emit_call(
                builder, "prefetch.p0", ir.VoidType(), emit_address(builder, row, offset, BYTE), INT(0), INT(3), INT(1)
            )

    return types.void(y, types.int64, types.int64), generate_code


compare_to_thresholds = intrinsic(_compare_to_thresholds)
merge_maxima = intrinsic(_merge_maxima)
update_lane_maxima = intrinsic(_update_lane_maxima)
compute_dot = intrinsic(_compute_dot)
compute_int16_dot = intrinsic(_compute_int16_dot)
count_greater = intrinsic(_count_greater)
load_word = intrinsic(_load_word)
prefetch_row = intrinsic(_prefetch_row)
