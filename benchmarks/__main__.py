"""Run benchmarks by name: python -m benchmarks VECTORS DICTIONARIES [NAME[=VARIANT,...] ...]"""

import argparse
import pkgutil
import tempfile
from importlib import import_module
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks.harness import BenchmarkContext, measure_pass

PREFIX = "benchmark_"
DEFAULT_NAMES = ["search", "commands", "files", "solvers"]

# Each function `benchmark_NAME(bench, variants)` in this package is the benchmark NAME.
MODULES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "__main__"]
BENCHMARKS = {
    name.removeprefix(PREFIX): function
    for module in MODULES
    for name, function in vars(import_module(f"benchmarks.{module}")).items()
    if name.startswith(PREFIX)
}

parser = argparse.ArgumentParser("python -m benchmarks", description=f"Names: {', '.join(BENCHMARKS)}.")
parser.add_argument("vectors", type=Path, help="a directory of LANGUAGE.vec")
parser.add_argument("dictionaries", type=Path, help="a directory of PAIR.train.tsv and PAIR.test.tsv")
parser.add_argument("names", nargs="*", default=DEFAULT_NAMES)
parser.add_argument("--pairs", nargs="+", help="instead of each benchmark's default pairs")
parser.add_argument("--scratch", type=Path, help="keep alignments here")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    scratch = arguments.scratch or Path(temporary)
    scratch.mkdir(exist_ok=True)
    bench = BenchmarkContext(arguments.vectors, arguments.dictionaries, scratch, arguments.pairs, measure_pass())
    blas = ", ".join(
        f"{library['internal_api']} {library.get('architecture')} x {library['num_threads']}"
        for library in threadpool_info()
    )
    print(f"One pass takes {bench.one_pass:.2f} s ({blas}).")
    for request in arguments.names:
        name, _, variants = request.partition("=")
        BENCHMARKS[name](bench, *([variants.split(",")] if variants else []))
