"""Opening input files through compression and archives, within size limits."""

import codecs
import io
import math
import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Buffer, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO

from xopen import xopen

from isogloss.core.errors import InputError
from isogloss.core.table import format_names

type PathLike = str | os.PathLike[str]

BLOCK_BYTES = 1 << 22
PREFIX_BYTES = 1 << 20  # how much of a file identifies its format
# The limits are set by hand, far above real files: gzip shrinks vectors in text about 3 times.
MAX_LINE_BYTES = 1 << 22
MAX_CELL_COUNT = 20_000_000
MAX_EXPANSION_RATIO, MIN_EXPANSION_LIMIT_BYTES = 200, 1 << 26
STDIN = Path("/dev/stdin")
COMPRESSION_FORMATS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}
ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz"}
MODEL_SUFFIXES = {".bin", ".txt", ".vec"}
METADATA_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|meta\.json|\.).*|.*\.(md|pdf|html)", re.I
)


def split_suffix(path: Path) -> tuple[str, str]:
    """Return the stem and the lower-case suffix of `path`, ignoring compression and archive suffixes."""
    while path.suffix.lower() in {*COMPRESSION_FORMATS, *ARCHIVE_SUFFIXES}:
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


@contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    """Convert any exception to an InputError that names `path`. Libraries raise many types for corrupt data."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except EOFError as error:
        raise InputError(f"{path} is truncated: the compressed data ends early. Download it again.") from error
    except Exception as error:
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {cause[:300]}.") from error


def check_expansion(path: Path, byte_count: int) -> None:
    """Raise InputError if `byte_count` decompressed bytes exceed the expansion limit for the size of `path`."""
    if byte_count > MIN_EXPANSION_LIMIT_BYTES and byte_count > MAX_EXPANSION_RATIO * (path.stat().st_size or math.inf):
        raise InputError(f"{path} expands to over {MAX_EXPANSION_RATIO} times its size. Decompress it first.")


def check_cell_count(path: object, cell_count: int) -> None:
    """Raise InputError if the table `path` has a `cell_count`, empty cells included, over `MAX_CELL_COUNT`."""
    if cell_count > MAX_CELL_COUNT:
        raise InputError(f"{path} spans over {MAX_CELL_COUNT:,} cells, which is the limit. Delete unused cells.")


class PrefixedReader(io.RawIOBase):
    """A stream of `prefix` and then the rest of `file`, whose read errors become InputErrors that name `path`."""

    def __init__(self, file: IO[bytes], path: Path, prefix: bytes = b"") -> None:
        self._file, self._path, self._prefix, self._byte_count = file, path, io.BytesIO(prefix), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        """Fill `buffer` from the rest of the prefix and then from the file, and return the number of bytes read.

        Raises InputError if the read fails, or if the total so far fails `check_expansion`.
        """
        with wrap_read_errors(self._path):
            count = self._prefix.readinto(buffer)
            count += self._file.readinto(memoryview(buffer)[count:])  # type: ignore[attr-defined]
            self._byte_count += count
            check_expansion(self._path, self._byte_count)
        return int(count)


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for reading through gzip, bzip2, xz or zstd. Of a zip or tar archive, open the main member."""
    with ExitStack() as stack:
        with wrap_read_errors(path):
            # Reopening /dev/stdin would rewind a redirected file, and fails on a socket.
            file: IO[bytes] | None = stack.enter_context(
                os.fdopen(os.dup(0), "rb") if path == STDIN else path.open("rb")
            )
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(path))
                file = archive.open(_select_member([m.filename for m in archive.filelist if m.file_size], path))
            elif {".tar", ".tgz"} & {suffix.lower() for suffix in path.suffixes[-2:]}:
                tar = stack.enter_context(tarfile.open(path))
                file = tar.extractfile(_select_member([member.name for member in tar if member.isfile()], path))
            assert file is not None
            decompressed = stack.enter_context(xopen(file, "rb", threads=0))
        yield io.BufferedReader(PrefixedReader(decompressed, path))


def _select_member(names: Sequence[str], path: Path) -> str:
    """Return the one data file among an archive's `names`. Of one model in several formats, return the text."""
    members = sorted(PurePosixPath(name) for name in names if "__MACOSX" not in name)
    members = [member for member in members if not METADATA_FILE_PATTERN.fullmatch(member.name)] or members
    is_one_model = len({m.with_suffix("") for m in members}) == 1 and {m.suffix for m in members} <= MODEL_SUFFIXES
    if len(members) != 1 and not is_one_model:
        raise InputError(f"{path} holds {len(members)} files ({format_names(members)}). Extract the one to read.")
    return next(name for name in names if PurePosixPath(name) == members[-1])


@contextmanager
def ensure_seekable(path: Path, prefix: bytes, rest: IO[bytes]) -> Iterator[Path]:
    """Yield a regular file with the content `prefix` + `rest`: `path` itself, or a decompressed temporary copy."""
    with ExitStack() as stack:
        with wrap_read_errors(path):
            if path == STDIN or not path.is_file() or stack.enter_context(path.open("rb")).read(len(prefix)) != prefix:
                path = Path(stack.enter_context(TemporaryDirectory()), "decompressed")
                with path.open("wb") as copy:
                    copy.write(prefix)
                    shutil.copyfileobj(rest, copy)
        yield path


def iter_lines(path: Path, encoding: str = "utf-8-sig") -> Iterator[str]:
    """Yield the lines of a text file without their endings, which are LF, CR or both. Undecodable bytes are kept.

    Raises InputError if a line of `path` contains NUL or has more than `MAX_LINE_BYTES` characters.
    """
    with open_decompressed(path) as file, io.TextIOWrapper(file, encoding, "surrogateescape") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 1), ""), 1):
            if len(line) > MAX_LINE_BYTES:
                raise InputError(f"{path}, line {number}: a line must be under {MAX_LINE_BYTES >> 20} MiB.")
            if "\0" in line:
                raise InputError(f"{path}, line {number}: this is not UTF-8 text. Save it as UTF-8.")
            yield line.removesuffix("\n")


def read_lines(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Return the lines of a text file, as `iter_lines` yields them."""
    return list(iter_lines(path, encoding))


def strip_bom(content: bytes) -> bytes:
    """Return `content` without a leading UTF-8 byte-order mark."""
    return content.removeprefix(codecs.BOM_UTF8)
