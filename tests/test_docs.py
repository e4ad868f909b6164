"""The examples in the README and the manual run."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import isogloss
from tests.texts import make_sentences, make_words, swap_words, write_text

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{name}.md" for name in ("usage", "training", "vecmap-and-muse", "how-to/carry-a-model"))]
ROW_INDICES = np.arange(2000)
COMMAND = re.compile(
    r"^(?:\$ )?isogloss (\S+ .*(?:\.iso|\.vec|supervised).*|(?:methods|train|shift) .*)$", re.MULTILINE
)
ENGLISH = ["water", "old", "house", "music", "war", "bank", "record", "film"]
GERMAN = ["wasser", "alt", "haus", "musik", "krieg", "bank", "platte", "film"]


@pytest.fixture
def docs_files(sample):
    en, de = (side.select(ROW_INDICES) for side in sample[:2])
    third = isogloss.Vectors(de.words, de.matrix[:, ::-1])
    for name, vectors in {"en": en, "de": de, "fr": third, "1900": en, "1950": en, "2000": en}.items():
        isogloss.save_vectors(vectors, f"{name}.vec")
    Path("terms.txt").write_text("water\nold house\nmusic\nwar\nqqq\n", encoding="utf-8")
    for name in ("en-de.tsv", "test.tsv"):
        Path(name).write_text("".join(f"{a}\t{b}\n" for a, b in sample[2]), encoding="utf-8")


def write_corpora():
    """Write texts in two languages that share their other words, and periods in which "record" changes in 1950."""
    english, german = ([*words, *make_words(292)] for words in (ENGLISH, GERMAN))
    later = swap_words(english, (english.index("record"), 100))
    corpora = {"english": english, "german": german, "1900": english, "1950": later, "2000": later}
    for seed, (name, words) in enumerate(corpora.items()):
        write_text(name, make_sentences(words, 4000, seed), file_count=20)
    write_text("corpus.txt", make_sentences(english, 2000, 0))


def run_examples(run_cli, page):
    """Run the commands and then the Python programs of `page`."""
    text = (ROOT / page).read_text(encoding="utf-8")
    lines = COMMAND.findall(text)
    if re.search("isogloss train|shift --text|train_vectors", text):
        write_corpora()
    programs = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert lines or programs
    for line in lines:
        assert run_cli("", *shlex.split(line)).status == 0, line
    for program in programs:
        exec(program, {})


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(docs_files, run_cli, page):
    run_examples(run_cli, page)


def test_glossary_how_to_translates_from_text(docs_files, run_cli):
    run_examples(run_cli, "docs/how-to/glossary.md")
    assert "water,wasser" in Path("final.csv").read_text(encoding="utf-8")


def test_shift_how_to_dates_a_change_in_text(docs_files, run_cli):
    run_examples(run_cli, "docs/how-to/change-over-time.md")
    assert Path("paths.html").read_text(encoding="utf-8").count("Changed between 1900 and 1950") == 1


def test_link_targets_exist():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / (link or page.name)
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], anchor
