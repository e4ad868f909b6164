"""The report on an alignment."""

from pathlib import Path
from typing import Any

import numpy as np

from isogloss.alignment.records import Migration
from isogloss.alignment.result import Alignment
from isogloss.core.keys import has_word_keys
from isogloss.formats.files.inputs import PathLike
from isogloss.formats.files.outputs import check_output, get_output_format
from isogloss.formats.wordlists.dictionary_reader import DictionaryLike, as_dictionary
from isogloss.report import statistics, strategies
from isogloss.report.rendering import HTML_SUFFIXES, write_page
from isogloss.translation.translator import Translation

# These constants were set by hand.
TRANSLATED_WORD_COUNT = 1000
PLOTTED_WORD_COUNT = 250
LABELLED_WORD_COUNT = 12


def write_report(
    alignment: Alignment,
    path: PathLike,
    dictionary: DictionaryLike | None = None,
    *,
    source: str | None = None,
    target: str | None = None,
) -> None:
    """Write `alignment` to `path` as an offline HTML page. With a test `dictionary`, it also shows accuracy."""
    gold = None if dictionary is None else as_dictionary(dictionary)
    check_output(Path(path), [*alignment.inputs, *([Path(gold.name)] if gold else [])])
    get_output_format(Path(path), HTML_SUFFIXES)
    source, target = alignment.direction(source, target)
    if alignment.migration and alignment.migration.strategies:
        values = _describe_migration(alignment.migration)
    elif not alignment.migration and has_word_keys(*(alignment.vectors(name).vocabulary for name in (source, target))):
        values = _describe_words(alignment, source, target)
    else:
        values = _describe_items(alignment, source, target)
    accuracy = None if gold is None else statistics.Accuracy.from_dictionary(alignment.translator(source, target), gold)
    names, curves = {"source": source, "target": target}, statistics.summarize_stages(alignment.history)
    write_page("page.html", Path(path), alignment=alignment, curves=curves, accuracy=accuracy, **names, **values)


def _describe_migration(migration: Migration) -> dict[str, Any]:
    """Return the template values that compare the strategies of `migration`. They need no vectors."""
    return {
        "translations": [],
        "charts": strategies.build_strategy_charts(migration),
        "table": strategies.build_strategy_table(migration),
        "measurement": strategies.describe_measurement(migration),
        "notes": strategies.list_strategy_notes(migration) + migration.warnings,
    }


def _describe_items(alignment: Alignment, source: str, target: str) -> dict[str, Any]:
    """Return the template values for the spaces `source` and `target`, whose keys are not words."""
    link = alignment.links.get(target) or alignment.links[source]
    overlaps = (
        statistics.compute_neighbour_overlaps(alignment, link) if len(link.matching.one_to_one()) > 1 else np.zeros(1)
    )
    return {
        "translations": [],
        "link": link,
        "overlap": overlaps.mean(),
        "histogram": statistics.compute_histogram(overlaps),
    }


def _describe_words(alignment: Alignment, source: str, target: str) -> dict[str, Any]:
    """Return the template values that show the translations from `source` to `target`."""
    translator = alignment.translator(source, target)
    content, rest = statistics.split_content_words(
        translator.lexicon(TRANSLATED_WORD_COUNT, progress=alignment.progress)
    )
    return {
        "translations": content + rest,
        "examples": statistics.sample_evenly(content, LABELLED_WORD_COUNT),
        "histogram": statistics.compute_histogram(np.array([translation.confidence for translation in content])),
        "hubs": statistics.find_hubs(translator),
        "hub_words": min(statistics.HUB_VOCABULARY_SIZE, len(translator.source.rows)),
        **_build_scatter_plots(alignment, (source, target), statistics.sample_evenly(content, PLOTTED_WORD_COUNT)),
    }


def _build_scatter_plots(alignment: Alignment, names: tuple[str, str], plotted: list[Translation]) -> dict[str, Any]:
    """Return the template values that plot the `plotted` pairs of the spaces `names`, before and after mapping."""
    raw = []
    for side, name in enumerate(names):
        vectors = alignment.vectors(name)
        raw.append(np.array([vectors[str(translation[side])] for translation in plotted]))
    after = statistics.project_pairs(*(alignment.map(rows, name) for rows, name in zip(raw, names, strict=True)))
    points, labelled = np.array(after)[:, :2], [0]
    for _ in range(LABELLED_WORD_COUNT - 1):  # each label goes as far as possible from the earlier ones
        labelled.append(
            int(np.linalg.norm((points[:, None] - points[labelled]) * [0.5, 1], axis=2).min(axis=1).argmax())
        )
    return {
        "plotted": plotted,
        "labelled": labelled,
        "plots": {"Before": statistics.project_pairs(*raw), "After": after},
    }
