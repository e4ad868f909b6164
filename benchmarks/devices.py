"""Searches, VecMap's iteration and whole methods on every available device, beside dense baselines."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

import isogloss
from benchmarks import dense
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.compute import TopKRequest, get_backend
from isogloss.maps import Maps
from isogloss.matching.neighbours import NeighbourMatcher
from isogloss.methods.vecmap import VecMap
from isogloss.solve.context import Context
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem
from isogloss.space import Space

DEFAULT_DEVICES = ("cuda", "mps", "cpu")
WORD_COUNT = 20_000
AUDIT_INTERVAL = 40  # iterations between two comparisons with the exact step


def select_available_devices(names):
    """Yield the devices in `names` that this machine has."""
    for name in names:
        with suppress(isogloss.InputError):
            get_backend(name)
            yield name


def load_problem(bench, pair, device):
    """Return the normalized problem of the language `pair`, with its training dictionary."""
    spaces = [isogloss.load_vectors(path).usable() for path in bench.load_vectors(pair)]
    dictionary = isogloss.load_dictionary(bench.get_dictionary_path(pair, "train"))
    pairs = dictionary.resolve(*(space.vocabulary for space in spaces)).pairs
    return Problem(*(Space(space, get_backend(device)) for space in spaces), pairs).normalized(VecMap.normalize)


def benchmark_device_steps(bench, names=DEFAULT_DEVICES):
    """Time a search and one iteration against plain torch, on the same device. Each ends with results on the host."""
    print_table_header(f"{WORD_COUNT:,} words of en-de", "Step", "Device", "Milliseconds", "Plain torch", "Ratio")
    for device in select_available_devices(names):
        problem, context = load_problem(bench, "en-de", device), Context.of(0)
        backend, seeds = problem.backend, problem.dictionary.within(WORD_COUNT, WORD_COUNT)
        x, y = problem.mapped(Maps(), WORD_COUNT)
        tensors = list(map(get_backend("torch-cpu" if device == "cpu" else device).to_device, (x, y)))
        repeat_count, request = 1 if device == "cpu" else 5, [TopKRequest(10)]
        stage = Stage("", WORD_COUNT, NeighbourMatcher(backend, context.rng), schedule=Schedule.rounds(20, [0.1]))
        pairs = run(problem, stage, seeds, context).pairs
        steps = {
            "top 10": (
                time_call(partial(backend.top_k, x, y, 10), 5)[0],
                partial(dense.search_with_torch, *tensors, 10, [1]),
            ),
            "top 10 in both directions": (
                time_call(partial(backend.search_top_k, x, y, request, request), 5)[0],
                partial(dense.search_with_torch, *tensors, 10, [1, 0]),
            ),
            "VecMap's iteration": (
                np.median([record.seconds for record in context.history[10:]]),
                partial(dense.run_torch_iteration, *tensors, pairs.source, pairs.target, 0.1),
            ),
        }
        for step, (seconds, baseline) in steps.items():
            baseline_seconds = time_call(baseline, repeat_count)[0]
            print_row(step, device, 1000 * seconds, 1000 * baseline_seconds, baseline_seconds / seconds)


def benchmark_devices(bench, names=DEFAULT_DEVICES):
    """Time `align` on loaded vectors. A GPU runs each job twice, and the first run loads or compiles its kernels."""
    print_table_header("Whole methods", "Pair", "Job", "Device", "Iterations", "P@1", "First run, s", "Second run, s")
    refinement = {"method": "procrustes", "dictionary": bench.get_dictionary_path("en-de", "train")}
    jobs = [
        ("de-es", "vecmap-unsupervised", {"method": "vecmap-unsupervised"}),
        ("de-es", "auto", {}),
        ("en-de", "procrustes, refined by cih", refinement | {"refine": "cih"}),
        ("en-de", "procrustes, refined by ih", refinement | {"refine": "ih"}),
        ("en-de", "sinkhorn", refinement | {"method": "sinkhorn"}),
    ]
    for (pair, job, options), device in product(jobs, list(select_available_devices(names))):
        spaces = [isogloss.load_vectors(path) for path in bench.load_vectors(pair)]
        align = partial(isogloss.align, *spaces, device=device, measure_accuracy=False, **options)
        first_seconds, alignment = time_call(align)
        second_seconds = "" if device == "cpu" else time_call(align)[0]
        precision = 100 * alignment.evaluate(bench.get_dictionary_path(pair, "test")).p_at_1
        print_row(pair, job, device, len(alignment.history), precision, first_seconds, second_seconds)


def benchmark_vecmap(bench, names=("time", "agreement")):
    """Time the whole command on the CPU, and compare its cached matching with the exact step."""
    print_table_header("vecmap-unsupervised on its published schedule", "Pair", "Measure", "Result")
    for pair in bench.pairs or ["de-es", "en-de"]:
        if "time" in names:
            passes = bench.run_align(pair, "--method", "vecmap-unsupervised").passes
            iteration_count = len(isogloss.load_alignment(bench.scratch / "last.iso").history)
            print_row(
                pair, f"{iteration_count} iterations, {passes:.0f} passes", f"P@1 {bench.measure_precision(pair):.1f}"
            )
        if "agreement" in names:
            fractions = measure_agreement(load_problem(bench, pair, "cpu"), Context.of(0))
            print_row(
                pair, "pairs equal to the exact step's", f"mean {np.mean(fractions):.2%}, min {min(fractions):.2%}"
            )


def measure_agreement(problem, context):
    """Return, for every `AUDIT_INTERVAL`th iteration, the fraction of pairs that equal those of the exact step."""
    matcher, fractions = NeighbourMatcher(problem.backend, context.rng), []

    def match_and_audit(x, y, level):
        exact_matcher = NeighbourMatcher(problem.backend, deepcopy(context.rng), caution=np.inf)
        matching = matcher(x, y, level)
        if len(context.history) % AUDIT_INTERVAL == AUDIT_INTERVAL - 1:
            actual, expected = matching.pairs, exact_matcher(x, y, level).pairs
            fractions.append(np.mean((actual.source == expected.source) & (actual.target == expected.target)))
        return matching

    method = VecMap()
    stage = replace(method.build_stage(problem, context.rng), match=match_and_audit)
    run(problem, stage, method.build_initial_pairs(problem, context.rng), context)
    return fractions
