"""The method `auto`, its parts, and the verdict on its results."""

from types import SimpleNamespace

import numpy as np
import pytest

import isogloss
from isogloss import Vectors
from isogloss.compute import get_backend
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.evaluation.validator import AlignmentValidator
from isogloss.maps import Maps, Reweighting, SecondMoments
from isogloss.matching.mutual import MutualMatcher
from isogloss.matching.stochastic import StochasticMatcher
from isogloss.normalize import apply_transform, fit_flattening, fit_normalization
from isogloss.solve.affine import fit_affine
from isogloss.solve.budget import SearchBudget
from isogloss.solve.context import Context
from isogloss.solve.contrastive import _PairLoss, _TrainableMap
from isogloss.solve.joint import fit_joint_maps
from isogloss.solve.loop import Schedule, Stage
from isogloss.solve.problem import Problem
from isogloss.solve.row_index import RowIndex, to_local_pairs, to_parent_pairs
from isogloss.solve.training_pairs import TrainingPairs
from isogloss.space import Space
from isogloss.starts.ica import Components
from isogloss.starts.ica_matching import match_axes
from isogloss.starts.spelling import find_orthographic_seeds
from tests.spaces import (
    make_gold_pairs,
    make_latent_vectors,
    make_noisy_rotation,
    make_rotated_spaces,
    make_rotation,
    normalize_rows,
)

CPU = get_backend("cpu")


def test_auto_beats_vecmap_with_the_same_small_dictionary(sample):
    en, de, gold = sample
    known, test_pairs = list(gold)[::2], [pair for pair in list(gold)[1::2] if pair[0] not in dict(list(gold)[::2])]
    auto_scores, vecmap_scores = (
        isogloss.align(en, de, dictionary=known, method=m).evaluate(test_pairs) for m in ("auto", "vecmap-supervised")
    )
    assert auto_scores.p_at_1 > max(0.7, vecmap_scores.p_at_1 + 0.1)


def test_blind_gives_the_same_map_with_and_without_words():
    a, b, _ = make_rotated_spaces(noise=0.2)
    b = Vectors([word.replace("b", "a") for word in b.words], b.matrix, "b")
    with_words, without = isogloss.align(a, b, method="blind"), isogloss.align(a.matrix, b.matrix, method="blind")
    assert np.array_equal(with_words.map(a.matrix, "a"), without.map(a.matrix, "source"))


def test_row_numbers_give_no_orthographic_seeds():
    a = make_rotated_spaces()[0]
    numbered = Vectors([str(row) for row in range(400)], a.matrix)
    assert len(find_orthographic_seeds(a, a, 400)) == 400
    assert not len(find_orthographic_seeds(numbered, numbered, 400))


def test_orthographic_seeds_match_romanized_words():
    pairs = find_orthographic_seeds(
        Vectors(["a", "radio", "cafe"], np.eye(3)), Vectors(["café", "радио", "a"], np.eye(3)), 3
    )
    assert sorted(zip(pairs.source, pairs.target)) == [(0, 2), (1, 1), (2, 0)]


def test_ica_axes_are_matched_under_anisotropic_scaling(rng):
    rows = make_latent_vectors(3000, 24, rng)
    sides = rows, rows * rng.uniform(0.7, 1.4, 24) @ make_rotation(24, rng)
    xs, ys = (
        [Components.from_rows(side.astype("f"), axes, rng).standardize_axes(0.05) for axes in (20, 24)]
        for side in sides
    )
    x, y = (np.hstack([components.activations for components in side]) for side in (xs, ys))
    matched = y[:, match_axes(xs, ys, rng).argmax(axis=1)]
    assert np.median(np.mean(x * matched, axis=0)) > 0.9


def test_auto_aligns_a_space_with_a_large_mean_offset():
    a, b, gold = make_rotated_spaces()
    assert isogloss.align(a, Vectors(b.words, b.matrix + 50, "b"), dictionary=gold[:50]).evaluate(gold).p_at_1 > 0.95


def test_holdout_accuracy_matches_test_accuracy():
    a, b, gold = make_rotated_spaces(words=2500, noise=0.6)
    alignment = isogloss.align(a, b, dictionary=gold[:1500])
    assert alignment.verdict.accuracy == pytest.approx(alignment.evaluate(gold[1500:]).p_at_1, abs=0.12)


