"""Resolution of method and refinement names, with their settings, to a `Configuration`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import PathLike
from isogloss.methods.base import Method
from isogloss.methods.catalogue import get_method, get_refinement
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem, Solution

REFINE_PREFIX = "refine."


@dataclass(frozen=True)
class _GivenStart(Method):
    """Returns `problem.start` unchanged. It is the method when only a refinement is requested."""

    def solve(self, problem: Problem, context: Context) -> Solution:
        assert problem.start is not None
        return problem.start


@dataclass(frozen=True)
class Configuration:
    """The `method` and the optional `refinement` to run on each pair of spaces, with their names."""

    name: str
    method: Method
    refine_name: str | None = None
    refinement: Method | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the method and, prefixed with `REFINE_PREFIX`, those of the refinement."""
        refine_settings = self.refinement.settings if self.refinement else {}
        return self.method.settings | {REFINE_PREFIX + key: value for key, value in refine_settings.items()}

    @property
    def _refines_with_dictionary(self) -> bool:
        """Whether the refinement receives the dictionary: if it is supervised, or if no method runs before it."""
        return bool(getattr(self.refinement, "supervised", False)) or isinstance(self.method, _GivenStart)

    def check_inputs(self, has_dictionary: bool, has_start: bool) -> None:
        """Raise `InputError` if a dictionary or a start would be ignored, or if a required dictionary is missing."""
        if getattr(self.refinement, "supervised", False) and not has_dictionary:
            raise InputError(f"--refine {self.refine_name} needs a dictionary. Pass --dictionary, or use cih or ih.")
        if not self.method.uses_seeds and (has_start or (has_dictionary and not self._refines_with_dictionary)):
            raise InputError(f"--method {self.name} is unsupervised, and would ignore a dictionary or --start.")

    def solve(self, problem: Problem, context: Context) -> Solution:
        """Return the solution of `problem` by the method, followed by the refinement if there is one."""
        solution = self.method.solve(problem, context)
        if self.refinement is None:
            return solution
        dictionary = problem.dictionary if self._refines_with_dictionary else None
        return self.refinement.solve(replace(problem, start=solution, dictionary=dictionary), context)

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        """Return the result of `Method.fold_in` of the refinement, or of the method if there is no refinement."""
        return (self.refinement or self.method).fold_in(problem, solution, context)


def resolve_method(
    method: str | Method | None,
    refine: str | None,
    settings: Mapping[str, object],
    has_start: bool = False,
    encoder: PathLike | None = None,
) -> Configuration:
    """Return the `Configuration` for the arguments of `align`, or raise `InputError` if they are invalid.

    Args:
        method: A method's name or a `Method`. None means "auto", or no method if a start is to be refined.
        refine: A refinement's name, or None.
        settings: Overrides of the method's settings and, prefixed with `REFINE_PREFIX`, of the refinement's.
        has_start: Whether an initial alignment is given.
        encoder: The name or directory of a model, which becomes the setting `encoder` of "auto".
    """
    if not isinstance(settings, Mapping):
        raise InputError(f"settings must be a mapping such as {{'words': 5000}}, got {settings!r}.")
    if encoder is not None:
        if (requested := method or ("start" if refine and has_start else "auto")) != "auto":
            raise InputError(f"--encoder requires --method auto, got {requested!r}.")
        settings = {**settings, "encoder": os.fspath(encoder)}
    method_settings = {key: value for key, value in settings.items() if not key.startswith(REFINE_PREFIX)}
    refine_settings = {
        key.removeprefix(REFINE_PREFIX): value for key, value in settings.items() if key not in method_settings
    }
    if refine is None and refine_settings:
        raise InputError(f"The setting {REFINE_PREFIX}{min(refine_settings)} needs --refine.")
    if method is None and refine is not None and has_start:
        refine_settings = method_settings | refine_settings
        return Configuration("start", _GivenStart(), refine, get_refinement(refine).with_settings(refine_settings))
    refinement = None if refine is None else get_refinement(refine).with_settings(refine_settings)
    if isinstance(method, Method):
        name = f"{type(method).__module__}:{type(method).__qualname__}"
        return Configuration(name, method.with_settings(method_settings), refine, refinement)
    return Configuration(
        method or "auto", get_method(method or "auto").with_settings(method_settings), refine, refinement
    )
