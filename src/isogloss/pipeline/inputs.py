"""Validation and conversion of the caller's spaces, known pairs and initial alignment."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np

from isogloss.alignment.result import Alignment, load_alignment
from isogloss.alignment.serialization import is_alignment
from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.core.keys import RowNumbers, Words
from isogloss.core.pairs import Pairs
from isogloss.core.vectors import Vectors, as_numbers, find_invalid_row
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.vectors.matrices import read_matrix
from isogloss.formats.wordlists.dictionary_reader import DictionaryLike, as_dictionary
from isogloss.normalize import make_linear_transform
from isogloss.solve.joint_problem import Names, Transforms
from isogloss.solve.row_index import RowIndex, to_local_pairs, to_parent_pairs
from isogloss.starts.spelling import find_identical_strings

log = logging.getLogger(__name__)

type Dictionaries = DictionaryLike | Mapping[tuple[str, ...], DictionaryLike | Sequence[Dictionary]]

MIN_ROW_COUNT = 10  # usable rows that a space needs; set by hand


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with each repeated name suffixed by its 1-based position, or by the next unused number."""
    used_names, distinct_names = set(names), []
    for position, name in enumerate(names, 1):
        if names.count(name) > 1:
            name = next(numbered for n in count(position) if (numbered := f"{name}{n}") not in used_names)
        used_names.add(name)
        distinct_names.append(name)
    return distinct_names


