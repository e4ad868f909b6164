"""The propositions of the Iterative Hungarian paper, and the methods that it defines."""

from itertools import permutations

import numpy as np
import pytest

import isogloss
from isogloss.maps import compute_polar_factor, nuclear_norm
from tests.spaces import make_rotated_spaces, make_rotation, normalize_rows


def compute_loss(x, y, matrix):
    return np.square(x @ matrix - y).sum()


def test_proposition_1_procrustes_loss_is_determined_by_nuclear_norm(rng):
    x, y = rng.normal(size=(2, 5, 3))
    for order in map(list, permutations(range(5))):
        min_loss = compute_loss(x, y[order], compute_polar_factor(x.T @ y[order]))
        assert min_loss == pytest.approx(np.square(x).sum() + np.square(y).sum() - 2 * nuclear_norm(x.T @ y[order]))
        assert min_loss <= compute_loss(x, y[order], make_rotation(3, rng))


def test_proposition_2_assignment_minimizes_loss_under_fixed_map(rng):
    x, y, matrix = *rng.normal(size=(2, 6, 3)), make_rotation(3, rng)
    best = min(permutations(range(6)), key=lambda order: compute_loss(x, y[list(order)], matrix))
    assert isogloss.assign(x @ matrix, y).columns.tolist() == list(best)


def test_appendix_a_optimum_maps_both_rows_45_degrees_from_their_targets():
    x, y = np.eye(2), np.array([[1.0, 0], [-1, 0]])
    y = y[isogloss.assign(x, y).columns]
    matrix = compute_polar_factor(x.T @ y)
    assert compute_loss(x, y, matrix) == pytest.approx(4 - 2 * np.sqrt(2))
    assert np.vecdot(x @ matrix, y) == pytest.approx([np.cos(np.pi / 4)] * 2)
    assert compute_loss(x, y, np.eye(2)) == pytest.approx(2)


@pytest.mark.parametrize("method", ["cih", "ih"])
def test_nuclear_norm_is_nondecreasing_and_converges(method):
    history = isogloss.align(*make_rotated_spaces(noise=1, angle=1.5)[:2], method=method).history
    norms = [record.objective for record in history if record.stage == "assignment"]
    assert len(norms) > 2
    assert np.diff(norms).min() > -1e-3
    assert norms[-1] - norms[-2] < 1e-4 * norms[-1]


def test_saved_map_attains_objective_of_rotated_branch():
    a, b, gold = make_rotated_spaces()
    isogloss.align(a, b, method="ih", settings={"max_iterations": 1}).save("ih.iso")
    loaded = isogloss.load_alignment("ih.iso", {"a": a, "b": b})
    pairs = loaded.links["b"].matching
    assert loaded.history[0].branch == "XV,YV"
    trace = np.sum(loaded.map(a.matrix, "a")[pairs.source] * loaded.map(b.matrix, "b")[pairs.target])
    assert trace == pytest.approx(loaded.history[0].objective, rel=1e-4)
    assert isogloss.align(a, b, method="cih").evaluate(gold).p_at_1 < 0.2


def test_sih_pins_first_translation_even_if_incorrect():
    a, b, gold = make_rotated_spaces()
    alignment = isogloss.align(a, b, method="sih", dictionary=[("a0", "b77"), *gold[:30]])
    pairs = alignment.links["b"].matching
    matched = {a.words[i]: b.words[j] for i, j in zip(pairs.source, pairs.target)}
    assert (matched["a0"], matched["a1"], matched["a200"]) == ("b77", "b1", "b200")


def test_unpinned_sih_overrides_incorrect_dictionary_pair():
    a, b, gold = make_rotated_spaces()
    alignment = isogloss.align(a, b, method="sih", dictionary=[("a0", "b77"), *gold[1:30]], settings={"pinned": False})
    pairs = alignment.links["b"].matching
    assert b.words[pairs.target[pairs.source == a.words.index("a0")][0]] == "b0"


def test_start_option_accepts_npy_and_text_matrices(run_cli, vector_files):
    a, b, gold = vector_files
    order = [b.words.index(word.replace("a", "b")) for word in a.words]
    np.save("w.npy", matrix := compute_polar_factor(normalize_rows(a.matrix).T @ normalize_rows(b.matrix[order])))
    np.savetxt("w.txt", matrix)
    for start in ("w.npy", "w.txt"):
        assert run_cli("align a.vec b.vec -o out.iso --method hungarian --start", start).status == 0
        assert isogloss.load_alignment("out.iso").evaluate(gold).p_at_1 > 0.95
