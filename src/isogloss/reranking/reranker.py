"""The retrieval rule "ranked", which scores a word's candidates with a small network. See docs/ranking.md."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from isogloss.cache import CacheGetOrCompute, compute_uncached
from isogloss.compute import Backend, DeviceMatrix, Neighbours
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices
from isogloss.core.keys import has_word_keys
from isogloss.core.pairs import Pairs
from isogloss.reranking.encoder import Encoder
from isogloss.reranking.features import (
    CANDIDATE_COUNT,
    FEATURES,
    QUERY_BLOCK_SIZE,
    CandidateFeatureExtractor,
    Candidates,
    Queries,
)
from isogloss.reranking.model import RerankerModel, fit_linear_weights, load_default_model
from isogloss.reranking.spelling import remove_quoted_pairs
from isogloss.reranking.statistics import AlignmentStatistics
from isogloss.retrieval.index import Index

type RerankerCorrection = dict[str, float]
"""A linear term that is added to the network's score, as a weight for each of `CORRECTION_TERMS`. The default is 0."""

CORRECTION_TERMS = (*FEATURES, "shipped score", "bias")  # alignment files store these names

# These constants were set by hand.
L2_PENALTY = 30.0  # on the weights of a correction
MAX_ENCODED_CANDIDATES = 8  # for each query
MAX_ENCODED_SCORE_GAP = 5.0  # a candidate whose log odds are further below the best one's is not encoded
BASELINE_WORDS = slice(-32, None)  # of the first 2,000 words of each space; they give the cosine of unrelated words


class Ranked(NamedTuple):
    """Each query's target row `indices`, best first, their log odds `scores` and their `cosines`, all (queries, k)."""

    indices: Indices
    scores: Floats
    cosines: Floats


