"""Building the search index of a space from its vectors, its file or the disk cache."""

import functools
import math
from collections.abc import Callable, Collection

import numpy as np

from isogloss import cache
from isogloss.alignment.records import FittedSpace
from isogloss.alignment.vector_cache import load_rows, store_rows
from isogloss.compute import Backend
from isogloss.core.arrays import Floats
from isogloss.core.keys import make_keys, normalize_tokens
from isogloss.core.progress import ProgressCallback
from isogloss.core.vectors import Vectors
from isogloss.formats.vectors.reader import open_vectors
from isogloss.normalize import UNIT, apply_transform
from isogloss.retrieval.index import Index


def compute_space_digest(space: FittedSpace) -> str:
    """Return a hash of the fingerprint and the transform of `space`, which determine its mapped rows."""
    steps = [(step.kind, None if step.array is None else step.array.tobytes()) for step in space.transform]
    return cache.make_key(space.fingerprint, steps)


def build_index(
    space: FittedSpace, in_memory: Vectors | None, backend: Backend, progress: ProgressCallback, write_cache: bool
) -> Index:
    """Return the index of the usable rows of `space`, mapped to the shared space and normalized to unit length.

    Args:
        space: The space to index.
        in_memory: Its raw vectors, or None to load the index from the disk cache or else the vector file.
        backend: The backend whose device stores the rows.
        progress: The callback for reading the file.
        write_cache: Store an index that was built from the file in the disk cache.
    """
    key = None
    if space.origin is not None and in_memory is None:
        # A modified file changes the key, so it is read again and its fingerprint is verified.
        key = cache.make_key(compute_space_digest(space), cache.stat_files(space.origin.files))
    compose = None
    if cached := key and load_rows(key):
        vocabulary, rows, positions, _ = cached
    else:
        all_vectors = in_memory or space.read_vectors(progress)
        vectors, positions = all_vectors.usable(), all_vectors.usable_rows
        vocabulary, compose = vectors.vocabulary, vectors.compose
        rows = apply_transform(space.transform + UNIT, vectors.rows, overwrite=not in_memory)
        if write_cache and key:
            store_rows(key, vocabulary, rows, positions)
    compose = _make_subword_composer(space, compose) if space.subwords else None
    return Index(space.name, vocabulary, backend.to_device(rows), positions, compose)


def _make_subword_composer(space: FittedSpace, compose: Callable[[str], Floats] | None) -> Callable[[str], Floats]:
    """Return a function from a word to its mapped unit row. If `compose` is None, the first call loads the model."""
    get_composer = functools.cache(
        lambda: compose or space.read_vectors().compose or (lambda _: np.zeros(space.dimensions))
    )
    return lambda word: apply_transform(space.transform + UNIT, np.asarray(get_composer()(word), np.float32)[None])[0]


def load_oov_vectors(space: FittedSpace, words: Collection[str], exact_words: Collection[str]) -> dict[str, Floats]:
    """Return the mapped unit row of each of `words`, in any case, and `exact_words` that the file of `space` contains.

    The file is scanned only if `max_words` excluded some of its rows from the alignment. Otherwise the result is empty.
    `InputError` is raised if it has a requested word but no longer starts with the aligned vectors.
    """
    if space.origin is None or space.origin.max_words is None or not space.origin.path.exists():
        return {}
    requested_forms, raw_rows = set(normalize_tokens([*words, *exact_words])), dict[str, Floats]()
    with open_vectors(space.origin) as stream:
        if (stream.expected_rows or math.inf) <= space.words:
            return {}
        for block in stream.blocks:
            for row, form in enumerate(normalize_tokens(block.words)):
                if form in requested_forms and block.matrix[row].any():
                    raw_rows.setdefault(block.words[row], block.matrix[row].copy())
    keys = make_keys(raw_rows, stream.kind if stream.kind == "ids" else None)
    matched_keys = {word: keys[index] for word in words if (index := keys.find(word)) is not None}
    matched_keys |= {word: word for word in exact_words if word in raw_rows}
    if matched_keys:
        space.read_vectors()  # verifies the fingerprint
    return {word: apply_transform(space.transform + UNIT, raw_rows[key][None])[0] for word, key in matched_keys.items()}
