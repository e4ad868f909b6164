"""Vector files as people really have them."""

import bz2
import gzip
import lzma
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import isogloss
from isogloss import InputError, Vectors, load_vectors, save_vectors
from isogloss.formats.vectors import reader, stream, word2vec
from isogloss.formats.vectors.stream import stream_vectors
from isogloss.formats.vectors.writer import write_rows
from isogloss.starts.spelling import find_orthographic_seeds

CLEAN = b"3 3\nthe 0.5 -1.25 3\nof 1e-3 2.5 0\nand 4.5 5.5 6.5\n"
MATRIX = np.array([[0.5, -1.25, 3], [1e-3, 2.5, 0], [4.5, 5.5, 6.5]], np.float32)


def load_content(content, name="x.vec", **options):
    Path(name).write_bytes(content)
    return load_vectors(name, **options)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN[4:],
        CLEAN[:-1],
        CLEAN + b"\n \r\n",
        b"\xef\xbb\xbf" + CLEAN,
        b"\xef\xbb\xbf" + CLEAN[4:],
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b" \n"),
        CLEAN.replace(b" ", b"\t"),
        CLEAN.replace(b" ", b"  "),
        CLEAN.replace(b"\n", b"\n\n"),
        CLEAN.replace(b"0.5", b"+.5").replace(b"1e-3", b"1.000000000000000021E-03"),
        CLEAN.replace(b"3 3", b"4 3"),
        CLEAN.replace(b"3 3", b"2 3"),
        CLEAN.replace(b"3 3", b"4 3") + b"the 7 8 9\n",
        gzip.compress(CLEAN),
        bz2.compress(CLEAN),
        lzma.compress(CLEAN),
    ],
)
def test_variant_equals_clean_file(content):
    vectors = load_content(content)
    assert (vectors.name, vectors.words) == ("x", ["the", "of", "and"])
    assert np.array_equal(vectors.matrix, MATRIX)


def test_zip_member_is_read_and_named_by_stem():
    with zipfile.ZipFile("en.vec.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("directory/en.vec", CLEAN)
    vectors = load_vectors("en.vec.zip")
    assert (vectors.name, vectors.matrix.tolist()) == ("en", MATRIX.tolist())


ODD_WORDS = [
    '"',
    "#",
    "nan",
    "\xa0",
    "a\u2009b",
    "a\u2028b",
    "a\x85b",
    "new york",
    ". . .",
    "route 66",
    "web 2.0 site",
    "12",
    "a\udcc3",
]


@pytest.mark.parametrize("word", ODD_WORDS)
@pytest.mark.parametrize("header", [b"3 3\n", b""])
def test_unusual_words_round_trip(word, header):
    content = header + CLEAN[4:].replace(b"and", word.encode("utf-8", "surrogateescape"))
    vectors = load_content(content)
    assert vectors.words[2] == word
    assert np.array_equal(vectors.matrix, MATRIX)
    save_vectors(vectors, "again.vec")
    assert load_vectors("again.vec").words == vectors.words


def test_repeats_and_a_wrong_count_are_reported(caplog):
    load_content(CLEAN.replace(b"3 3", b"6 3") + b"the 7 8 9\nthe 1 1 1\n")
    assert "declares 6 rows and there are 5" in caplog.text
    assert "2 rows repeat" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(b" 2.5", b""), "x.vec, line 3: expected 3 numbers but found 2, in the row of 'of'"),
        (CLEAN.replace(b" 2.5", b" 2.5 1.5"), "x.vec, line 3: expected 3 numbers but found 4"),
        (CLEAN[4:].replace(b" 3\n", b"\n"), "x.vec, line 1: expected 3 numbers but found 2"),
        (CLEAN.replace(b"2.5", b"2,5"), "line 3: expected 3 numbers but found '2,5'"),
        (CLEAN.replace(b"2.5", b"2.5e"), "line 3: expected 3 numbers but found '2.5e'"),
        (CLEAN.replace(b"2.5", b"nan"), "line 3: the row of 'of' holds NaN"),
        (CLEAN.replace(b"2.5", b"-inf"), "line 3: the row of 'of' holds NaN"),
        (CLEAN.replace(b"2.5", b"1e60"), "line 3: the row of 'of' holds NaN or a huge value"),
        (CLEAN.replace(b"3 3", b"500 3"), "line 4: the file is truncated"),
        (CLEAN.replace(b"3 3", b"4 3")[:-2], "line 4: the file is truncated"),
        (gzip.compress(CLEAN)[:-12], "x.vec is truncated"),
        (b"2 2\na " + np.float32([1, 2]).tobytes() + b"\nb \0\0", "row 2: the file is truncated"),
        (b"<!DOCTYPE html>\n<html>", "x.vec is a web page"),
        (CLEAN.decode().encode("utf-16"), "line 1.*not UTF-8"),
        (CLEAN.replace(b"\n", b"\r"), "line 1: lines end in a bare carriage return"),
        (CLEAN.replace(b"0\nand", b"0 and"), "line 3: expected 3 numbers but found 6"),
        (b"", "x.vec is empty"),
        (b"0 3\n", "holds no vectors"),
        (b"3 100000\n", "must have 2 to 8,192"),
    ],
)
def test_corrupt_file_error_names_the_line(content, message):
    with pytest.raises(InputError, match=message):
        load_content(content)


