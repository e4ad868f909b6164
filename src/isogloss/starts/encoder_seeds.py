"""Seed pairs from a multilingual text encoder."""

from isogloss.core.pairs import Pairs
from isogloss.matching.mutual import MutualMatcher
from isogloss.normalize import apply_transform, fit_flattening
from isogloss.reranking.encoder import check_has_words, get_encoder
from isogloss.solve.problem import Problem

# Both set by hand.
ENCODED_VOCABULARY_SIZE = 6000  # the most frequent words of each side that are encoded
FLATTENED_AXIS_COUNT = 3  # an encoder's top principal axes encode language and script rather than meaning


def find_encoder_seeds(problem: Problem, model: str) -> Pairs:
    """Return the frequent words of `problem` that are mutual nearest neighbours under the encoder named `model`.

    Only the first `ENCODED_VOCABULARY_SIZE` words of each space are encoded. The result is pairs of row indices.
    """
    backend, sides = problem.backend, (problem.source.vectors, problem.target.vectors)
    check_has_words({side.name: side.vocabulary for side in sides})
    encoded = (get_encoder(model, backend.name)(side.vocabulary[:ENCODED_VOCABULARY_SIZE]) for side in sides)
    x, y = (backend.to_device(apply_transform(fit_flattening(rows, FLATTENED_AXIS_COUNT), rows)) for rows in encoded)
    return MutualMatcher(backend).match_rows(x, y)[0]
