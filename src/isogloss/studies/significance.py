"""A paired bootstrap over test words, with the max-T correction for multiple comparisons (Westfall and Young 1993)."""

from collections.abc import Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats

MEAN_COLUMN = "Mean"
# Both are set by hand. With 10,000 resamples, a p-value of 0.05 has a standard error of 0.002.
RESAMPLE_COUNT = 10_000
RESAMPLE_BATCH_SIZE = 500  # bounds memory


class Comparison(NamedTuple):
    """The test of two variants in one column of the accuracy table.

    Attributes:
        column: A pair, or `MEAN_COLUMN`.
        difference: The P@1 of `first` minus that of `second`, as a fraction.
        p_value: The two-sided p-value, adjusted for all comparisons of the same call.
    """

    column: str
    first: str
    second: str
    difference: float
    p_value: float


class _Column(NamedTuple):
    """The estimates from which one column's comparisons are tested, for n variants.

    Attributes:
        means: The P@1 of each variant, of shape (n,).
        variances: The variance of each difference of two means under the null hypothesis, of shape (n, n).
        null_means: The means of each resample, of shape (`RESAMPLE_COUNT`, n). Only their differences are meaningful.
    """

    labels: list[str]
    means: Floats
    variances: Floats
    null_means: Floats


def compare_variants(precisions: Mapping[str, Mapping[str, Mapping[str, float]]]) -> list[Comparison]:
    """Return a `Comparison` of every two variants on each pair, and on the mean if there are several pairs.

    An adjusted p-value is the fraction of resamples in which the largest standardized difference of the whole table
    reaches the observed one. Rejecting those up to alpha limits the family-wise error rate to about alpha.

    There are `RESAMPLE_COUNT` resamples, drawn with a fixed seed.

    Args:
        precisions: `precisions[pair][variant][word]` is the fraction of runs that translate `word` correctly. Each
            pair is tested on the words that all of its variants have. The mean covers the variants with every pair.
    """
    rng = np.random.default_rng(0)
    columns = {pair: column for pair, words in precisions.items() if (column := _resample_words(words, rng))}
    if len(columns) == len(precisions) > 1:
        columns[MEAN_COLUMN] = _average_columns(list(columns.values()))
    tests, null_maxima = [], np.zeros(RESAMPLE_COUNT)
    for name, column in columns.items():
        for i, j in combinations(range(len(column.labels)), 2):
            difference = float(column.means[i] - column.means[j])
            standard_error = np.sqrt(column.variances[i, j]) or np.inf  # equal predictions give a statistic of 0
            null_statistics = np.abs(column.null_means[:, i] - column.null_means[:, j]) / standard_error
            np.maximum(null_maxima, null_statistics, out=null_maxima)
            tests.append(((name, column.labels[i], column.labels[j], difference), abs(difference) / standard_error))
    # The statistics are discrete, so the tolerance keeps rounding from turning a tie into a smaller value.
    return [
        Comparison(*fields, (1 + int(np.sum(null_maxima >= statistic - 1e-9))) / (1 + RESAMPLE_COUNT))
        for fields, statistic in tests
    ]


def _resample_words(precisions: Mapping[str, Mapping[str, float]], rng: np.random.Generator) -> _Column | None:
    """Return the estimates for one pair from `precisions[variant][word]`, or None if the variants share no word.

    A resample draws words with replacement, the same for all variants. Each draw also gets a random sign, which
    imposes the null hypothesis that two variants are exchangeable, and keeps the test valid for few words.
    """
    if not precisions or not (words := sorted(set.intersection(*map(set, precisions.values())))):
        return None
    outcomes = np.array([[by_word[word] for by_word in precisions.values()] for word in words])
    # Words with equal outcomes are interchangeable, so only the number of draws of each distinct row is sampled.
    rows, counts = np.unique(outcomes, axis=0, return_counts=True)
    signed_rows, probabilities = np.vstack([rows, -rows]) / len(words), np.tile(counts, 2) / (2 * len(words))
    batches = split_range(RESAMPLE_COUNT, RESAMPLE_BATCH_SIZE)
    null_means = [rng.multinomial(len(words), probabilities, b.stop - b.start) @ signed_rows for b in batches]
    variances = np.array([counts @ (rows - rows[:, [i]]) ** 2 for i in range(len(precisions))]) / len(words) ** 2
    return _Column(list(precisions), outcomes.mean(axis=0), variances, np.vstack(null_means))


def _average_columns(columns: list[_Column]) -> _Column:
    """Return the estimates for the unweighted mean of the independent `columns`, over the variants that all have."""
    labels = [label for label in columns[0].labels if all(label in column.labels for column in columns)]
    parts = [(column, [column.labels.index(label) for label in labels]) for column in columns]
    return _Column(
        labels,
        np.mean([column.means[indices] for column, indices in parts], axis=0),
        np.mean([column.variances[indices][:, indices] for column, indices in parts], axis=0) / len(columns),
        np.mean([column.null_means[:, indices] for column, indices in parts], axis=0),
    )
