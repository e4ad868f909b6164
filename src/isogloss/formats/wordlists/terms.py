"""Reading a list of terms: one on each line, or a column of a table."""

import logging
from pathlib import Path

from isogloss.core.errors import InputError
from isogloss.core.keys import Keys
from isogloss.core.languages import find_space_columns
from isogloss.core.table import LIST_SEPARATOR, METADATA_COLUMN, match_names, select_column
from isogloss.formats.tables.csv_escaping import unescape_formula
from isogloss.formats.tables.table_io import is_table_file, read_table

log = logging.getLogger(__name__)

TERM_COLUMN = r"(source|src)([ _]?(term|word))?|(term|word|phrase|headword)s?"


def read_terms(path: Path, vocabulary: Keys, name: str, column: str | None = None) -> list[str]:
    """Return the terms in the file `path`, in order.

    Their column is `column`, else the one named after the space `name` or as terms, else the one in which
    `vocabulary` knows the most cells.
    """
    table = read_table(path, is_free_text=True)
    if not table.records:
        raise InputError(f"{path} lists no terms.")
    is_wide = len(table.sample) > 1
    if column or is_table_file(path) or (is_wide and sum(map(bool, table.sample[1])) > len(table.sample[1]) / 2):
        labels = f"{TERM_COLUMN}|translations?|target|{METADATA_COLUMN}" if is_wide else TERM_COLUMN
        table = table.split_header(
            [column, name], lambda cells: match_names(cells, labels) or (is_wide and find_space_columns(cells, name))
        )
    words = [index for index in range(len(table.sample)) if index not in table.numeric_columns] or [0]
    best = max(
        words, key=lambda i: is_wide and sum(vocabulary.find(c) is not None for c in set(table.sample[i]) - {""})
    )
    evidence = find_space_columns(table.header, name), match_names(table.header, TERM_COLUMN)[:1], [best]
    index = select_column(path, "terms", "--column", table.column_names, column, *evidence)
    terms = [
        (row, term) for row, cells in enumerate(table.records) for term in cells[index].split(LIST_SEPARATOR) if term
    ]
    if not terms:
        raise InputError(f"{path} lists no terms.")
    for row, term in terms:
        table.check_encoding(row, term)
    if is_wide or table.header:
        log.info(table.format_selection(terms=[index]))
    return [unescape_formula(term) for _, term in terms]
