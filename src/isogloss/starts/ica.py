"""Independent component analysis (ICA), whose axes tend to correspond across languages (Yamagiwa et al. 2023).

ICA decomposes a space into sparse axes, such as one for animals and one for months. Each axis is described by
its similarities to the other axes and by statistics of its words, which depend little on how the vectors were trained.
"""

from dataclasses import dataclass

import numpy as np

from isogloss.core.arrays import Floats, normalize_rows
from isogloss.maps import compute_polar_factor
from isogloss.normalize import apply_transform, compute_principal_axes, fit_flattening

# Both set by hand.
ICA_ITERATIONS = 30
SPECTRUM_POWER = 0.6  # damps the top eigenvalues of the axis similarities, which do not distinguish single axes


@dataclass(frozen=True)
class Components:
    """The independent axes of one space, by descending norm.

    Attributes:
        activations: Each word's coordinate on each axis, of shape (words, axes), signed for positive skewness.
        similarities: Of shape (2, axes, axes): the correlation of two axes' positive activations, and the cosine
            of their directions in the space.
        features: Of shape (axes, 3): the mean log rank of an axis's words, its log skewness and its log norm.
    """

    activations: Floats
    similarities: Floats
    features: Floats

    @classmethod
    def from_rows(cls, rows: Floats, axis_count: int, rng: np.random.Generator) -> Components:
        """Return at most `axis_count` independent axes of `rows`, which are normalized and sorted by frequency."""
        # Normalizing between two whitenings prevents single outliers from each becoming an axis.
        activations = _run_fast_ica(_whiten_rows(normalize_rows(_whiten_rows(rows, axis_count)), axis_count), rng)
        centred = rows - rows.mean(axis=0)
        loadings = activations.T @ apply_transform(fit_flattening(centred, directions=3), centred)
        norms = np.linalg.norm(loadings, axis=1)
        order = np.argsort(-norms, kind="stable")
        activations, loadings, norms = activations[:, order], loadings[order], norms[order]
        positive = activations.clip(0)
        weights = np.square(positive) / np.square(positive).sum(axis=0).clip(1e-9)
        skews = np.mean(activations**2 * activations, axis=0)
        features = np.c_[weights.T @ np.log(np.arange(len(rows)) + 10), np.log(skews + 1e-6), np.log(norms + 1e-6)]
        similarities = [_compute_axis_similarities(rows) for rows in ((positive - positive.mean(axis=0)).T, loadings)]
        return cls(activations, np.array(similarities), features)

    def __len__(self) -> int:
        return len(self.features)

    def standardize_axes(self, dropped_fraction: float) -> Components:
        """Return the axes after the first `dropped_fraction` of them, with z-scored similarities and features."""
        start = int(dropped_fraction * len(self))
        similarities = [_standardize_off_diagonal(matrix[start:, start:]) for matrix in self.similarities]
        features = self.features[start:]
        features = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-9)
        return Components(self.activations[:, start:], np.array(similarities, np.float32), features)


def _whiten_rows(rows: Floats, axis_count: int) -> Floats:
    """Return the coordinates of `rows` on at most `axis_count` principal axes, with mean 0 and variance 1."""
    rows = rows - rows.mean(axis=0)
    values, axes = compute_principal_axes(rows)
    count = max(2, min(axis_count, len(rows) // 10, int(np.count_nonzero(values > 1e-3 * values[0]))))
    return np.asarray(rows @ (axes[:, :count] / values[:count].clip(1e-9) * np.sqrt(len(rows))).astype(np.float32))


def _run_fast_ica(rows: Floats, rng: np.random.Generator) -> Floats:
    """Return the symmetric FastICA activations of whitened `rows`, signed for positive skewness.

    The contrast max(s, 0)^3 is one-sided because a topic is either present in a word or absent.
    """
    rotation = compute_polar_factor(rng.normal(size=(rows.shape[1],) * 2))
    positive, mean_weights = np.empty_like(rows), np.full(len(rows), 1 / len(rows), np.float32)
    for _ in range(ICA_ITERATIONS):
        np.maximum(np.matmul(rows, rotation.astype(np.float32), out=positive), 0, out=positive)
        means = mean_weights @ positive
        rotation = compute_polar_factor(rows.T @ np.square(positive, out=positive) / len(rows) - 2 * rotation * means)
    activations = rows @ rotation.astype(np.float32)
    return np.asarray(activations * np.sign(np.mean(activations**2 * activations, axis=0)))


def _standardize_off_diagonal(matrix: Floats) -> Floats:
    """Return the square `matrix` with z-scored off-diagonal entries and a zero diagonal."""
    mask = ~np.eye(len(matrix), dtype=np.bool_)
    return np.where(mask, (matrix - matrix[mask].mean()) / (matrix[mask].std() + 1e-9), 0)


def _compute_axis_similarities(rows: Floats) -> Floats:
    """Return the z-scored cosine matrix of `rows`, one per axis, with its eigenvalues raised to `SPECTRUM_POWER`."""
    unit = normalize_rows(rows)
    values, vectors = np.linalg.eigh(_standardize_off_diagonal(unit @ unit.T))
    return np.asarray((vectors * np.sign(values) * abs(values) ** SPECTRUM_POWER) @ vectors.T)
