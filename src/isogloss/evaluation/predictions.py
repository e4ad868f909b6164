"""Per-word results of an evaluation, from which every metric can be recomputed."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from isogloss.core.arrays import Indices
from isogloss.core.dictionary import ResolvedDictionary
from isogloss.core.keys import Keys, normalize_case
from isogloss.evaluation.scores import Scores
from isogloss.formats.tables.table_io import write_sheet

GOLD_SEPARATOR = "; "


class Prediction(Struct, frozen=True, gc=False):
    """The result for one source word of a gold dictionary.

    Attributes:
        source: The source word.
        prediction: The top-ranked target word, or None if no gold pair of `source` has vectors for both words.
        gold: The gold translations, joined by `GOLD_SEPARATOR`. Those that have vectors come first.
        rank: The 1-based rank of the best gold translation, 0 if it is beyond 10, or None if `prediction` is None.
    """

    source: str
    prediction: str | None
    gold: str
    rank: int | None


def build_predictions(
    gold: ResolvedDictionary, source: Keys, target: Keys, ranks: Indices, top_indices: Indices
) -> list[Prediction]:
    """Return a `Prediction` for each source word of `gold`: the covered words in row order, and then the others.

    Args:
        gold: The gold dictionary, resolved against the vocabularies `source` and `target`.
        source: The source vocabulary.
        target: The target vocabulary.
        ranks: The 1-based rank of the best gold target, or 0, for each distinct source row of `gold`, ascending.
        top_indices: The top-ranked target row for each of those source rows.
    """
    translations: dict[int | str, list[str]] = defaultdict(list)  # by source row, or by word if it has no row
    for source_index, target_index in sorted(zip(gold.pairs.source.tolist(), gold.pairs.target.tolist(), strict=True)):
        translations[source_index].append(target[target_index])
    results = dict(zip(translations, zip(top_indices.tolist(), ranks.tolist(), strict=True), strict=True))
    for word, translation in gold.missing:
        translations[normalize_case(word) if (row := source.find(word)) is None else row].append(translation)
    return [
        Prediction(
            _escape_surrogates(key if isinstance(key, str) else source[key]),
            _escape_surrogates(target[results[key][0]]) if key in results else None,
            _escape_surrogates(GOLD_SEPARATOR.join(dict.fromkeys(words))),
            results[key][1] if key in results else None,
        )
        for key, words in translations.items()
    ]


def _escape_surrogates(text: str) -> str:
    """Return `text` with undecodable bytes as backslash escapes, since JSON cannot hold lone surrogates."""
    return text.encode("utf-8", "backslashreplace").decode()


def score_predictions(predictions: Sequence[Prediction]) -> Scores:
    """Return the coverage and accuracy of `predictions`, of which at least one must have a rank."""
    return Scores.of(np.array([entry.rank for entry in predictions if entry.rank is not None]), len(predictions))


def write_predictions(predictions: Sequence[Prediction], path: Path) -> None:
    """Write `predictions` to `path` as a table with one row for each, in the format that its suffix selects."""
    write_sheet(path, Prediction.__struct_fields__, map(astuple, predictions))
