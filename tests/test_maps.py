"""The closed-form maps, compared with direct implementations of the published formulas."""

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

from isogloss import Vectors
from isogloss.core.pairs import Pairs
from isogloss.maps import Reweighting, SecondMoments, Spectrum, compute_polar_factor
from isogloss.normalize import compute_principal_axes
from isogloss.solve.problem import Problem
from isogloss.space import Space


@pytest.mark.parametrize("dewhiten", [("src", "trg"), ("trg", "trg"), (None, "src")])
@pytest.mark.parametrize("column_count", [8, 12])
def test_reweighting_matches_explicit_multistep_mapping(dewhiten, column_count):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 8)) * np.arange(1, 9), rng.normal(size=(60, column_count))
    white_x, white_y = (rows @ fractional_matrix_power(rows.T @ rows, -0.5) for rows in (x, y))
    u, correlations, vt = np.linalg.svd(white_x.T @ white_y, full_matrices=False)
    dewhitening = {
        "src": u.T @ fractional_matrix_power(x.T @ x, 0.5) @ u,
        "trg": vt @ fractional_matrix_power(y.T @ y, 0.5) @ vt.T,
        None: np.eye(8),
    }
    source = (white_x @ u * correlations**0.25) @ dewhitening[dewhiten[0]]
    target = (white_y @ vt.T * correlations) @ dewhitening[dewhiten[1]]

    maps = Reweighting(True, 0.25, 1, *dewhiten).solve(SecondMoments(x.T @ x, x.T @ y, y.T @ y))

    np.testing.assert_allclose(x @ maps.source @ (y @ maps.target).T, source @ target.T, atol=1e-9)


def test_whitening_drops_directions_without_variance():
    rows = np.random.default_rng(0).normal(size=(5, 9))
    white = rows @ Spectrum.from_gram(rows.T @ rows).to_power(-1)
    np.testing.assert_allclose(np.linalg.eigvalsh(white.T @ white), [0] * 4 + [1] * 5, atol=1e-9)


@pytest.mark.parametrize("power", [0, 0.4])
@pytest.mark.parametrize(("rank", "column_count"), [(9, 9), (9, 6), (9, 12), (4, 9)])
def test_polar_factor_matches_numpy_svd(power, rank, column_count, rng):
    matrix = rng.normal(size=(9, rank)) @ rng.normal(size=(rank, column_count))
    u, singular_values, vt = np.linalg.svd(matrix, full_matrices=False)
    expected = u * (singular_values / singular_values[0]) ** power @ vt
    np.testing.assert_allclose(compute_polar_factor(matrix, power), expected, atol=1e-5)


@pytest.mark.parametrize("smallest", [1e-3, 1e-5, 3e-7, 1e-9])
def test_polar_factor_of_ill_conditioned_matrix_is_orthogonal(smallest, rng):
    u, v = (np.linalg.qr(rng.normal(size=(40, 40)))[0] for _ in range(2))
    actual = compute_polar_factor(u * np.geomspace(1, smallest, 40) @ v.T)
    np.testing.assert_allclose(actual.T @ actual, np.eye(40), atol=1e-6)
    np.testing.assert_allclose(actual, u @ v.T, atol=1e-4)


def test_moments_of_repeated_weighted_pairs_match_dense_products(rng, backend):
    x, y = rng.normal(size=(30, 5)).astype(np.float32), rng.normal(size=(40, 7)).astype(np.float32)
    pairs = Pairs(rng.integers(30, size=60), rng.integers(40, size=60), rng.random(60))
    spaces = (Space(Vectors(range(len(rows)), rows), backend) for rows in (x, y))
    left, right = x[pairs.source], y[pairs.target]
    for actual, (a, b) in zip(Problem(*spaces).moments(pairs), [(left, left), (left, right), (right, right)]):
        np.testing.assert_allclose(actual, a.T * pairs.weights @ b, atol=1e-4)


def test_partial_principal_axes_match_leading_axes_of_full_decomposition(rng):
    rows = rng.normal(size=(900, 420)) * np.arange(1, 421) ** -0.5
    (values, axes), (all_values, all_axes) = compute_principal_axes(rows, 96), compute_principal_axes(rows)
    assert axes.shape == (420, 96)
    np.testing.assert_allclose(values[:20], all_values[:20], rtol=1e-2)
    np.testing.assert_allclose(axes[:, :5], all_axes[:, :5], atol=1e-3)


@pytest.mark.parametrize("pair_count", [20, 200])
def test_cross_product_matches_dense_product_for_few_and_many_pairs(rng, backend, pair_count):
    x, y = rng.normal(size=(2, 40, 5)).astype(np.float32)
    pairs = Pairs(*rng.integers(30, size=(2, pair_count)), rng.random(pair_count))
    problem = Problem(*(Space(Vectors(["w"] * 40, rows), backend) for rows in (x, y)))
    np.testing.assert_allclose(problem.cross(pairs), x[pairs.source].T * pairs.weights @ y[pairs.target], atol=1e-4)
