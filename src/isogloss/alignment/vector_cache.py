"""Caching parsed vectors, so that the commands after `align` map them into memory instead of parsing text again."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from isogloss import cache
from isogloss.core.arrays import Floats, Indices
from isogloss.core.keys import Ids, Keys, RowNumbers, Words
from isogloss.core.strings import StringArray
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import SourceRowIndex, Vectors
from isogloss.formats.files.inputs import split_suffix

# These are read about as fast as the cache is.
BINARY_SUFFIXES = {".npy", ".safetensors", ".parquet", ".pq", ".arrow", ".feather", ".ipc", ".faiss"}
KEY_CLASSES = (Words, Ids, RowNumbers)


def store_rows(key: str, vocabulary: Keys, rows: Floats, positions: Indices, total: int = 0) -> None:
    """Cache `rows` with their `vocabulary`, their `positions` in a larger matrix, and its `total` row count."""
    names = StringArray.from_strings([] if isinstance(vocabulary, RowNumbers) else vocabulary[:])
    if names.is_contiguous:
        header = KEY_CLASSES.index(type(vocabulary)), vocabulary.is_ranked, total
        cache.store_array(f"{key}keys", np.frombuffer(names.data, np.uint8))
        cache.store_array(f"{key}positions", np.r_[header, positions])
        cache.store_array(f"{key}rows", rows)


def load_rows(key: str) -> tuple[Keys, Floats, Indices, int] | None:
    """Return the arguments of `store_rows` for `key`, with the rows memory-mapped, or None if any is not cached."""
    names, numbers, rows = (cache.load_array(f"{key}{part}") for part in ("keys", "positions", "rows"))
    if names is None or numbers is None or rows is None:
        return None
    (class_index, is_ranked, total), positions = numbers[:3].tolist(), numbers[3:]
    if KEY_CLASSES[class_index] is RowNumbers:
        return RowNumbers(positions), rows, positions, total
    key_class = Words if KEY_CLASSES[class_index] is Words else Ids
    return key_class(StringArray.from_lines(names.tobytes()), bool(is_ranked)), rows, positions, total


def _make_key(fingerprint: str, source: VectorSource) -> str:
    """Return the key of parsed vectors. It changes with their files, which are then read and verified again."""
    return cache.make_key("parsed", fingerprint, cache.stat_files(path.resolve() for path in source.files))


@contextmanager
def store_in_background(spaces: Sequence[Vectors]) -> Iterator[None]:
    """Cache those of `spaces` that were parsed from text, on another thread, while the block runs."""

    def store_vectors(vectors: Vectors) -> None:
        source, file_rows = vectors.origin, vectors.file_rows
        is_small = 4 * len(vectors) * vectors.dimensions <= cache.SIZE_LIMIT // 2
        is_text = source and source.path.is_file() and split_suffix(source.path)[1] not in BINARY_SUFFIXES
        if source and file_rows and is_small and is_text and not vectors.compose:
            key = _make_key(vectors.fingerprint, source)
            store_rows(key, vectors.vocabulary, vectors.rows[:], file_rows.positions, file_rows.total or 0)

    with ThreadPoolExecutor(1) as pool:
        results = pool.map(store_vectors, spaces)
        yield
        list(results)


def load_cached_vectors(fingerprint: str, source: VectorSource, name: str) -> Vectors | None:
    """Return the vectors with `fingerprint` as the space `name`, if they were cached and `source` is unchanged."""
    if (cached := load_rows(_make_key(fingerprint, source))) is None:
        return None
    vocabulary, rows, positions, total = cached
    vectors = Vectors(vocabulary, rows, name)
    vectors.origin, vectors.file_rows = source, SourceRowIndex(positions, total or None)
    vectors.fingerprint = fingerprint  # the entry's checksum has been verified
    return vectors
