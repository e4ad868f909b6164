"""Results go to standard output. Progress goes to standard error: a bar on a terminal, lines in a log."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from isogloss.core.progress import Progress, ProgressCallback, ignore_progress

EXIT_INCOMPLETE = 1
EXIT_BAD_INPUT = 2
EXIT_FAILED = 3
EXIT_CLOSED_PIPE = 1  # the status that Typer uses
SECONDS_BETWEEN_LINES = 5.0  # of progress, when standard error is not a terminal
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _escape_control_characters(text: str) -> str:
    """Return `text` with control characters escaped, so that words from a file cannot act as terminal commands."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_stdout(text: str = "") -> None:
    """Print `text` as a line of results on standard output."""
    sys.stdout.write(_escape_control_characters(text) + "\n")


def print_stderr(text: str) -> None:
    """Print `text` as a line of diagnostics on standard error."""
    sys.stderr.write(_escape_control_characters(text) + "\n")


def print_table(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Print `rows` of cells in left-aligned columns, each line prefixed by `indent`."""
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print_stdout(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record` to standard error, prefixed with "Warning: " from the WARNING level up."""
        print_stderr(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _format_detail(progress: Progress) -> str:
    """Return the count of `progress` as "done/total", followed by its objective if it has a record."""
    count = f"{progress.done:,}" + (f"/{progress.total:,}" if progress.total else "")
    return count + (f", objective {progress.record.objective:.5g}" if progress.record else "")


def _make_line_callback() -> ProgressCallback:
    """Return a callback that prints progress when the task changes, and otherwise every `SECONDS_BETWEEN_LINES`."""
    task, last_print_time = "", 0.0

    def show_update(progress: Progress) -> None:
        nonlocal task, last_print_time
        if progress.task != task or time.monotonic() - last_print_time > SECONDS_BETWEEN_LINES:
            task, last_print_time = progress.task, time.monotonic()
            print_stderr(f"{task}: {_format_detail(progress)}")

    return show_update


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback]:
    """Yield a callback that draws the current task as a progress bar on standard error. The bar is erased on exit."""
    from rich import console, progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        bar.add_task("starting", total=None, detail="")

        def show_update(update: Progress) -> None:
            (task,) = bar.tasks
            if task.description != (name := _escape_control_characters(update.task)):
                bar.remove_task(task.id)
                bar.add_task(name, total=update.total, detail="")
            bar.update(bar.task_ids[0], completed=update.done, detail=_format_detail(update))

        yield show_update


@contextmanager
def show_progress(quiet: bool = False) -> Iterator[ProgressCallback]:
    """Yield a progress callback, and print the library's log while it is open. With `quiet`, print only warnings."""
    logger, handler = logging.getLogger("isogloss"), _StderrHandler()
    logger.setLevel(logging.WARNING if quiet else logging.INFO)
    logger.addHandler(handler)
    try:
        if quiet:
            yield ignore_progress
        elif sys.stderr.isatty():
            with _open_progress_bar() as show_update:
                yield show_update
        else:
            yield _make_line_callback()
    finally:
        logger.removeHandler(handler)
