"""The `Method` base class, the constrained types of its settings, and shared initializations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import chain
from typing import Annotated, Any, Self, TypeAliasType, get_args, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta

from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps
from isogloss.matching.neighbours import find_nearest_pairs
from isogloss.normalize import Action
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.joint_problem import JointProblem
from isogloss.solve.problem import Problem, Solution
from isogloss.space import Space

type Count = Annotated[int, Meta(ge=0, le=10**9)]
type PositiveCount = Annotated[int, Meta(ge=1, le=10**9)]
type Amount = Annotated[float, Meta(ge=0, le=1e9)]
type Exponent = Annotated[float, Meta(ge=0, le=4)]
type PositiveAmount = Annotated[float, Meta(gt=0, le=1e9)]
type Probability = Annotated[float, Meta(gt=0, le=1)]
type Actions = tuple[Action, ...]

INDUCTION_VOCABULARY_SIZE = 10_000  # rows of each space matched under a given start; set by hand


@dataclass(frozen=True)
class Method(ABC):
    """An algorithm that aligns two spaces. Subclass it as a frozen dataclass, whose fields are its settings."""

    @abstractmethod
    def solve(self, problem: Problem, context: Context) -> Solution:
        """Return the alignment of the raw spaces of `problem`, drawing random numbers from `context.rng`."""

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        """Return `solution` updated with the known pairs that were held out to measure its accuracy.

        `problem.dictionary` now includes those pairs. By default, `problem` is solved again. Return `solution` itself
        to skip the update.
        """
        return self.solve(problem, context)

    def solve_jointly(self, problem: JointProblem, placed: dict[str, Space], context: Context) -> dict[str, Space]:
        """Return the jointly refined spaces of `problem`, by name. By default, `placed` is returned unchanged.

        `placed` holds three or more spaces that were aligned in pairs and merged into one shared space.
        """
        return placed

    @property
    def uses_seeds(self) -> bool:
        """Whether the method uses `Problem.dictionary` and `Problem.start`."""
        return True

    @property
    def settings(self) -> dict[str, Any]:
        """The value of every setting by name, as JSON-compatible types."""
        return dict(msgspec.json.decode(msgspec.json.encode(self, enc_hook=repr)))

    def with_settings(self, settings: Mapping[str, object]) -> Self:
        """Return a copy of this method with `settings` validated and applied. Strings are parsed to the field type."""
        if not settings:
            return self
        values = self.settings
        for key, value in settings.items():
            if key not in values:
                raise make_unknown_name_error("setting", key, [field.name for field in fields(self)])
            if isinstance(value, np.generic):
                value = value.item()
            elif isinstance(value, str) and isinstance(values[key], list):
                value = value.replace(",", " ").split()
            values[key] = None if isinstance(value, str) and value.lower() == "none" else value
            try:
                msgspec.convert({key: values[key]}, type(self), strict=False)
            except msgspec.ValidationError as error:
                choices = ", ".join(_list_choices(get_type_hints(type(self))[key]))
                cause = f"Choose from: {choices}" if choices else str(error).partition(" - at")[0]
                raise InputError(f"Cannot set {key} to {value!r}. {cause}.") from error
        return msgspec.convert(values, type(self), strict=False)


@dataclass(frozen=True)
class SelfLearning(Method):
    """A method that uses known pairs only for initialization, so that it is not refitted with the held-out pairs."""

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        return solution


def _list_choices(annotation: object) -> list[str]:
    """Return the string literals in the type `annotation`, including those in nested types."""
    if isinstance(annotation, TypeAliasType):
        return _list_choices(annotation.__value__)
    return (
        [annotation]
        if isinstance(annotation, str)
        else [*chain.from_iterable(map(_list_choices, get_args(annotation)))]
    )


def induce_dictionary(problem: Problem) -> Pairs:
    """Return the mutual nearest neighbours among the first `INDUCTION_VOCABULARY_SIZE` rows under `problem.start`."""
    assert problem.start is not None
    return find_nearest_pairs(
        problem.backend, *(space.get_top_rows(INDUCTION_VOCABULARY_SIZE) for space in problem.start.at_unit_length())
    )


def get_seed_pairs(problem: Problem) -> Pairs | None:
    """Return `problem.dictionary` plus the pairs of other rows that `problem.start` induces; None if it has neither."""
    if problem.start is None:
        return problem.dictionary
    induced = induce_dictionary(problem)
    return induced if problem.dictionary is None else problem.dictionary + induced.apart_from(problem.dictionary)


def require_seed_pairs(problem: Problem) -> Pairs:
    """Return `get_seed_pairs(problem)`, or raise `InputError` if `problem` has neither a dictionary nor a start."""
    if (pairs := get_seed_pairs(problem)) is None:
        raise InputError("This method needs a dictionary. Pass --dictionary or --start, or use --method auto.")
    return pairs


def starting_point(problem: Problem, normalize: Actions = ("unit",)) -> tuple[Problem, Maps]:
    """Return the preprocessed problem and the initial maps for a self-learning method.

    If `problem.start` is set, the spaces are its aligned spaces at unit length. Otherwise they are normalized by the
    actions `normalize`. The maps are the identity if there is no dictionary. Otherwise they are the Procrustes fit to
    the dictionary and to any pairs that the start induces.
    """
    if problem.start is not None:
        problem = problem.over(*problem.start.at_unit_length())
    else:
        problem = problem.normalized(normalize)
    if problem.dictionary is not None:
        return problem, procrustes(problem, require_seed_pairs(problem))
    return problem, Maps(np.eye(problem.source.dimensions, problem.target.dimensions))
