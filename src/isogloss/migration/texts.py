"""Embedding the index's texts and the query texts, for a migration that names its encoders."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isogloss.core.arrays import Floats, Indices, normalize_rows
from isogloss.core.errors import InputError
from isogloss.core.progress import ProgressCallback
from isogloss.formats.files.inputs import read_lines
from isogloss.formats.tables.table_io import is_table_file, stream_columns
from isogloss.formats.vectors.reader import open_vectors
from isogloss.migration.new_scores import EmbeddedRows
from isogloss.migration.old_index import OldIndex
from isogloss.reranking.encoder import Encoder

log = logging.getLogger(__name__)

type Prompts = Sequence[str]

# These constants were set by hand.
MAX_EMBEDDED_CANDIDATES = 20_000  # search results that are embedded beyond the sample; the scores of others are imputed
CHECKED_ROW_COUNT = 32  # rows that the old encoder embeds again
MIN_SAME_COSINE = 0.98  # between centred vectors of one model and prompt, which differ only by rounding
MIN_SIMILAR_COSINE = 0.7  # between centred vectors of one model under different prompts


@dataclass(frozen=True)
class TextEncoder:
    """An `encoder` with its (query, document) `prompts`, which are None to use those that the model declares."""

    encoder: Encoder
    prompts: Prompts | None
    progress: ProgressCallback

    def __post_init__(self) -> None:
        if self.prompts is not None and (isinstance(self.prompts, str) or len(self.prompts) != 2):
            raise InputError(f"prompts must be a pair, (query prompt, document prompt), got {self.prompts!r}.")

    def embed_queries(self, texts: Sequence[str]) -> Floats:
        """Return the (texts, dimensions) unit embeddings of the query `texts`."""
        return self.encoder.embed_texts(texts, "query", self.prompts[0] if self.prompts else None, self.progress)

    def embed_documents(self, texts: Sequence[str]) -> Floats:
        """Return the (texts, dimensions) unit embeddings of the document `texts`."""
        return self.encoder.embed_texts(texts, "document", self.prompts[1] if self.prompts else None, self.progress)


@dataclass(frozen=True)
class IndexTexts:
    """The texts in `column` of the table that `index` is read from. A `column` of None is inferred."""

    index: OldIndex
    column: str | None

    def read_texts(self, rows: Indices) -> dict[int, str]:
        """Return the text of each of the index `rows` that has one, by row index and in the order of `rows`."""
        from isogloss.formats.vectors.table_reader import iter_texts

        if (source := self.index.source) is None:
            raise InputError("encoder requires old to be the path of a table with a column of texts.")
        texts: dict[int, str | None] = dict.fromkeys(rows.tolist())
        with open_vectors(source) as stream:
            for block, block_texts in iter_texts(stream, source.path, self.column):
                for row, text in zip(self.index.find_rows(block.words).tolist(), block_texts, strict=True):
                    if texts.get(row, "") is None:
                        texts[row] = text
        return {row: text for row, text in texts.items() if text and not text.isspace()}

    def embed_rows(self, encoder: TextEncoder, rows: Indices, limit: int = MAX_EMBEDDED_CANDIDATES) -> EmbeddedRows:
        """Return the embeddings by `encoder` of the first `limit` distinct `rows`, without those that have no text."""
        texts = self.read_texts(rows[np.sort(np.unique(rows, return_index=True)[1])[:limit]])
        vectors = encoder.embed_documents([*texts.values()] or [""])  # one text gives an empty result its dimensions
        return EmbeddedRows(np.array([*texts], np.int64), vectors[: len(texts)])

    def check_encoder(self, encoder: TextEncoder, rows: Indices) -> float:
        """Raise `InputError` unless `encoder` reproduces the vectors of some of `rows`. Return their median length.

        Up to `CHECKED_ROW_COUNT` rows are embedded. A median centred cosine under `MIN_SIMILAR_COSINE` is an error, and
        one under `MIN_SAME_COSINE` is a warning.
        """
        embedded, name = self.embed_rows(encoder, rows, CHECKED_ROW_COUNT), encoder.encoder.name
        if len(embedded.rows) < CHECKED_ROW_COUNT // 2:
            raise InputError(f"Only {len(embedded.rows)} of {CHECKED_ROW_COUNT} rows have a text. Check --text-column.")
        stored = self.index.read_rows(embedded.rows)[1]
        if stored.shape != embedded.vectors.shape:
            counts = f"it has {stored.shape[1]} dimensions, and the model {embedded.vectors.shape[1]}"
            raise InputError(f"The index does not come from the old encoder {name}: {counts}.")
        # Centring removes the component that all embeddings share, which makes any two of them look alike.
        centred = (normalize_rows(side - side.mean(axis=0)) for side in (normalize_rows(stored), embedded.vectors))
        cosine = float(np.median(np.vecdot(*centred)))
        evidence = f"the median cosine between a stored vector and its text's embedding is {cosine:.2f}"
        if cosine < MIN_SIMILAR_COSINE:
            raise InputError(
                f"The index does not come from the old encoder {name}: {evidence}. Check --text-column too."
            )
        if cosine < MIN_SAME_COSINE:
            log.warning(f"{name} does not reproduce the index exactly: {evidence}. Was it built with --old-prompts?")
        return float(np.median(np.linalg.norm(stored, axis=1)))


def read_query_texts(path: Path) -> dict[str, str]:
    """Return the query texts of `path` by id. Where it has no ids, as in plain text, they are numbered from 0."""
    rows = stream_columns(path, key=None, text=None) if is_table_file(path) else enumerate(read_lines(path))
    return {str(query): text for query, text in rows if text.strip()}
