"""The accuracy and cost of every method on real pairs."""

from itertools import pairwise, product

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header
from isogloss.compute import get_backend
from isogloss.methods.catalogue import METHODS
from isogloss.normalize import UNIT_CENTER_UNIT
from isogloss.solve.problem import Problem
from isogloss.space import Space

# The published schedules take minutes to hours on a CPU.
SHORTENED_SETTINGS = {
    "muse": ["dis_hid_dim=256", "epoch_size=200000", "dis_most_frequent=10000", "normalize=center,unit,center"],
    "icp": ["restarts=40"],
    "grave": ["steps=1000", "epochs=4"],
    **{f"vecmap-{start}": ["stochastic_interval=5"] for start in ("unsupervised", "identical", "semi-supervised")},
}


def build_options(bench, pair, method):
    """Return the `align` options for `method`, with the training dictionary of `pair` if it needs one or a start."""
    is_seeded = METHODS[method].needs.startswith(("a dictionary", "a start"))
    settings = [part for setting in SHORTENED_SETTINGS.get(method, ()) for part in ("--set", setting)]
    return ["--method", method, *settings, *["--dictionary", bench.get_dictionary_path(pair, "train")] * is_seeded]


def benchmark_methods(bench, names=tuple(METHODS)):
    """Print the P@1, exit status, CPU time and peak memory of each method in `names` on each pair."""
    print_table_header("Methods", "Method", "Pair", "P@1", "Exit status", "CPU seconds", "MB")
    for method in names:
        for pair in bench.pairs or ["de-es", "es-fr"]:
            run = bench.run_align(pair, *build_options(bench, pair, method))
            print_row(method, pair, bench.measure_precision(pair), run.status, run.cpu_seconds, run.megabytes)


def benchmark_hungarian(bench, sizes=(5000, 20_000)):
    """Print the P@1 of each part of the refinement alone, with `sizes` as the numbers of words that CIH matches."""
    columns = "Pair", "From the dictionary", "P@1", "Dictionary words matched to a listed translation"
    print_table_header("The Iterative Hungarian's refinement, part by part", *columns)
    variants = {
        "Procrustes": ("procrustes", {}),
        "Procrustes, not centred": ("procrustes", {"normalize": ["unit"]}),
        "MUSE's refinement alone, not centred": ("muse-supervised", {"normalize": ["unit"]}),
        **{f"CIH on {size} words": ("cih", {"words": int(size), "normalize": UNIT_CENTER_UNIT}) for size in sizes},
        f"CIH on {sizes[-1]} words, not centred": ("cih", {"words": int(sizes[-1])}),
    }
    for pair in bench.pairs or ["en-de", "de-it"]:
        spaces = [isogloss.load_vectors(path) for path in bench.load_vectors(pair)]
        training_path = bench.get_dictionary_path(pair, "train")
        gold = isogloss.load_dictionary(training_path).resolve(*(space.vocabulary for space in spaces)).pairs
        for name, (method, settings) in variants.items():
            alignment = isogloss.align(
                *spaces, dictionary=training_path, method=method, settings=settings, measure_accuracy=False
            )
            (matching,) = (
                link.matching[np.isin(link.matching.source, gold.source)] for link in alignment.links.values()
            )
            precision = 100 * alignment.evaluate(bench.get_dictionary_path(pair, "test")).p_at_1
            print_row(pair, name, precision, f"{matching.among(gold).mean():.0%}")


def benchmark_rounding(bench, step_counts=(100, 300, 1000, 2000, 3000)):
    """Print how far one rounding error, and another seed, move shortened `muse`'s map in `step_counts` steps."""
    from isogloss.starts.adversarial import _Networks  # requires torch

    method = METHODS["muse"].method.with_settings(dict(setting.split("=") for setting in SHORTENED_SETTINGS["muse"]))
    print_table_header(
        "Relative distance between adversarial maps", "Pair", "Steps", "One rounding error", "Another seed"
    )
    for pair in bench.pairs or ["es-fr"]:
        spaces = (Space(isogloss.load_vectors(path), get_backend("cpu")) for path in bench.load_vectors(pair))
        problem = Problem(*spaces).normalized(method.normalize)
        reference, perturbed, reseeded = (_Networks(problem, method, np.random.default_rng(seed)) for seed in (0, 0, 1))
        perturbed.mapping.data[0, 0] += np.finfo(np.float32).eps
        for start, stop in pairwise([0, *map(int, step_counts)]):
            for _, networks in product(range(start, stop), (reference, perturbed, reseeded)):
                networks.run_training_step(method.lr)
            matrix = reference.mapping.data
            distances = [(other.mapping.data - matrix).norm() / matrix.norm() for other in (perturbed, reseeded)]
            print_row(pair, stop, *(f"{distance:.2g}" for distance in distances))
