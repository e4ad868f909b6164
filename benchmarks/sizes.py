"""Every command and public function at each size, as a multiple of the work that it cannot avoid."""

import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.formats.vectors.stream import Block, VectorStream
from isogloss.formats.vectors.writer import write_stream

SHAPES = [
    f"{word_count}x{dimensions}" for dimensions in (50, 300, 1024) for word_count in (1000, 20_000, 200_000, 2_000_000)
]
MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
DATA_LIMIT_KILOBYTES = 2_000_000
PASS_PRODUCTS = 20_000**2 * 300
TOP_ROW_COUNT = 20_000
QUERY_COUNT = 1000
TOPIC_COUNT = 4000
BLOCK_ROWS = 20_000


def _write_space(path, word_count, dimensions, seed):
    """Write a noisy rotation of latent vectors that all seeds share: topics of unequal size, and a falling spectrum."""
    shared, private = np.random.default_rng(0), np.random.default_rng(seed)
    topics = shared.standard_exponential((min(TOPIC_COUNT, word_count // 15), dimensions), np.float32) ** 2 / 3 - 2 / 3
    rotation = (
        np.arange(1, dimensions + 1)[:, None] ** -0.3 * np.linalg.qr(private.normal(size=(dimensions, dimensions)))[0]
    ).astype("f")

    def iter_blocks():
        for start in range(0, word_count, BLOCK_ROWS):
            shape = min(BLOCK_ROWS, word_count - start), dimensions
            rows = topics[(len(topics) * shared.random(shape[0]) ** 2).astype(int)]
            rows += 4 * (shared.random(shape, np.float32) - 0.5) + 2 * (private.random(shape, np.float32) - 0.5)
            yield Block([f"w{start + i}" for i in range(len(rows))], rows @ rotation)

    write_stream(VectorStream(dimensions, word_count, iter_blocks()), path)


@dataclass(frozen=True)
class Floor:
    """Seconds for the parts that jobs are made of."""

    start: float
    copy: float
    per_product: float
    word_count: int
    dimensions: int

    def estimate_search(self, queries, candidates=None):
        return (
            min(queries, self.word_count)
            * min(candidates or self.word_count, self.word_count)
            * self.dimensions
            * self.per_product
        )

    @property
    def mapping(self):
        return self.word_count * self.dimensions**2 * self.per_product

    def has_memory_for(self, spaces):
        """Return True if `spaces` copies of one space fit in physical memory."""
        return 4 * self.word_count * self.dimensions * (spaces + 0.5) < MEMORY_BYTES


def _iter_commands(bench, directory, floor):
    """Yield (name, seconds of its floor, arguments). Inputs are .npy; the `files` benchmark has text."""
    a, b, gold, out = (directory / name for name in ("a.npy", "b.npy", "gold.tsv", "out.npy"))
    iso, all_words = directory / "ab.iso", ["--max-words", 0]
    reading_seconds, mapping_seconds = 2 * floor.copy, 2 * (floor.copy + floor.mapping)
    yield (
        "align",
        reading_seconds + floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT),
        ["align", a, b, "-o", iso, *all_words],
    )
    yield (
        "add",
        reading_seconds + floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT),
        ["add", iso, f"c={b}", "-o", directory / "abc.iso", *all_words],
    )
    yield "evaluate", mapping_seconds + 2 * floor.estimate_search(QUERY_COUNT), ["evaluate", iso, gold]
    yield "translate", mapping_seconds, ["translate", iso, "w1", "w2"]
    yield "translate again", reading_seconds, ["translate", iso, "w3", "w4"]
    lexicon = ["lexicon", iso, "-o", directory / "lexicon.tsv", "--words", QUERY_COUNT]
    yield "lexicon", mapping_seconds + 2 * floor.estimate_search(QUERY_COUNT), lexicon
    yield "lexicon --sample", mapping_seconds + 2 * floor.estimate_search(100), [*lexicon, "--sample", 100]
    yield "lexicon --mutual", mapping_seconds + 4 * floor.estimate_search(QUERY_COUNT), [*lexicon, "--mutual"]
    yield (
        "report",
        mapping_seconds + 2 * floor.estimate_search(QUERY_COUNT),
        ["report", iso, "-o", directory / "report.html"],
    )
    yield (
        "shift",
        reading_seconds + 2 * floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT),
        ["shift", a, b, "--words", TOP_ROW_COUNT, *all_words],
    )
    yield "migrate", reading_seconds + floor.mapping, ["migrate", a, b, "-o", directory / "migration.iso"]
    yield "export", 0, ["export", directory / "migration.iso", "--from", "new", "-o", directory / "map.npz"]
    yield "apply", 2 * floor.copy + floor.mapping, ["apply", iso, a, "-o", out]
    out.unlink()
    yield (
        "vecmap normalize_embeddings",
        reading_seconds,
        ["vecmap", "normalize_embeddings", "center", "-i", a, "-o", out],
    )
    out.unlink()
    mapped = [out, directory / "other.npy"]
    yield (
        "vecmap map_embeddings",
        reading_seconds + mapping_seconds,
        ["vecmap", "map_embeddings", "--supervised", gold, a, b, *mapped],
    )
    scoring = ["vecmap", "eval_translation", *mapped, "-d", gold, "--retrieval", "csls"]
    yield "vecmap eval_translation", reading_seconds + 2 * floor.estimate_search(QUERY_COUNT), scoring
    for path in mapped:
        path.unlink()


