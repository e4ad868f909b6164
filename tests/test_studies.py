"""Studies end to end at small scale: definitions, data sets and stored runs."""

import csv
import gzip
import hashlib
import io
import json
import re
import shutil
import sys
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss.core.keys import Words
from isogloss.studies import download, worker
from isogloss.studies.dataset import Dataset
from isogloss.studies.definition import list_built_in_studies
from tests.spaces import make_rotation, normalize_rows
from tests.study_data import SHORT_SCHEDULE, STUDY_COMMAND, STUDY_TOML, read_table, write_dataset, write_dictionary
from tests.study_data import dataset as dataset
from tests.study_data import in_process as in_process
from tests.study_data import untracked as untracked

pytestmark = pytest.mark.usefixtures("in_process", "untracked")

BUILT_IN_CASES = {  # study: (options, expected row count)
    "vecmap": (f"--runs 2 {SHORT_SCHEDULE}", 1),
    "ablation": (f"--runs 1 {SHORT_SCHEDULE}", 9),
    "csls-grid": (f"--runs 2 --thin 10 {SHORT_SCHEDULE}", 2),
    "cutoff-grid": (f"--runs 1 --thin 20 {SHORT_SCHEDULE}", 2),
    "stochastic-grid": (f"--runs 1 --thin 3 {SHORT_SCHEDULE}", 4),
    "refinement": ("--runs 1 --set epoch_size=64 --set dis_hid_dim=8 --set restarts=1 --set search_epochs=5", 12),
    "seed-size": ("--runs 1 --thin 5", 4),
    "supervised": ("", 10),
}


@pytest.mark.parametrize("name", sorted(list_built_in_studies().keys() - {"same-language"}))
def test_built_in_study_writes_its_rows_and_figure(dataset, run_cli, name):
    options, row_count = BUILT_IN_CASES[name]
    outcome = run_cli(f"study {name} --data data --pairs a-b -o out {options}")
    assert (outcome.status, len(read_table())) == (0, row_count)
    assert max(float(row["Mean"]) for row in read_table()) > 90
    assert Path("out/results.md").read_text() in outcome.out
    assert Path("out/figure.png").exists() == name.endswith(("grid", "size"))
    assert name in run_cli("study --list").out


@pytest.fixture
def corpus(rng):
    topics = np.array(["".join(rng.choice(list("abcdefghij"), 5)) for _ in range(64)]).reshape(8, 8)
    Path("corpus.txt").write_text("\n".join(" ".join(rng.choice(topics[i % 15 % 8], 10)) for i in range(1500)))


def test_same_language_study_writes_distances_for_each_pair(gensim, corpus, run_cli):
    assert run_cli("study same-language --data corpus.txt -o out").status == 0
    assert len(read_table()) == 16
    assert list(read_table("distances")[0]) == ["Pair", "I", "Vx", "Vy'", "Vx Vy'"]
    assert len(read_table("distances")) == 4


def test_start_distances_match_a_naive_svd(rng):
    rows, rotation = rng.normal(size=(500, 6)) * np.arange(6, 0, -1), make_rotation(6, rng)
    words = [f"w{i}" for i in range(500)]
    distances = worker.compute_start_distances(isogloss.Vectors(words, rows), isogloss.Vectors(words, rows @ rotation))
    axes = [np.linalg.svd(normalize_rows(matrix), full_matrices=False)[2].T for matrix in (rows, rows @ rotation)]
    vx, vy = (matrix * np.sign(matrix[np.abs(matrix).argmax(axis=0), range(6)]) for matrix in axes)
    starts = {"I": np.eye(6), "Vx": vx, "Vy'": vy.T, "Vx Vy'": vx @ vy.T}
    assert distances == pytest.approx(
        {name: np.linalg.norm(start - rotation) for name, start in starts.items()}, abs=1e-3
    )


def test_published_figure_is_shown_only_on_the_published_data(dataset, run_cli):
    for old, new in {
        "a.vec": "en.vec",
        "b.vec": "de.vec",
        "dictionaries/a-b.test.tsv": "dictionaries/en-de.test.tsv",
    }.items():
        Path("data", old).rename(Path("data", new))
    line = f"study vecmap --data data --pairs en-de --runs 1 -o out {SHORT_SCHEDULE}"
    assert "Paper" not in run_cli(line).out
    Path("data/NAME").write_text("vecmap\n")
    run_cli(line)
    assert read_table()[0]["Paper"] == "48.3"


