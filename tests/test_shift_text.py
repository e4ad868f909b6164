"""Semantic shift between periods that are given as text."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import false_discovery_control, norm

import isogloss
from isogloss.semantic_shift import contexts, permutation, text_periods
from isogloss.training import corpus, text_reader
from tests.texts import make_sentences, make_words, swap_words, write_text

WORDS = make_words(200)
SWAPPED = swap_words(WORDS, (10, 40), (60, 90))
CHANGED = {WORDS[index] for index in (10, 40, 60, 90)}


def write_period(name, words, seed, sentence_count=2000, file_count=None):
    return write_text(name, make_sentences(words, sentence_count, seed), file_count)


def list_marked_words(*periods):
    return {entry.word for entry in isogloss.shift(*periods, text=True) if entry.is_beyond_noise}


@pytest.mark.parametrize(("file_count", "sentence_count"), [(None, 2000), (25, 2000), (None, 12_000)])
def test_planted_changes_are_marked_and_rank_first(file_count, sentence_count):
    before = write_period("a", WORDS, 1, sentence_count, file_count)
    shifts = isogloss.shift(before, write_period("b", SWAPPED, 2, 2000, file_count), text=True)
    assert {entry.word for entry in shifts[:4] if entry.is_beyond_noise and entry.q_value <= 0.05} == CHANGED
    assert shifts[4].score < shifts[3].score / 3


@pytest.mark.parametrize("sentence_count", [1000, 8000])
def test_samples_of_one_distribution_have_no_marked_words(sentence_count):
    for seed in range(3):
        assert not list_marked_words(write_period("a", WORDS, seed, sentence_count), write_period("b", WORDS, 9, 1000))


def test_usage_peculiar_to_one_document_is_noise():
    before, after = (write_period(name, WORDS, seed, file_count=20) for seed, name in enumerate("ab"))
    write_text(after / "peculiar.txt", [s for s in make_sentences(SWAPPED, 3000, 5) if WORDS[10] in s.lower()])
    assert WORDS[10] not in list_marked_words(before, after)


def test_change_is_dated_across_a_period_without_the_word():
    vocabularies = WORDS, WORDS, [word.replace(WORDS[10], "absent") for word in WORDS], SWAPPED
    periods = [write_period(f"{1900 + seed}.txt", words, seed) for seed, words in enumerate(vocabularies)]
    changed, stable = isogloss.shift(*periods, text=True, follow=[WORDS[10].upper(), WORDS[0]])
    assert (changed.since, changed.until, stable.is_beyond_noise) == ("1901", "1903", False)
    assert [(p.name, p.is_beyond_noise, p.distance > 0.5) for p in changed.path] == [
        ("1900", False, False),
        ("1901", False, False),
        ("1903", True, True),
    ]


def test_counts_and_examples_come_from_their_own_period(monkeypatch):
    monkeypatch.setattr(text_reader, "BLOCK_CHARACTERS", 10_000)
    monkeypatch.setattr(corpus, "CHUNK_TOKENS", 3000)
    monkeypatch.setattr(text_periods, "BLOCK_ELEMENTS", 500_000)
    old_sense, new_sense = make_sentences(WORDS, 2000, 2), make_sentences(SWAPPED, 2000, 3)
    texts = make_sentences(WORDS, 2000, 1), old_sense + new_sense
    (entry,) = isogloss.shift(*map(write_text, "ab", texts, strict=True), text=True, follow=[WORDS[10]])
    for period, sentences, expected_examples in zip(entry.path, texts, (texts[0], new_sense)):
        count = " ".join(sentences).lower().count(WORDS[10])
        assert (period.occurrences, period.frequency) == (count, pytest.approx(1e5 * count / len(sentences)))
        assert len(period.examples) == 2
        assert all(example in expected_examples and WORDS[10] in example.lower() for example in period.examples)


def test_context_vectors_match_a_naive_sum(rng):
    tokens, basis = np.append(rng.integers(-1, 15, 200), -1).astype(np.int32), rng.normal(size=(15, 7)).astype("f")
    positions, window = np.flatnonzero(tokens >= 0), contexts.CONTEXT_WINDOW
    actual, segments = np.zeros((len(positions), 7), np.float32), np.cumsum(tokens < 0)
    contexts.add_context_vectors(tokens, positions, basis, np.arange(len(positions)), actual)
    for row, center in zip(actual, positions):
        is_context = (segments == segments[center]) & (tokens >= 0) & (tokens != tokens[center])
        expected = (is_context * (window + 1 - abs(np.arange(201) - center)).clip(0)) @ basis[tokens]
        np.testing.assert_allclose(row, expected / (np.linalg.norm(expected) or 1), atol=1e-5)


def test_gram_statistics_match_recomputed_means(rng):
    counts = rng.integers(1, 6, (3, 12)).astype(np.float32)
    sums, assignments = rng.normal(size=(3, 12, 5)).astype(np.float32), permutation.draw_assignments(5, 7, (0,))
    squares = np.zeros((3, assignments.shape[1]))
    for column, is_earlier in enumerate(assignments.T > 0):
        n, m = counts[:, is_earlier].sum(1), counts[:, ~is_earlier].sum(1)
        difference = sums[:, is_earlier].sum(1) / n[:, None] - sums[:, ~is_earlier].sum(1) / m[:, None]
        squares[:, column] = (difference**2).sum(1) * n * m / (n + m)
    roots = np.cbrt(squares)
    expected = (roots - roots.mean(axis=1, keepdims=True)) / roots.std(axis=1, keepdims=True)
    np.testing.assert_allclose(permutation.run_permutations(sums, counts, assignments), expected, atol=1e-3)


def test_q_values_match_benjamini_hochberg_under_a_normal_null(rng):
    statistics = rng.normal(size=(2000, 1 + permutation.PERMUTATION_COUNT))
    statistics[:100, 0] += 4
    q_values = permutation.NullDistribution.from_statistics(statistics).compute_q_values(statistics[:, 0])
    expected = false_discovery_control(norm.sf(statistics[:, 0]))
    np.testing.assert_allclose(q_values[expected < 0.9], expected[expected < 0.9], atol=0.02)


def test_command_reports_the_rate_and_keeps_sentences_as_text(run_cli):
    for name, words, seed in ("old", WORDS, 1), ("new", SWAPPED, 2):
        write_text(f"{name}.txt", [f"=<i> {sentence}" for sentence in make_sentences(words, 2000, seed)])
    command = f"shift --text 1900=old.txt 2000=new.txt --word {WORDS[10]}"
    result = run_cli(f"{command} --json -o out.html")
    (entry,) = json.loads(result.out)
    assert (entry["since"], entry["is_beyond_noise"], "false discovery rate of 5%" in result.err) == (
        "1900",
        True,
        True,
    )
    page = Path("out.html").read_text(encoding="utf-8")
    assert ("<i>" in page, "=&lt;i&gt;" in page, f"<mark>{WORDS[10]}</mark>" in page.lower()) == (False, True, True)
    run_cli(f"{command} -o out.csv")
    (row,) = csv.DictReader(Path("out.csv").read_text(encoding="utf-8").splitlines())
    assert (row["example in 2000"][:5], int(row["occurrences in 2000"])) == ("'=<i>", entry["path"][1]["occurrences"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.txt empty.txt", "empty.txt is too short"),
        ("a.txt missing.txt", "no such file"),
        ("a.txt other.txt", "No word occurs"),
        ("a.txt a.txt --word qqq", "occurs too rarely"),
        ("a.txt a.txt --max-words 5", "only without it"),
    ],
)
def test_unusable_periods_are_rejected(run_cli, arguments, message):
    write_period("a.txt", WORDS, 1, 500), write_period("other.txt", make_words(200, 1), 1, 500)
    Path("empty.txt").touch()
    result = run_cli(f"shift --text {arguments}")
    assert (result.status, message in result.err) == (2, True)
