"""The matcher interface, its result types, and the mutual-neighbour rule that all matchers share."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from isogloss.compute import DeviceArray, DeviceMatrix, as_numpy
from isogloss.core.arrays import Indices
from isogloss.core.pairs import Pairs


def select_mutual_pairs(forward: Pairs, backward: Pairs) -> Pairs:
    """Return the pairs of `forward` that also occur in `backward`, in linear time and in their original order.

    Args:
        forward: (source, its best target) pairs.
        backward: (its best source, target) pairs, with at most one pair for each target.
    """
    best_sources = np.full(max(forward.target.max(initial=0), backward.target.max(initial=0)) + 1, -1)
    best_sources[backward.target] = backward.source
    return forward[best_sources[forward.target] == forward.source]


class DevicePairs(Pairs):
    """Unweighted pairs on a device. `source` and `target` are transferred to the host when they are first read.

    Attributes:
        device_indices: The source and the target indices on the device. None in a copy made by `replace`.
        row_counts: The exclusive upper bounds of those indices.
    """

    device_indices: tuple[DeviceArray, DeviceArray] | None = None
    row_counts: tuple[int, int]

    @classmethod
    def from_device(cls, source: DeviceArray, target: DeviceArray, row_counts: tuple[int, int]) -> Self:
        """Return the pairs of the device arrays `source` and `target`, whose values are below `row_counts`."""
        pairs = object.__new__(cls)
        vars(pairs).update(device_indices=(source, target), row_counts=row_counts)
        return pairs

    def __len__(self) -> int:
        return len(self.device_indices[0] if self.device_indices else self.source)

    @cached_property
    def source(self) -> Indices:
        """The source row indices, copied from the device to the host."""
        return as_numpy(vars(self)["device_indices"][0])

    @cached_property
    def target(self) -> Indices:
        """The target row indices, copied from the device to the host."""
        return as_numpy(vars(self)["device_indices"][1])


@dataclass(frozen=True, eq=False)
class TransportPlan:
    """A soft matching: `mass[i, j]` is the weight of the pair of rows `source[i]` and `target[j]`.

    `mass` is on the device.
    """

    source: Indices
    target: Indices
    mass: DeviceMatrix

    def __len__(self) -> int:
        return len(self.source)

    def find_mutual_pairs(self) -> Pairs:
        """Return the pairs whose entry of `mass` is the maximum of both its row and its column."""
        backward, forward = (as_numpy(self.mass.argmax(axis=axis)) for axis in (0, 1))
        return select_mutual_pairs(Pairs(self.source, self.target[forward]), Pairs(self.source[backward], self.target))


type Matches = Pairs | TransportPlan


def as_pairs(matches: Matches) -> Pairs:
    """Return `matches` unchanged if it is a `Pairs`, or its mutual pairs if it is a `TransportPlan`."""
    return matches.find_mutual_pairs() if isinstance(matches, TransportPlan) else matches


class Matching(NamedTuple):
    """The result of one matching step.

    Attributes:
        pairs: The matched rows, as pairs or as a transport plan.
        objective: The matcher's score for the current map. Higher is better.
        branch: The name of the selected initialization, for matchers that try several.
    """

    pairs: Matches
    objective: float
    branch: str | None = None


class Matcher(Protocol):
    """Matches the rows of two mapped spaces. An instance serves one stage, and may keep state between iterations."""

    def __call__(self, x: DeviceMatrix, y: DeviceMatrix, level: float, /) -> Matching:
        """Return the matching of the rows of `x`, of shape (n, d), to those of `y`, of shape (m, d).

        `level` is the schedule's current value: a keep probability or an inverse temperature, or unused. The caller
        must not modify `x` or `y` afterwards.
        """
