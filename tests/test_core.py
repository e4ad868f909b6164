"""Tests of the validation helpers in `isogloss.core`."""

import re

import numpy as np
import pytest

from isogloss import InputError, Vectors
from isogloss.core.errors import check_count


@pytest.mark.parametrize("value", [1.5, 0, True, "2", None])
def test_check_count_error_names_parameter_constraint_and_value(value):
    with pytest.raises(InputError, match=re.escape(f"k must be an integer >= 1, got {value!r}.")):
        check_count("k", value, 1)


@pytest.mark.parametrize(
    ("words", "matrix", "message"),
    [
        ("ab", np.eye(2), "words must be a list, got str."),
        (["a"], np.ones((2, 3)), "one row for each word (1), got shape (2, 3)."),
        (["a"], [[1]], "vectors must have 2 to 8,192 dimensions, got 1."),
        (["a"], [[1j, 2]], "real numbers (got dtype complex128)."),
        (["a", "b"], [[1, 2], [2e15, 1]], "row 2 ('b') contains NaN or a value of magnitude >= 1e+15."),
    ],
)
def test_vectors_error_names_constraint_and_value(words, matrix, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Vectors(words, matrix)
