"""The immutable records of an alignment: one for each space, and one for each pair of aligned spaces."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from isogloss.alignment.vector_cache import load_cached_vectors
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.core.progress import ProgressCallback, Record, ignore_progress
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors
from isogloss.evaluation.verdict import Verdict
from isogloss.formats.vectors.reader import read_vector_source
from isogloss.normalize import Transform


@dataclass(frozen=True)
class Provenance:
    """The method, refinement, settings, seed and iteration history of a fit."""

    method: str
    refine: str | None
    settings: dict[str, Any]
    seed: int
    history: list[Record]

    @property
    def uses_spelling(self) -> bool:
        """False if the setting `spelling` is off, as it is for the method `blind`."""
        return bool(self.settings.get("spelling", True))

    @property
    def supports_reranker(self) -> bool:
        """True for unrefined `auto` maps with spelling, which are the kind that the reranker was trained on."""
        return self.method == "auto" and self.refine is None and self.uses_spelling


@dataclass(frozen=True)
class Strategy:
    """The quality and the cost of one way to search the whole index. Figures that need labels are None without them.

    Attributes:
        overlap_at_10: The fraction of the new encoder's ten nearest rows that it retrieves.
        intervals: The 95% confidence interval of each figure, by its attribute's name.
        encoder_calls_per_query: The number of texts that are embedded for one query, with nothing cached.
        encoder_calls_once: The number of documents that remain to be embedded before the first query.
        is_estimated: Whether its ranking includes imputed scores, for rows that the new encoder has not embedded.
        recall_at_10: The mean fraction of a query's relevant documents that are in its top ten.
        ndcg_at_10: The mean normalized discounted cumulative gain of the top ten.
        recall_gain: `recall_at_10` minus the old encoder's. Its interval is paired by query.
        ndcg_gain: The same for `ndcg_at_10`.
    """

    overlap_at_10: float
    intervals: dict[str, tuple[float, float]]
    encoder_calls_per_query: int
    encoder_calls_once: int
    is_estimated: bool
    recall_at_10: float | None = None
    ndcg_at_10: float | None = None
    recall_gain: float | None = None
    ndcg_gain: float | None = None


@dataclass(frozen=True)
class Migration:
    """The comparison of five ways to search the whole index after a change of encoder.

    Attributes:
        overlap_at_10: The fraction of the new encoder's ten nearest neighbours that a mapped search retrieves.
        old_overlap_at_10: The fraction of those neighbours that the old encoder retrieves.
        fetch: The number of candidates that contains 90% of those neighbours, for rescoring by the new encoder.
        gain_from_doubling: The increase in `overlap_at_10` from half of the pairs to all of them, within the sample.
        more_pairs_would_help: Whether that increase justifies embedding more rows with the new encoder.
        pairs: The number of rows that were paired across the two encoders.
        index_rows: The number of rows in the index.
        queries: The number of real queries used. If it is 0, index rows were used as queries.
        advice: The recommended action, as a sentence.
        strategies: The figures for "old", "mapped", "fused", "rescored" and "new". It is empty in a file that
            release 0.2 saved.
        recommendation: The key of the recommended strategy. Without relevance labels it is "old".
        fusion_weight: The weight of the mapped new query in a fused query. The old query has the remainder.
        rescore_depth: The number of candidates that "rescored" embeds with the new encoder.
        fetch_interval: The 95% confidence interval of `fetch`.
        warnings: What was found about the index and the sample that affects the figures.
    """

    overlap_at_10: float
    old_overlap_at_10: float
    fetch: int
    gain_from_doubling: float
    more_pairs_would_help: bool
    pairs: int
    index_rows: int
    queries: int
    advice: str
    strategies: dict[str, Strategy] = field(default_factory=dict)
    recommendation: str = "old"
    fusion_weight: float | None = None
    rescore_depth: int | None = None
    fetch_interval: tuple[int, int] | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PairwiseResult:
    """The result of aligning the space `name` to the space `partner`.

    Attributes:
        partner: The name of the space that was already in the shared space.
        name: The name of the space that was aligned to it.
        matching: The final matching, as (row index in `partner`, row index in `name`).
        verdict: Whether the alignment succeeded, with the evidence.
        added: The provenance of the call to `add`, if that added the space.
        migration: The estimates of `migrate`, if that made the link.
        tuning: The reranker correction fitted on held-out pairs, as a weight for each feature name. It applies from
            the earlier input space to the later one.
    """

    partner: str
    name: str
    matching: Pairs
    verdict: Verdict
    added: Provenance | None = None
    migration: Migration | None = None
    tuning: dict[str, float] | None = None


@dataclass(frozen=True, eq=False)
class FittedSpace:
    """The map of one space into the shared space, and the identity of the vectors that it was fitted on.

    Attributes:
        transform: Maps raw rows to the shared space, normalization included.
        words: The number of aligned rows.
        dimensions: The dimension count of a raw row.
        fingerprint: The hash of the keys and rows of the aligned vectors.
        origin: Their file and read options, or None if they came from memory.
        subwords: Whether that file can compose vectors for out-of-vocabulary words.
        query_transform: Maps raw queries to the shared space, for a cosine search of an index. A space that has one
            is the default source of `Alignment.search`. If it is None, queries are mapped by `transform`.
        document_transform: Maps raw documents that are added to the index of another space, if `migrate` fitted that.
        fusion_transform: Maps a raw query to the vector that is added to the same query's mapped vector from
            another space, if `migrate` fitted that.
    """

    name: str
    transform: Transform
    words: int
    dimensions: int
    fingerprint: str
    origin: VectorSource | None = None
    subwords: bool = False
    query_transform: Transform | None = None
    document_transform: Transform | None = None
    fusion_transform: Transform | None = None

    @classmethod
    def from_vectors(cls, vectors: Vectors, transform: Transform) -> FittedSpace:
        """Return the record for `vectors`, which `transform` maps to the shared space."""
        row_count, subwords = len(vectors), vectors.compose is not None
        return cls(
            vectors.name, transform, row_count, vectors.dimensions, vectors.fingerprint, vectors.origin, subwords
        )

    def is_prefix_of(self, vectors: Vectors) -> bool:
        """Return True if the first `self.words` rows of `vectors` are the aligned vectors."""
        is_compatible = vectors.dimensions == self.dimensions and len(vectors) >= self.words
        return is_compatible and vectors.select(np.arange(self.words)).fingerprint == self.fingerprint

    def is_read_from(self, origin: VectorSource | None) -> bool:
        """Return True if the aligned vectors came from the file of `origin`, and from its column if it names one."""
        if origin is None or self.origin is None or not (origin.path.exists() and self.origin.path.exists()):
            return False
        return origin.path.samefile(self.origin.path) and origin.column in {None, self.origin.column}

    def verify_vectors(self, vectors: Vectors) -> Vectors:
        """Return `vectors` under this space's name, or raise `InputError` if their fingerprint differs."""
        if vectors.fingerprint != self.fingerprint:
            location = vectors.origin.path if vectors.origin else vectors.name
            raise InputError(
                f"{location} does not match the fingerprint of the space {self.name}: it has changed. "
                f"Align again, or name the original with --vectors {self.name}=PATH."
            )
        return vectors.renamed(self.name)

    def read_vectors(self, progress: ProgressCallback = ignore_progress) -> Vectors:
        """Return the aligned vectors from their file, or raise `InputError` if it is missing or has changed."""
        if self.origin is None or not self.origin.path.exists():
            cause = f"are no longer at {self.origin.path}" if self.origin else "did not come from a file"
            raise InputError(f"The vectors of {self.name} {cause}. Name them with --vectors {self.name}=PATH.")
        cached = load_cached_vectors(self.fingerprint, self.origin, self.name)
        return cached or self.verify_vectors(read_vector_source(self.origin, self.name, progress))
