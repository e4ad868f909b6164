"""Writing the result of `shift` as a table or as an HTML page."""

from collections.abc import Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

from isogloss.formats.files.inputs import PathLike
from isogloss.formats.files.outputs import get_output_format
from isogloss.formats.tables.table_io import SHEETS, TEXT_SHEETS, Cell, write_sheet
from isogloss.report.rendering import HTML_SUFFIXES, write_page
from isogloss.semantic_shift.detection import Shift
from isogloss.semantic_shift.permutation import FALSE_DISCOVERY_RATE
from isogloss.training.tokenizer import compile_word_pattern


def get_shifts_format(path: Path) -> str:
    """Return the suffix of the format that the name of the output `path` implies."""
    return get_output_format(path, (*SHEETS, *HTML_SUFFIXES), TEXT_SHEETS)


def write_shifts(shifts: Sequence[Shift], path: PathLike) -> None:
    """Write `shifts`, as `shift` returns them, to `path`: one offline page for .html, and otherwise a table."""
    names, is_text = _list_period_names(shifts), any(entry.q_value is not None for entry in shifts)
    if get_shifts_format(Path(path)) in HTML_SUFFIXES:
        write_page(
            "shifts.html",
            Path(path),
            shifts=shifts,
            names=names,
            is_text=is_text,
            false_discovery_rate=FALSE_DISCOVERY_RATE,
            max_distance=max([1.0, *(period.distance for entry in shifts for period in entry.path)]),
            split_at_word=lambda sentence, word: compile_word_pattern(word).split(sentence),
        )
        return

    def build_row(entry: Shift) -> list[Cell]:
        periods = [{period.name: period for period in entry.path}.get(name) for name in names]
        row: list[Cell] = [entry.word, round(entry.score, 2), round(entry.distance, 4), entry.since, entry.until]
        row += ["yes" if entry.is_beyond_noise else "no", *(", ".join(p.neighbours) if p else "" for p in periods)]
        if entry.q_value is not None:
            row += [round(entry.q_value, 4), *(p and p.occurrences for p in periods)]
            row += [p.examples[0] if p and p.examples else "" for p in periods]
        return row

    columns = ["word", "score", "distance", "since", "until", "beyond noise", *(f"neighbours in {n}" for n in names)]
    if is_text:
        columns += ["q-value", *(f"{label} in {name}" for label in ("occurrences", "example") for name in names)]
    write_sheet(Path(path), columns, map(build_row, shifts))


def _list_period_names(shifts: Sequence[Shift]) -> list[str]:
    """Return the period names in an order that agrees with every path in `shifts`, each of which may skip some."""
    sorter = TopologicalSorter[str]()
    for entry in shifts:
        for earlier, later in pairwise(entry.path):
            sorter.add(later.name, earlier.name)
    return list(sorter.static_order())
