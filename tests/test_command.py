import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import isogloss
from benchmarks import dense
from isogloss import Retrieval
from isogloss.methods.catalogue import METHODS
from tests.spaces import make_latent_vectors, make_noisy_rotation, make_rotated_spaces, normalize_rows
from tests.test_neighbours import compute_dense_scores

ISOGLOSS = [sys.executable, "-m", "isogloss"]


def test_demo_aligns_the_sample(run_cli):
    outcome = run_cli("demo")
    assert outcome.status == 0
    assert all(text in outcome.out for text in ("It worked: probably", "hund", "model-labelled", "P@1", "That took"))


def test_help_loads_no_numerical_library():
    script = "import sys, isogloss.cli; print({'numpy', 'numba', 'torch', 'rich', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_align_ends_with_the_verdict_examples_and_a_command_that_works(vector_files, run_cli):
    outcome = run_cli("align a.vec b.vec -o a-b.iso")
    verdict, _, example, *_, advice = outcome.out.splitlines()
    assert verdict.startswith("a and b: It worked")
    assert example.split()[0][1:] == example.split()[2][1:]
    assert "objective" in outcome.err
    assert "\x1b" not in outcome.err
    assert run_cli(advice.removeprefix("Next: isogloss ")).status == 0


def test_failed_alignment_exits_3_is_saved_and_warns_at_every_use(vector_files, run_cli):
    rng = np.random.default_rng(1)
    isogloss.save_vectors(make_noisy_rotation(make_latent_vectors(400, 16, rng), "b", rng), "b.vec")
    outcome = run_cli("align a.vec b.vec -o x.iso --set restarts=0")
    assert outcome.status == 3
    assert all(text in outcome.out for text in ("failed", "--dictionary", "marked as failed"))
    for use in (
        "translate x.iso a1",
        "evaluate x.iso a-b.tsv",
        "lexicon x.iso -o l",
        "apply x.iso a.vec -o m",
        "report x.iso -o r",
    ):
        assert run_cli(use).err.count("judged a failure") == 1
    assert {entry["confidence"] for entry in json.loads(run_cli("translate x.iso a1 --json").out)} == {0}


@pytest.mark.parametrize("rule", ["csls", "nn", "invnn", "invsoftmax"])
def test_evaluate_counts_covered_words_and_all_words(saved_alignment, run_cli, rule):
    Path("test.tsv").write_text("a1\tb1\na2\tb3\na2\tb2\na3\tb3\nunknown\tb4\n")
    scores = json.loads(run_cli("evaluate a-b.iso test.tsv --json --retrieval", rule).out)
    assert [scores[key] for key in ("coverage", "p_at_1", "p_at_10", "mrr_at_10", "p_at_1_all_words")] == [
        0.75,
        1,
        1,
        1,
        0.75,
    ]


