"""The two searches of a stochastic matching step: each row's nearest neighbours, and its candidate at a given rank."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from isogloss.compute import Backend, DeviceArray, DeviceMatrix, Neighbours, TopKRequest, get_namespace


class RankRequest(NamedTuple):
    """The 0-based `ranks` (queries,) to select by similarity minus `offsets` (candidates,), and their maximum.

    `initial_thresholds` are as in `TopKRequest`.
    """

    offsets: DeviceArray
    ranks: DeviceArray
    max_rank: int
    initial_thresholds: DeviceArray | None = None


class RankSearch(Protocol):
    """Searches between the rows of `x` (n, d) and `y` (m, d). Side 0 has `x` as queries, and side 1 has `y`."""

    def compute_top_similarities(self, x: DeviceMatrix, y: DeviceMatrix, keep_probability: float) -> list[DeviceArray]:
        """Return each side's top k similarities, of shape (queries, k). Ranks will follow `keep_probability`."""

    def select_by_rank(
        self, x: DeviceMatrix, y: DeviceMatrix, requests: dict[int, RankRequest]
    ) -> dict[int, Neighbours]:
        """Return, for each side in `requests`, the (queries,) candidates at the requested ranks and their scores.

        The rows are those of the last `compute_top_similarities`. A rank beyond the last candidate has no valid result.
        """


@dataclass(frozen=True)
class ExactRankSearch:
    """A `RankSearch` that computes one full product for each call, and never waits for a device."""

    backend: Backend
    k: int

    def compute_top_similarities(self, x: DeviceMatrix, y: DeviceMatrix, keep_probability: float) -> list[DeviceArray]:
        """Return the top `k` dot products of each row of `x` with `y`, shape (n, k), and of `y` with `x`, (m, k)."""
        request = [TopKRequest(self.k)]
        return [side.scores for side in self.backend.search_top_k_on_device(x, y, request, request)]

    def select_by_rank(
        self, x: DeviceMatrix, y: DeviceMatrix, requests: dict[int, RankRequest]
    ) -> dict[int, Neighbours]:
        """Return, by side, the index and score of the candidate at each query's 0-based rank in `requests`.

        Side 0 searches `y` for the rows of `x`, and side 1 the reverse. A score is the dot product minus the
        candidate's offset. Both arrays have shape (queries,), and a rank beyond the last candidate is clipped.
        """
        searches: list[list[TopKRequest]] = [[], []]
        for side, (offsets, ranks, max_rank, thresholds) in requests.items():
            searches[side].append(TopKRequest(max_rank + 1, offsets, thresholds, ranks + 1))
        selected = {}
        for side, result in zip(sorted(requests), self.backend.search_top_k_on_device(x, y, *searches), strict=True):
            ranks = requests[side].ranks.clip(max=result.scores.shape[1] - 1)
            entries = get_namespace(ranks).arange(len(ranks), device=ranks.device), ranks
            selected[side] = Neighbours(result.indices[entries], result.scores[entries])
        return selected
