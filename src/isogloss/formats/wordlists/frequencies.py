"""Word frequencies, for vectors whose rows are not in frequency order."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

from isogloss.core.errors import InputError, import_optional
from isogloss.core.keys import Words, normalize_tokens
from isogloss.core.table import NUMBER, WORD_COLUMN, Table, match_names, select_column
from isogloss.core.vector_source import VectorSource
from isogloss.formats.tables.table_io import collect_rows, parse_rows

log = logging.getLogger(__name__)

WORDFREQ_CODES = {"bs": "sh", "hr": "sh", "sr": "sh", "no": "nb", "tl": "fil"}  # the codes that wordfreq uses
RANK_COLUMN, COUNT_COLUMN = r".*rank.*", r".*(count|freq|occurrence).*"
OPTION = "--frequency-columns WORD,COUNT"
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([,.'\s]\d{3})+")


def load_language_ranks(language: str, literal: bool = False) -> dict[str, int] | None:
    """Return the rank of each word of `language` in wordfreq, or None if it is unknown. See `VectorSource.literal`."""
    wordfreq = import_optional("wordfreq", extra="frequencies")
    code = language if literal else WORDFREQ_CODES.get(language.lower(), language.lower())
    if code not in wordfreq.available_languages():
        return None
    return {word: rank for rank, word in enumerate(wordfreq.iter_wordlist(code))}


def make_frequency_key(source: VectorSource) -> Callable[[str], tuple[float, bool]]:
    """Return the sort key of a word by `source.frequencies`: its rank, and whether it is spelled otherwise."""
    assert source.frequencies is not None
    respell: Callable[[str], str] = str
    if isinstance(source.frequencies, Path):
        ranks = Words(_read_frequency_list(source.frequencies, source.frequency_columns, source.legacy_columns))
    elif (language_ranks := load_language_ranks(source.frequencies)) is None:
        raise InputError(f"{source.frequencies!r} is neither a file nor a language that wordfreq knows.")
    else:
        # wordfreq lists Serbian in Latin letters, and Arabic and Hebrew without their vowels.
        preprocess = import_optional("wordfreq.preprocess", extra="frequencies").preprocess_text
        ranks, respell = Words(list(language_ranks)), partial(preprocess, language=source.frequencies.lower())

    def get_sort_key(word: str) -> tuple[float, bool]:
        if (rank := ranks.find_spelling(word)) is None and not source.literal:
            rank = ranks.find(word) if (rank := ranks.row(respell(normalize_tokens([word])[0]))) is None else rank
        return math.inf if rank is None else rank, word not in ranks.exact

    return get_sort_key


def _read_frequency_list(path: Path, requested: Sequence[str], is_legacy: bool) -> list[str]:
    """Return the words of the table `path`, most frequent first: by count, by rank, or else as they are listed."""
    parsed = parse_rows(path)
    table = Table.from_rows(collect_rows(parsed.rows, path), parsed.header, str(path)).split_header(requested)
    names, numeric = table.column_names, [index for index in table.numeric_columns if index < 2 or not is_legacy]
    if not (numeric or requested) and (is_legacy or parsed.delimiter == " " or len(names) < 2):
        return [" ".join(filter(None, cells)) for cells in table.records]
    table = table.split_header(is_header=lambda cells: match_names(cells, WORD_COLUMN))
    names, (word_name, count_name, *_) = table.column_names, (*requested, None, None)
    others = [index for index in range(len(names)) if index not in numeric][:1] or [0]
    word = select_column(path, "words", OPTION, names, word_name, match_names(names, WORD_COLUMN)[:1], others)
    if not (numeric := [index for index in numeric if index != word]) and count_name is None:
        return [cells[word] for cells in table.records]
    ranks = [] if is_legacy else [index for index in numeric if _is_rank(table, index)]
    counts = [index for index in numeric if index not in ranks]
    evidence = match_names(names, COUNT_COLUMN, counts)[:1], counts[:1], match_names(names, RANK_COLUMN), ranks[:1]
    count = select_column(path, "counts", OPTION, names, count_name, *evidence)
    log.info(table.format_selection(words=[word], **{"ranks" if count in ranks else "counts": [count]}))
    scored = []
    for line, cells in zip(table.lines, table.records, strict=True):
        text = re.sub(r"\D", "", cells[count]) if GROUPED_DIGITS.fullmatch(cells[count]) else cells[count]
        if NUMBER.fullmatch(text):
            scored.append((float(text.replace(",", ".")) * (1 if count in ranks else -1), cells[word]))
        elif text and scored:
            raise InputError(f"{path}, line {line}: expected a count, got {text[:30]!r}.")
    return [word for _, word in sorted(scored, key=itemgetter(0))]


def _is_rank(table: Table, index: int) -> bool:
    """Return True if the column `index` is named as a rank, or is unnamed with consecutive values not descending."""
    if match_names(table.column_names, f"{RANK_COLUMN}|{COUNT_COLUMN}", [index]):
        return bool(match_names(table.column_names, RANK_COLUMN, [index]))
    numbers = [int(cells[index]) for cells in table.records if cells[index].isdecimal()]
    is_distinct = len(table.records) - 1 <= len(set(numbers)) > 2
    return is_distinct and max(numbers) - min(numbers) < 1.1 * len(numbers) and numbers != sorted(numbers)[::-1]
