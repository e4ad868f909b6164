"""A change of encoder: the figures for each strategy, the recommendation, input checks, and serving."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from onnx.reference import ReferenceEvaluator

import isogloss
from isogloss import InputError, Vectors
from isogloss.formats.wordlists.qrels import read_qrels
from isogloss.migration import candidates
from isogloss.migration.advice import recommend_strategy
from isogloss.migration.assessment import Assessor, cross_validate_choice
from isogloss.migration.metrics import RelevanceLabels
from isogloss.starts.clusters import match_centres
from tests.spaces import make_encoder_views, make_latent_vectors, make_rotated_spaces, make_rotation, normalize_rows
from tests.test_neighbours import compute_dense_scores

ROW_COUNT, QUERY_COUNT = 2500, 300
DATA = Path(__file__).with_name("data")


def make_table(rows, ids):
    return pd.DataFrame({"id": [f"doc-{i}" for i in ids], "shelf": np.int8(np.asarray(ids) % 7), "v": list(rows[ids])})


def make_sample(rows, ids):
    return Vectors(map(str, ids), rows[ids])


def search_densely(queries, rows, k=10):
    return np.argsort(-queries @ normalize_rows(rows).T, axis=1, kind="stable")[:, :k]


def compute_overlap(actual, expected):
    return np.mean([len(np.intersect1d(a, b)) / 10 for a, b in zip(actual, expected)])


def compute_recall(rankings):
    """Return recall@10, where the one relevant row of query i is row i."""
    return np.mean((rankings[:, :10] == np.arange(len(rankings))[:, None]).any(axis=1))


def rank_by_each_strategy(alignment, data):
    def search(**options):
        return alignment.search(data.new_queries, **options).rows

    def embed_documents(keys):
        return data.new[[int(key.removeprefix("doc-")) for key in keys]]

    return {
        "old": search_densely(data.old_queries, data.old),
        "mapped": search(),
        "fused": search(old_rows=data.old_queries),
        "rescored": search(old_rows=data.old_queries, rescore=embed_documents),
        "new": search_densely(data.new_queries, data.new),
    }


@pytest.fixture(scope="module")
def data():
    """An index and queries under a noisy old encoder and a better new one. Row i answers query i."""
    rng = np.random.default_rng(0)
    latent = make_latent_vectors(ROW_COUNT, 24, rng)
    latent = np.r_[latent, latent[:QUERY_COUNT] + 0.7 * latent.std(axis=0) * rng.normal(size=(QUERY_COUNT, 24))]
    views = (
        np.pad(latent, [(0, 0), (0, 8)]) + noise * latent.std() * rng.normal(size=(len(latent), 32)) + 0.05
        for noise in (0.55, 0.25)
    )
    (old, old_queries), (new, new_queries) = (
        np.split(normalize_rows(view @ make_rotation(32, rng)), [ROW_COUNT]) for view in views
    )
    qrels = {str(i): {str(i): 1} for i in range(QUERY_COUNT)}
    sample = rng.permutation(ROW_COUNT)[:800]
    queries = old_queries, new_queries
    return SimpleNamespace(
        old=old, new=new, old_queries=old_queries, new_queries=new_queries, queries=queries, qrels=qrels, sample=sample
    )


@pytest.fixture(scope="module")
def upgrade(data):
    return isogloss.migrate(data.old, make_sample(data.new, data.sample), queries=data.queries, qrels=data.qrels)


@pytest.fixture
def migration_files(data):
    make_table(data.old, np.arange(ROW_COUNT)).to_parquet("old.parquet")
    make_table(data.new, data.sample).to_parquet("new.parquet")
    np.save("q-old.npy", data.old_queries), np.save("q-new.npy", data.new_queries)
    labels = "".join(f"{i}\tdoc-{i}\t1\n" for i in range(QUERY_COUNT))
    Path("qrels.tsv").write_text("query-id\tcorpus-id\tscore\n" + labels)


@pytest.mark.parametrize("keep", ["old", "new"])
def test_figures_equal_dense_search_when_every_row_is_embedded(data, keep, monkeypatch):
    monkeypatch.setattr("isogloss.formats.vectors.stream.BLOCK_BYTES", 4 * 32 * 300)
    monkeypatch.setattr(candidates, "MIN_SEARCH_ROWS", 700)
    monkeypatch.setattr("isogloss.migration.assessment.cross_validate_choice", choose_on_all_queries)
    alignment = isogloss.migrate(data.old, data.new, keep=keep, queries=data.queries, qrels=data.qrels)
    rankings = rank_by_each_strategy(alignment, data)
    for name, strategy in alignment.migration.strategies.items():
        expected = compute_recall(rankings[name]), compute_overlap(rankings[name], rankings["new"]), False
        assert (strategy.recall_at_10, strategy.overlap_at_10, strategy.is_estimated) == pytest.approx(expected)
    coverages = (
        compute_overlap(alignment.search(data.new_queries, alignment.migration.fetch - i).rows, rankings["new"])
        for i in (0, 1)
    )
    assert next(coverages) >= 0.9 - 1e-9 > next(coverages)


def choose_on_all_queries(choose, quality):
    return np.full(quality.shape[-1], choose(quality)), choose(quality)


def test_no_query_takes_part_in_choosing_its_own_setting():
    quality = np.array([np.full(10, 0.1), np.eye(10)[3] * 9])
    choices, final_choice = cross_validate_choice(lambda columns: int(columns.mean(axis=1).argmax()), quality)
    assert (choices.tolist(), final_choice) == ([1, 1, 1, 0, 1, 1, 1, 1, 0, 1], 1)


@pytest.mark.parametrize("keep", ["old", "new"])
def test_intervals_from_a_sample_hold_the_truth(migration_files, data, run_cli, keep):
    options = f"--keep {keep} --queries q-old.npy q-new.npy --qrels qrels.tsv --json"
    reported = json.loads(run_cli(f"migrate old.parquet new.parquet -o m.iso {options}").out)
    alignment = isogloss.load_alignment("m.iso")
    rankings = rank_by_each_strategy(alignment, data)
    assert list(reported["strategies"]) == list(rankings)
    for name, ranking in rankings.items():
        truths = {"recall_at_10": compute_recall(ranking), "overlap_at_10": compute_overlap(ranking, rankings["new"])}
        for field, truth in truths.items():
            low, high = reported["strategies"][name]["intervals"][field]
            assert high - 0.2 < low <= truth <= high, (name, field)
    fetched = alignment.search(data.new_queries, reported["fetch"]).rows
    assert compute_overlap(fetched, rankings["new"]) == pytest.approx(0.9, abs=0.05)
    assert (alignment.names, alignment.kept, alignment.migration.advice) == (["old", "new"], keep, reported["advice"])


def test_without_labels_only_agreement_is_reported(migration_files, data, run_cli):
    outcome = run_cli("migrate old.parquet new.parquet -o m.iso")
    assert ("quality is unknown" in outcome.out, "Recall" in outcome.out) == (True, False)
    alignment = isogloss.load_alignment("m.iso")
    assert [strategy.recall_at_10 for strategy in alignment.migration.strategies.values()] == [None] * 5
    rows = np.setdiff1d(np.arange(ROW_COUNT), data.sample)[:500]
    actual, expected = alignment.search(data.new[rows], 11).rows, search_densely(data.new[rows], data.new, 11)
    truth = np.mean([len(set(a) & set(b[1:])) / 10 for a, b in zip(actual, expected)])
    assert alignment.migration.overlap_at_10 == pytest.approx(truth, abs=0.08)


def test_estimates_hold_for_a_clustered_index(rng):
    latent = rng.normal(size=(15, 32))[rng.integers(15, size=9200)] + 0.5 * rng.normal(size=(9200, 32))
    old, new = (np.float32(latent + 0.25 * rng.normal(size=latent.shape)) for _ in range(2))
    alignment = isogloss.migrate(old[:9000], make_sample(new, np.arange(600)), queries=(old[9000:], new[9000:]))
    truth = compute_overlap(alignment.search(new[9000:]).rows, search_densely(new[9000:], new[:9000]))
    low, high = alignment.migration.strategies["mapped"].intervals["overlap_at_10"]
    assert low <= truth <= high
    assert alignment.migration.overlap_at_10 == pytest.approx(truth, abs=0.06)


def test_sampled_rows_outside_the_pool_represent_at_most_ten_rows():
    is_extra = np.array([[False] * 10, [False] * 7 + [True] * 3, [True] * 10])
    index, sample = SimpleNamespace(distinct_rows=range(400)), SimpleNamespace(rows=range(100))
    assessor = SimpleNamespace(pool=SimpleNamespace(is_extra=is_extra), grades=0, index=index, sample=sample)
    weights = Assessor._compute_rank_weights(assessor, np.tile(np.arange(10), (3, 1)))
    assert weights.tolist() == [[1] * 10, [1] * 7 + [3, 0, 0], [4, 4, 2] + [0] * 7]


@pytest.mark.parametrize(
    ("fused_interval", "new_interval", "expected"),
    [
        ((0.018, 0.034), (-0.03, 0.02), "fused"),
        ((0.002, 0.018), (-0.03, 0.02), "old"),
        ((0.002, 0.018), (-0.02, 0.03), "fused"),
        ((0.018, 0.034), (-0.09, -0.01), "old"),
    ],
)
def test_measured_gain_of_fusion_outweighs_an_uncertain_estimate(upgrade, fused_interval, new_interval, expected):
    intervals = {"mapped": (-0.06, -0.04), "fused": fused_interval, "rescored": new_interval, "new": new_interval}
    strategies = {
        name: replace(upgrade.migration.strategies[name], ndcg_gain=np.mean(ends), intervals={"ndcg_gain": ends})
        for name, ends in intervals.items()
    }
    assert recommend_strategy(strategies, 50)[0] == expected


def test_recommendation_distinguishes_an_upgrade_from_a_downgrade(data, upgrade):
    strategies = upgrade.migration.strategies
    assert upgrade.migration.recommendation == "rescored"
    assert strategies["old"].recall_at_10 + 0.015 < strategies["fused"].recall_at_10 < strategies["new"].recall_at_10
    calls = [(strategy.encoder_calls_per_query, strategy.encoder_calls_once) for strategy in strategies.values()]
    assert calls == [(1, 0), (1, 0), (2, 0), (2 + upgrade.migration.rescore_depth, 0), (1, ROW_COUNT - 800)]
    sample = make_sample(data.old, data.sample)
    downgrade = isogloss.migrate(data.new, sample, queries=data.queries[::-1], qrels=data.qrels).migration
    assert (downgrade.recommendation, "the new encoder is worse" in downgrade.advice) == ("old", True)


def test_verdict_and_sample_advice_follow_the_evidence(rng):
    old, new = make_encoder_views(800, rng)
    exact = isogloss.migrate(old, old @ make_rotation(48, rng) * np.geomspace(1, 0.05, 48) + 0.1, keep="new").migration
    assert (exact.overlap_at_10 > 0.99, exact.more_pairs_would_help) == (True, False)
    assert isogloss.migrate(old[:50], new[:50]).migration.more_pairs_would_help
    assert not isogloss.migrate(old, new[::-1]).verdict.ok


def test_metrics_equal_their_definitions_for_graded_and_absent_documents():
    labels = RelevanceLabels([{"a": 2, "b": 1, "absent": 1}, {"b": 1}], {"a": 7, "b": 3, "absent": -1})
    scores = labels.score_rankings(labels.get_grades(np.array([[3, 0, 7], [7, 0, -1]])))
    assert scores["recall"] == pytest.approx([2 / 3, 0])
    assert scores["ndcg"] == pytest.approx([(1 + 2 / 2) / (2 + 1 / np.log2(3) + 1 / 2), 0])


def test_beir_and_trec_labels_are_read_alike():
    Path("beir.tsv").write_text("query-id\tcorpus-id\tscore\nq1\td1\t2\nq1\td2\t0\n")
    Path("trec.txt").write_text("q1 0 d1 2\r\n\nq1\t0\td2\t0\n")
    assert read_qrels(Path("beir.tsv")) == read_qrels(Path("trec.txt")) == {"q1": {"d1": 2, "d2": 0}}
    Path("bad.txt").write_text("q1 0 d1 2\nq1 0 d2 high\n")
    with pytest.raises(InputError, match="line 2"):
        read_qrels(Path("bad.txt"))


def test_inconsistent_inputs_raise_input_error(data):
    old_queries, new_queries = data.queries
    shifted = np.r_[new_queries[:150], np.roll(new_queries[150:], 1, axis=0)]
    for options, message in [
        ({"queries": (new_queries, old_queries)}, "swapped"),
        ({"queries": (old_queries, shifted)}, "do not correspond"),
        ({"queries": (old_queries, old_queries)}, "do not correspond"),
        ({"queries": (old_queries, new_queries[:, :9])}, "dimensions"),
        ({"qrels": data.qrels}, "requires the queries"),
        ({"queries": data.queries, "qrels": {"q1": {"1": 1}}}, "ids like"),
        ({"queries": data.queries, "qrels": {query: {"x": 1} for query in data.qrels}}, "No document id"),
        ({"queries": data.queries, "qrels": ["q1"]}, "qrels must be"),
        ({"encoder": "model"}, "Pass either"),
    ]:
        with pytest.raises(InputError, match=message):
            isogloss.migrate(data.old[:400], data.new[:400], **options)


def test_rows_that_cannot_be_paired_raise_input_error(migration_files, data):
    make_table(data.new, np.arange(100)).assign(id=range(100)).to_parquet("other.parquet")
    for old, new, message in [
        ("old.parquet", "other.parquet", "Only 0 keys"),
        (data.old, data.new[:99], "same number"),
    ]:
        with pytest.raises(InputError, match=message):
            isogloss.migrate(old, new)


def test_biased_sample_and_duplicate_rows_are_reported(data, upgrade):
    assert upgrade.migration.warnings == []
    (warning,) = isogloss.migrate(data.old, make_sample(data.new, np.argsort(data.old[:, 0])[:300])).migration.warnings
    assert "not a random sample" in warning
    migration = isogloss.migrate(*(np.tile(rows[:300], (3, 1)) for rows in (data.old, data.new))).migration
    assert (migration.pairs, migration.warnings[0][:22]) == (300, "600 of the index's 900")


def test_streamed_index_with_repeated_ids_matches_its_fingerprint(migration_files, data):
    pd.concat([make_table(data.old, np.arange(50)), pd.read_parquet("old.parquet")]).to_parquet(
        "old.parquet", index=False
    )
    alignment = isogloss.migrate("old.parquet", "new.parquet")
    assert "doc-77" in alignment.search(data.new[77], k=3).keys
    pairs = alignment.links["new"].matching
    old, new = (np.array(alignment.vectors(name).words) for name in ("old", "new"))
    assert old[pairs.source].tolist() == new[pairs.target].tolist()


def test_mapped_and_true_rows_compete_equally_when_the_new_space_is_kept(data, rng):
    mapped = isogloss.migrate(data.old, make_sample(data.new, data.sample), keep="new").map(data.old, "old")
    random_keys = rng.random((ROW_COUNT, 1))
    indexes = (np.where(random_keys < fraction, data.new, mapped) for fraction in (0, 0.25, 0.5, 0.75))
    rankings = [search_densely(data.new_queries, index) for index in indexes]
    overlaps = [compute_overlap(ranking, search_densely(data.new_queries, data.new)) for ranking in rankings]
    assert overlaps == sorted(overlaps)
    assert np.mean(random_keys[rankings[2]] < 0.5) == pytest.approx(0.5, abs=0.12)


def test_added_documents_take_their_fraction_of_the_results(data, upgrade):
    added, queries = np.setdiff1d(np.arange(ROW_COUNT), data.sample)[-500:], upgrade.map_queries(data.new_queries)
    fractions = []
    for vectors in (data.old[added], upgrade.map_documents(data.new[added]), upgrade.map(data.new[added], "new")):
        index = data.old.copy()
        index[added] = vectors
        fractions.append(np.isin(search_densely(queries, index), added).mean())
    assert fractions[1] == pytest.approx(fractions[0], abs=0.03)
    assert fractions[2] > fractions[0] + 0.06


def test_rescoring_embeds_each_candidate_once_and_ranks_by_new_cosine(data, upgrade):
    requests = []

    def embed_documents(keys):
        requests.append(keys)
        return 3 * data.new[np.int64(keys)]

    hits = upgrade.search(data.new_queries[:20], 5, rescore=embed_documents, depth=ROW_COUNT)
    assert [len(keys) for keys in requests] == [ROW_COUNT]
    assert np.array_equal(hits.rows, search_densely(data.new_queries[:20], data.new, 5))
    assert hits.scores[3, 0] == pytest.approx(data.new_queries[3] @ data.new[int(hits.keys[3, 0])], abs=1e-5)
    assert upgrade.search(data.new_queries[0], 5, rescore=embed_documents).rows.shape == (5,)
    for options in ({"rescore": lambda keys: data.new[:1]}, {"depth": 20}, {"old_rows": data.old_queries[:1]}):
        with pytest.raises(InputError, match=next(iter(options))):
            upgrade.search(data.new_queries[:20], **options)


def test_migration_from_release_0_2_maps_queries_but_lacks_the_other_maps():
    alignment = isogloss.load_alignment(DATA / "version-2-migrate-old.iso")
    rows = np.ones((2, alignment.space("new").dimensions))
    assert (alignment.migration.strategies, alignment.migration.recommendation) == ({}, "old")
    assert np.array_equal(alignment.map_queries(rows), alignment.map(rows, "new"))
    with pytest.raises(InputError, match="map_documents requires"):
        alignment.map_documents(rows)


def test_exported_arrays_reproduce_each_map(data, upgrade, run_cli):
    upgrade.save("m.iso")
    old, new = data.old_queries[:5], data.new_queries[:5]
    assert {run_cli(f"export m.iso --from new -o map.{kind}").status for kind in ("npz", "safetensors", "onnx")} == {0}
    results = [ReferenceEvaluator("map.onnx").run(["mapped", "mapped_documents"], {"rows": new})]
    for arrays in (np.load("map.npz"), safetensors.numpy.load_file("map.safetensors")):
        results.append([new @ arrays[f"{role}weight"] + arrays[f"{role}bias"] for role in ("", "document_")])
        fused = results[-1][0] + old @ arrays["fusion_weight"] + arrays["fusion_bias"]
        np.testing.assert_allclose(fused, upgrade.map_queries(new, old), atol=1e-5)
    for queries, documents in results:
        np.testing.assert_allclose(queries, upgrade.map(new, "new"), atol=1e-5)
        np.testing.assert_allclose(normalize_rows(documents), upgrade.map_documents(new), atol=1e-5)


def test_export_of_a_nonaffine_map_names_the_keep_option(saved_alignment, run_cli):
    outcome = run_cli("export a-b.iso --from b -o map.npz")
    assert (outcome.status, "--keep" in outcome.err, Path("map.npz").exists()) == (2, True, False)


@pytest.mark.parametrize("rule", ["csls", "nn", "invnn", "invsoftmax"])
def test_search_follows_each_rule_and_returns_input_row_indices(rule):
    a, b, gold = make_rotated_spaces(noise=1.0)
    b = Vectors(["missing", *b.words], np.r_[np.zeros((1, 16)), b.matrix], "b")
    alignment = isogloss.align(a, b, dictionary=gold, method="procrustes")
    x, y = normalize_rows(alignment.map(a.matrix, "a")), normalize_rows(alignment.map(b.matrix[1:], "b"))
    hits = alignment.search(a.matrix[:50], 3, retrieval=rule)
    assert np.array_equal(hits.rows, 1 + np.argsort(-compute_dense_scores(x, y, isogloss.Retrieval(rule))[:50])[:, :3])
    assert hits.keys[7, 0] == b.words[hits.rows[7, 0]]


def test_match_centres_recovers_a_permutation(rng):
    centres, order = rng.normal(size=(12, 6)).astype(np.float32), rng.permutation(12)
    assert order[match_centres(centres, np.float32(centres[order] @ make_rotation(6, rng)), 50, rng)].tolist() == list(
        range(12)
    )


def test_collections_with_no_item_in_common_align_even_when_sorted_by_topic(rng):
    rows = make_latent_vectors(600, 32, rng)[:40]
    items = rows[topics := rng.zipf(1.3, 9000) % 40] + 0.8 * make_latent_vectors(9000, 32, rng)
    x, y = normalize_rows(items), normalize_rows(items @ make_rotation(32, rng))
    alignment = isogloss.align(x[:4000][np.argsort(topics[:4000])], y[4000:8000])
    similarities = (
        normalize_rows(alignment.map(x[8000:], "source")) @ normalize_rows(alignment.map(y[8000:], "target")).T
    )
    assert np.mean(similarities.argmax(axis=1) == np.arange(1000)) > 0.95
    assert alignment.history[0].stage == "matching 1,000 rows softly"
    assert alignment.verdict.ok
