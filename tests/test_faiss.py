"""Reading and writing faiss indexes."""

from pathlib import Path

import numpy as np
import pytest

import isogloss
from isogloss import InputError, Vectors

faiss = pytest.importorskip("faiss")


@pytest.fixture
def rows(rng):
    return np.float32(rng.normal(size=(400, 16)))


def save_index(factory, rows, ids=None):
    index = faiss.index_factory(rows.shape[1], factory)
    index.train(rows)
    index.add(rows) if ids is None else index.add_with_ids(rows, ids)
    faiss.write_index(index, "old.index")


@pytest.mark.parametrize(
    ("factory", "has_ids"),
    [("Flat", False), ("HNSW8", False), ("IVF4,Flat", False), ("IVF4,Flat", True), ("IDMap,Flat", True),
     ("IDMap2,HNSW8", True), ("IDMap,IVF4,Flat", True), ("RR16,IVF4,Flat", True)],
)  # fmt: skip
def test_each_vector_is_read_under_its_id(rows, rng, factory, has_ids):
    ids = rng.permutation(10**5)[:400] * 10**9 if has_ids else np.arange(400)
    save_index(factory, rows, ids if has_ids else None)
    vectors = isogloss.load_vectors("old.index")
    assert (len(vectors), vectors.vocabulary.kind) == (400, "ids" if has_ids else "row numbers")
    np.testing.assert_allclose([vectors[str(key)] for key in ids], rows, atol=1e-5)


def test_quantized_index_is_reported_as_approximate(rows, caplog):
    save_index("SQ8", rows)
    np.testing.assert_allclose(isogloss.load_vectors("old.index").matrix, rows, atol=0.05)
    assert "approximate" in caplog.text


def test_truncated_index_raises_input_error(rows):
    save_index("Flat", rows)
    Path("old.index").write_bytes(Path("old.index").read_bytes()[:5000])
    with pytest.raises(InputError, match="corrupt or cannot reconstruct"):
        isogloss.load_vectors("old.index")


def test_keys_survive_a_round_trip_over_an_earlier_output(rows):
    for keys in ([f"doc-{i}" for i in range(400)], range(400), range(5, 2005, 5), [f"{i:04}" for i in range(400)]):
        isogloss.save_vectors(Vectors(map(str, keys), rows), "out.faiss")
        vectors = isogloss.load_vectors("out.faiss")
        assert vectors.words == list(map(str, keys))
        np.testing.assert_array_equal(vectors.matrix, rows)


def test_apply_keeps_the_ids_and_the_metric(rows, run_cli):
    ids = np.arange(400) * 7
    save_index("IDMap,Flat", rows, ids)
    isogloss.migrate("old.index", Vectors(map(str, ids[::2]), rows[::2, ::-1]), keep="new").save("m.iso")
    assert run_cli("apply m.iso old.index -o mapped.faiss").status == 0
    index = faiss.read_index("mapped.faiss")
    assert index.metric_type == faiss.METRIC_L2
    assert index.search(rows[:, ::-1].copy(), 1)[1][:, 0].tolist() == ids.tolist()
