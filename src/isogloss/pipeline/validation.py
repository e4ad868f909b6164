"""Held-out accuracy, reranker corrections and verdicts for the fitted transforms."""

from collections.abc import Mapping

import numpy as np

from isogloss.alignment.records import PairwiseResult
from isogloss.core.arrays import Indices
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.scores import compute_csls_precision
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.evaluation.validation_rows import select_validation_rows
from isogloss.evaluation.validator import is_calibrated_space
from isogloss.normalize import UNIT, validate_transform
from isogloss.pipeline.pairwise import Solutions
from isogloss.reranking.features import COMPETITOR_VOCABULARY_SIZE, Queries
from isogloss.reranking.reranker import Reranker, RerankerCorrection
from isogloss.retrieval.index import Index
from isogloss.solve.joint_problem import JointProblem, Names, Transforms
from isogloss.space import Space

CORRECTION_VOCABULARY_SIZE = 200_000  # target rows searched while fitting a reranker correction; set by hand


def select_withheld_rows(problem: JointProblem) -> dict[str, Indices]:
    """Return the input rows of each space to hide from the method, so that they can validate its map.

    A map cannot memorize a pair without its source row, so the last space, which is never a source, keeps all rows.
    The result is empty unless every space is like those on which the verdict was calibrated.
    """

    def select_rows(name: str) -> Indices:
        dictionaries = (problem.get_pair_problem(name, other).dictionary for other in problem.vectors if other != name)
        known = sum(filter(None, dictionaries), NO_PAIRS)
        return problem.row_indices[name].to_parent(select_validation_rows(len(problem.spaces[name]), known.source))

    *sources, last = problem.vectors
    if not all(map(is_calibrated_space, problem.spaces.values())):
        return {}
    return {name: select_rows(name) for name in sources} | {last: NO_PAIRS.source}


def measure_holdout(
    problem: JointProblem, transforms: Transforms, holdout: Mapping[Names, Pairs], fits_corrections: bool
) -> tuple[dict[Names, HoldoutScore], dict[Names, RerankerCorrection]]:
    """Return the CSLS P@1 on each entry of `holdout`, and a linear correction of the reranker that is fitted to it.

    Every row of `problem` is a candidate, and `transforms` must have been fitted without the held-out pairs. Only
    spaces of words get a correction, and only if `fits_corrections`.
    """
    scores, corrections = {}, {}
    for names, pairs in holdout.items():
        source, target = (problem.map_space(name, transforms).append_steps(UNIT) for name in names)
        gold = problem.to_local_pairs(names, pairs)
        if fits_corrections and problem.get_pair_problem(*names).has_words:  # first, since it caches the mapped rows
            corrections[names] = _fit_correction(source, target, gold)
        scores[names] = HoldoutScore(compute_csls_precision(source, target, gold, words=None), gold.source_words)
    return scores, corrections


def _fit_correction(source: Space, target: Space, gold: Pairs) -> RerankerCorrection:
    """Return the correction for `gold`, among the first `CORRECTION_VOCABULARY_SIZE` rows of the mapped `target`."""
    indexes = Index.from_space(source, COMPETITOR_VOCABULARY_SIZE), Index.from_space(target, CORRECTION_VOCABULARY_SIZE)
    rows = np.unique(gold.source)
    queries = Queries(source.get_rows(rows), source.vectors.vocabulary.select(rows).listed, rows)
    return Reranker.from_indexes(source.backend, *indexes, True).fit_correction(queries, gold)


def validate_links(
    problem: JointProblem,
    transforms: Transforms,
    solutions: Solutions,
    holdout_scores: Mapping[Names, HoldoutScore],
    corrections: Mapping[Names, RerankerCorrection],
    withheld_rows: Mapping[str, Indices],
) -> list[PairwiseResult]:
    """Return the record of each of `solutions`, with the verdict on the final `transforms` of its two spaces.

    `holdout_scores` and `corrections` are keyed by names in the order of the spaces of `problem`.
    `problem` includes the `withheld_rows`, which are input rows that the method did not receive.
    """
    results = []
    for (partner, name), solution in solutions.items():
        names = problem.sort_names(partner, name)
        for key in names:  # `load_alignment` applies the same check, so an invalid transform must not be saved
            validate_transform(transforms[key], problem.vectors[key].dimensions)
        source, target = (problem.map_space(key, transforms) for key in names)
        pair_problem = problem.get_pair_problem(*names)
        known = pair_problem.dictionary or NO_PAIRS
        induced = problem.to_local_pairs(names, solution.pairs if names[0] == partner else solution.pairs.reversed())
        unseen_rows = problem.row_indices[names[0]].to_local(withheld_rows.get(names[0], NO_PAIRS.source))
        if known and induced.among(known).all():  # the method fitted only the dictionary
            unseen_rows = select_validation_rows(len(source), known.source)
        verdict = pair_problem.judge(source, target, holdout_scores.get(names), induced, unseen_rows)
        results.append(PairwiseResult(partner, name, solution.pairs, verdict, tuning=corrections.get(names)))
    return results
