"""Reading the vectors inside fastText models and spaCy pipelines, through their libraries."""

import logging
from pathlib import Path

import numpy as np

from isogloss.core.errors import InputError, import_optional
from isogloss.core.keys import normalize_case
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors
from isogloss.formats.wordlists.frequencies import load_language_ranks

log = logging.getLogger(__name__)

FLORET_VOCABULARY_SIZE = 200_000  # as the command line's default for --max-words
FASTTEXT_SUPERVISED = 3
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")


def read_fasttext(seekable: Path, path: Path) -> Vectors:
    """Return the vectors of the fastText .bin model in `seekable`, which is `path` decompressed."""
    with seekable.open("rb") as file:
        header = np.frombuffer(file.read(40).ljust(40, b"\0"), "<i4")
    if header[9] == FASTTEXT_SUPERVISED:  # only these can be quantized
        raise InputError(
            f"{path} is a supervised fastText model, perhaps quantized: a classifier, which gensim cannot load. "
            "Use the .vec file that training wrote beside it, or make one with `fasttext print-word-vectors`."
        )
    fasttext = import_optional("gensim.models.fasttext", extra="gensim")
    try:
        model = fasttext.load_facebook_vectors(str(seekable))
    except Exception as error:  # gensim raises many types for corrupt data
        raise InputError(f"Cannot read the fastText model {path}; it may be truncated ({error}).") from error
    return Vectors(model.index_to_key, model.vectors, str(path), compose=model.get_vector if model.bucket else None)


def _find_spacy_tables(directory: Path) -> list[Path]:
    """Return the sorted paths of spaCy's vocab/vectors files in `directory`, or else in its direct subdirectories."""
    return sorted(directory.glob("vocab/vectors")) or sorted(directory.glob("*/vocab/vectors"))


def is_spacy(directory: Path) -> bool:
    """Return True if `directory` holds one spaCy pipeline."""
    return len(_find_spacy_tables(directory)) == 1


def read_spacy(source: VectorSource) -> Vectors:
    """Return the vectors of the spaCy pipeline `source.path`, most frequent first, with one spelling of each word.

    spaCy lists "dog", "Dog" and "DOG" apart. They would crowd the frequent rows and compete as answers.

    A floret table has no words, so it gives the `FLORET_VOCABULARY_SIZE` most frequent words of its language.
    """
    directory, tables = source.path, _find_spacy_tables(source.path)
    spacy = import_optional("spacy", extra="spacy")
    try:
        vocab = spacy.vocab.Vocab().from_disk(tables[0].parent)
        language = spacy.util.load_meta(tables[0].parents[1] / "meta.json")["lang"]
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"Cannot read the spaCy pipeline {directory}: {error}") from error
    ranks = load_language_ranks(language, source.literal) or {}
    if vocab.vectors.mode == "floret":  # the table holds only subwords
        words = list(ranks)[:FLORET_VOCABULARY_SIZE]
    else:
        words_by_row: dict[int, str] = {}  # a pruned table points many words at one row; the first names it
        for key, row in vocab.vectors.key2row.items():
            if key in vocab.strings:
                words_by_row.setdefault(row, vocab.strings[key])
        words = [words_by_row[row] for row in sorted(words_by_row) if words_by_row[row].strip()]
        if ranks and not _is_in_frequency_order(words, ranks):
            log.info(f"{directory}: rows are not in frequency order, so they were sorted by word frequency.")
            words.sort(key=lambda word: (ranks.get(normalize_case(word), len(ranks)), word != word.lower()))
    if not words:
        raise InputError(f"The spaCy pipeline {directory} has no word vectors. Use an md or lg pipeline.")
    spellings: dict[str, str] = {}
    for word in words:
        spellings.setdefault(normalize_case(word), word)
    words = list(spellings.values())
    compose = vocab.get_vector if vocab.vectors.mode == "floret" else None
    return Vectors(words, vocab.vectors.get_batch(words), str(directory), compose=compose)


def _is_in_frequency_order(words: list[str], ranks: dict[str, int]) -> bool:
    """Return True if most of the first 1% of `words` are among the most frequent 2%, according to `ranks`."""
    known_ranks = np.array([ranks[normalize_case(word)] for word in words if normalize_case(word) in ranks])
    top_count = max(1, len(known_ranks) // 100)
    return len(known_ranks) < 100 or bool(np.median(known_ranks[:top_count]) <= np.sort(known_ranks)[2 * top_count])
