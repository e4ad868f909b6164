"""Soft matching by entropic optimal transport, for vocabularies whose dense plan fits in memory."""

from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np

from isogloss.compute import Backend, DeviceArray, DeviceMatrix, get_namespace
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.matching.base import Matching, TransportPlan

# All set by hand.
MAX_PLAN_SIZE = 20_000  # rows or columns; a square float32 plan of this size takes 1.6 GB
MAX_SCALING = 1e7  # a scaling beyond this or its inverse is absorbed into the potentials, to stay in float32's range
MIN_EXPONENT = -60.0  # avoids denormal numbers, which are many times slower


def check_plan_size(row_count: int, column_count: int) -> None:
    """Raise `InputError` if `row_count` or `column_count` exceeds `MAX_PLAN_SIZE`."""
    if (size := max(row_count, column_count)) > MAX_PLAN_SIZE:
        raise InputError(
            f"A transport plan takes at most {MAX_PLAN_SIZE:,} words a side, got {size:,}. Set `words` lower."
        )


def run_sinkhorn(
    logits: DeviceMatrix,
    row_mass: Floats | None = None,
    column_mass: Floats | Indices | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-3,
    potentials: DeviceArray | None = None,
) -> DeviceMatrix:
    """Return the transport plan `diag(u) @ exp(logits) @ diag(v)`, of shape (n, m), with the given marginals.

    The iterations run on the device of `logits`, which also holds `potentials` and the result.

    Args:
        logits: The negative cost divided by the regularization epsilon. float32, of shape (n, m).
        row_mass: The row sums, of shape (n,). The default is 1 for each row.
        column_mass: The column sums, of shape (m,). The default distributes the total row mass equally.
        max_iterations: The iteration limit. The row sums are exact after any iteration.
        tolerance: Stop when the L1 error of the column sums is at most this fraction of the total mass.
        potentials: The initial `log(v)`, float32 of shape (m,). It is overwritten with the final value.
    """
    xp, (n, m) = get_namespace(logits), logits.shape
    as_array = partial(xp.asarray, dtype=xp.float32, device=logits.device)
    row_mass = np.ones(n, np.float32) if row_mass is None else row_mass.astype(np.float32)
    a, b = as_array(row_mass), as_array(np.full(m, row_mass.sum() / m) if column_mass is None else column_mass)
    log_v = xp.zeros_like(b) if potentials is None else potentials
    plan, u, v = xp.empty_like(logits), xp.ones_like(a), xp.ones_like(b)
    blocks = split_range(n, max(256, (1 << 22) // m)) if xp is np else [slice(None)]  # torch has its own threads

    def build_kernel(block: slice) -> None:
        rows = xp.add(logits[block], log_v, out=plan[block])
        rows -= xp.amax(rows, axis=1, keepdims=True)
        xp.exp(xp.clip(rows, MIN_EXPONENT, None, out=rows), out=rows)

    def update_row_scalings(block: slice) -> DeviceArray:
        """Update `u[block]`, and return the block's column sums before scaling by `v`."""
        u[block] = a[block] / (plan[block] @ v)
        return u[block] @ plan[block]

    def apply_scalings(block: slice) -> None:
        plan[block] *= v
        plan[block] *= u[block, None]

    map_parallel(build_kernel, blocks)
    max_error = tolerance * b.sum()
    for iteration in range(1, max_iterations + 1):
        column_sums = v * reduce(xp.add, map_parallel(update_row_scalings, blocks))
        if iteration == max_iterations:
            break
        next_v = v * (b / column_sums.clip(1e-30)).clip(1 / MAX_SCALING, MAX_SCALING)
        checks = [abs(column_sums - b).sum() <= max_error, ((next_v > MAX_SCALING) | (next_v < 1 / MAX_SCALING)).any()]
        has_converged, needs_absorption = xp.stack(checks).tolist()  # one transfer
        if has_converged:
            break
        v[:] = next_v
        if needs_absorption:
            log_v += xp.log(v)
            v[:] = 1
            map_parallel(build_kernel, blocks)
    map_parallel(apply_scalings, blocks)
    log_v += xp.log(v)
    return plan


def compute_zipf_mass(word_count: int, exponent: float) -> Floats:
    """Return `word_count` probabilities proportional to `(rank + 1.88) ** -exponent`, for ranks from 1."""
    mass = (np.arange(1, word_count + 1) + 1.88) ** -exponent
    return np.asarray(mass / mass.sum())


@dataclass
class SinkhornMatcher:
    """Matches rows by an entropic transport plan, with `level` as the inverse temperature.

    The objective is the mean similarity, weighted by the plan.

    Attributes:
        backend: The backend that holds the rows.
        row_mass: The plan's row sums; see `run_sinkhorn`.
        column_mass: The plan's column sums; see `run_sinkhorn`.
        sweeps: The maximum number of Sinkhorn iterations per call.
        tolerance: The relative L1 error of the column sums at which the iterations stop.
        prior: An (n, m) matrix that is added to the logits.
        entries: If given, return only the plan's largest entries as pairs, this many per row on average.
        warm: Warm-start from the previous call's potentials. The rows must be the same words in each call.
        discounts_hubs: Initialize each column's potential to minus half its largest logit, which saves iterations.
    """

    backend: Backend
    row_mass: Floats | None = None
    column_mass: Floats | None = None
    sweeps: int = 1000
    tolerance: float = 1e-3
    prior: Floats | None = None
    entries: float | None = None
    warm: bool = True
    discounts_hubs: bool = False
    _potentials: DeviceArray | None = field(default=None, init=False)

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
        """Return the entropic transport plan from `x` (n, d) to `y` (m, d) at the inverse temperature `level`.

        If `entries` is set, the result is weighted pairs for the largest n * `entries` masses instead. The objective is
        the mean similarity under the full plan.
        """
        check_plan_size(len(x), len(y))
        similarities = self.backend.project_rows(x, y.T)
        xp, logits = get_namespace(similarities), similarities * float(level)
        if self.prior is not None:
            logits += self.backend.to_device(self.prior)
        if self.discounts_hubs:
            self._potentials = -xp.amax(logits, axis=0) / 2
        elif self._potentials is None or not self.warm:
            self._potentials = xp.zeros_like(logits[0])
        with self.backend.force_full_precision():
            mass = run_sinkhorn(logits, self.row_mass, self.column_mass, self.sweeps, self.tolerance, self._potentials)
            objective = float(xp.linalg.vecdot(mass, similarities).sum(dtype=self.backend.sum_dtype) / mass.sum())
        if self.entries is None:
            return Matching(TransportPlan(np.arange(len(x)), np.arange(len(y)), mass), objective)
        mass = self.backend.to_host(mass)
        source, target = np.nonzero(mass >= np.quantile(mass, max(0.0, 1 - self.entries / len(y))))
        return Matching(Pairs(source, target, mass[source, target]), objective)
