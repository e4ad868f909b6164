"""Multiple imputation of the new encoder's scores for candidates that it has not embedded.

A candidate's standardized new score is modelled as a regression on its scores in the old index, plus an offset for
its query, plus an offset if it is relevant, plus noise. Each imputation redraws the parameters as well as the noise,
so that the imputations differ more when the sample supports less.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from isogloss.core.arrays import Floats, Indices, Mask
from isogloss.migration.candidates import Channels

# These constants were set by hand.
IMPUTATION_COUNT = 16
MAX_DONOR_COUNT = 40_000  # irrelevant (query, row) pairs on which the regression is fitted
NOISE_TABLE_SIZE = 1 << 16
RIDGE = 1e-3
RELEVANCE_PRIOR_DEVIATIONS = np.array([1.0, 0.4, 0.4])  # of the coefficients of `Candidates.relevance_features`
PRIOR_DONOR_COUNT = 5  # the weight of a prior variance, in donors
# These three were chosen on the encoders of docs/benchmarks/migration.md, without mpnet.
LOADING_SLOPE = 0.5  # of the logarithm of a query offset's factor, against the margin
NOISE_SCALE = 0.88  # similar candidates err together, so independent noise of full size would reorder them too much
PRIOR_OFFSET_FRACTION = 0.2  # of the residual variance that the query offsets explain at rank 10


class Candidates(NamedTuple):
    """(query, row) pairs, as flat arrays of equal length.

    Attributes:
        queries: The index of the query.
        rows: The index row. Rows with equal vectors have the same value.
        scores: The standardized scores in the old index.
        thresholds: The query's tenth best standardized fused score.
        is_relevant: Whether the labels say that the row is relevant to the query.
        new_scores: The new encoder's standardized score, or NaN if it is unknown.
    """

    queries: Indices
    rows: Indices
    scores: Channels
    thresholds: Floats
    is_relevant: Mask
    new_scores: Floats

    def select_pairs(self, selection: Indices | Mask) -> Candidates:
        """Return the pairs that `selection` indexes."""
        scores = Channels(*(channel[selection] for channel in self.scores))
        return Candidates._make(scores if array is self.scores else np.asarray(array)[selection] for array in self)

    def append_pairs(self, other: Candidates) -> Candidates:
        """Return these pairs followed by those of `other`."""
        pairs: Iterator[Any] = zip(self, other, strict=True)
        queries, rows, scores, *arrays = (np.hstack(pair) for pair in pairs)
        return Candidates(queries, rows, Channels(*scores), *arrays)

    @property
    def margins(self) -> Floats:
        """The fused score minus the threshold, which is positive within the top 10."""
        return np.asarray(self.scores.fused - self.thresholds)

    @property
    def loadings(self) -> Floats:
        """The factor on the query's offset, which is 1 at rank 10 and grows towards the top."""
        return np.asarray(np.exp(LOADING_SLOPE * self.margins.clip(-1.5, 1.5)))

    @property
    def features(self) -> Floats:
        """(pairs, 6) The regressors of the new score."""
        scores, margins = self.scores, self.margins
        columns = np.ones_like(margins), scores.mapped, scores.whitened, scores.old, self.thresholds, margins.clip(0)
        return np.stack(columns, axis=1)

    @property
    def relevance_features(self) -> Floats:
        """(pairs, 3) The regressors of a relevant row's offset."""
        margins = self.margins.clip(-3, 3)
        return np.stack([np.ones_like(margins), margins.clip(max=0), margins.clip(0)], axis=1)


def _fit_weighted_regression(features: Floats, targets: Floats, weights: Floats) -> Floats:
    """Return the coefficients of the ridge regression of `targets` (n,) on `features` (n, k) with `weights` (n,).

    The weights are normalized to sum to 1, and the L2 penalty is `RIDGE`.
    """
    weighted = features.T * (weights / weights.sum())
    return np.linalg.solve(weighted @ features + RIDGE * np.eye(len(weighted)), weighted @ targets)


def _fit_query_offsets(
    queries: Indices, residuals: Floats, loadings: Floats, variance: float, query_count: int
) -> tuple[Floats, Floats]:
    """Return the posterior mean and variance of each query's offset u, where residual = loading * u + noise.

    Args:
        queries: (donors,) The query of each donor.
        residuals: (donors,) Its new score minus the regression's prediction.
        loadings: (donors,) The factor on its query's offset.
        variance: The variance of `residuals`.
        query_count: The length of the results.
    """
    sums, squares, precisions, fourth_powers = (
        np.bincount(queries, terms, query_count)
        for terms in (loadings * residuals, (loadings * residuals) ** 2, loadings**2, loadings**4)
    )
    # The variance of u is estimated from the products of two residuals of one query.
    prior = np.sum(sums**2 - squares) + PRIOR_DONOR_COUNT * PRIOR_OFFSET_FRACTION * variance
    prior = np.clip(
        prior / (np.sum(precisions**2 - fourth_powers) + PRIOR_DONOR_COUNT), 0.01 * variance, 0.6 * variance
    )
    noise_variance = max(variance - prior * np.mean(loadings**2), 0.1 * variance)
    variances = 1 / (1 / prior + precisions / noise_variance)
    return variances * sums / noise_variance, variances


