"""`AlignmentTransformer`, which applies a scikit-learn model that was trained on one space to another."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from isogloss.alignment.result import Alignment
from isogloss.compute import get_backend
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError, import_optional
from isogloss.core.vectors import as_numbers
from isogloss.normalize import UNIT, Transform, apply_transform, compute_output_dimensions
from isogloss.solve.affine import fit_calibrated_affine, fit_robust_regression, match_top_rows
from isogloss.space import Space

if not TYPE_CHECKING:
    import_optional("sklearn", extra="sklearn")

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, validate_data


class AlignmentTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Predicts the raw rows of the space `target` from rows of the space `source`, or from averages of them.

    A model that was trained on `target` then works on `source`. The map is a cross-validated ridge regression on the
    alignment's matching, scaled so that its predictions have the variance of real rows. It needs no `fit`.
    A pickle holds the maps from every space into `target`, but not the alignment.

    Args:
        alignment: Its vectors must be in memory or in their files.
        source: The space of the rows to transform.
        target: The space to predict. The default is the kept one, or else the first.
    """

    def __init__(self, alignment: Alignment | None, source: str, target: str | None = None) -> None:
        self.alignment = alignment
        self.source = source
        self.target = target

    def fit(self, X: ArrayLike | None = None, y: object = None) -> Self:
        """Compute the map and return `self`. `X` is only validated, and its column names are recorded."""
        self._select_map()
        if X is not None:
            _validate_rows(X, min_row_count=1)
            dimension_count = self.n_features_in_
            validate_data(self, X, skip_check_array=True)
            self.n_features_in_: int = dimension_count
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Return the predictions for `X` (rows, source dimensions), as float32 of shape (rows, target dimensions)."""
        steps = self._select_map()
        try:
            validate_data(self, X, skip_check_array=True, reset=False, ensure_2d=False)  # compares column names only
        except ValueError as error:
            raise InputError(str(error)) from error
        if (rows := _validate_rows(X, min_row_count=0)).shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                f"features as input, which is the dimension count of source={self.source!r}."
            )
        return np.array(apply_transform(steps, rows))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Any:
        """Return an array with one name for each dimension of `target`. `input_features` is only validated."""
        self._select_map()
        return super().get_feature_names_out(input_features)

    def _select_map(self) -> Transform:
        """Return the map for the current parameters, and update the fitted attributes if those have changed."""
        previous, steps = getattr(self, "_made", (None, ()))  # released pickles store the map under this name
        if previous != (parameters := (self.alignment, self.source, self.target)):
            self.n_features_in_, steps = self._get_map(self.source)
            if self.alignment is not None and steps:
                self.alignment.trusts(self.source, self.target or self.alignment.pivot)
            self._n_features_out = compute_output_dimensions(steps, self.n_features_in_)
            self._made = parameters, steps
            self.__dict__.pop("feature_names_in_", None)
        return steps

    def _get_map(self, source: str) -> tuple[int, Transform]:
        """Return the dimension count of the space `source` and its map into `target`, which is fitted only once."""
        maps: dict[object, tuple[int, Transform]] = self.__dict__.setdefault("_maps", {})
        if (key := (self.alignment, source, self.target)) not in maps:
            if self.alignment is None:
                raise InputError(
                    f"This unpickled transformer has no map from source={source!r} to target={self.target!r}. "
                    "Pass the alignment to set_params."
                )
            steps = _fit_prediction_map(self.alignment, source, self.target or self.alignment.pivot)
            maps[key] = self.alignment.space(source).dimensions, steps
        return maps[key]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit, tags.transformer_tags.preserves_dtype = False, ["float32"]
        return tags

    def __copy__(self) -> Self:
        duplicate = type(self)(self.alignment, self.source, self.target)
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: object) -> Self:
        """Return a copy that shares the alignment and the maps, which are immutable."""
        return self.__copy__()

    def __sklearn_clone__(self) -> Self:
        """Return a copy without the column names from `fit`. It keeps the maps, which do not depend on `X`."""
        duplicate = self.__copy__()
        duplicate.__dict__.pop("feature_names_in_", None)
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        steps = self._select_map()
        state: dict[str, Any] = {**super().__getstate__(), "alignment": None}
        state["_made"] = (None, self.source, self.target), steps
        if self.alignment is not None:
            # `Pipeline(memory=)` replaces a transformer by its unpickled copy, whose source may then be changed.
            state["_maps"] = {}
            for source in self.alignment.names:
                with suppress(InputError):  # the vector file of a space that is not in use may be missing
                    state["_maps"][None, source, self.target] = self._get_map(source)
        return state


def _validate_rows(rows: ArrayLike, min_row_count: int) -> Floats:
    """Return `rows` as a finite float32 matrix with at least `min_row_count` rows, or raise `InputError`."""
    try:
        rows = as_numbers(rows, "X") if hasattr(rows, "detach") else rows  # a torch tensor may be on another device
        return np.asarray(check_array(rows, dtype=np.float32, ensure_min_samples=min_row_count, input_name="X"))
    except ValueError as error:
        raise InputError(str(error)) from error


def _fit_prediction_map(alignment: Alignment, source: str, target: str) -> Transform:
    """Return the affine map between the raw rows of two spaces, fitted on their saved matching or on a new one.

    It is `fit_calibrated_affine` from `source` to `target` without outliers, or the identity if they are one space.
    """
    if alignment.space(source) is alignment.space(target):
        return ()
    x, y = (Space(alignment.vectors(name), get_backend(alignment.device)) for name in (source, target))
    for link in alignment.links.values():
        if {link.partner, link.name} == {source, target} and len(link.matching):
            pairs = link.matching if link.partner == source else link.matching.reversed()
            break
    else:
        shared = [side.append_steps(alignment.spaces[side.vectors.name].transform + UNIT) for side in (x, y)]
        pairs = match_top_rows(shared[0], shared[1])
    return fit_robust_regression(x, y, pairs, fit_calibrated_affine)
