"""Mapping in-memory rows into the shared space."""

from itertools import takewhile
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from isogloss.alignment.model import AlignmentModel
from isogloss.alignment.space_lookup import filter_by_dimensions, infer_vectors_space, require_single_space
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError
from isogloss.core.vectors import Vectors, as_numbers, find_invalid_row
from isogloss.normalize import apply_transform, as_affine

type Role = Literal["query", "document", "fusion"]


def map_rows(model: AlignmentModel, rows: ArrayLike | Vectors, name: str | None, role: Role | None = None) -> Floats:
    """Return `rows` in the shared space, as a new array of shape (..., `model.dimensions`).

    Args:
        model: The alignment.
        rows: Raw vectors of shape (..., dimensions).
        name: The space of `rows`, or None to infer it.
        role: Apply the space's transform for this role, if it has one, instead of its `transform`.
    """
    if isinstance(rows, Vectors):
        name, rows = name or infer_vectors_space(model.spaces.values(), rows, by_name=False).name, rows.rows[:]
    array = np.atleast_1d(np.asarray(as_numbers(rows, "rows"), np.float32))
    candidates = filter_by_dimensions(model.select_spaces(name), array.shape[-1], "each of these rows")
    space = require_single_space(candidates, "rows", f"Pass its name, as in map(rows, {candidates[-1].name!r})")
    matrix = array.reshape(-1, space.dimensions)
    if (invalid_row := find_invalid_row(matrix)) is not None:
        raise InputError(f"rows must be finite and below 1e15, but row {invalid_row + 1:,} holds NaN or a huge value.")
    model.check_verdicts(space.name)
    role_transform = getattr(space, f"{role}_transform") if role else None
    transform = space.transform if role_transform is None else role_transform
    mapped = apply_transform(transform, matrix) if transform else matrix.copy()
    return mapped.reshape(*array.shape[:-1], model.dimensions)


def _require_migration(model: AlignmentModel, operation: str) -> None:
    """Raise `InputError` for `operation` unless `model` holds the fusion and document maps of a migration."""
    if all(space.fusion_transform is None for space in model.spaces.values()):
        raise InputError(f"{operation} requires maps that this alignment lacks. Make it with this release's `migrate`.")


def map_queries(model: AlignmentModel, rows: ArrayLike, name: str | None, old_rows: ArrayLike | None) -> Floats:
    """Return the queries `rows` of the space `name` in the shared space, fused with `old_rows` if those are given."""
    mapped = map_rows(model, rows, name, "query")
    if old_rows is None:
        return mapped
    _require_migration(model, "old_rows")
    if name != "new":
        raise InputError(f"old_rows requires queries of the space 'new', got source={name!r}.")
    if (addend := map_rows(model, old_rows, "old", "fusion")).shape != mapped.shape:
        shapes = f"{addend.shape[:-1]} and {mapped.shape[:-1]}"
        raise InputError(f"old_rows and the new rows must hold the same queries, got leading shapes {shapes}.")
    return np.asarray(mapped + addend)


def map_documents(model: AlignmentModel, rows: ArrayLike) -> Floats:
    """Return the documents `rows` of the space "new" in the shared space."""
    _require_migration(model, "map_documents")
    return map_rows(model, rows, "new", "document")


def compute_affine_maps(model: AlignmentModel, name: str | None) -> dict[str, tuple[Floats, Floats]]:
    """Return the (weight, bias) of each map that a service needs for the space `name`, by role.

    The role "" is `compute_affine_map`. A migration that keeps the old index also has "document", without the final
    normalization, and "fusion", whose input is the old query.
    """
    maps = {"": compute_affine_map(model, name)}
    if (space := model.get_space(name or next(iter(model.links)))).document_transform is not None:
        old = model.get_space("old")
        affine_steps = tuple(takewhile(lambda step: step.kind != "unit", space.document_transform))
        optional = {
            "document": as_affine(affine_steps, space.dimensions),
            "fusion": as_affine(old.fusion_transform or (), old.dimensions),
        }
        maps |= {role: weight_and_bias for role, weight_and_bias in optional.items() if weight_and_bias}
    return maps


def compute_affine_map(model: AlignmentModel, name: str | None) -> tuple[Floats, Floats]:
    """Return `(weight, bias)` from the space `name` into the kept space. None names the only other space."""
    candidates = [model.get_space(name)] if name else [model.spaces[linked_name] for linked_name in model.links]
    space = require_single_space(candidates, "the affine map", "Name it with --from")
    if model.kept is None or (weight_and_bias := as_affine(space.transform, space.dimensions)) is None:
        raise InputError(
            f"The map of {space.name} has no affine form, because it normalizes rows to unit length. "
            "Align again with --keep NAME, where NAME is the space that must stay unchanged."
        )
    model.check_verdicts(space.name)
    return weight_and_bias
