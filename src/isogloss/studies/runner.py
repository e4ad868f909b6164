"""Executing the runs that a study lacks, and writing its tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from isogloss.compute.executors import compute_threads_per_job, open_executor, run_tasks
from isogloss.core.errors import InputError, check_count
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.files.outputs import wrap_write_errors
from isogloss.studies.aggregation import Value
from isogloss.studies.dataset import Dataset
from isogloss.studies.definition import Study, load_study
from isogloss.studies.figures import write_figure
from isogloss.studies.planning import find_earlier_results, group_results, plan_runs
from isogloss.studies.results import Result, Run, load_results, save_result
from isogloss.studies.same_language import train_dataset
from isogloss.studies.tables import write_tables
from isogloss.studies.tracking import Tracker
from isogloss.studies.worker import measure_run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Execution:
    """Where a study's runs are executed and logged.

    Attributes:
        jobs: The number of local worker processes, which share the cores. 0 runs in the calling process.
        scheduler: The address of a Dask scheduler, which replaces the local processes.
        tracking_uri: MLflow's tracking URI. None means a SQLite file in the output directory.
        max_words: The number of rows read from each vector file. 0 means all.
    """

    jobs: int = 1
    scheduler: str | None = None
    tracking_uri: str | None = None
    device: str = "cpu"
    max_words: int = 200_000


class Summary(NamedTuple):
    """The `rows` of the results table, the printed tables as `markdown`, and the number of runs that failed."""

    rows: list[dict[str, Value]]
    markdown: str
    error_count: int


def study(
    definition: PathLike,
    data: PathLike,
    output: PathLike,
    *,
    dictionaries: PathLike | None = None,
    pairs: Sequence[str] = (),
    runs: int | None = None,
    variants: Sequence[str] = (),
    settings: Mapping[str, object] | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> list[dict[str, Value]]:
    """Run or resume a study, write its tables, and return a dict for each variant and pair.

    Args:
        definition: The name of a built-in study, or the path of a TOML file.
        data: The directory of the data set, or a text file for "same-language".
        output: The directory for the runs, tables and figures.
        dictionaries: The directory of the dictionaries. None means "dictionaries" in `data`.
        pairs: Pairs such as "en-de", in place of the study's own.
        runs: The number of seeds, in place of the study's own.
        variants: The names of the variants to run. Empty means all.
        settings: Overrides for each variant whose method has the setting, and which neither sets nor varies it.
        jobs: 1 runs in this process. More start processes, so a script then needs `if __name__ == "__main__"`.
        scheduler: The address of a Dask scheduler, which replaces the local processes.
        device: The device of each run, as for `align`.
        progress: Called after each run.

    Returns:
        Dicts with the keys "Variant", "Pair", "Runs", "Best", "Mean", "95% interval", "Paper", "Coverage", "Success",
        "Seconds", "Iterations", "Seconds per iteration", "P@5", "P@10" and "MRR@10". Precisions are in percent, and a
        value that is not available is None.

    Raises:
        InputError: An input is invalid, or some runs raised an error. The finished runs are kept.
    """
    if isinstance(pairs, str) or isinstance(variants, str):
        raise InputError(f"pairs and variants must be lists of strings, got pairs={pairs!r}, variants={variants!r}.")
    run_count = runs and check_count("runs", runs)
    expanded_study = load_study(str(definition)).apply_overrides(pairs, run_count, variants, settings or {})
    execution = Execution(0 if check_count("jobs", jobs, 1) == 1 else jobs, scheduler, device=device)
    dictionary_directory = None if dictionaries is None else Path(dictionaries)
    summary = run_study(
        Path(definition).stem, expanded_study, Path(data), Path(output), execution, dictionary_directory, progress
    )
    if summary.error_count:
        raise InputError(f"{summary.error_count:,} runs did not finish; see the log. The same call retries them.")
    return summary.rows


def run_study(
    name: str,
    study: Study,
    data: Path,
    output_directory: Path,
    execution: Execution,
    dictionary_directory: Path | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Summary:
    """Execute the runs of `study` that `output_directory` lacks, write the tables and the figure, and summarize them.

    `name` names the MLflow experiment. `data` is a data set's directory, or a text file if `study.data` is "text".
    """
    with wrap_write_errors(output_directory):
        (output_directory / "runs").mkdir(parents=True, exist_ok=True)
    tracker = Tracker(execution.tracking_uri, name, output_directory)
    if study.data == "text":
        dataset = train_dataset(data, study.pairs, output_directory, progress)
    else:
        dataset = Dataset.from_directory(data, dictionary_directory)
    plan = plan_runs(study, dataset, execution.max_words, execution.device)
    variant_names = {run.key: variant.name for variant, runs in plan for run in runs}
    runs = {run.key: run for _, seed_runs in plan for run in seed_runs}
    stored, with_published = load_results(output_directory), dataset.name == (study.published_on or "")
    results = {key: result for result in stored if (key := result.run.key) in runs}
    if earlier := find_earlier_results(runs, stored):
        write_tables(list(group_results(plan, earlier, with_published)), output_directory, prefix="earlier-")
        log.warning(
            f"{len(earlier):,} runs were done by another version of isogloss, and do not count for this one. "
            f"They are tabled in {output_directory / 'earlier-results.md'}."
        )
    log.info(f"{len(results):,} of {len(runs):,} runs are already done.")
    for key, result in results.items():
        tracker.log_result(variant_names[key], result)
    pending = [run for key, run in runs.items() if key not in results]
    for result in _execute_runs(pending, dataset, execution, progress):
        save_result(result, output_directory)
        results[result.run.key] = result
        tracker.log_result(variant_names[result.run.key], result)
    groups = list(group_results(plan, results, with_published))
    write_figure(groups, output_directory)
    markdown = write_tables(groups, output_directory)
    return Summary([group.build_row() for group in groups], markdown, len(runs) - len(results))


def _execute_runs(
    runs: list[Run], dataset: Dataset, execution: Execution, progress: ProgressCallback
) -> Iterator[Result]:
    """Yield the result of each of `runs` as it finishes, and log a warning for each that raises an error."""
    thread_count = compute_threads_per_job(execution.scheduler, execution.jobs)
    task = partial(measure_run, dataset=dataset, thread_count=thread_count)
    with open_executor(execution.scheduler, execution.jobs) as executor:
        progress(Progress("runs", 0, len(runs)))
        for done_count, (run, outcome) in enumerate(run_tasks(executor, task, runs), 1):
            if isinstance(outcome, BaseException):
                log.warning(f"{run.method} on {run.pair} with seed {run.seed} did not finish: {outcome!r}")
            else:
                yield outcome
            progress(Progress("runs", done_count, len(runs)))
