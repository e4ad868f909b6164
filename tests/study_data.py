"""Fixtures and helpers that the tests of studies share."""

import csv
import io
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import create_autospec

import pytest

import isogloss
from isogloss.studies import runner
from isogloss.studies.tracking import Tracker
from tests.spaces import make_rotated_spaces

SHORT_SCHEDULE = "--set stochastic_interval=2 --set max_iterations=4"
STUDY_COMMAND = "study mine.toml --data data -o out"
STUDY_TOML = """
pairs = ["a-b"]
runs = 3
[[variants]]
name = "=100% mine_"
method = "procrustes"
dictionary = true
"""


def write_dictionary(name, entries):
    Path(f"data/dictionaries/{name}.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in entries))


def write_dataset(word_count=200, **options):
    """Write mine.toml and a data set of the pair a-b, whose first half is for training. Return its gold pairs."""
    a, b, gold = make_rotated_spaces(word_count, 8, **options)
    Path("data/dictionaries").mkdir(parents=True)
    for space in (a, b):
        isogloss.save_vectors(space, f"data/{space.name}.vec")
    write_dictionary("a-b.train", gold[: word_count // 2])
    write_dictionary("a-b.test", gold[word_count // 2 :])
    Path("mine.toml").write_text(STUDY_TOML)
    return gold


def read_table(name="results"):
    return list(csv.DictReader(io.StringIO(Path(f"out/{name}.csv").read_text())))


@pytest.fixture
def dataset():
    return write_dataset()


@pytest.fixture
def in_process(monkeypatch):
    """Execute runs in the test's process, which saves a process start where the executor is not under test."""
    monkeypatch.setattr(runner, "open_executor", lambda scheduler, jobs: nullcontext())


@pytest.fixture
def untracked(monkeypatch):
    """Replace MLflow by a mock, which saves the creation of its schema where tracking is not under test."""
    monkeypatch.setattr(runner, "Tracker", create_autospec(Tracker))
