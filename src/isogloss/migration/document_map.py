"""The map for documents that are embedded by the new encoder and added to the old index."""

from collections.abc import Callable

import numpy as np

from isogloss.compute import Backend
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.migration.encoder_map import EncoderMaps, compute_ridge
from isogloss.migration.sample import CrossValidation, PairedRows
from isogloss.normalize import UNIT, Step, Transform, apply_transform
from isogloss.solve.affine import AffineRegression

# These constants were set by hand.
GAINS = np.linspace(0.5, 1.5, 11)  # the factors on a prediction's deviation from the mean that calibration tries
MIN_CALIBRATION_ROWS = 500  # folds are used until they hold this many documents
CALIBRATION_QUERY_COUNT = 500


def _fit_padded_regression(backend: Backend, pairs: PairedRows, maps: EncoderMaps) -> Callable[[float], Transform]:
    """Return a function from a gain to the affine map that predicts unit old rows from the new rows of `pairs`.

    A prediction lacks the part of the old row that only the old encoder produces, so it is shorter than 1, and
    normalizing it would inflate its cosine with every query. The bias restores the mean length, along the direction
    to which old and mapped queries respond least. The gain multiplies the deviation from the mean row.
    """
    old_rows = normalize_rows(pairs.old)
    regression = AffineRegression.from_rows(backend, pairs.new, old_rows)
    matrix, mean = regression.solve_matrix(compute_ridge(*pairs.new.shape)), regression.target_mean
    explained_variance = np.sum(matrix * (regression.moments.xx @ matrix)) / len(old_rows)
    queries = backend.to_device(np.r_[old_rows, apply_transform(maps.query_map + UNIT, pairs.new)])
    padding_direction = np.linalg.eigh(backend.compute_cross_product(queries, queries))[1][:, 0]

    def make_transform(gain: float) -> Transform:
        padding = max(0.0, float(1 - mean @ mean - gain**2 * explained_variance)) ** 0.5
        return regression.make_transform(gain * matrix, mean + padding * padding_direction)

    return make_transform


def fit_document_map(
    backend: Backend, validation: CrossValidation, maps: EncoderMaps, new_queries: Floats
) -> Transform:
    """Return the transform of new-encoder documents under which they compete equally with the rows of the old index.

    The gain is calibrated on held-out documents: a mapped query's best score among them must be the same, on
    average, for their mapped vectors as for their true old vectors. The output has the old rows' median length.

    Args:
        backend: Computes the cross products.
        validation: The pairs and their folds.
        maps: The maps fitted on all pairs, with the old space kept.
        new_queries: (queries, new dimensions) Raw queries under the new encoder.
    """
    pairs = validation.pairs

    def measure_excess_scores(fold_index: int) -> Floats:
        """Return by how much each of `GAINS` makes the best mapped document of a fold outscore the best true one."""
        indices, fold_maps = validation.folds[fold_index], validation.maps[fold_index]
        fold = pairs.select_rows(indices)
        training = pairs.select_rows(np.delete(np.arange(len(pairs.rows)), indices))
        make_transform = _fit_padded_regression(backend, training, fold_maps)
        queries = apply_transform(fold_maps.query_map + UNIT, new_queries[:CALIBRATION_QUERY_COUNT])
        versions = [fold.old, *(apply_transform(make_transform(gain), fold.new) for gain in GAINS)]
        true_score, *mapped_scores = ((queries @ normalize_rows(rows).T).max(axis=1).mean() for rows in versions)
        return np.asarray(np.array(mapped_scores) - true_score)

    fold_count = sum(indices[0] < MIN_CALIBRATION_ROWS for indices in validation.folds)
    excess = np.sum(backend.map_parallel(measure_excess_scores, range(fold_count)), axis=0, dtype=np.float64)
    gain = float(np.interp(0, np.maximum.accumulate(excess), GAINS))
    length = np.full(pairs.old.shape[1], np.median(np.linalg.norm(pairs.old, axis=1)))
    return *_fit_padded_regression(backend, pairs, maps)(gain), *UNIT, Step("scale", length)
