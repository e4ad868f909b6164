"""The spaces of an alignment and the links between them. This module reads no vectors."""

import logging
from collections.abc import Iterable
from pathlib import Path

from isogloss.alignment.records import FittedSpace, PairwiseResult, Provenance
from isogloss.core.errors import make_unknown_name_error
from isogloss.normalize import compute_output_dimensions

log = logging.getLogger(__name__)


class AlignmentModel:
    """A tree of fitted spaces, which is all that an alignment file stores.

    Attributes:
        spaces: The fitted spaces by name, in input order.
        links: For each space except the pivot, the result of aligning it to its partner.
        provenance: The method, settings, seed and iteration history.
        pivot: The name of the root of the tree.
        kept: `pivot` if its transform is the identity, otherwise None.
        dimensions: The dimension count of the shared space.
    """

    def __init__(self, spaces: Iterable[FittedSpace], links: Iterable[PairwiseResult], provenance: Provenance) -> None:
        self.spaces = {space.name: space for space in spaces}
        links_by_name = {link.name: link for link in links}
        self.links = {name: links_by_name[name] for name in self.spaces if name in links_by_name}
        self.provenance = provenance
        root = next(space for name, space in self.spaces.items() if name not in self.links)
        self.pivot, self.kept = root.name, None if root.transform else root.name
        self.dimensions = compute_output_dimensions(root.transform, root.dimensions)
        self._warned_names: set[str] = set()

    def get_space(self, name: str) -> FittedSpace:
        """Return the space called `name`, or raise `InputError`."""
        if name not in self.spaces:
            raise make_unknown_name_error("space", name, self.spaces)
        return self.spaces[name]

    def select_spaces(self, name: str | None) -> list[FittedSpace]:
        """Return a list of the space called `name`, or of all spaces if `name` is None."""
        return list(self.spaces.values()) if name is None else [self.get_space(name)]

    def list_input_files(self) -> list[Path]:
        """Return the paths of the vector files, word lists and frequency lists that the spaces were read from."""
        return [path for space in self.spaces.values() if space.origin for path in space.origin.files]

    def resolve_direction(self, source: str | None, target: str | None) -> tuple[str, str]:
        """Return the names `(source, target)`, with each None replaced by the first space that is not the other."""
        source = self.get_space(source or next(name for name in self.spaces if name != target)).name
        return source, self.get_space(target or next(name for name in self.spaces if name != source)).name

    def check_verdicts(self, *names: str) -> bool:
        """Return True if no space in `names` has a failed verdict, and log one warning per failed space.

        With two spaces, the single verdict applies to both.
        """
        involved = names if len(self.spaces) > 2 else self.spaces
        failed = {name: link.verdict for name, link in self.links.items() if name in involved and not link.verdict.ok}
        for name in failed.keys() - self._warned_names:
            log.warning(f"Aligning {name!r} was judged a failure; results are likely wrong. {failed[name].evidence}")
        self._warned_names |= failed.keys()
        return not failed
