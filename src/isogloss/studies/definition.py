"""The schema of a study's TOML file. The built-in studies are such files too."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.formats.files.inputs import read_lines
from isogloss.methods.configuration import Configuration, resolve_method
from isogloss.retrieval.rules import RULES, Retrieval
from isogloss.studies.dataset import reverse_pair

BUILT_IN_DIRECTORY = Path(__file__).parent / "papers"


class Variant(Struct, frozen=True, forbid_unknown_fields=True):
    """A method with its settings and its retrieval rule.

    Attributes:
        name: The label in tables and figures.
        method: A method's name, or `package.module:Class` for a user's method.
        refine: A refinement's name. If given, the alignment is scored both before and after it.
        dictionary: Whether the method receives the training dictionary.
        seed_share: Use the training pairs of only this fraction of the method's `words`, sampled at random.
        retrieval: A rule's name, or a table of the fields of `Retrieval`. None means CSLS, with the method's
            setting `csls` as its neighbourhood size.
        settings: Overrides of the method's settings.
        grid: A list of values for each of some settings, or for `seed_share`. The first is a figure's x axis.
        published: The paper's mean P@1 by pair, in percent.
        published_refined: The same after the refinement.
    """

    name: str
    method: str
    refine: str | None = None
    dictionary: bool = False
    seed_share: Annotated[float, Meta(gt=0, le=1)] | None = None
    retrieval: str | dict[str, Any] | None = None
    settings: dict[str, Any] = {}
    grid: dict[str, Annotated[list[int | float], Meta(min_length=1)]] = {}
    published: dict[str, float] = {}
    published_refined: dict[str, float] = {}

    @property
    def configuration(self) -> Configuration:
        """The method with its settings. Raises `InputError` if they are invalid."""
        return resolve_method(self.method, self.refine, self.settings)

    @property
    def labels(self) -> list[str]:
        """The label of each measurement: `name`, and "name + refine" if there is a refinement."""
        return [self.name, *([f"{self.name} + {self.refine}"] if self.refine else [])]

    def parse_retrieval(self) -> Retrieval | None:
        """Return `retrieval` as a `Retrieval`, or None if it is None. Raise `InputError` if it is invalid."""
        if self.retrieval is None:
            return None
        fields: dict[str, Any] = {"rule": self.retrieval} if isinstance(self.retrieval, str) else self.retrieval
        if unknown_names := fields.keys() - (defaults := asdict(Retrieval())).keys():
            raise make_unknown_name_error("retrieval parameter", min(unknown_names), defaults)
        if fields.get("rule", "csls") not in RULES:
            raise make_unknown_name_error("retrieval rule", str(fields["rule"]), RULES)
        try:
            return msgspec.convert(fields, Retrieval)
        except msgspec.ValidationError as error:
            raise InputError(f"Invalid retrieval={self.retrieval!r} in the variant {self.name!r}: {error}") from error

    def expand_grid(self) -> list[Variant]:
        """Return a variant for each point of `grid`, whose own `grid` holds only that point."""
        variants = []
        for values in product(*self.grid.values()):
            point = dict(zip(self.grid, values, strict=True))
            name = " ".join([self.name, *(f"{key}={value}" for key, value in point.items())])
            grid, fraction = {key: [value] for key, value in point.items()}, point.pop("seed_share", self.seed_share)
            variants.append(replace(self, name=name, settings=self.settings | point, grid=grid, seed_share=fraction))
        return variants


class Study(Struct, frozen=True, forbid_unknown_fields=True):
    """Every variant on every pair, with the seeds 0 to `runs` - 1.

    Attributes:
        both_directions: Also run each pair from its target to its source.
        data: "vectors" reads a data set. "text" trains vectors on a text file.
        published_on: The name of the data set on which the published figures were measured.
    """

    pairs: Annotated[list[str], Meta(min_length=1)]
    variants: Annotated[list[Variant], Meta(min_length=1)]
    description: str = ""
    runs: Annotated[int, Meta(ge=1)] = 1
    both_directions: bool = False
    data: Literal["vectors", "text"] = "vectors"
    published_on: str | None = None

    def apply_overrides(
        self,
        pairs: Sequence[str],
        run_count: int | None,
        variant_names: Sequence[str],
        settings: Mapping[str, object],
        grid_stride: int = 1,
    ) -> Study:
        """Return the study to run, with a variant for each grid point and an entry of `pairs` for each direction.

        Args:
            pairs: Replaces the study's pairs, unless it is empty.
            run_count: Replaces `runs`, unless it is None.
            variant_names: The variants to keep. Empty means all.
            settings: Overrides for each variant whose method has the setting, and which neither sets nor varies it.
            grid_stride: Keep every `grid_stride`-th value of each grid axis.
        """
        by_name = {variant.name: variant for variant in self.variants}
        if unknown_names := set(variant_names) - by_name.keys():
            raise make_unknown_name_error("variant", min(unknown_names), by_name)
        selected = [by_name[name] for name in dict.fromkeys(variant_names or by_name)]
        setting_names = {key: None for variant in selected for key in variant.configuration.settings}
        if unknown_names := settings.keys() - setting_names.keys():
            raise make_unknown_name_error("setting", min(unknown_names), setting_names)
        variants = []
        for variant in selected:
            overrides = {key: value for key, value in settings.items() if key in variant.configuration.settings}
            grid = {key: values[::grid_stride] for key, values in variant.grid.items()}
            variants += replace(variant, settings=overrides | variant.settings, grid=grid).expand_grid()
        directions = list(pairs or self.pairs)
        if self.both_directions:
            directions = [direction for pair in directions for direction in (pair, reverse_pair(pair))]
        return replace(self, pairs=list(dict.fromkeys(directions)), runs=run_count or self.runs, variants=variants)


def list_built_in_studies() -> dict[str, Path]:
    """Return the TOML file of each built-in study by name."""
    return {path.stem: path for path in sorted(BUILT_IN_DIRECTORY.glob("*.toml"))}


def load_study(name: str) -> Study:
    """Return the built-in study `name`, or the study in the TOML file at that path."""
    built_in_paths = list_built_in_studies()
    if name not in built_in_paths and not name.endswith(".toml"):
        raise make_unknown_name_error("study", name, built_in_paths)
    path = built_in_paths.get(name, Path(name))
    if name not in built_in_paths and (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)  # the module of a user's method may be in the study's directory
    try:
        study = msgspec.toml.decode("\n".join(read_lines(path)), type=Study)
    except msgspec.MsgspecError as error:
        raise InputError(f"{path}: {error}") from error
    ((label, count),) = Counter(label for variant in study.variants for label in variant.labels).most_common(1)
    if count > 1:
        raise InputError(f"{path}: variant names must be unique, got {label!r} {count} times.")
    return study
