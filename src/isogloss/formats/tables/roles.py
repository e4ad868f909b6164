"""The evidence that identifies a table's column of keys and its column of texts."""

from collections.abc import Collection, Sequence

from isogloss.core.keys import KeyKind
from isogloss.core.table import ID_COLUMN, WORD_COLUMN, match_names, select_column

TEXT_COLUMN = r"(.*\.)?(text|(page_)?content|body|document|passage|sentence|chunk|query|question)s?"


def select_key_column(
    location: object,
    names: Sequence[str],
    samples: Sequence[Sequence[str]],
    requested: str | None,
    nested: Collection[int] = (),
    is_legacy: bool = False,
) -> int | None:
    """Return the index of the column that identifies the rows, or None if none does.

    Args:
        location: The table, as messages name it.
        names: The name of each column that could be the key.
        samples: The first cells of each.
        requested: The caller's choice.
        nested: The indices of nested fields, which are candidates only if no top-level column is.
        is_legacy: Apply the rules of release 0.2.
    """
    distinct = [i for i, cells in enumerate(samples) if len(set(cells)) > 0.9 * len(cells) >= 9 * cells.count("")]
    distinct = [index for index in distinct if index not in nested] or distinct
    leaf_names = [name.rpartition(".")[2] if index in nested else name for index, name in enumerate(names)]
    counters = [[str(number) for number in range(start, start + max(map(len, samples), default=0))] for start in (0, 1)]
    # A column that only counts the rows yields to any other with equal evidence.
    varied = [index for index in distinct if list(samples[index]) not in counters]
    key_name = f"{WORD_COLUMN.pattern}|{ID_COLUMN.pattern}"
    evidence = (
        [] if is_legacy else match_names(names, "custom_id", distinct),  # OpenAI's batch output
        match_names(leaf_names, key_name, varied),
        match_names(leaf_names, key_name, distinct),
        match_names(names, ".*_(id|key)", distinct),
        match_names(names, "|__index.*", varied),  # a pandas index
        [index for index in distinct if not all(map(str.isdigit, samples[index]))],
        varied,
        [index for index in distinct if names[index] or samples[index][0] == "1"],
        [] if distinct else match_names(names, WORD_COLUMN)[:1],
    )
    if requested is None and not any(evidence):
        return None
    return select_column(location, "keys", "--key", names, requested, *evidence)


def classify_keys(name: str, sample: Sequence[str]) -> KeyKind:
    """Return "words" if the column `name` says so or 70% of `sample` is short and has no digit, and else "ids"."""
    word_count = sum(len(key) < 40 and not any(map(str.isdigit, key)) for key in sample)
    return "words" if WORD_COLUMN.fullmatch(name) or word_count > 0.7 * len(sample) else "ids"


def select_text_column(
    location: object, names: Sequence[str], samples: Sequence[Sequence[str]], requested: str | None
) -> int:
    """Return the index of the column of running text: by its name, or else the one whose `samples` have spaces."""
    prose = [i for i, cells in enumerate(samples) if len(match_names(cells, r"(?s).*[^\W\d] .*")) > len(cells) / 2]
    evidence = match_names(names, "text"), match_names(names, TEXT_COLUMN), prose, range(len(names))
    return select_column(location, "texts", "--text-column", names, requested, *evidence)
