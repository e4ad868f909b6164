"""Joining frequent collocations into single tokens, such as "source_code" and "système_de_fichiers"."""

import numpy as np

from isogloss.core.arrays import Indices, Mask
from isogloss.training.corpus import Corpus

# A connector is a short word among the most frequent. It may be inside a phrase, but not at either end. Set by hand.
CONNECTOR_VOCABULARY_SIZE, MAX_CONNECTOR_LENGTH = 100, 3
MIN_PHRASE_COUNT, MIN_PHRASE_FREQUENCY = 10, 5e-7  # the second keeps phrases few in a large corpus; set by hand
MIN_NPMI = 0.4  # normalized pointwise mutual information of a phrase's first and last word; set by hand
MAX_CANDIDATE_COUNT = 4_000_000  # bounds memory: beyond it, the rarest candidates are dropped


def join_phrases(corpus: Corpus, min_count: int) -> Corpus:
    """Return `corpus` with each collocation that occurs at least `min_count` times replaced by one token.

    A collocation is two words, adjacent or around one connector, with no punctuation between them.
    Of two that overlap, the one with the higher normalized pointwise mutual information is joined.

    That score must reach `MIN_NPMI`. `min_count` is raised to at least `MIN_PHRASE_COUNT`, and to at least
    `MIN_PHRASE_FREQUENCY` of the tokens.
    """
    min_count = max(min_count, MIN_PHRASE_COUNT, int(MIN_PHRASE_FREQUENCY * corpus.counts.sum()))
    encoder = _CandidateEncoder(corpus, min_count)
    keys, counts = _count_candidates(corpus, encoder)
    keys, counts = keys[counts >= min_count], counts[counts >= min_count]
    first, connector, last = np.unravel_index(keys, encoder.shape)
    total = corpus.counts.sum() + 1.0
    scores = np.log(counts * total / corpus.counts[first] / corpus.counts[last]) / np.log(total / counts)
    is_phrase = (scores >= MIN_NPMI) & (first != last)
    if not is_phrase.any():
        return corpus
    keys, scores = keys[is_phrase], scores[is_phrase]
    word_ids = {word: index for index, word in enumerate(corpus.words)}
    infixes = ["_", *(f"_{corpus.words[index]}_" for index in encoder.connectors)]
    parts = zip(first[is_phrase], connector[is_phrase], last[is_phrase], strict=True)
    phrases = [corpus.words[a] + infixes[infix] + corpus.words[b] for a, infix, b in parts]
    phrase_ids = np.array([word_ids.setdefault(phrase, len(word_ids)) for phrase in phrases])

    def replace_phrases(chunk: Indices) -> Indices:
        """Return a copy of `chunk` with each phrase as one id. Of two that overlap, the higher score wins."""
        starts, ends, chunk_keys = encoder.find_candidates(chunk)
        indices = np.searchsorted(keys, chunk_keys).clip(max=len(keys) - 1)
        is_match = keys[indices] == chunk_keys
        starts, ends, indices = starts[is_match], ends[is_match], indices[is_match]
        overlaps_next, is_joined = ends[:-1] == starts[1:], np.ones(len(starts), np.bool_)
        is_next_stronger = scores[indices[1:]] > scores[indices[:-1]]
        is_joined[:-1] &= ~(overlaps_next & is_next_stronger)
        is_joined[1:] &= ~(overlaps_next & ~is_next_stronger)
        starts, ends, chunk = starts[is_joined], ends[is_joined], chunk.copy()
        chunk[starts] = phrase_ids[indices[is_joined]]
        return np.delete(chunk, np.concatenate([starts + 1, ends]))

    return Corpus(map(replace_phrases, corpus), word_ids)


class _CandidateEncoder:
    """Encodes each (first word, connector or none, last word) as one integer key: its flat index in `shape`."""

    def __init__(self, corpus: Corpus, min_count: int) -> None:
        most_frequent = np.argsort(-corpus.counts, kind="stable")[:CONNECTOR_VOCABULARY_SIZE].tolist()
        self.connectors = [index for index in most_frequent if len(corpus.words[index]) <= MAX_CONNECTOR_LENGTH]
        self.shape = len(corpus.words), len(self.connectors) + 1, len(corpus.words)
        self._connector_numbers = np.zeros(len(corpus.words) + 2, np.uint8)
        self._connector_numbers[self.connectors] = np.arange(1, len(self.connectors) + 1)
        is_alphabetic = np.array([word[0].isalpha() for word in corpus.words], np.bool_)
        self._is_content: Mask = np.pad((corpus.counts >= min_count) & is_alphabetic, (0, 2))
        self._is_content[self.connectors] = False

    def find_candidates(self, chunk: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the positions in `chunk` of each candidate's first and last word, and its key."""
        positions = np.flatnonzero(self._is_content[chunk])
        starts, ends = positions[:-1], positions[1:]
        connectors = self._connector_numbers[chunk[starts + 1]]
        is_candidate = ends - starts == 1 + (connectors > 0)
        starts, ends, connectors = starts[is_candidate], ends[is_candidate], connectors[is_candidate]
        return starts, ends, np.asarray(np.ravel_multi_index((chunk[starts], connectors, chunk[ends]), self.shape))


def _count_candidates(corpus: Corpus, encoder: _CandidateEncoder) -> tuple[Indices, Indices]:
    """Return the sorted distinct keys of the candidates in `corpus`, and the count of each.

    Whenever there are over `MAX_CANDIDATE_COUNT` keys, those at or below the median count are dropped, so the counts of
    a large corpus are lower bounds.
    """
    keys, counts = np.zeros((2, 0), np.int64)
    for chunk in corpus:
        chunk_keys, chunk_counts = np.unique(encoder.find_candidates(chunk)[2], return_counts=True)
        keys, counts = np.concatenate([keys, chunk_keys]), np.concatenate([counts, chunk_counts])
        order = np.argsort(keys, kind="stable")  # merges the two sorted runs in linear time
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        keys, counts = keys[order[starts]], np.add.reduceat(counts[order], starts)
        if len(keys) > MAX_CANDIDATE_COUNT:
            is_retained = counts > np.median(counts)
            keys, counts = keys[is_retained], counts[is_retained]
    return keys, counts
