"""The self-learning loop, which alternates matching rows under the current maps and fitting maps to the matches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.maps import Maps, get_stored_matrices
from isogloss.matching.base import Matcher, Matching, as_pairs
from isogloss.solve.context import Context
from isogloss.solve.fitters import Fitter, procrustes
from isogloss.solve.problem import Problem


@dataclass(frozen=True)
class Schedule:
    """The stopping rule of a stage: iterate at each level until the objective stops improving.

    Attributes:
        levels: The values passed to the matcher in turn, such as keep probabilities or inverse temperatures.
        patience: A level ends after this many consecutive iterations without improvement.
        threshold: The minimum increase of the objective that counts as an improvement.
        relative: Whether `threshold` is a fraction of the objective's absolute value.
        limit: The maximum number of iterations at each level, or None for no maximum.
    """

    levels: Sequence[float] = (1.0,)
    patience: int = 1
    threshold: float = 1e-6
    relative: bool = False
    limit: int | None = None

    @classmethod
    def rounds(cls, count: int, levels: Sequence[float] = (1.0,)) -> Schedule:
        """Return the schedule that runs exactly `count` iterations at each of `levels`."""
        return cls(levels, patience=count, limit=count)

    @property
    def length(self) -> int | None:
        """The total number of iterations, or None if it depends on the objective."""
        return self.patience * len(self.levels) if self.patience == self.limit else None

    def is_gain(self, objective: float, best: float) -> bool:
        """Return whether `objective` exceeds `best` by at least the threshold."""
        return objective > best and objective - best >= self.threshold * (abs(objective) if self.relative else 1)


def make_keep_probabilities(first: float, multiplier: float) -> list[float]:
    """Return the geometric sequence that starts at `first`, grows by `multiplier` > 1 and is capped to end at 1."""
    levels = [first]
    while levels[-1] < 1:
        levels.append(min(1.0, multiplier * levels[-1]))
    return levels


@dataclass(frozen=True)
class Stage:
    """The configuration of one self-learning loop.

    Attributes:
        name: The stage's name in the history and in progress reports.
        words: How many of the first rows of each space are matched. None or 0 means all.
        match: Returns a `Matching`, given the mapped source rows, the mapped target rows and the level.
        fit: Returns `Maps`, given the problem, the matches and the previous maps.
        schedule: The levels and the stopping rule.
        cosine: Whether mapped rows are scaled to unit length before matching.
        trusted: Pairs that are added to the matches before every fit.
        keep_best: Whether to return the maps with the best objective instead of the last maps fitted.
        batch: If set, each iteration matches only a random sample of this many rows from each space.
        deterministic_level: A level at which `match` and `fit` depend only on the maps. Once an iteration at that
            level reproduces its maps, the following ones are recorded without being computed.
    """

    name: str
    words: int | None
    match: Matcher
    fit: Fitter = procrustes
    schedule: Schedule = Schedule()
    cosine: bool = False
    trusted: Pairs | None = None
    keep_best: bool = False
    batch: int | None = None
    deterministic_level: float | None = None


class StageResult(NamedTuple):
    """The final maps of a stage, with its final matching and that matching's objective."""

    maps: Maps
    pairs: Pairs
    objective: float


def run(problem: Problem, stage: Stage, start: Maps | Pairs, context: Context) -> StageResult:
    """Alternate matching and fitting until the schedule ends, and return the `maps`, `pairs` and `objective`.

    Args:
        problem: The preprocessed spaces.
        stage: The matcher, the fitter and the schedule.
        start: The initial maps, or pairs to which `stage.fit` fits them.
        context: Records each iteration, and supplies the generator that samples batches.
    """
    maps = start if isinstance(start, Maps) else stage.fit(problem, start, Maps())
    schedule, iterations = stage.schedule, context.iterations(stage.name, stage.schedule.length)
    best_maps, best_matching = maps, Matching(NO_PAIRS, -math.inf)
    for level in schedule.levels:
        stalled_count, iteration_count = -1, 0  # as in VecMap, the first iteration of a level never counts as stalled
        is_fixed_point = False
        while stalled_count < schedule.patience and iteration_count != schedule.limit:
            iteration = next(iterations)
            if not is_fixed_point:
                matching_maps, matching = maps, _match_rows(problem, stage, maps, level, context.rng)
                if len(matches := as_pairs(matching.pairs) + stage.trusted if stage.trusted else matching.pairs):
                    maps = stage.fit(problem, matches, maps)
                is_fixed_point = level == stage.deterministic_level and _has_equal_matrices(maps, matching_maps)
            iteration_count, stalled_count = iteration_count + 1, stalled_count + 1
            if schedule.is_gain(matching.objective, best_matching.objective):
                best_maps, best_matching, stalled_count = matching_maps, matching, 0
            iteration.record(matching.objective, len(matching.pairs), level, matching.branch, matching_maps)
    if stage.keep_best:
        maps, matching = best_maps, best_matching
    return StageResult(Maps(*maps), as_pairs(matching.pairs)[:], matching.objective)  # both on the host


def _has_equal_matrices(first: Maps, second: Maps) -> bool:
    """Return True if `first` and `second` have equal matrices."""
    return all(np.array_equal(np.asarray(a), np.asarray(b)) for a, b in zip(first, second, strict=True))


def _match_rows(problem: Problem, stage: Stage, maps: Maps, level: float, rng: np.random.Generator) -> Matching:
    """Return the matching of the stage's rows, or of a random batch of them, under `maps`."""
    if stage.batch is None:
        return stage.match(*problem.mapped(maps, stage.words, stage.cosine), level)
    x, y = problem.source.get_top_rows(stage.words), problem.target.get_top_rows(stage.words)
    i, j = (rng.choice(len(rows), stage.batch, replace=False) for rows in (x, y))
    sides = zip((x[i], y[j]), get_stored_matrices(maps), strict=True)
    x, y = (problem.backend.project_rows(rows, matrix, stage.cosine) for rows, matrix in sides)
    matches, objective, branch = stage.match(x, y, level)
    return Matching(replace(matches, source=i[matches.source], target=j[matches.target]), objective, branch)
