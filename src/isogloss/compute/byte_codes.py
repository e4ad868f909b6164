"""numba intrinsics that convert a row of a tile between float32 and one-byte codes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from isogloss.compute.intrinsics import (
    BYTE,
    FLOAT,
    INT,
    LONG,
    TILE_COLUMN_COUNT,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_merge_maxima,
    emit_multiply_add,
    get_arguments,
)

ZERO_CODE = 128  # the code of 0
FLOATS, INTEGERS, CODES = (ir.VectorType(element, TILE_COLUMN_COUNT) for element in (FLOAT, INT, BYTE))


def _encode_row(_: Any, tile: Any, row: Any, step: Any, codes: Any, start: Any) -> Any:
    """Store `tile[row]` in `codes` from the flat index `start`, in units of `step`, rounded up and clipped."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        tile, row, step, codes, start = get_arguments(context, builder, signature, values)
        floats = emit_load(builder, tile, builder.mul(row, LONG(FLOATS.count)), FLOATS)
        inverse = emit_broadcast(builder, builder.fdiv(FLOAT(1), step), FLOATS.count)
        shifted = emit_multiply_add(builder, floats, inverse, FLOATS([ZERO_CODE + 1] * FLOATS.count))
        result = builder.fptosi(shifted, INTEGERS)
        for name, limit in (("smax", 0), ("smin", 255)):
            result = emit_call(
                builder, f"{name}.v{FLOATS.count}i32", INTEGERS, result, INTEGERS([limit] * FLOATS.count)
            )
        builder.store(builder.trunc(result, CODES), emit_address(builder, codes, start, CODES), align=1)

    return types.void(tile, types.int64, types.float32, codes, types.int64), generate_code


def _decode_scores(_: Any, codes: Any, start: Any, step: Any, offsets: Any, scores: Any, maxima: Any, slot: Any) -> Any:
    """Store in `scores` the values of `codes` minus `offsets`, and merge them into `maxima` from the index `slot`.

    `codes`, `offsets` and `scores` are accessed at `TILE_COLUMN_COUNT` indices from `start`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        codes, start, step, offsets, scores, maxima, slot = get_arguments(context, builder, signature, values)
        integers = builder.zext(emit_load(builder, codes, start, CODES), INTEGERS)
        units = builder.sitofp(builder.sub(integers, INTEGERS([ZERO_CODE] * FLOATS.count)), FLOATS)
        negated_offsets = builder.fneg(emit_load(builder, offsets, start, FLOATS))
        result = emit_multiply_add(builder, units, emit_broadcast(builder, step, FLOATS.count), negated_offsets)
        builder.store(result, emit_address(builder, scores, start, FLOATS), align=4)
        emit_merge_maxima(builder, maxima, slot, result)

    return types.void(codes, types.int64, types.float32, offsets, scores, maxima, types.int64), generate_code


encode_row = intrinsic(_encode_row)
decode_scores = intrinsic(_decode_scores)
