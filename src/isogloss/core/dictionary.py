"""Known translations: selecting their two columns, and looking them up in two vocabularies."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Self

from isogloss.core.errors import InputError
from isogloss.core.keys import Keys, normalize_case
from isogloss.core.languages import find_space_columns, parse_language
from isogloss.core.pairs import Pairs
from isogloss.core.table import LIST_SEPARATOR, METADATA_COLUMN, Table, format_names, match_names, select_column

log = logging.getLogger(__name__)

type Finder = Callable[[str], int | None]

SOURCE_COLUMN = r"(source|src|from|old)([ _]?(word|term|id|text))?"
TARGET_COLUMN = r"(target|tgt|trg|to|new|translation|meaning)s?([ _]?(word|term|id|text))?[ _]?\d?"
COLUMN_NAME = rf"{SOURCE_COLUMN}|{TARGET_COLUMN}|(word|term)[ _]?\d?"
ANNOTATION = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)|<[^<>]*>| /[^/]+/")
ALTERNATIVES = re.compile(r"[;,|/\n]")
OPTION = "--pair-columns SOURCE,TARGET"
# These are set by hand. A word below the common rows counts half, since a large vocabulary quotes other languages.
COMMON_ROW_COUNT = 20_000
MAX_REPEAT_COUNT = 10  # in more rows than this, a column with one value is a label and not a word
MIN_SCORE_RATIO = 1.25  # by how much the vocabularies must prefer other columns to override position


@dataclass(frozen=True)
class Dictionary(Table):
    """Translations from one language to another. Iterating yields (word, translation) as they are written.

    Attributes:
        records: Rows of cells, of which two columns hold the words.
        name: What messages call the dictionary.
        lines: The line number of each record. Only records from a file have them, and only those are interpreted.
        header: The column names, if they are known.
        columns: The names or 1-based positions of the source and target columns, if the caller gave them.
    """

    name: str = "the dictionary"
    columns: Sequence[str] = ()

    @classmethod
    def of(cls, entries: Iterable[Sequence[object]] | Mapping[str, object]) -> Self:
        """Return the dictionary of `entries`: pairs of words, or a mapping to one translation or several."""
        if isinstance(entries, Mapping):
            lists = {w: t if isinstance(t, Iterable) and not isinstance(t, str) else [t] for w, t in entries.items()}
            entries = [(word, translation) for word, translations in lists.items() for translation in translations]
        if isinstance(entries, str) or not isinstance(entries, Iterable):
            raise InputError(f"A dictionary must be a file, pairs of words, a mapping or a table, got {entries!r:.80}.")
        pairs = []
        for entry in entries:
            if isinstance(entry, str | Mapping) or not hasattr(entry, "__len__") or len(entry) != 2:
                raise InputError(f"A dictionary entry must be a pair of words, got {entry!r:.80}.")
            pairs.append((str(entry[0]), str(entry[1])))
        return cls(pairs)

    @classmethod
    def from_table(cls, rows: Mapping[int, Sequence[str]], header: Sequence[str] = ()) -> Self:
        """Return the dictionary of `rows` by line number. Without `header`, a row that names columns becomes it."""
        return cls.from_rows(rows, header).split_header(is_header=_is_header)

    @cached_property
    def entries(self) -> list[tuple[str, str]]:
        """The pairs in the columns that are named as source and target, or else the first two that hold words."""
        table, columns = self._select_columns()
        return [pair for _, pair in table._iter_pairs(columns[:2])]

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return iter(self.entries)

    def reversed(self) -> Dictionary:
        """Return the same translations from target to source."""
        table, (source, target, *_) = self._select_columns()
        return replace(table, columns=[str(target + 1), str(source + 1)])

    def resolve(self, source: Keys, target: Keys, exact: bool = False, names: Sequence[str] = ()) -> ResolvedDictionary:
        """Return the entries' rows in two vocabularies, and log how many entries are usable.

        Args:
            source: The words to translate.
            target: Their translations.
            exact: Look up `entries` as they are written, as VecMap does. Otherwise words are also found by their
                normalized forms, and in a file annotations are dropped and a cell may list several words.
            names: The names of the two spaces, which a header may use.

        Raises:
            InputError: No entry is usable, or the columns are ambiguous.
        """
        finders: list[Finder] = [cache(keys.row if exact else keys.find) for keys in (source, target)]
        table, columns = self._select_columns(names, () if exact else finders)
        rows, missing, source_words = [], [], set[int | str]()
        for index, cells in table._iter_pairs(columns):
            for word, translation in _split_entries(cells, finders) if table.lines and not exact else [cells]:
                i, j = finders[0](word), finders[1](translation)
                source_words.add(normalize_case(word) if i is None else i)
                if i is None or j is None:
                    table.check_encoding(index, word + translation)  # undecodable bytes may spell a known word
                    missing.append((word, translation))
                else:
                    rows.append((i, j))
        examples = ", ".join(f"{word[:40]!r} - {translation[:40]!r}" for word, translation in missing[:3])
        if not rows:
            cause = f"no entry has both its words in the vectors, such as {examples}" if examples else "it is empty"
            raise InputError(f"{self.name} has no usable pair: {cause}.")
        pairs = Pairs.of(rows)
        rest = f" Not in the vectors: {examples}{', ...' * (len(missing) > 3)}" * bool(missing)
        log.info(
            f"{table._format_report(columns)} {len(pairs):,} of {len(pairs) + len(missing):,} pairs are usable.{rest}"
        )
        return ResolvedDictionary(pairs, missing, len(source_words))

    def as_given(self, source: Keys, target: Keys, names: Sequence[str] = ()) -> list[tuple[str, str]]:
        """Return the pairs for the spaces `names` as they are written, whether or not their words are known.

        The vocabularies `source` and `target` are not consulted, since corrections are often words that they lack.
        """
        table, columns = self._select_columns(names, is_strict=True)
        indexed_pairs = list(table._iter_pairs(columns))
        for index, (word, translation) in indexed_pairs:
            if source.row(word) is None or target.row(translation) is None:
                table.check_encoding(index, word + translation)
        if table.lines:
            log.info(table._format_report(columns))
        return [pair for _, pair in indexed_pairs]

    def _format_report(self, columns: Sequence[int]) -> str:
        """Return a message prefix with the dictionary's name and, if it has line numbers, the roles of `columns`.

        The first of `columns` holds the words, and the others hold translations.
        """
        return self.format_selection(words=columns[:1], translations=columns[1:]) if self.lines else f"{self.name}:"

    def _iter_pairs(self, columns: Sequence[int]) -> Iterator[tuple[int, tuple[str, str]]]:
        """Yield each record's index with each pair of its cells in the first of `columns` and in another."""
        for (index, cells), column in product(enumerate(self.records), columns[1:]):
            word, translation = pair = cells[columns[0]], cells[column]
            if LIST_SEPARATOR in word or LIST_SEPARATOR in translation:
                pairs = product(word.split(LIST_SEPARATOR), translation.split(LIST_SEPARATOR))
                yield from ((index, pair) for pair in pairs if all(pair))
            elif word and translation:
                yield index, pair

    def _select_columns(
        self, names: Sequence[str] = (), finders: Sequence[Finder] = (), is_strict: bool = False
    ) -> tuple[Dictionary, list[int]]:
        """Return the records that are entries, and the indices of the source column and of each target column.

        The evidence is `self.columns`, the header, the type, the position, and last the vocabularies in `finders`.
        With `is_strict`, position does not decide among several columns under a header.
        """
        if not (self.records and (self.lines or self.header or self.columns)):
            return self, [0, 1]
        table = self if self.columns else self._select_language_pair(names)
        table = table.split_header(self.columns, lambda row: _is_header(row, names, finders)) if self.lines else table
        if self.columns:
            return table, [select_column(self.name, "words", OPTION, table.column_names, c) for c in self.columns]
        named = [find_space_columns(table.header, name, names) for name in names] if len(set(names)) == 2 else [[], []]
        named = [[], []] if set(named[0]) & set(named[1]) else named  # two spaces of one language
        roles = [match_names(table.header, pattern) for pattern in (SOURCE_COLUMN, TARGET_COLUMN)]
        words = [*roles[0], *roles[1]] if all(roles) else table._find_word_columns()
        if any(named) and all(map(parse_language, names)):  # a column of any other language is then the wrong one
            excluded = match_names(table.header, METADATA_COLUMN)
            words = [index for index in words if index not in excluded and not parse_language(table.header[index])]
        unnamed = [index for index in words if index not in named[1] + roles[1]]
        source = select_column(self.name, "words", OPTION, table.column_names, None, named[0], roles[0], unnamed[:1])
        targets = [index for index in named[1] or roles[1] if index != source]
        if not targets:
            others = [index for index in words if index != source][: None if is_strict and table.header else 1]
            targets = [select_column(self.name, "translations", OPTION, table.column_names, None, others)]
        if finders and table.lines and not any(named):
            return table, table._apply_vocabularies([source, *targets], words, finders)
        return table, [source, *targets]

    def _find_word_columns(self) -> list[int]:
        """Return the columns that could hold words. Integers qualify only if too few others do, as in pairs of ids."""
        counts = [len(set(cells) - {""}) for cells in self.sample]
        excluded = match_names(self.header, METADATA_COLUMN)
        varied = [i for i, count in enumerate(counts) if count > (max(counts) > MAX_REPEAT_COUNT)]
        words = [index for index in varied if index not in self.numeric_columns]
        ids = [index for index in varied if index in words or "".join(self.sample[index]).isdigit()]
        languages = [index for index in words if len(words) > 2 and self.header and parse_language(self.header[index])]
        tiers = [index for index in languages if index not in excluded], [i for i in words if i not in excluded], words
        unindexed = ids[1:] if self.records and self.records[0][0] in {"0", "1"} else ids
        return next(columns for columns in (*tiers, unindexed, ids, [0, 1]) if len(columns) >= 2)

    def _select_language_pair(self, names: Sequence[str]) -> Dictionary:
        """Return the entries for the spaces `names` if each row states its two languages, as in DeepL's glossaries."""
        codes = [
            index
            for index, cells in enumerate(self.sample if len(self.sample) > 3 else ())
            if all(re.fullmatch(r"[A-Za-z]{2,3}([-_]\w+)?", cell) and parse_language(cell) for cell in set(cells))
        ]
        words = [i for i in range(len(self.sample)) if i not in codes and i not in self.numeric_columns]
        if len(codes) == 1 and len(set(self.sample[codes[0]])) > 1:
            raise InputError(f"{self.name} has one term and its language in each row. Export it as TBX.")
        if len(codes) != 2 or len(words) < 2:
            return self
        parse, expected = cache(parse_language), tuple(map(parse_language, names))
        stated = [(parse(cells[codes[0]]), parse(cells[codes[1]])) for cells in self.records]
        if not (expected and all(expected)):
            if names and len(listed := {"-".join(map(str, pair)) for pair in stated}) > 1:
                advice = "Name the spaces by language, as in en=PATH"
                raise InputError(f"{self.name} has the language pairs {format_names(sorted(listed))}. {advice}.")
            stated = [expected] * len(stated)  # type: ignore[list-item]
        orders = {expected[::-1]: words[1::-1], expected: words[:2]}
        rows = [
            [cells[i] for i in orders.get(pair, ())] or ["", ""]
            for cells, pair in zip(self.records, stated, strict=True)
        ]
        return replace(self, records=rows, header=("source", "target"))

    def _apply_vocabularies(self, columns: list[int], words: Sequence[int], finders: Sequence[Finder]) -> list[int]:
        """Return `columns`, or those among `words` that the vocabularies clearly prefer, with further translations.

        `finders` look up source and target words. Another pair of columns replaces the first two of `columns` if the
        product of its `_score_column` values is over `MIN_SCORE_RATIO` times their product.
        """
        source, target = ({i: _score_column(self.sample[i], find) for i in {*words, *columns}} for find in finders)
        i, j = max(((i, j) for i in source for j in target if i != j), key=lambda ij: source[ij[0]] * target[ij[1]])
        if source[i] * target[j] <= MIN_SCORE_RATIO * source[columns[0]] * target[columns[1]]:
            i, j = columns[:2]
        elif [j, i] == columns[:2]:
            log.warning(f"{self.name} has the target words before the source words, so its columns were swapped.")
        density = {index: score / max(1, sum(map(bool, self.sample[index]))) for index, score in target.items()}
        further = [
            k for k in words if k > j > i and MIN_SCORE_RATIO * density[k] > density[j] and target[k] > source[k]
        ]
        return [i, j, *further]


