"""The relative weights that `auto` gives to known, lexical and induced pairs."""

from dataclasses import dataclass, replace

import numpy as np

from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.solve.problem import Problem

# These constants were set by hand.
SUFFICIENT_PAIRS_PER_DIMENSION = 8  # a dictionary of this size needs no unreliable induced pairs in training
RELIABILITY_SCORE_RANGE = 2.0, 2.4  # the verdict scores between which reliability rises from 0 to 1
INDUCED_FIT_WEIGHT = 2.5  # of lexical and induced pairs in the closed-form fit, at reliability 1
INDUCED_TRAINING_WEIGHT = 0.3  # the minimum weight of induced pairs in contrastive training, at reliability 1
LEXICAL_TRAINING_WEIGHT = 2  # of lexical pairs in contrastive training


@dataclass(frozen=True)
class TrainingPairs:
    """Weighted pairs of rows from three sources.

    Attributes:
        known: Pairs from the dictionary.
        lexical: Pairs from spelling or from a multilingual encoder.
        induced: Pairs found by self-learning.
        reliability: In [0, 1], increasing with the verdict's score of `induced`. It is 0 without a dictionary.
    """

    known: Pairs
    lexical: Pairs
    induced: Pairs = NO_PAIRS
    reliability: float = 0.0

    def add_induced(self, induced: Pairs, problem: Problem) -> TrainingPairs:
        """Return a copy with the pairs `induced`, and their reliability according to the validator of `problem`.

        The reliability rises linearly from 0 to 1 over `RELIABILITY_SCORE_RANGE`. Without known pairs, the score is 0.
        """
        score = problem.judge.score(induced) if self.known and induced else 0
        return replace(self, induced=induced, reliability=float(np.interp(score, RELIABILITY_SCORE_RANGE, [0, 1])))

    def merge_pairs(self) -> Pairs:
        """Return the pairs for the closed-form fit: the known ones, and the others that share no row with them.

        The weights of the others are multiplied by `INDUCED_FIT_WEIGHT ** reliability`.
        """
        unverified = (self.lexical + self.induced).apart_from(self.known)
        return self.known + unverified.weighted(INDUCED_FIT_WEIGHT**self.reliability)

    def compute_induced_weight(self, dimension_count: int) -> float:
        """Return the weight of induced pairs in contrastive training, in [0, 1].

        Training reinforces their errors. So the weight falls linearly to 0 as the dictionary reaches
        `SUFFICIENT_PAIRS_PER_DIMENSION * dimension_count` pairs, but is at least `INDUCED_TRAINING_WEIGHT` times
        their reliability.
        """
        missing_fraction = 1 - len(self.known) / (SUFFICIENT_PAIRS_PER_DIMENSION * dimension_count)
        return max(INDUCED_TRAINING_WEIGHT * self.reliability, missing_fraction)

    def merge_contrastive_pairs(self, dimension_count: int) -> Pairs:
        """Return the weighted positive pairs for contrastive training of a space of `dimension_count` dimensions.

        Known pairs keep their weights. Lexical pairs are weighted by `LEXICAL_TRAINING_WEIGHT` and induced pairs by
        `compute_induced_weight`, and both are dropped where they share a row with a known pair.
        """
        weight = self.compute_induced_weight(dimension_count)
        induced = self.induced.weighted(weight) if weight else NO_PAIRS
        return TrainingPairs(self.known, self.lexical.weighted(LEXICAL_TRAINING_WEIGHT), induced).merge_pairs()
