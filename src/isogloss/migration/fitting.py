"""Fitting a migration's maps on the paired rows, and assembling its records."""

import logging
from dataclasses import replace

import numpy as np

from isogloss.alignment.records import FittedSpace, Migration, PairwiseResult
from isogloss.compute import Backend
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.core.pairs import Pairs
from isogloss.core.vectors import Vectors
from isogloss.evaluation.intervals import compute_wilson_interval
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.evaluation.verdict import WORKING_PRECISION, Verdict
from isogloss.migration.advice import STAY, recommend_strategy
from isogloss.migration.assessment import Assessor, RowEmbedder
from isogloss.migration.document_map import fit_document_map
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.new_scores import EmbeddedRows
from isogloss.migration.old_index import OldIndex
from isogloss.migration.queries import MAX_UNLABELLED_QUERIES, QuerySet, check_query_pairs, measure_match_rate
from isogloss.migration.sample import (
    FOLD_COUNT,
    CrossValidation,
    PairedRows,
    compute_partner_ranks,
    is_random_sample,
    measure_doubling_gain,
)
from isogloss.pipeline.inputs import check_spaces, join_rows

log = logging.getLogger(__name__)

# These constants were set by hand.
MIN_PAIR_COUNT, MAX_PAIR_COUNT = 50, 50_000  # accuracy levels off well below the maximum
REFERENCE_ROW_COUNT = 10_000  # random rows that estimate the index's mean and covariance
MIN_DOUBLING_GAIN = 0.03  # in overlap, from which more pairs are worth embedding
MIN_PAIRS_PER_DIMENSION = 5  # with fewer, the sample is too small to show what more pairs would gain
SUFFICIENT_OVERLAP = 0.9  # above which a small sample is not a reason for more pairs

FAILURE_ADVICE = f"{STAY}, and check that rows with one key are the same item: the map does not work."


def pair_rows(index: OldIndex, sample: Vectors) -> Pairs:
    """Return (row of `index`, row of `sample`) for the items in both, by key or else by position."""
    rows = index.find_rows(sample.vocabulary.select(sample.usable_rows))
    if (vectors := index.vectors) is not None:
        is_by_row_number = isinstance(vectors.vocabulary, RowNumbers) and not isinstance(sample.vocabulary, RowNumbers)
        if not (is_by_row_number and (rows >= 0).all()):
            check_spaces([vectors, sample])
            return join_rows(vectors, sample)
    if (count := np.sum(rows >= 0)) < MIN_PAIR_COUNT:
        raise InputError(
            f"Only {count} keys of the new rows are in the index, but {MIN_PAIR_COUNT} are required. "
            "--key names the key columns."
        )
    log.info(f"Paired {count:,} rows by key, of {len(index):,} in old and {len(sample):,} in new.")
    return Pairs(rows[rows >= 0], sample.usable_rows[rows >= 0])


def _list_warnings(index: OldIndex, pairs: PairedRows, reference: Floats) -> list[str]:
    """Return a sentence for each property of `index` and its sample `pairs` that affects the figures."""
    warnings = []
    if duplicate_count := np.sum(index.first_rows >= 0) - len(index.distinct_rows):
        warnings.append(
            f"{duplicate_count:,} of the index's {len(index):,} rows duplicate another row's vector. "
            "The maps are fitted on one copy of each, but every copy takes a rank in the results."
        )
    if not is_random_sample(pairs.old, reference):
        warnings.append(
            "The new rows are not a random sample of the index: their old vectors differ from the others'. The maps "
            "will be worse elsewhere, and estimated figures may lie outside their intervals. Sample at random."
        )
    return warnings


