"""From a list of terms to a reviewed sheet, and back in."""

import csv
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

import isogloss
from isogloss.core.keys import Words
from isogloss.formats.wordlists.terms import read_terms
from tests.spaces import make_rotation
from tests.texts import make_words

TERMS = ["Dog", "qqqzzz", "black dog", "=1+1", "<b>", "Dog", "red qqqzzz"]


def read_sheet(name):
    if name.endswith(".xlsx"):
        header, *rows = CalamineWorkbook.from_path(name).get_sheet_by_index(0, load_merged_cells=False).to_python()
        return [dict(zip(header, row)) for row in rows]
    with Path(name).open(encoding="utf-8", newline="") as file:
        if name.endswith(".jsonl"):
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="," if name.endswith(".csv") else "\t"))


@pytest.fixture(scope="module")
def alignment_path(sample, tmp_path_factory):
    """The sample in files, of which only the first 4,000 words were aligned."""
    directory = tmp_path_factory.mktemp("glossary")
    for side in sample[:2]:
        isogloss.save_vectors(side, directory / f"{side.name}.bin")
    spaces = [isogloss.load_vectors(directory / f"{name}.bin", max_words=n) for name, n in [("en", 4000), ("de", None)]]
    isogloss.align(*spaces).save(directory / "en-de.iso")
    return directory / "en-de.iso"


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl", "out.xlsx"])
def test_every_term_gets_a_row_in_order_and_stays_text(alignment_path, run_cli, name):
    Path("terms.txt").write_text("\n".join(TERMS))
    assert run_cli(f"translate {alignment_path} --input terms.txt -o {name}").status == 0
    rows = read_sheet(name)
    prefix = "'" if name.endswith("sv") else ""
    assert [row["source"] for row in rows] == [prefix * term.startswith("=") + term for term in TERMS]
    assert [row["target"] for row in rows[:2]] == ["hund", ""]
    assert (rows[2]["target"].split()[1], rows[2]["note"]) == ("hund", "translated word by word")
    assert all("no vector for 'qqqzzz'" in rows[i]["note"] for i in (1, 6))
    assert not name.endswith(".xlsx") or b"<f>" not in zipfile.ZipFile(name).read("xl/worksheets/sheet1.xml")


def test_term_beyond_the_aligned_words_is_found_in_the_file(alignment_path, sample):
    word, translation = next(pair for pair in [("tomato", "tomaten"), ("rabbit", "kaninchen")] if pair[0] in sample[0])
    alignment = isogloss.load_alignment(alignment_path)
    assert word not in alignment.vectors("en")
    assert translation in [entry.target for entry in alignment.translate(word.upper(), k=10)]
    assert alignment.glossary([word])[0].note == "beyond the words that were aligned"


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.xlsx"])
def test_reviewed_sheet_is_accepted_as_approved_pairs(alignment_path, run_cli, name):
    run_cli(f"translate {alignment_path} -o first.csv dog water qqqzzz", "black hole", "unheard of")
    rows = read_sheet("first.csv")
    rows[0]["target"], rows[2]["target"], rows[3]["target"], rows[4]["target"] = "Köter", "Xyz", "Schwarzes Loch", ""
    reviewed = pd.DataFrame(rows)
    reviewed.to_csv(name, index=False) if name.endswith(".csv") else reviewed.to_excel(name, index=False)
    run_cli(f"translate {alignment_path} --approved {name} -o again.csv DOG water qqqzzz", "black hole", "black dog")
    targets = [row["target"] for row in read_sheet("again.csv")]
    assert (targets[:4], targets[4].split()[1]) == (["Köter", "wasser", "Xyz", "Schwarzes Loch"], "Köter")
    for option in ("", "--mutual", "--one-to-one"):
        run_cli(f"lexicon {alignment_path} --approved {name} -o lexicon.csv --words 2000 --min-confidence 0.9 {option}")
        pairs = [(row["source"], row["target"]) for row in read_sheet("lexicon.csv")]
        assert [pair for pair in pairs if pair[0] in {"dog", "qqqzzz"}] == [("dog", "Köter"), ("qqqzzz", "Xyz")]
    assert isogloss.load_alignment(alignment_path).evaluate(name).covered_words >= 1


def test_exit_status_reports_whether_any_term_was_known(alignment_path, run_cli):
    assert [run_cli(f"translate {alignment_path} {words}").status for words in ("dog qqqzzz", "qqqzzz zzzqqq")] == [
        0,
        2,
    ]


