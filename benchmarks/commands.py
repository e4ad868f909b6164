"""Commands as whole processes, and the reading and writing in them."""

from itertools import chain, repeat

import numpy as np

import isogloss
from benchmarks import dense
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.core.errors import import_optional
from isogloss.formats.vectors.stream import VectorStream, stream_vectors
from isogloss.formats.vectors.writer import write_stream
from isogloss.normalize import UNIT_CENTER_UNIT, apply_transform, fit_normalization


def benchmark_commands(bench):
    print_table_header("Commands, as whole processes", "Command", "Passes", "Seconds", "MB", "P@1")

    def print_run(name, run, precision=""):
        print_row(name, run.passes, f"{run.seconds:.2f}", run.megabytes, precision)

    print_run("--help", bench.run_isogloss("--help"))
    print_run(
        "the first demo, with compilation", bench.run_isogloss("demo", NUMBA_CACHE_DIR=str(bench.scratch / "kernels"))
    )
    bench.run_align("es-fr", "--method", "blind")  # compiles the kernels
    print_run("align de-es, blind", bench.run_align("de-es", "--method", "blind"), bench.measure_precision("de-es"))
    alignment, cache = bench.scratch / "last.iso", str(bench.scratch / "cache")
    with_dictionary = bench.run_align("en-de", "-d", bench.get_dictionary_path("en-de", "train"))
    print_run("align en-de, auto, with a dictionary", with_dictionary, bench.measure_precision("en-de"))
    print_run("align en-de, auto", bench.run_align("en-de", ISOGLOSS_CACHE=cache), bench.measure_precision("en-de"))
    evaluate = "evaluate", alignment, bench.get_dictionary_path("en-de", "test")
    print_run("evaluate en-de, after align", bench.run_isogloss(*evaluate, ISOGLOSS_CACHE=cache))
    print_run(
        "translate, the first time", bench.run_isogloss("translate", alignment, "dog", "house", ISOGLOSS_CACHE=cache)
    )
    print_run(
        "translate again, other words", bench.run_isogloss("translate", alignment, "cat", "tree", ISOGLOSS_CACHE=cache)
    )
    for rule in ("csls", "ranked"):
        lexicon = "lexicon", alignment, "-o", bench.scratch / "lexicon.tsv", "--retrieval", rule
        print_run(f"lexicon en-de, {rule}", bench.run_isogloss(*lexicon, ISOGLOSS_CACHE=cache))
    print_run(
        "report en-de",
        bench.run_isogloss("report", alignment, "-o", bench.scratch / "report.html", ISOGLOSS_CACHE=cache),
    )


def benchmark_headline(bench):
    """Compare whole commands on de-es with VecMap's algorithm computed densely, as its program does.

    One dense iteration is timed. The baseline's total is extrapolated from it to the iteration count of
    `vecmap-unsupervised`, and leaves out reading and initialization.
    """
    runs = {}
    for method in ("blind", "vecmap-unsupervised"):
        runs[method] = bench.run_align("de-es", "--method", method), bench.measure_precision("de-es")
        history = isogloss.load_alignment(bench.scratch / "last.iso").history
    source, target = (isogloss.load_vectors(path, max_words=20_000).matrix for path in bench.load_vectors("de-es"))
    x, y = (apply_transform(fit_normalization(rows, UNIT_CENTER_UNIT), rows) for rows in (source, target))
    pairs, rng = np.arange(len(y)), np.random.default_rng(0)
    iteration_seconds = time_call(lambda: dense.run_iteration(x, y, pairs, pairs, 0.1, rng))[0]
    baseline_seconds = iteration_seconds * len(history)
    print_table_header("de-es with no dictionary", "Method", "Passes", "Seconds", "P@1", "Times the baseline's speed")
    baseline = f"dense, {iteration_seconds:.1f} s x {len(history)} iterations"
    print_row(baseline, baseline_seconds / bench.one_pass, baseline_seconds, "", 1)
    for method, (run, precision) in runs.items():
        print_row(method, run.passes, run.seconds, precision, round(baseline_seconds / run.seconds))


def benchmark_threads(bench, thread_counts=(1, 2)):
    print_table_header("auto on 20,000 words of de-es, as a whole process", "Threads", "Seconds", "Speedup")
    timings = []
    for thread_count in thread_counts:
        runs = (bench.run_align("de-es", "--max-words", 20_000, OMP_NUM_THREADS=str(thread_count)) for _ in range(2))
        timings.append(min(run.seconds for run in runs))
        print_row(thread_count, timings[-1], f"{timings[0] / timings[-1]:.2f}")


def benchmark_failure(bench):
    print_table_header("A search that finds nothing", "Job", "Passes", "Seconds", "Exit status")
    run = bench.run_align("en-fi", "--method", "blind")
    print_row("align en-fi, blind", run.passes, run.seconds, run.status)


def benchmark_files(bench):
    print_table_header("Files", "Job", "Seconds", "Baseline")
    path = bench.load_vectors("de")[0]
    seconds = time_call(lambda: isogloss.load_vectors(path), repeats=3)[0]
    try:
        keyed_vectors = import_optional("gensim.models", extra="gensim").KeyedVectors
        gensim_seconds = time_call(lambda: keyed_vectors.load_word2vec_format(path))[0]
        baseline = f"gensim {gensim_seconds:.1f} s, {gensim_seconds / seconds:.0f}x"
    except isogloss.InputError as error:
        baseline = f"not run. {error}"
    print_row("read 200,000 x 300 text", f"{seconds:.2f}", baseline)
    outputs = [bench.scratch / name for name in ("source.vec", "target.vec")]
    for pair in ("es-fr", "en-de"):
        train = bench.get_dictionary_path(pair, "train")
        run = bench.run_isogloss("vecmap", "map_embeddings", "--supervised", train, *bench.load_vectors(pair), *outputs)
        print_row(f"vecmap map_embeddings --supervised, {pair}", f"{run.seconds:.2f}", f"{run.passes:.1f} passes")
        for rule in ("nn", "csls", "invsoftmax") if pair == "es-fr" else ():
            test = bench.get_dictionary_path(pair, "test")
            run = bench.run_isogloss("vecmap", "eval_translation", *outputs, "-d", test, "--retrieval", rule)
            print_row(f"vecmap eval_translation --retrieval {rule}", f"{run.seconds:.2f}", run.output.strip())
        for output in outputs:
            output.unlink()


def benchmark_streaming(bench):
    print_table_header("apply, text to text", "Rows", "Seconds", "MB")
    bench.run_align("de-es", "--method", "procrustes", "-d", bench.get_dictionary_path("de-es", "train"))
    vectors, large, out = (
        isogloss.load_vectors(bench.load_vectors("de")[0]),
        bench.scratch / "in.vec",
        bench.scratch / "out.vec",
    )
    for copies in (1, 10):
        blocks = chain.from_iterable(stream_vectors(copy).blocks for copy in repeat(vectors, copies))
        write_stream(VectorStream(vectors.dimensions, copies * len(vectors), blocks), large)
        run = bench.run_isogloss("apply", bench.scratch / "last.iso", large, "--from", "de", "-o", out)
        print_row(f"{copies * len(vectors):,}", run.seconds, run.megabytes)
        for path in (large, out):
            path.unlink()
