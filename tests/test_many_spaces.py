"""Three or more spaces, kept spaces, added spaces and shift."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss import Vectors
from isogloss.solve.joint import build_ring_edges
from tests.spaces import make_gold_pairs, make_latent_vectors, make_noisy_rotation, make_rotation, normalize_rows


@pytest.fixture
def spaces(rng):
    rows = make_latent_vectors(400, 16, rng)
    return [
        make_noisy_rotation(rows, name, rng, dimensions=dimension_count)
        for name, dimension_count in zip("abcd", (16, 16, 20, 16))
    ]


def measure_precision(alignment, source, target):
    return alignment.evaluate(make_gold_pairs(source, target, 400), source=source, target=target).p_at_1


@pytest.mark.parametrize("method", ["auto", "vecmap-supervised", "procrustes"])
def test_every_direction_translates_along_a_chain_of_dictionaries(spaces, method):
    chain = {(a, b): make_gold_pairs(a, b, 80) for a, b in ("cd", "ab", "cb")}
    alignment = isogloss.align(*spaces, dictionary=chain, method=method)
    assert {name: link.partner for name, link in alignment.links.items()} == {"b": "a", "c": "b", "d": "c"}
    assert min(measure_precision(alignment, *names) for names in permutations("abcd", 2)) > 0.95


@pytest.mark.parametrize("order", ["a.vec noise.vec", "noise.vec a.vec"])
def test_failed_space_does_not_affect_the_others(spaces, rng, run_cli, order):
    for space in (*spaces, make_noisy_rotation(make_latent_vectors(400, 16, rng), "noise", rng)):
        isogloss.save_vectors(space, f"{space.name}.vec")
    assert run_cli(f"align {order} b.vec d.vec -o all.iso --set restarts=0").status == 3
    alignment = isogloss.load_alignment("all.iso")
    assert {name: verdict.ok for name, verdict in alignment.verdicts.items()} == {"noise": False, "b": True, "d": True}
    assert measure_precision(alignment, "d", "b") > 0.95
    assert "failure" not in run_cli("translate all.iso b9 --from b --to d").err
    assert "failure" in run_cli("translate all.iso b9 --from b --to noise").err


def test_ring_edge_count_grows_linearly():
    assert [len(build_ring_edges(list(map(str, range(count))))) for count in (3, 6, 10, 20)] == [3, 15, 30, 60]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("kept", [0, 1])
def test_kept_space_is_bitwise_unchanged(spaces, count, kept):
    spaces[kept] = space = Vectors(spaces[kept].words, 7 * spaces[kept].matrix + 1, spaces[kept].name)
    alignment, other = isogloss.align(*spaces[:count], keep=space.name), spaces[1 - kept]
    assert alignment.map(space.matrix, space.name).tobytes() == space.matrix.tobytes()
    assert measure_precision(alignment, other.name, space.name) > 0.9
    partners = space.matrix[[space.words.index(space.name + word[1:]) for word in other.words]]
    assert np.vecdot(normalize_rows(alignment.map(other.matrix, other.name)), normalize_rows(partners)).mean() > 0.9


def test_keeping_a_real_space_costs_little_accuracy(sample, sample_alignment):
    kept = isogloss.align(*sample[:2], keep=sample[1].name)
    assert kept.evaluate(sample[2]).p_at_1 > sample_alignment.evaluate(sample[2]).p_at_1 - 0.04


def test_apply_reproduces_the_file_of_a_kept_space(vector_files, run_cli):
    run_cli("align a.vec b.vec -o x.iso --keep b")
    run_cli("apply x.iso b.vec -o out.vec")
    assert Path("out.vec").read_bytes() == Path("b.vec").read_bytes()


def test_add_leaves_existing_maps_unchanged(spaces, run_cli):
    for space in spaces:
        isogloss.save_vectors(space, f"{space.name}.vec")
    Path("b-d.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in make_gold_pairs("b", "d", 50)))
    run_cli("align a.vec b.vec -o two.iso")
    assert run_cli("add two.iso c.vec d.vec -d b:d=b-d.tsv -o four.iso").status == 0
    two, four = map(isogloss.load_alignment, ("two.iso", "four.iso"))
    assert all(np.array_equal(two.map(s.matrix, s.name), four.map(s.matrix, s.name)) for s in spaces[:2])
    assert measure_precision(four, "c", "d") > 0.95
    assert "already has a space named b" in run_cli("add two.iso b.vec -o x.iso").err


def test_shift_finds_swapped_words_and_not_rare_ones(sample, rng, run_cli):
    before = sample[0].select(np.arange(4000))
    noise = np.linspace(0.2, 2.5, 4000)[:, None] * rng.normal(size=(4000, 300)) / np.sqrt(300)
    matrix, swapped = (
        (normalize_rows(before.matrix) + noise) @ make_rotation(300, rng),
        rng.choice(1500, (2, 10), replace=False),
    )
    matrix[swapped] = matrix[swapped[::-1]]
    isogloss.save_vectors(before, "before.bin")
    isogloss.save_vectors(Vectors(before.words, matrix), "after.bin")
    shifts = isogloss.shift(before, isogloss.load_vectors("after.bin"), top=25)
    assert {before.words[row] for row in swapped.ravel()} <= {shift.word for shift in shifts}
    assert run_cli("shift before.bin after.bin -n 1").out.splitlines()[1].split()[0] == shifts[0].word
    assert shifts[0].before
    assert shifts[0].after
    assert not set(shifts[0].before) & set(shifts[0].after)


@pytest.mark.parametrize("keep", [None, "b"])
def test_link_matching_indexes_input_rows_from_partner_to_space(spaces, keep):
    a, b = spaces[:2]
    a = Vectors(["zero", *a.words], np.r_[np.zeros((1, 16)), a.matrix], "a")  # offsets the usable rows by one
    (link,) = isogloss.align(a, b, dictionary=make_gold_pairs("a", "b", 150), keep=keep).links.values()
    partner, space = (b, a) if keep else (a, b)
    assert (link.partner, link.name) == (partner.name, space.name)
    pairs = zip(link.matching.source, link.matching.target)
    assert np.mean([partner.words[i][1:] == space.words[j][1:] for i, j in pairs]) > 0.95
