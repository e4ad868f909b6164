"""Wasserstein-Procrustes by exact assignment (Ramírez et al. 2020), and its soft variant."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.evaluation.scores import compute_gold_ranks
from isogloss.matching.branches import IDENTITY_BRANCH, AssignmentMatcher
from isogloss.matching.transport import SinkhornMatcher
from isogloss.methods.base import Actions, Amount, Count, PositiveAmount, SelfLearning, starting_point
from isogloss.methods.muse import MuseRefinement
from isogloss.retrieval.hubness import Csls
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem, Solution


@dataclass(frozen=True)
class IterativeHungarian(SelfLearning):
    """Alternate an exact assignment P and a Procrustes fit while the nuclear norm of X'PY increases.

    Attributes:
        words: The number of leading rows matched on each side. 0 means the size of the smaller side.
        normalize: The normalization actions. They are not applied when there is a start.
        branches: In each iteration, solve eight assignments and keep the best: the source or its principal
            coordinates, with either sign, against the target or its principal coordinates.
        supervised: Use the dictionary in every iteration, and not only for the initial map.
        pinned: With `supervised`, fix a one-to-one subset of the dictionary in every assignment. If False, fix no
            pair, and accept an update only if it increases the accuracy on the dictionary.
        tolerance: Stop when the relative increase of the nuclear norm is below this.
        max_iterations: The iteration limit. 0 means no limit.
        n_refinement: The number of rounds of MUSE's refinement that follow.
        dico_max_rank: The number of leading rows from which that refinement induces pairs.
    """

    words: Count = 10_000
    normalize: Actions = ("unit",)
    branches: bool = False
    supervised: bool = False
    pinned: bool = True
    tolerance: Amount = 1e-4
    max_iterations: Count = 0
    n_refinement: Count = 0
    dico_max_rank: Count = 15_000

    def solve(self, problem: Problem, context: Context) -> Solution:
        if self.supervised and problem.dictionary is None:
            raise InputError("sih needs a dictionary. Give one with --dictionary, or use cih or ih.")
        problem, start = starting_point(problem, self.normalize)
        word_count = problem.common_size(self.words)
        known = problem.dictionary.within(word_count, word_count) if self.supervised and problem.dictionary else None
        if known is not None and not len(known):
            raise InputError(f"sih needs a dictionary pair within the first words={word_count} rows, and found none.")
        if known is None or self.pinned:
            matcher = AssignmentMatcher(problem.backend, self.branches, pinned=known and known.one_to_one())
        else:
            matcher = AssignmentMatcher(
                problem.backend, True, judge=partial(_compute_accuracy, problem, word_count, known)
            )
        schedule = Schedule(threshold=self.tolerance, relative=True, limit=self.max_iterations or None)
        # `procrustes` fits the original rows, so the map is valid whichever branch produced the pairs.
        stage, first_record = Stage("assignment", word_count, matcher, procrustes, schedule), len(context.history)
        results = [run(problem, stage, start, context)]
        if matcher.judge is None and any(record.branch != IDENTITY_BRANCH for record in context.history[first_record:]):
            # A principal-axes branch aligns the two spectra in one step, so its objective can exceed that of a weak
            # but correct initial map that would end higher.
            unbranched = replace(stage, name="assignment without branches", match=replace(matcher, branches=False))
            results.append(run(problem, unbranched, start, context))
        maps, pairs, _ = max(results, key=lambda result: result.objective)
        if not self.n_refinement:
            return problem.solution(maps, pairs)
        refinement = MuseRefinement((), self.n_refinement, "forward", self.dico_max_rank)
        return refinement.refine_maps(problem, maps, context)

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        return self.solve(replace(problem, start=solution), context) if self.supervised else solution


@dataclass(frozen=True)
class SoftHungarian(SelfLearning):
    """Alternate an entropic transport plan (Sinkhorn) and a Procrustes fit, as the paper's appendix D suggests.

    Attributes:
        words: The number of leading rows matched on each side. 0 means the size of the smaller side.
        normalize: The normalization actions. They are not applied when there is a start.
        epsilon: The entropic regularization. A smaller value gives a plan closer to a permutation.
        tolerance: Stop when the relative increase of the mean similarity under the plan is below this.
        max_iterations: The iteration limit. 0 means no limit.
    """

    words: Count = 5000
    normalize: Actions = ("unit",)
    epsilon: PositiveAmount = 0.025
    tolerance: Amount = 1e-4
    max_iterations: Count = 100

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem, start = starting_point(problem, self.normalize)
        schedule = Schedule([1 / self.epsilon], 1, self.tolerance, True, self.max_iterations or None)
        stage = Stage("transport", problem.common_size(self.words), SinkhornMatcher(problem.backend), schedule=schedule)
        return problem.solution(*run(problem, stage, start, context)[:2])


def _compute_accuracy(problem: Problem, word_count: int, known: Pairs, matching: Pairs) -> float:
    """Return the CSLS P@1 of `known` among the first `word_count` rows, under the Procrustes fit to `matching`."""
    x, y = problem.mapped(procrustes(problem, matching), word_count)
    return float(np.mean(compute_gold_ranks(Csls(problem.backend, x, y), x, known, depth=1)[1]))
