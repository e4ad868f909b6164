"""Put embedding spaces into one: find the map, translate or search through it, and learn how well it works."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from isogloss.alignment.records import Migration as Migration
    from isogloss.alignment.records import Strategy as Strategy
    from isogloss.alignment.result import Alignment as Alignment
    from isogloss.alignment.result import load_alignment as load_alignment
    from isogloss.core.dictionary import Dictionary as Dictionary
    from isogloss.core.errors import InputError as InputError
    from isogloss.core.pairs import Pairs as Pairs
    from isogloss.core.progress import Progress as Progress
    from isogloss.core.progress import Record as Record
    from isogloss.core.vectors import Vectors as Vectors
    from isogloss.evaluation.analogy import word_analogy as word_analogy
    from isogloss.evaluation.scores import Scores as Scores
    from isogloss.evaluation.similarity import word_similarity as word_similarity
    from isogloss.evaluation.verdict import Verdict as Verdict
    from isogloss.formats.vectors.reader import load_vectors as load_vectors
    from isogloss.formats.vectors.writer import save_vectors as save_vectors
    from isogloss.formats.wordlists.dictionary_reader import load_dictionary as load_dictionary
    from isogloss.maps import Maps as Maps
    from isogloss.matching.assignment import Assignment as Assignment
    from isogloss.matching.assignment import assign as assign
    from isogloss.matching.base import Matching as Matching
    from isogloss.methods.base import Method as Method
    from isogloss.methods.base import starting_point as starting_point
    from isogloss.migration.api import migrate as migrate
    from isogloss.pipeline.api import add as add
    from isogloss.pipeline.api import align as align
    from isogloss.report.page import write_report as write_report
    from isogloss.report.shifts import write_shifts as write_shifts
    from isogloss.retrieval.index import Hits as Hits
    from isogloss.retrieval.rules import Retrieval as Retrieval
    from isogloss.sample import load_sample as load_sample
    from isogloss.semantic_shift.detection import Period as Period
    from isogloss.semantic_shift.detection import Shift as Shift
    from isogloss.semantic_shift.detection import shift as shift
    from isogloss.solve.context import Context as Context
    from isogloss.solve.loop import Schedule as Schedule
    from isogloss.solve.loop import Stage as Stage
    from isogloss.solve.loop import run as run
    from isogloss.solve.problem import Problem as Problem
    from isogloss.solve.problem import Solution as Solution
    from isogloss.studies.runner import study as study
    from isogloss.training.api import train_vectors as train_vectors
    from isogloss.translation.glossary import Entry as Entry
    from isogloss.translation.translator import Translation as Translation

# Names are imported on first use, so that `isogloss --help` loads neither NumPy nor numba.
_EXPORT_MODULES = {
    "Alignment": "alignment.result",
    "Assignment": "matching.assignment",
    "Context": "solve.context",
    "Dictionary": "core.dictionary",
    "Entry": "translation.glossary",
    "Hits": "retrieval.index",
    "InputError": "core.errors",
    "Maps": "maps",
    "Matching": "matching.base",
    "Method": "methods.base",
    "Migration": "alignment.records",
    "Strategy": "alignment.records",
    "Pairs": "core.pairs",
    "Period": "semantic_shift.detection",
    "Problem": "solve.problem",
    "Progress": "core.progress",
    "Record": "core.progress",
    "Retrieval": "retrieval.rules",
    "Schedule": "solve.loop",
    "Scores": "evaluation.scores",
    "Shift": "semantic_shift.detection",
    "Solution": "solve.problem",
    "Stage": "solve.loop",
    "Translation": "translation.translator",
    "Vectors": "core.vectors",
    "Verdict": "evaluation.verdict",
    "add": "pipeline.api",
    "align": "pipeline.api",
    "assign": "matching.assignment",
    "load_alignment": "alignment.result",
    "load_dictionary": "formats.wordlists.dictionary_reader",
    "load_sample": "sample",
    "load_vectors": "formats.vectors.reader",
    "migrate": "migration.api",
    "run": "solve.loop",
    "save_vectors": "formats.vectors.writer",
    "shift": "semantic_shift.detection",
    "starting_point": "methods.base",
    "study": "studies.runner",
    "train_vectors": "training.api",
    "word_analogy": "evaluation.analogy",
    "word_similarity": "evaluation.similarity",
    "write_report": "report.page",
    "write_shifts": "report.shifts",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return import_module("isogloss.sklearn")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'isogloss' has no attribute {name!r}")
    return getattr(import_module(f"isogloss.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
