"""With fatops' library, ONNX Runtime runs the kernels in place of the nodes' bodies."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from onnx_models import DENSE, exported, library_or_skip, onnx, others, run
from samples import sample_call

import fatops.onnx

LIBRARY = library_or_skip()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def one_node(name, operands, domain="ai.fatops", **attributes):
    """A model written by hand, whose node has no body."""
    helper, names = onnx.helper, [f"input{place}" for place in range(len(operands))]
    types = [helper.np_dtype_to_tensor_dtype(operand.numpy().dtype) for operand in operands]
    inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in zip(names, types)]
    node = helper.make_node(name, names, ["y"], domain=domain, **attributes)
    graph = helper.make_graph([node], name, inputs, [helper.make_tensor_value_info("y", types[0], None)])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_runs_the_kernels(tmp_path, function, operands):
    """The bodies are made to give NaN, so that a result can only be a kernel's."""
    model = exported(tmp_path / "model.onnx", function, operands, export=fatops.onnx.export)
    for body in model.functions:
        if body.overload.isdigit():
            for node in body.node:
                node.output[:] = ["unused" if name == body.output[0] else name for name in node.output]
            body.node.append(onnx.helper.make_node("Sub", ["unused", "unused"], ["zero"]))
            body.node.append(onnx.helper.make_node("Div", ["zero", "zero"], body.output[:1]))
    operands = others(operands)
    expected = function(*operands)
    expected = list(expected) if isinstance(expected, tuple) else [expected]
    torch.testing.assert_close(run(model, operands, LIBRARY), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in DENSE if name != "correlation"])  # Its body is slow to export.
def test_each_operator(tmp_path, name):
    assert_runs_the_kernels(tmp_path, *sample_call(name, lambda tensor: tensor))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes_several_bodies_and_a_second_output(tmp_path, dtype):
    def function(x, b):
        x = fatops.bias_act(fatops.bias_act(x, b, act="relu", gain=2), act="tanh")
        return fatops.flow_projection(x, return_count=True)

    assert_runs_the_kernels(tmp_path, function, [torch.rand(2, 2, 5, 6, dtype=dtype), torch.rand(2)])


def test_mmdeploys_attention_node():
    _, (value, *samples) = sample_call("deform_attn", lambda tensor: tensor)
    operands = [value, torch.tensor([[3, 4], [2, 2]]).int(), torch.tensor([4, 0]).int(), *samples]
    model = one_node("MMCVMultiScaleDeformableAttention", operands, "mmdeploy", im2col_step=64)
    assert torch.equal(run(model, operands, LIBRARY)[0], fatops.ms_deform_attn(*operands))


def test_workspace_and_an_empty_batch():
    a, b = torch.rand(2, 3, 5, 6), torch.rand(2, 3, 5, 6, dtype=torch.float64)  # The second needs a copy.
    model = one_node("correlation", [a, b])
    assert torch.equal(run(model, [a, b], LIBRARY)[0], fatops.correlation(a, b))
    assert run(model, [a[:0], b[:0]], LIBRARY)[0].shape == (0, 81, 5, 6)


@pytest.mark.parametrize(
    ("operands", "attributes", "message"),
    [
        ([torch.rand(2, 3), torch.rand(4)], {}, "b must"),
        ([torch.rand(2, 3), torch.ones(3, dtype=torch.bool)], {}, "b must be floating-point, int32, int64 or uint8"),
        ([torch.rand([1] * 9)], {}, "x must have at most 8 axes, got 9"),
        ([torch.rand(2, 3)], {"act": "gelu"}, "act must be one of linear, .* got 'gelu'"),
        ([torch.rand(2, 3)], {"gain": 2}, "gain must be of type FLOAT, got INT"),
        ([torch.rand(2, 3)], {"dim": [1, 1]}, "dim must"),
    ],
)
def test_bad_nodes_get_clear_errors(operands, attributes, message):
    with pytest.raises(Exception, match=message):
        run(one_node("bias_act", operands, **attributes), operands, LIBRARY)


def test_a_bad_thread_count():
    operands = [torch.rand(2, 3)]
    with pytest.raises(Exception, match=r"fatops\.threads must be an integer of at least 0, got '2x'"):
        run(one_node("bias_act", operands), operands, LIBRARY, threads="2x")


def test_a_process_with_no_pytorch_finds_the_library():
    code = "import sys; sys.modules.update(torch=None, onnx=None); import fatops.onnx as o; print(o.library_path())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == LIBRARY


def test_a_build_without_the_library_says_so(monkeypatch):
    monkeypatch.setattr(fatops.onnx, "_LIBRARY", Path(LIBRARY + ".absent"))
    with pytest.raises(FileNotFoundError, match=r"built without onnxruntime_c_api\.h"):
        fatops.onnx.library_path()
