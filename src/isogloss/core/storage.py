"""The cache directory, and allocation of matrices that may be too large for memory."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from isogloss.core.arrays import Floats

MAX_IN_MEMORY_BYTES = 1 << 29  # a larger matrix is memory-mapped; set by hand


def get_cache_directory() -> Path:
    """Return ISOGLOSS_CACHE if it is set, and otherwise the platform's user cache directory for isogloss."""
    return Path(os.environ.get("ISOGLOSS_CACHE") or platformdirs.user_cache_path("isogloss"))


def allocate_matrix(row_count: int, column_count: int) -> Floats:
    """Return an uninitialized float32 matrix of shape (`row_count`, `column_count`).

    Above `MAX_IN_MEMORY_BYTES` it is mapped to an unlinked file, unless that file cannot be allocated. The file is
    in the cache directory, since the temporary directory is often a RAM disk.
    """
    if (byte_count := 4 * row_count * column_count) > MAX_IN_MEMORY_BYTES:
        with suppress(OSError):
            get_cache_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
                if hasattr(os, "posix_fallocate"):  # otherwise a full disk causes SIGBUS at a later write
                    os.posix_fallocate(file.fileno(), 0, byte_count)
                return np.asarray(np.memmap(file, np.float32, "w+", shape=(row_count, column_count)))
    return np.empty((row_count, column_count), np.float32)
