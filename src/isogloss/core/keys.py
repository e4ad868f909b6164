"""Row keys: words, ids or row numbers. The kind determines how a key is looked up and whether spelling is used."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import ClassVar, Literal, Self, overload

import numpy as np
from anyascii import anyascii

from isogloss.core.arrays import Indices
from isogloss.core.strings import HashIndex, NormalizedIndex, StringArray

type KeyKind = Literal["words", "ids", "row numbers"]

KEY_SAMPLE_SIZE = 1000  # keys examined to detect a vocabulary's kind, order or tokenizer; set by hand
MAX_LINEAR_LOOKUPS = 30  # about this many scans cost as much as building the hash index; set by hand
WORD_START_MARKS = (
    "\N{LOWER ONE EIGHTH BLOCK}\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # SentencePiece, byte-level BPE
)
# Markers to strip: a word-start mark or ConceptNet path, and a part-of-speech tag or end-of-word mark.
PREFIX_PATTERN = re.compile(f"\n(?:[{WORD_START_MARKS}]|/c/[a-z]{{2,3}}/)(?=.)")
SUFFIX_PATTERN = re.compile(r"[_|<](?<=[^\n].)(?:AD[JPV]|AUX|[CS]?CONJ|DET|INTJ|NOUN|NUM|PART|PRON|PROPN|VERB|X|/w>)\n")
# Byte-level BPE encodes a printable byte as itself, and the others as consecutive code points from 256.
_UNPRINTABLE_BYTES = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BPE_BYTE_TABLE = {byte: 256 + number for number, byte in enumerate(_UNPRINTABLE_BYTES)}
TOKEN_REPLACEMENTS = {
    "i\N{COMBINING DOT ABOVE}": "i",
    "\N{LATIN SMALL LETTER DOTLESS I}": "i",
    "\N{CYRILLIC SMALL LETTER IO}": "\N{CYRILLIC SMALL LETTER IE}",
    "::": " ",
    "_": " ",
}


def normalize_case(word: str) -> str:
    """Return `word` in lower case and Unicode NFC."""
    return word.lower() if word.isascii() else unicodedata.normalize("NFC", word.lower())


def normalize_tokens(words: Sequence[str]) -> list[str]:
    """Return `words` case-folded in NFKC, without tokenizer marks, part-of-speech tags or ConceptNet paths.

    Phrase separators become spaces. The words are processed as one string, which is several times faster.
    """
    text = "\n" + "".join([word.replace("\n", " ") + "\n" for word in words])
    text = unicodedata.normalize("NFKC", SUFFIX_PATTERN.sub("\n", PREFIX_PATTERN.sub("\n", text)).casefold())
    for spelling, replacement in TOKEN_REPLACEMENTS.items():
        text = text.replace(spelling, replacement)
    return [form.strip() or word for form, word in zip(text.split("\n")[1:-1], words, strict=True)]


def romanize_words(words: Sequence[str]) -> list[str]:
    """Return `normalize_tokens(words)` transliterated to lower-case ASCII. A word with no transliteration is kept."""
    return [form if form.isascii() else (anyascii(form) or form).lower() for form in normalize_tokens(words)]


def _fold_case(words: Sequence[str]) -> list[str]:
    """Return each of `words` under `normalize_case`, without trailing whitespace unless it has nothing else."""
    return [normalize_case(word).rstrip() or word for word in words]


class Keys(Sequence[str]):
    """A sequence with one string key for each row. A lookup of a duplicated key returns its first row."""

    kind: ClassVar[KeyKind]

    @cached_property
    def listed(self) -> list[str]:
        """The keys as a list, which takes several times their own memory. Prefer a slice for a large vocabulary."""
        return self[:]

    @property
    @abstractmethod
    def is_ranked(self) -> bool:
        """True if the rows are assumed to be in descending order of frequency."""

    @overload
    @abstractmethod
    def __getitem__(self, rows: int) -> str: ...
    @overload
    @abstractmethod
    def __getitem__(self, rows: slice) -> list[str]: ...
    @abstractmethod
    def __getitem__(self, rows: int | slice) -> str | list[str]: ...

    @abstractmethod
    def select(self, rows: Indices) -> Self:
        """Return the keys at the row indices `rows`, in that order."""

    def as_ranked(self) -> Self:
        """Return the same keys with `is_ranked` set."""
        return self

    @cached_property
    def exact(self) -> dict[str, int]:
        """A dict from each key, unnormalized, to its first row index."""
        return dict(zip(reversed(self[:]), range(len(self) - 1, -1, -1), strict=True))

    @property
    @abstractmethod
    def distinct_rows(self) -> Indices:
        """The index of the first row of each distinct key, in ascending order."""

    @abstractmethod
    def row(self, key: str) -> int | None:
        """Return the index of the first row whose key equals `key` exactly, or None."""

    def find(self, key: str) -> int | None:
        """Return the row index for a user-supplied `key`, or None. `Words` also accepts variant spellings."""
        return self.row(key)


class _NamedKeys(Keys):
    """Keys stored as strings. The first lookups scan them, so that a single query does not build an index."""

    def __init__(self, names: Sequence[str], is_ranked: bool) -> None:
        self._names = names if isinstance(names, StringArray) else StringArray.from_strings(names)
        self._is_ranked, self._lookup_count = is_ranked, 0

    def __len__(self) -> int:
        return len(self._names)

    @cached_property
    def _index(self) -> HashIndex:
        """The hash index of the exact names."""
        return HashIndex(self._names)

    def row(self, key: str) -> int | None:
        self._lookup_count += 1
        is_scanned = self._lookup_count <= MAX_LINEAR_LOOKUPS and self._names.is_contiguous
        return self._names.scan_for(key) if is_scanned else self._index.find_row(key)

    @property
    def distinct_rows(self) -> Indices:
        return self._index.find_distinct_rows()

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> list[str]: ...
    def __getitem__(self, rows: int | slice) -> str | list[str]:
        return self._names[rows]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    @property
    def is_ranked(self) -> bool:
        return self._is_ranked

    def select(self, rows: Indices) -> Self:
        return type(self)(self._names.select_rows(rows), self.is_ranked)

    def as_ranked(self) -> Self:
        return type(self)(self._names, True)


class Ids(_NamedKeys):
    """Opaque keys that match only exactly. Equal ids in two spaces need not denote the same item."""

    kind = "ids"

    def __init__(self, names: Sequence[str], is_ranked: bool = False) -> None:
        super().__init__(names, is_ranked)


class Words(_NamedKeys):
    """Natural-language keys. Unless `is_ranked` is given, frequency order is assumed if they are not alphabetical."""

    kind = "words"

    def __init__(self, names: Sequence[str], is_ranked: bool | None = None) -> None:
        super().__init__(names, not is_alphabetical(names) if is_ranked is None else is_ranked)

    @cached_property
    def _lower_case_index(self) -> NormalizedIndex:
        """The hash index of the case-folded words."""
        return NormalizedIndex(self._names, _fold_case)

    @cached_property
    def _token_index(self) -> NormalizedIndex:
        """The hash index of the words after `normalize_tokens`."""
        return NormalizedIndex(self._names, normalize_tokens)

    @cached_property
    def _word_start_mark(self) -> str:
        """The word-start mark that begins over a fifth of the sampled words, or "" if there is none."""
        sample = self[:: 1 + len(self) // KEY_SAMPLE_SIZE]
        marks = (mark for mark in WORD_START_MARKS if sum(word.startswith(mark) for word in sample) > len(sample) / 5)
        return next(marks, "")

    def find_spelling(self, word: str) -> int | None:
        """Return the row of `word` matched exactly, else in NFC or NFD, else ignoring case and trailing whitespace."""
        if (row := self.row(word)) is not None:
            return row
        for form in () if word.isascii() else ("NFC", "NFD"):
            if (row := self.row(unicodedata.normalize(form, word))) is not None:
                return row
        (folded,) = _fold_case([word])
        return self._lower_case_index.find_row(folded, self.row(folded))

    def find(self, key: str) -> int | None:
        """Return the row of `key`, trying its word-start token, `find_spelling`, then `normalize_tokens`; or None."""
        if mark := self._word_start_mark:  # in a subword vocabulary, an unmarked "dog" is a word-internal piece
            as_bytes = key.encode("utf-8", "surrogatepass").decode("latin-1").translate(BPE_BYTE_TABLE)
            if (row := self.row(mark + (as_bytes if mark == WORD_START_MARKS[1] else key))) is not None:
                return row
        if (row := self.find_spelling(key)) is not None:
            return row
        (token,) = normalize_tokens([key])
        return self._token_index.find_row(token, self.row(token))


class RowNumbers(Keys):
    """The keys of a matrix without labels: its zero-based row numbers, converted to strings on demand."""

    kind = "row numbers"

    def __init__(self, numbers: range | Indices) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice) -> list[str]: ...
    def __getitem__(self, rows: int | slice) -> str | list[str]:
        return list(map(str, self._numbers[rows])) if isinstance(rows, slice) else str(self._numbers[rows])

    @property
    def is_ranked(self) -> bool:
        return True

    @property
    def distinct_rows(self) -> Indices:
        return np.arange(len(self))

    def select(self, rows: Indices) -> Self:
        return type(self)(self._numbers.start + rows if isinstance(self._numbers, range) else self._numbers[rows])

    def row(self, key: str) -> int | None:
        if not (key.isdecimal() and len(key) < 19 and key == str(number := int(key))):
            return None
        if isinstance(self._numbers, range):
            return self._numbers.index(number) if number in self._numbers else None
        numbers, rows = self._sorted_numbers_and_rows
        index = numbers.searchsorted(number)
        return int(rows[index]) if index < len(numbers) and numbers[index] == number else None

    @cached_property
    def _sorted_numbers_and_rows(self) -> tuple[Indices, Indices]:
        """The distinct row numbers in ascending order, and the index at which each first occurs."""
        return np.unique(self._numbers, return_index=True)


def is_alphabetical(words: Sequence[str]) -> bool:
    """Return True if at least 97% of the adjacent pairs in an evenly spaced sample of `words` are in ascending order.

    Words with digits are ignored, since generated names such as w1 and w2 ascend whatever their frequencies.
    """
    sample = [word for word in words[:: 1 + len(words) // KEY_SAMPLE_SIZE] if not any(map(str.isdigit, word))]
    ascending_count = sum(a <= b or normalize_tokens([a]) <= normalize_tokens([b]) for a, b in pairwise(sample))
    return len(sample) >= 20 and ascending_count >= 0.97 * (len(sample) - 1)


def has_word_keys(*vocabularies: Keys) -> bool:
    """Return True if all `vocabularies` are `Words`, as opposed to ids or row numbers."""
    return all(isinstance(keys, Words) for keys in vocabularies)


def make_keys(names: Iterable[object], kind: KeyKind | None = None) -> Keys:
    """Return `names` as `Keys` of the given `kind`. An existing `Keys` is returned unchanged.

    If `kind` is None, the result is ranked `Ids` if the first names consist of digits, and otherwise `Words`.
    """
    if isinstance(names, Keys):
        return names
    strings = list(map(str, names))
    if kind == "row numbers":
        return RowNumbers(np.array(strings, np.int64))
    if kind is None and all(name.isdigit() for name in strings[:KEY_SAMPLE_SIZE]):
        return Ids(strings, is_ranked=True)
    return Ids(strings) if kind == "ids" else Words(strings)
