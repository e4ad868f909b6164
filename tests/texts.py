"""Generated text whose word meanings are known."""

from pathlib import Path

import numpy as np

from tests.spaces import make_latent_vectors, normalize_rows

SENTENCE_LENGTH = 10


def make_words(word_count, seed=0):
    """Return `word_count` distinct random words of six letters."""
    letters = np.random.default_rng(seed).integers(ord("a"), ord("z") + 1, (word_count, 6), np.uint8)
    return [row.tobytes().decode() for row in letters]


def make_sentences(words, sentence_count, seed):
    """Return sentences that each draw `words` near one latent topic. A word's meaning depends only on its index."""
    meanings = normalize_rows(make_latent_vectors(len(words), 16, np.random.default_rng(0)))
    weights = np.exp(6 * meanings @ meanings.T) / (np.arange(len(words)) + 30)
    cumulative = np.cumsum(weights, axis=1) / weights.sum(axis=1, keepdims=True)
    rng = np.random.default_rng(seed)
    topics, draws = rng.integers(len(words), size=sentence_count), rng.random((sentence_count, SENTENCE_LENGTH))
    rows = (np.searchsorted(cumulative[topic, :-1], row) for topic, row in zip(topics, draws))
    return [" ".join(words[index] for index in row).capitalize() + "." for row in rows]


def swap_words(words, *index_pairs):
    """Return a copy of `words` in which the words at each of `index_pairs` have exchanged meanings."""
    swapped = list(words)
    for i, j in index_pairs:
        swapped[i], swapped[j] = words[j], words[i]
    return swapped


def write_text(path, lines, file_count=None):
    """Write `lines` to the file `path`, or to `file_count` files in the directory `path`, and return `path`."""
    path = Path(path)
    if file_count is None:
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    else:
        path.mkdir()
        for number, part in enumerate(np.array_split(lines, file_count)):
            write_text(path / f"{number:03}.txt", part)
    return path
