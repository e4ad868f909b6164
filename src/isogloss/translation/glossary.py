"""Translating a list of terms, each to entries whose note gives the origin of the translation or why it has none."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from isogloss.core.arrays import Floats
from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError, check_count
from isogloss.core.keys import Keys, Words, normalize_case, normalize_tokens
from isogloss.core.pairs import Pairs
from isogloss.core.progress import ProgressCallback, ignore_progress
from isogloss.retrieval.rules import Retrieval
from isogloss.translation.compounds import MAX_PHRASE_WORDS, PART_TRANSLATION_COUNT, find_compounds
from isogloss.translation.translator import Selection, Translation, Translator

type OovLoader = Callable[[Collection[str], Collection[str]], Mapping[str, Floats]]
"""From words to match in any case, and words to match exactly, to the mapped rows of those in the vector file."""

WORD = re.compile(r"""[^\s/,;:()"“”„«»!?-]+""")
PHRASE_SEPARATOR = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}-]+")
MAX_SUGGESTION_COUNT = 20  # unknown words that get a spelling suggestion, each of which scans the vocabulary
APPROVED, WORD_BY_WORD, COMPOUND = "approved", "translated word by word", "matched to a compound"
RARE, COMPOSED = "beyond the words that were aligned", "built from subwords"


class Entry(NamedTuple):
    """A row of a glossary. A term with no translation has an empty `target`, and the reason in `note`."""

    source: str
    target: str
    confidence: float | None
    similarity: float | None
    note: str = ""


class ApprovedPairs:
    """The pairs of `dictionary`, which are returned unchanged even if the vectors of `translator` lack their words."""

    def __init__(self, translator: Translator, dictionary: Dictionary | None) -> None:
        self.translator, sides = translator, (translator.source, translator.target)
        names = [side.name for side in sides]
        self.pairs = [] if dictionary is None else dictionary.as_given(sides[0].vocabulary, sides[1].vocabulary, names)
        if dictionary is not None and not self.pairs:
            raise InputError(f"{dictionary.name} has no pair to approve.")
        self._targets: dict[str, list[str]] = defaultdict(list)
        for source, target in dict.fromkeys(self.pairs):
            self._targets[source].append(target)
        self._sources_by_form: dict[str, list[str]] = defaultdict(list)
        if isinstance(sides[0].vocabulary, Words):
            for source, form in zip(self._targets, normalize_tokens(list(self._targets)), strict=True):
                self._sources_by_form[form].append(source)

    def get_entries(self, term: str) -> list[Entry]:
        """Return the approved translations of `term`, or else of a spelling that `_is_applicable` it."""
        variants = self._sources_by_form.get(normalize_tokens([term])[0], ())
        source = term if term in self._targets else next((s for s in variants if self._is_applicable(s, term)), term)
        targets = self._targets.get(source, ())
        return [
            Entry(term, target, 1.0, self.translator.compute_similarity(term, target), APPROVED) for target in targets
        ]

    def find_source_row(self, source: str) -> int | None:
        """Return the row of the source word to which the approved `source` applies, or None."""
        vocabulary = self.translator.source.vocabulary
        row = vocabulary.find(source)
        return row if row is not None and self._is_applicable(source, vocabulary[row]) else None

    def _is_applicable(self, source: str, word: str) -> bool:
        """Return False if case distinguishes the approved `source` from `word`, a variant of its spelling.

        It does for an acronym ("WHO" and "who"), and where the vectors have both ("Polish" and "polish").
        """
        if [*filter(str.isupper, source)] == [*filter(str.isupper, word)]:
            return True
        rows = {self.translator.source.vocabulary.row(spelling) for spelling in (source, word)} - {None}
        return len(rows) < 2 and not any(letter.isupper() for part in WORD.findall(source) for letter in part[1:])

    @property
    def rows(self) -> Pairs:
        """The (source row, target row) pairs of the approved pairs that the vectors contain."""
        rows = ((self.find_source_row(a), self.translator.target.vocabulary.find(b)) for a, b in self.pairs)
        return Pairs.of((i, j) for i, j in rows if i is not None and j is not None)


