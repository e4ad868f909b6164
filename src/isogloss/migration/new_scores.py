"""The new encoder's scores for a candidate pool: exact where it has embedded the row, and imputed elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend
from isogloss.compute.topk_keys import select_top_k
from isogloss.core.arrays import Floats, Indices, Mask, normalize_rows
from isogloss.migration.candidates import FUSED_POOL_SIZE, CandidatePool, Channels
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.fusion import QueryChannels
from isogloss.migration.imputation import Candidates, iter_imputations
from isogloss.migration.metrics import TOP_K
from isogloss.migration.queries import QuerySet
from isogloss.migration.sample import CrossValidation

MIN_DONOR_COUNT = 200  # if fewer held-out pairs score as high as the pool, the best of the rest are added; set by hand


class EmbeddedRows(NamedTuple):
    """The `rows` (n,) of the index that the new encoder has embedded, and their unit `vectors` (n, dimensions)."""

    rows: Indices
    vectors: Floats

    def find_positions(self, rows: Indices) -> Indices:
        """Return the position in `self.rows` of each of `rows`, which may have any shape, or -1 if it is absent."""
        order = np.argsort(self.rows)
        positions = order[self.rows.searchsorted(rows, sorter=order).clip(max=len(order) - 1)]
        return np.where(self.rows[positions] == rows, positions, -1)


@dataclass(frozen=True)
class NewScores:
    """The new encoder's scores of a pool, standardized for each query.

    Attributes:
        observed: (queries, pool size) It is NaN for a row that is not embedded, and -inf for the padding.
        targets: The pairs at which `observed` is NaN, in row-major order.
        donors: The pairs from which those are imputed.
    """

    observed: Floats
    targets: Candidates
    donors: Candidates

    def iter_completions(self, rng: np.random.Generator) -> Iterator[Floats]:
        """Yield copies of `observed` with each NaN imputed, or only `observed` if it is complete."""
        is_missing = np.isnan(self.observed)
        if not is_missing.any():
            yield self.observed
            return
        for imputation in iter_imputations(self.targets, self.donors, rng):
            completed = self.observed.copy()
            completed[is_missing] = imputation
            yield completed


def compute_new_scores(
    backend: Backend,
    pool: CandidatePool,
    embedded: EmbeddedRows,
    queries: QuerySet,
    channels: QueryChannels,
    validation: CrossValidation,
    maps: EncoderMaps,
) -> NewScores:
    """Return the new encoder's scores for `pool`, with the donors from which the missing ones are imputed.

    Args:
        backend: Computes the scores.
        pool: The candidates of `queries`.
        embedded: Every row with a new vector, whether or not the maps were fitted on it.
        queries: The raw queries and their labels.
        channels: The same queries as `pool` was scored with.
        validation: The pairs that `maps` was fitted on. Being a random sample, they set each query's scale.
        maps: The maps that `pool` was scored with.
    """
    held_out = validation.held_out
    sample_scores = queries.new @ normalize_rows(held_out.new).T
    mean, deviation = sample_scores.mean(axis=1, keepdims=True), sample_scores.std(axis=1, keepdims=True) + 1e-12
    positions = embedded.find_positions(pool.first_rows)
    vectors = backend.to_device(queries.new), backend.to_device(embedded.vectors)
    observed = (backend.compute_similarities(*vectors, positions.clip(0)) - mean) / deviation
    observed = np.where(pool.rows < 0, -np.inf, np.where(positions < 0, np.nan, observed))
    ranked = select_top_k(pool.scores.fused - channels.means.fused, FUSED_POOL_SIZE).scores

    def collect_pairs(is_selected: Mask, rows: Indices, scores: Channels, new_scores: Floats) -> Candidates:
        """Return the selected entries of the (queries, columns) arrays, with `scores` centred. `rows` are actual."""
        indices = np.nonzero(is_selected)[0]
        centred = (
            channel[is_selected] - means[indices, 0] for channel, means in zip(scores, channels.means, strict=True)
        )
        is_relevant = queries.get_grades(rows)[is_selected] > 0
        thresholds = ranked[indices, TOP_K - 1]
        return Candidates(
            indices, rows[is_selected], Channels(*centred), thresholds, is_relevant, new_scores[is_selected]
        )

    targets = collect_pairs(np.isnan(observed), pool.rows, pool.scores, observed)
    targets = targets._replace(rows=pool.first_rows[np.isnan(observed)])

    # The saved map scores its own training rows too well, so those rows are donors under their folds' maps.
    shared_rows, sample_rows = maps.map_index(held_out.old), np.broadcast_to(held_out.rows, sample_scores.shape)
    scores = Channels(
        channels.vectors.old @ normalize_rows(held_out.old).T,
        channels.scales["mapped"] * validation.compute_scores(queries.new) + channels.means.mapped,
        *(vectors @ shared_rows.T for vectors in channels.vectors[2:]),
    )
    margins = (
        scores.fused - channels.means.fused - np.where(ranked > -np.inf, ranked, np.inf).min(axis=1, keepdims=True)
    )
    donor_count = min(MIN_DONOR_COUNT, margins.size)
    is_donor = margins >= min(0, np.partition(margins, -donor_count, axis=None)[-donor_count])
    is_donor |= queries.get_grades(sample_rows) > 0
    from_sample = collect_pairs(is_donor, sample_rows, scores, (sample_scores - mean) / deviation)
    is_unseen = np.isfinite(observed) & ~np.isin(pool.first_rows, validation.pairs.rows)
    is_unseen &= ~pool.is_extra | (queries.get_grades(pool.rows) > 0)  # the other extra rows were chosen by new score
    from_pool = collect_pairs(is_unseen, pool.rows, pool.scores, observed)
    return NewScores(observed, targets, from_sample.append_pairs(from_pool))
