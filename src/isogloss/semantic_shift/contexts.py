"""The context vector of a word's occurrence: the normalized sum of the vectors of the words around it."""

import numpy as np

from isogloss.compute.jit import compile_fastmath_kernel
from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.core.progress import ProgressCallback
from isogloss.training.cooccurrence import compute_token_weights
from isogloss.training.corpus import Corpus
from isogloss.training.factorization import compute_embeddings

# All but the seed were chosen on changes planted in samples of English and French novels, GCIDE and FOLDOC.
BASIS_DIMENSIONS = 100
BASIS_WINDOW = 5  # for training the basis
CONTEXT_WINDOW = 5  # tokens on each side of an occurrence
FREQUENCY_WEIGHT_EXPONENT = 0.5  # of the subsampling weight, which scales down frequent contexts
EVENNESS_EXPONENT = 5  # scales down contexts that are concentrated in some periods, such as a period's topics
SEED = 0


def train_basis(corpus: Corpus, period_counts: Indices, progress: ProgressCallback) -> Floats:
    """Return the (words, dimensions) vectors that represent the words of `corpus` as contexts.

    A vector is shorter if its word is very frequent, or unevenly spread in the (periods, words) `period_counts`.

    There are at most `BASIS_DIMENSIONS` dimensions, trained with a window of `BASIS_WINDOW` and a fixed seed.
    """
    dimensions = min(BASIS_DIMENSIONS, len(corpus.words))
    rows = normalize_rows(compute_embeddings(corpus, dimensions, BASIS_WINDOW, SEED, progress))
    weights = compute_token_weights(corpus.counts)
    rows -= np.average(rows, axis=0, weights=weights * corpus.counts)
    frequencies = (period_counts + 1) / period_counts.sum(axis=1, keepdims=True)
    evenness = np.minimum(frequencies / frequencies.sum(axis=0), 1 / len(frequencies)).sum(axis=0)
    lengths = weights**FREQUENCY_WEIGHT_EXPONENT * evenness**EVENNESS_EXPONENT
    return np.asarray(normalize_rows(rows) * lengths[:, None], np.float32)


def add_context_vectors(tokens: Indices, positions: Indices, basis: Floats, rows: Indices, out: Floats) -> None:
    """Add the context vector of the occurrence `tokens[positions[i]]` to `out[rows[i]]`, for each i.

    It is the weighted sum of the `basis` rows of up to `CONTEXT_WINDOW` tokens on each side, at unit length.
    """
    _add_context_vectors(tokens, positions, basis, CONTEXT_WINDOW, rows, np.empty(basis.shape[1], np.float32), out)


@compile_fastmath_kernel
def _add_context_vectors(
    tokens: Indices, positions: Indices, basis: Floats, window: int, rows: Indices, buffer: Floats, out: Floats
) -> None:
    """Add the unit-length context vector of the token at `positions[i]` to `out[rows[i]]` in place, for each i.

    `tokens` holds word ids, and a negative id ends a context. The vector sums the rows of `basis` (words, d) for up to
    `window` tokens on each side, with weights that fall linearly with distance. Other occurrences of the word itself
    are skipped. `buffer` (d,) is scratch space.
    """
    for i in range(len(positions)):
        for axis in range(len(buffer)):
            buffer[axis] = 0
        for step in (-1, 1):
            for distance in range(window):
                position = positions[i] + step * (distance + 1)
                if position < 0 or tokens[position] < 0:
                    break
                context, weight = tokens[position], np.float32(window - distance)
                if context != tokens[positions[i]]:
                    for axis in range(len(buffer)):
                        buffer[axis] += weight * basis[context, axis]
        squared_norm = np.float32(1e-12)
        for axis in range(len(buffer)):
            squared_norm += buffer[axis] * buffer[axis]
        row, scale = rows[i], np.float32(1) / np.sqrt(squared_norm)
        for axis in range(len(buffer)):
            out[row, axis] += scale * buffer[axis]
