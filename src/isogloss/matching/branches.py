"""The matching step of the Iterative Hungarian methods: the best of one or eight exact assignments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats
from isogloss.core.pairs import Pairs
from isogloss.maps import nuclear_norm
from isogloss.matching.assignment import Assignment, solve_assignment
from isogloss.matching.auction_solver import AuctionCache
from isogloss.matching.base import Matching
from isogloss.normalize import compute_principal_axes

IDENTITY_BRANCH = "X,Y"
MIN_OBJECTIVE_FRACTION = 0.9  # a branch below this fraction of the best objective is not solved again; set by hand


class _BranchSolution(NamedTuple):
    """One branch's assignment, the similarity of each assigned pair, and the nuclear norm of X'PY."""

    assignment: Assignment
    similarities: Floats
    norm: float


@dataclass
class AssignmentMatcher:
    """Matches rows one-to-one by a permutation P. The objective is the nuclear norm of X'PY.

    Attributes:
        backend: The backend that holds the rows.
        branches: If True, try the paper's natural initializations: X or its principal coordinates XV, with
            either sign, against Y or YV. Otherwise solve only X against Y.
        pinned: Pairs that every assignment must contain.
        judge: Returns a score for a matching. If given, it selects the branch instead of the objective, and
            the previous matching is retained unless a new one scores higher.
    """

    backend: Backend
    branches: bool = False
    pinned: Pairs | None = None
    judge: Callable[[Pairs], float] | None = None
    _solutions: dict[str, _BranchSolution] = field(default_factory=dict, init=False)
    _cache: AuctionCache = field(default_factory=AuctionCache, init=False)
    _best: tuple[float, Matching] | None = field(default=None, init=False)

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float = 1.0) -> Matching:
        """Return the assignment of `x` (n, d) to `y` (m, d) from the branch with the largest norm. `level` is unused.

        If `judge` is set, its score selects the branch instead, and the best matching of earlier calls competes too.
        """
        candidates = [self._best] if self.judge and self._best else []
        for name, branch in self._iterate_branches(x, y):
            pairs = branch.assignment.pairs
            candidates.append((self.judge(pairs) if self.judge else branch.norm, Matching(pairs, branch.norm, name)))
        self._best = max(candidates, key=lambda candidate: candidate[0])
        return self._best[1]

    def _iterate_branches(self, x: DeviceMatrix, y: DeviceMatrix) -> Iterator[tuple[str, _BranchSolution]]:
        """Yield each branch's name and solution, reusing the cached solution where a new one would not be selected.

        The identity branch is always solved again. Another is solved again only if it depends on the map and its last
        norm exceeds `MIN_OBJECTIVE_FRACTION` of the best.
        """
        x_rotations: dict[str, Floats | None] = {"X": None}
        y_rotations: dict[str, Floats | None] = {"Y": None}
        if self.branches:
            axes = self._compute_signed_axes(x)
            x_rotations |= {"-X": -np.eye(len(axes)), "XV": axes, "-XV": -axes}
            y_rotations["YV"] = self._compute_signed_axes(y)
        threshold = MIN_OBJECTIVE_FRACTION * max((branch.norm for branch in self._solutions.values()), default=0)
        for (x_name, x_rotation), (y_name, y_rotation) in product(x_rotations.items(), y_rotations.items()):
            previous = self._solutions.get(name := f"{x_name},{y_name}")
            # Principal coordinates do not depend on the map, so the XV branches are solved once.
            if previous is None or name == IDENTITY_BRANCH or ("XV" not in name and previous.norm > threshold):
                rotated = self.backend.project_rows(x, x_rotation), self.backend.project_rows(y, y_rotation)
                self._solutions[name] = self._solve_branch(
                    *rotated, previous, self._cache if name == IDENTITY_BRANCH else None
                )
            yield name, self._solutions[name]

    def _solve_branch(
        self, x: DeviceMatrix, y: DeviceMatrix, previous: _BranchSolution | None, cache: AuctionCache | None
    ) -> _BranchSolution:
        """Return the optimal assignment of `x` to `y`, warm-started from the prices of `previous` and from `cache`."""
        prices = None
        if previous is not None:  # a pair's change in similarity is split equally between its two dual variables
            pairs, prices = previous.assignment.pairs, previous.assignment.prices.copy()
            changes = self.backend.compute_row_dots(x[pairs.source], y[pairs.target]) - previous.similarities
            prices[pairs.source if len(x) > len(y) else pairs.target] += changes / 2
        assignment = solve_assignment(self.backend, x, y, self.pinned, prices, cache)
        matched = x[assignment.pairs.source], y[assignment.pairs.target]
        norm = nuclear_norm(self.backend.compute_cross_product(*matched))
        return _BranchSolution(assignment, self.backend.compute_row_dots(*matched), norm)

    def _compute_signed_axes(self, rows: DeviceMatrix) -> Floats:
        """Return the principal axes of `rows` as columns, signed for positive skewness, which rotations preserve."""
        axes = compute_principal_axes(self.backend.to_host(rows))[1]
        coordinates = self.backend.to_host(self.backend.project_rows(rows, axes))
        return np.asarray(axes * np.where(np.einsum("ij,ij,ij->j", *[coordinates] * 3) < 0, -1, 1))