def test_failing_run_does_not_stop_others_and_names_are_escaped(dataset, run_cli):
    Path("mine.toml").write_text(STUDY_TOML + '[[variants]]\nname = "lacks a dictionary"\nmethod = "rcsls"')
    outcome = run_cli(STUDY_COMMAND)
    assert (outcome.status, outcome.err.count("needs a dictionary")) == (1, 3)
    assert [row["Variant"] for row in read_table()] == ["'=100% mine_"]
    assert r"=100\% mine\_ & a-b" in Path("out/results.tex").read_text()


def test_changed_dictionary_invalidates_runs(dataset, run_cli):
    run_cli(STUDY_COMMAND)
    Path("data/dictionaries/a-b.test.tsv").write_text("a150\tb151\n")
    assert "0 of 3 runs are already done" in run_cli(STUDY_COMMAND).err
    assert read_table()[0]["Mean"] == "0.0"


def test_changed_word_list_invalidates_runs(dataset, run_cli):
    isogloss.save_vectors(isogloss.load_vectors("data/a.vec"), "data/a.npy")
    Path("data/a.vec").unlink()
    run_cli(STUDY_COMMAND)
    assert "3 of 3 runs are already done" in run_cli(STUDY_COMMAND).err
    Path("data/a.words").write_text("\n".join(Path("data/a.words").read_text().split()[::-1]))
    assert "0 of 3 runs are already done" in run_cli(STUDY_COMMAND).err


@pytest.mark.parametrize(("name", "run_count"), [("study-1", 2), ("study-2", 4)])
def test_runs_of_earlier_releases_are_tabled_and_repeated(run_cli, name, run_count):
    shutil.copytree(Path(__file__).parent / "data/study-1/data", "data")
    shutil.copytree(Path(__file__).parent / "data" / name, ".", dirs_exist_ok=True)
    contents = {path: path.read_bytes() for path in Path().glob("out/runs/*")}
    outcome = run_cli(STUDY_COMMAND)
    assert f"{run_count} runs were done by another version" in outcome.err
    assert f"0 of {run_count} runs are already done" in outcome.err
    expected = Path("expected.md").read_text()
    if name == "study-1":  # that release gave an interval even for equal runs
        expected = re.sub(r"(?m)^((?:\|[^|]*){5})\|[^|]*", r"\1", expected)
    assert Path("out/earlier-results.md").read_text() == expected
    assert read_table("earlier-accuracy")[0]["a-b"] == "100.0"
    assert "were not tested" in Path("out/earlier-accuracy.md").read_text()
    assert {path: path.read_bytes() for path in contents} == contents
    assert len(list(Path().glob("out/runs/*"))) == 2 * run_count


def test_rows_keep_the_documented_keys(dataset):
    (row,) = isogloss.study("mine.toml", "data", "out")
    assert list(row) == [
        *("Variant", "Pair", "Runs", "Best", "Mean", "95% interval", "Paper", "Coverage", "Success", "Seconds"),
        *("Iterations", "Seconds per iteration", "P@5", "P@10", "MRR@10"),
    ]


def test_reversed_split_tests_each_most_frequent_translation_with_pooled_gold(dataset):
    write_dictionary("a-b.train", [("dog", "Hund"), ("cat", "katze"), ("cur", "köter")])
    write_dictionary(
        "a-b.test", [("hound", "köter"), ("hound", "hund"), ("owl", "absent"), ("owl", "eule"), ("x", "y")]
    )
    data = Dataset.from_directory(Path("data"))
    test = data.load_test_dictionary("b-a", Words(["katze", "hund", "eule", "köter"]))
    assert sorted(test) == [("Hund", "dog"), ("eule", "owl"), ("hund", "hound"), ("y", "x")]
    assert list(data.load_training_dictionary("b-a", test)) == [("katze", "cat"), ("köter", "cur")]


def test_correct_map_scores_high_on_a_reversed_pair_whose_splits_share_words(dataset):
    write_dictionary("a-b.test", [*dataset[100:110], *((f"a{150 + i}", f"b{i}") for i in range(50))])
    (row,) = isogloss.study("mine.toml", "data", "out", pairs=["b-a"], runs=1)
    assert (row["Mean"] > 95, row["Coverage"]) == (True, "60 of 60")


