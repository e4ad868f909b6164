"""The latent-variable model (Ruder et al. 2018): VecMap's loop with a sparse one-to-one matching."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from isogloss.compute import Backend, DeviceMatrix
from isogloss.core.pairs import Pairs
from isogloss.matching.base import Matching
from isogloss.methods.base import Actions, Amount, Count, SelfLearning, require_seed_pairs
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem, Solution

type SmallCount = Annotated[int, Meta(ge=1, le=100)]


@dataclass(frozen=True)
class LatentVariable(SelfLearning):
    """Viterbi EM: alternate a minimum-cost matching on a nearest-neighbour graph and a Procrustes fit.

    Attributes:
        normalize: The normalization actions.
        vocabulary_cutoff: The number of leading rows matched on each side. 0 means all.
        direction: "forward" links each source row to its nearest targets, and "backward" the reverse.
        edges: The number of nearest neighbours that a row is linked to.
        source_copies: The maximum number of pairs that contain one source row.
        target_copies: The same for a target row.
        threshold: Stop when the mean nearest-neighbour similarity increases by less than this.
        max_iterations: The iteration limit. 0 means no limit.
    """

    normalize: Actions = ("unit", "center")
    vocabulary_cutoff: Count = 40_000
    direction: Literal["forward", "backward"] = "forward"
    edges: SmallCount = 3
    source_copies: SmallCount = 1
    target_copies: SmallCount = 1
    threshold: Amount = 1e-6
    max_iterations: Count = 0

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem, backend = problem.normalized(self.normalize), problem.backend

        def match_rows(x: DeviceMatrix, y: DeviceMatrix, level: float) -> Matching:
            if self.direction == "forward":
                return Matching(*_match_sparse(backend, x, y, self.edges, self.source_copies, self.target_copies))
            pairs, objective = _match_sparse(backend, y, x, self.edges, self.target_copies, self.source_copies)
            return Matching(pairs.reversed(), objective)

        schedule = Schedule(threshold=self.threshold, limit=self.max_iterations or None)
        stage = Stage("matching", self.vocabulary_cutoff, match_rows, procrustes, schedule)
        return problem.solution(*run(problem, stage, require_seed_pairs(problem), context)[:2])


def _match_sparse(
    backend: Backend, x: DeviceMatrix, y: DeviceMatrix, edge_count: int, x_copies: int, y_copies: int
) -> tuple[Pairs, float]:
    """Return a minimum-cost matching of `x` to `y`, and the mean similarity of a row of `x` to its nearest in `y`.

    Each row of `x` has edges to its `edge_count` nearest rows of `y`. A row is in at most `x_copies` or `y_copies`
    pairs, and may be in none.
    """
    from scipy import sparse  # slow to import, and only this method needs it

    nearest = backend.top_k(x, y, edge_count)
    costs = 1 + nearest.scores.max() - nearest.scores.astype(np.float64)
    indices = np.arange(len(x)).repeat(costs.shape[1]), nearest.indices.ravel()
    edges = sparse.kron(np.ones((x_copies, y_copies)), sparse.coo_array((costs.ravel(), indices), (len(x), len(y))))
    # So sparse a graph seldom has a perfect matching, so each row gets a private dummy column with a high cost.
    graph = sparse.hstack([edges, 2 * costs.max() * sparse.eye_array(edges.shape[0])], format="csr")
    rows, columns = sparse.csgraph.min_weight_full_bipartite_matching(graph)
    pairs = Pairs(rows % len(x), columns % len(y))[columns < edges.shape[1]]
    return pairs, float(nearest.scores[:, 0].mean(dtype=np.float64))
