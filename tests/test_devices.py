"""Tests that results stay on a torch device, and that they equal the CPU's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import isogloss
from isogloss.compute import TopKRequest, as_numpy, get_backend, torch_search
from isogloss.core.arrays import normalize_rows
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps
from isogloss.matching.neighbours import NeighbourMatcher
from isogloss.matching.transport import SinkhornMatcher
from isogloss.methods.catalogue import get_method
from isogloss.normalize import Step, apply_transform
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem
from isogloss.space import Space
from tests.spaces import make_rotated_spaces

CPU = get_backend("cpu")


@pytest.fixture
def torch_backend(backend):
    if not backend.is_accelerator:
        pytest.skip("needs a torch device")
    return backend


def make_unit_rows(rng, *row_counts, dimensions=12):
    return [normalize_rows(rng.normal(size=(count, dimensions)).astype(np.float32)) for count in row_counts]


@pytest.fixture
def transfers():
    """Yield a list of the torch operations that copy data between the host and a GPU, whatever the actual device."""
    names = []

    class RecordDownloads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in {"numpy", "tolist", "__array__"}:
                names.append("download")
            return function(*args, **kwargs or {})

    class RecordOthers(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.lift_fresh.default:
                names.extend(["upload"] * bool(args[0].ndim))  # a scalar is passed as a kernel argument
            elif function is torch.ops.aten.index.Tensor:
                names.extend("mask" for index in args[1] if index is not None and index.dtype == torch.bool)
            elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags):
                names.append(function.__name__)
            return function(*args, **kwargs or {})

    with RecordDownloads(), RecordOthers():
        yield names


def test_transfer_fixture_records_each_kind_of_transfer(transfers):
    rows = torch.from_numpy(np.ones(3))
    rows[np.arange(2)], rows[rows > 0], rows.nonzero(), float(rows[0]), rows.numpy()
    assert transfers == ["upload", "upload", "mask", "nonzero.default", "_local_scalar_dense.default", "download"]


def test_vecmap_iteration_uploads_ranks_and_downloads_only_objective(torch_backend, transfers):
    if torch_backend.name == "mps":
        pytest.skip("without float64, the rotation is fitted on the host")
    iterations = []

    def collect_transfers(progress):
        if progress.record:
            iterations.append(transfers.copy())
            transfers.clear()

    method = get_method("vecmap-unsupervised").with_settings({"max_iterations": 2, "vocabulary_cutoff": 200})
    problem = Problem(*(Space(vectors, torch_backend) for vectors in make_rotated_spaces()[:2]))
    method.solve(problem, Context.of(0, collect_transfers))
    assert iterations[1:] == [["upload", "_local_scalar_dense.default"]] * 9


@pytest.mark.parametrize("direction", ["forward", "backward", "union", "mutual"])
@pytest.mark.parametrize(("level", "k"), [(1, 10), (0.1, 10), (0.003, 0), (0.999, 3)])
def test_device_matching_equals_cpu_matching(torch_backend, rng, direction, level, k):
    x, y = make_unit_rows(rng, 300, 270)
    x[:40], y = -abs(x[:40]), abs(y)  # these queries have only negative scores
    actual, expected = (
        NeighbourMatcher(backend, np.random.default_rng(1), direction, k)(*map(backend.to_device, (x, y)), level)
        for backend in (torch_backend, CPU)
    )
    mismatch_count = (~actual.pairs.among(expected.pairs)).sum() + (~expected.pairs.among(actual.pairs)).sum()
    assert mismatch_count <= 0.01 * len(expected.pairs)  # rounding can swap near ties
    assert actual.objective == pytest.approx(expected.objective, abs=1e-6)


def test_nan_rows_raise_in_search_and_in_matching(backend, rng):
    x, y = make_unit_rows(rng, 100, 90)
    x[7, 3] = np.nan
    x, y = backend.to_device(x), backend.to_device(y)
    with pytest.raises(FloatingPointError, match="NaN"):
        backend.top_k(x, y, 3)
    with pytest.raises(FloatingPointError, match="NaN"):
        NeighbourMatcher(backend, rng)(x, y, 0.5)


def test_pairs_and_maps_are_numpy_arrays_on_every_device(backend, rng):
    problem = Problem(*(Space(vectors, backend) for vectors in make_rotated_spaces()[:2]))
    matcher, events = NeighbourMatcher(backend, rng), []
    pairs = matcher(*problem.mapped(Maps(), 100), 1.0).pairs
    maps = procrustes(problem, pairs)
    np.testing.assert_allclose(problem.cross(pairs), problem.cross(Pairs(pairs.source, pairs.target)), atol=1e-3)
    np.testing.assert_allclose(problem.cross(pairs.weighted(2)), 2 * problem.cross(pairs), atol=1e-3)
    assert len(replace(pairs, source=pairs.source[:3], target=pairs.target[:3])) == 3
    stage = Stage("", 100, matcher, schedule=Schedule.rounds(2))
    result = run(problem, stage, maps, Context.of(0, events.append))
    for source, target in (maps, result.maps, events[-1].maps, (maps.source, maps.target), (maps[0], maps[1])):
        assert (type(source), target) == (np.ndarray, None)
    assert {type(array) for side in (pairs, result.pairs) for array in (side.source, side.target)} == {np.ndarray}


def test_depths_keep_leading_results_of_each_query(backend, rng):
    x, y = map(backend.to_device, make_unit_rows(rng, 150, 400))
    depths = rng.integers(1, 71, 150)
    actual = backend.search_top_k_on_device(x, y, [TopKRequest(70, depths=depths)])[0]
    is_valid = np.arange(70) < depths[:, None]
    np.testing.assert_equal(as_numpy(actual.indices)[is_valid], backend.top_k(x, y, 70).indices[is_valid])


def test_out_of_memory_error_shrinks_tiles(rng, monkeypatch):
    backend, search_tile = get_backend("torch-cpu"), torch_search.search_tile
    x, y = map(backend.to_device, make_unit_rows(rng, 300, 270))
    expected = backend.top_k(x, y, 5).indices

    def search_with_memory_limit(x, y, searches):
        if len(x) * len(y) > max_elements:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return search_tile(x, y, searches)

    monkeypatch.setattr(torch_search, "search_tile", search_with_memory_limit)
    max_elements = 20_000
    np.testing.assert_equal(backend.top_k(x, y, 5).indices, expected)
    max_elements = 0
    with pytest.raises(torch.OutOfMemoryError):
        backend.top_k(x, y, 5)


@pytest.mark.parametrize("shape", [(40, 40), (40, 25), (25, 40)])
@pytest.mark.parametrize("rank", [40, 10, 0])
def test_orthogonalize_on_device_maximizes_trace_at_any_rank(torch_backend, rng, shape, rank):
    if torch_backend.name == "mps":
        pytest.skip("the Newton-Schulz iteration needs float64")
    matrix = rng.normal(size=(shape[0], rank)) * np.geomspace(1, 1e-4, rank) @ rng.normal(size=(rank, shape[1]))
    actual = as_numpy(torch_backend.orthogonalize_on_device(matrix))
    np.testing.assert_allclose(np.linalg.svdvals(actual), 1, atol=1e-8)
    assert np.sum(actual * matrix) == pytest.approx(np.linalg.svdvals(matrix).sum(), rel=1e-7)


def test_transform_on_device_equals_host_transform(torch_backend, rng):
    matrix = rng.normal(size=(50, 8)).astype(np.float32)
    matrix[3] = 0
    arrays = {"unit": None, "center_rows": None, "subtract": 8, "scale": 8, "shrink": (8, 2), "multiply": (8, 5)}
    transform = tuple(Step(kind, shape and rng.normal(size=shape)) for kind, shape in arrays.items())
    vectors, expected = isogloss.Vectors(list(map(str, range(50))), matrix, "a"), apply_transform(transform, matrix)
    parent = Space(vectors, torch_backend, transform[:2])
    parent_rows = torch_backend.to_host(parent.get_top_rows()).copy()
    for space in (Space(vectors, torch_backend, transform), parent.append_steps(transform[2:])):
        np.testing.assert_allclose(torch_backend.to_host(space.get_top_rows()), expected, atol=1e-4)
    np.testing.assert_equal(torch_backend.to_host(parent.get_top_rows()), parent_rows)


@pytest.mark.parametrize("level", [20.0, 400.0])
def test_sinkhorn_plan_stays_on_device_and_equals_cpu_plan(torch_backend, rng, level):
    x, y = make_unit_rows(rng, 60, 50)
    actual, expected = (
        SinkhornMatcher(backend, sweeps=200, tolerance=0)(*map(backend.to_device, (x, y)), level)
        for backend in (torch_backend, CPU)
    )
    assert actual.pairs.mass.device.type == torch_backend.device.type
    np.testing.assert_allclose(as_numpy(actual.pairs.mass), expected.pairs.mass, atol=1e-3)
    assert actual.objective == pytest.approx(expected.objective, abs=1e-5)
