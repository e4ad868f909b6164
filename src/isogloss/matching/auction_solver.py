"""The driver of the auction: epsilon scaling, and the refreshing and verification of candidate lists."""

from dataclasses import dataclass, field

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.compute.bound_table import BoundTable, CandidateLists
from isogloss.compute.cpu_search import MIN_INT8_SIZE
from isogloss.compute.int8_tile import get_instruction_set
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, Indices
from isogloss.matching.auction import DUMMY, UNASSIGNED, AuctionState, BidderCandidates, fill_list_values, run_bidding
from isogloss.matching.transport import run_sinkhorn

# Set by hand, or by timing on English and German words. Epsilons and the temperature are fractions of the largest
# possible similarity.
FINAL_EPSILON = 5e-8  # bounds the duality gap per row; the other constants affect only speed and memory
INITIAL_EPSILON, WARM_START_EPSILON = 0.003, 0.001  # the first phase's bid increment, without and with initial prices
EPSILON_DIVISOR = 10  # between scaling phases
MIN_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT, COLUMNS_PER_CANDIDATE = 96, 192, 200  # these determine the list length
DENSE_CANDIDATE_COUNT = 16  # the list length if all rows are cached densely
HUBNESS_STRIDE, HUBNESS_K, HUBNESS_WEIGHT = 16, 6, 0.6  # see `_estimate_prices`
MIN_REFRESH_BATCH_SIZE, MAX_REFRESH_BATCH_SIZE = 384, 1536  # rows per top-k search
BLOCK_ROW_COUNT = 8192  # rows in one parallel task
MAX_VERIFIED_VIOLATION = 1e-6  # a larger one is not float32 rounding, and shows that a discount was too large
MAX_COLUMN_VISITS = 300_000_000  # per kernel call, which cannot be interrupted
MAX_REFRESH_COUNT = 6  # a row that needs more refreshes is cached densely
MAX_DENSE_ELEMENTS = 50_000_000  # capacity of the dense row cache
MAX_DENSE_COLUMN_COUNT = 1500  # up to this size, all rows are cached densely from the start
SINKHORN_TEMPERATURE, SINKHORN_ITERATIONS = 0.01, 30  # for the initial prices of dense problems


@dataclass(eq=False)
class AuctionCache:
    """The candidate lists at the end of one auction, which the auction for a similar problem starts from.

    Attributes:
        x, y, prices: That auction's rows, distinct columns and final prices. `x` is None while the cache is empty.
        candidates: Its lists.
    """

    x: DeviceMatrix | None = None
    y: DeviceMatrix | None = None
    prices: Floats = field(default_factory=lambda: np.empty(0))
    candidates: CandidateLists | None = None


def _compute_lengths(backend: Backend, rows: DeviceMatrix) -> Floats:
    """Return the Euclidean norm of each of `rows`."""
    return np.sqrt(backend.compute_row_dots(rows, rows), dtype=np.float64)


