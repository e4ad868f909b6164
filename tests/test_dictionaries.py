"""Dictionaries as people and spreadsheets save them, and lexicons as spreadsheets open them."""

import csv
import json
import logging
import unicodedata
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isogloss import Dictionary, InputError, load_dictionary
from isogloss.core.keys import Ids, Words
from isogloss.formats.wordlists.dictionary_reader import as_dictionary
from isogloss.translation.translator import Translation, write_lexicon

ENGLISH = Words(["dog", "Apple", "apple", "ice cream", "new_york", "coffee", "Berlin", "source"])
GERMAN = Words(["hund", "Apple", "apfel", "eis", "new york", "café", "Berlin", "quelle"])


def read_row_pairs(content):
    Path("d.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    pairs = load_dictionary("d.txt").resolve(ENGLISH, GERMAN).pairs
    return list(zip(pairs.source.tolist(), pairs.target.tolist()))


@pytest.mark.parametrize(
    "content",
    [
        "dog\thund\napple\tapfel\ncoffee\tcafé\n",
        "dog hund\napple  apfel \ncoffee café",
        "dog hund\napple\tapfel\ncoffee café",
        "dog,hund\r\napple, apfel\r\ncoffee,café\r\n",
        "dog;hund\rapple;apfel\rcoffee;café\r",
        '\ufeff"dog","hund"\n"apple","apfel"\n,\n"coffee","café"\n',
        "English,German\ndog,hund\napple,apfel\ncoffee,café\n",
        "My list, second draft\n\nsource\ttarget\ndog\thund\n\napple\tapfel\nlonely\ncoffee\tcafé\n\n",
        "sep=;\ndog;hund;0,9;pets, animals\napple;apfel;0,8;\ncoffee;café;0,7;\n",
        "dog hund 0.9\napple apfel 0.8\ncoffee café 0.7\n",
        "\tdog\thund\n\tapple\tapfel\n\tcoffee\tcafé\n",
        "Dog\tHUND\napple\tApfel\nCoffee\tCAFÉ\n",
        unicodedata.normalize("NFD", "dog\thund\napple\tapfel\ncoffee\tcafé\n"),
        "hund\tdog\napfel\tapple\ncafé\tcoffee\n",
    ],
)
def test_variant_equals_clean_file(content):
    assert read_row_pairs(content) == [(0, 0), (2, 2), (5, 5)]


def test_exact_case_precedes_case_folding():
    assert read_row_pairs("Apple\tApple\napple\tapfel\nberlin\tberlin\n") == [(1, 1), (2, 2), (6, 6)]


@pytest.mark.parametrize("separator", "\t,;")
def test_phrases_match_with_any_delimiter_but_space(separator):
    assert read_row_pairs("ice cream|eis\nnew york|new york\n".replace("|", separator)) == [(3, 3), (4, 4)]


def test_phrase_among_space_separated_pairs_is_skipped_by_line(caplog):
    assert read_row_pairs("dog hund\nice cream eis\napple apfel\n") == [(0, 0), (2, 2)]
    assert "d.txt, line 2: 'ice cream eis' has more than two words" in caplog.text


def test_usable_pair_count_is_logged_with_examples(caplog):
    caplog.set_level(logging.INFO)
    assert read_row_pairs("dog\thund\naple\tapfel\ncoffee\tcafé\n") == [(0, 0), (5, 5)]
    assert "2 of 3 pairs are usable. Not in the vectors: 'aple' - 'apfel'" in caplog.text


def test_swapped_columns_are_reported(caplog):
    read_row_pairs("hund\tdog\napfel\tapple\n")
    assert "columns were swapped" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\tkatze\n", "d.txt has no usable pair.*'cat' - 'katze'"),
        ("dog\napple\n", "d.txt, line 1: .* one column"),
        ("\n", "d.txt has no usable pair"),
        ("dog\thund\ncoffee\tcafé\n".encode("cp1252"), "d.txt, line 2: the text is not UTF-8"),
        ("dog\thund\n".encode("utf-16"), "d.txt, line 1: this is not UTF-8"),
        ("ice cream eis\nnew york new york\n", "d.txt, line 1.*Separate the columns with tabs"),
    ],
)
def test_unusable_file_raises_input_error(content, message):
    with pytest.raises(InputError, match=message):
        read_row_pairs(content)


def test_mapping_gives_one_pair_per_translation():
    assert list(Dictionary.of({"a": "x", "b": ["y", "z"]})) == [("a", "x"), ("b", "y"), ("b", "z")]
    with pytest.raises(InputError, match="pair of words"):
        Dictionary.of(["ab"])


words = st.text(list("=+-@'\",;a1é\udcff|"), min_size=1, max_size=5) | st.sampled_from(["a b", "\xa0", "source"])


