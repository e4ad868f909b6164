"""Measuring the five strategies on the whole index. docs/migration.md describes the method."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isogloss.alignment.records import Strategy
from isogloss.compute import Backend
from isogloss.compute.topk_keys import select_top_k
from isogloss.core.arrays import Floats, Indices, Mask
from isogloss.migration.candidates import MAPPED_POOL_SIZE, CandidatePool, build_candidate_pool
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.fusion import FUSIONS, QueryChannels
from isogloss.migration.metrics import TOP_K, compute_half_width
from isogloss.migration.new_scores import EmbeddedRows, NewScores, compute_new_scores
from isogloss.migration.old_index import OldIndex
from isogloss.migration.queries import QuerySet
from isogloss.migration.sample import FOLD_COUNT, CrossValidation
from isogloss.normalize import Transform

type RowEmbedder = Callable[[Indices], EmbeddedRows]

# These constants were set by hand.
DEPTHS = (20, 30, 50)  # the rescoring depths that are compared
FETCH_COVERAGE = 0.9
MAX_POOLED_RELEVANT = 50  # relevant rows of each query that join its pool
RANK_REFERENCE_ROWS = 2000  # random rows from which a rank beyond the pool is estimated
MAX_DEPTH_LOSS = 0.003  # the largest loss of recall, at the end of its interval, that a smaller depth may cost
# An interval is widened for the error of the imputation model: by these, times the imputed fraction of the ranking.
# That error doubles when the sample is expected to hold only `SPARSE_DONOR_COUNT` of all queries' top-ten rows.
# These constants were chosen on the encoders of docs/benchmarks/migration.md, without mpnet.
MODEL_ERRORS = {"overlap": 0.03, "recall": 0.01, "ndcg": 0.015}
SPARSE_DONOR_COUNT = 150


class Assessment(NamedTuple):
    """The figures for each of the `strategies`, and the settings that were chosen. `Migration` describes the fields."""

    strategies: dict[str, Strategy]
    fusion_weight: float
    fusion_transform: Transform
    depth: int
    fetch: int
    fetch_interval: tuple[int, int]


def _choose_fusion(quality: Floats) -> int:
    """Return the best row of `quality` (fusions, queries) if it leads row 0 by a standard error, and otherwise 0."""
    gains = quality - quality[0]
    best = int(gains.mean(axis=1).argmax())
    return best if gains[best].mean() > gains[best].std() / len(gains[best]) ** 0.5 else 0


def _choose_depth(model_error: float, recall: Floats) -> int:
    """Return the first depth in `recall` (depths, imputations, queries) that is shown to be as good as the last.

    `model_error` widens the interval of each depth's loss.

    The result is an index. A depth qualifies if the upper end of that interval is at most `MAX_DEPTH_LOSS`.
    """
    losses = recall[-1] - recall[:-1]
    is_sufficient = [loss.mean() + compute_half_width(loss) + model_error <= MAX_DEPTH_LOSS for loss in losses]
    return [*is_sufficient, True].index(True)


def cross_validate_choice(choose: Callable[[Floats], int], quality: Floats) -> tuple[Indices, int]:
    """Return each query's option, chosen on the queries of the other folds, and the option chosen on all queries.

    Args:
        choose: Returns the index of an option from its argument, some columns of `quality`.
        quality: (options, ..., queries), with the queries in random order.
    """
    folds = np.arange(quality.shape[-1]) % FOLD_COUNT
    return np.array([choose(quality[..., folds != fold]) for fold in range(FOLD_COUNT)])[folds], choose(quality)


def _gather_columns[Scalar: np.generic](table: NDArray[Scalar], columns: Indices) -> NDArray[Scalar]:
    """Return `table[q, columns[..., q, k]]` for a (queries, pool size) `table` and `columns` (..., queries, k)."""
    return np.asarray(table[np.arange(len(table))[:, None], columns])


def _rerank_columns(columns: Indices, scores: Floats) -> Indices:
    """Return the ten of each query's `columns` (queries, depth) with the highest `scores` (queries, pool size)."""
    return _gather_columns(columns, select_top_k(_gather_columns(scores, columns), TOP_K).indices)


