"""Arrays cached on disk between commands, so that a second `translate` neither parses nor maps the vectors.

An entry's name holds a digest of everything that it was computed from, and one of its own content. So a
stale or corrupt entry is never used, and the directory can be deleted at any time.
"""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError
from isogloss.core.source_hash import compute_source_hash
from isogloss.core.storage import get_cache_directory
from isogloss.formats.files.outputs import open_atomic_output

type CacheGetOrCompute = Callable[[str, Callable[[], Floats]], Floats]

SIZE_LIMIT = 2 * 2**30  # bytes, beyond which the least recently used entries are evicted
HASH_BLOCK_BYTES = 1 << 26
SUFFIX = ".isogloss.npy"

_in_use: set[Path] = set()


def make_key(*parts: object, of_code: bool = True) -> str:
    """Return a hex digest of `parts`. With `of_code`, the digest also changes whenever the source of isogloss does."""
    return xxhash.xxh3_128_hexdigest(ascii((of_code and compute_source_hash(), parts)).encode())


def stat_files(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Return (path, size, mtime, ctime, inode) for each file in `paths`, descending into directories."""
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    states = [(file, file.stat()) for file in files if file.exists()]
    return [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for file, s in states]


def _get_entry_path(key: str, array: NDArray[Any]) -> Path:
    """Return the entry's path, whose name holds `key` and a checksum of `array`."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    content = map_parallel(
        lambda block: xxhash.xxh3_64_hexdigest(data[block].data), split_range(len(data), HASH_BLOCK_BYTES)
    )
    return get_cache_directory() / f"{key}-{make_key(content, array.shape, array.dtype.str)}{SUFFIX}"


def load_array(key: str) -> NDArray[Any] | None:
    """Return the array stored under `key`, memory-mapped read-only, or None if it is missing or corrupt."""
    with suppress(Exception):  # a corrupt file can raise any exception type
        for path in get_cache_directory().glob(f"{key}-*{SUFFIX}"):
            array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
            if _get_entry_path(key, array) == path:
                _in_use.add(path)
                with suppress(OSError):
                    path.touch()
                return array
    return None


def store_array(key: str, array: NDArray[Any]) -> None:
    """Store `array` under `key`, readable only by its owner, unless it would take half of the free disk.

    Beyond SIZE_LIMIT, the least recently used entries are evicted, except those that this process uses.
    """
    with suppress(OSError, InputError):
        (directory := get_cache_directory()).mkdir(mode=0o700, parents=True, exist_ok=True)
        free_bytes = SIZE_LIMIT - array.nbytes
        for path in sorted(directory.glob("*.isogloss.*"), key=lambda path: -path.stat().st_mtime):
            free_bytes -= path.stat().st_size
            if free_bytes < 0 and path not in _in_use:
                path.unlink()
        if array.nbytes < shutil.disk_usage(directory).free / 2:
            with open_atomic_output(path := _get_entry_path(key, array), mode=0o600) as file:
                np.save(file, array)
            _in_use.add(path)


def get_or_compute(key: str, should_store: bool, name: str, compute: Callable[[], Floats]) -> Floats:
    """Return the array stored under `key + name`, else the result of `compute`, which is stored if `should_store`."""
    if (array := load_array(key + name)) is None:
        array = compute()
        if should_store:
            store_array(key + name, array)
    return array


def compute_uncached(name: str, compute: Callable[[], Floats]) -> Floats:
    """Return the result of `compute`. This is the `CacheGetOrCompute` that caches nothing, and ignores `name`."""
    return compute()