def fit_migration(
    backend: Backend,
    keep: str,
    index: OldIndex,
    sample: Vectors,
    matching: Pairs,
    queries: QuerySet | None,
    embed_rows: RowEmbedder | None,
    rng: np.random.Generator,
) -> tuple[list[FittedSpace], PairwiseResult]:
    """Return the spaces "old" and "new" with their maps, and the link that holds the `Migration` record.

    The maps are fitted to at most `MAX_PAIR_COUNT` distinct pairs. Fewer than `MIN_PAIR_COUNT` raise InputError.

    Args:
        backend: Runs the fits and the searches.
        keep: The name of the space that is left unchanged.
        index: The rows under the old encoder.
        sample: Some of them under the new encoder.
        matching: (row of `index`, row of `sample`) for each item in both.
        queries: Real queries. If None, a fifth of the pairs are the queries, and the assessed maps exclude those.
        embed_rows: Embeds further rows of `index` with the new encoder, if it is available.
        rng: Orders the pairs and draws the imputations.
    """
    # Two copies of an item would leak between the folds.
    distinct = matching[rng.permutation(np.unique(index.first_rows[matching.source], return_index=True)[1])]
    if len(distinct) < MIN_PAIR_COUNT:
        raise InputError(f"Only {len(distinct)} distinct rows are in both, but {MIN_PAIR_COUNT} are required.")
    embedded = EmbeddedRows(index.first_rows[distinct.source], normalize_rows(sample.rows[distinct.target]))
    fitted, reference_rows = distinct[:MAX_PAIR_COUNT], rng.permutation(index.distinct_rows)[:REFERENCE_ROW_COUNT]
    old_rows, reference = np.split(index.read_rows(np.r_[fitted.source, reference_rows])[1], [len(fitted)])
    training = pairs = PairedRows(index.first_rows[fitted.source], old_rows, sample.rows[fitted.target])
    check_spaces([Vectors(RowNumbers(pairs.rows), pairs.old, "old"), sample])
    for warning in (warnings := _list_warnings(index, pairs, reference)):
        log.warning(warning)

    assessed_maps = maps = EncoderMaps.from_pairs(backend, keep, pairs.old, pairs.new)
    if queries is None:
        query_count = min(MAX_UNLABELLED_QUERIES, len(fitted) // FOLD_COUNT)
        source_rows, old_queries, new_queries = pairs.select_rows(slice(query_count))
        queries = QuerySet(old_queries, new_queries, source_rows=source_rows)
        training = pairs.select_rows(slice(query_count, None))
        assessed_maps = EncoderMaps.from_pairs(backend, keep, training.old, training.new)
    validation = CrossValidation.from_pairs(backend, keep, training)
    fold, fold_maps = next(validation.iter_folds())
    holdout = HoldoutScore(float(np.mean(compute_partner_ranks(fold_maps, fold.old, fold.new) == 0)), len(fold.rows))
    score, is_accurate = holdout.score, compute_wilson_interval(*holdout)[0] >= WORKING_PRECISION
    if score >= 1 and queries.source_rows is None:
        check_query_pairs(queries, maps, measure_match_rate(fold_maps, fold.old, fold.new))

    assessor = Assessor(backend, index, reference, validation, assessed_maps, queries, embedded)
    strategies, fusion_weight, fusion_transform, depth, fetch, fetch_interval = assessor.assess_strategies(
        embed_rows, rng
    )
    recommendation, advice = recommend_strategy(strategies, depth) if score >= 1 else ("old", FAILURE_ADVICE)
    overlap, old_overlap = strategies["mapped"].overlap_at_10, strategies["old"].overlap_at_10
    gain = measure_doubling_gain(backend, keep, validation, queries.new[:MAX_UNLABELLED_QUERIES])
    is_small_sample = len(fitted) < MIN_PAIRS_PER_DIMENSION * sample.dimensions and overlap < SUFFICIENT_OVERLAP
    migration = Migration(
        overlap_at_10=overlap,
        old_overlap_at_10=old_overlap,
        fetch=fetch,
        gain_from_doubling=gain,
        more_pairs_would_help=gain >= MIN_DOUBLING_GAIN or is_small_sample,
        pairs=len(fitted),
        index_rows=len(index),
        queries=len(queries.new) if queries.source_rows is None else 0,
        advice=advice,
        strategies=strategies,
        recommendation=recommendation,
        fusion_weight=fusion_weight,
        rescore_depth=depth,
        fetch_interval=fetch_interval,
        warnings=warnings,
    )
    # That a row finds its own partner shows only that the pairs are real, so the evidence is the overlap.
    evidence = (
        f"A search through the map finds {overlap:.0%} of the new encoder's ten neighbours; "
        f"the old encoder alone finds {old_overlap:.0%}."
    )
    verdict = Verdict(score >= 1, score, evidence, advice, is_of_words=False, is_accurate=is_accurate)
    matching = matching[np.isin(matching.target, fitted.target)]
    ends = ("old", "new", matching) if keep == "old" else ("new", "old", matching.reversed())
    old_space = replace(index.space, transform=maps.index_map, fusion_transform=fusion_transform)
    new_space = replace(FittedSpace.from_vectors(sample, maps.query_map), query_transform=maps.query_map)
    if keep == "old":
        new_space = replace(new_space, document_transform=fit_document_map(backend, validation, maps, queries.new))
    return [old_space, new_space], PairwiseResult(*ends, verdict, migration=migration)
