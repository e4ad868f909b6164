"""Joint fitting of the maps of three or more spaces."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from isogloss.core.arrays import Floats
from isogloss.maps import Reweighting, SecondMoments, Spectrum, compute_polar_factor

MAX_RING_DISTANCE = 3  # each space is linked to at most twice this many others; set by hand
ROTATION_ITERATIONS = 6  # passes of block coordinate ascent over all spaces; set by hand


def build_ring_edges(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of `names` that are at most `MAX_RING_DISTANCE` apart when arranged in a ring.

    These are all pairs for up to seven names, and linearly many beyond.
    """
    index_pairs = combinations(range(len(names)), 2)
    return [(names[a], names[b]) for a, b in index_pairs if min(b - a, len(names) + a - b) <= MAX_RING_DISTANCE]


def fit_joint_maps(
    edge_moments: Mapping[tuple[str, str], SecondMoments], initial_maps: Mapping[str, Floats], reweighting: Reweighting
) -> dict[str, Floats]:
    """Return each space's matrix into one shared space, by generalized Procrustes analysis of the whitened spaces.

    With two spaces, the mapped rows have the same similarities as under `reweighting.solve`, up to scale.

    Args:
        edge_moments: The second moments of the matched rows of each linked pair of spaces.
        initial_maps: Each space's current (dimensions, shared dimensions) matrix, which initializes its rotation.
        reweighting: Supplies the ridge, the re-weighting power and the de-whitening power.
    """
    adjacency: dict[str, dict[str, SecondMoments]] = {name: {} for name in initial_maps}
    for (a, b), moments in edge_moments.items():
        xx, xy, yy = (moment / np.trace(moments.xx) for moment in moments)  # gives every edge the same weight
        adjacency[a][b], adjacency[b][a] = SecondMoments(xx, xy, yy), SecondMoments(yy, xy.T, xx)
    grams = {name: np.mean([edge.xx for edge in edges.values()], axis=0) for name, edges in adjacency.items()}
    spectra = {name: Spectrum.from_gram(gram, reweighting.ridge) for name, gram in grams.items()}
    whitening = {name: spectrum.to_power(-1) for name, spectrum in spectra.items()}
    rotations = {
        name: compute_polar_factor(Spectrum.from_gram(gram).to_power(1) @ initial_maps[name])
        for name, gram in grams.items()
    }

    def compute_mean_cross_product(name: str) -> Floats:
        products = [edge.xy @ whitening[other] @ rotations[other] for other, edge in adjacency[name].items()]
        return np.asarray(whitening[name] @ np.mean(products, axis=0))

    for _ in range(ROTATION_ITERATIONS):
        for name in rotations:
            rotations[name] = compute_polar_factor(compute_mean_cross_product(name))
    matrices: dict[str, Floats] = {}
    for name, rotation in rotations.items():
        reweighted = compute_polar_factor(compute_mean_cross_product(name), reweighting.source_power)
        dewhitening = spectra[name].to_power(reweighting.dewhitening)
        matrices[name] = whitening[name] @ reweighted @ rotation.T @ dewhitening @ rotation
    return matrices