@pytest.fixture
def noisy_alignment(run_cli):
    """An alignment on which rules and options disagree, and its dense similarities from a to b."""
    a, b, gold = make_rotated_spaces(noise=1.0)
    isogloss.save_vectors(a, "a.vec"), isogloss.save_vectors(b, "b.vec")
    Path("a-b.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in gold))
    run_cli("align a.vec b.vec -o a-b.iso -d a-b.tsv --method procrustes")
    alignment = isogloss.load_alignment("a-b.iso")
    return a, b, *(normalize_rows(alignment.map(side.matrix, side.name)) for side in (a, b))


def test_evaluate_follows_each_rule_and_its_constants(noisy_alignment, run_cli):
    a, b, x, y = noisy_alignment
    expected = {}
    for options, rule in {
        "": Retrieval(),
        "--neighbourhood 1": Retrieval(k=1),
        "--retrieval nn": Retrieval("nn"),
        "--retrieval invnn": Retrieval("invnn"),
        "--retrieval invsoftmax": Retrieval("invsoftmax"),
        "--retrieval invsoftmax --beta 30": Retrieval("invsoftmax", beta=30),
    }.items():
        order = np.argsort(-compute_dense_scores(x, y, rule), axis=1)[:, :10]
        hits = np.array([[b.words[j][1:] == word[1:] for j in row] for word, row in zip(a.words, order)])
        expected[options] = (hits / np.arange(1, 11)).sum(axis=1).mean()
        found = json.loads(run_cli(f"evaluate a-b.iso a-b.tsv --json {options}").out)
        assert found["mrr_at_10"] == pytest.approx(expected[options], abs=1e-9)
    assert len(set(expected.values())) == len(expected)


def test_lexicon_options_select_the_expected_entries(noisy_alignment, run_cli):
    a, b, x, y = noisy_alignment

    def run_lexicon(options):
        assert run_cli(f"lexicon a-b.iso -o out.tsv {options}").status == 0
        return [(a.words.index(s), b.words.index(t)) for s, t in isogloss.load_dictionary("out.tsv")]

    forward, backward = dense.compute_csls(x, y).argmax(axis=1), dense.compute_csls(y, x).argmax(axis=1)
    best = list(enumerate(forward))
    assert run_lexicon("") == best
    assert run_lexicon("--words 50") == best[:50]
    assert run_lexicon("--mutual") == [(i, j) for i, j in best if backward[j] == i] != best
    assert run_lexicon("--one-to-one") == list(zip(*linear_sum_assignment(x @ y.T, maximize=True))) != best
    confidences = [entry.confidence for entry in isogloss.load_alignment("a-b.iso").lexicon()]
    least = round(np.median(confidences), 2)
    assert (
        run_lexicon(f"--min-confidence {least}") == [pair for pair, c in zip(best, confidences) if c >= least] != best
    )
    run_cli("lexicon a-b.iso -o back.tsv --from b")
    assert list(isogloss.load_dictionary("back.tsv")) == [(b.words[j], a.words[i]) for j, i in enumerate(backward)]


def test_apply_maps_by_the_named_direction(saved_alignment, run_cli):
    run_cli("apply a-b.iso b.vec -o out.bin")
    run_cli("apply a-b.iso b.vec --from a -o other.bin")
    for name, output in {"b": "out.bin", "a": "other.bin"}.items():
        assert np.array_equal(
            isogloss.load_vectors(output).matrix,
            isogloss.load_alignment("a-b.iso").map(saved_alignment[1].matrix, name),
        )


@pytest.mark.parametrize("method", METHODS)
def test_every_listed_setting_can_be_set_as_it_is_shown(run_cli, method):
    shown = dict(line.strip().split("=") for line in run_cli("methods", method).out.splitlines()[2:])
    assert METHODS[method].method.with_settings(shown) == METHODS[method].method
    assert method in run_cli("methods").out


def test_settings_are_recorded(vector_files, run_cli):
    run_cli(
        "align a.vec b.vec -o x.iso -d a-b.tsv --method vecmap-supervised --seed 3",
        "--set=normalize=unit",
        "--set=dim_reduction=5",
    )
    alignment = isogloss.load_alignment("x.iso")
    assert (alignment.settings["normalize"], alignment.dimensions, alignment.provenance.seed) == (["unit"], 5, 3)


def test_files_with_equal_stems_are_named_by_their_directories(vector_files, run_cli):
    for name, directory in {"a.vec": "old", "b.vec": "new"}.items():
        Path(directory).mkdir()
        Path(name).rename(f"{directory}/vectors.txt")
    run_cli("align old/vectors.txt new/vectors.txt -o x.iso")
    run_cli("align x=old/vectors.txt y=new/vectors.txt -o y.iso")
    assert [isogloss.load_alignment(name).names for name in ("x.iso", "y.iso")] == [["old", "new"], ["x", "y"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("align a.vec missing.vec -o x.iso", "missing.vec: there is no such file"),
        ("align a.vec b.vec -o x.iso -d missing.tsv", "missing.tsv: No such file"),
        ("align a.vec a-b.tsv -o x.iso", "a-b.tsv has no evident column of vectors"),
        ("align a.vec b.vec -o x.iso --method vecmap", "Unknown method"),
        ("align a.vec b.vec -o x.iso --set nothing=1", "Unknown setting 'nothing'"),
        ("align a.vec b.vec -o x.iso --set words", "KEY=VALUE"),
        ("align a.vec b.vec -o x.iso --device tpu", "Unknown device"),
        ("align a.vec b.vec -o x.iso -d a:c=a-b.tsv", "Unknown space 'c'"),
        ("align a.vec b.vec -o x.iso --start a-b.tsv", "neither an alignment nor a matrix"),
        ("align a.vec b.vec -o nowhere/x.iso", "no directory"),
        ("align a.vec b.vec -o b.vec", "would overwrite the input"),
        ("align a.vec b.vec -d a-b.tsv -o a-b.tsv", "would overwrite the input"),
        ("translate a-b.iso a1x", "no vector for 'a1x' among its 400 words. Close spellings: "),
        ("translate a-b.iso b100", "try --from b"),
        ("translate a-b.iso a1 --to c", "Unknown space 'c'"),
        ("evaluate a-b.iso a.vec", "no usable pair"),
        ("evaluate a-b.iso a-b.tsv --retrieval best", "Unknown retrieval rule"),
        ("lexicon a-b.iso -o b.vec", "would overwrite the input"),
        ("lexicon a-b.iso -o x --mutual --one-to-one", "not both"),
        ("apply a-b.iso a.vec -o a-b.iso", "would overwrite the input"),
        ("apply a-b.iso a.vec -o a.vec", "would overwrite the input"),
        ("report a-b.iso --dictionary a-b.tsv -o a-b.tsv", "would overwrite the input"),
        ("shift a.vec b.vec", "share 0 words"),
        ("align a.vec b.vec -o x.iso --set colour=1000", "Cannot set colour"),
        ("align a.vec b.vec -o x.iso -d a-b.tsv --method vecmap-supervised --set src_reweight=1e9", "broke down"),
        ("align a.vec b.vec -o x.iso -d a-b.tsv --method gromov --refine sih --start a-b.iso", "would ignore"),
        ("align a.vec b.vec -o x.csv", "must end in .iso"),
        ("align a.vec b.vec -o /proc/x.iso", "Cannot write /proc/x.iso"),
        ("apply a-b.iso a.vec -o out.xlsx", "must end in .vec"),
        ("apply a-b.iso a.vec -o out.annoy", "must end in .vec"),
        ("apply a-b.iso a.vec -o out.parquet.gz", "may be compressed"),
        ("lexicon a-b.iso -o out.pdf", "must end in .tsv"),
        ("report a-b.iso -o out.pdf", "must end in .html"),
    ],
)
def test_bad_input_exits_2_and_changes_no_file(saved_alignment, run_cli, tmp_path, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcome = run_cli(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_terminal_shows_a_progress_bar_and_sigint_preserves_the_old_output(saved_alignment, tmp_path):
    before, (reader_fd, terminal_fd) = {path: path.read_bytes() for path in tmp_path.iterdir()}, pty.openpty()
    endless = "align a.vec b.vec -o a-b.iso --method vecmap-unsupervised --set stochastic_interval=99999999"
    process = subprocess.Popen([*ISOGLOSS, *endless.split()], stderr=terminal_fd, env=os.environ | {"TERM": "xterm"})
    os.close(terminal_fd)
    shown = b""
    while b"self-learning" not in shown:
        shown += os.read(reader_fd, 4096)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    os.close(reader_fd)
    assert b"\x1b[" in shown
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
