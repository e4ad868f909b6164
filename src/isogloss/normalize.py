"""Transforms: sequences of fitted row-wise steps that take raw vectors to a normalized or a shared space."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from isogloss.compute import DeviceMatrix, get_namespace
from isogloss.compute.threads import map_parallel, split_range
from isogloss.core.arrays import Floats, LazyMatrix, Matrix
from isogloss.core.storage import allocate_matrix
from isogloss.core.vectors import check_dimensions

type Action = Literal["unit", "center", "unitdim", "centeremb", "none"]
type StepKind = Literal["unit", "center_rows", "subtract", "scale", "shrink", "multiply"]

UNIT_CENTER_UNIT: tuple[Action, ...] = ("unit", "center", "unit")
BLOCK_ELEMENTS = 1 << 17  # 512 KiB of float32, so that a block stays in the CPU cache across steps; set by hand
# For partial eigendecompositions; all set by hand.
MAX_FULL_DECOMPOSITION_DIMENSIONS, MIN_SUBSPACE_SIZE, SUBSPACE_ITERATIONS = 400, 96, 3


@dataclass(frozen=True, eq=False)
class Step:
    """One operation on each row x of a matrix. Pickled transformers refer to this class and its fields by name.

    Attributes:
        kind: With A for `array`: "unit" is x / |x|, "center_rows" is x - mean(x), "subtract" is x - A,
            "scale" is x * A, "shrink" is x - x A A', and "multiply" is x A.
        array: Shape (d,) for "subtract" and "scale", (d, k) for "shrink" and "multiply", and otherwise None.
            It is stored as float32.
    """

    kind: StepKind
    array: Floats | None = None

    def __post_init__(self) -> None:
        if self.array is not None:
            if not (np.abs(self.array) < np.finfo(np.float32).max).all():
                raise FloatingPointError(f"the array of a {self.kind!r} step has NaN or a value that overflows float32")
            object.__setattr__(self, "array", np.ascontiguousarray(self.array, np.float32))

    def __call__(self, rows: DeviceMatrix) -> DeviceMatrix:
        """Return `rows` (n, d) after this step. Every kind except "multiply" modifies `rows` in place."""
        xp = get_namespace(rows)
        # torch warns when it shares the memory of a read-only array.
        array = self.array if xp is np or self.array is None else xp.tensor(self.array, device=rows.device)
        if self.kind == "unit":
            norms = xp.sqrt(xp.linalg.vecdot(rows, rows))[:, None]
            rows *= 1 / xp.where(norms == 0, 1, norms)
        elif array is None:
            rows -= rows.mean(axis=1, keepdims=True)
        elif self.kind == "subtract":
            rows -= array
        elif self.kind == "scale":
            rows *= array
        elif self.kind == "shrink":
            rows -= (rows @ array) @ array.T
        else:
            return rows @ array
        return rows


type Transform = tuple[Step, ...]
UNIT: Transform = (Step("unit"),)


def make_linear_transform(matrix: Floats | None) -> Transform:
    """Return the transform `rows @ matrix`, or the empty transform (the identity) if `matrix` is None."""
    return () if matrix is None else (Step("multiply", matrix),)


def _apply_steps(transform: Transform, rows: DeviceMatrix) -> DeviceMatrix:
    """Return a copy of `rows` after every step of `transform`."""
    rows = rows.copy() if isinstance(rows, np.ndarray) else rows.clone()
    for step in transform:
        rows = step(rows)
    return rows


def transform_rows(transform: Transform, rows: DeviceMatrix) -> DeviceMatrix:
    """Return a copy of `rows` (n, d) after `transform`, computed in one block on their device. Zero rows stay zero."""
    output = _apply_steps(transform, rows)
    output[get_namespace(rows).linalg.vecdot(rows, rows) == 0] = 0
    return output


def _split_blocks(matrix: Matrix) -> list[slice]:
    """Return row slices that cover `matrix`, each of about `BLOCK_ELEMENTS` elements."""
    return split_range(len(matrix), max(256, BLOCK_ELEMENTS // matrix.shape[1]))


def compute_output_dimensions(transform: Transform, dimensions: int) -> int:
    """Return the dimension count of the output of `transform` for input vectors with `dimensions` dimensions."""
    return int(_apply_steps(transform, np.zeros((0, dimensions), np.float32)).shape[1])


def validate_transform(transform: Transform, dimensions: int) -> int:
    """Check a possibly corrupt `transform` on random rows of `dimensions` columns, and return its output dimensions.

    Raises:
        ValueError: The shape of a step's array does not match the step's input.
        FloatingPointError: The output overflows, or is the same for every row.
    """
    check_dimensions(dimensions, "a space")
    rows = np.random.default_rng(0).normal(size=(4, dimensions)).astype(np.float32)
    for step in transform:
        expected_ndim = 2 if step.kind in {"shrink", "multiply"} else 1
        if step.array is not None and (step.array.ndim, len(step.array)) != (expected_ndim, rows.shape[1]):
            expected = f"a {expected_ndim}-D array of length {rows.shape[1]}"
            raise ValueError(f"a {step.kind!r} step must have {expected}, got shape {step.array.shape}")
        with np.errstate(over="raise", invalid="raise"):
            rows = step(rows)
    if not np.isfinite(rows).all() or not np.ptp(rows, axis=0).any():
        raise FloatingPointError("a transform's output is not finite, or is the same vector for every row")
    return int(rows.shape[1])


def as_affine(transform: Transform, dimensions: int) -> tuple[Floats, Floats] | None:
    """Return the float32 (weight, bias) for which `transform` equals `rows @ weight + bias`.

    `weight` has shape (`dimensions`, output dimensions). The result is None if a "unit" step makes `transform`
    nonlinear.
    """
    if any(step.kind == "unit" for step in transform):
        return None
    images = _apply_steps(transform, np.eye(dimensions + 1, dimensions))  # of the basis vectors, then of the origin
    return (images[:-1] - images[-1]).astype(np.float32), images[-1].astype(np.float32)


def apply_transform(transform: Transform, matrix: Matrix, overwrite: bool = False) -> Floats:
    """Return every row of `matrix` after `transform`, shape (n, output dimensions).

    Args:
        transform: The steps to apply. If it is empty, the result may be a view of `matrix`.
        matrix: Shape (n, d). An all-zero row represents a missing vector, and stays zero.
        overwrite: Allow the result to reuse the memory of `matrix`.
    """
    if not transform:
        return matrix[:]
    shape = len(matrix), compute_output_dimensions(transform, matrix.shape[1])
    storage = matrix.stored if isinstance(matrix, LazyMatrix) and matrix.row_indices is None else matrix
    is_reusable = overwrite and isinstance(storage, np.ndarray) and storage.flags.writeable and storage.shape == shape
    output = matrix[:] if is_reusable else allocate_matrix(*shape)

    def transform_block(block: slice) -> None:
        output[block] = transform_rows(transform, matrix[block])

    map_parallel(transform_block, _split_blocks(matrix))
    return output


def fit_normalization(matrix: Matrix, actions: Iterable[Action], after: Transform = ()) -> Transform:
    """Return the transform `after`, followed by VecMap's normalization `actions` fitted to `matrix`.

    Args:
        matrix: The raw rows, shape (n, d).
        actions: In order of application. "unit" scales each row to unit length, "center" subtracts the column means,
            "unitdim" scales each column to unit length, "centeremb" subtracts each row's mean, and "none" is skipped.
        after: The steps that precede the normalization. Column statistics are computed on their output.
    """
    transform = after
    for action in actions:
        if action == "center":
            transform += (Step("subtract", _sum_columns(transform, matrix) / len(matrix)),)
        elif action == "unitdim":
            column_norms = np.sqrt(_sum_columns(transform, matrix, squared=True))
            transform += (Step("scale", 1 / np.where(column_norms > 0, column_norms, 1)),)
        elif action != "none":
            transform += (Step("unit" if action == "unit" else "center_rows"),)
    return transform


def _sum_columns(transform: Transform, matrix: Matrix, squared: bool = False) -> Floats:
    """Return the float64 column sums of `matrix` after `transform`, or the sums of squares if `squared`."""

    def sum_block(block: slice) -> Floats:
        rows = _apply_steps(transform, matrix[block])
        return np.asarray(np.ones(len(rows), np.float32) @ (np.square(rows) if squared else rows))

    return np.asarray(np.sum(map_parallel(sum_block, _split_blocks(matrix)), axis=0, dtype=np.float64))


def _iterate_subspace(gram: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the Ritz values (`count`,) of `gram`, ascending, and their vectors, after a seeded subspace iteration."""
    basis = np.random.default_rng(0).normal(size=(len(gram), count))
    for _ in range(SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(gram @ basis)[0]
    variances, rotation = np.linalg.eigh(basis.T @ gram @ basis)
    return variances, basis @ rotation


def compute_principal_axes(rows: Floats, count: int | None = None) -> tuple[Floats, Floats]:
    """Return the singular values (d,) of `rows` (n, d), descending, and the right singular vectors as columns (d, d).

    `rows` is not centred. Each vector's entry of largest magnitude is positive, so that the signs do not depend on
    the LAPACK build. If only the first `count` are needed, and d is over both four times that and
    `MAX_FULL_DECOMPOSITION_DIMENSIONS`, the result has only those.
    The leading ones are then accurate, and the later singular values are too low.
    """
    grams = map_parallel(lambda block: rows[block].T @ rows[block], split_range(len(rows), 2048))
    gram = sum(grams, np.zeros(grams[0].shape))
    if count and len(gram) > max(4 * count, MAX_FULL_DECOMPOSITION_DIMENSIONS):
        variances, axes = _iterate_subspace(gram, count)
    else:
        variances, axes = np.linalg.eigh(gram)
    axes = axes[:, ::-1]
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    return np.sqrt(variances[::-1].clip(0)), axes * signs


def fit_flattening(matrix: Floats, directions: int, rounds: int = 2) -> Transform:
    """Return a transform that caps the variance of the leading principal directions of `matrix`.

    Those few directions can hold much of the variance, and they differ between training algorithms. The transform
    scales rows to unit length. Each round then centres them, reduces the largest singular values to the next one,
    and scales to unit length again.

    Args:
        matrix: The raw rows, shape (n, d).
        directions: The number of directions to shrink. It is limited to an eighth of the numerical rank.
        rounds: The number of rounds. Scaling to unit length changes the spectrum, so one round is not exact.
    """
    transform, rows = UNIT, apply_transform(UNIT, matrix)
    for _ in range(rounds):
        mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
        singular_values, axes = compute_principal_axes(rows - mean, max(8 * directions, MIN_SUBSPACE_SIZE))
        rank = int(np.count_nonzero(singular_values > 1e-3 * singular_values[0]))
        axis_count = min(directions, rank // 8)
        shrinkage = np.sqrt(1 - singular_values[axis_count] / singular_values[:axis_count])
        steps = (Step("subtract", mean), Step("shrink", axes[:, :axis_count] * shrinkage), *UNIT)
        transform, rows = transform + steps, apply_transform(steps, rows)
    return transform
