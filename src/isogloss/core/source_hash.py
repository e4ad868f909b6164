"""A hash of the installed package, for invalidating stored results when the code changes."""

from functools import cache
from pathlib import Path

import xxhash


@cache
def compute_source_hash() -> str:
    """Return a hex digest of the package's .py and .json files, which differs even between checkouts of one version."""
    digest = xxhash.xxh3_64()
    for path in sorted(file for file in Path(__file__).parents[1].rglob("*") if file.suffix in {".py", ".json"}):
        digest.update(path.read_bytes())
    return digest.hexdigest()
