"""Tests that the low-precision first stage of a search, in int8, never changes a result."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from isogloss.compute import TopKRequest, cpu_search, get_backend, int8_tile
from isogloss.compute.int8_tile import INSTRUCTION_SETS, emit_tile, enable_features
from isogloss.compute.intrinsics import FLOAT, INT, LONG
from isogloss.compute.quantization import QuantizedPanels
from isogloss.core.errors import InputError

X86_FEATURES = {
    "avx512vnni": "+avx2,+fma,+avx512f,+avx512bw,+avx512vnni",
    "avxvnni": "+avx2,+fma,+avxvnni",
    "avx2": "+avx2,+fma",
}


def make_hard_cases():
    """Return named (x, y) pairs that stress the quantization error bounds."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 700, 67)).astype(np.float32)
    norms = 10 ** rng.uniform(-3, 3, (700, 1)).astype(np.float32)
    return {
        "plain": (x, y),
        "unequal norms": (x * norms, y * norms[::-1]),
        "near ties": (x, y[:1] + np.float32(1e-4) * y),
        "one large axis": (x + np.float32(300) * np.eye(1, 67, dtype=np.float32), y),
        "saturated codes": (np.sign(x), np.sign(y)),
        "parallel rows in three segments": (
            long_rows := np.sign(rng.normal(size=(200, 301)), dtype=np.float32),
            long_rows,
        ),
        "zero rows": (x * (norms > 1), y * (norms < 1)),
        "tiny": (x * np.float32(1e-12), y * np.float32(1e-12)),
    }


def run_searches(backend, x, y):
    """Return the results of two forward searches and a backward one, and the offsets of the second."""
    offsets = np.float32(np.abs(x @ y.T).mean() * np.sin(np.arange(len(y))))
    return backend.search_top_k(
        backend.to_device(x), backend.to_device(y), [TopKRequest(1), TopKRequest(12, offsets)], [TopKRequest(5)]
    ), offsets


@pytest.mark.parametrize("case", make_hard_cases())
def test_search_misses_no_better_candidate(backend, case):
    """Check scores against float64, and that no omitted candidate beats the k-th by more than rounding error."""
    x, y = make_hard_cases()[case]
    actual, offsets = run_searches(backend, x, y)
    dense, rounding = np.float64(x) @ y.T, 2e-6 * (abs(x) @ abs(y.T))
    views = (dense, rounding), (dense - offsets, rounding + 2e-7 * abs(offsets)), (dense.T, rounding.T)
    for (indices, scores), (exact, error) in zip(actual, views):
        assert (abs(np.take_along_axis(exact, indices, 1) - scores) <= np.take_along_axis(error, indices, 1)).all()
        others = exact - error
        np.put_along_axis(others, indices, -np.inf, 1)
        assert (others.max(axis=1) <= scores[:, -1]).all()


def assert_int8_matches_blas(feature):
    assert cpu_search.get_instruction_set().feature == feature
    cpu_search.MAX_RESCORE_FRACTION = 1
    for x, y in make_hard_cases().values():
        cpu_search.MIN_INT8_SIZE = 1
        int8_results = run_searches(get_backend("cpu"), x, y)
        cpu_search.MIN_INT8_SIZE = 10**9
        np.testing.assert_equal(int8_results, run_searches(get_backend("cpu"), x, y))


@pytest.mark.parametrize("feature", [instruction_set.feature for instruction_set in INSTRUCTION_SETS])
def test_int8_search_is_bitwise_equal_to_blas_search(feature):
    if not binding.get_host_cpu_features().get(feature):
        pytest.skip(f"this processor has no {feature}")
    limits = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": X86_FEATURES[feature]} if feature != "dotprod" else {}
    program = f"from tests.test_engine import assert_int8_matches_blas; assert_int8_matches_blas({feature!r})"
    subprocess.run([sys.executable, "-c", program], env=os.environ | limits, cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize(
    ("instruction_set", "instruction"),
    list(zip(INSTRUCTION_SETS, ["vpdpbusd", "{vex}", "vpmaddubsw", "sdot"], strict=True)),
)
def test_emit_tile_compiles_to_expected_instruction(instruction_set, instruction):
    module = ir.Module()
    arrays = [ir_type.as_pointer() for ir_type in (INT, FLOAT, INT, FLOAT, FLOAT)]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [LONG, *arrays]), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tile(builder, instruction_set, function.args[0], function.args[1:])
    builder.ret_void()
    enable_features(function, X86_FEATURES.get(instruction_set.feature, "+dotprod").split(","))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("x86_64-linux" if instruction_set.feature in X86_FEATURES else "aarch64-linux")
    assert instruction in target.create_target_machine().emit_assembly(binding.parse_assembly(str(module)))


