"""The commands for a change of encoder."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import isogloss
from isogloss.cli import options
from isogloss.cli.inputs import ReadOptions, parse_vector_sources
from isogloss.cli.terminal import EXIT_FAILED, print_stderr, print_stdout, print_table, show_progress
from isogloss.core.errors import InputError

if TYPE_CHECKING:
    from isogloss.alignment.records import Migration

Prompts = Annotated[
    tuple[str, str] | None,
    Option(metavar="QUERY DOCUMENT", help="The prefixes of the texts. [default: those that the model declares]"),
]


def migrate(
    old: Annotated[Path, Argument(help="The index, under the old encoder.")],
    output: options.Output,
    new: Annotated[Path | None, Argument(help="A random sample of its rows, under the new encoder.")] = None,
    keep: Annotated[str, Option(metavar="old|new", help="Map new queries to the old index, or old rows.")] = "old",
    queries: Annotated[
        tuple[Path, Path] | None, Option(metavar="OLD NEW", help="Real queries under both encoders, to measure with.")
    ] = None,
    qrels: Annotated[Path | None, Option(metavar="FILE", help="Relevance labels, in BEIR's or TREC's format.")] = None,
    encoder: Annotated[
        str | None, Option(metavar="MODEL", help="Embed OLD's texts with this new model, instead of reading NEW.")
    ] = None,
    old_encoder: Annotated[str | None, Option(metavar="MODEL", help="The model that produced OLD.")] = None,
    query_texts: Annotated[Path | None, Option(metavar="FILE", help="Queries to embed with both models.")] = None,
    text_column: Annotated[str | None, Option(metavar="NAME", help="OLD's column of texts, if ambiguous.")] = None,
    prompts: Prompts = None,
    old_prompts: Prompts = None,
    sample_size: Annotated[int, Option(metavar="N", help="The rows that --encoder embeds to fit the maps.")] = 3000,
    keys: options.Keys = None,
    columns: options.Columns = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    device: options.Device = "cpu",
) -> None:
    """Measure five ways to search an index after a change of encoder, recommend one, and save the maps."""
    from isogloss.alignment.serialization import check_alignment_suffix
    from isogloss.formats.files.outputs import check_output

    arguments = [f"old={old}", *([f"new={new}"] if new else [])]
    sources = parse_vector_sources(arguments, ReadOptions(0, keys=keys, columns=columns))
    query_sources = None
    if queries:
        arguments = [f"old={queries[0]}", f"new={queries[1]}"]
        query_sources = list(parse_vector_sources(arguments, ReadOptions(0, columns=columns)).values())
    vector_files = [file for source in (*sources.values(), *(query_sources or ())) for file in source.files]
    check_output(output, [*vector_files, *filter(None, (qrels, query_texts))])
    check_alignment_suffix(output)
    with show_progress() as progress:
        alignment = isogloss.migrate(
            sources["old"],
            sources.get("new"),
            keep=keep,
            queries=query_sources,
            qrels=qrels,
            encoder=encoder,
            old_encoder=old_encoder,
            query_texts=query_texts,
            text_column=text_column,
            prompts=prompts,
            old_prompts=old_prompts,
            sample_size=sample_size,
            seed=seed,
            device=device,
            progress=progress,
        )
    alignment.save(output)
    migration, is_ok = alignment.migration, alignment.verdict.ok
    assert migration is not None
    if as_json:
        print_stdout(json.dumps(asdict(migration) | {"aligned": is_ok}))
    else:
        _print_migration(migration)
        print_stdout(f"Saved {output}{', marked as failed' * (not is_ok)}.")
    if not is_ok:
        raise Exit(EXIT_FAILED)


def _print_migration(migration: Migration) -> None:
    """Print the advice of `migration` and the table of its strategies."""
    from isogloss.report.strategies import build_strategy_table, describe_measurement, list_strategy_notes

    print_stdout(f"{migration.advice}\n\n{describe_measurement(migration)}")
    print_table(build_strategy_table(migration), indent="  ")
    for note in list_strategy_notes(migration):
        print_stdout(note)


def export(
    alignment: options.AlignmentFile,
    output: Annotated[
        Path, Option("--output", "-o", metavar="PATH", help=".npz, .safetensors or .onnx; with --encoder, a directory.")
    ],
    source: Annotated[str | None, Option("--from", metavar="NAME", help="The space to map, if several move.")] = None,
    encoder: Annotated[
        str | None, Option(metavar="MODEL", help="Write this sentence-transformers model with the maps appended.")
    ] = None,
    prompts: Prompts = None,
) -> None:
    """Write the map into a kept space as a weight and a bias, or as part of a sentence-transformers model."""
    from isogloss.alignment.mapping import compute_affine_maps
    from isogloss.alignment.serialization import read_alignment
    from isogloss.formats.affine import write_affine
    from isogloss.formats.files.outputs import check_output
    from isogloss.migration.model_export import export_encoder

    if prompts and encoder is None:
        raise InputError("--prompts requires --encoder.")
    with show_progress():
        maps = compute_affine_maps(model := read_alignment(alignment), source)
        if encoder is None:
            check_output(output, [alignment, *model.list_input_files()])
            write_affine(maps, output)
        else:
            fitted_input = model.provenance.settings.get("inputs", {}).get(source or next(iter(model.links)), {})
            export_encoder(encoder, maps, fitted_input, prompts, output)
    print_stderr(f"Wrote {output}.")
