"""Fit the reranker and the confidence network: python -m scripts.fit_ranker DIRECTORY DICTIONARIES [--encoder MODEL]

DIRECTORY is the output of build_calibration_set.py. Its runs are small, so each pair of DICTIONARIES is also aligned at
full size, without a dictionary. Both networks are fitted on training words that a run's map was not given, without the
dictionary pairs that copy a quoted word. Test words are stored only for benchmarks/ranking.py.
Each run's features are cached in DIRECTORY/features, which must be deleted when a feature changes.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

import isogloss
from isogloss.core.arrays import sigmoid
from isogloss.reranking.encoder import Encoder
from isogloss.reranking.features import FEATURES, Queries
from isogloss.reranking.model import (
    CSLS_FEATURES,
    GATE_COUNT,
    WEIGHTS_FILE,
    Network,
    compute_loss_gradient,
    fit_linear_weights,
    load_default_model,
)
from isogloss.reranking.spelling import remove_quoted_pairs
from isogloss.reranking.statistics import AlignmentStatistics

RUN_DIRECTORIES = "runs", "full-size", "generated"

# These constants were set by hand, and compared with a few alternatives on training words of languages left out.
WORD_COUNTS = {False: 500, True: 2500}  # query words of a run and a split, by whether the run is a full-size pair
MAX_CSLS_PRODUCTS = 10**9  # source times target rows, beyond which a run gives no examples for the other rules
MAX_SLOW_RULE_PRODUCTS = 10**7  # the same for the rules that compute all similarities
GENERATED_RUN_COUNT = 18
ENCODED_WORD_COUNT = 150  # for each run
RERANKER_UNITS, CONFIDENCE_UNITS = 32, 12
STEP_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 2000, 128, 0.01, 0.05
GATE_DROPOUT = 0.1  # the probability that a gate is set to 0, as it is for unordered rows or an unrelated script
STATISTIC_NOISE = 0.5  # in standard deviations; it stops a network from identifying a run by its statistics


def align_full_size_pairs(directory, dictionaries):
    """Write a run to `directory`/full-size for each pair of spaCy spaces that has files in `dictionaries`."""
    (directory / "full-size").mkdir(exist_ok=True)
    for pair in sorted(path.name.split(".")[0] for path in dictionaries.glob("*.train.tsv")):
        if not (path := directory / "full-size" / f"full-{pair}.json").exists():
            spaces = (directory / "vectors" / "spacy" / f"{language}.npy" for language in pair.split("-"))
            isogloss.align(*spaces).save(path.with_suffix(".iso"))
            path.with_suffix(".known.tsv").touch()
            record = {"name": path.stem, "family": "spacy", "languages": pair, "method": "auto", "is_full_size": True}
            gold_paths = {split: str(dictionaries.absolute() / f"{pair}.{split}.tsv") for split in ("train", "test")}
            path.write_text(json.dumps(record | gold_paths))


def align_generated_spaces(directory):
    """Write runs to `directory`/generated that align clustered Gaussian rows with a noisy copy of themselves.

    Unlike two languages, such spaces have exactly one correct answer for each row, as the embeddings of one corpus do.
    """
    (directory / "generated").mkdir(exist_ok=True)
    for index in range(GENERATED_RUN_COUNT):
        if (path := directory / "generated" / f"generated-{index:03}.json").exists():
            continue
        rng = np.random.default_rng(index)
        row_count, dimension_count = rng.choice([500, 1000, 2000]), [4, 16, 32, 64, 128, 256][index % 6]
        centres = rng.normal(size=(row_count // 10, dimension_count))
        rows = centres[rng.integers(len(centres), size=row_count)]
        rows = (rows + rng.uniform(0.3, 1.5) * rng.normal(size=rows.shape)) / np.arange(1, dimension_count + 1) ** 0.4
        noise = rng.uniform(0, 0.2) * dimension_count**0.5 * rows.std() * rng.normal(size=rows.shape)
        pairs = [(f"a{row}", f"b{row}") for row in range(row_count)]
        vector_paths = [path.with_suffix(f".{name}.npy") for name in "ab"]
        for name, matrix, vector_path in zip("ab", (rows, rows + noise), vector_paths, strict=True):
            order = rng.permutation(row_count)  # or equal ranks would reveal the answers
            isogloss.save_vectors(isogloss.Vectors([f"{name}{row}" for row in order], matrix[order]), vector_path)
        splits = {"known": pairs[::2], "train": pairs[1::4], "test": pairs[3::4]}
        for split, split_pairs in splits.items():
            path.with_suffix(f".{split}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in split_pairs))
        spaces = (isogloss.load_vectors(*arguments) for arguments in zip(vector_paths, "ab", strict=True))
        isogloss.align(*spaces, dictionary=splits["known"], method="procrustes").save(path.with_suffix(".iso"))
        record = {"name": path.stem, "family": "generated", "languages": "a-b", "method": "procrustes"}
        path.write_text(json.dumps(record | {split: f"generated/{path.stem}.{split}.tsv" for split in splits}))


def select_queries(translator, record, split):
    """Return a run's covered words of the dictionary `split` that its map was not given, and their gold pairs."""
    source, target = translator.source.vocabulary, translator.target.vocabulary
    gold = isogloss.load_dictionary(record["path"].parents[1] / record[split]).resolve(source, target).pairs
    known_lines = record["path"].with_suffix(".known.tsv").read_text(encoding="utf-8").splitlines()
    known_rows = {source.find(line.split("\t")[0]) for line in known_lines} - {None}
    rows = np.random.default_rng(0).permutation(np.setdiff1d(gold.source, list(known_rows)))
    return Queries.from_index(translator.source, np.sort(rows[: WORD_COUNTS["is_full_size" in record]])), gold


