"""Semantic shift between periods that are given as vectors."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss import Vectors
from tests.spaces import make_rotation, normalize_rows
from tests.texts import make_words

SWAPS = {2: (100, 900), 3: (300, 1200)}  # period: the rows that are swapped from then on


@pytest.fixture(scope="module")
def periods(sample):
    rng, words = np.random.default_rng(0), ["=1+1", "<b>", *sample[0].words[2:2000]]
    rows, spaces = normalize_rows(sample[0].matrix[:2000]), []
    for period in range(5):
        if period in SWAPS:
            rows = rows.copy()
            rows[list(SWAPS[period])] = rows[list(SWAPS[period][::-1])]
        noisy = rows + np.linspace(0.01, 0.03, 2000)[:, None] * rng.normal(size=rows.shape)
        spaces.append(Vectors(words, noisy @ make_rotation(300, rng), str(1900 + 10 * period)))
    return spaces


def test_planted_changes_are_dated_and_only_they_are_beyond_noise(periods):
    shifts, words = isogloss.shift(*periods, top=30), periods[0].words
    expected = {words[row]: (periods[t - 1].name, periods[t].name) for t, rows in SWAPS.items() for row in rows}
    assert {entry.word: (entry.since, entry.until) for entry in shifts if entry.is_beyond_noise} == expected
    assert not any(entry.is_beyond_noise for entry in isogloss.shift(*periods[:2]))


def test_followed_word_has_its_neighbours_in_each_period_that_has_it(periods):
    word, later = periods[0].words[100], [periods[0].select(np.arange(101, 2000)), *periods[1:]]
    changed, stable = isogloss.shift(*later, follow=[word.upper(), "water"], words=500)
    assert [(entry.name, entry.is_beyond_noise) for entry in changed.path] == [
        ("1910", False),
        ("1920", True),
        ("1930", False),
        ("1940", False),
    ]
    assert not set(changed.path[0].neighbours) & set(changed.path[1].neighbours)
    assert (stable.word, stable.is_beyond_noise) == ("water", False)


def test_slow_drift_is_found_between_the_first_period_and_the_last(sample, rng):
    rows, spaces = normalize_rows(sample[0].matrix[:2000]), []
    for fraction in np.linspace(0, 1, 10):
        changed = rows + 0.03 * rng.normal(size=rows.shape)
        changed[500] += fraction * (rows[1500] - rows[500])
        spaces.append(Vectors(sample[0].words[:2000], changed, f"{fraction:.1f}"))
    first = isogloss.shift(*spaces)[0]
    assert (first.word, first.since, first.until, first.is_beyond_noise) == (sample[0].words[500], "0.0", "1.0", True)


def test_command_writes_a_table_and_a_page_in_which_words_stay_text(periods, run_cli):
    for space in periods:
        isogloss.save_vectors(space, f"{space.name}.bin")
    line = f"shift {' '.join(f'{space.name}.bin' for space in periods)} --word =1+1 --word <b>"
    assert [run_cli(f"{line} -o {name}").status for name in ("out.csv", "out.html")] == [0, 0]
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [(row["word"], bool(row["neighbours in 1940"])) for row in rows] == [("'=1+1", True), ("<b>", True)]
    assert "<h3>&lt;b&gt;</h3>" in Path("out.html").read_text()
    assert len(json.loads(run_cli(f"{line} --json").out)[0]["path"]) == 5
    assert "No period has a vector for 'qqqzzz'" in run_cli(f"{line} --word qqqzzz").err


def test_all_words_of_an_alphabetical_vocabulary_are_compared(rng):
    words, before = sorted(make_words(1000)), rng.normal(size=(1000, 24))
    after = before + 0.1 * rng.normal(size=before.shape)
    after[[900, 950]] = after[[950, 900]]
    shifts = isogloss.shift(Vectors(words, before), Vectors(words, after), words=500)
    assert {entry.word for entry in shifts if entry.is_beyond_noise} == {words[900], words[950]}


def test_change_is_found_across_a_period_without_the_word(periods):
    word, other_rows = periods[0].words[100], np.delete(np.arange(2000), 100)
    gapped = [space.select(other_rows) if index in {0, 2} else space for index, space in enumerate(periods)]
    (entry,) = isogloss.shift(*gapped, follow=[word])
    assert (entry.since, entry.until, entry.is_beyond_noise, entry.q_value) == ("1910", "1930", True, None)
    assert [(p.name, p.distance > 0.5) for p in entry.path] == [("1910", False), ("1930", True), ("1940", True)]


def test_heavy_tailed_noise_is_not_marked(rng):
    rows = rng.normal(size=(3000, 48))
    noisy = rows + 0.3 * rng.exponential(size=(3000, 1)) * rng.normal(size=rows.shape)
    shifts = isogloss.shift(*(Vectors(make_words(3000), matrix) for matrix in (rows, noisy)))
    assert (shifts[0].score > 5, sum(entry.is_beyond_noise for entry in shifts)) == (True, 0)
