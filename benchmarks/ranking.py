"""Accuracy and calibration of the reranker, with a language or a family of vectors left out of its fit.

The variant of both benchmarks is the directory of the calibration set, after scripts/fit_ranker.py has run on it.
"""

from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header
from isogloss.core.arrays import sigmoid
from isogloss.reranking import model as model_module
from isogloss.reranking.model import load_default_model
from isogloss.reranking.spelling import remove_quoted_pairs
from scripts.fit_ranker import fit_confidence, fit_reranker, load_runs, save_model

PAIRS = ["de-es", "de-it", "en-fr", "en-ru", "es-zh"]
RULES = ["ranked", "csls", "nn", "invnn", "invsoftmax", "one-to-one"]
MIN_WORDS = 20  # below it, a cell is left empty
MAX_RUN_WORDS = 500  # so that a full-size run weighs no more than another


def compute_calibration_error(confidences, is_correct):
    """Return the expected calibration error over ten bins of equal width."""
    bins = np.minimum(10 * confidences, 9).astype(int)
    return np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(confidences)


def score_answers(model, run, rule, split="test"):
    """Return the confidence of `model` in the first answer for each word of `run`, and whether that is correct."""
    features, is_correct = (run[f"{split}/{rule}/{name}"] for name in ("features", "is_correct"))
    if rule == "ranked":
        scores = model.reranker.compute_scores(model.build_reranker_inputs(features, run["statistics"]))
    else:
        scores = model.confidence.compute_scores(model.build_confidence_inputs(features[:, :1], run["statistics"]))
    answers = sigmoid(scores.max(axis=1)), is_correct[np.arange(len(scores)), scores.argmax(axis=1)]
    return np.array(answers)[:, :: -(-len(scores) // MAX_RUN_WORDS)]


def benchmark_confidence_error(bench, variants, split="test"):
    """Print the expected calibration error of each rule, for each family of vectors when it is left out of the fit."""
    runs, groups = load_runs(Path(variants[0])), defaultdict(list)
    for family in sorted({run["family"] for run in runs}):
        others = [run for run in runs if run["family"] != family]
        model = fit_confidence(others, fit_reranker(others, load_default_model()))
        for run in (run for run in runs if run["family"] == family):
            dimension_count = np.exp(run["statistics"][-2]).round()
            dimensions = "to 50" if dimension_count <= 50 else "to 200" if dimension_count <= 200 else "over 200"
            for rule in (rule for rule in RULES if f"{split}/{rule}/features" in run):
                answers = score_answers(model, run, rule, split)
                for group in (f"family {family}", f"method {run['method']}", f"dimensions {dimensions}"):
                    groups[group, rule].append(answers)
    print_table_header("Expected calibration error", "Runs", "Count", *RULES, "Median of single runs, ranked")
    for group in sorted({group for group, _ in groups}):
        pooled = (np.hstack([np.empty((2, 0)), *groups[group, rule]]) for rule in RULES)
        errors = (f"{compute_calibration_error(*both):.3f}" if both.shape[1] >= MIN_WORDS else "" for both in pooled)
        run_errors = [compute_calibration_error(*answers) for answers in groups[group, "ranked"]]
        print_row(group, len(run_errors), *errors, f"{np.median(run_errors):.3f}")


@contextmanager
def use_model(model):
    """Make `model` the default, so that `align` also uses it for pseudo-labels and corrections."""
    with TemporaryDirectory() as directory, patch.object(model_module, "WEIGHTS_FILE", Path(directory, "model.json")):
        save_model(model, model_module.WEIGHTS_FILE)
        load_default_model.cache_clear()
        try:
            yield
        finally:
            load_default_model.cache_clear()


def measure_precisions(alignment, dictionary_path):
    """Return P@1 in percent by CSLS and ranked, and then both again without the pairs that copy a quoted word."""
    translator = alignment.translator()
    source, target = translator.source.vocabulary, translator.target.vocabulary
    gold = isogloss.load_dictionary(dictionary_path).resolve(source, target).pairs
    rows = np.unique(gold.source)
    answers = [
        np.array([[target.row(best.target)] for (best,) in translator.translate(source.select(rows).listed, 1, rule)])
        for rule in ("csls", "ranked")
    ]
    golds = gold, remove_quoted_pairs(gold, source, target)
    return [100 * pairs.holds(rows, targets).mean() for pairs in golds for targets in answers]


def benchmark_ranking(bench, variants):
    """Print the P@1 of `auto` on each pair, with a reranker that was fitted without the pair's target language."""
    runs = load_runs(Path(variants[0]))
    print_table_header("P@1", "Pair", "Dictionary", "CSLS", "Ranked", "CSLS, no quotations", "Ranked, no quotations")
    for pair in bench.pairs or PAIRS:
        others = [run for run in runs if pair.split("-")[1] not in run["languages"].split("-")]
        spaces = [isogloss.load_vectors(path) for path in bench.load_vectors(pair)]
        with use_model(fit_reranker(others, load_default_model())):
            for dictionary in (bench.get_dictionary_path(pair, "train"), None):
                alignment = isogloss.align(*spaces, dictionary=dictionary)
                precisions = measure_precisions(alignment, bench.get_dictionary_path(pair, "test"))
                print_row(pair, "training" if dictionary else "none", *precisions)
