"""Cross-validated P@1 of a small dictionary."""

import numpy as np

from isogloss.core.arrays import Indices
from isogloss.core.pairs import Pairs
from isogloss.evaluation.scores import compute_csls_precision
from isogloss.evaluation.structure_score import HoldoutScore
from isogloss.maps import Maps, Reweighting, SecondMoments, compute_polar_factor
from isogloss.normalize import UNIT, UNIT_CENTER_UNIT, fit_flattening, make_linear_transform
from isogloss.space import Space

# Set by hand, to bound the cost.
FOLD_COUNT = 4
MAX_VALIDATED_WORDS = 160  # source words in all folds together
MAX_TRAINING_ROWS = 6000  # only the induced pairs among these first rows are used
MAX_CANDIDATE_ROWS = 12_000  # of a target space in frequency order, besides the gold targets


def _normalize_space(raw: Space, is_flattened: bool) -> Space:
    """Return `raw` normalized as `auto` does if `is_flattened`, and otherwise as `procrustes` does.

    The flattening is fitted to the first `MAX_TRAINING_ROWS` rows, and the centring to `MAX_CANDIDATE_ROWS`.
    """
    if is_flattened:
        steps = fit_flattening(raw.vectors.rows[:MAX_TRAINING_ROWS], directions=5, rounds=1)
        space = raw.append_steps(steps).reduce_dimensions(MAX_TRAINING_ROWS)
    else:
        space = raw.apply_normalization(UNIT_CENTER_UNIT, MAX_CANDIDATE_ROWS)
    space.get_top_rows(MAX_CANDIDATE_ROWS)  # cached for all folds
    return space


def cross_validate(source: Space, target: Space, known: Pairs, induced: Pairs) -> HoldoutScore:
    """Return the P@1 of up to `MAX_VALIDATED_WORDS` source words of `known`, each under a map fitted without it.

    Repeating the method for each fold would multiply its cost, so each fold repeats only a closed-form fit: the
    re-weighted map on the other known pairs and on the `induced` pairs that share no row with a known pair, or the
    best rotation if the method induced no pair of its own.

    Only induced pairs within the first `MAX_TRAINING_ROWS` rows are used. A target in frequency order is searched in
    its first `MAX_CANDIDATE_ROWS` rows.

    Args:
        source: The raw source space.
        target: The raw target space.
        known: The dictionary, with at least `FOLD_COUNT` source words.
        induced: The pairs that the method found.
    """
    backend, is_self_learned = source.backend, not induced.among(known).all()
    source, target = (_normalize_space(space, is_self_learned) for space in (source, target))

    def compute_moments(pairs: Pairs) -> SecondMoments:
        return SecondMoments.from_rows(backend, source.get_rows(pairs.source), target.get_rows(pairs.target))

    training = known + induced.within(MAX_TRAINING_ROWS, MAX_TRAINING_ROWS).apart_from(known)
    total = compute_moments(training)
    words = np.random.default_rng(0).permutation(np.unique(known.hold_out(MAX_VALIDATED_WORDS)[1].source))
    candidate_count = MAX_CANDIDATE_ROWS if target.vectors.vocabulary.is_ranked else None

    def count_correct(fold_words: Indices) -> float:
        """Return how many of the source rows `fold_words` are translated correctly by a map fitted without them."""
        fold = known[np.isin(known.source, fold_words)]
        moments = SecondMoments(*map(np.subtract, total, compute_moments(fold), strict=True))
        if is_self_learned:
            maps = Reweighting.from_sample_size(max(moments.xy.shape), len(training) - len(fold)).solve(moments)
        else:
            maps = Maps(compute_polar_factor(moments.xy))
        x, y = (
            space.append_steps(make_linear_transform(matrix) + UNIT)
            for space, matrix in zip((source, target), maps, strict=True)
        )
        return len(fold_words) * compute_csls_precision(x, y, fold, candidate_count)

    correct_counts = backend.map_parallel(count_correct, np.array_split(words, FOLD_COUNT))
    return HoldoutScore(sum(correct_counts) / len(words), len(words))
