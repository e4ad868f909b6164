"""Align the calibration vectors in many ways: build_calibration_set.py DIRECTORY DICTIONARIES [FAMILY ...]

DIRECTORY is the output of build_calibration_vectors.py, and DICTIONARIES holds PAIR.train.tsv and PAIR.test.tsv. Each
run writes runs/NAME.iso, the known pairs that it was given, and last its record runs/NAME.json. Known pairs come from
training words only. A run that has a record is skipped, so the script can be interrupted.
"""

import argparse
import hashlib
import json
import time
from itertools import product
from pathlib import Path

import numpy as np

import isogloss

SPACY_PAIRS = "es-fr de-es de-fr de-it de-el es-zh en-de en-es en-fr en-it en-ru en-fi en-el en-zh de-ru"
# (source space, target space, dictionary). Without a dictionary, identical words are the gold pairs.
SPACE_PAIRS = {
    "spacy": [(*pair.split("-"), pair) for pair in SPACY_PAIRS.split()],
    "tokens": [
        ("bert", "gpt2", None),
        ("bert", "mbert_de", "en-de"),
        ("gpt2", "xlmr_es", "en-es"),
        ("t5", "roberta", None),
        ("roberta", "mbert_fr", "en-fr"),
        ("mbert_de", "xlmr_it", "de-it"),
        ("bert", "xlmr_ru", "en-ru"),
        ("mbert_es", "mbert_fr", "es-fr"),
    ],
    "skipgram": [("en", "fr", "en-fr"), ("en", "en1", None), ("en1", "fr", "en-fr")],
    "train": [("en", "fr", "en-fr"), ("en", "en1", None), ("en1", "fr", "en-fr")],
}
# (method, known source words). The length is coprime to each family's pair count, so all combinations occur.
RECIPES = [
    ("auto", 0),
    ("auto", 300),
    ("procrustes", 200),
    ("auto", 0),
    ("vecmap-supervised", 2000),
    ("auto", 30),
    ("blind", 0),
    ("procrustes", 60),
    ("auto", 1500),
    ("auto", 0),
    ("muse-supervised", 500),
    ("auto", 100),
    ("procrustes", 1000),
    ("vecmap-supervised", 600),
    ("procrustes", 25),
    ("procrustes", 120),
    ("procrustes", 400),
]
WORD_COUNTS = [2100, 3000, 4000, 6000, 9000, 12_000, 20_000]
DIMENSION_COUNTS = [25, 50, 50, 100, 100, 200, 300]
MAX_ELEMENTS = 700_000  # words x dimensions of a sampled run, which bounds its CPU time
MAX_UNSEEDED_ELEMENTS = 350_000  # the same for runs without seed pairs, which try every initialization if they fail
FULL_SIZE_INTERVALS = {"spacy": 4, "tokens": 9, "skipgram": 8, "train": 8}  # every n-th run keeps its full size
GOLD_VOCABULARY_SIZE = 10_000  # identical words among these are the gold pairs
PCA_ROW_COUNT = 20_000


def scramble_word(word):
    """Return a pseudo-word that identifies `word` and shares no spelling with it."""
    return "".join(chr(ord("a") + byte % 26) for byte in hashlib.sha256(word.encode()).digest()[:9])


def write_pairs(path, pairs):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))


def prepare_space(directory, name, dimension_count, is_scrambled):
    """Return the path of a space in at most `dimension_count` principal directions, writing it on first use."""
    path = directory / f"{name}.npy"
    matrix = np.load(path, mmap_mode="r")
    dimension_count = min(dimension_count or matrix.shape[1], matrix.shape[1])
    if dimension_count == matrix.shape[1] and not is_scrambled:
        return path
    variant_path = directory / f"{name}_{dimension_count}{'_scrambled' * is_scrambled}.npy"
    if not variant_path.exists():
        matrix, words = np.array(matrix[:PCA_ROW_COUNT]), path.with_suffix(".words").read_text().split("\n")[:-1]
        if dimension_count < matrix.shape[1]:
            matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
            matrix -= matrix.mean(axis=0)
            matrix = matrix @ np.linalg.eigh(matrix.T @ matrix)[1][:, -dimension_count:]
        words = [scramble_word(word) if is_scrambled else word for word in words[:PCA_ROW_COUNT]]
        variant_path.with_suffix(".words").write_text("".join(f"{word}\n" for word in words))
        np.save(variant_path, matrix)
    return variant_path


