"""Fusing a query's old embedding with its mapped new one, into one vector for the existing index."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from isogloss.core.arrays import Floats, normalize_rows
from isogloss.maps import Spectrum
from isogloss.migration.candidates import Channels
from isogloss.migration.encoder_map import EncoderMaps
from isogloss.normalize import Step, Transform, apply_transform, make_linear_transform

# The old query is multiplied by (covariance + ridge) ^ (power / 2). The power was chosen on the questions of
# docs/benchmarks/migration.md, without mpnet. The ridge, relative to the mean eigenvalue, was set by hand.
WHITENING_POWER, WHITENING_RIDGE = -1.0, 0.05


class Fusion(NamedTuple):
    """The `weight` of the mapped query's standardized score. The old query's, in `channel`, has the remainder."""

    weight: float
    channel: Literal["plain", "whitened"]

    def combine_scores(self, scores: Channels) -> Floats:
        """Return the fused scores."""
        return np.asarray(self.weight * scores.mapped + (1 - self.weight) * getattr(scores, self.channel))


# The first is the default.
FUSIONS = [Fusion(weight, channel) for channel in ("whitened", "plain") for weight in (0.5, 0.3, 0.7)]


@dataclass(frozen=True)
class QueryChannels:
    """The queries of each channel, scaled so that their scores over the index have a mean variance of 1.

    Attributes:
        vectors: (queries, dimensions) The scaled queries.
        means: (queries, 1) The mean score of each scaled query over the index.
        transforms: By channel name, the map from a raw query to its vector before scaling.
        scales: By channel name, the factor that was applied.
    """

    vectors: Channels
    means: Channels
    transforms: dict[str, Transform]
    scales: dict[str, float]

    @classmethod
    def from_queries(cls, maps: EncoderMaps, old: Floats, new: Floats, reference: Floats) -> QueryChannels:
        """Return the channels of the raw queries `old` and `new`. `reference` holds random raw rows of the index."""
        shared_rows = maps.map_index(reference)
        covariance = np.cov(shared_rows.T)
        centring = Step("subtract", apply_transform(maps.index_map, reference).mean(axis=0))
        whitening = make_linear_transform(Spectrum.from_gram(covariance, WHITENING_RIDGE).to_power(WHITENING_POWER))
        transforms = {
            "old": (),
            "mapped": maps.query_map,
            "plain": maps.index_map,
            "whitened": (*maps.index_map, centring, *whitening),
        }
        vectors, means, scales = [], [], {}
        for name, transform in transforms.items():
            queries = apply_transform(transform, new if name == "mapped" else old)
            rows = normalize_rows(reference) if name == "old" else shared_rows
            row_covariance = np.cov(rows.T) if name == "old" else covariance
            scales[name] = float(max(np.vecdot(queries @ row_covariance, queries).mean(), 1e-30) ** -0.5)
            vectors.append(queries * scales[name])
            means.append((vectors[-1] @ rows.mean(axis=0))[:, None])
        return cls(Channels(*vectors), Channels(*means), transforms, scales)

    def make_fusion_transform(self, fusion: Fusion) -> Transform:
        """Return the map of a raw old query to the vector that `fusion` adds to the mapped new query."""
        factor = (1 - fusion.weight) / fusion.weight * self.scales[fusion.channel] / self.scales["mapped"]
        return *self.transforms[fusion.channel], Step("scale", np.full(self.vectors.mapped.shape[1], factor))
