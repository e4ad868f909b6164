"""The retrieval rules, which rank target rows for a mapped source row."""

import os
from dataclasses import dataclass, replace
from itertools import batched
from typing import Literal, Protocol, get_args

import numpy as np

from isogloss.compute import Backend, DeviceMatrix, Neighbours
from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats, Indices
from isogloss.core.errors import InputError, check_count, make_unknown_name_error
from isogloss.core.pairs import Pairs
from isogloss.formats.files.inputs import PathLike
from isogloss.retrieval.hubness import Csls, InvertedSoftmax

type Rule = Literal["csls", "nn", "invnn", "invsoftmax", "ranked"]
RULES = get_args(Rule.__value__)
# Both bound the memory of invnn, and are set by hand.
STRIP_ROWS = 128  # targets whose similarities to all sources one thread holds
STRIP_BATCH_SIZE = 16  # strips that are scored between two merges of the top k


class Ranker(Protocol):
    """A retrieval rule that is bound to a target matrix."""

    def top_k(self, queries: DeviceMatrix, k: int, until: Pairs | None = None) -> Neighbours:
        """Return the indices and scores of the `k` best targets for each of the mapped unit rows `queries`.

        `until` holds (query index, target index) pairs. A query's list may be inexact after its first such target.
        """


@dataclass(frozen=True)
class Retrieval:
    """A retrieval rule and its parameters.

    Attributes:
        rule: "csls", "nn", "invnn", "invsoftmax" or "ranked".
        k: The neighbourhood size of "csls".
        beta: The inverse temperature of "invsoftmax".
        sample: The number of source rows that normalize "invsoftmax". None means all.
        seed: The random seed for that sample.
        encoder: The name or directory of a sentence-transformers model whose similarities "ranked" also uses.
    """

    rule: Rule = "csls"
    k: int = 10
    beta: float = 1.0
    sample: int | None = None
    seed: int = 0
    encoder: str | None = None

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise make_unknown_name_error("retrieval rule", self.rule, RULES)
        if self.encoder is not None and self.rule != "ranked":
            raise InputError(f"The rule {self.rule!r} would ignore the encoder. encoder requires the rule 'ranked'.")
        check_count("The CSLS neighbourhood k", self.k)
        check_count("sample", 1 if self.sample is None else self.sample, 1)
        check_count("seed", self.seed)
        if not 0 < self.beta < 1e6:
            raise InputError(f"The inverse temperature beta must be > 0 and < 1e6, got {self.beta}.")

    @classmethod
    def of(cls, retrieval: Rule | Retrieval | None, encoder: PathLike | None = None, usual: Rule = "csls") -> Retrieval:
        """Return `retrieval`, which may be a rule name, as a `Retrieval`, with `encoder` set if that is given.

        None means "ranked" if there is an `encoder`, and otherwise the rule `usual`.
        """
        rule = retrieval if isinstance(retrieval, Retrieval) else cls(retrieval or ("ranked" if encoder else usual))
        return rule if encoder is None else replace(rule, encoder=os.fspath(encoder))

    def ranker(self, backend: Backend, sources: DeviceMatrix, targets: DeviceMatrix) -> Ranker:
        """Return a ranker over the unit rows `targets`, with hubness from `sources`. "ranked" is not supported."""
        assert self.rule != "ranked"
        if self.rule == "invnn":
            return _InvertedNeighbours(backend, sources, targets)
        if self.rule == "invsoftmax":
            if self.sample is not None:
                sources = sources[np.random.default_rng(self.seed).integers(len(sources), size=self.sample)]
            return InvertedSoftmax(backend, sources, targets, self.beta)
        if self.rule == "csls" and self.k:
            return Csls(backend, sources, targets, self.k)
        return _NearestNeighbours(backend, targets)


@dataclass(frozen=True)
class _NearestNeighbours:
    """Ranks targets by cosine."""

    backend: Backend
    targets: DeviceMatrix

    def top_k(self, queries: DeviceMatrix, k: int, until: Pairs | None = None) -> Neighbours:
        """Return the `k` targets with the largest dot products, of shape (queries, k). `until` is unused."""
        return self.backend.top_k(queries, self.targets, k)


@dataclass(frozen=True)
class _InvertedNeighbours:
    """Ranks each target by the query's rank among that target's source neighbours (Dinu et al. 2015).

    A rank has no cheap bound, so this rule computes the full similarity matrix, in strips of targets.
    """

    backend: Backend
    sources: DeviceMatrix
    targets: DeviceMatrix

    def top_k(self, queries: DeviceMatrix, k: int, until: Pairs | None = None) -> Neighbours:
        """Return the `k` targets that rank each query highest among the sources, of shape (queries, k).

        A score is minus the number of sources that are closer to the target than the query is, plus a term in (-0.5,
        0.5) that breaks ties by similarity. `until` is unused.
        """

        def score_strip(strip: slice) -> tuple[Indices, Floats]:
            """Return the indices and the scores of the targets in `strip`, each of shape (queries, strip rows)."""
            source_scores = self.backend.compute_product(self.targets[strip], self.sources)
            source_scores.sort(axis=1)
            query_scores = self.backend.compute_product(self.targets[strip], queries)
            # The tolerance stops a query that is also a source row from ranking below itself through rounding.
            lower_counts = np.array(
                [np.searchsorted(a, b + 1e-6) for a, b in zip(source_scores, query_scores, strict=True)]
            )
            # The arctan term lies in (-0.5, 0.5), so similarity only breaks ties between equal ranks.
            scores = (lower_counts - len(self.sources) + np.arctan(query_scores.astype(np.float64)) / 4).T
            return np.broadcast_to(np.arange(strip.start, strip.stop), scores.shape), scores

        indices, scores = np.empty((len(queries), 0), np.int64), np.empty((len(queries), 0))
        for strips in batched(split_range(len(self.targets), STRIP_ROWS), STRIP_BATCH_SIZE, strict=False):
            indices, scores = map(
                np.hstack, zip((indices, scores), *self.backend.map_parallel(score_strip, strips), strict=True)
            )
            best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
            indices, scores = np.take_along_axis(indices, best, 1), np.take_along_axis(scores, best, 1)
        return Neighbours(indices, scores)
