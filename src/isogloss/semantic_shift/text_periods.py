"""Semantic shift between periods that are given as text: compare each word's contexts in one fixed basis."""

import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.compute.threads import map_streaming
from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.core.errors import InputError
from isogloss.core.keys import Words
from isogloss.core.progress import Progress, ProgressCallback
from isogloss.formats.vectors.reader import get_default_name
from isogloss.pipeline.inputs import deduplicate_names
from isogloss.semantic_shift.contexts import add_context_vectors, train_basis
from isogloss.semantic_shift.documents import PeriodCorpus
from isogloss.semantic_shift.examples import find_examples
from isogloss.semantic_shift.periods import Changes, Comparisons, Periods, Usage
from isogloss.semantic_shift.permutation import (
    EMPTY_NULL,
    FALSE_DISCOVERY_RATE,
    NullDistribution,
    draw_assignments,
    run_permutations,
)

MIN_OCCURRENCES = 10  # in a period, for a word to be compared in it, unless it is followed. Set by hand.
BLOCK_ELEMENTS = 1 << 24  # context sums that one pass over the corpus accumulates
PERMUTATION_BATCH_SIZE = 32  # words whose permutations are computed at once, which stay in the CPU cache
# Added to the squared norms that divide a distance, since the mean context of a function word is nearly zero.
# Set by hand; planted changes were insensitive to it.
NORM_REGULARIZATION = 0.05
SCORE_UNIT = 0.05  # the standard deviation of unchanged words' distances in four corpora of about 300,000 words


