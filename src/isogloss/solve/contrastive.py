"""Gradient training of maps with a contrastive loss and hard negatives."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import methodcaller

import numpy as np

from isogloss.compute import CsrMatrix, DeviceMatrix
from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats, Indices, group_by_label
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps, Spectrum
from isogloss.retrieval.approximate_search import as_approximate
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem
from isogloss.space import Space

# Gradients are multiplied by the rows' singular values to this power, which enlarges the steps in low-variance
# directions. Set by hand.
PRECONDITIONER_POWER = -1.4
EXTRA_NEIGHBOUR_COUNT = 4  # retrieved beyond the negatives, to replace neighbours that are positives; set by hand


@dataclass(frozen=True)
class Contrastive:
    """Trains maps by softmax cross-entropy over the cosines of a pair and its hard negatives (after Li et al. 2022).

    The negatives are retrieved once, because that search costs more than all the gradient steps.

    Attributes:
        vocabulary_size: Negatives come from this many first rows of each space.
        step_count: The number of gradient steps.
        negative_count: The number of negatives for each row of a pair.
        learning_rate: The approximate total length of all steps, relative to the norm of the mapped rows.
    """

    vocabulary_size: int = 20_000
    step_count: int = 1
    negative_count: int = 30
    learning_rate: float = 0.16

    def __call__(self, problem: Problem, pairs: Pairs, previous: Maps, context: Context) -> Maps:
        """Return the maps of the two spaces of `problem`, trained on `pairs` starting from `previous`."""
        spaces = {0: problem.source, 1: problem.target}
        matrices = {i: np.eye(spaces[i].dimensions) if matrix is None else matrix for i, matrix in enumerate(previous)}
        return Maps(*self.train_maps(spaces, matrices, {(0, 1): pairs}, context).values())

    def train_maps[Name: Hashable](
        self,
        spaces: Mapping[Name, Space],
        matrices: Mapping[Name, Floats],
        edge_pairs: Mapping[tuple[Name, Name], Pairs],
        context: Context,
    ) -> dict[Name, Floats]:
        """Return the trained matrix of each space.

        Args:
            spaces: The preprocessed spaces.
            matrices: The initial (dimensions, shared dimensions) matrix of each space.
            edge_pairs: The positive pairs of each linked pair of spaces.
            context: Records each step's mean log-likelihood.
        """
        if not self.step_count:
            return dict(matrices)

        def build_trainable(name: Name) -> _TrainableMap:
            rows = [
                pairs.source if a == name else pairs.target for (a, b), pairs in edge_pairs.items() if name in (a, b)
            ]
            return _TrainableMap(spaces[name], matrices[name], self.vocabulary_size, np.concatenate(rows))

        backend = next(iter(spaces.values())).backend
        maps = dict(zip(spaces, backend.map_parallel(build_trainable, list(spaces)), strict=True))
        losses = [_PairLoss(maps[a], maps[b], pairs, self.negative_count) for (a, b), pairs in edge_pairs.items()]
        for iteration in context.iterations("contrastive", self.step_count):
            for trainable in maps.values() if iteration.number > 1 else ():
                trainable.map_rows()
            log_likelihood = float(np.mean([loss.accumulate_gradients() for loss in losses]))
            backend.map_parallel(methodcaller("update_matrix", self.learning_rate / self.step_count), [*maps.values()])
            iteration.record(log_likelihood, sum(map(len, edge_pairs.values())))
        return {name: trainable.matrix for name, trainable in maps.items()}


class _TrainableMap:
    """One space's matrix, with its training rows: the first `vocabulary_size` rows and any later `paired_rows`."""

    def __init__(self, space: Space, matrix: Floats, vocabulary_size: int, paired_rows: Indices) -> None:
        self.backend, self.candidate_count = as_approximate(space.backend), min(vocabulary_size, len(space))
        self.row_indices = np.union1d(np.arange(self.candidate_count), paired_rows)
        is_prefix = len(self.row_indices) == self.candidate_count
        self.inputs = space.get_top_rows(vocabulary_size) if is_prefix else space.get_rows(self.row_indices)
        anchors = self.inputs[np.searchsorted(self.row_indices, np.unique(paired_rows))]
        gram = self.backend.compute_cross_product(anchors, anchors)
        self._gram = gram.astype(np.float32)
        ridge = (len(matrix) / len(anchors)) ** 2
        self._preconditioner = Spectrum.from_gram(gram, ridge).to_power(PRECONDITIONER_POWER).astype(np.float32)
        self._step_size: float | None = None
        self.matrix = matrix
        self.output_gradient: DeviceMatrix | None = None
        self.map_rows()

    def map_rows(self) -> None:
        """Set `outputs` to the unit-length rows of `inputs @ matrix`, and `lengths` to their norms before scaling."""
        mapped = self.backend.project_rows(self.inputs, self.matrix)
        self.lengths = np.sqrt(self.backend.compute_row_dots(mapped, mapped)).clip(1e-12)
        self.outputs: DeviceMatrix = self.backend.project_rows(mapped, None, unit=True)

    def compute_gradient(self) -> Floats:
        """Return the gradient with respect to `matrix` by backpropagating `output_gradient`, which is then reset."""
        # Scaling to unit length cancels the component of the gradient along each row.
        radial = self.backend.compute_row_dots(self.output_gradient, self.outputs)
        diagonal = CsrMatrix.from_row_lists(np.arange(len(self.row_indices))[:, None], -radial[:, None])
        tangential = self.backend.multiply_sparse(diagonal, self.outputs, self.output_gradient)
        self.output_gradient = None
        return self.backend.compute_cross_product(self.inputs, tangential, 1 / self.lengths)

    def update_matrix(self, learning_rate: float) -> None:
        """Take a preconditioned ascent step. The first changes the paired rows by `learning_rate` of their norm."""
        direction = self._preconditioner @ self.compute_gradient().astype(np.float32)
        if self._step_size is None:
            matrices = self.matrix.astype(np.float32), direction
            norms = [np.sqrt(abs(np.sum(matrix * (self._gram @ matrix), dtype=np.float64))) for matrix in matrices]
            self._step_size = learning_rate * norms[0] / (norms[1] or 1)
        self.matrix = self.matrix + self._step_size * direction


