"""What the tests of ONNX export share."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import fatops.onnx
from fatops._backends.description import DEFINITIONS
from fatops._backends.onnx_export import is_exported

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

DENSE = [
    *(name for name, op in DEFINITIONS.items() if is_exported(op)),
    "ragged_attention",
    "discrete_attention",
    "fused_attention_on_points",
    "smooth_bias_act",
    "strided_correlation",
]


def library_or_skip():
    try:
        return fatops.onnx.library_path()
    except FileNotFoundError:
        pytest.skip("fatops was built without ONNX Runtime's header", allow_module_level=True)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def exported(path, function, operands, dynamo=False, axes=(0,), export=torch.onnx.export, **options):
    """Writes `function` to `path`, with `axes` dynamic in each operand of three axes or more."""
    names = [f"input{place}" for place in range(len(operands))]
    dynamic = [list(axes) if operand.ndim > 2 else [] for operand in operands]
    if dynamo:
        pytest.importorskip("onnxscript")
        shapes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in dynamic)
        options.update(dynamic_shapes=(shapes,), verbose=False)
    else:
        options["dynamic_axes"] = {name: {axis: f"{name}_{axis}" for axis in own} for name, own in zip(names, dynamic)}
    export(Calling(function).eval(), tuple(operands), str(path), input_names=names, dynamo=dynamo, **options)
    return onnx.load(str(path))


def session_of(model, library=None, threads="1"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if library:
        options.add_session_config_entry("fatops.threads", threads)
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(model, operands, library=None, threads="1"):
    session = session_of(model, library, threads)
    given = {f"input{place}": operand.numpy() for place, operand in enumerate(operands)}
    return [torch.from_numpy(np.array(result)) for result in session.run(None, given)]


def assert_matches(model, function, operands):
    with torch.no_grad():
        expected = function(*operands)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    assert_close(run(model, operands), expected, equal_nan=True)


def others(operands, batch=3, image=None):
    """Operands of another batch, and perhaps another image size, with values on both sides of 0 and 1."""
    shapes = [(batch, item.shape[1], *(image or item.shape[2:])) if item.ndim > 2 else item.shape for item in operands]
    return [(torch.rand(shape) * 1.6 - 0.3).to(item.dtype) for shape, item in zip(shapes, operands)]


def domains(model):
    return {node.domain for node in model.graph.node}
