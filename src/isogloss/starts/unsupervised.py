"""Initializations that use only geometry, fastest first. Each succeeds on some pairs of spaces where others fail."""

from collections.abc import Iterator
from itertools import islice

from isogloss.core.pairs import Pairs
from isogloss.matching.mutual import MutualMatcher
from isogloss.matching.stochastic import StochasticMatcher
from isogloss.normalize import UNIT_CENTER_UNIT
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.solve.budget import SearchBudget
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage
from isogloss.solve.problem import Problem
from isogloss.starts.ica_matching import iterate_ica_seeds
from isogloss.starts.profiles import match_profiles

PROFILE_LENGTH = 200  # the entries to which a similarity profile is reduced; set by hand
FAST_INITIALIZATION_COUNT = 2  # the profile-based initializations, which are yielded first


def iterate_unsupervised_seeds(
    problem: Problem, restarts: int, budget: SearchBudget, context: Context
) -> Iterator[tuple[str, Pairs]]:
    """Lazily yield (initialization name, seed pairs) for the unnormalized spaces of `problem`.

    `restarts` is the number of attempts by independent components. Their work is deducted from `budget`, and the caller
    must stop when too little remains.
    """
    small = problem.normalized(UNIT_CENTER_UNIT, 3000)
    reduced = small.each(lambda space: space.project_principal(50, 3000))
    profiles = match_profiles(reduced, 3000, quantiles=PROFILE_LENGTH)
    yield "coarse profiles", _run_self_learning(reduced, profiles, 3000, 6, 40, budget, context)
    problem = problem.normalized(UNIT_CENTER_UNIT, 20_000)
    profiles = match_profiles(problem, 4000, quantiles=PROFILE_LENGTH)
    yield "profiles", profiles
    for pairs in islice(iterate_ica_seeds(problem, budget, context), restarts):
        yield "independent components", pairs
    yield "VecMap's search", _run_self_learning(problem, profiles, 20_000, 30, 150, budget, context)


def _run_self_learning(
    problem: Problem,
    pairs: Pairs,
    word_count: int,
    max_stalled_iterations: int,
    max_iterations: int,
    budget: SearchBudget,
    context: Context,
) -> Pairs:
    """Return the mutual pairs after VecMap's self-learning from `pairs`, at its initial keep probability of 0.1."""
    backend = as_approximate(problem.backend)
    matcher = StochasticMatcher(backend, context.rng, depth=48)
    schedule = Schedule([0.1], max_stalled_iterations, 1e-3, relative=True, limit=max_iterations)
    maps = budget.run_stage(problem, Stage("searching", word_count, matcher, procrustes, schedule), pairs, context).maps
    return MutualMatcher(backend).match_rows(*problem.mapped(maps, word_count))[0]
