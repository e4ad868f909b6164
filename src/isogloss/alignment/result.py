"""`Alignment`, the public facade over the other modules of this package, and `load_alignment`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from isogloss.alignment.file_apply import apply_to_file
from isogloss.alignment.index_builder import load_oov_vectors
from isogloss.alignment.mapping import compute_affine_map, map_documents, map_queries, map_rows
from isogloss.alignment.model import AlignmentModel
from isogloss.alignment.records import FittedSpace, Migration, PairwiseResult, Provenance
from isogloss.alignment.resources import LazyResources
from isogloss.alignment.search import DEFAULT_RESCORE_DEPTH, DocumentEmbedder, rescore_hits, search_rows
from isogloss.alignment.serialization import read_alignment, write_alignment
from isogloss.alignment.space_lookup import infer_vectors_space
from isogloss.alignment.summary import render_html_table, select_example_pairs
from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError, check_count
from isogloss.core.progress import ProgressCallback, Record, ignore_progress
from isogloss.core.vector_source import VectorSource
from isogloss.core.vectors import Vectors
from isogloss.evaluation.predictions import score_predictions, write_predictions
from isogloss.evaluation.scores import Scores
from isogloss.evaluation.verdict import Verdict
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.vectors.conversion import as_vectors
from isogloss.formats.vectors.reader import make_vector_source
from isogloss.formats.wordlists.dictionary_reader import DictionaryLike, as_dictionary
from isogloss.retrieval.index import Hits, Index
from isogloss.retrieval.rules import Retrieval, Rule
from isogloss.translation.glossary import WORD_BY_WORD, ApprovedPairs, Entry, build_approved_lexicon, build_glossary
from isogloss.translation.spot_check import is_review_sheet
from isogloss.translation.translator import DEFAULT_LEXICON_SIZE, Selection, Translation, Translator


class Alignment:
    """Two or more vector spaces, each with a map into one shared space.

    The parameters `source` and `target` of any method are space names. They default to the first and the second space.

    Attributes:
        spaces: The fitted spaces by name, in input order.
        links: For each space except the pivot, the result of aligning it to its partner.
        provenance: The method, settings, seed and iteration history.
        pivot: The name of the space that the others were aligned to.
        kept: The name of the space whose vectors are left unchanged, or None.
        dimensions: The dimension count of the shared space.
    """

    def __init__(
        self,
        spaces: Iterable[FittedSpace],
        links: Iterable[PairwiseResult],
        provenance: Provenance,
        vectors: Mapping[str, Vectors] | None = None,
        device: str = "cpu",
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._model = model = AlignmentModel(spaces, links, provenance)
        self._resources = LazyResources(model, dict(vectors or {}), device, progress)
        self.spaces, self.links, self.provenance = model.spaces, model.links, model.provenance
        self.pivot, self.kept, self.dimensions = model.pivot, model.kept, model.dimensions

    def __reduce__(self) -> tuple[Any, ...]:
        spaces, links = list(self.spaces.values()), list(self.links.values())
        return Alignment, (spaces, links, self.provenance, self._resources.vectors, self.device)

    @property
    def device(self) -> str:
        """The device on which searches run."""
        return self._resources.device

    @device.setter
    def device(self, device: str) -> None:
        self._resources.device = device

    @property
    def progress(self) -> ProgressCallback:
        """The callback for reading files and other long steps."""
        return self._resources.progress

    @progress.setter
    def progress(self, progress: ProgressCallback) -> None:
        self._resources.progress = progress

    @property
    def names(self) -> list[str]:
        """The names of the spaces, in input order."""
        return list(self.spaces)

    @property
    def history(self) -> list[Record]:
        """One record for each iteration of the fit."""
        return self.provenance.history

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting of the method, defaults included."""
        return self.provenance.settings

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The verdict on each space except the pivot, by name."""
        return {name: link.verdict for name, link in self.links.items()}

    @property
    def verdict(self) -> Verdict:
        """The worst of `verdicts`."""
        return min(self.verdicts.values(), key=lambda verdict: (verdict.ok, verdict.score))

    @property
    def migration(self) -> Migration | None:
        """The figures for a change of encoder, or None unless `migrate` made this alignment."""
        return next((link.migration for link in self.links.values() if link.migration), None)

    @property
    def inputs(self) -> list[Path]:
        """The files that the spaces were read from."""
        return self._model.list_input_files()

    def space(self, name: str) -> FittedSpace:
        """Return the fitted space called `name`, or raise `InputError`."""
        return self._model.get_space(name)

    def vectors(self, name: str) -> Vectors:
        """Return the raw vectors of the space `name`. They are read on first use and then stay in memory."""
        return self._resources.get_vectors(name)

    def identify(self, vectors: Vectors, by_name: bool = False) -> str:
        """Return the name of the space that `vectors` belong to, or raise `InputError` if that is ambiguous.

        The evidence, strongest first, is their content, their file, their name if `by_name`, and their dimension count.
        """
        return infer_vectors_space(self.spaces.values(), vectors, by_name).name

    def extended(
        self,
        spaces: Sequence[FittedSpace],
        links: Sequence[PairwiseResult],
        history: list[Record],
        vectors: Mapping[str, Vectors],
    ) -> Alignment:
        """Return a new alignment with `spaces`, their `links`, their fit's `history` and their `vectors` appended."""
        spaces, links = [*self.spaces.values(), *spaces], [*self.links.values(), *links]
        provenance = replace(self.provenance, history=self.history + history)
        return Alignment(spaces, links, provenance, {**self._resources.vectors, **vectors}, self.device, self.progress)

    def direction(self, source: str | None = None, target: str | None = None) -> tuple[str, str]:
        """Return the names `(source, target)`, with each None replaced by the first space that is not the other."""
        return self._model.resolve_direction(source, target)

    def trusts(self, *names: str) -> bool:
        """Return True if no space in `names` has a failed verdict, and log one warning per failed space."""
        return self._model.check_verdicts(*names)

    def map(self, rows: ArrayLike | Vectors, name: str | None = None) -> Floats:
        """Return `rows` in the shared space, with shape (..., `self.dimensions`).

        Args:
            rows: Raw vectors of one space, along the last axis. They need not have been aligned.
            name: That space. It is optional for the aligned `Vectors`, or if only one space has their dimension count.
        """
        return map_rows(self._model, rows, name)

    def map_queries(self, new_rows: ArrayLike, old_rows: ArrayLike | None = None) -> Floats:
        """Return query vectors for the index of a migration, with shape (..., `self.dimensions`).

        Args:
            new_rows: Raw queries under the new encoder, along the last axis.
            old_rows: The same queries under the old encoder. If they are given, the result is the fused query.
        """
        return map_queries(self._model, new_rows, "new", old_rows)

    def map_documents(self, new_rows: ArrayLike) -> Floats:
        """Return the vectors to add to the index of a migration, for the documents `new_rows` under the new encoder.

        They are calibrated to compete equally with the existing rows. Documents mapped by `map` outrank those.
        """
        return map_documents(self._model, new_rows)

    def affine(self, name: str | None = None) -> tuple[Floats, Floats]:
        """Return `(weight, bias)` such that `rows @ weight + bias` maps the space `name` into the kept space."""
        return compute_affine_map(self._model, name)

    def search(
        self,
        rows: ArrayLike,
        k: int = 10,
        *,
        source: str | None = None,
        target: str | None = None,
        retrieval: Rule | Retrieval | None = None,
        old_rows: ArrayLike | None = None,
        rescore: DocumentEmbedder | None = None,
        depth: int | None = None,
    ) -> Hits:
        """Return the `k` best target rows for each of `rows`, as arrays of shape (..., k).

        Args:
            rows: Raw source vectors along the last axis, such as queries or the averages of phrases.
            k: The number of hits per row.
            source: The space of `rows`. After `migrate`, the default is "new".
            target: The space to search. After `migrate`, the default is "old".
            retrieval: The default is "csls" for words, and "nn", whose scores are cosines, for other keys and
                after `migrate`. "ranked" uses no spelling here, because raw vectors have no words.
            old_rows: After `migrate`, the same queries under the old encoder, to search with the fused queries.
            rescore: A function from a list of target keys to their documents' vectors under the encoder of `rows`.
                It is called once, and the hits are ranked by those vectors' cosines with `rows`.
            depth: The number of candidates per query to rescore, at least `k`. The default is what `migrate` chose.
        """
        if rescore is None:
            if depth is not None:
                raise InputError(f"depth requires rescore, got depth={depth!r} alone.")
            return search_rows(self._resources, rows, k, source, target, retrieval, old_rows)
        k, default_depth = check_count("k", k, 1), self.migration and self.migration.rescore_depth
        depth = max(k, default_depth or DEFAULT_RESCORE_DEPTH) if depth is None else check_count("depth", depth, k)
        hits = search_rows(self._resources, rows, depth, source, target, retrieval, old_rows)
        return rescore_hits(hits, rows, rescore, k)

    def apply(
        self,
        vectors: PathLike,
        output: PathLike,
        name: str | None = None,
        *,
        words: PathLike | None = None,
        key: str | None = None,
        column: str | None = None,
        jobs: int = 1,
        scheduler: str | None = None,
        unit_length: bool = False,
    ) -> str:
        """Map every row of the file `vectors` to the file `output`, in constant memory, and return their space's name.

        From table to table, the other columns are copied unchanged. A directory of Parquet parts gives a directory
        of parts, unless `output` has a file extension. That job can be resumed after an interruption.

        Args:
            vectors: The input path.
            output: The output path.
            name: The space of the rows. It is optional for the aligned file or a copy of it, or if only one space
                has their dimension count.
            words: The word list of a bare matrix.
            key: The key column of a table.
            column: The vector column of a table.
            jobs: The number of processes that map Parquet parts.
            scheduler: The address of a Dask scheduler whose workers map Parquet parts.
            unit_length: Scale each mapped row to length 1, for a store that ranks by inner product or distance.
        """
        source = make_vector_source(vectors, words=words, key=key, column=column)
        parallelism, spaces = (check_count("jobs", jobs, 1), scheduler), self._model.select_spaces(name)
        callbacks = self.trusts, self.progress
        return apply_to_file(spaces, source, Path(output), self.inputs, parallelism, *callbacks, unit_length)

    def index(self, name: str, *, cache: bool = False) -> Index:
        """Return the search index of the space `name`. If `cache`, it is stored on disk for later processes."""
        return self._resources.get_index(name, cache)

    def translator(self, source: str | None = None, target: str | None = None, *, cache: bool = False) -> Translator:
        """Return the translator from `source` to `target`. If `cache`, its arrays are stored in the disk cache."""
        return self._resources.get_translator(source, target, cache)

    def translate(
        self,
        word: str,
        k: int = 5,
        *,
        source: str | None = None,
        target: str | None = None,
        retrieval: Rule | Retrieval | None = None,
        encoder: PathLike | None = None,
    ) -> list[Translation]:
        """Return the `k` best translations of `word`, or raise `InputError` if it has no vector.

        `retrieval` and `encoder` are as for `glossary`, which also translates phrases and many terms at once.
        """
        entries = self.glossary([word], k, source=source, target=target, retrieval=retrieval, encoder=encoder)
        if entries[0].confidence is None or entries[0].note == WORD_BY_WORD:
            raise InputError(self.translator(source, target).format_oov_message(word))
        return [Translation(word, entry.target, entry.confidence or 0, entry.similarity or 0) for entry in entries]

    def glossary(
        self,
        terms: Iterable[str],
        k: int = 1,
        *,
        approved: DictionaryLike | None = None,
        source: str | None = None,
        target: str | None = None,
        retrieval: Rule | Retrieval | None = None,
        encoder: PathLike | None = None,
    ) -> list[Entry]:
        """Return at least one entry for each of `terms`, in input order and with the input's spelling.

        Args:
            terms: Words and phrases. They are looked up in the whole vector file, not only among the aligned words.
            k: The maximum number of translations per term.
            approved: Pairs that are returned unchanged, instead of computed translations.
            retrieval: The default is "ranked" for the words of an `auto` alignment, and otherwise "csls".
            encoder: The name or directory of a multilingual sentence-transformers model that "ranked" also uses.
        """
        translator = self.translator(source, target)
        rule = Retrieval.of(retrieval, encoder, translator.default_rule)
        load_oov = partial(load_oov_vectors, self.spaces[translator.source.name])
        return build_glossary(terms, k, rule, _load_approved_pairs(translator, approved), load_oov)

    def evaluate(
        self,
        dictionary: DictionaryLike,
        *,
        source: str | None = None,
        target: str | None = None,
        retrieval: Rule | Retrieval | None = None,
        encoder: PathLike | None = None,
        predictions: PathLike | None = None,
    ) -> Scores:
        """Return the translation accuracy on the gold `dictionary`, with every target word as a candidate.

        `retrieval` defaults to "csls", as in the literature. `encoder` is as for `glossary`. `predictions` is a table
        file to write, with the columns source, prediction, gold and rank, and one row for each source word.
        """
        gold, rule = as_dictionary(dictionary), Retrieval.of(retrieval, encoder)
        if is_review_sheet(gold):  # its pairs are this alignment's own answers, so they would all count as correct
            raise InputError(f"{gold.name} is a review sheet, not a dictionary. Score it with `isogloss evaluate`.")
        results = self.translator(source, target).predict_gold(gold, rule)
        if predictions is not None:
            write_predictions(results, Path(predictions))
        return score_predictions(results)

    def lexicon(
        self,
        words: int | None = DEFAULT_LEXICON_SIZE,
        selection: Selection = "best",
        *,
        source: str | None = None,
        target: str | None = None,
        approved: DictionaryLike | None = None,
        retrieval: Rule | Retrieval | None = None,
        encoder: PathLike | None = None,
    ) -> list[Translation]:
        """Return the best translation of each of the most frequent source words.

        Args:
            words: The number of source words. None or 0 means all.
            selection: "mutual" keeps only mutual best matches. "one-to-one" uses each target word at most once.
            approved: As for `glossary`, like `retrieval` and `encoder`.
        """
        translator = self.translator(source, target)
        rule = Retrieval.of(retrieval, encoder, translator.default_rule)
        return build_approved_lexicon(_load_approved_pairs(translator, approved), words, selection, rule, self.progress)

    def examples(self, name: str, count: int = 6) -> list[tuple[str, str]]:
        """Return up to `count` frequent word pairs from the matching of the space `name`, preferring unequal words."""
        return select_example_pairs(self._resources, name, count)

    def save(self, path: PathLike) -> None:
        """Write the alignment to `path`. The file refers to the vector files by relative paths."""
        write_alignment(Path(path), self._model)

    def __repr__(self) -> str:
        return f"<Alignment of {', '.join(self.names)} by {self.provenance.method}: {self.verdict.summary}>"

    def _repr_html_(self) -> str:
        """Return the summary table that a notebook displays, as HTML."""
        return render_html_table(self._model)


