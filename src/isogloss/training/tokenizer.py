"""Splitting text at Unicode's word boundaries (UAX 29), and numbering the distinct words."""

import struct
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from isogloss.core.arrays import Indices
from isogloss.core.errors import InputError
from isogloss.core.keys import normalize_case

# Token ids that are not words. They are negative, so that they index the end of a lookup table.
SEGMENT_END, PUNCTUATION = -1, -2

# UAX 29 needs a dictionary for scripts without spaces, and otherwise breaks after each of their letters.
# A run of such letters is therefore taken as a word that the user has segmented.
_UNSPACED_LETTER = r"[\p{L}&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Line_Break=Complex_Context}]]"
UNSPACED_RUN = regex.compile(rf"(?V1)(?:{_UNSPACED_LETTER}\p{{M}}*)+")
# A single hyphen between words is not punctuation, so that a hyphenated compound can become a phrase.
TOKEN = regex.compile(
    rf"(?V1w)({UNSPACED_RUN.pattern.removeprefix('(?V1)')}|[\p{{L}}\p{{N}}].*?\b)|(?<=\w)-(?=\w)|(\W)"
)
# Segmented Chinese, Japanese and Thai average fewer letters in a run, and unsegmented text more. Set by hand.
MAX_MEAN_RUN_LENGTH = 5
MAX_CACHE_SIZE = 1_000_000
MAX_WORD_LENGTH = 100
_SEPARATOR = "\0"
_CHARACTER_MAP = str.maketrans({"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{SOFT HYPHEN}": None})


def normalize_characters(text: str) -> str:
    """Return `text` with composed accents, plain apostrophes and no soft hyphens."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_CHARACTER_MAP))


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, with an empty string for each punctuation mark.

    A word of more than `MAX_WORD_LENGTH` characters also becomes an empty string.
    """
    matches = TOKEN.findall(normalize_case(normalize_characters(text)))
    return [word.rstrip("_") if len(word) <= MAX_WORD_LENGTH else "" for word, mark in matches if word or mark]


def compile_word_pattern(word: str) -> regex.Pattern:
    """Return a pattern with one group that matches `word` as a whole word, in any case."""
    return regex.compile(rf"(?<![\p{{L}}\p{{N}}\p{{M}}])({regex.escape(word)})(?![\p{{L}}\p{{N}}\p{{M}}])", regex.I)


def check_segmented(text: str, name: object) -> None:
    """Raise `InputError` if `text`, from the file `name`, is mostly in a script without spaces and has none.

    It counts as having none if its runs in such scripts average over `MAX_MEAN_RUN_LENGTH` letters.
    """
    runs = UNSPACED_RUN.findall(text)
    letter_count = sum(map(str.isalpha, "".join(runs)))
    if letter_count > max(MAX_MEAN_RUN_LENGTH * len(runs), sum(map(str.isalpha, text)) / 2):
        raise InputError(
            f"{name} is written without spaces between words, as in {max(runs, key=len)[:20]!r}. The text must be"
            " segmented first, for example with jieba (Chinese), fugashi (Japanese) or PyThaiNLP (Thai)."
        )


class Tokenizer(dict[str, bytes]):
    """A cache from each whitespace-delimited string to its packed token ids, so that it is tokenized once.

    Attributes:
        word_ids: The id of each distinct word, in order of first occurrence.
    """

    def __init__(self) -> None:
        self.word_ids: dict[str, int] = {}

    def __missing__(self, text: str) -> bytes:
        if len(self) >= MAX_CACHE_SIZE:
            self.clear()
        ids = [self.word_ids.setdefault(w, len(self.word_ids)) if w else PUNCTUATION for w in split_words(text)]
        packed = self[text] = struct.pack(f"{len(ids)}i", *([SEGMENT_END] if text == _SEPARATOR else ids))
        return packed

    def encode_segments(self, segments: Sequence[str]) -> Indices:
        """Return the int32 token ids of `segments`, with `SEGMENT_END` after each segment."""
        text = f" {_SEPARATOR} ".join([*(segment.replace(_SEPARATOR, " ") for segment in segments), ""])
        return np.frombuffer(b"".join(map(self.__getitem__, text.split())), np.int32)
