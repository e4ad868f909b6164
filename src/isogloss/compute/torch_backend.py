"""The torch backend, for CUDA, Apple's MPS, and the CPU."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isogloss.compute.backend import Backend, CsrMatrix, DeviceArray, Neighbours, TopKRequest, as_numpy
from isogloss.compute.threads import split_range
from isogloss.compute.torch_search import TileSearch, search_tiles
from isogloss.core.arrays import Floats, Indices
from isogloss.core.errors import InputError

# All set by hand.
MAX_TILE_ELEMENTS = {"cpu": 1 << 22, "mps": 1 << 26, "cuda": 1 << 29}  # of an intermediate matrix, by device type
MIN_TILE_ELEMENTS = 1 << 12  # an out-of-memory error at this limit is raised
SUM_BLOCK_SIZE = 2048  # the terms in a float32 partial sum, which limits its rounding error
PERTURBATION = 1e-11  # the standard deviation of the noise that is added to a matrix of Frobenius norm 1
MIN_SINGULAR_VALUE = 1e-16  # of that perturbed matrix; a smaller one has a probability of about sqrt(d) / 10 ** 5
FULL_PRECISION_SETTINGS: list[tuple[Any, str, object]] = [
    (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
    (torch.backends.mkldnn.matmul, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", False),
    (torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
]

_settings_lock = threading.RLock()


@contextmanager
def _force_full_precision() -> Iterator[None]:
    """Disable TF32, autocast and gradients until exit. A lock is held, since some settings are process-wide."""
    with _settings_lock, ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device_type in filter(torch.is_autocast_enabled, MAX_TILE_ELEMENTS):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        for owner, name, value in FULL_PRECISION_SETTINGS:
            if (previous := getattr(owner, name)) not in {value, "none"}:
                stack.callback(setattr, owner, name, previous)
                setattr(owner, name, value)
        yield


def _compute_newton_scales() -> list[float]:
    """Return the factors by which the Newton-Schulz iterations scale their matrix (Chen and Chow 2014).

    Each is optimal for singular values in [lower, 1]. A floor of 0.1 on `lower` keeps the iteration stable.
    """
    scales, lower = [], MIN_SINGULAR_VALUE
    while lower < 1 - 1e-10:
        floor = max(lower, 0.1)
        scales.append(scale := math.sqrt(3 / (1 + floor + floor**2)))
        lower = min(scale * value * (3 - (scale * value) ** 2) / 2 for value in (lower, 1))
    return scales


NEWTON_SCALES = _compute_newton_scales()


class TorchBackend(Backend):
    """A `Backend` on the torch `device`. Results have float32 accuracy, whatever the caller's torch settings."""

    is_accelerator = True

    def __init__(self, device: str) -> None:
        self.name, self.device = device, torch.device(device)
        device_counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.backends.mps.is_available()}
        if (self.device.index or 0) >= device_counts[self.device.type]:
            raise InputError(f"Device {device!r} is not available to torch {torch.__version__}. Use --device cpu.")
        self.sum_dtype = torch.float32 if self.device.type == "mps" else torch.float64
        self.max_tile_elements = MAX_TILE_ELEMENTS[self.device.type]

    def _retry_out_of_memory[Result](self, function: Callable[[], Result]) -> Result:
        """Return `function()`. An out-of-memory error halves `max_tile_elements` for a retry and all later calls."""
        while True:
            try:
                return function()
            except RuntimeError as error:  # MPS does not raise torch.OutOfMemoryError
                if self.max_tile_elements <= MIN_TILE_ELEMENTS or "out of memory" not in str(error):
                    raise
                self.max_tile_elements //= 2

    def _map_strips(self, row_count: int, elements_per_row: int, function: Callable[[slice], Tensor]) -> Tensor:
        """Return the concatenated `function(strip)` for slices of `range(row_count)` within `max_tile_elements`."""

        def concatenate_strips() -> Tensor:
            strip_size = max(1, self.max_tile_elements // max(1, elements_per_row))
            return torch.cat([function(strip) for strip in split_range(max(1, row_count), strip_size)])

        return self._retry_out_of_memory(concatenate_strips)

    def _upload_array(self, array: DeviceArray, dtype: str) -> Tensor:
        """Return `array` as a contiguous tensor of `dtype` on the device."""
        if not isinstance(array, Tensor):
            # CUDA copies pageable memory to a staging buffer before it returns, so it need not wait for queued work.
            is_cuda = self.device.type == "cuda"
            return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(self.device, non_blocking=is_cuda)
        return array.to(dtype=getattr(torch, dtype)).contiguous()

    def map_parallel[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Run `function` on `items` serially: torch has its own thread pool, and MPS is not thread-safe."""
        return [function(item) for item in items]

    def force_full_precision(self) -> AbstractContextManager[None]:
        return _force_full_precision()

    def to_device(self, matrix: Floats) -> Tensor:
        return self._upload_array(matrix, "float32")

    def to_device_indices(self, indices: Indices) -> Tensor:
        return self._upload_array(indices, "int64")

    @_force_full_precision()
    def project_rows(self, rows: Tensor, matrix: Floats | None, unit: bool = False) -> Tensor:
        mapped = rows if matrix is None else rows @ self.to_device(matrix)
        return torch.nn.functional.normalize(mapped, dim=1, eps=1e-30) if unit else mapped

    @_force_full_precision()
    def compute_cross_product_on_device(self, x: Tensor, y: Tensor, weights: Floats | None = None) -> Tensor:
        left = x if weights is None else x * self.to_device(weights)[:, None]
        # One batched product has enough tiles to fill a GPU, but stores a partial sum for each block.
        block_size = max(SUM_BLOCK_SIZE, x.shape[1], y.shape[1])
        stop = len(x) - len(x) % block_size
        left_blocks, right_blocks = (
            torch.unflatten(rows[:stop], 0, (stop // block_size, block_size)) for rows in (left, y)
        )
        return (left_blocks.mT @ right_blocks).sum(dim=0, dtype=self.sum_dtype) + left[stop:].T @ y[stop:]

    @_force_full_precision()
    def orthogonalize_on_device(self, matrix: DeviceArray) -> Tensor | None:
        """Return the polar factor of `matrix` by Newton-Schulz iteration, or None if the device has no float64.

        The iteration count is fixed, because a convergence check would wait for the device. A perturbation far
        below the float32 rounding error of `matrix` gives it full rank, so that the iteration always converges.
        """
        if self.sum_dtype != torch.float64:
            return None
        factor = self._upload_array(matrix, "float64")
        factor = factor / torch.linalg.matrix_norm(factor).clamp(min=1e-100)
        generator = torch.Generator(self.device).manual_seed(0)
        factor += torch.empty_like(factor).normal_(std=PERTURBATION, generator=generator)
        for scale in NEWTON_SCALES:
            factor = torch.addmm(factor, factor, factor.T @ factor, beta=1.5 * scale, alpha=-0.5 * scale**3)
        return factor

    def search_top_k(
        self, x: Tensor, y: Tensor, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        results = [Neighbours(*map(as_numpy, side)) for side in self.search_top_k_on_device(x, y, forward, backward)]
        if any(np.isnan(result.scores).any() for result in results):
            raise FloatingPointError("a similarity score is NaN")
        return results

    @_force_full_precision()
    def search_top_k_on_device(
        self, x: Tensor, y: Tensor, forward: Sequence[TopKRequest], backward: Sequence[TopKRequest] = ()
    ) -> list[Neighbours]:
        searches = [
            TileSearch(
                request.k,
                x.new_zeros(len(candidates)) if request.offsets is None else self.to_device(request.offsets),
                None if request.depths is None else self.to_device_indices(request.depths),
                is_backward,
            )
            for requests, candidates, is_backward in ((forward, y, False), (backward, x, True))
            for request in requests
        ]
        return self._retry_out_of_memory(lambda: search_tiles(x, y, searches, self.max_tile_elements))

    @_force_full_precision()
    def compute_similarities(self, x: Tensor, y: Tensor, candidates: Indices) -> Floats:
        indices = self.to_device_indices(candidates)
        scores = self._map_strips(
            len(x), indices.shape[1] * y.shape[1], lambda strip: y[indices[strip]] @ x[strip, :, None]
        )
        return self.to_host(scores[:, :, 0])

    @_force_full_precision()
    def multiply_sparse(self, sparse: CsrMatrix, y: Tensor, accumulator: Tensor | None = None) -> Tensor:
        columns, indptr = self.to_device_indices(sparse.indices), self.to_device_indices(sparse.indptr)
        weights = self.to_device(sparse.data)
        sums = torch.nn.functional.embedding_bag(columns, y, indptr[:-1], mode="sum", per_sample_weights=weights)
        return sums if accumulator is None else accumulator.add_(sums)

    @_force_full_precision()
    def compute_log_sum_exp(self, x: Tensor, y: Tensor, scale: float) -> Floats:
        sums = self._map_strips(len(x), len(y), lambda strip: torch.logsumexp(scale * x[strip] @ y.T, dim=1))
        return self.to_host(sums).astype(np.float64)
