"""Retrieval metrics for each query, and confidence intervals for their means."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from isogloss.core.arrays import Floats, Indices, find_first_duplicates

TOP_K = 10
CONFIDENCE = 0.95
METRIC_NAMES = {"recall": "recall_10", "ndcg": "ndcg_cut_10"}  # as trec_eval calls them


class RelevanceLabels:
    """The relevant documents of each query.

    Args:
        grades: For each query, the positive grade of each relevant document, by its key.
        row_by_key: The index row of each key, or -1 if the document is absent. Absent documents count as missed.

    Attributes:
        rows: For each query, the grade of each relevant row of the index, by row index.
    """

    def __init__(self, grades: Sequence[Mapping[str, int]], row_by_key: Mapping[str, int]) -> None:
        self.rows = [{row_by_key[key]: g for key, g in by_key.items() if row_by_key[key] >= 0} for by_key in grades]
        self._ideal_grades = [tuple(sorted(by_key.values())) for by_key in grades]

    def get_grades(self, rows: Indices) -> Indices:
        """Return the grade of each of the index `rows` (queries, candidates), which is 0 if it is unlabelled."""
        grades = np.zeros(rows.shape, np.int32)
        for query, grade_by_row in enumerate(self.rows):
            for row, grade in grade_by_row.items():
                grades[query, rows[query] == row] = grade
        return grades

    def score_rankings(self, grades: Indices) -> dict[str, Floats]:
        """Return trec_eval's "recall" and "ndcg" at 10, each of shape (..., queries).

        Args:
            grades: (..., queries, 10) The grade of each retrieved document, best first.
        """
        from pytrec_eval import RelevanceEvaluator

        # The metrics depend only on the retrieved and the ideal grades, so each combination is evaluated once.
        ideals = list(dict.fromkeys(self._ideal_grades))
        ideal_index = {ideal: index for index, ideal in enumerate(ideals)}
        ideal_column = np.array([ideal_index[ideal] for ideal in self._ideal_grades], np.int32)[:, None]
        cases = np.concatenate([np.broadcast_to(ideal_column, (*grades.shape[:-1], 1)), grades], axis=-1)
        cases = cases.reshape(-1, cases.shape[-1])
        distinct, inverse = np.unique(find_first_duplicates(cases), return_inverse=True)
        qrels = {}
        for case, (ideal, *retrieved) in enumerate(cases[distinct].tolist()):
            missed = Counter(ideals[ideal]) - Counter(retrieved)
            qrels[str(case)] = {str(rank): grade for rank, grade in enumerate([*retrieved, *missed.elements()])}
        ranking = {str(rank): -float(rank) for rank in range(grades.shape[-1])}
        results = RelevanceEvaluator(qrels, set(METRIC_NAMES.values())).evaluate(dict.fromkeys(qrels, ranking))
        return {
            name: np.array([results[case][measure] for case in qrels])[inverse].reshape(grades.shape[:-1])
            for name, measure in METRIC_NAMES.items()
        }


def compute_half_width(values: Floats) -> float:
    """Return the half-width of the `CONFIDENCE` interval for the mean of `values`, by Rubin's rules.

    Args:
        values: (imputations, queries) A metric, or the paired difference of two. One imputation means none.
    """
    from scipy.special import stdtrit

    imputation_count, query_count = values.shape
    # Four pseudo-observations, as in Agresti and Coull's interval, prevent undercoverage when most queries agree.
    variance = (values.var(axis=1).mean() + 4 / query_count) / query_count
    if imputation_count > 1:
        variance += (1 + 1 / imputation_count) * values.mean(axis=1).var(ddof=1)
    return float(stdtrit(max(1, query_count - 1), (1 + CONFIDENCE) / 2) * math.sqrt(variance))
