"""Translating words from one space of an alignment to another."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from isogloss.cache import CacheGetOrCompute, compute_uncached
from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Floats, Indices, sigmoid
from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError, check_count, make_unknown_name_error
from isogloss.core.keys import Words
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.evaluation.predictions import Prediction, build_predictions, score_predictions
from isogloss.evaluation.scores import MAX_RANK, Scores, compute_gold_ranks, find_gold_ranks
from isogloss.formats.tables.table_io import write_sheet
from isogloss.reranking.encoder import check_has_words, get_encoder
from isogloss.reranking.features import Candidates, Queries
from isogloss.reranking.model import compute_csls_features
from isogloss.reranking.reranker import Ranked, Reranker, RerankerCorrection
from isogloss.retrieval.hubness import Csls, compute_csls_offsets
from isogloss.retrieval.index import Index
from isogloss.retrieval.rules import Ranker, Retrieval, Rule

type Selection = Literal["best", "mutual", "one-to-one"]

DEFAULT_LEXICON_SIZE = 20_000
QUERY_BATCH_SIZE = 10_000  # words ranked at a time, which bounds memory; set by hand


class Translation(NamedTuple):
    """A word pair, with the estimated probability that it is correct and the cosine of its mapped vectors."""

    source: str
    target: str
    confidence: float
    similarity: float


@dataclass(frozen=True)
class Translator:
    """Translates from `source` to `target`. Hubness offsets and the reranker are computed once and reused.

    Attributes:
        is_trusted: False for a failed alignment, whose confidences are all 0.
        get_or_compute: Returns a named array from the disk cache, or else computes it.
        default_rule: The retrieval rule for calls that name none.
        uses_spelling: Whether the reranker may use spelling features.
        correction: The reranker weights that were fitted on the user's dictionary.
    """

    backend: Backend
    source: Index
    target: Index
    is_trusted: bool = True
    get_or_compute: CacheGetOrCompute = compute_uncached
    default_rule: Rule = "csls"
    uses_spelling: bool = True
    correction: RerankerCorrection = field(default_factory=dict)

    @cached_property
    def _csls(self) -> Csls:
        """The CSLS ranker from source to target, whose offset bounds come from `get_or_compute`."""
        sides = self.backend, self.source.rows, self.target.rows
        return Csls(*sides, bounds=self.get_or_compute("bounds", lambda: Csls(*sides).offsets))

    @cached_property
    def _reranker(self) -> Reranker:
        """The default reranker from source to target, with this alignment's `correction`."""
        reranker = Reranker.from_indexes(
            self.backend, self.source, self.target, self.uses_spelling, self.get_or_compute
        )
        return replace(reranker, correction=self.correction)

    def get_reranker(self, encoder: str | None = None) -> Reranker:
        """Return the ranker of the rule "ranked", which also uses the model `encoder` if that is given."""
        if encoder is None:
            return self._reranker
        check_has_words({side.name: side.vocabulary for side in (self.source, self.target)})
        return replace(self._reranker, encoder=get_encoder(encoder, self.backend.name))

    def get_ranker(self, retrieval: Retrieval = Retrieval()) -> Ranker:
        """Return the ranker of `retrieval` over the target rows."""
        if retrieval == Retrieval():
            return self._csls
        if retrieval.rule == "ranked":
            return self.get_reranker(retrieval.encoder)
        return retrieval.ranker(self.backend, self.source.rows, self.target.rows)

    def translate(
        self, words: Sequence[str], k: int = 5, retrieval: Rule | Retrieval | None = None
    ) -> list[list[Translation]]:
        """Return the `k` best translations of each of `words`, or raise `InputError` if one has no vector."""
        if isinstance(words, str) or not all(isinstance(word, str) for word in words):
            raise InputError(f"words must be a list of strings, got {words!r:.60}.")
        rule = Retrieval.of(retrieval, usual=self.default_rule)
        return self.translate_rows(words, np.array([self._get_query_row(word) for word in words]), k, rule)

    def translate_rows(
        self, words: Sequence[str], rows: Floats, k: int, retrieval: Retrieval
    ) -> list[list[Translation]]:
        """Return the `k` best translations of each of `words`, given their mapped unit `rows`."""
        check_count("k", k, 1)
        if not len(words):
            return []
        oov_rank = len(self.source.rows)
        ranks = np.array([oov_rank if (row := self.source.vocabulary.find(word)) is None else row for word in words])
        batches = Queries(self.backend.to_device(rows), words, ranks).split_batches(
            1 + QUERY_BATCH_SIZE // (1 + k // 32)
        )
        results = (
            self._make_translations(batch.words, self._rank_candidates(batch, k, retrieval)) for batch in batches
        )
        return list(chain.from_iterable(results))

    def evaluate(self, dictionary: Dictionary, retrieval: Retrieval = Retrieval(), exact: bool = False) -> Scores:
        """Return the accuracy of `retrieval` on the gold `dictionary`. `exact` is passed to `Dictionary.resolve`."""
        return score_predictions(self.predict_gold(dictionary, retrieval, exact))

    def predict_gold(self, dictionary: Dictionary, retrieval: Retrieval, exact: bool = False) -> list[Prediction]:
        """Return the top translation and the gold rank under `retrieval` of each source word of `dictionary`."""
        vocabularies = self.source.vocabulary, self.target.vocabulary
        gold = dictionary.resolve(*vocabularies, exact, (self.source.name, self.target.name))
        if retrieval.rule == "ranked":  # needs the queries' row indices, for their spelling and frequency rank
            queries = Queries.from_index(self.source, row_indices := np.unique(gold.pairs.source))
            retrieved = self._rank_candidates(queries, MAX_RANK, retrieval).indices
            ranks, top_indices = find_gold_ranks(gold.pairs, row_indices, retrieved), retrieved[:, 0]
        else:
            _, ranks, top_indices = compute_gold_ranks(self.get_ranker(retrieval), self.source.rows, gold.pairs)
        return build_predictions(gold, *vocabularies, ranks, top_indices)

    def lexicon(
        self,
        words: int | None = DEFAULT_LEXICON_SIZE,
        selection: Selection = "best",
        progress: ProgressCallback = ignore_progress,
        pinned: Pairs = NO_PAIRS,
        retrieval: Retrieval | None = None,
    ) -> list[Translation]:
        """Return the best translation of each of the most frequent source words.

        Args:
            words: The number of source words. None or 0 means all.
            selection: "mutual" keeps only mutual best matches. "one-to-one" maximizes the total cosine of an
                assignment to the first `words` target rows.
            progress: Called after each batch.
            pinned: (source row, target row) pairs that a one-to-one assignment must contain.
            retrieval: None means `default_rule`.
        """
        if selection not in get_args(Selection.__value__):
            raise make_unknown_name_error("selection", selection, get_args(Selection.__value__))
        word_count = check_count("words", 0 if words is None else words) or None
        rule = Retrieval.of(retrieval, usual=self.default_rule)
        row_indices, assigned = np.arange(len(self.source.rows))[:word_count], None
        if selection == "one-to-one":
            if rule.encoder:
                raise InputError("selection='one-to-one' maximizes cosines only, and would ignore the encoder.")
            from isogloss.matching.assignment import solve_assignment  # deferred, because it imports numba

            progress(Progress("assigning words", 0))
            sides = self.source.rows[: len(row_indices)], self.target.rows[:word_count]
            assigned = solve_assignment(self.backend, *sides, pinned.within(*map(len, sides)).one_to_one()).columns
            row_indices = row_indices[assigned >= 0]
        find_sources = self._make_backward_search(rule) if selection == "mutual" else None
        entries: list[Translation] = []
        for start in range(0, len(row_indices), QUERY_BATCH_SIZE):
            queries = Queries.from_index(self.source, batch := row_indices[start : start + QUERY_BATCH_SIZE])
            ranked = (
                self._rank_candidates(queries, 1, rule)
                if assigned is None
                else self._score_candidates(self.describe_assignment(queries.rows, assigned[batch]), 1)
            )
            is_kept = np.ones(len(batch)) if find_sources is None else find_sources(ranked.indices[:, 0]) == batch
            entries += [best for (best,) in compress(self._make_translations(queries.words, ranked), is_kept)]
            progress(Progress("translating", start + len(batch), len(row_indices)))
        return entries

    def _make_backward_search(self, retrieval: Retrieval) -> Callable[[Indices], Indices]:
        """Return a function from target row indices to the index of each one's best source row under `retrieval`."""
        if retrieval.rule == "ranked":
            reranker = self.get_reranker(retrieval.encoder).reverse_direction()
            return lambda targets: reranker.rank_candidates(Queries.from_index(self.target, targets), 1).indices[:, 0]
        ranker = retrieval.ranker(self.backend, self.target.rows, self.source.rows)
        return lambda targets: ranker.top_k(self.target.rows[targets], 1).indices[:, 0]

    def _get_query_row(self, word: str) -> Floats:
        """Return the mapped unit row of `word`, composed from subwords if necessary, or raise `InputError`."""
        if (row := self.source.vocabulary.find(word)) is not None:
            return np.asarray(self.backend.to_host(self.source.rows[row : row + 1])[0])
        if self.source.compose is not None and (composed := self.source.compose(word)).any():
            return composed
        raise InputError(self.format_oov_message(word))

    def format_oov_message(self, word: str, is_hinted: bool = True) -> str:
        """Return the error message for the out-of-vocabulary `word`, with close spellings if `is_hinted`."""
        words, hint = self.source.vocabulary, ""
        if is_hinted and isinstance(words, Words):
            matches = process.extract(word, words.listed, scorer=Levenshtein.distance, score_cutoff=2, limit=3)
            hint = f" Close spellings: {', '.join(match for match, _, _ in matches)}." if matches else ""
        if self.target.vocabulary.find(word) is not None:
            hint += f" It is a word of {self.target.name}: try --from {self.target.name}."
        return f"{self.source.name} has no vector for {word!r} among its {len(words):,} words.{hint}"

    def compute_similarity(self, word: str, translation: str) -> float | None:
        """Return the cosine of the source `word` and the target `translation`, or None if either has no vector."""
        i, j = self.source.vocabulary.find(word), self.target.vocabulary.find(translation)
        if i is None or j is None:
            return None
        return float(self.backend.to_host(self.source.rows[i]) @ self.backend.to_host(self.target.rows[j]))

    def _rank_candidates(self, queries: Queries, k: int, retrieval: Retrieval) -> Ranked:
        """Return the `k` best targets of each of `queries` under `retrieval`, with their log odds and cosines."""
        if retrieval.rule == "ranked":
            return self.get_reranker(retrieval.encoder).rank_candidates(queries, k)
        return self._score_candidates(self.retrieve_candidates(queries.rows, max(k, 2), retrieval), k)

    def retrieve_candidates(self, queries: DeviceMatrix, k: int, retrieval: Retrieval) -> Candidates:
        """Return the `k` best targets of `queries`, with `CSLS_FEATURES`, under a `retrieval` other than "ranked"."""
        if retrieval == Retrieval():
            neighbours, offsets = self._csls.search_with_query_offsets(queries, k)
        else:
            neighbours = self.get_ranker(retrieval).top_k(queries, k)
            cosines = self.backend.top_k(queries, self.target.rows, self._csls.k).scores
            offsets = compute_csls_offsets(cosines, self._csls.k)
        return self._describe_candidates(queries, neighbours.indices, offsets)

    def describe_assignment(self, queries: DeviceMatrix, assigned: Indices) -> Candidates:
        """Return each query's `assigned` target row and the best other target by CSLS, with `CSLS_FEATURES`."""
        (top_two, _), offsets = self._csls.search_with_query_offsets(queries, 2)
        competitors = np.where(top_two[:, 0] == assigned, top_two[:, -1], top_two[:, 0])
        return self._describe_candidates(queries, np.c_[assigned, competitors], offsets)

    def _describe_candidates(self, queries: DeviceMatrix, indices: Indices, query_offsets: Floats) -> Candidates:
        """Return the target rows `indices` with `CSLS_FEATURES`, given the CSLS offsets of `queries`."""
        cosines = self.backend.compute_similarities(queries, self.target.rows, indices)
        hubness, density = 2 * self._csls.compute_exact_offsets(indices), 2 * query_offsets[:, None]
        return Candidates(indices, cosines, compute_csls_features(cosines, hubness, density))

    def _score_candidates(self, candidates: Candidates, k: int) -> Ranked:
        """Return the first `k` columns of `candidates`, with the log odds that the confidence network gives them."""
        model, statistics = self._reranker.model, self._reranker.extractor.statistics
        log_odds = model.confidence.compute_scores(
            model.build_confidence_inputs(candidates.features[:, :k], statistics)
        )
        return Ranked(candidates.indices[:, :k], log_odds, candidates.cosines[:, :k])

    def _make_translations(self, words: Iterable[str], ranked: Ranked) -> list[list[Translation]]:
        """Return one list of translations for each of `words`, from the corresponding row of `ranked`."""
        columns = ranked.indices.tolist(), (self.is_trusted * sigmoid(ranked.scores)).tolist(), ranked.cosines.tolist()
        targets = self.target.vocabulary
        return [
            [Translation(word, targets[j], confidence, cosine) for j, confidence, cosine in zip(*row, strict=True)]
            for word, *row in zip(words, *columns, strict=True)
        ]


def write_lexicon(
    entries: Iterable[Sequence[Any]],
    path: Path,
    columns: Sequence[str] = Translation._fields,
    names: Sequence[str] = ("source", "target"),
) -> None:
    """Write `entries`, which are translations or glossary entries, to the table `path` under the header `columns`.

    `names` are those of the two spaces, which give a TBX file its languages.
    """

    def round_or_none(value: float | None, digits: int) -> float | None:
        return None if value is None or math.isnan(value) else round(value, digits)

    rows = (
        (source, target, round_or_none(confidence, 3), round_or_none(similarity, 4), *extra_cells)
        for source, target, confidence, similarity, *extra_cells in entries
    )
    write_sheet(path, columns, rows, names)
