"""Splitting JSON and JSON lines into records, whose values stay undecoded so that they can be copied exactly."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Raw

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import (
    MAX_LINE_BYTES,
    PREFIX_BYTES,
    PrefixedReader,
    open_decompressed,
    split_suffix,
    strip_bom,
    wrap_read_errors,
)

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*\[')
SECOND_RECORD = re.compile(rb"\s*[\[{].*[\]}][ \t\r]*\n\s*[\[{]")
MAPPING_COLUMNS = ("key", "value")
COLUMN_NAME = re.compile(r"(source|target|term|word|count|id|embedding|vector)s?|[a-z]{2}", re.IGNORECASE)
MIN_COLUMN_LENGTH = 10  # a shorter list under a word is taken for its translations; set by hand
_decode_level = msgspec.json.Decoder(dict[str, Raw] | list[Raw] | str | int | float | bool | None).decode


def split_json(text: Raw | bytes) -> dict[Any, Raw]:
    """Return the undecoded members of a JSON object by name, or of an array by index. A scalar has none."""
    value = _decode_level(text)
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def iter_json_records(prefix: bytes, file: IO[bytes], path: Path) -> Iterator[dict[Any, Raw]]:
    """Yield the records of the JSON in `prefix` and the rest of `file`. Only JSON lines are streamed."""
    stream = io.BufferedReader(PrefixedReader(file, path, prefix := strip_bom(prefix)))
    if not SECOND_RECORD.match(prefix) and (
        split_suffix(path)[1] not in {".jsonl", ".ndjson"} or re.match(rb"\s*(\[\s*\{|\{\s*\n)", prefix)
    ):
        with wrap_read_errors(f"{path} as JSON"):
            yield from _split_document(Raw(stream.read().strip()))
        return
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise InputError(f"{path}, line {number}: a line must be under {MAX_LINE_BYTES >> 20} MiB.")
        try:
            yield from () if line.isspace() else [_split_record(Raw(line.strip()))]
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: expected one JSON value a line, in UTF-8 ({error}).") from None


def iter_json_objects(path: Path) -> Iterator[dict[Any, object]]:
    """Yield the decoded records of the JSON file `path`. A mapping's value that is an object gives its keys."""
    with open_decompressed(path) as file, wrap_read_errors(path):
        for record in iter_json_records(file.read(PREFIX_BYTES), file, path):
            values = {name: json.loads(bytes(text)) for name, text in record.items()}
            is_scored = tuple(values) == MAPPING_COLUMNS and isinstance(values["value"], dict)
            yield values | {"value": list(values["value"])} if is_scored else values


def _get_kind(text: Raw) -> str:
    """Return "objects", "lists", "numbers" or "list" for an array by its first item, else "object" or "scalar"."""
    start = re.sub(rb"\s", b"", bytes(memoryview(text)[:200]))
    patterns = {"objects": rb"\[\{", "lists": rb"\[\[", "numbers": rb"\[-?\d", "list": rb"\[", "object": rb"\{"}
    return next((kind for kind, pattern in patterns.items() if re.match(pattern, start)), "scalar")


def _split_record(text: Raw) -> dict[Any, Raw]:
    """Return the fields of one record. A scalar or a bare vector is its only field."""
    is_vector = re.fullmatch(rb"\[[-\d\s,]*+[.eE][-+\d\s.,eE]*+\]", text)
    members = {} if is_vector else split_json(text)
    return members or ({} if bytes(text) in {b"{}", b"[]"} else {0: text})


def _find_record_lists(text: Raw, depth: int = 3) -> list[Raw]:
    """Return the arrays of objects within `depth` levels of an API response's envelope.

    An object with `MIN_COLUMN_LENGTH` or more members is not an envelope, and is not searched.
    """
    if _get_kind(text) == "object" and depth and len(members := split_json(text)) < MIN_COLUMN_LENGTH:
        return list(chain.from_iterable(_find_record_lists(member, depth - 1) for member in members.values()))
    return [text] if _get_kind(text) == "objects" else []


def _split_document(text: Raw) -> Iterator[dict[Any, Raw]]:
    """Yield the records of an array, of an envelope around one, of an object of columns, or of a mapping."""
    arrays = _find_record_lists(text) if _get_kind(text) == "object" else [text]
    if len(arrays) == 1:
        yield from map(_split_record, split_json(arrays[0]).values())
        return
    members = split_json(text)
    kinds = set(map(_get_kind, members.values()))
    columns = {} if kinds <= {"numbers"} else {name: split_json(member) for name, member in members.items()}
    rows = max(columns.values(), key=len, default={})
    columns = {name: cells for name, cells in columns.items() if cells.keys() == rows.keys()}
    is_indexed = all(str(row).isdecimal() for row in rows)  # an array, or pandas' object by index
    is_named = len(rows) > 0 and all(map(COLUMN_NAME.fullmatch, members))
    if is_indexed and (is_named or "lists" in kinds or len(rows) > max(MIN_COLUMN_LENGTH, len(members))):
        yield from ({name: cells[row] for name, cells in columns.items()} for row in rows)
    else:
        for name, member in members.items():
            yield dict(zip(MAPPING_COLUMNS, (Raw(msgspec.json.encode(name)), member), strict=True))
