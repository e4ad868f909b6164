"""The statistics and examples that the HTML report shows."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Indel

from isogloss.alignment.records import PairwiseResult
from isogloss.alignment.result import Alignment
from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.core.dictionary import Dictionary
from isogloss.core.progress import Record
from isogloss.evaluation.scores import Scores, compute_gold_ranks
from isogloss.normalize import compute_principal_axes
from isogloss.translation.translator import Translation, Translator

# These constants were set by hand.
CURVE_POINTS = 200
MAX_CURVE_COUNT = 24
HUB_VOCABULARY_SIZE = 5000
FREQUENCY_BANDS = 5
MAX_ERROR_COUNT = 15
OVERLAP_ROWS = 2000
OVERLAP_K = 10
FUNCTION_WORD_COUNT = 150  # roughly this many of the most frequent words are function words or punctuation
PLANE_RADIUS = 0.7  # of unit rows' first two principal coordinates


class Curve(NamedTuple):
    """One stage's objective, with `heights` scaled to run from 0 to 1."""

    stage: str
    iterations: int
    seconds: float
    first: float
    last: float
    heights: list[float]


def summarize_stages(history: list[Record]) -> list[Curve]:
    """Return a curve for each of the last stages in `history`. Each has its own scale, which includes zero.

    There are at most `MAX_CURVE_COUNT` curves, each subsampled to at most `CURVE_POINTS` points.
    """
    stages = []
    for (stage, _), group in groupby(enumerate(history), lambda item: (item[1].stage, item[0] - item[1].iteration)):
        records = [record for _, record in group]
        values = np.array([record.objective for record in records])
        heights = ((values - values.min(initial=0)) / (np.ptp([0, *values]) or 1))[:: 1 + len(values) // CURVE_POINTS]
        stages.append(
            Curve(stage, len(values), sum(r.seconds for r in records), values[0], values[-1], heights.tolist())
        )
    return stages[-MAX_CURVE_COUNT:]


def project_pairs(x: Floats, y: Floats) -> list[list[float]]:
    """Return (x1, y1, x2, y2) in the unit square for each pair of rows of `x` and `y`, projected by PCA.

    The scale is fixed: a coordinate beyond `PLANE_RADIUS` from the centre is clipped to the edge.
    """
    width = max(x.shape[1], y.shape[1])
    both = np.vstack(
        [np.pad(normalize_rows(rows - rows.mean(axis=0)), [(0, 0), (0, width - rows.shape[1])]) for rows in (x, y)]
    )
    plane = both @ compute_principal_axes(both)[1][:, :2]
    plane = (0.5 + plane / (2 * PLANE_RADIUS)).clip(0, 1)
    return list(np.hstack(np.split(plane, 2)).tolist())


def split_content_words(translations: list[Translation]) -> tuple[list[Translation], list[Translation]]:
    """Split `translations`, most frequent first, into those of content words and the rest.

    A content word has a letter, and is not among the first `FUNCTION_WORD_COUNT`, or the first quarter if fewer.
    """
    first = min(FUNCTION_WORD_COUNT, len(translations) // 4)
    is_content = [
        rank >= first and any(map(str.isalpha, translation.source)) for rank, translation in enumerate(translations)
    ]
    content, rest = ([t for t, kind in zip(translations, is_content, strict=True) if kind == k] for k in (True, False))
    return (content, rest) if content else (rest, [])


def sample_evenly[Item](items: list[Item], count: int) -> list[Item]:
    """Return `count` evenly spaced `items`. The first ones alone would overstate the quality of an alignment."""
    return items[:: max(1, len(items) // count)][:count]


def compute_histogram(values: Floats, bin_count: int = 5) -> list[tuple[float, float, float]]:
    """Return (lower edge, upper edge, fraction of `values`) for `bin_count` equal bins on [0, 1]."""
    counts, edges = np.histogram(values, np.arange(bin_count + 1) / bin_count)
    return list(zip(edges[:-1].tolist(), edges[1:].tolist(), (counts / len(values)).tolist(), strict=True))


def compute_neighbour_overlaps(alignment: Alignment, link: PairwiseResult) -> Floats:
    """Return, for matched pairs of `link`, the fraction of a row's ten neighbours that its mapped partner finds.

    The pairs are an evenly spaced sample of at most `OVERLAP_ROWS`, and neighbours are searched within that sample.
    """
    pairs = link.matching.one_to_one()
    pairs = pairs[:: 1 + len(pairs) // OVERLAP_ROWS]
    partner_rows, linked_rows = (
        alignment.vectors(link.partner).rows[pairs.source],
        alignment.vectors(link.name).rows[pairs.target],
    )

    def find_nearest(queries: Floats, rows: Floats) -> Indices:
        cosines = normalize_rows(queries) @ normalize_rows(rows).T
        np.fill_diagonal(cosines, -np.inf)
        return np.argsort(-cosines, axis=1)[:, : min(OVERLAP_K, len(rows) - 1)]

    expected, actual = (
        find_nearest(partner_rows, partner_rows),
        find_nearest(alignment.map(linked_rows, link.name), alignment.map(partner_rows, link.partner)),
    )
    return np.asarray((expected[:, :, None] == actual[:, None]).any(axis=2).mean(axis=1))


def find_hubs(translator: Translator, count: int = 10) -> list[tuple[str, int, list[str]]]:
    """Return (target word, source count, example sources) for the `count` targets nearest to the most sources.

    It searches the first `HUB_VOCABULARY_SIZE` sources by cosine, among four times as many targets.
    """
    source, target = translator.source, translator.target
    nearest = translator.backend.top_k(
        source.rows[:HUB_VOCABULARY_SIZE], target.rows[: 4 * HUB_VOCABULARY_SIZE], 1
    ).indices[:, 0]
    counts = np.bincount(nearest)
    return [
        (
            target.vocabulary[j],
            int(counts[j]),
            [source.vocabulary[i] for i in np.flatnonzero(nearest == j)[:6]],
        )
        for j in np.argsort(-counts, kind="stable")[:count]
        if counts[j] > 1
    ]


@dataclass(frozen=True)
class Accuracy:
    """Scores against a dictionary.

    Attributes:
        bands: (first rank, last rank, words, P@1) for equally many source words by frequency.
        kinds: The fraction of each kind of error.
        errors: (word, answer, gold translations, kind), spread over the frequencies.
    """

    scores: Scores
    bands: list[tuple[int, int, int, float]]
    kinds: dict[str, float]
    errors: list[tuple[str, str, list[str], str]]

    @classmethod
    def from_dictionary(cls, translator: Translator, dictionary: Dictionary) -> Accuracy:
        """Score `translator` by CSLS against the gold `dictionary`.

        The result has up to `FREQUENCY_BANDS` bands, and an evenly spaced sample of at most `MAX_ERROR_COUNT` errors.
        """
        sources, targets = translator.source.vocabulary, translator.target.vocabulary
        gold = dictionary.resolve(sources, targets, names=(translator.source.name, translator.target.name))
        words, ranks, answers = compute_gold_ranks(translator.get_ranker(), translator.source.rows, gold.pairs)
        parts = np.array_split(np.arange(len(words)), min(FREQUENCY_BANDS, len(words)))
        bands = [(int(words[p[0]]) + 1, int(words[p[-1]]) + 1, len(p), float(np.mean(ranks[p] == 1))) for p in parts]
        errors = []
        for row, rank, answer in zip(words[ranks != 1], ranks[ranks != 1], answers[ranks != 1], strict=True):
            expected = [targets[j] for j in gold.pairs.target[gold.pairs.source == row]]
            errors.append((sources[row], targets[answer], expected, _classify_error(targets[answer], expected, rank)))
        kinds = {kind: count / len(errors) for kind, count in Counter(error[3] for error in errors).most_common()}
        return cls(Scores.of(ranks, gold.source_words), bands, kinds, errors[:: 1 + len(errors) // MAX_ERROR_COUNT])


def _classify_error(answer: str, expected: list[str], rank: int) -> str:
    """Return the kind of the wrong `answer`. `rank` is that of the best `expected` word, or 0 beyond the top 10."""
    if any(Indel.normalized_similarity(answer.lower(), word.lower()) >= 0.8 for word in expected):
        return "spelled like a gold word"
    return "gold within the top 10" if rank else "gold beyond the top 10"
