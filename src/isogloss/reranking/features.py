"""The search for a word's candidate translations, and the features that describe each. docs/ranking.md lists them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Prefix

from isogloss.compute import Backend, DeviceMatrix, Neighbours
from isogloss.compute.cpu_backend import MAX_SMALL_QUERY_COUNT
from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats, Indices, softmax
from isogloss.reranking.spelling import RANK_SMOOTHING, RomanizedWords
from isogloss.reranking.statistics import (
    NEIGHBOUR_COUNT,
    AlignmentStatistics,
    compute_log_distances,
    compute_log_ranks,
)
from isogloss.retrieval.index import Index

# Alignment files store corrections under these names, so a name and its definition must never change. A candidate's
# "rival" is its nearest frequent source word other than the query, and the "leader" is the best candidate by CSLS.
GEOMETRY_FEATURES = (
    *("cosine", "hubness", "lead over the rival", "backward rank", "lead over the next", "density"),
    *("forward distance ratio", "backward distance ratio", "rival distance ratio", "inverted softmax"),
    "cosine with the leader",
)
ORDER_FEATURES = (
    *("rarity", "excess rarity", "rarity among the candidates", "the rival's rarity"),
    *("query rank", "unsmoothed rarity", "neighbour rarity"),
)
SPELLING_FEATURES = (
    *("likeness", "identity", "shared start", "best likeness", "the rival's likeness"),
    *("length", "length among the candidates", "letters in only one", "start shared with the leader"),
    *("is source word", "quotation gap", "copy quotation gap", "leader is source word", "best native margin"),
    "source word fraction",
)
FEATURES = GEOMETRY_FEATURES + ORDER_FEATURES + SPELLING_FEATURES

# These constants were set by hand. The default weights depend on all but the last.
CANDIDATE_COUNT = 16  # the minimum number of candidates for each query
COMPETITOR_VOCABULARY_SIZE = 20_000  # the most frequent source rows, which compete for each candidate
RARITY_PENALTY = 0.025  # per log rank; without it, a large vocabulary fills the list with rare variants of one word
MAX_LOG_RANK_GAP = 2.0  # dictionaries hold few words whose candidates are more frequent than this
MAX_SMALL_BATCH_SIZE = 20  # up to this query count, every search is split so that it needs no compiled kernel
QUERY_BLOCK_SIZE = 1024  # queries in one parallel task; set by hand


class Queries(NamedTuple):
    """The source words to translate.

    Attributes:
        rows: Their mapped unit rows, of shape (queries, dimensions).
        words: Their spellings, with "" for a row that has no word.
        ranks: Their row indices in the source space, which is their frequency order.
    """

    rows: DeviceMatrix
    words: Sequence[str]
    ranks: Indices

    @classmethod
    def from_index(cls, index: Index, rows: Indices) -> Queries:
        """Return the words of `index` at the row indices `rows`."""
        return cls(index.rows[rows], index.vocabulary.select(rows).listed, rows)

    def split_batches(self, batch_size: int) -> list[Queries]:
        """Return consecutive batches of at most `batch_size` queries."""
        return [self.select_block(slice(start, start + batch_size)) for start in range(0, len(self.words), batch_size)]

    def select_block(self, block: slice) -> Queries:
        """Return the queries in `block`."""
        return Queries(self.rows[block], self.words[block], self.ranks[block])


class Candidates(NamedTuple):
    """Target row `indices` and `cosines`, both (queries, candidates), and `features` with one more axis."""

    indices: Indices
    cosines: Floats
    features: Floats


class _Targets(NamedTuple):
    """The distinct candidates of a batch of queries. Each field has one entry for each.

    Attributes:
        row_indices: Their rows in the target space.
        sources: Their nearest frequent source rows.
        similarities: Their cosines with those.
        rank_gaps: The mean log rank of those sources, minus their own.
        source_rows: The row of the same word in the source space, or -1. It is unused without spelling.
        romanized: Their words, or None without spelling.
    """

    row_indices: Indices
    sources: Indices
    similarities: Floats
    rank_gaps: Floats
    source_rows: Indices
    romanized: RomanizedWords | None


def compute_margins(scores: Floats) -> Floats:
    """Return each of `scores` (queries, candidates) minus the best other score in its row."""
    ordered = np.sort(scores, axis=1)
    best, second = ordered[:, -1:], ordered[:, -2:][:, :1]
    return np.asarray(scores - np.where(scores == best, second, best))


def stack_features(columns: Sequence[Floats], feature_count: int) -> Floats:
    """Return `columns` broadcast to the first one's shape, along a last axis that zeros pad to `feature_count`."""
    features = np.zeros((feature_count, *columns[0].shape), np.float32)
    for feature, column in zip(features, columns, strict=False):
        feature[:] = column
    return np.moveaxis(features, 0, 2)


