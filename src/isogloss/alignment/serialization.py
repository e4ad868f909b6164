"""Reading and writing the alignment file: safetensors with a JSON header. docs/alignment-file.md specifies it."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from isogloss.alignment.model import AlignmentModel
from isogloss.alignment.records import FittedSpace, Migration, PairwiseResult, Provenance
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.core.vector_source import VectorSource
from isogloss.evaluation.verdict import Verdict
from isogloss.formats.files.outputs import check_output, get_output_format, open_atomic_output
from isogloss.normalize import Step, StepKind, Transform, validate_transform

FORMAT_VERSION = 2
TRANSFORM_ROLES = "query", "document", "fusion"  # of the optional transforms of a space

type Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class _StoredOrigin:
    """A `VectorSource` as stored in the header. The defaults apply to version 1, which lacks those fields."""

    path: str
    max_words: int | None
    words: str | None
    frequency_list: str | None
    frequency_language: str | None
    key: str | None = None
    column: str | None = None
    literal: bool = True
    frequency_columns: tuple[str, ...] = ()
    legacy_columns: bool = True


@dataclass(frozen=True)
class _StoredSpace:
    name: str
    steps: list[StepKind]
    words: int
    dimensions: int
    fingerprint: str
    origin: _StoredOrigin | None
    subwords: bool
    verdict: Verdict | None
    partner: str | None
    added: Provenance | None = None
    migration: Migration | None = None
    tuning: dict[str, float] | None = None
    query_steps: list[StepKind] | None = None
    document_steps: list[StepKind] | None = None
    fusion_steps: list[StepKind] | None = None


@dataclass(frozen=True)
class _Header:
    spaces: list[_StoredSpace]
    provenance: Provenance


def check_alignment_suffix(path: Path) -> None:
    """Raise `InputError` if the extension of `path` implies a format other than an alignment file."""
    get_output_format(path, (".iso", ".safetensors", ".bin"))


def write_alignment(path: Path, model: AlignmentModel) -> None:
    """Write `model` to `path` atomically. Raise `InputError` if `path` is one of its input files."""
    check_output(path, model.list_input_files())
    check_alignment_suffix(path)
    arrays: dict[str, NDArray[Any]] = {}

    def store_transform(prefix: str, transform: Transform) -> list[StepKind]:
        """Add the arrays of `transform` to `arrays` under `prefix`, and return its step kinds."""
        arrays.update({f"{prefix}/{i}": step.array for i, step in enumerate(transform) if step.array is not None})
        return [step.kind for step in transform]

    stored = []
    for index, space in enumerate(model.spaces.values()):
        if link := model.links.get(space.name):
            arrays[f"{index}/matching"] = np.c_[link.matching.source, link.matching.target].astype("<i4", order="C")
        steps = store_transform(f"{index}/step", space.transform)
        optional_steps: dict[str, Any] = {
            f"{role}_steps": store_transform(f"{index}/{role}_step", transform)
            for role in TRANSFORM_ROLES
            if (transform := getattr(space, f"{role}_transform")) is not None
        }
        origin = _store_origin(space.origin, path.resolve().parent) if space.origin else None
        vector_fields = space.words, space.dimensions, space.fingerprint, origin, space.subwords
        link_fields = (link.verdict, link.partner, link.added, link.migration, link.tuning) if link else (None,) * 5
        stored.append(replace(_StoredSpace(space.name, steps, *vector_fields, *link_fields), **optional_steps))
    header = json.dumps(msgspec.to_builtins(_Header(stored, model.provenance)))
    metadata = {"isogloss": str(FORMAT_VERSION), "header": header, "checksum": _compute_checksum(header, arrays)}
    with open_atomic_output(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata))


def read_alignment(path: Path) -> AlignmentModel:
    """Return the model stored at `path`, or raise `InputError` if the file is missing, corrupt or too new."""
    if not path.is_file():
        raise InputError(f"Cannot read {path}: there is no such file.")
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            version = int(metadata["isogloss"])
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if version <= FORMAT_VERSION:
            has_checksum = version != 1 or "checksum" in metadata
            if has_checksum and metadata["checksum"] != _compute_checksum(metadata["header"], arrays):
                raise ValueError("checksum mismatch")
            header = msgspec.convert(json.loads(metadata["header"]), _Header)
            return _build_model(header, arrays, path.resolve().parent)
    except (OSError, KeyError, ValueError, TypeError, ArithmeticError, SafetensorError) as error:
        raise InputError(f"{path} is not an isogloss alignment, or is corrupt ({error}).") from error
    raise InputError(f"{path} has format version {version}, but the maximum is {FORMAT_VERSION}. Upgrade isogloss.")


def is_alignment(path: Path) -> bool:
    """Return True if `path` is a safetensors file with isogloss metadata. The content is not validated."""
    try:
        with safe_open(path, "np") as file:
            return "isogloss" in (file.metadata() or {})
    except OSError, SafetensorError:
        return False


def _compute_checksum(header: str, arrays: Arrays) -> str:
    """Return the XXH3-128 hex digest of `header` and of each array's name, dtype, shape and bytes."""
    digest = xxhash.xxh3_128(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode() + array.tobytes())
    return digest.hexdigest()


