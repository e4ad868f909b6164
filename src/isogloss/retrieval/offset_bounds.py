"""Lazily computed hubness offsets: one per target, each a function of all source rows.

An offset computed from a subset of the sources is a lower bound. Each target's bound starts LOOSE (from sources
near its cell's centre), and is refined on demand to TIGHT (from all sources in its nearest cells) or EXACT.
"""

import threading
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from isogloss.compute import Backend, DeviceMatrix
from isogloss.compute.threads import split_range
from isogloss.core.arrays import Floats, Indices, Mask, find_first_duplicates
from isogloss.retrieval.coarse_quantizer import CoarseQuantizer, compute_cell_count

LOOSE, TIGHT, EXACT = range(3)
# All set by hand.
SOURCES_PER_CELL = 1000  # the sources in a loose bound
NPROBE = 8  # the cells in a tight bound
MIN_SOURCES_FOR_TIGHT_BOUNDS = 100_000  # with fewer, a tight bound is not much faster than the exact offset
MIN_BATCH_SIZE = 64  # a smaller batch of exact offsets is no faster, since it also reads every source
ROUNDING_MARGIN = 1e-6  # subtracted from bounds, since products of different shapes round differently
TERM_BATCH_ELEMENTS = 8_000_000  # limits the memory of one batch of tight bounds


