"""Running and measuring the command, and printing what was measured."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

PAIRS = "es-fr de-es de-fr de-it de-el es-zh en-de en-es en-fr en-it en-ru en-fi en-el en-zh de-ru"


def time_call(function, repeats=1):
    """Return the shortest time in seconds of `repeats` calls of `function`, and the last result."""
    best = np.inf
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        best = min(best, time.perf_counter() - start_time)
    return best, result


def measure_pass():
    """Return NumPy's time, on all cores, for a 20,000 x 300 by 300 x 20,000 float32 product."""
    rows = np.random.default_rng(0).random((20_000, 300), np.float32)
    return 5 * time_call(lambda: rows[:4000] @ rows.T, repeats=7)[0]


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_table_header(title, *columns):
    """Start a Markdown table."""
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


@dataclass(frozen=True)
class Run:
    """A finished process."""

    passes: float
    seconds: float
    cpu_seconds: float
    megabytes: int
    status: int
    output: str


@dataclass(frozen=True)
class BenchmarkContext:
    """A corpus, a scratch directory, the pairs to measure and the seconds that a pass takes."""

    vectors_directory: Path
    dictionaries_directory: Path
    scratch: Path
    pairs: list[str] | None
    one_pass: float

    def load_vectors(self, pair):
        return [self.vectors_directory / f"{language}.vec" for language in pair.split("-")]

    def get_dictionary_path(self, pair, split):
        return self.dictionaries_directory / f"{pair}.{split}.tsv"

    def run_python(self, *arguments, kilobytes="unlimited", **environment):
        """Run a whole process. A small launcher measures it, since a child inherits its parent's peak memory.

        `kilobytes` limits its own memory, which leaves out the files that it maps.
        """
        launcher = (
            "import os, subprocess, sys, time; began = time.perf_counter();"
            "_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0);"
            "print('\\n', time.perf_counter() - began, usage.ru_utime + usage.ru_stime,"
            " usage.ru_maxrss, os.waitstatus_to_exitcode(status))"
        )
        with tempfile.TemporaryDirectory(dir=self.scratch) as empty_cache:
            environment = os.environ | {"ISOGLOSS_CACHE": empty_cache} | environment
            limited = ["sh", "-c", f'ulimit -d {kilobytes}; exec "$@"', "sh"]
            command = [*limited, sys.executable, "-c", launcher, sys.executable, *map(str, arguments)]
            process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        output, _, figures = process.stdout.rstrip().rpartition("\n")
        seconds, cpu, peak, status = figures.split()
        if int(status) not in {0, 3}:
            raise RuntimeError(f"{arguments} exited with {status}:\n{process.stderr[-2000:]}")
        megabytes = int(peak) * (1 if sys.platform == "darwin" else 1024) // 10**6
        return Run(float(seconds) / self.one_pass, float(seconds), float(cpu), megabytes, int(status), output)

    def run_isogloss(self, *arguments, **environment):
        return self.run_python("-m", "isogloss", *arguments, **environment)

    def run_align(self, pair, *options, **environment):
        return self.run_isogloss(
            "align", *self.load_vectors(pair), "-o", self.scratch / "last.iso", *options, **environment
        )

    def measure_precision(self, pair):
        """Return P@1 on the test dictionary, in percent."""
        source, target = pair.split("-")
        arguments = (
            self.scratch / "last.iso",
            self.get_dictionary_path(pair, "test"),
            "--from",
            source,
            "--to",
            target,
            "--json",
        )
        return 100 * json.loads(self.run_isogloss("evaluate", *arguments).output)["p_at_1"]