def check_spaces(
    spaces: Sequence[object], existing_names: Sequence[str] = (), min_count: int = 2
) -> dict[str, Vectors]:
    """Convert `spaces` to `Vectors`, and return them by name. Unnamed ones are "source" and "target", or "spaceN".

    Raises:
        InputError: There are fewer than `min_count` (1 or 2) spaces, a name is in `existing_names`, or a space has
            too few usable rows or only parallel ones.
    """
    if len(spaces) < min_count:
        raise InputError(f"Expected at least {'two spaces' if min_count == 2 else 'one space'}, got {len(spaces)}.")
    numbered = [f"space{len(existing_names) + number}" for number in range(1, len(spaces) + 1)]
    default_names = ["source", "target"] if len(spaces) == 2 and not existing_names else numbered
    inputs = [as_vectors(space, name) for space, name in zip(spaces, default_names, strict=True)]
    names = deduplicate_names([vectors.name for vectors in inputs])
    for name, vectors in zip(names, inputs, strict=True):
        if name in existing_names or vectors.name in existing_names:
            raise InputError(f"The alignment already has a space named {vectors.name}. Give the new one another name.")
        sample = vectors.rows[vectors.usable_rows[:: 1 + len(vectors.usable_rows) // 1000]]
        if len(sample) < MIN_ROW_COUNT:
            raise InputError(
                f"{vectors.name} has {len(sample)} usable vectors (nonzero, with distinct keys); "
                f"at least {MIN_ROW_COUNT} are required."
            )
        if np.ptp(sample / np.linalg.norm(sample, axis=1, keepdims=True), axis=0).max() < 1e-5:
            raise InputError(f"The vectors of {vectors.name} must differ in direction, but all point the same way.")
    return {name: vectors.renamed(name) for name, vectors in zip(names, inputs, strict=True)}


def label_dictionaries(dictionaries: Dictionaries | None) -> list[tuple[tuple[str, ...], Dictionary]]:
    """Return each of `dictionaries` as (names, `Dictionary`), where names are its two spaces, or () if not given."""
    if dictionaries is None:
        return []
    items: Iterable[tuple[Any, Any]] = [((), dictionaries)]
    if isinstance(dictionaries, Mapping) and dictionaries and all(isinstance(key, tuple) for key in dictionaries):
        items = dictionaries.items()
    labelled = []
    for names, value in items:
        values = value if isinstance(value, list) and value and isinstance(value[0], Dictionary) else [value]
        labelled += [(tuple(names), as_dictionary(dictionary)) for dictionary in values]
    return labelled


def resolve_pairs(
    dictionaries: Sequence[tuple[tuple[str, ...], Dictionary]], paired: bool, spaces: Mapping[str, Vectors]
) -> dict[Names, Pairs]:
    """Return the known pairs of input rows, keyed by two names in the order of `spaces`.

    They come from the labelled `dictionaries` and, if `paired`, from `join_rows` of every two spaces. Only usable
    rows are paired.
    """
    edges = []
    for names, dictionary in dictionaries:
        if len(names or spaces) != 2 or len(set(names)) == 1:
            raise InputError(
                f"The dictionary {dictionary.name} must link two different spaces, got {', '.join(names or spaces)}. "
                "Name them, as in --dictionary en:de=FILE."
            )
        if unknown_names := [name for name in names if name not in spaces]:
            raise make_unknown_name_error("space", unknown_names[0], spaces)
        a, b = names or spaces
        pairs = dictionary.resolve(spaces[a].usable().vocabulary, spaces[b].usable().vocabulary, names=(a, b)).pairs
        edges.append((a, b, to_parent_pairs(pairs, RowIndex(spaces[a].usable_rows), RowIndex(spaces[b].usable_rows))))
    edges += [(a, b, join_rows(spaces[a], spaces[b])) for a, b in combinations(spaces, 2) if paired]
    known_pairs: dict[Names, Pairs] = {}
    for a, b, pairs in edges:
        if list(spaces).index(a) > list(spaces).index(b):
            a, b, pairs = b, a, pairs.reversed()
        known_pairs[a, b] = known_pairs[a, b] + pairs if (a, b) in known_pairs else pairs
    return known_pairs


def join_rows(a: Vectors, b: Vectors) -> Pairs:
    """Return the pairs of usable rows of `a` and `b` that have the same key, or if too few do, the same position.

    Too few means under half of the smaller space if either has words, and otherwise under `MIN_ROW_COUNT`.
    """
    vocabularies = a.vocabulary, b.vocabulary
    pairs = Pairs.of([]) if any(isinstance(keys, RowNumbers) for keys in vocabularies) else find_identical_strings(a, b)
    # Parallel word lists share some words by coincidence, whereas a shared id always denotes the same item.
    min_count = min(len(a), len(b)) / 2 if any(isinstance(keys, Words) for keys in vocabularies) else MIN_ROW_COUNT
    has_same_order = len(a) == len(b) and np.array_equal(pairs.source, pairs.target)
    join_column = "key"
    if len(pairs) < min_count or (has_same_order and isinstance(a.vocabulary, Words)):
        a_index, b_index = _build_file_indices(a, b)
        file_rows = np.sort(a_index.parent_rows)
        join_column, pairs = "position", to_local_pairs(Pairs(file_rows, file_rows), a_index, b_index)
    pairs = pairs[np.isin(pairs.source, a.usable_rows) & np.isin(pairs.target, b.usable_rows)]
    if not len(pairs):
        raise InputError(f"Cannot pair {a.name} and {b.name}: no {join_column} has a nonzero vector in both.")
    log.info(f"Paired {len(pairs):,} rows by {join_column}, of {len(a):,} in {a.name} and {len(b):,} in {b.name}.")
    return pairs


def _build_file_indices(*spaces: Vectors) -> list[RowIndex]:
    """Return the index of each space's rows within its file, after checking that positions are comparable."""
    for space in spaces:
        if space.origin and space.origin.frequencies:
            raise InputError(f"Cannot pair rows by position: --frequencies reorders the rows of {space.name}.")
    totals = [len(space) if space.file_rows is None else space.file_rows.total for space in spaces]
    if None in totals:
        name = spaces[totals.index(None)].name
        raise InputError(f"Cannot pair rows by position: only a part of {name} was read. Omit --max-words.")
    if len(set(totals)) > 1:
        row_counts = ", ".join(f"{space.name} has {total:,}" for space, total in zip(spaces, totals, strict=True))
        raise InputError(f"Paired spaces need the same keys or the same number of rows, but {row_counts}.")
    return [RowIndex(space.file_rows.positions if space.file_rows else np.arange(len(space))) for space in spaces]


def resolve_start(start: object, spaces: Mapping[str, Vectors]) -> Transforms | None:
    """Return the initial transform of each of `spaces`, or None if `start` is None.

    `start` is an `Alignment`, a matrix from the first of two spaces to the second, or the path of either.
    """
    if start is None:
        return None
    if isinstance(start, str | os.PathLike):
        start = load_alignment(start) if is_alignment(Path(start)) else read_matrix(Path(start))
    if isinstance(start, Alignment):
        names = {name: start.identify(vectors, by_name=not _is_default_name(name)) for name, vectors in spaces.items()}
        if len(set(names.values())) < len(names):
            raise InputError(f"Each input must match a different space of start, got {names}. Name them as start does.")
        start.trusts(*names.values())
        return {name: start.space(start_name).transform for name, start_name in names.items()}
    matrix, shape = as_numbers(start, "start"), tuple(vectors.dimensions for vectors in spaces.values())
    if len(spaces) != 2:
        raise InputError(f"A matrix as start requires exactly two spaces, got {len(spaces)}.")
    if matrix.shape != shape or find_invalid_row(matrix) is not None or not matrix.any():
        raise InputError(f"start must be a finite, nonzero matrix of shape {shape}, got one of shape {matrix.shape}.")
    return dict(zip(spaces, (make_linear_transform(matrix), ()), strict=True))


def _is_default_name(name: str) -> bool:
    """Return whether `name` is one that `check_spaces` derives from an argument's position."""
    return name in {"source", "target"} or (name.removeprefix("space").isdigit() and name.startswith("space"))
