"""A change of encoder from texts and model names, the exported model, and the model loader."""

import json
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import isogloss
from isogloss import InputError
from isogloss.reranking.encoder import Encoder, load_model
from tests.spaces import make_encoder_views, normalize_rows

sentence_transformers = pytest.importorskip("sentence_transformers")
modules = sentence_transformers.sentence_transformer.modules

WORD_COUNT, ROW_COUNT, QUERY_COUNT = 300, 900, 40
COMMAND = "migrate index.parquet -o m.iso --encoder new --old-encoder old --sample-size 300"


def build_model(weights, *extra_modules, **options):
    """Return a model that averages the `weights` of the words w0, w1, ..., `query` and `document`."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokens = ["?", "query", "document", *(f"w{i}" for i in range(len(weights) - 3))]
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    layers = [modules.StaticEmbedding(tokenizer, weights), *extra_modules]
    return sentence_transformers.SentenceTransformer(modules=layers, device="cpu", **options)


@pytest.fixture
def corpus(rng):
    """Write the models old and new, index.parquet, queries.jsonl and qrels.txt. Return (texts, queries, new model)."""
    old_weights, new_weights = make_encoder_views(WORD_COUNT + 3, rng)
    old, new = build_model(old_weights), build_model(new_weights, prompts={"query": "query ", "document": "document "})
    old.save("old", create_model_card=False), new.save("new", create_model_card=False)
    words = [[f"w{i}" for i in row] for row in rng.integers(WORD_COUNT, size=(ROW_COUNT, 6))]
    texts, queries = [" ".join(row) for row in words], [" ".join(row[:3]) for row in words[:QUERY_COUNT]]
    ids = [f"doc-{i}" for i in range(ROW_COUNT)]
    pd.DataFrame({"id": ids, "text": texts, "vector": list(old.encode(texts))}).to_parquet("index.parquet")
    Path("queries.jsonl").write_text(
        "".join(f'{{"_id": "q{i}", "text": "{text}"}}\n' for i, text in enumerate(queries))
    )
    Path("qrels.txt").write_text("".join(f"q{i} 0 doc-{i} 1\n" for i in range(QUERY_COUNT)))
    return texts, queries, new


def test_two_commands_give_the_decision_and_a_routed_model(corpus, run_cli):
    texts, queries, new = corpus
    reported = json.loads(run_cli(f"{COMMAND} --query-texts queries.jsonl --qrels qrels.txt --json").out)
    query_rows, document_rows = normalize_rows(new.encode_query(queries)), normalize_rows(new.encode_document(texts))
    scores = query_rows @ document_rows.T
    recall = np.mean((scores > scores.diagonal()[:, None]).sum(axis=1) < 10)
    assert reported["strategies"]["new"]["recall_at_10"] == pytest.approx(recall, abs=0.03)
    assert (reported["pairs"], reported["strategies"]["rescored"]["is_estimated"]) == (300, False)

    assert run_cli("export m.iso --from new --encoder new -o served").status == 0
    served, alignment = sentence_transformers.SentenceTransformer("served"), isogloss.load_alignment("m.iso")
    np.testing.assert_allclose(
        served.encode_query(queries), normalize_rows(alignment.map_queries(query_rows)), atol=1e-4
    )
    for encode in (served.encode_document, served.encode):
        np.testing.assert_allclose(encode(texts), normalize_rows(alignment.map_documents(document_rows)), atol=1e-4)
    assert not any("isogloss" in path.read_text() for path in Path("served").rglob("*.json"))
    for arguments, message in [("new -o served", "new or empty directory"), ("old -o other", "takes 64 dimensions")]:
        outcome = run_cli(f"export m.iso --encoder {arguments}")
        assert (outcome.status, message in outcome.err) == (2, True)


def test_explicit_prompts_reach_the_exported_model(corpus, run_cli):
    texts, queries, new = corpus
    assert run_cli(f"{COMMAND} --prompts", "w1 w2 ", "w3 ").status == 0
    assert run_cli("export m.iso --encoder new -o served").status == 0
    alignment = isogloss.load_alignment("m.iso")
    key = alignment.links["new"].matching.source[0]
    sampled = isogloss.migrate("index.parquet", encoder="new", prompts=("w1 w2 ", "w3 "), sample_size=300).vectors(
        "new"
    )
    expected = normalize_rows(new.encode([texts[key]], prompt="w3 "))[0]
    np.testing.assert_allclose(sampled[f"doc-{key}"], expected, atol=0.01)
    expected = alignment.map_queries(normalize_rows(new.encode(queries, prompt="w1 w2 ")))
    np.testing.assert_allclose(load_model("served").encode_query(queries), normalize_rows(expected), atol=1e-4)


def test_interrupted_run_resumes_without_encoding_a_text_twice(corpus, monkeypatch):
    encoded, encode_texts = [], Encoder._encode_texts

    def record_texts(self, texts, *arguments):
        encoded.extend(texts if arguments else [])
        return encode_texts(self, texts, *arguments)

    def interrupt(progress):
        if progress.task.startswith("encoding"):
            raise KeyboardInterrupt

    monkeypatch.setattr(Encoder, "_encode_texts", record_texts)
    with pytest.raises(KeyboardInterrupt):
        isogloss.migrate("index.parquet", encoder="new", sample_size=300, progress=interrupt)
    assert 0 < len(encoded) < 300
    isogloss.migrate("index.parquet", encoder="new", sample_size=300)
    assert 300 < len(encoded) == len(set(encoded))


def test_old_encoder_must_reproduce_the_index(corpus, rng, caplog):
    build_model(np.float32(rng.normal(size=(WORD_COUNT + 3, 48)))).save("other", create_model_card=False)
    for model, message in [("other", "median cosine"), ("new", "48 dimensions")]:
        with pytest.raises(InputError, match=f"does not come from the old encoder {model}.*{message}"):
            isogloss.migrate("index.parquet", encoder="new", old_encoder=model)
    with pytest.raises(InputError, match="requires --encoder and --old-encoder"):
        isogloss.migrate("index.parquet", encoder="new", query_texts="queries.jsonl")


@pytest.mark.parametrize("is_pickled", [False, True])
def test_downloaded_model_loads_offline_and_never_from_a_pickle(is_pickled, rng, monkeypatch):
    import torch

    repository, commit = Path("hub/models--owner--model").absolute(), "0" * 40
    model = build_model(np.float32(rng.normal(size=(9, 4))), dense := modules.Dense(4, 3))
    model.save(str(snapshot := repository / "snapshots" / commit), create_model_card=False)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    if is_pickled:
        (snapshot / "1_Dense/model.safetensors").unlink()
        torch.save(dense.state_dict(), snapshot / "1_Dense/pytorch_model.bin")
    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(repository.parent))
    for target in ((socket, "getaddrinfo"), (socket.socket, "connect")):
        monkeypatch.setattr(*target, lambda *_, **__: pytest.fail("the loader opened a connection"))
    if is_pickled:
        with pytest.raises(InputError, match="is a pickle"):
            load_model("owner/model")
    else:
        np.testing.assert_allclose(load_model("owner/model").encode(["w1"]), model.encode(["w1"]))
