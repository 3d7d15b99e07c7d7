"""Plain `torch.onnx.export` gives standard nodes that a stock ONNX Runtime runs."""

import importlib
import math

import pytest
import torch
from onnx_models import DENSE, Calling, assert_matches, domains, exported, onnx, others
from samples import geometric_calls, sample_call

import fatops
import fatops.nn
from fatops import dropin

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Constant folding")
each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def _dropins():
    dropin.enable()
    yield
    dropin.disable()


@pytest.mark.parametrize("name", DENSE)
def test_torchscript_exporter(path, name):
    function, operands = sample_call(name, lambda tensor: tensor)
    image = None if "att" in name or "bias_act" in name or "dcn" in name else (11, 7)
    model = exported(path, function, operands, axes=(0, 2, 3) if image else (0,))
    onnx.checker.check_model(model, full_check=True)
    assert domains(model) == {""}
    assert_matches(model, function, others(operands, image=image))


@each_exporter
def test_modulated_conv2d(path, dynamo):
    function, (x, weight, styles, noise, bias) = sample_call("modulated_conv2d", lambda tensor: tensor)

    def layer(x, styles):
        return function(x, weight, styles[:, :, 0], noise[0], bias)

    model = exported(path, layer, [x, styles[:, :, None]], dynamo)
    assert domains(model) == {""}
    assert_matches(model, layer, others([x, styles[:, :, None]]))


def test_dynamo_exporter(path):
    """One small model of every operator, since each export takes seconds."""
    taps = torch.rand(4)

    def function(image, flow, filter):
        warped = fatops.filter_interpolation(image, fatops.flow_projection(3 * flow, None, True), filter)
        filtered = fatops.filtered_lrelu(image, taps, taps, taps[:3], up=2, down=2, padding=3)
        resampled = fatops.bias_act(fatops.upsample2d(image, taps), taps[1:], act="lrelu", clamp=1.5)
        return warped, resampled, fatops.correlation(filtered, image, 0)

    operands = [torch.rand(2, channels, 6, 8) for channels in (3, 2, 1)]
    model = exported(path, function, operands, dynamo=True)
    assert domains(model) == {""}
    assert_matches(model, function, others(operands))


@each_exporter
def test_a_window_follows_the_image(path, dynamo):
    def function(image, offset_mask):
        return fatops.dcnv4(image, 3 * offset_mask, (1, 2), padding=0, remove_center=True)

    model = exported(path, function, [torch.rand(2, 4, 6, 3), torch.rand(2, 4, 5, 8)], dynamo, axes=(0, 1, 2))
    assert_matches(model, function, [torch.rand(3, 7, 4, 3), torch.rand(3, 7, 3, 8)])


@each_exporter
@pytest.mark.parametrize(
    "function",
    [
        lambda x: fatops.upfirdn2d(x, torch.ones(4, 3), padding=[-1, -3, -3, 2]),
        lambda x: fatops.correlation(x, x, 1, kernel_size=3, padding=0),
    ],
    ids=["upfirdn2d", "correlation"],
)
def test_a_crop_follows_the_image(path, dynamo, function):
    model = exported(path, function, [torch.rand(2, 3, 9, 12)], dynamo, axes=(0, 2, 3))
    assert_matches(model, function, [torch.rand(3, 3, 11, 8)])


@each_exporter
def test_level_sizes_follow_the_image(path, dynamo):
    layer = fatops.nn.MSDeformAttn(8, 1, 2, 2)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)

    def function(image):
        pixels = image.flatten(2).transpose(1, 2)
        return layer(pixels, pixels[:, :, None, :2], pixels, [image.shape[2:]], None)

    layer.requires_grad_(False)
    model = exported(path, function, [torch.rand(2, 8, 3, 5)], dynamo, axes=(0, 2, 3))
    assert_matches(model, function, [torch.rand(3, 8, 5, 3)])


