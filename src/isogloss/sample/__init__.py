"""A small real sample, for the demo and the tests. NOTICE.md in this directory gives the credits."""

from dataclasses import replace
from pathlib import Path

from safetensors.numpy import load_file

from isogloss.core.dictionary import Dictionary
from isogloss.core.vectors import Vectors
from isogloss.formats.wordlists.dictionary_reader import load_dictionary

SAMPLE_DIRECTORY = Path(__file__).parent


def load_sample() -> tuple[Vectors, Vectors, Dictionary]:
    """Return 10,000 English vectors, 10,000 German vectors and a model-labelled test dictionary."""
    gold = replace(load_dictionary(SAMPLE_DIRECTORY / "en-de.test.tsv"), name="the test dictionary")
    return _load_language("en"), _load_language("de"), gold


def _load_language(language: str) -> Vectors:
    """Return the sample's vectors for `language`, dequantized from integer levels and a scale for each row."""
    arrays = load_file(SAMPLE_DIRECTORY / f"{language}.safetensors")
    words = arrays["words"].tobytes().decode().split("\n")
    return Vectors(words, arrays["levels"] * arrays["scales"][:, None], language)