class TextPeriods(Periods):
    """Periods with a text each. A word's vector in a period is the mean of its context vectors there.

    Args:
        texts: The file or directory of each period, or a (name, path) pair.
        max_words: The number of most frequent shared words to compare, or 0 for all.
        follow: Words to compare regardless of `max_words` and `MIN_OCCURRENCES`.
        column: The text column of tables, if it cannot be inferred.
        backend: Searches for neighbours.
        progress: Called during each stage.
    """

    def __init__(
        self,
        texts: Sequence[object],
        max_words: int,
        follow: Sequence[str],
        column: str | None,
        backend: Backend,
        progress: ProgressCallback,
    ) -> None:
        paths = _assign_period_names(texts)
        self.backend, self.names, self._progress = backend, list(paths), progress
        self._text = PeriodCorpus(paths, column, progress)
        self.words, counts = self._text.corpus.words, self._text.counts
        self.is_present = counts >= MIN_OCCURRENCES
        shared = np.flatnonzero(self.is_present.sum(axis=0) > 1)
        if not len(shared):
            raise InputError(f"No word occurs {MIN_OCCURRENCES} times in each of two periods of {self.names}.")
        self.is_present[:, shared[max_words or len(shared) :]] = False
        vocabulary, self.followed_words = Words(self.words, is_ranked=True), []
        for word in follow:
            if (index := vocabulary.find(word)) is None:
                raise InputError(f"{word!r} occurs too rarely in the texts, or is not a single word.")
            self.is_present[:, index] = counts[:, index] > 0
            self.followed_words.append(self.words[index])
        self._basis = train_basis(self._text.corpus, counts, progress)
        self._means = np.zeros((*counts.shape, self._basis.shape[1]), np.float32)

    def get_rows(self, period: int, words: Indices) -> DeviceMatrix:
        return self.backend.to_device(normalize_rows(self._means[period, words]))

    def compute_distances(self, since: int, until: int, words: Indices) -> Floats:
        return self._estimate_distances(since, until, words).clip(0)

    def _estimate_distances(self, since: int | Indices, until: int | Indices, words: Indices) -> Floats:
        """Return the normalized squared distances of `words`, minus the expected noise, so that some are negative."""
        before, after = self._means[since, words], self._means[until, words]
        noise = self._estimate_noise(since, words) + self._estimate_noise(until, words)
        squared_norms = np.vecdot(before, before) + np.vecdot(after, after) + NORM_REGULARIZATION
        return np.asarray((np.vecdot(before - after, before - after) - noise) / squared_norms)

    def _estimate_noise(self, period: int | Indices, words: Indices) -> Floats:
        """Return the squared standard error of each word's mean, which is a mean of unit vectors, in `period`."""
        means, counts = self._means[period, words] + self._period_means[period], self._text.counts[period, words]
        return np.where(counts > 1, (1 - np.vecdot(means, means)) / np.maximum(counts - 1, 1), 1)

    def describe_usage(self, words: Indices, since: Indices, until: Indices) -> dict[tuple[int, int], Usage]:
        counts, directions = self._text.counts[:, words], self._means[:, words]
        indices, periods = np.arange(len(words)), np.arange(len(self.names))[:, None]
        # A period's examples are those that differ most from the word's use on the other side of its change.
        directions = directions - directions[np.where(periods < until, until, since), indices]
        examples = find_examples(self._text, self._basis, words, directions)
        frequencies = 1e6 * counts / self._text.counts.sum(axis=1, keepdims=True)
        return {
            (period, int(words[i])): Usage(int(count), float(frequencies[period, i]), examples.get((period, i), ()))
            for (period, i), count in np.ndenumerate(counts)
        }

    def measure_changes(self, comparisons: Comparisons) -> Changes:
        words, document_periods = np.flatnonzero(self.is_present.any(axis=0)), self._text.document_periods
        block_size = max(1, BLOCK_ELEMENTS // (len(document_periods) * self._basis.shape[1]))
        blocks = [words[start : start + block_size] for start in range(0, len(words), block_size)]
        statistics = np.zeros(len(comparisons.words))
        # Subtracting each period's mean context removes the difference in style or topic that all words share.
        # The first block, which has the most frequent words, provides it.
        first_sums, first_counts = self._sum_contexts(blocks[0])
        membership = (document_periods == np.arange(len(self.names))[:, None]).astype(np.float32)
        token_counts = (membership @ first_counts.sum(axis=0)).clip(1)
        self._period_means: Floats = membership @ first_sums.sum(axis=0) / token_counts[:, None]

        def run_block_permutations(block: Indices) -> NullDistribution:
            """Store the period means and the `statistics` of the word indices `block`, and return their pooled null."""
            sums, counts = (first_sums, first_counts) if block is blocks[0] else self._sum_contexts(block)
            sums -= counts[:, :, None] * self._period_means[document_periods]
            self._means[:, block] = (membership @ sums / (counts @ membership.T).clip(1)[:, :, None]).swapaxes(0, 1)
            nulls = []
            in_block = np.flatnonzero(np.isin(comparisons.words, block))
            for since, until, indices in comparisons.group_by_periods(in_block):
                earlier, later = np.flatnonzero(membership[since]), np.flatnonzero(membership[until])
                assignments = draw_assignments(len(earlier), len(later), seed=(since, until))
                for batch in np.array_split(indices, 1 + (len(indices) - 1) // PERMUTATION_BATCH_SIZE):
                    cells = np.ix_(np.searchsorted(block, comparisons.words[batch]), np.concatenate([earlier, later]))
                    batch_statistics = run_permutations(sums[cells], counts[cells], assignments)
                    statistics[batch] = batch_statistics[:, 0]
                    nulls.append(NullDistribution.from_statistics(batch_statistics))
            self._progress(Progress("reassigning documents", int(np.searchsorted(words, block[-1])) + 1, len(words)))
            return reduce(NullDistribution.merge_with, nulls, EMPTY_NULL)

        null = reduce(NullDistribution.merge_with, map_streaming(run_block_permutations, blocks))
        q_values = null.compute_q_values(statistics)
        distances = self._estimate_distances(comparisons.since, comparisons.until, comparisons.words)
        return Changes(distances / SCORE_UNIT, distances.clip(0), q_values <= FALSE_DISCOVERY_RATE, q_values)

    def _sum_contexts(self, words: Indices) -> tuple[Floats, Floats]:
        """Return the (words, documents, dimensions) sums of context vectors, and the (words, documents) counts."""
        shape = len(words), len(self._text.document_starts)
        sums, counts = np.zeros((*shape, self._basis.shape[1]), np.float32), np.zeros(shape, np.float32)
        for chunk, offset, positions, word_indices in self._text.find_occurrences(words):
            cells = word_indices * shape[1] + self._text.find_documents(offset + positions)
            add_context_vectors(chunk, positions, self._basis, cells, sums.reshape(counts.size, -1))
            counts += np.bincount(cells, minlength=counts.size).reshape(shape)
        return sums, counts


def _assign_period_names(texts: Sequence[object]) -> dict[str, Path]:
    """Return the path of each period by its name: the given one, the file's stem, or its directory if stems repeat."""
    labels, paths = [], []
    for text in texts:
        label, path = text if isinstance(text, tuple) and len(text) == 2 else ("", text)
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"With text=True, a period must be a file or a directory, got {type(path).__name__}.")
        labels.append(str(label))
        paths.append(Path(path))
    stems = [get_default_name(path) for path in paths]
    names = [
        label or (path.absolute().parent.name if stems.count(stem) > 1 else stem)
        for label, path, stem in zip(labels, paths, stems, strict=True)
    ]
    return dict(zip(deduplicate_names(names), paths, strict=True))
