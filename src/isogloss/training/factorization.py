"""From co-occurrence counts to vectors: positive pointwise mutual information (PPMI) and a randomized SVD."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from scipy import sparse

from isogloss.compute import CsrMatrix, get_backend
from isogloss.compute.threads import limit_blas_threads, map_streaming
from isogloss.core.arrays import Floats
from isogloss.core.progress import Progress, ProgressCallback
from isogloss.normalize import compute_principal_axes
from isogloss.training.cooccurrence import CooccurrenceCounter
from isogloss.training.corpus import Corpus

# The most frequent words are the contexts, and their rows fit the SVD. This bounds its memory. Set by hand.
CONTEXT_VOCABULARY_SIZE = 20_000
# The next four were chosen on English and French novels with the en-fr training dictionary.
CONTEXT_SMOOTHING = 0.75  # the exponent of context frequencies
PSEUDO_COUNT = 1.0  # added to observed and expected counts, so that one chance co-occurrence has little weight
MIN_PMI = 0.1  # smaller values are dropped, which makes the matrix sparser
SINGULAR_VALUE_EXPONENT = 0.5
# Of the randomized SVD. Set by hand.
POWER_ITERATIONS, OVERSAMPLING = 3, 20
MIN_SINGULAR_VALUE_RATIO = 1e-3  # to the largest; smaller ones are float32 rounding error, and are not inverted


def compute_embeddings(corpus: Corpus, dimensions: int, window: int, seed: int, progress: ProgressCallback) -> Floats:
    """Return a (words, `dimensions`) float32 matrix for a `corpus` whose ids are in frequency order.

    `window` is passed to `CooccurrenceCounter`, and `seed` initializes the SVD.

    It is a truncated SVD of the PPMI matrix whose contexts are the `CONTEXT_VOCABULARY_SIZE` most frequent words.
    """
    counter = CooccurrenceCounter(corpus, window, min(CONTEXT_VOCABULARY_SIZE, len(corpus.words)))
    ppmi_blocks, backend = _iterate_ppmi_blocks(counter, progress), get_backend("cpu")
    fitted_block_count = sum(block.start < counter.context_count for block in counter.blocks)
    matrix = sparse.vstack(list(islice(ppmi_blocks, fitted_block_count)), format="csr")
    projection = fit_projection(matrix, dimensions, np.random.default_rng(seed), progress)
    embeddings = np.zeros((len(corpus.words), dimensions), np.float32)
    backend.multiply_sparse(_as_csr_matrix(matrix), projection, embeddings[: matrix.shape[0]])
    for block, ppmi in zip(counter.blocks[fitted_block_count:], ppmi_blocks, strict=True):
        backend.multiply_sparse(_as_csr_matrix(ppmi), projection, embeddings[block])
    return embeddings


def _iterate_ppmi_blocks(
    counter: CooccurrenceCounter, progress: ProgressCallback
) -> Iterator[sparse.csr_array[np.float32]]:
    """Yield the PPMI rows of each of `counter.blocks`, with context frequencies raised to `CONTEXT_SMOOTHING`."""
    weights = (counter.corpus.counts * counter.token_weights)[: counter.context_count] ** CONTEXT_SMOOTHING
    probabilities = (weights / weights.sum()).astype(np.float32)
    results = map_streaming(lambda block: compute_ppmi(counter.count_block(block), probabilities), counter.blocks)
    for block, ppmi in zip(counter.blocks, results, strict=True):
        progress(Progress("counting contexts", block.stop, len(counter.corpus.words)))
        yield ppmi


def compute_ppmi(counts: CsrMatrix, context_probabilities: Floats) -> sparse.csr_array[np.float32]:
    """Return the sparse log ratios of `counts` (words, contexts) to those expected under `context_probabilities`.

    `PSEUDO_COUNT` is added to both counts, and only the values above `MIN_PMI` are stored.
    """
    totals = np.diff(np.cumulative_sum(counts.data, dtype=np.float64, include_initial=True)[counts.indptr])
    expected = np.repeat(totals.astype(np.float32), np.diff(counts.indptr)) * context_probabilities[counts.indices]
    values = np.log((counts.data + PSEUDO_COUNT) / (expected + PSEUDO_COUNT))
    retained = np.flatnonzero(values > MIN_PMI)
    indptr = np.searchsorted(retained, counts.indptr).astype(np.int32)
    shape = len(totals), len(context_probabilities)
    return sparse.csr_array((values[retained], counts.indices[retained], indptr), shape)


def fit_projection(
    matrix: sparse.csr_array[np.float32], dimensions: int, rng: np.random.Generator, progress: ProgressCallback
) -> Floats:
    """Return the (columns, `dimensions`) map from the rows of `matrix` = U S V' to U S^`SINGULAR_VALUE_EXPONENT`.

    This is subspace iteration from a random start (Halko, Martinsson and Tropp, 2011).
    """
    backend, forward, backward = get_backend("cpu"), _as_csr_matrix(matrix), _as_csr_matrix(matrix.T.tocsr())
    rows = rng.standard_normal((matrix.shape[0], min(dimensions + OVERSAMPLING, matrix.shape[1])), np.float32)
    with limit_blas_threads():
        for iteration in range(POWER_ITERATIONS):
            basis = backend.multiply_sparse(backward, rows)
            basis = backend.project_rows(basis, _scale_principal_axes(basis, -1))
            rows = backend.multiply_sparse(forward, basis)
            progress(Progress("factorizing", iteration + 1, POWER_ITERATIONS))
        axes = _scale_principal_axes(rows, SINGULAR_VALUE_EXPONENT - 1)
    return np.asarray(backend.project_rows(basis, axes[:, :dimensions]))


def _scale_principal_axes(rows: Floats, exponent: float) -> Floats:
    """Return the right singular vectors of `rows` as columns, each times its singular value to `exponent`."""
    singular_values, axes = compute_principal_axes(rows)
    return np.asarray(axes * singular_values.clip(MIN_SINGULAR_VALUE_RATIO * (singular_values[0] or 1)) ** exponent)


def _as_csr_matrix(matrix: sparse.csr_array[np.float32]) -> CsrMatrix:
    """Return the SciPy `matrix` as the backend's `CsrMatrix`, without copying its arrays."""
    return CsrMatrix(matrix.indptr, matrix.indices, matrix.data)
