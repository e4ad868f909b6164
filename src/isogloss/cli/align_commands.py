"""The commands that make an alignment."""

import json
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import isogloss
from isogloss.cli import options
from isogloss.cli.inputs import ReadOptions, load_dictionaries, load_spaces
from isogloss.cli.options import parse_assignments
from isogloss.cli.query_commands import print_scores
from isogloss.cli.terminal import EXIT_FAILED, print_stdout, print_table, show_progress

if TYPE_CHECKING:
    from isogloss.alignment.records import PairwiseResult
    from isogloss.alignment.result import Alignment

Spaces = Annotated[list[str], Argument(metavar="[NAME=]VECTORS...", help="Vector files. The first is the pivot.")]
Dictionaries = Annotated[
    list[str] | None, Option("--dictionary", "-d", metavar="[A:B=]FILE", help="Known translations from A to B.")
]
MethodName = Annotated[str | None, Option(metavar="NAME", help="See `isogloss methods`. [default: auto]")]
DEMO_WORDS = ("house", "dog", "water", "king", "beautiful", "write", "yesterday", "freedom")


def align(
    spaces: Spaces,
    output: options.Output,
    dictionaries: Dictionaries = None,
    pair_columns: options.PairColumns = None,
    method: MethodName = None,
    refine: Annotated[str | None, Option(metavar="NAME", help="Then run hungarian, cih, ih or sih.")] = None,
    start: Annotated[Path | None, Option(metavar="FILE", help="An alignment or a matrix to warm-start from.")] = None,
    keep: Annotated[str | None, Option(metavar="NAME", help="Leave this space exactly as it is.")] = None,
    paired: Annotated[bool, Option("--paired", help="Pair rows by equal key, or else by row index.")] = False,
    encoder: options.Encoder = None,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    max_words: options.MaxWords = None,
    words: options.WordLists = None,
    frequencies: options.Frequencies = None,
    frequency_columns: options.FrequencyColumns = None,
    keys: options.Keys = None,
    columns: options.Columns = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Put two or more spaces into one, and say whether it worked."""
    from isogloss.alignment.serialization import check_alignment_suffix
    from isogloss.alignment.vector_cache import store_in_background
    from isogloss.methods.configuration import resolve_method

    parsed_settings = parse_assignments(settings, "--set")
    resolve_method(
        method, refine, parsed_settings, start is not None, encoder
    )  # validates the names before any file is read
    with show_progress() as progress:
        known_pairs = load_dictionaries(dictionaries, output, [start] if start else [], pair_columns)
        row_limit = 0 if paired and max_words is None else max_words  # truncation could drop one row of a pair
        loaded = load_spaces(
            spaces,
            ReadOptions(row_limit, words, frequencies, keys, columns, frequency_columns),
            progress,
            output,
            check_alignment_suffix,
        )
        with store_in_background(loaded):
            alignment = isogloss.align(
                *loaded,
                dictionary=known_pairs,
                method=method,
                refine=refine,
                start=start,
                keep=keep,
                paired=paired,
                encoder=encoder,
                settings=parsed_settings,
                seed=seed,
                device=device,
                progress=progress,
            )
        alignment.save(output)
    _report_verdicts(alignment, output, alignment.names, as_json)


def add(
    alignment: options.AlignmentFile,
    spaces: Annotated[list[str], Argument(metavar="[NAME=]VECTORS...", help="The spaces to add.")],
    output: options.Output,
    dictionaries: Dictionaries = None,
    pair_columns: options.PairColumns = None,
    method: MethodName = None,
    settings: options.Settings = None,
    seed: options.Seed = 0,
    max_words: options.MaxWords = None,
    words: options.WordLists = None,
    frequencies: options.Frequencies = None,
    frequency_columns: options.FrequencyColumns = None,
    keys: options.Keys = None,
    columns: options.Columns = None,
    vectors: options.VectorPathOverrides = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Add spaces to an alignment without moving those in it."""
    from isogloss.alignment.serialization import check_alignment_suffix
    from isogloss.alignment.vector_cache import store_in_background

    with options.open_alignment(alignment, vectors, device) as saved:
        known_pairs = load_dictionaries(dictionaries, output, [alignment, *saved.inputs], pair_columns)
        loaded = load_spaces(
            spaces,
            ReadOptions(max_words, words, frequencies, keys, columns, frequency_columns),
            saved.progress,
            output,
            check_alignment_suffix,
        )
        parsed_settings = parse_assignments(settings, "--set")
        with store_in_background(loaded):
            extended = isogloss.add(
                saved, *loaded, dictionary=known_pairs, method=method, settings=parsed_settings, seed=seed
            )
        extended.save(output)
    _report_verdicts(extended, output, [space.name for space in loaded], as_json)


def demo() -> None:
    """Align a small English and German sample with no dictionary."""
    start_time = time.perf_counter()
    english, german, gold = isogloss.load_sample()
    print_stdout(f"Aligning {len(english):,} English and {len(german):,} German word vectors with no dictionary.")
    with show_progress() as progress:
        alignment = isogloss.align(english, german, progress=progress)
    answers = alignment.translator().translate(DEMO_WORDS, k=3)
    print_stdout(f"\n{alignment.verdict}\n")
    print_table(
        ((translations[0].source, "->", ", ".join(t.target for t in translations)) for translations in answers),
        indent="  ",
    )
    print_stdout(f"\nAgainst {len(gold)} model-labelled test pairs:")
    print_scores(alignment.evaluate(gold))
    print_stdout(
        f"\nThat took {time.perf_counter() - start_time:.1f} s. Next: isogloss align en.vec de.vec -o en-de.iso"
    )
    if not alignment.verdict.ok:
        raise Exit(EXIT_FAILED)


def methods(name: Annotated[str | None, Argument(help="A method whose settings to show.")] = None) -> None:
    """List the methods, or one method's settings."""
    from isogloss.methods.catalogue import METHODS, get_method

    if name is None:
        print_table([("Method", "Needs", "What it is"), *((key, *entry[1:]) for key, entry in METHODS.items())])
        print_stdout("\n`isogloss methods NAME` shows a method's settings.")
        return
    defaults = get_method(name).settings
    print_stdout(f"{METHODS[name].summary if name in METHODS else name}. Change a setting with --set KEY=VALUE.\n")
    for key, value in defaults.items():
        print_stdout(f"  {key}={','.join(value) if isinstance(value, list) else str(value).lower()}")


def _report_verdicts(alignment: Alignment, output: Path, names: list[str], as_json: bool) -> None:
    """Print the verdicts on the spaces in `names`, and exit with EXIT_FAILED if any is a failure."""
    links = [alignment.links[name] for name in names if name in alignment.links]
    is_ok = all(link.verdict.ok for link in links)
    if as_json:
        verdicts = [
            {"space": link.name, "partner": link.partner, "summary": link.verdict.summary} | asdict(link.verdict)
            for link in links
        ]
        print_stdout(json.dumps({"ok": is_ok, "verdicts": verdicts}))
    else:
        _print_verdicts(alignment, output, links)
    if not is_ok:
        raise Exit(EXIT_FAILED)


def _print_verdicts(alignment: Alignment, output: Path, links: list[PairwiseResult]) -> None:
    """Print the verdict of each of `links` with example translations, and a `translate` command for `output`."""
    examples: list[tuple[str, str]] = []
    for link in links:
        print_stdout(f"{link.partner} and {link.name}: {link.verdict}")
        if link.verdict.ok and link.verdict.is_of_words:
            examples = alignment.examples(link.name)
            print_table(((word, "->", translation) for word, translation in examples), indent="  ")
            is_default = alignment.names == [link.partner, link.name]
            direction = [] if is_default else ["--from", link.partner, "--to", link.name]
    print_stdout(f"Saved {output}{', marked as failed' * (not all(link.verdict.ok for link in links))}.")
    if examples:
        print_stdout("Next: " + shlex.join(["isogloss", "translate", str(output), *direction, examples[0][0]]))
