"""A partition of a space into k-means cells, as in an inverted-file index."""

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.arrays import Indices, group_by_label
from isogloss.retrieval.k_means import fit_centres

# All set by hand. They affect the tightness of the bounds in `offset_bounds`, and so speed, but not results.
ROWS_PER_CELL = 600  # the mean cell size, until MAX_CELL_COUNT is reached
MAX_CELL_COUNT = 1000
TRAINING_ROWS_PER_CELL = 30
K_MEANS_ITERATIONS = 2


def compute_cell_count(row_count: int) -> int:
    """Return the number of cells for `row_count` rows: about one per `ROWS_PER_CELL`, and at most `MAX_CELL_COUNT`."""
    return min(1 + row_count // ROWS_PER_CELL, MAX_CELL_COUNT)


class CoarseQuantizer:
    """Assigns rows to `count` cells, whose `centres` come from spherical k-means on a strided sample of `rows`."""

    def __init__(self, backend: Backend, rows: DeviceMatrix, count: int) -> None:
        self.backend = backend
        sample = rows[np.linspace(0, len(rows) - 1, min(len(rows), TRAINING_ROWS_PER_CELL * count), dtype=np.int64)]
        initial = backend.to_host(sample[np.arange(count) * (len(sample) // count)])
        self.centres = backend.to_device(fit_centres(backend, sample, initial, K_MEANS_ITERATIONS, spherical=True))

    def assign_cells(self, rows: DeviceMatrix) -> Indices:
        """Return the index of the nearest centre to each of `rows`."""
        return np.asarray(self.backend.compute_product(rows, self.centres).argmax(axis=1))

    def group_by_cell(self, rows: DeviceMatrix, nprobe: int = 1) -> list[Indices]:
        """Return, for each cell, the indices of the `rows` that have it among their `nprobe` nearest cells.

        Row i is listed as `i * nprobe + p` in its p-th nearest cell.
        """
        labels = self.backend.top_k(rows, self.centres, nprobe).indices.ravel()
        indptr, order = group_by_label(labels, len(self.centres))
        return np.split(order, indptr[1:-1])
