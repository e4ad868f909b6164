"""Relaxed CSLS (Joulin et al. 2018): subgradient ascent on the CSLS score of the dictionary's pairs."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import CsrMatrix
from isogloss.core.arrays import Floats
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps, compute_polar_factor
from isogloss.methods.base import Actions, Amount, Count, Method, PositiveAmount, PositiveCount, require_seed_pairs
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem, Solution

MIN_LEARNING_RATE = 1e-4  # the published stopping criterion


@dataclass(frozen=True)
class Rcsls(Method):
    """Maximize the dictionary's mean CSLS over a linear map of the source, starting from the Procrustes fit.

    Attributes:
        normalize: The normalization actions.
        words: CSLS neighbours are searched among this many leading rows. 0 means all.
        k: The neighbourhood size of CSLS.
        steps: The maximum number of subgradient steps.
        rate: The initial learning rate. A step that lowers the objective is undone, and the rate is halved.
        decay: The weight decay: each step multiplies the map by `1 - rate * decay`.
        spectral: Clip the map's singular values to at most 1 after each step.
        batch: The number of pairs sampled for each step, or 0 for all. With sampling, no step is undone.
    """

    normalize: Actions = ("unit",)
    words: Count = 200_000
    k: PositiveCount = 10
    steps: PositiveCount = 11
    rate: PositiveAmount = 1.0
    decay: Amount = 0.0
    spectral: bool = False
    batch: Count = 0

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem = problem.normalized(self.normalize)
        pairs, learning_rate = require_seed_pairs(problem), self.rate
        matrix = compute_polar_factor(problem.cross(pairs))
        objective, gradient = self._compute_objective(problem, pairs, matrix, context.rng)
        for iteration in context.iterations("rcsls", self.steps):
            trial = (1 - learning_rate * self.decay) * matrix + learning_rate * gradient
            if self.spectral:
                u, singular_values, vt = np.linalg.svd(trial, full_matrices=False)
                trial = (u * singular_values.clip(max=1)) @ vt
            trial_objective, trial_gradient = self._compute_objective(problem, pairs, trial, context.rng)
            if trial_objective >= objective or self.batch:
                matrix, objective, gradient = trial, trial_objective, trial_gradient
            else:
                learning_rate /= 2
            iteration.record(objective, len(pairs), learning_rate)
            if learning_rate < MIN_LEARNING_RATE:
                break
        return problem.solution(Maps(matrix), pairs)

    def _compute_objective(
        self, problem: Problem, pairs: Pairs, matrix: Floats, rng: np.random.Generator
    ) -> tuple[float, Floats]:
        """Return the mean CSLS of `pairs` under the map `matrix`, and its subgradient with respect to `matrix`."""
        if self.batch:
            pairs = pairs[rng.permutation(len(pairs))[: self.batch]]
        backend = problem.backend
        sources, targets = problem.source.get_top_rows(self.words), problem.target.get_top_rows(self.words)
        x, y = problem.source.get_rows(pairs.source), problem.target.get_rows(pairs.target)
        x_nearest = backend.top_k(backend.project_rows(x, matrix), targets, self.k).indices
        y_nearest = backend.top_k(backend.project_rows(y, matrix.T), sources, self.k).indices
        mean_target = backend.multiply_sparse(CsrMatrix.from_row_lists(x_nearest, 1 / x_nearest.shape[1]), targets)
        mean_source = backend.multiply_sparse(CsrMatrix.from_row_lists(y_nearest, 1 / y_nearest.shape[1]), sources)
        gradient = (
            2 * backend.compute_cross_product(x, y)
            - backend.compute_cross_product(x, mean_target)
            - backend.compute_cross_product(mean_source, y)
        ) / len(pairs)
        return float(np.sum(gradient * matrix)), gradient  # for fixed neighbours, the objective is linear in the map
