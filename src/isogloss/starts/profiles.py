"""VecMap's unsupervised initialization: a word and its translation have similar sorted similarities (profiles)."""

from collections.abc import Sequence

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats
from isogloss.core.pairs import Pairs
from isogloss.maps import Spectrum
from isogloss.matching.neighbours import Direction, find_nearest_pairs
from isogloss.normalize import UNIT_CENTER_UNIT, Action, apply_transform, fit_normalization
from isogloss.solve.problem import Problem


def match_profiles(
    problem: Problem,
    words: int,
    normalize: Sequence[Action] = UNIT_CENTER_UNIT,
    k: int = 10,
    direction: Direction = "union",
    quantiles: int | None = None,
) -> Pairs:
    """Return seed pairs, by matching the similarity profiles of the most frequent words of both spaces.

    Args:
        problem: The normalized spaces.
        words: The number of top rows of each space. 0 means the row count of the smaller space.
        normalize: The normalization steps that are applied to the profiles.
        k: The CSLS neighbourhood size.
        direction: How the forward and backward matches are combined; see `build_pairs`.
        quantiles: If given, pool each profile into about this many bins. Profiles are smooth, so the error is small.
    """
    backend, size, spaces = problem.backend, problem.common_size(words), (problem.source, problem.target)
    profiles = backend.map_parallel(lambda side: _compute_profiles(backend, side.get_top_rows(size), quantiles), spaces)
    x, y = (backend.to_device(apply_transform(fit_normalization(side, normalize), side)) for side in profiles)
    return find_nearest_pairs(backend, x, y, direction, k)


def _compute_profiles(backend: Backend, rows: DeviceMatrix, quantiles: int | None) -> Floats:
    """Return the sorted rows of the square root of `rows @ rows.T`, pooled into about `quantiles` bins if given."""
    whitening = Spectrum.from_gram(backend.compute_cross_product(rows, rows)).to_power(-1)
    root = backend.compute_product(backend.project_rows(rows, whitening), rows)
    map_parallel(lambda block: root[block].sort(axis=1), split_range(len(root), 512))
    if quantiles is None or len(root) <= 2 * quantiles:
        return root
    # Profiles change fastest at their ends, so the bins are narrowest there.
    edges = np.unique(((1 - np.cos(np.linspace(0, np.pi, quantiles))) / 2 * len(root)).astype(int))
    return np.asarray(np.add.reduceat(root, edges[:-1], axis=1) / np.sqrt(np.diff(edges), dtype=np.float32))
