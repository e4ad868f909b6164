"""A lazily evaluated view of vectors under a transform, on a compute device."""

from collections.abc import Iterable
from typing import cast

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Indices, Matrix
from isogloss.core.vectors import Vectors
from isogloss.maps import Spectrum
from isogloss.normalize import (
    UNIT,
    Action,
    Transform,
    apply_transform,
    compute_output_dimensions,
    compute_principal_axes,
    fit_normalization,
    make_linear_transform,
    transform_rows,
)

PCA_THRESHOLD_DIMENSIONS = 400  # `reduce_dimensions` projects a space with more dimensions than this; set by hand
PCA_DIMENSIONS = 300  # the number of principal components that it keeps; set by hand


class Space:
    """Vectors under a transform. Rows are transformed on demand, because most methods read only the first ones.

    Attributes:
        vectors: The raw vectors.
        backend: The device that holds the transformed rows.
        transform: The steps that are applied to each raw row.
        dimensions: The dimension count of the transformed rows.
    """

    def __init__(self, vectors: Vectors, backend: Backend, transform: Transform = ()) -> None:
        self.vectors = vectors
        self.backend = backend
        self.transform = transform
        self.dimensions = compute_output_dimensions(transform, vectors.dimensions)
        self._cached_rows: DeviceMatrix = ()  # the longest prefix of transformed rows that was requested
        self._parent: Space | None = None  # a space whose transform is a prefix of this one, to reuse its cached rows

    def __len__(self) -> int:
        return len(self.vectors)

    def get_top_rows(self, row_count: int | None = None) -> DeviceMatrix:
        """Return at most the first `row_count` transformed rows, or all for None or 0, as a view of the cache."""
        row_count = min(row_count or len(self), len(self))
        if len(self._cached_rows) < row_count:
            steps, rows = self.transform, cast(Matrix, self.vectors.rows.get_top_rows(row_count))
            if (parent := self._parent) and len(parent._cached_rows) >= row_count:
                steps, rows = steps[len(parent.transform) :], parent.get_top_rows(row_count)
            self._cached_rows = self._apply_steps(steps, rows)
        return self._cached_rows[:row_count]

    def get_rows(self, indices: Indices) -> DeviceMatrix:
        """Return the transformed rows at `indices`, shape (len(indices), dimensions), without extending the cache."""
        if len(uncached := np.flatnonzero(indices >= len(self._cached_rows))) == len(indices):
            return self._transform_rows(indices)
        rows = self._cached_rows[np.minimum(indices, len(self._cached_rows) - 1)]
        if len(uncached):
            rows[uncached] = self._transform_rows(indices[uncached])
        return rows

    def _transform_rows(self, indices: Indices) -> DeviceMatrix:
        """Return the rows at `indices`, computed from the parent's cached rows, or else from the raw vectors."""
        if (parent := self._parent) and indices.max(initial=0) < len(parent._cached_rows):
            return self._apply_steps(self.transform[len(parent.transform) :], parent._cached_rows[indices])
        return self._apply_steps(self.transform, self.vectors.rows.select_rows(indices))

    def _apply_steps(self, steps: Transform, rows: Matrix | DeviceMatrix) -> DeviceMatrix:
        """Return `rows` after `steps`, on the device. The CPU works in blocks, an accelerator on all rows."""
        if not (self.backend.is_accelerator and steps):
            return self.backend.to_device(apply_transform(steps, rows))
        with self.backend.force_full_precision():
            return transform_rows(steps, self.backend.to_device(rows[:]))

    def to_raw(self) -> Space:
        """Return a space of the same vectors with an empty transform."""
        return Space(self.vectors, self.backend) if self.transform else self

    def append_steps(self, steps: Transform) -> Space:
        """Return a space whose transform is this one's followed by `steps`. This space is not modified."""
        if not steps:
            return self
        child = Space(self.vectors, self.backend, self.transform + steps)
        child._parent = self if len(self._cached_rows) else self._parent
        return child

    def project_principal(self, dimensions: int, row_count: int) -> Space:
        """Return this space at unit length on the top `dimensions` principal axes of its first `row_count` rows."""
        axes = compute_principal_axes(self.backend.to_host(self.get_top_rows(row_count)))[1]
        return self.append_steps(make_linear_transform(axes[:, :dimensions]) + UNIT)

    def reduce_dimensions(self, row_count: int) -> Space:
        """Return `project_principal(PCA_DIMENSIONS, row_count)` above `PCA_THRESHOLD_DIMENSIONS`, else this space.

        The leading components suffice to match rows, and make the d x d decompositions much faster.
        """
        is_high_dimensional = self.dimensions > PCA_THRESHOLD_DIMENSIONS
        return self.project_principal(PCA_DIMENSIONS, row_count) if is_high_dimensional else self

    def whiten_rows(self, row_count: int, strength: float = 1.0) -> Space:
        """Return this space whitened, and then scaled to unit length.

        Args:
            row_count: The first `row_count` rows X estimate the spectrum, with the ridge `dimensions / len(X)`.
            strength: Rows are multiplied by (X'X)^(-strength / 2), so 1 whitens fully and 0 not at all.
        """
        rows = self.get_top_rows(row_count)
        spectrum = Spectrum.from_gram(self.backend.compute_cross_product(rows, rows), self.dimensions / len(rows))
        return self.append_steps(make_linear_transform(spectrum.to_power(-strength)) + UNIT)

    def apply_normalization(self, actions: Iterable[Action], row_count: int | None = None) -> Space:
        """Return this space followed by the normalization `actions`, fitted to its first `row_count` rows or to all."""
        transform = fit_normalization(self.vectors.rows.get_top_rows(row_count), actions, after=self.transform)
        return Space(self.vectors, self.backend, transform)