def test_tables_as_inputs_and_locations_that_are_not_finite(path):
    _, (value, locations, weights) = sample_call("deform_attn", lambda tensor: tensor)
    tables = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    model = exported(path, fatops.ms_deform_attn, [value, *tables, locations, weights])
    locations[0, :3, 0, 0, 0, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    tables = torch.tensor([[1, 6], [5, 2]]), torch.tensor([10, 0])
    assert_matches(model, fatops.ms_deform_attn, [value, *tables, locations, weights])


def test_every_activation_at_an_early_opset(path):
    def function(x, b):
        names = ("linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish")
        return tuple(fatops.bias_act(4 * x, b, act=name, clamp=3) for name in names)

    operands = [torch.randn(2, 3, 4), torch.randn(3)]
    assert_matches(exported(path, function, operands, opset_version=11), function, others(operands))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_crops_uneven_factors_and_channels_last(path, dtype):
    taps = torch.rand(3, 2)

    def function(x):
        return fatops.upfirdn2d(x, taps, (3, 1), (1, 2), (-2, 1, 3, -1), True, 0.5)

    x = torch.rand(2, 3, 6, 5).to(dtype).contiguous(memory_format=torch.channels_last)
    assert_matches(exported(path, function, [x], axes=(0, 2, 3)), function, others([x], image=(9, 4)))


def test_a_result_may_be_changed_in_place(path):
    def function(x):
        return fatops.bias_act(x).mul_(2) + x

    assert_matches(exported(path, function, [torch.rand(2, 3, 4)]), function, [torch.rand(3, 3, 4)])


@each_exporter
@pytest.mark.usefixtures("_dropins")
def test_extensions_that_fill_their_callers_tensors(path, dynamo):
    correlation, projection = map(importlib.import_module, ("correlation_cuda", "flowprojection_cuda"))

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, flow):
            count, projected, volume = torch.zeros_like(flow[:, :1]), torch.zeros_like(flow), flow.new_empty(0)
            projection.FlowProjectionLayer_gpu_forward(flow, count, projected, 0)
            correlation.forward(flow, projected, None, None, volume, 0, 1, 0, 1, 1, 1)
            return volume + count

    operands = [torch.rand(2, 2, 5, 6)]
    assert_matches(exported(path, Layer.apply, operands, dynamo), Layer.apply, others(operands))


@pytest.mark.usefixtures("_dropins")
def test_an_extension_inside_its_projects_function(path):
    extension = importlib.import_module("MultiScaleDeformableAttention")

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, *samples):
            return extension.ms_deform_attn_forward(value, torch.tensor([[3, 4], [2, 2]]), None, *samples, 64)

    _, operands = sample_call("deform_attn", lambda tensor: tensor)
    assert_matches(exported(path, Attention.apply, operands), Attention.apply, others(operands))


def filled(function, like, *operands, after=()):
    output = torch.zeros_like(like)
    function(*operands, output, *after)
    return output


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.usefixtures("_dropins")
def test_extensions_that_are_written_in_python(path):
    from fatops.dropin.stand_ins import mmcv_correlation

    resample, norm, dcn = map(importlib.import_module, ("resample2d_cuda", "channelnorm_cuda", "DCNv3"))

    def function(image, flow):
        sizes = (1, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1)
        pixels, offsets = image.permute(0, 2, 3, 1), flow.permute(0, 2, 3, 1)
        return (
            filled(resample.forward, image, image, flow, after=[1]),
            filled(norm.forward, image[:, :1], image, after=[2]),
            filled(mmcv_correlation.correlation_forward, image[:, None, :1], image, image, after=sizes),
            dcn.dcnv3_forward(pixels, offsets, pixels[..., :1], 1, 1, 1, 1, 0, 0, 1, 1, 1, 3, 1.5, 64, 0),
        )

    operands = [torch.rand(2, 3, 5, 6), torch.rand(2, 2, 5, 6)]
    assert_matches(exported(path, function, operands), function, others(operands))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["softnms", "roi_align", "dim_size", "view"])
def test_stand_ins_that_the_graph_would_miss_are_refused(path, name):
    from fatops.dropin.stand_ins import channel_norm_extension, mmcv_roi_align, mmcv_upright_boxes, torch_scatter

    calls = {
        "softnms": lambda x: mmcv_upright_boxes.softnms(x[0, 0], x[0, 0, 0], torch.zeros(4, 5), 0.3, 0.5, 0, 1, 0),
        "roi_align": lambda x: mmcv_roi_align.roi_align_forward(x, torch.zeros(1, 5), x, x, x, 4, 4, 1.0, 2, 1, True),
        "dim_size": lambda x: torch_scatter.scatter_sum(x[0, 0, 0], x[0, 0, 0].long()),
        "view": lambda x: channel_norm_extension.forward(x, torch.zeros(16).view(1, 1, 4, 4), 2),
    }
    with pytest.raises(NotImplementedError, match=f"{name} cannot be exported to ONNX"):
        exported(path, calls[name], [torch.rand(1, 1, 4, 4)])


