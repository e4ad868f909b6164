"""The `isogloss` command: argument parsing and printing only.

Commands import the library when they run, so that `--help` is immediate.
"""

import io
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from isogloss.cli import study_commands
from isogloss.cli.command_groups import COMMAND_GROUPS, GroupedCommands
from isogloss.cli.terminal import EXIT_BAD_INPUT, EXIT_CLOSED_PIPE, print_stderr, print_stdout
from isogloss.core.errors import InputError

app = typer.Typer(
    help="Put embedding spaces into one: find the map, translate or search through it, and learn how well it works.",
    epilog="Exit status: 0 done, 2 bad input or usage, 3 the alignment was judged a failure.",
    no_args_is_help=True,
    cls=GroupedCommands,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for commands in COMMAND_GROUPS.values():
    for command, example in commands.items():
        app.command(epilog=f"Example: isogloss {command.__name__} {example}")(command)
app.add_typer(study_commands.data, name="data")


def _print_version(is_requested: bool) -> None:
    """Print the installed version and exit, if `is_requested`."""
    if is_requested:
        from importlib.metadata import version

        print_stdout(f"isogloss {version('isogloss')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that precede the command name."""


@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def vecmap(context: typer.Context) -> None:
    """Run one of VecMap's scripts, with its flags and its output."""
    from isogloss.cli.vecmap import run_script

    run_script(context.args)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments` (default: `sys.argv`). Bad input prints a message and exits with status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))  # unwinding removes partial files
    try:
        try:
            app(arguments, prog_name="isogloss")
        finally:
            sys.stdout.flush()
    except InputError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("out of memory. Try --max-words.")
    except OSError as error:  # readers and writers name their own files, so this is most often standard output
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # prevents a second failing flush at exit
        if isinstance(error, BrokenPipeError):
            sys.exit(EXIT_CLOSED_PIPE)
        _exit_with_error(
            f"cannot write to standard output: {error.strerror}." if error.filename is None else f"{error}."
        )


def _exit_with_error(message: str) -> NoReturn:
    """Print `message` to standard error, and exit with the status `EXIT_BAD_INPUT`."""
    print_stderr(f"Error: {message}")
    sys.exit(EXIT_BAD_INPUT)