def _draw_relevance_effect(
    donors: Candidates, residuals: Floats, prior_variance: float, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Return the coefficients and the residual variance of a relevant row's offset, drawn from their posterior.

    Args:
        donors: The relevant donors. Those of one row share one unit of weight.
        residuals: (donors,) Their new scores minus the prediction for an irrelevant row.
        prior_variance: The residual variance of irrelevant donors.
        rng: The source of the draw.
    """
    _, inverse, counts = np.unique(donors.rows, return_inverse=True, return_counts=True)
    features, weights = donors.relevance_features, 1 / counts[inverse]
    weighted = features.T * weights / prior_variance
    covariance = np.linalg.inv(weighted @ features + np.diag(RELEVANCE_PRIOR_DEVIATIONS**-2))
    mean = covariance @ weighted @ residuals
    squares = PRIOR_DONOR_COUNT * prior_variance + weights @ (residuals - features @ mean) ** 2
    variance = float(squares / rng.chisquare(PRIOR_DONOR_COUNT + weights.sum()))
    return rng.multivariate_normal(mean, covariance * variance / prior_variance, check_valid="ignore"), variance


def iter_imputations(targets: Candidates, donors: Candidates, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield `IMPUTATION_COUNT` draws of the new scores of `targets`, each of shape (targets,).

    At most `MAX_DONOR_COUNT` irrelevant donors are used, and the residual noise is multiplied by `NOISE_SCALE`.

    Args:
        targets: The pairs whose new score is unknown.
        donors: Pairs whose new score is known, and whose other scores come from a map fitted without their row.
        rng: The source of the draws.
    """
    relevant, relevant_targets = donors.select_pairs(donors.is_relevant), targets.select_pairs(targets.is_relevant)
    donors = donors.select_pairs(rng.permutation(np.flatnonzero(~donors.is_relevant))[:MAX_DONOR_COUNT])
    query_count = 1 + max(candidates.queries.max(initial=0) for candidates in (targets, donors, relevant))
    donor_features, donor_loadings, donor_rows = donors.features, donors.loadings, np.unique(donors.rows)
    target_features, target_loadings = targets.features, targets.loadings
    # Noise is looked up by row, so that rows with equal vectors stay tied.
    row_codes = rng.integers(NOISE_TABLE_SIZE, size=NOISE_TABLE_SIZE)[targets.rows % NOISE_TABLE_SIZE]
    for _ in range(IMPUTATION_COUNT):
        # A Bayesian bootstrap over rows, with weights that concentrate the fit on the top of the ranking.
        row_weights = rng.exponential(size=len(donor_rows))[donor_rows.searchsorted(donors.rows)]
        weights = row_weights * donor_loadings.clip(max=1) ** 3
        coefficients = _fit_weighted_regression(donor_features, donors.new_scores, weights)
        residuals = donors.new_scores - donor_features @ coefficients
        variance = float(np.average(residuals**2, weights=weights)) + 1e-9
        means, variances = _fit_query_offsets(donors.queries, residuals, donor_loadings, variance, query_count)
        offsets = rng.normal(means, np.sqrt(variances))
        noise = residuals - donor_loadings * offsets[donors.queries]
        table = rng.choice(NOISE_SCALE * noise, NOISE_TABLE_SIZE, p=weights / weights.sum())
        query_codes = np.asarray(rng.integers(NOISE_TABLE_SIZE, size=query_count))
        deviations = table[row_codes ^ query_codes[targets.queries]]

        predicted = relevant.features @ coefficients + relevant.loadings * means[relevant.queries]
        effect, total_variance = _draw_relevance_effect(relevant, relevant.new_scores - predicted, variance, rng)
        offset_variances = relevant_targets.loadings**2 * variances[relevant_targets.queries]
        relevant_deviation = NOISE_SCALE * np.sqrt((total_variance - offset_variances).clip(0.1 * total_variance))
        deviations[targets.is_relevant] = rng.normal(relevant_targets.relevance_features @ effect, relevant_deviation)
        yield target_features @ np.float32(coefficients) + target_loadings * offsets[targets.queries] + deviations
