"""The commands that let people look at an alignment."""

from pathlib import Path
from typing import Annotated

from typer import Option

import isogloss
from isogloss.cli import options
from isogloss.cli.inputs import load_pairs
from isogloss.cli.terminal import print_stderr


def report(
    alignment: options.AlignmentFile,
    output: options.Output,
    dictionary: Annotated[Path | None, Option(metavar="FILE", help="Gold translations, to show accuracy.")] = None,
    pair_columns: options.PairColumns = None,
    source: options.From = None,
    target: options.To = None,
    vectors: options.VectorPathOverrides = None,
    device: options.Device = "cpu",
) -> None:
    """Write one HTML page that shows an alignment."""
    from isogloss.formats.files.outputs import check_output

    check_output(output, [alignment])
    with options.open_alignment(alignment, vectors, device) as loaded:
        isogloss.write_report(loaded, output, load_pairs(dictionary, pair_columns), source=source, target=target)
    print_stderr(f"Wrote {output}.")
