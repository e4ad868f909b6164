"""VecMap (Artetxe, Labaka and Agirre 2016-2018), with the variants that Garneau et al. 2020 studied."""

import logging
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps, Reweighting, Side, solve_least_squares
from isogloss.matching.base import Matcher
from isogloss.matching.neighbours import Direction, NeighbourMatcher
from isogloss.methods.base import Actions, Amount, Count, Method, Probability, require_seed_pairs
from isogloss.normalize import UNIT_CENTER_UNIT
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, make_keep_probabilities, run
from isogloss.solve.problem import Problem, Solution
from isogloss.starts.profiles import match_profiles
from isogloss.starts.spelling import find_identical_strings, find_shared_numerals

log = logging.getLogger(__name__)

type Init = Literal["dictionary", "identical", "numerals", "unsupervised", "random", "random-cutoff"]


@dataclass(frozen=True)
class VecMap(Method):
    """Build an initial dictionary, optionally improve it by stochastic self-learning, and fit the final maps to it.

    The settings are named after VecMap's flags, and the defaults are its unsupervised preset.

    Attributes:
        init: The initial dictionary: the given "dictionary", "identical" strings, shared "numerals", matched
            similarity profiles ("unsupervised"), or "random" pairs. "random-cutoff" samples those within
            `vocabulary_cutoff`.
        unsupervised_vocab: The number of leading rows whose similarity profiles are matched. 0 means all.
        normalize: The normalization actions.
        self_learning: Alternate a Procrustes fit and dictionary induction before the final fit.
        vocabulary_cutoff: The number of leading rows from which pairs are induced. 0 means all.
        direction: The pairs to induce: each source's best target ("forward"), each target's best source
            ("backward"), both lists ("union"), or the pairs that are in both ("mutual").
        csls: The neighbourhood size of CSLS in induction. 0 uses plain nearest neighbours.
        threshold: The minimum increase of the mean nearest-neighbour similarity that counts as an improvement.
        stochastic_initial: The initial probability that a candidate is kept in induction.
        stochastic_multiplier: The factor by which that probability grows, up to 1.
        stochastic_interval: After this many iterations without improvement the probability grows, or, if it is 1,
            self-learning ends.
        max_iterations: The iteration limit for each keep probability. 0 means no limit. VecMap has no such flag.
        mapping: The final fit: `Reweighting` ("multistep"), Procrustes ("orthogonal") or least squares
            ("unconstrained"). The remaining settings apply only to "multistep".
        whiten: Whiten both sides before the rotation.
        src_reweight: Each source coordinate is multiplied by its correlation to this power.
        trg_reweight: The same for the target.
        src_dewhiten: The side whose spectrum the mapped source is given, or None to leave it whitened.
        trg_dewhiten: The same for the target.
        dim_reduction: The number of output dimensions to keep. 0 keeps all.
    """

    init: Init = "unsupervised"
    unsupervised_vocab: Count = 4000
    normalize: Actions = UNIT_CENTER_UNIT
    self_learning: bool = True
    vocabulary_cutoff: Count = 20_000
    direction: Direction = "union"
    csls: Annotated[int, Meta(ge=0, le=1000)] = 10
    threshold: Amount = 1e-6
    stochastic_initial: Probability = 0.1
    stochastic_multiplier: Annotated[float, Meta(gt=1)] = 2.0
    stochastic_interval: Count = 50
    max_iterations: Count = 0
    mapping: Literal["multistep", "orthogonal", "unconstrained"] = "multistep"
    whiten: bool = True
    src_reweight: Amount = 0.5
    trg_reweight: Amount = 0.5
    src_dewhiten: Side | None = "src"
    trg_dewhiten: Side | None = "trg"
    dim_reduction: Count = 0

    @property
    def uses_seeds(self) -> bool:
        return self.init == "dictionary"

    def solve(self, problem: Problem, context: Context) -> Solution:
        if self.mapping == "multistep" and not self.whiten and (self.src_dewhiten or self.trg_dewhiten):
            raise InputError("src_dewhiten and trg_dewhiten must both be none when whiten is false.")
        problem = problem.normalized(self.normalize)
        pairs = self.build_initial_pairs(problem, context.rng)
        if self.self_learning:
            pairs = run(problem, self.build_stage(problem, context.rng), pairs, context).pairs
        return problem.solution(self.fit_final_maps(problem, pairs), pairs)

    def fold_in(self, problem: Problem, solution: Solution, context: Context) -> Solution:
        return solution if self.self_learning else self.solve(problem, context)

    def build_initial_pairs(self, problem: Problem, rng: np.random.Generator) -> Pairs:
        """Return the initial dictionary that `init` selects. Only the random initializations use `rng`."""
        if self.init == "dictionary":
            return require_seed_pairs(problem)
        if self.init == "unsupervised":
            return match_profiles(problem, self.unsupervised_vocab, self.normalize, self.csls, self.direction)
        if self.init in {"identical", "numerals"}:
            find_pairs = find_identical_strings if self.init == "identical" else find_shared_numerals
            if not len(pairs := find_pairs(problem.source.vectors, problem.target.vectors)):
                keys = "strings" if self.init == "identical" else "numerals"
                raise InputError(f"Cannot use init={self.init}: the vocabularies share no {keys}.")
            return pairs
        cutoff = (self.init == "random-cutoff" and self.vocabulary_cutoff) or np.inf
        n, m = (int(min(len(space), cutoff)) for space in (problem.source, problem.target))
        # As in the program of Garneau et al., each row of the larger side gets a uniformly sampled partner.
        pairs = Pairs(np.arange(max(n, m)), rng.integers(min(n, m), size=max(n, m)))
        return pairs if n > m else pairs.reversed()

    def build_matcher(self, problem: Problem, rng: np.random.Generator) -> Matcher:
        """Return the matcher that induces a dictionary in each iteration, with dropout drawn from `rng`."""
        return NeighbourMatcher(problem.backend, rng, self.direction, self.csls)

    def build_stage(self, problem: Problem, rng: np.random.Generator) -> Stage:
        """Return the self-learning stage, whose schedule has one level for each keep probability."""
        levels = make_keep_probabilities(self.stochastic_initial, self.stochastic_multiplier)
        schedule = Schedule(levels, max(1, self.stochastic_interval), self.threshold, limit=self.max_iterations or None)
        stage = Stage("self-learning", self.vocabulary_cutoff, self.build_matcher(problem, rng), procrustes, schedule)
        # Comparing the maps of two iterations would wait for an accelerator.
        return stage if problem.backend.is_accelerator else replace(stage, deterministic_level=1.0)

    def fit_final_maps(self, problem: Problem, pairs: Pairs) -> Maps:
        """Return the maps fitted to `pairs`: orthogonal, least squares, or whitened and re-weighted, as `mapping` says.

        Whitening has no ridge, unless either side of `pairs` has no more distinct rows than there are dimensions. Then
        a warning is logged and the ridge is 1, which adds the mean variance to that of each direction.
        """
        if self.mapping == "orthogonal":
            return procrustes(problem, pairs)
        moments = problem.moments(pairs)
        if self.mapping == "unconstrained":
            return Maps(solve_least_squares(moments))
        powers, sides = (self.src_reweight, self.trg_reweight), (self.src_dewhiten, self.trg_dewhiten)
        mapping = Reweighting(self.whiten, *powers, *sides, self.dim_reduction)
        word_count = min(len(np.unique(indices)) for indices in (pairs.source, pairs.target))
        if self.whiten and word_count <= max(moments.xy.shape):
            log.warning(f"Whitening is regularized: it needs more distinct words than dimensions, got {word_count:,}.")
            mapping = replace(mapping, ridge=1.0)
        return mapping.solve(moments)