def build_glossary(
    terms: Iterable[str], k: int, retrieval: Retrieval, approved: ApprovedPairs, load_oov: OovLoader
) -> list[Entry]:
    """Return between 1 and `k` entries for each of `terms`, in order.

    A term is looked up in `approved`, among the aligned words and by `load_oov` in the rest of their file. A word
    that is in none is built from subwords. Such a phrase is matched to a compound, or else translated word by word.
    """
    check_count("k", k, 1)
    term_list = list(terms)
    if isinstance(terms, str) or not all(isinstance(term, str) for term in term_list):
        raise InputError(f"terms must be a list of strings, got {terms!r:.60}.")
    translator, vocabulary = approved.translator, approved.translator.source.vocabulary
    pending = [term for term in dict.fromkeys(term_list) if not approved.get_entries(term)]
    phrases = {
        t: WORD.findall(t) for t in pending if isinstance(vocabulary, Words) and _find_row(vocabulary, t) is None
    }
    phrases = {term: words for term, words in phrases.items() if words and words != [term]}
    pending = list(dict.fromkeys([*pending, *(word for words in phrases.values() for word in words)]))
    queries, notes = _build_queries(translator, pending, phrases, load_oov)
    results = translator.translate_rows(list(queries), np.array(list(queries.values())), k, retrieval)
    translated = {
        word: [Entry(*translation, notes.get(word, "")) for translation in translations]
        for word, translations in zip(queries, results, strict=True)
    }
    compounds = _match_compounds({t: w for t, w in phrases.items() if t not in queries}, queries, retrieval, approved)
    suggests_spelling = len(pending) - len(translated) <= MAX_SUGGESTION_COUNT

    def get_word_entries(word: str) -> list[Entry]:
        entries = translated.get(word, [])
        spaced = [entry._replace(target=_restore_spaces(entry.target, translator)) for entry in entries]
        return approved.get_entries(word) or spaced

    def get_term_entries(term: str) -> list[Entry]:
        """Return the entries of `term` itself, or else of its compound and its words, or else one that says why not."""
        if entries := get_word_entries(term):
            return entries
        parts = {word: get_word_entries(word) for word in phrases.get(term, ())}
        if not parts or not all(parts.values()):
            missing = next((word for word, entries in parts.items() if not entries), term)
            return [Entry(term, "", None, None, translator.format_oov_message(missing, suggests_spelling))]
        literal = _join_translations(term, [parts[word][0] for word in phrases[term]])
        if term not in compounds:
            return [literal]
        target, similarity = compounds[term]
        return [Entry(term, _restore_spaces(target, translator), literal.confidence, similarity, COMPOUND), literal][:k]

    return [entry for term in term_list for entry in get_term_entries(term)]


def _find_row(vocabulary: Keys, term: str) -> int | None:
    """Return the row of `term`, or of the phrase that has spaces for its hyphens and apostrophes, or None."""
    row = vocabulary.find(term)
    if row is None and isinstance(vocabulary, Words) and len(words := PHRASE_SEPARATOR.split(term)) > 1 and all(words):
        return vocabulary.find(" ".join(words))
    return row


def _restore_spaces(target: str, translator: Translator) -> str:
    """Return `target` with spaces for its underscores if it is a phrase of words that the target space has."""
    vocabulary, words = translator.target.vocabulary, target.split("_")
    is_phrase = len(words) > 1 and isinstance(vocabulary, Words) and all(vocabulary.row(w) is not None for w in words)
    return " ".join(words) if is_phrase else target


def _build_queries(
    translator: Translator, words: Sequence[str], phrases: Collection[str], load_oov: OovLoader
) -> tuple[dict[str, Floats], dict[str, str]]:
    """Return the mapped row of each of `words` that has one, and a note for those that were not aligned."""
    source = translator.source
    rows = {word: row for word in words if (row := _find_row(source.vocabulary, word)) is not None}
    matrix = translator.backend.to_host(source.rows[np.fromiter(rows.values(), np.int64)])
    missing = [word for word in words if word not in rows]
    # The file may have a word's own spelling beyond the aligned rows, which takes precedence over another case.
    spellings = {word: source.vocabulary[row] for word, row in rows.items()}
    folded = [
        word for word, other in spellings.items() if word != other and normalize_case(word) == normalize_case(other)
    ]
    rare = dict(load_oov(missing, folded)) if missing or folded else {}
    composed = {
        word: source.compose(word) for word in missing if source.compose and word not in rare and word not in phrases
    }
    composed = {word: row for word, row in composed.items() if row.any()}
    queries = dict(zip(rows, matrix, strict=True)) | rare | composed
    return queries, dict.fromkeys(rare, RARE) | dict.fromkeys(composed, COMPOSED)


