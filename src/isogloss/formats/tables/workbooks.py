"""Reading and writing spreadsheet workbooks."""

import io
import logging
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import check_cell_count, check_expansion, open_decompressed, wrap_read_errors

log = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
MAX_WORKBOOK_ROWS = 1_048_576
FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>')
EMPTY_CELL_WEIGHT = 5  # makes the cell limit stricter for a sheet that is nearly empty; set by hand


def read_workbook(path: Path) -> Sequence[Sequence[object]]:
    """Return the rows of the longest visible sheet of the workbook `path`."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with open_decompressed(path) as file, wrap_read_errors(path):
        _check_extent(content := io.BytesIO(file.read()), path)
        content.seek(0)
        with CalamineWorkbook.from_filelike(content) as workbook:
            names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
            longest = max(sheets, key=lambda sheet: sheet.height)
            if sum(sheet.height > 0 for sheet in sheets) > 1:
                log.warning(f"{path} has several sheets. Only the longest, {longest.name!r}, was read.")
            check_cell_count(path, longest.total_height * longest.total_width)
            return longest.to_python(skip_empty_area=False)


def _check_extent(content: IO[bytes], path: Path) -> None:
    """Check the size limits of an .xlsx file before calamine allocates every cell up to the last one that is used."""
    if zipfile.is_zipfile(content):
        archive = zipfile.ZipFile(content)
        check_expansion(path, sum(member.file_size for member in archive.filelist))
        for cells in (FILLED_CELL.findall(archive.read(name)) for name in archive.namelist() if "sheets/" in name):
            letters = max((column for column, _ in cells), key=lambda column: (len(column), column), default=b"")
            width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))
            area = width * max((int(row) for _, row in cells), default=0)
            check_cell_count(path, area * (EMPTY_CELL_WEIGHT if area > 100 * len(cells) else 1))


def write_workbook(file: IO[bytes], path: Path, rows: Sequence[Sequence[str | float | None]]) -> None:
    """Write `rows` to `file` as .xlsx, with every string as a text cell. `path` names the file in messages.

    Raises InputError if there are more than `MAX_WORKBOOK_ROWS` rows.
    """
    from xlsxwriter import Workbook

    if len(rows) > MAX_WORKBOOK_ROWS:
        raise InputError(f"Cannot write {path}: a workbook holds {MAX_WORKBOOK_ROWS:,} rows. Choose .csv.")
    with Workbook(file, {"in_memory": True}) as workbook:
        sheet, text_format = workbook.add_worksheet(), workbook.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(rows[0]) - 1, 22)
        for i, row in enumerate(rows):
            for j, cell in enumerate(row):
                if isinstance(cell, str) and cell:
                    sheet.write_string(i, j, cell.encode("utf-8", "backslashreplace").decode(), text_format)
                elif cell is not None and not isinstance(cell, str):
                    sheet.write_number(i, j, cell)
