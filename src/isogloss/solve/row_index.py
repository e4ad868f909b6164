"""Conversion between the row numbering of a matrix and that of a selection of its rows."""

from dataclasses import dataclass, replace

import numpy as np

from isogloss.core.arrays import Indices
from isogloss.core.pairs import Pairs

ABSENT = -1


@dataclass(frozen=True, eq=False)
class RowIndex:
    """An ordered selection of the rows of a parent matrix, such as an input's usable rows or a file's loaded rows.

    Attributes:
        parent_rows: (selected row count,) distinct indices. Local row `i` is row `parent_rows[i]` of the parent.
    """

    parent_rows: Indices

    def to_parent(self, local_rows: Indices) -> Indices:
        """Return the parent's index of each of `local_rows`."""
        return self.parent_rows[local_rows]

    def to_local(self, parent_rows: Indices) -> Indices:
        """Return the local index of each of `parent_rows`, or `ABSENT` for a row that is not selected."""
        inverse = np.full(max(self.parent_rows.max(initial=0), parent_rows.max(initial=0)) + 1, ABSENT)
        inverse[self.parent_rows] = np.arange(len(self.parent_rows))
        return inverse[parent_rows]

    def drop_rows(self, parent_rows: Indices) -> RowIndex:
        """Return this selection, in the same order, without `parent_rows`."""
        return RowIndex(self.parent_rows[~np.isin(self.parent_rows, parent_rows)])


def to_parent_pairs(pairs: Pairs, source: RowIndex, target: RowIndex) -> Pairs:
    """Return `pairs` of local rows as pairs of the parent rows of `source` and `target`."""
    return replace(pairs, source=source.to_parent(pairs.source), target=target.to_parent(pairs.target))


def to_local_pairs(pairs: Pairs, source: RowIndex, target: RowIndex) -> Pairs:
    """Return `pairs` of parent rows as pairs of local rows, omitting those that `source` or `target` lacks."""
    local = replace(pairs, source=source.to_local(pairs.source), target=target.to_local(pairs.target))
    return local[(local.source != ABSENT) & (local.target != ABSENT)]
