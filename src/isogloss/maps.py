"""Closed-form linear maps, fitted from the second moments of paired rows. A map W acts on the right: X @ W."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from isogloss.compute import Backend, DeviceArray, DeviceMatrix, as_numpy
from isogloss.compute.threads import map_parallel
from isogloss.core.arrays import Floats

type Side = Literal["src", "trg"]

# An eigenvalue of X'X below this fraction of the largest is float32 rounding error (epsilon is 1.2e-7).
MIN_RELATIVE_VARIANCE = 1e-7
# In float64, an eigenvalue of M'M below the first fraction of the largest is rounding error. Below the second, its
# left singular vector is orthogonal to the others only to about 1e-7, and is orthogonalized again.
MIN_RELATIVE_EIGENVALUE, ACCURATE_RELATIVE_EIGENVALUE = 1e-14, 1e-9
# The default exponents of `Reweighting.from_sample_size`, both set by hand.
POWER = 0.7  # of the canonical correlations: a higher value suppresses weakly correlated directions more
DEWHITENING = 0.5  # of each side's singular values: 0 leaves the rows whitened, 1 restores their spectrum


class Maps(NamedTuple):
    """The linear maps of two spaces into their shared space.

    Attributes:
        source: Shape (source dimensions, shared dimensions), or None for the identity.
        target: Shape (target dimensions, shared dimensions), or None for the identity.
    """

    source: Floats | None = None
    target: Floats | None = None


class DeviceMaps(Maps):
    """`Maps` that store device arrays, and transfer one to the host each time that it is read."""

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __iter__(self) -> Iterator[Floats | None]:
        return (None if matrix is None else as_numpy(matrix) for matrix in get_stored_matrices(self))

    source = property(lambda self: self[0])
    target = property(lambda self: self[1])


def get_stored_matrices(maps: Maps) -> tuple[DeviceArray | None, ...]:
    """Return the source and the target matrix of `maps` where they are stored, without a transfer."""
    return tuple(tuple.__iter__(maps))


class SecondMoments(NamedTuple):
    """The uncentred second moments X'X, X'Y and Y'Y of matrices X and Y whose rows are paired."""

    xx: Floats
    xy: Floats
    yy: Floats

    @classmethod
    def from_rows(
        cls, backend: Backend, x: DeviceMatrix, y: DeviceMatrix, weights: Floats | None = None
    ) -> SecondMoments:
        """Return the moments of `x` (n, d_x) and `y` (n, d_y), in which the pair `x[i]`, `y[i]` has `weights[i]`."""
        return cls(*(backend.compute_cross_product(left, right, weights) for left, right in ((x, x), (x, y), (y, y))))


def compute_svd(matrix: Floats, is_damped: bool = False) -> tuple[Floats, Floats, Floats]:
    """Return the thin singular value decomposition (U, S, V') of `matrix`, with S in descending order.

    A float64 matrix M with at least as many rows as columns is decomposed through the eigenvectors of M'M, which
    takes a third of the time but squares the condition number.

    Args:
        matrix: Shape (m, n).
        is_damped: Whether the caller scales the columns of U by a positive power of S. Those with tiny singular
            values then need not be orthonormal, and are zero where the singular value is lost to rounding.
    """
    if matrix.dtype == np.float64 and len(matrix) >= matrix.shape[1]:
        eigenvalues, axes = (array[..., ::-1] for array in np.linalg.eigh(matrix.T @ matrix))
        is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[0]
        if is_damped or is_nonzero.all():
            spectrum = Spectrum(axes.copy(), np.sqrt(np.where(is_nonzero, eigenvalues, 0)))
            u = matrix @ spectrum.axes * spectrum.compute_scales(-1)
            accurate, rest = np.hsplit(
                u, [np.count_nonzero(eigenvalues > ACCURATE_RELATIVE_EIGENVALUE * eigenvalues[0])]
            )
            if rest.size and not is_damped:
                q, r = np.linalg.qr(rest - accurate @ (accurate.T @ rest))
                rest[:] = q * np.sign(np.diag(r))
            return u, spectrum.singular_values, spectrum.axes.T
    return np.linalg.svd(matrix, full_matrices=False)


def compute_polar_factor(matrix: Floats, power: float = 0.0) -> Floats:
    """Return U (S / max(S))^power V', where U S V' is the singular value decomposition of `matrix`.

    At `power` 0 this is the orthogonal matrix nearest to `matrix`, which for X'Y solves orthogonal Procrustes.
    A positive `power` damps the directions with small singular values.
    """
    u, singular_values, vt = compute_svd(matrix, is_damped=power > 0)
    return np.asarray((u * (singular_values / max(singular_values[0], 1e-30)) ** power) @ vt)


def nuclear_norm(matrix: Floats) -> float:
    """Return the sum of the singular values of `matrix`."""
    return float(np.linalg.svd(matrix, compute_uv=False).sum())


def solve_least_squares(moments: SecondMoments) -> Floats:
    """Return the unconstrained W, shape (d_x, d_y), that minimizes |XW - Y|, given the `moments` of X and Y.

    Directions of X with under `MIN_RELATIVE_VARIANCE` times its largest variance are ignored. There is no ridge.
    """
    return np.asarray(np.linalg.pinv(moments.xx, MIN_RELATIVE_VARIANCE, hermitian=True) @ moments.xy)


