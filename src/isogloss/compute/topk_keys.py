"""Sorting of candidates by descending score, and then by ascending index.

A key is an int64 with the order-preserving bits of the score in its high half and `MAX_INDEX - index` in its low
half. Keys are totally ordered, so the top k do not depend on the order in which candidates are visited.
"""

import numpy as np

from isogloss.compute.backend import Neighbours
from isogloss.core.arrays import Floats, Indices

MAX_INDEX = 0x7FFFFFFF
EMPTY_KEY = -0x7F800001 << 32  # the key of an empty heap slot, with a score of -inf
UNUSED_KEY = (1 << 63) - 1  # fills the slots of a heap beyond its query's depth; no candidate replaces it


def _flip_negative_bits(bits: Indices) -> Indices:
    """Map float32 bit patterns to integers that sort as the floats do. The mapping is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def unpack_keys(keys: Indices) -> Neighbours:
    """Sort each row of `keys` (queries, k) in place, and return their indices and scores, highest first."""
    keys.sort(axis=1)
    halves = keys.view(np.int32)
    return Neighbours(MAX_INDEX - halves[:, -2::-2], _flip_negative_bits(halves[:, ::-2].copy()).view(np.float32))


def sort_candidates(indices: Indices, scores: Floats) -> Neighbours:
    """Return `indices` and `scores`, both (queries, k), with each row sorted by descending score."""
    halves = np.empty((*scores.shape, 2), np.int32)
    np.subtract(MAX_INDEX, indices, out=halves[..., 0], casting="unsafe")
    halves[..., 1] = _flip_negative_bits(
        np.add(scores, 0, dtype=np.float32).view(np.int32)
    )  # adding zero turns -0 into 0
    return unpack_keys(halves.view(np.int64)[..., 0])


def select_top_k(scores: Floats, k: int, index_offset: int = 0) -> Neighbours:
    """Return the `k` highest columns of each row of `scores`, with `index_offset` added to the column indices."""
    k = min(k, scores.shape[1])
    kth_score = np.partition(scores, -k, axis=1)[:, -k, None]
    is_selected = scores >= kth_score
    if np.count_nonzero(is_selected) != k * len(scores):
        if np.isnan(scores).any():
            raise FloatingPointError("a similarity score is NaN")
        is_tied = scores == kth_score
        is_selected &= ~is_tied | (is_tied.cumsum(axis=1) <= k - (scores > kth_score).sum(axis=1, keepdims=True))
    flat_indices = np.flatnonzero(is_selected).reshape(len(scores), k)
    return sort_candidates(flat_indices % scores.shape[1] + index_offset, scores.ravel()[flat_indices])


def merge_top_k(parts: list[Neighbours], k: int) -> Neighbours:
    """Return the top `k` of `parts`, which are results for the same queries over disjoint candidates."""
    indices, scores = sort_candidates(*map(np.hstack, zip(*parts, strict=True)))
    return Neighbours(indices[:, :k], scores[:, :k])
