"""Studies with real worker processes, a real Dask cluster and real MLflow."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest

import isogloss
from isogloss.compute import executors
from isogloss.compute.executors import compute_threads_per_job, open_executor
from isogloss.studies.tracking import Tracker
from tests.study_data import STUDY_COMMAND, read_table
from tests.study_data import dataset as dataset
from tests.study_data import in_process as in_process
from tests.study_data import untracked as untracked

TIMEOUT_SECONDS = 120


def wait_until(predicate):
    """Return the first truthy result of `predicate`, or fail after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@pytest.fixture(scope="session")
def database_template(tmp_path_factory):
    Tracker(None, "template", directory := tmp_path_factory.mktemp("mlflow"))
    return directory / "mlflow.db"


@pytest.fixture
def existing_database(database_template):
    """Copy a database to out/mlflow.db, which saves the creation of its schema."""
    Path("out").mkdir()
    shutil.copy(database_template, "out")


def load_mlflow_runs(experiment):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{Path('out/mlflow.db').resolve()}")
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_killed_study_resumes_with_the_missing_runs_and_logs_each_once(dataset, existing_database, in_process, run_cli):
    process = subprocess.Popen([sys.executable, "-m", "isogloss", *STUDY_COMMAND.split()], start_new_session=True)
    wait_until(lambda: list(Path().glob("out/runs/[!.]*.json")) or process.poll() is not None)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    mtimes = {path: path.stat().st_mtime_ns for path in Path().glob("out/runs/[!.]*.json")}
    assert mtimes
    assert f"{len(mtimes)} of 4 runs are already done" in run_cli(STUDY_COMMAND, "--runs", 4).err
    assert ({path: path.stat().st_mtime_ns for path in mtimes}, read_table()[0]["Runs"]) == (mtimes, "4")
    result = json.loads(min(mtimes).read_text())
    assert result["run"]["data"]["a.vec"] == hashlib.sha256(Path("data/a.vec").read_bytes()).hexdigest()
    assert (result["run"]["settings"]["mapping"], result["versions"]["numpy"]) == ("orthogonal", np.__version__)
    assert len(load_mlflow_runs("mine")[1]) == 4


def test_mlflow_receives_every_iteration_and_metric(dataset, existing_database, in_process, run_cli):
    run_cli("study vecmap --data data --pairs a-b --runs 1 -o out --set stochastic_interval=80")
    client, (run,) = load_mlflow_runs("vecmap")
    assert len(client.get_metric_history(run.info.run_id, "objective")) == int(read_table()[0]["Iterations"]) > 400
    assert (run.data.params["csls"], run.data.metrics["p_at_1"]) == ("10", float(read_table()[0]["Mean"]))
    assert run.data.metrics["p_at_10"] == float(read_table()[0]["P@10"])


def test_mlflow_telemetry_is_disabled_outside_pytest(existing_database, tmp_path):
    script = (
        "import pathlib; from isogloss.studies.tracking import Tracker; Tracker(None, 'x', pathlib.Path('out'));"
        "from mlflow.telemetry import get_telemetry_client; print(get_telemetry_client())"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(isogloss.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "None\n"


def test_interrupted_database_creation_leaves_no_file(dataset, in_process, run_cli, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("alembic.command.upgrade", raise_interrupt)
    assert run_cli(STUDY_COMMAND).status == 130
    assert [path.name for path in Path("out").iterdir()] == ["runs"]


def test_new_database_is_closed_and_its_path_is_escaped(dataset, in_process, run_cli, tmp_path, monkeypatch):
    def list_open_databases():
        return {file.path for file in psutil.Process().open_files() if "mlflow.db" in file.path}

    monkeypatch.delenv("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", raising=False)
    already_open = list_open_databases()
    assert run_cli("study mine.toml --data data -o", "a?b #c%20d").status == 0
    assert [path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("mlflow.db")] == ["a?b #c%20d"]
    assert {path.name for path in tmp_path.iterdir()} == {"a?b #c%20d", "data", "mine.toml"}
    assert list_open_databases() <= already_open


def test_deleted_experiment_stops_logging_but_not_the_study(dataset, existing_database, in_process, run_cli):
    run_cli(STUDY_COMMAND)
    client, (run, *_) = load_mlflow_runs("mine")
    client.delete_experiment(run.info.experiment_id)
    outcome = run_cli(f"{STUDY_COMMAND} --runs 4")
    assert (outcome.status, read_table()[0]["Runs"], outcome.err.count("no longer logged")) == (0, "4", 1)


def test_workers_exit_when_their_parent_is_killed():
    script = (
        "import os, time; from isogloss.compute.executors import open_executor\n"
        "with open_executor(None, 1) as executor:\n"
        "    print(executor.submit(os.getpid).result(), flush=True); executor.submit(time.sleep, 900)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(("blas_threads", "jobs", "expected"), [(64, 2, 4), (6, 2, 3), (64, 16, 1)])
def test_jobs_share_the_cores_available_to_the_process(monkeypatch, blas_threads, jobs, expected):
    monkeypatch.setattr(executors, "limit_blas_threads", lambda: nullcontext(blas_threads))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    assert compute_threads_per_job(None, jobs) == expected


def test_lost_scheduler_is_reported(dataset, untracked, run_cli):
    import dask
    from distributed import LocalCluster

    timeouts = {"distributed.comm.timeouts.connect": "2s"}
    with dask.config.set(timeouts), LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as cluster:

        def close_when_busy():
            wait_until(lambda: cluster.scheduler.tasks)
            cluster.sync(cluster.scheduler.close)

        threading.Thread(target=close_when_busy, daemon=True).start()
        outcome = run_cli(f"{STUDY_COMMAND} --scheduler", cluster.scheduler_address)
    assert outcome.status in {1, 2}
    assert "scheduler" in outcome.err.lower()


def test_dead_worker_process_fails_only_its_own_task():
    with open_executor(None, 1) as executor:
        failing, succeeding = executor.submit(os._exit, 9), executor.submit(abs, -3)
        assert (failing.exception() is not None, succeeding.result()) == (True, 3)


def test_study_survives_the_loss_of_a_dask_worker(dataset, untracked, run_cli):
    from distributed import Client, LocalCluster

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        pids, killed = client.run(os.getpid), []

        def kill_busy_worker():
            busy = wait_until(lambda: [address for address, tasks in client.processing().items() if tasks])
            os.kill(pids[busy[0]], signal.SIGKILL)
            killed.append(busy[0])

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        assert run_cli(f"{STUDY_COMMAND} --runs 6 --scheduler", cluster.scheduler_address).status == 0
    assert (len(killed), read_table()[0]["Runs"]) == (1, "6")
