"""The accuracy of `auto` and `blind`, beside VecMap's supervised method."""

import logging
import re
from functools import cache, partial
from itertools import pairwise, product
from logging.handlers import BufferingHandler

import numpy as np
from anyascii import anyascii

import isogloss
from benchmarks.harness import PAIRS, print_row, print_table_header, time_call
from isogloss.core.source_hash import compute_source_hash
from isogloss.formats.wordlists.dictionary_reader import as_dictionary
from isogloss.retrieval.rules import Retrieval

load_cached_vectors = cache(isogloss.load_vectors)

VARIANTS = {  # name: (method, training pair count or None for all, seed)
    "reference": ("vecmap-supervised", None, 0),
    "dictionary": ("auto", None, 0),
    "1000": ("auto", 1000, 0),
    "100": ("auto", 100, 0),
    "none": ("auto", 0, 0),
    **{f"blind{seed}": ("blind", 0, seed) for seed in range(3)},
}
ABLATIONS = {  # name: settings
    "all parts": {},
    "no flattening": {"flatten": 0},
    "VecMap's re-weighting": {"power": 0.5, "colour": 1},
    "no contrastive steps": {"contrastive_steps": 0},
    "eight contrastive steps": {"contrastive_steps": 8},
    "known pairs weigh as induced ones": {"dictionary_weight": 1},
    "no spelling": {"spelling": False},
}


def load_spaces(bench, pair):
    return [load_cached_vectors(path) for path in bench.load_vectors(pair)]


def load_entries(bench, pair, split):
    return list(isogloss.load_dictionary(bench.get_dictionary_path(pair, split)))


def split_training_entries(bench, pair):
    """Return the training entries without the last 1,000 source words, and the entries of those words."""
    entries = load_entries(bench, pair, "train")
    holdout_words = set(list(dict.fromkeys(word for word, _ in entries))[-1000:])
    holdout = [entry for entry in entries if entry[0] in holdout_words]
    return [entry for entry in entries if entry[0] not in holdout_words], holdout


def get_default_alignment_path(bench, pair):
    return bench.scratch / f"{pair}.{compute_source_hash()}.iso"


def load_default_alignment(bench, pair):
    """Return the alignment of `pair` with no dictionary, which is computed once for all benchmarks."""
    spaces, path = load_spaces(bench, pair), get_default_alignment_path(bench, pair)
    if not path.exists():
        isogloss.align(*spaces).save(path)
    return isogloss.load_alignment(path, dict(zip(pair.split("-"), spaces, strict=True)))


def measure_test_precision(bench, alignment, pair):
    """Return the CSLS P@1 of `alignment` on the test dictionary of `pair`, in percent."""
    source, target = pair.split("-")
    return 100 * alignment.evaluate(bench.get_dictionary_path(pair, "test"), source=source, target=target).p_at_1


def build_test_sets(bench, pair):
    """Return the test entries, those of words with no translation spelled alike, and those of the rarest fifth."""
    entries = load_entries(bench, pair, "test")
    identical_words = {source for source, target in entries if anyascii(source).lower() == anyascii(target).lower()}
    find_row = load_spaces(bench, pair)[0].vocabulary.find
    min_rare_row = np.quantile([*{find_row(source) for source, _ in entries} - {None}], 0.8)
    distinct_entries = [entry for entry in entries if entry[0] not in identical_words]
    return entries, distinct_entries, [entry for entry in entries if (find_row(entry[0]) or 0) > min_rare_row]


def align_and_record_initialization(*spaces, **options):
    """Return the alignment, and the number and name of the last initialization that `auto` logged."""
    log, handler = logging.getLogger("isogloss"), BufferingHandler(capacity=10_000)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    alignment = isogloss.align(*spaces, **options)
    log.removeHandler(handler)
    names = re.findall("Starting from (.*) scores", "\n".join(record.getMessage() for record in handler.buffer))
    return alignment, f"{len(names)}: {names[-1]}" if names else ""


