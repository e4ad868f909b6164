"""Validating a saved map without a test dictionary. docs/verdict.md describes the rule."""

from collections.abc import Callable

import numpy as np

from isogloss.core.arrays import Indices
from isogloss.core.keys import has_word_keys
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.cross_validation import MAX_CANDIDATE_ROWS, cross_validate
from isogloss.evaluation.frequency_order import is_unordered
from isogloss.evaluation.intervals import compute_wilson_interval
from isogloss.evaluation.precision_estimate import (
    DEFAULT_MODEL,
    SEARCHED_ROWS,
    PrecisionEstimate,
    compute_features,
    compute_rank_gap,
)
from isogloss.evaluation.scores import compute_csls_precision
from isogloss.evaluation.structure_score import HoldoutScore, StructureScorer
from isogloss.evaluation.validation_rows import MIN_ROWS_TO_WITHHOLD, select_validation_rows
from isogloss.evaluation.verdict import SPOT_CHECK_ADVICE, WORKING_PRECISION, Verdict
from isogloss.normalize import UNIT
from isogloss.retrieval.index import find_nearest_rows
from isogloss.space import Space

# Set by hand, between the estimates of wrong maps and of maps with P@1 over 35% in the calibration set.
PASSING_PRECISION = 0.15
UNCONFIRMED_PRECISION = 0.35  # wrong maps from a long search reach estimates near 0.3, so they need a second test
CALIBRATED_DIMENSIONS = range(25, 769)  # those of the calibration set
# The rest are set by hand.
MIN_VALIDATION_ROWS = 100
MIN_ROWS_PER_DIMENSION = 20  # with fewer, a wrong map can memorize the rows that it was fitted on
MAX_EXACT_DISTANCE, EXACT_CANDIDATE_COUNT = 1e-5, 8  # rows this close are equal up to rounding
MIN_CROSS_VALIDATION_WORDS = 8
SUFFICIENT_HOLDOUT_WORDS = 100  # a smaller holdout is supplemented by cross-validation
MIN_ANCHORS_FOR_ORDER, MIN_RANK_CORRELATION = 100, 0.1  # pairs below this correlation suggest unsorted rows


def score_estimate(estimate: PrecisionEstimate, has_known_pairs: bool, score_structure: Callable[[], float]) -> float:
    """Return `Verdict.score` for `estimate`. Without known pairs, a low one is capped by `score_structure()`.

    The score is the precision divided by `PASSING_PRECISION`. Low means passing, but under `UNCONFIRMED_PRECISION`.
    """
    score = estimate.precision / PASSING_PRECISION
    needs_confirmation = not has_known_pairs and PASSING_PRECISION <= estimate.precision < UNCONFIRMED_PRECISION
    return min(score, score_structure()) if needs_confirmation else score


def is_calibrated_space(space: Space) -> bool:
    """Return True if the raw `space` is like those of the calibration set: enough words, most frequent first.

    It needs at least `MIN_ROWS_TO_WITHHOLD` rows, and a dimension count in `CALIBRATED_DIMENSIONS`.
    """
    is_typical = len(space) >= MIN_ROWS_TO_WITHHOLD and space.dimensions in CALIBRATED_DIMENSIONS
    return is_typical and has_word_keys(space.vectors.vocabulary) and not is_unordered(space)


def _is_exact_map(source: Space, target: Space, rows: Indices) -> bool:
    """Return True if most source `rows` equal a target row. In very few dimensions, float32 cosines cannot detect it.

    Equal means within `MAX_EXACT_DISTANCE` of one of the first `SEARCHED_ROWS` target rows.
    """
    backend, queries = source.backend, source.get_rows(rows)
    candidates = find_nearest_rows(queries, target, EXACT_CANDIDATE_COUNT, SEARCHED_ROWS).indices
    targets = backend.to_host(target.get_rows(candidates.ravel())).reshape(*candidates.shape, -1)
    distances = np.linalg.norm(targets - backend.to_host(queries)[:, None], axis=2).min(axis=1)
    return bool(np.median(distances) < MAX_EXACT_DISTANCE)


