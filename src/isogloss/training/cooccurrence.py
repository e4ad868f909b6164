"""Counting how often words occur near each other, for a bounded block of words at a time."""

from itertools import pairwise

import numpy as np

from isogloss.compute import CsrMatrix
from isogloss.compute.jit import compile_kernel
from isogloss.core.arrays import Floats, Indices
from isogloss.training.corpus import Corpus

SUBSAMPLING_THRESHOLD = 1e-4  # words with a higher relative frequency are down-weighted; fastText's default
MAX_SPAN_FACTOR = 3  # a window spans at most this many times `window` tokens on each side; set by hand
BLOCK_SLOTS = 1 << 23  # hash table slots of 8 bytes in one pass over the corpus
HASH_MULTIPLIER = 40503  # odd, so that a table with a slot for each context has no collisions


def compute_token_weights(counts: Indices) -> Floats:
    """Return the probability with which word2vec's subsampling would retain each word, from the words' `counts`.

    It is sqrt(`SUBSAMPLING_THRESHOLD` / relative frequency), and at most 1.
    """
    return np.asarray(np.sqrt(SUBSAMPLING_THRESHOLD * counts.sum() / counts).clip(max=1), np.float32)


class CooccurrenceCounter:
    """Counts the contexts of the words of a corpus whose ids are in frequency order.

    Subsampling is replaced by its expectation: a context counts with its weight from `compute_token_weights`,
    and adds that weight to the distance of the contexts behind it. Counts fall linearly with distance.

    Args:
        corpus: The tokens.
        window: The distance at which a context's count reaches zero.
        context_count: The number of most frequent words that serve as contexts.

    Attributes:
        blocks: Consecutive ranges of word ids, each small enough for one call of `count_block`.
    """

    def __init__(self, corpus: Corpus, window: int, context_count: int) -> None:
        self.corpus, self.window, self.context_count = corpus, window, context_count
        self.token_weights = compute_token_weights(corpus.counts)
        max_entries = np.minimum(corpus.counts * 2 * MAX_SPAN_FACTOR * window, context_count)
        self._capacities = 1 << np.ceil(np.log2(max_entries)).astype(np.int64)
        block_starts = np.flatnonzero(np.diff(np.cumsum(self._capacities) // BLOCK_SLOTS, prepend=-1)).tolist()
        self.blocks = [slice(*bounds) for bounds in pairwise([*block_starts, len(corpus.words)])]

    def count_block(self, block: slice) -> CsrMatrix:
        """Return the weighted counts of shape (words in `block`, contexts). Column indices are not sorted."""
        offsets = np.cumulative_sum(self._capacities[block], include_initial=True)
        keys, values = np.zeros(offsets[-1], np.int32), np.zeros(offsets[-1], np.float32)
        for chunk in self.corpus:
            _add_contexts(
                chunk, block.start, self.token_weights, self.window, self.context_count, offsets, keys, values
            )
        slots = np.flatnonzero(keys != 0)
        return CsrMatrix(np.searchsorted(slots, offsets), keys[slots] - 1, values[slots])


@compile_kernel
def _add_contexts(
    tokens: Indices,
    first_word: int,
    weights: Floats,
    window: int,
    context_count: int,
    offsets: Indices,
    keys: Indices,
    values: Floats,
) -> None:
    """Add the weighted context counts in `tokens` to each word's hash table, updating `keys` and `values` in place.

    `tokens` holds word ids, and a negative id ends a context. The word `first_word + row` has the open-addressing table
    `offsets[row]:offsets[row + 1]`, whose size is a power of two; other words are skipped. A slot holds a context id +
    1 in `keys`, or 0 if it is empty, and that context's count in `values`.

    Only ids below `context_count` are counted. Each adds its entry in `weights` (words,), scaled by a factor that falls
    linearly to 0 as the weights of the tokens in between sum to `window`. At most `MAX_SPAN_FACTOR * window` tokens are
    read on each side.
    """
    for center in range(len(tokens)):
        row = tokens[center] - first_word
        if np.uint64(row) >= np.uint64(len(offsets) - 1):
            continue
        offset, mask = offsets[row], offsets[row + 1] - offsets[row] - 1
        for step in (-1, 1):
            position, remaining = center + step, np.float32(window)
            for _ in range(MAX_SPAN_FACTOR * window):
                if position < 0 or tokens[position] < 0 or remaining <= 0:
                    break
                context = tokens[position]
                if context < context_count:
                    slot = context * HASH_MULTIPLIER & mask
                    while keys[offset + slot] != 0 and keys[offset + slot] != context + 1:
                        slot = (slot + 1) & mask
                    keys[offset + slot] = context + 1
                    values[offset + slot] += weights[context] * remaining / window
                remaining -= weights[context]
                position += step