@dataclass(frozen=True)
class ResolvedDictionary:
    """A dictionary's usable pairs of rows, its other entries, and its number of distinct source words."""

    pairs: Pairs
    missing: list[tuple[str, str]]
    source_words: int


def _is_header(cells: Sequence[str], names: Sequence[str] = (), finders: Sequence[Finder] = ()) -> bool:
    """Return True if two of `cells` name a column's role, one of the spaces `names`, or a language."""
    labels = {cell.lower() for cell in cells}
    roles = {label for label in labels if re.fullmatch(COLUMN_NAME, label) or label in map(str.lower, names)}
    if len(roles) >= 2:
        return True
    # Loading the names of languages is slow, so skip it for a lower-case row that is an entry.
    is_entry = all(find(cell) is not None for find, cell in zip(finders, cells, strict=False)) if finders else not names
    if is_entry and len(cells) == 2 and all(map(str.islower, cells)):
        return False
    expected = list(map(parse_language, names))
    languages = {label: parse_language(label, expected) for label in labels - roles}
    # A short code is also a common word, so it counts only for the language of a space or among several.
    is_multilingual = len(cells) > 2 and all(map(languages.get, labels - roles))
    codes = {code for label, code in languages.items() if len(label) > 3 or code in expected or is_multilingual}
    count = len(roles) + len(codes - {None})
    return count >= 2 or (count == 1 and bool(match_names(cells, METADATA_COLUMN)))


