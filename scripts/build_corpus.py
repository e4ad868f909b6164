"""Write spaCy pipelines' vectors as a data set: build_corpus.py DIRECTORY LANGUAGE=PIPELINE_DIRECTORY ...

Each LANGUAGE.vec gets at most 200,000 lower-cased words, most frequent first. Needs the `spacy` extra.
"""

import sys
from pathlib import Path

import isogloss

if len(sys.argv) < 3:
    sys.exit(__doc__)
output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)
for language, pipeline in (argument.split("=", 1) for argument in sys.argv[2:]):
    vectors = isogloss.load_vectors(pipeline, max_words=200_000)
    lower_case = isogloss.Vectors([word.lower() for word in vectors.words], vectors.matrix, language).usable()
    isogloss.save_vectors(lower_case, output_directory / f"{language}.vec")
    print(lower_case)
