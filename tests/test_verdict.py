"""The calibrated estimate, cross-validation, and the wording of the verdict."""

from dataclasses import replace

import numpy as np
import pytest

import isogloss
from isogloss import Vectors
from isogloss.compute import get_backend
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.cross_validation import cross_validate
from isogloss.evaluation.precision_estimate import DEFAULT_MODEL, compute_features
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.evaluation.validation_rows import select_validation_rows
from isogloss.space import Space
from tests.spaces import make_rotated_spaces, make_rotation, normalize_rows


def make_word_vectors(name, matrix):
    return Vectors([f"{name}{index * 7919 % 10_007}" for index in range(len(matrix))], matrix, name)


def make_space(matrix):
    return Space(make_word_vectors("w", normalize_rows(matrix)), get_backend("cpu"))


def test_interval_without_a_dictionary_holds_the_precision_and_is_saved(sample, sample_alignment):
    low, high = sample_alignment.verdict.estimate
    assert 0.5 < low < sample_alignment.evaluate(sample[2]).p_at_1 < high
    assert sample_alignment.verdict.summary.startswith("It worked: probably")
    sample_alignment.save("en-de.iso")
    assert isogloss.load_alignment("en-de.iso").verdict == sample_alignment.verdict


def test_auto_does_not_match_the_validation_rows(sample, sample_alignment):
    validation_rows = select_validation_rows(len(sample[0]), NO_PAIRS.source)
    matched_rows = sample_alignment.links["de"].matching.source
    assert not np.isin(validation_rows, matched_rows).any()
    assert np.isin(validation_rows + 1, matched_rows).mean() > 0.3


@pytest.mark.parametrize(("known_count", "expected_count"), [(0, 250), (3000, 250), (3900, 100), (4000, 0)])
def test_validation_rows_are_distinct_and_exclude_known_rows(rng, known_count, expected_count):
    known_rows = rng.permutation(4000)[:known_count]
    rows = select_validation_rows(4000, known_rows)
    assert len(np.setdiff1d(rows, known_rows)) == len(rows) == expected_count


def test_weak_supervised_map_is_not_reported_as_working(sample):
    en, de, gold = sample
    entries = list(gold)
    alignment = isogloss.align(en, de, method="procrustes", dictionary=entries[::8])
    training_words = {word for word, _ in entries[::8]}
    precision = alignment.evaluate([entry for entry in entries if entry[0] not in training_words]).p_at_1
    assert precision < 0.35
    assert alignment.verdict.estimate[1] < 0.5
    assert "cross-validated words" in alignment.verdict.evidence


def test_map_that_matches_only_clusters_is_not_reported_as_working(rng):
    centres = rng.normal(size=(150, 32))[rng.integers(150, size=1000)]
    x, y = (centres + 0.25 * rng.normal(size=centres.shape) for _ in range(2))
    a, b = make_word_vectors("a", x), make_word_vectors("b", y @ make_rotation(32, rng))
    gold = list(zip(a.words, b.words))
    alignment = isogloss.align(a, b, dictionary=gold[:90])
    low, high = alignment.verdict.estimate
    assert low < high < 0.5
    assert alignment.evaluate(gold[90:]).p_at_1 == pytest.approx((low + high) / 2, abs=0.1)
    assert not isogloss.align(a, b, method="cih", start=alignment).verdict.is_accurate


@pytest.mark.parametrize("dimension_count", [2, 3, 8, 50])
@pytest.mark.parametrize("has_dictionary", [True, False])
def test_exact_map_works_in_any_dimension(rng, dimension_count, has_dictionary):
    x, rotation = rng.normal(size=(1200, dimension_count)), make_rotation(dimension_count, rng)
    a, b = make_word_vectors("a", x), make_word_vectors("b", x @ rotation)
    seeds = {"dictionary": list(zip(a.words, b.words))[:60]} if has_dictionary else {"start": rotation}
    verdict = isogloss.align(a, b, method="procrustes" if has_dictionary else "hungarian", **seeds).verdict
    assert verdict.summary.startswith("It worked")


def test_uncalibrated_input_has_no_figure_and_names_the_spot_check():
    verdict = isogloss.align(*make_rotated_spaces()[:2]).verdict
    assert (verdict.ok, verdict.estimate, verdict.accuracy) == (True, None, None)
    assert "lexicon --sample" in verdict.summary


def test_cross_validation_does_not_credit_memorized_pairs(rng):
    x, unrelated = rng.normal(size=(2, 300, 60))
    known = Pairs(np.arange(50), np.arange(50))
    assert cross_validate(make_space(x), make_space(unrelated), known, known).precision < 0.1
    induced = Pairs(np.arange(300), np.arange(300))
    assert cross_validate(make_space(x), make_space(x @ make_rotation(60, rng)), known, induced) == (1, 50)


def test_estimate_falls_with_noise_and_narrows_with_known_pairs(rng):
    x, noise = rng.normal(size=(2, 1000, 50))
    features = [compute_features(make_space(x), make_space(x + s * noise), np.arange(200)) for s in (0.5, 2.2, 100)]
    high, medium, low = (DEFAULT_MODEL.estimate_precision(row) for row in features)
    assert high.precision > medium.precision > low.precision
    few, many = (DEFAULT_MODEL.estimate_precision(features[1], HoldoutScore(medium.precision, n)) for n in (20, 300))
    assert many.high - many.low < few.high - few.low
    assert many.high - many.low < medium.high - medium.low


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"estimate": (0.6, 0.8), "is_accurate": True},
            "It worked: probably 60% to 80% of translations will be right.",
        ),
        ({"estimate": (0.45, 0.7)}, "It probably worked: 45% to 70% of translations will be right."),
        ({"estimate": (0.3, 0.5)}, "It is weak: probably 30% to 50% of translations will be right. More"),
        ({"accuracy": 0.3, "is_of_words": False}, "It is weak: about 30% of rows will find their partner first."),
        ({}, "The spaces are aligned, but the accuracy is unknown."),
        ({"ok": False, "advice": "Sort."}, "It failed. Sort."),
    ],
)
def test_summary_precedes_the_evidence(fields, expected):
    summary, details = str(replace(isogloss.Verdict(True, 5, "Evidence."), **fields)).splitlines()
    assert summary.startswith(expected)
    assert details.startswith("Evidence.")
