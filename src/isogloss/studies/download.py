"""Downloading the papers' data into the layout of a `Dataset`. smart_open does the HTTP transfers."""

import io
import logging
import re
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import xxhash

from isogloss.core.errors import InputError, import_optional, make_unknown_name_error
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.formats.files.inputs import read_lines, wrap_read_errors
from isogloss.formats.files.outputs import open_atomic_output, wrap_write_errors
from isogloss.studies.dataset import NAME_FILE, Dataset, reverse_pair, split_pair
from isogloss.studies.results import compute_file_digest

log = logging.getLogger(__name__)

BASE_URLS = {"muse": "https://dl.fbaipublicfiles.com", "vecmap": "http://ixa2.si.ehu.es/martetxe/vecmap"}
MUSE_RANK_RANGES = {"train": "0-5000", "test": "5000-6500"}
ARCHIVE_FILE = "dictionaries.tar.gz"
CHECKSUM_FILE = "SHA256SUMS"
# All three are set by hand.
MAX_DICTIONARY_BYTES = 1 << 28  # larger archive members are not extracted
CHUNK_BYTES = 1 << 17  # bytes between two progress reports
TIMEOUT_SECONDS = 60
HTML_PATTERN = re.compile(rb"\s*<(!doctype|html|head|body|\?xml)[\s>]", re.IGNORECASE)


def download_dataset(
    name: str,
    pairs: Sequence[str],
    directory: Path,
    mirror: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> None:
    """Download the files that `directory` lacks for `pairs` of the data set `name`, a key of `BASE_URLS`.

    A file's SHA-256 is recorded at its first download, and any later download must match it. `mirror` replaces the
    base URL.
    """
    if name not in BASE_URLS:
        raise make_unknown_name_error("data set", name, BASE_URLS)
    base_url = (mirror or BASE_URLS[name]).rstrip("/")
    urls = {local: f"{base_url}/{remote}" for local, remote in _list_files(name, pairs)}
    with wrap_write_errors(directory):
        (directory / "dictionaries").mkdir(parents=True, exist_ok=True)
    has_files = any((directory / local).exists() for local in (NAME_FILE, *urls))
    if has_files and Dataset.from_directory(directory).name != name:
        raise InputError(f"{directory} already holds other data than {name!r}. Choose another directory with -o.")
    for url in (url for local, url in urls.items() if not (directory / local).exists()):
        with _open_url(url):  # detects an unknown pair before gigabytes are downloaded
            pass
    _write_atomically(directory / NAME_FILE, f"{name}\n".encode())
    lines = read_lines(directory / CHECKSUM_FILE) if (directory / CHECKSUM_FILE).exists() else []
    checksums = {local: digest for digest, _, local in (line.partition("  ") for line in lines if line)}
    for local, url in urls.items():
        if not (path := directory / local).exists():
            checksums[local] = _download_file(url, path, checksums.get(local), progress)
        elif checksums.setdefault(local, digest := compute_file_digest(path)) != digest:
            log.warning(f"{path} has changed since its download, and was kept. Delete it to download it again.")
        listing = "".join(f"{digest}  {local}\n" for local, digest in checksums.items())
        _write_atomically(directory / CHECKSUM_FILE, listing.encode())
        if local == ARCHIVE_FILE:
            _extract_dictionaries(directory, pairs)


def _list_files(name: str, pairs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (local path, remote path), both relative, for each file of `pairs`. Dictionaries come first."""
    languages = [language for pair in pairs for language in split_pair(pair)]
    if name == "vecmap":
        yield ARCHIVE_FILE, ARCHIVE_FILE
        yield from ((f"{language}.vec.gz", f"{language}.emb.txt.gz") for language in languages)
        return
    for pair, (split, ranks) in product([*pairs, *map(reverse_pair, pairs)], MUSE_RANK_RANGES.items()):
        yield f"dictionaries/{pair}.{split}.tsv", f"arrival/dictionaries/{pair}.{ranks}.txt"
    yield from ((f"{language}.vec", f"fasttext/vectors-wiki/wiki.{language}.vec") for language in languages)


@contextmanager
def _open_url(url: str) -> Iterator[Any]:
    """Yield a seekable binary stream of `url`, and raise `InputError` for a transfer that fails."""
    http, urllib3 = (import_optional(module, extra="studies") for module in ("smart_open.http", "urllib3"))
    try:
        with http.open(url, "rb", timeout=TIMEOUT_SECONDS) as stream:
            yield stream
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        raise InputError(f"Cannot download {url}: {error}. Completed transfers are kept for the next try.") from error


def _download_file(url: str, path: Path, expected_digest: str | None, progress: ProgressCallback) -> str:
    """Download `url` to `path` and return its SHA-256, which must equal `expected_digest` unless that is None."""
    with _open_url(url) as stream:
        headers = stream.response.headers
        # The name depends on the remote version, so that bytes of two versions are never joined.
        version = repr([headers.get(field) for field in ("ETag", "Last-Modified", "Content-Length")])
        partial_path = path.with_name(f".{path.name}.{xxhash.xxh3_64_hexdigest(version.encode())}.partial")
        with partial_path.open("ab") as file:
            try:
                if file.tell():
                    stream.seek(file.tell())
            except io.UnsupportedOperation:  # the server does not support range requests
                file.truncate(0)
                return _download_file(url, path, expected_digest, progress)
            while chunk := stream.read(CHUNK_BYTES):
                file.write(chunk)
                progress(Progress(f"downloading {path.name}", file.tell(), max(0, stream.content_length) or None))
    with wrap_write_errors(path):
        with partial_path.open("rb") as file:
            prefix = file.read(1000)
        is_html = headers.get("Content-Type", "").startswith("text/html") or HTML_PATTERN.match(prefix)
        if is_html or not prefix or expected_digest not in {None, digest := compute_file_digest(partial_path)}:
            partial_path.unlink()
            cause = "a web page or nothing" if is_html or not prefix else f"other content than {CHECKSUM_FILE} records"
            raise InputError(f"Cannot download {url}: the server sent {cause}.")
        partial_path.replace(path)
    return digest


def _extract_dictionaries(directory: Path, pairs: Sequence[str]) -> None:
    """Copy the dictionaries of `pairs` out of the archive. Output paths never come from the archive's member names."""
    with wrap_read_errors(directory / ARCHIVE_FILE), tarfile.open(directory / ARCHIVE_FILE) as archive:
        members = {Path(m.name).name: m for m in archive if m.isfile() and m.size < MAX_DICTIONARY_BYTES}
        for pair, split in product(pairs, MUSE_RANK_RANGES):
            member = members.get(f"{pair}.{split}.txt")
            if member is None or (content := archive.extractfile(member)) is None:
                raise InputError(f"{directory / ARCHIVE_FILE} has no dictionary for {pair}.")
            if not (path := directory / "dictionaries" / f"{pair}.{split}.tsv").exists():
                _write_atomically(path, content.read())


def _write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`, which keeps its old content if the write fails."""
    with open_atomic_output(path) as file:
        file.write(content)
