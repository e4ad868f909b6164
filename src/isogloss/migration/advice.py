"""Choosing one strategy from their figures, and stating the choice."""

from collections.abc import Mapping

from isogloss.alignment.records import Strategy

MIN_GAIN_FRACTION = 0.75  # a cheaper strategy is preferred if it has this fraction of the best gain; set by hand
MIN_UNCONFIRMED_GAIN = 0.01  # in nDCG@10, required of a strategy if the new encoder shows no gain; set by hand

STAY = "Stay with the old encoder"
ACTIONS = {  # in ascending order of cost
    "mapped": "Switch queries to the new encoder, through the map",
    "fused": "Fuse each old query with its mapped new query",
    "rescored": "Rescore the fused query's top {depth} with the new encoder",
    "new": "Embed the index again with the new encoder",
}


def _format_gain(strategy: Strategy) -> str:
    """Return the change of `strategy` in nDCG@10 from the old encoder, in points and with its interval."""
    low, high = strategy.intervals["ndcg_gain"]
    return f"{100 * (strategy.ndcg_gain or 0):+.1f} points of nDCG@10 ({100 * low:+.1f} to {100 * high:+.1f})"


def recommend_strategy(strategies: Mapping[str, Strategy], depth: int) -> tuple[str, str]:
    """Return the recommended key of `strategies`, and the advice as sentences. `depth` is the rescoring depth.

    The key is "old" unless relevance labels show a gain in nDCG. Otherwise it is the first of `ACTIONS` whose interval
    lies above 0 and whose gain is at least `MIN_GAIN_FRACTION` of the largest such gain.
    """
    new = strategies["new"]
    if new.ndcg_gain is None:
        return "old", (
            f"{STAY} for now: without relevance labels (--qrels), quality is unknown. "
            "Agreement with the new encoder cannot distinguish an upgrade from a downgrade."
        )
    if new.intervals["ndcg_gain"][1] < 0:
        return "old", f"{STAY}: the new encoder is worse, by {_format_gain(new)}."
    min_gain = 0 if new.ndcg_gain > 0 else MIN_UNCONFIRMED_GAIN
    candidates = [name for name in ACTIONS if strategies[name].intervals["ndcg_gain"][0] > min_gain]
    if not (gains := {name: strategies[name].ndcg_gain or 0 for name in candidates}):
        remedy = "Embed more rows" if new.is_estimated else "Label more queries"
        return (
            "old",
            f"{STAY}: the new encoder is not shown to be better, at {_format_gain(new)}. {remedy} to narrow that.",
        )
    name = next(name for name, gain in gains.items() if gain >= MIN_GAIN_FRACTION * max(gains.values()))
    advice = f"{ACTIONS[name].format(depth=depth)}: that gives {_format_gain(strategies[name])}."
    if name in {"rescored", "new"} and "fused" in gains:
        advice += f" Fusion alone gives {100 * gains['fused']:+.1f}, and embeds no documents."
    return name, advice
