"""The flags and input readers that the VecMap scripts share."""

import codecs
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError
from isogloss.core.vectors import Vectors
from isogloss.formats.vectors.reader import collect_vectors, make_vector_source, open_vectors
from isogloss.formats.wordlists.dictionary_reader import load_dictionary

STDOUT = Path("/dev/stdout")


def _parse_encoding(name: str) -> str:
    """Return the canonical name of the codec `name`."""
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise ArgumentTypeError(str(error)) from error


def add_common_arguments(parser: ArgumentParser, seeded: bool = False) -> None:
    """Add --encoding and --precision to `parser`, and also --seed and --cuda if `seeded`."""
    parser.add_argument("--encoding", type=_parse_encoding, default="utf-8")
    parser.add_argument("--precision", choices=["fp16", "fp32", "fp64"], help="accepted; vectors are always fp32")
    if seeded:
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--cuda", dest="device", action="store_const", const="cuda", default="cpu")


def get_text_encoding(flags: Namespace) -> str:
    """Return the codec for word lists: `flags.encoding`, where UTF-8 also skips a byte-order mark."""
    return "utf-8-sig" if flags.encoding == "utf-8" else str(flags.encoding)


def read_embeddings(path: Path, flags: Namespace, max_words: int | None = None) -> Vectors:
    """Return the rows that the header of `path` declares, up to `max_words`. Duplicate words are kept."""
    with open_vectors(make_vector_source(path), flags.encoding) as stream:
        row_limit = min(filter(None, (max_words, stream.expected_rows)), default=None)
        vectors = collect_vectors(stream, path, row_limit)
    if stream.expected_rows and len(vectors) < (row_limit or 0):
        raise InputError(
            f"{path} is truncated: its header declares {stream.expected_rows:,} rows, got {len(vectors):,}."
        )
    return vectors


def read_dictionary(path: Path, flags: Namespace) -> Dictionary:
    """Return the word pairs in `path`, decoded with `flags.encoding`."""
    return load_dictionary(path, get_text_encoding(flags))
