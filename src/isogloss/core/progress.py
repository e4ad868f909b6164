"""The progress events that long-running operations pass to a callback."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from isogloss.core.arrays import Floats


@dataclass(frozen=True)
class Record:
    """The statistics of one iteration of one stage.

    Attributes:
        stage: The stage's name.
        iteration: The iteration number within the stage, starting at 1.
        objective: The value that the stage maximizes; the nuclear norm for the Hungarian methods.
        seconds: The duration of this iteration.
        pairs: The number of matched pairs.
        level: The schedule's current level: a keep probability or an inverse temperature.
        branch: The name of the selected branch, if the iteration evaluated several.
    """

    stage: str
    iteration: int
    objective: float
    seconds: float
    pairs: int = 0
    level: float = 1.0
    branch: str | None = None


@dataclass(frozen=True)
class Progress:
    """One progress event.

    Attributes:
        task: A description of the running task.
        done: The number of completed units of work.
        total: The total number of units, or None if it is unknown.
        record: The iteration's statistics, if the event reports an iteration.
        maps: The source and target matrices under which that iteration matched rows, each possibly None.
    """

    task: str
    done: int
    total: int | None = None
    record: Record | None = None
    maps: tuple[Floats | None, Floats | None] = (None, None)


type ProgressCallback = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """Discard `progress`. This is the default `ProgressCallback`."""
