"""Glossaries, many periods, and a classifier applied to another space."""

import numpy as np

import isogloss
from benchmarks.harness import print_row, print_table_header, time_call

TERM_COUNT = 10_000


def benchmark_jobs(bench):
    """Print the times of a large glossary and of `shift`, and the accuracy of a transferred classifier."""
    print_table_header("Jobs", "Job", "Result", "Baseline")
    en = isogloss.load_vectors(bench.load_vectors("en")[0])
    bench.run_align("en-de")
    path, terms, gold = (bench.scratch / name for name in ("last.iso", "terms.txt", "gold.tsv"))
    alignment = isogloss.load_alignment(path)
    pairs = [entry[:2] for entry in alignment.lexicon(4 * TERM_COUNT) if (entry.source + entry.target).isalpha()][::3][
        :TERM_COUNT
    ]
    terms.write_text("".join(f"{a}\n" for a, _ in pairs), encoding="utf-8")
    gold.write_text("".join(f"{a}\t{b}\n" for a, b in pairs), encoding="utf-8")
    seconds = bench.run_isogloss("translate", path, "--input", terms, "-o", bench.scratch / "glossary.csv").seconds
    print_row(
        f"{len(pairs):,} terms",
        f"{seconds:.1f} s",
        f"evaluate: {bench.run_isogloss('evaluate', path, gold).seconds:.1f} s",
    )

    rng, frequent = np.random.default_rng(0), en.select(np.arange(50_000))
    noises = (0.3 * frequent.matrix.std() * rng.standard_normal(frequent.matrix.shape, np.float32) for _ in range(10))
    periods = [isogloss.Vectors(frequent.words, frequent.matrix + noise, str(t)) for t, noise in enumerate(noises)]
    ten, two = (time_call(lambda n=n: isogloss.shift(*periods[:n], words=0))[0] for n in (10, 2))
    print_row("Ten periods of 50,000 words", f"{ten:.1f} s", f"two: {two:.1f} s")
    for topic_word_count in (10, 5):
        transferred, in_domain, native = measure_transfer(
            alignment, bench.get_dictionary_path("en-de", "test"), topic_word_count
        )
        print_row(
            f"A classifier from English on German, {topic_word_count} topic words",
            f"{transferred:.1%}",
            f"on English: {in_domain:.1%}; trained on German: {native:.1%}",
        )


def measure_transfer(alignment, dictionary_path, topic_word_count, seed=0):
    """Return a topic classifier's accuracy from English on mapped German, from English on English, and on German alone.

    A document is the average of 20 words of the dictionary. `topic_word_count` of them come from its topic, which is
    one of eight k-means clusters of the English words, and the others are random.
    """
    from sklearn.cluster import KMeans
    from sklearn.linear_model import LogisticRegression

    from isogloss.sklearn import AlignmentTransformer

    en, de, rng = *map(alignment.vectors, alignment.names), np.random.default_rng(seed)
    lines = (line.split("\t") for line in dictionary_path.read_text(encoding="utf-8").splitlines())
    words = np.array([(en[a], de[b]) for a, b in dict(lines).items() if a in en and b in de])
    topics, labels = KMeans(8, random_state=seed).fit_predict(words[:, 0]), rng.integers(8, size=4000)
    word_indices = [
        [
            *rng.choice(np.flatnonzero(topics == label), topic_word_count),
            *rng.integers(len(words), size=20 - topic_word_count),
        ]
        for label in labels
    ]
    english, german = words[word_indices].mean(axis=1).transpose(1, 0, 2)
    mapped = AlignmentTransformer(alignment, "de").transform(german)
    return tuple(
        LogisticRegression(max_iter=1000).fit(training[:3000], labels[:3000]).score(test[3000:], labels[3000:])
        for training, test in ((english, mapped), (english, english), (german, german))
    )
