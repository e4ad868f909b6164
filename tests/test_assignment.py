import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import isogloss
from isogloss.compute import bound_table, get_backend
from isogloss.compute.int8_tile import get_instruction_set
from isogloss.matching import assignment, auction_solver
from isogloss.matching.transport import run_sinkhorn
from tests.spaces import make_rotation, normalize_rows

MATRIX_GENERATORS = {
    "gaussian": lambda rng, shape: rng.normal(size=shape),
    "ties": lambda rng, shape: rng.integers(-1, 2, size=shape),
    "duplicates": lambda rng, shape: rng.normal(size=(3, shape[1]))[rng.integers(3, size=shape[0])],
    "half duplicates": lambda rng, shape: rng.normal(size=shape)[rng.integers(-shape[0], shape[0], shape[0]).clip(0)],
    "zeros": lambda rng, shape: np.zeros(shape),
    "offset": lambda rng, shape: 5 + rng.normal(size=shape),
    "tiny": lambda rng, shape: 1e-9 * rng.normal(size=shape),
    "one large row": lambda rng, shape: rng.normal(size=shape) * np.where(np.arange(shape[0]) == 0, 1e3, 1)[:, None],
}


def assert_optimal(x, y, result, optimum=None):
    similarities = x.astype(np.float64) @ y.T
    optimum = similarities[linear_sum_assignment(similarities, maximize=True)].sum() if optimum is None else optimum
    rows = np.flatnonzero(result.columns >= 0)
    assert len(rows) == len(set(result.columns[rows])) == min(len(x), len(y))
    total = similarities[rows, result.columns[rows]].sum()
    tolerance = 3e-7 * float(np.linalg.norm(x[rows], axis=1) @ np.linalg.norm(y[result.columns[rows]], axis=1)) + 1e-30
    assert result.total == pytest.approx(total, abs=tolerance)
    assert total >= optimum - result.gap - 3 * tolerance
    max_similarity = np.prod([np.linalg.norm(side, axis=1).max() for side in (x, y)])
    assert 0 <= result.gap <= 5e-8 * max(len(x), len(y)) * (max_similarity or 1) + 3 * tolerance


@settings(max_examples=250)
@given(
    sizes=st.tuples(st.integers(1, 120), st.integers(1, 120)),
    square=st.booleans(),
    dimensions=st.sampled_from([1, 2, 3, 20]),
    kinds=st.tuples(*[st.sampled_from(list(MATRIX_GENERATORS))] * 2),
    depth=st.sampled_from([2, 8, 200]),
    dense_elements=st.sampled_from([0, 500, 10**6]),
    dense_columns=st.sampled_from([0, 200]),
    seed=st.integers(0, 999),
)
def test_assign_total_matches_linear_sum_assignment(
    monkeypatch, sizes, square, dimensions, kinds, depth, dense_elements, dense_columns, seed
):
    monkeypatch.setattr(auction_solver, "MIN_CANDIDATE_COUNT", depth)
    monkeypatch.setattr(auction_solver, "MAX_DENSE_ELEMENTS", dense_elements)
    monkeypatch.setattr(auction_solver, "MAX_DENSE_COLUMN_COUNT", dense_columns)
    monkeypatch.setattr(auction_solver, "MIN_REFRESH_BATCH_SIZE", 16)
    rng = np.random.default_rng(seed)
    x, y = (
        MATRIX_GENERATORS[kind](rng, (sizes[0] if square else n, dimensions)).astype(np.float32)
        for kind, n in zip(kinds, sizes)
    )
    assert_optimal(x, y, isogloss.assign(x, y))


