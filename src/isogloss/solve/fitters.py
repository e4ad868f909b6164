"""The interface of map fitters, and the orthogonal Procrustes fitter."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from isogloss.maps import DeviceMaps, Maps, compute_polar_factor
from isogloss.matching.base import Matches
from isogloss.solve.problem import Problem


class Fitter(Protocol):
    """Returns the maps fitted to `pairs` of rows of `problem`. An iterative fitter starts from `previous`."""

    def __call__(self, problem: Problem, pairs: Matches, previous: Maps, /) -> Maps:
        """Return the maps fitted to the matched rows `pairs` of `problem`, given the `previous` iteration's maps."""


@dataclass(frozen=True)
class Procrustes:
    """Fits the source map U S^power V', where U S V' is the SVD of X'Y and S is scaled to a maximum of 1.

    Attributes:
        power: 0 gives the orthogonal Procrustes solution. A positive value shrinks weakly correlated directions.
        momentum: The weight, in [0, 1), of the previous map in a moving average that reduces mini-batch noise.
    """

    power: float = 0.0
    momentum: float = 0.0

    def __call__(self, problem: Problem, pairs: Matches, previous: Maps | None = None) -> Maps:
        """Return the source map: the polar factor, with `power`, of the cross product of `pairs` in `problem`.

        With `momentum`, it is interpolated towards `previous.source`, rescaled to the same Frobenius norm.
        """
        backend, cross = problem.backend, problem.compute_cross_on_device(pairs)
        if not (self.power or self.momentum) and (rotation := backend.orthogonalize_on_device(cross)) is not None:
            return DeviceMaps(rotation)
        matrix = compute_polar_factor(np.asarray(backend.to_host(cross), np.float64), self.power)
        if self.momentum and previous and previous.source is not None:
            rescaled = previous.source * np.linalg.norm(matrix) / np.linalg.norm(previous.source)
            matrix = matrix + self.momentum * (rescaled - matrix)
        return Maps(matrix)


procrustes = Procrustes()
