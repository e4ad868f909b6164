"""Merging of pairwise solutions, each with a shared space of its own, into one space for all."""

from collections.abc import Collection

from isogloss.core.pairs import NO_PAIRS
from isogloss.methods.configuration import Configuration
from isogloss.normalize import UNIT, Transform
from isogloss.pipeline.pairwise import Solutions
from isogloss.solve.affine import fit_affine_into, fit_change_of_basis, match_top_rows
from isogloss.solve.context import Context
from isogloss.solve.joint_problem import JointProblem, Transforms


def _chain_transforms(
    problem: JointProblem, solutions: Solutions, failed: Collection[str], fixed: Transforms
) -> Transforms:
    """Return `fixed` and, for every other space, a transform into the coordinates that its partner already has.

    If `fixed` is empty, the first successful solution defines the shared space.
    """
    transforms = dict(fixed)
    for (partner, name), solution in sorted(solutions.items(), key=lambda item: item[0][1] in failed):
        pairwise = {partner: solution.source.transform, name: solution.target.transform}
        if partner in transforms:
            before, after = problem.map_space(partner, pairwise), problem.map_space(partner, transforms)
            transforms[name] = pairwise[name] + fit_change_of_basis(before, after)
        else:
            transforms |= {key: pairwise[key] for key in problem.sort_names(partner, name)}
    return transforms


def _refine_jointly(
    configuration: Configuration,
    problem: JointProblem,
    transforms: Transforms,
    failed: Collection[str],
    context: Context,
) -> Transforms:
    """Return `transforms` after `Method.solve_jointly`, if at least three spaces aligned and there is no refinement.

    The `failed` spaces are not refined, but follow the change of basis of the first aligned space.
    """
    aligned = {name: problem.map_space(name, transforms) for name in transforms if name not in failed}
    if len(aligned) < 3 or configuration.refinement:
        return transforms
    refined, anchor = configuration.method.solve_jointly(problem, aligned, context.anew()), next(iter(aligned))
    steps = fit_change_of_basis(aligned[anchor], refined[anchor]) if failed else ()
    return {name: refined[name].transform if name in refined else transforms[name] + steps for name in transforms}


def _map_into_kept_space(
    problem: JointProblem, transforms: Transforms, solutions: Solutions, kept: str, kept_transform: Transform = ()
) -> Transforms:
    """Return `kept_transform` for the space `kept`, and an affine transform into it for the others in `transforms`."""
    before, after = problem.map_space(kept, transforms), problem.spaces[kept].append_steps(kept_transform)
    matchings = {link: problem.to_local_pairs(link, solution.pairs) for link, solution in solutions.items()}

    def fit_transform(name: str) -> Transform:
        space, known = problem.map_space(name, transforms), problem.get_pair_problem(name, kept).dictionary or NO_PAIRS
        induced = matchings[kept, name].reversed() if (kept, name) in matchings else matchings.get((name, kept))
        induced = induced or match_top_rows(space.append_steps(UNIT), before.append_steps(UNIT))
        return fit_affine_into(space, before, after, known + induced.apart_from(known))

    return {name: kept_transform if name == kept else fit_transform(name) for name in transforms}


def merge_into_shared_space(
    configuration: Configuration,
    problem: JointProblem,
    solutions: Solutions,
    failed: Collection[str],
    fixed: Transforms,
    kept: str | None,
    context: Context,
) -> Transforms:
    """Return the transform of every space from its raw rows into one shared space.

    Args:
        configuration: The method, which may refine three or more spaces jointly.
        problem: The spaces and their known pairs.
        solutions: The alignment of each space to its partner.
        failed: The names of the spaces whose alignment failed validation.
        fixed: The transforms of an existing alignment, which are returned unchanged.
        kept: The space whose raw coordinates are the shared space, or None. All new transforms are then affine.
        context: Records the iterations of the joint refinement.
    """
    if not fixed:
        transforms = _chain_transforms(problem, solutions, failed, fixed)
        transforms = _refine_jointly(configuration, problem, transforms, failed, context)
        return transforms if kept is None else _map_into_kept_space(problem, transforms, solutions, kept)
    if kept is None:
        return _chain_transforms(problem, solutions, failed, fixed)
    transforms = dict(fixed)
    for (partner, name), solution in solutions.items():
        pairwise = {partner: solution.source.transform, name: solution.target.transform}
        transforms |= _map_into_kept_space(problem, pairwise, solutions, partner, transforms[partner])
    return transforms
