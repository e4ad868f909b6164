"""`apply` changes the vector column of a table and copies everything else unchanged."""

import datetime
import decimal
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

import isogloss
from tests.spaces import normalize_rows

ROW_COUNT = 6
OLD = np.float32(np.random.default_rng(0).normal(size=(60, 4)))
NEW = np.float32(OLD @ np.random.default_rng(1).normal(size=(4, 5)))
TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)
SCALAR_TYPES = [
    (pa.int16(), st.integers(-99, 99)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.bool_(), st.booleans()),
    (pa.string(), TEXTS),
    (pa.large_string(), TEXTS),
    (pa.binary(), st.binary(max_size=3)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us", "UTC"), st.datetimes(timezones=st.just(datetime.UTC))),
    (pa.decimal128(20, 3), st.decimals(-(10**16), 10**16, places=3)),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, 1.0, "2020-01-01"]) | TEXTS,
    lambda values: st.dictionaries(st.sampled_from("abc"), values, max_size=2) | st.lists(values, max_size=1),
    max_leaves=3,
)


@st.composite
def draw_type(draw, depth=2):
    """Return an Arrow type and the strategy of its values, None included."""
    kind = draw(st.sampled_from(["scalar", "list", "struct", "map"])) if depth else "scalar"
    if kind == "scalar":
        arrow_type, values = draw(st.sampled_from(SCALAR_TYPES))
        return arrow_type, st.none() | values
    item_type, items = draw(draw_type(depth - 1))
    arrow_type, values = {
        "list": (pa.list_(item_type), st.lists(items, max_size=1)),
        "struct": (pa.struct({"item": item_type}), st.fixed_dictionaries({"item": items})),
        "map": (pa.map_(pa.string(), item_type), st.lists(st.tuples(TEXTS, items), max_size=1)),
    }[kind]
    return arrow_type, st.none() | values


@pytest.fixture(scope="module")
def alignment():
    return isogloss.align(OLD, NEW, paired=True, method="procrustes", keep="target")


def assert_vectors_mapped(alignment, actual, is_null):
    assert [vector is None for vector in actual] == list(is_null)
    expected = alignment.map(OLD[: len(actual)], "source")[~np.array(is_null)]
    np.testing.assert_allclose([vector for vector in actual if vector is not None], expected, atol=1e-5)


def draw_vectors(data):
    is_null = [False, *data.draw(st.lists(st.booleans(), min_size=ROW_COUNT - 1, max_size=ROW_COUNT - 1))]
    return [None if missing else row.tolist() for row, missing in zip(OLD, is_null)], is_null


@settings(max_examples=30)
@given(st.data(), st.sampled_from(["zstd", "gzip", "none"]), st.sampled_from([".parquet", ".arrow"]), st.booleans())
def test_arrow_columns_keep_values_types_and_compression(alignment, data, codec, suffix, is_nested):
    vectors, is_null = draw_vectors(data)
    vector_type = data.draw(st.sampled_from([pa.list_(pa.float32()), pa.large_list(pa.float64())]))
    arrays = {"embedding": pa.array(vectors, vector_type), "topic": pa.array(list("abcabd")).dictionary_encode()}
    for index, (arrow_type, values) in enumerate(data.draw(st.lists(draw_type(), max_size=3))):
        arrays[f"other_{'xyz'[index]}"] = pa.array([data.draw(values) for _ in vectors], arrow_type)
    if is_nested:
        arrays["embedding"] = pa.StructArray.from_arrays([arrays["embedding"], pa.array(range(6))], ["values", "n"])
    table = pa.table(arrays, metadata={"licence": "MIT"}).select(data.draw(st.permutations(list(arrays))))
    parquet.write_table(table, "in.parquet", compression=codec, row_group_size=4)
    alignment.apply("in.parquet", f"out{suffix}", "source", column="embedding" + ".values" * is_nested)
    expected = parquet.read_table("in.parquet")
    actual = (parquet if suffix == ".parquet" else feather).read_table(f"out{suffix}")
    assert (actual.schema, actual.schema.metadata) == (expected.schema, {b"licence": b"MIT"})
    expected, actual, name = expected.flatten(), actual.flatten(), "embedding" + ".values" * is_nested
    assert actual.drop_columns(name).to_pylist() == expected.drop_columns(name).to_pylist()
    assert_vectors_mapped(alignment, actual[name].to_pylist(), is_null)
    if suffix == ".parquet":
        before, after = (parquet.read_metadata(f"{side}.parquet").row_group(0).to_dict() for side in ("in", "out"))
        codecs = [
            {chunk["compression"] for chunk in group["columns"] if chunk["physical_type"] not in {"FLOAT", "DOUBLE"}}
            for group in (before, after)
        ]
        assert codecs[0] == codecs[1]


