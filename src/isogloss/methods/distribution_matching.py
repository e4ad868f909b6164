"""Alignment of two collections with no item in common, by matching the distributions of their rows."""

import numpy as np

from isogloss.compute import DeviceMatrix
from isogloss.maps import Maps, Reweighting, SecondMoments
from isogloss.matching.base import Matches, as_pairs
from isogloss.matching.soft import SoftMatcher
from isogloss.matching.transport import SinkhornMatcher
from isogloss.normalize import UNIT, make_linear_transform
from isogloss.solve.context import Context
from isogloss.solve.fitters import Procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem
from isogloss.space import Space

# These constants were chosen on sentence embeddings of WordNet's glosses.
# Each stage is (principal components, batch size, iterations, exponent that damps weakly correlated directions).
STAGES = ((64, 1000, 40, 0.5), (128, 1500, 12, 0.3), (256, 3000, 5, 0.0))
WHITENING_STRENGTH = 0.4  # without partial whitening, the top few components determine every match
BATCH_INVERSE_TEMPERATURE, FINAL_INVERSE_TEMPERATURE = 25.0, 15.0  # of the soft matching of batches, and of all rows
SINKHORN_ITERATIONS = 3  # stopping early relaxes the marginals, so a cluster without a counterpart gets less mass
MOMENTUM = 0.4  # the weight of the previous map in each Procrustes update
FINAL_POWER, FINAL_DEWHITENING = 0.2, 0.75  # the exponents of `Reweighting.from_sample_size` in the final fit


def match_distributions(problem: Problem, start: Maps, context: Context) -> Maps:
    """Return maps for both spaces, refined from an approximate rotation by soft matching.

    Each of `STAGES` alternates Sinkhorn and Procrustes on random batches, in more principal components than the
    one before. A final iteration matches all rows and fits all dimensions.

    Args:
        problem: Both spaces in principal coordinates, in order of descending variance.
        start: `start.source` rotates the source's leading `STAGES[0][0]` components onto the target's.
        context: Supplies the random generator, and records the iterations.
    """
    matrix = start.source
    for component_count, max_batch_size, iteration_count, power in STAGES:
        source, target = (_select_components(space, component_count) for space in (problem.source, problem.target))
        reduced = problem.over(source, target)
        assert matrix is not None
        matrix = np.pad(matrix, [(0, source.dimensions - len(matrix)), (0, target.dimensions - len(matrix.T))])
        matcher = SinkhornMatcher(problem.backend, sweeps=SINKHORN_ITERATIONS, warm=False, discounts_hubs=True)
        schedule = Schedule.rounds(iteration_count, [BATCH_INVERSE_TEMPERATURE])
        batch_size, fitter = problem.common_size(max_batch_size), Procrustes(power, MOMENTUM)
        stage = Stage(f"matching {batch_size:,} rows softly", None, matcher, fitter, schedule, True, batch=batch_size)
        matrix = run(reduced, stage, Maps(matrix), context).maps.source
    return _fit_all_rows(problem, reduced.mapped(Maps(matrix), None, unit=True), context)


def _select_components(space: Space, component_count: int) -> Space:
    """Return the first `component_count` coordinates of `space`, partially whitened and at unit length."""
    truncation = make_linear_transform(np.eye(space.dimensions)[:, :component_count])
    return space.append_steps(truncation + UNIT).whiten_rows(len(space), WHITENING_STRENGTH)


def _fit_all_rows(problem: Problem, mapped_rows: tuple[DeviceMatrix, DeviceMatrix], context: Context) -> Maps:
    """Return full-dimensional maps fitted to a soft matching of all rows, initialized by matching `mapped_rows`.

    A row has nearer neighbours in the full collection than in a batch, which determines the low-variance directions.
    """
    spaces, matcher = (problem.source, problem.target), SoftMatcher(problem.backend)
    xx, yy = (problem.backend.compute_cross_product(rows, rows) for rows in (space.get_top_rows() for space in spaces))
    dimensions = max(space.dimensions for space in spaces)
    mapping = Reweighting.from_sample_size(dimensions, problem.common_size(None), FINAL_POWER, FINAL_DEWHITENING)

    def fit_maps(problem: Problem, matches: Matches, previous: Maps) -> Maps:
        return mapping.solve(SecondMoments(xx, problem.cross(matches) / 2, yy))  # both directions add a unit of mass

    stage = Stage(
        "matching all rows softly", None, matcher, fit_maps, Schedule.rounds(1, [FINAL_INVERSE_TEMPERATURE]), True
    )
    return run(problem, stage, as_pairs(matcher(*mapped_rows, FINAL_INVERSE_TEMPERATURE).pairs), context).maps