def test_lines_are_counted_across_chunks(monkeypatch):
    monkeypatch.setattr(word2vec, "BLOCK_BYTES", 64)
    monkeypatch.setattr(reader, "PREFIX_BYTES", 128)
    with pytest.raises(InputError, match="line 501:"):
        load_content(b"".join(b"w%d 1.5 2.5\n" % i for i in range(500)) + b"bad 1.5\n")


def test_oversized_file_is_rejected_unless_max_words_is_given():
    huge = CLEAN.replace(b"3 3", b"90000000000 3")
    with pytest.raises(InputError, match="too large to hold"):
        load_content(huge, max_words=None)
    assert load_content(huge, max_words=2).words == ["the", "of"]


numbers = st.floats(-(2.0**45), 2.0**45, width=32)
words = st.text(st.characters(codec="utf-8", exclude_categories=["Cc", "Zs"]), min_size=1) | st.sampled_from(
    [*ODD_WORDS, "1 2.5 3"]
)


@pytest.mark.parametrize(
    "name", ["x.vec", "x.vec.gz", "x.txt.bz2", "x.vec.xz", "x.bin", "x.bin.gz", "x.vec.zst", "x.npy"]
)
@given(words=st.lists(words, min_size=1, max_size=12, unique=True), dimensions=st.integers(2, 9), data=st.data())
def test_round_trip_is_exact(name, words, dimensions, data):
    matrix = data.draw(arrays(np.float32, (len(words), dimensions), elements=numbers))
    save_vectors(Vectors(words, matrix), name)
    loaded = load_vectors(name)
    assert loaded.words == [word.replace(" ", "_") if ".bin" in name else word for word in words]
    assert loaded.matrix.tobytes() == matrix.tobytes()


@given(
    matrix=arrays(np.float32, (5, 4), elements=numbers), style=st.sampled_from(["%.3f", "%g", "%.9e", "%.25f", "%r"])
)
def test_numbers_are_read_as_python_reads_them(matrix, style):
    rows = [[style % value for value in row] for row in matrix.tolist()]
    loaded = load_content("".join(f"w{i} {' '.join(row)}\n" for i, row in enumerate(rows)).encode())
    assert np.array_equal(loaded.matrix, np.array(rows, np.float64).astype(np.float32))