@settings(max_examples=25)
@given(st.data(), st.booleans())
def test_json_fields_are_copied_exactly(alignment, data, is_nested):
    vectors, is_null = draw_vectors(data)
    records = [data.draw(st.dictionaries(st.sampled_from(["x", "y"]), JSON_VALUES)) for _ in vectors]
    for record, vector in zip(records, vectors):
        record["data"] = [{"index": 0, "embedding": vector}] if is_nested else vector
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    alignment.apply("in.jsonl", "out.jsonl", "source")
    actual = [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]
    mapped = [record["data"][0].pop("embedding") if is_nested else record.pop("data") for record in actual]
    assert_vectors_mapped(alignment, mapped, is_null)
    for record in records:
        record["data"][0].pop("embedding") if is_nested else record.pop("data")
    assert json.dumps(actual, sort_keys=True) == json.dumps(records, sort_keys=True)


@pytest.mark.parametrize(
    ("name", "header", "row", "null_row", "notation"),
    [
        ("a.csv", "id,title,v\n", '007,"a, ""b""","%s"\n', '8,"",\n', ("[", ",", "]")),
        ("a.csv", "\ufeffTitle\r\nid;title;v\r\n", "007;a, b;%s\r\n", "8;;\r\n", ("[", ", ", "]")),
        ("a.csv", "id,title,v\n", '007,a,"%s"\n', "8,b,{}\n", ("{", ",", "}")),
        ("a.tsv", "", '007\ta "b",\\tc\t%s\n', "8\t\\N\t\\N\n", ("{", ",", "}")),
        ("a.csv", "id,title,v\n", "007,a,%s\n", "8,b,\n", ("[", " ", "]")),
    ],
)
def test_delimited_text_keeps_its_dialect(alignment, name, header, row, null_row, notation):
    def format_table(matrix):
        opening, separator, closing = notation
        rows = [row % (opening + separator.join(numbers) + closing) for numbers in matrix]
        return (header + "".join(rows[:2]) + null_row + "".join(rows[2:])).encode()

    Path(name).write_bytes(format_table(OLD[:ROW_COUNT].astype(str)))
    alignment.apply(name, f"mapped-{name}", "source")
    alignment.apply(name, "mapped.jsonl", "source")
    records = [json.loads(line, parse_float=str) for line in Path("mapped.jsonl").read_text().splitlines()]
    numbers = [vector for record in records if (vector := [*record.values()][-1])]
    np.testing.assert_allclose(np.float32(numbers), alignment.map(OLD[:ROW_COUNT], "source"), atol=1e-5)
    assert Path(f"mapped-{name}").read_bytes() == format_table(numbers)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_dimension_columns_are_renumbered_around_other_columns(alignment, suffix):
    lines = [f"w{index};{';'.join(row.astype(str))};note\n".replace(".", ",") for index, row in enumerate(OLD)]
    Path("in.csv").write_text("word;V1;V2;V3;V4;comment\n" + "".join(lines))
    alignment.apply("in.csv", f"out{suffix}", "source")
    np.testing.assert_allclose(isogloss.load_vectors(f"out{suffix}").matrix, alignment.map(OLD, "source"), atol=1e-5)
    if suffix == ".csv":
        header, first_row = Path("out.csv").read_text().splitlines()[:2]
        assert (header, first_row.count(","), first_row[-5:]) == ("word;V0;V1;V2;V3;V4;comment", 5, ";note")


def test_int96_timestamps_and_null_fixed_size_lists_are_preserved(alignment):
    vectors = pa.array([*OLD[:2].tolist(), None], pa.list_(pa.float32(), 4))
    table = pa.table({"valid_to": [datetime.datetime(9999, 12, 31)] * 3, "v": vectors})
    parquet.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True)
    alignment.apply("in.parquet", "out.parquet", "source")
    actual = parquet.read_table("out.parquet", coerce_int96_timestamp_unit="us")
    assert parquet.read_metadata("out.parquet").schema.column(0).physical_type == "INT96"
    assert (actual["valid_to"], actual["v"].type.list_size) == (table["valid_to"], 5)
    assert_vectors_mapped(alignment, actual["v"].to_pylist(), [False, False, True])


def test_json_to_parquet_types_scalars_and_keeps_objects_as_json(alignment):
    records = [{"id": i, "meta": {"page": 0.5 if i else 1}, "v": row.tolist()} for i, row in enumerate(OLD[:2])]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    alignment.apply("in.jsonl", "out.parquet", "source")
    actual = parquet.read_table("out.parquet").to_pydict()
    assert (actual["id"], actual["meta"]) == ([0, 1], ['{"page": 1}', '{"page": 0.5}'])


def test_decimal_keys_are_written_to_text_with_every_digit(alignment):
    key = decimal.Decimal("12345678901234567890.5")
    parquet.write_table(pa.table({"id": [key], "v": [OLD[0].tolist()]}), "in.parquet")
    alignment.apply("in.parquet", "out.csv", "source")
    assert Path("out.csv").read_text().splitlines()[1].startswith(f'{key},"[')


def test_unit_length_scales_every_mapped_row(alignment, run_cli):
    np.save("in.npy", OLD)
    alignment.save("m.iso")
    assert run_cli("apply m.iso in.npy --from source -o out.npy --unit-length").status == 0
    np.testing.assert_allclose(np.load("out.npy"), normalize_rows(alignment.map(OLD, "source")), atol=1e-6)
