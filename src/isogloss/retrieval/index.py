"""The search index of one mapped space, and its search results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isogloss.compute import DeviceMatrix, Neighbours
from isogloss.compute.threads import split_range
from isogloss.compute.topk_keys import merge_top_k
from isogloss.core.arrays import Floats, Indices
from isogloss.core.keys import Keys
from isogloss.normalize import UNIT
from isogloss.space import Space

SEARCH_BLOCK_ROWS = 8192  # rows that one thread maps at a time, which bounds memory; set by hand


@dataclass(frozen=True)
class Index:
    """The keys of a space and its rows in the shared space. It is immutable, so threads may share it.

    Attributes:
        name: The name of the space.
        vocabulary: One key per row.
        rows: Unit rows of shape (keys, dimensions).
        positions: The index of each row in the raw vectors, from which unusable rows are excluded.
        compose: Returns the mapped row of an out-of-vocabulary word. None unless the model has subwords.
    """

    name: str
    vocabulary: Keys
    rows: DeviceMatrix
    positions: Indices
    compose: Callable[[str], Floats] | None = None

    @classmethod
    def from_space(cls, space: Space, row_count: int) -> Index:
        """Return the index of the first `row_count` rows of the mapped `space`."""
        rows = (space if space.transform[-1:] == UNIT else space.append_steps(UNIT)).get_top_rows(row_count)
        return cls(space.vectors.name, space.vectors.vocabulary, rows, np.arange(len(rows)))

    def make_hits(self, neighbours: Neighbours) -> Hits:
        """Return `neighbours`, a search result over `rows`, with keys and with indices into the raw vectors."""
        keys = np.array(self.vocabulary.select(neighbours.indices.ravel()).listed, object)
        return Hits(keys.reshape(neighbours.indices.shape), self.positions[neighbours.indices], neighbours.scores)


class Hits(NamedTuple):
    """The keys, row indices and scores of each query's best rows, best first. Each has shape (..., k)."""

    keys: NDArray[np.object_]
    rows: Indices
    scores: Floats


def find_nearest_rows(queries: DeviceMatrix, space: Space, k: int, row_count: int | None = None) -> Neighbours:
    """Return the `k` rows of `space` with the largest dot product with each of `queries`.

    Only the first `row_count` rows are searched, or all if it is None. They are mapped block by block, so memory
    does not grow with the mapped matrix.
    """

    def search_block(block: slice) -> Neighbours:
        indices, scores = space.backend.top_k(queries, space.get_rows(np.arange(block.start, block.stop)), k)
        return Neighbours(indices + block.start, scores)

    blocks = split_range(min(row_count or len(space), len(space)), SEARCH_BLOCK_ROWS)
    return merge_top_k(space.backend.map_parallel(search_block, blocks), k)
