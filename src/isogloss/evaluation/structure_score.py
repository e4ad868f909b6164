"""The structure score, by which a search selects among initializations.

A wrong map still finds close neighbours, and even matches clusters of rows to other clusters. It does not preserve
fine structure: among true pairs, a row's nearest neighbours are paired with the nearest neighbours of its partner. The
overlap that a wrong map reaches depends on the row count, the dimension count and the data, so it is measured on a
null map, which is refined from a random map on the same vectors.

A long search finds wrong maps that come close to the threshold. Refinement does not improve them, whereas it improves
a weak correct map, so a modest score is confirmed against a higher threshold after further refinement.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from isogloss.core.arrays import Floats
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.frequency_order import is_collection
from isogloss.evaluation.scores import compute_csls_precision
from isogloss.maps import Reweighting, SecondMoments, compute_polar_factor
from isogloss.matching.csls_search import search_csls_candidates
from isogloss.matching.mutual import CANDIDATE_COUNT, CSLS_K, MutualMatcher
from isogloss.matching.neighbours import build_pairs
from isogloss.normalize import UNIT, fit_flattening, make_linear_transform
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.retrieval.index import find_nearest_rows
from isogloss.space import Space

# The constants are set by hand. Each margin is the excess over the null overlap, relative to it, that scores 1.
VALIDATION_VOCABULARY_SIZE = 4000  # rows of each space that are scored
OVERLAP_K = 10  # neighbours of a row that are compared with those of its partner
NULL_ITERATIONS = 6  # refinements of the null map
RELATIVE_MARGIN = 1.1  # before confirmation
CONFIRMATION_MARGIN = 1.4  # after `CONFIRMATION_ITERATIONS` refinements
COLLECTION_MARGIN = 2.1  # the same for collections, where a map that matches only topics preserves some neighbours
FULL_SEARCH_MARGIN = 3.3  # with partners among all rows, where wrong maps between sentences reach 2.4
CONFIRMATION_ITERATIONS = 2
SKIP_CONFIRMATION_SCORE = 2.0
MIN_STANDARD_ERRORS = 6  # the excess must also be this many standard errors, which matters for small spaces
MIN_HOLDOUT_WORDS = 6  # fewer held-out words do not test a dictionary
SUFFICIENT_PRECISION = 0.25  # the held-out P@1 that scores 1


class HoldoutScore(NamedTuple):
    """The P@1 of `word_count` source words that took no part in the fit."""

    precision: float
    word_count: int

    @property
    def score(self) -> float:
        """The precision divided by its threshold: `SUFFICIENT_PRECISION`, or four correct words if that is higher."""
        return self.precision / max(SUFFICIENT_PRECISION, 4 / max(1, self.word_count))


class StructureScore(NamedTuple):
    """A score that is 0 for the null map and 1 at the threshold, and the two mean neighbour overlaps behind it."""

    score: float
    overlap: float
    null_overlap: float


class StructureScorer:
    """Scores any number of maps between the raw spaces `source` and `target`, deterministically."""

    def __init__(self, source: Space, target: Space, known: Pairs | None = None) -> None:
        self._raw, self._known, self._backend = (source, target), known or NO_PAIRS, as_approximate(source.backend)

    def prepare_baseline(self) -> None:
        """Fit the null map now, instead of in the first call of `score`."""
        _ = self._null_baseline

    def score(self, pairs: Pairs) -> float:
        """Return the structure score of the map that is fitted to `pairs`.

        Only the pairs within the first `VALIDATION_VOCABULARY_SIZE` rows are used. A score of 1 is the threshold.
        """
        return self._score_pairs(pairs.within(VALIDATION_VOCABULARY_SIZE, VALIDATION_VOCABULARY_SIZE)).score

    def score_mapped_spaces(self, source: Space, target: Space) -> StructureScore:
        """Return the structure score of the pairs that `source` and `target` induce in their shared space.

        If the first rows score under 1, their partners are also searched among all rows of `target`.
        """
        # Frequent words can share an offset from the rest, which would leave few mutual pairs among them alone.
        x, y = (_center_rows(space.append_steps(UNIT)) for space in (source, target))
        top_rows = (space.get_top_rows(VALIDATION_VOCABULARY_SIZE) for space in (x, y))
        result = self._score_pairs(MutualMatcher(self._backend).match_rows(*top_rows)[0])
        if result.score < 1 and max(len(source), len(target)) > VALIDATION_VOCABULARY_SIZE:
            return max(result, self._score_full_search(x, y))
        return result

    @cached_property
    def is_dictionary_sufficient(self) -> bool:
        """Whether a map that is fitted to three quarters of the known pairs predicts enough of the rest.

        At most 500 words are held out, and at least `MIN_HOLDOUT_WORDS` are required. Their `HoldoutScore.score` must
        reach 1.
        """
        training, holdout = self._known.hold_out(min(500, self._known.source_words // 4))
        if holdout.source_words < MIN_HOLDOUT_WORDS:
            return False
        x, y = self._whitened
        moments = SecondMoments.from_rows(self._backend, x.get_rows(training.source), y.get_rows(training.target))
        maps = Reweighting(ridge=max(x.dimensions, y.dimensions) / len(training)).solve(moments)
        precision = compute_csls_precision(
            x.append_steps(make_linear_transform(maps.source) + UNIT),
            y.append_steps(make_linear_transform(maps.target) + UNIT),
            holdout,
        )
        return HoldoutScore(precision, holdout.source_words).score >= 1

    @cached_property
    def _flattened(self) -> list[Space]:
        """Both spaces after flattening and dimension reduction, fitted to `VALIDATION_VOCABULARY_SIZE` rows."""

        def flatten_space(raw: Space) -> Space:
            steps = fit_flattening(raw.vectors.rows[:VALIDATION_VOCABULARY_SIZE], directions=5, rounds=1)
            return raw.append_steps(steps).reduce_dimensions(VALIDATION_VOCABULARY_SIZE)

        return self._backend.map_parallel(flatten_space, self._raw)

    @cached_property
    def _whitened(self) -> list[Space]:
        """The `_flattened` spaces, whitened on their first `VALIDATION_VOCABULARY_SIZE` rows."""
        return self._backend.map_parallel(lambda space: space.whiten_rows(VALIDATION_VOCABULARY_SIZE), self._flattened)

    def _score_pairs(self, pairs: Pairs) -> StructureScore:
        """Return the score of `pairs`, or the lower score after refinement if it needs confirmation.

        A positive score under `SKIP_CONFIRMATION_SCORE` needs confirmation, by `CONFIRMATION_ITERATIONS` refinements.
        """
        result = self._compare_to_null(self._rematch_pairs(pairs), self._null_baseline[0], RELATIVE_MARGIN)
        if not 0 < result.score < SKIP_CONFIRMATION_SCORE:
            return result
        for _ in range(CONFIRMATION_ITERATIONS):
            pairs = self._refine_pairs(pairs)
        margin = COLLECTION_MARGIN if all(map(is_collection, self._raw)) else CONFIRMATION_MARGIN
        return min(result, self._compare_to_null(pairs, self._null_baseline[0], margin))

    def _refine_pairs(self, pairs: Pairs) -> Pairs:
        """Return the mutual neighbours under the re-weighted map that is fitted to `pairs`."""
        x, y = (space.get_top_rows(VALIDATION_VOCABULARY_SIZE) for space in self._flattened)
        moments = SecondMoments.from_rows(self._backend, x[pairs.source], y[pairs.target], pairs.weights)
        maps = Reweighting.from_sample_size(max(x.shape[1], y.shape[1]), len(pairs)).solve(moments)
        mapped = (
            self._backend.project_rows(rows, matrix, unit=True) for rows, matrix in zip((x, y), maps, strict=True)
        )
        return MutualMatcher(self._backend).match_rows(*mapped)[0]

    def _rematch_pairs(self, pairs: Pairs) -> Pairs:
        """Return the mutual neighbours under the rotation fitted to `pairs`, which removes a method's overfitting."""
        x, y = (space.get_top_rows(VALIDATION_VOCABULARY_SIZE) for space in self._whitened)
        rotation = compute_polar_factor(
            self._backend.compute_cross_product(x[pairs.source], y[pairs.target], pairs.weights)
        )
        return MutualMatcher(self._backend).match_rows(self._backend.project_rows(x, rotation), y)[0]

    def _compute_overlaps(self, pairs: Pairs) -> Floats:
        """Return each row's fraction of nearest pairs that are nearest on both sides, or 0 for an unmatched row.

        Each side has `OVERLAP_K` nearest pairs, or a fifth of `pairs` if that is fewer.
        """
        overlaps = np.zeros(min(VALIDATION_VOCABULARY_SIZE, *map(len, self._raw)))
        if k := min(OVERLAP_K, len(pairs) // 5):
            x, y = self._whitened[0].get_rows(pairs.source), self._whitened[1].get_rows(pairs.target)
            x_nearest, y_nearest = (self._raw[0].backend.top_k(rows, rows, k + 1).indices[:, 1:] for rows in (x, y))
            overlaps[: len(pairs)] = (x_nearest[:, :, None] == y_nearest[:, None]).any(axis=2).mean(axis=1)
        return overlaps

    @cached_property
    def _null_baseline(self) -> tuple[Floats, Floats]:
        """The overlaps under a null map (the median of several for a small space), and a null map's matrix.

        A null map starts from a random matrix, and is self-learned for `NULL_ITERATIONS` iterations.
        """
        x, y = (space.get_top_rows(VALIDATION_VOCABULARY_SIZE) for space in self._flattened)
        rng, overlaps = np.random.default_rng(0), []
        for _ in range(1 + 2 * min(2, 500 // len(x))):
            cross: Floats = rng.normal(size=(x.shape[1], y.shape[1]))
            for _ in range(NULL_ITERATIONS):
                mapped = self._backend.project_rows(x, compute_polar_factor(cross, 0.5), unit=True)
                forward, backward = search_csls_candidates(self._backend, mapped, y, CSLS_K, CANDIDATE_COUNT)
                pairs = build_pairs(forward.find_best()[0], backward.find_best()[0], "union")  # hubs would weaken it
                half = pairs[rng.random(len(pairs)) < 0.5]  # without dropout, a small space keeps its first pairs
                cross = self._backend.compute_cross_product(x[half.source], y[half.target])
            overlaps.append(self._compute_overlaps(self._rematch_pairs(pairs)))
        return sorted(overlaps, key=np.mean)[len(overlaps) // 2], compute_polar_factor(cross, 0.5)

    def _score_full_search(self, source: Space, target: Space) -> StructureScore:
        """Return the score of the first rows of the centred `source`, with partners among all rows of `target`."""

        def find_partners(x: Space, y: Space) -> Pairs:
            partners = find_nearest_rows(x.get_top_rows(VALIDATION_VOCABULARY_SIZE), y, 1).indices[:, 0]
            return Pairs(np.arange(len(partners)), partners).one_to_one()

        x, y = self._flattened
        null_pairs = find_partners(
            *map(_center_rows, (x.append_steps(make_linear_transform(self._null_baseline[1])), y))
        )
        null_overlaps = self._compute_overlaps(null_pairs)
        return self._compare_to_null(find_partners(source, target), null_overlaps, FULL_SEARCH_MARGIN)

    def _compare_to_null(self, pairs: Pairs, null_overlaps: Floats, margin: float) -> StructureScore:
        """Return the excess of the mean overlap of `pairs` over `null_overlaps`, divided by its threshold.

        The threshold is the largest of `margin` * p * (1 - p) for the mean null overlap p, `MIN_STANDARD_ERRORS`
        standard errors of the excess, and 0.01.
        """
        overlaps = self._compute_overlaps(pairs)
        overlap, null_overlap = float(overlaps.mean()), float(null_overlaps.mean())
        standard_error = np.sqrt(overlaps.var() / len(overlaps) + null_overlaps.var() / len(null_overlaps))
        threshold = max(margin * null_overlap * (1 - null_overlap), MIN_STANDARD_ERRORS * standard_error, 0.01)
        return StructureScore(float((overlap - null_overlap) / threshold), overlap, null_overlap)


def _center_rows(space: Space) -> Space:
    """Return `space` centred on its first `VALIDATION_VOCABULARY_SIZE` rows, at unit length."""
    return space.apply_normalization(("center", "unit"), VALIDATION_VOCABULARY_SIZE)
