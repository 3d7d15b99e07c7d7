"""`fatops.onnx` writes each operator as one node with a body, or attention as TensorRT's node."""

import importlib

import pytest
import torch
from onnx_models import DENSE, assert_matches, domains, exported, onnx, onnxruntime, others, run
from samples import sample_call

import fatops.onnx
from fatops.reference import with_torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Constant folding")
each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
KNOWS_OVERLOADS = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 27)


def with_nodes(tmp_path, function, operands, **options):
    model = exported(tmp_path / "model.onnx", function, operands, export=fatops.onnx.export, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def nodes_of(model, domain="ai.fatops"):
    return [node for node in model.graph.node if node.domain == domain]


def attributes_of(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def inlined(model):
    return importlib.import_module("onnx.inliner").inline_local_functions(model)


def two_layers(x, b):
    projected, count = fatops.flow_projection(fatops.bias_act(x, b, act="relu"), return_count=True)
    return fatops.bias_act(fatops.bias_act(projected, act="tanh"), b, act="relu"), count


@pytest.mark.parametrize("name", DENSE)
def test_an_operator_is_one_node_whose_body_runs(tmp_path, name):
    function, operands = sample_call(name, lambda tensor: tensor)
    image = None if "att" in name or "bias_act" in name or "dcn" in name else (11, 7)
    model = with_nodes(tmp_path, function, operands, axes=(0, 2, 3) if image else (0,))
    assert len(nodes_of(model)) == len(model.functions) == 1
    assert {node.domain for node in model.functions[0].node} == {""}
    assert_matches(model, function, others(operands, image=image))


def test_the_stored_form_of_version_1(tmp_path):
    def function(x, taps):
        x = fatops.filtered_lrelu(x, None, taps, down=2, padding=(1, 2), gain=2, slope=0.25)
        return fatops.bias_act(x, act="swish", clamp=8)

    model = with_nodes(tmp_path, function, [torch.rand(2, 3, 8, 8), torch.rand(4)])
    assert {entry.domain: entry.version for entry in model.opset_import}["ai.fatops"] == 1
    first, second = nodes_of(model)
    assert (first.op_type, list(first.input)) == ("filtered_lrelu", ["input0", "", "", "input1"])
    assert attributes_of(first) == {
        "up": 1,
        "down": 2,
        "padding": [1, 1, 2, 2],
        "gain": 2.0,
        "slope": 0.25,
        "flip_filter": 0,
    }
    assert (second.op_type, list(second.input)) == ("bias_act", list(first.output))
    assert attributes_of(second) == {"dim": 1, "act": b"swish", "alpha": pytest.approx(0.2), "clamp": 8.0}


@each_exporter
def test_nodes_of_one_operator_get_their_own_bodies(tmp_path, dynamo):
    operands = [torch.rand(2, 2, 5, 6), torch.rand(2, requires_grad=True)]
    model = with_nodes(tmp_path, two_layers, operands, dynamo=dynamo)
    assert [node.overload for node in nodes_of(model) if node.op_type == "bias_act"] == ["0", "1", "0"]
    assert_matches(inlined(model), two_layers, others(operands))
    if KNOWS_OVERLOADS:
        assert_matches(model, two_layers, others(operands))
    else:
        with pytest.raises(Exception, match="this_runtime_ignores_function_overloads"):
            run(model, operands)


def test_a_node_inside_a_projects_function(tmp_path):
    class Layer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: fatops.flow_projection(fatops.upsample2d(x, None), return_count=True)[1])

    operands = [torch.rand(2, 2, 4, 4)]
    model = with_nodes(tmp_path, Layer.apply, operands)
    assert [node.op_type for node in nodes_of(model)] == ["upfirdn2d", "flow_projection"]
    assert_matches(model, Layer.apply, others(operands))


def test_a_fixed_model_keeps_its_sizes_through_a_node(tmp_path):
    def function(x):
        weight = fatops.bias_act(x, act="tanh")
        return torch.nn.functional.conv2d(x, weight)

    operands = [torch.rand(2, 3, 4, 4)]
    assert_matches(with_nodes(tmp_path, function, operands, axes=()), function, others(operands, batch=2))


def test_a_failure_keeps_the_file_and_later_exports_are_plain(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"earlier")
    function, operands = sample_call("bias_act", lambda tensor: tensor)
    with pytest.raises(ValueError, match="opset_version must be at least 16, got 13"):
        with_nodes(tmp_path, function, operands, opset_version=13)
    assert (tmp_path / "model.onnx").read_bytes() == b"earlier"
    assert domains(exported(tmp_path / "plain.onnx", function, operands)) == {""}


def tensorrt_stand_in(tmp_path, node, shapes):
    """A body for TensorRT's node by its documented layout, from the reference's `grid_sample`."""

    def attend(value, locations, weights):
        return with_torch.ms_deform_attn(value, shapes, locations, weights).unflatten(2, (2, 8))

    body = exported(tmp_path / "body.onnx", attend, sample_call("deform_attn", lambda tensor: tensor)[1])
    inputs, outputs = ["input0", "shapes", "starts", "input1", "input2"], [body.graph.output[0].name]
    signature = (node.domain, node.op_type, inputs, outputs)
    return onnx.helper.make_function(*signature, body.graph.node, body.opset_import, ["plugin_version"])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("name", "dynamo"), [("deform_attn", False), ("deform_attn_fused", True)])
def test_tensorrts_attention_node(tmp_path, name, dynamo):
    function, operands = sample_call(name, lambda tensor: tensor)
    options = {"export": fatops.onnx.export_for_tensorrt, "plugin_version": "2"}
    model = exported(tmp_path / "model.onnx", function, operands, dynamo, **options)
    (node,) = nodes_of(model, "trt.plugins")
    assert (node.op_type, attributes_of(node)) == ("MultiscaleDeformableAttnPlugin_TRT", {"plugin_version": b"2"})
    model.functions.append(tensorrt_stand_in(tmp_path, node, [(3, 4), (2, 2)]))
    assert_matches(model, function, others(operands))
    model.graph.output.extend(
        onnx.helper.make_tensor_value_info(table, onnx.TensorProto.INT32, None) for table in node.input[1:3]
    )
    assert [table.tolist() for table in run(model, operands)[1:]] == [[[3, 4], [2, 2]], [0, 12]]


@pytest.mark.parametrize("name", ["ragged_attention", "discrete_attention", "bias_act"])
def test_what_tensorrts_node_lacks_stays_standard(tmp_path, name):
    function, operands = sample_call(name, lambda tensor: tensor)
    model = exported(tmp_path / "model.onnx", function, operands, export=fatops.onnx.export_for_tensorrt)
    assert domains(model) == {""}
    assert_matches(model, function, others(operands))
