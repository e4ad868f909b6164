"""Semantic shift between periods that are given as vectors: rotate one onto another and compare each word."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats, Indices
from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.core.vectors import Vectors
from isogloss.maps import compute_polar_factor
from isogloss.normalize import apply_transform, fit_flattening
from isogloss.pipeline.inputs import MIN_ROW_COUNT, check_spaces
from isogloss.semantic_shift.periods import Changes, Comparisons, Periods

# All set by hand.
ROTATION_ITERATIONS = 3
ANCHOR_FRACTION = 0.9  # of the shared words: those with the lowest scores fit the rotation
BAND_SIZE = 400  # words in a frequency band
DENSITY_K = 10  # neighbours whose mean cosine is a word's density
REFERENCE_VOCABULARY_SIZE = 20_000  # words among which those neighbours are searched
FAMILY_WISE_ERROR_RATE = 0.05
TAIL_FRACTIONS = 0.1, 0.02  # the two upper quantiles of the scores that determine the tail of the noise


class VectorPeriods(Periods):
    """Periods with one vector space each.

    Args:
        spaces: The vectors of each period, in any form that `align` accepts.
        max_words: The number of most frequent shared words to compare, or 0 for all.
        follow: Words to compare regardless of `max_words`.
        backend: Computes the products.
    """

    def __init__(self, spaces: Sequence[object], max_words: int, follow: Sequence[str], backend: Backend) -> None:
        periods = [vectors.usable() for vectors in check_spaces(spaces).values()]
        if bare := [period.name for period in periods if isinstance(period.vocabulary, RowNumbers)]:
            raise InputError(f"{bare[0]} is a matrix without words, so its rows cannot be matched across periods.")
        self.backend, self.names = backend, [period.name for period in periods]
        self.followed_words = [_find_spelling(word, periods) for word in follow]
        shared = [w for w, count in Counter(w for period in periods for w in period.words).items() if count > 1]
        rows = np.array([[period.vocabulary.exact.get(word, -1) for word in shared] for period in periods], np.int64)
        is_ranked = np.array([period.vocabulary.is_ranked for period in periods])
        # A vector is as noisy as its word is rare, so the period in which it is rarest determines a word's rank.
        # Words of unknown rank come last, in random order, and a limit by frequency cannot apply to them.
        ranks = rows[is_ranked].max(axis=0, initial=-1)
        order = np.lexsort((np.random.default_rng(0).random(len(shared)), ranks, ranks < 0))
        is_followed = np.array([shared[index] in self.followed_words for index in order.tolist()], np.bool_)
        order = order[(np.arange(len(order)) < (max_words or len(order))) | (ranks[order] < 0) | is_followed]
        self.words, self.is_present = [shared[index] for index in order.tolist()], rows[:, order] >= 0
        for since, until in pairwise(range(len(periods))):
            self._find_shared_words(since, until)
        self._rows = []
        for period, row_indices in zip(periods, rows[:, order], strict=True):
            matrix = period.rows[row_indices[row_indices >= 0]]
            transform = fit_flattening(matrix[:REFERENCE_VOCABULARY_SIZE], directions=3)
            self._rows.append(backend.to_device(apply_transform(transform, matrix)))
        self._distances: dict[tuple[int, int], Floats] = {}

    def get_rows(self, period: int, words: Indices) -> DeviceMatrix:
        return self._rows[period][np.cumsum(self.is_present[period])[words] - 1]

    def measure_changes(self, comparisons: Comparisons) -> Changes:
        self._densities = self._compute_densities()
        scores, distances = np.zeros((2, len(comparisons.words)))
        is_outlier = np.zeros(len(scores), np.bool_)
        for since, until, indices in comparisons.group_by_periods():
            words, pair_scores = comparisons.words[indices], self._compare_periods(since, until)
            scores[indices], distances[indices] = pair_scores[words], self._distances[since, until][words]
            shared = self._find_shared_words(since, until)
            # Either of two statistics may be an outlier, so each is tested at half the error rate.
            for statistic in (pair_scores[shared], _standardize_by_frequency(self._distances[since, until][shared])):
                threshold = _extrapolate_noise(statistic, 2 * len(scores))
                is_outlier[indices] |= statistic[np.searchsorted(shared, words)] > threshold
        has_left_neighbourhood = 1 - distances < self._densities[comparisons.words]
        return Changes(scores, distances, is_outlier & has_left_neighbourhood)

    def compute_distances(self, since: int, until: int, words: Indices) -> Floats:
        if (since, until) not in self._distances:
            self._compare_periods(since, until)
        return np.asarray(self._distances[since, until][words])

    def _find_shared_words(self, since: int, until: int) -> Indices:
        """Return the indices of the words in both `since` and `until`. At least `MIN_ROW_COUNT` are required."""
        words = np.flatnonzero(self.is_present[since] & self.is_present[until])
        if len(words) < MIN_ROW_COUNT:
            raise InputError(
                f"{self.names[since]} and {self.names[until]} share {len(words)} words, expected at least"
                f" {MIN_ROW_COUNT}. Periods must be in one language."
            )
        return words

    def _compute_densities(self) -> Floats:
        """Return each word's mean cosine to its neighbours, averaged over the first and the last period that has it.

        The neighbours are the `DENSITY_K` nearest among the period's first `REFERENCE_VOCABULARY_SIZE` rows.
        """
        densities = np.zeros(len(self.words))
        for periods in (self.is_present.argmax(axis=0), len(self.names) - 1 - self.is_present[::-1].argmax(axis=0)):
            for period in np.unique(periods).tolist():
                words, reference = np.flatnonzero(periods == period), self._rows[period][:REFERENCE_VOCABULARY_SIZE]
                nearest = self.backend.top_k(self.get_rows(period, words), reference, DENSITY_K + 1)
                densities[words] += nearest.scores[:, 1:].mean(axis=1) / 2
        return densities

    def _compare_periods(self, since: int, until: int) -> Floats:
        """Return the score of every word, NaN where either period lacks it, and store the cosine distances.

        The rotation from `since` to `until` is fitted `ROTATION_ITERATIONS` times: first to all shared words, and then
        to the `ANCHOR_FRACTION` of them that changed least.
        """
        words, backend = self._find_shared_words(since, until), self.backend
        x, y, is_anchor = self.get_rows(since, words), self.get_rows(until, words), np.ones(len(words), np.float32)
        scores, distances = np.full((2, len(self.words)), np.nan)
        for _ in range(ROTATION_ITERATIONS):
            rotation = compute_polar_factor(backend.compute_cross_product(x, y, is_anchor))
            cosines = backend.compute_row_dots(backend.project_rows(x, rotation, unit=True), y)
            # The vector of a word without close neighbours is poorly determined.
            scores[words] = _standardize_by_frequency(self._densities[words] - cosines)
            is_anchor[:] = scores[words] <= np.quantile(scores[words], ANCHOR_FRACTION)
        distances[words] = 1 - cosines
        self._distances[since, until] = distances
        return np.asarray(scores)


def _find_spelling(word: str, periods: Sequence[Vectors]) -> str:
    """Return `word` as it is spelled in the first of `periods` that has it. Raise InputError if none has."""
    for period in periods:
        if (row := period.vocabulary.find(word)) is not None:
            return period.vocabulary[row]
    raise InputError(f"No period has a vector for {word!r} among the words that were read.")


def _standardize_by_frequency(values: Floats) -> Floats:
    """Return robust z-scores of `values`, which are in frequency order, within interpolated frequency bands.

    Each band has about `BAND_SIZE` values, and supplies a median and a median absolute deviation.
    """
    ranks = np.arange(len(values))
    bands = np.array_split(ranks, max(1, len(ranks) // BAND_SIZE))

    def interpolate_medians(series: Floats) -> Floats:
        return np.asarray(np.interp(ranks, [b.mean() for b in bands], [np.median(series[b]) for b in bands]))

    residuals = values - interpolate_medians(values)
    return np.asarray(residuals / np.maximum(1.4826 * interpolate_medians(abs(residuals)), 0.01))


def _extrapolate_noise(scores: Floats, comparison_count: int) -> float:
    """Return the score that noise exceeds in any of `comparison_count` draws with `FAMILY_WISE_ERROR_RATE`.

    The tail of `scores` is extended as an exponential one, since real noise has a heavier tail than normal noise.

    It is fitted at the two `TAIL_FRACTIONS`. The result is at least the quantile of the standard normal distribution.
    """
    (wide, narrow), probability = TAIL_FRACTIONS, FAMILY_WISE_ERROR_RATE / comparison_count
    low, high = np.quantile(scores, [1 - wide, 1 - narrow]).tolist()
    threshold: float = low + (high - low) * math.log(wide / probability) / math.log(wide / narrow)
    return max(threshold, NormalDist().inv_cdf(1 - probability))