def test_six_digits_are_written_as_printf_writes_them(rng):
    matrix = (rng.normal(size=(200, 10)) * 10.0 ** rng.integers(-12, 5, size=(200, 10))).astype(np.float32)
    matrix[0] = [0.5, -0.012, 0.00123, 0.1234, -0.12345, 0.09999999, 100_000, 1e6, 0, -0.0]
    sum(write_rows(stream_vectors(Vectors(["w"] * 200, matrix)), Path("x.vec"), ".vec", lossless=False))
    written = [line.split()[1:] for line in Path("x.vec").read_text().splitlines()[1:]]
    assert written == [[f"{value:.6g}" for value in row] for row in matrix.tolist()]


@pytest.mark.parametrize("binary", [False, True])
def test_gensim_reads_our_files_and_we_read_its(gensim, sample, binary):
    vectors, name = sample[1].select(np.arange(1500)), "x.bin" if binary else "x.vec"
    save_vectors(vectors, name)
    keyed = gensim.KeyedVectors.load_word2vec_format(name, binary=binary)
    keyed.save_word2vec_format("gensim-output", binary=binary)
    assert load_vectors("gensim-output").fingerprint == vectors.fingerprint


@pytest.mark.parametrize(
    "save", [lambda m: np.save("x.npy", m), lambda m: safetensors.numpy.save_file({"weight": m}, "x.safetensors")]
)
@given(matrix=arrays(st.sampled_from([np.float16, np.float32, np.float64]), (3, 4), elements=st.integers(-99, 99)))
def test_bare_matrix_uses_word_list_or_row_numbers(save, matrix):
    save(matrix)
    Path("x.words").unlink(missing_ok=True)
    (path,) = Path().glob("x.*")
    assert load_vectors(path).words == ["0", "1", "2"]
    Path("x.words").write_bytes(b"\xef\xbb\xbfa\r\nb c\r\nd\r\n\r\n")
    assert (load_vectors(path).words, load_vectors(path).matrix.tolist()) == (["a", "b c", "d"], matrix.tolist())


def test_trailing_blanks_in_a_word_list_hide_no_word():
    np.save("x.npy", np.eye(4))
    Path("x.words").write_text("dog \ncat\t\ncat\n \n")
    vectors = load_vectors("x.npy")
    assert [vectors.vocabulary.find(word) for word in ("dog", "Dog", "cat", " ", "")] == [0, 0, 2, 3, None]
    clean = Vectors(["cat", "dog"], np.eye(2))
    assert set(find_orthographic_seeds(vectors, clean, 4).target) == {0, 1}


def test_word_list_must_fit_and_nothing_is_unpickled():
    np.save("x.npy", MATRIX)
    Path("list.txt").write_text("a\nb\n")
    with pytest.raises(InputError, match=r"lists 2 words, but .* has 3 rows"):
        load_vectors("x.npy", words="list.txt")
    np.save("objects.npy", np.array([[{}, {}]]))
    with pytest.raises(InputError, match="Cannot read a matrix"):
        load_vectors("objects.npy")


def test_fasttext_model_translates_words_that_it_never_saw(gensim, run_cli, rng):
    vocabulary = ["".join(rng.choice(list("abcdefgh"), 9)) for _ in range(80)]
    model = gensim.FastText(
        rng.choice(vocabulary, (50, 20)).tolist(), vector_size=20, min_count=1, bucket=5000, workers=1
    )
    gensim.fasttext.save_facebook_model(model, "model.bin")
    save_vectors(load_vectors("model.bin"), "plain.vec")
    assert np.allclose(load_vectors("model.bin").matrix, model.wv.vectors, atol=1e-6)
    assert run_cli("align model.bin plain.vec -o x.iso --method procrustes --paired").status == 0
    assert run_cli("translate x.iso -k 1", vocabulary[0] + "s").out.split()[1] == vocabulary[0]
    assert isogloss.align(model.wv, model.wv).translate(vocabulary[1] + "s")[0].target == vocabulary[1]


def test_spacy_pipeline_is_sorted_by_frequency_with_one_spelling_a_word(sample, rng):
    import spacy

    english, nlp = sample[0], spacy.blank("en")
    nlp.vocab.set_vector("The", english.matrix[5])
    for row in rng.permutation(600):
        nlp.vocab.set_vector(english.words[row], english.matrix[row])
    nlp.to_disk("pipeline")
    assert load_vectors("pipeline").fingerprint == english.select(np.arange(600)).fingerprint
    with pytest.raises(InputError, match="nor one spaCy pipeline"):
        load_vectors(Path("pipeline", "vocab"))


