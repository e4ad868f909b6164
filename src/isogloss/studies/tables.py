"""The tables of a study: accuracy with significance marks, timing, pairwise comparisons, and detailed results."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from isogloss.formats.files.outputs import open_atomic_output
from isogloss.studies.aggregation import Value, VariantResults
from isogloss.studies.significance import MEAN_COLUMN, Comparison, compare_variants
from isogloss.studies.table_formats import Cell, Table

SIGNIFICANCE_LEVEL = 0.05  # the family-wise error rate of one accuracy table
DECIMAL_PLACES = {"Success": 2, "Seconds per iteration": 3, "MRR@10": 3}  # other columns have 1


def write_tables(results: Sequence[VariantResults], output_directory: Path, prefix: str = "") -> str:
    """Write each table of `results` to PREFIXNAME.md, .tex and .csv, and return the Markdown of all but comparisons."""
    if not results:
        return ""
    precisions: dict[str, dict[str, dict[str, float]]] = {result.pair: {} for result in results}
    for result in results:
        if word_precisions := result.compute_word_precisions():
            precisions[result.pair][result.label] = word_precisions
    comparisons = compare_variants(precisions)
    tables = {
        "results": _build_results_table(results),
        "distances": _build_distance_table(results),
        "timing": _build_timing_table(results),
        "accuracy": _build_accuracy_table(results, comparisons),
        "comparisons": _build_comparison_table(comparisons),
    }
    for name, table in tables.items():
        for suffix, render in {"md": Table.render_markdown, "tex": Table.render_latex, "csv": Table.render_csv}.items():
            path = output_directory / f"{prefix}{name}.{suffix}"
            if not table.rows:
                path.unlink(missing_ok=True)  # it would describe the variants of an earlier command
                continue
            with open_atomic_output(path) as file:
                file.write(render(table).encode())
    return "\n".join(table.render_markdown() for name, table in tables.items() if table.rows and name != "comparisons")


def _format_value(value: Value, decimal_places: int = 1) -> str:
    """Return `value` as text: "" for None, and a float with `decimal_places` digits after the point."""
    return "" if value is None else f"{value:.{decimal_places}f}" if isinstance(value, float) else str(value)


def _build_results_table(results: Sequence[VariantResults]) -> Table:
    """Return a row for each of `results`, without the columns that have no value."""
    records = [result.build_row() for result in results]
    header = [column for column in records[0] if any(record[column] is not None for record in records)]
    rows = [[Cell(_format_value(record[key], DECIMAL_PLACES.get(key, 1))) for key in header] for record in records]
    return Table(header, rows, label_count=2)


def _build_distance_table(results: Sequence[VariantResults]) -> Table:
    """Return a row for each pair that has `Measurement.distances`."""
    distances = {result.pair: values for result in results if (values := result.measurements[0].distances)}
    rows = [[Cell(pair), *(Cell(f"{value:.2f}") for value in values.values())] for pair, values in distances.items()]
    return Table(["Pair", *next(iter(distances.values()), ())], rows)


def _pivot_means(
    results: Sequence[VariantResults], get_values: Callable[[VariantResults], Sequence[float]]
) -> dict[str, dict[str, float]]:
    """Return the mean of `get_values(result)` by column and label. `MEAN_COLUMN` has labels with every pair."""
    columns: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        columns[result.pair][result.label] = fmean(get_values(result))
    if len(columns) > 1:
        labels = [result.label for result in results if all(result.label in column for column in columns.values())]
        columns[MEAN_COLUMN] = {label: fmean(column[label] for column in columns.values()) for label in labels}
    return columns


def _arrange_cells(results: Sequence[VariantResults], columns: Mapping[str, Mapping[str, Cell]], note: str) -> Table:
    """Return the table of `columns[column][label]`, with a row for each label of `results`."""
    labels = dict.fromkeys(result.label for result in results)
    rows = [[Cell(label), *(column.get(label, Cell("")) for column in columns.values())] for label in labels]
    return Table(["Variant", *columns], rows, note=note)


def _build_timing_table(results: Sequence[VariantResults]) -> Table:
    """Return the mean seconds of `results`, with variants as rows and pairs as columns."""
    seconds = _pivot_means(results, lambda result: [run.seconds for run in result.measurements])
    columns = {name: {label: Cell(f"{value:.2f}") for label, value in means.items()} for name, means in seconds.items()}
    return _arrange_cells(results, columns, "Mean seconds for one alignment, without reading and scoring.")


def _build_accuracy_table(results: Sequence[VariantResults], comparisons: Sequence[Comparison]) -> Table:
    """Return the mean P@1 of `results`, with variants as rows and pairs as columns, marked by `comparisons`.

    A value is marked as below the best of its column if the adjusted p-value is at most `SIGNIFICANCE_LEVEL`.
    """
    significant = {(test.column, test.first, test.second) for test in comparisons if test.p_value <= SIGNIFICANCE_LEVEL}
    significant |= {(column, second, first) for column, first, second in significant}
    columns: dict[str, dict[str, Cell]] = {}
    for name, means in _pivot_means(results, lambda result: result.precisions).items():
        columns[name], best_label = {}, max(means, key=means.__getitem__, default="")
        for label, mean in means.items():
            is_below_best = (name, label, best_label) in significant
            is_best = f"{mean:.1f}" == f"{means[best_label]:.1f}" and not is_below_best
            columns[name][label] = Cell(f"{mean:.1f}", is_best, is_below_best)
    note = "Mean P@1 in percent, with the best of each column in bold."
    if comparisons:
        note += (
            " A dagger marks a value that is significantly below the best, by a paired bootstrap over test words"
            f" (p <= {SIGNIFICANCE_LEVEL} after the max-T correction for {len(comparisons):,} comparisons)."
        )
    if untested_count := sum(not all(run.predictions for run in result.measurements) for result in results):
        note += f" Values without per-word predictions were not tested: {untested_count} of {len(results)}."
    return _arrange_cells(results, columns, note)


def _build_comparison_table(comparisons: Sequence[Comparison]) -> Table:
    """Return a row for each of `comparisons`, with the more accurate variant first."""
    rows = []
    for column, first, second, difference, p_value in comparisons:
        higher, lower = (first, second) if difference >= 0 else (second, first)
        verdict = "yes" if p_value <= SIGNIFICANCE_LEVEL else "no"
        rows.append(list(map(Cell, (column, higher, lower, f"{100 * abs(difference):.1f}", f"{p_value:.4f}", verdict))))
    return Table(["Pair", "Higher", "Lower", "Difference", "Adjusted p", "Significant"], rows, label_count=3)
