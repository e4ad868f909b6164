"""Matching and retrieval, against their dense definitions."""

from copy import deepcopy
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from benchmarks import dense
from isogloss.compute import get_backend
from isogloss.core.arrays import normalize_rows
from isogloss.core.pairs import Pairs
from isogloss.evaluation.scores import Scores, compute_gold_ranks
from isogloss.maps import Maps, compute_polar_factor
from isogloss.matching.base import TransportPlan
from isogloss.matching.cached_rank_search import CachedRankSearch
from isogloss.matching.candidate_cache import CandidateCache, SearchOperands, SearchSide
from isogloss.matching.muse_induction import LexiconMatcher
from isogloss.matching.mutual import MutualMatcher
from isogloss.matching.neighbours import NeighbourMatcher, find_nearest_pairs
from isogloss.matching.soft import SoftMatcher
from isogloss.retrieval import coarse_quantizer, hubness, offset_bounds
from isogloss.retrieval.hubness import Csls
from isogloss.retrieval.k_means import fit_centres
from isogloss.retrieval.rules import Retrieval
from isogloss.solve.context import Context
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem
from isogloss.space import Space
from isogloss.starts.spelling import find_identical_strings
from tests.spaces import make_rotated_spaces, make_rotation

CPU = get_backend("cpu")


@pytest.fixture(scope="module")
def word_vectors(sample):
    """Normalized sample vectors of two languages, and the pairs of identical strings among them."""
    x, y = (
        normalize_rows(normalize_rows(side.matrix[:n]) - normalize_rows(side.matrix[:n]).mean(axis=0))
        for side, n in zip(sample, (2000, 1700))
    )
    return x, y, find_identical_strings(*sample[:2]).within(len(x), len(y))


@pytest.fixture(scope="module")
def aligned_vectors(word_vectors):
    x, y, seeds = word_vectors
    return x @ compute_polar_factor(x[seeds.source].T @ y[seeds.target]), y


def test_cached_iterations_without_dropout_match_dense_iterations(backend, word_vectors, rng):
    x, y, pairs = word_vectors
    matcher = NeighbourMatcher(backend, rng)
    for _ in range(5):
        cross = (x[pairs.source].T @ y[pairs.target]).astype(np.float64)
        if len(pairs) > 1000:  # with fewer, the rotation is not unique
            source, target, objective = dense.run_iteration(x, y, pairs.source, pairs.target, 1, rng)
        pairs, actual, _ = matcher(backend.to_device(x @ compute_polar_factor(cross)), backend.to_device(y), 1.0)
    assert np.mean((pairs.source == source) & (pairs.target == target)) > 0.995
    assert actual == pytest.approx(objective, abs=1e-4)


@pytest.mark.parametrize("baseline", ["numpy", "torch"])
def test_iteration_matches_each_benchmark_baseline(word_vectors, rng, baseline):
    x, y, seeds = word_vectors
    source, target, _ = dense.run_iteration(
        x, y, seeds.source, seeds.target, 1, rng
    )  # enough pairs for a unique rotation
    if baseline == "numpy":
        *expected, objective = dense.run_iteration(x, y, source, target, 1, rng)
    else:
        *expected, objective = dense.run_torch_iteration(
            *map(get_backend("torch-cpu").to_device, (x, y)), source, target, 1
        )
    rotation = compute_polar_factor(CPU.compute_cross_product(x[source], y[target]))
    actual = NeighbourMatcher(CPU, rng)(CPU.project_rows(x, rotation), y)
    assert np.mean(np.equal([actual.pairs.source, actual.pairs.target], expected).all(axis=0)) > 0.995
    assert actual.objective == pytest.approx(objective, abs=1e-4)


