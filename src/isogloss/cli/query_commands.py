"""The commands that use a saved alignment."""

import json
import shlex
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option

from isogloss.cli import options
from isogloss.cli.inputs import load_pairs
from isogloss.cli.options import open_alignment
from isogloss.cli.terminal import print_stderr, print_stdout, print_table
from isogloss.core.errors import InputError

if TYPE_CHECKING:
    from isogloss.evaluation.scores import Scores
    from isogloss.retrieval.rules import Retrieval, Rule
    from isogloss.translation.glossary import Entry
    from isogloss.translation.spot_check import SpotCheck
    from isogloss.translation.translator import Selection

Approved = Annotated[Path | None, Option(metavar="FILE", help="Pairs that override the translations.")]
MinConfidence = Annotated[float, Option(min=0, max=1, metavar="P", help="Leave out less confident entries.")]


def _parse_retrieval(
    rule: str | None, encoder: str | None, neighbourhood: int = 10, beta: float = 1.0
) -> Retrieval | None:
    """Return the retrieval rule that the options select, or None for the default. `neighbourhood` implies csls."""
    from isogloss.retrieval.rules import Retrieval

    rule = rule or ("ranked" if encoder else "csls" if neighbourhood != Retrieval.k else None)
    return None if rule is None else Retrieval(cast("Rule", rule), neighbourhood, beta, encoder=encoder)


def translate(
    alignment: options.AlignmentFile,
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="Words or phrases.")] = None,
    terms: Annotated[
        Path | None, Option("--input", "-i", metavar="FILE", help="A list of terms, or a table; - for standard input.")
    ] = None,
    column: Annotated[str | None, Option("--column", metavar="COLUMN", help="The table's terms, if unclear.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write .csv, .tsv, .jsonl, .xlsx or .tbx.")
    ] = None,
    approved: Approved = None,
    pair_columns: options.PairColumns = None,
    k: Annotated[
        int | None, Option("-k", min=1, metavar="N", help="Translations for each term. [default: 5; 1 in a file]")
    ] = None,
    source: options.From = None,
    target: options.To = None,
    min_confidence: MinConfidence = 0.0,
    retrieval: options.RetrievalRule = None,
    encoder: options.Encoder = None,
    neighbourhood: options.Neighbourhood = 10,
    beta: options.Beta = 1.0,
    as_json: options.Json = False,
    vectors: options.VectorPathOverrides = None,
    device: options.Device = "cpu",
) -> None:
    """Translate words and phrases, each with its confidence."""
    from isogloss.formats.files.inputs import STDIN
    from isogloss.formats.wordlists.terms import read_terms
    from isogloss.translation.glossary import Entry, filter_by_confidence
    from isogloss.translation.translator import write_lexicon

    if not words and terms is None:
        raise InputError("Give some words, or a list of them with --input.")
    rule, term_list = _parse_retrieval(retrieval, encoder, neighbourhood, beta), list(words or ())
    with open_alignment(alignment, vectors, device) as loaded:
        _check_sheet_output(output, alignment, terms, approved, *loaded.inputs)
        index = loaded.translator(source, target, cache=True).source
        if terms is not None:
            term_list += read_terms(STDIN if str(terms) == "-" else terms, index.vocabulary, index.name, column)
        k = k or (1 if output else 5)
        pairs = load_pairs(approved, pair_columns)
        entries = loaded.glossary(term_list, k, approved=pairs, source=source, target=target, retrieval=rule)
    unknown_entries = [entry for entry in entries if not entry.target]
    if len(unknown_entries) == len(entries):
        raise InputError(
            unknown_entries[0].note + f" None of the {len(term_list):,} terms is known." * (len(term_list) > 1)
        )
    entries = filter_by_confidence(min_confidence, entries)
    if output:
        write_lexicon(entries, output, Entry._fields, loaded.direction(source, target))
        unknown_text = f", {len(unknown_entries):,} of them unknown" * bool(unknown_entries)
        print_stderr(f"Wrote {len(term_list):,} terms to {output}{unknown_text}.")
    if as_json:
        print_stdout(json.dumps([entry._asdict() for entry in entries]))
    elif not output:
        print_table(
            (term, _format_entries(list(group))) for term, group in groupby(entries, lambda entry: entry.source)
        )


