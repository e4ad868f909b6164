"""Tests of the `Backend` contract against dense NumPy, and of the thread helpers."""

import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.special import logsumexp
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

from isogloss.compute import CsrMatrix, TopKRequest, cpu_backend, cpu_search, get_backend
from isogloss.compute.cpu_backend import CpuBackend
from isogloss.compute.threads import limit_blas_threads, map_parallel, split_range
from isogloss.core.errors import InputError

sizes = st.integers(1, 150)


@pytest.fixture(autouse=True)
def shrink_block_sizes(monkeypatch):
    monkeypatch.setattr(cpu_backend, "PRODUCT_ROW_COUNT", 40)
    monkeypatch.setattr(cpu_backend, "PRODUCT_COLUMN_COUNT", 70)
    monkeypatch.setattr(cpu_backend, "BLOCK_ROW_COUNT", 50)
    monkeypatch.setattr(cpu_backend, "MAX_SMALL_QUERY_COUNT", 20)
    monkeypatch.setattr(cpu_backend, "SMALL_QUERY_BLOCK_SIZE", 60)
    monkeypatch.setattr(cpu_search, "BLOCK_ROW_COUNT", 40)
    monkeypatch.setattr(cpu_search, "BLOCK_COLUMN_COUNT", 70)
    monkeypatch.setattr(cpu_search, "QUANTIZATION_BATCH_ELEMENTS", 900)
    monkeypatch.setattr(cpu_search, "MIN_INT8_SIZE", 5)
    monkeypatch.setattr(cpu_search, "MAX_RESCORE_FRACTION", 0.9)
    monkeypatch.setattr(cpu_search, "THRESHOLD_SAMPLE_STRIDE", 2)
    monkeypatch.setattr(cpu_search, "MIN_K_FOR_THRESHOLD_SAMPLE", 3)


@pytest.fixture(autouse=True)
def shrink_tile_size(monkeypatch, request):
    if "backend" in request.fixturenames and not isinstance(backend := request.getfixturevalue("backend"), CpuBackend):
        monkeypatch.setattr(backend, "max_tile_elements", 3000)