@pytest.mark.parametrize(("words", "dimensions"), [(50, 8), (50, 100), (300, 30), (300, 300), (1000, 300), (1500, 20)])
def test_verdict_accepts_related_spaces_and_rejects_unrelated_ones(words, dimensions, rng):
    rows = make_latent_vectors(words, dimensions, rng)
    a, related, unrelated = (
        make_noisy_rotation(m, n, rng)
        for m, n in [(rows, "a"), (rows, "b"), (make_latent_vectors(words, dimensions, rng), "c")]
    )
    assert isogloss.align(a, related, settings={"restarts": 1}).verdict.ok
    assert not isogloss.align(a, unrelated, settings={"restarts": 1}).verdict.ok


def test_default_thresholds_reject_a_converged_wrong_map(sample):
    en, de = (side.select(np.arange(3000)) for side in sample[:2])
    settings = {"init": "random-cutoff", "stochastic_multiplier": 3, "max_iterations": 8}
    alignment = isogloss.align(en, de, method="vecmap-unsupervised", settings=settings)
    assert alignment.evaluate(sample[2]).p_at_1 < 0.05
    assert not alignment.verdict.ok


def test_structure_score_is_invariant_to_a_mean_offset(sample, rng):
    sides = [side.select(np.arange(2000)) for side in sample[:2]]
    alignment, validator = isogloss.align(*sides), AlignmentValidator(*(Space(side, CPU) for side in sides))
    mapped = [normalize_rows(alignment.map(side.matrix, side.name)) for side in sides]
    shifted = [Space(Vectors(sides[0].words, rows + 0.4 * rng.normal(size=300)), CPU) for rows in mapped]
    expected = validator(*(Space(Vectors(sides[0].words, rows), CPU) for rows in mapped)).score
    assert validator(*shifted).score == pytest.approx(expected, rel=0.1)


def test_verdict_rejects_a_random_dictionary(sample, rng):
    en, de, _ = sample
    random_pairs = list(zip(en.words[:2000], rng.permutation(de.words[:2000])))
    verdict = isogloss.align(en, de, dictionary=random_pairs, method="vecmap-supervised").verdict
    assert (verdict.ok, verdict.score < 0.5) == (False, True)


def test_advice_reports_missing_frequency_order(sample, rng):
    shuffled = sample[0].select(rng.permutation(10_000))
    verdict = isogloss.align(shuffled, sample[1], method="hungarian", settings={"words": 500}).verdict
    assert "The likely cause is that the rows are not in frequency order" in verdict.advice


def test_normalization_matches_naive_implementation(rng):
    rows = rng.normal(2, size=(700, 9)).astype(np.float32)
    expected = normalize_rows(rows) - normalize_rows(rows).mean(axis=0)
    expected = expected / np.linalg.norm(expected, axis=0)
    expected -= expected.mean(axis=1, keepdims=True)
    transform = fit_normalization(rows, ["unit", "center", "none", "unitdim", "centeremb"])
    np.testing.assert_allclose(apply_transform(transform, rows), expected, atol=1e-6)


def test_flattening_equalizes_the_largest_singular_values(sample):
    singular_values = np.linalg.svd(
        apply_transform(fit_flattening(sample[0].matrix, 10), sample[0].matrix), compute_uv=False
    )
    assert singular_values[0] < 1.1 * singular_values[10]


def test_reweighted_and_joint_maps_match_the_vecmap_formula(rng):
    x = rng.normal(size=(200, 6))
    y = x @ rng.normal(size=(6, 6)) + rng.normal(size=(200, 6))
    a, b = (vt.T / s @ vt for _, s, vt in (np.linalg.svd(rows, full_matrices=False) for rows in (x, y)))
    u, s, vt = np.linalg.svd((x @ a).T @ (y @ b))
    expected = (x @ a @ u * s**0.5 @ u.T @ np.linalg.inv(a) @ u) @ (
        y @ b @ vt.T * s**0.5 @ vt @ np.linalg.inv(b) @ vt.T
    ).T
    moments = SecondMoments(x.T @ x, x.T @ y, y.T @ y)
    maps = Reweighting().solve(moments)
    np.testing.assert_allclose(x @ maps.source @ (y @ maps.target).T, expected, atol=1e-8)
    joint = Maps(*fit_joint_maps({("x", "y"): moments}, dict(zip("xy", maps)), Reweighting()).values())
    assert np.corrcoef((x @ joint.source @ (y @ joint.target).T).ravel(), expected.ravel())[0, 1] > 1 - 1e-9


