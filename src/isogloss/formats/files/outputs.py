"""Writing output files atomically, never over an input, and only in the format that the suffix implies."""

import os
import secrets
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from xopen import xopen

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import COMPRESSION_FORMATS


def get_output_format(path: Path, formats: Collection[str], compressible: Collection[str] = ()) -> str:
    """Return the lower-case suffix of the format to write to `path`, or raise InputError if it is not in `formats`.

    Args:
        path: With no suffix, as for a device, it gets the first of `formats`. So does ".txt", if that one is text.
        formats: The suffixes that the writer supports.
        compressible: Those of `formats` that may be followed by a compression suffix. The first must be text.
    """
    is_compressed = path.suffix.lower() in COMPRESSION_FORMATS
    suffix = (Path(path.stem) if is_compressed else path).suffix.lower()
    if not suffix or (suffix == ".txt" and compressible):
        suffix = next(iter(formats))
    if suffix not in (compressible if is_compressed else formats):
        hint = f" Only {', '.join(compressible)} may be compressed." if is_compressed and compressible else ""
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(formats)}.{hint}")
    return suffix


def is_device(path: Path) -> bool:
    """Return True if `path` is a pipe or a device, which can be neither replaced nor rewound."""
    return path == Path("/dev/stdout") or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError into an InputError that names `path`. BrokenPipeError passes, since it is not bad input."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_output(output: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise InputError if `output` cannot be written or is one of `inputs`. Call it before any long computation."""
    if is_device(output):
        return
    if output.is_dir() or not output.parent.is_dir():
        cause = "it is a directory" if output.is_dir() else f"there is no directory {output.parent}"
        raise InputError(f"Cannot write {output}: {cause}.")
    for path in filter(Path.exists, inputs):
        if output.exists() and (output.samefile(path) or output.resolve().is_relative_to(path.resolve())):
            raise InputError(f"Writing {output} would overwrite the input {path}. Choose another name.")
    with wrap_write_errors(output):
        # A rename checks only the directory's permissions, and would replace a read-only file.
        if output.exists() and not (output.stat().st_mode & stat.S_IWUSR and os.access(output, os.W_OK)):
            raise InputError(f"Cannot write {output}: it is read-only.")
        TemporaryFile(dir=output.resolve().parent).close()


@contextmanager
def open_atomic_output(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` once the block succeeds. `mode` is a new file's permission bits."""
    check_output(path)
    if is_device(path):
        with wrap_write_errors(path), path.open("ab") as file:
            yield file
        return
    destination = path.resolve()
    partial_path = destination.with_name(f".{destination.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with wrap_write_errors(path):
            with open(partial_path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                if destination.exists():  # without fsync, a power failure could lose both versions
                    shutil.copymode(destination, partial_path)
                    file.flush()
                    os.fsync(file.fileno())
            partial_path.replace(destination)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def open_compressed(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Yield a writer that compresses into `file` as the suffix of `path` implies, or else `file` itself."""
    compression = COMPRESSION_FORMATS.get(path.suffix.lower())
    with xopen(file, "wb", threads=0, format=compression) if compression else nullcontext(file) as compressed_file:
        yield compressed_file
