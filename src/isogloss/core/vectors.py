"""`Vectors`, a named embedding space, and the validation of its matrix."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from isogloss.core.arrays import Floats, Indices, LazyMatrix, Matrix
from isogloss.core.errors import InputError
from isogloss.core.keys import Keys, make_keys
from isogloss.core.vector_source import VectorSource

MAX_DIMENSIONS = 8192  # bounds the time and memory of d x d decompositions; set by hand
MAX_VALUE = 1e15  # the exclusive limit on a value's magnitude, so that squared norms fit in float32
SCAN_BLOCK_ELEMENTS = 1 << 18  # values read in one block when scanning a matrix; set by hand


def check_dimensions(dimensions: int, location: object) -> None:
    """Raise `InputError`, prefixed with `location`, unless `dimensions` is from 2 to `MAX_DIMENSIONS`."""
    if not 2 <= dimensions <= MAX_DIMENSIONS:
        raise InputError(f"{location}: vectors must have 2 to {MAX_DIMENSIONS:,} dimensions, got {dimensions:,}.")


def _iterate_blocks(matrix: Matrix) -> Iterator[tuple[int, Floats]]:
    """Yield (first row index, rows) for consecutive blocks of `matrix`."""
    step = max(1, SCAN_BLOCK_ELEMENTS // max(1, matrix.shape[1]))
    return ((start, matrix[start : start + step]) for start in range(0, len(matrix), step))


def find_invalid_row(matrix: Matrix) -> int | None:
    """Return the index of the first row of `matrix` with NaN or a magnitude >= `MAX_VALUE`, or None."""
    for start, rows in _iterate_blocks(matrix):
        if not float(np.vdot(rows, rows)) < MAX_VALUE**2:  # a small sum of squares proves the whole block valid
            is_valid = (np.abs(rows, dtype=np.float64) < MAX_VALUE).all(axis=1)
            if not is_valid.all():
                return start + int(np.argmin(is_valid))
    return None


def as_numbers(rows: Any, name: str) -> NDArray[Any]:
    """Return `rows` (an array, nested lists or a torch tensor) as float32, or unchanged if it is a numeric memory map.

    Raises:
        InputError: If `rows` cannot be converted to real numbers. The message is prefixed with `name`.
    """
    if isinstance(rows, np.memmap) and np.can_cast(rows.dtype, np.float64):
        return rows
    if hasattr(rows, "detach"):
        rows = rows.detach().cpu().float()
    try:
        if np.iscomplexobj(rows := np.asarray(rows)):
            raise TypeError(f"got dtype {rows.dtype}")
        with np.errstate(over="ignore"):
            return np.asarray(rows, np.float32, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name}: vectors must be a matrix of real numbers ({error}).") from error


def compute_fingerprint(keys: Iterable[Sequence[str]], rows: Iterable[Floats]) -> str:
    """Return a hex digest of `keys` and float32 `rows`. Both are passed in blocks, whose sizes do not affect it."""
    digest = xxhash.xxh3_128()
    for index, block in enumerate(filter(None, keys)):
        digest.update(("\n" * (index > 0) + "\n".join(block)).encode("utf-8", "surrogatepass"))
    for matrix in rows:
        digest.update(np.ascontiguousarray(matrix).reshape(-1).data)
    return digest.hexdigest()


class SourceRowIndex(NamedTuple):
    """The mapping from loaded rows to the rows of a file that was loaded in part.

    Attributes:
        positions: The index in the file of each loaded row.
        total: The file's row count, or None if it is unknown.
    """

    positions: Indices
    total: int | None


class Vectors(Mapping[str, Floats]):
    """A read-only mapping from each key to its vector: `vectors["dog"]`, `"dog" in vectors`.

    Args:
        words: One word or id for each row, most frequent first.
        matrix: (rows, dimensions). A memory map is not copied.
        name: The name of this space in an alignment.
        compose: Returns the vector of an out-of-vocabulary word, for models with subwords.

    Attributes:
        vocabulary: The keys, with their kind: words, ids or row numbers.
        rows: A lazy view of the matrix, which reads rows only when they are indexed.
        origin: The file that the vectors were read from, or None.
    """

    def __init__(
        self,
        words: Iterable[object],
        matrix: ArrayLike,
        name: str | None = None,
        *,
        compose: Callable[[str], Floats] | None = None,
    ) -> None:
        self.name, self.is_named, self.compose = name or "vectors", bool(name), compose
        self.origin: VectorSource | None = None
        self.file_rows: SourceRowIndex | None = None
        if isinstance(words, str | bytes | set) or not isinstance(words, Iterable):
            raise InputError(f"{self.name}: words must be a list, got {type(words).__name__}.")
        self.vocabulary: Keys = make_keys(words)
        self.rows = LazyMatrix(stored := as_numbers(matrix, self.name))
        if stored.ndim != 2 or len(stored) != len(self):
            constraint = f"matrix must be 2-D with one row for each word ({len(self):,})"
            raise InputError(f"{self.name}: {constraint}, got shape {stored.shape}.")
        check_dimensions(self.dimensions, self.name)
        if (row := find_invalid_row(self.rows)) is not None:
            location = f"{self.name}: row {row + 1:,} ({self.vocabulary[row]!r})"
            raise InputError(f"{location} contains NaN or a value of magnitude >= {MAX_VALUE:g}.")

    def __len__(self) -> int:
        return len(self.vocabulary)

    def __iter__(self) -> Iterator[str]:
        return iter(self.vocabulary)

    def __getitem__(self, key: str) -> Floats:
        if (row := self.vocabulary.row(str(key))) is None:
            raise KeyError(key)
        return np.array(self.rows[row : row + 1][0])

    __eq__, __hash__ = object.__eq__, object.__hash__  # Mapping.__eq__ would compare the arrays

    def __repr__(self) -> str:
        return f"<Vectors {self.name!r}: {len(self):,} {self.vocabulary.kind} x {self.dimensions} dimensions>"

    @property
    def words(self) -> list[str]:
        """The key of each row."""
        return self.vocabulary.listed

    @property
    def matrix(self) -> Floats:
        """The (rows, dimensions) float32 matrix. The first access converts a matrix of another dtype."""
        self.rows = LazyMatrix(self.rows[:])
        return self.rows.stored

    @property
    def dimensions(self) -> int:
        """The number of components in each vector."""
        return self.rows.shape[1]

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the keys and float32 values, independent of the file format."""
        keys = (
            self.vocabulary[start : start + SCAN_BLOCK_ELEMENTS] for start in range(0, len(self), SCAN_BLOCK_ELEMENTS)
        )
        return compute_fingerprint(keys, (rows for _, rows in _iterate_blocks(self.rows)))

    @cached_property
    def usable_rows(self) -> Indices:
        """The indices of the rows used for fitting and retrieval: nonzero, and the first with their key."""
        is_nonzero = np.zeros(len(self), np.bool_)
        for start, rows in _iterate_blocks(self.rows):
            is_nonzero[start : start + len(rows)] = np.vecdot(rows, rows) > 0
        distinct = self.vocabulary.distinct_rows
        return np.asarray(distinct[is_nonzero[distinct]])

    def usable(self) -> Vectors:
        """Return the vectors restricted to `usable_rows`."""
        return self.select(self.usable_rows)

    def renamed(self, name: str) -> Self:
        """Return a shallow copy that is named `name`."""
        clone = copy.copy(self)
        clone.name, clone.is_named = name, True
        return clone

    def select(self, rows: Indices) -> Self:
        """Return a view of the vectors at the row indices `rows`, in that order. The matrix is not copied."""
        clone = copy.copy(self)
        clone.origin = clone.file_rows = None
        if not np.array_equal(rows, np.arange(len(self))):
            clone.vocabulary, clone.rows = self.vocabulary.select(rows), self.rows.select_rows(rows)
            for cached_name in ("fingerprint", "usable_rows"):
                vars(clone).pop(cached_name, None)
        return clone