def extract_examples(translator, queries, gold):
    """Return, by rule, the `features` of the candidates of `queries` and the masks `is_listed` and `is_correct`.

    `is_listed` marks the pairs of `gold`, and `is_correct` those that do not copy a quoted word.
    """
    source, target = translator.source, translator.target
    candidates = {"ranked": translator.get_reranker().extractor.extract_candidates(queries)}
    product_count = len(source.rows) * len(target.rows)
    is_small = product_count <= MAX_SLOW_RULE_PRODUCTS
    for rule in ["csls", "nn"] * (product_count <= MAX_CSLS_PRODUCTS) + ["invnn", "invsoftmax"] * is_small:
        candidates[rule] = translator.retrieve_candidates(queries.rows, 3, isogloss.Retrieval(rule))
    if is_small and len(source.rows) <= len(target.rows):
        assigned = isogloss.assign(source.rows, target.rows).columns[queries.ranks]
        candidates["one-to-one"] = translator.describe_assignment(queries.rows, assigned)
    cleaned = remove_quoted_pairs(gold, source.vocabulary, target.vocabulary)
    return {
        rule: {
            "features": features,
            "is_listed": gold.holds(queries.ranks, indices),
            "is_correct": cleaned.holds(queries.ranks, indices),
        }
        for rule, (indices, _, features) in candidates.items()
    }


def load_run(record_path):
    """Return a run's record, with its `statistics` and arrays named SPLIT/RULE/FIELD from `extract_examples`."""
    directory, record = record_path.parents[1], json.loads(record_path.read_text()) | {"path": record_path}
    if not (cache_path := directory / "features" / f"{record['name']}.npz").exists():
        translator = isogloss.load_alignment(record_path.with_suffix(".iso")).translator()
        if record["family"] == "generated":  # the digits in its words would reveal the answers
            translator = replace(translator, uses_spelling=False)
        arrays = {"statistics": np.float32(translator.get_reranker().extractor.statistics)}
        for split in ("train", "test"):
            try:
                queries, gold = select_queries(translator, record, split)
            except isogloss.InputError:  # a small vocabulary may cover no pair
                continue
            for rule, fields in extract_examples(translator, queries, gold).items() if queries.words else ():
                arrays |= {f"{split}/{rule}/{name}": array for name, array in fields.items()}
        cache_path.parent.mkdir(exist_ok=True)
        np.savez(cache_path, **arrays)
    return record | dict(np.load(cache_path))


def load_runs(directory):
    """Return `load_run` of every run in the calibration set `directory`, and of those that this script has added."""
    return [load_run(path) for name in RUN_DIRECTORIES for path in sorted((directory / name).glob("*.json"))]


def fit_network(build_inputs, compute_gradient, example_count, unit_count):
    """Return a network with `unit_count` hidden units, fitted by AdamW with a learning rate that falls linearly to 0.

    `build_inputs(rows, rng)` returns the inputs of a batch of examples, and `compute_gradient(scores, rows)` the
    derivative of their loss.
    """
    rng = np.random.default_rng(0)
    input_count = build_inputs(np.arange(1), rng).shape[2]
    shapes = (input_count, unit_count), (unit_count,), (input_count,)
    network = Network(*(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes))
    moments = [np.zeros((2, *shape), np.float32) for shape in shapes]
    for step in range(STEP_COUNT):
        inputs = build_inputs(rows := rng.integers(example_count, size=BATCH_SIZE), rng)
        flat = inputs.reshape(-1, input_count)
        units = np.maximum(flat @ network.hidden, 0)
        scores = (units @ network.output + flat @ network.linear).reshape(inputs.shape[:2])
        errors = np.float32(compute_gradient(scores, rows)).ravel() / BATCH_SIZE
        gradients = flat.T @ (np.outer(errors, network.output) * (units > 0)), errors @ units, errors @ flat
        for weights, (first, second), gradient in zip(network, moments, gradients, strict=True):
            first += 0.1 * (gradient - first)
            second += max(0.01, 1 / (1 + step)) * (gradient**2 - second)
            weights -= (
                LEARNING_RATE * (1 - step / STEP_COUNT) * (first / np.sqrt(second + 1e-12) + WEIGHT_DECAY * weights)
            )
    return network