@dataclass(frozen=True)
class Reranker:
    """Ranks the candidates of `extractor` by the scores of `model`, adjusted by `correction` and `encoder`."""

    extractor: CandidateFeatureExtractor
    correction: RerankerCorrection = field(default_factory=dict)
    encoder: Encoder | None = None
    model: RerankerModel = field(default_factory=load_default_model)

    @classmethod
    def from_indexes(
        cls,
        backend: Backend,
        source: Index,
        target: Index,
        uses_spelling: bool,
        get_or_compute: CacheGetOrCompute = compute_uncached,
    ) -> Reranker:
        """Return the default reranker from `source` to `target`. `get_or_compute` caches their statistics."""
        uses_spelling = uses_spelling and has_word_keys(source.vocabulary, target.vocabulary)
        statistics = AlignmentStatistics.from_indexes(backend, source, target, uses_spelling, get_or_compute)
        return cls(CandidateFeatureExtractor(backend, source, target, statistics, uses_spelling))

    def rank_candidates(self, queries: Queries, k: int) -> Ranked:
        """Return the `k` best translations of each of `queries`.

        Only the nearest `CANDIDATE_COUNT` targets, or `k` if that is more, are scored.
        """
        candidates = self.extractor.extract_candidates(queries, max(k, CANDIDATE_COUNT))
        scores = self.score_candidates(queries, candidates)
        if self.correction:
            weights = np.array([self.correction.get(name, 0) for name in CORRECTION_TERMS], np.float32)
            scores = scores + self._build_correction_terms(queries, candidates, scores) @ weights
        if self.encoder:
            scores = self.compute_encoder_features(queries, candidates, scores) @ self.model.encoder_weights
        best = np.arange(len(scores))[:, None], np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return Ranked(candidates.indices[best], scores[best], candidates.cosines[best])

    def top_k(self, queries: DeviceMatrix, k: int, until: Pairs | None = None) -> Neighbours:
        """Return the `k` best targets for `queries`, which are mapped rows that belong to no known word.

        Spelling is not used, and each query takes the frequency rank of its nearest source row. For rows of the
        source index, call `rank_candidates` with `Queries.from_index`.
        """
        ranks = self.extractor.backend.top_k(queries, self.extractor.source.rows, 1).indices[:, 0]
        return Neighbours(*self.rank_candidates(Queries(queries, [""] * len(ranks), ranks), k)[:2])

    def score_candidates(self, queries: Queries, candidates: Candidates) -> Floats:
        """Return the network's log odds for the `candidates` of `queries`, with shape (queries, candidates)."""

        def score_block(block: slice) -> Floats:
            rows = Candidates(candidates.indices[block], candidates.cosines[block], candidates.features[block])
            inputs = self._build_inputs(queries.select_block(block), rows, self.extractor.statistics.spelling_gate)
            return self.model.reranker.compute_scores(inputs)

        return np.concatenate(map_parallel(score_block, split_range(len(queries.words), QUERY_BLOCK_SIZE)))

    def _build_inputs(self, queries: Queries, candidates: Candidates, spelling_gate: float) -> Floats:
        """Return the network's inputs, with `spelling_gate` for queries that have a word and 0 for the others."""
        statistics = np.tile(self.extractor.statistics, (len(queries.words), 1))
        statistics[:, 1] = [spelling_gate if word else 0 for word in queries.words]
        return self.model.build_reranker_inputs(candidates.features, statistics)

    def _build_correction_terms(self, queries: Queries, candidates: Candidates, scores: Floats) -> Floats:
        """Return `CORRECTION_TERMS`. Spelling is not gated, since the user's pairs show how well it corresponds."""
        inputs = self._build_inputs(queries, candidates, self.extractor.uses_spelling)
        return np.dstack([inputs[..., : len(FEATURES)], scores / 2, np.ones_like(scores)])

    def compute_encoder_features(self, queries: Queries, candidates: Candidates, scores: Floats) -> Floats:
        """Return the terms that `encoder_weights` combines, with shape (queries, candidates, 6).

        They are `scores`, the encoder's similarity (0 for unrelated words and 1 for the same word), its gap to the best
        candidate's, the edit similarity, whether the words are identical, and a constant.

        Only the top `MAX_ENCODED_CANDIDATES` within `MAX_ENCODED_SCORE_GAP` of the best score are encoded. The others
        have the similarity 0.
        """
        assert self.encoder is not None
        source, target = self.extractor.source.vocabulary, self.extractor.target.vocabulary
        top_scores = -np.sort(-scores, axis=1)[:, :MAX_ENCODED_CANDIDATES]
        rows, columns = np.nonzero(scores >= np.maximum(top_scores[:, -1:], top_scores[:, :1] - MAX_ENCODED_SCORE_GAP))
        distinct, inverse = np.unique(candidates.indices[rows, columns], return_inverse=True)
        baseline = np.vecdot(*(self.encoder(side[:2000][BASELINE_WORDS]).mean(axis=0) for side in (source, target)))
        cosines = np.vecdot(self.encoder(queries.words)[rows], self.encoder(target.select(distinct).listed)[inverse])
        similarities = np.zeros_like(scores)
        similarities[rows, columns] = (cosines - baseline) / max(1 - baseline, 1e-3)
        similarities *= np.array([[bool(word)] for word in queries.words])
        spelling = (candidates.features[..., FEATURES.index(name)] for name in ("likeness", "identity"))
        gaps = similarities.max(axis=1, keepdims=True) - similarities
        return np.dstack([scores, similarities, gaps, *spelling, np.ones_like(scores)])

    def reverse_direction(self) -> Reranker:
        """Return the reranker from the target to the source, without the correction, which has one direction."""
        forward = self.extractor
        backward = self.from_indexes(forward.backend, forward.target, forward.source, forward.uses_spelling)
        return replace(self, extractor=backward.extractor, correction={})

    def fit_correction(self, queries: Queries, gold: Pairs) -> RerankerCorrection:
        """Return the correction that fits `gold`, the translations of `queries`, which the map must not have seen.

        The weights of `CORRECTION_TERMS` are fitted with the penalty `L2_PENALTY`, without pairs that copy quoted
        words.
        """
        candidates = self.extractor.extract_candidates(queries)
        scores = self.score_candidates(queries, candidates)
        gold = remove_quoted_pairs(gold, self.extractor.source.vocabulary, self.extractor.target.vocabulary)
        terms = self._build_correction_terms(queries, candidates, scores)
        weights = fit_linear_weights(scores, terms, gold.holds(queries.ranks, candidates.indices), L2_PENALTY)
        return {name: round(float(weight), 5) for name, weight in zip(CORRECTION_TERMS, weights, strict=True)}
