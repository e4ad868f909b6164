"""An initialization for collections with no item in common, whose clusters correspond although their rows do not.

A single matching of clusters is mostly wrong. Wrong matchings are uncorrelated and correct ones agree, so many
clusterings are matched, and then rematched under the rotation on which they agree.
"""

import numpy as np

from isogloss.compute import get_backend
from isogloss.compute.jit import compile_fastmath_kernel
from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.maps import compute_polar_factor
from isogloss.matching.transport import run_sinkhorn
from isogloss.retrieval.k_means import fit_centres

# Like `auto`'s other constants for collections, these were chosen on the glosses of the benchmark.
MAX_CLUSTER_COUNT = 32  # per clustering
CLUSTERING_COUNT = 30  # independent clusterings of each side
SAMPLE_SIZE = 4000  # rows per clustering
K_MEANS_ITERATIONS = 12
RESTART_COUNT = 100  # 2-opt runs per pair of clusterings
REMATCH_ITERATIONS = 5  # alternations of soft matching and Procrustes
INVERSE_TEMPERATURE = 30  # of that soft matching


def run_k_means(rows: Floats, centres: Floats) -> Floats:
    """Return the Euclidean k-means centres of the host array `rows` (n, d), starting from `centres` (clusters, d)."""
    backend = get_backend("cpu")
    return fit_centres(backend, backend.to_device(rows), centres, K_MEANS_ITERATIONS)


def sample_centres(rows: Floats, cluster_count: int, sample_size: int, rng: np.random.Generator) -> Floats:
    """Return `cluster_count` k-means centres of a random sample of at most `sample_size` of `rows`."""
    sample = rows[rng.permutation(len(rows))[:sample_size]]
    return run_k_means(sample, sample[:cluster_count])


@compile_fastmath_kernel
def _run_two_opt(a: Floats, b: Floats, order: Indices) -> float:
    """Swap entries of `order` in place to a local maximum of sum(a[i, j] * b[order[i], order[j]]); return that sum."""
    size, is_improving = len(order), True
    while is_improving:
        is_improving = False
        for i in range(size):
            for j in range(i):
                gain = 0.0
                for k in range(size):
                    if k != i and k != j:
                        gain += (a[i, k] - a[j, k]) * (b[order[j], order[k]] - b[order[i], order[k]])
                if gain > 1e-7:
                    order[i], order[j], is_improving = order[j], order[i], True
    total = 0.0
    for i in range(size):
        for k in range(size):
            total += a[i, k] * b[order[i], order[k]]
    return total


def match_centres(x: Floats, y: Floats, restart_count: int, rng: np.random.Generator) -> Indices:
    """Return the permutation `order` for which the cosine matrix of `y[order]` best matches that of `x`.

    This quadratic assignment is approximated by the best of `restart_count` 2-opt runs from random permutations.
    """
    a, b = (unit @ unit.T for unit in map(normalize_rows, (x, y)))
    orders = [rng.permutation(len(x)) for _ in range(restart_count)]
    return orders[int(np.argmax([_run_two_opt(a, b, order) for order in orders]))]


def initialize_from_clusters(x: Floats, y: Floats, rng: np.random.Generator) -> Floats:
    """Return an approximate rotation, of shape (d, e), from the centred rows `x` (n, d) to those of `y` (m, e).

    It matches the centres of `CLUSTERING_COUNT` pairs of k-means clusterings, each with at most `MAX_CLUSTER_COUNT`
    clusters. The matchings are averaged by their agreement, and rematched softly `REMATCH_ITERATIONS` times.
    """
    cluster_count = max(2, min(MAX_CLUSTER_COUNT, min(len(x), len(y)) // 10))

    def match_clusterings(child_rng: np.random.Generator) -> tuple[Floats, Floats]:
        a, b = (normalize_rows(sample_centres(rows, cluster_count, SAMPLE_SIZE, child_rng)) for rows in (x, y))
        return a, b[match_centres(a, b, RESTART_COUNT, child_rng)]

    centres = map_parallel(match_clusterings, rng.spawn(CLUSTERING_COUNT))
    cross_products = np.array([a.T @ b for a, b in centres], np.float64)
    flattened = normalize_rows(cross_products.reshape(len(centres), -1))
    agreement = flattened @ flattened.T
    agreement = (agreement - np.median(agreement)).clip(0) * (1 - np.eye(len(centres)))
    weights = abs(np.linalg.eigh(agreement)[1][:, -1])  # eigenvector centrality: high for matchings that agree
    rotation = compute_polar_factor(np.tensordot(weights, cross_products, 1), 0.5)
    for _ in range(REMATCH_ITERATIONS):
        cross_product = np.zeros_like(rotation)
        for a, b in centres:
            logits = INVERSE_TEMPERATURE * normalize_rows(a @ rotation.astype(np.float32)) @ b.T
            cross_product += a.T @ run_sinkhorn(logits, max_iterations=10) @ b
        rotation = compute_polar_factor(cross_product, 0.5)
    return rotation
