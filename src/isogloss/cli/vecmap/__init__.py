"""Replacements for VecMap's five scripts, with the same flags and output.

They use argparse, as VecMap does, so that abbreviated flags and optional values are parsed identically.
"""

from argparse import ArgumentParser

from isogloss.cli.terminal import show_progress
from isogloss.cli.vecmap import evaluation, mapping

SCRIPTS = {  # a script's docstring is its help text
    "map_embeddings": (mapping.add_mapping_arguments, mapping.map_embeddings),
    "normalize_embeddings": (mapping.add_normalization_arguments, mapping.normalize_embeddings),
    "eval_translation": (evaluation.add_translation_arguments, evaluation.evaluate_translation),
    "eval_similarity": (evaluation.add_similarity_arguments, evaluation.evaluate_similarity),
    "eval_analogy": (evaluation.add_analogy_arguments, evaluation.evaluate_analogy),
}


def run_script(arguments: list[str]) -> None:
    """Run the script `arguments[0]`, whose suffix ".py" is optional, with the remaining `arguments` as its flags."""
    parser = ArgumentParser("isogloss vecmap", description="VecMap's scripts, with their flags and output.")
    subparsers = parser.add_subparsers(dest="script", required=True, metavar="SCRIPT")
    for name, (add_arguments, script) in SCRIPTS.items():
        add_arguments(subparsers.add_parser(name, help=script.__doc__, description=script.__doc__))
    flags = parser.parse_args([name.removesuffix(".py") for name in arguments[:1]] + arguments[1:])
    with show_progress(quiet=True):
        SCRIPTS[flags.script][1](flags)
