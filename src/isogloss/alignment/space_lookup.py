"""Inferring which space of an alignment a matrix or a file belongs to. Ambiguity raises `InputError`."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from isogloss.alignment.records import FittedSpace
from isogloss.core.errors import InputError
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors
from isogloss.formats.vectors.reader import read_vector_source

DROPPED_ROW_ALLOWANCE = 1000  # extra rows read from a copy, since the reader drops repeated keys; set by hand


def filter_by_dimensions(spaces: Collection[FittedSpace], dimensions: int, subject: object) -> list[FittedSpace]:
    """Return those of `spaces` that have `dimensions` dimensions. If none has, raise `InputError` naming `subject`."""
    if candidates := [space for space in spaces if space.dimensions == dimensions]:
        return candidates
    dimension_counts = " and ".join(f"{space.name} has {space.dimensions}" for space in spaces)
    raise InputError(f"{dimension_counts} dimensions, but {subject} has {dimensions}.")


def require_single_space(spaces: Sequence[FittedSpace], subject: object, advice: str) -> FittedSpace:
    """Return the only element of `spaces`. If there are several, raise `InputError` with `subject` and `advice`."""
    if len(spaces) > 1:
        names = " or ".join(space.name for space in spaces)
        raise InputError(f"Cannot infer the space of {subject}: it is {names}. {advice}.")
    return spaces[0]


def infer_vectors_space(spaces: Collection[FittedSpace], vectors: Vectors, by_name: bool) -> FittedSpace:
    """Return the space of `vectors`, by fingerprint, then file, then name if `by_name`, then dimension count."""
    candidates = filter_by_dimensions(spaces, vectors.dimensions, vectors.name)
    matches = [space for space in candidates if space.is_prefix_of(vectors)]
    matches = matches or [space for space in candidates if space.is_read_from(vectors.origin)]
    name_matches = [space for space in matches or candidates if space.name == vectors.name and (by_name or matches)]
    return require_single_space(
        name_matches or matches or candidates, vectors.name, "Rename the vectors to that space's name"
    )


def infer_file_space(spaces: Collection[FittedSpace], origin: VectorSource, dimensions: int) -> FittedSpace:
    """Return the space of the file `origin`, by its dimension count `dimensions`, then path, then fingerprint."""
    candidates = filter_by_dimensions(spaces, dimensions, origin.path)
    matches = [space for space in candidates if space.is_read_from(origin)] or candidates
    if len(matches) > 1:
        matches = [space for space in matches if _is_copy(space, origin)] or matches
    return require_single_space(matches, origin.path, "Name it with --from")


def _is_copy(space: FittedSpace, origin: VectorSource) -> bool:
    """Return True if the file `origin`, read with the row limit and order of `space`, has its fingerprint.

    If no limit was recorded, the limit is the row count of `space` plus `DROPPED_ROW_ALLOWANCE`.
    """
    if not origin.path.is_file() and not origin.path.is_dir():  # a pipe can be read only once
        return False
    recorded = space.origin or VectorSource(origin.path, space.words)
    copy_source = replace(
        origin, max_words=recorded.max_words or space.words + DROPPED_ROW_ALLOWANCE, frequencies=recorded.frequencies
    )
    return space.is_prefix_of(read_vector_source(copy_source, space.name))