def _split_cell(cell: str, find: Finder) -> list[str]:
    """Return [`cell`] if `find` knows it, and otherwise the words that it lists, without annotations."""
    if cell.isalnum() or find(cell) is not None:
        return [cell]
    bare = ANNOTATION.sub(" ", ANNOTATION.sub(" ", cell))  # annotations nest
    return list(dict.fromkeys(filter(None, (" ".join(part.split()) for part in ALTERNATIVES.split(bare))))) or [cell]


def _split_entries(cells: tuple[str, str], finders: Sequence[Finder]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of words in two `cells`. Equally many parts between bars are separate entries, as in Ding."""
    parts = [cell.split(" | ") for cell in cells]
    for left, right in zip(*parts, strict=True) if len(parts[0]) == len(parts[1]) else [cells]:
        yield from product(_split_cell(left, finders[0]), _split_cell(right, finders[1]))


def _score_column(cells: Sequence[str], find: Finder) -> float:
    """Return the number of distinct `cells` in which `find` knows a word, counting rare words as half.

    A word is rare if its row index is at least `COMMON_ROW_COUNT`.
    """
    lists = (cell.replace(LIST_SEPARATOR, ";") for cell in set(cells) - {""})
    matches = ([row for word in _split_cell(cell, find) if (row := find(word)) is not None] for cell in lists)
    return sum(1 if min(rows) < COMMON_ROW_COUNT else 0.5 for rows in matches if rows)