def _load_approved_pairs(translator: Translator, dictionary: DictionaryLike | None) -> ApprovedPairs:
    """Return the pairs of `dictionary`, which may be a path or None, in the direction of `translator`."""
    return ApprovedPairs(translator, None if dictionary is None else as_dictionary(dictionary))


def load_alignment(
    path: PathLike,
    vectors: Mapping[str, object] | None = None,
    *,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> Alignment:
    """Return the alignment that is saved at `path`. Its vector files are read only when a method needs them.

    Args:
        path: The alignment file.
        vectors: By space name, the new path of a vector file that has moved, or the vectors themselves.
        device: The device on which searches run.
        progress: The callback for reading files and other long steps.
    """
    model = read_alignment(Path(path))
    spaces, in_memory = dict(model.spaces), {}
    for name, path_or_vectors in (vectors or {}).items():
        space = model.get_space(name)
        if isinstance(path_or_vectors, str | os.PathLike):
            new_path = Path(path_or_vectors).absolute()
            origin = replace(space.origin, path=new_path) if space.origin else VectorSource(new_path, space.words)
            spaces[name] = replace(space, origin=origin)
        else:
            in_memory[name] = space.verify_vectors(as_vectors(path_or_vectors, name))
    return Alignment(spaces.values(), model.links.values(), model.provenance, in_memory, device, progress)
