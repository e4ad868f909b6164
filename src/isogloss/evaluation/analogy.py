"""Word analogy: a is to b as c is to the word nearest b - a + c."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isogloss.compute import CsrMatrix, get_backend
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.wordlists.ratings import read_analogies
from isogloss.normalize import UNIT, apply_transform


class AnalogyCounts(NamedTuple):
    """Counts of analogy questions.

    Attributes:
        asked: The number of questions.
        answered: The number whose four words are all in the vocabulary.
        right: The number answered correctly.
    """

    asked: int
    answered: int
    right: int

    @classmethod
    def sum_counts(cls, counts: Iterable[AnalogyCounts]) -> AnalogyCounts:
        """Return the field-wise sum of `counts`, or zeros if it is empty."""
        return cls(*map(sum, zip((0, 0, 0), *counts, strict=True)))

    @property
    def coverage(self) -> float:
        """The fraction of questions that were answered, or NaN if there are none."""
        return self.answered / self.asked if self.asked else math.nan

    @property
    def accuracy(self) -> float:
        """The fraction of answers that were correct, or NaN if there are none."""
        return self.right / self.answered if self.answered else math.nan


@dataclass(frozen=True)
class AnalogyScores:
    """Question counts by category name. Categories whose names start with "gram" are syntactic."""

    categories: dict[str, AnalogyCounts]

    @property
    def total(self) -> AnalogyCounts:
        """The counts of all categories."""
        return AnalogyCounts.sum_counts(self.categories.values())

    @property
    def semantic(self) -> AnalogyCounts:
        """The counts of the categories that are not syntactic."""
        return AnalogyCounts.sum_counts(
            counts for name, counts in self.categories.items() if not name.startswith("gram")
        )

    @property
    def syntactic(self) -> AnalogyCounts:
        """The counts of the syntactic categories."""
        return AnalogyCounts.sum_counts(counts for name, counts in self.categories.items() if name.startswith("gram"))


def word_analogy(
    path: PathLike, vectors: object, *, lowercase: bool = False, encoding: str = "utf-8-sig", device: str = "cpu"
) -> AnalogyScores:
    """Return the coverage and accuracy of `vectors` on analogy questions, by category.

    The prediction for "a b c d" is the word other than a, b and c that is nearest by cosine to b - a + c, with all
    vectors at unit length. A question with an unknown word is skipped.

    Args:
        path: The questions in word2vec's format: a line ": name" starts a category, and other lines are "a b c d".
        vectors: The word vectors.
        lowercase: Convert the file's words to lower case. The lookup itself is case-sensitive.
        encoding: The text encoding of the file.
        device: The device that runs the search.
    """
    vectors = as_vectors(vectors, "vectors")
    backend, index = get_backend(device), vectors.vocabulary.exact
    rows = backend.to_device(apply_transform(UNIT, vectors.rows))
    category_counts = {}
    for category, questions in read_analogies(Path(path), encoding, lowercase).items():
        covered = [[index[word] for word in question] for question in questions if all(w in index for w in question)]
        operands, answers = np.hsplit(np.array(covered, np.int64).reshape(-1, 4), [3])
        queries = backend.multiply_sparse(CsrMatrix.from_row_lists(operands, [-1, 1, 1]), rows)
        nearest = backend.top_k(queries, rows, 4).indices  # at least one of four is not among the three operands
        prediction_ranks = (nearest[:, :, None] != operands[:, None, :]).all(axis=2).argmax(axis=1)
        is_correct = nearest[np.arange(len(nearest)), prediction_ranks] == answers[:, 0]
        category_counts[category] = AnalogyCounts(len(questions), len(covered), int(is_correct.sum()))
    return AnalogyScores(category_counts)
