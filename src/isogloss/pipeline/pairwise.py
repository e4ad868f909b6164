"""Construction of the joint problem, and alignment of each space to one partner."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from isogloss.compute import get_backend
from isogloss.compute.threads import limit_blas_threads
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.core.vectors import Vectors
from isogloss.methods.configuration import Configuration
from isogloss.solve.context import Context
from isogloss.solve.joint_problem import JointProblem, Names, Transforms
from isogloss.solve.problem import Solution
from isogloss.solve.row_index import RowIndex

log = logging.getLogger(__name__)

# Keyed by (partner, name), in the order of solving. Each solution is on input rows, with the partner as its source.
type Solutions = dict[Names, Solution]

MIN_WORDS_FOR_HOLDOUT = 100  # a dictionary with fewer source words is used whole; set by hand
HOLDOUT_SIZE_RANGE = (50, 300)  # bounds on the number of held-out source words; set by hand


def build_joint_problem(
    spaces: Mapping[str, Vectors],
    known_pairs: Mapping[Names, Pairs],
    initial_transforms: Transforms | None,
    device: str,
) -> JointProblem:
    """Return the problem on the usable rows of `spaces`, stored on `device`.

    Methods mostly read a space's first rows. A space that is not sorted by frequency is therefore shuffled with a
    fixed seed, with the rows of `known_pairs` first. `initial_transforms` is passed through.
    """

    def build_row_index(name: str, vectors: Vectors) -> RowIndex:
        """Return the index of the usable rows of `vectors`. Unranked rows are shuffled, with known pairs first."""
        rows = vectors.usable_rows
        if vectors.vocabulary.is_ranked:
            return RowIndex(rows)
        random_keys = np.random.default_rng(1).random(len(vectors))
        for names, pairs in known_pairs.items():
            if name in names:  # both rows of a pair get the same negative key, so both spaces start with the same items
                paired_rows = pairs.source if name == names[0] else pairs.target
                random_keys[paired_rows] = (
                    np.random.default_rng(1).random(int(pairs.source.max()) + 1)[pairs.source] - 1
                )
        return RowIndex(rows[random_keys[rows].argsort()])

    row_indices = {name: build_row_index(name, vectors) for name, vectors in spaces.items()}
    return JointProblem(get_backend(device), spaces, row_indices, known_pairs, initial_transforms)


def split_holdout(problem: JointProblem, seed: int) -> tuple[JointProblem, dict[Names, Pairs]]:
    """Return the training problem and each dictionary's held-out pairs of input rows, sampled with `seed`.

    A tenth of the source words is held out, within `HOLDOUT_SIZE_RANGE` and at most a fifth. Their rows are removed
    from the training problem, so that no method can recover the pairs, for example from spelling. Nothing is held out
    if `problem` has initial transforms, since those may have been fitted on any pair.

    A dictionary with fewer than `MIN_WORDS_FOR_HOLDOUT` source words is used whole for training.
    """
    holdout: dict[Names, Pairs] = {}
    dropped_rows = {name: np.empty(0, np.int64) for name in problem.vectors}
    for (a, b), pairs in problem.known_pairs.items():
        if problem.initial_transforms is None and (word_count := pairs.source_words) >= MIN_WORDS_FOR_HOLDOUT:
            holdout_size = min(word_count // 5, int(np.clip(word_count // 10, *HOLDOUT_SIZE_RANGE)))
            training, holdout[a, b] = pairs.hold_out(holdout_size, seed)
            dropped_rows[a] = np.r_[dropped_rows[a], holdout[a, b].source]
            dropped_rows[b] = np.r_[dropped_rows[b], np.setdiff1d(holdout[a, b].target, training.target)]
    return problem.drop_rows(dropped_rows) if holdout else problem, holdout


@contextmanager
def guard_numerics(configuration: Configuration) -> Iterator[None]:
    """Limit BLAS to one thread for reproducibility, and raise numerical failures of `configuration` as `InputError`."""
    try:
        with limit_blas_threads():
            yield
    except (FloatingPointError, np.linalg.LinAlgError) as error:
        raise InputError(
            f"The method {configuration.name} broke down numerically ({error}). Use settings closer to its defaults."
        ) from error


def solve_pairs(
    configuration: Configuration, problem: JointProblem, roots: Sequence[str], context: Context
) -> tuple[Solutions, set[str]]:
    """Align every space that is not in `roots` to a partner, and return the solutions and the names that failed.

    The partner is a root or an aligned space that shares a dictionary with it, or else the pivot `roots[0]`. If
    `roots` is empty, the pivot is the first space, or the second if all others fail against the first. A problem of
    two spaces reports no failure, because nothing would be done differently.
    """
    has_many_spaces = len(problem.vectors) > 2
    if not roots:
        first, second, *_ = problem.vectors
        solutions, failed = solve_pairs(configuration, problem, [first], context)
        if len(failed) == len(solutions):
            return solve_pairs(configuration, problem, [second], context)
        return solutions, failed
    solutions, failed = {}, set()
    partners, pending = list(roots), [name for name in problem.vectors if name not in roots]
    while pending:
        linked = ((a, b) for a in partners for b in pending if problem.sort_names(a, b) in problem.known_pairs)
        partner, name = next(linked, (roots[0], pending[0]))
        pending.remove(name)
        if has_many_spaces:
            log.info(f"Aligning {name} to {partner}.")
        pair_problem = problem.get_pair_problem(*(names := problem.sort_names(partner, name)))
        solution = configuration.solve(pair_problem, context.anew())
        if has_many_spaces and not pair_problem.judge(solution.source, solution.target, induced=solution.pairs).ok:
            failed.add(name)
        else:
            partners.append(name)
        solution = problem.to_input_solution(names, solution)
        solutions[partner, name] = solution if names[0] == partner else solution.swap_sides()
    return solutions, failed


def refit_with_holdout(
    configuration: Configuration, problem: JointProblem, link: Names, solution: Solution, context: Context
) -> Solution:
    """Return `solution` refitted by `Method.fold_in` on all known pairs, or the same object if it is unchanged.

    Args:
        configuration: The method that produced `solution`.
        problem: The full problem, including the held-out rows.
        link: The names of the source and the target of `solution`.
        solution: The solution of the training problem, on input rows.
        context: Records the iterations.
    """
    names = problem.sort_names(*link)
    initial = problem.to_local_solution(names, solution if names == link else solution.swap_sides())
    refitted = configuration.fold_in(problem.get_pair_problem(*names), initial, context.anew())
    if refitted is initial:
        return solution
    return problem.to_input_solution(link, refitted if names == link else refitted.swap_sides())
