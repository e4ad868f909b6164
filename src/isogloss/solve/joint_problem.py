"""The problem of aligning two or more spaces, with the known pairs between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from isogloss.compute import Backend
from isogloss.core.arrays import Indices
from isogloss.core.pairs import NO_PAIRS, Pairs
from isogloss.core.vectors import Vectors
from isogloss.normalize import Transform
from isogloss.solve.problem import Problem, Solution
from isogloss.solve.row_index import RowIndex, to_local_pairs, to_parent_pairs
from isogloss.space import Space

type Names = tuple[str, str]
type Transforms = dict[str, Transform]


@dataclass(frozen=True, eq=False)
class JointProblem:
    """Named spaces to align.

    Input rows are numbered as in `vectors`. A method receives only the rows that `row_indices` selects, and numbers
    them in that order: these are the local rows.

    Attributes:
        backend: The backend that stores the rows and computes on them.
        vectors: The input vectors of each space, by name.
        row_indices: The input rows of each space that methods receive.
        known_pairs: Pairs of input rows, keyed by two names in the order of `vectors`.
        initial_transforms: Each space's transform in the alignment to start from, or None.
    """

    backend: Backend
    vectors: Mapping[str, Vectors]
    row_indices: Mapping[str, RowIndex]
    known_pairs: Mapping[Names, Pairs]
    initial_transforms: Mapping[str, Transform] | None = None
    _pair_problems: dict[Names, Problem] = field(default_factory=dict, init=False)

    @cached_property
    def spaces(self) -> dict[str, Space]:
        """The untransformed local rows of each space."""
        return {
            name: Space(self.vectors[name].select(index.parent_rows), self.backend)
            for name, index in self.row_indices.items()
        }

    def sort_names(self, a: str, b: str) -> Names:
        """Return the names `a` and `b` in the order of `vectors`."""
        first, second = (name for name in self.vectors if name in {a, b})
        return first, second

    def map_space(self, name: str, transforms: Mapping[str, Transform]) -> Space:
        """Return the local rows of the space `name` under `transforms[name]`."""
        return self.spaces[name].append_steps(transforms[name])

    def get_pair_problem(self, a: str, b: str) -> Problem:
        """Return the cached problem, on local rows, with the space `a` as source and `b` as target."""
        if (a, b) not in self._pair_problems:
            known, initial = self.known_pairs, self.initial_transforms
            pairs = known[b, a].reversed() if (b, a) in known else known.get((a, b), NO_PAIRS)
            dictionary = self.to_local_pairs((a, b), pairs) or None
            start = Solution(self.map_space(a, initial), self.map_space(b, initial), NO_PAIRS) if initial else None
            self._pair_problems[a, b] = Problem(self.spaces[a], self.spaces[b], dictionary, start)
        return self._pair_problems[a, b]

    def to_local_pairs(self, names: Names, pairs: Pairs) -> Pairs:
        """Renumber `pairs` between the spaces `names` from input rows to local rows, omitting unselected rows."""
        return to_local_pairs(pairs, *(self.row_indices[name] for name in names))

    def to_local_solution(self, names: Names, solution: Solution) -> Solution:
        """Return `solution`, which is on the input rows of the spaces `names`, on their local rows."""
        source, target = (self.spaces[name] for name in names)
        return _replace_rows(solution, source, target, self.to_local_pairs(names, solution.pairs))

    def to_input_solution(self, names: Names, solution: Solution) -> Solution:
        """Return `solution`, which is on the local rows of the spaces `names`, on their input rows."""
        source, target = (Space(self.vectors[name], self.backend) for name in names)
        pairs = to_parent_pairs(solution.pairs, *(self.row_indices[name] for name in names))
        return _replace_rows(solution, source, target, pairs)

    def drop_rows(self, input_rows: Mapping[str, Indices]) -> JointProblem:
        """Return this problem with `input_rows[name]` removed from the local rows of every space."""
        row_indices = {name: index.drop_rows(input_rows[name]) for name, index in self.row_indices.items()}
        return replace(self, row_indices=row_indices)


def _replace_rows(solution: Solution, source: Space, target: Space, pairs: Pairs) -> Solution:
    """Return the transforms of `solution` applied to the raw spaces `source` and `target`, with `pairs`."""
    source, target = source.append_steps(solution.source.transform), target.append_steps(solution.target.transform)
    return replace(solution, source=source, target=target, pairs=pairs)
