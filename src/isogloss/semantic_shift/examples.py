"""Choosing the sentences that show how a word's use in one period differs from its use in another."""

from collections import defaultdict

import numpy as np
import regex

from isogloss.core.arrays import Floats, Indices
from isogloss.semantic_shift.contexts import add_context_vectors
from isogloss.semantic_shift.documents import PeriodCorpus
from isogloss.training.tokenizer import SEGMENT_END, compile_word_pattern, normalize_characters

# All set by hand.
EXAMPLE_COUNT = 2  # for each word and period
CANDIDATE_COUNT = 6  # more than that, since some are duplicates
MAX_SCORED_OCCURRENCES = 500  # for each word and period; beyond it, occurrences are sampled
MAX_SIDE_CHARACTERS = 110  # of a sentence, on each side of the word
MIN_SIDE_CHARACTERS = 25  # a full stop closer to the word does not end the example
SENTENCE_END = regex.compile(r"""\p{Sentence_Terminal}["'”»)]*\s""")


def find_examples(
    text: PeriodCorpus, basis: Floats, words: Indices, directions: Floats
) -> dict[tuple[int, int], tuple[str, ...]]:
    """Return example sentences by (period, index in `words`).

    Each entry has at most `EXAMPLE_COUNT` sentences, from a sample of about `MAX_SCORED_OCCURRENCES` occurrences.

    Args:
        text: The periods.
        basis: From `train_basis`.
        words: Distinct word ids.
        directions: (periods, words, dimensions). The examples are the occurrences whose context vectors have the
            largest dot products with these.
    """
    rng, first_segment = np.random.default_rng(0), 0
    candidates: dict[tuple[int, int], list[tuple[float, int, int]]] = defaultdict(list)
    for chunk, offset, positions, indices in text.find_occurrences(words):
        periods = text.document_periods[text.find_documents(offset + positions)]
        is_sampled = rng.random(len(positions)) * text.counts[periods, words[indices]] < MAX_SCORED_OCCURRENCES
        positions, indices, periods = positions[is_sampled], indices[is_sampled], periods[is_sampled]
        contexts = np.zeros((len(positions), basis.shape[1]), np.float32)
        add_context_vectors(chunk, positions, basis, np.arange(len(positions)), contexts)
        scores, groups = np.vecdot(contexts, directions[periods, indices]), periods * len(words) + indices
        order = np.lexsort((-scores, groups))
        best = order[np.arange(len(order)) - np.searchsorted(groups[order], groups[order]) < CANDIDATE_COUNT]
        segment_starts = np.concatenate([[0], 1 + np.flatnonzero(chunk == SEGMENT_END)])
        segments = np.searchsorted(segment_starts, positions[best], side="right") - 1
        for i, segment in zip(best.tolist(), segments.tolist(), strict=True):
            ordinal = int(np.count_nonzero(chunk[segment_starts[segment] : positions[i]] == words[indices[i]]))
            ranked = candidates[int(periods[i]), int(indices[i])]
            ranked[:] = sorted([*ranked, (-float(scores[i]), first_segment + segment, ordinal)])[:CANDIDATE_COUNT]
        first_segment += len(segment_starts) - 1
    texts = text.load_segments({segment for ranked in candidates.values() for _, segment, _ in ranked})
    examples = {}
    for (period, index), ranked in candidates.items():
        pattern = compile_word_pattern(text.corpus.words[words[index]])
        sentences = (_extract_sentence(texts[segment], pattern, ordinal) for _, segment, ordinal in ranked)
        examples[period, index] = tuple(filter(None, dict.fromkeys(sentences)))[:EXAMPLE_COUNT]
    return examples


def _extract_sentence(segment: str, pattern: regex.Pattern, ordinal: int) -> str:
    """Return the sentence around match number `ordinal` of `pattern` in `segment`, or "" if there is no match.

    It is truncated to `MAX_SIDE_CHARACTERS` on each side of the match. A sentence boundary within `MIN_SIDE_CHARACTERS`
    of the match is ignored.
    """
    segment = " ".join(normalize_characters(segment).split())
    if not (matches := list(pattern.finditer(segment))):
        return ""
    start, stop = matches[min(ordinal, len(matches) - 1)].span()
    before, after = segment[max(0, start - MAX_SIDE_CHARACTERS) : start], segment[stop : stop + MAX_SIDE_CHARACTERS]
    if ends := list(SENTENCE_END.finditer(before[:-MIN_SIDE_CHARACTERS])):
        before = before[ends[-1].end() :]
    elif start > MAX_SIDE_CHARACTERS:
        before = "… " + before.partition(" ")[2]
    if end := SENTENCE_END.search(after, MIN_SIDE_CHARACTERS):
        after = after[: end.end() - 1]
    elif stop + MAX_SIDE_CHARACTERS < len(segment):
        after = after.rpartition(" ")[0] + " …"
    return before + segment[start:stop] + after
