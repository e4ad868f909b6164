"""`train_vectors`: from text files to word vectors."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from isogloss.core.errors import InputError, check_count
from isogloss.core.progress import Progress, ProgressCallback, ignore_progress
from isogloss.core.vectors import Vectors, check_dimensions
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.vectors.reader import get_default_name
from isogloss.training.corpus import tokenize_corpus
from isogloss.training.factorization import compute_embeddings
from isogloss.training.phrases import join_phrases
from isogloss.training.subwords import smooth_by_subwords
from isogloss.training.text_reader import check_segmented_batches, list_text_files, read_segments

log = logging.getLogger(__name__)

DEFAULT_DIMENSIONS = 300  # chosen on 1 to 11 million words of novels, with the en-fr training dictionary
MIN_WORDS_PER_DIMENSION = 10  # lowers that default for a small vocabulary; set by hand
MIN_VOCABULARY_SIZE = 10
MAX_WINDOW = 100


def train_vectors(
    text: PathLike | Iterable[PathLike],
    *,
    dimensions: int | None = None,
    min_count: int = 5,
    window: int = 5,
    seed: int = 0,
    column: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Vectors:
    """Return unit vectors for the words and frequent phrases of a corpus, in lower case and most frequent first.

    The words of a phrase are joined by underscores. [Training](training.md) describes the method.

    Args:
        text: One path or several. Each is plain text, which may be compressed, a table, or a directory of those.
        dimensions: The length of a vector. The default is 300, or a tenth of a vocabulary under 3,000 words.
        min_count: The number of occurrences below which a word is skipped.
        window: The number of context words on each side. Very frequent words count as less than one.
        seed: Initializes the SVD. The same text and seed give the same vectors.
        column: The text column of tables, if it cannot be inferred.
        progress: Called during each stage.
    """
    paths = list(text) if isinstance(text, Iterable) and not isinstance(text, str) else [text]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError(f"text must be a path or a non-empty list of paths, got {text!r:.60}.")
    if dimensions is not None:
        check_dimensions(check_count("dimensions", dimensions, 2), "dimensions")
    min_count, seed = check_count("min_count", min_count, 1), check_count("seed", seed)
    if (window := check_count("window", window, 1)) > MAX_WINDOW:
        raise InputError(f"window must be at most {MAX_WINDOW}, got {window}.")
    first_path, files = Path(paths[0]), [file for path in paths for file in list_text_files(Path(path))]
    batches = (segments for file in files for segments in read_segments(file, column))
    corpus = tokenize_corpus(check_segmented_batches(batches, first_path), progress)
    token_count = int(corpus.counts.sum())
    progress(Progress("joining phrases", 0))
    corpus = join_phrases(corpus, min_count).select_frequent_words(min_count)
    if len(corpus.words) < (required_count := max(MIN_VOCABULARY_SIZE, dimensions or 0)):
        raise InputError(
            f"The text is too short: {len(corpus.words):,} distinct words reach min_count={min_count}, expected at"
            f" least {required_count:,}. Add text, or lower min_count or dimensions."
        )
    log.info(f"Read {token_count:,} words. {len(corpus.words):,} words and phrases occur at least {min_count} times.")
    dimensions = dimensions or min(DEFAULT_DIMENSIONS, max(2, len(corpus.words) // MIN_WORDS_PER_DIMENSION))
    matrix = compute_embeddings(corpus, dimensions, window, seed, progress)
    progress(Progress("smoothing by subwords", 0))
    smooth_by_subwords(matrix, corpus.words, corpus.counts)
    return Vectors(corpus.words, matrix, get_default_name(first_path))
