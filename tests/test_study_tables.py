"""The tables of a study, and the significance test behind their marks."""

import shutil
import string
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from isogloss.evaluation.predictions import Prediction
from isogloss.studies.aggregation import VariantResults
from isogloss.studies.definition import Variant
from isogloss.studies.results import Measurement
from isogloss.studies.significance import compare_variants
from isogloss.studies.tables import write_tables


def make_results(label, pair, *outcomes_by_seed):
    """Return results with a run for each of `outcomes_by_seed`, which are sequences of one bool for each word."""
    measurements = []
    for outcomes in outcomes_by_seed:
        predictions = [Prediction(f"w{i}", "x", "x", 1 if is_correct else 2) for i, is_correct in enumerate(outcomes)]
        measurements.append(Measurement(100 * float(np.mean(outcomes)), True, 1.5, [], predictions=predictions))
    return VariantResults(label, Variant(label, "auto"), pair, measurements)


def make_outcomes(correct_count):
    return np.arange(200) < correct_count


def compute_p_values(**outcomes_by_pair):
    """Return the adjusted p-values by (column, first, second) for arrays of shape (variants, words)."""
    precisions = {
        pair: {str(index): dict(enumerate(row)) for index, row in enumerate(np.asarray(outcomes, float))}
        for pair, outcomes in outcomes_by_pair.items()
    }
    return {comparison[:3]: comparison.p_value for comparison in compare_variants(precisions)}


@pytest.mark.parametrize(("win_count", "loss_count"), [(60, 50), (70, 48), (80, 45)])
def test_single_comparison_matches_mcnemars_test(win_count, loss_count):
    counts = [win_count, loss_count, 500, 400]
    (p_value,) = compute_p_values(x=[np.repeat([1, 0, 1, 0], counts), np.repeat([0, 1, 1, 0], counts)]).values()
    statistic = (win_count - loss_count - 0.5) / np.sqrt(win_count + loss_count)
    assert p_value == pytest.approx(2 * stats.norm.sf(statistic), rel=0.1, abs=0.002)


def test_few_words_cannot_be_significant():
    assert compute_p_values(x=[[1, 1, 1], [0, 0, 0]])["x", "0", "1"] == pytest.approx(0.25, abs=0.02)


def test_correction_for_independent_pairs_matches_sidaks_formula():
    counts = [70, 48, 900]
    first, second = np.repeat([1, 0, 1], counts), np.repeat([0, 1, 1], counts)
    (single,) = compute_p_values(x=[first, second]).values()
    # Pairs with different variants leave no variant for the mean, so the family has exactly four tests.
    precisions = {pair: {pair + "1": dict(enumerate(first)), pair + "2": dict(enumerate(second))} for pair in "wxyz"}
    p_values = [comparison.p_value for comparison in compare_variants(precisions)]
    assert p_values == pytest.approx([1 - (1 - single) ** 4] * 4, rel=0.15)


def test_family_wise_error_rate_is_controlled_for_equally_good_variants(rng, monkeypatch):
    monkeypatch.setattr("isogloss.studies.significance.RESAMPLE_COUNT", 200)
    false_positives = []
    for _ in range(100):
        outcomes = {pair: rng.random((4, 150)) < rng.random(150) for pair in "xy"}
        false_positives.append(min(compute_p_values(**outcomes).values()) <= 0.05)
    assert 0 < np.mean(false_positives) <= 0.1  # about 0.5 without a correction


def test_mean_is_significant_where_no_single_pair_is():
    counts = [30, 18, 400]
    outcomes = [np.repeat([1, 0, 1], counts), np.repeat([0, 1, 1], counts)]
    p_values = compute_p_values(w=outcomes, x=outcomes, y=outcomes, z=outcomes)
    assert [column for (column, *_), p_value in p_values.items() if p_value <= 0.05] == ["Mean"]


def test_accuracy_table_marks_the_best_and_significantly_lower_values(tmp_path):
    counts = {"best": (150, 100), "copy": (150, 100), "close": (148, 102), "low": (100, 100), "partial": (149,)}
    results = [
        make_results(label, pair, make_outcomes(count))
        for label in counts
        for pair, count in zip(["a-b", "b-a"], counts[label])
    ]
    write_tables(results, tmp_path)
    assert Path("accuracy.md").read_text(encoding="utf-8").splitlines()[:7] == [
        "| Variant | a-b | b-a | Mean |",
        "| --- | --- | --- | --- |",
        "| best | **75.0** | 50.0 | **62.5** |",
        "| copy | **75.0** | 50.0 | **62.5** |",
        "| close | 74.0 | **51.0** | **62.5** |",
        "| low | 50.0\N{DAGGER} | 50.0 | 50.0\N{DAGGER} |",
        "| partial | 74.5 |  |  |",
    ]
    assert Path("accuracy.csv").read_text().splitlines()[3:5] == [
        "close,74.0,51.0,62.5,b-a Mean,",
        "low,50.0,50.0,50.0,,a-b Mean",
    ]
    assert "a-b,best,copy,0.0,1.0000,no" in Path("comparisons.csv").read_text()
    assert Path("timing.csv").read_text().splitlines()[:2] == ["Variant,a-b,b-a,Mean", "best,1.50,1.50,1.50"]
    write_tables(results[:1], tmp_path)
    assert not list(tmp_path.glob("comparisons.*"))


def test_word_precision_is_the_mean_over_seeds():
    results = make_results("x", "a-b", [True, True, False], [True, False, False])
    assert results.compute_word_precisions() == {"w0": 1, "w1": 0.5, "w2": 0}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_latex_tables_compile_with_any_ascii_label(tmp_path):
    labels = ["plain", "[1]", "*starred", "two\n\nlines", string.punctuation, r"\input{absent}", "Ramírez"]
    write_tables([make_results(label, "a_1-b", make_outcomes(20 * i)) for i, label in enumerate(labels)], tmp_path)
    inputs = "".join(f"\\input{{{path.name}}}\n\n" for path in tmp_path.glob("*.tex"))
    assert inputs.count("input") == 4
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert r"Ramírez & \textbf{60.0}" in Path("accuracy.tex").read_text(encoding="utf-8")
