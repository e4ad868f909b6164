"""`AlignmentTransformer`, which transfers a scikit-learn model between spaces."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import isogloss
from isogloss.compute import get_backend
from isogloss.sklearn import AlignmentTransformer
from isogloss.solve.affine import RIDGE_GRID, AffineRegression
from tests.spaces import normalize_rows


def test_classifier_trained_on_english_transfers_to_german(sample, sample_alignment, rng):
    en, de, gold = sample
    words = np.array([(en[a], de[b]) for a, b in gold if a in en and b in de])
    topics = KMeans(5, n_init=3, random_state=0).fit_predict(normalize_rows(words[:, 0]))
    labels = rng.integers(5, size=1500)
    word_indices = [
        np.r_[rng.choice(np.flatnonzero(topics == label), 6), rng.integers(len(words), size=6)] for label in labels
    ]
    english, german = words[word_indices].mean(axis=1).transpose(1, 0, 2)
    model = make_pipeline(AlignmentTransformer(sample_alignment, "en"), LogisticRegression(max_iter=1000))
    in_domain = model.fit(english[:1000], labels[:1000]).score(english[1000:], labels[1000:])
    transferred = model.set_params(alignmenttransformer__source="de").score(german[1000:], labels[1000:])
    assert transferred > 0.9 * in_domain > 0.7


def make_paired_rows(row_count, dimension_count, noise):
    """Return Gaussian rows, and their noisy images under a rotation."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count, dimension_count))
    rotation = np.linalg.qr(rng.normal(size=(dimension_count, dimension_count)))[0]
    return np.float32(rows), np.float32((rows + noise * rng.normal(size=rows.shape)) @ rotation)


@cache
def align_paired_rows(row_count, dimension_count, noise):
    source, target = make_paired_rows(row_count + 1000, dimension_count, noise)
    alignment = isogloss.align(source[:row_count], target[:row_count], paired=True, method="procrustes")
    return alignment, source[row_count:], target[row_count:]


@pytest.mark.parametrize("pair_count", [60, 65, 69, 80])
def test_prediction_beats_the_mean_with_about_as_many_pairs_as_dimensions(pair_count):
    alignment, expected, rows = align_paired_rows(pair_count, 64, 0.3)
    predicted = AlignmentTransformer(alignment, "target", "source").transform(rows)
    assert 1 - np.square(predicted - expected).mean() / expected.var() > 0.5


def test_predictions_have_the_variance_of_real_rows():
    alignment, expected, rows = align_paired_rows(1000, 16, 1.0)  # least squares would halve the variance
    predicted = AlignmentTransformer(alignment, "target", "source").transform(rows)
    assert predicted.var() == pytest.approx(expected.var(), rel=0.1)


def test_exact_map_is_recovered():
    alignment, expected, rows = align_paired_rows(200, 8, 0.0)
    predicted = AlignmentTransformer(alignment, "target", "source").transform(rows)
    np.testing.assert_allclose(predicted, expected, atol=1e-3)


@pytest.mark.parametrize(("row_count", "noise"), [(20, 0.3), (33, 0.3), (60, 1.0)])
def test_selected_ridge_is_near_the_leave_one_out_optimum(row_count, noise):
    backend, (x, y) = get_backend("cpu"), make_paired_rows(row_count, 32, noise)
    errors = np.zeros(len(RIDGE_GRID))
    for index in range(row_count):
        regression = AffineRegression.from_rows(backend, np.delete(x, index, 0), np.delete(y, index, 0))
        residuals = [
            (x[index] - regression.source_mean) @ regression.solve_matrix(ridge) + regression.target_mean - y[index]
            for ridge in RIDGE_GRID
        ]
        errors += np.square(residuals).sum(axis=1)
    ridge = AffineRegression.from_rows(backend, x, y).select_ridge(row_count)
    assert errors[RIDGE_GRID.searchsorted(ridge)] < 1.03 * errors.min()


def test_transformer_clones_and_pickles_without_alignment(sample, sample_alignment):
    transformer, rows = AlignmentTransformer(sample_alignment, "de"), sample[1].matrix[:5]
    pickled = pickle.dumps(transformer)
    assert len(pickled) < 2_000_000
    for duplicate in (clone(transformer), pickle.loads(pickled), clone(pickle.loads(pickled)).fit(rows)):
        assert np.array_equal(duplicate.transform(rows), transformer.transform(rows))
    with pytest.raises(isogloss.InputError, match="no map from source='en' to target='de'"):
        pickle.loads(pickled).set_params(source="en", target="de").transform(rows)
    with pytest.raises(isogloss.InputError, match="expecting 300 features"):
        transformer.transform(rows[:, :5])


@pytest.mark.parametrize(
    ("copy_model", "memory"),
    [(copy.deepcopy, None), (lambda model: pickle.loads(pickle.dumps(model)), None), (copy.copy, "memory")],
)
def test_source_can_change_after_copying_or_caching(copy_model, memory):
    alignment, source_rows, target_rows = align_paired_rows(200, 8, 0.0)
    labels = source_rows[:, 0] > 0
    model = make_pipeline(AlignmentTransformer(alignment, "target", "target"), LogisticRegression(), memory=memory)
    model = copy_model(model.fit(target_rows, labels).fit(target_rows, labels))  # the second fit reads the cache
    assert model.set_params(alignmenttransformer__source="source").score(source_rows, labels) > 0.95


def test_column_names_are_checked_until_the_source_changes():
    pandas = pytest.importorskip("pandas")
    alignment, rows, _ = align_paired_rows(200, 8, 0.0)
    frame, transformer = pandas.DataFrame(rows, columns=list("abcdefgh")), AlignmentTransformer(alignment, "target")
    assert len(transformer.get_feature_names_out()) == 8
    with pytest.raises(isogloss.InputError, match="same order"):
        transformer.fit(frame).transform(frame[frame.columns[::-1]])
    assert np.array_equal(transformer.set_params(source="source").transform(rows), rows)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_every_estimator_check_passes_at_its_own_dimension_count():
    """Each check generates rows of a fixed dimension count, and the transformer accepts only its alignment's."""
    passed, failed = set(), set()
    for dimension_count in (2, 3, 4, 5, 10):
        transformer = AlignmentTransformer(align_paired_rows(200, dimension_count, 0.0)[0], "target")
        results = check_estimator(transformer, on_fail=None)
        passed |= {result["check_name"] for result in results if result["status"] == "passed"}
        failed |= {result["check_name"] for result in results if result["status"] == "failed"}
    assert len(passed) > 40
    assert failed <= passed