def _format_entries(entries: list[Entry]) -> str:
    """Return one term's `entries` as "target (confidence), ... [note]"."""
    text = ", ".join(dict.fromkeys(f"{entry.target} ({entry.confidence:.2f})" for entry in entries if entry.target))
    return f"{text} [{entries[0].note}]".strip() if entries[0].note else text


def _check_sheet_output(output: Path | None, *inputs: Path | None) -> None:
    """Raise InputError unless `output` is None or a writable table path that is none of `inputs`."""
    from isogloss.formats.files.outputs import check_output
    from isogloss.formats.tables.table_io import get_sheet_format

    if output is not None:
        check_output(output, filter(None, inputs))
        get_sheet_format(output)


def evaluate(
    alignment: options.AlignmentFile,
    dictionary: Annotated[Path, Argument(help="Gold translations, or a marked sheet from `lexicon --sample`.")],
    pair_columns: options.PairColumns = None,
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Write one row for each test word.")] = None,
    source: options.From = None,
    target: options.To = None,
    retrieval: options.RetrievalRule = None,
    encoder: options.Encoder = None,
    neighbourhood: options.Neighbourhood = 10,
    beta: options.Beta = 1.0,
    as_json: options.Json = False,
    vectors: options.VectorPathOverrides = None,
    device: options.Device = "cpu",
) -> None:
    """Score an alignment against a dictionary, by csls unless another rule is named."""
    from isogloss.formats.wordlists.dictionary_reader import as_dictionary
    from isogloss.translation.spot_check import is_review_sheet, score_review_sheet

    rule = _parse_retrieval(retrieval, encoder, neighbourhood, beta)
    with open_alignment(alignment, vectors, device) as loaded:
        _check_sheet_output(predictions, alignment, dictionary, *loaded.inputs)
        if is_review_sheet(gold := as_dictionary(load_pairs(dictionary, pair_columns))):
            if rule or predictions:
                raise InputError(
                    f"{dictionary} is scored by its marks, so it takes no retrieval rule or --predictions."
                )
            _print_spot_check(score_review_sheet(dictionary), as_json)
            return
        scores = loaded.evaluate(gold, source=source, target=target, retrieval=rule, predictions=predictions)
    if as_json:
        aligned = loaded.trusts(*loaded.direction(source, target))
        print_stdout(json.dumps(asdict(scores) | {"retrieval": rule.rule if rule else "csls", "aligned": aligned}))
    else:
        print_scores(scores)


def _print_spot_check(result: SpotCheck, as_json: bool) -> None:
    """Print `result` as JSON, or as a sentence."""
    low, high = result.interval
    print_stdout(
        json.dumps(asdict(result))
        if as_json
        else f"Precision {result.precision:.0%} (90% interval {low:.0%} to {high:.0%}): "
        f"{result.correct_rows:,} of {result.marked_rows:,} marked rows are correct."
        + f" {result.unmarked_rows:,} rows have no mark and do not count."
        * bool(result.unmarked_rows)
    )


def print_scores(scores: Scores) -> None:
    """Print `scores` as a table."""
    print_table([
        ("Coverage", f"{scores.coverage:7.2%}", f"{scores.covered_words:,} of {scores.source_words:,} source words"),
        ("P@1", f"{scores.p_at_1:7.2%}", f"of covered words; {scores.p_at_1_all_words:.2%} of all words"),
        ("P@5", f"{scores.p_at_5:7.2%}", ""),
        ("P@10", f"{scores.p_at_10:7.2%}", ""),
        ("MRR@10", f"{scores.mrr_at_10:6.3f}", ""),
    ])  # fmt: skip