@pytest.mark.parametrize(("name", "separator"), [("x.tsv", "\t"), ("x.csv", ",")])
@given(pairs=st.lists(st.tuples(words, words), min_size=1, max_size=6))
def test_lexicon_runs_no_formula_and_reads_back(name, separator, pairs):
    write_lexicon([Translation(*pair, 0.5, 0.25) for pair in pairs], Path(name))
    with Path(name).open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        table = list(csv.reader(file, delimiter=separator))
    assert len(table) == len(pairs) + 1
    assert not any(cell.startswith(tuple("=+-@")) for row in table for cell in row[:2])
    assert list(load_dictionary(name)) == pairs


WORDS, OTHERS = ([a + b + c for a in letters for b in letters for c in letters][::-1] for letters in ("bdae", "rstu"))
PAIRS = list(zip(WORDS, OTHERS))


def resolve_pairs(dictionary, words=WORDS, others=OTHERS):
    found = as_dictionary(dictionary).resolve(Words(words), Words(others), names=("en", "de"))
    return list(zip(found.pairs.source.tolist(), found.pairs.target.tolist())), found.source_words


EVERY_PAIR = [(i, i) for i in range(64)], 64


@pytest.mark.parametrize(
    ("header", "line"),
    [
        (",en,de\n", "{i},{a},{b}\n"),
        ("", "{i} {a} {b}\n"),
        ("", "eng\t{a}\tdeu\t{b}\n"),
        ("# my glossary, version 2\nEnglish\tGerman\n", "{a}\t{b}\n"),
        ("english;german\n", "{a};{b}\n"),
        ("de,note,en\n", "{b},seen {i} times,{a}\n"),
        ("", "{a} [coll.]\t{b} {{m}} (of a {{f}} kind)\tnoun\n"),
        ("", "{a}\trare; {b}\n"),
        ("", '{a},"rare\n{b}",noun\n'),
        ("# Version :: 1.9\n", "{a} | odd{i} :: {b} {{f}} | rare {{pl}}\n"),
    ],
)
def test_word_columns_are_found_among_other_columns(header, line):
    Path("d.txt").write_text(header + "".join(line.format(i=i, a=a, b=b) for i, (a, b) in enumerate(PAIRS)))
    assert resolve_pairs("d.txt") == (EVERY_PAIR[0], 128 if "odd" in line else 64)


def test_further_columns_hold_further_translations_unless_they_are_notes():
    Path("d.csv").write_text(
        "".join(f"{a},{b},{OTHERS[i - 1] * (i % 2)},{OTHERS[i % 2]}\n" for i, (a, b) in enumerate(PAIRS))
    )
    assert sorted(resolve_pairs("d.csv")[0]) == sorted([*EVERY_PAIR[0], *((i, i - 1) for i in range(1, 64, 2))])


@pytest.mark.parametrize(
    "content", [dict(PAIRS), {a: [b] for a, b in PAIRS}, PAIRS, [{"a": a, "b": b} for a, b in PAIRS]]
)
def test_json_shapes_resolve_to_all_pairs(content):
    Path("d.json").write_text(json.dumps(content))
    assert resolve_pairs("d.json") == EVERY_PAIR


@pytest.mark.parametrize("name", ["d.xlsx", "d.jsonl", "d.json", "d.csv.gz"])
def test_lexicon_in_any_format_is_a_dictionary(name):
    write_lexicon([Translation(*pair, 0.5, 0.25) for pair in PAIRS], Path(name))
    assert resolve_pairs(name) == EVERY_PAIR


def test_data_frames_resolve_to_all_pairs():
    assert resolve_pairs(pd.DataFrame(PAIRS)) == resolve_pairs(pl.DataFrame({"de": OTHERS, "en": WORDS})) == EVERY_PAIR


@pytest.mark.parametrize("form", ["\u2581{}", "\u0120{}", "{}_NOUN", "{}|VERB", "/c/en/{}", "{}</w>"])
def test_words_are_found_in_tagged_vocabularies(form):
    assert resolve_pairs(PAIRS, [form.format(word) for word in WORDS]) == EVERY_PAIR


@pytest.mark.parametrize(
    ("typed", "vocabulary"),
    [
        ("İstanbul", ["x", "istanbul"]),
        ("IŞIK", ["x", "ışık"]),
        ("ёлка", ["x", "елка"]),
        ("Всё", ["все", "всё"]),
        ("dog", ["dog", "\u2581dog"]),
        ("über", ["x", "\u0120Ã¼ber"]),
        ("New York", ["x", "New::York_PROPN"]),
    ],
)
def test_words_are_found_by_normalized_form(typed, vocabulary):
    assert Words(vocabulary).find(typed) == 1


def test_ids_are_equal_only_if_identical():
    assert [Ids(["A1", "a1"]).find(key) for key in ("a1", "A1 ", "A1")] == [1, None, 0]
