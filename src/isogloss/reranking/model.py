"""The two networks that score translations, and their loss. scripts/fit_ranker.py fits the default weights."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isogloss.core.arrays import Floats, Mask, sigmoid, softmax
from isogloss.reranking.features import (
    FEATURES,
    GEOMETRY_FEATURES,
    ORDER_FEATURES,
    SPELLING_FEATURES,
    compute_margins,
    stack_features,
)
from isogloss.reranking.statistics import AlignmentStatistics, compute_log_distances

WEIGHTS_FILE = Path(__file__).with_name("ranker.json")
# The features that every retrieval rule can supply without a further search.
CSLS_FEATURES = "cosine", "hubness", "density", "csls margin", "forward distance ratio", "backward distance ratio"
GATE_COUNT = 2  # the leading fields of `AlignmentStatistics`, which multiply features

# These constants were set by hand.
MAX_STATISTIC_DEVIATION = 2.0  # in standard deviations; clipping to it stops the networks from extrapolating
LOGISTIC_WEIGHT = 0.25  # of the logistic loss, relative to the softmax loss
NEWTON_ITERATIONS = 12
MAX_STEP_HALVINGS = 12  # in the line search of one Newton iteration


class Network(NamedTuple):
    """A ReLU layer `hidden` (inputs, units) with weights `output` (units,), beside a `linear` (inputs,) layer."""

    hidden: Floats
    output: Floats
    linear: Floats

    def compute_scores(self, inputs: Floats) -> Floats:
        """Return the log odds that each candidate is correct, from `inputs` (queries, candidates, inputs)."""
        flat = inputs.reshape(-1, inputs.shape[2])
        scores = np.maximum(flat @ self.hidden, 0) @ self.output + flat @ self.linear
        return np.asarray(scores).reshape(inputs.shape[:2])


class RerankerModel(NamedTuple):
    """The contents of `WEIGHTS_FILE`.

    Attributes:
        scales: The mean and the standard deviation of each feature and statistic, by name. Saved corrections weight
            the standardized features, so a refit must keep the existing entries.
        reranker: Scores the candidates of the rule "ranked", from `build_reranker_inputs`.
        confidence: Scores the answers of the other rules, from `build_confidence_inputs`.
        encoder_weights: One for each column of `Reranker.compute_encoder_features`.
    """

    scales: dict[str, list[float]]
    reranker: Network
    confidence: Network
    encoder_weights: Floats

    def standardize_features(self, features: Floats, names: Sequence[str]) -> Floats:
        """Return the z-scores of `features`, whose last axis has one entry for each of `names`."""
        means, deviations = np.array([self.scales[name] for name in names], np.float32).T
        return np.asarray((features - means) / deviations)

    def build_reranker_inputs(self, features: Floats, statistics: ArrayLike) -> Floats:
        """Return the inputs of `reranker`, in which each gate multiplies its group of `FEATURES`.

        Args:
            features: Shape (queries, candidates, `FEATURES`).
            statistics: The fields of `AlignmentStatistics` along the last axis, for all queries or for each.
        """
        gates = np.asarray(statistics, np.float32)[..., None, :GATE_COUNT]
        inputs = self._append_statistics(self.standardize_features(features, FEATURES), statistics, gates)
        inputs[..., len(GEOMETRY_FEATURES) : len(FEATURES)] *= gates.repeat(
            [len(ORDER_FEATURES), len(SPELLING_FEATURES)], axis=-1
        )
        return inputs

    def build_confidence_inputs(self, features: Floats, statistics: ArrayLike) -> Floats:
        """Return the inputs of `confidence`, from `CSLS_FEATURES` and `statistics` as for `build_reranker_inputs`."""
        return self._append_statistics(self.standardize_features(features, CSLS_FEATURES), statistics)

    def _append_statistics(self, features: Floats, statistics: ArrayLike, *extra: Floats) -> Floats:
        """Return `features`, the `extra` columns, the z-scores of the statistics that are not gates, and a constant."""
        values = np.asarray(statistics, np.float32)[..., None, GATE_COUNT:]
        values = self.standardize_features(values, AlignmentStatistics._fields[GATE_COUNT:])
        parts = features, *extra, values.clip(-MAX_STATISTIC_DEVIATION, MAX_STATISTIC_DEVIATION), np.ones(1, np.float32)
        return np.concatenate([np.broadcast_to(part, (*features.shape[:2], part.shape[-1])) for part in parts], axis=2)


@cache
def load_default_model() -> RerankerModel:
    """Return the model in `WEIGHTS_FILE`."""
    stored = json.loads(WEIGHTS_FILE.read_bytes())
    reranker, confidence = (
        Network(*(np.array(weights, np.float32) for weights in stored[name])) for name in ("reranker", "confidence")
    )
    return RerankerModel(stored["scales"], reranker, confidence, np.array(stored["encoder_weights"], np.float32))


def compute_csls_features(cosines: Floats, hubness: Floats, density: Floats) -> Floats:
    """Return `CSLS_FEATURES`, with shape (queries, candidates, features).

    Args:
        cosines: Shape (queries, candidates).
        hubness: Each candidate's mean cosine with its nearest sources, in the same shape.
        density: Each query's mean cosine with its nearest targets, with shape (queries, 1).
    """
    ratios = (compute_log_distances(cosines) - compute_log_distances(other) for other in (density, hubness))
    columns = [cosines, hubness, density, compute_margins(2 * cosines - hubness), *ratios]
    return stack_features(columns, len(CSLS_FEATURES))


def compute_loss(scores: Floats, is_correct: Mask) -> float:
    """Return the total loss of `scores` (queries, candidates).

    A softmax term ranks a correct candidate first, and a logistic term makes each score the log odds of `is_correct`.
    """
    totals, correct_totals = np.logaddexp.reduce([scores, np.where(is_correct, scores, -1e9)], axis=2, dtype=np.float64)
    logistic = np.logaddexp(0, np.where(is_correct, -scores, scores)).sum(dtype=np.float64)
    return float((totals - correct_totals)[is_correct.any(axis=1)].sum() + LOGISTIC_WEIGHT * logistic)


def compute_loss_gradient(scores: Floats, is_correct: Mask) -> Floats:
    """Return the derivative of `compute_loss` with respect to `scores`."""
    listwise = (softmax(scores) - softmax(np.where(is_correct, scores, -1e9))) * is_correct.any(axis=1, keepdims=True)
    return np.asarray(listwise + LOGISTIC_WEIGHT * (sigmoid(scores) - is_correct))


def fit_linear_weights(scores: Floats, terms: Floats, is_correct: Mask, l2_penalty: float) -> Floats:
    """Return the weights w that minimize the loss of `scores + terms @ w` plus `l2_penalty` |w|^2 / 2.

    `scores` and `is_correct` have shape (queries, candidates), and `terms` has one more axis.

    It takes at most `NEWTON_ITERATIONS` damped Newton steps from zero.
    """
    weights, loss = np.zeros(terms.shape[2], np.float32), compute_loss(scores, is_correct)
    for _ in range(NEWTON_ITERATIONS):
        current = scores + terms @ weights
        softmaxes, probabilities = softmax(current), sigmoid(current)
        centred = (terms - softmaxes[:, None] @ terms) * np.sqrt(softmaxes)[..., None]
        scaled = terms * np.sqrt(LOGISTIC_WEIGHT * probabilities * (1 - probabilities))[..., None]
        rows = np.vstack([centred, scaled]).reshape(-1, len(weights))
        hessian = rows.T @ rows + l2_penalty * np.eye(len(weights))
        gradient = np.tensordot(compute_loss_gradient(current, is_correct), terms, 2) + l2_penalty * weights
        step = np.linalg.solve(hessian, gradient).astype(np.float32)
        # A full step diverges where a rare feature has large z-scores, so it is halved until the loss decreases.
        for trial in (weights - step / 2**halvings for halvings in range(MAX_STEP_HALVINGS)):
            if (trial_loss := compute_loss(scores + terms @ trial, is_correct) + l2_penalty * trial @ trial / 2) < loss:
                weights, loss = trial, trial_loss
                break
        else:
            break
    return weights
