"""Pseudo-labels from the reranker, which adds frequency and spelling features to the similarities of a map."""

import numpy as np

from isogloss.core.arrays import sigmoid
from isogloss.core.pairs import Pairs
from isogloss.reranking.features import Queries
from isogloss.reranking.reranker import Reranker
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.retrieval.index import Index
from isogloss.solve.problem import Solution

# The fraction of the vocabulary that is reranked; the translations of rarer words are seldom in it. Set by hand.
RERANKED_FRACTION = 0.6
MIN_CONFIDENCE = 0.4  # below it, the reranker's translation is discarded; set by hand


def rerank_induced_pairs(solution: Solution, vocabulary_size: int) -> Pairs:
    """Return weighted pairs among the first `vocabulary_size` rows of the aligned spaces of `solution`.

    A source word that the reranker translates with confidence c > `MIN_CONFIDENCE` gets that translation, with weight
    2c. The other source words keep their pairs in `solution.pairs`, at half their weight.

    Only the first `RERANKED_FRACTION` * `vocabulary_size` source words are reranked.
    """
    source, target = (Index.from_space(space, vocabulary_size) for space in (solution.source, solution.target))
    rows = np.arange(min(len(source.rows), 1 + int(RERANKED_FRACTION * vocabulary_size)))
    reranker = Reranker.from_indexes(as_approximate(solution.source.backend), source, target, True)
    best = reranker.rank_candidates(Queries.from_index(source, rows), 1)
    confidences = sigmoid(best.scores[:, 0])
    confident = Pairs(rows, best.indices[:, 0], 2 * confidences)[confidences > MIN_CONFIDENCE]
    return confident + solution.pairs[~np.isin(solution.pairs.source, confident.source)].weighted(0.5)