@pytest.mark.parametrize(
    "listed",
    [
        "and\nthe\n",
        "word,count\nthe,5\nand,70\n",
        "Title\nthe;5;x\nand;1.200;y\n",
        '"the","5"\n"and","7,000"\n',
        "   5 The\n  70 and\n",
        "the\t5\nand\t7e3\n",
    ],
)
def test_frequency_list_sorts_the_rows(listed):
    Path("counts.txt").write_text(listed)
    vectors = load_content(CLEAN, frequencies="counts.txt")
    assert (vectors.words, vectors.matrix.tolist()) == (["and", "the", "of"], MATRIX[[2, 0, 1]].tolist())


def test_language_sorts_rows_before_truncation(sample, rng, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ELEMENTS", 300 * 1200)
    save_vectors(sample[0].select(rng.permutation(3000)), "x.vec")
    monkeypatch.setattr(word2vec, "BLOCK_BYTES", 1 << 18)
    assert load_vectors("x.vec", frequencies="en", max_words=200).words == sample[0].words[:200]


@pytest.mark.parametrize("header", [b"", b"9 16\n", b"10 16\n", b"11 16\n"])
def test_apply_writes_the_true_count_whatever_the_input_said(saved_alignment, run_cli, header):
    Path("new.vec").write_bytes(header + b"".join(Path("a.vec").read_bytes().splitlines(keepends=True)[1:11]))
    assert run_cli("apply a-b.iso new.vec --from a -o out.vec").status == 0
    lines = Path("out.vec").read_text().splitlines()
    assert (lines[0], len(lines)) == ("10 16", 11)


def test_apply_streams_in_bounded_memory(saved_alignment, monkeypatch, rng):
    for module, name in ((word2vec, "BLOCK_BYTES"), (reader, "PREFIX_BYTES"), (stream, "BLOCK_BYTES")):
        monkeypatch.setattr(module, name, 1 << 13)
    large = Vectors([f"w{i}" for i in range(100_000)], rng.normal(size=(100_000, 16)))
    save_vectors(large, "large.vec")
    alignment = isogloss.load_alignment("a-b.iso")
    tracemalloc.start()
    alignment.apply("large.vec", "out.npy", "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.matrix.nbytes / 2
    assert np.allclose(np.load("out.npy"), alignment.map(large.matrix, "a"), atol=1e-6)


@pytest.mark.parametrize("name", ["x.vec", "x.bin", "x.npy", "x.csv", "x.tsv", "x.jsonl", "x.parquet"])
@given(word=st.text(list("a\r\n\0\t,'=\"\udcff"), min_size=1, max_size=3).map("b{}c".format))
def test_word_is_rejected_or_round_trips(name, word):
    try:
        save_vectors(Vectors(["one", word, "two"], MATRIX), name)
    except InputError:
        assert not word.isprintable()
    else:
        assert load_vectors(name).words == ["one", word, "two"]


@pytest.mark.parametrize("options", [{}, {"header": "my vectors", "fmt": "%10.4f"}, {"delimiter": ","}, {"fmt": "%g"}])
def test_bare_numbers_keep_their_first_column(options):
    np.savetxt("x.txt", MATRIX, **options)
    assert np.array_equal(load_vectors("x.txt").matrix, MATRIX)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("meta.tsv", "word\tcount\nthe\t9\nof\t8\nand\t7\n"),
        ("vocab.txt", "the 9\nof 8\nand 7\n"),
        ("vocab.txt", "and 2\nthe 0\nof 1\n"),
        ("vocab.txt", "word\nthe\nof\nand\n"),
        ("vocab.txt", "the \nof \nand \n"),
        ("vocab.csv", ",0\n0,the\n1,of\n2,and\n"),
        ("vocab.json", '{"and": 2, "of": 1, "the": 0}'),
        ("tokenizer.json", '{"added_tokens": [{"id": 2, "content": "and"}], "model": {"vocab": {"the": 0, "of": 1}}}'),
    ],
)
def test_word_list_formats_give_keys_in_row_order(name, content):
    np.savetxt("vecs.tsv", MATRIX, delimiter="\t")
    Path(name).write_text(content)
    assert load_vectors("vecs.tsv", words=name).words == ["the", "of", "and"]


