"""The rows that both encoders have embedded, and the maps that are cross-validated on them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isogloss.compute import Backend
from isogloss.compute.topk_keys import select_top_k
from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.metrics import TOP_K
from isogloss.normalize import apply_transform

# These constants were set by hand.
FOLD_COUNT = 5
MAX_VALIDATION_ROWS = 4000  # pairs that are scored by a map fitted without them
MAX_BIAS_SCORE = 6  # standard deviations between the sample's mean and the index's, beyond which it is not random


class PairedRows(NamedTuple):
    """Items under both encoders: their `rows` (n,) in the index, and their raw `old` and `new` vectors."""

    rows: Indices
    old: Floats
    new: Floats

    def select_rows(self, indices: Indices | slice) -> PairedRows:
        """Return the items at `indices`."""
        return PairedRows(self.rows[indices], self.old[indices], self.new[indices])


@dataclass(frozen=True)
class CrossValidation:
    """Maps that are each fitted without one fold of the pairs.

    Attributes:
        pairs: All pairs, in random order.
        folds: Consecutive ranges of `pairs`, starting at 0.
        maps: For each fold, the maps fitted on all other pairs.
    """

    pairs: PairedRows
    folds: list[Indices]
    maps: list[EncoderMaps]

    @classmethod
    def from_pairs(
        cls, backend: Backend, keep: str, pairs: PairedRows, fold_count: int = FOLD_COUNT
    ) -> CrossValidation:
        """Return the cross-validation of `pairs` in `fold_count` folds, which cover at most `MAX_VALIDATION_ROWS`."""
        folds = np.array_split(np.arange(len(pairs.rows)), fold_count)
        folds = [fold for fold in folds if fold[0] < MAX_VALIDATION_ROWS]

        def fit_without_fold(fold: Indices) -> EncoderMaps:
            return EncoderMaps.from_pairs(backend, keep, np.delete(pairs.old, fold, 0), np.delete(pairs.new, fold, 0))

        maps = backend.map_parallel(fit_without_fold, folds)
        return cls(pairs, [fold[fold < MAX_VALIDATION_ROWS] for fold in folds], maps)

    @property
    def held_out(self) -> PairedRows:
        """The pairs that belong to a fold, which are the first `MAX_VALIDATION_ROWS`."""
        return self.pairs.select_rows(slice(MAX_VALIDATION_ROWS))

    def iter_folds(self) -> Iterator[tuple[PairedRows, EncoderMaps]]:
        """Yield the pairs of each fold with the maps that were fitted without them."""
        return zip(map(self.pairs.select_rows, self.folds), self.maps, strict=True)

    def compute_scores(self, new_queries: Floats) -> Floats:
        """Return the (queries, held-out rows) scores of a mapped search, each by a map that has not seen the row.

        Each map's scores are centred, since the maps differ in a query's mean score.
        """
        scores = []
        for fold, maps in zip(self.folds, self.maps, strict=True):
            rows = maps.map_index(self.held_out.old)
            scores.append(apply_transform(maps.query_map, new_queries) @ (rows[fold] - rows.mean(axis=0)).T)
        return np.hstack(scores)

    def measure_overlap(self, new_queries: Floats) -> float:
        """Return the fraction of the new encoder's top 10 among the held-out rows that a mapped search retrieves."""
        expected = select_top_k(new_queries @ normalize_rows(self.held_out.new).T, TOP_K).indices
        actual = select_top_k(self.compute_scores(new_queries), TOP_K).indices
        return float(np.mean((expected[:, :, None] == actual[:, None]).any(axis=2)))


def compute_partner_ranks(maps: EncoderMaps, old: Floats, new: Floats) -> Indices:
    """Return, for each row of `new`, how many rows of `old` a mapped search ranks above the row in its position."""
    scores = maps.compute_scores(new, old)
    return np.asarray((scores > scores.diagonal()[:, None]).sum(axis=1))


def measure_doubling_gain(backend: Backend, keep: str, validation: CrossValidation, new_queries: Floats) -> float:
    """Return the increase in overlap within the sample when the number of pairs doubles.

    It is the gap between the overlaps of `validation` and of a two-fold fit for `new_queries`, divided by the log2
    ratio of their training sizes.
    """
    halves = CrossValidation.from_pairs(backend, keep, validation.pairs, fold_count=2)
    gain = validation.measure_overlap(new_queries) - halves.measure_overlap(new_queries)
    return gain / math.log2(2 * (1 - 1 / FOLD_COUNT))


def is_random_sample(sample: Floats, reference: Floats) -> bool:
    """Return False if the mean direction of `sample` differs from that of `reference` by more than chance allows.

    Both are old vectors of index rows, and `reference` is a random sample. This is Bai and Saranadasa's test.

    The statistic may exceed its expectation by `MAX_BIAS_SCORE` standard deviations.
    """
    sample, reference = normalize_rows(sample), normalize_rows(reference)
    covariance = np.cov(reference.T)
    distance = np.sum((sample.mean(axis=0) - reference.mean(axis=0)) ** 2) / (1 / len(sample) + 1 / len(reference))
    return bool(distance <= np.trace(covariance) + MAX_BIAS_SCORE * np.sqrt(2 * np.sum(covariance**2)))