def test_cached_candidates_match_exact_search_for_same_sampled_ranks(word_vectors, rng):
    x, y, pairs = word_vectors
    matcher, agreement = NeighbourMatcher(CPU, rng), []
    for _ in range(25):
        mapped, ranks = (
            CPU.project_rows(x, compute_polar_factor(CPU.compute_cross_product(x[pairs.source], y[pairs.target]))),
            deepcopy(rng).geometric(0.1, len(x)),
        )
        pairs = matcher(mapped, y, 0.1).pairs
        scores = dense.compute_csls(mapped, y)
        exact = np.argsort(-scores, axis=1)[np.arange(len(x)), ranks - 1]
        positive = scores[np.arange(len(x)), exact] > 0
        agreement.append(np.mean((pairs.target[: len(x)] == exact)[positive]))
    assert np.mean(agreement) > 0.99


def test_rank_sampling_has_same_distribution_as_dropout_mask(rng):
    """Some scores are negative, which covers the case where a dropped entry's 0 is the maximum."""
    y, repeats = normalize_rows(rng.normal(size=(30, 6))), 6000
    x = np.tile(normalize_rows(rng.normal(size=(1, 6))), (repeats, 1))
    sampled = NeighbourMatcher(CPU, rng, "forward", k=0)(x, y, 0.1).pairs.target
    masked = (x @ y.T * (rng.random((repeats, 30)) < 0.1)).argmax(axis=1)
    table = np.array([np.bincount(indices, minlength=30) for indices in (sampled, masked)])
    assert stats.chi2_contingency(table[:, table.sum(axis=0) > 20]).pvalue > 0.001


def test_exact_mutual_pairs_match_dense_csls(aligned_vectors):
    x, y = aligned_vectors
    forward, backward = dense.compute_csls(x, y).argmax(axis=1), dense.compute_csls(y, x).argmax(axis=1)
    expected = np.flatnonzero(backward[forward] == np.arange(len(x)))
    for pairs in (find_nearest_pairs(CPU, x, y), LexiconMatcher(CPU, "mutual")(x, y).pairs):
        assert sorted(zip(pairs.source, pairs.target)) == list(zip(expected, forward[expected]))


def test_mutual_matcher_approximates_exact_pairs_and_weights_them_by_csls_rank(aligned_vectors):
    x, y = aligned_vectors
    pairs, objective = MutualMatcher(CPU).match_rows(x, y)
    exact = find_nearest_pairs(CPU, x, y)
    assert min(pairs.among(exact).mean(), exact.among(pairs).mean()) > 0.98
    scores = (
        dense.compute_csls(x, y)[pairs.source, pairs.target] - dense.compute_top_k_mean(x @ y.T, 10)[pairs.source] / 2
    )
    assert np.diff(scores[pairs.weights.argsort()]).min() > -1e-5
    assert pairs.weights.mean() == pytest.approx(1)
    margins = [np.mean(matrix.max(axis=1) - dense.compute_top_k_mean(matrix, 10)) for matrix in (x @ y.T, y @ x.T)]
    assert objective == pytest.approx(np.mean(margins), abs=1e-5)


def test_transport_plan_pairs_are_row_and_column_maxima(rng):
    plan = TransportPlan(rng.permutation(100)[:30], rng.permutation(100)[:40], mass := rng.random((30, 40)))
    rows, columns = np.nonzero((mass == mass.max(axis=0)) & (mass == mass.max(axis=1, keepdims=True)))
    pairs = plan.find_mutual_pairs()
    assert list(zip(pairs.source, pairs.target)) == list(zip(plan.source[rows], plan.target[columns]))


def test_muse_combines_directions_after_filtering(aligned_vectors):
    x, y = (rows[:600] for rows in aligned_vectors)
    directions = "forward", "backward", "mutual", "union"
    results = (LexiconMatcher(CPU, direction, max_size=200)(x, y).pairs for direction in directions)
    forward, backward, mutual, union = (sorted(zip(pairs.source, pairs.target)) for pairs in results)
    assert 0 < len(mutual) < 200
    assert mutual == sorted(set(forward) & set(backward))
    assert union == sorted(set(forward) | set(backward))


