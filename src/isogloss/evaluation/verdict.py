"""The verdict on an alignment, and its wording."""

from dataclasses import dataclass

WORKING_PRECISION = 0.5  # "It worked" requires evidence of at least this P@1
SPOT_CHECK_ADVICE = "For a spot check, mark the sheet of `lexicon --sample 100` and pass it to `evaluate`."


@dataclass(frozen=True)
class Verdict:
    """The validation of one pair of spaces.

    Attributes:
        ok: Whether they are aligned, however weakly.
        score: The strength of the evidence: 0 for a wrong map, and 1 at the threshold for `ok`.
        evidence: What was measured, in a line.
        advice: What to try after a failure, or how to measure an unknown accuracy.
        accuracy: P@1 on known pairs that took no part in the fit, or None if there are too few.
        estimate: A 90% interval for P@1. It is set wherever `accuracy` is, and otherwise only for inputs like those
            on which its coverage was checked.
        is_of_words: Whether the rows are words, whose partners are translations.
        is_accurate: Whether there is evidence that P@1 is at least 50%, which the summary reports as "It worked".
    """

    ok: bool
    score: float
    evidence: str
    advice: str = ""
    accuracy: float | None = None
    estimate: tuple[float, float] | None = None
    is_of_words: bool = True
    is_accurate: bool = False

    @property
    def summary(self) -> str:
        """The outcome, the expected accuracy, and the advice."""
        if not self.ok:
            return f"It failed. {self.advice}"
        subject = "translations will be right" if self.is_of_words else "rows will find their partner first"
        precision, forecast, advice = self.accuracy, "", self.advice
        if self.estimate is not None:
            low, high = self.estimate
            precision, forecast = (low + high) / 2, f": probably {low:.0%} to {high:.0%} of {subject}"
        elif precision is not None:
            forecast = f": about {precision:.0%} of {subject}"
        if self.is_accurate:
            outcome = "It worked"
        elif precision is None:
            outcome = "The spaces are aligned, but the accuracy is unknown"
        elif precision >= WORKING_PRECISION:
            outcome, forecast = "It probably worked", forecast.replace("probably ", "")
        else:
            outcome, advice = "It is weak", advice or "More known pairs would help."
        return f"{outcome}{forecast}. {advice}".rstrip()

    @property
    def details(self) -> str:
        """The evidence and its score."""
        return f"{self.evidence} Score {self.score:.1f}, where 1 passes."

    def __str__(self) -> str:
        return f"{self.summary}\n{self.details}"
