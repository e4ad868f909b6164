"""The registry of methods. A published method's name selects the published algorithm with its defaults."""

import pkgutil
from dataclasses import replace
from typing import NamedTuple

from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.methods.auto import Auto
from isogloss.methods.base import Method
from isogloss.methods.hungarian import IterativeHungarian, SoftHungarian
from isogloss.methods.icp import Icp
from isogloss.methods.latent_variable import LatentVariable
from isogloss.methods.muse import Muse, MuseRefinement
from isogloss.methods.rcsls import Rcsls
from isogloss.methods.transport import Emdot, Grave, Gromov
from isogloss.methods.unpaired import MiniVec2Vec
from isogloss.methods.vecmap import VecMap


class MethodSpec(NamedTuple):
    """An entry of the registry, as `isogloss methods` lists it.

    Attributes:
        method: The method with its default settings.
        needs: The input or package that it requires in addition to the vectors.
        summary: A one-line description.
    """

    method: Method
    needs: str
    summary: str


_HUNGARIAN_FAMILY = {
    "hungarian": IterativeHungarian(max_iterations=1),
    "cih": IterativeHungarian(),
    "ih": IterativeHungarian(branches=True),
    "sih": IterativeHungarian(branches=True, supervised=True),
}
_SUPERVISED = VecMap(init="dictionary", self_learning=False)

METHODS = {
    "auto": MethodSpec(Auto(), "nothing", "The default: from a dictionary if given, else spelling, else geometry"),
    "blind": MethodSpec(Auto(spelling=False), "nothing", "auto, from geometry and row order alone"),
    "vecmap-unsupervised": MethodSpec(VecMap(), "nothing", "Stochastic self-learning from similarity profiles"),
    "vecmap-identical": MethodSpec(VecMap(init="identical"), "shared strings", "The same from identical strings"),
    "vecmap-semi-supervised": MethodSpec(VecMap(init="dictionary"), "a dictionary", "The same from a small dictionary"),
    "vecmap-supervised": MethodSpec(_SUPERVISED, "a dictionary", "Whitening and symmetric re-weighting"),
    "procrustes": MethodSpec(replace(_SUPERVISED, mapping="orthogonal"), "a dictionary", "The least-squares rotation"),
    "hungarian": MethodSpec(_HUNGARIAN_FAMILY["hungarian"], "a start", "One exact assignment"),
    "cih": MethodSpec(_HUNGARIAN_FAMILY["cih"], "a start", "Alternating assignment and Procrustes"),
    "ih": MethodSpec(_HUNGARIAN_FAMILY["ih"], "a start", "cih, with the best of eight assignments per iteration"),
    "sih": MethodSpec(_HUNGARIAN_FAMILY["sih"], "a dictionary", "ih, with the known pairs pinned"),
    "sinkhorn": MethodSpec(SoftHungarian(), "a start", "cih, with soft matching"),
    "muse": MethodSpec(Muse(), "torch", "Adversarial training, then Procrustes refinement"),
    "muse-supervised": MethodSpec(MuseRefinement(), "a dictionary", "Procrustes refinement"),
    "icp": MethodSpec(Icp(), "nothing", "Iterative closest points from many restarts"),
    "grave": MethodSpec(Grave(), "nothing", "A convex initialization, then stochastic Sinkhorn steps"),
    "gromov": MethodSpec(Gromov(), "nothing", "Entropic Gromov-Wasserstein"),
    "mini-vec2vec": MethodSpec(MiniVec2Vec(), "nothing", "Matched clusters, for two encoders with no item in common"),
    "latent-variable": MethodSpec(LatentVariable(), "a dictionary", "Self-learning with a sparse one-to-one matching"),
    "emdot": MethodSpec(Emdot(), "a start, or torch", "Earth mover's distance under a rotation"),
    "rcsls": MethodSpec(Rcsls(), "a dictionary", "Gradient steps on the CSLS criterion"),
}

REFINEMENTS = {name: replace(method, words=45_000, n_refinement=5) for name, method in _HUNGARIAN_FAMILY.items()}
"""The choices of `--refine`, with the settings that Ramírez et al. 2020 use to refine another method's map."""


def get_method(name: str) -> Method:
    """Return the method `name` with its default settings. `name` is a key of `METHODS`, or `package.module:Class`."""
    if not isinstance(name, str):
        raise InputError(f"method must be a string or an instance of isogloss.Method, got {name!r}.")
    if ":" in name:
        try:
            method = pkgutil.resolve_name(name)()
        except Exception as error:
            raise InputError(f"Cannot import and instantiate the method {name}: {error!r}") from error
        if not isinstance(method, Method):
            raise InputError(f"method must name a subclass of isogloss.Method, got {name!r}.")
        return method
    if name not in METHODS:
        raise make_unknown_name_error("method", name, METHODS)
    return METHODS[name].method


def get_refinement(name: str) -> Method:
    """Return the refinement `name`, a key of `REFINEMENTS`, with its default settings."""
    if name not in REFINEMENTS:
        raise make_unknown_name_error("refinement", name, REFINEMENTS)
    return REFINEMENTS[name]
