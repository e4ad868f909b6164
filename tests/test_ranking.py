"""The reranker, its correction and the encoder."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss.cache import compute_uncached
from isogloss.core.arrays import sigmoid
from isogloss.core.keys import make_keys
from isogloss.core.pairs import Pairs
from isogloss.formats.wordlists.dictionary_reader import as_dictionary
from isogloss.reranking.encoder import Encoder, get_encoder
from isogloss.reranking.features import FEATURES, Queries
from isogloss.reranking.model import fit_linear_weights, load_default_model
from isogloss.reranking.reranker import CORRECTION_TERMS
from isogloss.reranking.spelling import remove_quoted_pairs
from isogloss.reranking.statistics import AlignmentStatistics
from tests.spaces import make_gold_pairs, make_latent_vectors, make_noisy_rotation, make_rotated_spaces


def scramble_words(vectors):
    return isogloss.Vectors([f"w{word[::-1]}{len(word)}" for word in vectors.words], vectors.matrix, vectors.name)


def test_ranked_exceeds_csls_and_is_default_for_lexicon(sample, sample_alignment):
    baseline, ranked = (sample_alignment.evaluate(sample[2], retrieval=rule) for rule in ("csls", "ranked"))
    assert ranked.p_at_1 > baseline.p_at_1 + 0.01
    assert sample_alignment.evaluate(sample[2]) == baseline
    assert sample_alignment.lexicon(300) == sample_alignment.lexicon(300, retrieval="ranked")
    assert sample_alignment.lexicon(300) != sample_alignment.lexicon(300, retrieval="csls")


def test_translate_matches_lexicon_entry(sample_alignment):
    for entry in sample_alignment.lexicon(2000)[::250]:
        single = sample_alignment.translate(entry.source)[0]
        assert (single.target, single.confidence) == (entry.target, pytest.approx(entry.confidence, abs=1e-3))


def test_ranked_confidence_increases_with_precision(sample, sample_alignment):
    gold = set(sample[2])
    entries = sorted(sample_alignment.glossary({a for a, _ in gold}), key=lambda entry: entry.confidence)
    low_confidence, high_confidence = np.array_split([entry[:2] in gold for entry in entries], 2)
    assert high_confidence.mean() > 0.9
    assert high_confidence.mean() > low_confidence.mean() + 0.1


def test_quoted_words_are_translated_and_names_and_loanwords_are_copied(sample_alignment):
    translator = sample_alignment.translator()
    quoted, copied = ["from", "home", "the", "world", "life", "night"], ["paris", "google", "hotel", "computer"]
    assert all(word in translator.target.vocabulary for word in quoted)
    assert [best.source for (best,) in translator.translate(quoted + copied, 1) if best.target == best.source] == copied


def test_remove_quoted_pairs_keeps_names_and_loanwords():
    source = make_keys(["soon", "hotel", "kansas"])
    target = make_keys(["hotel", "bald", "herberge", *(f"filler{-index}" for index in range(99)), "soon", "kansas"])
    pairs = as_dictionary(
        [("soon", "soon"), ("soon", "bald"), ("hotel", "hotel"), ("hotel", "herberge"), ("kansas",) * 2]
    )
    source, target = source.as_ranked(), target.as_ranked()
    kept = remove_quoted_pairs(pairs.resolve(source, target).pairs, source, target)
    assert set(zip(source.select(kept.source), target.select(kept.target))) == set(pairs) - {("soon", "soon")}


@pytest.mark.parametrize(("dimension_count", "noise"), [(8, 0.0), (32, 0.0), (32, 0.9), (128, 1.8)])
def test_mean_confidence_tracks_precision_on_generated_spaces(dimension_count, noise, rng):
    rows = make_latent_vectors(1500, dimension_count, rng)
    a, b = (make_noisy_rotation(rows, name, rng, noise=noise * (name == "b")) for name in "ab")
    known, held_out = np.split(rng.permutation(make_gold_pairs("a", "b", 1500)), [700])
    alignment = isogloss.align(a, b.select(rng.permutation(1500)), dictionary=known.tolist(), method="procrustes")
    translator = replace(alignment.translator(), is_trusted=True, uses_spelling=False, correction={})
    for rule in ("ranked", "csls", "nn", "invnn"):
        entries = [best for (best,) in translator.translate(held_out[:, 0].tolist(), 1, rule)]
        precision = np.mean(held_out[:, 1] == [entry.target for entry in entries])
        # Two rules are underconfident on noisy copies, as docs/benchmarks/ranking.md states.
        max_underconfidence = 0.4 if rule in {"ranked", "invnn"} and noise else 0.15
        assert -max_underconfidence < np.mean([entry.confidence for entry in entries]) - precision < 0.15, rule


def test_terms_of_released_corrections_keep_their_names_and_scales():
    stored = isogloss.load_alignment(Path(__file__).parent / "data" / "version-2.iso").translator().correction
    assert len(stored) == 21
    assert stored.keys() <= set(CORRECTION_TERMS)
    scales = np.array([load_default_model().scales[name] for name in stored if name in FEATURES])
    assert scales.sum(axis=0) == pytest.approx([5.3183, 7.5497])  # the sums in the weights of commit 5d285fa


def test_feature_gates_close_for_shuffled_spelling_and_order(sample_alignment, rng):
    translator = sample_alignment.translator()
    backend, source, target = translator.backend, translator.source, translator.target
    assert AlignmentStatistics.from_indexes(backend, source, target, True)[:2] == (1, 1)
    order = rng.permutation(len(target.rows))
    misspelled = replace(target, vocabulary=target.vocabulary.select(order))
    assert AlignmentStatistics.from_indexes(backend, source, misspelled, True).spelling_gate < 0.2
    shuffled = replace(misspelled, rows=target.rows[order])
    assert AlignmentStatistics.from_indexes(backend, source, shuffled, True).order_gate < 0.2


def test_evaluate_distinguishes_words_with_equal_vectors(sample, sample_alignment):
    """Each added word copies the vector of an earlier word, so only its row index identifies its spelling."""
    translator = sample_alignment.translator()
    source, row_indices = translator.source, np.arange(1000, 1300)
    runners_up = [
        entries[1].target for entries in translator.translate(source.vocabulary.select(row_indices).listed, 2)
    ]
    duplicates = {word: row for word, row in zip(runners_up, row_indices) if source.vocabulary.find(word) is None}
    vocabulary = make_keys([*source.vocabulary, *duplicates])
    rows = np.r_[source.rows, source.rows[list(duplicates.values())]]
    translator = replace(
        translator, source=replace(source, vocabulary=vocabulary, rows=rows), get_or_compute=compute_uncached
    )
    words = [*duplicates, *(source.vocabulary[row] for row in duplicates.values())]
    best = [entries[0].target for entries in translator.translate(words, 1)]
    assert np.mean(np.array(best[: len(duplicates)]) != best[len(duplicates) :]) > 0.2
    gold = as_dictionary(list(zip(words, best)))
    assert translator.evaluate(gold, isogloss.Retrieval("ranked"), exact=True).p_at_1 == 1


def test_ranked_search_on_raw_rows_retrieves_translations(sample, sample_alignment):
    rows = [sample[0][word] for word in ("dog", "water")]
    assert sample_alignment.search(rows, 1, retrieval="ranked").keys.tolist() == [["hund"], ["wasser"]]


def test_blind_ranking_is_independent_of_spelling():
    a, b, _ = make_rotated_spaces(noise=0.2)
    alignments = (isogloss.align(a, variant, method="blind") for variant in (b, scramble_words(b)))
    first, second = ([entry.confidence for entry in variant.lexicon(retrieval="ranked")] for variant in alignments)
    assert max(first) > 0.5  # a failed alignment would give equal confidences of 0
    assert first == second


def test_correction_learns_preference_for_long_translations(sample_alignment):
    ranker = sample_alignment.translator().get_reranker()
    queries = Queries.from_index(ranker.extractor.source, np.arange(1000, 1600))
    candidates = ranker.extractor.extract_candidates(queries)
    longest = candidates.features[:, :3, FEATURES.index("length")].argmax(axis=1)
    gold = Pairs(queries.ranks, candidates.indices[np.arange(600), longest])
    train, held_out = queries.split_batches(300)
    corrected = replace(ranker, correction=ranker.fit_correction(train, gold))
    before, after = (
        gold.holds(held_out.ranks, variant.rank_candidates(held_out, 1).indices).mean()
        for variant in (ranker, corrected)
    )
    assert after > before + 0.1


def test_linear_weights_are_recovered(rng):
    terms, weights = rng.normal(size=(4000, 4, 2)), np.array([1.0, -0.5])
    is_correct = rng.random((4000, 4)) < sigmoid(terms @ weights)
    fitted = fit_linear_weights(np.zeros((4000, 4)), terms, is_correct, 1.0)
    assert fitted[0] > 0.8
    assert fitted[1] / fitted[0] == pytest.approx(-0.5, abs=0.1)


def test_linear_weights_converge_for_a_rare_term_with_large_values():
    scores, terms = np.tile(np.float32([8, 0, -8]), (100, 1)), np.zeros((100, 3, 1), np.float32)
    is_correct = np.tile([True, False, False], (100, 1))
    terms[:20, 0], is_correct[:10] = 40, [False, True, False]
    (weight,) = fit_linear_weights(scores, terms, is_correct, 30.0)
    assert 8 + 40 * weight == pytest.approx(0, abs=0.2)  # the first candidate is correct for half of those 20 queries


def test_correction_is_saved_and_applies_forward_only(vector_files, run_cli):
    assert run_cli("align a.vec b.vec -o a-b.iso -d a-b.tsv").status == 0
    fresh, loaded = isogloss.align(*vector_files[:2], dictionary=vector_files[2]), isogloss.load_alignment("a-b.iso")
    assert loaded.translator().correction == pytest.approx(fresh.translator().correction, abs=1e-3)
    assert any(loaded.translator().correction.values())
    assert not loaded.translator("b", "a").correction


def save_encoder(directory, rows):
    """Save a static sentence-transformers model that embeds both a{i} and b{i} as `rows[i]`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models

    tokens = ["?", *(f"{name}{i}" for name in "ab" for i in range(len(rows)))]
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "?"))
    weights = np.float32(np.r_[[rows[:9].sum(axis=0)], rows, rows])
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)], device="cpu")
    model.save(directory, create_model_card=False)


