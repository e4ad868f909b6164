"""Reading bare matrices: .npy, .npz and safetensors."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from isogloss.compute.threads import map_streaming, split_range
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError
from isogloss.core.keys import RowNumbers
from isogloss.core.table import select_column
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import check_dimensions, find_invalid_row
from isogloss.formats.files.inputs import (
    check_expansion,
    ensure_seekable,
    open_decompressed,
    read_lines,
    wrap_read_errors,
)
from isogloss.formats.vectors.stream import Block, VectorStream, compute_block_rows
from isogloss.formats.wordlists.vocabulary_reader import read_word_list

NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\3\4"
TENSOR_TYPES = {"F": "<f", "I": "<i", "U": "<u"}

type Opener = Callable[[], NDArray[Any]]


def is_matrix(prefix: bytes) -> bool:
    """Return True if `prefix` begins .npy, .npz, or safetensors with its 8-byte length and JSON."""
    return prefix.startswith((NPY_MAGIC, ZIP_MAGIC)) or prefix[4:9] == b"\0\0\0\0{"


def read_matrix(path: Path) -> Floats:
    """Return the small matrix in `path`: .npy, safetensors or rows of numbers in text."""
    with open_decompressed(path) as file:
        if is_matrix(prefix := file.read(9)):
            with ensure_seekable(path, prefix, file) as seekable:
                return np.array(_open_matrix(seekable, VectorSource(path))[0]())
    try:
        return np.loadtxt([line.replace(",", " ") for line in read_lines(path)], ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} is neither an alignment nor a matrix: {error}") from error


def stream_matrix(seekable: Path, source: VectorSource) -> VectorStream:
    """Return the stream of the matrix in `seekable`, which is `source.path` decompressed."""
    reopen, keys = _open_matrix(seekable, source)
    row_count, dimensions = (stored := reopen()).shape
    check_dimensions(dimensions, source.path)
    if source.words is None and source.word_list is not None:
        keys = read_word_list(source, row_count)
    elif source.key is not None and keys is None and source.words is None:
        raise InputError(f"{source.path} is a bare matrix, so it has no key {source.key!r}.")

    def read_block(part: slice) -> Block:
        with np.errstate(over="ignore"):
            matrix = np.array(reopen()[part], np.float32, order="C")  # a new mapping frees the pages already read
        if (index := find_invalid_row(matrix)) is not None:
            raise InputError(f"{source.path}, row {part.start + index + 1}: it holds NaN or a huge value.")
        return Block(RowNumbers(range(part.start, part.stop)) if keys is None else keys[part], matrix)

    row_count = row_count if keys is None else len(keys)
    blocks = map_streaming(read_block, split_range(row_count, compute_block_rows(dimensions)))
    is_mapped = seekable == source.path and isinstance(stored, np.memmap)
    mapped = (RowNumbers(range(row_count)) if keys is None else keys, stored) if is_mapped else None
    return VectorStream(dimensions, row_count, blocks, "row numbers" if keys is None else None, mapped=mapped)


def _open_matrix(seekable: Path, source: VectorSource) -> tuple[Opener, Sequence[str] | None]:
    """Return a function that maps the file's matrix into memory, and the file's keys if any. Nothing is unpickled."""
    with wrap_read_errors(f"a matrix from {source.path}"):
        with seekable.open("rb") as file:
            prefix = file.read(len(NPY_MAGIC))
        keys = None
        if prefix == NPY_MAGIC:
            if source.column is not None:
                raise InputError(f"{source.path} is one matrix, so it has no column {source.column!r}.")
            reopen: Opener = partial(np.load, seekable, mmap_mode="r", allow_pickle=False)
        elif prefix.startswith(ZIP_MAGIC):
            stored, keys = _read_npz(seekable, source)
            reopen = stored.view
        else:
            reopen = _open_safetensors(seekable, source)
        matrix = reopen()
    if matrix.ndim != 2 or not np.can_cast(matrix.dtype, np.float64):
        raise InputError(f"{source.path}: expected a matrix of numbers, not {matrix.dtype} of shape {matrix.shape}.")
    return reopen, keys


def _select_array(source: VectorSource, role: str, option: str, names: Sequence[str], requested: str | None) -> str:
    """Return the array name among `names` that `select_column` chooses for `role`, given the name `requested`.

    `option` is the command-line option that an error message suggests.
    """
    return names[select_column(source.path, role, option, names, requested, range(len(names)))]


def _read_npz(seekable: Path, source: VectorSource) -> tuple[NDArray[Any], Sequence[str] | None]:
    """Return the matrix in the .npz file `seekable` and its keys, which are None if absent or given by `source.words`.

    `source.column` and `source.key` name the arrays. By default the keys are a one-dimensional array with an entry for
    each row, over 90% of them distinct, and strings are preferred to integers.
    """
    with np.load(seekable, allow_pickle=False) as archive:
        check_expansion(seekable, sum(member.file_size for member in archive.zip.filelist))
        try:
            arrays: Mapping[str, NDArray[Any]] = {n: a for n, a in archive.items() if isinstance(a, np.ndarray)}
        except ValueError as error:
            advice = "isogloss never unpickles, so save words with np.array(words, dtype=str)"
            raise InputError(f"Cannot read {source.path} ({error}): {advice}.") from error
    if not arrays:
        raise InputError(f"{source.path} is an archive with no NumPy array. Extract it, or end its name in .zip.")
    matrix_names = [name for name, array in arrays.items() if array.ndim == 2]
    matrix = arrays[_select_array(source, "vectors", "--column", matrix_names, source.column)]
    key_names = [
        name for name, array in arrays.items() if array.shape == matrix.shape[:1] and array.dtype.kind in "USiu"
    ]
    if source.key is None:  # labels repeat, and counts accompany words
        key_names = [name for name in key_names if len(np.unique(arrays[name])) > 0.9 * len(matrix)]
        key_names = [name for name in key_names if arrays[name].dtype.kind in "US"] or key_names
    if source.words is not None or not (key_names or source.key):
        return matrix, None
    keys = arrays[_select_array(source, "keys", "--key", key_names, source.key)].tolist()
    return matrix, [key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else str(key) for key in keys]


def _open_safetensors(seekable: Path, source: VectorSource) -> Opener:
    """Return a function that memory-maps the two-dimensional tensor in `seekable` that `source.column` selects."""
    with safe_open(seekable, "np"), seekable.open("rb") as file:  # the library checks the layout, but cannot map it
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    matrix_names = [name for name, tensor in header.items() if name != "__metadata__" and len(tensor["shape"]) == 2]
    tensor = header[_select_array(source, "vectors", "--column", matrix_names, source.column)]
    if (kind := tensor["dtype"]) == "BF16":
        from ml_dtypes import bfloat16

        dtype = np.dtype(bfloat16)
    elif kind[0] in TENSOR_TYPES and kind[1:].isdigit():
        dtype = np.dtype(f"{TENSOR_TYPES[kind[0]]}{int(kind[1:]) // 8}")
    else:
        raise InputError(f"{source.path} holds numbers of type {kind}. Save them in half precision or more.")
    return lambda: np.memmap(seekable, dtype, "r", data_offset + tensor["data_offsets"][0], tuple(tensor["shape"]))
