"""Comparison of words by spelling, and detection of dictionary pairs that only copy a quoted word."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rapidfuzz.distance import Indel
from rapidfuzz.process import cpdist

from isogloss.core.arrays import Floats, Indices
from isogloss.core.keys import Keys, romanize_words
from isogloss.core.pairs import Pairs

# Both were set by hand, after reading samples of four training dictionaries.
MAX_LOANWORD_RANK_RATIO = 2  # of a word's rank in the target space to its rank in the source space
RANK_SMOOTHING = 20  # added to both ranks, since the ratio of small ranks is noisy


@dataclass(frozen=True)
class RomanizedWords:
    """Words in lower-case ASCII, as three arrays of one shape.

    Attributes:
        strings: The romanized words, with dtype object.
        log_lengths: log(1 + length) of each.
        is_alphabetic: 1 for a word that consists of letters only, else 0.
    """

    strings: Any
    log_lengths: Floats
    is_alphabetic: Floats

    @classmethod
    def from_words(cls, words: Sequence[str]) -> RomanizedWords:
        """Return `words` romanized, with shape (words,)."""
        strings = romanize_words(words)
        lengths, is_alphabetic = (np.fromiter(map(function, strings), np.float32) for function in (len, str.isalpha))
        return cls(np.array(strings, object), np.log1p(lengths), is_alphabetic)

    @classmethod
    def from_rows(cls, vocabulary: Keys, row_indices: Indices) -> RomanizedWords:
        """Return the words of `vocabulary` at `row_indices`, romanized, with the shape of `row_indices`."""
        distinct, inverse = np.unique(row_indices, return_inverse=True)
        return cls.from_words(vocabulary.select(distinct).listed)[inverse]

    def __getitem__(self, index: Any) -> RomanizedWords:
        return RomanizedWords(self.strings[index], self.log_lengths[index], self.is_alphabetic[index])

    def compute_similarities(
        self, other: RomanizedWords, scorer: Callable[..., float] = Indel.normalized_similarity
    ) -> Floats:
        """Return `scorer`, in [0, 1], of each word and the corresponding one of `other`, after broadcasting."""
        left, right = np.broadcast_arrays(self.strings, other.strings)
        return np.asarray(cpdist(left.ravel().tolist(), right.ravel().tolist(), scorer=scorer).reshape(left.shape))


def remove_quoted_pairs(pairs: Pairs, source: Keys, target: Keys) -> Pairs:
    """Return `pairs`, which index the vocabularies `source` and `target`, without those that copy a quoted word.

    Automatically built dictionaries pair "soon" with the "soon" that German text quotes, as well as with "bald". A pair
    of identical strings counts as such an artifact if its target is rarer than another translation in `pairs`, and
    more than `MAX_LOANWORD_RANK_RATIO` times as far down the frequency order as its source. A name has no other
    translation, and a loanword is frequent in both languages, so both are kept.
    """
    if not (source.is_ranked and target.is_ranked and len(pairs)):
        return pairs
    words = zip(source.select(pairs.source), target.select(pairs.target), strict=True)
    is_copy = np.array([word == translation for word, translation in words])
    best_ranks = np.full(pairs.source.max() + 1, pairs.target.max())
    np.minimum.at(best_ranks, pairs.source, pairs.target)
    is_rare = pairs.target + RANK_SMOOTHING > MAX_LOANWORD_RANK_RATIO * (pairs.source + RANK_SMOOTHING)
    return pairs[~(is_copy & is_rare & (pairs.target > best_ranks[pairs.source]))]
