"""Reported figures describe the saved maps, spaces are identified by content, and no input is ignored."""

import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss import InputError, Vectors
from isogloss.methods.catalogue import METHODS
from isogloss.pipeline import api
from isogloss.pipeline.inputs import deduplicate_names
from tests.spaces import (
    make_gold_pairs,
    make_latent_vectors,
    make_noisy_rotation,
    make_rotated_spaces,
    make_rotation,
    normalize_rows,
)
from tests.test_methods import CASES


def compute_top1_accuracy(alignment, x, y):
    a, b = (normalize_rows(alignment.map(rows, name)) for rows, name in zip((x, y), alignment.names))
    return np.mean((a @ b.T).argmax(axis=1) == np.arange(len(a)))


@pytest.mark.parametrize("method", [name for name, entry in METHODS.items() if entry.method.uses_seeds])
def test_reported_accuracy_matches_precision_on_unseen_words(method):
    a, b, gold = make_rotated_spaces(words=1000, noise=0.8)
    alignment = isogloss.align(a, b, method=method, dictionary=gold[::2], settings=CASES[method][1])
    assert alignment.verdict.accuracy == pytest.approx(alignment.evaluate(gold[1::2]).p_at_1, abs=0.17)


def test_holdout_rows_are_hidden_until_accuracy_is_measured():
    problem_sizes = []

    @dataclass(frozen=True)
    class RecordingMethod(isogloss.Method):
        def solve(self, problem, context):
            problem_sizes.append((len(problem.source), len(problem.target), len(problem.dictionary)))
            return METHODS["procrustes"].method.solve(problem, context)

    a, b, gold = make_rotated_spaces()
    isogloss.align(a, b, method=RecordingMethod(), dictionary=gold[:300])
    assert problem_sizes == [(350, 350, 250), (400, 400, 300)]


def test_holdout_pairs_do_not_leak_through_spelling(rng):
    rows = make_latent_vectors(2400, 150, rng)
    x, y = rows, (rows + 2.1 * rows.std() * rng.normal(size=rows.shape)) @ make_rotation(150, rng)
    words = [f"w{i}" for i in range(1200)]
    alignment = isogloss.align(
        Vectors(words, x[:1200], "a"), Vectors(words, y[:1200], "b"), paired=True, settings={"restarts": 0}
    )
    assert 0.2 < (unseen_accuracy := compute_top1_accuracy(alignment, x[1200:], y[1200:])) < 0.8
    # Held-out rows also compete with fitted rows, which lowers their precision.
    assert unseen_accuracy / 3 < alignment.verdict.accuracy < unseen_accuracy + 0.1


@pytest.mark.parametrize("count", [2, 3])
def test_verdict_validates_the_saved_maps(monkeypatch, rng, count):
    def merge_with_wrong_map(*arguments, merge=api.merge_into_shared_space):
        return merge(*arguments) | {"b": ()}

    monkeypatch.setattr(api, "merge_into_shared_space", merge_with_wrong_map)
    rows = make_latent_vectors(400, 16, rng)
    spaces = [make_noisy_rotation(rows, name, rng) for name in "abc"[:count]]
    verdict = isogloss.align(*spaces, dictionary={("a", "b"): make_gold_pairs("a", "b", 400)}).verdicts["b"]
    assert (verdict.ok, verdict.accuracy < 0.1) == (False, True)


@pytest.mark.parametrize("is_correct", [True, False])
def test_map_between_unordered_rows_is_validated_among_all_rows(rng, monkeypatch, is_correct):
    monkeypatch.setattr("isogloss.evaluation.structure_score.VALIDATION_VOCABULARY_SIZE", 500)
    x, rotation = make_latent_vectors(30_000, 16, rng), make_rotation(16, rng)
    start = rotation if is_correct else make_rotation(16, rng)
    y = rng.permutation(x) @ rotation
    assert isogloss.align(x, y, start=start, method="hungarian", settings={"words": 3000}).verdict.ok == is_correct


@pytest.mark.parametrize("kept", ["source", "target"])
def test_linear_relation_is_recovered_exactly(rng, kept):
    x = rng.normal(size=(3000, 24))
    y = x @ make_rotation(24, rng) * np.geomspace(1, 0.005, 24) + 0.5
    alignment = isogloss.align(x[:1500], y[:1500], paired=True, keep=kept)
    np.testing.assert_allclose(alignment.map(x[1500:], "source"), alignment.map(y[1500:], "target"), atol=5e-3)


def test_added_maps_into_a_kept_space_are_affine(rng):
    rows = make_latent_vectors(400, 16, rng)
    a, b, c = (make_noisy_rotation(rows, name, rng, noise=0.5) for name in "abc")
    alignment = isogloss.add(isogloss.align(a, b, keep="a"), c, method="blind", settings={"restarts": 0}, seed=7)
    for side in (b, c):
        groups = side.matrix.reshape(40, 10, 16)
        np.testing.assert_allclose(
            alignment.map(groups.mean(1), side.name), alignment.map(groups, side.name).mean(1), atol=1e-4
        )
    alignment.save("x.iso")
    added = isogloss.load_alignment("x.iso").links["c"].added
    assert (added.method, added.seed, added.settings["spelling"]) == ("blind", 7, False)


