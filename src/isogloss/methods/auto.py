"""The default method `auto`, and `blind`, its variant without spelling. docs/auto.md derives each step."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import cast

import numpy as np

from isogloss.core.errors import InputError
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.frequency_order import MIN_COLLECTION_ROWS, is_collection, is_unordered
from isogloss.evaluation.structure_score import SKIP_CONFIRMATION_SCORE
from isogloss.maps import (
    DEWHITENING,
    POWER,
    Maps,
    Reweighting,
    SecondMoments,
    compute_polar_factor,
    solve_least_squares,
)
from isogloss.matching.base import Matches, as_pairs
from isogloss.matching.mutual import MutualMatcher
from isogloss.matching.stochastic import StochasticMatcher
from isogloss.methods.base import Count, Exponent, Method, PositiveAmount, PositiveCount, induce_dictionary
from isogloss.methods.pseudo_labels import rerank_induced_pairs
from isogloss.methods.unpaired import iterate_cluster_solutions
from isogloss.normalize import fit_flattening, make_linear_transform
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.solve.budget import SearchBudget
from isogloss.solve.context import Context
from isogloss.solve.contrastive import Contrastive
from isogloss.solve.joint import build_ring_edges, fit_joint_maps
from isogloss.solve.joint_problem import JointProblem
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem, Solution
from isogloss.solve.training_pairs import TrainingPairs
from isogloss.space import Space
from isogloss.starts.encoder_seeds import find_encoder_seeds
from isogloss.starts.spelling import find_orthographic_seeds
from isogloss.starts.unsupervised import FAST_INITIALIZATION_COUNT, iterate_unsupervised_seeds

log = logging.getLogger(__name__)

# These constants were set by hand. Scores are those of the verdict, where 1 passes.
SELF_LEARNING_VOCABULARY_SIZE = 6000  # rows of each space on which an initialization is improved and scored
JOINT_ITERATIONS = 3  # of matching and fitting three or more spaces together
MAX_CLUSTER_ATTEMPTS = 3  # restarts of cluster matching between unordered collections
MAX_FULL_VALIDATION_ROWS = 1_000_000  # a larger collection is not searched in full to validate a failed attempt
SKIP_REFIT_WORD_COUNT = 3000  # from this many known source words, the held-out pairs are not added back
EARLY_STOP_SCORE = 1.15  # the first initialization that reaches it ends the search
SKIP_SELF_LEARNING_SCORE = 3.0  # an initialization that reaches it needs no stochastic self-learning
MIN_INITIALIZATION_PASSES = 7  # the typical cost of the slower initializations; with less budget, none is begun


@dataclass(frozen=True)
class Auto(Method):
    """Flatten both spectra, search for an initialization, refine its dictionary, and train against hard negatives.

    Attributes:
        spelling: Whether similarly spelled words are seed pairs. If false, the keys are never read.
        words: How many of the most frequent words are matched in the final iterations.
        flatten: How many of the largest principal directions are shrunk.
        power: The final map weights each direction by its canonical correlation to this power.
        colour: The power to which the final map restores each side's singular values, from 0 (whitened) to 1.
        dictionary_weight: The weight of a known pair, where the mean weight of an induced pair is 1.
        contrastive_steps: The number of gradient steps at the end. Their total length does not depend on it.
        restarts: How many initializations from independent components are tried before the slowest search.
        search_budget: The most work that the search for an initialization does, in estimated passes. One pass is a
            float32 product of 20,000 x 300 by 300 x 20,000.
        encoder: A multilingual sentence-transformers model, by name or directory, that proposes more seed pairs.
    """

    spelling: bool = True
    words: PositiveCount = 20_000
    flatten: Count = 20
    power: Exponent = POWER
    colour: Exponent = DEWHITENING
    dictionary_weight: PositiveAmount = 5.0
    contrastive_steps: Count = 1
    restarts: Count = 12
    encoder: str | None = None
    search_budget: PositiveAmount = 50.0

    def solve(self, problem: Problem, context: Context) -> Solution:
        if self.encoder and not self.spelling:
            raise InputError(f"encoder={self.encoder!r} reads the words, so it requires spelling=true, got false.")
        # The seed pairs take only Python code, which one thread can run while the others fit the null map.
        tasks: list[Callable[[], object]] = [
            problem.judge.prepare_baseline,
            partial(self._build_training_pairs, problem),
        ]
        training = cast(TrainingPairs, problem.backend.map_parallel(lambda task: task(), tasks)[1])
        has_seeds = problem.has_seeds or len(training.lexical) >= problem.source.dimensions
        are_collections = is_collection(problem.source) and is_collection(problem.target)
        if not has_seeds and are_collections and (solution := _solve_by_clusters(problem, context)):
            return solution
        flattened, seeds = problem.each(self._flatten_spectrum), training.merge_pairs()
        reduced = _reduce_dimensions(flattened, self.words)
        pairs, score = self._search_initializations(problem, reduced, seeds, context)
        if is_aligned := score >= 1:
            pairs = self._refine_dictionary(reduced, pairs, seeds, score < SKIP_SELF_LEARNING_SCORE, context)
        elif len(training.known):  # the pairs of a failed search are noise, so fit on the seeds alone
            pairs, is_aligned = NO_PAIRS, problem.judge.is_dictionary_sufficient
        return self._fit_final_maps(flattened, reduced, training.add_induced(pairs, problem), is_aligned, context)

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        """Repeat only the final fit. With `SKIP_REFIT_WORD_COUNT` known source words, return `solution` unchanged."""
        if (problem.dictionary or NO_PAIRS).source_words >= SKIP_REFIT_WORD_COUNT:
            return solution
        source_steps, target_steps = solution.preprocessing
        flattened = problem.over(problem.source.append_steps(source_steps), problem.target.append_steps(target_steps))
        training = self._build_training_pairs(problem).add_induced(solution.pairs, problem)
        return self._fit_final_maps(flattened, _reduce_dimensions(flattened, self.words), training, True, context)

    def _fit_final_maps(
        self, flattened: Problem, reduced: Problem, training: TrainingPairs, is_aligned: bool, context: Context
    ) -> Solution:
        """Return the re-weighted map of `flattened`, with reranked pairs and contrastive training if `is_aligned`.

        `reduced` is `flattened` after `_reduce_dimensions`, and is used only for reranking.
        """
        dimension_count = flattened.source.dimensions
        if is_aligned and self.spelling and flattened.has_words and training.compute_induced_weight(dimension_count):
            preliminary = reduced.solution(self._fit_maps(reduced, training.merge_pairs()), training.induced)
            training = replace(training, induced=rerank_induced_pairs(preliminary, self.words))
        maps = self._fit_maps(flattened, training.merge_pairs())
        if is_aligned:
            trainer = Contrastive(self.words, self.contrastive_steps)
            maps = trainer(flattened, training.merge_contrastive_pairs(dimension_count), maps, context)
        return flattened.solution(maps, training.induced or training.known)

    def _flatten_spectrum(self, raw: Space) -> Space:
        """Return `raw` centred, with its `flatten` largest principal directions shrunk, at unit length."""
        flattened = raw.append_steps(fit_flattening(raw.vectors.rows[: self.words], self.flatten))
        flattened.get_top_rows(self.words)  # fills the cache once, or each longer prefix would be recomputed
        return flattened

    def _build_training_pairs(self, problem: Problem) -> TrainingPairs:
        """Return the dictionary, down-weighted for words with many translations, and the lexical seed pairs."""
        known, lexical = problem.dictionary or NO_PAIRS, NO_PAIRS
        degrees = np.bincount(known.source)[known.source] * np.bincount(known.target)[known.target]
        if self.spelling:
            lexical = find_orthographic_seeds(problem.source.vectors, problem.target.vectors, self.words)
            lexical = lexical + find_encoder_seeds(problem, self.encoder) if self.encoder else lexical
        return TrainingPairs(replace(known, weights=self.dictionary_weight / np.sqrt(degrees)), lexical)

    def _iterate_initializations(
        self, problem: Problem, seeds: Pairs, budget: SearchBudget, context: Context
    ) -> Iterator[tuple[str, Pairs]]:
        """Yield (description, initial pairs) lazily: from the given start, from `seeds`, then from geometry alone.

        Geometry is skipped if the dictionary is sufficient. It is limited to `FAST_INITIALIZATION_COUNT` attempts if a
        space of at least `MIN_COLLECTION_ROWS` rows is not in frequency order.
        """
        if problem.start is not None:
            yield "the given start", induce_dictionary(problem)
        if len(seeds):
            description = "the encoder's pairs" if self.encoder else "words spelled alike"
            yield "the dictionary" if problem.dictionary else description, seeds
        if not problem.judge.is_dictionary_sufficient:
            # The slower initializations assume that both spaces begin with the same frequent words.
            spaces = problem.source, problem.target
            lacks_order = any(len(space) >= MIN_COLLECTION_ROWS and is_unordered(space) for space in spaces)
            limit = FAST_INITIALIZATION_COUNT if lacks_order else None
            yield from islice(iterate_unsupervised_seeds(problem, self.restarts, budget, context), limit)

    def _search_initializations(
        self, problem: Problem, reduced: Problem, seeds: Pairs, context: Context
    ) -> tuple[Pairs, float]:
        """Return the pairs and the score of the first initialization to reach `EARLY_STOP_SCORE`, else of the best.

        `problem` has the raw spaces, `reduced` the preprocessed ones, and `seeds` the known and lexical pairs.

        An initialization that scores under `SKIP_SELF_LEARNING_SCORE` is first refined by self-learning. The search
        also stops when fewer than `MIN_INITIALIZATION_PASSES` remain in its budget.
        """
        whiten_half = cache(lambda: reduced.each(lambda space: space.whiten_rows(SELF_LEARNING_VOCABULARY_SIZE, 0.5)))
        best_pairs, best_score, budget = NO_PAIRS, -np.inf, SearchBudget(self.search_budget)
        for description, initial_pairs in self._iterate_initializations(problem, seeds, budget, context):
            pairs = _find_mutual_pairs(reduced, self._fit_maps(reduced, initial_pairs))
            if (score := problem.judge.score(pairs)) < SKIP_SELF_LEARNING_SCORE:
                anchors = seeds if initial_pairs is seeds else NO_PAIRS
                pairs = _run_stochastic_self_learning(whiten_half(), pairs, anchors, budget, context)
                score = problem.judge.score(pairs)
            log.info(f"Starting from {description} scores {score:.1f} (accepted from {EARLY_STOP_SCORE}).")
            if score >= EARLY_STOP_SCORE:
                return pairs, score
            if score > best_score:
                best_pairs, best_score = pairs, score
            if budget.remaining_passes < MIN_INITIALIZATION_PASSES:
                log.info(f"The search has used its budget. To continue, raise search_budget={self.search_budget:g}.")
                break
        return best_pairs, best_score

    def _refine_dictionary(
        self, problem: Problem, pairs: Pairs, seeds: Pairs, is_distant: bool, context: Context
    ) -> Pairs:
        """Return the mutual neighbours after self-learning from `pairs` on growing vocabularies, with `seeds` fixed.

        If `is_distant`, the frequent words give fewer correct pairs, so a last stage matches twice `words` rows.
        """
        seed_moments = problem.moments(seeds)

        def fit_maps(problem: Problem, matches: Matches, previous: Maps | None = None) -> Maps:
            moments = SecondMoments(*map(np.add, problem.moments(as_pairs(matches)), seed_moments, strict=True))
            return self._make_reweighting(problem, as_pairs(matches) + seeds).solve(moments)

        maps = fit_maps(problem, pairs)
        for vocabulary_size, search_interval, schedule in (
            (self.words // 2, 1 if is_distant else 2, Schedule(threshold=0.01, relative=True, limit=20)),
            (self.words, 3, Schedule.rounds(3)),
            *[(2 * self.words, 4, Schedule.rounds(4))] * is_distant,
        ):
            matcher = MutualMatcher(as_approximate(problem.backend), search_interval)
            stage = Stage(f"refining on {vocabulary_size:,} words", vocabulary_size, matcher, fit_maps, schedule, True)
            maps, pairs, _ = run(problem, stage, maps, context)
        return pairs

    def solve_jointly(self, problem: JointProblem, placed: dict[str, Space], context: Context) -> dict[str, Space]:
        """Return the spaces `placed` after joint self-learning and contrastive training over a ring of links."""
        spaces = {name: self._flatten_spectrum(space.to_raw()) for name, space in placed.items()}
        edges = {
            (a, b): problem.get_pair_problem(a, b).over(spaces[a], spaces[b]) for a, b in build_ring_edges(list(placed))
        }
        matrices = {}
        for name, space in spaces.items():
            x, y = space.get_top_rows(self.words), placed[name].get_top_rows(self.words)
            matrices[name] = solve_least_squares(SecondMoments.from_rows(problem.backend, x, y))
        training = {names: self._build_training_pairs(edge) for names, edge in edges.items()}
        matchers = {names: MutualMatcher(as_approximate(problem.backend), JOINT_ITERATIONS) for names in edges}
        first = next(iter(edges))
        for iteration in context.iterations("refining jointly", JOINT_ITERATIONS):
            objectives = []
            for (a, b), edge in edges.items():
                x, y = edge.mapped(Maps(matrices[a], matrices[b]), self.words, unit=True)
                pairs, objective = matchers[a, b].match_rows(x, y)
                training[a, b] = replace(training[a, b], induced=pairs)
                objectives.append(objective)
            moments = {names: edge.moments(training[names].merge_pairs()) for names, edge in edges.items()}
            reweighting = self._make_reweighting(edges[first], training[first].merge_pairs())
            matrices = fit_joint_maps(moments, matrices, reweighting)
            iteration.record(float(np.mean(objectives)))
        positives = {(a, b): training[a, b].merge_contrastive_pairs(spaces[a].dimensions) for a, b in edges}
        matrices = Contrastive(self.words, self.contrastive_steps).train_maps(spaces, matrices, positives, context)
        return {name: space.append_steps(make_linear_transform(matrices[name])) for name, space in spaces.items()}

    def _make_reweighting(self, problem: Problem, pairs: Pairs) -> Reweighting:
        """Return the map's settings, with a ridge that decreases with the number of distinct rows in `pairs`."""
        distinct_count = min(len(np.unique(pairs.source)), len(np.unique(pairs.target)))
        dimension_count = max(problem.source.dimensions, problem.target.dimensions)
        return Reweighting.from_sample_size(dimension_count, distinct_count, self.power, self.colour)

    def _fit_maps(self, problem: Problem, pairs: Pairs) -> Maps:
        """Return the re-weighted maps fitted to `pairs`."""
        return self._make_reweighting(problem, pairs).solve(problem.moments(pairs))


