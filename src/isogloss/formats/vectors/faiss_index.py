"""Reading and writing faiss index files, through faiss."""

import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from isogloss.compute.threads import split_range
from isogloss.core.arrays import Indices
from isogloss.core.errors import InputError, import_optional
from isogloss.core.keys import RowNumbers
from isogloss.core.vector_source import WORD_LIST_SUFFIX, VectorSource
from isogloss.core.vectors import check_dimensions, find_invalid_row
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.formats.vectors.stream import Block, VectorStream, compute_block_rows
from isogloss.formats.wordlists.vocabulary_reader import read_word_list

log = logging.getLogger(__name__)

HEADER = re.compile(rb"I[A-Za-z]\w\w..\0\0.{8}\0\0\x10\0{5}", re.DOTALL)  # type, dimensions, row count, 2 ** 20
INTEGER_ID = re.compile(r"0|[1-9][0-9]{0,18}")


def is_faiss_index(prefix: bytes) -> bool:
    """Return True if `prefix`, the first bytes of a file, is the header of a faiss index."""
    return HEADER.match(prefix) is not None


def stream_faiss_index(seekable: Path, source: VectorSource) -> VectorStream:
    """Return the vectors that the faiss index in `seekable`, which is `source.path` decompressed, reconstructs.

    The keys are the index's own ids. If it has none, they come from a `.words` file beside it, or are row numbers.
    """
    faiss = import_optional("faiss", extra="faiss")
    try:
        index = faiss.read_index(str(seekable))
        storage, labels, ids = _resolve_labels(faiss, index)
        storage.reconstruct_batch(labels[:1])
    except (RuntimeError, MemoryError) as error:
        cause = str(error).strip().rpartition(": ")[2]
        raise InputError(f"{source.path} is a faiss index that is corrupt or cannot reconstruct ({cause}).") from error
    check_dimensions(index.d, source.path)
    if seekable.stat().st_size < 4 * index.d * len(labels):
        log.warning(f"{source.path} is a compressed faiss index, so its reconstructed vectors are approximate.")
    keys: Sequence[str] = RowNumbers(ids)
    has_ids = not np.array_equal(ids, np.arange(len(ids)))
    if not has_ids and source.words is None and source.word_list is not None:
        keys = read_word_list(source, len(ids))

    def iter_blocks() -> Iterator[Block]:
        for part in split_range(len(keys), compute_block_rows(index.d)):
            matrix = storage.reconstruct_batch(labels[part])
            if (row := find_invalid_row(matrix)) is not None:
                raise InputError(f"{source.path}, row {part.start + row + 1}: it holds NaN or a huge value.")
            yield Block(keys[part], matrix)

    stream = VectorStream(index.d, len(keys), iter_blocks(), faiss_metric=index.metric_type)
    return replace(stream, kind="ids" if has_ids else "row numbers" if isinstance(keys, RowNumbers) else None)


def _resolve_labels(faiss: Any, index: Any) -> tuple[Any, Indices, Indices]:
    """Return the part of `index` that reconstructs, the labels to pass to it, and the user's id for each label."""
    if isinstance(index, faiss.IndexIDMap):
        storage, labels, _ = _resolve_labels(faiss, faiss.downcast_index(index.index))
        storage.referenced_objects = [index]  # `index` owns the memory of `storage`
        return storage, labels, faiss.vector_to_array(index.id_map)[labels]
    labels = np.arange(index.ntotal)
    if (inverted_file := faiss.try_extract_index_ivf(index)) is not None:
        lists = inverted_file.invlists
        sizes = {number: lists.list_size(number) for number in range(lists.nlist)}
        members = (faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes.items() if size)
        labels = np.sort(np.concatenate([labels[:0], *members]))
        inverted_file.set_direct_map_type(faiss.DirectMap.Hashtable)
    return index, labels, labels


def write_faiss_index(stream: VectorStream, path: Path) -> Generator[int]:
    """Write `stream` to `path` as a flat faiss index, which is built in memory, and yield each block's row count.

    The metric is that of the index that `stream` was read from, or else the inner product. Integer keys become
    the index's ids, and other keys are written to a `.words` file beside it.
    """
    faiss = import_optional("faiss", extra="faiss")
    metric = faiss.METRIC_INNER_PRODUCT if stream.faiss_metric is None else stream.faiss_metric
    flat = faiss.IndexFlat(stream.dimensions, metric)
    index, keys = faiss.IndexIDMap2(flat), list[str]()
    for block in stream.blocks:
        flat.add(block.matrix)
        keys += block.words
        yield len(block.words)
    word_list = path.with_suffix(WORD_LIST_SUFFIX)
    are_integers = all(INTEGER_ID.fullmatch(key) and int(key) < 2**63 for key in keys)
    if has_ids := are_integers and any(key != str(row) for row, key in enumerate(keys)):
        faiss.copy_array_to_vector(np.array(keys, np.int64), index.id_map)
        index.ntotal = flat.ntotal
    with ExitStack() as stack:
        # An earlier word list would otherwise name the rows of the new index.
        if not are_integers or (word_list.exists() and not has_ids):
            if invalid := [key for key in keys if not key or re.search(r"[\0\r\n]", key)]:
                raise InputError(f"The key {invalid[0]!r} cannot be written to {word_list}: it must be one line.")
            lines = "\n".join([*keys, ""]).encode("utf-8", "surrogateescape")
            stack.enter_context(open_atomic_output(word_list)).write(lines)
        file = stack.enter_context(open_atomic_output(path))
        faiss.write_index(index if has_ids else flat, faiss.PyCallbackIOWriter(file.write))
