"""The commands that run studies and download their data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from isogloss.cli import options
from isogloss.cli.terminal import EXIT_INCOMPLETE, print_stderr, print_stdout, print_table, show_progress
from isogloss.core.errors import InputError

data = Typer(help="Download the papers' data.", no_args_is_help=True, rich_markup_mode=None)
Pairs = Annotated[list[str] | None, Option("--pairs", metavar="A-B,...", help="Language pairs.")]
# Click gives an option one value, so in `--pairs en-de en-es` the second pair arrives as an argument.
MorePairs = Annotated[list[str] | None, Argument(hidden=True, metavar="")]


def _parse_pairs(pairs: list[str] | None, more_pairs: list[str] | None) -> list[str]:
    """Return the pair names in both lists, whose elements may hold several, separated by commas or spaces."""
    return [pair for text in [*(pairs or ()), *(more_pairs or ())] for pair in text.replace(",", " ").split()]


def study(
    name: Annotated[str | None, Argument(help="A built-in study, or a TOML file.")] = None,
    more_pairs: MorePairs = None,
    dataset: Annotated[Path | None, Option("--data", metavar="DIR", help="A text file, for same-language.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="For runs and tables.")] = None,
    dictionaries: Annotated[Path | None, Option(metavar="DIR", help="[default: in the data directory]")] = None,
    pairs: Pairs = None,
    runs: Annotated[int | None, Option(min=1, metavar="N", help="The number of seeds.")] = None,
    variants: Annotated[list[str] | None, Option("--variant", metavar="NAME", help="Run only these.")] = None,
    settings: options.Settings = None,
    thin: Annotated[int, Option(min=1, metavar="N", help="Take every Nth value of a grid.")] = 1,
    jobs: options.Jobs = 1,
    scheduler: options.Scheduler = None,
    tracking_uri: Annotated[str | None, Option(metavar="URI", help="For MLflow. [default: in the output]")] = None,
    max_words: Annotated[int, Option(min=0, metavar="N", help="Read the first N words of each file.")] = 200_000,
    device: options.Device = "cpu",
    list_studies: Annotated[bool, Option("--list", help="List the built-in studies.")] = False,
) -> None:
    """Run an experiment, or resume it, and write its tables."""
    from isogloss.studies.definition import list_built_in_studies, load_study

    if list_studies:
        print_table((key, load_study(key).description) for key in list_built_in_studies())
        return
    if name is None or dataset is None or output is None:
        raise InputError("A study's name, --data and -o are required, unless --list is given.")
    from isogloss.studies.runner import Execution, run_study

    overrides, pairs = options.parse_assignments(settings, "--set"), _parse_pairs(pairs, more_pairs)
    expanded_study = load_study(name).apply_overrides(pairs, runs, variants or (), overrides, thin)
    execution = Execution(jobs, scheduler, tracking_uri, device, max_words)
    with show_progress() as progress:
        summary = run_study(Path(name).stem, expanded_study, dataset, output, execution, dictionaries, progress)
    print_stdout(summary.markdown)
    if summary.error_count:
        print_stderr(f"{summary.error_count:,} runs did not finish. The same command retries them.")
        raise Exit(EXIT_INCOMPLETE)


@data.command()
def pull(
    name: Annotated[str, Argument(help="muse or vecmap.")],
    more_pairs: MorePairs = None,
    pairs: Pairs = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="[default: data/NAME]")] = None,
    mirror: Annotated[str | None, Option(metavar="URL", help="Another server with the same layout.")] = None,
) -> None:
    """Download vectors and dictionaries, and record their checksums."""
    from isogloss.studies.download import download_dataset

    if not (pairs := _parse_pairs(pairs, more_pairs)):
        raise InputError("--pairs is required, as in --pairs en-de.")
    directory = output or Path("data", name)
    with show_progress() as progress:
        download_dataset(name, pairs, directory, mirror, progress)
    print_stderr(f"The data is in {directory}.")