@pytest.mark.parametrize("spherical", [False, True])
def test_k_means_matches_naive_lloyd_iterations(backend, rng, spherical):
    rows = rng.normal(size=(300, 5)).astype(np.float32)
    initial = normalize_rows(rows[:6]) if spherical else rows[:6]
    expected = initial
    for _ in range(3):
        labels = np.linalg.norm(rows[:, None] - expected, axis=2).argmin(axis=1)
        means = np.array([rows[labels == label].mean(axis=0) for label in range(6)])
        expected = normalize_rows(means) if spherical else means
    np.testing.assert_allclose(
        fit_centres(backend, backend.to_device(rows), initial, 3, spherical), expected, atol=1e-5
    )


def test_k_means_keeps_centre_of_empty_cluster(backend):
    rows, centres = np.float32([[0, 1], [0, 3]]), np.float32([[0, 0], [50, 50]])
    assert fit_centres(backend, backend.to_device(rows), centres, 2).tolist() == [[0, 2], [50, 50]]


def test_muse_selects_frequent_pairs_by_descending_margin(aligned_vectors):
    x, y = aligned_vectors
    scores = np.sort(dense.compute_csls(x, y), axis=1)
    best = dense.compute_csls(x, y).argmax(axis=1)
    expected = [i for i in np.argsort(scores[:, -2] - scores[:, -1]) if i < 900 and best[i] < 900][:50]
    assert LexiconMatcher(CPU, max_rank=900, max_size=50)(x, y).pairs.source.tolist() == expected


def compute_dense_scores(x, y, retrieval):
    similarities = (x @ y.T).astype(np.float64)
    if retrieval.rule == "invnn":
        return similarities / 4 - np.argsort(np.argsort(-similarities, axis=0), axis=0)
    if retrieval.rule == "invsoftmax":
        return similarities - logsumexp(retrieval.beta * similarities, axis=0) / retrieval.beta
    return dense.compute_csls(x, y, retrieval.k if retrieval.rule == "csls" else 0)


RULES = [*map(Retrieval, ["csls", "nn", "invnn", "invsoftmax"]), Retrieval(k=3), Retrieval("invsoftmax", beta=30)]


@pytest.mark.parametrize("retrieval", RULES, ids=str)
@pytest.mark.parametrize(("min_source_count", "sources_per_cell"), [(0, 100), (0, 2), (10**6, 100)])
def test_pruned_retrieval_is_exact(
    backend, aligned_vectors, retrieval, min_source_count, sources_per_cell, monkeypatch
):
    monkeypatch.setattr(offset_bounds, "MIN_SOURCES_FOR_TIGHT_BOUNDS", min_source_count)
    monkeypatch.setattr(coarse_quantizer, "ROWS_PER_CELL", 10)
    monkeypatch.setattr(offset_bounds, "SOURCES_PER_CELL", sources_per_cell)
    monkeypatch.setattr(hubness, "CANDIDATE_BATCH_ELEMENTS", 3000)
    x, y = aligned_vectors
    sources = backend.to_device(x)
    actual = retrieval.ranker(backend, sources, backend.to_device(y)).top_k(sources[:200], 5).indices
    assert np.mean(actual == np.argsort(-compute_dense_scores(x, y, retrieval)[:200], axis=1)[:, :5]) > 0.995


def test_csls_is_exact_when_k_exceeds_sources_per_cell(aligned_vectors):
    x, y = aligned_vectors
    k = offset_bounds.SOURCES_PER_CELL + 1
    assert k < len(x)
    actual = hubness.Csls(CPU, x, y, k).top_k(x[:50], 1).indices[:, 0]
    assert actual.tolist() == dense.compute_csls(x, y, k)[:50].argmax(axis=1).tolist()


