"""Fitting the verdict's model on the calibration set, and checking it with each family of vectors left out."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import isogloss
from benchmarks.harness import print_row, print_table_header
from isogloss.compute import get_backend
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.precision_estimate import (
    PrecisionModel,
    compute_features,
    compute_rank_gap,
    predict_precision,
    to_angle,
)
from isogloss.evaluation.scores import MAX_HUBNESS_SOURCES, compute_gold_ranks
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.evaluation.validation_rows import select_validation_rows
from isogloss.evaluation.validator import AlignmentValidator, is_calibrated_space, score_estimate
from isogloss.evaluation.verdict import WORKING_PRECISION
from isogloss.normalize import UNIT
from isogloss.retrieval.hubness import Csls
from isogloss.space import Space

GOLD_WORD_COUNT = 1000  # of each split: the rarest training words, and random test words
MIN_TEST_WORDS = 100  # a run with fewer covered test words is scored on training words, which its model has not seen
COVERAGE = 0.9


def load_run(directory, record):
    """Return the alignment of a run, its two raw spaces, the same in the shared space, and its known pairs."""
    alignment = isogloss.load_alignment(directory / "runs" / f"{record['name']}.iso")
    raw = [Space(alignment.vectors(name).usable(), get_backend("cpu")) for name in alignment.names]
    mapped = [space.append_steps(alignment.space(space.vectors.name).transform + UNIT) for space in raw]
    lines = (directory / "runs" / f"{record['name']}.known.tsv").read_text().splitlines()
    source, target = (space.vectors.vocabulary for space in raw)
    return alignment, raw, mapped, Pairs.of((source.find(a), target.find(b)) for a, b in map(str.split, lines))


def measure_gold_precisions(directory, record, source, target, known):
    """Return [CSLS P@1, word count] by split, on gold words that are not among the `known` pairs."""
    ranker, precisions = Csls(source.backend, source.get_top_rows(MAX_HUBNESS_SOURCES), target.get_top_rows()), {}
    for split in ("train", "test"):
        try:
            dictionary = isogloss.load_dictionary(directory / record[split])
            gold = dictionary.resolve(source.vectors.vocabulary, target.vectors.vocabulary).pairs
        except isogloss.InputError:  # a small vocabulary can lack every test word
            gold = NO_PAIRS
        if not (gold := gold[~np.isin(gold.source, known.source)]):
            precisions[split] = [0, 0]
            continue
        rarest = gold[np.isin(gold.source, np.unique(gold.source)[-GOLD_WORD_COUNT:])]
        gold = rarest if split == "train" else gold.hold_out(GOLD_WORD_COUNT)[1]
        rows, inverse = np.unique(gold.source, return_inverse=True)
        ranks = compute_gold_ranks(ranker, source.get_rows(rows), Pairs(inverse, gold.target), 1)[1]
        precisions[split] = [float(ranks.mean()), len(rows)]
    return precisions


def measure_run(directory, record):
    """Return `record` with the verdict's evidence and the true P@1. Both are cached in `directory`/measurements."""
    path = directory / "measurements" / f"{record['name']}.json"
    values = json.loads(path.read_text()) if path.exists() else {}
    if not {"features", "rank_gap", "measured", "structure_score", "gold"} <= values.keys():
        alignment, raw, (source, target), known = load_run(directory, record)
        validator, induced = AlignmentValidator(*raw, known), alignment.links[alignment.names[1]].matching
        if "features" not in values:
            rows = select_validation_rows(len(source), known.source)
            values["features"] = compute_features(source, target, rows, not induced.among(known).all()).tolist()
        values["rank_gap"] = compute_rank_gap(len(source), known.source)
        if "measured" not in values:
            match = re.search(r"([\d,]+) held-out words: (\d+)%", alignment.verdict.evidence)
            holdout = match and HoldoutScore(int(match[2]) / 100, int(match[1].replace(",", "")))
            values["measured"] = validator.measure_known_pairs(source, target, holdout, induced)[0]
            values["is_calibrated"] = all(map(is_calibrated_space, raw))
        if "structure_score" not in values:
            values["structure_score"] = None if known else validator.score_mapped_spaces(source, target).score
        if "gold" not in values:
            values["gold"] = measure_gold_precisions(directory, record, source, target, known)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(values))
    (training_precision, _), (test_precision, test_word_count) = values["gold"]["train"], values["gold"]["test"]
    return (record | values) | {
        "measured": values["measured"] and HoldoutScore(*values["measured"]),
        "training_precision": training_precision,
        "true_precision": test_precision if test_word_count >= MIN_TEST_WORDS else training_precision,
    }


def measure_runs(directory):
    """Return `measure_run` for every run of the calibration set in `directory`."""
    return [measure_run(directory, json.loads(path.read_text())) for path in sorted(directory.glob("runs/*.json"))]