@settings(max_examples=30)
@given(
    sizes=st.tuples(st.integers(64, 130), st.integers(64, 130)),
    kinds=st.tuples(*[st.sampled_from(list(MATRIX_GENERATORS))] * 2),
    table_bytes=st.sampled_from([0, 10**6]),
    error_deviations=st.sampled_from([4, -100]),  # the second makes the working thresholds far too low
    seed=st.integers(0, 999),
)
def test_assign_is_optimal_with_lists_from_byte_bounds(monkeypatch, sizes, kinds, table_bytes, error_deviations, seed):
    for name, value in {"MAX_DENSE_COLUMN_COUNT": 63, "MIN_CANDIDATE_COUNT": 6, "MIN_REFRESH_BATCH_SIZE": 16}.items():
        monkeypatch.setattr(auction_solver, name, value)
    monkeypatch.setattr(bound_table, "MAX_TABLE_BYTES", table_bytes)
    monkeypatch.setattr(bound_table, "ERROR_DEVIATIONS", error_deviations)
    rng = np.random.default_rng(seed)
    x, y = (MATRIX_GENERATORS[kind](rng, (n, 50)).astype(np.float32) for kind, n in zip(kinds, sizes))
    assert_optimal(x, y, isogloss.assign(x, y))


@pytest.mark.skipif(not get_instruction_set(), reason="needs int8 instructions")
@pytest.mark.parametrize("kind", MATRIX_GENERATORS)
def test_bound_table_thresholds_bound_all_unlisted_scores(rng, kind):
    x, y = (MATRIX_GENERATORS[kind](rng, (n, 70)).astype(np.float32) for n in (40, 333))
    similarities, rows = x @ y.T, rng.permutation(40)[:25]
    offsets = np.float32(similarities.std() * rng.random(333))
    lists = bound_table.BoundTable(x, y, get_instruction_set()).list_candidates(rows, 20, offsets)
    for row, columns, listed_similarities, threshold in zip(rows, *lists):
        is_listed = listed_similarities > -np.inf
        assert kind != "gaussian" or is_listed.sum() > 10
        np.testing.assert_allclose(
            listed_similarities[is_listed],
            similarities[row, columns[is_listed]],
            rtol=1e-3,
            atol=1e-5 * similarities.std(),
        )
        assert np.delete(similarities[row] - offsets, columns[is_listed]).max() <= threshold


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_assign_is_optimal_on_word_vectors_with_and_without_warm_start(sample, rng, device):
    x, y = normalize_rows(sample[0].matrix[:700]), normalize_rows(sample[0].matrix[700:1400])
    first = isogloss.assign(x, y, device=device)
    assert_optimal(x, y, first)
    assert first.gap < 1e-3
    perturbed = normalize_rows(x + 0.003 * rng.normal(size=x.shape))
    assert_optimal(perturbed, y, isogloss.assign(perturbed, y, prices=first.prices, device=device))


@pytest.mark.parametrize("shape", [(60, 60), (40, 90), (90, 40)])
def test_assign_is_optimal_from_arbitrary_initial_prices(rng, shape):
    x, y = (rng.normal(size=(n, 5)).astype(np.float32) for n in shape)
    assert_optimal(x, y, isogloss.assign(x, y, prices=100 * rng.normal(size=max(shape))))


def test_gap_equals_dual_bound_minus_total_at_large_epsilon(rng, monkeypatch):
    monkeypatch.setattr(auction_solver, "FINAL_EPSILON", auction_solver.INITIAL_EPSILON)
    x, y = rng.normal(size=(2, 200, 8)).astype(np.float32)
    result, similarities = isogloss.assign(x, y), x @ y.T
    loss = similarities[linear_sum_assignment(similarities, maximize=True)].sum() - result.total
    bound = (similarities - result.prices).max(axis=1).sum() + result.prices.sum()
    assert 0.1 < loss <= result.gap == pytest.approx(bound - result.total, abs=0.01)


def test_dual_objective_of_prices_equals_total(rng):
    x, y = rng.normal(size=(2, 200, 8)).astype(np.float32)
    result = isogloss.assign(x, y)
    assert (x @ y.T - result.prices).max(axis=1).sum() + result.prices.sum() == pytest.approx(result.total, abs=1e-2)


