"""Make the sample inside the package: make_sample.py EN_CORE_WEB_LG DE_CORE_NEWS_LG

The arguments are the directories of spaCy's pipelines, version 3.8.0. Needs the `spacy` extra.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import isogloss

WORD_COUNT = 10_000
SAMPLE_DIRECTORY = Path(isogloss.__file__).parent / "sample"

for language, pipeline in zip(("en", "de"), sys.argv[1:], strict=True):
    vectors = isogloss.load_vectors(pipeline, max_words=WORD_COUNT)
    scales = np.abs(vectors.matrix).max(axis=1) / 127
    arrays = {
        "levels": np.round(vectors.matrix / scales[:, None]).astype(np.int8),
        "scales": scales,
        "words": np.frombuffer("\n".join(vectors.words).lower().encode(), np.uint8),
    }
    save_file(arrays, SAMPLE_DIRECTORY / f"{language}.safetensors")
