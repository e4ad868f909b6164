"""The VecMap scripts eval_translation, eval_similarity and eval_analogy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from isogloss.cli.terminal import print_stdout
from isogloss.cli.vecmap.common import add_common_arguments, get_text_encoding, read_dictionary, read_embeddings
from isogloss.compute import get_backend
from isogloss.core.errors import InputError, make_unknown_name_error
from isogloss.evaluation.analogy import word_analogy
from isogloss.evaluation.scores import Scores, compute_gold_ranks
from isogloss.evaluation.similarity import word_similarity
from isogloss.formats.files.inputs import STDIN
from isogloss.normalize import UNIT, apply_transform
from isogloss.retrieval.rules import RULES, Retrieval

SEPARATOR_LINE = "-" * 80


def add_translation_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of eval_translation to `parser`."""
    parser.add_argument("src_embeddings", type=Path)
    parser.add_argument("trg_embeddings", type=Path)
    parser.add_argument("-d", "--dictionary", type=Path, default=STDIN)
    parser.add_argument("--retrieval", choices=[rule for rule in RULES if rule != "ranked"], default="nn")
    parser.add_argument("--inv_temperature", type=float, default=1.0)
    parser.add_argument("--inv_sample", type=int)
    parser.add_argument("-k", "--neighborhood", type=int, default=10)
    parser.add_argument("--dot", action="store_true", help="skip length normalization")
    add_common_arguments(parser, seeded=True)


def evaluate_translation(flags: Namespace) -> None:
    """Score mapped embeddings on word translation."""
    retrieval = Retrieval(flags.retrieval, flags.neighborhood, flags.inv_temperature, flags.inv_sample, abs(flags.seed))
    backend, dictionary = get_backend(flags.device), read_dictionary(flags.dictionary, flags)
    source, target = (read_embeddings(path, flags).usable() for path in (flags.src_embeddings, flags.trg_embeddings))
    if source.dimensions != target.dimensions:
        shapes = f"{source.dimensions} in {flags.src_embeddings} and {target.dimensions} in {flags.trg_embeddings}"
        raise InputError(f"The embeddings must have equal dimensions, got {shapes}. Run map_embeddings first.")
    gold = dictionary.resolve(source.vocabulary, target.vocabulary, exact=True)
    x, y = (
        backend.to_device(apply_transform(() if flags.dot else UNIT, side.rows, overwrite=True))
        for side in (source, target)
    )
    ranks = compute_gold_ranks(retrieval.ranker(backend, x, y), x, gold.pairs, depth=1)[1]
    scores = Scores.of(ranks, gold.source_words)
    print_stdout(f"Coverage:{scores.coverage:7.2%}  Accuracy:{scores.p_at_1:7.2%}")


def add_similarity_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of eval_similarity to `parser`."""
    parser.add_argument("src_embeddings", type=Path)
    parser.add_argument("trg_embeddings", type=Path, nargs="?")
    parser.add_argument("-i", "--input", type=Path, nargs="+", default=[STDIN])
    parser.add_argument("-l", "--lowercase", action="store_true")
    parser.add_argument("--backoff", type=float)
    for group in ("--sim", "--rel", "--all"):
        parser.add_argument(group, nargs="*", metavar="NAME", help="data sets to average on this line")
    add_common_arguments(parser)


def evaluate_similarity(flags: Namespace) -> None:
    """Score embeddings on word similarity."""
    source = read_embeddings(flags.src_embeddings, flags)
    target = flags.trg_embeddings and read_embeddings(flags.trg_embeddings, flags)
    options = {"lowercase": flags.lowercase, "backoff": flags.backoff, "encoding": get_text_encoding(flags)}
    results = [(path.stem, word_similarity(path, source, target, **options)) for path in flags.input]
    format_line = "Coverage:{1:7.2%}  Pearson:{2:7.2%}  Spearman:{3:7.2%} | {0}".format
    for name, scores in results:
        print_stdout(format_line(name, *scores))
    if len(results) > 1:
        print_stdout(SEPARATOR_LINE)
        names = [name for name, _ in results]
        for label, group in {"sim.": flags.sim, "rel.": flags.rel, "all": flags.all or names}.items():
            if unknown_names := set(group or ()) - set(names):
                raise make_unknown_name_error("data set", min(unknown_names), names)
            if group:
                mean_scores = np.mean([scores for name, scores in results if name in group], axis=0)
                print_stdout(format_line(label, *mean_scores))


def add_analogy_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of eval_analogy to `parser`."""
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("-i", "--input", type=Path, default=STDIN)
    parser.add_argument("-t", "--threshold", type=int, default=0, help="read only this many words")
    parser.add_argument("-l", "--lowercase", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true")
    add_common_arguments(parser)


def evaluate_analogy(flags: Namespace) -> None:
    """Score embeddings on word analogy."""
    format_line = "Coverage:{0.coverage:7.2%}  Accuracy:{0.accuracy:7.2%}".format
    vectors = read_embeddings(flags.embeddings, flags, max(flags.threshold, 0) or None)
    scores = word_analogy(flags.input, vectors, lowercase=flags.lowercase, encoding=get_text_encoding(flags))
    if flags.verbose:
        for category, counts in scores.categories.items():
            print_stdout(f"{format_line(counts)} | {category}")
        print_stdout(SEPARATOR_LINE)
    subtotals = f"sem:{scores.semantic.accuracy:7.2%}, syn:{scores.syntactic.accuracy:7.2%}"
    print_stdout(f"{format_line(scores.total)} ({subtotals})")
