"""The block stream through which every vector format is read and written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats
from isogloss.core.keys import KeyKind
from isogloss.core.vectors import Vectors
from isogloss.formats.files.inputs import BLOCK_BYTES
from isogloss.formats.tables.dialects import Dialect
from isogloss.normalize import Transform, apply_transform, compute_output_dimensions

TRAIN_ADVICE = "To make vectors from plain text, run `isogloss train`."


class Block(NamedTuple):
    """Consecutive rows of a stream.

    Attributes:
        words: The key of each row.
        matrix: (rows, dimensions).
        batch: For a table, the Arrow record batch as it was parsed. Delimited text gives strings. JSON gives a
            `pa.json_()` column with the exact text of each top-level value, which is null where the field is absent.
        is_null: For a table, (rows,), True where the vector is null or empty. Such a row of `matrix` is zero.
    """

    words: Sequence[str]
    matrix: Floats
    batch: Any = None
    is_null: NDArray[np.bool_] | None = None


class Columns(NamedTuple):
    """Where the batches of a table hold its vectors and keys.

    Attributes:
        vector: The index of the one column of vectors, or of the column of each dimension in order.
        key: The index of the column that holds the keys, if any.
        nested_path: The way from the column to the vectors: a name for a struct or object, and 0 for a list.
        vector_name: The value of `column` that selects these vectors.
        key_name: The value of `key` that selects these keys.
        dialect: That of delimited text.
        example: The first vector's text, or its first column's, which shows the brackets, separator and decimal mark.
    """

    vector: list[int]
    key: int | None
    nested_path: tuple[str | int, ...] = ()
    vector_name: str = ""
    key_name: str | None = None
    dialect: Dialect | None = None
    example: str = ""


@dataclass(frozen=True)
class VectorStream:
    """Vectors that are being read from a file or written to one.

    Attributes:
        dimensions: The length of one vector.
        expected_rows: The row count that the file declares, if any. It may be slightly wrong.
        blocks: Can be consumed once.
        kind: The kind of the keys, if the format determines it.
        compose: Returns the vector of an unlisted word, for models with subwords.
        columns: The selected columns, if the file is a table.
        mapped: The keys and the whole matrix, if the file can be memory-mapped.
        faiss_metric: The metric type, if the file is a faiss index.
    """

    dimensions: int
    expected_rows: int | None
    blocks: Iterator[Block]
    kind: KeyKind | None = None
    compose: Callable[[str], Floats] | None = None
    columns: Columns | None = None
    mapped: tuple[Sequence[str], NDArray[Any]] | None = None
    faiss_metric: int | None = None

    def apply_transform(self, transform: Transform) -> VectorStream:
        """Return the stream of the rows mapped by `transform`."""
        blocks = (block._replace(matrix=apply_transform(transform, block.matrix)) for block in self.blocks)
        dimensions = compute_output_dimensions(transform, self.dimensions)
        return replace(self, dimensions=dimensions, blocks=blocks, compose=None, mapped=None)


def compute_block_rows(dimensions: int) -> int:
    """Return the number of float32 rows of length `dimensions` that fill one block."""
    return max(1, BLOCK_BYTES // (4 * dimensions))


def stream_vectors(vectors: Vectors) -> VectorStream:
    """Return a stream of the in-memory `vectors`."""
    parts = split_range(len(vectors), compute_block_rows(vectors.dimensions))
    blocks = (Block(vectors.vocabulary[part], vectors.rows[part]) for part in parts)
    return VectorStream(vectors.dimensions, len(vectors), blocks, vectors.vocabulary.kind, vectors.compose)
