"""Sentence encoders. Each benchmark takes directories of TEXTS.MODEL.npy: see docs/benchmarks/migration.md."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from pathlib import Path

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.compute import get_backend
from isogloss.core.arrays import normalize_rows

TEST_ROW_COUNT = 8192
SAMPLE_SIZES = 100, 300, 1000, 3000
COVERAGE_QUERY_COUNT = 600  # the queries that `migrate` is given; the truth is over all of them
CLUSTERED_ROW_COUNT = 50_000


def _load_embeddings(directory, texts):
    return {path.suffixes[0][1:]: np.load(path) for path in sorted(Path(directory).glob(f"{texts}.*.npy"))}


def _search_rows(queries, rows, k=10):
    return get_backend("cpu").top_k(np.float32(queries), normalize_rows(rows), k).indices


def _compute_overlap(ranking, expected):
    return float(np.mean((expected[:, :, None] == ranking[:, None]).any(axis=2)))


@dataclass
class Collection:
    """An index and its queries under two encoders, and the row that answers each query."""

    old: np.ndarray
    new: np.ndarray
    old_queries: np.ndarray
    new_queries: np.ndarray
    answers: np.ndarray

    @classmethod
    def from_directory(cls, directory, old, new):
        files = [f"{texts}.{model}" for texts in ("sentences", "questions") for model in (old, new)]
        return cls(*(np.load(Path(directory) / f"{name}.npy") for name in (*files, "answers")))

    def add_clusters(self):
        """Return the collection with 50,000 rows. Each added row is a real one plus a multiple of another."""
        rng, count = np.random.default_rng(0), CLUSTERED_ROW_COUNT - len(self.old)
        centres = rng.permutation(len(self.old))[rng.zipf(1.2, count) % len(self.old)]
        others, weights = rng.integers(len(self.old), size=count), np.float32(rng.uniform(0.6, 1, (count, 1)))
        old, new = (
            np.r_[rows, normalize_rows(rows[centres] + weights * (rows[others] - rows.mean(axis=0)))]
            for rows in (self.old, self.new)
        )
        return Collection(old, new, self.old_queries, self.new_queries, self.answers)

    @cached_property
    def fixed_rankings(self):
        return {"old": _search_rows(self.old_queries, self.old), "new": _search_rows(self.new_queries, self.new)}

    def run_migrate(self, sample_size, seed, query_count=None, keep="old"):
        """Return the alignment from a random sample of the new rows, and the rows that are not in that sample."""
        rng = np.random.default_rng(seed)
        sample, unsampled = np.split(rng.permutation(len(self.old)), [sample_size])
        queries = rng.permutation(len(self.answers))[:query_count]
        alignment = isogloss.migrate(
            self.old,
            isogloss.Vectors(map(str, sample), self.new[sample]),
            keep=keep,
            queries=(self.old_queries[queries], self.new_queries[queries]),
            qrels={str(position): {str(row): 1} for position, row in enumerate(self.answers[queries])},
            seed=seed,
        )
        return alignment, unsampled

    def measure_strategies(self, alignment):
        """Return the true figures of each strategy by (strategy, attribute), from searches with the saved maps."""
        fused = {"old_rows": self.old_queries}
        rankings = self.fixed_rankings | {
            "mapped": alignment.search(self.new_queries).rows,
            "fused": alignment.search(self.new_queries, **fused).rows,
            "rescored": alignment.search(self.new_queries, rescore=lambda keys: self.new[np.int64(keys)], **fused).rows,
        }
        figures = {}
        for name, ranking in rankings.items():
            is_answer = ranking == self.answers[:, None]
            figures[name, "overlap_at_10"] = _compute_overlap(ranking, rankings["new"])
            for metric, weights in {"recall": np.ones(10), "ndcg": 1 / np.log2(np.arange(2, 12))}.items():
                figures[name, f"{metric}_at_10"] = value = float(np.mean(is_answer @ weights))
                figures[name, f"{metric}_gain"] = value - figures["old", f"{metric}_at_10"]
        return figures

    def check_intervals(self, alignment):
        """Yield (figure, estimate, interval, truth) for each figure of `alignment` that is not true by definition."""
        record = alignment.migration
        for (name, field), truth in self.measure_strategies(alignment).items():
            if (interval := record.strategies[name].intervals[field])[0] < interval[1]:
                yield (name, field), getattr(record.strategies[name], field), interval, truth
        count = min(len(self.answers), 1000)
        scores = alignment.map_queries(self.new_queries[:count]) @ normalize_rows(alignment.map(self.old, "old")).T
        expected = np.take_along_axis(scores, self.fixed_rankings["new"][:count], axis=1)
        ranks = [len(row) - np.sort(row).searchsorted(values) for row, values in zip(scores, expected, strict=True)]
        yield ("mapped", "fetch"), record.fetch, record.fetch_interval, np.quantile(ranks, 0.9, method="inverted_cdf")

    def measure_added_documents(self, alignment, unsampled):
        """Return (recall of the other rows' queries, of the added rows' queries, share of the top 10) for each map."""
        added = unsampled[: len(self.old) // 5]
        queries, is_added = alignment.map_queries(self.new_queries), np.isin(self.answers, added)
        results = []
        for vectors in (
            self.old[added],
            alignment.map_documents(self.new[added]),
            alignment.map(self.new[added], "new"),
        ):
            index = self.old.copy()
            index[added] = vectors
            is_found = ((ranking := _search_rows(queries, index)) == self.answers[:, None]).any(axis=1)
            results.append([is_found[~is_added].mean(), is_found[is_added].mean(), np.isin(ranking, added).mean()])
        return 100 * np.array(results)


def _list_model_pairs(bench, directory):
    models = [path.suffixes[0][1:] for path in sorted(Path(directory).glob("sentences.*.npy"))]
    return [pair.split("-") for pair in bench.pairs] if bench.pairs else permutations(models, 2)


def benchmark_migration(bench, directories=()):
    """Print the true recall@10 of each strategy, and the effect of adding a fifth of the rows through a map."""
    names = "old", "mapped", "fused", "rescored", "new"
    for directory in directories:
        additions = (f"Added as {name}" for name in ("old vectors", "`map_documents`", "`map`"))
        print_table_header("Recall@10", "Old, new", *names, "Depth", "Recommendation", *additions)
        for pair in _list_model_pairs(bench, directory):
            collection = Collection.from_directory(directory, *pair)
            alignment, unsampled = collection.run_migrate(SAMPLE_SIZES[-1], seed=1)
            truth, record = collection.measure_strategies(alignment), alignment.migration
            additions = (
                "{:.1f}, {:.1f}, {:.0f}%".format(*row)
                for row in collection.measure_added_documents(alignment, unsampled)
            )
            recalls = (100 * truth[name, "recall_at_10"] for name in names)
            print_row(", ".join(pair), *recalls, record.rescore_depth, record.recommendation, *additions)


def print_coverage(runs):
    """Print the coverage of each figure over `runs`, and the widths of two of them by sample size."""
    is_covered, widths = defaultdict(list), defaultdict(list)
    for sample_size, checks in runs:
        for figure, _, (low, high), truth in checks:
            is_covered[figure].append(low <= truth <= high)
            widths[figure, sample_size].append(50 * (high - low))
    print_table_header(f"Coverage in {len(runs)} runs", "Strategy", "Figure", "Runs covered")
    for figure, values in is_covered.items():
        print_row(*figure, f"{np.mean(values):.0%}")
    print_table_header("Median half-width, in points", "Figure", *SAMPLE_SIZES)
    for figure in (("fused", "recall_gain"), ("new", "recall_gain"), ("mapped", "overlap_at_10")):
        print_row(" ".join(figure), *(float(np.median(widths[figure, size])) for size in SAMPLE_SIZES))


def benchmark_migration_intervals(bench, directories=()):
    """Print how often each interval holds the truth, on the real index and on one of 50,000 rows with clusters."""
    runs = []
    for directory in directories:
        for pair in _list_model_pairs(bench, directory):
            real = Collection.from_directory(directory, *pair)
            for collection in (real, real.add_clusters()):
                for sample_size in SAMPLE_SIZES:
                    alignment, _ = collection.run_migrate(sample_size, len(runs), COVERAGE_QUERY_COUNT)
                    runs.append((sample_size, list(collection.check_intervals(alignment))))
    print_coverage(runs)


def benchmark_collections(bench, directories=()):
    """Print top-1 accuracy with no item in common. The first model gives rows from 0, and the second from 20,000."""
    for directory in directories:
        glosses, sentences = _load_embeddings(directory, "glosses"), _load_embeddings(directory, "sentences")
        print_table_header("No item in common: top-1, verdict, passes", "Models", "Rows", "Method", "Seeds")
        for a, b in [pair.split("-") for pair in bench.pairs] if bench.pairs else combinations(glosses, 2):
            test = glosses[a][-TEST_ROW_COUNT:], glosses[b][-TEST_ROW_COUNT:]
            for name, x, y, method, seed_count in (
                ("20,000", glosses[a][:20_000], glosses[b][20_000:40_000], "auto", 3),
                ("20,000", glosses[a][:20_000], glosses[b][20_000:40_000], "mini-vec2vec", 1),
                ("4,000", glosses[a][:4000], glosses[b][20_000:24_000], "auto", 3),
                *([("other subjects", glosses[a][:20_000], sentences[b], "auto", 3)] if b in sentences else []),
            ):
                results = (_align_unpaired(bench, x, y, test, method, seed) for seed in range(seed_count))
                print_row(f"{a}, {b}", name, method, "; ".join(results))


def _align_unpaired(bench, x, y, test, method, seed):
    seconds, alignment = time_call(lambda: isogloss.align(x, y, method=method, seed=seed))
    nearest = _search_rows(alignment.map(test[0], "source"), alignment.map(test[1], "target"), 1)[:, 0]
    accuracy = np.mean(nearest == np.arange(TEST_ROW_COUNT))
    return f"{accuracy:.3f}, {alignment.verdict.score:.1f}, {seconds / bench.one_pass:.1f}"
