"""The vectors, indexes and translators of an alignment, which are loaded on first use."""

import threading
from dataclasses import dataclass, field
from functools import partial

from isogloss.alignment.index_builder import build_index, compute_space_digest
from isogloss.alignment.model import AlignmentModel
from isogloss.cache import get_or_compute, make_key
from isogloss.compute import get_backend
from isogloss.core.keys import has_word_keys
from isogloss.core.progress import ProgressCallback
from isogloss.core.vectors import Vectors
from isogloss.retrieval.index import Index
from isogloss.translation.translator import Translator


@dataclass(eq=False)
class LazyResources:
    """A thread-safe in-memory cache of the objects that are derived from the vectors of `model`.

    Attributes:
        vectors: The raw vectors that are in memory, by space name.
        device: The device that stores the indexes.
        progress: The callback for reading files.
    """

    model: AlignmentModel
    vectors: dict[str, Vectors]
    device: str
    progress: ProgressCallback
    _indexes: dict[str, Index] = field(default_factory=dict)
    _translators: dict[tuple[str, str], Translator] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def get_vectors(self, name: str) -> Vectors:
        """Return the raw vectors of the space `name`, reading its file on first use."""
        with self._lock:
            if name not in self.vectors:
                self.vectors[name] = self.model.get_space(name).read_vectors(self.progress)
            return self.vectors[name]

    def get_index(self, name: str, write_cache: bool = False) -> Index:
        """Return the index of the space `name`. If `write_cache`, a new index is also stored in the disk cache."""
        with self._lock:
            if name not in self._indexes:
                space, backend = self.model.get_space(name), get_backend(self.device)
                self._indexes[name] = build_index(space, self.vectors.get(name), backend, self.progress, write_cache)
            return self._indexes[name]

    def get_translator(self, source: str | None, target: str | None, write_cache: bool = False) -> Translator:
        """Return the translator from `source` to `target`. If `write_cache`, its arrays go to the disk cache."""
        names = self.model.resolve_direction(source, target)
        with self._lock:
            if names not in self._translators:
                self._translators[names] = self._build_translator(names, write_cache)
            return self._translators[names]

    def _build_translator(self, names: tuple[str, str], write_cache: bool) -> Translator:
        """Build the translator for `names`, which is (source, target), with the defaults that the model implies."""
        model, links = self.model, self.model.links.values()
        source, target = (self.get_index(name, write_cache) for name in names)
        provenances = [model.provenance, *(link.added for link in links if link.added and link.name in names)]
        supports_reranker = all(provenance.supports_reranker for provenance in provenances)
        # A correction is fitted in one direction only: from the earlier input space to the later one.
        is_forward = names == tuple(name for name in model.spaces if name in names)
        correction = next((link.tuning for link in links if is_forward and {link.partner, link.name} == {*names}), None)
        cache_key = make_key(*(compute_space_digest(model.spaces[name]) for name in names))
        return Translator(
            get_backend(self.device),
            source,
            target,
            is_trusted=model.check_verdicts(*names),
            get_or_compute=partial(get_or_compute, cache_key, write_cache),
            default_rule="ranked"
            if supports_reranker and has_word_keys(source.vocabulary, target.vocabulary)
            else "csls",
            uses_spelling=all(provenance.uses_spelling for provenance in provenances),
            correction=correction or {},
        )
