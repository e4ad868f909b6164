"""`Alignment`: its file format, its disk cache and its query methods."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import isogloss
from isogloss import InputError, Vectors, cache
from isogloss.core import storage
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.normalize import make_linear_transform
from tests.spaces import make_rotated_spaces, normalize_rows

DATA = Path(__file__).parent / "data"
VERSION_2_RESULTS = json.loads((DATA / "version-2-expected.json").read_text())


def test_sample_aligns_and_translates(sample, sample_alignment):
    assert sample_alignment.verdict.ok
    assert sample_alignment.evaluate(sample[2]).p_at_1 > 0.75
    assert [entry.target for entry in sample_alignment.translate("Dog", k=1)] == ["hund"]
    assert sample_alignment.translate("wasser", source="de")[0].target == "water"


def test_source_words_in_target_vocabulary_are_translated_not_copied(sample_alignment):
    translations = sample_alignment.translator().translate(["for", "with", "is", "king"], k=1)
    assert [best.target for (best,) in translations] == ["für", "mit", "ist", "könig"]


def test_csls_confidence_increases_with_precision(sample, sample_alignment):
    gold = set(sample[2])
    translations = sample_alignment.translator().translate(sorted({word for word, _ in gold}), 1, "csls")
    is_correct = [
        (best.source, best.target) in gold for (best,) in sorted(translations, key=lambda entry: entry[0].confidence)
    ]
    assert np.mean(is_correct[:100]) + 0.2 < np.mean(is_correct[-100:])


def test_save_and_load_preserve_maps_and_metadata(sample, sample_alignment, rng):
    sample_alignment.save("x.iso")
    loaded, unseen = isogloss.load_alignment("x.iso"), rng.normal(size=(5, 300))
    for name in ("en", "de"):
        assert np.array_equal(loaded.map(unseen, name), sample_alignment.map(unseen, name))
    assert (loaded.provenance, loaded.verdicts) == (sample_alignment.provenance, sample_alignment.verdicts)
    assert loaded.links["de"].matching.among(sample_alignment.links["de"].matching).all()
    assert np.allclose(loaded.map(unseen[0], "en"), loaded.map(unseen, "en")[0], atol=1e-6)
    with pytest.raises(InputError, match="did not come from a file"):
        loaded.translate("dog")
    with pytest.raises(InputError, match="en has 300 dimensions"):
        loaded.map(np.ones((2, 5)), "en")


def test_version_1_file_reproduces_its_maps():
    alignment = isogloss.load_alignment(DATA / "version-1.iso")
    assert (alignment.names, alignment.provenance.method, alignment.verdict.ok) == (["a", "b"], "auto", True)
    assert alignment.history[-1].stage == "contrastive"
    assert alignment.translate("a7", k=1)[0].target == "b7"
    for name in "ab":
        mapped = alignment.map(alignment.vectors(name).matrix[:3], name)
        np.testing.assert_allclose(mapped, np.load(DATA / f"version-1-mapped-{name}.npy"), atol=1e-5)


@pytest.mark.parametrize(("key", "source"), [("translations", "a"), ("backward_translations", "b")])
def test_version_2_file_reproduces_best_translations(key, source):
    """The confidences in the file are those of the reranker of that release, so only the answers are compared."""
    alignment = isogloss.load_alignment(DATA / "version-2.iso")
    actual = {word: alignment.translate(word, 1, source=source)[0].target for word in VERSION_2_RESULTS[key]}
    assert actual == {word: entries[0][0] for word, entries in VERSION_2_RESULTS[key].items()}


def test_version_2_correction_is_applied():
    corrected, words = isogloss.load_alignment(DATA / "version-2.iso").translator(), [f"a{i}" for i in range(300)]
    with_correction, without_correction = (
        [best.confidence for (best,) in translator.translate(words, 1)]
        for translator in (corrected, replace(corrected, correction={}))
    )
    assert with_correction != pytest.approx(without_correction, abs=0.02)


@pytest.mark.parametrize("keep", ["old", "new"])
def test_version_2_migration_searches_old_by_cosine_with_new_queries(keep):
    original, expected = (
        isogloss.load_alignment(DATA / f"version-2-migrate-{keep}.iso"),
        VERSION_2_RESULTS[f"migrate-{keep}"],
    )
    original.save("copy.iso")
    for alignment in (original, isogloss.load_alignment("copy.iso")):
        hits = alignment.search(alignment.vectors("new").matrix[:3], 4)
        assert hits.keys.tolist() == expected["keys"]
        np.testing.assert_allclose(hits.scores, expected["scores"], atol=1e-4)
        assert (alignment.kept, alignment.migration.overlap_at_10) == (keep, expected["overlap_at_10"])


def test_released_transformer_pickle_reproduces_its_output():
    transformer = pickle.loads((DATA / "version-2-transformer.pickle").read_bytes())
    rows = isogloss.load_vectors(DATA / "version-2-b.vec").matrix[:2]
    np.testing.assert_allclose(transformer.transform(rows), VERSION_2_RESULTS["transformed"], atol=1e-4)


def test_query_transform_is_saved_and_applies_to_search_only(saved_alignment):
    base, queries = isogloss.load_alignment("a-b.iso"), saved_alignment[1].matrix[:20]
    negation = make_linear_transform(-np.eye(16))
    query_space = replace(base.space("b"), query_transform=negation + base.space("b").transform)
    isogloss.Alignment([base.space("a"), query_space], base.links.values(), base.provenance).save("x.iso")
    loaded = isogloss.load_alignment("x.iso")
    hits, expected = loaded.search(queries), base.search(-queries, source="b", retrieval="nn")
    assert np.array_equal(hits.rows, expected.rows)
    np.testing.assert_allclose(hits.scores, expected.scores, atol=1e-5)
    assert np.array_equal(loaded.map(queries, "b"), base.map(queries, "b"))


def test_progress_callback_can_be_replaced_after_loading(saved_alignment):
    Path("a.vec").touch()  # otherwise the vectors come from the cache, which reports no progress
    alignment, events = isogloss.load_alignment("a-b.iso"), []
    alignment.progress = events.append
    alignment.vectors("a")
    assert events


def write_modified_version_1(change):
    """Write x.iso: the version 1 file, which has no checksum, with the arrays that `change` returns replaced."""
    with safetensors.safe_open(DATA / "version-1.iso", "np") as file:
        arrays, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
    safetensors.numpy.save_file(arrays | change(arrays), "x.iso", metadata)


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: {"1/step/7": arrays["1/step/7"] * np.nan},
        lambda arrays: {"1/step/7": arrays["1/step/7"] * 0},
        lambda arrays: {"1/step/1": arrays["1/step/1"][:1]},
        lambda arrays: {"1/step/2": arrays["1/step/2"] * np.float32(1e30)},
        lambda arrays: {"1/matching": arrays["1/matching"] + 1000},
    ],
)
def test_corruption_is_detected_without_checksum(change):
    write_modified_version_1(change)
    with pytest.raises(InputError, match="corrupt"):
        isogloss.load_alignment("x.iso")


def test_flipped_bit_raises_or_leaves_map_unchanged(saved_alignment, rng):
    content, rows = Path("a-b.iso").read_bytes(), saved_alignment[1].matrix[:3]
    expected, rejected_count = isogloss.load_alignment("a-b.iso").map(rows, "b"), 0
    for offset in rng.integers(len(content), size=300):
        Path("x.iso").write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        try:
            assert np.array_equal(isogloss.load_alignment("x.iso").map(rows, "b"), expected)
        except InputError:
            rejected_count += 1
    assert rejected_count > 290


def test_version_1_reads_vector_files_with_literal_keys():
    alignment = isogloss.load_alignment(DATA / "version-1-counted.iso")
    assert alignment.vectors("counted").words[0] == "a0 900"
    assert alignment.translate("a7 893", k=1)[0].target == "b7"


def test_load_rejects_other_formats_and_newer_versions(saved_alignment):
    safetensors.numpy.save_file({}, "later.iso", {"isogloss": "99"})
    Path("truncated.iso").write_bytes(Path("a-b.iso").read_bytes()[:-10])
    for name, message in {
        "later.iso": "version 99",
        "truncated.iso": "corrupt",
        "a.vec": "not an isogloss",
        "no": "no such",
    }.items():
        with pytest.raises(InputError, match=message):
            isogloss.load_alignment(name)


def test_moved_directory_and_moved_vector_file_are_resolved(saved_alignment, run_cli):
    Path("elsewhere").mkdir()
    for name in ("a.vec", "b.vec", "a-b.iso"):
        shutil.move(name, "elsewhere")
    assert run_cli("translate elsewhere/a-b.iso a5 -k 1").out.split()[1] == "b5"
    shutil.move("elsewhere/b.vec", "renamed.vec")
    assert "--vectors b=PATH" in run_cli("translate elsewhere/a-b.iso a5").err
    assert run_cli("translate elsewhere/a-b.iso a5 --vectors b=renamed.vec").out.split()[1] == "b5"


@pytest.fixture
def cached_output(saved_alignment, run_cli):
    return run_cli("translate a-b.iso a1 a2").out


@pytest.mark.parametrize("in_memory", [False, True])
def test_translator_does_not_modify_raw_vectors(saved_alignment, in_memory):
    raw = isogloss.load_vectors("a.vec")
    alignment = isogloss.load_alignment("a-b.iso", {"a": isogloss.load_vectors("a.vec")} if in_memory else {})
    np.testing.assert_allclose(
        alignment.translator().source.rows, normalize_rows(alignment.map(raw.matrix, "a")), atol=1e-6
    )
    assert np.array_equal(alignment.vectors("a").matrix, raw.matrix)


def test_second_translate_reads_no_vectors(cached_output, run_cli):
    second_run = run_cli("translate a-b.iso a1 a2")
    assert (second_run.out, second_run.err) == (cached_output, "")


def test_commands_after_align_do_not_parse_the_vectors_again(saved_alignment, run_cli):
    cached = run_cli("evaluate a-b.iso a-b.tsv")
    for entry in cache.get_cache_directory().iterdir():
        assert entry.stat().st_mode & 0o077 == 0
        entry.unlink()
    parsed = run_cli("evaluate a-b.iso a-b.tsv")
    assert (cached.out, "reading" in cached.err, "reading" in parsed.err) == (parsed.out, False, True)


def test_modified_vector_file_invalidates_cache(cached_output, run_cli):
    before = Path("b.vec").stat()
    Path("b.vec").write_bytes(Path("b.vec").read_bytes().replace(b"\nb1 ", b"\nc1 "))
    os.utime("b.vec", ns=(before.st_atime_ns, before.st_mtime_ns))
    outcome = run_cli("translate a-b.iso a1")
    assert outcome.status == 2
    assert "it has changed" in outcome.err


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-40],
        lambda data: data[:-400] + bytes(400),
        lambda data: b"",
        lambda data: data[:20] + b"((" + data[22:],
    ],
)
def test_corrupt_cache_does_not_change_output(cached_output, run_cli, corrupt):
    entries = list(cache.get_cache_directory().glob(f"*{cache.SUFFIX}"))
    assert entries
    for entry in entries:
        entry.write_bytes(corrupt(entry.read_bytes()))
    assert run_cli("translate a-b.iso a1 a2").out == cached_output


def test_unwritable_cache_does_not_change_output(cached_output, run_cli, monkeypatch):
    monkeypatch.setenv("ISOGLOSS_CACHE", "a.vec/subdirectory")
    assert run_cli("translate a-b.iso a1 a2").out == cached_output


def test_changed_source_hash_invalidates_cache(cached_output, run_cli, monkeypatch):
    monkeypatch.setattr(cache, "compute_source_hash", lambda: "another")
    assert "reading a.vec" in run_cli("translate a-b.iso a1").err


def test_cache_evicts_entries_beyond_size_limit(monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 30_000)
    for number in range(10):
        monkeypatch.setattr(cache, "_in_use", set())
        cache.store_array(f"key{number}", np.full(1000, number))
    assert sum(entry.stat().st_size for entry in cache.get_cache_directory().iterdir()) <= 30_000
    cache.store_array("large", np.zeros(10_000))
    assert (cache.load_array("key9")[0], len(cache.load_array("large")), cache.load_array("key8")) == (9, 10_000, None)


def test_cached_translate_does_not_import_numba(cached_output):
    program = (
        "import sys, isogloss.cli; sys.modules['numba'] = None; isogloss.cli.main('translate a-b.iso a1 a2'.split())"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
        == cached_output
    )


def test_memory_mapped_matrices_do_not_change_output(saved_alignment, run_cli, monkeypatch):
    expected = run_cli("evaluate a-b.iso a-b.tsv").out
    monkeypatch.setattr(storage, "MAX_IN_MEMORY_BYTES", 100)
    assert isinstance(storage.allocate_matrix(9, 9).base, np.memmap)
    assert run_cli("evaluate a-b.iso a-b.tsv").out == expected
    assert {path.name.endswith(cache.SUFFIX) for path in cache.get_cache_directory().iterdir()} == {True}


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(errno.ENOSPC, "No space"), InputError), (KeyboardInterrupt(),) * 2]
)
def test_interrupted_write_preserves_existing_file(tmp_path, failure, raised):
    def write_then_fail():
        with open_atomic_output(Path("out")) as file:
            file.write(b"half")
            file.flush()
            assert Path("out").read_text() == "old"  # the state that SIGKILL would leave
            raise failure

    Path("out").write_text("old")
    with pytest.raises(raised if isinstance(raised, type) else type(raised)):
        write_then_fail()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_zero_rows_are_never_matched_or_retrieved():
    a, b, gold = make_rotated_spaces()
    b.matrix[b.words.index("b3")] = a.matrix[a.words.index("a4")] = 0
    alignment = isogloss.align(a, b, dictionary=gold[:100])
    pairs = alignment.links["b"].matching
    matched = {(a.words[i], b.words[j]) for i, j in zip(pairs.source, pairs.target)}
    assert len(matched & set(gold)) > 390
    assert not any(word == "a4" or translation == "b3" for word, translation in matched)
    assert {entry.target for entry in alignment.translate("a3", k=400)} == set(b.words) - {"b3"}
    assert not alignment.map(b.matrix, "b")[b.words.index("b3")].any()


def test_lexicon_selections_match_their_definitions():
    a, b, gold = make_rotated_spaces(noise=0.8)
    alignment = isogloss.align(a, b, dictionary=gold[:200])
    best, mutual, assigned = (alignment.lexicon(selection=selection) for selection in ("best", "mutual", "one-to-one"))
    backward = {(entry.target, entry.source) for entry in alignment.lexicon(source="b")}
    assert [entry.source for entry in best] == a.words
    assert [entry[:2] for entry in mutual] == [entry[:2] for entry in best if entry[:2] in backward]
    assert len(mutual) < len(best) == len({entry.target for entry in assigned})
    x, y = (normalize_rows(alignment.map(side.matrix, side.name)) for side in (a, b))
    assert sum(entry.similarity for entry in assigned) == pytest.approx(isogloss.assign(x, y).total, abs=1e-3)


def test_paired_rows_need_no_words(rng):
    latent = rng.normal(size=(600, 20))
    x, y = (
        latent @ rng.normal(size=(20, dimensions)) + 0.1 * rng.normal(size=(600, dimensions)) for dimensions in (48, 32)
    )
    alignment = isogloss.align(x[:500], y[:500], paired=True)
    similarities = normalize_rows(alignment.map(x[500:], "source")) @ normalize_rows(alignment.map(y[500:], "target")).T
    assert alignment.verdict.ok
    assert similarities.argmax(axis=1).tolist() == list(range(100))
    with pytest.raises(InputError, match="same number of rows"):
        isogloss.align(x, y[:500], paired=True)


def test_repeated_labels_do_not_shift_paired_rows(rng):
    rows = rng.normal(size=(100, 8))
    for name, repeated in {"a": 3, "b": 90}.items():
        isogloss.save_vectors(Vectors([f"{name}{i - (i == repeated)}" for i in range(100)], rows), f"{name}.vec")
    alignment = isogloss.align(*map(isogloss.load_vectors, ["a.vec", "b.vec"]), paired=True, method="procrustes")
    assert alignment.translate("a50")[0][1::2] == ("b50", pytest.approx(1, abs=0.01))


def test_apply_does_not_overwrite_input_word_list(saved_alignment):
    isogloss.save_vectors(saved_alignment[0], "new.npy")
    safetensors.numpy.save_file({"rows": saved_alignment[0].matrix}, "new.safetensors")
    with pytest.raises(InputError, match=r"would overwrite the input .*new\.words"):
        isogloss.load_alignment("a-b.iso").apply("new.safetensors", "new.npy", "a")


def test_html_summary_escapes_space_names():
    a, b, gold = make_rotated_spaces()
    page = isogloss.align(a.renamed("<i>"), b, dictionary=gold)._repr_html_()
    assert "&lt;i&gt;" in page
    assert "<i>" not in page
    assert "It worked" in page


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Vectors(["a"], np.ones((2, 3))), r"one row for each word \(1\)"),
        (lambda: Vectors(["a", "b"], [[1, 2], [np.nan, 1]]), "contains NaN"),
        (lambda: isogloss.align(np.ones((50, 4)), np.eye(50)), "all point the same way"),
        (lambda: isogloss.align(np.eye(3), np.eye(3)), "3 usable vectors"),
        (lambda: isogloss.align("a.vec", "b.vec"), "expected Vectors"),
        (lambda: isogloss.align(np.eye(50)), "at least two"),
    ],
)
def test_invalid_vectors_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
