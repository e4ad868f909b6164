"""Training vectors from raw text."""

import gzip
import json
import logging
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_limits

import isogloss
from isogloss.core.progress import ignore_progress
from isogloss.training import cooccurrence, corpus, factorization, phrases, subwords, text_reader
from isogloss.training.tokenizer import SEGMENT_END, split_words
from tests.spaces import normalize_rows
from tests.texts import make_sentences, make_words, write_text

WORDS = make_words(200)
SENTENCES = make_sentences(WORDS, 3000, seed=1)


def tokenize_segments(segments):
    return corpus.tokenize_corpus([segments], ignore_progress)


def count_words(tokens):
    return Counter(dict(zip(tokens.words, tokens.counts.tolist())))


def read_all_segments(path):
    return [segment.strip() for batch in text_reader.read_segments(Path(path)) for segment in batch if segment.strip()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Record_NN, _italic_", ["record_nn", "italic"]),
        ("didn’t pay 3.14—e.g. well-known", ["didn't", "pay", "3.14", "e.g", "well", "known"]),
        ("Cafe\u0301 Stra\xadße", ["café", "straße"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("日本語 の コーヒー。 ภาษา ไทย", ["日本語", "の", "コーヒー", "ภาษา", "ไทย"]),
        ("«Ёлка» مرحبا", ["ёлка", "مرحبا"]),
    ],
)
def test_text_is_split_at_unicode_word_boundaries(text, expected):
    assert [word for word in split_words(text) if word] == expected


def test_productive_clitics_are_split_and_other_apostrophes_are_kept():
    counts = count_words(tokenize_segments([f"{word} l'{word} aujourd'hui hui" for word in WORDS]))
    assert (counts["l"], counts[WORDS[0]], counts["aujourd'hui"]) == (200, 2, 200)


def test_collocations_are_joined_but_not_across_punctuation():
    endings = ["source code", "système de fichiers", "full, stop", "de"] * 30
    segments = [*SENTENCES, *(f"{WORDS[i]} {ending}" for i, ending in enumerate(endings)), "source"]
    counts = count_words(phrases.join_phrases(tokenize_segments([*segments, *["de."] * 500]), 5))
    assert (counts["source_code"], counts["système_de_fichiers"], counts["source"], counts["full"]) == (30, 30, 1, 30)


@pytest.mark.parametrize("window", [1, 4])
def test_cooccurrence_counts_match_a_naive_loop(monkeypatch, window):
    monkeypatch.setattr(cooccurrence, "BLOCK_SLOTS", 1000)
    monkeypatch.setattr(cooccurrence, "SUBSAMPLING_THRESHOLD", 3e-3)
    tokens = tokenize_segments(SENTENCES[:150]).select_frequent_words(2)
    counter, ids = cooccurrence.CooccurrenceCounter(tokens, window, 100), np.concatenate(list(tokens))
    expected = np.zeros((len(tokens.words),) * 2)
    for segment in np.split(ids, np.flatnonzero(ids == SEGMENT_END) + 1):
        for center, word in enumerate(segment := segment[:-1]):
            for side in (segment[:center][::-1], segment[center + 1 :]):
                weights = counter.token_weights[side := side[: cooccurrence.MAX_SPAN_FACTOR * window]]
                np.add.at(expected[word], side, weights * (1 - (np.cumsum(weights) - weights) / window).clip(0))
    blocks = [sparse.csr_array(counter.count_block(b)[::-1], (b.stop - b.start, 100)) for b in counter.blocks]
    assert len(blocks) > 2
    np.testing.assert_allclose(sparse.vstack(blocks).toarray(), expected[:, :100], atol=1e-4)


def test_randomized_svd_matches_the_exact_svd(rng):
    matrix = (rng.normal(size=(300, 80)) * 0.8 ** np.arange(80) @ rng.normal(size=(80, 200))).astype(np.float32)
    rows = matrix @ factorization.fit_projection(sparse.csr_array(matrix), 8, rng, ignore_progress)
    u, s, _ = np.linalg.svd(matrix)
    np.testing.assert_allclose(abs(rows), abs(u[:, :8] * s[:8] ** factorization.SINGULAR_VALUE_EXPONENT), atol=1e-2)


def test_rare_word_moves_toward_its_frequent_relative(rng):
    words, matrix = ["walking", "walked", *WORDS], rng.normal(size=(202, 40)).astype(np.float32)
    before = normalize_rows(matrix)
    subwords.smooth_by_subwords(matrix, words, np.array([5000, 5, *[50] * 200]))
    assert matrix[1] @ before[0] > 0.5 > abs(before[1] @ before[0])
    assert np.vecdot(matrix, before)[[0, *range(2, 202)]].mean() > 0.98


def test_vectors_of_two_generated_languages_can_be_aligned():
    other_words = make_words(200, seed=1)
    source = isogloss.train_vectors(write_text("a.txt", make_sentences(WORDS, 10_000, 1)), dimensions=16)
    target = isogloss.train_vectors(write_text("b.txt", make_sentences(other_words, 10_000, 2)), dimensions=16)
    pairs = list(zip(WORDS, other_words))
    assert isogloss.align(source, target, dictionary=pairs[::2], method="procrustes").evaluate(pairs[1::2]).p_at_1 > 0.5


def test_words_are_in_frequency_order_above_min_count():
    counts = Counter(" ".join(SENTENCES).lower().replace(".", "").split())
    vectors = isogloss.train_vectors(write_text("a.txt", SENTENCES), min_count=100)
    assert (vectors.name, vectors.words) == ("a", [word for word, count in counts.most_common() if count >= 100])


def test_result_is_independent_of_threads_chunks_and_packaging(monkeypatch):
    with threadpool_limits(1):
        expected = isogloss.train_vectors(write_text("a.txt", SENTENCES), dimensions=16)
    Path("a.txt.gz").write_bytes(gzip.compress(Path("a.txt").read_bytes()))
    Path("utf16.txt").write_text("\r\n".join(SENTENCES), encoding="utf-16")
    write_text("a.csv", ["id,text", *(f"{number},{sentence}" for number, sentence in enumerate(SENTENCES))])
    write_text("parts", SENTENCES, file_count=7)
    Path("parts/.DS_Store").write_bytes(b"\0\1")
    monkeypatch.setattr(text_reader, "BLOCK_CHARACTERS", 10_000)
    monkeypatch.setattr(corpus, "CHUNK_TOKENS", 5000)
    for path in ("a.txt.gz", "utf16.txt", "a.csv", "parts"):
        with threadpool_limits(3):
            assert isogloss.train_vectors(path, dimensions=16).fingerprint == expected.fingerprint, path
    assert isogloss.train_vectors("a.txt", dimensions=16, seed=1).fingerprint != expected.fingerprint


def test_words_beyond_the_fitted_rows_get_the_same_projection(monkeypatch):
    monkeypatch.setattr(factorization, "CONTEXT_VOCABULARY_SIZE", 150)
    tokens = tokenize_segments(SENTENCES).select_frequent_words(5)
    expected = normalize_rows(factorization.compute_embeddings(tokens, 8, 5, 0, ignore_progress))
    monkeypatch.setattr(cooccurrence, "BLOCK_SLOTS", 2000)
    rows = normalize_rows(factorization.compute_embeddings(tokens, 8, 5, 0, ignore_progress))
    assert np.corrcoef((rows[160:] @ rows.T).ravel(), (expected[160:] @ expected.T).ravel())[0, 1] > 0.9


def test_named_column_of_a_table_is_read(run_cli):
    write_text("a.jsonl", [json.dumps({"en": s, "other": {"body": s[::-1]}}) for s in SENTENCES[:500]])
    assert run_cli("train a.jsonl --text-column other.body -o a.bin").status == 0
    assert WORDS[0][::-1] in isogloss.load_vectors("a.bin")


def test_hard_wrapped_paragraphs_are_single_segments():
    paragraphs = [textwrap.fill(" ".join(SENTENCES[start : start + 5])) for start in range(0, 50, 5)]
    Path("wrapped.txt").write_text("\n\n".join(paragraphs))
    assert read_all_segments("wrapped.txt") == paragraphs


def test_line_longer_than_a_block_is_cut_between_words(monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK_CHARACTERS", 100)
    segments = read_all_segments(write_text("line.txt", [" ".join(WORDS)]))
    assert (" ".join(segments).split(), max(map(len, segments)) < 200) == (WORDS, True)


def test_stray_invalid_byte_is_skipped_with_a_warning(caplog):
    Path("a.txt").write_bytes("\n".join(SENTENCES).encode() + b"\xff")
    with caplog.at_level(logging.WARNING):
        assert set(isogloss.train_vectors("a.txt")) >= set(WORDS)
    assert "skipped 1 characters" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "too short"),
        (b"one two three", "too short"),
        (b"%PDF\0\1\2", "binary file"),
        ("un été à la forêt".encode("latin-1"), "not UTF-8"),
        ("我们今天去图书馆看书，然后回家吃饭。".encode(), "must be segmented"),
        ("ภาษาไทยเป็นภาษาที่ไม่มีช่องว่าง ระหว่างคำ".encode(), "must be segmented"),
    ],
)
def test_unusable_text_is_rejected_without_output(run_cli, content, message):
    Path("bad.txt").write_bytes(content)
    result = run_cli("train bad.txt -o out.bin")
    assert (result.status, message in result.err, Path("out.bin").exists()) == (2, True, False)


def test_segmented_chinese_keeps_its_words():
    words = [chr(0x4E00 + index) + chr(0x5E00 + index) for index in range(200)]
    assert set(isogloss.train_vectors(write_text("zh.txt", make_sentences(words, 2000, seed=0)))) >= set(words)


def test_command_writes_the_vectors_and_never_overwrites_its_input(run_cli):
    write_text("a.txt", SENTENCES)
    assert run_cli("train a.txt -o a.bin --dimensions 12 --window 2 --min-count 50 --seed 3").status == 0
    expected = isogloss.train_vectors("a.txt", dimensions=12, window=2, min_count=50, seed=3)
    assert isogloss.load_vectors("a.bin").fingerprint == expected.fingerprint
    write_text("parts", SENTENCES, file_count=2)
    for arguments in ("a.txt -o a.txt", "parts -o parts/000.txt", "missing.txt -o b.bin"):
        assert run_cli(f"train {arguments}").status == 2, arguments
