"""A data set of one language: pairs of fastText models of one text, which differ in one training parameter."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from isogloss.core.errors import InputError, import_optional, make_unknown_name_error
from isogloss.core.progress import Progress, ProgressCallback
from isogloss.core.vectors import Vectors
from isogloss.formats.files.inputs import open_decompressed
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.formats.tables.table_io import write_sheet
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.vectors.writer import save_vectors
from isogloss.studies.dataset import Dataset, split_pair
from isogloss.studies.results import compute_file_digest

MAX_VOCABULARY_SIZE = 10_000  # as in Ramírez et al. 2020
MIN_VOCABULARY_SIZE = 50  # a smaller text is rejected; set by hand
FASTTEXT_DEFAULTS = {"vector_size": 100, "sg": 1, "window": 5, "min_count": 5, "sample": 1e-4, "alpha": 0.05, "seed": 1}
MODEL_OVERRIDES: dict[str, dict[str, Any]] = {
    "skipgram": {},
    "reseeded": {"seed": 2},
    "window2": {"window": 2},
    "window10": {"window": 10},
    "cbow": {"sg": 0},
    "half1": {"half": 0},
    "half2": {"half": 1},
}


@dataclass(frozen=True)
class _Sentences:
    """The lower-cased words of each line of `text_path`. `half` selects even (0), odd (1) or all (None) lines."""

    text_path: Path
    half: int | None

    def __iter__(self) -> Iterator[list[str]]:
        with open_decompressed(self.text_path) as file:
            for line in islice(file, self.half, None, 1 if self.half is None else 2):
                yield re.findall(r"[^\W\d_]+", line.decode("utf-8", "replace").lower())


def train_dataset(text_path: Path, pairs: Sequence[str], output_directory: Path, progress: ProgressCallback) -> Dataset:
    """Return a data set in `output_directory` with the models that `pairs` name, and train those that it lacks.

    The names are keys of `MODEL_OVERRIDES`. In both dictionaries, each word translates to itself.
    """
    directory = output_directory / f"vectors-{compute_file_digest(text_path)[:12]}"
    (directory / "dictionaries").mkdir(parents=True, exist_ok=True)
    names = list(dict.fromkeys(name for pair in pairs for name in split_pair(pair)))
    if unknown_names := set(names) - MODEL_OVERRIDES.keys():
        raise make_unknown_name_error("model", min(unknown_names), MODEL_OVERRIDES)
    if not (vocabulary_path := directory / "words.txt").exists():
        with open_atomic_output(vocabulary_path) as file:
            file.write("\n".join(_select_shared_vocabulary(text_path)).encode())
    words = vocabulary_path.read_text(encoding="utf-8").split("\n")
    for done_count, name in enumerate(names):
        if not (path := directory / f"{name}.bin").exists():
            progress(Progress("training vectors", done_count, len(names)))
            vectors = _train_model(text_path, **MODEL_OVERRIDES[name])
            save_vectors(vectors.select(np.array([vectors.vocabulary.exact[word] for word in words])), path)
    for name in (f"{pair}.{split}.tsv" for pair in pairs for split in ("train", "test")):
        write_sheet(directory / "dictionaries" / name, ("source", "target"), [(word, word) for word in words])
    return Dataset.from_directory(directory)


def _select_shared_vocabulary(text_path: Path) -> list[str]:
    """Return the most frequent words among those that reach fastText's `min_count` in both halves of the text.

    At most `MAX_VOCABULARY_SIZE` are returned. Fewer than `MIN_VOCABULARY_SIZE` raise InputError.
    """
    first, second = (Counter(chain.from_iterable(_Sentences(text_path, half))) for half in (0, 1))
    min_count = FASTTEXT_DEFAULTS["min_count"]
    words = [word for word, _ in (first + second).most_common() if min(first[word], second[word]) >= min_count]
    if len(words) < MIN_VOCABULARY_SIZE:
        raise InputError(
            f"{text_path} must have {MIN_VOCABULARY_SIZE} words that occur {min_count} times in each half, "
            f"got {len(words)}."
        )
    return words[:MAX_VOCABULARY_SIZE]


def _train_model(text_path: Path, half: int | None = None, **overrides: int) -> Vectors:
    """Return fastText vectors trained with `overrides` of the defaults. gensim is reproducible only with one worker."""
    models = import_optional("gensim.models", extra="gensim")
    model = models.FastText(_Sentences(text_path, half), workers=1, bucket=200_000, **FASTTEXT_DEFAULTS | overrides)
    return as_vectors(model.wv, "trained")
