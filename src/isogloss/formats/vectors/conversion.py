"""Converting Python objects that hold vectors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors, as_numbers
from isogloss.formats.vectors.reader import collect_vectors


def as_vectors(space: Any, name: str) -> Vectors:
    """Return `space` as `Vectors`, called `name` if it has none. It may be KeyedVectors, a frame, dict or matrix."""
    if isinstance(space, Vectors):
        return space if space.is_named else space.renamed(name)
    if hasattr(space, "index_to_key") and hasattr(space, "vectors"):
        compose = space.get_vector if getattr(space, "bucket", 0) else None
        return Vectors(space.index_to_key, space.vectors, name, compose=compose)
    if isinstance(space, Mapping):
        return Vectors(list(space), [as_numbers(row, name) for row in space.values()], name)
    if hasattr(space, "__arrow_c_stream__") and hasattr(space, "columns"):
        from isogloss.formats.tables.record_batches import read_frame_batches
        from isogloss.formats.vectors.table_reader import stream_table

        return collect_vectors(stream_table(read_frame_batches(space, name), VectorSource(Path(name))), name).renamed(
            name
        )
    if isinstance(space, str) or not hasattr(space, "__len__") or (matrix := as_numbers(space, name)).ndim != 2:
        raise InputError(f"{name}: expected Vectors, a data frame, a dict or a matrix, not {type(space).__name__}.")
    return Vectors(RowNumbers(range(len(matrix))), matrix, name)