class Spectrum(NamedTuple):
    """The right singular vectors and the singular values of a matrix X.

    Attributes:
        axes: The singular vectors as columns, shape (d, d).
        singular_values: One for each column, shape (d,). Exactly 0 for an axis without variance.
    """

    axes: Floats
    singular_values: Floats

    @classmethod
    def from_gram(cls, gram: Floats, ridge: float = 0.0) -> Spectrum:
        """Return the spectrum of X from `gram` = X'X. Each nonzero eigenvalue gains `ridge` times the mean one.

        An eigenvalue of at most `MIN_RELATIVE_VARIANCE` times the largest counts as zero.
        """
        variances, axes = np.linalg.eigh(gram)
        is_nonzero = variances > MIN_RELATIVE_VARIANCE * variances[-1]
        return cls(axes, np.sqrt(np.where(is_nonzero, variances + ridge * variances.mean(), 0)))

    def compute_scales(self, power: float) -> Floats:
        """Return `singular_values ** power`. Zeros stay zero for a negative `power` too, as in a pseudo-inverse."""
        values = self.singular_values
        return np.asarray(np.power(values, power, out=np.zeros_like(values), where=values > 0))

    def to_power(self, power: float) -> Floats:
        """Return (X'X)^(power / 2), shape (d, d). At `power` -1 it whitens X, and at 1 it inverts the whitening."""
        return np.asarray((self.axes * self.compute_scales(power)) @ self.axes.T)


@dataclass(frozen=True)
class Reweighting:
    """VecMap's multi-step mapping (Artetxe et al. 2018): whiten, rotate, re-weight, de-whiten and reduce.

    The defaults are VecMap's symmetric preset. `ridge` and `dewhitening` are not in VecMap.

    Attributes:
        whiten: Whiten both sides first, so that the singular values of X'Y are the canonical correlations.
        source_power: Each source coordinate is multiplied by its correlation to this power.
        target_power: The same for the target.
        source_dewhiten: The side whose spectrum the mapped source is given, or None to leave it whitened.
        target_dewhiten: The same for the target.
        dimensions: The number of output dimensions to keep, most correlated first. 0 keeps all.
        ridge: Regularizes the whitening, as a multiple of the mean variance. It is needed when pairs are few.
        dewhitening: The exponent of the singular values in de-whitening. 1 restores the spectrum in full.
    """

    whiten: bool = True
    source_power: float = 0.5
    target_power: float = 0.5
    source_dewhiten: Side | None = "src"
    target_dewhiten: Side | None = "trg"
    dimensions: int = 0
    ridge: float = 0.0
    dewhitening: float = 1.0

    @classmethod
    def from_sample_size(
        cls, dimensions: int, pairs: int, power: float = POWER, dewhitening: float = DEWHITENING
    ) -> Reweighting:
        """Return the symmetric mapping that `auto` uses, with the ridge `3 * (dimensions / pairs) ** 2`.

        Args:
            dimensions: The dimension count of the input vectors.
            pairs: The number of distinct pairs that the mapping will be fitted to.
            power: Both `source_power` and `target_power`.
            dewhitening: As the attribute of that name.
        """
        ridge = 3 * (dimensions / max(1, pairs)) ** 2
        return cls(source_power=power, target_power=power, ridge=ridge, dewhitening=dewhitening)

    def solve(self, moments: SecondMoments) -> Maps:
        """Return the source and target maps fitted to the `moments` of paired rows."""
        x, y = map_parallel(self._compute_spectrum, [moments.xx, moments.yy])
        # PCA whitening (V / S) gives the same maps as ZCA whitening (V / S @ V') with half the matrix products.
        whiten_x, whiten_y = x.axes * x.compute_scales(-1), y.axes * y.compute_scales(-1)
        u, correlations, vt = compute_svd(whiten_x.T @ moments.xy @ whiten_y, is_damped=bool(self.ridge))
        bases = {"src": (x, u), "trg": (y, vt.T)}

        def compose_map(side: tuple[Floats, Floats, float, Side | None]) -> Floats:
            whitening, rotation, power, dewhiten = side
            matrix = whitening @ rotation * correlations**power
            if dewhiten:
                spectrum, basis = bases[dewhiten]
                matrix = matrix @ ((basis.T * spectrum.compute_scales(self.dewhitening)) @ basis)
            return np.asarray(matrix[:, : self.dimensions or None])

        sides = [
            (whiten_x, u, self.source_power, self.source_dewhiten),
            (whiten_y, vt.T, self.target_power, self.target_dewhiten),
        ]
        return Maps(*map_parallel(compose_map, sides))

    def _compute_spectrum(self, gram: Floats) -> Spectrum:
        """Return the regularized spectrum of `gram`, or that of the identity if `whiten` is off."""
        return Spectrum.from_gram(gram, self.ridge) if self.whiten else Spectrum(np.eye(len(gram)), np.ones(len(gram)))
