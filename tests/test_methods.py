"""Every method recovers a known rotation from the kind of initialization that it is designed for."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import isogloss
from isogloss import InputError, Vectors
from isogloss.core.pairs import NO_PAIRS
from isogloss.matching.neighbours import NeighbourMatcher
from isogloss.methods.base import starting_point
from isogloss.methods.catalogue import METHODS, REFINEMENTS
from tests.spaces import make_rotated_spaces, normalize_rows

SHORT_SCHEDULE = {"stochastic_interval": 5}
SMALL_GAN = {"n_epochs": 2, "epoch_size": 12_000, "dis_hid_dim": 64}
CASES = {  # method: (initialization, settings)
    "auto": ("nothing", {}),
    "blind": ("nothing", {}),
    "vecmap-unsupervised": ("nothing", SHORT_SCHEDULE),
    "vecmap-identical": ("shared strings", SHORT_SCHEDULE),
    "vecmap-semi-supervised": ("few pairs", SHORT_SCHEDULE),
    "vecmap-supervised": ("many pairs", {}),
    "procrustes": ("many pairs", {}),
    "hungarian": ("near identity", {}),
    "cih": ("near identity", {}),
    "ih": ("nothing", {}),
    "sih": ("few pairs", {}),
    "sinkhorn": ("near identity", {}),
    "muse": ("far from identity", SMALL_GAN),
    "muse-supervised": ("few pairs", {}),
    "icp": ("nothing", {"components": 6, "restarts": 40, "search_epochs": 15, "batch_size": 32}),
    "grave": ("nothing", {"steps": 60, "batch": 100, "epochs": 3, "convex_steps": 30}),
    "gromov": ("nothing", {"epsilon": 0.002}),
    "mini-vec2vec": ("nothing", {"runs": 10, "clusters": 8, "restarts": 200, "neighbours": 1, "iterations": 30}),
    "latent-variable": ("few pairs", {}),
    "emdot": ("start matrix", {}),
    "rcsls": ("many pairs", {}),
}


@dataclass(frozen=True)
class InitialMapOnly(isogloss.Method):
    """The baseline: it returns the initial map unchanged."""

    def solve(self, problem, context):
        problem, maps = starting_point(problem, ("unit",))
        return problem.solution(maps, NO_PAIRS)


@pytest.mark.parametrize("method", METHODS)
def test_method_recovers_rotation_that_initial_map_does_not(method):
    initialization, settings = CASES[method]
    angle = {"near identity": 0.9, "start matrix": 0.9, "far from identity": 1.2}.get(initialization)
    a, b, gold = make_rotated_spaces(angle=angle)
    if initialization == "shared strings":
        b = Vectors([word.replace("b", "a") if int(word[1:]) < 8 else word for word in b.words], b.matrix, "b")
    start = np.eye(16) if initialization == "start matrix" else None
    seed_pairs = {"few pairs": gold[:8], "shared strings": [(word, word) for word, _ in gold[:8]]}.get(initialization)
    baseline = isogloss.align(a, b, method=InitialMapOnly(), dictionary=seed_pairs, start=start)
    assert baseline.evaluate(gold[100:]).p_at_1 < 0.7
    dictionary = {"few pairs": gold[:8], "many pairs": gold[:99]}.get(initialization)
    alignment = isogloss.align(a, b, method=method, dictionary=dictionary, settings=settings, start=start)
    assert alignment.evaluate(gold[100:]).p_at_1 > 0.95
    assert alignment.verdict.ok


@pytest.mark.parametrize("method", ["vecmap-supervised", "rcsls"])
def test_supervised_method_fits_training_pairs_better_than_procrustes(sample, method):
    en, de = (side.select(np.arange(3000)) for side in sample[:2])
    pairs = [entry[:2] for entry in isogloss.align(en, de, dictionary=sample[2], method="procrustes").lexicon(1500)]
    settings = {"normalize": "unit,center,unit"} | {"rcsls": {"rate": 25}}.get(method, {})
    alignment = isogloss.align(en, de, dictionary=pairs, method=method, settings=settings, measure_accuracy=False)
    baseline = isogloss.align(en, de, dictionary=pairs, method="procrustes", measure_accuracy=False)
    assert alignment.evaluate(pairs).p_at_1 > baseline.evaluate(pairs).p_at_1 + 0.02


def test_emdot_initializes_adversarially_without_seeds():
    a, b, gold = make_rotated_spaces(angle=1.2)
    alignment = isogloss.align(a, b, method="emdot", settings=SMALL_GAN)
    assert alignment.history[0].stage == "adversarial"
    assert alignment.evaluate(gold).p_at_1 > 0.95


@pytest.mark.parametrize("method", ["auto", "vecmap-semi-supervised", "sih", "muse-supervised", "rcsls", "sinkhorn"])
def test_torch_backend_gives_same_similarities_as_cpu_backend(method, monkeypatch):
    # A torch device always searches in full, and one different pick changes the course of a stochastic run.
    monkeypatch.setattr("isogloss.methods.vecmap.NeighbourMatcher", partial(NeighbourMatcher, caution=np.inf))
    a, b, gold = make_rotated_spaces(noise=0.4)
    options = {"method": method, "dictionary": gold[:60], "settings": CASES[method][1]}
    alignments = [isogloss.align(a, b, device=device, **options) for device in ("cpu", "torch-cpu")]
    expected, actual = (
        normalize_rows(alignment.map(a.matrix, "a")) @ normalize_rows(alignment.map(b.matrix, "b")).T
        for alignment in alignments
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert alignments[1].evaluate(gold).p_at_1 > 0.8


@pytest.mark.parametrize(
    "method", ["auto", "vecmap-supervised", "procrustes", "cih", "rcsls", "latent-variable", "emdot"]
)
@pytest.mark.parametrize("reverse", [False, True])
def test_method_aligns_spaces_of_different_dimensions(method, reverse):
    a, b, gold = make_rotated_spaces()
    embedded = Vectors(b.words, b.matrix @ np.linalg.qr(np.random.default_rng(0).normal(size=(25, 16)))[0].T, "b")
    spaces = (embedded, a) if reverse else (a, embedded)
    alignment = isogloss.align(*spaces, method=method, dictionary={("a", "b"): gold[:100]})
    assert alignment.evaluate(gold[100:], source="a").p_at_1 > 0.95


@pytest.mark.parametrize("method", METHODS)
def test_method_accepts_fewer_words_than_cutoffs_and_dimensions(method):
    a, b, gold = make_rotated_spaces(words=50, dimensions=64)
    b = Vectors([*a.words[:5], *b.words[5:]], b.matrix, "b") if method == "vecmap-identical" else b
    settings = CASES[method][1] | {"muse": {"epoch_size": 320}, "icp": {"restarts": 2, "epochs": 3}}.get(method, {})
    uses_seeds = METHODS[method].method.uses_seeds
    alignment = isogloss.align(a, b, method=method, dictionary=gold[:40] if uses_seeds else None, settings=settings)
    assert np.linalg.matrix_rank(alignment.map(a.matrix, "a")) > 10  # the map has not collapsed
    assert not uses_seeds or alignment.evaluate(gold[:40]).p_at_1 > 0.25  # low, because of VecMap's dropout


@pytest.mark.parametrize("method", ["auto", "vecmap-supervised"])
def test_method_aligns_rank_deficient_vectors(method):
    a, b, gold = make_rotated_spaces()
    a, b = (Vectors(side.words, np.hstack([side.matrix, side.matrix, 0 * side.matrix]), side.name) for side in (a, b))
    assert isogloss.align(a, b, method=method, dictionary=gold[:100]).evaluate(gold[100:]).p_at_1 > 0.95


@pytest.mark.parametrize("method", ["auto", "vecmap-unsupervised", "cih"])
def test_alignment_is_independent_of_thread_count(sample, method):
    en, de = (side.select(np.arange(2500)) for side in sample[:2])
    settings = {} if method == "auto" else {"max_iterations": 2}
    mapped = []
    for thread_count in (1, 3):
        with threadpool_limits(thread_count):
            mapped.append(isogloss.align(en, de, method=method, settings=settings, seed=4).map(en.matrix, "en"))
    assert np.array_equal(*mapped)


def test_vecmap_raises_keep_probability_after_interval_without_improvement():
    a, b, _ = make_rotated_spaces()
    history = isogloss.align(a, b, method="vecmap-unsupervised", settings={"stochastic_interval": 7}).history
    assert sorted({record.level for record in history}) == [0.1, 0.2, 0.4, 0.8, 1]
    best_objective, last_improvement, keep_probability = -100, 0, 0.1
    for iteration, record in enumerate(history, 1):  # the published rule
        if iteration - last_improvement > 7:
            keep_probability, last_improvement = min(1, 2 * keep_probability), iteration
        assert record.level == keep_probability
        if record.objective - best_objective >= 1e-6:
            best_objective, last_improvement = record.objective, iteration
    assert len(history) - last_improvement == 7


@pytest.mark.parametrize("refine", REFINEMENTS)
def test_refinement_improves_inaccurate_map(refine):
    a, b, gold = make_rotated_spaces()
    initial = isogloss.align(a, b, method="procrustes", dictionary=gold[:9])
    refined = isogloss.align(a, b, start=initial, refine=refine, dictionary=gold[:9] if refine == "sih" else None)
    assert initial.evaluate(gold).p_at_1 < 0.8 < 0.95 < refined.evaluate(gold).p_at_1
    assert [record.stage for record in refined.history][-6:] == ["refinement"] * 6
    assert refined.settings["refine.words"] == 45_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "vecmap"}, "Unknown method 'vecmap'"),
        ({"refine": "muse"}, "Unknown refinement"),
        ({"settings": {"word": 5}}, "Did you mean 'words'"),
        ({"settings": {"words": "many"}}, "Cannot set words"),
        ({"method": "vecmap-identical", "settings": {"direction": "up"}}, "Choose from: forward, backward"),
        ({"method": "vecmap-identical", "settings": {"normalize": "unit,centre"}}, "Choose from: unit, center"),
        ({"settings": {"power": "nan"}}, "Cannot set power"),
        ({"settings": {"refine.words": 5}}, "needs --refine"),
        ({"method": "vecmap-unsupervised", "settings": {"stochastic_initial": 0}}, "Cannot set stochastic_initial"),
        ({"method": "vecmap-unsupervised", "dictionary": [("a1", "b1")]}, "would ignore a dictionary"),
        ({"method": "procrustes"}, "needs a dictionary"),
        ({"method": "sih"}, "needs a dictionary"),
        ({"method": "vecmap-identical"}, "share no strings"),
        ({"dictionary": [("x", "y")]}, "no usable pair"),
        ({"start": np.eye(3)}, r"shape \(16, 16\)"),
        ({"keep": "c"}, "Unknown space 'c'"),
        ({"seed": -1}, "seed"),
    ],
)
def test_invalid_option_raises_input_error_that_names_cause(options, message):
    with pytest.raises(InputError, match=message):
        isogloss.align(*make_rotated_spaces()[:2], **options)
