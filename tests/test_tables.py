"""Vectors in tables and in Python objects, keyed by word or by id."""

import datetime
import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from pyarrow import feather, parquet

import isogloss
from isogloss import InputError, Vectors, load_vectors, save_vectors
from isogloss.formats.tables import record_batches
from isogloss.formats.vectors.conversion import as_vectors
from tests.spaces import make_rotated_spaces, make_rotation

WORDS = ["null", "dog", "a, b", 'say "hi"', "straße", "nan"]
X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
WIDE, LISTED = pd.DataFrame(X, index=WORDS), pd.DataFrame({"id": WORDS, "stars": 5, "embedding": X.tolist()})


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(record_batches, "BATCH_ROWS", 4)


def write_parts(name):
    Path(name, "_temporary").mkdir(parents=True)
    for part, rows in {"part-2": LISTED[:2], "part-10": LISTED[2:].iloc[:, ::-1], "_temporary/0": LISTED}.items():
        rows.to_parquet(f"{name}/{part}.parquet", index=False)


WRITERS = {
    "wide.csv": WIDE.to_csv,
    "wide.csv.gz": WIDE.to_csv,
    "wide.tsv": lambda name: WIDE.rename_axis("word").to_csv(name, sep="\t"),
    "headless.csv": lambda name: WIDE.to_csv(name, header=False),
    "german.csv": lambda name: WIDE.to_csv(name, sep=";", decimal=",", encoding="utf-8-sig"),
    "r.txt": lambda name: WIDE.add_prefix("V").to_csv(name, sep=" ", index_label=False, quoting=2),
    "list.csv": LISTED.to_csv,
    "printed.csv": lambda name: LISTED.assign(embedding=list(X)).to_csv(name),
    "copy.tsv": lambda name: Path(name).write_text("".join(f"{w}\t{row.tolist()}\n" for w, row in zip(WORDS, X))),
    "lines.jsonl": lambda name: LISTED.to_json(name, orient="records", lines=True),
    "list.json": lambda name: LISTED.to_json(name, orient="records"),
    "list.parquet": LISTED.to_parquet,
    "wide.parquet": WIDE.rename(columns="dim_{}".format).to_parquet,
    "polars.arrow": lambda name: pl.DataFrame({"word": WORDS, "v": X}).write_ipc(name),
    "stream.arrow": lambda name: pl.DataFrame({"word": WORDS, "v": X}).write_ipc_stream(name),
    "directory": write_parts,
}


@pytest.mark.parametrize("name", WRITERS)
def test_table_format_gives_expected_keys_and_matrix(name):
    WRITERS[name](name)
    vectors = load_vectors(name)
    assert vectors.words == WORDS
    np.testing.assert_allclose(vectors.matrix, X, atol=1e-7)


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow", "x.csv", "x.tsv.zst", "x.jsonl"])
@pytest.mark.parametrize("keys", [[*WORDS[:5], "=1+1"], ["007", "8", "9", "10", "1", "2"], None])
def test_round_trip_preserves_key_kind(name, keys):
    vectors = as_vectors(X if keys is None else Vectors(keys, X), "x")
    save_vectors(vectors, name)
    loaded = load_vectors(name)
    assert (loaded.fingerprint, loaded.vocabulary.kind) == (vectors.fingerprint, vectors.vocabulary.kind)


def test_ambiguous_columns_are_listed_in_error():
    pd.DataFrame({"sku": WORDS, "title": WORDS[::-1], "old": list(X), "new": list(2 * X)}).to_parquet("x.parquet")
    with pytest.raises(InputError, match=r"'old', 'new' could hold the vectors\. Choose one with --column"):
        load_vectors("x.parquet")
    with pytest.raises(InputError, match=r"'sku', 'title' could hold the keys\. Choose one with --key"):
        load_vectors("x.parquet", column="new")
    assert np.array_equal(load_vectors("x.parquet", column="new", key="title")["dog"], 2 * X[4])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c,5,x,6", "line 4: expected a number; found 'x'"),
        ("c,5,,6", "line 4: its vector holds NaN"),
        ("c,5,6", "line 4: expected 4 columns but found 3"),
        (",5,6,7", "line 4: it has no word"),
        ("c\udce9,5,6,7", "line 4: the text is not UTF-8"),
    ],
)
def test_invalid_row_error_names_its_line(row, message):
    lines = ["word,0,1,2", "a,1.5,2,3", "b,1.5,2.5,3.5", row, *(f"w{i},1.5,2.5,3.5" for i in range(20))]
    Path("x.csv").write_text("\n".join(lines), errors="surrogateescape")
    with pytest.raises(InputError, match=message):
        load_vectors("x.csv")