def test_map_infers_the_space_or_raises():
    a, b, gold = make_rotated_spaces()
    alignment = isogloss.align(a, b, dictionary=gold, method="procrustes", keep="a")
    with pytest.raises(InputError, match="is a or b"):
        alignment.map(b.matrix)
    assert np.array_equal(alignment.map(b), alignment.map(b.matrix, "b"))
    assert not np.shares_memory(alignment.map(a.matrix, "a"), a.matrix)
    unequal_dimensions = isogloss.align(a.matrix, np.c_[a.matrix, a.matrix], paired=True, method="procrustes")
    assert np.array_equal(unequal_dimensions.map(a.matrix), unequal_dimensions.map(a.matrix, "source"))


def test_apply_infers_the_space_from_path_or_content_and_not_from_name(saved_alignment, run_cli):
    Path("other").mkdir()
    shutil.copy("b.vec", "other/a.vec")
    assert "as b," in run_cli("apply a-b.iso b.vec -o out.vec").err
    assert "as b," in run_cli("apply a-b.iso other/a.vec -o out.vec").err
    isogloss.save_vectors(saved_alignment[1].select(np.arange(50)), "other/a.vec")
    outcome = run_cli("apply a-b.iso other/a.vec -o out.vec")
    assert (outcome.status, "--from" in outcome.err) == (2, True)


def test_start_spaces_are_matched_by_content_before_name():
    a, b, gold = make_rotated_spaces()
    first = isogloss.align(a, b, dictionary=gold, method="procrustes")
    swapped = isogloss.align(b.renamed("a"), a.renamed("b"), start=first, method="hungarian")
    assert swapped.evaluate(gold, source="b").p_at_1 > 0.95
    with pytest.raises(InputError, match="Cannot infer the space"):
        isogloss.align(b.matrix, a.matrix, start=isogloss.align(a.matrix[9:], b.matrix[9:], method="ih"), method="cih")


@pytest.mark.parametrize("method", ["cih", "sinkhorn", "emdot"])
def test_dictionary_is_used_together_with_a_start(method):
    a, b, gold = make_rotated_spaces()
    assert isogloss.align(a, b, method=method, start=np.eye(16), dictionary=gold).evaluate(gold).p_at_1 > 0.95


def test_duplicate_space_names_are_made_unique():
    assert deduplicate_names(["a", "a", "a1", "a2"]) == ["a3", "a4", "a1", "a2"]
    a, b, gold = make_rotated_spaces()
    assert isogloss.align(a.renamed("vectors"), b, dictionary=gold, method="procrustes").names == ["vectors", "b"]


def test_files_of_unequal_length_are_not_paired_by_position(run_cli, rng):
    for name, rows in {"a": 60, "b": 50}.items():
        isogloss.save_vectors(
            Vectors([f"{name}{max(i, 1)}" for i in range(rows)], rng.normal(size=(rows, 4))), f"{name}.vec"
        )
    for option in ("", "--max-words 40"):
        assert "a has 60, b has 50" in run_cli(f"align a.vec b.vec --paired -o x.iso {option}").err


@pytest.mark.parametrize(
    "call",
    [
        lambda alignment, a: alignment.lexicon(-5),
        lambda alignment, a: alignment.translate("a1", k=1.5),
        lambda alignment, a: alignment.translate(["a1"]),
        lambda alignment, a: alignment.translator().translate("a1"),
        lambda alignment, a: alignment.evaluate([("a1", "b1")], retrieval=isogloss.Retrieval(k=-1)),
        lambda alignment, a: isogloss.shift(a, a, top=-5),
        lambda alignment, a: isogloss.shift(a, a, words=-5),
        lambda alignment, a: isogloss.shift(a.matrix, a.matrix),
        lambda alignment, a: isogloss.add(alignment),
        lambda alignment, a: isogloss.add(alignment, a.renamed("c"), dictionary={("a", "b"): [("a1", "b1")]}),
        lambda alignment, a: isogloss.align(a, a, dictionary={}),
        lambda alignment, a: Vectors("abc", np.eye(3)),
    ],
)
def test_invalid_arguments_raise_input_error(call):
    a, b, gold = make_rotated_spaces()
    with pytest.raises(InputError):
        call(isogloss.align(a, b, dictionary=gold[:50], method="procrustes"), a)


def test_concurrent_translation_matches_serial_translation(sample, sample_alignment):
    words, interval = sample[0].words[:600], sys.getswitchinterval()
    expected = [[entry.target for entry in answer] for answer in sample_alignment.translator().translate(words, 3)]
    clone = pickle.loads(pickle.dumps(sample_alignment))
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(lambda word: [entry.target for entry in clone.translate(word, 3)], words)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_align_prints_every_verdict_field_as_json(saved_alignment, run_cli):
    (reported,) = json.loads(run_cli("align a.vec b.vec -o new.iso --json").out)["verdicts"]
    verdict = isogloss.load_alignment("new.iso").verdict
    assert (reported["space"], reported["score"], reported["summary"]) == ("b", verdict.score, verdict.summary)
