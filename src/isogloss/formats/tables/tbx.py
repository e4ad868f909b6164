"""Reading and writing TermBase eXchange (ISO 30042) files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import SubElement

from isogloss.core.languages import parse_language
from isogloss.formats.files.inputs import open_decompressed, wrap_read_errors
from isogloss.formats.files.unsupported import reject_unsupported_format

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
REJECTED_STATUS = re.compile(r"\s*(deprecated|superseded|notRecommended|obsolete|forbidden)", re.IGNORECASE)
INVALID_XML_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def iter_tbx_concepts(path: Path) -> Iterator[dict[str, list[str]]]:
    """Yield the terms of each concept by language tag, from TBX version 2 or 3. Deprecated terms are omitted."""
    with open_decompressed(path) as file, wrap_read_errors(f"{path} as TBX"):
        root = ElementTree.parse(file).getroot()  # expat limits entity expansion and loads no external entity
    if root.tag.rpartition("}")[2] not in {"martif", "tbx"}:
        reject_unsupported_format(path, b"<?xml ")
    for concept in (*root.iterfind(".//{*}termEntry"), *root.iterfind(".//{*}conceptEntry")):
        terms = defaultdict(list)
        for section, group in ((parent, child) for parent in concept for child in parent):
            is_rejected = any(REJECTED_STATUS.match(note.text or "") for note in group.iterfind(".//{*}termNote"))
            if (term := group.find(".//{*}term")) is not None and not is_rejected:
                terms[section.get(XML_LANG) or section.get("lang", "")].append(
                    " ".join("".join(term.itertext()).split())
                )
        yield terms


def write_tbx(file: IO[bytes], header: Sequence[str], rows: Iterable[Sequence[object]], names: Sequence[str]) -> None:
    """Write TBX version 2. A row has a term for each of the two spaces `names`; its other cells become a note."""

    def escape_text(value: object) -> str:
        return INVALID_XML_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(value))

    tags = [name if re.fullmatch(r"\w\w-\w+", name) else parse_language(name) or name for name in names]
    root = ElementTree.Element("martif", {"type": "TBX", XML_LANG: tags[0]})
    SubElement(
        SubElement(SubElement(SubElement(root, "martifHeader"), "fileDesc"), "sourceDesc"), "p"
    ).text = "isogloss"
    body = SubElement(SubElement(root, "text"), "body")
    for number, row in enumerate(rows, 1):
        concept = SubElement(body, "termEntry", id=f"c{number}")
        if notes := [
            f"{name}: {cell}" for name, cell in zip(header[2:], row[2:], strict=True) if cell not in {None, ""}
        ]:
            SubElement(concept, "note").text = escape_text("; ".join(notes))
        for tag, term in ((tag, term) for tag, term in zip(tags, row, strict=False) if term):
            SubElement(SubElement(SubElement(concept, "langSet", {XML_LANG: tag}), "tig"), "term").text = escape_text(
                term
            )
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(file, "utf-8", xml_declaration=True)
