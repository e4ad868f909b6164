"""The calibrated prediction of P@1, from how distinctly some source rows retrieve a target.

docs/verdict.md gives the formulas. The interval is symmetric on the scale arcsin(sqrt(P@1)), on which the sampling
variance of a proportion does not depend on the proportion.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isogloss.core.arrays import Floats, Indices
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.evaluation.validation_rows import VALIDATION_RANGE
from isogloss.retrieval.hubness import compute_csls_offsets
from isogloss.space import Space

# The features and these constants were chosen on the training words of the calibration set.
SEARCHED_ROWS = 20_000  # of each space
CANDIDATE_COUNT = 5  # nearest targets that are ranked by CSLS
CSLS_K = 10
NEIGHBOUR_COUNT = 20  # neighbours of a row in its own space; twice as many targets set the scale of the distances
TOP_FRACTION = 0.2  # of the rows, for the features that describe only the most distinct answers
LINK_SHARPNESS = 8  # of the softplus that keeps the odds positive
MIN_SQUARED_DISTANCE = 1e-6  # float32 cosines cannot resolve less


def compute_features(source: Space, target: Space, rows: Indices, is_self_learned: bool = True) -> Floats:
    """Return (1, lead, mutual margin, density correlation, closeness, self-learned lead) for the source `rows`.

    `source` and `target` are in their shared space at unit length, and have over `2 * NEIGHBOUR_COUNT` rows each.
    The last feature repeats the lead if the map `is_self_learned`, that is, fitted on pairs that it induced itself.

    Only the first `SEARCHED_ROWS` rows of each space are searched. The lead is the CSLS gap between a row's two best
    candidates. The closeness is the cosine to its answer, minus the mean cosine of both to their nearest neighbours in
    their own spaces. Each is averaged over its largest `TOP_FRACTION`.
    """
    backend, x, y = source.backend, source.get_top_rows(SEARCHED_ROWS), target.get_top_rows(SEARCHED_ROWS)
    queries, query_indices = x[rows], np.arange(len(rows))
    forward = backend.top_k(queries, y, 2 * NEIGHBOUR_COUNT)
    candidates, inverse = np.unique(forward.indices[:, :CANDIDATE_COUNT], return_inverse=True)
    backward = backend.top_k(y[candidates], x, CSLS_K)
    csls = forward.scores[:, :CANDIDATE_COUNT] - compute_csls_offsets(backward.scores, CSLS_K)[inverse]
    best = query_indices, csls.argmax(axis=1)
    cosines, answers = forward.scores[best], inverse[best]
    leads = np.diff(np.sort(csls, axis=1)[:, -2:], axis=1)[:, 0]

    competitor_cosines = np.maximum(forward.scores[:, 1], backward.scores[answers, 1])
    margins = (_to_log_distance(competitor_cosines) - _to_log_distance(cosines)).clip(0)
    margins *= backward.indices[answers, 0] == rows
    margin_scale = np.mean(_to_log_distance(forward.scores[:, -1]) - _to_log_distance(forward.scores[:, CSLS_K - 1]))

    within_space_cosines = [  # the first neighbour of a row is the row itself
        backend.top_k(side_rows, side_space, NEIGHBOUR_COUNT + 1).scores[:, 1:]
        for side_rows, side_space in [(queries, x), (y[candidates[answers]], y)]
    ]
    densities = np.array([scores[:, :3].mean(axis=1) - scores[:, -6:].mean(axis=1) for scores in within_space_cosines])
    densities -= densities.mean(axis=1, keepdims=True)
    correlation = densities[0] @ densities[1] / max(np.linalg.norm(densities, axis=1).prod(), 1e-12)
    closeness = cosines - (within_space_cosines[0][:, 0] + within_space_cosines[1][:, 0]) / 2

    def average_top(values: Floats, fraction: float) -> float:
        # A target space that is smaller than the range of `rows` has no partner for the excess.
        count = len(rows) * fraction * min(1, len(target) / min(len(source), VALIDATION_RANGE))
        return float(np.sort(values)[-max(10, int(count)) :].mean())

    margin = average_top(margins, 1) / max(margin_scale, 1e-6)
    lead, top_closeness = average_top(leads, TOP_FRACTION), average_top(closeness, TOP_FRACTION)
    return np.array([1, lead, margin, correlation, top_closeness, is_self_learned * lead])


def compute_rank_gap(row_count: int, known_rows: Indices) -> float:
    """Return log10 of the middle rank of the validation range over the median rank of `known_rows`, or 0 for none."""
    if not len(known_rows):
        return 0
    return math.log10(min(row_count, VALIDATION_RANGE) / 2 / (np.median(np.unique(known_rows)) + 1))


def _to_log_distance(cosines: Floats) -> Floats:
    """Return the logarithm of the Euclidean distance between unit vectors with the given `cosines`."""
    return np.asarray(np.log(np.maximum(2 - 2 * cosines, MIN_SQUARED_DISTANCE)) / 2)


def predict_precision(features: ArrayLike, weights: ArrayLike) -> Floats:
    """Return P@1 for `features` of shape (..., 6). Its odds are a softplus of the weighted sum."""
    odds = np.logaddexp(0, LINK_SHARPNESS * np.dot(features, weights)) / LINK_SHARPNESS
    return np.asarray(odds / (1 + odds))


def to_angle(precision: ArrayLike) -> Floats:
    """Return arcsin(sqrt(`precision`)), in radians."""
    return np.asarray(np.arcsin(np.sqrt(np.clip(precision, 0, 1))))


class PrecisionEstimate(NamedTuple):
    """A P@1 and the ends of its 90% interval."""

    precision: float
    low: float
    high: float


class PrecisionModel(NamedTuple):
    """The constants of the prediction. All but `weights` and `combined_factor` are angles, as from `to_angle`.

    Attributes:
        weights: One for each feature.
        radius: Half the width of the interval without known pairs.
        prediction_error: The standard deviation of the error of the prediction.
        dictionary_error: The same for P@1 on known pairs, beyond sampling error: they are not a random sample of words.
        combined_factor: Half the width of the interval with known pairs, in standard deviations.
        frequency_bias: How much P@1 on known pairs errs high for each unit of `compute_rank_gap`.
    """

    weights: tuple[float, ...]
    radius: float
    prediction_error: float
    dictionary_error: float
    combined_factor: float
    frequency_bias: float

    def estimate_angle(
        self, features: ArrayLike, measured: HoldoutScore | None, rank_gap: float
    ) -> tuple[float, float]:
        """Return the centre and the radius of the interval, weighting prediction and `measured` by their precisions."""
        angle = float(to_angle(predict_precision(features, self.weights)))
        if measured is None:
            return angle, self.radius
        variance = self.dictionary_error**2 + 1 / (4 * measured.word_count)
        gain = self.prediction_error**2 / (self.prediction_error**2 + variance)
        centre = angle + gain * (float(to_angle(measured.precision)) - self.frequency_bias * rank_gap - angle)
        return centre, self.combined_factor * math.sqrt(gain * variance)

    def estimate_precision(
        self, features: ArrayLike, measured: HoldoutScore | None = None, rank_gap: float = 0
    ) -> PrecisionEstimate:
        """Return P@1 and its interval, from `features` and any P@1 that was `measured` on words with `rank_gap`."""
        centre, radius = self.estimate_angle(features, measured, rank_gap)
        angles = np.clip([centre, centre - radius, centre + radius], 0, np.pi / 2)
        return PrecisionEstimate(*np.square(np.sin(angles)).round(3).tolist())


# Fitted on the training words of all families by the benchmark `calibration`: see docs/benchmarks/verdict.md.
DEFAULT_MODEL = PrecisionModel((-1.63, 18.326, 2.024, 1.242, -1.71, -3.252), 0.216, 0.13, 0.098, 1.894, 0.116)
