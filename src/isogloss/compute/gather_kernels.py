"""Kernels that gather matrix rows by index."""

from isogloss.compute.intrinsics import compute_dot, prefetch_row
from isogloss.compute.jit import compile_fastmath_kernel, compile_kernel
from isogloss.core.arrays import Floats, Indices


@compile_kernel
def fill_similarities(x: Floats, y: Floats, candidates: Indices, out: Floats) -> None:
    """Set `out[i, c]` to `x[i] @ y[candidates[i, c]]` for every i and c."""
    for i in range(candidates.shape[0]):
        for c in range(candidates.shape[1]):
            if c + 2 < candidates.shape[1]:
                prefetch_row(y, candidates[i, c + 2], y.shape[1])
            out[i, c] = compute_dot(x, i, y, candidates[i, c], x.shape[1])


@compile_fastmath_kernel
def add_sparse_product(indptr: Indices, indices: Indices, data: Floats, y: Floats, out: Floats) -> None:
    """Add to `out` the product of the CSR matrix (`indptr`, `indices`, `data`) and `y`, for `len(out)` rows."""
    for i in range(len(out)):
        # Unrolled by four, so that the cache misses on the rows of `y` overlap.
        tail_start = indptr[i + 1] - (indptr[i + 1] - indptr[i]) % 4
        for entry in range(indptr[i], tail_start, 4):
            j0, j1, j2, j3 = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
            w0, w1, w2, w3 = data[entry], data[entry + 1], data[entry + 2], data[entry + 3]
            for axis in range(y.shape[1]):
                out[i, axis] += w0 * y[j0, axis] + w1 * y[j1, axis] + w2 * y[j2, axis] + w3 * y[j3, axis]
        for entry in range(tail_start, indptr[i + 1]):
            j0, w0 = indices[entry], data[entry]
            for axis in range(y.shape[1]):
                out[i, axis] += w0 * y[j0, axis]
