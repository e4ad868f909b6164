"""A tokenized corpus: word ids in a temporary file, so that memory depends on the vocabulary alone."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import numpy as np

from isogloss.core.arrays import Indices
from isogloss.core.progress import Progress, ProgressCallback
from isogloss.formats.files.outputs import wrap_write_errors
from isogloss.training.tokenizer import PUNCTUATION, SEGMENT_END, Tokenizer

CHUNK_TOKENS = 1 << 20
# An affix is a clitic if an apostrophe joins it to this many distinct words that also occur alone. Set by hand.
MIN_CLITIC_HOST_COUNT = 50


class Corpus:
    """A sequence of chunks of int32 token ids. Each chunk ends with `SEGMENT_END`. Threads may iterate at once.

    Args:
        chunks: The token ids. Short chunks are concatenated.
        words: The word of each id. It may grow while `chunks` is consumed.

    Attributes:
        counts: (words,). The number of occurrences of each word.
    """

    def __init__(self, chunks: Iterable[Indices], words: Iterable[str]) -> None:
        self._lock, self._offsets = threading.Lock(), [0]
        counts = np.zeros(0, np.int64)
        with wrap_write_errors(Path(gettempdir())):
            self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for chunk in _concatenate_short_chunks(chunks):
            with wrap_write_errors(Path(gettempdir())):
                self._offsets.append(self._offsets[-1] + self._file.write(chunk.data))
                self._file.flush()
            previous, counts = counts, np.bincount(chunk[chunk >= 0], minlength=len(counts))
            counts[: len(previous)] += previous
        self.words = list(words)
        self.counts: Indices = np.pad(counts, (0, len(self.words) - len(counts)))

    def __iter__(self) -> Iterator[Indices]:
        for start, stop in zip(self._offsets, self._offsets[1:], strict=False):
            with self._lock:
                self._file.seek(start)
                data = self._file.read(stop - start)
            yield np.frombuffer(data, np.int32)

    def select_frequent_words(self, min_count: int) -> Corpus:
        """Return the corpus without punctuation and without words below `min_count`, with ids in frequency order."""
        order = np.argsort(-self.counts, kind="stable")[: np.count_nonzero(self.counts >= min_count)]
        new_ids = np.full(len(self.words) + 2, PUNCTUATION, np.int32)
        new_ids[order], new_ids[SEGMENT_END] = np.arange(len(order)), SEGMENT_END
        chunks = (new_ids[chunk] for chunk in self)
        return Corpus((ids[ids != PUNCTUATION] for ids in chunks), [self.words[i] for i in order.tolist()])


def _concatenate_short_chunks(chunks: Iterable[Indices]) -> Iterator[Indices]:
    """Yield `chunks` concatenated into int32 arrays of at least `CHUNK_TOKENS` tokens. The last may be shorter."""
    pending, token_count = [], 0
    for chunk in chunks:
        pending.append(chunk)
        if (token_count := token_count + len(chunk)) >= CHUNK_TOKENS:
            yield np.concatenate(pending, dtype=np.int32)
            pending, token_count = [], 0
    if token_count:
        yield np.concatenate(pending, dtype=np.int32)


def tokenize_corpus(batches: Iterable[list[str]], progress: ProgressCallback) -> Corpus:
    """Return the tokens of `batches` of segments, punctuation included."""
    tokenizer = Tokenizer()

    def encode_batches() -> Iterator[Indices]:
        word_count = 0
        for segments in batches:
            yield (ids := tokenizer.encode_segments(segments))
            progress(Progress("reading words", word_count := word_count + int(np.count_nonzero(ids >= 0))))

    return _split_clitics(Corpus(encode_batches(), tokenizer.word_ids))


def _split_clitics(corpus: Corpus) -> Corpus:
    """Split "l'homme" and "John's" at the apostrophe, but not "aujourd'hui", by the evidence of the corpus.

    The shorter part is a clitic if it attaches to at least `MIN_CLITIC_HOST_COUNT` distinct words of `corpus`.
    """
    word_ids = {word: index for index, word in enumerate(corpus.words)}
    candidates: list[tuple[int, str, str, str]] = []  # word id, clitic with its apostrophe, left part, right part
    for index, word in enumerate(corpus.words):
        left, apostrophe, right = word.partition("'")
        if apostrophe and right and "'" not in right:
            candidates += [(index, f"{left}'", left, right)] * (right in word_ids and len(left) <= len(right))
            candidates += [(index, f"'{right}", left, right)] * (left in word_ids and len(right) <= len(left))
    host_counts = Counter(clitic for _, clitic, _, _ in candidates)
    splits = {index: parts for index, clitic, *parts in candidates if host_counts[clitic] >= MIN_CLITIC_HOST_COUNT}
    if not splits:
        return corpus
    absent = np.iinfo(np.int32).min
    parts_by_id = np.full((len(word_ids) + 2, 2), absent, np.int32)
    parts_by_id[:, 0] = list(chain(range(len(word_ids)), (PUNCTUATION, SEGMENT_END)))
    for index, parts in splits.items():
        parts_by_id[index] = [word_ids.setdefault(part, len(word_ids)) for part in parts]
    chunks = (parts_by_id.take(chunk, axis=0).ravel() for chunk in corpus)
    return Corpus((ids[ids != absent] for ids in chunks), word_ids)
