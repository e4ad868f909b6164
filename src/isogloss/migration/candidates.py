"""Searching the whole index for a pool of candidates, within which every strategy's ranking is then computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, Neighbours
from isogloss.compute.threads import split_range
from isogloss.compute.topk_keys import merge_top_k
from isogloss.core.arrays import Floats, Indices, Mask, normalize_rows
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.old_index import OldIndex

# The candidates for each query, by the search that contributes them. Set by hand.
MAPPED_POOL_SIZE, FUSED_POOL_SIZE, OLD_POOL_SIZE = 300, 150, 50
MIN_SEARCH_ROWS = 16_384  # blocks are concatenated to this size, since each search ends in a merge; set by hand
GATHER_BATCH_SIZE = 1024  # pairs scored at a time, so that their rows stay in the CPU cache; set by hand


class Channels(NamedTuple):
    """One array for each way of scoring an index row. Queries are scaled so that scores have a variance of about 1.

    Attributes:
        old: The old query against the old row. The other channels score the row in the shared space.
        mapped: The new query, mapped.
        plain: The old query in the shared space.
        whitened: The old query in the shared space, centred and partially whitened.
    """

    old: Floats
    mapped: Floats
    plain: Floats
    whitened: Floats

    @property
    def fused(self) -> Floats:
        """The default fusion."""
        return np.asarray((self.mapped + self.whitened) / 2)


@dataclass(frozen=True)
class CandidatePool:
    """The candidates of each query, in ascending order of row index. All arrays have shape (queries, pool size).

    Attributes:
        rows: The index rows, padded with -1.
        first_rows: For each, the first row of the index with an equal vector, or -1.
        scores: Their scores, which are -inf for the padding.
        is_extra: True for a row that no search of the index retrieved.
    """

    rows: Indices
    first_rows: Indices
    scores: Channels
    is_extra: Mask


def _search_index(backend: Backend, index: OldIndex, maps: EncoderMaps, queries: Channels) -> Indices:
    """Return the (queries, candidates) best rows of `index` for the old, the mapped and the fused `queries`."""
    searches = (queries.old, OLD_POOL_SIZE), (queries.mapped, MAPPED_POOL_SIZE), (queries.fused, FUSED_POOL_SIZE)
    results: list[list[Neighbours]] = [[] for _ in searches]
    pending: list[Floats] = []
    for start, block in index.iter_blocks("searching the index"):
        pending.append(block.matrix)
        stop = start + len(block.matrix)
        if sum(map(len, pending)) < MIN_SEARCH_ROWS and stop < len(index):
            continue
        matrix, pending = np.concatenate(pending), []
        rows = np.arange(stop - len(matrix), stop)
        if not (is_nonzero := index.first_rows[rows] >= 0).any():
            continue
        rows, matrix = rows[is_nonzero], matrix[is_nonzero]
        old, shared = backend.to_device(normalize_rows(matrix)), backend.to_device(maps.map_index(matrix))
        for result, (vectors, k), candidates in zip(results, searches, (old, shared, shared), strict=True):
            neighbours = backend.top_k(backend.to_device(vectors), candidates, k)
            result[:] = [merge_top_k([*result, Neighbours(rows[neighbours.indices], neighbours.scores)], k)]
    return np.hstack([result[0].indices for result in results])


def _score_candidates(index: OldIndex, maps: EncoderMaps, queries: Channels, rows: Indices) -> Channels:
    """Return the scores of the index `rows` (queries, pool size) in each channel, from one pass over `index`."""
    scores = np.full((len(queries), rows.size), -np.inf, np.float32)
    order = np.argsort(rows, axis=None)
    sorted_rows, shared_queries = rows.ravel()[order], np.stack(queries[1:], axis=1)
    for start, block in index.iter_blocks("scoring candidates"):
        entries = order[slice(*sorted_rows.searchsorted([start, start + len(block.matrix)]))]
        entries = np.sort(entries)
        needed, inverse = np.unique(rows.ravel()[entries] - start, return_inverse=True)
        old, shared = normalize_rows(block.matrix[needed]), maps.map_index(block.matrix[needed])
        for batch in split_range(len(entries), GATHER_BATCH_SIZE):
            query_indices = entries[batch] // rows.shape[1]
            scores[0, entries[batch]] = np.vecdot(queries.old[query_indices], old[inverse[batch]])
            scores[1:, entries[batch]] = np.vecdot(shared_queries[query_indices], shared[inverse[batch], None]).T
    return Channels(*scores.reshape(len(queries), *rows.shape))


def build_candidate_pool(
    backend: Backend,
    index: OldIndex,
    maps: EncoderMaps,
    queries: Channels,
    extra_rows: Sequence[Sequence[int]],
    source_rows: Indices | None,
) -> CandidatePool:
    """Return the pool of each of `queries`, from two passes over `index`.

    Args:
        backend: Runs the searches.
        index: The rows to search.
        maps: Takes them to the shared space.
        queries: (queries, dimensions) for each channel.
        extra_rows: For each query, rows to include even if no search retrieves them.
        source_rows: (queries,) If the queries are index rows, their first row indices. A row is not its own candidate.
    """
    retrieved = _search_index(backend, index, maps, queries)
    members = [np.union1d(*pair) for pair in zip(retrieved, extra_rows, strict=True)]
    if source_rows is not None:
        members = [rows[index.first_rows[rows] != source] for rows, source in zip(members, source_rows, strict=True)]
    rows = np.full((len(members), max(map(len, members))), -1)
    is_extra = np.zeros(rows.shape, np.bool_)
    for query, member_rows in enumerate(members):
        rows[query, : len(member_rows)] = member_rows
        is_extra[query, : len(member_rows)] = ~np.isin(member_rows, retrieved[query])
    first_rows = np.where(rows < 0, -1, index.first_rows[rows])
    return CandidatePool(rows, first_rows, _score_candidates(index, maps, queries, rows), is_extra)
