"""The fast paths of reading and of word lookup, compared with naive versions."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from isogloss.core.keys import Words, normalize_case, normalize_tokens
from isogloss.formats.vectors.float_text_kernels import IRREGULAR, read_lines

WORDS = st.text("abA1_ éÉ\n", min_size=1, max_size=3)


@settings(max_examples=300)
@given(st.lists(st.from_regex(r"-?[0-9:]{1,2}\.[0-9]{0,10}(e-0[0-9]|[:/é])?", fullmatch=True), min_size=1, max_size=4))
def test_read_lines_equals_float_or_marks_line_as_irregular(fields):
    text = np.frombuffer(f"word {' '.join(fields)}\n".encode(), np.uint8)
    matrix, word_ends = np.empty((1, len(fields)), np.float32), np.empty(1, np.int64)
    read_lines(text, matrix, np.empty(2, np.int64), word_ends)
    if set("".join(fields)) & set(":/é"):
        assert word_ends[0] == IRREGULAR
    else:
        assert (word_ends[0], matrix[0].tolist()) == (4, np.float32(list(map(float, fields))).tolist())


@settings(max_examples=300)
@given(st.lists(WORDS, min_size=1, max_size=30), WORDS)
def test_find_returns_first_row_under_strictest_matching_normalization(words, key):
    def fold_case(word):
        return normalize_case(word).rstrip() or word

    normalizations = str, fold_case, lambda word: normalize_tokens([word])[0]
    rows = (row for normalize in normalizations for row, word in enumerate(words) if normalize(word) == normalize(key))
    assert Words(words).find(key) == next(rows, None)
