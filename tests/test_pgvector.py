"""The how-to for pgvector, and the round trip of `apply`, against a real PostgreSQL server."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import isogloss
from tests.spaces import make_encoder_views


@pytest.fixture(scope="module")
def server():
    """Start PostgreSQL on loopback, and yield the environment in which psql reaches it."""
    if "PGVECTOR_BIN" not in os.environ:
        pytest.skip("needs PGVECTOR_BIN: the directory with the programs of a PostgreSQL that has pgvector")
    programs, user = Path(os.environ["PGVECTOR_BIN"]), "nobody" if os.geteuid() == 0 else None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(*arguments):
            subprocess.run(
                [programs / arguments[0], "-D", "data", *arguments[1:]], cwd=directory, user=user, check=True
            )

        run_program("initdb", "-U", "postgres", "-A", "trust", "--no-sync")
        run_program("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k {directory}", "start")
        try:
            path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
            yield os.environ | {"PATH": path, "PGHOST": "127.0.0.1", "PGPORT": str(port), "PGUSER": "postgres"}
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")


def run_psql(environment, statement, rows=None):
    arguments = ["psql", "-Atq", "-v", "ON_ERROR_STOP=1", "-c", statement]
    return subprocess.check_output(arguments, input=rows, env=environment, text=True)


@pytest.fixture
def run_sql(server):
    run_psql(server, "DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE EXTENSION vector")
    return partial(run_psql, server)


@pytest.mark.parametrize("vector_type", ["real[]", "vector"])
@pytest.mark.parametrize(("file_name", "options"), [("docs.csv", "CSV HEADER"), ("docs.tsv", "(HEADER)")])
def test_apply_preserves_the_other_columns_of_a_table(run_sql, run_cli, rng, vector_type, file_name, options):
    old, new = make_encoder_views(200, rng)
    alignment = isogloss.migrate(old, new, keep="new")
    alignment.save("m.iso")
    run_sql(rf"""
        CREATE TABLE docs AS SELECT * FROM unnest(
            ARRAY[9007199254740993, 2, 3, 4],
            ARRAY['', NULL, E'a\tb\nc "d", \\N', 'NULL'],
            ARRAY['9999-12-31', NULL, '0001-01-01', 'infinity']::date[],
            ARRAY[1.50, NULL, 1e30, 0.1]::numeric[]
        ) AS t(id, body, day, price);
        ALTER TABLE docs ADD embedding {vector_type};
    """)
    for key, row in zip((9007199254740993, 2, 3), old, strict=False):
        run_sql(f"UPDATE docs SET embedding = ARRAY{row.tolist()}::real[]::{vector_type} WHERE id = {key}")
    run_sql(rf"\copy docs TO '{file_name}' {options}")
    assert run_cli(f"apply m.iso {file_name} --from old -o mapped.{file_name}").status == 0
    run_sql("CREATE TABLE mapped (LIKE docs)")
    run_sql(rf"\copy mapped FROM 'mapped.{file_name}' {options}")
    others = "SELECT id, body, day::text, price::text, embedding IS NULL FROM"
    assert run_sql(f"SELECT count(*) FROM ({others} docs INTERSECT {others} mapped) AS equal_rows") == "4\n"
    actual = run_sql("SELECT array_to_string(embedding::real[], ' ') FROM mapped WHERE id = 2").split()
    np.testing.assert_allclose(np.float32(actual), alignment.map(old[1:2], "old")[0], atol=1e-5)


def test_how_to_fills_the_new_column(server, run_sql, rng):
    old, new = make_encoder_views(2000, rng)
    run_sql("CREATE TABLE docs (id int PRIMARY KEY, embedding vector(48), fresh vector(64))")
    lines = (f"{i}\t{old[i].tolist()}\t{new[i].tolist() if i % 3 == 0 else chr(92) + 'N'}\n" for i in range(2000))
    run_sql("COPY docs FROM STDIN", "".join(lines))
    page = (Path(__file__).parents[1] / "docs/how-to/change-encoder.md").read_text(encoding="utf-8")
    script = re.search(r"## PostgreSQL.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    subprocess.run(["sh", "-ec", script], env=server, check=True)
    assert run_sql("SELECT count(*) FROM docs WHERE fresh IS NULL") == "0\n"
    unseen = range(1, 300, 3)
    found = run_sql(
        ";".join(f"SELECT id FROM docs ORDER BY fresh <=> '{new[i].tolist()}' LIMIT 1" for i in unseen[:40])
    )
    assert np.mean(np.int64(found.split()) == unseen[:40]) > 0.9
