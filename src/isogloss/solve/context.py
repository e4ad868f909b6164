"""The state of one run of a method: its random generator, progress callback and iteration history."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice

import numpy as np

from isogloss.core.errors import check_count
from isogloss.core.progress import Progress, ProgressCallback, Record, ignore_progress
from isogloss.maps import Maps


@dataclass(frozen=True)
class Context:
    """The state of one run of a method.

    Attributes:
        seed: The seed of `rng`.
        rng: The generator from which a method must draw all its random numbers.
        observer: The progress callback, called after every iteration.
        history: The record of every iteration so far.
    """

    seed: int
    rng: np.random.Generator
    observer: ProgressCallback = ignore_progress
    history: list[Record] = field(default_factory=list)

    @classmethod
    def of(cls, seed: int, observer: ProgressCallback = ignore_progress) -> Context:
        """Return a context with an empty history, a generator seeded by `seed`, and the callback `observer`."""
        return cls(check_count("seed", seed), np.random.default_rng(seed), observer)

    def anew(self) -> Context:
        """Return a context that shares this history and observer, with the generator reset to `seed`.

        Each pair of spaces gets one, so that its result does not depend on the pairs aligned before it.
        """
        return replace(self, rng=np.random.default_rng(self.seed))

    def unrecorded(self) -> Context:
        """Return a context that shares this generator, but neither adds to this history nor reports progress."""
        return Context(self.seed, self.rng)

    def iterations(self, stage: str, total: int | None = None) -> Iterator[Iteration]:
        """Yield `total` iterations (None: unlimited) of the stage named `stage`.

        Each is timed from when it is yielded until its `record` method is called.
        """
        return (Iteration(self, stage, number, total) for number in islice(count(1), total))


@dataclass(frozen=True)
class Iteration:
    """A running iteration: the `number`th, counted from 1, of the `total` iterations of `stage`."""

    context: Context
    stage: str
    number: int
    total: int | None
    start_time: float = field(default_factory=time.perf_counter)

    def record(
        self, objective: float, pairs: int = 0, level: float = 1.0, branch: str | None = None, maps: Maps = Maps()
    ) -> None:
        """Append this iteration to the context's history, and call its observer.

        `objective`, `pairs`, `level` and `branch` are the fields of `Record`. `maps` are those used for matching.
        """
        record = Record(self.stage, self.number, objective, time.perf_counter() - self.start_time, pairs, level, branch)
        self.context.history.append(record)
        self.context.observer(Progress(self.stage, self.number, self.total, record, maps))
