"""Semantic shift: the words whose meaning changed between periods of one language, and when."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isogloss.compute import get_backend
from isogloss.compute.threads import limit_blas_threads
from isogloss.core.arrays import Indices
from isogloss.core.errors import InputError, check_count
from isogloss.core.progress import ProgressCallback, ignore_progress
from isogloss.semantic_shift.periods import Changes, Comparisons, Periods, Usage
from isogloss.semantic_shift.permutation import FALSE_DISCOVERY_RATE
from isogloss.semantic_shift.vector_periods import VectorPeriods

log = logging.getLogger(__name__)


class Period(NamedTuple):
    """A word in one period.

    Attributes:
        name: The period's name.
        score: The score of the change from the previous period that has the word, or None in the first.
        is_beyond_noise: Whether that change is significant.
        neighbours: The nearest words in this period.
        distance: The distance from the word's use in its first period.
        occurrences: How often the period's text has the word. None for vectors.
        frequency: The same per million words.
        examples: Sentences that show the use that is particular to this side of the change. Empty for vectors.
    """

    name: str
    score: float | None
    is_beyond_noise: bool
    neighbours: list[str]
    distance: float = 0.0
    occurrences: int | None = None
    frequency: float | None = None
    examples: tuple[str, ...] = ()


class Shift(NamedTuple):
    """A word and its largest change.

    Attributes:
        score: The size of the change in units of noise, by which words are ranked.
        distance: 1 - cosine between the word's two vectors. For text, the part that noise explains is subtracted.
        before: The nearest words before the change, and `after` those after it.
        since: The name of the period before the change, and `until` that of the period after it. For a slow drift
            they are the word's first and last period.
        is_beyond_noise: For text, whether `q_value` is at most 0.05. For vectors, whether the word left its
            neighbourhood with a score that is an outlier among all words.
        path: Each period that has the word.
        q_value: The lowest false discovery rate at which the change is significant. None for vectors.
    """

    word: str
    score: float
    distance: float
    before: list[str]
    after: list[str]
    since: str
    until: str
    is_beyond_noise: bool
    path: list[Period]
    q_value: float | None = None


def shift(
    before: object,
    after: object,
    *later: object,
    text: bool = False,
    top: int = 50,
    words: int = 0,
    follow: Sequence[str] = (),
    column: str | None = None,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> list[Shift]:
    """Return the words whose meaning changed most: those beyond noise first, and otherwise by descending score.

    Args:
        before: The first period: its vectors, most frequent first, or with `text` a file or a directory of files.
            A text may also be a (name, path) pair.
        after: The second period, in the same language.
        later: Any further periods, in order.
        text: Read the periods as raw text, and measure noise by reassigning documents between them at random.
        top: The number of words to return.
        words: The number of most frequent shared words to compare. 0 means all.
        follow: Return these words instead, in this order, however little they changed.
        column: With `text`, the text column of tables, if it cannot be inferred.
        device: The device for rotations and neighbour searches.
        progress: With `text`, called during each stage.
    """
    top, words, backend = check_count("top", top, 1), check_count("words", words), get_backend(device)
    if isinstance(follow, str):
        raise InputError(f"follow must be a list of words, such as [{follow!r}], got a string.")
    with limit_blas_threads():
        periods: Periods
        if text:
            from isogloss.semantic_shift.text_periods import TextPeriods  # deferred, because it imports numba

            periods = TextPeriods([before, after, *later], words, follow, column, backend, progress)
        else:
            periods = VectorPeriods([before, after, *later], words, follow, backend)
        word_indices = {word: index for index, word in enumerate(periods.words)}
        for word in periods.followed_words:
            if word not in word_indices or periods.is_present[:, word_indices[word]].sum() < 2:
                raise InputError(f"{word!r} cannot be compared: only one period has it.")
        comparisons = Comparisons.from_presence(periods.is_present)
        changes = periods.measure_changes(comparisons)
        largest = _find_largest_changes(comparisons, changes)
        criterion = f"at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}" if text else "as outliers"
        marked_count = changes.is_beyond_noise[largest].sum()
        log.info(f"Compared {len(largest):,} words: {marked_count:,} are beyond noise, {criterion}.")
        if not follow:
            return _describe_changes(periods, comparisons, changes, largest[:top])
        selected = largest[np.isin(comparisons.words[largest], [word_indices[w] for w in periods.followed_words])]
        shifts = {entry.word: entry for entry in _describe_changes(periods, comparisons, changes, selected)}
        return [shifts[word] for word in periods.followed_words]


def _find_largest_changes(comparisons: Comparisons, changes: Changes) -> Indices:
    """Return the index of one comparison for each word, in the order of the result of `shift`.

    It is the word's highest-scoring one in `changes`, preferring those beyond noise, and among them the `comparisons`
    of consecutive periods.
    """
    # A sudden change also shows between the first and the last period, but only a step dates it.
    is_dated = changes.is_beyond_noise & comparisons.is_step
    order = np.lexsort((-changes.scores, ~changes.is_beyond_noise, ~is_dated))
    largest = order[np.unique(comparisons.words[order], return_index=True)[1]]
    return np.asarray(largest[np.lexsort((-changes.scores[largest], ~changes.is_beyond_noise[largest]))])


def _describe_changes(periods: Periods, comparisons: Comparisons, changes: Changes, selected: Indices) -> list[Shift]:
    """Return a `Shift` for each of the `selected` comparisons, which are of distinct words."""
    words, since, until = comparisons.words[selected], comparisons.since[selected], comparisons.until[selected]
    usages, first_periods = periods.describe_usage(words, since, until), periods.is_present[:, words].argmax(axis=0)
    step_indices = np.flatnonzero(np.isin(comparisons.words, words) & comparisons.is_step).tolist()
    steps = {(int(comparisons.until[index]), int(comparisons.words[index])): index for index in step_indices}
    paths: dict[int, dict[int, Period]] = defaultdict(dict)
    for period, name in enumerate(periods.names):
        distances: dict[int, float] = {}
        for first in range(period):
            if len(group := words[(first_periods == first) & periods.is_present[period, words]]):
                distances |= zip(group.tolist(), periods.compute_distances(first, period, group).tolist(), strict=True)
        for word, neighbours in periods.find_neighbours(period, words).items():
            step = steps.get((period, word))
            score = None if step is None else float(changes.scores[step])
            is_beyond_noise = step is not None and bool(changes.is_beyond_noise[step])
            usage = usages.get((period, word), Usage())
            paths[word][period] = Period(name, score, is_beyond_noise, neighbours, distances.get(word, 0.0), *usage)
    return [
        Shift(
            word=periods.words[word],
            score=float(changes.scores[index]),
            distance=float(changes.distances[index]),
            before=paths[word][earlier].neighbours,
            after=paths[word][later].neighbours,
            since=periods.names[earlier],
            until=periods.names[later],
            is_beyond_noise=bool(changes.is_beyond_noise[index]),
            path=list(paths[word].values()),
            q_value=None if changes.q_values is None else float(changes.q_values[index]),
        )
        for index, word, earlier, later in np.column_stack([selected, words, since, until]).tolist()
    ]
