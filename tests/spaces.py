"""Synthetic embedding spaces whose true alignment is known."""

import numpy as np

from isogloss import Vectors


def normalize_rows(rows):
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def make_rotation(dimensions, rng, angle=None):
    """Return a random orthogonal matrix, or one near the identity for a small `angle`."""
    noise = rng.normal(size=(dimensions, dimensions))
    u, _, vt = np.linalg.svd(noise if angle is None else np.eye(dimensions) + angle * noise / np.sqrt(dimensions))
    return u @ vt


def make_latent_vectors(words, dimensions, rng):
    """Return a (words, dimensions) matrix that is skewed and clustered, with a decaying spectrum, like word vectors."""
    centres = rng.gamma(0.6, size=(max(5, words // 15), dimensions))
    rows = centres[rng.integers(len(centres), size=words)] + 0.6 * rng.gamma(0.6, size=(words, dimensions))
    return (rows - rows.mean(axis=0)) * np.arange(1, dimensions + 1) ** -0.4


def make_noisy_rotation(rows, name, rng, noise=0.02, angle=None, dimensions=None):
    """Return `rows` rotated, with relative Gaussian `noise`, and locally shuffled. Row i gets the key `name` + i."""
    order = np.argsort(np.arange(len(rows)) + rng.normal(scale=10, size=len(rows)))
    rotation = make_rotation(dimensions or rows.shape[1], rng, angle)[: rows.shape[1]]
    matrix = rows @ rotation + noise * rows.std() * rng.normal(size=(len(rows), rotation.shape[1]))
    return Vectors([f"{name}{i}" for i in order], matrix[order], name)


def make_gold_pairs(source, target, words):
    """Return the first `words` correct translation pairs between the spaces named `source` and `target`."""
    return [(f"{source}{i}", f"{target}{i}") for i in range(words)]


def make_rotated_spaces(words=400, dimensions=16, seed=0, **options):
    """Return spaces a and b and their gold pairs. `options` are passed to `make_noisy_rotation` for b."""
    rng = np.random.default_rng(seed)
    rows = make_latent_vectors(words, dimensions, rng)
    return (
        make_noisy_rotation(rows, "a", rng, angle=0),
        make_noisy_rotation(rows, "b", rng, **options),
        make_gold_pairs("a", "b", words),
    )


def make_encoder_views(items, rng):
    """Return unit embeddings of `items` items from two synthetic encoders, with 32 latent dimensions in common."""
    rows = make_latent_vectors(items, 32, rng)
    views = (
        np.c_[rows, 0.6 * make_latent_vectors(items, dimension_count - 32, rng)] @ make_rotation(dimension_count, rng)
        for dimension_count in (48, 64)
    )
    return [normalize_rows(normalize_rows(view) + offset) for view, offset in zip(views, (0.02, 0.15))]
