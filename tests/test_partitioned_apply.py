"""`apply` on a directory of Parquet parts: resuming, failures, concurrent runs and workers."""

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import isogloss
from isogloss import InputError
from isogloss.alignment import partitioned_apply
from isogloss.compute.executors import open_executor
from tests.spaces import make_encoder_views

OLD, NEW = make_encoder_views(400, np.random.default_rng(0))


def fit_alignment(sign=1):
    return isogloss.align(OLD, sign * NEW, paired=True, method="procrustes", keep="target", measure_accuracy=False)


def write_part(index, rows=None):
    ids = np.arange(100 * index, 100 * index + 100)
    (path := Path(f"index/year={index % 2}/part-{index}.parquet")).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"id": ids, "v": list(OLD[ids] if rows is None else rows)}), path)
    return path


def assert_mapped_by(alignment, directory="mapped", rows=OLD):
    actual = np.stack(parquet.read_table(directory).sort_by("id")["v"].to_numpy())
    np.testing.assert_allclose(actual, alignment.map(rows, "source"), atol=1e-5)


@pytest.fixture(scope="module")
def alignments():
    return fit_alignment(), fit_alignment(-1)


@pytest.fixture
def alignment(alignments):
    """The alignment, saved as m.iso, that has mapped the four parts of `index` to `mapped`."""
    for index in range(4):
        write_part(index)
    alignments[0].save("m.iso")
    alignments[0].apply("index", "mapped", "source")
    return alignments[0]


def test_rerun_maps_only_missing_and_modified_parts(alignment, run_cli):
    Path("mapped/year=1/part-3.parquet").unlink()
    before = Path("index/year=0/part-0.parquet").stat()
    os.utime(write_part(0, OLD[99::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "2 of 4 parts are already done" in run_cli("apply m.iso index --from source -o mapped").err
    assert_mapped_by(alignment, rows=np.r_[OLD[99::-1], OLD[100:]])


def test_parts_of_another_program_are_not_overwritten(alignment):
    Path("mapped/_isogloss.json").unlink()
    with pytest.raises(InputError, match="already holds other parts"):
        alignment.apply("index", "mapped", "source")


def test_failed_rerun_keeps_the_previous_output_and_resumes_from_staged_parts(alignment, alignments, caplog):
    write_part(3, np.full_like(OLD[:100], np.nan))
    with pytest.raises(InputError, match="NaN"):
        alignments[1].apply("index", "mapped", "source")
    assert_mapped_by(alignment)
    write_part(3)
    with caplog.at_level("INFO", "isogloss"):
        alignments[1].apply("index", "mapped", "source")
    assert "3 of 4 parts are already done" in caplog.text
    assert_mapped_by(alignments[1])


def test_publication_that_was_killed_is_completed_before_the_next_run(alignment, alignments, monkeypatch):
    publish_parts = partitioned_apply._publish_parts

    def publish_one_part(output, manifest):
        if any((output / partitioned_apply.STAGING_NAME).glob("*.parquet")):
            publish_parts(output, dict([next(iter(manifest.items()))]))
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(partitioned_apply, "_publish_parts", publish_one_part)
        with pytest.raises(KeyboardInterrupt):
            alignments[1].apply("index", "mapped", "source")
    write_part(3, np.full_like(OLD[:100], np.nan))
    with pytest.raises(InputError, match="NaN"):
        alignment.apply("index", "mapped", "source")
    assert_mapped_by(alignments[1])


def test_concurrent_run_is_rejected(alignment, alignments, monkeypatch):
    def start_second_run(progress):
        with pytest.raises(InputError, match="Another run"):
            alignment.apply("index", "mapped", "source")
        rejected.append(progress.done)

    rejected = []
    monkeypatch.setattr(alignments[1], "progress", start_second_run)
    alignments[1].apply("index", "mapped", "source")
    assert rejected == [1, 2, 3, 4]
    assert_mapped_by(alignments[1])


def test_part_of_a_killed_worker_is_retried(alignment, run_cli):
    def kill_first_worker():
        while not (workers := multiprocessing.active_children()):
            time.sleep(0.01)
        os.kill(workers[0].pid, signal.SIGKILL)

    threading.Thread(target=kill_first_worker, daemon=True).start()
    outcome = run_cli("apply m.iso index --from source -o parallel --jobs 2")
    assert (outcome.status, outcome.err.count("did not finish")) == (0, 1)
    assert_mapped_by(alignment, "parallel")


def test_workers_are_reused_and_a_failure_terminates_only_them():
    unrelated = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[60], daemon=True)
    unrelated.start()
    process_ids = set()

    def fail_during_a_task():
        with open_executor(None, 2) as executor:
            process_ids.update(executor.submit(os.getpid).result() for _ in range(8))
            executor.submit(time.sleep, 600)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_during_a_task()
    unrelated.join(0.2)
    assert unrelated.is_alive()
    assert 1 <= len(process_ids) <= 2
    unrelated.terminate()
    unrelated.join()


def test_dask_cluster_maps_the_parts(alignment):
    from distributed import LocalCluster

    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        alignment.apply("index", "distributed", "source", scheduler=cluster.scheduler_address)
    assert_mapped_by(alignment, "distributed")


def test_empty_and_all_null_parts_pass_through(alignment):
    table = parquet.read_table("index/year=0/part-0.parquet", partitioning=None)
    parquet.write_table(table.slice(0, 0), "index/year=0/empty.parquet")
    parquet.write_table(table.set_column(1, "v", pa.nulls(100, table["v"].type)), "index/year=0/null.parquet")
    alignment.apply("index", "mapped", "source")
    empty, null, full = (parquet.read_table(f"mapped/year=0/{name}.parquet") for name in ("empty", "null", "part-0"))
    assert (empty.schema, len(empty), null.schema, null["v"].null_count) == (full.schema, 0, full.schema, 100)