def prepare_gold(directory, dictionaries, family, source, dictionary_name):
    """Write the training and test pairs of a pair of spaces, and return their paths by split."""
    paths = {
        split: directory / "gold" / f"{dictionary_name or f'{family}-{source}'}.{split}.tsv"
        for split in ("train", "test")
    }
    for parity, (split, path) in enumerate(paths.items()):
        if dictionary_name:
            write_pairs(path, isogloss.load_dictionary(dictionaries / path.name))
        else:
            words = (directory / "vectors" / family / f"{source}.words").read_text().split()[:GOLD_VOCABULARY_SIZE]
            write_pairs(paths[split], [(word, scramble_word(word)) for word in words[parity::2]])
    return paths


def select_known_pairs(training_path, source, target, word_count, is_frequent, rng):
    """Return the pairs of `word_count` covered training words, or of half of them: the first, or random ones."""
    pairs = [(a.lower(), b.lower()) for a, b in isogloss.load_dictionary(training_path)]
    pairs = [(a, b) for a, b in pairs if a in source and b in target]
    words = list(dict.fromkeys(word for word, _ in pairs))
    selected_words = set(
        (words if is_frequent else rng.permutation(words).tolist())[: min(word_count, len(words) // 2)]
    )
    return [pair for pair in pairs if pair[0] in selected_words]


def run_alignment(directory, dictionaries, family, run_index):
    """Align one pair of spaces by one recipe at a sampled size, and save the alignment and its record."""
    path = directory / "runs" / f"{family}-{run_index:03}.json"
    if path.exists():
        return
    rng = np.random.default_rng([run_index, *family.encode()])
    source_name, target_name, dictionary_name = SPACE_PAIRS[family][run_index % len(SPACE_PAIRS[family])]
    method, known_word_count = RECIPES[run_index % len(RECIPES)]
    is_unseeded = method == "blind" or not (known_word_count or dictionary_name)
    max_elements = MAX_UNSEEDED_ELEMENTS if is_unseeded else MAX_ELEMENTS
    sizes = [size for size in product(WORD_COUNTS, DIMENSION_COUNTS) if size[0] * size[1] <= max_elements]
    word_count, dimension_count = sizes[rng.integers(len(sizes))]
    if run_index % FULL_SIZE_INTERVALS[family] == 0 and not is_unseeded:
        word_count = dimension_count = None
    source, target = (
        isogloss.load_vectors(
            prepare_space(directory / "vectors" / family, name, dimension_count, is_scrambled),
            name,
            max_words=word_count,
        )
        for name, is_scrambled in [(source_name, False), (target_name, dictionary_name is None)]
    )
    gold_paths = prepare_gold(directory, dictionaries, family, source_name, dictionary_name)
    is_frequent = bool(rng.integers(2))
    known_pairs = select_known_pairs(gold_paths["train"], source, target, known_word_count, is_frequent, rng)
    write_pairs(path.with_suffix(".known.tsv"), known_pairs)
    start_time = time.process_time()
    settings = {"restarts": 2} if method in {"auto", "blind"} else {}
    alignment = isogloss.align(source, target, dictionary=known_pairs or None, method=method, settings=settings)
    alignment.save(path.with_suffix(".iso"))
    record = {
        "name": path.stem,
        "family": family,
        "source": source_name,
        "target": target_name,
        "languages": dictionary_name or "en-en",
        "method": method,
        "known_word_count": len({word for word, _ in known_pairs}),
        "known_words": "frequent" if is_frequent else "random",
        "word_counts": [len(source), len(target)],
        "dimensions": [source.dimensions, target.dimensions],
        **{split: str(gold_path.relative_to(directory)) for split, gold_path in gold_paths.items()},
        "cpu_seconds": round(time.process_time() - start_time, 1),
    }
    path.write_text(json.dumps(record))
    print(*record.values(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("directory", "dictionaries"):
        parser.add_argument(name, type=Path)
    parser.add_argument("families", nargs="*", choices=SPACE_PAIRS)
    parser.add_argument("--runs", type=int, default=85, help="the number of runs for each family")
    arguments = parser.parse_args()
    for run_index, family in product(range(arguments.runs), arguments.families or SPACE_PAIRS):
        run_alignment(arguments.directory, arguments.dictionaries, family, run_index)


if __name__ == "__main__":
    main()
