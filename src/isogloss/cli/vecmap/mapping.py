"""The VecMap scripts map_embeddings and normalize_embeddings."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from isogloss.cli.terminal import EXIT_FAILED, print_stderr
from isogloss.cli.vecmap.common import STDOUT, add_common_arguments, read_dictionary, read_embeddings
from isogloss.compute import get_backend
from isogloss.compute.threads import limit_blas_threads, map_parallel
from isogloss.core.dictionary import ResolvedDictionary
from isogloss.core.errors import InputError
from isogloss.core.pairs import Pairs
from isogloss.core.progress import Progress
from isogloss.core.vectors import Vectors
from isogloss.formats.files.inputs import STDIN, split_suffix
from isogloss.formats.files.outputs import check_output, is_device, wrap_write_errors
from isogloss.formats.vectors.stream import stream_vectors
from isogloss.formats.vectors.writer import FORMATS, get_vector_format, write_rows, write_stream
from isogloss.maps import Maps
from isogloss.methods.vecmap import VecMap
from isogloss.normalize import Transform, fit_normalization
from isogloss.solve.context import Context
from isogloss.solve.problem import Problem
from isogloss.space import Space

ACTIONS = ["unit", "center", "unitdim", "centeremb"]
INITIALIZATIONS = ["unsupervised", "numerals", "identical"]  # in order of priority
DEFAULT_FLAGS: dict[str, Any] = {  # the settings in which VecMap without a preset differs from `VecMap()`
    "unsupervised_vocab": 0,
    "normalize": [],
    "self_learning": False,
    "vocabulary_cutoff": 0,
    "csls": 0,
    "whiten": False,
    "src_reweight": 0,
    "trg_reweight": 0,
    "src_dewhiten": None,
    "trg_dewhiten": None,
}
WHITENED = {"whiten": True, "src_dewhiten": "src", "trg_dewhiten": "trg"}
SYMMETRIC = WHITENED | {"normalize": ["unit", "center", "unit"], "src_reweight": 0.5, "trg_reweight": 0.5}
SELF_LEARNING = {"self_learning": True, "vocabulary_cutoff": 20_000, "csls": 10}
ORTHOGONAL = {"orthogonal": True, "normalize": ["unit", "center"]}
NO_DROPOUT = {"stochastic_initial": 1.0, "stochastic_interval": 1}
ACL2017 = ORTHOGONAL | NO_DROPOUT | {"self_learning": True, "direction": "forward"}
UNSUPERVISED = SYMMETRIC | SELF_LEARNING | {"init_unsupervised": True, "unsupervised_vocab": 4000}
PRESETS_WITH_FILE: dict[str, dict[str, Any]] = {
    "supervised": SYMMETRIC,
    "semi_supervised": SYMMETRIC | SELF_LEARNING,
    "aaai2018": WHITENED | {"normalize": ["unit", "center"], "trg_reweight": 1},
    "acl2017_seed": ACL2017,
    "emnlp2016": ORTHOGONAL,
}
PRESETS: dict[str, dict[str, Any]] = {
    "identical": SYMMETRIC | SELF_LEARNING | {"init_identical": True},
    "unsupervised": UNSUPERVISED,
    "acl2018": UNSUPERVISED,
    "acl2017": ACL2017 | {"init_numerals": True},
}


def add_mapping_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of map_embeddings to `parser`."""
    for name in ("src_input", "trg_input", "src_output", "trg_output"):
        parser.add_argument(name, type=Path)
    add_common_arguments(parser, seeded=True)
    parser.argument_default = SUPPRESS  # an omitted flag is absent from the namespace, so it cannot override a preset
    presets, initializations, mappings = (parser.add_mutually_exclusive_group() for _ in range(3))
    for name in PRESETS_WITH_FILE:
        presets.add_argument(f"--{name}", type=Path, metavar="DICTIONARY")
    for name in PRESETS:
        presets.add_argument(f"--{name}", action="store_true")
    initializations.add_argument("-d", "--init_dictionary", type=Path)
    for name in INITIALIZATIONS:
        initializations.add_argument(f"--init_{name}", action="store_true")
    mappings.add_argument("-c", "--orthogonal", action="store_true")
    mappings.add_argument("-u", "--unconstrained", action="store_true")
    parser.add_argument("--normalize", nargs="*", choices=[*ACTIONS, "none"], default=None)
    for name in ("whiten", "self_learning"):
        parser.add_argument(f"--{name}", action="store_true")
    for side in ("src", "trg"):
        parser.add_argument(f"--{side}_reweight", type=float, nargs="?", const=1.0, default=None)
        parser.add_argument(f"--{side}_dewhiten", choices=["src", "trg"])
    for name in ("batch_size", "unsupervised_vocab", "dim_reduction", "vocabulary_cutoff", "stochastic_interval"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("threshold", "stochastic_initial", "stochastic_multiplier"):
        parser.add_argument(f"--{name}", type=float)
    parser.add_argument("--direction", choices=["forward", "backward", "union"])
    parser.add_argument("--csls", type=int, nargs="?", const=10, default=None)
    parser.add_argument("--validation", type=Path, default=None)
    parser.add_argument("--log", type=Path, default=None)
    parser.add_argument("-v", "--verbose", action="store_true", default=False)


def build_method(flags: Namespace) -> tuple[VecMap, Path]:
    """Return the method that `flags` configure, and the path of its dictionary. An explicit flag overrides a preset."""
    explicit_flags = {name: value for name, value in vars(flags).items() if value is not None}
    options = DEFAULT_FLAGS | {"init_dictionary": STDIN}
    for name in explicit_flags.keys() & (PRESETS | PRESETS_WITH_FILE):
        options |= PRESETS.get(name) or PRESETS_WITH_FILE[name] | {"init_dictionary": explicit_flags[name]}
    options |= explicit_flags
    options["init"] = next((name for name in INITIALIZATIONS if f"init_{name}" in options), "dictionary")
    options["mapping"] = next((name for name in ("orthogonal", "unconstrained") if name in options), "multistep")
    if not options["whiten"] and (options["src_dewhiten"] or options["trg_dewhiten"]):
        print_stderr("ERROR: De-whitening requires whitening first")  # VecMap's message and exit status
        sys.exit(255)
    settings = {name: options[name] for name in VecMap().settings.keys() & options}
    return VecMap().with_settings(settings), options["init_dictionary"]


def map_embeddings(flags: Namespace) -> None:
    """Map two sets of embeddings into a shared space."""
    method, dictionary_path = build_method(flags)
    outputs = [flags.src_output, flags.trg_output, *filter(None, [flags.log])]
    for output in filter(lambda path: not path.is_char_device(), outputs):
        check_output(output, [flags.src_input, flags.trg_input, dictionary_path, *filter(None, [flags.validation])])
    if flags.src_output.resolve() == flags.trg_output.resolve() and not flags.src_output.is_char_device():
        raise InputError(f"src_output and trg_output must be different files, got {flags.src_output} for both.")
    for output in outputs[:2]:
        _get_embedding_format(output)
    backend = get_backend(flags.device)
    dictionary = read_dictionary(dictionary_path, flags) if method.uses_seeds else None
    inputs = _map_files(lambda _, path: read_embeddings(path, flags), flags.src_input, flags.trg_input)
    source, target = (Space(vectors.usable(), backend) for vectors in inputs)
    vocabularies = source.vectors.vocabulary, target.vectors.vocabulary
    seeds = None if dictionary is None else dictionary.resolve(*vocabularies, exact=True)
    for word, translation in seeds.missing if seeds else ():
        print_stderr(f"WARNING: OOV dictionary entry ({word} - {translation})")
    problem = Problem(source, target, seeds.pairs if seeds else None)
    validation = flags.validation and read_dictionary(flags.validation, flags).resolve(*vocabularies, exact=True)
    # The log is not written atomically, so that it can be read during the run, as VecMap's can.
    with limit_blas_threads(), wrap_write_errors(flags.log), flags.log.open("w") if flags.log else nullcontext() as log:
        validation_problem = problem.normalized(method.normalize) if validation else problem
        logger = _IterationLogger(flags.verbose, validation, validation_problem, log)
        solution = method.solve(problem, Context.of(abs(flags.seed), logger))
        verdict = problem.judge(solution.source, solution.target)
    transforms = solution.source.transform, solution.target.transform
    _map_files(lambda side, path: _write_embeddings(inputs[side], transforms[side], path, flags), *outputs[:2])
    if not verdict.ok:
        print_stderr(f"WARNING: the alignment failed. {verdict.details}\n{verdict.advice}")
        sys.exit(EXIT_FAILED)


@dataclass
class _IterationLogger:
    """A progress callback that reports each iteration in the formats of VecMap's --verbose and --log.

    Attributes:
        verbose: Print each iteration to standard error.
        validation: The pairs to score in each iteration, if any. They do not affect the run.
        problem: The normalized spaces that an iteration's maps apply to.
        file: The log, which gets one tab-separated line for each iteration, if any.
    """

    verbose: bool
    validation: ResolvedDictionary | None
    problem: Problem
    file: TextIO | None

    def __call__(self, progress: Progress) -> None:
        """Write the iteration in `progress`, if any, to the log file and, if verbose, to standard error."""
        if (record := progress.record) is None:
            return
        metrics = {"Objective": record.objective, "Drop probability": 1 - record.level}
        validation_metrics = self._score_maps(self.validation, Maps(*progress.maps)) if self.validation else {}
        if self.verbose:
            print_stderr(f"\nITERATION {record.iteration} ({record.seconds:.2f}s)")
            for label, value in (metrics | validation_metrics).items():
                print_stderr(f"\t- {label + ':':18}{100 * value:9.4f}%")
        cells = "\t".join(f"{100 * value:.6f}" for value in validation_metrics.values())
        if self.file:
            self.file.write(f"{record.iteration}\t{100 * record.objective:.6f}\t{cells}\t{record.seconds:.6f}\n")
            self.file.flush()

    def _score_maps(self, gold: ResolvedDictionary, maps: Maps) -> dict[str, float]:
        """Return the mean similarity to the best `gold` translation, the P@1 and the coverage, by VecMap's labels."""
        backend, targets = self.problem.backend, self.problem.target.get_top_rows()
        source_indices, inverse = np.unique(gold.pairs.source, return_inverse=True)
        x = backend.project_rows(self.problem.source.get_rows(source_indices), maps.source)
        similarities = backend.compute_similarities(x[inverse], targets, gold.pairs.target[:, None])[:, 0]
        max_similarities = np.full(len(x), -np.inf)
        np.maximum.at(max_similarities, inverse, similarities)
        is_correct = Pairs(inverse, gold.pairs.target).holds(np.arange(len(x)), backend.top_k(x, targets, 1).indices)
        return {
            "Val. similarity": max_similarities.mean(),
            "Val. accuracy": is_correct.mean(),
            "Val. coverage": len(x) / gold.source_words,
        }


def add_normalization_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of normalize_embeddings to `parser`."""
    parser.add_argument("actions", nargs="*", choices=[*ACTIONS, []], metavar="ACTION", help=", ".join(ACTIONS))
    parser.add_argument("-i", "--input", type=Path, default=STDIN)
    parser.add_argument("-o", "--output", type=Path, default=STDOUT)
    add_common_arguments(parser)


def normalize_embeddings(flags: Namespace) -> None:
    """Normalise embeddings."""
    if flags.output != STDOUT:
        check_output(flags.output, [flags.input])
    vectors = read_embeddings(flags.input, flags)
    _write_embeddings(vectors, fit_normalization(vectors.usable().rows, flags.actions), flags.output, flags)


def _map_files[Result](function: Callable[[int, Path], Result], *paths: Path) -> list[Result]:
    """Return `function(index, path)` for each of `paths`.

    The calls run in parallel, because the I/O of one file uses one core. If a path is a device, they run in order.
    """
    if any(map(is_device, paths)):
        return [function(index, path) for index, path in enumerate(paths)]
    return map_parallel(lambda index: function(index, paths[index]), range(len(paths)))


def _write_embeddings(vectors: Vectors, transform: Transform, path: Path, flags: Namespace) -> None:
    """Write `vectors` after `transform` to `path`."""
    stream = stream_vectors(vectors).apply_transform(transform)
    if (suffix := _get_embedding_format(path)) in {".vec", ".npy"}:
        sum(write_rows(stream, path, suffix, lossless=False, encoding=flags.encoding))
    else:
        write_stream(stream, path)


def _get_embedding_format(path: Path) -> str:
    """Return the format to write to `path`. As in VecMap, it is text for .bin and for any unknown suffix."""
    return get_vector_format(path) if split_suffix(path)[1] in set(FORMATS) - {".bin"} else ".vec"
