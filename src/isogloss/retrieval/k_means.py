"""Lloyd's k-means, Euclidean or spherical, on any backend."""

import numpy as np

from isogloss.compute import Backend, CsrMatrix, DeviceMatrix
from isogloss.core.arrays import Floats, group_by_label, normalize_rows


def fit_centres(
    backend: Backend, rows: DeviceMatrix, centres: Floats, iteration_count: int, spherical: bool = False
) -> Floats:
    """Return the cluster centres after `iteration_count` k-means iterations. An empty cluster keeps its centre.

    Args:
        backend: The backend that holds `rows`.
        rows: The points, of shape (n, d).
        centres: The initial centres on the host, of shape (clusters, d).
        iteration_count: The number of iterations. Convergence is not tested.
        spherical: Assign by dot product and normalize the centres, instead of assigning by Euclidean distance.
    """
    for _ in range(iteration_count):
        scores = backend.compute_product(rows, backend.to_device(centres))  # faster than top_k for few centres
        if not spherical:
            scores -= np.vecdot(centres, centres) / 2
        labels = scores.argmax(axis=1)
        indptr, order = group_by_label(labels, len(centres))
        sizes = np.diff(indptr).astype(np.float32)
        means = backend.to_host(backend.multiply_sparse(CsrMatrix(indptr, order, 1 / sizes[labels[order]]), rows))
        centres = np.where(sizes[:, None] > 0, normalize_rows(means) if spherical else means, centres)
    return centres
