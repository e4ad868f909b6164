"""Word similarity: the correlation of cosine similarities with human ratings."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isogloss.core.arrays import normalize_rows
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.wordlists.ratings import read_ratings


class SimilarityScores(NamedTuple):
    """The fraction of the pairs that were scored, and the Pearson and Spearman correlations over those pairs."""

    coverage: float
    pearson: float
    spearman: float


def word_similarity(
    path: PathLike,
    source: object,
    target: object = None,
    *,
    lowercase: bool = False,
    backoff: float | None = None,
    encoding: str = "utf-8-sig",
    columns: Sequence[str] = (),
) -> SimilarityScores:
    """Return the coverage of rated word pairs, and the correlations of their cosine similarities with the ratings.

    Args:
        path: A file with two words and a rating on each line.
        source: The vectors of the first column's words.
        target: The vectors of the second column's words, in the same space. The default is `source`.
        lowercase: Convert the file's words to lower case. The lookup itself is case-sensitive.
        backoff: The similarity of a pair with an unknown word. None skips such pairs.
        encoding: The text encoding of the file.
        columns: The two columns of words and the column of ratings, by name or by position from 1, if ambiguous.
    """
    from scipy import stats  # slow to import

    source = as_vectors(source, "source")
    target = source if target is None else as_vectors(target, "target")
    if source.dimensions != target.dimensions:
        dimensions = f"{source.dimensions} and {target.dimensions}"
        raise InputError(f"source and target must have equal dimensions, got {dimensions}. Align them first.")
    ratings = read_ratings(Path(path), encoding, lowercase, columns)
    pairs = Pairs.of((source.vocabulary.exact.get(a, -1), target.vocabulary.exact.get(b, -1)) for a, b, _ in ratings)
    is_covered = (pairs.source >= 0) & (pairs.target >= 0)
    cosines = np.vecdot(normalize_rows(source.rows[pairs.source]), normalize_rows(target.rows[pairs.target]))
    is_scored = is_covered | (backoff is not None)
    if is_scored.sum() < 2:
        raise InputError(f"{path} must have at least 2 pairs with both words in the vectors, got {is_scored.sum()}.")
    predicted = np.where(is_covered, cosines, backoff or 0)[is_scored]
    gold = np.array([rating for _, _, rating in ratings])[is_scored]
    correlations = (float(correlate(gold, predicted).statistic) for correlate in (stats.pearsonr, stats.spearmanr))
    return SimilarityScores(float(is_scored.mean()), *correlations)
