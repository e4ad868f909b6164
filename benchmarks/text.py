"""Vectors and semantic shift from raw text. Each benchmark takes its files as variants: NAME=FILE,FILE."""

import re
from collections import Counter
from itertools import batched
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import isogloss
from benchmarks.harness import print_row, print_table_header
from isogloss.training.text_reader import read_segments

WORD = re.compile(r"\w+(?:['.:\N{RIGHT SINGLE QUOTATION MARK}]\w+)*")


def read_lines(path, max_words=None):
    """Return the non-empty segments of the text file `path` in lower case, up to `max_words` words in all."""
    lines = [" ".join(segment.lower().split()) for batch in read_segments(Path(path)) for segment in batch]
    lines = [line for line in lines if line]
    return lines[: np.searchsorted(np.cumsum([line.count(" ") + 1 for line in lines]), max_words or np.inf)]


def split_randomly(lines, run_length, rng):
    """Return two halves of `lines`, to which runs of `run_length` consecutive lines are assigned at random."""
    runs = list(batched(lines, run_length, strict=False))
    sides = rng.permutation(len(runs)) % 2
    return [[line for run, side in zip(runs, sides, strict=True) if side == half for line in run] for half in (0, 1)]


def plant_changes(halves, fractions, min_count, rng):
    """Give words of the second of `halves` the occurrences of other words, and return the new halves and the words.

    Each of `fractions` applies to one pair of words of similar frequency, which occur `min_count` to ten times
    `min_count` times in both halves together. That fraction of their occurrences is swapped.
    """
    first, second = (Counter(WORD.findall("\n".join(half))) for half in halves)
    eligible = [
        word
        for word, count in (first + second).most_common()
        if min_count <= count <= 10 * min_count and min(first[word], second[word]) >= count / 4 and word.isalpha()
    ]
    pairs = np.array(eligible)[np.sort(rng.choice(len(eligible), 2 * len(fractions), replace=False))].reshape(-1, 2)
    swaps = {a: (b, f) for pair, f in zip(pairs.tolist(), fractions, strict=True) for a, b in (pair, pair[::-1])}

    def swap_word(match):
        other, fraction = swaps.get(match[0], ("", 0))
        return other if other and rng.random() < fraction else match[0]

    planted = WORD.sub(swap_word, "\n".join(halves[1])).split("\n")
    return [halves[0], planted], {word: fraction for word, (_, fraction) in swaps.items()}


def write_halves(halves, directory):
    """Write each of `halves` to a file in `directory`, and return the paths."""
    paths = [directory / f"half-{number}.txt" for number in (1, 2)]
    for path, lines in zip(paths, halves, strict=True):
        path.write_text("\n".join(lines), encoding="utf-8")
    return paths


def list_marked_words(*periods, **options):
    """Return the words that `shift` marks as beyond noise among its first 1,000."""
    return {entry.word for entry in isogloss.shift(*periods, top=1000, **options) if entry.is_beyond_noise}


def benchmark_training(bench, texts=()):
    """Train on the texts of the two languages of a pair (default en-fr), and align them with no dictionary."""
    (pair,) = bench.pairs or ["en-fr"]
    print_table_header("Training", "Text", "CPU seconds", "Megabytes")
    paths = [bench.scratch / f"{language}.bin" for language in pair.split("-")]
    for text, path in zip(texts, paths, strict=True):
        run = bench.run_isogloss("train", text, "-o", path)
        print_row(Path(text).name, run.cpu_seconds, run.megabytes)
    alignment = isogloss.align(*(isogloss.load_vectors(path, max_words=20_000) for path in paths))
    print_table_header("Alignment of the 20,000 most frequent words", "Retrieval", "P@1", "Covered test words")
    for rule in ("csls", "ranked"):
        scores = alignment.evaluate(bench.get_dictionary_path(pair, "test"), retrieval=rule)
        print_row(rule, 100 * scores.p_at_1, scores.covered_words)


def benchmark_training_size(bench, texts=()):
    """Train on a text once and ten times over. Repetition lifts every word over the minimum count."""
    print_table_header("Training on more text", "Copies", "CPU seconds", "Megabytes")
    for copy_count in (1, 10):
        run = bench.run_isogloss("train", *list(texts) * copy_count, "-o", bench.scratch / "large.bin")
        print_row(copy_count, run.cpu_seconds, run.megabytes)


def benchmark_shift_noise(bench, texts=()):
    """Count the words that `shift` marks between random halves of the first million words of each text."""
    print_table_header("Shift between random halves", "Text", "Lines in a run", "Words marked in each split")
    for text in texts:
        lines = read_lines(text, 1_000_000)
        for run_length in (1, 100):
            splits = (split_randomly(lines, run_length, np.random.default_rng(seed)) for seed in range(100, 110))
            counts = [len(list_marked_words(*write_halves(halves, bench.scratch), text=True)) for halves in splits]
            print_row(Path(text).name, run_length, counts)


def benchmark_shift_planted(bench, texts=()):
    """Swap 20 pairs of words in one half of the first million words of each text, and count those marked."""
    print_table_header("Shift with 40 planted changes", "Text", "Planted words marked", "Other words marked")
    for text in texts:
        rng = np.random.default_rng(100)
        halves, planted = plant_changes(split_randomly(read_lines(text, 1_000_000), 1, rng), [1] * 20, 100, rng)
        marked = list_marked_words(*write_halves(halves, bench.scratch), text=True)
        print_row(Path(text).name, len(marked & set(planted)), len(marked - set(planted)))


def benchmark_shift_vectors(bench, texts=()):
    """Run `shift` on gensim's skip-gram vectors of random halves, before and after swapping 20 pairs of rows."""
    from gensim.models import Word2Vec

    columns = "Shared words", "Marked with no swap", "Swapped words in the top 50", "Swapped words marked"
    print_table_header("Shift between vectors", "Text", *columns)
    for text in texts:
        rng = np.random.default_rng(100)
        halves = [list(map(WORD.findall, half)) for half in split_randomly(read_lines(text, 1_000_000), 1, rng)]
        before, after = (Word2Vec(half, sg=1, min_count=10, workers=1).wv for half in halves)
        shared = [word for word in before.index_to_key if word in after]
        swapped, matrix = rng.choice(shared, (2, 20), replace=False), after.vectors.copy()
        rows = np.vectorize(after.get_index)(swapped)
        matrix[rows] = matrix[rows[::-1]]
        shifts = isogloss.shift(before, isogloss.Vectors(after.index_to_key, matrix))
        marks = [entry.is_beyond_noise for entry in shifts if entry.word in swapped]
        print_row(Path(text).name, len(shared), len(list_marked_words(before, after)), len(marks), sum(marks))


def benchmark_shift_graded(bench, directories=()):
    """Correlate scores with human ratings. A directory has period-1.txt.xz, period-2.txt.xz and graded.tsv."""
    print_table_header("Shift against graded labels", "Data", "Words", "Spearman, score", "Spearman, distance")
    for directory in map(Path, directories):
        rows = [line.split("\t") for line in (directory / "graded.tsv").read_text(encoding="utf-8").splitlines()]
        periods = sorted(directory.glob("period-*"))
        shifts = isogloss.shift(*periods, text=True, follow=[word for word, _ in rows])
        measures = [entry.score for entry in shifts], [entry.distance for entry in shifts]
        correlations = (spearmanr(measure, [float(label) for _, label in rows]).statistic for measure in measures)
        print_row(directory.name, len(rows), *(f"{correlation:.2f}" for correlation in correlations))
