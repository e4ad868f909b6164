"""Short summaries of an alignment for display: example pairs, and an HTML table for notebooks."""

import html

import numpy as np

from isogloss.alignment.model import AlignmentModel
from isogloss.alignment.resources import LazyResources
from isogloss.core.keys import normalize_case
from isogloss.normalize import UNIT, apply_transform

# Both are set by hand.
EXAMPLE_POOL_SIZE = 600  # matched pairs from which examples are chosen
SKIPPED_PAIR_DIVISOR = 50  # the most frequent 1/50 of the pairs are mostly punctuation and function words


def select_example_pairs(resources: LazyResources, name: str, count: int) -> list[tuple[str, str]]:
    """Return up to `count` frequent, high-cosine (partner's word, word) pairs from the matching of the space `name`.

    They come from the `EXAMPLE_POOL_SIZE` pairs that follow the most frequent 1 / `SKIPPED_PAIR_DIVISOR` of the
    matching. Pairs of identical words are used only if there are no others.
    """
    link, spaces = resources.model.links[name], resources.model.spaces
    source, target = resources.get_vectors(link.partner), resources.get_vectors(name)
    pairs = link.matching[np.argsort(link.matching.source, kind="stable")].one_to_one()
    pairs = pairs[len(pairs) // SKIPPED_PAIR_DIVISOR :][:EXAMPLE_POOL_SIZE]
    source_rows = apply_transform(spaces[link.partner].transform + UNIT, source.rows[pairs.source])
    target_rows = apply_transform(spaces[name].transform + UNIT, target.rows[pairs.target])
    pairs = pairs[np.argsort(-np.vecdot(source_rows, target_rows))]
    examples = [(source.vocabulary[i], target.vocabulary[j]) for i, j in zip(pairs.source, pairs.target, strict=True)]
    examples = [(a, b) for a, b in examples if normalize_case(a) != normalize_case(b) and a.isalpha()] or examples
    return examples[:: max(1, len(examples) // (2 * count))][:count]


def render_html_table(model: AlignmentModel) -> str:
    """Return an HTML table with the size and the verdict of each space of `model`. All text is escaped."""
    rows = [("Space", "Words", "Dimensions", "Verdict")] + [
        (
            name,
            f"{space.words:,}",
            str(space.dimensions),
            str(link.verdict) if (link := model.links.get(name)) else "pivot",
        )
        for name, space in model.spaces.items()
    ]
    html_rows = ("".join(f"<{'td' if i else 'th'}>{html.escape(cell)}" for cell in row) for i, row in enumerate(rows))
    caption = html.escape(f"Alignment by {model.provenance.method}, {len(model.provenance.history)} iterations")
    return f"<table><caption>{caption}</caption><tr>{'<tr>'.join(html_rows)}</table>"
