"""`migrate`: deciding how to search an existing index after a change of encoder, and fitting the maps for it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from isogloss.alignment.records import Provenance
from isogloss.alignment.result import Alignment
from isogloss.compute import get_backend
from isogloss.compute.threads import limit_blas_threads
from isogloss.core.errors import InputError, check_count, make_unknown_name_error
from isogloss.core.keys import RowNumbers, make_keys
from isogloss.core.pairs import Pairs
from isogloss.core.progress import ProgressCallback, ignore_progress
from isogloss.core.vectors import Vectors
from isogloss.formats.files.inputs import PathLike
from isogloss.migration.fitting import MIN_PAIR_COUNT, fit_migration, pair_rows
from isogloss.migration.old_index import OldIndex, has_unit_rows, load_space
from isogloss.migration.queries import (
    QrelsLike,
    QuerySet,
    load_qrels,
    load_query_vectors,
    select_queries,
)
from isogloss.migration.texts import IndexTexts, Prompts, TextEncoder, read_query_texts
from isogloss.reranking.encoder import Encoder

DEFAULT_SAMPLE_SIZE = 3000


def migrate(
    old: object,
    new: object = None,
    *,
    keep: str = "old",
    queries: Sequence[object] | None = None,
    qrels: QrelsLike | None = None,
    encoder: PathLike | None = None,
    old_encoder: PathLike | None = None,
    query_texts: PathLike | None = None,
    text_column: str | None = None,
    prompts: Prompts | None = None,
    old_prompts: Prompts | None = None,
    sample_size: int = DEFAULT_SAMPLE_SIZE,
    seed: int = 0,
    device: str = "cpu",
    progress: ProgressCallback = ignore_progress,
) -> Alignment:
    """Fit the maps between two encoders, and measure five ways to search. `Alignment.migration` has the result.

    Args:
        old: The index, as vectors or their file. A file with keys is streamed.
        new: A random sample of its rows under the new encoder, with the same keys; or all rows, if neither has keys.
            Omit it if `encoder` is given.
        keep: With "old", new queries are mapped to search the old index. With "new", the old rows are
            mapped, such that true new rows can replace them one by one.
        queries: A pair: the same real queries under the old encoder and under the new. They measure the strategies.
        qrels: Relevance labels for the queries: a file in BEIR's or TREC's format, or
            `{query id: {document id: grade}}`. The id of a row without a key is its number, from 0.
        encoder: The new sentence-transformers model, by name or directory. It embeds a sample of the texts in the
            table `old`, and the search results. Embeddings are cached on disk, so an interrupted call resumes.
        old_encoder: The model that produced the index, which is verified.
        query_texts: A table of query ids and texts, to embed with both models instead of passing `queries`.
        text_column: The column of texts in `old`, if that is ambiguous.
        prompts: The (query, document) prefixes for `encoder`. The default is those that the model declares.
        old_prompts: The same for `old_encoder`.
        sample_size: The number of rows that `encoder` embeds to fit the maps.
        seed: Seeds the sample, the folds and the imputation.
        device: The device for searches and encoders.
        progress: The callback for reading files and embedding texts.

    Returns:
        An alignment of the spaces "old" and "new".
    """
    if keep not in {"old", "new"}:
        raise make_unknown_name_error("space", keep, ["old", "new"])
    _check_sources(new, queries, qrels, encoder, old_encoder, query_texts, prompts, old_prompts)
    backend, sample_size = get_backend(device), check_count("sample_size", sample_size, MIN_PAIR_COUNT)
    rng, grades = np.random.default_rng(check_count("seed", seed)), None if qrels is None else load_qrels(qrels)
    new_model, old_model = (
        None if name is None else TextEncoder(Encoder(str(name), device), pair, progress)
        for name, pair in ((encoder, prompts), (old_encoder, old_prompts))
    )
    sample = None if new is None else load_space(new, "new", progress)
    index = OldIndex(old, sample is None or not isinstance(sample.vocabulary, RowNumbers), progress)
    texts, shuffled_rows = IndexTexts(index, text_column), rng.permutation(index.distinct_rows)
    old_length = texts.check_encoder(old_model, shuffled_rows) if old_model else 1
    query_set = None
    if queries is not None:
        ids, old_queries, new_queries = load_query_vectors(queries)
        positions, labels = select_queries(ids, grades, index, rng)
        query_set = QuerySet(old_queries[positions], new_queries[positions], labels)
    elif query_texts is not None and old_model and new_model:
        ids = list(text_by_id := read_query_texts(Path(query_texts)))
        positions, labels = select_queries(ids, grades, index, rng)
        selected = [text_by_id[ids[position]] for position in positions]
        query_set = QuerySet(old_length * old_model.embed_queries(selected), new_model.embed_queries(selected), labels)
    if sample is None:
        assert new_model is not None
        rows, vectors = texts.embed_rows(new_model, shuffled_rows, sample_size)
        if len(rows) < MIN_PAIR_COUNT:
            raise InputError(f"Only {len(rows)} sampled rows have a text, but {MIN_PAIR_COUNT} are required.")
        sample = Vectors(make_keys(index.read_rows(rows)[0], "ids"), vectors, "new")
        matching = Pairs(rows, np.arange(len(rows)))
    else:
        matching = pair_rows(index, sample)
    if query_set is not None:
        query_set.check_dimensions(index.space.dimensions, sample.dimensions)
    embed_rows = partial(texts.embed_rows, new_model) if new_model else None
    with limit_blas_threads():
        spaces, link = fit_migration(backend, keep, index, sample, matching, query_set, embed_rows, rng)
    # `export_encoder` reads these, to give the maps the same input that they were fitted on.
    inputs = {
        name: {"encoder": model and str(model), "prompts": pair and list(pair), "is_unit": is_unit}
        for name, model, pair, is_unit in (
            ("old", old_encoder, old_prompts, index.is_unit),
            ("new", encoder, prompts, has_unit_rows(sample.rows[matching.target[:MIN_PAIR_COUNT]])),
        )
    }
    settings = {"keep": keep, "inputs": inputs}
    in_memory = {"new": sample} | ({} if index.vectors is None else {"old": index.vectors})
    return Alignment(spaces, [link], Provenance("migrate", None, settings, seed, []), in_memory, device, progress)


def _check_sources(
    new: object,
    queries: object,
    qrels: object,
    encoder: object,
    old_encoder: object,
    query_texts: object,
    prompts: object,
    old_prompts: object,
) -> None:
    """Raise `InputError` unless these arguments of `migrate` give each input in exactly one way."""
    lacks_encoder, lacks_queries = not (encoder and old_encoder), queries is None and query_texts is None
    violations = {
        "Pass either the new rows (NEW) or the model that embeds them (--encoder).": (new is None) == (encoder is None),
        "Pass either --queries or --query-texts, not both.": queries is not None and query_texts is not None,
        "--query-texts requires --encoder and --old-encoder, since the old encoder's results are the baseline. "
        "Otherwise embed the queries yourself, and pass --queries OLD NEW.": query_texts and lacks_encoder,
        "--qrels requires the queries: --queries or --query-texts.": qrels is not None and lacks_queries,
        "--prompts requires --encoder.": prompts and not encoder,
        "--old-prompts requires --old-encoder.": old_prompts and not old_encoder,
    }  # fmt: skip
    if message := next((message for message, is_violated in violations.items() if is_violated), None):
        raise InputError(message)