def test_arm_instruction_set_is_selected_from_numpy_features(monkeypatch):
    monkeypatch.setattr(type(int8_tile.cpu_target.target_context.codegen()), "magic_tuple", lambda _: ("", "", ""))
    monkeypatch.setattr(int8_tile, "numpy_cpu_features", {"ASIMDDP": True})
    assert int8_tile.get_instruction_set.__wrapped__().feature == "dotprod"
    monkeypatch.setattr(int8_tile, "numpy_cpu_features", {"ASIMDDP": False})
    assert int8_tile.get_instruction_set.__wrapped__() is None


def build_arm_program(step_count, arrays):
    """Return a static AArch64 Linux executable that reads the bytes of `arrays`, runs the tile and writes the last."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "_start")
    enable_features(function, ["+dotprod"])
    builder = ir.IRBuilder(function.append_basic_block())
    buffers = [builder.alloca(INT if array.dtype == np.int32 else FLOAT, array.size) for array in arrays]

    # llvmlite has no AArch64 assembler, so system calls go through this machine code: mov x8, x3; svc 0; ret.
    stub, address, header_size = struct.pack("<3I", 0xAA0303E8, 0xD4000001, 0xD65F03C0), 0x400000, 64 + 56
    system_call = builder.inttoptr(LONG(address + header_size), ir.FunctionType(LONG, [LONG] * 4).as_pointer())

    def emit_system_call(number, descriptor, buffer, size):
        builder.call(system_call, [LONG(descriptor), builder.ptrtoint(buffer, LONG), LONG(size), LONG(number)])

    read, write, exit_process = 63, 64, 93
    for buffer, array in zip(buffers, arrays):
        emit_system_call(read, 0, buffer, array.nbytes)
    emit_tile(builder, INSTRUCTION_SETS[-1], LONG(step_count), buffers)
    emit_system_call(write, 1, buffers[-1], arrays[-1].nbytes)
    emit_system_call(exit_process, 0, buffers[-1], 0)
    builder.unreachable()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux").create_target_machine()
    sections = binding.ObjectFileRef.from_data(machine.emit_object(binding.parse_assembly(str(module)))).sections()
    code = stub + next(section.data() for section in sections if section.is_text())
    entry, size = address + header_size + len(stub), header_size + len(code)
    header = struct.pack("<16sHHIQQQIHHH6x", b"\x7fELF\2\1\1", 2, 183, 1, entry, 64, 0, 0, 64, 56, 1)
    return header + struct.pack("<IIQQQQQQ", 1, 5, 0, address, address, size, size, 0x1000) + code


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="qemu-aarch64 is not installed")
def test_arm_tile_bounds_the_products_tightly(rng, tmp_path):
    x, y = (rng.normal(size=(row_count, 131)).astype(np.float32) for row_count in (6, 64))
    x_panel, y_panel = (QuantizedPanels.from_rows(rows, INSTRUCTION_SETS[-1], len(rows)) for rows in (x, y))
    arrays = [*x_panel, *y_panel, np.zeros((6, 64), np.float32)]
    (tmp_path / "tile").write_bytes(build_arm_program(x_panel.codes.shape[1], arrays))
    (tmp_path / "tile").chmod(0o700)
    (tmp_path / "input").write_bytes(b"".join(array.tobytes() for array in arrays))
    with (tmp_path / "input").open("rb") as stdin:
        output = subprocess.check_output(["qemu-aarch64", tmp_path / "tile"], stdin=stdin)
    excess = (np.frombuffer(output, np.float32).reshape(6, 64) - x @ y.T) / 131
    assert 0 <= excess.min() <= excess.max() < 0.03


@pytest.fixture
def matmul_settings():
    settings = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    previous = [setting.fp32_precision for setting in settings]
    yield settings
    settings[0].fp32_precision, settings[1].fp32_precision = previous


def test_torch_precision_settings_are_ignored_and_restored(backend, matmul_settings):
    x, y = make_hard_cases()["plain"]
    expected = backend.compute_product(backend.to_device(x), backend.to_device(y)), run_searches(backend, x, y)
    matmul_settings[0].fp32_precision, matmul_settings[1].fp32_precision = "tf32", "bf16"
    with torch.autocast("cuda" if backend.name == "cuda" else "cpu"):
        np.testing.assert_equal(
            (backend.compute_product(backend.to_device(x), backend.to_device(y)), run_searches(backend, x, y)), expected
        )
    assert [setting.fp32_precision for setting in matmul_settings] == ["tf32", "bf16"]


def test_get_backend_validates_cuda_index(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert get_backend("cuda:1").device == torch.device("cuda", 1)
    with pytest.raises(InputError, match="'cuda:2' is not available"):
        get_backend("cuda:2")