def _match_compounds(
    phrases: Mapping[str, Sequence[str]], queries: Mapping[str, Floats], retrieval: Retrieval, approved: ApprovedPairs
) -> dict[str, tuple[str, float]]:
    """Return the result of `find_compounds` for those `phrases` whose words all have a row in `queries`.

    A phrase must have 2 to `MAX_PHRASE_WORDS` words. Each contributes its approved translations, or else its top
    `PART_TRANSLATION_COUNT`.
    """
    translator = approved.translator
    phrases = {t: ws for t, ws in phrases.items() if 1 < len(ws) <= MAX_PHRASE_WORDS and all(w in queries for w in ws)}
    if not isinstance(translator.target.vocabulary, Words):
        return {}
    words = list(dict.fromkeys(word for phrase in phrases.values() for word in phrase))
    results = translator.translate_rows(words, np.array([queries[w] for w in words]), PART_TRANSLATION_COUNT, retrieval)
    targets = {
        word: [entry.target for entry in approved.get_entries(word)] or [entry.target for entry in translations]
        for word, translations in zip(words, results, strict=True)
    }
    sums = {term: np.sum([queries[word] for word in phrase], axis=0) for term, phrase in phrases.items()}
    return find_compounds(translator, sums, {term: [targets[w] for w in phrase] for term, phrase in phrases.items()})


def _join_translations(term: str, parts: Sequence[Entry]) -> Entry:
    """Return the word-by-word entry of `term`, whose confidence is the product of those of `parts`."""
    confidence = math.prod(part.confidence or 0 for part in parts)
    similarities = [part.similarity for part in parts if part.similarity is not None]
    similarity = float(np.mean(similarities)) if similarities else None
    return Entry(term, " ".join(part.target for part in parts), confidence, similarity, WORD_BY_WORD)


def build_approved_lexicon(
    approved: ApprovedPairs,
    words: int | None,
    selection: Selection,
    retrieval: Retrieval,
    progress: ProgressCallback = ignore_progress,
) -> list[Translation]:
    """Return `Translator.lexicon`, in which each pair of `approved` replaces its word's entry or else is appended."""
    entries = approved.translator.lexicon(words, selection, progress, approved.rows, retrieval)
    if not approved.pairs:
        return entries
    replacements: dict[str, list[Translation]] = defaultdict(list)
    for source, target in dict.fromkeys(approved.pairs):
        similarity = approved.translator.compute_similarity(source, target)
        row = approved.find_source_row(source)
        key = source if row is None else approved.translator.source.vocabulary[row]
        replacements[key].append(Translation(source, target, 1.0, math.nan if similarity is None else similarity))
    merged = [translation for entry in entries for translation in replacements.pop(entry.source, [entry])]
    return merged + [translation for remaining in replacements.values() for translation in remaining]


def filter_by_confidence(confidence: float, entries: Sequence[Entry]) -> list[Entry]:
    """Return the `entries` that reach `confidence`, and an empty entry with a note for each term that has none."""
    is_retained = [entry.confidence is None or entry.confidence >= confidence for entry in entries]
    retained_terms = {entry.source for entry, retained in zip(entries, is_retained, strict=True) if retained}
    best = {entry.source: entry for entry in reversed(entries)}
    note = f"no translation reaches confidence {confidence:g}"
    return [
        entry if retained else Entry(entry.source, "", None, None, note)
        for entry, retained in zip(entries, is_retained, strict=True)
        if retained or (entry.source not in retained_terms and entry == best[entry.source])
    ]
