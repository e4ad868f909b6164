"""The `Backend` interface, and the types of its arguments and results."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, Indices

type DeviceMatrix = Any
"""A float32 matrix on a backend's device. Callers use only `len`, `.shape` and row indexing."""

type DeviceArray = Any
"""A NumPy array or a torch tensor of any shape and type. Callers use only the operations that both libraries share."""


def get_namespace(array: DeviceArray) -> Any:
    """Return the module, `numpy` or `torch`, whose functions operate on `array`."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def as_numpy(array: DeviceArray) -> NDArray[Any]:
    """Return `array` on the host. A transfer from a GPU waits for all queued work."""
    return array if isinstance(array, np.ndarray) else np.asarray(array.cpu().numpy())


class TopKRequest(NamedTuple):
    """The parameters of one top-k search. A candidate's score is its dot product with the query minus its offset.

    Attributes:
        k: The number of candidates to return for each query.
        offsets: (candidates,), or None for zeros.
        initial_thresholds: (queries,) An estimate of a score that slightly more than `k` candidates reach. It
            affects only the running time, never the result.
        depths: (queries,) If given, only the first `depths[i]` results of query i are valid, which can be faster.
    """

    k: int
    offsets: Floats | None = None
    initial_thresholds: Floats | None = None
    depths: Indices | None = None


class Neighbours(NamedTuple):
    """Top-k `indices` and `scores`, both (queries, k), by descending score and then by ascending index."""

    indices: Indices
    scores: Floats

    @property
    def next_thresholds(self) -> Floats:
        """(queries,) The estimated score at rank 2k, as `initial_thresholds` for a similar search.

        It is extrapolated from ranks k / 4 and k, assuming that scores are linear in the log of the rank.
        """
        return np.asarray(1.5 * self.scores[:, -1] - 0.5 * self.scores[:, self.scores.shape[1] // 4])


class CsrMatrix(NamedTuple):
    """A compressed sparse row matrix, as in SciPy: row i has the entries `indptr[i]:indptr[i + 1]`."""

    indptr: Indices
    indices: Indices
    data: Floats

    @classmethod
    def from_row_lists(cls, columns: Indices, weights: ArrayLike) -> CsrMatrix:
        """Return the matrix with `weights[i, c]` at (i, `columns[i, c]`). `weights` broadcasts to `columns`."""
        indptr = np.arange(len(columns) + 1) * columns.shape[1]
        return cls(indptr, columns.ravel(), np.broadcast_to(weights, columns.shape).ravel())


class Backend(ABC):
    """Matrix operations on one device.

    Vectors stay on the device as `DeviceMatrix`, and small results are NumPy arrays. A method whose name ends in
    `_on_device` leaves its result on the device too, and does not wait for it. Array arguments other than `x` and
    `y` may be on the host or on the device. Unless a method says otherwise, `x` is (n, d) and `y` is (m, d).
    """

    name = "cpu"
    """The torch device string."""

    is_accelerator = False
    """True if results should stay on the device, and a full search replaces updates of candidate lists on the host."""

    sum_dtype: Any = np.float64
    """The device's most precise floating-point type, for long sums."""

    @abstractmethod
    def to_device(self, matrix: Floats) -> DeviceMatrix:
        """Return `matrix` as contiguous float32 on the device. The result may share memory with `matrix`."""

    def to_device_indices(self, indices: Indices) -> DeviceArray:
        """Return `indices` as an integer array on the device."""
        return indices

    def to_host(self, rows: DeviceMatrix) -> Floats:
        """Return `rows` as a NumPy array, which may share memory with `rows`."""
        return as_numpy(rows)

    def force_full_precision(self) -> AbstractContextManager[None]:
        """Return a context in which products of device arrays are float32, whatever the caller's settings."""
        return nullcontext()

    @abstractmethod
    def project_rows(self, rows: DeviceMatrix, matrix: Floats | None, unit: bool = False) -> DeviceMatrix:
        """Return `rows @ matrix`, with L2-normalized rows if `unit`. A `matrix` of None is the identity."""

    @abstractmethod
    def compute_cross_product_on_device(
        self, x: DeviceMatrix, y: DeviceMatrix, weights: Floats | None = None
    ) -> DeviceArray:
        """Return the result of `compute_cross_product` on the device, as `sum_dtype`."""

    def compute_cross_product(self, x: DeviceMatrix, y: DeviceMatrix, weights: Floats | None = None) -> Floats:
        """Return `x.T @ diag(weights) @ y` in float64, for `x` (n, d), `y` (n, e) and non-negative `weights` (n,)."""
        return np.asarray(self.to_host(self.compute_cross_product_on_device(x, y, weights)), np.float64)

    @abstractmethod
    def search_top_k(
        self, x: DeviceMatrix, y: DeviceMatrix, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        """Run several exact top-k searches over `x @ y.T`, without storing that product in full.

        Args:
            x: (n, d)
            y: (m, d)
            forward: Searches whose queries are the rows of `x` and whose candidates are the rows of `y`.
            backward: Searches whose queries are the rows of `y` and whose candidates are the rows of `x`.

        Returns:
            One result for each request, `forward` first. Each `k` is clipped to the candidate count.

        Raises:
            FloatingPointError: If NaN scores leave a query without a valid result.
        """

    def search_top_k_on_device(
        self, x: DeviceMatrix, y: DeviceMatrix, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        """Return the results of `search_top_k` as device arrays. NaN scores may be returned instead of raising."""
        return self.search_top_k(x, y, forward, backward)

    @abstractmethod
    def compute_similarities(self, x: DeviceMatrix, y: DeviceMatrix, candidates: Indices) -> Floats:
        """Return `x[i] @ y[candidates[i, c]]` for every i and c, in the shape of `candidates`."""

    @abstractmethod
    def multiply_sparse(
        self, sparse: CsrMatrix, y: DeviceMatrix, accumulator: DeviceMatrix | None = None
    ) -> DeviceMatrix:
        """Return `sparse @ y`. If `accumulator` is given, add the product to it in place and return it."""

    def compute_sparse_cross_product(self, x: DeviceMatrix, sparse: CsrMatrix, y: DeviceMatrix) -> DeviceArray:
        """Return `x.T @ sparse @ y` on the device, as `sum_dtype`, for a `sparse` of shape (n, m)."""
        return self.compute_cross_product_on_device(x, self.multiply_sparse(sparse, y))

    def compute_product(self, x: DeviceMatrix, y: DeviceMatrix) -> Floats:
        """Return the dense (n, m) product `x @ y.T` on the host."""
        return self.to_host(self.project_rows(x, y.T))

    @abstractmethod
    def compute_log_sum_exp(self, x: DeviceMatrix, y: DeviceMatrix, scale: float) -> Floats:
        """Return `logsumexp(scale * x @ y.T, axis=1)` as (n,) float64, without storing the product in full."""

    def map_parallel[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `[function(item) for item in items]`, in as many threads as can share the device."""
        return map_parallel(function, items)

    def prepare_index(self, rows: DeviceMatrix) -> DeviceMatrix:
        """Return `rows` in the form that is fastest to search repeatedly. Do not modify them afterwards."""
        return rows

    def orthogonalize_on_device(self, matrix: DeviceArray) -> DeviceArray | None:
        """Return the orthogonal matrix nearest to `matrix`, or None if the caller must compute it on the host."""
        return None

    def top_k(
        self,
        x: DeviceMatrix,
        y: DeviceMatrix,
        k: int,
        offsets: Floats | None = None,
        initial_thresholds: Floats | None = None,
    ) -> Neighbours:
        """Return the `k` highest-scoring rows of `y` for each row of `x`.

        Args:
            x: (n, d) The queries.
            y: (m, d) The candidates.
            k: The number of results for each query, clipped to m.
            offsets: (m,) Subtracted from each candidate's dot product.
            initial_thresholds: (n,) As `TopKRequest.initial_thresholds`.
        """
        return self.search_top_k(x, y, [TopKRequest(k, offsets, initial_thresholds)])[0]

    def compute_row_dots(self, x: DeviceMatrix, y: DeviceMatrix) -> Floats:
        """Return `x[i] @ y[i]` for every i."""
        return self.compute_similarities(x, y, np.arange(len(x))[:, None])[:, 0]
