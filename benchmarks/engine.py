"""The exact top-k search against faiss, and the approximate search against the exact one."""

from functools import partial
from pathlib import Path

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.compute import get_backend
from isogloss.core.arrays import normalize_rows
from isogloss.retrieval.approximate_search import as_approximate

ROW_COUNT = 20_000  # of the queries, and of the candidates
K = 10


def _iterate_operands(bench, files):
    """Yield (description, unit queries, unit candidates): the even and the odd rows of each matrix.

    The matrices are German word vectors, four languages' vectors concatenated to 1,024 dimensions, and the .npy
    `files`, each of at least `2 * ROW_COUNT` rows.
    """
    paths = bench.load_vectors("de-en-ru-fi")
    languages = [isogloss.load_vectors(path, max_words=2 * ROW_COUNT).matrix for path in paths]
    matrices = {"de": languages[0], "four languages": np.hstack(list(map(normalize_rows, languages)))[:, :1024]}
    for name, rows in (matrices | {Path(file).stem: np.load(file) for file in files}).items():
        x, y = (normalize_rows(np.ascontiguousarray(rows[start : 2 * ROW_COUNT : 2])) for start in (0, 1))
        yield f"{name}, {x.shape[1]} dimensions", x, y


def benchmark_search(bench, files=()):
    """Print the time of the exact search and of faiss's, after checking that their scores agree."""
    import faiss

    title = f"The top {K} of {ROW_COUNT:,} rows for each of {ROW_COUNT:,}"
    print_table_header(title, "Rows", "Passes", "Milliseconds", "faiss's", "Ratio")
    for name, x, y in _iterate_operands(bench, files):
        seconds, result = time_call(partial(get_backend("cpu").top_k, x, y, K), repeats=5)
        faiss_seconds, (scores, _) = time_call(partial(faiss.knn, x, y, K, faiss.METRIC_INNER_PRODUCT), repeats=2)
        np.testing.assert_allclose(result.scores, scores, atol=1e-5)
        milliseconds = round(1000 * seconds), round(1000 * faiss_seconds)
        print_row(name, f"{seconds / bench.one_pass:.2f}", *milliseconds, faiss_seconds / seconds)


def benchmark_approximate(bench, files=()):
    """Print the approximate search's speed-up, and its recall of the exact top 1 and top `K`."""
    print_table_header("Approximate against exact search", "Rows", "Speed-up", "Recall of the top 1", f"Of the top {K}")
    backend = get_backend("cpu")
    for name, x, y in _iterate_operands(bench, files):
        exact_seconds, expected = time_call(partial(backend.top_k, x, y, K), repeats=2)
        seconds, actual = time_call(partial(as_approximate(backend).top_k, x, y, K), repeats=2)
        is_found = (actual.indices[:, None] == expected.indices[..., None]).any(axis=2)
        print_row(name, exact_seconds / seconds, 100 * is_found[:, 0].mean(), 100 * is_found.mean())
