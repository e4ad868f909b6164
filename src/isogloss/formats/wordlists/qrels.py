"""Reading relevance labels, in BEIR's format or TREC's."""

import re
from pathlib import Path

from isogloss.core.errors import InputError
from isogloss.formats.files.inputs import read_lines

type Qrels = dict[str, dict[str, int]]

GRADE = re.compile(r"-?\d{1,4}(\.0*)?")


def read_qrels(path: Path) -> Qrels:
    """Return the relevance grade by query id and then by document id.

    A line is `query document grade` (BEIR, with an optional header) or `query iteration document grade` (TREC).
    If a line has tabs between all of its fields, its ids may contain spaces.
    """
    qrels: Qrels = {}
    for number, line in enumerate(read_lines(path, "utf-8-sig"), 1):
        fields = line.strip().split("\t" if line.count("\t") > 1 else None)
        if len(fields) in {3, 4} and GRADE.fullmatch(fields[-1]):
            qrels.setdefault(fields[0], {})[fields[-2]] = int(float(fields[-1]))
        elif fields and (number > 1 or len(fields) not in {3, 4} or fields[-1][0].isdigit()):
            expected = "'query document grade' or 'query 0 document grade', with an integer grade"
            raise InputError(f"{path}, line {number}: expected {expected}, got {line[:80]!r}.")
    return qrels
