"""The CPU backend. Searches with few queries use only NumPy, which avoids the cost of importing numba."""

from collections.abc import Callable, Sequence

import numpy as np

from isogloss.compute.backend import Backend, CsrMatrix, Neighbours, TopKRequest
from isogloss.compute.threads import map_parallel, split_range
from isogloss.compute.topk_keys import merge_top_k, select_top_k
from isogloss.core.arrays import Floats, Indices, PreparedRows, as_read_only, normalize_rows
from isogloss.core.storage import allocate_matrix

# These sizes were set by hand. They must not depend on the thread count, since they fix the order of summation.
BLOCK_ROW_COUNT = 2048  # rows in one parallel task
PRODUCT_ROW_COUNT, PRODUCT_COLUMN_COUNT = 768, 1024  # the shape of one partial product in `compute_log_sum_exp`
MAX_PREPARED_ELEMENTS = 1 << 27  # a larger matrix does not cache its int8 copy, which takes one byte for each element
MAX_SMALL_QUERY_COUNT = 64  # up to this query count, NumPy is used instead of the compiled kernels
SMALL_QUERY_BLOCK_SIZE = 8192  # candidates in one NumPy call on that path


def _search_small_batch(x: Floats, y: Floats, requests: Sequence[TopKRequest]) -> list[Neighbours]:
    """Return the top-k rows of `y` for a small `x`. Reading `y` dominates the time, so threads partition `y`."""

    def search_block(block: slice) -> list[Neighbours]:
        tile = x @ y[block].T
        return [
            select_top_k(tile if offsets is None else tile - offsets[block], k, block.start)
            for k, offsets, *_ in requests
        ]

    parts = map_parallel(search_block, split_range(len(y), SMALL_QUERY_BLOCK_SIZE))
    return [merge_top_k([part[s] for part in parts], request.k) for s, request in enumerate(requests)]


def _sum_blocks(compute_partial_sum: Callable[[slice], Floats], x: Floats, y: Floats) -> Floats:
    """Return the float64 sum of the (columns of `x`, columns of `y`) partial sums over the row blocks of `x`."""
    partial_sums = map_parallel(compute_partial_sum, split_range(len(x), BLOCK_ROW_COUNT))
    return sum(partial_sums, np.zeros((x.shape[1], y.shape[1])))


class CpuBackend(Backend):
    """A `Backend` on NumPy and numba, whose results are bitwise identical for any thread count."""

    def to_device(self, matrix: Floats) -> Floats:
        return np.ascontiguousarray(matrix, np.float32)

    def prepare_index(self, rows: Floats) -> Floats:
        return rows if isinstance(rows, PreparedRows) or rows.size > MAX_PREPARED_ELEMENTS else rows.view(PreparedRows)

    def project_rows(self, rows: Floats, matrix: Floats | None, unit: bool = False) -> Floats:
        if matrix is None and not unit:
            return rows
        factor = None if matrix is None else np.asarray(matrix, np.float32)
        out = allocate_matrix(len(rows), (rows if factor is None else factor).shape[1])

        def project_block(block: slice) -> None:
            mapped = rows[block] if factor is None else np.matmul(rows[block], factor, out=out[block])
            if unit:
                normalize_rows(mapped, out=out[block])

        map_parallel(project_block, split_range(len(rows), BLOCK_ROW_COUNT))
        return out

    def compute_cross_product_on_device(self, x: Floats, y: Floats, weights: Floats | None = None) -> Floats:
        # BLAS computes `a.T @ a` in half the operations (syrk), so if `x is y` each factor gets sqrt(weights).
        scales = None if weights is None else self.to_device(np.sqrt(weights) if x is y else weights)

        def compute_partial_sum(block: slice) -> Floats:
            left = x[block] if scales is None else x[block] * scales[block, None]
            return left.T @ (left if x is y else y[block])

        return _sum_blocks(compute_partial_sum, x, y)

    def search_top_k(
        self, x: Floats, y: Floats, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        if len(x) <= MAX_SMALL_QUERY_COUNT and not backward:
            return _search_small_batch(x, y, forward)
        from isogloss.compute.cpu_search import search_blocked

        return search_blocked(x, y, forward, backward)

    def compute_similarities(self, x: Floats, y: Floats, candidates: Indices) -> Floats:
        if len(x) <= MAX_SMALL_QUERY_COUNT and candidates.size <= SMALL_QUERY_BLOCK_SIZE:
            return np.asarray(np.vecdot(x[:, None], y[candidates]))
        from isogloss.compute.gather_kernels import fill_similarities

        x, y, indices = as_read_only(x), as_read_only(y), np.ascontiguousarray(candidates, np.int32)
        out = np.empty(indices.shape, np.float32)
        map_parallel(
            lambda block: fill_similarities(x[block], y, indices[block], out[block]),
            split_range(len(x), BLOCK_ROW_COUNT),
        )
        return out

    def multiply_sparse(self, sparse: CsrMatrix, y: Floats, accumulator: Floats | None = None) -> Floats:
        from isogloss.compute.gather_kernels import add_sparse_product

        indptr, indices, data = sparse.indptr, np.asarray(sparse.indices, np.int32), self.to_device(sparse.data)
        y = as_read_only(y)
        out = np.zeros((len(indptr) - 1, y.shape[1]), np.float32) if accumulator is None else accumulator
        map_parallel(
            lambda block: add_sparse_product(indptr[block.start :], indices, data, y, out[block]),
            split_range(len(out), BLOCK_ROW_COUNT),
        )
        return out

    def compute_sparse_cross_product(self, x: Floats, sparse: CsrMatrix, y: Floats) -> Floats:
        indices, data = np.asarray(sparse.indices, np.int32), self.to_device(sparse.data)

        def compute_partial_sum(block: slice) -> Floats:  # the block's sums are still in the cache for the product
            rows = CsrMatrix(sparse.indptr[block.start : block.stop + 1], indices, data)
            return x[block].T @ self.multiply_sparse(rows, y)

        return _sum_blocks(compute_partial_sum, x, y)

    def compute_log_sum_exp(self, x: Floats, y: Floats, scale: float) -> Floats:
        out = np.full(len(x), -np.inf)

        def accumulate_rows(rows: slice) -> None:
            scaled = x[rows] * np.float32(scale)
            for columns in split_range(len(y), PRODUCT_COLUMN_COUNT):
                tile = scaled @ y[columns].T
                row_max = tile.max(axis=1)
                tile -= row_max[:, None]
                total = np.exp(tile, out=tile).sum(axis=1).astype(np.float64)
                out[rows] = np.logaddexp(out[rows], row_max + np.log(total))

        map_parallel(accumulate_rows, split_range(len(x), PRODUCT_ROW_COUNT))
        return out
