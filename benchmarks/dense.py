"""Searches and VecMap's iteration on the dense product: the benchmarks' baselines and the tests' references."""

import numpy as np


def compute_top_k_mean(similarities, k):
    """Return the mean of each row's k largest entries."""
    k = min(k, similarities.shape[1])
    return np.partition(similarities, -k, axis=1)[:, -k:].mean(axis=1) if k else np.zeros(len(similarities))


def compute_csls(x, y, k=10):
    """Return the (n, m) forward CSLS scores of `x` against `y`: similarity minus half the target's top-`k` mean."""
    similarities = x @ y.T
    return similarities - compute_top_k_mean(similarities.T, k) / 2


def run_iteration(x, y, source, target, keep, rng, k=10):
    """Fit a rotation to the pairs (`source`, `target`), and induce new ones with the keep probability `keep`.

    Returns the new source indices, the new target indices and the objective.
    """
    u, _, vt = np.linalg.svd(x[source].T @ y[target])
    mapped = x @ (u @ vt)
    matches, objective = [], 0.0
    for queries, candidates in ((mapped, y), (y, mapped)):
        scores = queries @ candidates.T
        objective += scores.max(axis=1).mean() / 2
        scores -= compute_top_k_mean(np.ascontiguousarray(scores.T), k) / 2
        if keep < 1:
            scores *= rng.random(scores.shape, np.float32) < keep
        matches.append(scores.argmax(axis=1))
    return np.r_[np.arange(len(x)), matches[1]], np.r_[matches[0], np.arange(len(y))], objective


def run_torch_iteration(x, y, source, target, keep, k=10):
    """Return the same as `run_iteration` for the tensors `x` and `y`, computed on their device."""
    import torch

    u, _, vt = torch.linalg.svd(x[source].T @ y[target])
    mapped = x @ (u @ vt)
    matches, objective = [], 0.0
    for queries, candidates in ((mapped, y), (y, mapped)):
        scores = queries @ candidates.T
        objective += scores.amax(dim=1).mean().item() / 2
        scores -= scores.topk(k, dim=0).values.mean(dim=0) / 2
        if keep < 1:
            scores *= torch.rand_like(scores) < keep
        matches.append(scores.argmax(dim=1).cpu().numpy())
    return np.r_[np.arange(len(x)), matches[1]], np.r_[matches[0], np.arange(len(y))], objective


def search_with_torch(x, y, k, axes):
    """Return the top-`k` indices and scores along each of `axes` of the float32 product `x @ y.T`, on the host."""
    product = x @ y.T
    return [[array.cpu().numpy() for array in product.topk(k, dim=axis)] for axis in axes]
