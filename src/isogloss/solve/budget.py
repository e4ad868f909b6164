"""A limit on the work of a search for an initialization, counted from matrix shapes and never from the clock."""

from dataclasses import dataclass, replace

from isogloss.core.pairs import Pairs
from isogloss.solve.context import Context
from isogloss.solve.loop import Stage, StageResult, run
from isogloss.solve.problem import Problem

# An iteration on n x m rows of d dimensions costs (n m)^0.75 (d + 150) units. The exponent is below 1 because a larger
# search probes a smaller fraction of the cells. Fitted to CPU times on word vectors, on a processor with AVX2.
PAIR_COUNT_EXPONENT, OVERHEAD_DIMENSIONS, PASSES_PER_UNIT = 0.75, 150, 3.1e-10
SCORING_ITERATIONS = 6  # matching and scoring a stage's result costs as much as this many iterations


@dataclass
class SearchBudget:
    """The estimated work that a search may still do.

    Attributes:
        remaining_passes: One pass is a float32 product of 20,000 x 300 by 300 x 20,000.
    """

    remaining_passes: float

    def run_stage(self, problem: Problem, stage: Stage, start: Pairs, context: Context) -> StageResult:
        """Return the result of `run`, limited to the affordable iterations (at least one), and deduct their cost."""
        n, m = (min(len(space), stage.words or len(space)) for space in (problem.source, problem.target))
        dimension_count = max(problem.source.dimensions, problem.target.dimensions)
        iteration_passes = PASSES_PER_UNIT * (n * m) ** PAIR_COUNT_EXPONENT * (dimension_count + OVERHEAD_DIMENSIONS)
        affordable_count = self.remaining_passes / iteration_passes - SCORING_ITERATIONS
        limit = max(1, int(min(affordable_count, stage.schedule.limit or affordable_count)))
        record_count = len(context.history)
        result = run(problem, replace(stage, schedule=replace(stage.schedule, limit=limit)), start, context)
        self.remaining_passes -= iteration_passes * (len(context.history) - record_count + SCORING_ITERATIONS)
        return result
