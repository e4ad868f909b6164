"""Cached top-k candidates on the host, which replace the full matrix product while the map changes slowly."""

from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, Neighbours
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices, as_read_only
from isogloss.matching.rescore_kernel import Int16Rows, RescoreScratch, quantize_to_int16, rescore_candidates

# All set by hand.
PROBE_COUNT = 8  # the candidates on which score drift is measured
AUDIT_STRIDE = 128  # one query in this many is compared with an exact search
SCORE_TOLERANCE = 3e-5  # the allowance for rounding when scores are compared
STALE_MARGIN_FRACTION = 0.5  # of the rescoring margin: a list that ends within it is stale
BLOCK_ROW_COUNT = 1024  # rows in one parallel task


class SearchSide(NamedTuple):
    """One side's rows in one iteration, as queries and as candidates.

    Attributes:
        rows: (n, d) The rows, prepared for repeated searches.
        quantized: Their int16 copy.
        probe_similarities: (n, PROBE_COUNT) Their dot products with the other side's probes.
    """

    rows: Floats
    quantized: Int16Rows
    probe_similarities: Floats

    @classmethod
    def from_rows(cls, backend: Backend, rows: Floats, others: Floats, previous: SearchSide | None) -> SearchSide:
        """Return the side of `rows`, with probes from `others`. The storage of the `previous` iteration is reused."""
        is_unchanged = previous is not None and previous.rows.__array_interface__ == rows.__array_interface__
        quantized = previous.quantized if previous else Int16Rows.allocate_rows(*rows.shape)
        probes, similarities = others[get_probe_indices(len(others))].T, np.empty((len(rows), PROBE_COUNT), np.float32)

        def prepare_block(block: slice) -> None:
            if not is_unchanged:
                quantize_to_int16(as_read_only(rows[block]), quantized.codes[block], quantized.scales[block])
            np.matmul(rows[block], probes, out=similarities[block])

        map_parallel(prepare_block, split_range(len(rows), BLOCK_ROW_COUNT))
        return cls(previous.rows if previous and is_unchanged else backend.prepare_index(rows), quantized, similarities)

    def score_probes(self, offsets: Floats, queries: Indices | slice = slice(None)) -> Floats:
        """Return the similarities of `queries` to the probes, minus the probes' entries in `offsets` (candidates,)."""
        return np.asarray(self.probe_similarities[queries] - offsets[get_probe_indices(len(offsets))])


def get_probe_indices(candidate_count: int) -> Indices:
    """Return `PROBE_COUNT` evenly spaced indices below `candidate_count`."""
    return np.arange(PROBE_COUNT) * candidate_count // PROBE_COUNT


class SearchOperands(NamedTuple):
    """The two sides of one direction's search."""

    queries: SearchSide
    candidates: SearchSide


class CandidateCache:
    """Each query's top candidates at its last exact search, with a test of whether they are still valid.

    The score of a pair is `queries[i] @ candidates[j] - offsets[j]`. A candidate is assumed to have gained at most
    `drift_factor` times the query's drift since that search, so only the start of a list is rescored. The drift is
    estimated on the first entries and on fixed probes, since the entries of one list can be highly correlated.
    `neighbours` is the result of the initial exact search.

    Attributes:
        cached: The candidates and their scores at each query's last exact search, of shape (n, depth).
        current: The candidates and their latest scores, of shape (n, depth).
        counts: The number of leading entries of `current` that are up to date, of shape (n,).
        depth: The number of candidates per query.
    """

    def __init__(
        self, backend: Backend, operands: SearchOperands, offsets: Floats, neighbours: Neighbours, drift_factor: float
    ) -> None:
        self._backend, self._audit_count = backend, 0
        self._drift_factors = float(drift_factor), STALE_MARGIN_FRACTION * drift_factor
        self._probe_scores = operands.queries.score_probes(offsets)
        self.cached, self.current = (Neighbours(neighbours[0].copy(), neighbours[1].copy()) for _ in range(2))
        self.depth = int(neighbours.indices.shape[1])
        self.counts = np.full(len(neighbours.indices), self.depth)

    def rescore_queries(
        self, operands: SearchOperands, offsets: Floats, ranks: Indices | int, known: CandidateCache | None = None
    ) -> Indices:
        """Update `current` down to each query's 0-based rank in `ranks`, and return the indices of stale queries.

        `known` is an up-to-date cache with zero offsets, whose similarities are reused.
        """
        change = operands.queries.score_probes(offsets) - self._probe_scores
        variances = np.einsum("ij,ij->i", change, change) / PROBE_COUNT
        ranks, is_stale = np.minimum(np.full(len(change), ranks), self.depth - 1), np.empty(len(change), np.uint8)
        x, y = (side.quantized for side in operands)
        lists = self.cached, self.current, self.counts, is_stale
        reused = (known or self).current, known.counts if known else np.zeros_like(self.counts)

        def rescore_block(block: slice) -> None:
            span, scratch = (block.start, block.stop), RescoreScratch.create_empty(len(offsets), self.depth)
            rescore_candidates(x, y, offsets, span, ranks, variances, self._drift_factors, *lists, *reused, scratch)

        map_parallel(rescore_block, split_range(len(change), 2 * BLOCK_ROW_COUNT))
        return np.flatnonzero(is_stale & (self.depth < len(offsets)))

    def refresh_queries(self, operands: SearchOperands, offsets: Floats, queries: Indices) -> None:
        """Replace the candidates of the stale queries at the indices `queries` by the result of an exact search."""
        if not len(queries):
            return
        thresholds = self.current.scores[queries, -1] - SCORE_TOLERANCE
        rows, candidates = operands.queries.rows[queries], operands.candidates.rows
        exact = self._backend.top_k(rows, candidates, self.depth, offsets, thresholds)
        self.current.indices[queries], self.current.scores[queries] = exact
        self.cached.indices[queries], self.cached.scores[queries] = exact
        self._probe_scores[queries] = operands.queries.score_probes(offsets, queries)

    def estimate_error_rate(self, operands: SearchOperands, k: int) -> float:
        """Return the fraction of sampled queries whose top `k` similarities, without offsets, are wrong.

        The sample changes on each call. It detects a compact cluster that moves onto another, which probes miss.

        It is every `AUDIT_STRIDE`-th query, and a similarity is wrong if it is too low by over `SCORE_TOLERANCE`.
        """
        self._audit_count += 1
        queries, candidates = (side.rows for side in operands)
        sample = np.arange(self._audit_count % min(AUDIT_STRIDE, len(queries)), len(queries), AUDIT_STRIDE)
        scores = self.current.scores[sample, :k]
        exact = self._backend.top_k(queries[sample], candidates, k, None, scores[:, -1] - SCORE_TOLERANCE)
        return float(np.mean((exact.scores - scores).max(axis=1) > SCORE_TOLERANCE))