def make_random_arrays(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


@given(n=sizes, m=sizes, k=st.integers(1, 40), seed=st.integers(0, 99))
def test_search_top_k_matches_dense_sort(backend, n, m, k, seed):
    x, y, x_offsets, y_offsets = make_random_arrays(seed, (n, 7), (m, 7), n, m)
    actual = backend.search_top_k(
        backend.to_device(x),
        backend.to_device(y),
        [TopKRequest(k), TopKRequest(k, y_offsets)],
        [TopKRequest(k, x_offsets)],
    )
    for (indices, scores), dense in zip(actual, [x @ y.T, x @ y.T - y_offsets, y @ x.T - x_offsets], strict=True):
        np.testing.assert_allclose(scores, -np.sort(-dense, axis=1)[:, :k], atol=1e-5)
        np.testing.assert_allclose(np.take_along_axis(dense, indices, axis=1), scores, atol=1e-5)


@given(n=sizes, m=sizes, k=st.integers(1, 40), seed=st.integers(0, 99))
def test_initial_thresholds_do_not_change_results(backend, n, m, k, seed):
    x, y, x_offsets, y_offsets = make_random_arrays(seed, (n, 7), (m, 7), n, m)
    x, y = backend.to_device(x.round()), backend.to_device(y.round())  # integers give exact products and many ties
    with_thresholds = backend.search_top_k(
        x, y, [TopKRequest(k, y_offsets.round(), 4 * x_offsets)], [TopKRequest(k, None, 4 * y_offsets.round())]
    )
    np.testing.assert_equal(with_thresholds[0], backend.top_k(x, y, k, y_offsets.round()))
    np.testing.assert_equal(with_thresholds[1], backend.search_top_k(x, y, [], [TopKRequest(k)])[0])


def test_search_breaks_ties_by_lowest_index(backend):
    rows = backend.to_device(np.tile(np.eye(40), (4, 1)))
    for actual in backend.search_top_k(rows, rows, [TopKRequest(3)], [TopKRequest(3)]):
        assert actual.indices[45].tolist() == [5, 45, 85]


def test_empty_input_returns_empty_neighbours_and_zero_cross_product(backend):
    rows = backend.to_device(np.eye(4))
    assert backend.top_k(rows[:0], rows, 2).indices.shape == (0, 2)
    assert backend.compute_cross_product(rows[:0], rows[:0]).tolist() == np.zeros((4, 4)).tolist()


@given(n=sizes, m=sizes, candidate_count=st.integers(1, 9))
def test_matrix_operations_match_numpy(backend, n, m, candidate_count):
    x, y, matrix, weights = make_random_arrays(n, (n, 6), (m, 6), (6, 4), (n, candidate_count))
    candidates = np.random.default_rng(m).integers(m, size=(n, candidate_count))
    left, right, mapped, sparse = (
        backend.to_device(x),
        backend.to_device(y),
        x @ matrix,
        CsrMatrix.from_row_lists(candidates, weights),
    )
    for actual, expected in [
        (
            backend.to_host(backend.project_rows(left, matrix, unit=True)),
            mapped / np.linalg.norm(mapped, axis=1)[:, None],
        ),
        (backend.compute_cross_product(left, left, abs(weights[:, 0])), x.T @ (x * abs(weights[:, :1]))),
        (
            backend.compute_cross_product(left, backend.to_device(mapped), abs(weights[:, 0])),
            x.T @ (mapped * abs(weights[:, :1])),
        ),
        (backend.compute_product(left, right), x @ y.T),
        (backend.compute_similarities(left, right, candidates), np.einsum("id,icd->ic", x, y[candidates])),
        (
            backend.to_host(backend.multiply_sparse(sparse, right)),
            np.einsum("ic,icd->id", weights, y[candidates]),
        ),
        (backend.compute_log_sum_exp(left, right, 30), logsumexp(30 * x @ y.T, axis=1)),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-4)


def test_multiply_sparse_adds_to_accumulator(backend):
    y, accumulator, dense = make_random_arrays(0, (30, 7), (12, 7), (12, 30))
    dense *= np.arange(30) < np.arange(12)[:, None]  # row i has i entries
    sparse = csr_array(dense)
    actual = backend.multiply_sparse(
        CsrMatrix(sparse.indptr, sparse.indices, sparse.data),
        backend.to_device(y),
        backend.to_device(accumulator.copy()),
    )
    np.testing.assert_allclose(backend.to_host(actual), accumulator + dense @ y, atol=1e-5)


def test_cpu_results_are_bitwise_equal_for_any_thread_count():
    # Non-integer values, since sums of small integers are exact in any order.
    x, y, weights = make_random_arrays(0, (500, 70), (400, 70), 500)
    backend, results = get_backend("cpu"), []
    for thread_count in (1, 2, 5):
        with threadpool_limits(thread_count):
            results.append(
                [
                    backend.search_top_k(x, y, [TopKRequest(9)], [TopKRequest(9)]),
                    backend.top_k(x[:7], y, 9),
                    backend.compute_cross_product(x, x, abs(weights)),
                    backend.compute_log_sum_exp(x, y, 0.1),
                ]
            )
    np.testing.assert_equal(results[1:], [results[0]] * 2)


def test_map_parallel_restores_thread_limits_after_error():
    with threadpool_limits(3):  # a limit of 1 would look restored even if it were not
        expected = threadpool_info()
        with pytest.raises(ZeroDivisionError):
            map_parallel(lambda number: 1 / number, [1, 0, 2])
        assert threadpool_info() == expected


@pytest.mark.skipif(not ThreadpoolController().select(user_api="blas").info(), reason="needs a controllable BLAS")
def test_map_parallel_runs_items_concurrently_with_one_blas_thread():
    barrier = threading.Barrier(3, timeout=30)

    def get_blas_thread_count(_):
        barrier.wait()
        with limit_blas_threads():  # a nested exit must not lift the limit
            pass
        return min(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")

    with threadpool_limits(3):
        assert map_parallel(get_blas_thread_count, range(3)) == [1, 1, 1]


@given(length=st.integers(0, 5000), size=st.integers(1, 700))
def test_split_range_partitions_range_within_max_size(length, size):
    parts = [range(length)[block] for block in split_range(length, size)]
    assert [i for part in parts for i in part] == list(range(length))
    assert all(0 < len(part) <= size for part in parts)


def test_unavailable_device_raises_input_error(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    with pytest.raises(InputError, match="'cuda' is not available"):
        get_backend("cuda")


def test_nested_map_parallel_releases_references():
    def is_array_freed(_):
        rows = np.ones(9)
        map_parallel(rows.__getitem__, range(9))
        reference = weakref.ref(rows)
        del rows
        return reference() is None

    with threadpool_limits(2):
        assert sum(map_parallel(is_array_freed, range(200))) > 190


@pytest.mark.skipif(not ThreadpoolController().select(user_api="blas").info(), reason="needs a controllable BLAS")
def test_thread_without_items_runs_nested_items_of_another_thread():
    has_started, barrier = threading.Event(), threading.Barrier(2, timeout=10)

    def run_item(_):
        if threading.current_thread() is threading.main_thread():
            return has_started.wait(10)
        has_started.set()
        return sorted(map_parallel(lambda _: barrier.wait(), range(2)))  # needs the main thread too

    with threadpool_limits(2):
        assert [0, 1] in map_parallel(run_item, range(2))
