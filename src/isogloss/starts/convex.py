"""Grave et al.'s initialization: graph matching, relaxed to doubly stochastic matrices and solved by Frank-Wolfe."""

import numpy as np

from isogloss.core.arrays import Floats
from isogloss.core.progress import Progress
from isogloss.maps import Maps, compute_polar_factor
from isogloss.matching.transport import check_plan_size, run_sinkhorn
from isogloss.normalize import compute_principal_axes
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem


def solve_convex_relaxation(
    problem: Problem, word_count: int, step_count: int, epsilon: float, context: Context
) -> Maps:
    """Return the Procrustes map for the doubly stochastic P that minimizes |Kx P - P Ky|.

    Kx and Ky are the square roots of the two Gram matrices. They have rank d, so only their factors are multiplied.

    Args:
        problem: The normalized spaces.
        word_count: The number of top rows of each space to match.
        step_count: The number of Frank-Wolfe steps.
        epsilon: The entropic regularization of each step's linear subproblem.
        context: Receives the progress.
    """
    size, backend, spaces = problem.common_size(word_count), problem.backend, (problem.source, problem.target)
    check_plan_size(size, size)

    def multiply_matrices(left: Floats, right: Floats) -> Floats:
        return backend.to_host(backend.project_rows(backend.to_device(left), right))

    x, y = (_compute_root_factor(backend.to_host(space.get_top_rows(size))) for space in spaces)
    y *= np.sqrt(np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y))
    xx, yy = x.T @ x, y.T @ y
    xp, py = np.outer(x.mean(axis=0), np.ones(size)), np.outer(np.ones(size), y.mean(axis=0))  # x.T @ P and P @ y
    for step in range(1, step_count + 1):
        gradient = multiply_matrices(np.hstack([x, py @ yy - 2 * x @ (x.T @ py)]), np.vstack([xx @ xp, y.T]))
        vertex, rate = run_sinkhorn(gradient / -epsilon), 2 / (2 + step)
        xp = (1 - rate) * xp + rate * multiply_matrices(x.T, vertex)
        py = (1 - rate) * py + rate * multiply_matrices(vertex, y)
        context.observer(Progress("convex relaxation", step, step_count))
    return Maps(compute_polar_factor(x.T @ py))


def _compute_root_factor(rows: Floats) -> Floats:
    """Return U sqrt(S) V', where U S V' is the singular value decomposition of `rows`."""
    singular_values, axes = compute_principal_axes(rows)
    return np.asarray(rows @ (axes / np.sqrt(singular_values.clip(1e-4 * singular_values[0]))) @ axes.T)
