"""The inputs and measurements of one run, and the JSON file that stores them."""

import hashlib
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from isogloss.core.errors import InputError
from isogloss.core.progress import Record
from isogloss.evaluation.predictions import Prediction
from isogloss.evaluation.scores import Scores
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.retrieval.rules import Retrieval

FORMAT_VERSION = 1


class Run(Struct, frozen=True):
    """Every input that determines a run's result. Fields without a description are those of `Variant`.

    Attributes:
        settings: All settings of the method and the refinement, defaults included.
        max_words: The number of rows read from each vector file. 0 means all.
        data: The SHA-256 of each file that the run reads, by file name.
        code: The source hash of isogloss, or "" in a file of release 0.1.
    """

    pair: str
    seed: int
    method: str
    refine: str | None
    settings: dict[str, Any]
    dictionary: bool
    seed_share: float | None
    max_words: int
    device: str
    data: dict[str, str]
    code: str = ""
    retrieval: Retrieval | None = None

    @property
    def key(self) -> str:
        """A hash of all fields, which names the run's file."""
        return hashlib.sha256(msgspec.json.encode(self, order="sorted")).hexdigest()[:20]

    def is_rerun_of(self, other: Run) -> bool:
        """Return True if `other` has another `code`, and equals this run in the settings and files that both record."""
        merged = replace(other, settings=self.settings | other.settings, data=self.data | other.data, code=self.code)
        return other.code != self.code and merged == replace(self, settings=other.settings | self.settings)


class Measurement(Struct, frozen=True):
    """The scores and cost of one alignment. Fields with a default are absent from the files of some releases.

    Attributes:
        p_at_1: P@1 of the covered test words, in percent.
        aligned: Whether the alignment's verdict was positive.
        seconds: The wall time of the alignment, without reading and scoring.
        history: A record of each iteration.
        distances: The Frobenius distance from each natural initialization to the best rotation, if both spaces
            have the same words.
        covered_words: The number of test words that were scored, out of `source_words`.
        scores: Every metric, as fractions.
        predictions: The result for each test word.
    """

    p_at_1: float
    aligned: bool
    seconds: float
    history: list[Record]
    distances: dict[str, float] = {}
    covered_words: int | None = None
    source_words: int | None = None
    scores: Scores | None = None
    predictions: list[Prediction] = []


class Result(Struct, frozen=True):
    """A finished run. `measurements` has one element, and a second one if the run has a refinement."""

    run: Run
    measurements: list[Measurement]
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION


def get_versions() -> dict[str, str]:
    """Return the versions of the packages, the interpreter and the platform that a result depends on."""
    packages = {name: version(name) for name in ("isogloss", "numpy", "numba", "scipy")}
    return packages | {"python": platform.python_version(), "platform": platform.platform()}


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def save_result(result: Result, output_directory: Path) -> None:
    """Write `result` to runs/KEY.json in `output_directory`."""
    with open_atomic_output(output_directory / "runs" / f"{result.run.key}.json") as file:
        file.write(msgspec.json.encode(result))


def load_results(output_directory: Path) -> list[Result]:
    """Return every result in `output_directory`, oldest first."""

    def load_result(path: Path) -> Result:
        try:
            return msgspec.json.decode(path.read_bytes(), type=Result)
        except (OSError, UnicodeDecodeError, msgspec.MsgspecError) as error:
            raise InputError(f"{path} is corrupt ({error}). Delete it to repeat that run.") from error

    paths = sorted(output_directory.glob("runs/[!.]*.json"), key=lambda path: path.stat().st_mtime)
    return list(map(load_result, paths))
