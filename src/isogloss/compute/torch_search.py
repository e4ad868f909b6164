"""Exact top-k search in torch. The product is computed once, in tiles, and each tile serves both directions.

No operation has a data-dependent shape, so a search never waits for the device.
"""

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor

from isogloss.compute.backend import Neighbours

MAX_TILE_SIZE = 1 << 15  # rows or columns; set by hand

type TileResult = tuple[Tensor, Tensor]
"""The int32 indices and the scores, as in `Neighbours`."""


class TileSearch(NamedTuple):
    """A `TopKRequest` on the device. Its queries are the rows of `y` if `is_backward`, and otherwise those of `x`."""

    k: int
    offsets: Tensor
    depths: Tensor | None
    is_backward: bool

    def orient_pair[Item](self, x_item: Item, y_item: Item) -> tuple[Item, Item]:
        """Return the two arguments in the order (that of the queries, that of the candidates)."""
        return (y_item, x_item) if self.is_backward else (x_item, y_item)

    def restrict_to_tile(self, rows: slice, columns: slice) -> TileSearch:
        """Return this search for the tile `x[rows] @ y[columns].T`."""
        queries, candidates = self.orient_pair(rows, columns)
        offsets, depths = self.offsets[candidates], None if self.depths is None else self.depths[queries]
        return TileSearch(min(self.k, len(offsets)), offsets, depths, self.is_backward)


def search_tiles(x: Tensor, y: Tensor, searches: Sequence[TileSearch], max_elements: int) -> list[Neighbours]:
    """Return the device result of each of `searches` over `x @ y.T`, from tiles of at most `max_elements` scores."""
    if not (len(x) and len(y) and searches):
        shapes = [(n, min(search.k, m)) for search in searches for n, m in [search.orient_pair(len(x), len(y))]]
        return [Neighbours(x.new_zeros(shape, dtype=torch.int32), x.new_zeros(shape)) for shape in shapes]  # type: ignore[arg-type]
    column_count = min(len(y), MAX_TILE_SIZE, max(math.isqrt(2 * max_elements), max_elements // len(x)))
    row_blocks = _split_evenly(len(x), min(MAX_TILE_SIZE, max_elements // column_count))
    results: list[dict[int, TileResult]] = [{} for _ in searches]  # by the first query of a block
    for rows, columns in product(row_blocks, _split_evenly(len(y), column_count)):
        tile_searches = [search.restrict_to_tile(rows, columns) for search in searches]
        tile_results = search_tile(x[rows].contiguous(), y[columns].contiguous(), tile_searches)
        for search, blocks, (indices, scores) in zip(searches, results, tile_results, strict=True):
            queries, candidates = search.orient_pair(rows, columns)
            if candidates.start:
                earlier_indices, earlier_scores = blocks[queries.start]
                indices = torch.cat([earlier_indices, indices + candidates.start], dim=1)
                scores, positions = _sort_top_k(torch.cat([earlier_scores, scores], dim=1), search.k)
                indices = indices.gather(1, positions)
            blocks[queries.start] = indices, scores
    return [Neighbours(*map(torch.cat, zip(*blocks.values(), strict=True))) for blocks in results]  # type: ignore[arg-type]


def _split_evenly(length: int, max_size: int) -> list[slice]:
    """Return the minimum number of near-equal slices of at most `max_size` that partition `range(length)`."""
    count = -(-length // max_size)
    return [slice(start, stop) for start, stop in pairwise(i * length // count for i in range(count + 1))]


def search_tile(x: Tensor, y: Tensor, searches: Sequence[TileSearch]) -> list[TileResult]:
    """Return the result of each of `searches` over the float32 product `x @ y.T`. No `k` exceeds its candidates."""
    scores = x @ y.T
    return [
        _select_top_k((scores.T if search.is_backward else scores) - search.offsets, search.k) for search in searches
    ]


def _select_top_k(scores: Tensor, k: int) -> TileResult:
    """Return the top `k` of each row of `scores`. They are in the `k` groups of columns with the highest maxima."""
    group_size = math.isqrt(scores.shape[1] // k)
    padded = torch.nn.functional.pad(scores, (0, -scores.shape[1] % group_size), value=-math.inf)
    groups = _sort_top_k(torch.unflatten(padded, 1, (-1, group_size)).amax(dim=2), k)[1].sort().values
    members = (groups[:, :, None] * group_size + torch.arange(group_size, device=scores.device)).flatten(1)
    top_scores, positions = _sort_top_k(padded.gather(1, members), k)
    return members.gather(1, positions).int(), top_scores


def _sort_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` highest scores of each row and their positions. Unlike in `torch.topk`, ties keep their order."""
    values, positions = scores.sort(descending=True, stable=True)
    return values[:, :k].contiguous(), positions[:, :k]
