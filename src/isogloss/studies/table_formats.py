"""Rendering a table as Markdown, booktabs LaTeX and CSV, with users' text escaped for each."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from isogloss.formats.tables.csv_escaping import escape_formula

# Replacements for the characters that a backslash does not escape. Braces keep a row that starts with "[" or "*"
# from becoming an argument of the preceding line break.
LATEX_REPLACEMENTS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
LATEX_ESCAPES = str.maketrans({character: f"\\{character}" for character in "&%$#_{}"} | LATEX_REPLACEMENTS)


class Cell(NamedTuple):
    """A formatted value. `is_best` prints it in bold, and `is_below_best` adds a dagger."""

    text: str
    is_best: bool = False
    is_below_best: bool = False


class Table(NamedTuple):
    """A table whose first `label_count` columns are left-aligned labels, with an optional explanatory `note`."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    label_count: int = 1
    note: str = ""

    def render_markdown(self) -> str:
        """Return a pipe table, followed by the note."""

        def format_cell(cell: Cell) -> str:
            text = re.sub(r"[\\|<*`\[]", r"\\\g<0>", " ".join(cell.text.split()))
            return (f"**{text}**" if cell.is_best else text) + "\N{DAGGER}" * cell.is_below_best

        rows = [map(Cell, self.header), [Cell("---")] * len(self.header), *self.rows]
        lines = [f"| {' | '.join(map(format_cell, row))} |" for row in rows]
        return "\n".join([*lines, *(["", self.note] if self.note else []), ""])

    def render_latex(self) -> str:
        """Return a `tabular` environment that needs only the package booktabs. The note becomes a comment."""

        def format_cell(cell: Cell) -> str:
            text = " ".join(cell.text.split()).translate(LATEX_ESCAPES)
            return (rf"\textbf{{{text}}}" if cell.is_best else text) + r"\rlap{$^\dagger$}" * cell.is_below_best

        header, *body = (" & ".join(map(format_cell, row)) + r" \\" for row in [map(Cell, self.header), *self.rows])
        alignments = "l" * self.label_count + "r" * (len(self.header) - self.label_count)
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*([f"% {self.note}"] if self.note else []), *lines, r"\end{tabular}", ""])

    def render_csv(self) -> str:
        """Return CSV with plain numbers. Bold and daggers become two more columns, which list the marked columns."""
        rows = [[*self.header], *([cell.text for cell in row] for row in self.rows)]
        if any(cell.is_best for row in self.rows for cell in row):
            rows[0] += ["Best in", "Significantly below the best in"]
            for texts, cells in zip(rows[1:], self.rows, strict=True):
                by_column = dict(zip(self.header, cells, strict=True)).items()
                texts.append(" ".join(column for column, cell in by_column if cell.is_best))
                texts.append(" ".join(column for column, cell in by_column if cell.is_below_best))
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
        return buffer.getvalue()