class Auction:
    """An epsilon-scaling auction: the rows of `x` bid for the rows of `y` (columns), each with `capacities` slots.

    Rows that exhaust their candidate lists are refreshed in batches.

    Attributes:
        bounds: The source of new lists on the CPU, or None if they come from exact searches.
        threshold_discounts: The amount by which each row's threshold is below its proved value. Proved thresholds
            from `bounds` would exhaust lists early, so they are restored only at the end, where they are verified.
    """

    def __init__(
        self, backend: Backend, x: DeviceMatrix, y: DeviceMatrix, capacities: Indices, prices: Floats | None
    ) -> None:
        self.backend, self.x, self.y = backend, x, backend.prepare_index(y)
        self.slot_columns, is_dense = np.repeat(np.arange(len(y)), capacities), len(y) <= MAX_DENSE_COLUMN_COUNT
        self.scale = float(_compute_lengths(backend, x).max() * _compute_lengths(backend, y).max()) or 1.0
        self.epsilon = self.scale * (INITIAL_EPSILON if prices is None else WARM_START_EPSILON)
        depth = min(max(MIN_CANDIDATE_COUNT, len(y) // COLUMNS_PER_CANDIDATE), MAX_CANDIDATE_COUNT)
        self.depth = min(DENSE_CANDIDATE_COUNT if is_dense else depth, len(y))
        self.candidates = BidderCandidates(
            columns=np.zeros((len(x), self.depth), np.int32),
            similarities=np.full((len(x), self.depth), -np.inf, np.float32),
            thresholds=np.full(len(x), np.inf),
            dense_indices=np.full(len(x), UNASSIGNED),
            dense_rows=np.empty((min(len(x), MAX_DENSE_ELEMENTS // len(y)), len(y)), np.float32),
        )
        instruction_set = (
            None if is_dense or backend.is_accelerator or x.shape[1] < MIN_INT8_SIZE else get_instruction_set()
        )
        self.bounds = instruction_set and BoundTable(x, y, instruction_set)
        self.threshold_discounts = np.zeros(len(x))
        self.refresh_counts = np.zeros(len(x), np.int64)
        self.dense_index_by_vector: dict[bytes, int] = {}
        if is_dense:
            self._cache_dense_rows(np.arange(len(x)))
        self.prices = self._estimate_prices() if prices is None else (prices - prices.min()).clip(0, 2 * self.scale)
        self.slot_rows, order = np.full(capacities.sum(), UNASSIGNED), np.argsort(self.prices)
        slots = np.r_[0, capacities.cumsum()], self.slot_rows, self.prices[self.slot_columns]
        self.state = AuctionState(self.prices, *slots, order, self.prices[order])
        if is_dense:
            self._refresh_candidates(np.arange(len(x)))

    def _estimate_prices(self) -> Floats:
        """Return initial prices that are high for hubs, as the final ones are, so that candidate lists last longer.

        A column's hubness is its mean similarity to its `HUBNESS_K` nearest among every `HUBNESS_STRIDE`-th row.
        """
        if len(self.x) < len(self.slot_columns) * 0.8:
            return np.zeros(len(self.y))
        if (self.candidates.dense_indices != UNASSIGNED).all():
            return self._compute_sinkhorn_prices()
        hubness = self.backend.top_k(self.y, self.x[::HUBNESS_STRIDE], HUBNESS_K).scores.mean(axis=1, dtype=np.float64)
        return np.asarray((hubness - hubness.min()) * HUBNESS_WEIGHT)

    def _compute_sinkhorn_prices(self) -> Floats:
        """Return the dual variables of the entropy-regularized problem. All rows must be cached densely.

        They are approximate: `SINKHORN_ITERATIONS` iterations at `SINKHORN_TEMPERATURE`, shifted to a minimum of 0.
        """
        temperature, capacities = SINKHORN_TEMPERATURE * self.scale, np.bincount(self.slot_columns)
        logits = self.candidates.dense_rows[self.candidates.dense_indices]
        logits -= logits.max(axis=1, keepdims=True)
        logits /= np.float32(temperature)
        potentials = np.log(capacities, dtype=np.float32) - logits.max(axis=0)
        run_sinkhorn(logits, None, capacities, SINKHORN_ITERATIONS, 0, potentials)
        prices = temperature * (np.log(capacities) - potentials)
        return np.asarray(prices - prices.min())

    def load_candidates(self, cache: AuctionCache) -> None:
        """Rescore the candidate lists in `cache`, and raise their thresholds so that they are upper bounds again.

        The value of column j to row i has risen by at most |dx_i| |y_j| + |x_i| |dy_j| plus the fall in its price.

        Nothing is loaded if the shapes have changed, or if there are at most `MAX_DENSE_COLUMN_COUNT` columns.
        """
        if cache.x is None or cache.y is None or cache.candidates is None:
            return
        if (cache.x.shape, cache.y.shape) != (self.x.shape, self.y.shape) or len(self.y) <= MAX_DENSE_COLUMN_COUNT:
            return
        x_drifts, y_drifts = (_compute_lengths(self.backend, rows) for rows in (self.x - cache.x, self.y - cache.y))
        rise = x_drifts * _compute_lengths(self.backend, self.y).max() + (cache.prices - self.prices).max()
        rise += _compute_lengths(self.backend, cache.x) * y_drifts.max()
        columns, similarities, thresholds = cache.candidates
        self.candidates.columns[:], self.candidates.thresholds[:] = columns, thresholds + rise
        rescored = self.backend.compute_similarities(self.x, self.y, columns)
        np.copyto(self.candidates.similarities, rescored, where=similarities > -np.inf)

    def run_scaling_phases(self) -> Indices:
        """Solve at decreasing epsilons down to `FINAL_EPSILON`, and return each row's slot.

        If the result fails verification against proved thresholds, the phases are repeated with exact searches.
        """
        while True:
            self._run_phase()
            if self.epsilon <= FINAL_EPSILON * self.scale:
                self._verify_thresholds()
                if not self.bounds or self._compute_cs_violations().max() <= MAX_VERIFIED_VIOLATION * self.scale:
                    return self._get_row_slots()
                self.bounds, self.epsilon = None, EPSILON_DIVISOR * WARM_START_EPSILON * self.scale
            self.epsilon = max(self.epsilon / EPSILON_DIVISOR, FINAL_EPSILON * self.scale)
            self._unassign_cs_violators()

    def _run_phase(self) -> None:
        """Bid at the current epsilon until every slot is assigned.

        A row whose candidates are refreshed more than `MAX_REFRESH_COUNT` times is passed to `_cache_dense_rows`.
        """
        unassigned = np.setdiff1d(np.arange(len(self.x)), self.slot_rows)
        dummies = np.full(np.count_nonzero(self.slot_rows == UNASSIGNED) - len(unassigned), DUMMY)
        pending = self._submit_bids(np.r_[unassigned, dummies])
        while len(pending):
            batch, pending = pending[:MAX_REFRESH_BATCH_SIZE], pending[MAX_REFRESH_BATCH_SIZE:]
            rows = batch[batch != DUMMY]
            rows = rows[self.candidates.dense_indices[rows] == UNASSIGNED]
            self.refresh_counts[rows] += 1
            self._cache_dense_rows(rows[self.refresh_counts[rows] > MAX_REFRESH_COUNT])
            self._refresh_candidates(self._pad_batch(rows))
            pending = np.r_[pending, self._submit_bids(batch)]

    def _submit_bids(self, bidders: Indices) -> Indices:
        """Run the bidding kernel, which overwrites `bidders`, and return the rows that remain unassigned."""
        return bidders[: run_bidding(self.candidates, self.state, bidders, self.epsilon, MAX_COLUMN_VISITS)]

    def _pad_batch(self, row_indices: Indices) -> Indices:
        """Return `row_indices`, padded with the rows of least slack, since a smaller search is hardly faster."""
        if not 0 < len(row_indices) < MIN_REFRESH_BATCH_SIZE < len(self.x):
            return row_indices
        slack = (
            self._compute_list_values(self.candidates.columns[:, 0].astype(np.int64))[1] - self.candidates.thresholds
        )
        slack[self.candidates.dense_indices != UNASSIGNED] = np.inf
        slack[row_indices] = -np.inf
        return np.argpartition(slack, MIN_REFRESH_BATCH_SIZE - 1)[:MIN_REFRESH_BATCH_SIZE]

    def _get_offsets(self) -> Floats:
        """Return the prices as float32, without their common term, which would lose precision."""
        return np.asarray(self.prices - self.prices.min(), np.float32)

    def _refresh_candidates(self, row_indices: Indices) -> None:
        """Recompute the candidate lists and thresholds of `row_indices` at the current prices."""
        offsets = self._get_offsets()
        if self.bounds:
            columns, similarities, thresholds = self.bounds.list_candidates(row_indices, self.depth, offsets)
            self.candidates.columns[row_indices], self.candidates.similarities[row_indices] = columns, similarities
            self.threshold_discounts[row_indices] = discounts = self.bounds.likely_excess[row_indices]
            self.candidates.thresholds[row_indices] = thresholds - discounts - self.prices.min()
            # Where many scores are within the error of the bounds, a list may not hold the best column.
            row_indices = row_indices[(similarities - offsets[columns]).max(axis=1) <= thresholds - discounts]
            if not len(row_indices):
                return
        columns, scores = self.backend.top_k(self.x[row_indices], self.y, self.depth, offsets)
        similarities, self.threshold_discounts[row_indices] = scores + offsets[columns], 0
        self.candidates.columns[row_indices], self.candidates.similarities[row_indices] = columns, similarities
        values = similarities - self.prices[columns]
        self.candidates.thresholds[row_indices] = values.min(axis=1) if len(self.y) > self.depth else -np.inf

    def _cache_dense_rows(self, row_indices: Indices) -> None:
        """Cache the similarities of `row_indices` to all columns until the cache is full. Duplicates share an entry."""
        cache, new_rows = self.dense_index_by_vector, []
        for row, vector in zip(row_indices.tolist(), self.backend.to_host(self.x[row_indices]), strict=True):
            if (key := vector.tobytes()) not in cache and len(cache) < len(self.candidates.dense_rows):
                cache[key] = len(cache)
                new_rows.append(row)
            self.candidates.dense_indices[row] = cache.get(key, UNASSIGNED)
        if new_rows:
            added = slice(len(cache) - len(new_rows), len(cache))
            self.candidates.dense_rows[added] = self.backend.compute_product(self.x[np.array(new_rows)], self.y)

    def _get_row_slots(self) -> Indices:
        """Return the slot of each row. All rows must be assigned."""
        slots = np.empty(len(self.x), np.int64)
        slots[self.slot_rows[self.slot_rows >= 0]] = np.flatnonzero(self.slot_rows >= 0)
        return slots

    def _compute_list_values(self, columns: Indices) -> Floats:
        """Return the result of `fill_list_values` for `columns` at the current prices."""
        values = np.empty((3, len(self.x)))
        map_parallel(
            lambda block: fill_list_values(self.candidates, self.prices, columns, (block.start, block.stop), values),
            split_range(len(self.x), BLOCK_ROW_COUNT),
        )
        return values

    def _compute_cs_violations(self) -> Floats:
        """Return, per row, an upper bound on its best column's value minus its assigned column's value."""
        columns = self.slot_columns[self._get_row_slots()]
        best_values, _, assigned_values = self._compute_list_values(columns)
        if len(uncached := np.flatnonzero(assigned_values == -np.inf)):
            exact = self.backend.compute_similarities(self.x[uncached], self.y, columns[uncached, None])[:, 0]
            assigned_values[uncached] = exact - self.prices[columns[uncached]]
        return np.asarray(np.maximum(best_values, self.candidates.thresholds) - assigned_values).clip(0)

    def _unassign_cs_violators(self) -> None:
        """Unassign the rows and dummy rows that violate epsilon-complementary slackness."""
        bids = self.state.bids
        bids[:] = self.prices[self.slot_columns]  # a bid above the price was valid only for the previous epsilon
        self.slot_rows[self._get_row_slots()[self._compute_cs_violations() > self.epsilon]] = UNASSIGNED
        self.slot_rows[(self.slot_rows == DUMMY) & (bids > self.prices.min() + self.epsilon)] = UNASSIGNED

    def _verify_thresholds(self) -> None:
        """Make every threshold a proved bound, and lower it to the row's best value where it hides that value."""
        self.candidates.thresholds[:] += self.threshold_discounts
        self.threshold_discounts[:] = 0
        rows = np.flatnonzero(self._compute_cs_violations() > 2 * self.epsilon)
        if not len(rows):
            return
        offsets, queries = self._get_offsets(), self.x[rows]
        assigned = self.slot_columns[self._get_row_slots()[rows]]
        scores = self.backend.compute_similarities(queries, self.y, assigned[:, None])[:, 0] - offsets[assigned]
        columns = self.backend.top_k(queries, self.y, 1, offsets, scores).indices
        values = self.backend.compute_similarities(queries, self.y, columns) - self.prices[columns]
        self.candidates.thresholds[rows] = np.minimum(self.candidates.thresholds[rows], values[:, 0])

    def compute_duality_gap(self) -> float:
        """Return the dual objective minus the total similarity of the current assignment."""
        unused_prices = self.prices[self.slot_columns[self.slot_rows == DUMMY]] - self.prices.min()
        return float(self._compute_cs_violations().sum() + unused_prices.sum())
