"""Parquet and CSV files of an index's size."""

import shutil
import time

import numpy as np
import pyarrow as pa
from pyarrow import compute, csv, parquet

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call

DIMENSIONS = 384
PART_ROWS = 250_000


def _make_part(number):
    rows = np.random.default_rng(number).random(PART_ROWS * DIMENSIONS, np.float32)
    ids = [f"doc-{number}-{i}" for i in range(PART_ROWS)]
    return pa.table({"id": ids, "embedding": pa.FixedSizeListArray.from_arrays(rows, DIMENSIONS)})


def benchmark_tables(bench, millions=("1",)):
    """Time reading and `apply`. `millions` is the row count of the directory of parts."""
    print_table_header("Parquet in 384 dimensions", "Job", "Seconds", "MB", "Baseline")
    single_file, parts, alignment = (bench.scratch / name for name in ("single_file.parquet", "parts", "change.iso"))
    parquet.write_table(pa.concat_tables(map(_make_part, range(4))), single_file)
    pyarrow_seconds, seconds = (
        time_call(lambda read=read: len(read(single_file)), 3)[0]
        for read in (parquet.read_table, isogloss.load_vectors)
    )
    print_row(
        "read 1,000,000 rows",
        seconds,
        "",
        f"pyarrow {pyarrow_seconds:.1f} s, {seconds / pyarrow_seconds:.2f}x its time",
    )
    old = np.random.default_rng(0).random((3000, DIMENSIONS), np.float32)
    isogloss.migrate(old, old[:, ::-1], keep="new").save(alignment)
    result = bench.run_isogloss(
        "apply", alignment, single_file, "--from", "old", "-o", bench.scratch / "mapped.parquet"
    )
    print_row("apply, 1,000,000 rows in one file", result.seconds, result.megabytes, "")
    parts.mkdir()
    for number in range(4 * int(millions[0])):
        parquet.write_table(_make_part(number), parts / f"{number}.parquet", use_dictionary=False)
    for jobs in (1, 2):
        result = bench.run_isogloss(
            "apply", alignment, parts, "--from", "old", "-o", bench.scratch / "out", "--jobs", jobs
        )
        print_row(f"apply, {millions[0]} million rows in parts, {jobs} at once", result.seconds, result.megabytes, "")
        shutil.rmtree(bench.scratch / "out")
    shutil.rmtree(parts)


def _measure_cpu_seconds(function, path):
    start = time.process_time()
    function(path)
    return time.process_time() - start


def _read_csv_with_pyarrow(path):
    """Parse the CSV file `path` into floats with pyarrow alone, on one thread."""
    table = csv.read_csv(path, csv.ReadOptions(use_threads=False, block_size=1 << 22))
    for cells in table[1].chunks if table.num_columns == 2 else ():
        compute.split_pattern(compute.ascii_trim(cells, "[]"), ",").flatten().cast(pa.float32())


def benchmark_csv(bench):
    """Compare the CPU time of reading 1 GB of CSV with that of pyarrow alone."""
    print_table_header("1 GB of CSV in 384 dimensions", "Layout", "CPU seconds", "pyarrow", "Ratio")
    rows = [",".join(map(str, row)) for row in np.random.default_rng(0).standard_normal((500, DIMENSIONS), np.float32)]
    layouts = {
        "one column of lists": ("embedding", '"[{}]"'),
        "one column for each dimension": (",".join(f"V{number}" for number in range(DIMENSIONS)), "{}"),
    }
    path = bench.scratch / "vectors.csv"
    for layout, (header, template) in layouts.items():
        with path.open("w") as file:
            file.write(f"id,{header}\n")
            file.writelines(f"doc-{i},{template.format(rows[i % 500])}\n" for i in range(10**9 // len(rows[0])))
        pa.array([0])  # imports pandas, if it is installed, outside both timings
        baseline, seconds = (
            _measure_cpu_seconds(read, path) for read in (_read_csv_with_pyarrow, isogloss.load_vectors)
        )
        print_row(layout, seconds, baseline, f"{seconds / baseline:.2f}")
    path.unlink()
