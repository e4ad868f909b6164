"""A directory of LANGUAGE.vec files, with PAIR.train.tsv and PAIR.test.tsv in a directory of dictionaries."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError
from isogloss.core.keys import Keys, normalize_tokens
from isogloss.formats.wordlists.dictionary_reader import load_dictionary

type Entries = list[tuple[str, str]]

NAME_FILE = "NAME"
VECTOR_SUFFIXES = (".vec", ".vec.gz", ".bin", ".npy")


@dataclass(frozen=True)
class Dataset:
    """The directories of a data set. Both are absolute, so that workers which share the file system find them."""

    directory: Path
    dictionary_directory: Path

    @classmethod
    def from_directory(cls, directory: Path, dictionary_directory: Path | None = None) -> Dataset:
        """Return the data set in `directory`. `dictionary_directory` defaults to its subdirectory "dictionaries"."""
        if not directory.is_dir():
            raise InputError(f"data must be a directory, got {directory}. `isogloss data pull` downloads a data set.")
        return cls(directory.resolve(), (dictionary_directory or directory / "dictionaries").resolve())

    @property
    def name(self) -> str | None:
        """The name under which `isogloss data pull` downloaded the data set, or None."""
        return (self.directory / NAME_FILE).read_text().strip() if (self.directory / NAME_FILE).is_file() else None

    def find_vector_paths(self, pair: str) -> list[Path]:
        """Return the source's and the target's vector file for a `pair` such as "en-de"."""
        candidates = ([self.directory / (name + suffix) for suffix in VECTOR_SUFFIXES] for name in split_pair(pair))
        return [_find_first_file(paths) for paths in candidates]

    def find_dictionary_paths(self, pair: str, with_training: bool) -> list[Path]:
        """Return the files that `load_test_dictionary` reads and, if `with_training`, the training file too."""
        paths = [_find_first_file(self._list_candidates(pair, "test"))]
        if _is_reversed(paths[0], pair):
            paths += filter(Path.is_file, self._list_candidates(pair, "train"))
        return [*paths, _find_first_file(self._list_candidates(pair, "train"))] if with_training else paths

    def load_test_dictionary(self, pair: str, vocabulary: Keys) -> Dictionary:
        """Return the test dictionary of `pair`, which is derived from the opposite direction's if it has no file.

        A file lists all translations of its source words, but only some of its target words' translations, and
        hardly any for a rare synonym. So each test word of the opposite direction contributes only its most frequent
        translation, by row index in the source `vocabulary`, whose gold translations come from both splits.
        """
        paths = self.find_dictionary_paths(pair, with_training=False)
        test, *training = (_load_oriented(path, pair) for path in paths)
        if not _is_reversed(paths[0], pair):
            return test
        candidates = defaultdict(list)
        for word, opposite_word in test:
            candidates[opposite_word].append((len(vocabulary) if (row := vocabulary.find(word)) is None else row, word))
        test_words = [min(words)[1] for words in candidates.values()]
        return Dictionary(_partition_entries(list(chain(test, *training)), test_words)[0], test.name)

    def load_training_dictionary(self, pair: str, test: Dictionary) -> Dictionary:
        """Return the training dictionary of `pair`, without the source words of `test` if either split is reversed."""
        paths = self.find_dictionary_paths(pair, with_training=True)
        training = _load_oriented(paths[-1], pair)
        if not any(_is_reversed(path, pair) for path in paths):
            return training
        if not (entries := _partition_entries(list(training), [word for word, _ in test])[1]):
            raise InputError(f"{paths[-1].name} has only test words for {pair}. Add both dictionaries of {pair}.")
        return Dictionary(entries, training.name)

    def _list_candidates(self, pair: str, split: Literal["train", "test"]) -> list[Path]:
        """Return the paths of `split` for `pair` and for the opposite direction, whether or not they exist."""
        return [self.dictionary_directory / f"{name}.{split}.tsv" for name in (pair, reverse_pair(pair))]


def split_pair(pair: str) -> tuple[str, str]:
    """Return the source and the target name of a `pair` such as "en-de"."""
    source, _, target = pair.partition("-")
    if not (source.isidentifier() and target.isidentifier()):
        raise InputError(f"A pair must be two names joined by a hyphen, such as 'en-de', got {pair!r}.")
    return source, target


def reverse_pair(pair: str) -> str:
    """Return the opposite direction of `pair`: "de-en" for "en-de"."""
    return "-".join(split_pair(pair)[::-1])


def _is_reversed(path: Path, pair: str) -> bool:
    """Return True if the dictionary file `path` belongs to the opposite direction of `pair`."""
    return not path.name.startswith(f"{pair}.")


def _load_oriented(path: Path, pair: str) -> Dictionary:
    """Return the dictionary at `path` in the direction of `pair`."""
    return load_dictionary(path).reversed() if _is_reversed(path, pair) else load_dictionary(path)


def _partition_entries(entries: Entries, words: Sequence[str]) -> tuple[Entries, Entries]:
    """Return the `entries` whose source is one of `words`, ignoring case and token marks, and then the others."""
    forms, groups = set(normalize_tokens(words)), defaultdict(list)
    for entry, form in zip(entries, normalize_tokens([word for word, _ in entries]), strict=True):
        groups[form in forms].append(entry)
    return groups[True], groups[False]


def _find_first_file(paths: Sequence[Path]) -> Path:
    """Return the first of `paths` that is a file, or raise `InputError`."""
    for path in paths:
        if path.is_file():
            return path
    raise InputError(f"The data set has no {paths[0]}. Choose other pairs with --pairs.")
