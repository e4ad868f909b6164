import sys
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import isogloss
from isogloss.cli import main
from isogloss.compute import DEVICES, get_backend
from tests.spaces import make_rotated_spaces

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ISOGLOSS_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=DEVICES, scope="session")
def backend(request):
    try:
        return get_backend(request.param)
    except isogloss.InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def gensim():
    return pytest.importorskip("gensim.models", reason="needs gensim, which only conda-forge builds, for Python 3.14")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def sample():
    return isogloss.load_sample()


@pytest.fixture(scope="session")
def sample_alignment(sample):
    return isogloss.align(*sample[:2])


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in this process, on `line` split at spaces plus `extra_arguments`."""

    def run_command(line, *extra_arguments):
        try:
            main([*line.split(), *map(str, extra_arguments)])
        except SystemExit as system_exit:
            sys.stdout.flush()
            return Outcome(system_exit.code or 0, *capsys.readouterr())

    return run_command


@pytest.fixture
def vector_files(tmp_path):
    """Write a.vec, b.vec and their dictionary a-b.tsv to the working directory, and return (a, b, gold pairs)."""
    a, b, gold = make_rotated_spaces()
    isogloss.save_vectors(a, "a.vec")
    isogloss.save_vectors(b, "b.vec")
    (tmp_path / "a-b.tsv").write_text("".join(f"{x}\t{y}\n" for x, y in gold))
    return a, b, gold


@pytest.fixture
def saved_alignment(vector_files, run_cli):
    """Write the files of `vector_files` and their alignment a-b.iso, and return (a, b, gold pairs)."""
    assert run_cli("align a.vec b.vec -o a-b.iso -d a-b.tsv --method procrustes").status == 0
    return vector_files
