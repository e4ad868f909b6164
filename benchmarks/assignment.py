"""Exact assignment against lapjv and SciPy, the similarity product counted for all."""

import numpy as np
from scipy.optimize import linear_sum_assignment

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call
from isogloss.core.arrays import normalize_rows


def load_mapped_rows(bench, word_count):
    """Return the first `word_count` rows of en and de, aligned by Procrustes."""
    spaces = [isogloss.load_vectors(path) for path in bench.load_vectors("en-de")]
    alignment = isogloss.align(*spaces, dictionary=bench.get_dictionary_path("en-de", "train"), method="procrustes")
    return [normalize_rows(alignment.map(space.matrix[:word_count], space.name)) for space in spaces]


def benchmark_solvers(bench):
    from lapjv import lapjv

    x, y = load_mapped_rows(bench, 10_000)
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(300, 300)))[0].astype(np.float32)
    cases = {
        "10,000 aligned words": (x, y),
        "10,000 unaligned words": (x @ rotation, y),
        "1,000 aligned words": (x[:1000], y[:1000]),
        "2,000 points in 2 dimensions": rng.normal(size=(2, 2000, 2)).astype(np.float32),
        "5,000 points in 10 dimensions": rng.normal(size=(2, 5000, 10)).astype(np.float32),
        "2,000 rows, half of them copies of one": (np.r_[x[:1000], x[[0] * 1000]], y[:2000]),
        "2,000 columns, likewise": (x[:2000], np.r_[y[:1000], y[[0] * 1000]]),
    }
    print_table_header(
        "Assignment", "Problem", "Seconds", "lapjv", "SciPy", "Our total minus the peers' best", "Proven gap"
    )
    for name, (a, b) in cases.items():
        seconds, actual = time_call(lambda a=a, b=b: isogloss.assign(a, b), repeats=3)
        peers = [time_call(lambda a=a, b=b: lapjv(-a @ b.T)[0])]
        if "aligned" in name.split():
            peers.append(time_call(lambda a=a, b=b: linear_sum_assignment(a @ b.T, maximize=True)[1]))
        totals = [
            np.vecdot(a, b[columns]).sum(dtype=np.float64) for columns in (actual.columns, *(c for _, c in peers))
        ]
        ratios = [f"{peer_seconds:.2f} s, {peer_seconds / seconds:.1f}x" for peer_seconds, _ in peers]
        print_row(
            name, f"{seconds:.2f}", *[*ratios, "not run"][:2], f"{totals[0] - max(totals[1:]):.0e}", f"{actual.gap:.0e}"
        )


def benchmark_large(bench, names=("assign", "cih", "ih")):
    print_table_header("45,000 words of en-de", "Job", "Passes", "Seconds", "MB", "P@1")
    for name in names:
        if name == "assign":
            np.save(rows := bench.scratch / "rows.npy", load_mapped_rows(bench, 45_000))
            run = bench.run_python("-c", "import isogloss, numpy, sys; isogloss.assign(*numpy.load(sys.argv[1]))", rows)
            print_row("one assignment", run.passes, run.seconds, run.megabytes, "")
        else:
            run = bench.run_align(
                "en-de", "-d", bench.get_dictionary_path("en-de", "train"), "--method", "procrustes", "--refine", name
            )
            print_row(
                f"procrustes, refined by {name}",
                run.passes,
                run.seconds,
                run.megabytes,
                bench.measure_precision("en-de"),
            )
