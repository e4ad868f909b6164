"""An error names its own cause, and leaves nothing changed."""

import gzip
import os
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import isogloss
from isogloss import InputError
from isogloss.compute import threads
from isogloss.formats.vectors import reader, word2vec

ISOGLOSS = [sys.executable, "-m", "isogloss"]


@pytest.mark.parametrize("name", ["x.vec.gz", "x.vec.bz2", "x.vec.xz", "x.vec.zst", "x.parquet"])
def test_corrupt_file_raises_input_error(vector_files, name):
    isogloss.save_vectors(vector_files[0], name)
    original = Path(name).read_bytes()
    for content in (original[:20] + bytes([255] * 40) + original[60:], original[: len(original) // 2]):
        Path(name).write_bytes(content)
        with pytest.raises(InputError, match=name):
            isogloss.load_vectors(name)


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 9)], ids=["encrypted", "deflate64"])
def test_unsupported_zip_raises_input_error(vector_files, offset, value):
    with zipfile.ZipFile("x.zip", "w") as archive:
        archive.write("a.vec")
    content = bytearray(Path("x.zip").read_bytes())
    content[content.index(b"PK\1\2") + offset] = value
    Path("x.zip").write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot read .*x\.zip"):
        isogloss.load_vectors("x.zip")


def test_callback_exception_is_not_wrapped(vector_files):
    def raise_broken_pipe(progress):
        raise BrokenPipeError

    Path("a.vec.gz").write_bytes(gzip.compress(Path("a.vec").read_bytes()))
    with pytest.raises(BrokenPipeError):
        isogloss.load_vectors("a.vec.gz", progress=raise_broken_pipe)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_on_stdout_exits_2():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*ISOGLOSS, "methods"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stderr) == (2, "Error: cannot write to standard output: No space left on device.\n")


def test_corrupt_numba_cache_is_recompiled(vector_files, tmp_path):
    arguments = [sys.executable, "-c", "import isogloss; print(len(isogloss.load_vectors('a.vec')))"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    subprocess.run(arguments, env=environment, check=True, capture_output=True)
    entries = list(tmp_path.glob("kernels/**/*.nb?"))
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:30])
    assert subprocess.check_output(arguments, env=environment) == b"400\n"


def test_read_only_file_is_not_replaced(vector_files):
    Path("a.vec").chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        isogloss.save_vectors(vector_files[1], "a.vec")


def test_partial_read_restores_blas_threads(vector_files, monkeypatch):
    monkeypatch.setattr(word2vec, "BLOCK_BYTES", 500)
    monkeypatch.setattr(reader, "PREFIX_BYTES", 500)
    Path("bad.vec").write_bytes(Path("a.vec").read_bytes().replace(b"\na200 ", b"\na200 x"))
    with threadpool_limits(2):
        before = threadpool_info()
        isogloss.load_vectors("a.vec", max_words=20)
        with pytest.raises(InputError) as kept_alive:
            isogloss.load_vectors("bad.vec")
        assert (threadpool_info(), kept_alive.type) == (before, InputError)


def test_blas_is_restored_by_another_thread_than_the_one_that_held_it():
    entered, left = threading.Event(), threading.Event()

    def hold_limit():
        with threads.limit_blas_threads():
            entered.set()
            left.wait()

    with threadpool_limits(2):
        before, other = threadpool_info(), threading.Thread(target=hold_limit)
        with threads.limit_blas_threads():
            other.start()
            entered.wait()
        left.set()
        other.join()
        assert threadpool_info() == before


def test_thread_local_blas_limit_is_set_in_every_worker(monkeypatch):
    class Mkl:
        internal_api, local = "mkl", threading.local()
        num_threads = property(lambda self: getattr(self.local, "count", 4))

        def set_num_threads(self, count):
            self.local.count = count

    library = Mkl()
    monkeypatch.setattr(threads, "_get_blas_libraries", lambda: [library])
    assert threads.map_parallel(lambda _: library.num_threads, range(8)) == [1] * 8
    assert library.num_threads == 4
