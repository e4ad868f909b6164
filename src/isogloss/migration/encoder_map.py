"""Affine maps between two encoders, fitted on items that both have embedded."""

from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend
from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.maps import SecondMoments, Spectrum
from isogloss.normalize import UNIT, Transform, apply_transform
from isogloss.solve.affine import AffineRegression

# These constants were chosen on the questions of docs/benchmarks/migration.md.
BASE_RIDGE = 0.01  # relative to the mean eigenvalue of X'X
SMALL_SAMPLE_RIDGE = 0.3  # times (dimensions / row count)^2, added to BASE_RIDGE
MIN_EXACT_R_SQUARED = 0.99  # above this R^2, the encoders are treated as affinely related
QUERY_WHITENING, INDEX_WHITENING = -0.4, -0.6  # exponents of each side's singular values; -1 whitens fully
MEAN_FRACTION = 0.3  # of the index's mean that is added to a mapped query
HUBNESS_PENALTY = 0.3  # weight of the hubness gradient that is subtracted from a mapped query
HUBNESS_SAMPLE_SIZE = 4000  # rows from which that gradient is estimated
CSLS_K = 10  # nearest queries whose mean similarity is a row's hubness


class EncoderMaps(NamedTuple):
    """The maps into the shared space, of which one is the identity.

    Attributes:
        index_map: For rows under the old encoder.
        query_map: For queries under the new encoder.
    """

    index_map: Transform
    query_map: Transform

    @classmethod
    def from_pairs(cls, backend: Backend, keep: str, old: Floats, new: Floats) -> EncoderMaps:
        """Return the maps fitted on the paired rows `old` and `new`. The space named `keep` is left unchanged."""
        if keep == "old":
            return cls((), fit_encoder_map(backend, new, old, maps_queries=True))
        return cls(fit_encoder_map(backend, old, new, maps_queries=False), ())

    def map_index(self, old_rows: Floats) -> Floats:
        """Return `old_rows` in the shared space, at unit length."""
        return apply_transform(self.index_map + UNIT, old_rows)

    def compute_scores(self, new_queries: Floats, old_rows: Floats) -> Floats:
        """Return the (queries, rows) dot products of the mapped `new_queries` with the mapped unit `old_rows`."""
        return np.asarray(apply_transform(self.query_map, new_queries) @ self.map_index(old_rows).T)


def compute_ridge(row_count: int, dimensions: int) -> float:
    """Return the relative L2 penalty for a regression from `dimensions` inputs on `row_count` pairs.

    It is `BASE_RIDGE + SMALL_SAMPLE_RIDGE * (dimensions / row_count) ** 2`.
    """
    return BASE_RIDGE + SMALL_SAMPLE_RIDGE * (dimensions / row_count) ** 2


def fit_encoder_map(backend: Backend, x: Floats, y: Floats, maps_queries: bool) -> Transform:
    """Return an affine transform from the encoder of `x` to that of `y`, for retrieval by cosine similarity.

    It is plain least squares if there are over two pairs per dimension and R squared exceeds `MIN_EXACT_R_SQUARED`.
    Otherwise it uses the penalty of `compute_ridge`, and is rescaled to the variance of `y`. The bias of a query map is
    then `MEAN_FRACTION` of the target mean, minus `HUBNESS_PENALTY` times the hubness gradient.

    Args:
        backend: Computes the cross products and the neighbours.
        x: (item count, source dimensions) embeddings.
        y: (item count, target dimensions) embeddings of the same items, in the same order.
        maps_queries: True if the mapped rows are queries against an index of target embeddings. False if they are
            stored in an index together with target embeddings, and searched by target queries.
    """
    regression = AffineRegression.from_rows(backend, x, y)
    xx, xy, yy = regression.moments
    if len(x) > 2 * len(xx):
        least_squares = regression.solve_matrix()
        if np.sum(least_squares * xy) > MIN_EXACT_R_SQUARED * np.trace(yy):
            return regression.make_transform(least_squares)
    ridge = compute_ridge(*x.shape)
    matrix = _fit_query_matrix(regression.moments, ridge) if maps_queries else regression.solve_matrix(ridge)
    # Restore the variance of y: rows that are shrunk towards the mean would outrank unmapped rows for every query.
    matrix = matrix * np.sqrt(np.trace(yy) / np.sum(matrix * (xx @ matrix)))
    if not maps_queries:
        return regression.make_transform(matrix)
    queries = backend.project_rows(backend.to_device(x[:HUBNESS_SAMPLE_SIZE] - regression.source_mean), matrix)
    hubness_gradient = _fit_hubness_gradient(backend, queries, y[:HUBNESS_SAMPLE_SIZE])
    bias = MEAN_FRACTION * regression.target_mean - HUBNESS_PENALTY * hubness_gradient
    return regression.make_transform(matrix, bias)


def _fit_query_matrix(moments: SecondMoments, ridge: float) -> Floats:
    """Return the matrix that weights each canonical direction by its correlation and partially whitens both sides.

    The whitening exponents are `QUERY_WHITENING` and `INDEX_WHITENING`. `ridge` regularizes both sides of `moments`.
    """
    sides = [(moments.xx, QUERY_WHITENING), (moments.yy, INDEX_WHITENING)]
    left, right = map_parallel(lambda side: Spectrum.from_gram(side[0], ridge).to_power(side[1] - 1), sides)
    return np.asarray(left @ moments.xy @ right)


def _fit_hubness_gradient(backend: Backend, queries: Floats, index_rows: Floats) -> Floats:
    """Return the (dimensions,) coefficients that predict a unit index row's mean similarity to its nearest `queries`.

    Subtracting them from a query approximates the hubness penalty of CSLS.
    """
    unit_rows = normalize_rows(index_rows)
    # The nearest query is skipped because it is usually the row's own item.
    hubness = backend.top_k(backend.to_device(unit_rows), queries, CSLS_K + 1).scores[:, 1:].mean(axis=1)
    return AffineRegression.from_rows(backend, unit_rows, hubness[:, None]).solve_matrix(3 * BASE_RIDGE)[:, 0]
