"""Exact maximum-weight assignment between two sets of vectors, without an n x m matrix of floats."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from isogloss.compute import Backend, DeviceMatrix, get_backend
from isogloss.compute.bound_table import CandidateLists
from isogloss.compute.threads import limit_blas_threads
from isogloss.core.arrays import Floats, Indices, find_first_duplicates
from isogloss.core.errors import InputError
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.core.vectors import find_invalid_row
from isogloss.matching.auction_solver import Auction, AuctionCache


@dataclass(frozen=True, eq=False)
class Assignment:
    """A one-to-one matching of the rows of x to the rows of y.

    Attributes:
        columns: The index in y of each row of x, or -1 for the unmatched rows when y has fewer rows.
        prices: The dual variable of each row of the longer matrix (y, if equal). Pass them to `assign` to warm-start.
        total: The sum of the matched similarities.
        gap: The duality gap: no assignment exceeds `total` by more, up to float32 rounding of the products.
    """

    columns: Indices
    prices: Floats
    total: float
    gap: float

    @property
    def pairs(self) -> Pairs:
        """The matched (row of x, row of y) pairs."""
        return Pairs(np.arange(len(self.columns)), self.columns)[self.columns >= 0]


def assign(
    x: ArrayLike,
    y: ArrayLike,
    *,
    pinned: Iterable[tuple[int, int]] = (),
    prices: ArrayLike | None = None,
    device: str = "cpu",
) -> Assignment:
    """Return the assignment that maximizes the sum of `x[i] @ y[columns[i]]`, using each row at most once.

    Args:
        x: A matrix of shape (n, d).
        y: A matrix of shape (m, d). Every row of the shorter matrix is matched.
        pinned: (row of x, row of y) pairs that the assignment must contain.
        prices: The `Assignment.prices` of a similar problem, of shape (max(n, m),), to warm-start from.
        device: The device that computes the matrix products.

    Raises:
        InputError: If the shapes disagree, a value is not finite, or `pinned` is not a valid partial matching.
    """
    left, right = (np.asarray(matrix, np.float32) for matrix in (x, y))
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[1]:
        raise InputError(f"x and y must be matrices of equal width, got shapes {left.shape} and {right.shape}.")
    for name, matrix in (("x", left), ("y", right)):
        if (row := find_invalid_row(matrix)) is not None:
            raise InputError(f"{name} must be finite, got NaN or a value that overflows float32 in row {row}.")
    pins = Pairs.of(pinned)
    valid_pins = pins[(pins.source >= 0) & (pins.target >= 0)].within(len(left), len(right)).one_to_one()
    if len(valid_pins) < len(pins):
        raise InputError(
            f"pinned must index rows that exist in x ({len(left)} rows) and y ({len(right)} rows), each at most once, "
            f"got {len(pins) - len(valid_pins)} of {len(pins)} pairs that do not."
        )
    initial, size = None if prices is None else np.asarray(prices, np.float64), max(len(left), len(right))
    if initial is not None and (initial.shape != (size,) or not np.isfinite(initial).all()):
        raise InputError(
            f"prices must have shape ({size},), a finite value for each row of the longer matrix, "
            f"got shape {initial.shape} with {np.isfinite(initial).sum()} finite values."
        )
    backend = get_backend(device)
    with limit_blas_threads():
        return solve_assignment(backend, backend.to_device(left), backend.to_device(right), pins, initial)


def solve_assignment(
    backend: Backend,
    x: DeviceMatrix,
    y: DeviceMatrix,
    pinned: Pairs | None = None,
    prices: Floats | None = None,
    cache: AuctionCache | None = None,
) -> Assignment:
    """Return `assign(x, y, pinned=pinned, prices=prices)` for validated matrices that are on `backend`'s device.

    `cache` is read and then updated. It saves searches if the rows have moved little, and the result stays exact.
    """
    columns = np.full(len(x), -1)
    pinned = NO_PAIRS if pinned is None else pinned
    if len(x) > len(y):
        transposed = solve_assignment(backend, y, x, pinned.reversed(), prices, cache)
        columns[transposed.columns] = np.arange(len(y))
        return Assignment(columns, transposed.prices, transposed.total, transposed.gap)
    columns[pinned.source] = pinned.target
    free_rows, free_columns = np.flatnonzero(columns < 0), np.setdiff1d(np.arange(len(y)), pinned.target)
    final_prices, gap = np.zeros(len(y)), 0.0
    if len(free_rows):
        matrices = (x[free_rows], y[free_columns]) if len(pinned) else (x, y)
        initial_prices = None if prices is None else prices[free_columns]
        assigned, final_prices[free_columns], gap = _solve_unpinned(backend, *matrices, initial_prices, cache)
        columns[free_rows] = free_columns[assigned]
    total = backend.compute_row_dots(x, y[columns]).sum(dtype=np.float64)
    return Assignment(columns, final_prices, float(total), gap)


def _solve_unpinned(
    backend: Backend, x: DeviceMatrix, y: DeviceMatrix, prices: Floats | None, cache: AuctionCache | None
) -> tuple[Indices, Floats, float]:
    """Return (each row's column, column prices, duality gap) for `len(x) <= len(y)`, merging duplicates in `y`."""
    duplicates = find_first_duplicates(backend.to_host(y))
    unique_indices, inverse, capacities = np.unique(duplicates, return_inverse=True, return_counts=True)
    if len(unique_indices) == 1:
        return np.arange(len(x)), np.zeros(len(y)), 0.0
    unique_y = y[unique_indices] if len(unique_indices) < len(y) else y
    auction = Auction(backend, x, unique_y, capacities, None if prices is None else prices[unique_indices])
    if cache is not None:
        auction.load_candidates(cache)
    columns, gap = inverse.argsort(kind="stable")[auction.run_scaling_phases()], auction.compute_duality_gap()
    if cache is not None:
        cache.x, cache.y, cache.prices = x, unique_y, auction.prices
        cache.candidates = CandidateLists(*auction.candidates[:3])
    return columns, (auction.prices - auction.prices.min())[inverse], gap
