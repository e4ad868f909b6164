"""The runs that a study consists of, and the grouping of their results."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

from isogloss.core.source_hash import compute_source_hash
from isogloss.core.vector_source import VectorSource
from isogloss.studies.aggregation import VariantResults
from isogloss.studies.dataset import Dataset
from isogloss.studies.definition import Study, Variant
from isogloss.studies.results import Result, Run, compute_file_digest

type Plan = list[tuple[Variant, list[Run]]]


def plan_runs(study: Study, dataset: Dataset, max_words: int, device: str) -> Plan:
    """Return (variant, a run for each seed) for each variant and pair of `study`.

    Raises:
        InputError: A setting or retrieval rule is invalid, or a file is missing.
    """
    get_digest, plan = cache(compute_file_digest), []
    for variant in study.variants:
        uses_dictionary = variant.dictionary or variant.seed_share is not None
        method = variant.method, variant.refine, variant.configuration.settings, uses_dictionary, variant.seed_share
        for pair in study.pairs:
            paths = [file for path in dataset.find_vector_paths(pair) for file in VectorSource(path).files]
            paths += dataset.find_dictionary_paths(pair, uses_dictionary) + _list_method_sources(variant)
            digests = {path.name: get_digest(path) for path in paths}
            fields = *method, max_words, device, digests, compute_source_hash(), variant.parse_retrieval()
            plan.append((variant, [Run(pair, seed, *fields) for seed in range(study.runs)]))
    return plan


def _list_method_sources(variant: Variant) -> list[Path]:
    """Return the source file of a user's method, so that an edit invalidates its runs, or [] for a built-in one."""
    file = getattr(sys.modules[type(variant.configuration.method).__module__], "__file__", None)
    return [Path(file)] if ":" in variant.method and file else []


def find_earlier_results(runs: Mapping[str, Run], stored: Iterable[Result]) -> dict[str, Result]:
    """Return, by the key of each of `runs`, the last of `stored` that is the same run by other code."""
    candidates = defaultdict(list)
    for result in stored:
        candidates[result.run.pair, result.run.seed].append(result)
    return {
        key: result
        for key, run in runs.items()
        for result in candidates[run.pair, run.seed]
        if run.is_rerun_of(result.run)
    }


def group_results(plan: Plan, results: Mapping[str, Result], with_published: bool) -> Iterator[VariantResults]:
    """Yield the `results`, which are keyed by run, for each label and pair of `plan` that has any.

    `with_published` adds the papers' figures, which are comparable only on the papers' data.
    """
    for variant, runs in plan:
        finished, pair = [results[run.key].measurements for run in runs if run.key in results], runs[0].pair
        published = (variant.published, variant.published_refined) if with_published else ({}, {})
        for label, figures, measurements in zip(variant.labels, published, zip(*finished, strict=True), strict=False):
            yield VariantResults(label, variant, pair, list(measurements), figures.get(pair))