def test_term_without_a_confident_translation_keeps_its_row(alignment_path, run_cli):
    run_cli(f"translate {alignment_path} dog -k 3 --min-confidence 1 -o out.csv")
    assert [(row["source"], row["target"]) for row in read_sheet("out.csv")] == [("dog", "")]


def test_terms_are_read_from_standard_input(alignment_path):
    arguments = [sys.executable, "-m", "isogloss", "translate", alignment_path, "--input", "-", "-k", "1", "--json"]
    entries = json.loads(subprocess.check_output(arguments, input=b"dog\r\nwater\r\n"))
    assert [entry["target"] for entry in entries] == ["hund", "wasser"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "dog\nice cream, soft\n\n#tag\n"),
        ("t.csv", 'dog\n"ice cream, soft"\n#tag\n'),
        ("t.csv", 'Term\ndog\n"ice cream, soft"\n#tag\n'),
        ("t.csv", "My list\nid;note;EN\n1;tree;dog\n2;tree;ice cream, soft\n3;;#tag\n"),
        ("t.tsv", "1\tdog\tx\n2\tice cream, soft\ty\n3\t#tag\tz\n"),
    ],
)
def test_term_column_is_found_in_any_table(name, content):
    Path(name).write_text(content)
    assert read_terms(Path(name), Words(["dog", "tree"]), "en") == ["dog", "ice cream, soft", "#tag"]


@pytest.fixture
def small_alignment(rng):
    """Two files whose row i is a translation pair, of which the first 250 rows of the source were aligned."""
    rows = rng.normal(size=(300, 24))
    source = ["source", "code", "file", "system", "polish", "who", "coup_d_oeil", "May", "may", *make_words(291)]
    target = ["quelle", "code", "datei", "system", "polieren", "wer", "code_datei", "mai", "darf", *make_words(291, 1)]
    source[260], target[260] = "Polish", "polnisch"
    for index, (word, first, second) in enumerate([("quellcode", 0, 1), ("system_der_dateien", 2, 3)], 270):
        target[index], rows[index] = word, rows[first] + rows[second] + rows[index]
    target[280] = "dateien"
    rows[280] = rows[2] + 0.5 * rows[280]
    isogloss.save_vectors(isogloss.Vectors(source, rows), "a.vec")
    spaces = isogloss.load_vectors("a.vec", max_words=250), isogloss.Vectors(target, rows @ make_rotation(24, rng), "b")
    return isogloss.align(*spaces, dictionary=list(zip(source[10:200], target[10:200])), method="procrustes")


def test_phrase_matches_a_compound_before_word_by_word(small_alignment):
    entries = small_alignment.glossary(["source code", "file system", "who system", "coup d’oeil"])
    assert [(entry.target, entry.note) for entry in entries] == [
        ("quellcode", "matched to a compound"),
        ("system_der_dateien", "matched to a compound"),
        ("wer system", "translated word by word"),
        ("code datei", ""),
    ]
    assert [entry.target for entry in small_alignment.glossary(["source code"], k=2)] == ["quellcode", "quelle code"]


def test_exact_spelling_in_the_file_precedes_case_folding(small_alignment):
    entries = small_alignment.glossary(["Polish", "polish", "Source"])
    assert [entry.target for entry in entries] == ["polnisch", "polieren", "quelle"]


def test_approved_pair_does_not_replace_a_word_that_case_distinguishes(small_alignment):
    approved = {"WHO": "Weltgesundheitsorganisation", "May": "Wonnemond", "File": "Akte"}
    entries = small_alignment.glossary(["who", "WHO", "may", "file"], approved=approved)
    assert [entry.target for entry in entries] == ["wer", approved["WHO"], "darf", "Akte"]
    lexicon = {entry.source: entry.target for entry in small_alignment.lexicon(approved=approved)}
    assert (lexicon["who"], lexicon["WHO"], "file" in lexicon) == ("wer", approved["WHO"], False)


def test_rare_word_is_not_read_from_a_modified_file(small_alignment):
    original = isogloss.load_vectors("a.vec")
    assert small_alignment.glossary([original.words[290]])[0].note == "beyond the words that were aligned"
    isogloss.save_vectors(isogloss.Vectors(original.words, original.matrix[::-1]), "a.vec")
    with pytest.raises(isogloss.InputError, match="has changed"):
        small_alignment.glossary([original.words[290]])
