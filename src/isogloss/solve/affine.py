"""Affine regression, and its uses in moving a space from one shared space to another."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend
from isogloss.core.arrays import Floats
from isogloss.core.pairs import Pairs
from isogloss.evaluation.scores import compute_csls_precision
from isogloss.maps import SecondMoments, Spectrum, compute_polar_factor, solve_least_squares
from isogloss.matching.mutual import MutualMatcher
from isogloss.normalize import UNIT, Step, Transform, apply_transform, make_linear_transform
from isogloss.space import Space

# These constants were set by hand.
FIT_ROW_COUNT = 20_000  # rows on which one transform of a space is fitted to another
MATCHING_VOCABULARY_SIZE = 10_000  # rows of each space that are matched, or searched in validation
MAX_VALIDATION_WORDS = 1000  # source rows held out to choose between two affine maps
MAX_REGRESSION_PAIRS = 100_000  # more pairs than this are subsampled
MAX_RESIDUAL_RATIO = 3  # a pair whose residual exceeds this multiple of the median is an outlier
MAX_EXACT_RESIDUAL = 0.05  # the median residual of an exact fit, relative to the rows' total standard deviation
MIN_LINEAR_R_SQUARED = 0.999  # two transforms of a space are linearly related above this uncentred R^2
MIN_IMPROVEMENT = 0.02  # in P@1, by which an inexact regression must beat the approximation
APPROXIMATION_ITERATIONS = 3  # alternations between fitting the affine map and the rows' lengths
RIDGE_GRID = np.r_[0, np.geomspace(1e-5, 1e3, 33)]  # the penalties among which cross-validation chooses
MIN_WELL_CONDITIONED_RIDGE = 0.01  # from this penalty, rounding error in a singular X'X is negligible; set by hand
MIN_RELATIVE_ERROR = 1e-6  # a squared residual below this fraction of the variance is float32 rounding error
MAX_RELATIVE_WEIGHT = 4  # of a pair with a short source row, relative to a pair with the median length
MAX_EXPANSION = 1.8  # of predictions about their mean; from 2, they would be worse than the mean itself


class AffineRegression(NamedTuple):
    """The sufficient statistics for fitting y = (x - source_mean) @ matrix + target_mean.

    Attributes:
        source_mean: (source dimensions,) the mean of x.
        target_mean: (target dimensions,) the mean of y.
        moments: The second moments of the centred rows.
    """

    source_mean: Floats
    target_mean: Floats
    moments: SecondMoments

    @classmethod
    def from_rows(cls, backend: Backend, x: Floats, y: Floats, weights: Floats | None = None) -> AffineRegression:
        """Return the statistics of the host rows `x` and `y`, paired by position, with optional row `weights`."""
        source_mean, target_mean = (np.average(rows, axis=0, weights=weights).astype(np.float32) for rows in (x, y))
        centred = backend.to_device(x - source_mean), backend.to_device(y - target_mean)
        return cls(source_mean, target_mean, SecondMoments.from_rows(backend, *centred, weights))

    def solve_matrix(self, ridge: float = 0.0) -> Floats:
        """Return (X'X + aI)^-1 X'Y for the centred rows, where a is `ridge` times the mean eigenvalue of X'X.

        Directions in which x has no variance map to zero, so `ridge=0` gives the minimum-norm least squares solution.
        """
        xx, xy, _ = self.moments
        if ridge >= MIN_WELL_CONDITIONED_RIDGE and (penalty := ridge * np.trace(xx) / len(xx)):
            return np.linalg.solve(xx + penalty * np.eye(len(xx)), xy)  # much faster than an eigendecomposition
        return np.asarray(Spectrum.from_gram(xx, ridge).to_power(-2) @ xy)

    def select_ridge(self, row_count: int) -> float:
        """Return the value in `RIDGE_GRID` with the least generalized cross-validation error on `row_count` pairs.

        That is the leave-one-out error with each row's leverage replaced by the mean (Golub, Heath and Wahba 1979).
        """
        xx, xy, yy = self.moments
        axes, singular_values = Spectrum.from_gram(xx)
        variances, is_nonzero = singular_values**2, singular_values > 0
        explained = np.square(axes.T @ xy).sum(axis=1)[is_nonzero] / variances[is_nonzero]
        retained = variances[is_nonzero] / (variances[is_nonzero] + RIDGE_GRID[:, None] * variances.mean())
        errors = np.trace(yy) * (1 + MIN_RELATIVE_ERROR) - (retained * (2 - retained)) @ explained
        residual_degrees = (row_count - 1 - retained.sum(axis=1)).clip(1e-9)
        return float(RIDGE_GRID[np.argmin(errors.clip(MIN_RELATIVE_ERROR * np.trace(yy)) / residual_degrees**2)])

    def make_transform(self, matrix: Floats, bias: Floats | None = None) -> Transform:
        """Return the steps of (x - source_mean) @ `matrix` + `bias`. The default `bias` is `target_mean`."""
        bias = self.target_mean if bias is None else bias
        return Step("subtract", self.source_mean), *make_linear_transform(matrix), Step("subtract", -bias)


def fit_affine(backend: Backend, x: Floats, y: Floats, weights: Floats | None = None, ridge: float = 0.0) -> Transform:
    """Return the affine transform that predicts each row of `y` from the same row of `x`, by ridge regression.

    Args:
        backend: Computes the cross products.
        x: (row count, source dimensions), on the host.
        y: (row count, target dimensions), on the host.
        weights: (row count,) weights of the squared residuals. None means uniform.
        ridge: The L2 penalty on the matrix, relative to the mean eigenvalue of X'X. The bias is not penalized.
    """
    regression = AffineRegression.from_rows(backend, x, y, weights)
    return regression.make_transform(regression.solve_matrix(ridge))


def fit_calibrated_affine(backend: Backend, x: Floats, y: Floats) -> Transform:
    """Return an affine transform whose predictions of `y` from `x`, paired host rows, have the variance of `y`.

    Cross-validation chooses the ridge penalty. Regression shrinks its predictions towards the mean, which biases a
    model that was trained on real rows, so they are expanded again by a factor of at most `MAX_EXPANSION`.

    Each row is weighted by its inverse squared length, up to `MAX_RELATIVE_WEIGHT` times the median weight.
    """
    # A row's error grows with its length, and the length of a word vector varies severalfold with its frequency.
    squared_lengths = np.square(x - x.mean(axis=0)).sum(axis=1)
    weights = 1 / (squared_lengths / (np.median(squared_lengths) or 1)).clip(1 / MAX_RELATIVE_WEIGHT)
    regression = AffineRegression.from_rows(backend, x, y, weights)
    matrix, (xx, _, yy) = regression.solve_matrix(regression.select_ridge(len(x))), regression.moments
    expansion = np.sqrt(np.trace(yy) / (np.sum(matrix * (xx @ matrix)) or 1))
    return regression.make_transform(matrix * min(expansion, MAX_EXPANSION))


def fit_robust_regression(
    source: Space, target: Space, pairs: Pairs, fit: Callable[[Backend, Floats, Floats], Transform] = fit_affine
) -> Transform:
    """Return the transform that `fit` gives from the `source` rows of `pairs` to their `target` rows, without outliers.

    Outliers are the pairs whose residual in a first fit exceeds `MAX_RESIDUAL_RATIO` times the median.

    Both fits use an evenly spaced sample of at most `MAX_REGRESSION_PAIRS` pairs.
    """
    backend, pairs = source.backend, pairs[:: 1 + len(pairs) // MAX_REGRESSION_PAIRS]
    x, y = backend.to_host(source.get_rows(pairs.source)), backend.to_host(target.get_rows(pairs.target))
    residuals = np.linalg.norm(apply_transform(fit(backend, x, y), x) - y, axis=1)
    is_inlier = residuals <= MAX_RESIDUAL_RATIO * np.median(residuals)
    return fit(backend, x[is_inlier], y[is_inlier])


def fit_change_of_basis(before: Space, after: Space) -> Transform:
    """Return the steps that take the rows of `before` to those of `after`, two transforms of the same vectors.

    The steps are one matrix if the two are linearly related, and otherwise a similarity transform of unit rows.

    They count as linearly related if R squared on the first `FIT_ROW_COUNT` rows exceeds `MIN_LINEAR_R_SQUARED`.
    """
    backend = before.backend
    moments = SecondMoments.from_rows(backend, before.get_top_rows(FIT_ROW_COUNT), after.get_top_rows(FIT_ROW_COUNT))
    matrix = solve_least_squares(moments)
    if np.sum(matrix * moments.xy) > MIN_LINEAR_R_SQUARED * np.trace(moments.yy):
        return make_linear_transform(matrix)
    median_length = np.median(np.linalg.norm(backend.to_host(after.get_top_rows(FIT_ROW_COUNT)), axis=1))
    x, y = (backend.to_host(space.append_steps(UNIT).get_top_rows(FIT_ROW_COUNT)) for space in (before, after))
    regression = AffineRegression.from_rows(backend, x, y)
    xx, xy, yy = regression.moments
    # An unconstrained matrix would undo the whitening on which retrieval depends, so only rotate and scale.
    matrix = compute_polar_factor(xy) * np.sqrt(np.trace(yy) / (np.trace(xx) or 1))
    return *UNIT, *regression.make_transform(matrix), *UNIT, Step("scale", np.full(y.shape[1], median_length))


def match_top_rows(source: Space, target: Space, words: int = MATCHING_VOCABULARY_SIZE) -> Pairs:
    """Return the mutual CSLS neighbours among the first `words` unit rows of the aligned `source` and `target`."""
    return MutualMatcher(source.backend).match_rows(source.get_top_rows(words), target.get_top_rows(words))[0]


def _fit_affine_approximation(backend: Backend, x: Floats, y: Floats) -> Transform:
    """Return an affine map from each row of `x` to a positive multiple of the same row of `y`.

    The multiples are free because `y` comes from a transform that normalizes rows, which no affine map can do.
    """
    scales, target_lengths = np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1).clip(1e-12)
    for _ in range(APPROXIMATION_ITERATIONS):
        scales = scales / np.median(scales)
        transform = fit_affine(backend, x, y * scales[:, None], scales**-2.0)
        scales = (np.linalg.norm(apply_transform(transform, x), axis=1) / target_lengths).clip(1e-3)
    return transform


def fit_affine_into(space: Space, before: Space, after: Space, pairs: Pairs) -> Transform:
    """Return an affine transform from the raw rows of `space` to the coordinates of `after`.

    Regression on `pairs` is exact for linearly related spaces. Otherwise it shrinks rows towards their mean, and an
    affine approximation of the existing alignment retrieves better. Held-out pairs select between the two.

    Regression is selected if its median relative residual is under `MAX_EXACT_RESIDUAL`, or if its P@1 is higher by
    over `MIN_IMPROVEMENT`.

    Args:
        space: The space to move, under its transform into a shared space.
        before: The reference space, under its transform into the same shared space.
        after: The reference space, in the destination coordinates.
        pairs: Rows of `space` paired with rows of the reference space.
    """
    backend, raw = space.backend, space.to_raw()
    aligned_rows = backend.to_host(space.append_steps(fit_change_of_basis(before, after)).get_top_rows(FIT_ROW_COUNT))
    approximation = _fit_affine_approximation(backend, raw.vectors.rows[:FIT_ROW_COUNT], aligned_rows)
    training, validation = pairs.hold_out(min(MAX_VALIDATION_WORDS, pairs.source_words // 4))
    if not len(validation):
        return approximation
    regression = fit_robust_regression(raw, after, training)
    predicted = backend.to_host(raw.append_steps(regression).get_rows(validation.source))
    expected = backend.to_host(after.get_rows(validation.target))

    def measure_precision(transform: Transform) -> float:
        source, target = raw.append_steps(transform + UNIT), after.append_steps(UNIT)
        return compute_csls_precision(source, target, validation, MATCHING_VOCABULARY_SIZE)

    median_residual = np.median(np.linalg.norm(predicted - expected, axis=1))
    is_exact = median_residual < MAX_EXACT_RESIDUAL * np.sqrt(expected.var(axis=0).sum())
    if is_exact or measure_precision(regression) > measure_precision(approximation) + MIN_IMPROVEMENT:
        return fit_robust_regression(raw, after, pairs)
    return approximation
