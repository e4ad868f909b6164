"""The report, in a real browser."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import isogloss
from tests.spaces import make_encoder_views, make_rotated_spaces, make_rotation

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def page():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS).new_page()


def test_page_works_offline_and_its_table_is_searchable(page, sample, sample_alignment):
    isogloss.write_report(sample_alignment, "report.html", sample[2])
    requests, address = [], Path("report.html").resolve().as_uri()
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    assert "It worked: probably" in page.inner_text(".verdict")
    assert all(len(word) > 1 and word != "the" for word in page.locator("#examples td:first-child").all_inner_texts())
    assert f"{sample_alignment.evaluate(sample[2]).p_at_1:.1%}" in page.inner_text("body")
    assert min(page.locator(part).count() for part in ("circle", "polyline", "#hubs tr", "#bands tr", "#errors tr")) > 2
    page.fill("#search", "Wasser")
    assert page.locator("#translations tbody tr:visible td:first-child").all_inner_texts() == ["water"]
    page.fill("#search", "")
    page.fill("#threshold", "0.8")
    assert min(map(float, page.locator("#translations tr:visible td:nth-child(3)").all_inner_texts())) >= 0.8
    assert requests == [address]


def test_markup_in_words_is_escaped(page):
    a, b, gold = make_rotated_spaces()
    a = isogloss.Vectors([MARKUP, "bad\udcff", *a.words[2:]], a.matrix, MARKUP)
    isogloss.write_report(isogloss.align(a, b), "report.html", [(MARKUP, "b399"), *gold])
    page.goto(Path("report.html").resolve().as_uri())
    assert page.locator("img").count() == 0
    assert MARKUP in page.locator("#translations tbody td").all_inner_texts()


def test_rows_keyed_by_id_show_their_overlap_and_no_words(page, rng):
    old, new = make_encoder_views(500, rng)
    overlaps = []
    for name, rows in {"rotated": old @ make_rotation(48, rng), "other": new, "unrelated": new[::-1]}.items():
        isogloss.write_report(isogloss.align(old, rows, paired=True, method="procrustes"), f"{name}.html")
        page.goto(Path(f"{name}.html").resolve().as_uri())
        assert page.locator("#translations, #hubs").count() == 0
        assert "500 rows" in page.inner_text("body")
        overlaps.append(int(page.inner_text("p strong").rstrip("%")))
    assert overlaps[0] > 80 > overlaps[1] > 30 > 15 > overlaps[2]


def test_migration_report_charts_the_strategies_without_the_vectors(page, rng):
    old, new = make_encoder_views(500, rng)
    queries = [rows[:100] + 0.1 * rng.normal(size=(100, rows.shape[1])) for rows in (old, new)]
    isogloss.migrate(old, new, queries=queries, qrels={str(i): {str(i): 1} for i in range(100)}).save("m.iso")
    isogloss.write_report(alignment := isogloss.load_alignment("m.iso"), "report.html")
    page.goto(Path("report.html").resolve().as_uri())
    assert "word" not in page.inner_text("body").lower()
    gains = [strategy.recall_gain for strategy in alignment.migration.strategies.values()]
    positions = [circle.bounding_box()["x"] for circle in page.locator(".chart").first.locator("circle").all()]
    assert np.corrcoef(gains, positions)[0, 1] > 0.999
    assert page.locator(".chart .target text").first.text_content() == alignment.migration.recommendation
    assert page.locator("#strategies td:first-child").all_inner_texts() == list(alignment.migration.strategies)
