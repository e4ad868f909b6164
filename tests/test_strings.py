"""The compact string array and its hash index, against a list and a dict."""

import pickle
import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from isogloss.core import strings
from isogloss.core.keys import Words
from isogloss.core.strings import HashIndex, StringArray

TEXTS = st.text("aA\né\udcff ", max_size=2)


def lower_all(texts):
    return [text.lower() for text in texts]


@given(st.lists(TEXTS, max_size=12), TEXTS, st.slices(12), st.booleans(), st.randoms())
def test_array_and_index_match_a_list(monkeypatch, texts, query, rows, has_collisions, random):
    monkeypatch.setattr(strings, "BLOCK_SIZE", 5)
    monkeypatch.setattr(strings, "hash", len if has_collisions else hash, raising=False)
    order = np.array(random.sample(range(len(texts)), len(texts)), np.int64)
    array = StringArray.from_strings(texts)
    for actual, expected in ((array, texts), (array.select_rows(order), [texts[row] for row in order])):
        assert (list(actual), actual[rows], [actual[row] for row in range(len(actual))]) == (
            expected,
            expected[rows],
            expected,
        )
        if actual.is_contiguous:
            assert actual.scan_for(query) == (expected.index(query) if query in expected else None)
        index, forms = HashIndex(actual, lower_all), lower_all(expected)
        assert index.find_row(query) == (forms.index(query) if query in forms else None)
        assert index.find_distinct_rows().tolist() == sorted(set(map(forms.index, forms)))


def test_pickled_index_finds_words_in_another_process():
    words = Words(["dog", "Cat"])
    assert words.find("cat") == 1
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).find('cat'))"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(words)).strip() == b"1"
