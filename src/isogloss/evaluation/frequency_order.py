"""Detecting whether a space is a vocabulary in frequency order or an unordered collection."""

import numpy as np

from isogloss.core.arrays import normalize_rows
from isogloss.core.keys import Words
from isogloss.space import Space

MIN_COLLECTION_ROWS = 2000  # fewer rows give unreliable clusters, and the searches for words are fast; set by hand
MIN_MEAN_SHIFT = 3.0  # the squared difference of two means, in units of its sampling variance; set by hand


def is_unordered(space: Space) -> bool:
    """Return True if the first rows of `space` have the same mean as later rows, which frequent words do not.

    The squared distance between the two means must be under `MIN_MEAN_SHIFT` times its expectation by chance. Keys that
    are not ranked always count as unordered.
    """
    if not space.vectors.vocabulary.is_ranked:
        return True
    count = min(1000, len(space) // 10)
    first, later = (
        normalize_rows(space.vectors.rows[rows]) for rows in (np.arange(count), len(space) - 1 - 5 * np.arange(count))
    )
    mean_shift = np.square(first.mean(axis=0) - later.mean(axis=0)).sum()
    return bool(mean_shift < MIN_MEAN_SHIFT * (first.var(axis=0) + later.var(axis=0)).sum() / count)


def is_collection(space: Space) -> bool:
    """Return True if `space` resembles an encoder's output: unordered, or at unit length and without words.

    A space with fewer than `MIN_COLLECTION_ROWS` rows is never a collection.
    """
    lengths = np.linalg.norm(space.vectors.rows[:100], axis=1)
    is_encoded = not isinstance(space.vectors.vocabulary, Words) and np.allclose(lengths, 1, atol=0.01)
    return len(space) >= MIN_COLLECTION_ROWS and (is_encoded or is_unordered(space))
