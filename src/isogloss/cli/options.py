"""Arguments that several commands share."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from isogloss.cli.terminal import show_progress
from isogloss.core.errors import InputError, make_unknown_name_error

if TYPE_CHECKING:
    from isogloss.alignment.result import Alignment

AlignmentFile = Annotated[Path, Argument(metavar="ALIGNMENT", help="A file written by `isogloss align`.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write.")]
From = Annotated[str | None, Option("--from", metavar="NAME", help="The source space. [default: the first]")]
To = Annotated[str | None, Option("--to", metavar="NAME", help="The target space. [default: the second]")]
VectorPathOverrides = Annotated[
    list[str] | None, Option("--vectors", metavar="NAME=PATH", help="Vectors that have moved.")
]
Device = Annotated[str, Option(metavar="NAME", help="cpu, cuda, cuda:N, mps or torch-cpu.")]
RetrievalRule = Annotated[
    str | None, Option("--retrieval", metavar="RULE", help="ranked, csls, nn, invnn or invsoftmax.")
]
Encoder = Annotated[
    str | None,
    Option(metavar="MODEL", help="Also ask a multilingual sentence-transformers model: a name or a directory."),
]
Neighbourhood = Annotated[int, Option(min=0, metavar="K", help="The neighbourhood of csls.")]
Beta = Annotated[float, Option(metavar="X", help="The inverse temperature of invsoftmax.")]
MaxWords = Annotated[
    int | None,
    Option(
        min=0, metavar="N", help="Read only this many words of each file; 0 for all. [default: 200000; all of a table]"
    ),
]
Keys = Annotated[list[str] | None, Option("--key", metavar="[NAME=]COLUMN", help="A table's key column, if ambiguous.")]
Columns = Annotated[
    list[str] | None, Option("--column", metavar="[NAME=]COLUMN", help="A table's vector column, if ambiguous.")
]
WordLists = Annotated[list[str] | None, Option("--words", metavar="NAME=FILE", help="A bare matrix's word list.")]
Frequencies = Annotated[
    list[str] | None, Option(metavar="NAME=FILE|LANG", help="Sort rows by a frequency list, or by a language's.")
]
FrequencyColumns = Annotated[
    str | None, Option(metavar="WORD,COUNT", help="A frequency list's columns, by name or position, if ambiguous.")
]
PairColumns = Annotated[
    str | None,
    Option(metavar="SOURCE,TARGET", help="The columns of the word pairs, by name or position, if ambiguous."),
]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="See `isogloss methods NAME`.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same alignment.")]
Jobs = Annotated[int, Option(min=1, metavar="N", help="Local processes at once.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Use this Dask cluster.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_assignments(arguments: list[str] | None, option: str, names: Collection[str] | None = None) -> dict[str, str]:
    """Return the KEY=VALUE `arguments` of the repeated `option` as a dict. Each key must be in `names`, if given."""
    parsed = {}
    for text in arguments or ():
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{option} takes {'KEY' if option == '--set' else 'NAME'}=VALUE, got {text!r}.")
        if names is not None and key not in names:
            raise make_unknown_name_error("space", key, names)
        parsed[key] = value
    return parsed


@contextmanager
def open_alignment(path: Path, moved_vectors: list[str] | None = None, device: str = "cpu") -> Iterator[Alignment]:
    """Yield the alignment at `path`, showing its progress. `moved_vectors` holds the NAME=PATH of `--vectors`."""
    from isogloss.alignment.result import load_alignment

    with show_progress() as progress:
        yield load_alignment(path, parse_assignments(moved_vectors, "--vectors"), device=device, progress=progress)
