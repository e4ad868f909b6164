"""The strategies of a migration as a table and a chart, for the terminal and the HTML report."""

import math
from typing import NamedTuple

from isogloss.alignment.records import Migration, Strategy

TITLES = {
    "recall_at_10": "Recall@10",
    "recall_gain": "Recall gain",
    "ndcg_at_10": "nDCG@10",
    "ndcg_gain": "nDCG gain",
    "overlap_at_10": "Overlap@10",
}
AXIS_STEP = 0.05  # the limits of a chart's axis are multiples of this


class ChartPoint(NamedTuple):
    """A strategy's `name`, its figure as `text`, and the axis positions in [0, 1] of that figure and its interval."""

    name: str
    text: str
    position: float
    low: float
    high: float


class Chart(NamedTuple):
    """One figure of every strategy, on an axis from `start` to `stop`, in points."""

    title: str
    start: int
    stop: int
    points: list[ChartPoint]


def _format_figure(strategy: Strategy, field: str) -> str:
    """Return the attribute `field` of `strategy` in points, with the half-width of its interval."""
    value, (low, high) = getattr(strategy, field), strategy.intervals[field]
    text = format(100 * value, "+.1f" if field.endswith("gain") else ".1f")
    return text + f" ±{100 * max(high - value, value - low):.1f}" * (low < high)


def build_strategy_table(migration: Migration) -> list[list[str]]:
    """Return the cells of the table of strategies, header first. It omits the figures that were not measured."""
    fields = [field for field in TITLES if field in migration.strategies["old"].intervals]
    rows = [["Strategy", *(TITLES[field] for field in fields), "Encoder calls"]]
    for name, strategy in migration.strategies.items():
        once = f", {strategy.encoder_calls_once:,} once" * (strategy.encoder_calls_once > 0)
        figures = (_format_figure(strategy, field) for field in fields)
        rows.append([name + "*" * strategy.is_estimated, *figures, f"{strategy.encoder_calls_per_query} a query{once}"])
    return rows


def build_strategy_charts(migration: Migration) -> list[Chart]:
    """Return a chart of the gain in recall and in nDCG, or without labels one of the overlap."""
    strategies, charts = migration.strategies, []
    for field in ["overlap_at_10"] if strategies["old"].ndcg_gain is None else ["recall_gain", "ndcg_gain"]:
        limits = [limit for strategy in strategies.values() for limit in strategy.intervals[field]]
        start, stop = (
            AXIS_STEP * math.floor(min(0, *limits) / AXIS_STEP),
            AXIS_STEP * math.ceil(max(limits) / AXIS_STEP),
        )
        points = []
        for name, strategy in strategies.items():
            values = getattr(strategy, field), *strategy.intervals[field]
            positions = ((value - start) / (stop - start) for value in values)
            points.append(ChartPoint(name + "*" * strategy.is_estimated, _format_figure(strategy, field), *positions))
        charts.append(Chart(TITLES[field], round(100 * start), round(100 * stop), points))
    return charts


def describe_measurement(migration: Migration) -> str:
    """Return the sentence that says what the figures of `migration` were measured on."""
    queries = f"{migration.queries:,} queries" if migration.queries else "Index rows as queries,"
    return f"{queries} over {migration.index_rows:,} rows, in percentage points with 95% intervals:"


def list_strategy_notes(migration: Migration) -> list[str]:
    """Return the sentences that explain the table of strategies."""
    notes = ["Overlap@10 is the agreement with the new encoder's top ten. It is not a measure of quality."]
    if any(strategy.is_estimated for strategy in migration.strategies.values()):
        notes.append("* Estimated in part, like every overlap, because the new encoder has not embedded every row.")
    prospect = "would improve" if migration.more_pairs_would_help else "would add little to"
    return [*notes, f"More than {migration.pairs:,} pairs {prospect} the map."]
