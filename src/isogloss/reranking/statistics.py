"""Statistics of a whole alignment, which tell the networks how reliable the map and each group of features are."""

from typing import NamedTuple

import numpy as np

from isogloss.cache import CacheGetOrCompute, compute_uncached
from isogloss.compute import Backend
from isogloss.core.arrays import Floats, Indices
from isogloss.reranking.spelling import RomanizedWords
from isogloss.retrieval.index import Index

# These constants were set by hand. The default weights depend on them.
SAMPLED_VOCABULARY_SIZE = 20_000  # the most frequent rows of each space, which are sampled and searched
NEIGHBOUR_COUNT = 10  # neighbours whose mean similarity is a row's hubness or density
SAMPLE_SIZE = 1000  # source rows, spaced geometrically by rank, from which the statistics are estimated
MIN_MUTUAL_PAIRS = 20  # with fewer mutual neighbours in that sample, both gates are 0
ORDER_CORRELATION_RANGE = 0.15, 0.4  # the correlations of log ranks between which `order_gate` rises from 0 to 1
SPELLING_EXCESS_RANGE = 0.015, 0.05  # the same for `spelling_gate`, in edit similarity above that of random pairs


class AlignmentStatistics(NamedTuple):
    """Properties of two mapped spaces that need no dictionary.

    Attributes:
        order_gate: How well frequency ranks correspond between the spaces, from 0 to 1.
        spelling_gate: How well spelling corresponds, from 0 to 1.
        mutual_fraction: The fraction of sampled source rows that are their nearest target's nearest source.
        mean_cosine: The mean cosine of those rows with their nearest targets.
        mean_gap: The mean log ratio of a row's distances to its `NEIGHBOUR_COUNT` nearest targets and to the nearest.
        log_dimension_count: Of the shared space.
        log_target_count: Of the target vocabulary.
    """

    order_gate: float
    spelling_gate: float
    mutual_fraction: float
    mean_cosine: float
    mean_gap: float
    log_dimension_count: float
    log_target_count: float

    @classmethod
    def from_indexes(
        cls,
        backend: Backend,
        source: Index,
        target: Index,
        uses_spelling: bool,
        get_or_compute: CacheGetOrCompute = compute_uncached,
    ) -> AlignmentStatistics:
        """Return the statistics of `source` and `target`. `uses_spelling` enables `spelling_gate`, for word keys."""
        values = get_or_compute("statistics", lambda: _estimate_statistics(backend, source, target, uses_spelling))
        return cls(*values.tolist())


def compute_log_ranks(row_indices: Indices, smoothing: int = 1000) -> Floats:
    """Return log(`row_indices` + `smoothing`). Grammar more than meaning orders the first thousand words."""
    return np.log(row_indices + smoothing, dtype=np.float32)


def compute_log_distances(cosines: Floats) -> Floats:
    """Return log(1.02 - `cosines`). Differences of these, unlike those of cosines, are comparable across dimensions."""
    return np.asarray(np.log(1.02 - cosines))


def _estimate_statistics(backend: Backend, source: Index, target: Index, uses_spelling: bool) -> Floats:
    """Return the fields of `AlignmentStatistics` as an array. The gates are measured on mutual nearest neighbours.

    Up to `SAMPLE_SIZE` sources are sampled log-uniformly from the first `SAMPLED_VOCABULARY_SIZE` rows. With fewer than
    `MIN_MUTUAL_PAIRS` mutual pairs, the measurements behind both gates count as 0.
    """
    x, y = source.rows[:SAMPLED_VOCABULARY_SIZE], target.rows[:SAMPLED_VOCABULARY_SIZE]
    rows = np.unique(np.geomspace(100, 100 + min(len(x), len(y)) - 1, SAMPLE_SIZE).astype(np.int64) - 100)
    neighbours, cosines = backend.top_k(x[rows], y, NEIGHBOUR_COUNT)
    is_mutual = backend.top_k(y[neighbours[:, 0]], x, 1).indices[:, 0] == rows
    rows, partners = rows[is_mutual], neighbours[is_mutual, 0]
    correlation = excess_similarity = 0.0
    if len(rows) >= MIN_MUTUAL_PAIRS and source.vocabulary.is_ranked and target.vocabulary.is_ranked:
        correlation = np.corrcoef(compute_log_ranks(rows), compute_log_ranks(partners))[0, 1]
    if len(rows) >= MIN_MUTUAL_PAIRS and uses_spelling:
        words = RomanizedWords.from_rows(source.vocabulary, rows)
        translations = RomanizedWords.from_rows(target.vocabulary, partners)
        similarities = words.compute_similarities(translations)
        baselines = words.compute_similarities(translations[np.roll(np.arange(len(rows)), 7)])
        # Unrelated languages share names and numbers too, so identical words count only if they are the majority.
        is_counted = (similarities < 1) | (np.mean(similarities == 1) > 0.5)
        excess_similarity = np.mean((similarities - baselines)[is_counted])
    gaps = compute_log_distances(cosines.mean(axis=1)) - compute_log_distances(cosines[:, 0])
    gates = (
        np.interp(correlation, ORDER_CORRELATION_RANGE, [0, 1]),
        np.interp(excess_similarity, SPELLING_EXCESS_RANGE, [0, 1]),
    )
    log_sizes = np.log([target.rows.shape[1], len(target.rows)])
    return np.array([*gates, is_mutual.mean(), cosines[:, 0].mean(), gaps.mean(), *log_sizes], np.float32)