@dataclass(frozen=True)
class Assessor:
    """The inputs of an assessment.

    Attributes:
        backend: Runs the searches.
        index: The rows under the old encoder.
        reference: (rows, old dimensions) A random sample of them.
        validation: The pairs that `maps` was fitted on, and their folds.
        maps: The maps to assess.
        queries: The queries to measure on.
        sample: Every row that has a new vector.
    """

    backend: Backend
    index: OldIndex
    reference: Floats
    validation: CrossValidation
    maps: EncoderMaps
    queries: QuerySet
    sample: EmbeddedRows

    @cached_property
    def channels(self) -> QueryChannels:
        """The queries as they search the index."""
        return QueryChannels.from_queries(self.maps, self.queries.old, self.queries.new, self.reference)

    @cached_property
    def pool(self) -> CandidatePool:
        """Each query's candidates, which include its relevant rows and the new encoder's best of the sample."""
        backend, queries = self.backend, self.queries
        nearest = backend.top_k(backend.to_device(queries.new), backend.to_device(self.sample.vectors), TOP_K + 1)
        extra_rows = self.sample.rows[nearest.indices].tolist()
        for rows, grade_by_row in zip(extra_rows, queries.labels.rows if queries.labels else (), strict=False):
            rows += sorted(grade_by_row, key=grade_by_row.__getitem__)[-MAX_POOLED_RELEVANT:]
        return build_candidate_pool(
            backend, self.index, self.maps, self.channels.vectors, extra_rows, queries.source_rows
        )

    @cached_property
    def grades(self) -> Indices:
        """(queries, pool size) The relevance grade of each candidate."""
        return self.queries.get_grades(self.pool.rows)

    def assess_strategies(self, embed_rows: RowEmbedder | None, rng: np.random.Generator) -> Assessment:
        """Return the figures for each strategy. `embed_rows` embeds more rows with the new encoder, if it can."""
        scores, query_indices = self.pool.scores, np.arange(len(self.queries.new))
        fused_options = np.stack([select_top_k(f.combine_scores(scores), DEPTHS[-1]).indices for f in FUSIONS])
        quality = sum(self._score_rankings(fused_options[..., :TOP_K]).values(), np.zeros(fused_options.shape[:2]))
        fusion_choices, fusion_index = cross_validate_choice(_choose_fusion, quality)
        fused, saved_fused = fused_options[fusion_choices, query_indices], fused_options[fusion_index]
        old, mapped = (select_top_k(channel, TOP_K).indices for channel in (scores.old, scores.mapped))
        new_scores, is_embedded = self._compute_new_scores(np.hstack([old, mapped, fused, saved_fused]), embed_rows)

        # A ranking holds columns of the pool, in shape (imputations, queries, 10).
        candidates = [np.sort(columns[:, :depth]) for columns in (fused, saved_fused) for depth in DEPTHS]
        new_rankings, rescored_rankings = [], []
        for completed in new_scores.iter_completions(rng):
            new_rankings.append(select_top_k(completed, TOP_K).indices)
            rescored_rankings.append([_rerank_columns(columns, completed) for columns in candidates])
        new, (rescored_options, saved_options) = np.stack(new_rankings), np.split(np.stack(rescored_rankings, 1), 2)
        new_weights = self._compute_rank_weights(new)

        def compute_overlap(ranking: Indices) -> Floats:
            is_shared = (new[..., None] == ranking[..., None, :]).any(axis=-1)
            return np.asarray((is_shared * new_weights).sum(axis=-1) / TOP_K)

        if self.queries.labels is None:
            quality = np.stack([compute_overlap(option) for option in rescored_options])
        else:
            quality = self._score_rankings(rescored_options)["recall"]
        model_error = self._compute_model_error("recall", 1 - float(_gather_columns(is_embedded, fused).mean()))
        depth_choices, depth_index = cross_validate_choice(partial(_choose_depth, model_error), quality)
        rescored = rescored_options.swapaxes(0, 1)[:, depth_choices, query_indices]
        rankings = {"old": old[None], "mapped": mapped[None], "fused": fused[None, :, :TOP_K], "rescored": rescored}
        rankings["new"] = new
        saved = rankings | {"fused": saved_fused[None, :, :TOP_K], "rescored": saved_options[depth_index]}
        overlaps = {name: compute_overlap(ranking) for name, ranking in saved.items() if name != "new"}
        imputed_fractions = {
            name: 1 - float(_gather_columns(is_embedded, rankings[name]).mean()) for name in ("rescored", "new")
        }
        strategies = self._summarize_strategies(rankings, saved, overlaps, imputed_fractions, DEPTHS[depth_index])
        fetch, fetch_interval = self._estimate_fetch(new, new_weights, imputed_fractions["new"])
        fusion = FUSIONS[fusion_index]
        transform = self.channels.make_fusion_transform(fusion)
        return Assessment(strategies, fusion.weight, transform, DEPTHS[depth_index], fetch, fetch_interval)

    def _score_rankings(self, rankings: Indices) -> dict[str, Floats]:
        """Return "recall" and "ndcg" (..., queries) of `rankings` (..., queries, 10), or nothing without labels."""
        labels = self.queries.labels
        return labels.score_rankings(_gather_columns(self.grades, rankings)) if labels else {}

    def _compute_new_scores(self, retrieved: Indices, embed_rows: RowEmbedder | None) -> tuple[NewScores, Mask]:
        """Return the pool's new scores and where they are exact, after embedding the columns `retrieved`."""
        embedded, pool = self.sample, self.pool
        if embed_rows is not None:
            relevant = np.where(self.grades > 0, pool.first_rows, -1)
            rows = np.hstack([relevant, _gather_columns(pool.first_rows, retrieved)]).ravel()
            additional = embed_rows(rows[(rows >= 0) & (embedded.find_positions(rows) < 0)])
            embedded = EmbeddedRows(np.r_[embedded.rows, additional.rows], np.r_[embedded.vectors, additional.vectors])
        scores = compute_new_scores(
            self.backend, pool, embedded, self.queries, self.channels, self.validation, self.maps
        )
        return scores, ~np.isnan(scores.observed)

    def _compute_rank_weights(self, new: Indices) -> Floats:
        """Return how many of the new encoder's true top ten each entry of `new` (..., queries, 10) represents.

        An irrelevant extra row was found in the sample, so it also represents unsampled rows outside the pool.
        Those displace the entries below it, such that the weights of a query sum to 10.
        """
        is_representative = _gather_columns(self.pool.is_extra & (self.grades == 0), new)
        weights = np.where(is_representative, len(self.index.distinct_rows) / len(self.sample.rows), 1)
        return np.diff(weights.cumsum(axis=-1).clip(max=TOP_K), axis=-1, prepend=0)

    def _compute_model_error(self, metric: str, imputed_fraction: float) -> float:
        """Return the amount by which an interval for `metric` is widened when `imputed_fraction` of it is imputed."""
        donor_count = TOP_K * len(self.queries.new) * len(self.validation.held_out.rows) / len(self.index)
        return MODEL_ERRORS[metric] * imputed_fraction * (1 + math.sqrt(SPARSE_DONOR_COUNT / donor_count))

    def _summarize_strategies(
        self,
        rankings: dict[str, Indices],
        saved: dict[str, Indices],
        overlaps: dict[str, Floats],
        imputed_fractions: dict[str, float],
        depth: int,
    ) -> dict[str, Strategy]:
        """Return the record of each strategy. Each dict is by strategy name.

        Args:
            rankings: Under the settings that were chosen without the query.
            saved: The rankings under the saved settings.
            overlaps: (imputations, queries) Their overlap with the new encoder's ranking.
            imputed_fractions: The fraction of a ranking whose new score is imputed, if it depends on those.
            depth: The saved rescoring depth.
        """
        strategies, calls_per_query = {}, {"fused": 2, "rescored": 2 + depth}
        old_metrics = self._score_rankings(rankings["old"])
        for name, ranking in rankings.items():
            figures, intervals = {"overlap_at_10": 1.0}, {"overlap_at_10": (1.0, 1.0)}
            imputed_fraction, samples = imputed_fractions.get(name, 0.0), []
            if name in overlaps:
                error = self._compute_model_error("overlap", imputed_fractions["new"])
                samples.append(("overlap_at_10", overlaps[name], error))
            metrics = self._score_rankings(ranking)
            saved_metrics = metrics if saved[name] is ranking else self._score_rankings(saved[name])
            for metric, values in metrics.items():
                # If some folds chose other settings than the saved ones, the interval spans the difference.
                error = abs(float(np.mean(values - saved_metrics[metric])))
                error += self._compute_model_error(metric, imputed_fraction)
                samples += [(f"{metric}_at_10", values, error), (f"{metric}_gain", values - old_metrics[metric], error)]
            for field, values, error in samples:
                figures[field], is_gain = (mean := float(values.mean())), field.endswith("gain")
                half_width = 0 if is_gain and name == "old" else compute_half_width(values) + error
                intervals[field] = max(-1.0 if is_gain else 0.0, mean - half_width), min(1.0, mean + half_width)
            strategies[name] = Strategy(
                intervals=intervals,
                encoder_calls_per_query=calls_per_query.get(name, 1),
                encoder_calls_once=len(self.index.distinct_rows) - len(self.sample.rows) if name == "new" else 0,
                is_estimated=imputed_fraction > 0,
                **figures,
            )
        return strategies

    def _estimate_fetch(self, new: Indices, weights: Floats, imputed_fraction: float) -> tuple[int, tuple[int, int]]:
        """Return the number of mapped results that hold `FETCH_COVERAGE` of the rankings `new`, and its interval."""
        scores, row_count = self.pool.scores.mapped, len(self.index)
        pool_ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
        reference = self.channels.vectors.mapped @ self.maps.map_index(self.reference[:RANK_REFERENCE_ROWS]).T
        counts = np.array([np.sort(-row).searchsorted(-pooled) for row, pooled in zip(reference, scores, strict=True)])
        estimated_ranks = np.maximum(pool_ranks, counts * (row_count - 1) // reference.shape[1])
        ranks = 1 + _gather_columns(np.where(pool_ranks < MAPPED_POOL_SIZE, pool_ranks, estimated_ranks), new)

        def compute_quantile(coverage: float) -> int:
            if coverage >= 1:
                return row_count
            return max(TOP_K, int(np.quantile(ranks, max(0, coverage), weights=weights, method="inverted_cdf")))

        # Woodruff's interval: the quantiles at the ends of the interval for the coverage.
        fetch = compute_quantile(FETCH_COVERAGE)
        coverage = (weights * (ranks <= fetch)).sum(axis=-1) / TOP_K
        half_width = compute_half_width(coverage) + self._compute_model_error("overlap", imputed_fraction)
        return fetch, (compute_quantile(FETCH_COVERAGE - half_width), compute_quantile(FETCH_COVERAGE + half_width))