class _PairLoss:
    """The contrastive loss of `pairs` between two spaces, in both directions.

    The candidates of both directions are edges of one bipartite graph, so a step takes one sparse product a side.
    """

    def __init__(self, source: _TrainableMap, target: _TrainableMap, pairs: Pairs, negative_count: int) -> None:
        i, j = np.searchsorted(source.row_indices, pairs.source), np.searchsorted(target.row_indices, pairs.target)
        self.weights = (pairs.counts / pairs.counts.sum())[:, None]
        forward, backward = source.backend.map_parallel(
            lambda view: _find_candidates(*view, negative_count),
            [(source, target, Pairs(i, j)), (target, source, Pairs(j, i))],
        )
        self.directions = [(source, target, i, forward), (target, source, j, backward)]
        target_count = len(target.row_indices)
        edge_keys = [i[:, None] * target_count + forward, backward * target_count + j[:, None]]
        edges, self._candidate_edges = np.unique(np.concatenate(edge_keys, axis=None), return_inverse=True)
        i, j = np.divmod(edges, target_count)
        views = [(i, j, len(source.row_indices)), (j, i, target_count)]
        self._graphs = map_parallel(lambda view: _build_csr_pattern(*view), views)

    def accumulate_gradients(self) -> float:
        """Add to the `output_gradient` of both maps, and return the pairs' weighted mean log-likelihood."""
        log_likelihood, derivatives = 0.0, []
        for query, key, query_rows, candidates in self.directions:
            similarities = query.backend.compute_similarities(query.outputs[query_rows], key.outputs, candidates)
            probabilities = np.exp(similarities)
            probabilities /= probabilities.sum(axis=1, keepdims=True)
            derivatives.append(self.weights * (np.eye(1, candidates.shape[1]) - probabilities))
            log_likelihood += float(self.weights[:, 0] @ np.log(probabilities[:, 0])) / 2
        edge_weights = np.bincount(self._candidate_edges, np.concatenate(derivatives, axis=None)).astype(np.float32)
        for (query, key, _, _), (indptr, indices, edges) in zip(self.directions, self._graphs, strict=True):
            graph = CsrMatrix(indptr, indices, edge_weights[edges])
            query.output_gradient = query.backend.multiply_sparse(graph, key.outputs, query.output_gradient)
        return log_likelihood


def _build_csr_pattern(rows: Indices, columns: Indices, row_count: int) -> tuple[Indices, Indices, Indices]:
    """Return the CSR `indptr` and `indices` of the edges (`rows`, `columns`), and each stored entry's edge index."""
    indptr, edges = group_by_label(rows, row_count)
    return indptr, columns[edges].astype(np.int32), edges


def _find_candidates(query: _TrainableMap, key: _TrainableMap, pairs: Pairs, negative_count: int) -> Indices:
    """Return (pair count, 1 + `negative_count`) rows of `key`: a pair's target, then its source's hard negatives.

    The search takes `EXTRA_NEIGHBOUR_COUNT` more neighbours, so that the source's other targets can be dropped.
    """
    query_rows, inverse = np.unique(pairs.source, return_inverse=True)
    k = negative_count + EXTRA_NEIGHBOUR_COUNT
    neighbours = query.backend.top_k(query.outputs[query_rows], key.outputs[: key.candidate_count], k).indices
    negatives_first = np.argsort(pairs.holds(query_rows, neighbours), axis=1, kind="stable")
    columns = negatives_first[:, : max(1, neighbours.shape[1] - EXTRA_NEIGHBOUR_COUNT)]
    return np.column_stack([pairs.target, np.take_along_axis(neighbours, columns, axis=1)[inverse]])
