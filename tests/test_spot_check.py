"""`lexicon --sample`, and `evaluate` on the marked sheet."""

import csv
import json
from pathlib import Path

import pytest
from scipy.stats import binomtest

import isogloss
from isogloss.evaluation.intervals import compute_wilson_interval
from isogloss.formats.tables.table_io import write_sheet

HEADER = ["source", "target", "confidence", "similarity", "correct"]


def read_rows(path):
    return list(csv.reader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


@pytest.mark.parametrize(("correct_count", "count"), [(0, 10), (10, 10), (7, 20), (61, 100)])
def test_wilson_interval_matches_scipy(correct_count, count):
    expected = binomtest(correct_count, count).proportion_ci(0.9, "wilson")
    assert compute_wilson_interval(correct_count / count, count) == pytest.approx(expected, abs=1e-3)


def test_sample_is_a_seeded_random_subset_of_the_lexicon(saved_alignment, run_cli):
    for name, options in {"all": "", "a": "--sample 30", "b": "--sample 30", "c": "--sample 30 --seed 1"}.items():
        assert run_cli(f"lexicon a-b.iso -o {name}.csv {options}").status == 0
    lexicon, (header, *rows) = read_rows("all.csv"), read_rows("a.csv")
    positions = [lexicon.index(row[:-1]) for row in rows]
    assert (header, {row[-1] for row in rows}, len(set(positions))) == (HEADER, {""}, 30)
    assert max(positions) > 300
    assert positions != sorted(positions)
    assert read_rows("a.csv") == read_rows("b.csv") != read_rows("c.csv")


@pytest.mark.parametrize("suffix", ["xlsx", "csv", "tsv", "jsonl"])
def test_evaluate_reports_the_precision_of_the_marked_rows(saved_alignment, run_cli, suffix):
    run_cli(f"lexicon a-b.iso --sample 10 -o empty.{suffix}")
    assert "has no marks" in run_cli(f"evaluate a-b.iso empty.{suffix}").err
    marks = ["Yes", "y", 1, "TRUE", "✓", "yes", "no", 0, "", ""]
    write_sheet(Path(f"review.{suffix}"), HEADER, [(f"a{i}", f"b{i}", 0.5, 0.5, mark) for i, mark in enumerate(marks)])
    assert json.loads(run_cli(f"evaluate a-b.iso review.{suffix} --json").out) == {
        "precision": 0.75,
        "interval": pytest.approx([0.46, 0.913], abs=1e-3),
        "correct_rows": 6,
        "marked_rows": 8,
        "unmarked_rows": 2,
    }
    assert "Precision 75% (90% interval 46% to 91%)" in run_cli(f"evaluate a-b.iso review.{suffix}").out


def test_ambiguous_mark_is_rejected_with_its_line(saved_alignment, run_cli):
    Path("review.csv").write_text("source,target,correct\na1,b1,yes\na2,b2,x\n")
    outcome = run_cli("evaluate a-b.iso review.csv")
    assert (outcome.status, "line 3" in outcome.err, "'x'" in outcome.err) == (2, True, True)


def test_review_sheet_is_not_scored_as_a_dictionary(saved_alignment):
    Path("review.csv").write_text("source,target,correct\na1,b1,yes\na2,b2,no\n")
    with pytest.raises(isogloss.InputError, match="review sheet"):
        isogloss.load_alignment("a-b.iso").evaluate("review.csv")


def test_dictionary_that_begins_with_the_word_correct_is_not_a_review_sheet(saved_alignment, run_cli):
    Path("gold.tsv").write_text("correct\trichtig\na1\tb1\na2\tb2\n")
    assert json.loads(run_cli("evaluate a-b.iso gold.tsv --json").out)["covered_words"] == 2
