"""The queries on which strategies are measured: loading them, attaching their labels, and checking their pairing."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isogloss.core.arrays import Floats, Indices
from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.wordlists.qrels import Qrels, read_qrels
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.migration.metrics import RelevanceLabels
from isogloss.migration.old_index import OldIndex, load_space
from isogloss.migration.sample import compute_partner_ranks
from isogloss.pipeline.inputs import join_rows

log = logging.getLogger(__name__)

type QrelsLike = PathLike | Mapping[str, Mapping[str, int]]

# These constants were set by hand.
MAX_LABELLED_QUERIES, MAX_UNLABELLED_QUERIES = 5000, 1000
MIN_QUERY_COUNT = 5
PARTNER_QUANTILE = 0.25  # a query is matched if its partner ranks within this fraction, which is also the chance rate
MAX_UNMATCHED_EXCESS = 0.15  # the fraction of queries that may be unmatched, beyond that of held-out index rows


@dataclass(frozen=True)
class QuerySet:
    """The same queries under both encoders.

    Attributes:
        old: (queries, old dimensions) Raw vectors.
        new: (queries, new dimensions) Raw vectors.
        labels: Their relevant documents, if those are known.
        source_rows: (queries,) Their row indices, if index rows are used in the absence of real queries.
    """

    old: Floats
    new: Floats
    labels: RelevanceLabels | None = None
    source_rows: Indices | None = None

    def check_dimensions(self, old_dimensions: int, new_dimensions: int) -> None:
        """Raise `InputError` unless the queries have the dimension counts of the old and the new rows."""
        expected, actual = (old_dimensions, new_dimensions), (self.old.shape[1], self.new.shape[1])
        if actual != expected:
            hint = " The query files are swapped." * (actual[::-1] == expected)
            raise InputError(f"The old and new rows have {expected} dimensions, but the queries have {actual}.{hint}")

    def get_grades(self, rows: Indices) -> Indices:
        """Return the relevance grade of each of the index `rows` (queries, candidates). Without labels, all are 0."""
        return np.zeros(rows.shape, np.int32) if self.labels is None else self.labels.get_grades(rows)


def load_qrels(qrels: QrelsLike) -> Qrels:
    """Return the positive grades of `qrels` by query id and document id, omitting the queries that have none."""
    try:
        parsed = read_qrels(Path(qrels)) if isinstance(qrels, str | os.PathLike) else qrels
        positive = {str(q): {str(d): int(g) for d, g in grades.items() if g >= 1} for q, grades in parsed.items()}
    except (AttributeError, TypeError) as error:
        raise InputError(f"qrels must be a path or {{query id: {{document id: grade}}}} ({error}).") from error
    return {query: grades for query, grades in positive.items() if grades}


def load_query_vectors(queries: Sequence[object]) -> tuple[list[str], Floats, Floats]:
    """Return the ids, the old vectors and the new vectors of `queries`, a pair of files or in-memory objects."""
    if isinstance(queries, str | os.PathLike) or len(queries) != 2:
        raise InputError("queries must be a pair: the queries under the old encoder, and under the new encoder.")
    old, new = load_space(queries[0], "the old queries"), load_space(queries[1], "the new queries")
    pairs = join_rows(old, new)
    keyed, rows = (new, pairs.target) if isinstance(old.vocabulary, RowNumbers) else (old, pairs.source)
    return keyed.vocabulary.select(rows).listed, old.rows[pairs.source], new.rows[pairs.target]


def select_queries(
    ids: Sequence[str], qrels: Qrels | None, index: OldIndex, rng: np.random.Generator
) -> tuple[Indices, RelevanceLabels | None]:
    """Return the positions in `ids` of the queries to measure on, in random order, and their labels.

    With `qrels`, only labelled queries are used. Raise `InputError` if its ids fit neither `ids` nor `index`.

    The limit is `MAX_LABELLED_QUERIES` with `qrels` and `MAX_UNLABELLED_QUERIES` without. Fewer than `MIN_QUERY_COUNT`
    raise `InputError`.
    """
    positions = rng.permutation(np.flatnonzero([qrels is None or query in qrels for query in ids]))
    positions = positions[: MAX_UNLABELLED_QUERIES if qrels is None else MAX_LABELLED_QUERIES]
    if len(positions) < MIN_QUERY_COUNT:
        detail = "" if qrels is None else f" with labels: the queries have ids like {ids[:2]}, and qrels {[*qrels][:2]}"
        raise InputError(f"At least {MIN_QUERY_COUNT} queries are required, got {len(positions)}{detail}.")
    if qrels is None:
        return positions, None
    grades = [qrels[ids[position]] for position in positions]
    keys = list(dict.fromkeys(key for by_key in grades for key in by_key))
    rows = index.find_rows(keys)
    if (rows < 0).all():
        raise InputError(
            f"No document id of qrels, such as {keys[0]!r}, is a key of the index. --key names its column."
        )
    if (rows < 0).any():
        log.warning(
            f"{np.sum(rows < 0):,} of {len(keys):,} relevant documents are not in the index, and count as missed."
        )
    return positions, RelevanceLabels(grades, dict(zip(keys, rows.tolist(), strict=True)))


def measure_match_rate(maps: EncoderMaps, old: Floats, new: Floats) -> float:
    """Return the fraction of the rows of `new` whose partner in `old` ranks in the top `PARTNER_QUANTILE` of `old`.

    Row i of `new` is the partner of row i of `old`, and the search goes through `maps`. Only the first
    `MAX_UNLABELLED_QUERIES` rows of each are used.
    """
    old, new = old[:MAX_UNLABELLED_QUERIES], new[:MAX_UNLABELLED_QUERIES]
    return float(np.mean(compute_partner_ranks(maps, old, new) < PARTNER_QUANTILE * len(old)))


def check_query_pairs(queries: QuerySet, maps: EncoderMaps, expected_rate: float) -> None:
    """Raise `InputError` if `queries` are swapped or misordered. Correct pairs have the match rate `expected_rate`.

    The tolerance on `measure_match_rate` is `MAX_UNMATCHED_EXCESS` plus two standard errors.
    """
    rate, count = measure_match_rate(maps, queries.old, queries.new), min(len(queries.old), MAX_UNLABELLED_QUERIES)
    tolerance = MAX_UNMATCHED_EXCESS + 1 / count**0.5  # two standard errors of a proportion, at most
    if queries.old.shape == queries.new.shape and measure_match_rate(maps, queries.new, queries.old) > rate + tolerance:
        raise InputError("The query files are swapped. Pass the old encoder's first, as in --queries OLD NEW.")
    if rate < expected_rate - tolerance:
        raise InputError(
            f"The old and new queries do not correspond: {rate:.0%} match their partner, against {expected_rate:.0%} "
            "of index rows. Both must hold the same queries with the same ids or in the same order, "
            "embedded by the same encoders as the rows."
        )
