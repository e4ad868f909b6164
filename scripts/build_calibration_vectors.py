"""Write the vector families of the calibration set: build_calibration_vectors.py OUTPUT CORPUS TEXTS [FAMILY ...]

CORPUS is a directory of spaCy's LANGUAGE.vec (see build_corpus.py). TEXTS holds novels.en.txt.xz and
novels.fr.txt.xz (ELTeC), a paragraph a line. Each space becomes OUTPUT/vectors/FAMILY/NAME.npy and NAME.words, most
frequent word first. Needs gensim, huggingface_hub and tokenizers.
"""

import argparse
import lzma
import re
import tempfile
from pathlib import Path

import numpy as np

import isogloss

MAX_WORD_COUNT = 20_000  # of the spaces that are trained or extracted here
SPACY_LANGUAGES = ["en", "de", "es", "fr", "it", "el", "zh", "ru", "fi"]
ENGLISH_MODELS = {  # name: (repository, the tokenizer's prefix for the start of a word)
    "bert": ("google-bert/bert-base-uncased", ""),
    "gpt2": ("openai-community/gpt2", "Ġ"),
    "roberta": ("FacebookAI/roberta-base", "Ġ"),
    "t5": ("google-t5/t5-small", "▁"),
}
MULTILINGUAL_MODELS = {
    "mbert": ("google-bert/bert-base-multilingual-cased", ""),
    "xlmr": ("FacebookAI/xlm-roberta-base", "▁"),
}
MULTILINGUAL_LANGUAGES = ["de", "es", "fr", "it", "ru"]
EMBEDDING_TENSOR_PATTERN = r"(word_embeddings|wte|shared)\.weight$"


def iterate_spacy_spaces(arguments):
    """Yield (name, words, matrix) for each language of the corpus, whole."""
    for language in SPACY_LANGUAGES:
        vectors = isogloss.load_vectors(arguments.corpus / f"{language}.vec")
        yield language, vectors.words, vectors.matrix


def iterate_texts(directory):
    """Yield (name, path) for tokenized texts: the novels of each language, and the first half of the English ones."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        for language in ("en", "fr"):
            with lzma.open(directory / f"novels.{language}.txt.xz", "rt") as file:
                lines = [" ".join(re.findall(r"[^\W\d_]+", line.lower())) for line in file]
            half = {"en1": lines[: len(lines) // 2]} if language == "en" else {}
            for name, text_lines in ({language: lines} | half).items():
                path = Path(temporary_directory) / f"{name}.txt"
                path.write_text("\n".join(text_lines))
                yield name, path


def iterate_skipgram_spaces(arguments):
    """Yield (name, words, matrix) for gensim's skip-gram vectors of each text."""
    from gensim.models import Word2Vec

    for name, path in iterate_texts(arguments.texts):
        model = Word2Vec(corpus_file=str(path), vector_size=96, sg=1, sample=1e-4, alpha=0.05, epochs=4, workers=1)
        yield name, model.wv.index_to_key[:MAX_WORD_COUNT], model.wv.vectors[:MAX_WORD_COUNT]


def iterate_train_spaces(arguments):
    """Yield (name, words, matrix) for `isogloss.train_vectors` of each text."""
    for name, path in iterate_texts(arguments.texts):
        vectors = isogloss.train_vectors(path)
        yield name, vectors.words[:MAX_WORD_COUNT], vectors.matrix[:MAX_WORD_COUNT]


def load_word_embeddings(repository, word_prefix):
    """Return a model's input embeddings of whole-word tokens by lower-cased word, in the order of the token ids."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open
    from tokenizers import Tokenizer

    token_ids = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).get_vocab()
    with safe_open(hf_hub_download(repository, "model.safetensors"), "np") as tensors:
        matrix = tensors.get_tensor(next(filter(re.compile(EMBEDDING_TENSOR_PATTERN).search, tensors.keys())))
    embeddings = {}
    for token in sorted(token_ids, key=token_ids.get):
        word = token.removeprefix(word_prefix)
        if token.startswith(word_prefix) and word.isalpha() and len(word) > 1:
            embeddings.setdefault(word.lower(), matrix[token_ids[token]])
    return embeddings


def iterate_token_spaces(arguments):
    """Yield (name, words, matrix) for each English model, and for each language of each multilingual model."""
    for name, model in ENGLISH_MODELS.items():
        embeddings = load_word_embeddings(*model)
        yield name, list(embeddings)[:MAX_WORD_COUNT], np.array(list(embeddings.values())[:MAX_WORD_COUNT])
    ranks = {
        language: {word: rank for rank, word in enumerate(vectors.words)}
        for language in ["en", *MULTILINGUAL_LANGUAGES]
        for vectors in [isogloss.load_vectors(arguments.corpus / f"{language}.vec", max_words=MAX_WORD_COUNT)]
    }
    for name, model in MULTILINGUAL_MODELS.items():
        embeddings = load_word_embeddings(*model)
        for language in MULTILINGUAL_LANGUAGES:
            # A token belongs to the language only if it is more frequent there than in English.
            words = [
                word
                for word, rank in ranks[language].items()
                if word in embeddings and rank < ranks["en"].get(word, MAX_WORD_COUNT)
            ]
            yield f"{name}_{language}", words, np.array([embeddings[word] for word in words])


FAMILIES = {
    "spacy": iterate_spacy_spaces,
    "tokens": iterate_token_spaces,
    "skipgram": iterate_skipgram_spaces,
    "train": iterate_train_spaces,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("output", "corpus", "texts"):
        parser.add_argument(name, type=Path)
    parser.add_argument("families", nargs="*", choices=FAMILIES)
    arguments = parser.parse_args()
    for family in arguments.families or FAMILIES:
        directory = arguments.output / "vectors" / family
        directory.mkdir(parents=True, exist_ok=True)
        for name, words, matrix in FAMILIES[family](arguments):
            np.save(directory / f"{name}.npy", np.float32(matrix))
            (directory / f"{name}.words").write_text("".join(f"{word}\n" for word in words))
            print(family, name, matrix.shape, flush=True)


if __name__ == "__main__":
    main()