def benchmark_accuracy(bench, variants=tuple(VARIANTS)):
    """A variant may be followed by +ENCODER, as in none+sentence-transformers/LaBSE."""
    columns = [f"{rule}, {words}" for rule in ("CSLS", "ranked") for words in ("all", "not spelled alike", "rare")]
    columns += ["Score", "Passes, reading aside", "Verdict", "Estimate", "Initialization"]
    print_table_header("Accuracy", "Variant", "Pair", *columns)
    for name, _, encoder in (variant.partition("+") for variant in variants):
        method, pair_count, seed = VARIANTS[name]
        rules = Retrieval(), Retrieval("ranked", encoder=encoder or None) if method == "auto" else Retrieval()
        rows = []
        for pair in bench.pairs or PAIRS.split():
            known_pairs = load_entries(bench, pair, "train")[:pair_count] or None
            options = {"method": method, "dictionary": known_pairs, "seed": seed, "encoder": encoder or None}
            run_alignment = partial(align_and_record_initialization, *load_spaces(bench, pair), **options)
            seconds, (alignment, initialization) = time_call(run_alignment)
            if name == "none" and not encoder:
                alignment.save(get_default_alignment_path(bench, pair))
            cases, verdict = product(rules, build_test_sets(bench, pair)), alignment.verdict
            precisions = [100 * alignment.evaluate(gold, retrieval=rule).p_at_1 for rule, gold in cases]
            rows.append([*precisions, verdict.score, seconds / bench.one_pass])
            estimate = " to ".join(f"{100 * end:.0f}" for end in verdict.estimate or ())
            print_row(name, pair, *rows[-1], "aligned" if verdict.ok else "failed", estimate, initialization)
        print_row(name, "mean", *(f"{mean:.2f}" for mean in np.mean(rows, axis=0)), "", "", "")


def benchmark_bands(bench, dictionaries=()):
    """Takes a large dictionary of the pair, by default de-en, that reaches rare words."""
    print_table_header(
        "P@1 by the source word's rank, with no dictionary", "Direction", "Ranks", "Words", "CSLS", "Ranked"
    )
    alignment = load_default_alignment(bench, (bench.pairs or ["de-en"])[0])
    for dictionary, step in product(dictionaries, (1, -1)):
        translator = alignment.translator(*alignment.names[::step])
        vocabularies = [alignment.vectors(name).vocabulary for name in alignment.names]
        gold = isogloss.load_dictionary(dictionary).resolve(*vocabularies).pairs
        gold, (sources, targets) = gold if step == 1 else gold.reversed(), vocabularies[::step]
        for low, high in pairwise([0, 1000, 5000, 20_000, 50_000, 100_000, 200_000]):
            band = gold[(gold.source >= low) & (gold.source < high)].hold_out(1000)[1]
            entries = as_dictionary(list(zip(sources.select(band.source), targets.select(band.target), strict=True)))
            precisions = (100 * translator.evaluate(entries, Retrieval(rule)).p_at_1 for rule in ("csls", "ranked"))
            print_row("-".join(alignment.names[::step]), f"to {high:,}", band.source_words, *precisions)


def benchmark_ablation(bench, variants=tuple(ABLATIONS)):
    pairs = bench.pairs or ["es-fr", "es-zh", "de-it", "en-el"]
    print_table_header("P@1 on the last 1,000 training words", "Variant", "Dictionary", *pairs, "Mean")
    for name, has_dictionary in product(variants, (True, False)):
        precisions = []
        for pair in pairs:
            known_pairs, holdout = split_training_entries(bench, pair)
            options = {"dictionary": known_pairs if has_dictionary else None, "settings": ABLATIONS[name]}
            precisions.append(100 * isogloss.align(*load_spaces(bench, pair), **options).evaluate(holdout).p_at_1)
        print_row(name, "the other words" if has_dictionary else "none", *precisions, float(np.mean(precisions)))


def benchmark_multilingual(bench, languages=("en", "de", "es", "fr", "it", "el")):
    print_table_header("Many languages, no dictionary", "Languages", "Passes, reading aside")
    for count in (2, 4, len(languages)):
        seconds, joint_alignment = time_call(partial(isogloss.align, *load_spaces(bench, "-".join(languages[:count]))))
        print_row(count, seconds / bench.one_pass)
    print_table_header(
        f"Pairs that lack the pivot, {languages[0]}", "Pair", "P@1 in the joint space", "P@1 aligned directly"
    )
    for pair in PAIRS.split():
        if set(pair.split("-")) <= set(languages[1:]):
            alignments = joint_alignment, load_default_alignment(bench, pair)
            print_row(pair, *(measure_test_precision(bench, alignment, pair) for alignment in alignments))


def benchmark_keep(bench):
    print_table_header("The cost of --keep, no dictionary", "Pair", "P@1", "Keeping the source", "Keeping the target")
    for pair in bench.pairs or ["es-fr", "de-es", "en-es"]:
        alignments = (isogloss.align(*load_spaces(bench, pair), keep=name) for name in (None, *pair.split("-")))
        print_row(pair, *(measure_test_precision(bench, alignment, pair) for alignment in alignments))


def benchmark_withholding(bench):
    """Compare `auto` with and without the source rows that it withholds for the verdict."""
    print_table_header("The cost of withholding rows, on training words", "Pair", "P@1, withheld", "P@1, all rows")
    for pair in bench.pairs or ["es-fr", "de-es", "de-el", "en-it", "es-zh"]:
        alignments = (isogloss.align(*load_spaces(bench, pair), measure_accuracy=flag) for flag in (True, False))
        print_row(
            pair, *(100 * alignment.evaluate(load_entries(bench, pair, "train")).p_at_1 for alignment in alignments)
        )