def test_tight_bounds_limit_exact_offset_count_under_near_ties(rng, monkeypatch):
    monkeypatch.setattr(offset_bounds, "MIN_SOURCES_FOR_TIGHT_BOUNDS", 0)
    monkeypatch.setattr(offset_bounds, "SOURCES_PER_CELL", 10)
    monkeypatch.setattr(coarse_quantizer, "ROWS_PER_CELL", 100)
    latent = rng.normal(size=(40, 32))[rng.integers(40, size=10_000)] + 0.5 * rng.normal(size=(10_000, 32))
    x, y = (normalize_rows(CPU.to_device(latent + 0.1 * rng.normal(size=latent.shape))) for _ in range(2))
    csls = hubness.Csls(CPU, x, y)
    csls.top_k(x[:200], 2)
    assert 200 < np.count_nonzero(csls._levels == offset_bounds.EXACT) < 4 * 200


def test_scores_minus_query_offsets_equal_full_csls(backend, aligned_vectors, monkeypatch):
    monkeypatch.setattr(hubness, "CANDIDATE_BATCH_ELEMENTS", 3000)
    x, y = aligned_vectors
    actual, query_offsets = hubness.Csls(backend, backend.to_device(x), backend.to_device(y)).search_with_query_offsets(
        backend.to_device(x[:200]), 3
    )
    similarities = x @ y.T
    x_means, y_means = (np.sort(matrix)[:, -10:].mean(axis=1) for matrix in (similarities, similarities.T))
    expected = -np.sort(x_means[:, None] + y_means - 2 * similarities)[:200, :3]
    np.testing.assert_allclose(2 * (actual.scores - query_offsets[:, None]), expected, atol=1e-5)


def test_gold_ranks_are_exact_with_early_stopping(aligned_vectors, rng, monkeypatch):
    monkeypatch.setattr(offset_bounds, "SOURCES_PER_CELL", 100)
    x, y = aligned_vectors
    scores, positions = dense.compute_csls(x, y)[:300], rng.integers(15, size=(2, 300))
    gold = Pairs(np.tile(np.arange(300), 2), np.argsort(-scores)[np.arange(300), positions].ravel())
    has_no_ties = np.diff(np.sort(-scores)[:, :12]).min(axis=1) > 1e-6
    expected = positions.min(axis=0) + 1
    ranks = compute_gold_ranks(Retrieval().ranker(CPU, x, y), x, gold)[1]
    assert has_no_ties.mean() > 0.9
    assert ranks[has_no_ties].tolist() == np.where(expected > 10, 0, expected)[has_no_ties].tolist()


def test_scores_are_computed_from_gold_ranks():
    assert Scores.of(np.array([1, 2, 10, 0]), source_words=5) == Scores(0.8, 0.25, 0.5, 0.75, 0.4, 0.2, 4, 5)


def test_duplicate_targets_share_one_exact_offset(rng, monkeypatch):
    x, y = normalize_rows(rng.normal(size=(2000, 20)).astype(np.float32)).reshape(2, 1000, 20)
    x[500:] = y[500:] = y[499]
    csls, computed = Csls(get_backend("cpu"), x, y), []
    monkeypatch.setattr(csls, "_compute_terms", lambda t, s: computed.append(len(t)) or Csls._compute_terms(csls, t, s))
    scores = x @ y.T - np.sort(y @ x.T)[:, -10:].mean(axis=1) / 2
    np.testing.assert_allclose(csls.top_k(x, 3).scores, -np.sort(-scores)[:, :3], atol=1e-5)
    assert 0 < sum(computed) <= 500


def test_soft_matching_matches_dense_softmax(backend, rng):
    x, y = normalize_rows(rng.normal(size=(70, 8))), normalize_rows(rng.normal(size=(90, 8)))
    pairs = SoftMatcher(backend, 4)(backend.to_device(x), backend.to_device(y), 5.0).pairs
    actual = np.zeros((70, 90))
    np.add.at(actual, (pairs.source, pairs.target), pairs.weights)

    def compute_weights(scores):
        weights = np.exp(5 * (scores - np.sort(scores, axis=0)[-4:].mean(axis=0) / 2))
        weights *= scores >= np.sort(scores, axis=1)[:, -4, None]
        return weights / weights.sum(axis=1, keepdims=True)

    np.testing.assert_allclose(actual, compute_weights(x @ y.T) + compute_weights(y @ x.T).T, atol=1e-5)


