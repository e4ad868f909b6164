"""The texts of all periods as one corpus, divided into the documents that the permutation test reassigns."""

import logging
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile, gettempdir

import msgspec
import numpy as np

from isogloss.core.arrays import Indices
from isogloss.core.errors import InputError
from isogloss.core.progress import ProgressCallback
from isogloss.formats.files.outputs import wrap_write_errors
from isogloss.training.corpus import tokenize_corpus
from isogloss.training.text_reader import check_segmented_batches, list_text_files, read_segments
from isogloss.training.tokenizer import SEGMENT_END

log = logging.getLogger(__name__)

MIN_CONTEXT_COUNT = 3  # occurrences in all periods together, below which a word is not a context either
MIN_PERIOD_TOKENS = 1000
# Documents in a period of average size, and the limits for other sizes. A period with too few files is cut into
# passages, and one with more files than documents has consecutive files grouped. More documents give the test more
# power, but cut a long text into more passages that are not independent. Set by hand.
DOCUMENT_COUNT, MIN_DOCUMENT_COUNT, MAX_DOCUMENT_COUNT = 40, 20, 100


class PeriodCorpus:
    """The tokens of the periods in `paths`, by name, whose tables have their text in `column`.

    Attributes:
        corpus: All periods in order, with word ids in frequency order.
        document_starts: (documents,). The token position at which each document starts.
        document_periods: (documents,). The period index of each document.
        counts: (periods, words). The number of occurrences.
    """

    def __init__(self, paths: Mapping[str, Path], column: str | None, progress: ProgressCallback) -> None:
        files = [list_text_files(path) for path in paths.values()]
        segment_counts: list[int] = []
        with wrap_write_errors(Path(gettempdir())):
            self._spool = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

        def read_period(period_files: list[Path]) -> Iterator[list[str]]:
            for file in period_files:
                segment_counts.append(0)
                for segments in read_segments(file, column):
                    segment_counts[-1] += len(segments)
                    with wrap_write_errors(Path(gettempdir())):  # a pipe cannot be read again for the examples
                        self._spool.write(msgspec.json.encode(segments) + b"\n")
                    yield segments

        periods = (check_segmented_batches(read_period(f), path) for f, path in zip(files, paths.values(), strict=True))
        batches = (segments for period in periods for segments in period)
        self.corpus = tokenize_corpus(batches, progress).select_frequent_words(MIN_CONTEXT_COUNT)
        file_bounds = self._find_segment_positions(np.cumulative_sum(np.array(segment_counts), include_initial=True))
        first_files = np.cumulative_sum(np.array([len(period_files) for period_files in files]), include_initial=True)
        sizes = np.diff(file_bounds[first_files])
        if sizes.min() < MIN_PERIOD_TOKENS:
            path = list(paths.values())[sizes.argmin()]
            raise InputError(f"{path} is too short: a period needs at least {MIN_PERIOD_TOKENS:,} words that recur.")
        document_counts = (DOCUMENT_COUNT * sizes / np.exp(np.log(sizes).mean())).round().astype(np.int64)
        starts = [
            _divide_period(
                name, file_bounds[first_files[period] : first_files[period + 1] + 1], document_counts[period]
            )
            for period, name in enumerate(paths)
        ]
        self.document_starts = np.concatenate(starts)
        self.document_periods = np.repeat(np.arange(len(starts)), list(map(len, starts)))
        self.counts = np.zeros((len(starts), len(self.corpus.words)), np.int64)
        for chunk, offset in self.iterate_chunks():
            bounds = (file_bounds[first_files[1:-1]] - offset).clip(0)
            for counts, tokens in zip(self.counts, np.split(chunk, bounds), strict=True):
                counts += np.bincount(tokens[tokens >= 0], minlength=len(counts))

    def iterate_chunks(self) -> Iterator[tuple[Indices, int]]:
        """Yield each chunk of token ids, and the position of its first token in the corpus."""
        offset = 0
        for chunk in self.corpus:
            yield chunk, offset
            offset += len(chunk)

    def find_occurrences(self, words: Indices) -> Iterator[tuple[Indices, int, Indices, Indices]]:
        """Yield each chunk, its offset, the positions in it of the distinct `words`, and their indices in `words`."""
        indices = np.full(len(self.corpus.words) + 1, -1)  # the last entry is for SEGMENT_END
        indices[words] = np.arange(len(words))
        for chunk, offset in self.iterate_chunks():
            positions = np.flatnonzero((indices >= 0)[chunk])
            yield chunk, offset, positions, indices[chunk[positions]]

    def find_documents(self, positions: Indices) -> Indices:
        """Return the index of the document that contains each of the token `positions`."""
        return np.searchsorted(self.document_starts, positions, side="right") - 1

    def load_segments(self, indices: Collection[int]) -> dict[int, str]:
        """Return the original text of the segments whose index in the corpus is among `indices`."""
        self._spool.seek(0)
        segments = (segment for line in self._spool for segment in msgspec.json.decode(line))
        return {index: segment for index, segment in enumerate(segments) if index in indices}

    def _find_segment_positions(self, segment_indices: Indices) -> Indices:
        """Return the token position at which each of `segment_indices` starts."""
        positions, first_index = np.zeros(len(segment_indices), np.int64), 1
        for chunk, offset in self.iterate_chunks():
            starts = offset + 1 + np.flatnonzero(chunk == SEGMENT_END)
            is_in_chunk = (first_index <= segment_indices) & (segment_indices < first_index + len(starts))
            positions[is_in_chunk] = starts[segment_indices[is_in_chunk] - first_index]
            first_index += len(starts)
        return positions


def _divide_period(name: str, file_bounds: Indices, document_count: int) -> Indices:
    """Return the token position of each document of a period whose files start at `file_bounds[:-1]`."""
    file_count = len(file_bounds) - 1
    document_count = min(max(document_count, MIN_DOCUMENT_COUNT), MAX_DOCUMENT_COUNT)
    if file_count < MIN_DOCUMENT_COUNT:
        log.info(
            f"{name} has fewer than {MIN_DOCUMENT_COUNT} files: its documents are {document_count} equal passages."
        )
        return np.linspace(file_bounds[0], file_bounds[-1], document_count, endpoint=False, dtype=np.int64)
    return file_bounds[np.linspace(0, file_count, min(document_count, file_count), endpoint=False, dtype=np.int64)]