def lexicon(
    alignment: options.AlignmentFile,
    output: options.Output,
    source: options.From = None,
    target: options.To = None,
    words: Annotated[int, Option(min=0, metavar="N", help="How many source words; 0 for all.")] = 20_000,
    mutual: Annotated[bool, Option("--mutual", help="Keep only words that choose each other.")] = False,
    one_to_one: Annotated[bool, Option("--one-to-one", help="Use each target word once.")] = False,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Write N random entries, to mark for `evaluate`.")
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same sample.")] = 0,
    approved: Approved = None,
    pair_columns: options.PairColumns = None,
    min_confidence: MinConfidence = 0.0,
    retrieval: options.RetrievalRule = None,
    encoder: options.Encoder = None,
    vectors: options.VectorPathOverrides = None,
    device: options.Device = "cpu",
) -> None:
    """Write the best translation of each frequent word."""
    from isogloss.translation.spot_check import write_review_sheet
    from isogloss.translation.translator import write_lexicon

    if mutual and one_to_one:
        raise InputError("Choose --mutual or --one-to-one, not both.")
    selection: Selection = "mutual" if mutual else "one-to-one" if one_to_one else "best"
    rule = _parse_retrieval(retrieval, encoder)
    with open_alignment(alignment, vectors, device) as loaded:
        _check_sheet_output(output, alignment, approved, *loaded.inputs)
        pairs = load_pairs(approved, pair_columns)
        entries = loaded.lexicon(words, selection, source=source, target=target, approved=pairs, retrieval=rule)
    entries = [entry for entry in entries if entry.confidence >= min_confidence]
    if sample:
        row_count = write_review_sheet(entries, output, sample, seed)
        print_stderr(
            f"Wrote {row_count:,} random entries of {len(entries):,} to {output}. Write yes or no in the column "
            f"`correct`, then run: {shlex.join(['isogloss', 'evaluate', str(alignment), str(output)])}"
        )
        return
    write_lexicon(entries, output, names=loaded.direction(source, target))
    word_count = loaded.space(loaded.direction(source, target)[0]).words
    scope = f" for the first {words:,} of {word_count:,} words (--words 0 takes all)" * (0 < words < word_count)
    print_stderr(f"Wrote {len(entries):,} entries to {output}{scope}.")


def apply(
    alignment: options.AlignmentFile,
    vectors: Annotated[Path, Argument(help="Raw vectors of one of the aligned spaces; any number of them.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The suffix selects the format.")],
    source: Annotated[
        str | None, Option("--from", metavar="NAME", help="Their space, unless this is a file that was aligned.")
    ] = None,
    words: Annotated[Path | None, Option(metavar="FILE", help="The word list of a bare matrix.")] = None,
    key: Annotated[str | None, Option("--key", metavar="COLUMN", help="A table's key column, if ambiguous.")] = None,
    column: Annotated[
        str | None, Option("--column", metavar="COLUMN", help="A table's vector column, if ambiguous.")
    ] = None,
    jobs: options.Jobs = 1,
    scheduler: options.Scheduler = None,
    unit_length: Annotated[
        bool, Option("--unit-length", help="Scale rows to length 1, for stores that do not rank by cosine.")
    ] = False,
) -> None:
    """Map a vector file, or a directory of Parquet parts, into the shared space."""
    from isogloss.formats.files.outputs import check_output

    if not output.is_dir():
        check_output(output, [alignment])
    with open_alignment(alignment) as loaded:
        name = loaded.apply(
            vectors,
            output,
            source,
            words=words,
            key=key,
            column=column,
            jobs=jobs,
            scheduler=scheduler,
            unit_length=unit_length,
        )
    print_stderr(f"Mapped {vectors} as {name}, and wrote {output}.")
