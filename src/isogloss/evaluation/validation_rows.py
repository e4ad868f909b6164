"""Choosing the source rows on which a map is validated."""

import numpy as np

from isogloss.core.arrays import Indices

# All three are set by hand, and the calibration set was aligned with them.
VALIDATION_RANGE = 8000  # validation rows are among the first 8,000, where test dictionaries have most of their words
VALIDATION_INTERVAL = 16  # one row in 16 of that range: at most 500, for a standard error of about 2 points
MIN_ROWS_TO_WITHHOLD = 2000  # a smaller space cannot spare enough rows for a measurement


def select_validation_rows(row_count: int, known_rows: Indices) -> Indices:
    """Return evenly spaced indices among the first `VALIDATION_RANGE` of `row_count` rows, none in `known_rows`.

    The result is shorter than a sixteenth of that range only if too few rows are outside `known_rows`.
    """
    range_size = min(row_count, VALIDATION_RANGE)
    candidates = np.setdiff1d(np.arange(range_size), known_rows)
    count = min(len(candidates), range_size // VALIDATION_INTERVAL)
    return candidates[(2 * np.arange(count) + 1) * len(candidates) // (2 * count or 1)]