def _solve_by_clusters(problem: Problem, context: Context) -> Solution | None:
    """Return the best cluster-matching solution of two unordered collections, or None if it fails validation.

    An attempt that barely passes often has some clusters exchanged, so only a high score ends the restarts early.

    That score is `SKIP_CONFIRMATION_SCORE`, and there are at most `MAX_CLUSTER_ATTEMPTS` attempts. The best passes if
    it scores at least 1, or if neither space exceeds `MAX_FULL_VALIDATION_ROWS` and its verdict is ok.
    """
    attempts = []
    for solution in islice(iterate_cluster_solutions(problem, context), MAX_CLUSTER_ATTEMPTS):
        attempts.append((score := problem.judge.score(solution.pairs), solution))
        log.info(f"Matching clusters scores {score:.1f} (accepted from {SKIP_CONFIRMATION_SCORE}).")
        if score >= SKIP_CONFIRMATION_SCORE:
            break
    score, best = max(attempts, key=lambda attempt: attempt[0])
    is_small = max(len(problem.source), len(problem.target)) <= MAX_FULL_VALIDATION_ROWS
    return best if score >= 1 or (is_small and problem.judge(best.source, best.target).ok) else None


def _reduce_dimensions(problem: Problem, row_count: int) -> Problem:
    """Return `problem` with each high-dimensional space projected onto its leading principal directions.

    The directions are fitted to the first `SELF_LEARNING_VOCABULARY_SIZE` rows. The first `row_count` rows are cached.
    """
    reduced = problem.each(lambda space: space.reduce_dimensions(SELF_LEARNING_VOCABULARY_SIZE))
    for space in (reduced.source, reduced.target):
        space.get_top_rows(row_count)
    return reduced


