"""Accuracy of word translation against a gold dictionary."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import DeviceMatrix
from isogloss.core.arrays import Indices
from isogloss.core.pairs import Pairs
from isogloss.retrieval.hubness import Csls
from isogloss.retrieval.index import find_nearest_rows
from isogloss.retrieval.rules import Ranker
from isogloss.space import Space

MAX_RANK = 10  # the deepest rank that `Scores` reports
CSLS_CANDIDATE_COUNT = 10  # nearest targets per query that `compute_csls_precision` ranks; set by hand
# Source rows from which hubness is estimated. Using all of 200,000 would change P@1 by under one point.
MAX_HUBNESS_SOURCES = 20_000


@dataclass(frozen=True)
class Scores:
    """Translation accuracy, as fractions of source words. A word is correct if any gold translation is retrieved.

    Attributes:
        coverage: `covered_words / source_words`.
        p_at_1: The fraction of covered words whose first translation is correct.
        p_at_5: The fraction of covered words with a correct translation among the first 5.
        p_at_10: The same among the first 10.
        mrr_at_10: The mean reciprocal rank over covered words, in which a rank beyond 10 contributes 0.
        p_at_1_all_words: P@1 over all source words, with each uncovered word counted as incorrect.
        covered_words: The number of source words with a pair of which both words have vectors.
        source_words: The number of distinct source words in the dictionary.
    """

    coverage: float
    p_at_1: float
    p_at_5: float
    p_at_10: float
    mrr_at_10: float
    p_at_1_all_words: float
    covered_words: int
    source_words: int

    @classmethod
    def of(cls, ranks: Indices, source_words: int) -> Scores:
        """Return the scores for `ranks`, 1-based and 0 for a miss, of the covered words out of `source_words`."""
        p_at_1, p_at_5, p_at_10 = (float(np.mean((ranks > 0) & (ranks <= k))) for k in (1, 5, 10))
        mrr, coverage = float(np.sum(1 / ranks[ranks > 0]) / len(ranks)), len(ranks) / source_words
        return cls(coverage, p_at_1, p_at_5, p_at_10, mrr, p_at_1 * coverage, len(ranks), source_words)


def find_gold_ranks(gold: Pairs, source_indices: Indices, retrieved: Indices) -> Indices:
    """Return the 1-based rank of each query's first gold target, or 0 if none was retrieved.

    Args:
        gold: The gold (source row, target row) pairs.
        source_indices: The source row of each query, of shape (queries,).
        retrieved: Target rows, best first, of shape (queries, k).
    """
    is_gold = gold.holds(source_indices, retrieved)
    return np.where(is_gold.any(axis=1), is_gold.argmax(axis=1) + 1, 0)


def compute_gold_ranks(
    ranker: Ranker, sources: DeviceMatrix, gold: Pairs, depth: int = MAX_RANK
) -> tuple[Indices, Indices, Indices]:
    """Retrieve `depth` targets with `ranker` for each row of `sources` that has a pair in `gold`.

    Returns:
        Three arrays with one element per distinct source row of `gold`: its row index, in ascending order; the
        1-based rank of its best gold target, or 0 beyond `depth`; and the index of its top target.
    """
    source_indices, query_indices = np.unique(gold.source, return_inverse=True)
    retrieved = ranker.top_k(sources[source_indices], depth, Pairs(query_indices, gold.target)).indices
    return source_indices, find_gold_ranks(gold, source_indices, retrieved), retrieved[:, 0]


def compute_csls_precision(source: Space, target: Space, gold: Pairs, words: int | None = 20_000) -> float:
    """Return an approximate CSLS P@1 on `gold`, in [0, 1], without holding all target rows in memory.

    Only the gold targets and the queries' `CSLS_CANDIDATE_COUNT` nearest targets by cosine are ranked.

    Args:
        source: The mapped source space, with unit rows.
        target: The mapped target space, with unit rows.
        gold: The gold (source row, target row) pairs.
        words: The number of leading rows in which targets are searched and from which hubness is estimated.
            None means all target rows and `MAX_HUBNESS_SOURCES` source rows.
    """
    source_indices = np.union1d(np.arange(min(words or MAX_HUBNESS_SOURCES, len(source))), gold.source)
    sources = source.get_rows(source_indices)
    queries = sources[np.searchsorted(source_indices, np.unique(gold.source))]
    target_indices = np.union1d(find_nearest_rows(queries, target, CSLS_CANDIDATE_COUNT, words).indices, gold.target)
    local_gold = Pairs(np.searchsorted(source_indices, gold.source), np.searchsorted(target_indices, gold.target))
    ranker = Csls(source.backend, sources, target.get_rows(target_indices))
    return float(np.mean(compute_gold_ranks(ranker, sources, local_gold, depth=1)[1]))