def test_contrastive_gradient_matches_finite_differences(rng):
    spaces = [Space(Vectors(["w"] * 60, rng.normal(size=(60, 5))), CPU) for _ in range(2)]
    pairs = Pairs(np.arange(0, 60, 2), np.arange(30), rng.random(30))
    x, y = (
        _TrainableMap(space, rng.normal(size=(5, 5)), 40, rows)
        for space, rows in zip(spaces, (pairs.source, pairs.target))
    )
    loss, start, perturbation = _PairLoss(x, y, pairs, 4), x.matrix, 0.01 * rng.normal(size=(5, 5))
    loss.accumulate_gradients()
    predicted = np.sum(x.compute_gradient() * perturbation)
    likelihoods = []
    for sign in (1, -1):
        x.matrix = start + sign * perturbation
        x.map_rows()
        likelihoods.append(loss.accumulate_gradients())
    assert likelihoods[0] - likelihoods[1] == pytest.approx(predicted, rel=0.02)


def test_empty_induced_dictionary_gives_a_failed_verdict():
    a, b, gold = make_rotated_spaces()
    alignment = isogloss.align(a, b, dictionary=gold[:1], method="muse-supervised", settings={"dico_threshold": 9})
    assert (len(alignment.links["b"].matching), alignment.verdict.ok) == (0, False)


def test_whitening_is_regularized_with_fewer_pairs_than_dimensions(caplog):
    a, b, gold = make_rotated_spaces(dimensions=40)
    assert isogloss.align(a, b, dictionary=gold[:30], method="vecmap-supervised").evaluate(gold[30:]).p_at_10 > 0.9
    assert "regularized" in caplog.text


def test_sufficient_dictionary_aligns_disjoint_first_rows_without_unsupervised_search(rng, monkeypatch):
    monkeypatch.setattr("isogloss.evaluation.structure_score.VALIDATION_VOCABULARY_SIZE", 300)
    monkeypatch.setattr("isogloss.methods.auto.SELF_LEARNING_VOCABULARY_SIZE", 300)
    monkeypatch.setattr("isogloss.methods.auto.iterate_unsupervised_seeds", lambda *_: pytest.fail("searched"))
    rows = rng.normal(size=(1000, 30))
    a, b = make_noisy_rotation(rows, "a", rng), make_noisy_rotation(rows, "b", rng).select(np.arange(1000)[::-1])
    alignment = isogloss.align(a, b, dictionary=make_gold_pairs("a", "b", 200))
    assert alignment.verdict.ok
    assert alignment.evaluate(make_gold_pairs("a", "b", 1000)).p_at_1 > 0.95


def test_large_collection_is_searched_in_full_only_once(rng, monkeypatch):
    searches, score_full_search = [], AlignmentValidator._score_full_search
    monkeypatch.setattr(
        AlignmentValidator, "_score_full_search", lambda *arguments: searches.append(1) or score_full_search(*arguments)
    )
    monkeypatch.setattr("isogloss.evaluation.structure_score.VALIDATION_VOCABULARY_SIZE", 500)
    monkeypatch.setattr("isogloss.methods.auto.MAX_FULL_VALIDATION_ROWS", 1000)
    monkeypatch.setattr("isogloss.methods.distribution_matching.STAGES", [(8, 100, 1, 0)])
    assert not isogloss.align(*rng.normal(size=(2, 2000, 8))).verdict.ok
    assert len(searches) == 1


@pytest.mark.parametrize(
    ("known_count", "score", "fit_weight", "training_weight"),
    [(40, 1.5, 1, 0.5), (80, 2.0, 1, 0), (80, 2.2, 2.5**0.5, 0.15), (200, 5, 2.5, 0.3)],
)
def test_induced_pair_weights_follow_the_documented_formulas(known_count, score, fit_weight, training_weight):
    known = Pairs(np.arange(known_count), np.arange(known_count))
    problem = SimpleNamespace(judge=SimpleNamespace(score=lambda pairs: score))
    training = TrainingPairs(known, NO_PAIRS).add_induced(Pairs.of([(0, 900), (900, 901)]), problem)
    assert training.merge_pairs().counts[known_count:] == pytest.approx([fit_weight])
    assert training.merge_contrastive_pairs(10).counts[known_count:].sum() == pytest.approx(training_weight)


