"""Writing affine maps for programs that do not import isogloss."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from isogloss.core.arrays import Floats
from isogloss.core.errors import import_optional
from isogloss.formats.files.outputs import get_output_format, open_atomic_output

ONNX_OPSET, ONNX_IR = 13, 8  # old enough for any runtime in use
ONNX_OUTPUTS = {"": "mapped", "document_": "mapped_documents"}  # by the prefix of the map's arrays


def write_affine(maps: Mapping[str, tuple[Floats, Floats]], path: Path) -> None:
    """Write `maps` to `path`, as .npz, .safetensors or .onnx by its suffix.

    Args:
        maps: The weight (d_in, d_out) and the bias (d_out,) of each role. They are named `ROLE_weight` and
            `ROLE_bias`, or `weight` and `bias` for the role "". ONNX holds only the roles "" and "document".
        path: The output.
    """
    suffix = get_output_format(path, (".npz", ".safetensors", ".onnx"))
    arrays: dict[str, Any] = {
        f"{role}_{name}".lstrip("_"): array
        for role, weight_and_bias in maps.items()
        for name, array in zip(("weight", "bias"), weight_and_bias, strict=True)
    }
    with open_atomic_output(path) as file:
        if suffix == ".npz":
            np.savez(file, **arrays)
        else:
            file.write(safetensors.numpy.save(arrays) if suffix == ".safetensors" else _serialize_onnx(arrays))


def _serialize_onnx(arrays: Mapping[str, Floats]) -> bytes:
    """Return an ONNX model that computes `rows @ weight + bias` for each of `ONNX_OUTPUTS` that `arrays` has."""
    onnx = import_optional("onnx", extra="onnx")
    helper, (input_dimensions, output_dimensions) = onnx.helper, arrays["weight"].shape
    nodes, outputs, initializers = [], [], []
    for prefix, output in ONNX_OUTPUTS.items():
        if (names := [f"{prefix}weight", f"{prefix}bias"])[0] in arrays:
            nodes.append(helper.make_node("Gemm", ["rows", *names], [output]))
            outputs.append(helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, ["n", output_dimensions]))
            initializers += [onnx.numpy_helper.from_array(arrays[name], name) for name in names]
    rows = helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, ["n", input_dimensions])
    graph = helper.make_graph(nodes, "isogloss", [rows], outputs, initializers)
    model = helper.make_model(graph, ir_version=ONNX_IR, opset_imports=[helper.make_opsetid("", ONNX_OPSET)])
    return bytes(model.SerializeToString())
