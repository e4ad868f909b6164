"""Tests of the approximate search against the exact one."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from isogloss.compute import TopKRequest, get_backend
from isogloss.compute.int8_tile import get_instruction_set
from isogloss.core.arrays import normalize_rows
from isogloss.retrieval import approximate_search
from isogloss.retrieval.approximate_search import as_approximate

pytestmark = pytest.mark.skipif(not get_instruction_set(), reason="this processor has no int8 kernel")

EXACT = get_backend("cpu")
APPROXIMATE = as_approximate(EXACT)
ROW_COUNT, DIMENSION_COUNT = 3000, 70


@pytest.fixture(autouse=True)
def probe_counts(monkeypatch):
    """Make these small matrices use cells, and return a list that collects (probe count, cell count)."""
    counts, choose_probe_count = [], approximate_search._choose_probe_count

    def record_probe_count(cell_scores, neighbour_cells):
        counts.append((choose_probe_count(cell_scores, neighbour_cells), cell_scores.shape[1]))
        return counts[-1][0]

    monkeypatch.setattr(approximate_search, "MIN_PROBED_ELEMENTS", 0)
    monkeypatch.setattr(approximate_search, "_choose_probe_count", record_probe_count)
    return counts


def make_rows(kind):
    """Return unit queries and candidates of the given `kind`."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2 * ROW_COUNT, DIMENSION_COUNT))
    if kind == "clustered":
        rows += 1.5 * rng.normal(size=(40, DIMENSION_COUNT))[rng.integers(40, size=len(rows))]
    elif kind == "duplicates":
        rows[: -ROW_COUNT // 4] = rows[rng.integers(5, size=len(rows) - ROW_COUNT // 4)]
    elif kind == "identical":
        rows[ROW_COUNT:] = rows[0]
    elif kind == "zero rows":
        rows[::2] = 0
    return np.split(normalize_rows(np.float32(rows)), 2)


def measure_recall(x, y, result, k, offsets=0):
    """Return the fraction of the first `k` results that reach the exact k-th score, so that ties count as found."""
    scores = x @ y.T - offsets
    return np.mean(np.take_along_axis(scores, result.indices[:, :k], 1) >= np.sort(scores)[:, -k, None] - 1e-6)


@pytest.mark.parametrize("kind", ["clustered", "unclustered", "duplicates", "identical", "zero rows"])
def test_results_are_distinct_sorted_and_mostly_exact(kind):
    x, y = make_rows(kind)
    offsets = np.linspace(0, 0.05, len(y), dtype=np.float32)
    forward, backward = APPROXIMATE.search_top_k(x, y, [TopKRequest(24, offsets)], [TopKRequest(24)])
    for queries, candidates, result, shifts in (x, y, forward, offsets), (y, x, backward, 0 * offsets):
        expected_scores = np.take_along_axis(queries @ candidates.T - shifts, result.indices, 1)
        np.testing.assert_allclose(result.scores, expected_scores, atol=0.02)
        assert (np.diff(result.scores) <= 0).all()
        assert (np.diff(np.sort(result.indices)) > 0).all()
        assert measure_recall(queries, candidates, result, 10, shifts) > 0.7


def test_probe_count_adapts_to_clustering(probe_counts):
    for kind in "clustered", "unclustered":
        x, y = make_rows(kind)
        assert measure_recall(x, y, APPROXIMATE.top_k(x, y, 3), 3) > 0.8
    (clustered, cell_count), (unclustered, _) = probe_counts
    assert clustered <= cell_count / 5
    assert unclustered >= cell_count / 2


def test_single_cell_finds_nearly_every_neighbour(monkeypatch):
    monkeypatch.setattr(approximate_search, "MIN_PROBED_ELEMENTS", 10**9)
    x, y = make_rows("unclustered")
    assert measure_recall(x, y, APPROXIMATE.top_k(x, y, 10), 10) > 0.97


def test_query_in_small_cell_gets_k_valid_results():
    x, y = make_rows("clustered")
    x[:5] = y[:5] = np.eye(1, DIMENSION_COUNT) * 5
    result = APPROXIMATE.top_k(x, y, 64)
    assert np.isfinite(result.scores).all()
    assert (np.diff(np.sort(result.indices)) > 0).all()
    assert set(result.indices[0, :5]) == set(range(5))


def test_results_do_not_depend_on_thread_count():
    x, y = make_rows("clustered")
    with threadpool_limits(1):
        expected = APPROXIMATE.top_k(x, y, 10)
    with threadpool_limits(3):
        np.testing.assert_equal(APPROXIMATE.top_k(x, y, 10), expected)


def test_small_search_and_large_k_are_exact():
    x, y = make_rows("unclustered")
    for arguments in (x[:100], y, 5), (x, y[:500], 5), (x[:300], y, 100):
        np.testing.assert_equal(APPROXIMATE.top_k(*arguments), EXACT.top_k(*arguments))


def test_nan_raises_floating_point_error():
    x, y = make_rows("clustered")
    x[3] = np.nan
    with pytest.raises(FloatingPointError):
        APPROXIMATE.top_k(x, y, 3)
