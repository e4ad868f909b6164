"""Statistics over the seeds of one variant on one pair."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from scipy import stats

from isogloss.studies.definition import Variant
from isogloss.studies.results import Measurement

type Value = str | float | None

SUCCESS_THRESHOLD = 5.0  # the P@1 in percent above which a run counts as a success, as in Garneau et al. 2020


def compute_half_width(values: Sequence[float]) -> float:
    """Return half the width of the 95% Student's t interval for the mean of `values`, or 0 for a single value."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else 0.0


class VariantResults(NamedTuple):
    """The finished runs of one variant on one pair, either before or after its refinement.

    Attributes:
        label: One of the variant's `labels`.
        measurements: One for each seed.
        published: The paper's P@1 in percent, if it was measured on the same data.
    """

    label: str
    variant: Variant
    pair: str
    measurements: list[Measurement]
    published: float | None = None

    @property
    def precisions(self) -> list[float]:
        """The P@1 of each run, in percent."""
        return [run.p_at_1 for run in self.measurements]

    @property
    def iteration_counts(self) -> list[int]:
        """The number of iterations of each run."""
        return [len(run.history) for run in self.measurements]

    @property
    def iteration_seconds(self) -> list[float]:
        """The mean seconds per iteration of each run, or 0 for a run without iterations."""
        return [sum(record.seconds for record in run.history) / max(1, len(run.history)) for run in self.measurements]

    @property
    def is_seed_dependent(self) -> bool:
        """True if two runs differ in P@1 or in an objective. Otherwise an interval of width 0 would mislead."""
        return len({(run.p_at_1, *(record.objective for record in run.history)) for run in self.measurements}) > 1

    def compute_word_precisions(self) -> dict[str, float]:
        """Return the fraction of runs that are correct for each covered test word, or {} without predictions."""
        outcomes = defaultdict(list)
        if all(run.predictions for run in self.measurements):
            for entry in (entry for run in self.measurements for entry in run.predictions if entry.rank is not None):
                outcomes[entry.source].append(entry.rank == 1)
        return {word: fmean(values) for word, values in outcomes.items()}

    def build_row(self) -> dict[str, Value]:
        """Return the row of the results table by column name. A value that is not available is None.

        "Success" is the fraction of runs whose P@1, in percent, exceeds `SUCCESS_THRESHOLD`.
        """
        first, scores = self.measurements[0], [run.scores for run in self.measurements if run.scores]
        has_scores = len(scores) == len(self.measurements)
        return {
            "Variant": self.label,
            "Pair": self.pair,
            "Runs": len(self.measurements),
            "Best": max(self.precisions),
            "Mean": fmean(self.precisions),
            "95% interval": compute_half_width(self.precisions) if self.is_seed_dependent else None,
            "Paper": self.published,
            "Coverage": f"{first.covered_words:,} of {first.source_words:,}" if first.source_words else None,
            "Success": fmean(precision > SUCCESS_THRESHOLD for precision in self.precisions),
            "Seconds": fmean(run.seconds for run in self.measurements),
            "Iterations": round(fmean(self.iteration_counts)),
            "Seconds per iteration": fmean(self.iteration_seconds) if any(self.iteration_counts) else None,
            "P@5": fmean(100 * score.p_at_5 for score in scores) if has_scores else None,
            "P@10": fmean(100 * score.p_at_10 for score in scores) if has_scores else None,
            "MRR@10": fmean(score.mrr_at_10 for score in scores) if has_scores else None,
        }