def test_reversed_training_dictionary_loses_the_words_of_an_explicit_test_file(dataset):
    write_dictionary("b-a.test", [(b, a) for a, b in dataset[90:150]])
    data = Dataset.from_directory(Path("data"))
    test = data.load_test_dictionary("b-a", Words([]))
    assert len(test) == 60
    assert [word for word, _ in data.load_training_dictionary("b-a", test)] == [b for _, b in dataset[:90]]


def test_changed_training_file_invalidates_unsupervised_reversed_runs(dataset, run_cli):
    line = f"study vecmap --data data -o out --pairs b-a --runs 1 {SHORT_SCHEDULE}"
    run_cli(line)
    write_dictionary("a-b.train", dataset[:150])
    assert "0 of 1 runs are already done" in run_cli(line).err


def test_reversal_without_training_words_is_reported(dataset, run_cli):
    write_dictionary("a-b.test", dataset)
    outcome = run_cli(f"{STUDY_COMMAND} --pairs b-a --runs 1")
    assert (outcome.status, "has only test words" in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("retrieval", "options"),
    [
        ('"nn"', "--retrieval nn"),
        ('{ rule = "invsoftmax", beta = 30 }', "--retrieval invsoftmax --beta 30"),
        ('"ranked"', "--retrieval ranked"),
    ],
)
def test_run_stores_the_predictions_and_scores_that_evaluate_gives(run_cli, retrieval, options):
    gold = write_dataset(noise=0.6)
    write_dictionary("a-b.test", [*gold[100:], ("unknown", "b1"), ("a1", "unknown")])
    Path("mine.toml").write_text(f"{STUDY_TOML}retrieval = {retrieval}")
    run_cli(f"{STUDY_COMMAND} --runs 1")
    ((measurement,),) = (json.loads(path.read_text())["measurements"] for path in Path().glob("out/runs/*"))
    training = "data/dictionaries/a-b.train.tsv"
    spaces = map(isogloss.load_vectors, ["data/a.vec", "data/b.vec"])
    isogloss.align(*spaces, dictionary=training, method="procrustes", measure_accuracy=False).save("x.iso")
    line = "evaluate x.iso data/dictionaries/a-b.test.tsv --json --predictions predictions.json"
    assert measurement["scores"].items() <= json.loads(run_cli(f"{line} {options}").out).items()
    assert measurement["predictions"] == json.loads(Path("predictions.json").read_text())
    run_cli(line)
    assert measurement["predictions"] != json.loads(Path("predictions.json").read_text())


def test_predictions_have_one_row_for_each_test_word(saved_alignment, run_cli):
    entries = [("a1", "b1"), ("A1", "absent"), ("a2", "b300"), ("a3", "absent"), ("=absent", "b4")]
    Path("test.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in entries))
    assert run_cli("evaluate a-b.iso test.tsv --predictions predictions.tsv").status == 0
    header, *rows = csv.reader(io.StringIO(Path("predictions.tsv").read_text()), delimiter="\t")
    assert header == ["source", "prediction", "gold", "rank"]
    assert sorted(rows) == [
        ["'=absent", "", "b4", ""],
        ["a1", "b1", "b1; absent", "1"],
        ["a2", "b2", "b300", "0"],
        ["a3", "", "absent", ""],
    ]
    assert "would overwrite" in run_cli("evaluate a-b.iso test.tsv --predictions test.tsv").err


def test_run_with_an_undecodable_word_is_stored(dataset, run_cli):
    for path in map(Path, ("data/b.vec", "data/dictionaries/a-b.test.tsv")):
        path.write_bytes(path.read_bytes().replace(b"b150", b"b\xe9"))
    assert run_cli(f"{STUDY_COMMAND} --runs 1").status == 0
    assert read_table()[0]["Coverage"] == "100 of 100"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (STUDY_TOML + "setings = {}", "", "unknown field `setings`"),
        (STUDY_TOML + "oops", "", "line 8"),
        (STUDY_TOML + "settings = { k = 1 }", "", "Unknown setting 'k'"),
        (STUDY_TOML + 'retrieval = "cls"', "", "Did you mean 'csls'"),
        (STUDY_TOML + "retrieval = { bta = 3 }", "", "Unknown retrieval parameter 'bta'"),
        (STUDY_TOML + 'retrieval = { k = "3" }', "", "Expected `int`"),
        (STUDY_TOML + "retrieval = { beta = -1 }", "", "got -1"),
        (STUDY_TOML + 'refine = "ih"\n[[variants]]\nname = "=100% mine_ + ih"\nmethod = "auto"', "", "unique"),
        (STUDY_TOML, "--set k=1", "Unknown setting 'k'"),
        (STUDY_TOML, "--variant other", "Unknown variant"),
        (STUDY_TOML, "--pairs a-b a-c", "c.vec"),
    ],
)
def test_invalid_study_is_refused_before_any_run(dataset, run_cli, text, options, message):
    Path("mine.toml").write_text(text + "\n\n")
    outcome = run_cli(f"{STUDY_COMMAND} {options}")
    assert (outcome.status, list(Path().glob("out/runs/*"))) == (2, [])
    assert message in outcome.err