def concatenate_examples(runs, rules, candidate_columns):
    """Return the features, labels and statistics of the training words of `runs` under `rules`."""
    parts = []
    for run in runs:
        for prefix in (f"train/{rule}/" for rule in rules if f"train/{rule}/features" in run):
            features, is_correct = (run[prefix + name][:, candidate_columns] for name in ("features", "is_correct"))
            parts.append((features, is_correct, np.tile(run["statistics"], (len(features), 1))))
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def compute_scales(values, names):
    """Return the mean and the standard deviation of each of `names`, which label the last axis of `values`."""
    flat = values.reshape(-1, len(names))
    return dict(zip(names, np.float64([flat.mean(axis=0), flat.std(axis=0) + 1e-4]).T.round(4).tolist(), strict=True))


def perturb_statistics(model, statistics, rng):
    """Return `statistics` (examples, fields) with gates dropped at random and with noise in the other fields."""
    deviations = np.array([model.scales[name][1] for name in AlignmentStatistics._fields[GATE_COUNT:]])
    gates, others = np.hsplit(statistics, [GATE_COUNT])
    noise = STATISTIC_NOISE * deviations * rng.standard_normal(others.shape)
    return np.hstack([gates * (rng.random(gates.shape) > GATE_DROPOUT), others + noise])


def fit_reranker(runs, model):
    """Return `model` with its reranker fitted on `runs`. Scales are added only for names that have none."""
    features, is_correct, statistics = concatenate_examples(runs, ["ranked"], slice(None))
    scales = compute_scales(features[::5], FEATURES) | compute_scales(statistics, AlignmentStatistics._fields)
    model = model._replace(scales=scales | model.scales)
    network = fit_network(
        lambda rows, rng: model.build_reranker_inputs(features[rows], perturb_statistics(model, statistics[rows], rng)),
        lambda scores, rows: compute_loss_gradient(scores, is_correct[rows]),
        len(features),
        RERANKER_UNITS,
    )
    return model._replace(reranker=network)


def fit_confidence(runs, model):
    """Return `model` with its confidence network fitted on the first two answers of each other rule in `runs`."""
    rules = ["csls", "nn", "invnn", "invsoftmax", "one-to-one"]
    features, is_correct, statistics = concatenate_examples(runs, rules, slice(2))
    model = model._replace(scales=compute_scales(features, CSLS_FEATURES) | model.scales)
    network = fit_network(
        lambda rows, rng: model.build_confidence_inputs(
            features[rows], perturb_statistics(model, statistics[rows], rng)
        ),
        lambda scores, rows: sigmoid(scores) - is_correct[rows],
        len(features),
        CONFIDENCE_UNITS,
    )
    return model._replace(confidence=network)


def fit_encoder_weights(runs, model, encoder):
    """Return `model` with `encoder_weights` fitted for `encoder`, on training words of the full-size `runs`."""
    terms, labels = [], []
    for run in (run for run in runs if "is_full_size" in run):
        translator = isogloss.load_alignment(run["path"].with_suffix(".iso")).translator()
        queries, gold = select_queries(translator, run, "train")
        queries = Queries.from_index(translator.source, queries.ranks[-ENCODED_WORD_COUNT:])
        reranker = replace(translator.get_reranker(), model=model, encoder=encoder)
        candidates = reranker.extractor.extract_candidates(queries)
        terms.append(
            reranker.compute_encoder_features(queries, candidates, reranker.score_candidates(queries, candidates))
        )
        gold = remove_quoted_pairs(gold, translator.source.vocabulary, translator.target.vocabulary)
        labels.append(gold.holds(queries.ranks, candidates.indices))
    terms = np.concatenate(terms)
    weights = fit_linear_weights(terms[..., 0], terms, np.concatenate(labels), 1.0)
    return model._replace(encoder_weights=weights + np.eye(len(weights))[0])


def save_model(model, path):
    """Write `model` to `path`, with four decimals and one line for each field."""
    lines = (
        f' "{name}": {json.dumps(value, default=lambda array: np.float64(array).round(4).tolist())}'
        for name, value in model._asdict().items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("dictionaries", type=Path)
    parser.add_argument("--encoder", help="also fit the weights of this sentence-transformers model")
    arguments = parser.parse_args()
    align_full_size_pairs(arguments.directory, arguments.dictionaries)
    align_generated_spaces(arguments.directory)
    runs = load_runs(arguments.directory)
    model = fit_confidence(runs, fit_reranker(runs, load_default_model()))
    if arguments.encoder:
        model = fit_encoder_weights(runs, model, Encoder(arguments.encoder))
    save_model(model, WEIGHTS_FILE)


if __name__ == "__main__":
    main()