@pytest.mark.parametrize("shape", [(50, 50), (30, 50), (50, 30)])
def test_assign_keeps_pinned_pairs_and_optimizes_other_rows(rng, shape):
    x, y = (rng.normal(size=(n, 4)).astype(np.float32) for n in shape)
    result = isogloss.assign(x, y, pinned=[(0, 1), (1, 0)])
    rest = (x @ y.T)[2:, 2:].astype(np.float64)
    assert result.columns[:2].tolist() == [1, 0]
    assert_optimal(x, y, result, x[0] @ y[1] + x[1] @ y[0] + rest[linear_sum_assignment(rest, maximize=True)].sum())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_assign_matches_nothing_if_a_matrix_is_empty(shape):
    assert isogloss.assign(np.ones((shape[0], 2)), np.ones((shape[1], 2))).columns.tolist() == [-1] * shape[0]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.ones((3, 4)), {}, "equal width"),
        (np.full((3, 3), np.nan), {}, "NaN"),
        (np.eye(3), {"pinned": [(0, 1), (2, 1)]}, "at most once"),
        (np.eye(3), {"pinned": [(0, 3)]}, "rows that exist"),
        (np.eye(3), {"prices": [0, 1]}, "for each row"),
    ],
)
def test_assign_rejects_invalid_arguments(y, options, message):
    with pytest.raises(isogloss.InputError, match=message):
        isogloss.assign(np.eye(3), y, **options)


@pytest.mark.parametrize("row_count", [300, 260])
def test_sinkhorn_prices_give_nearly_optimal_dual_bound(rng, row_count):
    x, y = normalize_rows(rng.normal(size=(row_count, 8))), normalize_rows(1 + rng.normal(size=(300, 8)))
    prices = auction_solver.Auction(get_backend("cpu"), x, y, np.ones(300, np.int64), None).prices
    bounds = [(x @ y.T - duals).max(axis=1).sum() + duals.sum() for duals in (prices, np.zeros(300))]
    gap, gap_at_zero_prices = np.array(bounds) - isogloss.assign(x, y).total
    assert gap < gap_at_zero_prices / (5 if row_count == 300 else 1)


def test_sinkhorn_matches_naive_iteration(rng):
    logits, a, b = rng.normal(size=(30, 40)), rng.dirichlet(np.ones(30)), rng.dirichlet(np.ones(40))
    kernel, u = np.exp(logits), np.ones(30)
    for _ in range(200):
        u = a / (kernel @ (v := b / (u @ kernel)))
    np.testing.assert_allclose(
        run_sinkhorn(logits.astype(np.float32), a, b, tolerance=1e-6), u[:, None] * kernel * v, rtol=1e-3
    )


def test_low_temperature_sinkhorn_approaches_assignment_without_overflow(rng):
    x, y = (normalize_rows(rows) for rows in rng.normal(size=(2, 40, 10)))
    plan = run_sinkhorn(1000 * x @ y.T, max_iterations=20_000)
    assert np.mean(plan.argmax(axis=1) == isogloss.assign(x, y).columns) > 0.9


@pytest.mark.parametrize(("angle", "max_searched_fraction"), [(0.002, 0.5), (0.3, np.inf)])
def test_cached_candidates_save_searches_and_keep_the_optimum(rng, monkeypatch, angle, max_searched_fraction):
    for name, value in {"MAX_DENSE_COLUMN_COUNT": 0, "MIN_CANDIDATE_COUNT": 12, "MIN_REFRESH_BATCH_SIZE": 8}.items():
        monkeypatch.setattr(auction_solver, name, value)
    backend, cache, searched_counts = get_backend("cpu"), assignment.AuctionCache(), []
    x = normalize_rows(rng.normal(size=(300, 20)))
    y = normalize_rows(x + 0.3 * rng.normal(size=x.shape))
    prices = assignment.solve_assignment(backend, x, y, cache=cache).prices
    top_k = backend.top_k
    monkeypatch.setattr(backend, "top_k", lambda rows, *rest: searched_counts.append(len(rows)) or top_k(rows, *rest))
    x, y = (np.float32(rows @ make_rotation(20, rng, angle)) for rows in (x, y))
    actual = assignment.solve_assignment(backend, x, y, prices=prices + angle * rng.random(300), cache=cache)
    similarities = np.float64(x) @ y.T
    assert actual.total == pytest.approx(similarities[linear_sum_assignment(similarities, True)].sum(), abs=1e-4)
    assert sum(searched_counts) < max_searched_fraction * len(x)
