"""Array type aliases and small array functions."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Bytes = NDArray[np.uint8]


class PreparedRows(np.ndarray[Any, np.dtype[np.floating[Any]]]):
    """A matrix that caches data derived from it by searches. Indexing and ufuncs return plain arrays."""

    @cached_property
    def derived(self) -> dict[Hashable, Any]:
        """The cache, such as the int8 copy, under keys that the search chooses."""
        return {}

    def __getitem__(self, rows: Any) -> Any:
        return np.asarray(self)[rows]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return np.asarray(array)[()]


def as_read_only(matrix: Floats) -> Floats:
    """Return a read-only, contiguous float32 view of `matrix`, copying it only if necessary.

    Memory maps are read-only, and numba would compile a kernel twice if it were also passed writable arrays.
    """
    view = np.ascontiguousarray(matrix, np.float32).view()
    view.flags.writeable = False
    return view


def find_first_duplicates(matrix: Floats) -> Indices:
    """Return, for each row of `matrix`, the index of the first bitwise-equal row, which may be that row itself."""
    first_indices: dict[int, int] = {}
    rows = enumerate(np.ascontiguousarray(matrix))
    return np.array([first_indices.setdefault(xxh3_128_intdigest(row.data), i) for i, row in rows], np.int64)


@dataclass(frozen=True, eq=False)
class LazyMatrix:
    """A row selection that is read and converted to float32 only when indexed.

    Attributes:
        stored: The underlying matrix, of any numeric dtype and possibly memory-mapped.
        row_indices: The selected rows of `stored`, or None for all.
    """

    stored: NDArray[Any]
    row_indices: Indices | None = None

    def __len__(self) -> int:
        return len(self.stored if self.row_indices is None else self.row_indices)

    def __getitem__(self, rows: slice | Indices) -> Floats:
        return np.ascontiguousarray(
            self.stored[rows if self.row_indices is None else self.row_indices[rows]], np.float32
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The (row count, column count) of the selection."""
        return len(self), self.stored.shape[1]

    def get_top_rows(self, row_count: int | None) -> LazyMatrix:
        """Return a lazy view of the first `row_count` rows, or of all rows if it is None."""
        return (
            LazyMatrix(self.stored[:row_count])
            if self.row_indices is None
            else LazyMatrix(self.stored, self.row_indices[:row_count])
        )

    def select_rows(self, indices: Indices) -> LazyMatrix:
        """Return a lazy view of the rows at `indices`."""
        return LazyMatrix(self.stored, indices if self.row_indices is None else self.row_indices[indices])


type Matrix = Floats | LazyMatrix


def group_by_label(labels: Indices, label_count: int) -> tuple[Indices, Indices]:
    """Return (indptr, order), such that `order[indptr[c] : indptr[c + 1]]` are the indices where `labels == c`.

    `labels` are in `range(label_count)`. The indices of each group are in ascending order.
    """
    order = labels.astype(np.min_scalar_type(label_count)).argsort(kind="stable")  # a radix sort up to 16 bits
    return np.r_[0, np.bincount(labels, minlength=label_count).cumsum()], order


def softmax(scores: Floats) -> Floats:
    """Return the softmax of each row of `scores`."""
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))


def sigmoid(scores: Floats) -> Floats:
    """Return `1 / (1 + exp(-scores))`, computed without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -scores)))


def normalize_rows(matrix: Floats, out: Floats | None = None) -> Floats:
    """Return `matrix` with each row scaled to L2 norm 1, written to `out` if given. Zero rows stay zero."""
    norms = np.sqrt(np.vecdot(matrix, matrix))[:, None]
    norms[norms == 0] = 1
    scaled: Floats = np.multiply(matrix, 1 / norms, out=out)
    return scaled