def _iter_functions(directory, floor):
    """Yield (name, seconds of its floor, call), for a program that has its vectors in memory."""
    yield "load_vectors", floor.copy, partial(isogloss.load_vectors, directory / "a.npy")
    a, b = (isogloss.load_vectors(directory / name) for name in ("a.npy", "b.npy"))
    yield "save_vectors", floor.copy, partial(isogloss.save_vectors, a, directory / "out.npy")
    yield "align()", floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT), partial(isogloss.align, a, b)
    alignment = isogloss.load_alignment(directory / "ab.iso", {"a": a, "b": b})
    yield "map()", floor.copy + floor.mapping, partial(alignment.map, a.matrix, "a")
    top_rows = alignment.map(a.matrix[:TOP_ROW_COUNT], "a"), alignment.map(b.matrix[:TOP_ROW_COUNT], "b")
    yield "assign()", floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT), partial(isogloss.assign, *top_rows)
    yield "translate()", 2 * (floor.copy + floor.mapping), partial(alignment.translate, "w0")
    yield "translate() again", 2 * floor.copy, partial(alignment.translate, "w1")
    yield "evaluate()", 2 * floor.estimate_search(QUERY_COUNT), partial(alignment.evaluate, directory / "gold.tsv")
    yield "lexicon()", 2 * floor.estimate_search(QUERY_COUNT), partial(alignment.lexicon, QUERY_COUNT)
    del alignment
    yield (
        "shift()",
        2 * floor.estimate_search(TOP_ROW_COUNT, TOP_ROW_COUNT),
        partial(isogloss.shift, a, b, words=TOP_ROW_COUNT),
    )
    (questions := directory / "questions.txt").write_text(": all\n" + "w1 w2 w3 w4\n" * QUERY_COUNT)
    yield "word_analogy", floor.estimate_search(QUERY_COUNT), partial(isogloss.word_analogy, questions, a)


def _print_growth(figures):
    print_table_header("Growth from 200,000 to 2,000,000 words", "Dimensions", "Job", "Time", "Memory")
    for (word_count, dimensions, name), large in figures.items():
        if word_count == 2_000_000 and (small := figures.get((200_000, dimensions, name))):
            print_row(dimensions, name, large.seconds / small.seconds, large.megabytes / small.megabytes)


def benchmark_sizes(bench, shapes=SHAPES):
    print_table_header("Sizes, on synthetic vectors", "Words x dimensions", "Job", "Seconds", "Times its floor", "MB")
    start, figures = bench.run_python("-c", "import numba").seconds, {}
    for shape in shapes:
        word_count, dimensions = map(int, shape.split("x"))
        floor = Floor(start, 0, bench.one_pass / PASS_PRODUCTS, word_count, dimensions)
        if not floor.has_memory_for(2):
            continue
        (directory := Path(bench.scratch, "sizes")).mkdir(exist_ok=True)
        for seed, name in enumerate("ab", 1):
            _write_space(directory / f"{name}.npy", word_count, dimensions, seed)
        (directory / "gold.tsv").write_text(
            "".join(f"w{i}\tw{i}\n" for i in range(min(word_count, 6000))[-QUERY_COUNT:])
        )
        floor = replace(floor, copy=time_call(partial(_load_copy, directory / "a.npy"), repeats=2)[0])
        for name, floor_seconds, arguments in _iter_commands(bench, directory, floor):
            run = bench.run_isogloss(
                *arguments, kilobytes=DATA_LIMIT_KILOBYTES, ISOGLOSS_CACHE=str(directory / "cache")
            )
            figures[word_count, dimensions, name] = run
            print_row(shape, name, f"{run.seconds:.2f}", run.seconds / (floor.start + floor_seconds), run.megabytes)
        if floor.has_memory_for(10):
            _time_functions(shape, directory, floor)
        shutil.rmtree(directory)
    _print_growth(figures)


def benchmark_memory(bench, shapes=("2000000x300",)):
    """Print the peak private memory of `align` with a dictionary, which leaves out mapped files. Linux only."""
    print_table_header("align with a dictionary", "Words x dimensions", "Seconds", "Resident MB", "Reserved MB")
    a, b, gold, output = (bench.scratch / name for name in ("a.npy", "b.npy", "gold.tsv", "ab.iso"))
    gold.write_text("".join(f"w{i}\tw{i}\n" for i in range(5000)))
    for shape in shapes:
        for seed, path in enumerate((a, b), 1):
            _write_space(path, *map(int, shape.split("x")), seed)
        command = [sys.executable, "-m", "isogloss", "align", a, b, "-d", gold, "-o", output, "--max-words", "0"]
        start_time, peaks = time.perf_counter(), {"RssAnon": 0, "VmData": 0}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                for name, kilobytes in re.findall(r"(RssAnon|VmData):\s+(\d+)", status):
                    peaks[name] = max(peaks[name], int(kilobytes) * 1024 // 10**6)
                time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        print_row(shape, time.perf_counter() - start_time, *peaks.values())


def _load_copy(path):
    return len(np.load(path))


def _time_functions(shape, directory, floor):
    for name, floor_seconds, call in _iter_functions(directory, floor):
        seconds = time_call(call)[0]
        print_row(shape, name, f"{seconds:.2f}", seconds / floor_seconds, "")