@pytest.fixture
def encoder(rng):
    get_encoder.cache_clear()
    save_encoder("model", rng.normal(size=(400, 32)))
    return "model"


def test_encoder_aligns_isotropic_spaces_and_improves_ranking(encoder, rng, run_cli):
    rows = rng.normal(size=(400, 16))  # isotropic, so unsupervised initialization fails
    a, b = (make_noisy_rotation(rows, name, rng, noise=0.4) for name in "ab")
    b, gold = b.select(rng.permutation(400)), make_gold_pairs("a", "b", 400)
    isogloss.save_vectors(a, "a.vec")
    isogloss.save_vectors(b, "b.vec")
    assert run_cli("align a.vec b.vec -o a-b.iso --encoder", encoder).status == 0
    alignment = isogloss.load_alignment("a-b.iso")
    assert isogloss.align(a, b, settings={"restarts": 0}).evaluate(gold).p_at_1 < 0.1
    baseline, ranked = (alignment.evaluate(gold, encoder=variant).p_at_1 for variant in (None, encoder))
    assert 0.8 < baseline < ranked - 0.02
    assert run_cli("lexicon a-b.iso -o words.tsv --encoder", encoder).status == 0
    written = [tuple(line.split("\t")[:2]) for line in Path("words.tsv").read_text().splitlines()[1:]]
    assert written == [entry[:2] for entry in alignment.lexicon(encoder=encoder)]


