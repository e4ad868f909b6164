"""The task that a worker executes: one run of a study."""

import time
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from isogloss.alignment.result import Alignment
from isogloss.core.arrays import normalize_rows
from isogloss.core.dictionary import Dictionary
from isogloss.core.errors import InputError
from isogloss.core.source_hash import compute_source_hash
from isogloss.core.vectors import Vectors
from isogloss.evaluation.predictions import score_predictions
from isogloss.formats.vectors.reader import load_vectors
from isogloss.maps import compute_polar_factor
from isogloss.methods.configuration import REFINE_PREFIX
from isogloss.normalize import compute_principal_axes
from isogloss.pipeline.api import align
from isogloss.retrieval.rules import Retrieval
from isogloss.studies.dataset import Dataset
from isogloss.studies.results import Measurement, Result, Run, get_versions


def measure_run(run: Run, dataset: Dataset, thread_count: int | None = None) -> Result:
    """Align the pair of `run` and return its measurements. The test dictionary is used only for scoring.

    `thread_count` limits the BLAS threads, and None keeps the process's default.
    """
    if run.code != compute_source_hash():
        raise InputError(f"The worker's isogloss has the source hash {compute_source_hash()}, expected {run.code}.")
    paths = dataset.find_vector_paths(run.pair)
    source, target = (load_vectors(path, max_words=run.max_words or None) for path in paths)
    test = dataset.load_test_dictionary(run.pair, source.vocabulary)
    training = dataset.load_training_dictionary(run.pair, test) if run.dictionary else None
    if training is not None and run.seed_share is not None:
        training = _sample_entries(training, run.seed_share, run, source, target)
    align_pair = partial(align, source, target, measure_accuracy=False, seed=run.seed, device=run.device)
    method_settings = {key: value for key, value in run.settings.items() if not key.startswith(REFINE_PREFIX)}
    # As in Garneau et al. 2020, the default rule has the CSLS neighbourhood that the method learns with.
    retrieval = run.retrieval or Retrieval(k=method_settings.get("csls", Retrieval.k))

    def measure_alignment(alignment: Alignment) -> Measurement:
        """Return the test scores of `alignment`, with P@1 in percent and the seconds elapsed since `start_time`."""
        seconds = time.perf_counter() - start_time
        predictions = alignment.translator().predict_gold(test, retrieval)
        scores = score_predictions(predictions)
        return Measurement(
            p_at_1=100 * scores.p_at_1,
            aligned=alignment.verdict.ok,
            seconds=seconds,
            history=alignment.history,
            distances=compute_start_distances(source, target),
            covered_words=scores.covered_words,
            source_words=scores.source_words,
            scores=scores,
            predictions=predictions,
        )

    with threadpool_limits(thread_count):
        start_time = time.perf_counter()
        initial = align_pair(dictionary=training, method=run.method, settings=method_settings)
        measurements = [measure_alignment(initial)]
        if run.refine:
            settings = {key: value for key, value in run.settings.items() if key not in method_settings}
            pinned = training if run.refine == "sih" else None
            start_time = time.perf_counter()
            refined = align_pair(dictionary=pinned, start=initial, refine=run.refine, settings=settings)
            measurements.append(measure_alignment(refined))
    return Result(run, measurements, get_versions())


def _sample_entries(training: Dictionary, fraction: float, run: Run, source: Vectors, target: Vectors) -> Dictionary:
    """Return the entries of `training` for a random `fraction` of the leading rows that the method of `run` matches."""
    row_count = min(run.settings.get("words") or len(source), len(source), len(target))
    pairs = training.resolve(source.vocabulary, target.vocabulary).pairs.within(row_count, row_count)
    _, sample = pairs.hold_out(round(fraction * row_count), run.seed)
    return Dictionary([(source.words[i], target.words[j]) for i, j in zip(sample.source, sample.target, strict=True)])


def compute_start_distances(source: Vectors, target: Vectors) -> dict[str, float]:
    """Return the Frobenius distance from each initialization to the best rotation (Ramírez et al. 2020, Table 6).

    The result is empty unless `source` and `target` have equal dimensions and the same words in the same order.
    """
    if source.dimensions != target.dimensions or source.words != target.words:
        return {}
    x, y = normalize_rows(source.matrix), normalize_rows(target.matrix)
    rotation, vx, vy = compute_polar_factor(x.T @ y), compute_principal_axes(x)[1], compute_principal_axes(y)[1]
    starts = {"I": np.eye(len(rotation)), "Vx": vx, "Vy'": vy.T, "Vx Vy'": vx @ vy.T}
    return {name: float(np.linalg.norm(start - rotation)) for name, start in starts.items()}
