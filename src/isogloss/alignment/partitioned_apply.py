"""Mapping a directory of Parquet parts, with one task for each part.

A run has two phases. It first writes every new part into a staging directory, under a name derived from the map and
the input part. Only when all are complete does it write the manifest and rename the staged files. So a failed
run leaves the previous output untouched, and a killed one resumes from the staged parts.
"""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from isogloss.alignment.index_builder import compute_space_digest
from isogloss.alignment.records import FittedSpace
from isogloss.cache import make_key, stat_files
from isogloss.compute.executors import compute_threads_per_job, open_executor, run_tasks
from isogloss.core.errors import InputError
from isogloss.core.progress import Progress, ProgressCallback
from isogloss.core.vector_source import VectorSource
from isogloss.formats.files.inputs import wrap_read_errors
from isogloss.formats.files.outputs import open_atomic_output, wrap_write_errors
from isogloss.formats.tables.record_batches import list_parts
from isogloss.formats.vectors.reader import open_vectors
from isogloss.formats.vectors.writer import write_stream

log = logging.getLogger(__name__)

type Manifest = Mapping[str, object]
"""For each output part's relative path, a digest of the map and the input that produced it."""

# Readers of Parquet directories skip names that start with an underscore or a dot.
MANIFEST_NAME, STAGING_NAME, LOCK_NAME = "_isogloss.json", ".isogloss-staging", ".isogloss.lock"
MAX_ATTEMPTS = 3  # for a part whose worker died


def apply_to_parts(
    space: FittedSpace, source: VectorSource, output: Path, jobs: int, scheduler: str | None, progress: ProgressCallback
) -> None:
    """Map each part of the directory `source` to the same relative path under `output`, unless it is up to date.

    A part that fails is attempted `MAX_ATTEMPTS` times in all. No part is published until all have finished.

    Args:
        space: Its transform is applied to the vector column.
        jobs: The number of local worker processes; 1 runs in this process.
        scheduler: The address of a Dask scheduler, to use in place of local workers.
        progress: Called after each part.
    """
    source, output = replace(source, path=source.path.resolve()), output.resolve()
    if output.is_relative_to(source.path) or source.path.is_relative_to(output):
        raise InputError(f"The output {output} and the input {source.path} overlap. Choose another output directory.")
    map_digest = compute_space_digest(space), source.column
    manifest = {
        part.relative_to(source.path).as_posix(): make_key(map_digest, stat_files([part]))
        for part in list_parts(source.path)
    }
    with _lock_directory(output):
        previous = _read_manifest(output, manifest)
        tasks = [
            (name, staged_path)
            for name, digest in manifest.items()
            if not (previous.get(name) == digest and (output / name).exists())
            and not (staged_path := _get_staged_path(output, name, digest)).exists()
        ]
        log.info(f"{len(manifest) - len(tasks):,} of {len(manifest):,} parts are already done.")
        map_part = partial(_map_part, space, source, compute_threads_per_job(scheduler, jobs))
        with wrap_write_errors(output):
            (output / STAGING_NAME).mkdir(exist_ok=True)
        with open_executor(scheduler, 0 if jobs == 1 else jobs) as executor:
            for _ in range(MAX_ATTEMPTS):
                attempted, tasks, done_count = tasks, [], len(manifest) - len(tasks)
                for task, error in run_tasks(executor, map_part, attempted):
                    if isinstance(error, InputError):
                        raise error
                    if error is not None:
                        log.warning(f"{task[0]} did not finish: {error!r}")
                        tasks.append(task)
                    done_count += error is None
                    progress(Progress("mapping parts", done_count, len(manifest)))
        if tasks:
            raise InputError(f"{len(tasks):,} parts did not finish. The same command tries them again.")
        with open_atomic_output(output / MANIFEST_NAME) as file:
            file.write(json.dumps(manifest).encode())
        _publish_parts(output, manifest)
        shutil.rmtree(output / STAGING_NAME, ignore_errors=True)


@contextmanager
def _lock_directory(output: Path) -> Iterator[None]:
    """Create `output` if needed and hold its lock, or raise InputError if another run holds it."""
    with ExitStack() as stack:
        with wrap_write_errors(output):
            output.mkdir(exist_ok=True)
            try:
                stack.enter_context(FileLock(output / LOCK_NAME, blocking=False))
            except Timeout:
                raise InputError(f"Another run is writing to {output}. Wait for it to end.") from None
        yield


def _read_manifest(output: Path, expected: Manifest) -> Manifest:
    """Return the manifest of `output`, after completing any publication that was killed.

    Raises:
        InputError: `output` holds a part that isogloss did not write, or one that is not in `expected`.
    """
    with wrap_read_errors(path := output / MANIFEST_NAME):
        manifest = dict(json.loads(path.read_bytes())) if path.exists() else {}
    for name in (part.relative_to(output).as_posix() for part in list_parts(output)):
        if name not in manifest:
            raise InputError(f"{output} already holds other parts, such as {name}. Choose another directory.")
        if name not in expected:
            raise InputError(f"{output} holds {name}, which the input no longer has. Delete it first.")
    _publish_parts(output, {name: manifest[name] for name in expected if name in manifest})
    return manifest


def _get_staged_path(output: Path, name: str, digest: object) -> Path:
    """Return the staging path under `output` for the part `name`. It is keyed by `digest`, so a rerun finds it."""
    return output / STAGING_NAME / f"{make_key(digest, of_code=False)}{Path(name).suffix}"


def _publish_parts(output: Path, manifest: Manifest) -> None:
    """Rename each staged part that `manifest` lists to its final path under `output`."""
    with wrap_write_errors(output):
        for name, digest in manifest.items():
            if (staged_path := _get_staged_path(output, name, digest)).exists():
                (output / name).parent.mkdir(parents=True, exist_ok=True)
                staged_path.replace(output / name)


def _map_part(space: FittedSpace, source: VectorSource, thread_count: int | None, task: tuple[str, Path]) -> None:
    """Map one part. `task` is its path relative to `source`, and the path to write."""
    name, staged_path = task
    part = replace(source, path=source.path / name)
    with (
        threadpool_limits(thread_count),
        open_vectors(part, needs_keys=False, default_dimensions=space.dimensions) as stream,
    ):
        if stream.dimensions != space.dimensions:
            raise InputError(f"{space.name} has {space.dimensions} dimensions, but {name} has {stream.dimensions}.")
        write_stream(stream.apply_transform(space.transform), staged_path, template=part.path)
