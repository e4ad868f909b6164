"""The record of where vectors were read from, and how."""

from dataclasses import dataclass
from pathlib import Path

WORD_LIST_SUFFIX = ".words"


@dataclass(frozen=True)
class VectorSource:
    """A file and the options that read the same rows from it again. `load_vectors` describes most fields.

    Attributes:
        literal: Read as VecMap does, and as format version 1 recorded: text is in word2vec's format, each line of
            a word list is a word, and a frequency list matches by spelling alone.
        legacy_columns: Select columns as release 0.2 did, for the alignments that it saved: ignore nested fields,
            take numbered columns in file order, and read a frequency list's first two columns as word and count.
    """

    path: Path
    max_words: int | None = None
    words: Path | None = None
    frequencies: Path | str | None = None
    key: str | None = None
    column: str | None = None
    literal: bool = False
    frequency_columns: tuple[str, ...] = ()
    legacy_columns: bool = False

    @property
    def word_list(self) -> Path | None:
        """The word list of a bare matrix: `words`, or else the .words file beside the matrix, if it exists."""
        if self.words is None and self.path.suffix.lower() in {".npy", ".safetensors", ".faiss"}:
            return sibling if (sibling := self.path.with_suffix(WORD_LIST_SUFFIX)).is_file() else None
        return self.words

    @property
    def files(self) -> list[Path]:
        """Every file that is read."""
        return [path for path in (self.path, self.word_list, self.frequencies) if isinstance(path, Path)]