def test_a_program_that_was_exported_earlier(path):
    pytest.importorskip("onnxscript")
    function, operands = sample_call("bias_act", lambda tensor: tensor)
    program = torch.export.export(Calling(function), tuple(operands))
    assert "fatops.bias_act" in str(program.graph)
    torch.onnx.export(program, (), str(path), input_names=["input0", "input1"], dynamo=True, verbose=False)
    assert_matches(onnx.load(str(path)), function, others(operands, batch=2))


def test_other_tracers_still_record_the_kernels():
    function, operands = sample_call("bias_act", lambda tensor: tensor)
    assert "fatops::bias_act" in str(torch.jit.trace(function, tuple(operands)).graph)


@pytest.mark.parametrize("name", list(geometric_calls(lambda tensor: tensor)))
def test_boxes_and_points_are_refused(path, name):
    with pytest.raises(NotImplementedError, match=f"{name} cannot be exported to ONNX: the box and point operators"):
        exported(path, *geometric_calls(lambda tensor: tensor)[name])
    assert not path.exists()


@pytest.mark.usefixtures("_dropins")
def test_an_extensions_box_operator_is_refused(path):
    from fatops.dropin.stand_ins import pcdet_iou3d_nms

    def function(boxes):
        overlaps = boxes.new_zeros(3, 3)
        pcdet_iou3d_nms.boxes_iou_bev_gpu(boxes, boxes, overlaps)
        return overlaps

    with pytest.raises(NotImplementedError, match="box_overlap cannot be exported"):
        exported(path, function, [torch.rand(3, 7)])


@pytest.mark.parametrize(("name", "dynamo"), [("sparse_conv", False), ("scatter_mean", False), ("sparse_conv", True)])
def test_sparse_operators_are_refused(path, name, dynamo):
    with pytest.raises(Exception, match=r"fatops\.sparse\.record"):
        exported(path, *sample_call(name, lambda tensor: tensor), dynamo)


def test_flow_projection_is_refused_where_scatters_cannot_add(path):
    with pytest.raises(ValueError, match="opset_version of at least 16"):
        exported(path, *sample_call("flow_projection", lambda tensor: tensor), opset_version=15)


WITH_NUMBERS = {
    "upfirdn2d": (lambda x, **given: fatops.upfirdn2d(x, None, **given), "up padding gain"),
    "upsample2d": (lambda x, **given: fatops.upsample2d(x, None, **given), "up padding gain"),
    "downsample2d": (lambda x, **given: fatops.downsample2d(x, None, **given), "down padding gain"),
    "filtered_lrelu": (fatops.filtered_lrelu, "up down padding gain clamp"),
    "correlation": (lambda x, **given: fatops.correlation(x, x, 1, **given), "padding stride1"),
    "deform_conv2d": (lambda x, **given: fatops.deform_conv2d(x, x[:, :2], x[:, :, :1, :1], **given), "stride"),
    "dcnv3": (lambda x, **given: fatops.dcnv3(x, x[..., :2], x[..., :1], 1, padding=0, **given), "stride offset_scale"),
    "modulated_conv2d": (
        lambda x, **given: fatops.modulated_conv2d(x, torch.ones(2, 3, 1, 1), x[:, :, 0, 0], **given),
        "up padding alpha gain clamp",
    ),
}


@pytest.mark.parametrize(
    ("name", "argument"), [(name, word) for name, (_, words) in WITH_NUMBERS.items() for word in words.split()]
)
def test_an_attribute_that_follows_the_input_is_refused(path, name, argument):
    call, _ = WITH_NUMBERS[name]
    with pytest.raises(ValueError, match=f"{argument} must be plain numbers"):
        exported(path, lambda x: call(x, **{argument: x.shape[2] // 4}), [torch.rand(2, 3, 4, 4)])


def test_one_side_of_a_padding_that_follows_the_input_is_refused(path):
    with pytest.raises(ValueError, match="padding must be plain numbers"):
        exported(path, lambda x: fatops.upsample2d(x, None, padding=[0, x.shape[2] % 2]), [torch.rand(2, 3, 4, 4)])


def test_a_padding_may_follow_the_weights_size(path):
    def function(x, weight):
        return fatops.modulated_conv2d(x, weight, x[:, :, 0, 0], padding=weight.shape[2] // 2)

    model = exported(path, function, [torch.rand(2, 3, 4, 4), torch.rand(2, 3, 3, 3)], axes=())
    assert_matches(model, function, [torch.rand(2, 3, 4, 4), torch.rand(2, 3, 3, 3)])


def test_arguments_are_checked_as_in_an_eager_call(path):
    with pytest.raises(ValueError, match="b must"):
        exported(path, fatops.bias_act, [torch.rand(2, 3, 4), torch.rand(1)])
