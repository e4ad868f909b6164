"""The permutation test of each word's contexts between two periods, and its false discovery rate."""

from typing import NamedTuple

import numpy as np

from isogloss.core.arrays import Floats, Indices

FALSE_DISCOVERY_RATE = 0.05
# No word is marked unless the largest statistic of all is significant at this level. Set by hand.
GLOBAL_SIGNIFICANCE_LEVEL = 0.01
PERMUTATION_COUNT = 399  # with the true assignment, p-values are multiples of 1/400
STATISTIC_BINS = np.linspace(0, 10, 1001)


def draw_assignments(earlier_count: int, later_count: int, seed: tuple[int, ...]) -> Floats:
    """Return (documents, 1 + permutations) indicators of the earlier period: the true ones, then shuffled ones.

    There are `earlier_count` + `later_count` documents, and `PERMUTATION_COUNT` permutations drawn from `seed`.
    """
    assignments = np.zeros((earlier_count + later_count, 1 + PERMUTATION_COUNT), np.float32)
    assignments[:earlier_count] = 1
    assignments[:, 1:] = np.random.default_rng(seed).permuted(assignments[:, 1:], axis=0)
    return assignments


def run_permutations(sums: Floats, counts: Floats, assignments: Floats) -> Floats:
    """Return each word's standardized difference between two periods, as a (words, columns of `assignments`) array.

    The statistic is the between-period sum of squares. It is a quadratic form in the assignment, so a
    permutation needs only each word's (documents, documents) Gram matrix.

    Args:
        sums: (words, documents, dimensions). The sum of each word's context vectors in each document.
        counts: (words, documents). The number of those occurrences.
        assignments: From `draw_assignments`.
    """
    totals = counts.sum(axis=1, keepdims=True)
    residuals = sums - counts[:, :, None] * (sums.sum(axis=1) / totals)[:, None]
    grams = residuals @ residuals.mT
    products = (grams.reshape(-1, len(assignments)) @ assignments).reshape(len(sums), *assignments.shape)
    earlier_counts = counts @ assignments
    scales = totals / np.maximum(earlier_counts * (totals - earlier_counts), 1)
    sums_of_squares = np.einsum("wdp,dp->wp", products, assignments).clip(0) * scales
    roots = np.cbrt(sums_of_squares)  # nearly normal for a weighted sum of chi-squares (Wilson and Hilferty, 1931)
    return np.asarray((roots - roots.mean(axis=1, keepdims=True)) / roots.std(axis=1, keepdims=True).clip(1e-3))


class NullDistribution(NamedTuple):
    """The statistics of the shuffled assignments, pooled over words.

    Attributes:
        histogram: Their count from each of `STATISTIC_BINS` up to the next. Negative ones are in the first.
        maxima: (permutations,). The largest in each permutation.
    """

    histogram: Indices
    maxima: Floats

    @classmethod
    def from_statistics(cls, statistics: Floats) -> NullDistribution:
        """Summarize the `statistics` from `run_permutations`."""
        histogram = np.bincount(_find_bins(statistics[:, 1:]).ravel(), minlength=len(STATISTIC_BINS))
        return cls(histogram, statistics[:, 1:].max(axis=0))

    def merge_with(self, other: NullDistribution) -> NullDistribution:
        """Return the distribution over the words of both."""
        return NullDistribution(self.histogram + other.histogram, np.maximum(self.maxima, other.maxima))

    def compute_q_values(self, observed: Floats) -> Floats:
        """Return the lowest false discovery rate at which each of the `observed` statistics is significant.

        This is the procedure of Benjamini and Hochberg (1995) on the pooled null. All q-values are raised to the
        scaled p-value of the largest statistic, which is exact however the words depend on each other.

        That p-value is scaled by `FALSE_DISCOVERY_RATE` / `GLOBAL_SIGNIFICANCE_LEVEL`.
        """
        bins = _find_bins(observed)
        false_counts = (1 + np.cumsum(self.histogram[::-1])[::-1]) / (1 + PERMUTATION_COUNT)
        discovery_counts = np.cumsum(np.bincount(bins, minlength=len(STATISTIC_BINS))[::-1])[::-1]
        q_values = np.minimum.accumulate(false_counts / np.maximum(discovery_counts, 1))
        global_p_value = (1 + np.count_nonzero(self.maxima >= observed.max())) / (1 + PERMUTATION_COUNT)
        lower_bound = global_p_value * FALSE_DISCOVERY_RATE / GLOBAL_SIGNIFICANCE_LEVEL
        return np.asarray(np.maximum(q_values[bins], lower_bound).clip(max=1))


EMPTY_NULL = NullDistribution(np.zeros(len(STATISTIC_BINS), np.int64), np.full(PERMUTATION_COUNT, -np.inf))


def _find_bins(statistics: Floats) -> Indices:
    """Return the index in `STATISTIC_BINS` of the bin of each of `statistics`, clipped to the first and last bins."""
    return np.asarray((statistics / STATISTIC_BINS[1]).clip(0, len(STATISTIC_BINS) - 1), np.int64)