class AlignmentValidator(StructureScorer):
    """Gives the verdict on any number of maps between two raw spaces."""

    def __call__(
        self,
        source: Space,
        target: Space,
        held_out: HoldoutScore | None = None,
        induced: Pairs = NO_PAIRS,
        unseen_rows: Indices | None = None,
    ) -> Verdict:
        """Return the verdict on `source` and `target`, which are this validator's spaces in their shared space.

        Args:
            source: The mapped source space.
            target: The mapped target space.
            held_out: P@1 on known pairs that were held out of the fit, if any.
            induced: The method's last matching, with which a small dictionary is cross-validated.
            unseen_rows: The result of `select_validation_rows`, if the fit did not use those source rows.
        """
        source, target = source.append_steps(UNIT), target.append_steps(UNIT)
        is_of_words = has_word_keys(source.vectors.vocabulary, target.vectors.vocabulary)
        measured, evidence = self.measure_known_pairs(source, target, held_out, induced)
        accuracy = None if measured is None else measured.precision
        rows = NO_PAIRS.source if unseen_rows is None else unseen_rows
        if len(rows) >= MIN_VALIDATION_ROWS and all(map(is_calibrated_space, self._raw)):
            features = compute_features(source, target, rows, is_self_learned=not induced.among(self._known).all())
            estimate = DEFAULT_MODEL.estimate_precision(
                features, measured, compute_rank_gap(len(source), self._known.source)
            )
            predicted = DEFAULT_MODEL.estimate_precision(features).precision
            evidence.insert(0, f"The answers for {len(rows)} words that the fit did not use predict {predicted:.0%}.")
            score = score_estimate(estimate, bool(measured), lambda: self.score_mapped_spaces(source, target).score)
            interval = (estimate.low, estimate.high) if measured or score >= 1 else None
            is_accurate = estimate.low >= WORKING_PRECISION
        else:
            interval = None if measured is None else compute_wilson_interval(*measured)
            is_accurate = interval[0] >= WORKING_PRECISION if interval else self._has_distinct_answers(source, target)
            score = measured.score if measured else 0
            if score < 1:
                structure = self.score_mapped_spaces(source, target)
                score = max(score, structure.score, is_accurate * WORKING_PRECISION / PASSING_PRECISION)
                evidence.insert(
                    0,
                    f"{'Words' if is_of_words else 'Rows'} keep {structure.overlap:.0%} of their neighbours; "
                    f"under a wrong map they keep {structure.null_overlap:.0%}.",
                )
        if score < 1:
            advice = self._build_failure_advice()
        else:
            advice = "" if interval else SPOT_CHECK_ADVICE if is_of_words else "To measure it, give some known pairs."
        return Verdict(score >= 1, score, " ".join(evidence), advice, accuracy, interval, is_of_words, is_accurate)

    def measure_known_pairs(
        self, source: Space, target: Space, held_out: HoldoutScore | None, induced: Pairs
    ) -> tuple[HoldoutScore | None, list[str]]:
        """Return the pooled P@1 of `held_out` and of cross-validation, or None, and a sentence for each part.

        Cross-validation runs only if `held_out` has fewer than `SUFFICIENT_HOLDOUT_WORDS` words and the dictionary has
        at least `MIN_CROSS_VALIDATION_WORDS`.
        """
        parts = {"held-out": held_out} if held_out else {}
        needs_more_words = held_out is None or held_out.word_count < SUFFICIENT_HOLDOUT_WORDS
        if needs_more_words and self._known.source_words >= MIN_CROSS_VALIDATION_WORDS:
            precision, word_count = cross_validate(*self._raw, self._known, induced)
            # The folds' maps are refitted, so they cannot validate a saved map with a lower P@1 on its training pairs.
            saved_precision = compute_csls_precision(
                source, target, self._known.hold_out(word_count)[1], MAX_CANDIDATE_ROWS
            )
            parts["cross-validated"] = HoldoutScore(min(precision, saved_precision), word_count)
        sentences = [f"P@1 on {part.word_count} {kind} words: {part.precision:.0%}." for kind, part in parts.items()]
        if not parts:
            return None, sentences
        word_count = sum(part.word_count for part in parts.values())
        precision = sum(part.precision * part.word_count for part in parts.values()) / word_count
        return HoldoutScore(precision, word_count), sentences

    def _has_distinct_answers(self, source: Space, target: Space) -> bool:
        """Return True if the interval lies above `WORKING_PRECISION`, or the map is exact, on rows it may have seen.

        It is False if a space has fewer than `MIN_VALIDATION_ROWS` rows, or `MIN_ROWS_PER_DIMENSION` per dimension.
        """
        row_count, dimension_count = min(len(source), len(target)), max(space.dimensions for space in self._raw)
        if row_count < max(MIN_VALIDATION_ROWS, MIN_ROWS_PER_DIMENSION * dimension_count):
            return False
        rows = select_validation_rows(len(source), NO_PAIRS.source)
        rows = (
            rows if len(rows) >= MIN_VALIDATION_ROWS else np.arange(0, len(source), len(source) // MIN_VALIDATION_ROWS)
        )
        estimate = DEFAULT_MODEL.estimate_precision(compute_features(source, target, rows))
        return estimate.low >= WORKING_PRECISION or _is_exact_map(source, target, rows)

    def _build_failure_advice(self) -> str:
        """Return the likely cause of a failure, and what to try."""
        source, target = (space.vectors.vocabulary for space in self._raw)
        if not has_word_keys(source, target):
            if self._known:
                return "Check that the paired rows stand for the same things, or add more pairs."
            return "Give some rows that both spaces have, with --paired or --dictionary, or try another --seed."
        anchors = self._known or Pairs.of((i, j) for word, i in source.exact.items() if (j := target.row(word)))
        order_advice = "sort the rows with --frequencies NAME=LANGUAGE or NAME=FILE"
        log_ranks = np.log1p([anchors.source, anchors.target])
        if len(anchors) >= MIN_ANCHORS_FOR_ORDER and np.corrcoef(log_ranks)[0, 1] < MIN_RANK_CORRELATION:
            return f"The likely cause is that the rows are not in frequency order: {order_advice}."
        if self._known:
            return "Check that the dictionary fits these vectors, and add more pairs. The method auto needs the fewest."
        return (
            "Give --dictionary a few hundred word pairs, or try auto with --encoder or another --seed. "
            f"If the most frequent words do not come first, that is the likely cause: {order_advice}."
        )