def test_table_is_truncated_only_on_request_with_warning(run_cli, monkeypatch):
    monkeypatch.setattr("isogloss.cli.inputs.DEFAULT_MAX_WORDS", 100)
    for side in make_rotated_spaces()[:2]:
        save_vectors(side, f"{side.name}.parquet")
    run_cli("align a.parquet b.parquet -o x.iso --method ih")
    assert len(isogloss.load_alignment("x.iso").vectors("a")) == 400
    assert (
        "using the first 50 of 400 rows" in run_cli("align a.parquet b.parquet -o x.iso --method ih --max-words 50").err
    )


@pytest.fixture
def table(saved_alignment):
    rows = saved_alignment[1].matrix[:6]
    columns = {
        "sku": pa.array([5, 3, 9, 1, 7, 2], pa.int16()),
        "vector": [*rows[:5].tolist(), None],
        "title": ["=1+1", "a,b", None, "", "2020-01-01", "x\ny"],
        "seen": [datetime.date(2020, 1, day) for day in range(1, 7)],
        "tags": [["a"], [], None, ["b", "c"], ["d"], ["e"]],
    }
    parquet.write_table(pa.table(columns), "in.parquet")
    return pa.table(columns), isogloss.load_alignment("a-b.iso").map(rows[:5], "b")


@pytest.mark.parametrize(("name", "read"), [("out.parquet", parquet.read_table), ("out.arrow", feather.read_table)])
def test_apply_keeps_the_other_columns_their_types_and_their_order(table, run_cli, name, read):
    assert run_cli("apply a-b.iso in.parquet --from b -o", name).status == 0
    written = read(name)
    assert written.schema.names == table[0].schema.names
    assert written.drop_columns("vector").to_pylist() == table[0].drop_columns("vector").to_pylist()
    assert written.schema.field("sku").type == pa.int16()
    np.testing.assert_allclose(written["vector"].to_pylist()[:5], table[1], atol=1e-6)
    assert not written["vector"][5].is_valid


def test_apply_preserves_cells_of_text_tables(table, run_cli):
    for source, name in [("in.parquet", "out.csv"), ("in.parquet", "out.jsonl"), ("out.csv", "again.csv")]:
        assert run_cli(f"apply a-b.iso {source} --from b -o {name}").status == 0
    first, again = (pl.read_csv(name, infer_schema=False) for name in ("out.csv", "again.csv"))
    assert first.drop("vector").equals(again.drop("vector"))
    lines = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert first["title"].to_list() == [line["title"] for line in lines] == table[0]["title"].to_pylist()
    np.testing.assert_allclose(load_vectors("out.csv", key="sku").matrix[:5], table[1], atol=1e-6)
    assert lines[5]["vector"] is None


@pytest.mark.parametrize(
    "space",
    [WIDE, LISTED, pl.from_pandas(LISTED), pa.table(LISTED), dict(zip(WORDS, torch.tensor(X, requires_grad=True)))],
    ids=lambda space: type(space).__module__,
)
def test_python_objects_keep_their_keys(space):
    assert as_vectors(space, "x").fingerprint == Vectors(WORDS, X).fingerprint


def test_vectors_are_a_mapping():
    vectors = Vectors(WORDS, torch.nn.Parameter(torch.tensor(X)))
    assert ("dog" in vectors, "Dog" in vectors, vectors.keys() & {"dog", "cat"}) == (True, False, {"dog"})
    assert np.array_equal(vectors["dog"], X[1])
    with pytest.raises(KeyError):
        vectors["cat"]


def make_frame(ids, rows):
    return pd.DataFrame({"id": ids, "vector": list(rows)})


def test_paired_rows_are_joined_on_their_ids_in_any_order(rng, caplog):
    caplog.set_level(logging.INFO)
    x, rotation, sampled = rng.normal(size=(400, 8)), make_rotation(8, rng), rng.permutation(400)[:150]
    alignment = isogloss.align(make_frame(range(400), x), make_frame(sampled, x[sampled] @ rotation), paired=True)
    assert "Paired 150 rows by key" in caplog.text
    assert alignment.translate(str(sampled[3]))[0].target == str(sampled[3])
    assert alignment.verdict.accuracy == 1


def test_equal_ids_of_unrelated_tables_are_not_seeds(caplog):
    caplog.set_level(logging.INFO)
    a, b, _ = make_rotated_spaces()
    ids = [f"doc-{number}" for number in range(400)]
    alignment = isogloss.align(make_frame(ids, a.matrix), make_frame(ids, b.matrix[::-1]))
    assert "spelled alike" not in caplog.text
    assert alignment.translate("doc-7")[0].target == ids[399 - b.words.index(a.words[7].replace("a", "b"))]