class BoundedOffsets(ABC):
    """Lower bounds on the offsets of `targets` (m, d) with respect to `sources` (n, d), refined under a lock.

    `bounds` may supply the initial `offsets`, from an earlier instance on the same rows.

    Attributes:
        offsets: The current bound of each target, of shape (m,).
        term_count: The maximum number of columns that `_compute_terms` returns.
    """

    term_count = 1

    def __init__(
        self, backend: Backend, sources: DeviceMatrix, targets: DeviceMatrix, bounds: Floats | None = None
    ) -> None:
        self.backend = backend
        self.sources, self.targets = backend.prepare_index(sources), backend.prepare_index(targets)
        self._lock = threading.RLock()
        self._levels = np.full(len(targets), LOOSE, np.int8)
        self._first_duplicates: Indices | None = None
        self._sources_by_cell: list[Indices] | None = None
        self.offsets = np.array(self._compute_loose_bounds() if bounds is None else bounds, np.float32)

    @abstractmethod
    def _compute_terms(self, targets: DeviceMatrix, sources: DeviceMatrix) -> Floats:
        """Return the contribution of `sources` to each target's offset, of shape (targets, <= `term_count`)."""

    @abstractmethod
    def _reduce_terms(self, terms: Floats) -> Floats:
        """Return an offset for each row of `terms`, which concatenates disjoint sources' terms, padded with -inf."""

    @cached_property
    def _quantizer(self) -> CoarseQuantizer:
        """The partition of the targets into cells, fitted on first use."""
        return CoarseQuantizer(self.backend, self.targets, compute_cell_count(len(self.targets)))

    def _get_sources_by_cell(self) -> list[Indices]:
        """Return the source indices in each cell, grouping them on first use."""
        if self._sources_by_cell is None:
            self._sources_by_cell = self._quantizer.group_by_cell(self.sources)
        return self._sources_by_cell

    def _sample_cell_sources(self) -> list[Indices]:
        """Return, for each cell, the source indices from which its loose bounds are computed."""
        centres = self._quantizer.centres
        if min(len(self.sources), len(self.targets)) <= SOURCES_PER_CELL * len(centres):
            return list(self.backend.top_k(centres, self.sources, max(SOURCES_PER_CELL, self.term_count)).indices)
        # In a larger cell, the sources nearest to the centre do not cover the boundary, so sample the whole cell.
        samples = (cell[:: 1 + len(cell) // (2 * SOURCES_PER_CELL)] for cell in self._get_sources_by_cell())
        return [np.union1d(sample, np.arange(self.term_count)) for sample in samples]

    def _compute_loose_bounds(self) -> Floats:
        """Return a LOOSE bound for every target."""
        bounds = np.empty(len(self.targets), np.float32)

        def fill_cell_bounds(cell: tuple[Indices, Indices]) -> None:
            target_indices, source_indices = cell
            terms = self._compute_terms(self.targets[target_indices], self.sources[source_indices])
            bounds[target_indices] = self._reduce_terms(terms) - ROUNDING_MARGIN

        cells = zip(self._quantizer.group_by_cell(self.targets), self._sample_cell_sources(), strict=True)
        self.backend.map_parallel(fill_cell_bounds, list(cells))
        return bounds

    def _compute_tight_bounds(self, targets: DeviceMatrix) -> Floats:
        """Return a bound for each row of `targets`, from the sources in its `NPROBE` nearest cells."""
        terms = np.full((len(targets) * NPROBE, self.term_count), -np.inf, np.float32)

        def fill_cell_terms(cell: tuple[Indices, Indices]) -> None:
            probe_indices, source_indices = cell
            if len(probe_indices) and len(source_indices):
                cell_terms = self._compute_terms(targets[probe_indices // NPROBE], self.sources[source_indices])
                terms[probe_indices, : cell_terms.shape[1]] = cell_terms

        cells = zip(self._quantizer.group_by_cell(targets, NPROBE), self._get_sources_by_cell(), strict=True)
        self.backend.map_parallel(fill_cell_terms, list(cells))
        return self._reduce_terms(terms.reshape(len(targets), -1)) - ROUNDING_MARGIN

    def _refine_bounds(self, target_indices: Indices) -> None:
        """Raise the bounds of `target_indices` from LOOSE to TIGHT."""
        for block in split_range(len(target_indices), 1 + TERM_BATCH_ELEMENTS // (NPROBE * self.term_count)):
            batch = target_indices[block]
            self.offsets[batch] = np.maximum(self.offsets[batch], self._compute_tight_bounds(self.targets[batch]))
        self._levels[target_indices] = TIGHT

    def _select_bounds_to_refine(self, candidates: Indices, is_required: Mask) -> Indices:
        """Return the LOOSE targets that may be in a query's result, or none if exact offsets would be faster.

        Args:
            candidates: Target indices of shape (queries, depth), by descending upper bound on their score.
            is_required: The result positions that must be exact, of shape (queries, k).
        """
        cell_count = compute_cell_count(len(self.targets))
        if len(self.sources) <= MIN_SOURCES_FOR_TIGHT_BOUNDS or cell_count < 10 * NPROBE:
            return candidates[:0, 0]
        is_loose, required_count = self._levels[candidates] == LOOSE, is_required.sum(axis=1, keepdims=True)
        is_contender = (~is_loose).cumsum(axis=1) < required_count
        # If a query has fewer than required_count TIGHT or EXACT candidates, refine only its top required_count.
        is_contender &= ~is_contender[:, -1:] | (np.arange(candidates.shape[1]) < required_count)
        selected = np.unique(candidates[is_loose & is_contender])
        # Grouping the sources into n cells, on first use, costs as much as n exact offsets.
        min_count = cell_count // 2 if self._sources_by_cell is None else MIN_BATCH_SIZE
        return selected if len(selected) >= min_count else selected[:0]

    def compute_exact_offsets(self, target_indices: Indices) -> Floats:
        """Return the exact offsets of `target_indices`, computing and storing those that are not yet EXACT."""
        with self._lock:
            if len(missing := np.unique(target_indices[self._levels[target_indices] != EXACT])):
                first = self._first_duplicates
                missing = missing if first is None else np.unique(first[missing])
                self.offsets[missing] = self._reduce_terms(self._compute_terms(self.targets[missing], self.sources))
                self._levels[missing] = EXACT
                if first is not None:
                    self.offsets[:], self._levels[:] = self.offsets[first], self._levels[first]
            return self.offsets[target_indices]

    def _enable_deduplication(self) -> None:
        """Share one offset among duplicate targets. It is off by default, since finding them reads every target."""
        with self._lock:
            if self._first_duplicates is None:
                self._first_duplicates = first = find_first_duplicates(self.backend.to_host(self.targets))
                exact = np.flatnonzero(self._levels == EXACT)
                self.offsets[first[exact]], self._levels[first[exact]] = self.offsets[exact], EXACT
                self.offsets[:], self._levels[:] = self.offsets[first], self._levels[first]
