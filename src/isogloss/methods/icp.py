"""Mini-batch cycle iterative closest point (Hoshen and Wolf 2018).

ICP learns two unconstrained matrices: F from source to target, and G from target to source. To fit the shared loop,
both are stacked into one `Maps`, which takes a source row x to (xF, x) and a target row y to (y, yG).
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats, Indices
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps
from isogloss.matching.base import Matches, Matching
from isogloss.matching.neighbours import Direction, build_pairs
from isogloss.methods.base import Amount, Method, PositiveAmount, PositiveCount
from isogloss.normalize import Step, compute_principal_axes, make_linear_transform
from isogloss.solve.context import Context
from isogloss.solve.loop import Schedule, Stage, StageResult, run
from isogloss.solve.problem import Problem, Solution
from isogloss.space import Space

ADAM_BETA1, ADAM_BETA2 = 0.5, 0.999  # the published decay rates of Adam's first and second moments
GRADIENT_BIAS = 1e-5  # the published program's "weight decay" adds this constant to every gradient entry


@dataclass(frozen=True)
class Icp(Method):
    """Run ICP from many random initializations in a few principal components, and continue the best in full.

    Attributes:
        words: The number of leading rows matched in the search and in the full-dimensional stage.
        components: The number of principal components in the search.
        restarts: The number of search runs, each with random signs for the source's components.
        search_epochs: The number of epochs in each search run. An epoch matches rows and then trains on the pairs.
        epochs: The number of epochs of the full-dimensional stage.
        fine_words: The number of leading rows matched in fine-tuning, which trains only on mutual neighbours.
        fine_epochs: The number of epochs of fine-tuning.
        batch_size: The number of pairs for each of F and G in an Adam step.
        lr: Adam's learning rate.
        cycle_weight: The weight of the cycle-consistency losses |xFG - x|^2 and |yGF - y|^2.
    """

    words: PositiveCount = 5000
    components: PositiveCount = 25
    restarts: PositiveCount = 100
    search_epochs: PositiveCount = 100
    epochs: PositiveCount = 50
    fine_words: PositiveCount = 7500
    fine_epochs: PositiveCount = 50
    batch_size: PositiveCount = 128
    lr: PositiveAmount = 0.01
    cycle_weight: Amount = 0.01

    @property
    def uses_seeds(self) -> bool:
        return False

    def solve(self, problem: Problem, context: Context) -> Solution:
        word_count, fine_word_count = problem.common_size(self.words), problem.common_size(self.fine_words)
        initial_pairs = self._search_restarts(problem, word_count, context)
        maps = self._train_epoch(problem, initial_pairs, _make_identity_maps(problem), context.rng)
        maps = self._run_epochs(problem, "full dimension", word_count, self.epochs, "union", maps, context).maps
        result = self._run_epochs(problem, "fine-tuning", fine_word_count, self.fine_epochs, "mutual", maps, context)
        return problem.solution(Maps(_split_maps(problem, result.maps)[0]), result.pairs)

    def _search_restarts(self, problem: Problem, word_count: int, context: Context) -> Pairs:
        """Return the pairs among the first `word_count` rows from the restart with the lowest final error."""
        axis_count = min(self.components, problem.source.dimensions, problem.target.dimensions)
        source, target = (_project_space(space, word_count, axis_count) for space in (problem.source, problem.target))
        results, unrecorded = [], context.unrecorded()
        for restart in context.iterations("restarts", self.restarts):
            signs = (Step("scale", context.rng.choice(np.array([-1.0, 1.0]), axis_count)),)
            reduced = problem.over(source.append_steps(signs), target)
            maps = _make_identity_maps(reduced)
            results.append(self._run_epochs(reduced, "", word_count, self.search_epochs, "union", maps, unrecorded))
            restart.record(results[-1].objective, 2 * word_count)
        return max(results, key=lambda result: result.objective).pairs

    def _run_epochs(
        self,
        problem: Problem,
        name: str,
        row_count: int,
        epochs: int,
        direction: Direction,
        maps: Maps,
        context: Context,
    ) -> StageResult:
        """Return the result of the stage `name`: `epochs` epochs on the first `row_count` rows, from stacked `maps`."""
        matcher = _ClosestPointMatcher(problem.backend, problem.target.dimensions, direction)
        stage = Stage(name, row_count, matcher, partial(self._train_epoch, rng=context.rng), Schedule.rounds(epochs))
        return run(problem, stage, maps, context)

    def _train_epoch(self, problem: Problem, pairs: Matches, maps: Maps, rng: np.random.Generator) -> Maps:
        """Return the stacked `maps` after one epoch of Adam. The first half of `pairs` trains F, and the second G."""
        pair_count, (f, g) = len(pairs) // 2, _split_maps(problem, maps)
        x = problem.backend.to_host(problem.source.get_rows(pairs.source))
        y = problem.backend.to_host(problem.target.get_rows(pairs.target))
        batch_size = min(self.batch_size, problem.common_size(None) // 4 + 1)
        f_order, g_order = rng.permutation(pair_count), pair_count + rng.permutation(pair_count)
        first_moments, second_moments = ([np.zeros_like(f), np.zeros_like(g)] for _ in range(2))
        for step in range(1, pair_count // batch_size + 1):
            i, j = (order[(step - 1) * batch_size : step * batch_size] for order in (f_order, g_order))
            xi, yj = x[i], y[j]
            xf, yg = xi @ f, yj @ g
            x_cycle, y_cycle = self.cycle_weight * (xf @ g - xi), self.cycle_weight * (yg @ f - yj)
            gradient_sums = (
                xi.T @ (xf - y[i] + x_cycle @ g.T) + yg.T @ y_cycle,
                yj.T @ (yg - x[j] + y_cycle @ f.T) + xf.T @ x_cycle,
            )
            step_size = self.lr * (1 - ADAM_BETA2**step) ** 0.5 / (1 - ADAM_BETA1**step)
            for matrix, total, m, v in zip((f, g), gradient_sums, first_moments, second_moments, strict=True):
                gradient = total / batch_size + GRADIENT_BIAS
                m += (1 - ADAM_BETA1) * (gradient - m)
                v += (1 - ADAM_BETA2) * (gradient * gradient - v)
                matrix -= step_size * m / (np.sqrt(v) + 1e-8)
        return _stack_maps(f, g)


@dataclass(frozen=True)
class _ClosestPointMatcher:
    """Matches each x to the nearest yG, and each y to the nearest xF, by Euclidean distance.

    The objective is minus the smaller of the two mean squared distances. Mutual pairs are listed twice, since the
    first half of the pairs trains F and the second half G.
    """

    backend: Backend
    target_dimensions: int
    direction: Direction

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
        """Return the closest-point pairs under both maps, with the negated smaller error as the objective.

        `x` stacks the columns [XF, X], and `y` stacks [Y, YG]. Mutual pairs are listed twice, once to train each map.
        `level` is unused.
        """
        xf, sources = np.hsplit(self.backend.to_host(x), [self.target_dimensions])
        targets, yg = np.hsplit(self.backend.to_host(y), [self.target_dimensions])
        forward, forward_error = self._find_closest(sources, yg)
        backward, backward_error = self._find_closest(targets, xf)
        pairs = build_pairs(forward, backward, self.direction)
        return Matching(pairs + pairs if self.direction == "mutual" else pairs, -min(forward_error, backward_error))

    def _find_closest(self, queries: Floats, points: Floats) -> tuple[Indices, float]:
        """Return the index of the nearest of `points` for each of `queries`, and the mean squared distance."""
        offsets = np.vecdot(points, points) / 2  # argmin |q - p|^2 = argmax (q . p - |p|^2 / 2)
        nearest = self.backend.top_k(self.backend.to_device(queries), self.backend.to_device(points), 1, offsets)
        return nearest.indices[:, 0], float(np.mean(np.vecdot(queries, queries) - 2 * nearest.scores[:, 0]))


def _project_space(space: Space, row_count: int, axis_count: int) -> Space:
    """Return `space` with standardized rows on `axis_count` principal axes, scaled to an overall variance of 1.

    The axes and the variance are those of the first `row_count` rows.
    """
    space = space.append_steps((Step("center_rows"), Step("unit")))
    rows = space.backend.to_host(space.get_top_rows(row_count))
    axes = compute_principal_axes(rows)[1][:, :axis_count]
    return space.append_steps(make_linear_transform(axes / (rows @ axes).std()))


def _stack_maps(f: Floats, g: Floats) -> Maps:
    """Return the stacked maps [F, I] and [I, G]."""
    return Maps(np.hstack([f, np.eye(len(f))]), np.hstack([np.eye(len(g)), g]))


def _split_maps(problem: Problem, maps: Maps) -> tuple[Floats, Floats]:
    """Return float32 copies of F and G from the stacked `maps`."""
    f, g = (np.array(matrix, np.float32) for matrix in maps)
    return f[:, : problem.target.dimensions].copy(), g[:, problem.target.dimensions :].copy()


def _make_identity_maps(problem: Problem) -> Maps:
    """Return the stacked maps in which F and G are (possibly rectangular) identity matrices."""
    identity = np.eye(problem.source.dimensions, problem.target.dimensions)
    return _stack_maps(identity, identity.T)