def test_documented_custom_method_runs_and_an_edit_invalidates_its_runs(sample, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/how-to/own-method.md").read_text(encoding="utf-8")
    module, program = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(module.splitlines()) < 30
    Path("reciprocal.py").write_text(module)
    Path("mine.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    Path("data/dictionaries").mkdir(parents=True)
    for side in sample[:2]:
        isogloss.save_vectors(side.select(np.arange(3000)), f"data/{side.name}.bin")
    shared = [(word, word) for word in sample[0].words[500:3000] if word in sample[1].words[:3000]]
    for split, entries in {"train": shared, "test": sample[2]}.items():
        Path(f"data/dictionaries/en-de.{split}.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in entries))
    monkeypatch.setattr(sys, "path", list(sys.path))
    exec(program, names := {})
    baseline, custom = names["rows"]
    assert custom["Mean"] > baseline["Mean"] + 5
    assert (custom["95% interval"], custom["Runs"]) == (None, 2)
    assert re.fullmatch(r"1?\d\d of 29\d", custom["Coverage"])
    Path("reciprocal.py").write_text(module + "\n")
    isogloss.study("mine.toml", data="data", output="results", runs=1)
    assert len(list(Path().glob("results/runs/*"))) == 5


# Downloads, from a loopback server


@contextmanager
def serve_files(files, handler=SimpleHTTPRequestHandler):
    for name, content in files.items():
        Path("server", name).parent.mkdir(parents=True, exist_ok=True)
        Path("server", name).write_bytes(content)
    handler = partial(handler, directory=Path("server").resolve())
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def make_muse_files():
    files = {f"fasttext/vectors-wiki/wiki.{name}.vec": Path(f"data/{name}.vec").read_bytes() for name in "ab"}
    return files | {
        f"arrival/dictionaries/{p}.{r}.txt": b"a1 b1\n" for p in ("a-b", "b-a") for r in ("0-5000", "5000-6500")
    }


def test_pull_records_checksums_and_rejects_changed_content(dataset, run_cli):
    with serve_files(make_muse_files()) as base_url:
        pull = partial(run_cli, "data pull muse --mirror", base_url, "--pairs")
        assert pull("a-b").status == 0
        assert (
            f"{hashlib.sha256(Path('data/a.vec').read_bytes()).hexdigest()}  a.vec"
            in Path("data/muse/SHA256SUMS").read_text()
        )
        assert "404" in pull("a-c").err
        assert "already holds other data" in pull("a-b", "-o", "data").err
        Path("data/muse/a.vec").unlink()
        Path("server/fasttext/vectors-wiki/wiki.a.vec").write_text("changed")
        assert (pull("a-b").status, Path("data/muse/a.vec").exists()) == (2, False)


def test_pull_rejects_html_and_keeps_edited_files(dataset, run_cli):
    with serve_files(make_muse_files() | {"fasttext/vectors-wiki/wiki.b.vec": b"<!DOCTYPE html>Log in"}) as base_url:
        pull = partial(run_cli, "data pull muse --pairs a-b --mirror", base_url)
        assert "a web page" in pull().err
        assert "b.vec" not in Path("data/muse/SHA256SUMS").read_text()
        assert Path("data/muse/a.vec").stat().st_mode == Path("data/a.vec").stat().st_mode
        Path("server/fasttext/vectors-wiki/wiki.b.vec").write_bytes(Path("data/b.vec").read_bytes())
        (edited := Path("data/muse/dictionaries/a-b.test.tsv")).write_text("a2 b2\n")
        outcome = pull()
    assert (outcome.status, edited.read_text(), "has changed" in outcome.err) == (0, "a2 b2\n", True)


def test_pull_detects_a_missing_pair_before_any_download(dataset, run_cli):
    with serve_files(make_muse_files()) as base_url:
        assert "404" in run_cli("data pull muse --pairs a-b a-c --mirror", base_url).err
    assert not list(Path("data/muse").glob("*.vec"))


@pytest.mark.parametrize(
    ("supports_ranges", "second_etag", "expected_offsets"),
    [(True, '"1"', [1000]), (False, '"1"', [1000]), (True, '"2"', [])],
)
def test_interrupted_download_resumes_only_the_same_version(
    dataset, run_cli, monkeypatch, supports_ranges, second_etag, expected_offsets
):
    monkeypatch.setattr(download, "CHUNK_BYTES", 500)
    offsets, server_state = [], {"etag": '"1"', "is_truncating": True}

    class TruncatingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            content = Path(self.translate_path(self.path)).read_bytes()
            offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
            offsets.extend([offset] * bool(offset))
            offset *= supports_ranges
            self.send_response(206 if offset else 200)
            self.send_header("Content-Length", str(len(content) - offset))
            self.send_header("ETag", server_state["etag"])
            self.end_headers()
            self.wfile.write(content[:1000] if server_state["is_truncating"] else content[offset:])

    with serve_files(make_muse_files(), TruncatingHandler) as base_url:
        assert run_cli("data pull muse --pairs a-b --mirror", base_url).status == 2
        assert not Path("data/muse/a.vec").exists()
        server_state |= {"etag": second_etag, "is_truncating": False}
        assert run_cli("data pull muse --pairs a-b --mirror", base_url).status == 0
    assert offsets == expected_offsets
    assert Path("data/muse/a.vec").read_bytes() == Path("data/a.vec").read_bytes()


def make_vecmap_files(*pairs):
    """Return the data set as VecMap's server has it, under each of the pairs' names."""
    buffer, files = io.BytesIO(), {}
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for pair in pairs:
            for split in ("train", "test"):
                archive.add(f"data/dictionaries/a-b.{split}.tsv", f"dictionaries/{pair}.{split}.txt")
            for name, space_name in zip(pair.split("-"), "ab"):
                files[f"{name}.emb.txt.gz"] = gzip.compress(Path(f"data/{space_name}.vec").read_bytes())
        archive.add("mine.toml", "../../outside.txt")
    return files | {"dictionaries.tar.gz": buffer.getvalue()}


def test_documented_commands_succeed(gensim, dataset, corpus, run_cli, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/studies.md").read_text(encoding="utf-8")
    Path("mine.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    shortening_options = {
        "ablation": f"{SHORT_SCHEDULE} --runs 1",
        "same-language": "--pairs half1-half2",
        "supervised": "--variant Procrustes",
        "mine.toml": "--runs 1 --thin 4",
    }
    lines = re.findall(r"^isogloss (.*)$", page, re.MULTILINE)
    assert len(lines) >= 5
    with serve_files(make_vecmap_files("en-de", "en-fi", "en-es", "en-it")) as base_url:
        monkeypatch.setitem(download.BASE_URLS, "vecmap", base_url)
        for line in lines:
            assert run_cli(f"{line} {shortening_options.get(line.split()[1], '')}").status == 0, line


def test_pull_extracts_only_the_requested_dictionaries(dataset, run_cli, tmp_path):
    with serve_files(make_vecmap_files("a-b")) as base_url:
        assert run_cli("data pull vecmap --pairs a-b --mirror", base_url).status == 0
    assert not list(tmp_path.rglob("outside.txt"))
    assert run_cli("study mine.toml --data data/vecmap -o out").status == 0
    assert float(read_table()[0]["Mean"]) > 90


def test_identical_variants_are_not_marked_but_a_failing_one_is(dataset, run_cli):
    copy = '[[variants]]\nname = "copy"\nmethod = "procrustes"\ndictionary = true\n'
    Path("mine.toml").write_text(f'{STUDY_TOML}{copy}[[variants]]\nname = "unseeded"\nmethod = "hungarian"')
    assert run_cli(f"{STUDY_COMMAND} --runs 1").status == 0
    assert [row["Significantly below the best in"] for row in read_table("accuracy")] == ["", "", "a-b"]
    assert read_table("comparisons")[0]["Adjusted p"] == "1.0000"
