"""Vector tables as databases and libraries export them, rejected formats, and size limits."""

import base64
import gzip
import json
import logging
import pickle
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import xlsxwriter
from pyarrow import parquet

import isogloss
from isogloss import InputError, load_dictionary, load_vectors
from isogloss.formats.files import inputs
from isogloss.formats.tables import record_batches
from isogloss.formats.tables.table_io import stream_columns
from isogloss.formats.vectors import reader
from isogloss.formats.vectors.reader import make_vector_source, open_vectors, read_vector_source
from isogloss.formats.vectors.table_reader import iter_texts

MATRIX = np.random.default_rng(0).normal(size=(12, 20)).astype(np.float32)
IDS = [f"doc-{number}" for number in (7, 3, 11, 0, 5, 9, 1, 8, 2, 10, 4, 6)]
ROWS = list(zip(IDS, MATRIX.tolist()))


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def write_parquet(name="x.parquet", **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns), name)
    return name


def join_numbers(row, separator=","):
    return separator.join(map(str, row))


def assert_loaded(path, keys=IDS, matrix=MATRIX, **options):
    vectors = load_vectors(path, **options)
    assert vectors.words == keys
    np.testing.assert_array_equal(vectors.matrix, matrix)


RECORDS = {
    "openai": lambda key, row: {
        "id": f"batch_{key}",
        "custom_id": key,
        "response": {"body": {"data": [{"index": 0, "embedding": row}]}},
        "error": None,
    },
    "elasticsearch": lambda key, row: {"_index": "a", "_id": key, "_source": {"geo": [1.5, 2.5], "embedding": row}},
    "mongodb": lambda key, row: {"_id": {"$oid": key}, "title": f"On {key}", "embedding": row},
    "qdrant": lambda key, row: {"id": key, "payload": {"id": key[::-1]}, "vector": {"dense": row}},
    "mixed": lambda key, row: {"id": key, "metadata": {"page": 1 if key < "doc-3" else "cover"}, "values": row},
}


@pytest.mark.parametrize("name", RECORDS)
def test_nested_fields_are_columns_in_json_lines_and_parquet(name):
    records = [RECORDS[name](*row) for row in ROWS]
    assert_loaded(write_lines("x.json", map(json.dumps, records)))
    if name != "mixed":
        parquet.write_table(pa.Table.from_pylist(records), "x.parquet")
        assert_loaded("x.parquet")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        {"result": {"points": [{"id": key, "vector": row} for key, row in ROWS], "next": None}, "status": "ok"},
        {"hits": {"total": {"value": 12}, "hits": [{"_id": key, "_source": {"v": row}} for key, row in ROWS]}},
        {"rows": [{"pk": key, "vector": row} for key, row in ROWS]},
        {"ids": IDS, "embeddings": MATRIX.tolist(), "documents": None, "included": ["embeddings"]},
        {"id": dict(enumerate(IDS)), "embedding": dict(enumerate(MATRIX.tolist()))},
        dict(ROWS),
        ROWS,
    ],
    ids=["qdrant", "elasticsearch", "milvus", "chroma", "pandas", "mapping", "pairs"],
)
def test_json_documents_are_tables(document, indent):
    assert_loaded(write_lines("x.json", [json.dumps(document, indent=indent)]))


def test_record_with_several_vectors_is_rejected():
    records = [{"id": key, "data": [{"embedding": row}] * (1 + (key == IDS[3]))} for key, row in ROWS]
    with pytest.raises(InputError, match="line 4: it holds several vectors"):
        load_vectors(write_lines("x.jsonl", map(json.dumps, records)))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([Decimal(n) for n in range(50, 62)], pa.decimal128(38, 0)), list(map(str, range(50, 62)))),
        (pa.array([2**64 - n for n in range(1, 13)], pa.uint64()), [str(2**64 - n) for n in range(1, 13)]),
        (pa.array([bytes([255, n]) for n in range(12)]), [f"ff{n:02x}" for n in range(12)]),
        (pa.array([key.encode() for key in IDS]), IDS),
        (pa.array(np.arange(50.0, 62)), list(map(str, range(50, 62)))),
    ],
    ids=["decimal", "uint64", "binary", "binary text", "float"],
)
def test_key_types(column, expected):
    assert_loaded(write_parquet(id=column, embedding=list(MATRIX)), expected)


def test_pandas_range_index_is_the_key():
    pd.DataFrame({"v": list(MATRIX)}, index=pd.RangeIndex(5, 29, 2, name="id")).to_parquet("x.parquet")
    assert_loaded("x.parquet", list(map(str, range(5, 29, 2))))


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda row: join_numbers(row, ";"),
        lambda row: join_numbers(row, " "),
        lambda row: f'"{join_numbers(row)}"',
        lambda row: f'"{{{join_numbers(row)}}}"',
        lambda row: f'"{list(np.float32(row))}"',
        lambda row: f'"array({row}, dtype=float32)"',
    ],
)
def test_vector_cell_styles(format_cell):
    assert_loaded(write_lines("x.csv", ["id,embedding", *(f"{key},{format_cell(row)}" for key, row in ROWS)]))


