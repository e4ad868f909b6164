"""`isogloss vecmap` accepts VecMap's flags and reproduces its output formats."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss.cli.vecmap import mapping
from isogloss.methods.vecmap import VecMap
from tests.spaces import normalize_rows

MAP_COMMAND = "vecmap map_embeddings a.vec b.vec a.out b.out"
NORMALIZE_COMMAND = [sys.executable, "-m", "isogloss", "vecmap", "normalize_embeddings"]


@pytest.mark.parametrize(
    "flags",
    [
        "--supervised a-b.tsv",
        "--semi a-b.tsv --stochastic_interval 2",
        "--unsupervised --stochastic_interval=2 --batch_size 500 --precision fp64",
        "--aaai2018 a-b.tsv",
        "--acl2017_seed a-b.tsv",
        "--emnlp2016 a-b.tsv",
        "-d a-b.tsv -u --normalize unit center",
        "-d a-b.tsv --whiten --src_reweight --dim_reduction 12",
    ],
)
def test_mapped_embeddings_translate_accurately(vector_files, run_cli, flags):
    assert run_cli(f"{MAP_COMMAND} {flags}")[:2] == (0, "")
    line = run_cli("vecmap eval_translation.py a.out b.out -d a-b.tsv --retrieval csls").out
    assert float(re.fullmatch(r"Coverage:100\.00%  Accuracy: ?(\d+\.\d\d)%\n", line)[1]) > 95


SUPERVISED = {"init": "dictionary", "self_learning": False}
ROTATION = {"normalize": ("unit", "center"), "mapping": "orthogonal"}
NO_DROPOUT = {"stochastic_initial": 1, "stochastic_interval": 1}
ACL2017 = ROTATION | NO_DROPOUT | {"self_learning": True, "direction": "forward", "csls": 0, "vocabulary_cutoff": 0}
WHITENED = SUPERVISED | {"mapping": "multistep", "whiten": True, "src_dewhiten": "src", "trg_dewhiten": "trg"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--unsupervised", vars(VecMap())),
        ("--acl2018", vars(VecMap())),
        ("--identical", vars(VecMap(init="identical", unsupervised_vocab=0))),
        ("--semi_supervised D", vars(VecMap(init="dictionary", unsupervised_vocab=0))),
        ("--supervised D", WHITENED | {"src_reweight": 0.5, "trg_reweight": 0.5}),
        ("--aaai2018 D", WHITENED | {"normalize": ("unit", "center"), "src_reweight": 0, "trg_reweight": 1}),
        ("--emnlp2016 D", SUPERVISED | ROTATION),
        ("--acl2017", ACL2017 | {"init": "numerals"}),
        ("--acl2017_seed D", ACL2017 | {"init": "dictionary"}),
        ("-u", SUPERVISED | {"mapping": "unconstrained", "normalize": ()}),
        ("--src_reweight --csls --dim_reduction 12", {"src_reweight": 1, "csls": 10, "dim_reduction": 12}),
    ],
)
def test_flags_select_published_settings(flags, expected):
    parser = ArgumentParser()
    mapping.add_mapping_arguments(parser)
    method, _ = mapping.build_method(parser.parse_args(f"a b c d {flags}".split()))
    assert {name: getattr(method, name) for name in expected} == expected


def test_supervised_preset_matches_vecmap_supervised_method(vector_files, run_cli):
    run_cli(f"{MAP_COMMAND} --supervised a-b.tsv")
    a, b, _ = vector_files
    expected = isogloss.align(a, b, dictionary="a-b.tsv", method="vecmap-supervised").map(a.matrix, "a")
    np.testing.assert_allclose(isogloss.load_vectors("a.out").matrix, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "flags", ["--normalize none -c --supervised a-b.tsv", "--supervised a-b.tsv --normalize none -c"]
)
def test_flag_overrides_preset_in_either_order(vector_files, run_cli, flags):
    run_cli(f"{MAP_COMMAND} {flags}")
    np.testing.assert_allclose(isogloss.load_vectors("b.out").matrix, vector_files[1].matrix, rtol=1e-5)


def test_verbose_output_and_log_have_vecmap_format(vector_files, run_cli):
    Path("seeds.txt").write_text(Path("a-b.tsv").read_text() + "A1\tb1\n")
    err = run_cli(f"{MAP_COMMAND} --acl2017_seed seeds.txt -v --log log.tsv --validation a-b.tsv").err
    assert err.startswith("WARNING: OOV dictionary entry (A1 - b1)\n\nITERATION 1 (")
    assert "\t- Drop probability:    0.0000%\n" in err
    assert "\t- Val. coverage:     100.0000%\n" in err
    assert re.match(r"1\t[\d.]+\t[\d.]+\t100\.000000\t100\.000000\t[\d.]+\n2\t", Path("log.tsv").read_text())
    run_cli(f"{MAP_COMMAND} --acl2017_seed seeds.txt --log log.tsv")
    assert re.match(r"1\t[\d.]+\t\t[\d.]+\n", Path("log.tsv").read_text())


def test_conflicting_arguments_are_rejected(vector_files, run_cli):
    outcome = run_cli(f"{MAP_COMMAND} -d a-b.tsv --src_dewhiten src")
    assert outcome == (255, "", "ERROR: De-whitening requires whitening first\n")
    outcome = run_cli(f"{MAP_COMMAND} --identical --unsupervised")
    assert outcome.status == 2
    assert "not allowed with argument --identical" in outcome.err
    original = Path("b.vec").read_bytes()
    assert run_cli("vecmap map_embeddings a.vec b.vec b.vec out --supervised a-b.tsv").status == 2
    assert Path("b.vec").read_bytes() == original
    assert "must be different files" in run_cli("vecmap map_embeddings a.vec b.vec out out --supervised a-b.tsv").err


def test_failed_alignment_is_written_with_exit_status_3(vector_files, run_cli):
    Path("wrong.txt").write_text("".join(f"a{i} b{7 * i % 400}\n" for i in range(1, 300)))
    assert run_cli(f"{MAP_COMMAND} --supervised wrong.txt").status == 3
    assert len(isogloss.load_vectors("a.out")) == 400


def test_normalize_embeddings_reads_stdin_and_writes_stdout():
    arguments = [*NORMALIZE_COMMAND, "unit", "center", "--encoding=latin-1"]
    process = subprocess.run(arguments, input=b"2 2\n\xe9 3 4\nb 0 2\n", capture_output=True, check=True)
    assert process.stdout == b"2 2\n\xe9 0.3 -0.1\nb -0.3 0.1\n"


def test_outputs_to_one_terminal_are_written_in_order(vector_files, run_cli):
    run_cli(f"{MAP_COMMAND} --supervised a-b.tsv")
    expected = Path("a.out").read_bytes() + Path("b.out").read_bytes()
    tty = pytest.importorskip("tty")
    master_fd, slave_fd = os.openpty()
    tty.setraw(slave_fd)
    with os.fdopen(master_fd, "rb") as terminal, ThreadPoolExecutor() as pool, os.fdopen(slave_fd, "wb"):
        output = pool.submit(terminal.read, len(expected))
        device = os.ttyname(slave_fd)
        run_cli(f"vecmap map_embeddings a.vec b.vec {device} {device} --supervised a-b.tsv")
        assert output.result(timeout=10) == expected


def test_eval_similarity_prints_each_file_and_group_means(vector_files, run_cli):
    a = vector_files[0]
    cosines = normalize_rows(a.matrix)[:20] @ normalize_rows(a.matrix)[20]
    lines = [f"{word.upper()}\t{a.words[20]}\t{10 * cosine}\n" for word, cosine in zip(a.words, cosines)]
    Path("linear.txt").write_text("".join(lines) + "x\ty\t1\n" * 5)
    Path("cubic.txt").write_text("".join(f"{word}\t{a.words[20]}\t{c**3}\n" for word, c in zip(a.words, cosines)))
    pearson = np.corrcoef(cosines, cosines**3)[0, 1]  # below 1, whereas Spearman's correlation is exactly 1
    assert run_cli("vecmap eval_similarity a.vec -l -i linear.txt cubic.txt --sim linear").out.splitlines() == [
        "Coverage: 80.00%  Pearson:100.00%  Spearman:100.00% | linear",
        f"Coverage:100.00%  Pearson:{pearson:7.2%}  Spearman:100.00% | cubic",
        "-" * 80,
        "Coverage: 80.00%  Pearson:100.00%  Spearman:100.00% | sim.",
        f"Coverage: 90.00%  Pearson:{(1 + pearson) / 2:7.2%}  Spearman:100.00% | all",
    ]
    scores = isogloss.word_similarity("linear.txt", a, lowercase=True, backoff=0.5)
    assert scores.coverage == 1
    assert scores.pearson == pytest.approx(np.corrcoef([*cosines, *[0.5] * 5], [*10 * cosines, *[1] * 5])[0, 1], 1e-4)


def test_word_analogy_matches_brute_force_search_without_operands(rng):
    rows = normalize_rows(rng.normal(size=(30, 20)))
    operands = np.array([rng.choice(30, 3, replace=False) for _ in range(50)])
    scores = (rows[operands[:, 1]] - rows[operands[:, 0]] + rows[operands[:, 2]]) @ rows.T
    np.put_along_axis(scores, operands, -np.inf, axis=1)
    questions = np.c_[operands, scores.argmax(axis=1)]
    Path("q.txt").write_text(": all\n" + "".join("w{} w{} w{} w{}\n".format(*question) for question in questions))
    vectors = isogloss.Vectors([f"w{index}" for index in range(30)], rows * rng.uniform(0.5, 2, (30, 1)))
    assert isogloss.word_analogy("q.txt", vectors).total == (50, 50, 50)


def test_eval_analogy_prints_categories_and_totals(run_cli):
    words = {"man": [1, 0, 0], "woman": [1, 1, 0], "king": [1, 0, 1], "queen": [1, 1, 1], "pear": [-1, 0, 0]}
    isogloss.save_vectors(isogloss.Vectors(list(words), list(words.values())), "x.vec")
    Path("q.txt").write_text(": family\nMan Woman King Queen\nman woman boy girl\n\n: gram1\nman woman king pear\n")
    assert run_cli("vecmap eval_analogy x.vec -i q.txt -l -v").out.splitlines() == [
        "Coverage: 50.00%  Accuracy:100.00% | family",
        "Coverage:100.00%  Accuracy:  0.00% | gram1",
        "-" * 80,
        "Coverage: 66.67%  Accuracy: 50.00% (sem:100.00%, syn:  0.00%)",
    ]


def test_bin_output_is_text_and_header_determines_row_count(run_cli):
    Path("in.vec").write_text("2 2\na 3 4\nb 0 2\nc 1 1\n")
    run_cli("vecmap normalize_embeddings unit -i in.vec -o out.bin")
    assert Path("out.bin").read_text() == "2 2\na 0.6 0.8\nb 0 1\n"
    Path("in.vec").write_text("4 2\na 3 4\nb 0 2\nc 1 1\n")
    assert "declares 4 rows, got 3" in run_cli("vecmap normalize_embeddings unit -i in.vec -o out.bin").err


def test_stdin_is_read_from_current_offset():
    Path("in.vec").write_text("skipped\n1 2\na 3 4\n")
    with Path("in.vec").open("rb", buffering=0) as file:
        file.readline()
        assert subprocess.check_output([*NORMALIZE_COMMAND, "unit"], stdin=file) == b"1 2\na 0.6 0.8\n"


def test_log_is_flushed_after_each_iteration(vector_files, run_cli, monkeypatch):
    line_counts = []
    monkeypatch.setattr(
        mapping, "print_stderr", lambda _: line_counts.append(len(Path("log.tsv").read_text().splitlines()))
    )
    run_cli(f"{MAP_COMMAND} --semi a-b.tsv --stochastic_interval 1 -v --log log.tsv")
    assert sorted(set(line_counts))[:3] == [0, 1, 2]
