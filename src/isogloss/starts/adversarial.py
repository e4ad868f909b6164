"""MUSE's adversarial initialization: a linear map is trained against a discriminator between the two spaces."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from isogloss.compute.torch_backend import TorchBackend
from isogloss.core.errors import InputError
from isogloss.core.progress import Progress
from isogloss.maps import Maps
from isogloss.matching.muse_induction import LexiconMatcher
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem


@dataclass(frozen=True)
class AdversarialSettings:
    """The training hyperparameters, with the names of MUSE's flags. `dis` is the discriminator."""

    n_epochs: int
    epoch_size: int
    batch_size: int
    dis_layers: int
    dis_hid_dim: int
    dis_steps: int
    dis_most_frequent: int
    dis_input_dropout: float
    dis_smooth: float
    map_beta: float
    lr: float
    lr_decay: float
    lr_shrink: float
    min_lr: float


class _Networks:
    """The generator (a linear map) and the discriminator (a multilayer perceptron), both seeded from `rng`."""

    def __init__(self, problem: Problem, settings: AdversarialSettings, rng: np.random.Generator) -> None:
        self.settings = settings
        self.device = problem.backend.device if isinstance(problem.backend, TorchBackend) else torch.device("cpu")
        self.torch_rng = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        sides = (space.get_top_rows(settings.dis_most_frequent) for space in (problem.source, problem.target))
        self.x, self.y = (torch.as_tensor(rows, device=self.device) for rows in sides)
        self.mapping = torch.eye(self.x.shape[1], self.y.shape[1], device=self.device, requires_grad=True)
        layer_sizes = list(pairwise([self.y.shape[1], *[settings.dis_hid_dim] * settings.dis_layers, 1]))
        self.weights = [self._initialize_parameter((fan_out, fan_in), fan_in) for fan_in, fan_out in layer_sizes]
        self.biases = [self._initialize_parameter((fan_out,), fan_in) for fan_in, fan_out in layer_sizes]
        labels = torch.tensor([1 - settings.dis_smooth, settings.dis_smooth], device=self.device)
        self.labels = labels.repeat_interleave(settings.batch_size)

    def _sample_uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Return a device tensor of `shape`, drawn uniformly from [0, 1) by the seeded generator."""
        return torch.rand(shape, generator=self.torch_rng, device=self.device)

    def _initialize_parameter(self, shape: tuple[int, ...], fan_in: int) -> Tensor:
        """Return a trainable tensor of `shape`, uniform within 1 / sqrt(`fan_in`) of 0."""
        return ((2 * self._sample_uniform(shape) - 1) / math.sqrt(fan_in)).requires_grad_()

    def _sample_batch(self) -> Tensor:
        """Return `batch_size` random mapped source rows, followed by as many random target rows."""
        size = (self.settings.batch_size,)
        x, y = (s[torch.randint(len(s), size, generator=self.torch_rng, device=self.device)] for s in (self.x, self.y))
        return torch.cat([x @ self.mapping, y])

    def _apply_gradient_step(
        self, rows: Tensor, labels: Tensor, parameters: list[Tensor], learning_rate: float
    ) -> None:
        """Update `parameters` by one SGD step on the discriminator's cross-entropy for `rows` and `labels`."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            rows = functional.linear(functional.leaky_relu(rows, 0.2) if layer else rows, weight, bias)
        gradients = torch.autograd.grad(functional.binary_cross_entropy_with_logits(rows[:, 0], labels), parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.sub_(gradient, alpha=learning_rate)

    def run_training_step(self, generator_learning_rate: float) -> None:
        """Update the discriminator `dis_steps` times, then update the map once and move it towards orthogonality."""
        settings = self.settings
        for _ in range(settings.dis_steps):
            with torch.no_grad():
                rows = self._sample_batch()
                rows *= (self._sample_uniform(rows.shape) >= settings.dis_input_dropout) / (
                    1 - settings.dis_input_dropout
                )
            self._apply_gradient_step(rows, self.labels, self.weights + self.biases, settings.lr)
        self._apply_gradient_step(self._sample_batch(), 1 - self.labels, [self.mapping], generator_learning_rate)
        with torch.no_grad():
            w = self.mapping
            w.copy_(torch.addmm(w, w @ w.T, w, beta=1 + settings.map_beta, alpha=-settings.map_beta))


def train_adversarial(problem: Problem, settings: AdversarialSettings, context: Context) -> Maps:
    """Train on the spaces of `problem`, and return the map of the epoch with the best unsupervised criterion."""
    networks, matcher = _Networks(problem, settings, context.rng), LexiconMatcher(problem.backend)
    step_count = math.ceil(settings.epoch_size / settings.batch_size)
    best, best_criterion, learning_rate, has_regressed = Maps(), -math.inf, settings.lr, False
    for epoch in context.iterations("adversarial", settings.n_epochs):
        for step in range(1, step_count + 1):
            networks.run_training_step(learning_rate)
            if step % 100 == 0:
                context.observer(Progress(f"adversarial epoch {epoch.number}", step, step_count))
        matrix = networks.mapping.detach().cpu().numpy().copy()
        if not np.abs(matrix).max() < 1e6:
            raise InputError(
                f"Adversarial training diverged at lr={settings.lr}. Lower lr, or set normalize=center,unit."
            )
        pairs, criterion, _ = matcher(*problem.mapped(Maps(matrix), None, unit=True))
        epoch.record(criterion, len(pairs), learning_rate)
        learning_rate = max(settings.min_lr, learning_rate * settings.lr_decay)
        if criterion > best_criterion:
            best, best_criterion = Maps(matrix), criterion
        else:
            learning_rate *= settings.lr_shrink if has_regressed else 1
            has_regressed = True
        if learning_rate < settings.min_lr:
            break
    return best
