"""Seed pairs from the spelling of words."""

from itertools import repeat

import numpy as np

from isogloss.core.keys import Words, has_word_keys, romanize_words
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.core.vectors import Vectors

# The filter on the frequency ranks of a pair. All set by hand.
FILTERED_VOCABULARY_SIZE = 2000  # a pair is tested only if one of its ranks is below this
MAX_RANK_RATIO = 3  # of the larger rank to the smaller
RANK_SMOOTHING = 20  # added to both ranks, since the ratio of small ranks is noisy


def find_identical_strings(source: Vectors, target: Vectors) -> Pairs:
    """Return the row pairs of the strings that are in both `source` and `target`, in source order."""
    return _join_on_keys(source.vocabulary.exact, target.vocabulary.exact)


def find_shared_numerals(source: Vectors, target: Vectors) -> Pairs:
    """Return the row pairs of the strings of ASCII digits that are in both `source` and `target`."""
    numerals = {word: row for word, row in source.vocabulary.exact.items() if word.isascii() and word.isdigit()}
    return _join_on_keys(numerals, target.vocabulary.exact)


def find_orthographic_seeds(source: Vectors, target: Vectors, word_count: int) -> Pairs:
    """Return the pairs among the top `word_count` rows whose words are identical, directly or once romanized.

    Frequent words whose two ranks differ greatly are omitted. There are no pairs if the keys are not words.

    That is, a pair with a rank under `FILTERED_VOCABULARY_SIZE` is omitted if the ratio of its ranks, each plus
    `RANK_SMOOTHING`, exceeds `MAX_RANK_RATIO`.
    """
    if not has_word_keys(source.vocabulary, target.vocabulary):
        return NO_PAIRS
    sides = source.vocabulary[:word_count], target.vocabulary[:word_count]
    identical = _join_on_keys(*(Words(words, True).exact for words in sides))
    romanized = _join_on_keys(*(Words(romanize_words(words), True).exact for words in sides))
    pairs = identical + romanized.apart_from(identical)
    # A frequent word that is much rarer in the other language occurs there in quotations, as "the" does in German.
    min_ranks, max_ranks = np.minimum(pairs.source, pairs.target), np.maximum(pairs.source, pairs.target)
    has_similar_ranks = max_ranks + RANK_SMOOTHING <= MAX_RANK_RATIO * (min_ranks + RANK_SMOOTHING)
    return pairs[(min_ranks >= FILTERED_VOCABULARY_SIZE) | has_similar_ranks]


def _join_on_keys(source: dict[str, int], target: dict[str, int]) -> Pairs:
    """Return (`source[key]`, `target[key]`) for each key in both, sorted by source index."""
    source_indices = np.fromiter(source.values(), np.int64, len(source))
    target_indices = np.fromiter(map(target.get, source, repeat(-1)), np.int64, len(source))
    order = source_indices.argsort()
    return Pairs(source_indices, target_indices)[order[target_indices[order] >= 0]]
