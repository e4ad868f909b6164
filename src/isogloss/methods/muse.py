"""MUSE (Conneau et al. 2018): Procrustes refinement, from a dictionary or from adversarial training."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from isogloss.core.errors import InputError, import_optional
from isogloss.core.pairs import Pairs
from isogloss.maps import Maps
from isogloss.matching.muse_induction import LexiconMatcher
from isogloss.methods.base import Actions, Amount, Count, PositiveAmount, PositiveCount, SelfLearning, get_seed_pairs
from isogloss.solve.context import Context
from isogloss.solve.fitters import procrustes
from isogloss.solve.loop import Schedule, Stage, run
from isogloss.solve.problem import Problem, Solution
from isogloss.starts.spelling import find_identical_strings

type Fraction = Annotated[float, Meta(ge=0, lt=1)]


@dataclass(frozen=True)
class MuseRefinement(SelfLearning):
    """Alternate dictionary induction by CSLS and a Procrustes fit, and keep the round with the highest mean cosine.

    MUSE selects the round of a supervised run by accuracy on the test set; this class never reads test data.
    The settings are named after MUSE's flags.

    Attributes:
        normalize: The normalization actions.
        n_refinement: The number of rounds after the initial fit.
        dico_build: The pairs to induce: each source's nearest target ("forward"), each target's nearest source
            ("backward"), the "union" of those sets, or their intersection ("mutual").
        dico_max_rank: Both words of an induced pair must be among this many leading rows. 0 means no limit.
        dico_max_size: The maximum number of pairs, kept by descending margin between the best and the second-best
            candidate. 0 means no limit.
        dico_min_size: The number of pairs that are exempt from `dico_threshold`.
        dico_threshold: The margin that the other pairs must exceed. 0 disables the test.
        csls: The neighbourhood size of CSLS.
    """

    normalize: Actions = ()
    n_refinement: Count = 5
    dico_build: Literal["forward", "backward", "union", "mutual"] = "mutual"
    dico_max_rank: Count = 10_000
    dico_max_size: Count = 0
    dico_min_size: Count = 0
    dico_threshold: Amount = 0.0
    csls: Annotated[int, Meta(ge=1, le=1000)] = 10

    def solve(self, problem: Problem, context: Context) -> Solution:
        pairs = get_seed_pairs(problem) or find_identical_strings(problem.source.vectors, problem.target.vectors)
        if not len(pairs):
            raise InputError("This method needs a dictionary, since the vocabularies have no string in common.")
        return self.refine_maps(problem.normalized(self.normalize), pairs, context)

    def refine_maps(self, problem: Problem, start: Maps | Pairs, context: Context) -> Solution:
        """Return the best of the map that `start` is or is fitted to, and the `n_refinement` maps that follow it."""
        limits = self.dico_max_rank, self.dico_max_size, self.dico_min_size, self.dico_threshold
        matcher = LexiconMatcher(problem.backend, self.dico_build, self.csls, *limits)
        schedule = Schedule.rounds(self.n_refinement + 1)
        stage = Stage("refinement", None, matcher, procrustes, schedule, cosine=True, keep_best=True)
        best = run(problem, stage, start, context)
        return problem.solution(best.maps, best.pairs)


@dataclass(frozen=True)
class Muse(MuseRefinement):
    """Train a linear map against a discriminator, and then refine it as `MuseRefinement` does.

    Attributes:
        n_epochs: The number of epochs. The one with the highest mean cosine of induced pairs is refined.
        epoch_size: An epoch has `epoch_size / batch_size` updates of the map.
        batch_size: The number of rows sampled from each side for one update.
        dis_layers: The number of hidden layers of the discriminator.
        dis_hid_dim: The number of units in each hidden layer.
        dis_steps: The number of discriminator updates for each update of the map.
        dis_most_frequent: Batches are sampled from this many leading rows. 0 means all.
        dis_input_dropout: The dropout probability at the discriminator's input.
        dis_smooth: Label smoothing: the labels are `dis_smooth` and `1 - dis_smooth`.
        map_beta: The step size b of the orthogonalization W <- (1 + b) W - b W W' W after each update.
        lr: The SGD learning rate of the discriminator, and the initial one of the map.
        lr_decay: The factor on the map's learning rate after each epoch.
        lr_shrink: A further factor after each epoch without improvement, except the first such epoch.
        min_lr: Training stops when `lr_shrink` takes the learning rate below this.
    """

    dico_build: Literal["forward", "backward", "union", "mutual"] = "forward"
    dico_max_rank: Count = 15_000
    n_epochs: PositiveCount = 5
    epoch_size: PositiveCount = 1_000_000
    batch_size: PositiveCount = 32
    dis_layers: Count = 2
    dis_hid_dim: PositiveCount = 2048
    dis_steps: PositiveCount = 5
    dis_most_frequent: Count = 75_000
    dis_input_dropout: Fraction = 0.1
    dis_smooth: Fraction = 0.1
    map_beta: Amount = 0.001
    lr: PositiveAmount = 0.1
    lr_decay: PositiveAmount = 0.98
    lr_shrink: PositiveAmount = 0.5
    min_lr: Amount = 1e-6

    @property
    def uses_seeds(self) -> bool:
        return False

    def solve(self, problem: Problem, context: Context) -> Solution:
        problem = problem.normalized(self.normalize)
        return self.refine_maps(problem, self.train_adversarial_maps(problem, context), context)

    def train_adversarial_maps(self, problem: Problem, context: Context) -> Maps:
        """Return the source map of the best epoch of adversarial training, without refinement. Requires torch."""
        import_optional("torch", extra="torch")
        from isogloss.starts.adversarial import AdversarialSettings, train_adversarial

        settings = AdversarialSettings(
            **{field: getattr(self, field) for field in AdversarialSettings.__dataclass_fields__}
        )
        return train_adversarial(problem, settings, context)
