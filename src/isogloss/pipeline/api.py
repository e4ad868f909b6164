"""The entry points `align` and `add`."""

from collections.abc import Mapping
from dataclasses import replace

from isogloss.alignment.records import FittedSpace, PairwiseResult, Provenance
from isogloss.alignment.result import Alignment
from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.core.progress import ProgressCallback, ignore_progress
from isogloss.formats.files.inputs import PathLike
from isogloss.methods.auto import Auto
from isogloss.methods.base import Method
from isogloss.methods.configuration import Configuration, resolve_method
from isogloss.pipeline.inputs import Dictionaries, check_spaces, label_dictionaries, resolve_pairs, resolve_start
from isogloss.pipeline.pairwise import (
    build_joint_problem,
    guard_numerics,
    refit_with_holdout,
    solve_pairs,
    split_holdout,
)
from isogloss.pipeline.shared_space import merge_into_shared_space
from isogloss.pipeline.validation import measure_holdout, select_withheld_rows, validate_links
from isogloss.solve.context import Context
from isogloss.solve.joint_problem import JointProblem, Transforms


def align(
    *spaces: object,
    dictionary: Dictionaries | None = None,
    method: str | Method | None = None,
    refine: str | None = None,
    start: object = None,
    keep: str | None = None,
    paired: bool = False,
    encoder: PathLike | None = None,
    settings: Mapping[str, object] | None = None,
    measure_accuracy: bool = True,
    seed: int = 0,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> Alignment:
    """Map two or more spaces into one shared space, and return the `Alignment`.

    Args:
        spaces: `Vectors`, gensim's KeyedVectors, data frames, dicts or matrices. The first is the pivot, to which the
            others are aligned.
        dictionary: Known translations from the first space to the second: a path, pairs of words, a mapping
            or a data frame. For more spaces, a mapping from (name, name) to any of those.
        method: A name from `isogloss methods`, or a `Method`. The default is "auto".
        refine: "hungarian", "cih", "ih" or "sih", to run after `method`.
        start: An alignment to initialize from, or a matrix from the first space to the second, or the path of either.
        keep: The name of a space whose vectors stay unchanged. It becomes the pivot.
        paired: Whether rows with the same key, or else at the same position, represent the same item.
        encoder: A multilingual sentence-transformers model, by name or directory, that proposes pairs to `auto`.
        settings: Overrides of the method's settings. Those of `refine` are prefixed "refine.".
        measure_accuracy: Whether to keep some known pairs, and some rows, from the method, to validate its map.
        seed: The random seed. The same seed gives the same alignment for any number of threads.
        device: "cpu", "cuda", "mps" or "torch-cpu".
        progress: Called with a `Progress` after every iteration.

    Raises:
        InputError: An argument is invalid. A failure to align is not an error: see `Alignment.verdict`.
    """
    configuration = resolve_method(method, refine, settings or {}, start is not None, encoder)
    inputs = check_spaces(spaces)
    if keep is not None and keep not in inputs:
        raise make_unknown_name_error("space", keep, inputs)
    known_pairs = resolve_pairs(label_dictionaries(dictionary), paired, inputs)
    problem = build_joint_problem(inputs, known_pairs, resolve_start(start, inputs), device)
    context = Context.of(seed, progress)
    transforms, links, provenance = _fit_alignment(configuration, problem, {}, keep, context, measure_accuracy)
    fitted_spaces = [FittedSpace.from_vectors(vectors, transforms[name]) for name, vectors in inputs.items()]
    return Alignment(fitted_spaces, links, provenance, inputs, device, progress)


def add(
    alignment: Alignment,
    *spaces: object,
    dictionary: Dictionaries | None = None,
    method: str | Method | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
) -> Alignment:
    """Return a new alignment with the spaces of `alignment`, whose maps are unchanged, and the new `spaces`.

    Each new space is aligned to the pivot, or to a space that a dictionary links it with. An unlabelled `dictionary`
    translates from the pivot to the new space. `method`, `settings` and `seed` are as for `align`.
    """
    configuration, dictionaries = resolve_method(method, None, settings or {}), label_dictionaries(dictionary)
    new = check_spaces(spaces, existing_names=alignment.names, min_count=1)
    linked_names = [name for names, _ in dictionaries for name in names if name in alignment.spaces]
    existing = {name: alignment.vectors(name) for name in (alignment.pivot, *linked_names)}
    known_pairs = resolve_pairs(dictionaries, False, existing | new)
    for a, b in known_pairs:
        if a in existing and b in existing:
            raise InputError(f"dictionary must involve a new space, but {a} and {b} are both in the alignment already.")
    fixed = {name: alignment.spaces[name].transform for name in existing}
    problem = build_joint_problem(existing | new, known_pairs, None, alignment.device)
    context = Context.of(seed, alignment.progress)
    transforms, links, provenance = _fit_alignment(configuration, problem, fixed, alignment.kept, context)
    return alignment.extended(
        [FittedSpace.from_vectors(vectors, transforms[name]) for name, vectors in new.items()],
        [replace(link, added=replace(provenance, history=[])) for link in links],
        provenance.history,
        existing | new,
    )


def _fit_alignment(
    configuration: Configuration,
    problem: JointProblem,
    fixed: Transforms,
    kept: str | None,
    context: Context,
    measure_accuracy: bool = True,
) -> tuple[Transforms, list[PairwiseResult], Provenance]:
    """Return each space's transform, the validated links, and the provenance of the run.

    Accuracy is measured on held-out pairs, which are then added to the fit. The verdicts are on the returned
    transforms. `fixed` and `kept` are as for `merge_into_shared_space`.
    """
    configuration.check_inputs(bool(problem.known_pairs), problem.initial_transforms is not None)
    # A published method must receive the rows that its paper gives it.
    is_withheld = measure_accuracy and isinstance(configuration.method, Auto) and not configuration.refinement
    withheld_rows = select_withheld_rows(problem) if is_withheld and problem.initial_transforms is None else {}
    full_problem, problem = problem, problem.drop_rows(withheld_rows) if withheld_rows else problem
    training_problem, holdout = split_holdout(problem, context.seed) if measure_accuracy else (problem, {})
    provenance = Provenance(
        configuration.name, configuration.refine_name, configuration.settings, context.seed, context.history
    )
    with guard_numerics(configuration):
        roots = list(fixed) or ([kept] if kept else [])
        solutions, failed = solve_pairs(configuration, training_problem, roots, context)
        transforms = merge_into_shared_space(configuration, training_problem, solutions, failed, fixed, kept, context)
        linked = {names: pairs for names, pairs in holdout.items() if {names, names[::-1]} & solutions.keys()}
        scores, corrections = measure_holdout(problem, transforms, linked, provenance.supports_reranker)
        refitted = {
            link: refit_with_holdout(configuration, problem, link, solution, context)
            for link, solution in solutions.items()
            if problem.sort_names(*link) in holdout
        }
        if any(solution is not solutions[link] for link, solution in refitted.items()):
            solutions |= refitted
            transforms = merge_into_shared_space(configuration, problem, solutions, failed, fixed, kept, context)
        links = validate_links(full_problem, transforms, solutions, scores, corrections, withheld_rows)
    return transforms, links, provenance
