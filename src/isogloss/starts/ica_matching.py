"""An initialization by graph matching of a few hundred independent axes, instead of thousands of words.

A single such matching is mostly wrong. So each space is decomposed several times, every source decomposition is
matched with every target decomposition, and the matchings are repeated with their consensus as a prior.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product

import numpy as np

from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.core.pairs import Pairs
from isogloss.core.progress import Progress
from isogloss.matching.mutual import MutualMatcher
from isogloss.matching.transport import run_sinkhorn
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.solve.budget import SearchBudget
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem
from isogloss.space import Space
from isogloss.starts.ica import Components

# All set by hand.
# (axis count, word count). A highly inflected language needs more of both to cover the same topics.
DECOMPOSITION_SIZES = ((128, 6000), (160, 9000), (200, 13_000), (240, 18_000))
# Of the largest axes, per attempt. They are mostly grammatical, which helps some language pairs and harms others.
DROPPED_FRACTIONS = (0.05, 0.12, 0.0)
CONSENSUS_SCHEDULE = ((3, 50), (2, 20), (2, 20))  # (restart count, annealing step count) of each round
MATCHED_VOCABULARY_SIZE = 6000  # the words that are matched by their activations
FEATURE_WEIGHTS = np.array([0.42, 0.3, 0.12])  # of the squared differences in `Components.features`
CONSENSUS_WEIGHT = 3  # the prior logit of a typical strong consensus
# The cost of a decomposition for each (word, axis, axis), and of a matching for each (axis, axis). Both come from CPU
# times on en-el, on a processor with AVX2.
PASSES_PER_GRAM_PRODUCT, PASSES_PER_AXIS_PAIR = 1e-9, 6e-6


def iterate_ica_seeds(problem: Problem, budget: SearchBudget, context: Context) -> Iterator[Pairs]:
    """Yield endless randomized seed dictionaries for the normalized `problem`, deducting their cost from `budget`."""
    backend = as_approximate(problem.backend)
    while True:
        context.observer(Progress("finding independent components", 0))
        sides = [_decompose_space(space, context.rng) for space in (problem.source, problem.target)]
        gram_products = sum(components.activations.size * len(components) for side in sides for components in side)
        budget.remaining_passes -= PASSES_PER_GRAM_PRODUCT * gram_products
        for fraction in DROPPED_FRACTIONS:
            xs, ys = ([components.standardize_axes(fraction) for components in side] for side in sides)
            budget.remaining_passes -= PASSES_PER_AXIS_PAIR * sum(map(len, xs)) * sum(map(len, ys))
            x, y = _stack_activations(xs) @ match_axes(xs, ys, context.rng), _stack_activations(ys)
            yield MutualMatcher(backend).match_rows(*(backend.to_device(normalize_rows(rows)) for rows in (x, y)))[0]


def _decompose_space(space: Space, rng: np.random.Generator) -> list[Components]:
    """Return one ICA decomposition of `space` for each of `DECOMPOSITION_SIZES`."""
    rows = space.backend.to_host(space.get_top_rows(DECOMPOSITION_SIZES[-1][1]))
    sizes = zip(DECOMPOSITION_SIZES, rng.spawn(len(DECOMPOSITION_SIZES)), strict=True)
    jobs = [(rows[:word_count], axis_count, child_rng) for (axis_count, word_count), child_rng in sizes]
    return map_parallel(lambda job: Components.from_rows(*job), jobs)


def match_axes(xs: Sequence[Components], ys: Sequence[Components], rng: np.random.Generator) -> Floats:
    """Return the confidence, in [0, 1], that each source axis corresponds to each target axis.

    The rows are the concatenated axes of the source decompositions `xs`, and the columns those of `ys`.
    """
    x_overlap, y_overlap = _compute_axis_overlap(xs), _compute_axis_overlap(ys)
    blocks = list(product(_compute_axis_slices(xs), _compute_axis_slices(ys)))
    confidence = np.zeros((len(x_overlap), len(y_overlap)), np.float32)
    for restart_count, step_count in CONSENSUS_SCHEDULE:
        consensus = x_overlap @ confidence @ y_overlap
        consensus *= CONSENSUS_WEIGHT / (np.quantile(consensus.max(axis=1), 0.9) or 1)
        jobs = [
            (x, y, consensus[block], restart_count, step_count, child_rng)
            for (x, y), block, child_rng in zip(product(xs, ys), blocks, rng.spawn(len(blocks)), strict=True)
        ]
        for block, plan in zip(blocks, map_parallel(lambda job: _anneal_matching(*job), jobs), strict=True):
            confidence[block] = plan
    return confidence


def _compute_axis_slices(decompositions: Sequence[Components]) -> list[slice]:
    """Return the slice of each of `decompositions` within their concatenated axes."""
    return [slice(*bounds) for bounds in pairwise(accumulate(map(len, decompositions), initial=0))]


def _stack_activations(decompositions: Sequence[Components]) -> Floats:
    """Return the activations of the top `MATCHED_VOCABULARY_SIZE` words on the concatenated axes."""
    return np.hstack([components.activations[:MATCHED_VOCABULARY_SIZE] for components in decompositions])


def _compute_axis_overlap(decompositions: Sequence[Components]) -> Floats:
    """Return the cubed positive correlations of all axes, which are near 1 where two decompositions share an axis."""
    positive = _stack_activations(decompositions).clip(0)
    unit = normalize_rows((positive - positive.mean(axis=0)).T)
    return np.asarray((unit @ unit.T).clip(0) ** 3)


def _anneal_matching(
    x: Components, y: Components, prior: Floats, restart_count: int, step_count: int, rng: np.random.Generator
) -> Floats:
    """Return the squared mean of `restart_count` annealed soft matchings of the axes of `x` to those of `y`.

    `prior` is added to the logits. Correct matches recur across restarts, and squaring suppresses the others.
    """
    unary = prior - (np.square(x.features[:, None] - y.features) @ FEATURE_WEIGHTS).astype(np.float32)
    plans = []
    for _ in range(restart_count):
        logits = unary
        for progress in np.linspace(0, 1, step_count).tolist():
            noise = 0.7 * (1 - progress) * rng.standard_normal(logits.shape, np.float32)
            plan = run_sinkhorn(logits + noise, max_iterations=6)
            gradient = (x.similarities @ plan @ y.similarities).sum(axis=0)
            gradient -= gradient.mean(axis=0) + gradient.mean(axis=1, keepdims=True) - gradient.mean()
            logits = 0.4 * logits + 0.6 * (unary + (1 + 5 * progress) * gradient / (gradient.std() + 1e-9))
        plans.append(plan)
    return np.asarray(np.mean(plans, axis=0) ** 2)
