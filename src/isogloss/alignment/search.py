"""Searching one space of an alignment with raw vectors of another."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from isogloss.alignment.mapping import map_queries
from isogloss.alignment.resources import LazyResources
from isogloss.compute import get_backend
from isogloss.core.arrays import Floats, normalize_rows
from isogloss.core.errors import InputError, check_count
from isogloss.core.keys import Words
from isogloss.core.vectors import as_numbers, find_invalid_row
from isogloss.normalize import UNIT, apply_transform
from isogloss.retrieval.index import Hits
from isogloss.retrieval.rules import Retrieval, Rule

type DocumentEmbedder = Callable[[list[str]], ArrayLike]

DEFAULT_RESCORE_DEPTH = 50  # for an alignment that has not measured one; set by hand


def search_rows(
    resources: LazyResources,
    rows: ArrayLike,
    k: int,
    source: str | None,
    target: str | None,
    retrieval: Rule | Retrieval | None,
    old_rows: ArrayLike | None = None,
) -> Hits:
    """Return the `k` best rows of `target` for each of `rows`. `Alignment.search` describes the parameters."""
    model, backend = resources.model, get_backend(resources.device)
    query_space = next((name for name, space in model.spaces.items() if space.query_transform is not None), None)
    source, target = model.resolve_direction(query_space if source is None and target is None else source, target)
    mapped, index = map_queries(model, rows, source, old_rows), resources.get_index(target)
    queries = mapped.reshape(-1, model.dimensions)
    if not (is_nonzero := queries.any(axis=1)).all():
        raise InputError(f"rows must be nonzero to have a cosine, but row {np.argmin(is_nonzero) + 1:,} is all zeros.")
    # A query transform is fitted for cosine search, so it gets no hubness correction by default.
    rule = Retrieval.of(retrieval or ("csls" if isinstance(index.vocabulary, Words) and query_space is None else "nn"))
    if rule.rule == "nn":  # needs no source vectors, whose file may be large or missing
        ranker = rule.ranker(backend, None, index.rows)
    else:
        ranker = resources.get_translator(source, target).get_ranker(rule)
    hits = index.make_hits(ranker.top_k(backend.to_device(apply_transform(UNIT, queries)), check_count("k", k, 1)))
    shape = (*mapped.shape[:-1], hits.keys.shape[1])
    return Hits(hits.keys.reshape(shape), hits.rows.reshape(shape), hits.scores.reshape(shape))


def rescore_hits(hits: Hits, rows: ArrayLike, embed_documents: DocumentEmbedder, k: int) -> Hits:
    """Return the `k` best of `hits` by cosine with the queries `rows`, under the encoder of those queries.

    Args:
        hits: The candidates, of shape (..., depth).
        rows: The raw queries, of shape (..., dimensions).
        embed_documents: Called once with the distinct keys of `hits`. It returns their (keys, dimensions) vectors.
        k: The number of hits to keep for each query.
    """
    queries = np.asarray(as_numbers(rows, "rows"), np.float32)
    if not hits.rows.size:
        return Hits._make(array[..., :k] for array in hits)
    _, first, inverse = np.unique(hits.rows, return_index=True, return_inverse=True)
    documents: Floats = as_numbers(embed_documents(hits.keys.ravel()[first].tolist()), "rescore")
    if documents.shape != (shape := (len(first), queries.shape[-1])) or find_invalid_row(documents) is not None:
        raise InputError(
            f"rescore must return finite vectors of shape {shape}, one per key, got shape {documents.shape}."
        )
    documents, queries = normalize_rows(documents), normalize_rows(queries.reshape(-1, shape[1]))
    cosines = [
        documents[indices] @ query for indices, query in zip(inverse.reshape(len(queries), -1), queries, strict=True)
    ]
    scores = np.reshape(cosines, hits.rows.shape)
    order = np.argsort(-scores, axis=-1, kind="stable")[..., :k]
    return Hits._make(np.take_along_axis(array, order, axis=-1) for array in (hits.keys, hits.rows, scores))
