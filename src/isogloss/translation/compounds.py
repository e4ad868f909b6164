"""Translating a phrase as a unit: finding the compound or phrase that consists of its words' translations."""

from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np

from isogloss.core.arrays import Floats, normalize_rows
from isogloss.core.keys import normalize_tokens
from isogloss.translation.translator import Translator

# Target words nearest to the sum of the phrase's vectors. On 50 en-de phrases, 500 added more wrong matches than right.
CANDIDATE_COUNT = 100
# The rest are set by hand.
MAX_PHRASE_WORDS = 3
PART_TRANSLATION_COUNT = 10  # translations of each word that a part of the compound may be
MIN_STEM_LENGTH = 3
MAX_DROPPED_LETTERS = 1  # from the end of a part, as in quell(e) + code
MAX_LINKING_LETTERS = 2  # between parts, as in arbeit + s + markt
MAX_CONNECTOR_LENGTH = 3  # of a word between parts, as in système + de + fichiers


def find_compounds(
    translator: Translator, queries: Mapping[str, Floats], part_translations: Mapping[str, Sequence[Sequence[str]]]
) -> dict[str, tuple[str, float]]:
    """Return the matching target word and its cosine, for each phrase that has one.

    Only the `CANDIDATE_COUNT` targets nearest to a phrase are tried. The lowest `_compute_match_cost` wins.

    Args:
        translator: Provides the target space.
        queries: The mapped row of each phrase, such as the sum of its words' rows.
        part_translations: For each phrase and each of its words, that word's translations, best first.
    """
    if not queries:
        return {}
    backend, target = translator.backend, translator.target
    rows = backend.to_device(normalize_rows(np.array(list(queries.values()), np.float32)))
    nearest = backend.top_k(rows, target.rows, min(CANDIDATE_COUNT, len(target.rows)))
    compounds = {}
    for phrase, indices, cosines in zip(queries, nearest.indices.tolist(), nearest.scores.tolist(), strict=True):
        parts = [normalize_tokens(translations) for translations in part_translations[phrase]]
        prefixes = tuple(word[:MIN_STEM_LENGTH] for part in parts for word in part)
        words = [target.vocabulary[index] for index in indices]
        matches = [
            (cost, -cosine, word)
            for word, form, cosine in zip(words, normalize_tokens(words), cosines, strict=True)
            if form.startswith(prefixes)
            and (cost := min(_compute_match_cost(form, order) for order in permutations(parts))) < np.inf
        ]
        if matches:
            _, negated_cosine, word = min(matches)
            compounds[phrase] = word, -negated_cosine
    return compounds


def _compute_match_cost(form: str, parts: Sequence[Sequence[str]]) -> float:
    """Return the lowest sum of translation ranks with which `parts`, in order, spell `form`, or infinity.

    Each part but the last may lose `MAX_DROPPED_LETTERS` final letters, as long as `MIN_STEM_LENGTH` remain.
    """
    if len(parts) == 1:
        return parts[0].index(form) if form in parts[0] else np.inf
    costs = [np.inf]
    for rank, translation in enumerate(parts[0]):
        shortest = max(len(translation) - MAX_DROPPED_LETTERS, min(MIN_STEM_LENGTH, len(translation)))
        for length in range(shortest, len(translation) + 1):
            if form.startswith(translation[:length]):
                costs += [rank + _compute_match_cost(rest, parts[1:]) for rest in _skip_links(form[length:])]
    return min(costs)


def _skip_links(text: str) -> list[str]:
    """Return each suffix of `text` that may follow linking letters, a hyphen, a space or a connector word.

    Up to `MAX_LINKING_LETTERS` letters are skipped, and a connector has at most `MAX_CONNECTOR_LENGTH` characters.
    """
    suffixes = [text[count:].lstrip(" -") for count in range(MAX_LINKING_LETTERS + 1)]
    splits = (suffix.partition(" ") for suffix in suffixes)
    return [*suffixes, *(rest for connector, _, rest in splits if rest and len(connector) <= MAX_CONNECTOR_LENGTH)]
