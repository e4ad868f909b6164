"""The existing index, which is streamed from its file so that its size does not bound memory."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import numpy as np
from xxhash import xxh3_64_intdigest

from isogloss.alignment.records import FittedSpace
from isogloss.core.arrays import Floats, Indices, Mask
from isogloss.core.errors import InputError
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors, compute_fingerprint
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.vectors.reader import make_vector_source, open_vectors, read_vector_source
from isogloss.formats.vectors.stream import Block, stream_vectors

log = logging.getLogger(__name__)


def as_vector_source(vectors: object) -> VectorSource | None:
    """Return the file that `vectors` names, or None if it is an in-memory object."""
    if isinstance(vectors, str | os.PathLike):
        return make_vector_source(vectors)
    return vectors if isinstance(vectors, VectorSource) else None


def load_space(vectors: object, name: str, progress: ProgressCallback = ignore_progress) -> Vectors:
    """Return `vectors`, which is a file or an in-memory object, as the space `name`."""
    source = as_vector_source(vectors)
    return as_vectors(vectors, name).renamed(name) if source is None else read_vector_source(source, name, progress)


def has_unit_rows(matrix: Floats) -> bool:
    """Return True if every nonzero row of `matrix` has length 1, to within the rounding of bfloat16."""
    lengths = np.linalg.norm(matrix, axis=1)
    return bool(np.allclose(lengths[lengths > 0], 1, atol=0.02))


def _hash_keys(keys: Sequence[str]) -> Indices:
    """Return a 64-bit hash of each of `keys`, which is valid within this process."""
    return np.fromiter(map(hash, keys), np.int64, len(keys))


class OldIndex:
    """The rows under the old encoder. Row indices omit a file's repeated keys, as `load_vectors` does.

    Args:
        old: The vectors, or their file.
        can_stream: False to load the rows, which pairing them by position requires.
        progress: The callback for each pass over the file.

    Attributes:
        source: The file, or None.
        vectors: The rows, or None if they are streamed.
        space: The identity of the rows, without a transform.
        is_unit: Whether the nonzero rows have length 1.
        first_rows: (rows,) The index of the first row with an equal vector, or -1 for a zero row
            or a repeated key, which no search retrieves.
    """

    def __init__(self, old: object, can_stream: bool, progress: ProgressCallback) -> None:
        self.source, self._progress = as_vector_source(old), progress
        self.is_unit = True
        self._is_first_key: Mask | None = None
        if self.source is not None and can_stream:
            with open_vectors(self.source) as stream:
                can_stream, dimensions = stream.kind != "row numbers" and stream.compose is None, stream.dimensions
        self.vectors = None if self.source and can_stream else load_space(old, "old", progress)
        fingerprint = self._scan_rows()
        if self.vectors is not None:
            self.space = FittedSpace.from_vectors(self.vectors, ())
            return
        if len(self._key_hashes) < len(self.first_rows):
            self._is_first_key = np.isin(np.arange(len(self.first_rows)), self._key_rows)
            log.warning(f"{np.sum(~self._is_first_key):,} rows of the index repeat an earlier key and were left out.")
            fingerprint = self._scan_rows()
        self.space = FittedSpace("old", (), len(self), dimensions, fingerprint, self.source)

    def __len__(self) -> int:
        return len(self.first_rows)

    def _scan_rows(self) -> str:
        """Build the key lookup and `first_rows` in two passes, and return the fingerprint."""
        key_hashes, row_hashes = [_hash_keys([])], [np.zeros(0, np.uint64)]

        def iter_keys() -> Iterator[Sequence[str]]:
            for _, block in self.iter_blocks("reading the keys"):
                key_hashes.append(_hash_keys(block.words))
                yield block.words

        def iter_matrices() -> Iterator[Floats]:
            for _, block in self.iter_blocks("reading the index"):
                matrix = np.ascontiguousarray(block.matrix)
                hashes = np.fromiter(map(xxh3_64_intdigest, matrix), np.uint64, len(matrix))
                row_hashes.append(hashes * matrix.any(axis=1))
                self.is_unit = self.is_unit and has_unit_rows(matrix)
                yield matrix

        fingerprint = compute_fingerprint(iter_keys(), iter_matrices())
        self._key_hashes, self._key_rows = np.unique(np.concatenate(key_hashes), return_index=True)
        if not len(hashes := np.concatenate(row_hashes)):
            raise InputError("The index holds no vectors.")
        hashes[np.setdiff1d(np.arange(len(hashes)), self._key_rows, assume_unique=True)] = 0
        hashes, first_rows, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        self.first_rows: Indices = np.where(hashes == 0, -1, first_rows)[inverse]
        return fingerprint

    @property
    def distinct_rows(self) -> Indices:
        """The indices of the nonzero rows that repeat no earlier vector."""
        return np.flatnonzero(self.first_rows == np.arange(len(self)))

    def iter_blocks(self, task: str) -> Iterator[tuple[int, Block]]:
        """Yield (index of the first row, block) for one pass over the rows, which progress reports call `task`."""
        start = 0
        for block in stream_vectors(self.vectors).blocks if self.vectors is not None else self._read_blocks(task):
            if len(block.words):
                yield start, block
            start += len(block.words)

    def _read_blocks(self, task: str) -> Iterator[Block]:
        """Yield the blocks of the file without the rows whose key is repeated."""
        assert self.source is not None
        with open_vectors(self.source) as stream:
            start = 0
            for block in stream.blocks:
                stop = start + len(block.words)
                if self._is_first_key is not None:
                    is_first = self._is_first_key[start:stop]
                    block = Block(list(compress(block.words, is_first)), block.matrix[is_first])
                yield block
                self._progress(Progress(task, start := stop, stream.expected_rows))

    def find_rows(self, keys: Iterable[str]) -> Indices:
        """Return the row index of each of `keys`, or -1 where the key is absent or its vector is zero."""
        hashes = _hash_keys(list(keys))
        positions = self._key_hashes.searchsorted(hashes).clip(max=len(self._key_hashes) - 1)
        rows = self._key_rows[positions]
        return np.where((self._key_hashes[positions] == hashes) & (self.first_rows[rows] >= 0), rows, -1)

    def read_rows(self, row_indices: Indices) -> tuple[list[str], Floats]:
        """Return the keys and the (len(row_indices), dimensions) vectors at `row_indices`, in that order."""
        keys, matrix = [""] * len(row_indices), np.empty((len(row_indices), self.space.dimensions), np.float32)
        for start, block in self.iter_blocks("reading the sample"):
            positions = np.flatnonzero((row_indices >= start) & (row_indices < start + len(block.words)))
            matrix[positions] = block.matrix[row_indices[positions] - start]
            for position in positions:
                keys[position] = block.words[int(row_indices[position]) - start]
        return keys, matrix