def test_encoder_cache_skips_model_load_and_detects_changed_model(encoder, rng):
    first = Encoder(encoder)(["a1", "b1", "a2"])
    assert first[0] @ first[1] == pytest.approx(1, abs=1e-2)
    reloaded = Encoder(encoder)
    assert (reloaded(["a2", "A1"]) == first[[2, 0]]).all()
    assert "_model" not in vars(reloaded)
    save_encoder(encoder, make_latent_vectors(400, 32, rng))
    assert Encoder(encoder)(["a1"])[0] @ first[0] < 0.9


def test_unused_or_pickled_encoder_raises_input_error(saved_alignment, encoder):
    a, b, _ = saved_alignment
    alignment = isogloss.load_alignment("a-b.iso")
    Path("pickled").mkdir()
    Path("pickled/pytorch_model.bin").touch()
    Path("empty").mkdir()
    for message, call in {
        "requires --method auto": lambda: isogloss.align(a, b, method="blind", encoder=encoder),
        "requires spelling=true": lambda: isogloss.align(a, b, encoder=encoder, settings={"spelling": False}),
        "has no words": lambda: isogloss.align(a.matrix, b.matrix, encoder=encoder),
        "would ignore the encoder": lambda: alignment.translate("a1", retrieval="nn", encoder=encoder),
        "is a pickle": lambda: alignment.translate("a1", encoder="pickled"),
        "Cannot load the encoder": lambda: alignment.translate("a1", encoder="empty"),
    }.items():
        with pytest.raises(isogloss.InputError, match=re.escape(message)):
            call()
