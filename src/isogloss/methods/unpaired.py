"""Methods for embeddings of disjoint sets of items, such as sentences: that of `auto`, and mini-vec2vec (Dar 2025)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from isogloss.compute import CsrMatrix, DeviceMatrix
from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.core.pairs import NO_PAIRS
from isogloss.maps import Maps, compute_polar_factor
from isogloss.methods.base import Method, PositiveCount, Probability
from isogloss.methods.distribution_matching import STAGES, match_distributions
from isogloss.normalize import UNIT_CENTER_UNIT, compute_principal_axes, make_linear_transform
from isogloss.solve.affine import match_top_rows
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem, Solution
from isogloss.space import Space
from isogloss.starts.clusters import initialize_from_clusters, match_centres, run_k_means, sample_centres

SAMPLE_ROW_COUNT = 30_000  # the maximum number of rows of each space that the maps are fitted to; set by hand
WHITENING_STRENGTH = 0.3  # of the rows that are clustered; chosen on sentence embeddings of WordNet's glosses


def _sample_problem(problem: Problem, rng: np.random.Generator) -> Problem:
    """Return the problem on a uniform sample of at most `SAMPLE_ROW_COUNT` rows a side, centred and at unit length."""
    spaces = (problem.source, problem.target)
    x, y = (space.vectors.select(rng.permutation(len(space))[:SAMPLE_ROW_COUNT]) for space in spaces)
    return Problem(Space(x, problem.backend), Space(y, problem.backend)).normalized(UNIT_CENTER_UNIT)


def _build_solution(problem: Problem, sample: Problem, maps: Maps) -> Solution:
    """Return the solution that applies the transforms of `sample`, and then `maps`, to all rows of `problem`."""
    source = problem.source.append_steps(sample.source.transform)
    target = problem.target.append_steps(sample.target.transform)
    solution = problem.over(source, target).solution(maps, NO_PAIRS)
    return replace(solution, pairs=match_top_rows(*solution.at_unit_length(), 4000))


def iterate_cluster_solutions(problem: Problem, context: Context) -> Iterator[Solution]:
    """Yield an endless sequence of independent solutions of `problem`, all fitted to one sample of its rows.

    Each matches new k-means clusterings for an approximate rotation, and refines that with `match_distributions`.
    """
    sample, backend, component_count = _sample_problem(problem, context.rng), problem.backend, STAGES[0][0]
    spectra = [compute_principal_axes(backend.to_host(side.get_top_rows())) for side in (sample.source, sample.target)]
    sample = sample.over(
        sample.source.append_steps(make_linear_transform(spectra[0][1])),
        sample.target.append_steps(make_linear_transform(spectra[1][1])),
    )
    # Without partial whitening, the centroids would differ only in the top few components.
    scales = [
        np.float32(values[:component_count].clip(1e-3 * values[0]) ** -WHITENING_STRENGTH) for values, _ in spectra
    ]
    x, y = (
        normalize_rows(backend.to_host(side.get_top_rows())[:, :component_count] * scale)
        for side, scale in zip((sample.source, sample.target), scales, strict=True)
    )
    while True:
        rotation = initialize_from_clusters(x, y, context.rng)
        yield _build_solution(problem, sample, match_distributions(sample, Maps(rotation), context))


@dataclass(frozen=True)
class MiniVec2Vec(Method):
    """Match k-means centroids by quadratic assignment, pair rows by their cosines to them, and refine the map.

    The first refinement iterates nearest-neighbour matching and Procrustes. The second matches centroids once more.

    Attributes:
        runs: The number of independent clusterings whose matched centroids serve as anchors.
        clusters: The number of clusters in each run.
        rows: The number of rows sampled for each clustering.
        restarts: The number of 2-opt runs for each quadratic assignment.
        neighbours: A source row is paired with the mean of this many nearest target rows.
        iterations: The number of iterations of the first refinement.
        batch: The number of source rows sampled for each of those iterations.
        smoothing: The weight of each new rotation in the exponential moving average that is the map.
        final_clusters: The number of clusters in the second refinement.
    """

    runs: PositiveCount = 30
    clusters: PositiveCount = 20
    rows: PositiveCount = 10_000
    restarts: PositiveCount = 30
    neighbours: PositiveCount = 50
    iterations: PositiveCount = 100
    batch: PositiveCount = 1000
    smoothing: Probability = 0.5
    final_clusters: PositiveCount = 500

    @property
    def uses_seeds(self) -> bool:
        return False

    def solve(self, problem: Problem, context: Context) -> Solution:
        sample, backend, rng = _sample_problem(problem, context.rng), problem.backend, context.rng
        x, y = sample.source.get_top_rows(), sample.target.get_top_rows()

        def fit_rotation(rows: DeviceMatrix, queries: DeviceMatrix, keys: DeviceMatrix) -> tuple[Floats, float]:
            """Return the Procrustes fit of `rows` to their mean neighbours in `y`, and the mean neighbour similarity.

            The search compares `queries`, one for each of `rows`, with `keys`, one for each row of `y`.
            """
            nearest = backend.top_k(queries, keys, self.neighbours)
            means = backend.multiply_sparse(CsrMatrix.from_row_lists(nearest.indices, 1 / nearest.indices.shape[1]), y)
            return compute_polar_factor(backend.compute_cross_product(rows, means)), float(nearest.scores.mean())

        x_anchors, y_anchors = self._compute_anchors(backend.to_host(x), backend.to_host(y), rng)
        x_cosines = backend.project_rows(x, x_anchors.T, unit=True)
        matrix, _ = fit_rotation(x, x_cosines, backend.project_rows(y, y_anchors.T, unit=True))
        for iteration in context.iterations("refining", self.iterations):
            batch = x[rng.permutation(len(x))[: self.batch]]
            rotation, objective = fit_rotation(batch, backend.project_rows(batch, matrix, unit=True), y)
            matrix = matrix + self.smoothing * (rotation - matrix)
            iteration.record(objective, len(batch))
        x_centres = sample_centres(backend.to_host(x), min(self.final_clusters, len(x) // 2), len(x), rng)
        y_centres = run_k_means(backend.to_host(y), x_centres @ matrix.astype(np.float32))
        rotation = compute_polar_factor(x_centres.T @ y_centres)
        return _build_solution(problem, sample, Maps(matrix + self.smoothing * (rotation - matrix)))

    def _compute_anchors(self, x: Floats, y: Floats, rng: np.random.Generator) -> list[Floats]:
        """Return the unit-length centroids of `x` and of `y` from all runs, (runs * clusters, d), paired by row."""
        cluster_count = min(self.clusters, len(x), len(y))

        def match_clusterings(run_rng: np.random.Generator) -> tuple[Floats, Floats]:
            x_centres, y_centres = (sample_centres(rows, cluster_count, self.rows, run_rng) for rows in (x, y))
            return x_centres, y_centres[match_centres(x_centres, y_centres, self.restarts, run_rng)]

        matched_centres = map_parallel(match_clusterings, rng.spawn(self.runs))
        return [normalize_rows(np.vstack(centres)) for centres in zip(*matched_centres, strict=True)]
