"""Logging results to MLflow. Only the coordinating process logs, so that SQLite has a single writer."""

import logging
import os
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from isogloss.core.errors import InputError, import_optional
from isogloss.formats.files.outputs import open_atomic_output
from isogloss.studies.results import Measurement, Result

log = logging.getLogger(__name__)

KEY_TAG = "isogloss.run"


class Tracker:
    """An MLflow experiment in which each run is logged once. It is a copy: the run files are the primary record.

    Args:
        uri: MLflow's tracking URI. None means mlflow.db in `output_directory`, which is open only during a call.
        experiment_name: The experiment, which is created if it does not exist.
    """

    def __init__(self, uri: str | None, experiment_name: str, output_directory: Path) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # mlflow reads it at import
        self._mlflow = import_optional("mlflow", extra="studies")
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        database = output_directory.resolve() / "mlflow.db"
        try:
            if not (uri or database.exists()):
                self._create_database(database)
            self._client = self._mlflow.MlflowClient(uri) if uri else self._connect_database(database)
            artifact_uri = None if uri else database.with_name("artifacts").as_uri()
            experiment = self._client.get_experiment_by_name(experiment_name)
            self._experiment_id = (
                experiment.experiment_id
                if experiment
                else self._client.create_experiment(experiment_name, artifact_uri)
            )
        except Exception as error:  # MLflow propagates the exceptions of SQLAlchemy and Alembic
            advice = "" if uri else f" Delete {database}, and it is rebuilt from the run files."
            raise InputError(f"Cannot use MLflow's store: {str(error).rstrip('.')}.{advice}") from error
        self._is_enabled = True

    def _connect_database(self, database: Path) -> Any:
        """Return an `MlflowClient` for the SQLite file `database`, which closes its connection after each call.

        MLflow has no public way to close a connection pool, and Windows cannot delete a file that is open.
        """
        os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
        client = self._mlflow.MlflowClient(f"sqlite:///{quote(database.as_posix())}")
        client.search_experiments(max_results=1)  # creates the schema
        return client

    def _create_database(self, database: Path) -> None:
        """Create `database` atomically, since MLflow cannot repair a schema whose creation was interrupted."""
        with TemporaryDirectory() as directory, open_atomic_output(database) as file:
            self._connect_database(temporary_path := Path(directory, "mlflow.db"))
            file.write(temporary_path.read_bytes())

    def log_result(self, variant_name: str, result: Result) -> None:
        """Log `result` unless it is already logged in full. After an MLflow error, warn once and log no more."""
        try:
            if self._is_enabled:
                self._create_run(variant_name, result)
        except self._mlflow.MlflowException as error:  # for example, the experiment was deleted
            log.warning(f"Runs are no longer logged to MLflow: {error}")
            self._is_enabled = False

    def _create_run(self, variant_name: str, result: Result) -> None:
        """Create an MLflow run for `result` if it has no finished one, and delete any unfinished one."""
        client, entities, run = self._client, self._mlflow.entities, result.run
        for existing in client.search_runs([self._experiment_id], f"tags.`{KEY_TAG}` = '{run.key}'"):
            if existing.info.status == "FINISHED":
                return
            client.delete_run(existing.info.run_id)
        parameters = {key: getattr(run, key) for key in ("pair", "seed", "method", "refine", "retrieval")}
        parameters |= {"variant": variant_name} | run.settings
        tags = {KEY_TAG: run.key} | result.versions | {f"sha256.{file}": digest for file, digest in run.data.items()}
        run_name, timestamp = f"{variant_name} {run.pair} {run.seed}", int(1000 * time.time())
        run_id = client.create_run(self._experiment_id, tags=tags, run_name=run_name).info.run_id
        metrics = [
            entities.Metric(prefix + key, float(value), timestamp, step)
            for prefix, measurement in zip(("", "refined_"), result.measurements, strict=False)
            for key, value, step in _list_metrics(measurement)
        ]
        client.log_batch(run_id, metrics, [entities.Param(key, str(value)) for key, value in parameters.items()])
        client.set_terminated(run_id)


def _list_metrics(measurement: Measurement) -> list[tuple[str, float, int]]:
    """Return (name, value, step) for the totals and each iteration of `measurement`. Precisions are in percent."""
    scores = asdict(measurement.scores) if measurement.scores else {}
    totals = {key: 100 * value if key.startswith("p_at_") else value for key, value in scores.items()}
    totals |= {"p_at_1": measurement.p_at_1, "aligned": measurement.aligned, "seconds": measurement.seconds}
    metrics = [(key, value, 0) for key, value in totals.items()]
    for step, record in enumerate(measurement.history):
        values = {"objective": record.objective, "level": record.level, "iteration_seconds": record.seconds}
        metrics += [(key, value, step) for key, value in values.items()]
    return metrics