def _find_mutual_pairs(problem: Problem, maps: Maps) -> Pairs:
    """Return the mutual CSLS neighbours among the first `SELF_LEARNING_VOCABULARY_SIZE` rows under `maps`."""
    x, y = problem.mapped(maps, SELF_LEARNING_VOCABULARY_SIZE, unit=True)
    return MutualMatcher(as_approximate(problem.backend)).match_rows(x, y)[0]


def _run_stochastic_self_learning(
    problem: Problem, pairs: Pairs, anchors: Pairs, budget: SearchBudget, context: Context
) -> Pairs:
    """Return the mutual neighbours after self-learning from `pairs`, with `anchors` in every fit.

    As in VecMap, similarities are dropped at random, which lets a weak initialization escape a local optimum.

    It uses the first `SELF_LEARNING_VOCABULARY_SIZE` rows, and deducts its iterations from `budget`.
    """
    anchor_cross = problem.cross(anchors.weighted(2))

    def fit_maps(problem: Problem, matches: Matches, previous: Maps) -> Maps:
        return Maps(compute_polar_factor(problem.cross(matches) + anchor_cross, 0.4))

    matcher = StochasticMatcher(as_approximate(problem.backend), context.rng, depth=24)
    schedule = Schedule([0.25], patience=4, threshold=2e-3, relative=True, limit=120)
    stage = Stage("self-learning", SELF_LEARNING_VOCABULARY_SIZE, matcher, fit_maps, schedule, cosine=True)
    return _find_mutual_pairs(problem, budget.run_stage(problem, stage, pairs, context).maps)
