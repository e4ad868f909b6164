"""Which columns of a dictionary, term list, frequency list or ratings file are selected."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import xlsxwriter

from isogloss import Dictionary, InputError, load_dictionary, load_vectors
from isogloss.core.keys import Words
from isogloss.core.table import select_column
from isogloss.formats.wordlists.dictionary_reader import as_dictionary
from isogloss.formats.wordlists.ratings import read_ratings
from isogloss.formats.wordlists.terms import read_terms

ENGLISH, GERMAN = Words(["en", "de", "bank", "court", "km", "h"]), Words(["en", "de", "wirtschaft", "recht", "km", "h"])
PAIRS = [("bank", "Geldinstitut"), ("court", "Gericht")]


def write_file(content, name="x.csv"):
    Path(name).write_text(content)
    return Path(name)


def read_corrections(content, name="x.csv", names=("en", "de"), **options):
    return load_dictionary(write_file(content, name), **options).as_given(ENGLISH, GERMAN, names)


def test_selector_takes_the_strongest_evidence_and_lists_a_tie():
    names = ["id", "Text", "text"]
    assert [select_column("t", "keys", "--key", names, name, [0]) for name in (None, "text", "ID", "2")] == [0, 2, 0, 1]
    assert select_column("t", "keys", "--key", names, None, [], [1], [0, 2]) == 1
    with pytest.raises(InputError, match=r"any of 'id', 'text' could hold the keys\. Choose one with --key"):
        select_column("t", "keys", "--key", names, None, [], [0, 2], [1])


@pytest.mark.parametrize(
    "content",
    [
        "English,German,Field\nbank,Geldinstitut,Wirtschaft\ncourt,Gericht,Recht\n",
        "bank,Geldinstitut,Wirtschaft\ncourt,Gericht,Recht\n",
        "Fach;Deutsch;Englisch\nWirtschaft;Geldinstitut;bank\nRecht;Gericht;court\n",
        "de-DE,en-US\nGeldinstitut,bank\nGericht,court\n",
        "Term [fr],Description [de],Term [de],Term [en]\nbanque,a,Geldinstitut,bank\ncour,b,Gericht,court\n",
        "bank,banque,EN,FR\nbank,Geldinstitut,EN,DE\nGericht,court,DE,EN\n",
        "bank,Geldinstitut,EN,DE\ncourt,Gericht,EN,DE\n",
        "source,target,correct\nbank,Geldinstitut,yes\nbank,Ufer,No\ncourt,Gericht,\n",
        "note,translation,term\nx,Geldinstitut,bank\ny,Gericht,court\n",
    ],
)
def test_corrections_are_selected_without_the_vocabularies(content):
    assert read_corrections(content) == PAIRS


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        ("English,French\nbank,banque\ncourt,cour\n", ("en", "de"), "no column of translations"),
        ("German,Field\nGericht,Recht\nBank,Geld\n", ("en", "de"), "no column of words"),
        ("English,French,German\nbank,banque,Bank\ncourt,cour,Gericht\n", ("a", "b"), "'French', 'German' could"),
        ("bank,banque,EN,FR\nbank,Bank,EN,DE\n", ("a", "b"), "language pairs 'en-de', 'en-fr'"),
        ("ID|DOMAIN|CODE|TERM\n1|law|en|court\n1|law|de|Gericht\n", ("en", "de"), "Export it as TBX"),
    ],
)
def test_ambiguous_corrections_are_rejected(content, names, message):
    with pytest.raises(InputError, match=message):
        read_corrections(content, names=names)


@pytest.mark.parametrize("columns", [("Begriff", "wort"), ("3", "2")])
def test_columns_can_be_named(columns):
    rows = "Fach,Wort,Begriff\n" * (columns[0] != "3") + "x,Geldinstitut,bank\ny,Gericht,court\n"
    assert read_corrections(rows, columns=columns) == PAIRS


@pytest.mark.parametrize("first_row", ["es\tit", "English\tEnglisch", "Comment\tCommentaire", "Polish\tpolieren"])
def test_first_row_is_an_entry_without_evidence_of_a_header(first_row):
    assert read_corrections(f"{first_row}\nbank\tBank\n")[0] == tuple(first_row.split("\t"))


def test_language_codes_match_spaces_named_after_files():
    assert read_corrections("fr,de,it,en\nrive,Ufer,riva,bank\n", names=("wiki.en", "cc.de.300")) == [("bank", "Ufer")]
    assert read_corrections("german,english\nUfer,bank\n") == [("bank", "Ufer")]


def test_corrections_of_one_word_keep_their_columns():
    pairs = [("bank", target) for target in ("Bank", "Ufer", "Kasse", "Damm")]
    assert read_corrections("".join(f"{a},{b},on {b}\n" for a, b in pairs)) == pairs


def test_selection_and_skipped_rows_are_reported(caplog):
    caplog.set_level(logging.INFO)
    read_corrections("English,German\nbank,Geldinstitut\ntree,\ncourt,Gericht\n")
    report = "3 rows from line 2; words in 'English', translations in 'German'; skipped 1 without them (line 3)"
    assert report in caplog.text


@pytest.mark.parametrize("convert", [list, dict, pd.DataFrame])
def test_python_values_are_not_reinterpreted(convert):
    pairs = [("source", "target"), ("km/h", "km/h"), ("recht", "court"), ("wirtschaft", "bank"), ("h", "h")]
    resolved = as_dictionary(convert(pairs)).resolve(ENGLISH, GERMAN, names=("en", "de"))
    assert (resolved.missing, len(resolved.pairs)) == (pairs[:4], 1)
    assert list(Dictionary.of(pairs).reversed()) == [pair[::-1] for pair in pairs]


@pytest.mark.parametrize(
    "document",
    [
        {"en": ["bank", "court"], "de": ["Geldinstitut", "Gericht"]},
        [{"translation": {"de": target, "en": source}} for source, target in PAIRS],
        {"bank": ["Geldinstitut"], "court": ["Gericht"]},
    ],
)
def test_json_shapes_give_pairs(document):
    assert read_corrections(json.dumps(document), "x.json") == PAIRS


def test_hidden_sheet_is_ignored():
    with xlsxwriter.Workbook("x.xlsx") as workbook:
        visible, hidden = workbook.add_worksheet(), workbook.add_worksheet()
        visible.write_row(0, 0, PAIRS[0]), hidden.write_column(0, 0, ["a"] * 9), hidden.hide()
    assert list(load_dictionary("x.xlsx")) == PAIRS[:1]


def test_tbx_version_3_gives_synonyms_without_deprecated_terms():
    content = """<tbx xmlns="urn:iso:std:iso:30042:ed-2"><text><body><conceptEntry>
      <langSec xml:lang="de-DE"><termSec><term>Geldinstitut</term></termSec><termSec><term>Bank</term></termSec>
        <termSec><term>Kasse</term><termNote type="usageStatus">deprecatedTerm-admn-sts</termNote></termSec></langSec>
      <langSec xml:lang="en"><termSec><term>bank</term></termSec></langSec>
    </conceptEntry></body></text></tbx>"""
    assert read_corrections(content, "x.tbx") == [("bank", "Geldinstitut"), ("bank", "Bank")]
    for name in ("x.xml", "x.tmx"):
        with pytest.raises(InputError, match="is XML"):
            read_corrections('<?xml version="1.0"?>\n<tmx><body/></tmx>', name)


def test_commands_write_tbx_and_take_pair_columns(saved_alignment, run_cli):
    write_file("x,y,z\n<b> & c,note,a3\n")
    assert run_cli("translate a-b.iso a3 a5 --approved x.csv --pair-columns z,x -o x.tbx").status == 0
    assert ElementTree.parse("x.tbx").getroot().tag == "martif"
    assert list(load_dictionary("x.tbx")) == [("a3", "<b> & c"), ("a5", "b5")]
    assert run_cli("lexicon a-b.iso --words 20 -o y.tbx").status == 0
    assert json.loads(run_cli("evaluate a-b.iso y.tbx --json").out)["covered_words"] == 20


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.txt", "word\nhouse\nsource\tof a river\ncar\n"),
        ("x.txt", "word\tof a text\nhouse\nsource\ncar\n"),
        ("x.csv", "Deutsch,English\nWort,word\nHaus,house\nQuelle,source\nAuto,car\n"),
    ],
)
def test_term_list_loses_no_row(name, content):
    assert read_terms(write_file(content, name), ENGLISH, "en") == ["word", "house", "source", "car"]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("1\tand\t90\n2\tthe\t50\n3\tof\t7\n", ()),
        ("rank,word\n2,the\n1,and\n3,of\n", ()),
        ("the\t2\nand\t1\nof\t3\n", ()),
        ("id,word,pos,count\n7,the,DT,50\n90,of,IN,7\n3,and,CC,90\n", ()),
        ("and 3\nthe 2\nof 1\n", ()),
        ("word,pos\nand,CC\nthe,DT\nof,IN\n", ()),
        ("a,b,c,d\nx,the,1,50\ny,of,70,7\nz,and,9,90\n", ("b", "d")),
    ],
)
def test_frequency_list_is_sorted_by_count_or_rank(content, columns):
    vectors = write_file("of 1 2\nthe 3 4\nand 5 6\n", "x.vec")
    assert load_vectors(vectors, frequencies=write_file(content), frequency_columns=columns).words == [
        "and",
        "the",
        "of",
    ]


def test_ratings_are_found_past_other_columns_and_checked():
    header = "id,word2,word1,POS,SimLex999,conc\n"
    assert read_ratings(write_file(f"{header}1,old,new,A,1.5,2\n"), "utf-8", False) == [("new", "old", 1.5)]
    with pytest.raises(InputError, match="line 2: expected two words and a rating, got 'n/a'"):
        read_ratings(write_file(f"{header}1,old,new,A,n/a,2\n2,a,b,A,1,2\n"), "utf-8", False)


def test_word2vec_and_a_plain_dictionary_import_no_table_library():
    write_file("dog 1 2\ncat 3 4\n", "x.vec"), write_file("dog\tcat\ncat\tdog\n", "x.tsv")
    script = (
        "import isogloss, sys; keys = isogloss.load_vectors('x.vec').vocabulary;"
        "isogloss.load_dictionary('x.tsv').resolve(keys, keys, names=('en', 'de'));"
        "print({'pyarrow', 'babel', 'python_calamine'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