def test_list_with_one_word_too_many_is_not_shifted():
    np.save("x.npy", MATRIX)
    Path("x.words").write_text("a\t9\nthe\t8\nof\t7\nand\t6\n")
    with pytest.raises(InputError, match="lists 4 words"):
        load_vectors("x.npy")


def test_npz_and_bfloat16_are_read():
    import torch
    from safetensors.torch import save_file

    np.savez("x.npz", words=["the", "of", "and"], counts=[9, 8, 7], vectors=MATRIX)
    assert load_vectors("x.npz").fingerprint == load_content(CLEAN).fingerprint
    save_file({"in": torch.tensor(MATRIX).bfloat16(), "out": torch.eye(3)}, "x.safetensors")
    with pytest.raises(InputError, match="Choose one with --column"):
        load_vectors("x.safetensors")
    np.testing.assert_allclose(load_vectors("x.safetensors", column="in").matrix, MATRIX, rtol=0.01)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archive_readme_is_skipped(kind):
    Path("model").mkdir()
    for name, content in {"README": b"Hello", "meta.json": b"{}", "model.txt": CLEAN, "model.bin": b"..."}.items():
        Path("model", name).write_bytes(content)
    assert np.array_equal(load_vectors(shutil.make_archive("x", kind, "model")).matrix, MATRIX)


def test_compressed_fasttext_model_is_read(gensim):
    model = gensim.FastText([["dog", "cat"]] * 9, vector_size=4, min_count=1, bucket=50, workers=1)
    gensim.fasttext.save_facebook_model(model, "model.bin")
    packed = load_content(gzip.compress(Path("model.bin").read_bytes()), "model.bin.gz")
    assert packed.fingerprint == load_vectors("model.bin").fingerprint


def test_supervised_fasttext_model_is_named():
    with pytest.raises(InputError, match="supervised fastText model"):
        load_content(np.int32([793712314, 12, 16, 5, 5, 1, 5, 1, 3, 3, 0]).tobytes(), "lid.ftz")


def test_alphabetical_file_is_not_truncated(sample, caplog):
    save_vectors(sample[0].select(np.argsort(sample[0].words[:2000])), "x.vec")
    assert len(load_vectors("x.vec", max_words=100)) == 2000
    assert "alphabetical order" in caplog.text
    assert load_vectors("x.vec", max_words=100, frequencies="en").words == sample[0].words[:100]


@pytest.mark.parametrize(
    ("language", "words"),
    [
        ("hr", ["kuća", "je"]),
        ("sr", ["кућа", "је"]),
        ("no", ["hus", "og"]),
        ("tl", ["aso", "ang"]),
        ("en", ["dog_NOUN", "▁The"]),
    ],
)
def test_frequencies_match_alias_codes_and_tagged_words(language, words):
    save_vectors(Vectors(["qqqzzz", *words], MATRIX), "x.vec")
    assert load_vectors("x.vec", frequencies=language).words == [*words[::-1], "qqqzzz"]


def test_large_matrix_stays_in_its_file_and_precision(monkeypatch, rng):
    monkeypatch.setattr(reader, "MIN_MAPPED_BYTES", 0)
    np.save("x.npy", matrix := rng.normal(size=(50_000, 128)).astype(np.float16))
    tracemalloc.start()
    vectors = load_vectors("x.npy").select(np.arange(50_000)[::-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < matrix.nbytes / 2
    assert np.array_equal(vectors.rows[:2], matrix[:-3:-1])
