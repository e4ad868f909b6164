"""Tests that the kernel cache is keyed by the source that a kernel depends on."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import isogloss
from isogloss.compute import jit

KERNEL_SOURCE = """\
from isogloss.compute.jit import compile_kernel
from cached_package.helpers import (
    scale_value,
)

@compile_kernel
def apply_scale(value):
    return scale_value(value)
"""
HELPER_SOURCE = """\
from cached_package import constants
from isogloss.compute.jit import compile_inline

@compile_inline
def scale_value(value):
    return value * constants.FACTOR
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that writes modules, imports them as a new process would, and returns (result, is_cached)."""
    (package := tmp_path / "cached_package").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_run(**sources):
        for name, source in sources.items():
            (package / f"{name}.py").write_text(source)
            os.utime(package / f"{name}.py", (1e9, 1e9))  # the modification time must not be what detects an edit
        importlib.invalidate_caches()
        try:
            importlib.import_module("cached_package.unrelated")
            kernel = importlib.import_module("cached_package.kernels").apply_scale
            return kernel(10), bool(kernel.stats.cache_hits)
        finally:
            for name in [name for name in sys.modules if name.startswith("cached_package")]:
                del sys.modules[name]
            jit._read_source.cache_clear()
            jit._hash_dependencies.cache_clear()

    return write_and_run


def test_cache_is_invalidated_only_by_edits_to_dependencies(run_kernel):
    sources = {"kernels": KERNEL_SOURCE, "helpers": HELPER_SOURCE, "constants": "FACTOR = 2"}
    assert run_kernel(__init__="", unrelated="", **sources) == (20, False)
    assert run_kernel(unrelated="VALUE = 1") == (20, True)
    assert run_kernel(constants="FACTOR = 3") == (30, False)
    assert run_kernel(helpers=HELPER_SOURCE.replace("*", "+")) == (13, False)
    assert run_kernel() == (13, True)


def test_dependencies_include_every_import_of_each_kernel_module():
    root = Path(isogloss.__file__).parent
    paths = [path for path in root.rglob("*.py") if "\n@compile_" in path.read_text("utf-8")]
    assert root / "compute/topk_kernels.py" in paths
    for path in paths:
        module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
        imports = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ImportFrom)]
        assert not any(node.level for node in imports)
        expected = {node.module for node in imports if node.module.startswith("isogloss")}
        assert expected <= jit.find_dependencies(module.__name__)


def test_cached_kernel_loads_without_the_compiler_registries():
    program = (
        "import sys, numpy as np; from isogloss.compute import get_backend; rows = np.eye(100, dtype='f');"
        "print(get_backend('cpu').compute_row_dots(rows, rows).sum(), 'numba.np.arraymath' in sys.modules)"
    )
    outputs = [subprocess.check_output([sys.executable, "-c", program], text=True) for _ in range(2)]
    assert outputs[1].split() == ["100.0", "False"]
