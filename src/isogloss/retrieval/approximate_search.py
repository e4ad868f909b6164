"""An approximate top-k search for fitting, which needs only most of each row's neighbours. See docs/engine.md."""

import math
from collections.abc import Sequence

import numpy as np

from isogloss.compute import Backend, Neighbours, TopKRequest
from isogloss.compute.cpu_backend import CpuBackend
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices
from isogloss.retrieval.coarse_quantizer import CoarseQuantizer

# The search is exact below these sizes, where it is fast enough or int8 scores are too coarse. Set by hand.
MIN_QUERY_COUNT, MIN_CANDIDATE_COUNT, MIN_DIMENSIONS = 256, 1500, 48
MAX_K = 64  # a larger k would lose too many candidates to lane collisions; see `cell_scan`
ROWS_PER_CELL = 160  # 100 to 250 were equally fast at equal recall on the mapped vectors of de-el and en-it
# A smaller candidate matrix is scanned whole: at 4,000 x 300, probing lowered the overlap of true maps by 5% to 9%.
MIN_PROBED_ELEMENTS = 1_250_000
AUDIT_QUERY_COUNT, AUDIT_K = 192, 3  # the queries that scan every cell, and their neighbours; set by hand
TARGET_RECALL = 0.85  # of those neighbours; 0.95 changed P@1 on the training words of de-el and es-zh by 0.2 at most
QUERY_BLOCK_SIZE = 768  # queries in one parallel task; set by hand


def as_approximate(backend: Backend) -> Backend:
    """Return a backend for the matrices of `backend` whose searches may be approximate. Torch's stay exact."""
    return ApproximateBackend() if isinstance(backend, CpuBackend) else backend


class ApproximateBackend(CpuBackend):
    """A CPU backend whose large searches scan only the k-means cells nearest to each query, with int8 scores.

    The results are the same for any thread count, but depend on the instruction set and on the other queries.
    """

    def search_top_k(
        self, x: Floats, y: Floats, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        searches = [(x, y, request) for request in forward] + [(y, x, request) for request in backward]
        if not all(_is_large(*search) for search in searches):
            return super().search_top_k(x, y, forward, backward)
        return map_parallel(lambda search: _search_inverted_file(*search), searches)


def _is_large(queries: Floats, candidates: Floats, request: TopKRequest) -> bool:
    """Return whether the search is within the limits of the approximate method.

    It needs at least `MIN_QUERY_COUNT` queries, `MIN_CANDIDATE_COUNT` candidates and `MIN_DIMENSIONS` dimensions, and a
    `request.k` of at most `MAX_K`.
    """
    has_rows = len(queries) >= MIN_QUERY_COUNT and len(candidates) >= MIN_CANDIDATE_COUNT
    return has_rows and queries.shape[1] >= MIN_DIMENSIONS and request.k <= MAX_K


def _search_inverted_file(queries: Floats, candidates: Floats, request: TopKRequest) -> Neighbours:
    """Return the approximate result of `request`, or the exact one where the int8 kernel cannot give any.

    If `candidates` has at least `MIN_PROBED_ELEMENTS` values, it is split into cells of about `ROWS_PER_CELL` rows, and
    each of `queries` scans only its nearest cells. Otherwise all candidates form one cell.
    """
    from isogloss.compute.cell_scan import InvertedFile
    from isogloss.compute.int8_tile import get_instruction_set

    exact, k = CpuBackend(), request.k
    offsets = np.zeros(len(candidates), np.float32) if request.offsets is None else request.offsets
    max_norms = (math.sqrt(np.vecdot(rows, rows).max()) for rows in (queries, candidates))
    max_score = math.prod(max_norms) + float(np.abs(offsets).max())
    if not (instruction_set := get_instruction_set()) or not 1e-10 < max_score < 1e10:  # also true for NaN
        return exact.top_k(queries, candidates, k, offsets)
    centres, labels, probe_count = candidates[:1], np.zeros(len(candidates), np.intp), 1
    if has_cells := candidates.size >= MIN_PROBED_ELEMENTS:
        quantizer = CoarseQuantizer(exact, candidates, len(candidates) // ROWS_PER_CELL)
        centres, labels = quantizer.centres, np.asarray(quantizer.assign_cells(candidates))
    index = InvertedFile(candidates, labels, len(centres), offsets, max_score, instruction_set)
    if has_cells:
        sample = queries[np.linspace(0, len(queries) - 1, AUDIT_QUERY_COUNT, dtype=np.int64)]
        nearest = index.search_cells(sample, np.ones((len(sample), len(centres)), np.bool_), AUDIT_K).indices
        probe_count = _choose_probe_count(sample @ centres.T, labels[nearest])

    def search_block(block: slice) -> Neighbours:
        cell_scores = queries[block] @ centres.T
        is_probed = cell_scores >= np.partition(cell_scores, -probe_count, axis=1)[:, -probe_count, None]
        result = index.search_cells(queries[block], is_probed, k)
        if len(short := np.flatnonzero(np.isneginf(result.scores[:, -1]))):
            result.indices[short], result.scores[short] = exact.top_k(queries[block][short], candidates, k, offsets)
        return result

    blocks = map_parallel(search_block, split_range(len(queries), QUERY_BLOCK_SIZE))
    return Neighbours(*map(np.concatenate, zip(*blocks, strict=True)))


def _choose_probe_count(cell_scores: Floats, neighbour_cells: Indices) -> int:
    """Return how many of a query's best cells hold `TARGET_RECALL` of the neighbours of a sample of queries.

    Args:
        cell_scores: (queries, cells) The dot products with the centres.
        neighbour_cells: (queries, AUDIT_K) The cell of each neighbour.
    """
    neighbour_scores = np.take_along_axis(cell_scores, neighbour_cells, axis=1)
    ranks = np.count_nonzero(cell_scores[:, None] > neighbour_scores[..., None], axis=2)
    return 1 + int(np.quantile(ranks, TARGET_RECALL, method="higher"))
