"""Reading the vectors and dictionaries that a command line names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from isogloss.cli.options import parse_assignments
from isogloss.core.errors import InputError
from isogloss.core.progress import ProgressCallback
from isogloss.core.vector_source import VectorSource

if TYPE_CHECKING:
    from isogloss.core.dictionary import Dictionary
    from isogloss.core.vectors import Vectors

DEFAULT_MAX_WORDS = 200_000


@dataclass(frozen=True)
class ReadOptions:
    """The raw values of the options that control how vectors are read. Each is None unless it was given."""

    max_words: int | None = None
    words: list[str] | None = None
    frequencies: list[str] | None = None
    keys: list[str] | None = None
    columns: list[str] | None = None
    frequency_columns: str | None = None


def parse_vector_sources(arguments: Sequence[str], options: ReadOptions) -> dict[str, VectorSource]:
    """Return the source of each [NAME=]PATH in `arguments` by space name, after checking that its files exist.

    The row limit is `options.max_words`, where None means `DEFAULT_MAX_WORDS` and 0 means no limit.
    """
    from isogloss.formats.vectors.reader import get_default_name, make_vector_source
    from isogloss.pipeline.inputs import deduplicate_names

    labels, paths = zip(*map(split_label, arguments), strict=True)
    stems = [get_default_name(path) for path in paths]
    names = [
        label or (path.absolute().parent.name if stems.count(stem) > 1 else stem)
        for label, path, stem in zip(labels, paths, stems, strict=True)
    ]
    files = dict(zip(deduplicate_names(names), paths, strict=True))
    words = parse_assignments(options.words, "--words", files)
    frequencies = parse_assignments(options.frequencies, "--frequencies", files)
    keys = _parse_column_options(options.keys, "--key", files)
    columns = _parse_column_options(options.columns, "--column", files)
    frequency_columns = _split_names(options.frequency_columns)
    max_words = DEFAULT_MAX_WORDS if options.max_words is None else options.max_words or None
    sources = {
        name: make_vector_source(
            path,
            max_words,
            words.get(name),
            frequencies.get(name),
            keys.get(name),
            columns.get(name),
            frequency_columns,
        )
        for name, path in files.items()
    }
    if missing := [file for source in sources.values() for file in source.files if not file.exists()]:
        raise InputError(f"Cannot read {missing[0]}: there is no such file.")
    return sources


def _parse_column_options(arguments: list[str] | None, option: str, files: dict[str, Path]) -> dict[str, str]:
    """Return the column for each space from [NAME=]COLUMN `arguments`. One without a name applies to every table."""
    from isogloss.formats.files.inputs import split_suffix

    tables = [name for name, path in files.items() if split_suffix(path)[1] not in {".vec", ".bin", ".npy"}]
    labelled = [text for text in arguments or () if text.partition("=")[0] in files and "=" in text]
    shared = {name: text for text in arguments or () if text not in labelled for name in tables or files}
    return shared | parse_assignments(labelled, option)


def load_spaces(
    arguments: Sequence[str],
    options: ReadOptions,
    progress: ProgressCallback,
    output: Path | None,
    check_suffix: Callable[[Path], object],
) -> list[Vectors]:
    """Return the vectors of the [NAME=]PATH `arguments`. First check that `output` can be written, with its suffix."""
    from isogloss.formats.files.outputs import check_output
    from isogloss.formats.vectors.reader import read_vector_source

    sources = parse_vector_sources(arguments, options)
    if output:
        check_output(output, [file for source in sources.values() for file in source.files])
        check_suffix(output)
    is_explicit = options.max_words is not None
    return [read_vector_source(source, name, progress, is_explicit) for name, source in sources.items()]


def split_label(argument: str) -> tuple[str, Path]:
    """Return the label, which may be empty, and the path of a [LABEL=]PATH `argument`."""
    label, equals, path = argument.partition("=")
    return (label, Path(path)) if equals and not Path(argument).exists() else ("", Path(argument))


def _split_names(argument: str | None) -> list[str]:
    """Return the stripped, comma-separated names in `argument`, or an empty list if it is None or empty."""
    return [name.strip() for name in argument.split(",")] if argument else []


def load_pairs[P: (Path, Path | None)](path: P, columns: str | None) -> P | Dictionary:
    """Return the dictionary in the SOURCE,TARGET `columns` of `path`, or `path` itself if no columns are given."""
    from isogloss.formats.wordlists.dictionary_reader import load_dictionary

    return load_dictionary(path, columns=_split_names(columns)) if path and columns else path


def load_dictionaries(
    arguments: list[str] | None, output: Path, other_inputs: list[Path], columns: str | None = None
) -> dict[tuple[str, ...], list[Dictionary]] | None:
    """Return the dictionaries of the [A:B=]FILE `arguments` by pair of spaces, from their SOURCE,TARGET `columns`."""
    from isogloss.formats.files.outputs import check_output
    from isogloss.formats.wordlists.dictionary_reader import load_dictionary

    labelled = [split_label(argument) for argument in arguments or ()]
    check_output(output, [*other_inputs, *(path for _, path in labelled)])
    dictionaries: dict[tuple[str, ...], list[Dictionary]] = {}
    for label, path in labelled:
        dictionary = load_dictionary(path, columns=_split_names(columns))
        dictionaries.setdefault(tuple(label.split(":")) if label else (), []).append(dictionary)
    return dictionaries or None