@dataclass(frozen=True)
class CandidateFeatureExtractor:
    """Finds and describes the candidate translations from `source` to `target`.

    Attributes:
        uses_spelling: If false, every one of `SPELLING_FEATURES` is 0.
    """

    backend: Backend
    source: Index
    target: Index
    statistics: AlignmentStatistics
    uses_spelling: bool

    def extract_candidates(self, queries: Queries, count: int = CANDIDATE_COUNT) -> Candidates:
        """Return the `count` nearest targets of each of `queries` with their `FEATURES`. Rare targets are penalized."""
        offsets = RARITY_PENALTY * self.statistics.order_gate * compute_log_ranks(np.arange(len(self.target.rows)))
        indices, scores = self.backend.top_k(queries.rows, self.target.rows, count, offsets)
        cosines, (distinct, inverse) = scores + offsets[indices], np.unique(indices, return_inverse=True)
        sources, similarities = self._find_nearest_sources(distinct, len(indices) <= MAX_SMALL_BATCH_SIZE)
        targets = _Targets(
            distinct,
            sources,
            similarities,
            (compute_log_ranks(sources).mean(axis=1) - compute_log_ranks(distinct)).clip(-3, 3),
            self._find_source_rows(distinct) if self.uses_spelling else distinct,
            RomanizedWords.from_rows(self.target.vocabulary, distinct) if self.uses_spelling else None,
        )
        features = self.backend.map_parallel(
            lambda block: self._compute_features(queries.select_block(block), targets, inverse[block], cosines[block]),
            split_range(len(indices), QUERY_BLOCK_SIZE),
        )
        return Candidates(indices, cosines, np.concatenate(features))

    def _compute_features(self, queries: Queries, targets: _Targets, inverse: Indices, cosines: Floats) -> Floats:
        """Return the `FEATURES` of the candidates `inverse` (queries, candidates), which index `targets`."""
        distinct, sources, similarities, rank_gaps, source_rows, romanized = targets
        indices, ranks = distinct[inverse], queries.ranks[:, None]
        competitor_columns = (sources[inverse, 0] == ranks) * min(1, sources.shape[1] - 1)
        competitors, competitor_cosines = (
            sources[inverse, competitor_columns],
            similarities[inverse, competitor_columns],
        )
        hubness, density = similarities.mean(axis=1)[inverse], cosines[:, :NEIGHBOUR_COUNT].mean(axis=1, keepdims=True)
        weights = softmax(10 * (csls := 2 * cosines - hubness))
        leaders = indices[np.arange(len(indices)), weights.argmax(axis=1)]
        backward_ranks = (similarities[inverse] > cosines[..., None] + 1e-5).sum(axis=2, dtype=np.float32)
        # One Sinkhorn half-step over the nearest sources. The query is added if it is not among them.
        competition = np.exp(20 * similarities).sum(axis=1)[inverse] * np.exp(-20 * cosines)
        log_distances, rarity = compute_log_distances(cosines), compute_log_ranks(indices) - compute_log_ranks(ranks)
        rarity = rarity.clip(-MAX_LOG_RANK_GAP)
        columns = [
            *(cosines, hubness, cosines - competitor_cosines, np.log1p(backward_ranks), compute_margins(csls), density),
            *(log_distances - compute_log_distances(other) for other in (density, hubness, competitor_cosines)),
            np.log(competition + (backward_ranks == sources.shape[1])),
            self.backend.compute_similarities(self.target.rows[leaders], self.target.rows, indices)
            * (indices != leaders[:, None]),
            *(rarity, rarity.clip(0), _subtract_weighted_mean(rarity, weights)),
            (compute_log_ranks(competitors) - compute_log_ranks(ranks)).clip(-MAX_LOG_RANK_GAP, MAX_LOG_RANK_GAP),
            compute_log_ranks(ranks, RANK_SMOOTHING).clip(max=10),
            _compute_rank_gaps(indices, ranks),
            rank_gaps[inverse],
        ]
        if romanized is not None:
            spelling = self._compare_spellings(queries.words, romanized[inverse], competitors, weights)
            spelling += self._describe_quotations(
                indices, source_rows[inverse], spelling[1], weights, cosines - competitor_cosines
            )
            has_word = np.array([[bool(word)] for word in queries.words])
            columns += [column * has_word for column in spelling]
        return stack_features(columns, len(FEATURES))

    def _find_nearest_sources(self, targets: Indices, is_small_batch: bool) -> Neighbours:
        """Return the `NEIGHBOUR_COUNT` nearest frequent source rows of each of the target rows `targets`.

        The frequent rows are the first `COMPETITOR_VOCABULARY_SIZE`. `is_small_batch` affects only the batch size.
        """
        frequent = self.source.rows[:COMPETITOR_VOCABULARY_SIZE]
        batches = split_range(len(targets), MAX_SMALL_QUERY_COUNT if is_small_batch else 4 * COMPETITOR_VOCABULARY_SIZE)
        results = [self.backend.top_k(self.target.rows[targets[batch]], frequent, NEIGHBOUR_COUNT) for batch in batches]
        return Neighbours(*map(np.concatenate, zip(*results, strict=True)))

    def _compare_spellings(
        self, words: Sequence[str], candidates: RomanizedWords, competitors: Indices, weights: Floats
    ) -> list[Floats]:
        """Return the features from "likeness" to "start shared with the leader", for the query `words`."""
        query_indices, leader_columns = np.arange(len(words))[:, None], weights.argmax(axis=1, keepdims=True)
        queries = RomanizedWords.from_words(words)[query_indices]
        edit_similarities = queries.compute_similarities(candidates)
        return [
            edit_similarities,
            edit_similarities == 1,
            queries.compute_similarities(candidates, Prefix.normalized_similarity),
            edit_similarities.max(axis=1, keepdims=True),
            RomanizedWords.from_rows(self.source.vocabulary, competitors).compute_similarities(candidates),
            candidates.log_lengths - queries.log_lengths,
            _subtract_weighted_mean(candidates.log_lengths, weights),
            queries.is_alphabetic != candidates.is_alphabetic,
            candidates[query_indices, leader_columns].compute_similarities(candidates, Prefix.normalized_similarity)
            * (np.arange(weights.shape[1]) != leader_columns),
        ]

    def _describe_quotations(
        self, indices: Indices, source_rows: Indices, is_copy: Floats, weights: Floats, competitor_margins: Floats
    ) -> list[Floats]:
        """Return the features from "is source word" on, given each candidate's row in the source space, or -1.

        A quoted word is much rarer in the target space than in the source space, and a native word competes with it.
        A name has no such competitor, and a loanword is frequent in both spaces.
        """
        is_source_word = source_rows >= 0
        gaps = _compute_rank_gaps(indices, source_rows) * is_source_word * self.statistics.order_gate
        return [
            *(is_source_word, gaps, gaps * is_copy, np.vecdot(is_source_word, weights)[:, None]),
            np.where(is_source_word, -1, competitor_margins)[:, :CANDIDATE_COUNT].max(axis=1, keepdims=True).clip(-0.3),
            is_source_word[:, :CANDIDATE_COUNT].mean(axis=1, keepdims=True),
        ]

    @cached_property
    def _frequent_source_rows(self) -> dict[str, int]:
        """The first row index of each of the first `COMPETITOR_VOCABULARY_SIZE` source words."""
        words = self.source.vocabulary[:COMPETITOR_VOCABULARY_SIZE]
        return dict(zip(reversed(words), reversed(range(len(words))), strict=True))

    def _find_source_rows(self, targets: Indices) -> Indices:
        """Return the row of the frequent source word that is identical to each of the rows `targets`, or -1."""
        words = self.target.vocabulary.select(targets)
        return np.fromiter(map(self._frequent_source_rows.get, words, repeat(-1)), np.int64)


def _compute_rank_gaps(target_rows: Indices, source_rows: Indices) -> Floats:
    """Return the log ratio of the ranks `target_rows` to `source_rows`, clipped to [-4, 4]."""
    return (compute_log_ranks(target_rows, RANK_SMOOTHING) - compute_log_ranks(source_rows, RANK_SMOOTHING)).clip(-4, 4)


def _subtract_weighted_mean(values: Floats, weights: Floats) -> Floats:
    """Return `values` (queries, candidates) minus each row's mean under `weights`, whose rows sum to 1."""
    return np.asarray(values - np.vecdot(values, weights)[:, None])
