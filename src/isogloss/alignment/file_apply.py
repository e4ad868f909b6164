"""Mapping a vector file to another file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from isogloss.alignment.records import FittedSpace
from isogloss.alignment.space_lookup import infer_file_space
from isogloss.core.errors import InputError
from isogloss.core.progress import ProgressCallback
from isogloss.core.vector_source import VectorSource
from isogloss.formats.files.outputs import check_output
from isogloss.formats.vectors.models import is_spacy
from isogloss.formats.vectors.reader import open_vectors
from isogloss.formats.vectors.writer import is_table, list_output_files, write_stream
from isogloss.normalize import UNIT


def apply_to_file(
    candidates: Sequence[FittedSpace],
    source: VectorSource,
    output: Path,
    protected: Sequence[Path],
    parallelism: tuple[int, str | None],
    on_space_inferred: Callable[[str], object],
    progress: ProgressCallback,
    unit_length: bool = False,
) -> str:
    """Map every row of `source` to `output`, and return the name of the space that it belongs to.

    Args:
        candidates: The spaces that `source` may belong to.
        protected: Paths that `output` must not overwrite.
        parallelism: The job count and the Dask scheduler's address, for a directory of parts.
        on_space_inferred: Called with the space's name before anything is written.
        progress: Called as rows or parts are written.
        unit_length: Scale each mapped row to length 1.
    """
    is_parallel = parallelism != (1, None)
    is_directory = source.path.is_dir() and not is_spacy(source.path)
    is_partitioned = is_directory and (is_parallel or output.is_dir() or not output.suffix)
    if is_parallel and not is_partitioned:
        raise InputError("--jobs and --scheduler need a directory of Parquet parts, but the input is one file.")
    for path in [] if is_partitioned else list_output_files(output):
        check_output(path, [*source.files, *protected])
    recorded = [space for space in candidates if space.is_read_from(source)]
    if len(recorded) == 1 and (aligned_source := recorded[0].origin):
        words, key = source.words or aligned_source.words, source.key or aligned_source.key
        source = replace(aligned_source, max_words=None, frequencies=None, words=words, key=key)
    with open_vectors(source, needs_keys=not (is_partitioned or is_table(output))) as stream:
        space = infer_file_space(candidates, source, stream.dimensions)
        on_space_inferred(space.name)
        space = replace(space, transform=space.transform + UNIT) if unit_length else space
        if stream.columns and is_partitioned:  # every part must use the column that the first ones selected
            source = replace(source, column=stream.columns.vector_name)
        if not is_partitioned:
            write_stream(stream.apply_transform(space.transform), output, progress, source.path)
    if is_partitioned:
        from isogloss.alignment.partitioned_apply import apply_to_parts

        apply_to_parts(space, source, output, *parallelism, progress)
    return space.name