def _build_model(header: _Header, arrays: Arrays, directory: Path) -> AlignmentModel:
    """Return the model that `header` and `arrays` describe, with relative paths resolved against `directory`.

    Raises `ValueError` for inconsistent shapes, values or row indices, because version 1 has no checksum.
    """

    def load_transform(prefix: str, kinds: Sequence[StepKind]) -> Transform:
        """Return the steps of the types `kinds`, with their arrays from under `prefix`."""
        return tuple(
            Step(kind, None if kind in {"unit", "center_rows"} else arrays[f"{prefix}/{i}"])
            for i, kind in enumerate(kinds)
        )

    spaces, links, output_dimensions = [], [], set[int]()
    row_counts = {stored.name: stored.words for stored in header.spaces}
    for index, stored in enumerate(header.spaces):
        transform = load_transform(f"{index}/step", stored.steps)
        optional: dict[str, Any] = {
            f"{role}_transform": load_transform(f"{index}/{role}_step", kinds)
            for role in TRANSFORM_ROLES
            if (kinds := getattr(stored, f"{role}_steps")) is not None
        }
        if header.provenance.method == "migrate" and stored.name == "new":  # release 0.2 wrote no `query_steps`
            optional.setdefault("query_transform", transform)
        output_dimensions.update(
            validate_transform(steps, stored.dimensions) for steps in (transform, *optional.values())
        )
        origin = _load_origin(stored.origin, directory) if stored.origin else None
        vector_fields = stored.words, stored.dimensions, stored.fingerprint, origin, stored.subwords
        spaces.append(FittedSpace(stored.name, transform, *vector_fields, **optional))
        if stored.partner is not None and stored.verdict is not None:
            matching, limits = arrays[f"{index}/matching"], [row_counts[stored.partner], stored.words]
            if matching.dtype.kind != "i" or not ((matching >= 0) & (matching < limits)).all():
                raise ValueError(f"the matching of {stored.name} must contain row indices below {limits}")
            link_fields = stored.verdict, stored.added, stored.migration, stored.tuning
            links.append(
                PairwiseResult(stored.partner, stored.name, Pairs(matching[:, 0], matching[:, 1]), *link_fields)
            )
    if len(output_dimensions) != 1 or len(row_counts) != len(spaces) or not 0 < len(links) == len(spaces) - 1:
        raise ValueError("the spaces must have distinct names, one pivot and equal output dimensions")
    return AlignmentModel(spaces, links, header.provenance)


def _store_origin(origin: VectorSource, directory: Path) -> _StoredOrigin:
    """Return `origin` as a header record, with paths relative to `directory` if they are on the same drive."""

    def make_relative(path: Path) -> str:
        resolved = path.parent.resolve() / path.name
        return (
            Path(os.path.relpath(resolved, directory)) if resolved.anchor == directory.anchor else resolved
        ).as_posix()

    frequencies, words = origin.frequencies, make_relative(origin.words) if origin.words else None
    frequency_list, language = (
        (make_relative(frequencies), None) if isinstance(frequencies, Path) else (None, frequencies)
    )
    return _StoredOrigin(
        make_relative(origin.path),
        origin.max_words,
        words,
        frequency_list,
        language,
        origin.key,
        origin.column,
        origin.literal,
        origin.frequency_columns,
        origin.legacy_columns,
    )


def _load_origin(stored: _StoredOrigin, directory: Path) -> VectorSource:
    """Return the `VectorSource` for `stored`, with its paths resolved against `directory`."""

    def make_absolute(path: str) -> Path:
        return Path(os.path.normpath(directory / path))

    frequencies = make_absolute(stored.frequency_list) if stored.frequency_list else stored.frequency_language
    words = make_absolute(stored.words) if stored.words else None
    return VectorSource(
        make_absolute(stored.path),
        stored.max_words,
        words,
        frequencies,
        stored.key,
        stored.column,
        stored.literal,
        stored.frequency_columns,
        stored.legacy_columns,
    )