@pytest.mark.parametrize("ridge", [0, 0.5])
def test_fit_affine_matches_the_weighted_normal_equations(rng, ridge):
    x, y = (rng.normal(3, size=(80, dimension_count)).astype(np.float32) for dimension_count in (6, 4))
    weights = rng.random(80).astype(np.float32)
    design = np.c_[x, np.ones(80)]
    mean_eigenvalue = weights @ np.square(x - np.average(x, axis=0, weights=weights)).mean(axis=1)
    penalty = np.diag([ridge * mean_eigenvalue] * 6 + [0])
    expected = design @ np.linalg.solve(design.T * weights @ design + penalty, design.T * weights @ y)
    np.testing.assert_allclose(apply_transform(fit_affine(CPU, x, y, weights, ridge), x), expected, atol=1e-4)


def test_row_index_round_trip_omits_unselected_rows():
    source, target = RowIndex(np.array([4, 0, 2, 3])).drop_rows(np.array([2])), RowIndex(np.array([1, 0]))
    local = to_local_pairs(Pairs(np.array([3, 2, 4, 9, 0]), np.array([0, 0, 1, 1, 5]), np.arange(5.0)), source, target)
    assert (local.source.tolist(), local.target.tolist(), local.weights.tolist()) == ([2, 0], [1, 0], [0, 2])
    parent = to_parent_pairs(local, source, target)
    assert (parent.source.tolist(), parent.target.tolist()) == ([3, 4], [0, 1])


def test_solution_names_the_preprocessing_of_each_side(rng):
    problem = Problem(*(Space(side, CPU) for side in make_rotated_spaces()[:2])).normalized(["unit", "center"])
    solution = problem.solution(Maps(make_rotation(16, rng)), NO_PAIRS)  # the target has no matrix
    assert solution.swap_sides().preprocessing == (problem.target.transform, problem.source.transform)


def test_search_budget_ends_a_failing_search(rng, caplog):
    a, b = (make_noisy_rotation(make_latent_vectors(300, 20, rng), name, rng) for name in "ab")

    def count_initializations(search_budget):
        caplog.clear()
        with caplog.at_level("INFO", "isogloss"):
            isogloss.align(a, b, method="blind", settings={"restarts": 1, "search_budget": search_budget})
        return caplog.text.count("Starting from"), "has used its budget" in caplog.text

    assert count_initializations(1) == (1, True)
    assert count_initializations(50) == (4, False)


def test_search_budget_limits_iterations_and_deducts_their_cost():
    problem = Problem(*(Space(side, CPU) for side in make_rotated_spaces()[:2]))
    stage, start = Stage("", 400, MutualMatcher(CPU), schedule=Schedule.rounds(10)), Pairs.of([(0, 0), (1, 1)])
    full_budget, context = SearchBudget(1.0), Context.of(0)
    full_budget.run_stage(problem, stage, start, context)
    assert len(context.history) == 10
    reduced_budget, context = SearchBudget(0.7 * (1 - full_budget.remaining_passes)), Context.of(0)
    reduced_budget.run_stage(problem, stage, start, context)
    assert 1 < len(context.history) < 10
    assert reduced_budget.remaining_passes >= 0


def test_stochastic_matcher_samples_geometric_csls_ranks(rng):
    x, y = (normalize_rows(rng.normal(size=(800, 12))).astype(np.float32) for _ in range(2))
    similarities = x @ y.T
    csls = similarities - np.sort(similarities, axis=0)[-10:].mean(axis=0) / 2
    targets = StochasticMatcher(CPU, rng, depth=100)(x, y, 0.25).pairs.target[:800]
    ranks = (csls > csls[np.arange(800), targets, None]).sum(axis=1)
    np.testing.assert_allclose(np.bincount(ranks)[:4] / 800, 0.25 * 0.75 ** np.arange(4), atol=0.045)
