"""The figure of a grid: accuracy and cost against its first setting, in a row of panels for each pair."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from isogloss.core.errors import import_optional
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.studies.aggregation import VariantResults, compute_half_width

# The y label of each panel, by the property of `VariantResults` that it plots.
Y_LABELS = {"precisions": "P@1 (%)", "iteration_counts": "Iterations", "iteration_seconds": "Seconds per iteration"}


def write_figure(results: Sequence[VariantResults], output_directory: Path) -> None:
    """Write figure.png and figure.pdf for those `results` that are grid points. Bars are 95% intervals of the mean."""
    panels: dict[str, dict[str, list[VariantResults]]] = defaultdict(lambda: defaultdict(list))
    for point in (point for point in results if point.variant.grid):
        x_label, values = next(iter(point.variant.grid.items()))
        panels[point.pair][point.label.replace(f" {x_label}={values[0]}", "", 1)].append(point)
    if not panels:
        return
    figure = import_optional("matplotlib.figure", extra="studies").Figure((11, 3 * len(panels)), layout="constrained")
    rows = figure.subplots(len(panels), len(Y_LABELS), squeeze=False)
    for row, (pair, lines) in zip(rows, panels.items(), strict=True):
        for axes, (attribute, y_label) in zip(row, Y_LABELS.items(), strict=True):
            for label, points in lines.items():
                x = [next(iter(point.variant.grid.values()))[0] for point in points]
                runs = [getattr(point, attribute) for point in points]
                means, bars = [np.mean(values) for values in runs], [compute_half_width(values) for values in runs]
                axes.errorbar(x, means, bars, marker="o", capsize=3, label=label.replace("$", r"\$"))
            axes.set(title=pair, xlabel=x_label, ylabel=y_label)
        row[1].legend(fontsize="small")
    for suffix in ("png", "pdf"):
        with open_atomic_output(output_directory / f"figure.{suffix}") as file:
            figure.savefig(file, format=suffix, dpi=130)
