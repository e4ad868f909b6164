"""The bidding kernel of Bertsekas's auction algorithm, over candidate lists.

A column's value to a row is their similarity minus the column's price. An unassigned row bids for its best
column, and raises the price until that value is epsilon below the second best. Prices never fall, so the lowest
value on a candidate list when it was computed (the row's threshold) remains an upper bound for all other columns.

Duplicate columns would raise each other's prices by only epsilon per bid. They are merged into one column with
several slots, whose price is the lowest bid on any of its slots (Bertsekas and Castañon's similar objects).
"""

from typing import Any, NamedTuple

import numpy as np

from isogloss.compute.jit import compile_inline, compile_kernel
from isogloss.core.arrays import Floats, Indices

UNASSIGNED = -1
DUMMY = -2  # a padding row that makes the problem square; it has the same similarity to every column


class BidderCandidates(NamedTuple):
    """The cached similarities of each bidding row.

    Attributes:
        columns: The candidate columns, of shape (rows, depth).
        similarities: The similarities to `columns`, of the same shape.
        thresholds: Per row, an upper bound on the value of any column outside its list.
        dense_indices: Per row, its index in `dense_rows`, or `UNASSIGNED`.
        dense_rows: Similarities to all columns, for rows with so many ties that they soon exhaust any list.
    """

    columns: Indices
    similarities: Floats
    thresholds: Floats
    dense_indices: Indices
    dense_rows: Floats


class AuctionState(NamedTuple):
    """The prices and the partial assignment.

    Attributes:
        prices: The price of each column.
        slot_indptr: Column c has the slots `slot_indptr[c]:slot_indptr[c + 1]`, which form a min-heap by `bids`.
        slot_rows: The row assigned to each slot, or `UNASSIGNED` or `DUMMY`.
        bids: The current bid on each slot.
        column_heap: The columns, as a min-heap by `heap_keys`.
        heap_keys: Lower bounds on the prices of `column_heap`, updated lazily.
    """

    prices: Floats
    slot_indptr: Indices
    slot_rows: Indices
    bids: Floats
    column_heap: Indices
    heap_keys: Floats


@compile_inline
def _replace_heap_root(items: Indices, keys: Floats, start: int, stop: int, item: int, key: float) -> None:
    """Replace the root of the min-heap in `items[start:stop]` and `keys[start:stop]` by (`item`, `key`)."""
    parent, child = start, start + 1
    while child < stop:
        child += keys[min(child + 1, stop - 1)] < keys[child]
        if keys[child] >= key:
            break
        items[parent], keys[parent] = items[child], keys[child]
        parent, child = child, 2 * child + 1 - start
    items[parent], keys[parent] = item, key


@compile_inline
def _find_lowest_price(prices: Floats, heap: Indices, keys: Floats) -> Any:
    """Return the lowest-priced column and a lower bound on its margin to the next, updating stale `keys`.

    `heap` is a min-heap of columns, and `keys` holds their last known `prices`. Both are reordered in place.
    """
    while keys[0] < prices[heap[0]]:
        _replace_heap_root(heap, keys, 0, len(heap), heap[0], prices[heap[0]])
    return heap[0], min(keys[1], keys[min(2, len(keys) - 1)]) - keys[0]


@compile_inline
def _find_top_two(similarities: Floats, prices: Floats, columns: Indices | None) -> Any:
    """Return (best column, its value, second best value) among `columns`, or among all columns if that is None.

    The value of `columns[i]` is `similarities[i]` minus that column's entry in `prices`.
    """
    best, second, best_column = -np.inf, -np.inf, np.int64(0)
    for index in range(len(similarities)):
        column = np.int64(index if columns is None else columns[index])
        value = similarities[index] - prices[np.uint64(column)]
        lower = value if value < best else best  # selections, since branches would often be mispredicted
        second, best_column = lower if lower > second else second, column if value > best else best_column
        best = value if value > best else best
    return best_column, best, second


@compile_kernel
def run_bidding(cache: BidderCandidates, state: AuctionState, bidders: Indices, epsilon: float, budget: int) -> int:
    """Bid for `bidders` and the rows that they displace, until each is assigned or has exhausted its candidates.

    Args:
        cache: The rows' candidate lists.
        state: The prices and the assignment, which are updated in place.
        bidders: Unassigned row indices, or `DUMMY`. The rows that remain unassigned are written to its start.
        epsilon: The minimum bid increment.
        budget: Return after this many column visits, so that Python can handle a KeyboardInterrupt.

    Returns:
        The number of rows that remain unassigned.
    """
    (prices, slot_indptr, slot_rows, bids, column_heap, heap_keys), pending_count = state, 0
    for row in bidders:
        while row != UNASSIGNED and budget > 0:
            budget -= cache.columns.shape[1]
            if row == DUMMY:
                column, margin = _find_lowest_price(prices, column_heap, heap_keys)
            else:
                column, best, second = _find_top_two(cache.similarities[row], prices, cache.columns[row])
                margin = best - max(second, cache.thresholds[row])
                if margin < -epsilon / 2:
                    if cache.dense_indices[row] == UNASSIGNED:
                        break
                    column, best, second = _find_top_two(cache.dense_rows[cache.dense_indices[row]], prices, None)
                    margin, budget = best - second, budget - len(prices)
            slot = slot_indptr[column]
            displaced = slot_rows[slot]
            _replace_heap_root(slot_rows, bids, slot, slot_indptr[column + 1], row, prices[column] + margin + epsilon)
            row, prices[column] = displaced, bids[slot]
        if row != UNASSIGNED:
            bidders[pending_count] = row
            pending_count += 1
    return pending_count


@compile_kernel
def fill_list_values(
    cache: BidderCandidates, prices: Floats, columns: Indices, rows: tuple[int, int], values: Floats
) -> None:
    """Store in `values` (3, rows) each row's best and second best listed value at `prices`, and that of its `columns`.

    The last is -inf if the row's entry in `columns` is not on its list. Only the half-open range `rows` is filled.
    """
    for row in range(rows[0], rows[1]):
        listed, similarities = cache.columns[row], cache.similarities[row]
        _, values[0, row], values[1, row] = _find_top_two(similarities, prices, listed)
        values[2, row] = -np.inf
        for index in range(len(listed)):
            if listed[index] == columns[row]:
                values[2, row] = similarities[index] - prices[columns[row]]
                break
