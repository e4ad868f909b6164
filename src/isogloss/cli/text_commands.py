"""The commands that start from raw text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import isogloss
from isogloss.cli import options
from isogloss.cli.inputs import ReadOptions, load_spaces, split_label
from isogloss.cli.terminal import print_stderr, print_stdout, print_table, show_progress
from isogloss.core.errors import InputError

TextColumn = Annotated[str | None, Option(metavar="NAME", help="The text column of a table, if it is unclear.")]


def train(
    text: Annotated[list[Path], Argument(metavar="TEXT...", help="Text files, directories of them, or tables.")],
    output: options.Output,
    dimensions: Annotated[
        int | None, Option(min=2, metavar="N", help="The length of a vector. [default: 300; less for a tiny text]")
    ] = None,
    min_count: Annotated[int, Option(min=1, metavar="N", help="Skip words that occur fewer times.")] = 5,
    window: Annotated[int, Option(min=1, metavar="N", help="Context words on each side.")] = 5,
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same vectors.")] = 0,
    text_column: TextColumn = None,
) -> None:
    """Train word vectors on raw text."""
    from isogloss.formats.vectors.writer import get_vector_format

    get_vector_format(output)
    _check_text_output(output, text)
    with show_progress() as progress:
        vectors = isogloss.train_vectors(
            text,
            dimensions=dimensions,
            min_count=min_count,
            window=window,
            seed=seed,
            column=text_column,
            progress=progress,
        )
    isogloss.save_vectors(vectors, output)
    print_stderr(f"Wrote {len(vectors):,} vectors of {vectors.dimensions} dimensions to {output}.")


def shift(
    periods: Annotated[
        list[str], Argument(metavar="[NAME=]PERIOD...", help="Two or more periods in order: vectors, or texts.")
    ],
    text: Annotated[bool, Option("--text", help="Each period is raw text: a file or a directory.")] = False,
    follow: Annotated[list[str] | None, Option("--word", metavar="WORD", help="Follow this word.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write a table, or .html.")] = None,
    top: Annotated[int, Option("--top", "-n", min=1, metavar="N", help="How many words to list.")] = 50,
    words: Annotated[int, Option(min=0, metavar="N", help="Compare this many frequent shared words; 0 for all.")] = 0,
    as_json: options.Json = False,
    text_column: TextColumn = None,
    max_words: options.MaxWords = None,
    keys: options.Keys = None,
    columns: options.Columns = None,
    device: options.Device = "cpu",
) -> None:
    """List the words whose meaning changed most between periods of one language, and when."""
    from isogloss.report.shifts import get_shifts_format

    if len(periods) < 2:
        raise InputError(f"shift needs at least two periods, got {len(periods)}.")
    read_options = ReadOptions(max_words, keys=keys, columns=columns)
    if read_options != ReadOptions() if text else text_column:
        raise InputError("--text-column applies only with --text, and --max-words, --key and --column only without it.")
    with show_progress() as progress:
        inputs: Sequence[object]
        if text:
            inputs = texts = [split_label(period) for period in periods]
            if output:
                _check_text_output(output, [path for _, path in texts])
                get_shifts_format(output)
        else:
            inputs = load_spaces(periods, read_options, progress, output, get_shifts_format)
        shifts = isogloss.shift(
            *inputs,
            text=text,
            top=top,
            words=words,
            follow=follow or (),
            column=text_column,
            device=device,
            progress=progress,
        )
    if output:
        isogloss.write_shifts(shifts, output)
        print_stderr(f"Wrote {output}.")
    if as_json:
        print_stdout(json.dumps([s._asdict() | {"path": [period._asdict() for period in s.path]} for s in shifts]))
    elif follow and not output:
        rows = [(s.word, p.name, _format_score(p), ", ".join(p.neighbours)) for s in shifts for p in s.path]
        print_table([("word", "period", "move", "neighbours"), *rows])
    elif not output:
        lines = [(s.word, _format_score(s), s.since, s.until, ", ".join(s.before), ", ".join(s.after)) for s in shifts]
        print_table([("word", "score", "since", "until", "neighbours before", "neighbours after"), *lines])
    marked_count = sum(entry.is_beyond_noise for entry in shifts)
    print_stderr(f"{marked_count} of the {len(shifts)} listed words are beyond noise (*).")


def _check_text_output(output: Path, texts: Sequence[Path]) -> None:
    """Raise `InputError` if `output` cannot be written, or would replace a file of `texts`."""
    from isogloss.formats.files.outputs import check_output
    from isogloss.training.text_reader import list_text_files

    check_output(output, [file for path in texts for file in list_text_files(path)])


def _format_score(change: isogloss.Shift | isogloss.Period) -> str:
    """Return the score of `change` to one decimal, with " *" if it is beyond noise, or "" if it has no score."""
    return "" if change.score is None else f"{change.score:.1f}{' *' * change.is_beyond_noise}"
