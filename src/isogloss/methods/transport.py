"""Methods that match by optimal transport: Grave et al., Gromov-Wasserstein and EMDOT."""

from dataclasses import dataclass

import numpy as np

from isogloss.compute import DeviceMatrix
from isogloss.core.arrays import Floats
from isogloss.maps import Maps, compute_polar_factor
from isogloss.matching.base import Matches, Matching
from isogloss.matching.transport import SinkhornMatcher, compute_zipf_mass
from isogloss.methods.base import (
    Actions,
    Amount,
    Count,
    Method,
    PositiveAmount,
    PositiveCount,
    SelfLearning,
    starting_point,
)
from isogloss.methods.muse import Muse
from isogloss.normalize import UNIT_CENTER_UNIT
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem, Solution
from isogloss.starts.convex import solve_convex_relaxation


@dataclass(frozen=True)
class Grave(SelfLearning):
    """Stochastic Wasserstein-Procrustes (Grave, Joulin and Berthet 2019).

    Each step computes a transport plan P between random batches X and Y, and sets the map W to the orthogonal
    matrix nearest to W + (rate / batch size) X'PY.

    Attributes:
        normalize: The normalization actions. They are not applied when there is a start.
        words: Batches are sampled from this many leading rows. 0 means all.
        convex_words: The number of leading rows in the convex initialization, which a dictionary or a start replaces.
        convex_steps: The number of Frank-Wolfe steps of that initialization.
        epsilon: The entropic regularization of every transport plan.
        epochs: The number of epochs. After each, the batch size doubles and the step count is divided by four.
        steps: The number of steps in the first epoch.
        batch: The batch size in the first epoch.
        rate: The learning rate.
    """

    normalize: Actions = UNIT_CENTER_UNIT
    words: Count = 20_000
    convex_words: PositiveCount = 2500
    convex_steps: PositiveCount = 100
    epsilon: PositiveAmount = 0.05
    epochs: PositiveCount = 5
    steps: PositiveCount = 5000
    batch: PositiveCount = 500
    rate: PositiveAmount = 500.0

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem, maps = starting_point(problem, self.normalize)
        if not problem.has_seeds:
            maps = solve_convex_relaxation(problem, self.convex_words, self.convex_steps, self.epsilon, context)
        for epoch in range(self.epochs):
            batch_size = min(self.batch << epoch, problem.common_size(self.words))
            matcher = SinkhornMatcher(problem.backend, warm=False)
            schedule = Schedule.rounds(max(1, self.steps >> 2 * epoch), [1 / self.epsilon])
            stage = Stage(f"epoch {epoch + 1}", self.words, matcher, self._update_map, schedule, batch=batch_size)
            maps, pairs, _ = run(problem, stage, maps, context)
        return problem.solution(maps, pairs)

    def _update_map(self, problem: Problem, plan: Matches, previous: Maps) -> Maps:
        """Return the map after one projected gradient step from `previous`, for the batch's transport `plan`."""
        assert previous.source is not None
        return Maps(compute_polar_factor(previous.source + self.rate / len(plan) * problem.cross(plan)))


@dataclass(frozen=True)
class Gromov(Method):
    """Entropic Gromov-Wasserstein on cosine distances (Alvarez-Melis and Jaakkola 2018).

    For the distance matrices 1 - XX' and 1 - YY', the only term of a step's cost that affects the plan P is
    -2 X (X'PY) Y'. The shared loop therefore applies, with X'PY as the map, and no distance matrix is computed.
    The result is the Procrustes fit to the mutual best pairs of the last plan.

    Attributes:
        words: The number of leading rows matched on each side.
        epsilon: The entropic regularization, for distances that are divided by their mean.
        zipf: The exponent of Zipf's law for the marginals. 0 makes them uniform.
        max_iterations: The iteration limit.
    """

    words: PositiveCount = 2000
    epsilon: PositiveAmount = 5e-4
    zipf: Amount = 0.0
    max_iterations: PositiveCount = 1000

    @property
    def uses_seeds(self) -> bool:
        return False

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem = problem.normalized(["center", "unit"], self.words)
        x, y = (problem.backend.to_host(space.get_top_rows(self.words)) for space in (problem.source, problem.target))
        x_mass, y_mass = (compute_zipf_mass(len(rows), self.zipf) for rows in (x, y))
        mean_distances = [1 - np.square(rows.mean(axis=0)).sum() for rows in (x, y)]
        inverse_temperature = 2 / (self.epsilon * float(np.prod(mean_distances)))
        initial_map = np.outer(x_mass @ x, y_mass @ y)  # X'PY for the independent coupling P
        matcher = SinkhornMatcher(problem.backend, x_mass, y_mass, tolerance=1e-4)
        schedule = Schedule([inverse_temperature], 10, 1e-5, relative=True, limit=self.max_iterations)
        stage = Stage("gromov", self.words, matcher, lambda problem, plan, _: Maps(problem.cross(plan)), schedule)
        pairs = run(problem, stage, Maps(initial_map), context).pairs
        return problem.solution(procrustes(problem, pairs), pairs)


@dataclass(frozen=True)
class Emdot(SelfLearning):
    """Earth mover's distance under an orthogonal map (Zhang et al. 2017).

    It alternates a sparsified transport plan and a Procrustes fit. Without a dictionary or a start, the initial map
    comes from MUSE's adversarial training, which replaces the paper's Wasserstein GAN.

    Attributes:
        normalize: The normalization actions. They are not applied when there is a start.
        words: The number of leading rows matched on each side.
        zipf: The exponent of Zipf's law for the marginals; 0 makes them uniform. The paper uses word counts, which
            vector files do not contain.
        iterations: The number of iterations.
        sharpness: The entropic regularization is the median squared distance divided by this.
        entries: Only the largest entries of the plan are kept, this many for each row on average.
        sweeps: The maximum number of Sinkhorn iterations for one plan.
        n_epochs: As in `Muse`, for the adversarial training.
        epoch_size: As in `Muse`.
        dis_hid_dim: As in `Muse`.
    """

    normalize: Actions = ("unit",)
    words: PositiveCount = 5000
    zipf: Amount = 0.0
    iterations: PositiveCount = 10
    sharpness: PositiveAmount = 200.0
    entries: PositiveAmount = 1.3
    sweeps: PositiveCount = 5000
    n_epochs: PositiveCount = Muse.n_epochs
    epoch_size: PositiveCount = Muse.epoch_size
    dis_hid_dim: PositiveCount = Muse.dis_hid_dim

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem, maps = starting_point(problem, self.normalize)
        if not problem.has_seeds:
            muse = Muse(n_epochs=self.n_epochs, epoch_size=self.epoch_size, dis_hid_dim=self.dis_hid_dim)
            maps = muse.train_adversarial_maps(problem, context)
        a, b = (compute_zipf_mass(min(len(space), self.words), self.zipf) for space in (problem.source, problem.target))
        matcher = SinkhornMatcher(problem.backend, a, b, sweeps=self.sweeps, tolerance=5e-3, entries=self.entries)

        def match_rows(x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
            costs: Floats = 2 - 2 * problem.backend.compute_product(x[:: 1 + len(x) // 500], y)  # a sample of rows
            return matcher(x, y, 2 * self.sharpness / max(float(np.median(costs)), 1e-6))

        stage = Stage("transport", self.words, match_rows, procrustes, Schedule.rounds(self.iterations), cosine=True)
        return problem.solution(*run(problem, stage, maps, context)[:2])