@pytest.mark.parametrize(("angle", "max_stale_fraction"), [(0, 0), (0.02, 0.1), (3, 1)])
def test_candidate_cache_is_exact_after_refreshing_stale_queries(aligned_vectors, rng, angle, max_stale_fraction):
    x, y = aligned_vectors
    zeros, offsets = np.zeros(len(y), np.float32), rng.uniform(0, 0.1, len(y)).astype(np.float32)
    moved = CPU.project_rows(x, make_rotation(x.shape[1], rng, angle))
    before, after = (
        SearchOperands(SearchSide.from_rows(CPU, rows, y, None), SearchSide.from_rows(CPU, y, rows, None))
        for rows in (x, moved)
    )
    known, ranks = None, rng.integers(20, size=len(x))
    for search_offsets in (zeros, offsets):  # the second cache reuses the similarities of the first
        cache = CandidateCache(CPU, before, search_offsets, CPU.top_k(x, y, 60, search_offsets), 6)
        stale = cache.rescore_queries(after, search_offsets, ranks, known)
        assert len(stale) <= max_stale_fraction * len(x)
        cache.refresh_queries(after, search_offsets, stale)
        expected = -np.sort(search_offsets - moved @ y.T)[np.arange(len(x)), ranks]
        assert np.mean(abs(cache.current.scores[np.arange(len(x)), ranks] - expected) < 1e-5) > 0.999
        known = cache


def test_audit_rebuilds_caches_that_wrongly_appear_valid(aligned_vectors, rng):
    x, y = aligned_vectors
    search, shuffled = CachedRankSearch(CPU, 10, caution=1e-9, tolerance=0.004), rng.permutation(x)
    for _ in range(6):
        search.compute_top_similarities(x, y, 1.0)
    assert search._caches
    actual = search.compute_top_similarities(shuffled, y, 1.0)[0]
    np.testing.assert_allclose(actual, -np.sort(-shuffled @ y.T)[:, :10], atol=1e-5)


@pytest.mark.parametrize("dimension_count", [5, 32, 77])
def test_rescored_lists_match_float32_scores_and_keep_duplicates_in_index_order(rng, dimension_count):
    x, y = (normalize_rows(rng.normal(size=(n, dimension_count))).astype(np.float32) for n in (70, 50))
    y, zeros = np.r_[y, y], np.zeros(100, np.float32)
    operands = SearchOperands(SearchSide.from_rows(CPU, x, y, None), SearchSide.from_rows(CPU, y, x, None))
    cache = CandidateCache(CPU, operands, zeros, CPU.top_k(-x, y, 100), 4)  # in the reverse of the right order
    cache.rescore_queries(operands, zeros, 99)
    np.testing.assert_allclose(cache.current.scores, -np.sort(-x @ y.T), atol=5e-5)
    np.testing.assert_allclose(np.take_along_axis(x @ y.T, cache.current.indices, 1), cache.current.scores, atol=5e-5)
    np.testing.assert_equal(cache.current.indices[:, 1::2], cache.current.indices[:, ::2] + 50)


def test_fixed_point_is_recorded_without_being_computed_again():
    a, b, _ = make_rotated_spaces(angle=0.1)
    problem, results, call_counts = Problem(Space(a, CPU), Space(b, CPU)), [], []
    for level in (None, 1.0):
        context = Context.of(0)
        matcher = Mock(side_effect=NeighbourMatcher(CPU, context.rng, caution=np.inf))
        stage = Stage("", 300, matcher, schedule=Schedule(patience=20), deterministic_level=level)
        maps = run(problem, stage, Maps(), context).maps
        results.append((maps.source, [record.objective for record in context.history]))
        call_counts.append(matcher.call_count)
    np.testing.assert_equal(*results)
    assert call_counts[1] < call_counts[0] - 10
