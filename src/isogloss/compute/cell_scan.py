"""The scan of an inverted-file search: int8 scores of each query against the rows of the cells that it probes.

There is no heap and no exact rescoring. Candidate number p belongs to lane p mod 64, and each query keeps the two
best keys of each lane, which takes a few vector instructions and no branch. A key is an int32 with a fixed-point
score in its high bits and p in its low bits, so the result does not depend on the order of the scan.
"""

import numpy as np

from isogloss.compute.backend import Neighbours
from isogloss.compute.int8_tile import TILE_ROW_COUNT, InstructionSet, compute_tile_bounds
from isogloss.compute.intrinsics import TILE_COLUMN_COUNT, update_lane_maxima
from isogloss.compute.jit import compile_kernel
from isogloss.compute.quantization import QuantizedPanels
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices, Mask, group_by_label

KEY_COUNT = 2 * TILE_COLUMN_COUNT  # the keys that a query keeps
MAX_KEY = 1 << 29  # the key of the highest possible score
PADDING_KEY = -3 * MAX_KEY  # of padding rows and empty lanes; far below any score, but within int32
QUANTIZATION_BLOCK_PANELS = 32  # panels in one parallel task; set by hand


class InvertedFile:
    """The int8 rows of a matrix, grouped by cell. Each cell is padded to whole panels.

    Args:
        rows: (m, d) The candidates.
        labels: (m,) The cell of each row, in `range(cell_count)`.
        cell_count: The number of cells, which may be empty.
        offsets: (m,) Subtracted from each candidate's dot product.
        max_score: A positive upper bound on the magnitude of any score.
        instruction_set: That of this processor.
    """

    def __init__(
        self,
        rows: Floats,
        labels: Indices,
        cell_count: int,
        offsets: Floats,
        max_score: float,
        instruction_set: InstructionSet,
    ) -> None:
        indptr, order = group_by_label(labels, cell_count)
        self._instruction_set, self._key_scale = instruction_set, np.float32(MAX_KEY / max_score)
        self._panel_indptr = np.r_[0, np.cumsum(-(-np.diff(indptr) // TILE_COLUMN_COUNT))]
        positions = np.arange(len(rows)) + (self._panel_indptr * TILE_COLUMN_COUNT - indptr)[labels[order]]
        panel_rows = np.zeros((self._panel_indptr[-1], TILE_COLUMN_COUNT), np.int32)
        self._row_indices = panel_rows.ravel()
        self._row_indices[positions] = order
        self._position_mask = np.int32((1 << panel_rows.size.bit_length()) - 1)
        self._panels = QuantizedPanels.allocate_panels(panel_rows.size, rows.shape[1], TILE_COLUMN_COUNT)

        def quantize_block(block: slice) -> None:
            panels = QuantizedPanels(self._panels.codes[block], self._panels.terms[block])
            panels.store_rows(rows[panel_rows[block].ravel()], instruction_set.as_candidate_limits())

        map_parallel(quantize_block, split_range(len(panel_rows), QUANTIZATION_BLOCK_PANELS))
        # The tile adds (query norm) * (candidate error) to each product. `scan_cells` passes a norm of 1 and an
        # error of 0 for the query, so the candidate's error term can carry its offset.
        scales, errors = np.zeros(panel_rows.size, np.float32), np.full(panel_rows.size, PADDING_KEY, np.float32)
        scales[positions], errors[positions] = self._key_scale, -self._key_scale * offsets[order]
        self._panels.terms[:, 0] *= scales.reshape(panel_rows.shape)
        self._panels.terms[:, 1] = errors.reshape(panel_rows.shape)

    def search_cells(self, queries: Floats, is_probed: Mask, k: int) -> Neighbours:
        """Return the approximate top `k` <= `KEY_COUNT` of `queries` (n, d), in the cells of `is_probed` (n, cells).

        If those cells yield fewer than `k` candidates, the remaining scores are -inf. This runs on one thread.
        """
        quantized = QuantizedPanels.from_rows(queries, self._instruction_set, 1)
        gathered = QuantizedPanels.allocate_panels(len(queries), queries.shape[1], TILE_ROW_COUNT)
        gathered.terms[:, 2] = 1
        keys = np.full((len(queries), KEY_COUNT), PADDING_KEY, np.int32)
        scratch = gathered, np.empty(len(queries), np.int64), np.empty(TILE_ROW_COUNT * TILE_COLUMN_COUNT, np.float32)
        cell_masks = np.ascontiguousarray(is_probed.T)
        scan_cells(quantized, self._panels, self._panel_indptr, cell_masks, ~self._position_mask, keys, *scratch)
        keys.sort(axis=1)
        keys = keys[:, : -k - 1 : -1].copy()
        scores = (keys & ~self._position_mask).astype(np.float32) / self._key_scale
        scores[keys < -2 * MAX_KEY] = -np.inf
        return Neighbours(self._row_indices[keys & self._position_mask], scores)


@compile_kernel
def scan_cells(
    x: QuantizedPanels,
    y: QuantizedPanels,
    panel_indptr: Indices,
    cell_masks: Mask,
    score_mask: np.int32,
    keys: Indices,
    gathered: QuantizedPanels,
    members: Indices,
    scores: Floats,
) -> None:
    """Update `keys` (queries, KEY_COUNT) with the scores of each query in each cell that it probes.

    Args:
        x: The queries, one in each panel.
        y: The candidates. Cell c has the panels `panel_indptr[c]:panel_indptr[c + 1]`.
        panel_indptr: (cells + 1,)
        cell_masks: (cells, queries) Whether the query probes the cell.
        score_mask: The bits of a key that hold its score.
        keys: Updated in place.
        gathered: Scratch space for one cell's queries, in panels of `TILE_ROW_COUNT`.
        members: Scratch space for the indices of those queries.
        scores: Scratch space for one tile.
    """
    step_count = x.codes.shape[1]
    for cell in range(len(cell_masks)):
        count = 0
        for query in range(len(keys)):
            members[np.uint64(count)] = query
            count += cell_masks[cell, query]
        for member in range(count):
            panel, lane, row = member // TILE_ROW_COUNT, member % TILE_ROW_COUNT, np.uint64(members[member])
            gathered.terms[panel, 0, lane] = x.terms[row, 0, 0]
            words = gathered.codes[panel, :, lane]
            for step in range(step_count):
                words[step] = x.codes[row, step, 0]
        for y_panel in range(panel_indptr[cell], panel_indptr[cell + 1]):
            codes, terms, first_position = y.codes[y_panel], y.terms[y_panel], np.int32(y_panel * TILE_COLUMN_COUNT)
            for panel in range(-(-count // TILE_ROW_COUNT)):
                compute_tile_bounds(step_count, gathered.codes[panel], gathered.terms[panel], codes, terms, scores)
                for lane in range(min(TILE_ROW_COUNT, count - panel * TILE_ROW_COUNT)):
                    query = members[panel * TILE_ROW_COUNT + lane]
                    update_lane_maxima(keys, query, scores, lane, first_position, score_mask)