def fit_weights(features, precisions):
    """Return the weights that minimize the squared error of P@1."""
    initial_weights = np.linalg.lstsq(features, precisions / (1.25 - precisions))[0]
    return least_squares(lambda weights: predict_precision(features, weights) - precisions, initial_weights).x


def fit_model(runs):
    """Return the model for the training words of `runs`.

    Errors come from weights that were fitted without the run's family, and the interval with known pairs is as
    wide as the hardest family requires.
    """
    features, precisions, families = (
        np.array([run[key] for run in runs]) for key in ("features", "training_precision", "family")
    )
    weights = {name: fit_weights(features[families != name], precisions[families != name]) for name in set(families)}
    angles, has_pairs = to_angle(precisions), np.array([bool(run["measured"]) for run in runs])

    def compute_errors(model, uses_pairs):
        models = {name: model._replace(weights=family_weights) for name, family_weights in weights.items()}
        centres, radii = np.transpose(
            [
                models[run["family"]].estimate_angle(
                    run["features"], run["measured"] if uses_pairs else None, run["rank_gap"]
                )
                for run in runs
            ]
        )
        return np.abs(centres - angles) / radii

    def compute_quantile(errors, mask):
        return max(np.quantile(errors[mask & (families == name)], COVERAGE) for name in weights)

    errors = compute_errors(PrecisionModel((), 1, 1, 1, 1, 0), uses_pairs=False)
    measured_precisions, word_counts = np.transpose([run["measured"] for run in runs if run["measured"]])
    rank_gaps = np.array([run["rank_gap"] for run in runs])[has_pairs]
    differences = to_angle(measured_precisions) - angles[has_pairs]
    bias = differences @ rank_gaps / (rank_gaps @ rank_gaps)
    dictionary_variance = np.mean((differences - bias * rank_gaps) ** 2 - 1 / (4 * word_counts))
    # Only self-learned maps can lack known pairs, and they are too few for a quantile in each family.
    radius = np.quantile(errors[features[:, -1] > 0], COVERAGE)
    model = PrecisionModel((), radius, np.sqrt(np.mean(errors**2)), np.sqrt(dictionary_variance), 1, bias)
    factor = compute_quantile(compute_errors(model, uses_pairs=True), has_pairs)
    return model._replace(weights=tuple(fit_weights(features, precisions)), combined_factor=factor)


def print_results(label, runs):
    """Print the row of `runs`, each of which has an `estimate` by a model that has not seen its family."""
    truths = np.array([run["true_precision"] for run in runs])
    _, lows, highs = np.transpose([run["estimate"] for run in runs])
    scores = [
        score_estimate(run["estimate"], bool(run["measured"]), partial(run.get, "structure_score")) for run in runs
    ]
    is_ok, is_accurate = np.greater_equal(scores, 1), lows >= WORKING_PRECISION
    has_interval = is_ok | [bool(run["measured"]) for run in runs]
    ratios = [
        (is_accurate, truths < 0.35),
        (~is_ok, truths > 0.35),
        (is_accurate, truths > 0.65),
        (~is_ok, truths < 0.05),
    ]
    coverage, width = (
        np.mean(((lows <= truths) & (truths <= highs))[has_interval]),
        np.median((highs - lows)[has_interval]),
    )
    print_row(
        label,
        len(runs),
        sum(has_interval),
        100 * coverage,
        100 * width,
        *(f"{sum(a & b)} of {sum(b)}" for a, b in ratios),
    )


def benchmark_calibration(_bench, directories):
    """Takes the directory that scripts/build_calibration_set.py wrote."""
    all_runs = measure_runs(Path(directories[0]))
    runs = [run for run in all_runs if run["is_calibrated"]]
    print(f"{len(runs)} of {len(all_runs)} runs have inputs that qualify for a calibrated estimate.")
    families = sorted({run["family"] for run in runs})
    models = {name: fit_model([run for run in runs if run["family"] != name]) for name in families}
    for run in runs:
        run["estimate"] = models[run["family"]].estimate_precision(run["features"], run["measured"], run["rank_gap"])
    counts = ["Worked, under 35%", "Failed, over 35%", "Worked, over 65%", "Failed, under 5%"]
    columns = ["Runs", "Count", "With an interval", "Coverage", "Median width", *counts]
    print_table_header("The verdict, with the family left out", *columns)
    for family in families:
        print_results(family, [run for run in runs if run["family"] == family])
    print_results("with known pairs", [run for run in runs if run["measured"]])
    print_results("with no dictionary", [run for run in runs if not run["measured"]])
    print_results("all", runs)
    print("\nFitted on all families:", [np.round(value, 3).tolist() for value in fit_model(runs)])
    return runs