@pytest.mark.parametrize("template", ["[{}]", '"[{}]"', "{{{}}}"])
def test_table_of_one_column_is_keyed_by_row_number(template):
    assert_loaded(
        write_lines("x.csv", (template.format(join_numbers(row)) for _, row in ROWS)), list(map(str, range(12)))
    )


def test_long_rows_and_leading_nulls_are_read(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    row = np.linspace(0, 1, 4096, dtype=np.float32)
    lines = [*(f"{n},text," for n in range(40)), f'40,{"word " * 30_000},"[{join_numbers(row)}]"']
    vectors = load_vectors(write_lines("x.csv", ["id,body,e", *lines]))
    np.testing.assert_array_equal(vectors.matrix, [0 * row] * 40 + [row])
    assert "41 rows; vectors in 'e', keys in 'id'; 40 have no vector (row 1, 2," in caplog.text
    monkeypatch.setattr(record_batches, "BATCH_ROWS", 4)
    records = ({"id": key, "e": row if index > 8 else None} for index, (key, row) in enumerate(ROWS))
    assert_loaded(write_lines("x.jsonl", map(json.dumps, records)), matrix=MATRIX * (np.arange(12) > 8)[:, None])


@pytest.mark.parametrize("header", [[], ["id\ttitle\tv"]])
def test_copy_text_is_verbatim_and_null_differs_from_zero(header):
    lines = ['1\t"Hi" she said\t\\N', "2\tred, green\t[0,0,0]", '3\t"Hi"\t[0.5,1,2]']
    with open_vectors(make_vector_source(write_lines("x.tsv", header + lines)), needs_keys=False) as stream:
        (block,) = stream.blocks
    assert block.batch.column(1).to_pylist() == ['"Hi" she said', "red, green", '"Hi"']
    assert (block.is_null.tolist(), stream.columns.dialect.null) == ([True, False, False], "\\N")


def test_tsv_quoting_is_found_beyond_the_sample(monkeypatch):
    monkeypatch.setattr(reader, "PREFIX_BYTES", 2000)
    pd.DataFrame({"id": IDS, "text": ["x"] * 11 + ["a\tb\nc"], "v": MATRIX.tolist()}).to_csv("x.tsv", sep="\t")
    assert_loaded("x.tsv")


def test_numbered_columns_follow_their_numbers_unless_legacy():
    frame = pd.DataFrame(MATRIX, index=pd.Index(IDS, name="id")).add_prefix("dim_").sort_index(axis="columns")
    frame.to_csv("x.csv")
    assert_loaded("x.csv")
    legacy = read_vector_source(replace(make_vector_source("x.csv"), legacy_columns=True), "x")
    np.testing.assert_array_equal(legacy.matrix, frame.to_numpy())


def test_unnumbered_columns_need_a_range():
    lines = ["word,a,b,c,freq", *(f"{key},{join_numbers(row[:4])}" for key, row in ROWS)]
    with pytest.raises(InputError, match="FIRST:LAST"):
        load_vectors(write_lines("x.csv", lines))
    assert_loaded("x.csv", matrix=MATRIX[:, :3], column="a:c")


def test_alignment_of_release_0_2_reads_the_same_rows():
    """Release 0.2 keyed this MongoDB export by its titles, since it did not read nested fields."""
    alignment = isogloss.load_alignment(Path(__file__).parent / "data" / "legacy-columns.iso")
    assert alignment.vectors("a").words[:2] == ["Title 0", "Title 1"]
    assert load_vectors(Path(__file__).parent / "data" / "legacy-columns.jsonl").words[:2] == ["f0", "f1"]


def test_packed_bytes_need_a_type():
    halves = MATRIX.astype(np.float16)
    for cells in ([row.tobytes() for row in halves], list(halves.view(np.uint8))):
        with pytest.raises(InputError, match="--column vector:TYPE"):
            load_vectors(write_parquet(id=IDS, vector=cells))
        assert_loaded("x.parquet", matrix=halves, column="vector:float16")
    signs = np.where(MATRIX[:, :16] > 0, 1, -1)
    assert_loaded(write_parquet(id=IDS, v=list(np.packbits(signs > 0, axis=1))), matrix=signs, column="v:bits")
    lines = (json.dumps({"id": key, "v": base64.b64encode(row).decode()}) for key, row in zip(IDS, MATRIX))
    assert_loaded(write_lines("x.jsonl", lines), column="v:float32")


def test_directories_follow_links_decode_partitions_and_check_each_part():
    write_parquet("index/city=S%C3%A3o%20Paulo/0.parquet", id=IDS[:6], v=list(MATRIX[:6]))
    write_parquet("archive/0.parquet", id=IDS[6:], v=list(MATRIX[6:]))
    Path("index/city=__HIVE_DEFAULT_PARTITION__").symlink_to(Path("archive").resolve())
    Path("archive/cycle").symlink_to(Path("index").resolve())
    assert_loaded("index")
    with open_vectors(make_vector_source("index")) as stream:
        assert [block.batch["city"][0].as_py() for block in stream.blocks] == ["São Paulo", None]
    write_parquet("archive/0.parquet", id=IDS[6:], renamed=list(MATRIX[6:]))
    with pytest.raises(InputError, match="row 7: its part has no column 'v'"):
        load_vectors("index")


def test_hugging_face_directory_is_read_without_its_cache():
    Path("dataset").mkdir()
    table = pa.table({"id": IDS, "embedding": list(MATRIX)})
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        with pa.ipc.new_stream(f"dataset/{name}", table.schema) as writer:
            writer.write_table(table)
    with open_vectors(make_vector_source("dataset")) as stream:
        assert [key for block in stream.blocks for key in block.words] == IDS


@pytest.mark.parametrize("cells", [[], [None, None]])
def test_part_without_vectors_opens_with_default_dimensions(cells):
    source = make_vector_source(write_parquet(v=pa.array(cells, pa.list_(pa.float32()))))
    with open_vectors(source, default_dimensions=5) as stream:
        assert [block.matrix.shape for block in stream.blocks] == [(len(cells), 5)]
    with pytest.raises(InputError, match="holds no vectors"):
        load_vectors(source.path)


def test_texts_are_streamed_by_role():
    texts = [f'A "long",\ntext about {key}' for key in IDS]
    frame = pd.DataFrame({"id": IDS, "body": texts, "v": MATRIX.tolist()})
    frame.to_csv("x.csv", index=False), frame.to_parquet("x.parquet"), frame.to_json("x.json", orient="records")
    for path in map(Path, ("x.csv", "x.parquet", "x.json")):
        assert list(stream_columns(path, key=None, text=None)) == list(zip(IDS, texts))
        with open_vectors(make_vector_source(path)) as stream:
            assert [text for _, cells in iter_texts(stream, path) for text in cells] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5.*h5py"),
        ("x.fvecs", np.int32([2, 0, 0]).tobytes(), "fvecs_read"),
        ("x.pkl", pickle.dumps(ROWS), "pickle.*save_vectors"),
        ("x.pt", b"PK\3\4" + bytes(26) + b"x/data.pkl", "torch.load"),
        ("x.xml", b'<?xml version="1.0"?>\n<tmx/>', "XML"),
        ("x.csv", b'id,v\n1,"{1:0.5,7:2}/30"\n2,"{3:1.5}/30"\n', "sparse"),
        ("x.jsonl", b'{"id": 1, "v": {"indices": [1, 7], "values": [0.5, 2.5]}}\n', "sparse"),
        ("x.jsonl", b'{"id": 1, "v": {"1": 0.5, "7": 2.5}}\n', "sparse"),
        ("x.txt", b"It was 1 or 2 days ago, I think.\nOr so they said\n" * 3, "isogloss train"),
        ("x.txt", b"x" * 100_000, "isogloss train"),
        ("x.csv", b"id,text\n1,It was long ago\n2,Or so\n", "isogloss train"),
        ("x/_delta_log/0.json", b"{}", "Delta Lake"),
        ("x/_versions/1.manifest", b"", "Lance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_format_is_named_in_a_short_message(name, content, message):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        load_vectors(Path(name).parts[0])
    assert len(str(error.value)) < 400


def test_scipy_sparse_matrix_is_named():
    scipy.sparse.save_npz("x.npz", scipy.sparse.csr_array(MATRIX))
    with pytest.raises(InputError, match="sparse"):
        load_vectors("x.npz")


def test_line_length_expansion_and_cell_count_are_limited(monkeypatch):
    Path("x.jsonl.gz").write_bytes(gzip.compress(b'{"v":[' + b"0," * inputs.MAX_LINE_BYTES, 1))
    with pytest.raises(InputError, match="line 1: a line must be under 4 MiB"):
        load_vectors("x.jsonl.gz")
    monkeypatch.setattr(inputs, "MIN_EXPANSION_LIMIT_BYTES", 1000)
    Path("x.tsv.gz").write_bytes(gzip.compress(b"a\tb\n" * 100_000))
    with pytest.raises(InputError, match="expands to over 200 times"):
        load_dictionary("x.tsv.gz")
    with xlsxwriter.Workbook("x.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "water"), sheet.write("Z300000", "x")
    ragged = write_lines("x.csv", ["a," * 10_000, *["a,b"] * 3000])
    for path in ("x.xlsx", ragged):
        with pytest.raises(InputError, match="cells, which is the limit"):
            load_dictionary(path)


def test_json_vocabulary_may_exceed_the_line_limit(monkeypatch):
    monkeypatch.setattr(inputs, "MAX_LINE_BYTES", 20)
    np.save("x.npy", MATRIX)
    assert_loaded("x.npy", words=write_lines("vocab.json", [json.dumps(IDS)]))


def test_npy_size_is_checked_before_its_rows(monkeypatch):
    monkeypatch.setattr(reader, "MIN_MAPPED_BYTES", 0)
    monkeypatch.setattr(reader, "MAX_ELEMENTS", 100)
    np.save("x.npy", np.full((50, 4), np.nan))
    with pytest.raises(InputError, match="too large to hold"):
        load_vectors("x.npy")
