"""DCNv1 and DCNv2 under the names of mmcv, detectron2, BasicSR, DCNv2, CenterNet and torchvision."""

import copy
import importlib
import math
import pickle

import pytest
import torch
from comparing import assert_matches, with_gaps
from torch.nn.functional import conv2d
from torch.testing import assert_close

import fatops
from fatops import dropin
from fatops.dropin import _originals
from fatops.dropin.stand_ins import centernet_layers, dcnv2_extension, deform_conv_extension
from fatops.reference.deform_conv_with_torch import deform_conv2d as reference

# The two axes differ in everything, so that no swap can pass.
GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}
V1 = {"kW": 2, "kH": 3, "dW": 1, "dH": 2, "padW": 2, "padH": 1, "dilationW": 3, "dilationH": 1}
V2 = {"kernel_h": 3, "kernel_w": 2, "stride_h": 2, "stride_w": 1, "pad_h": 1, "pad_w": 2}
V2.update(dilation_h=1, dilation_w=3)
GROUPS = {"group": 2, "deformable_group": 3}
EXTENSIONS = ["mmcv._ext", "detectron2._C", "basicsr.ops.dcn.deform_conv_ext"]
NONE = torch.empty(0)

# Each operand's shape, values and gradient, from torchvision 0.25 with a stride of 2 and GOLDEN_GRAD. The samples lie
# inside, on whole pixels, across the border and outside, and all the numbers are exact in binary.
GOLDEN = {
    "input": (
        [1, 1, 3, 4],
        [1, 4, -2, 3, 0, 5, 2, -1, 6, -3, 1, 2],
        [0.75, 0.25, -1.5, 0.5, 0.375, 0.25, -3.375, 0.375, -0.125, 1.125, -1, -1],
    ),
    "offset": (
        [1, 8, 1, 2],
        [0.5, -0.25, 0.25, 0, -1.5, 0.75, 0, 0.5, 0.25, 1, -0.5, 0.5, 1.25, 0, 0, -0.75],
        [-1, 4, 8, -7.5, 0, -8, 0, 0, -3, 3, -1.5, -2, 4.5, 0, 4.5, 13.5],
    ),
    "mask": ([1, 4, 1, 2], [1, 0.5, 0.25, 2, -1, 1, 0.5, 0.75], [3, 6, 0, 0, 0.75, -3, -6.75, -7.5]),
    "weight": ([1, 1, 2, 2], [2, -1, 1, 3], [3, 0, -3.75, -3]),
    "bias": ([1], [0.5], [-1]),
}
GOLDEN_OUTPUT, GOLDEN_GRAD = [-0.625, 3.3125], [1, -2]


def operands(device, dtype=torch.float64, groups=2):
    shapes = {"input": (3, 6, 5, 7), "offset": (3, 36, 3, 8), "mask": (3, 18, 3, 8), "weight": (4, 6 // groups, 3, 2)}
    return {name: torch.randn(shape).to(device, dtype) for name, shape in {**shapes, "bias": (4,)}.items()}


def expected(given, grad):
    exact = {name: tensor.double().cpu().requires_grad_() for name, tensor in given.items()}
    output = reference(**exact, **GEOMETRY)
    return output.detach(), dict(zip(exact, torch.autograd.grad(output, list(exact.values()), grad.double().cpu())))


@pytest.fixture(params=EXTENSIONS)
def call(request, install):
    """Calls a function as each project does: mmcv passes the numbers by keyword, and the others by position."""
    install({f"{package}/__init__.py": "" for package in ("mmcv", "detectron2", "basicsr", "basicsr/ops/dcn")})
    dropin.enable()
    module = importlib.import_module(request.param)

    def run(name, *tensors, **numbers):
        function = getattr(module, name.replace("parameters", "filter") if "detectron2" in request.param else name)
        return function(*tensors, **numbers) if "mmcv" in request.param else function(*tensors, *numbers.values())

    return run


def test_dcnv1(device, call):
    input, offset, _, weight, _ = operands(device).values()
    output, grad = torch.full((3, 4, 3, 8), math.nan).to(input), torch.randn(3, 4, 3, 8).to(input)
    result, gradients = expected({"input": input, "offset": offset, "weight": weight}, grad)
    grad_input, grad_offset, grad_weight = map(torch.ones_like, (input, offset, weight))
    numbers, step = {**V1, **GROUPS}, {"im2col_step": 2}  # It does not divide the batch.
    call("deform_conv_forward", input, weight, offset, output, NONE, NONE, **numbers, **step)
    call("deform_conv_backward_input", input, offset, grad, grad_input, grad_offset, weight, NONE, **numbers, **step)
    call("deform_conv_backward_parameters", input, offset, grad, grad_weight, NONE, NONE, **numbers, scale=3, **step)
    assert_matches(output, result)
    assert_matches(grad_input, 1 + gradients["input"])
    assert_matches(grad_offset, gradients["offset"])
    assert_matches(grad_weight, 1 + 3 * gradients["weight"])


def modulated(call, given, grad, numbers, start=0):
    """The output, and the buffers of the gradients, which hold `start` before the call."""
    input, offset, mask, weight, bias = given.values()
    output = torch.full_like(grad, math.nan)
    buffers = {name: torch.full_like(tensor, start) for name, tensor in given.items()}
    tensors = (input, weight, bias, NONE, offset, mask)
    call("modulated_deform_conv_forward", *tensors, output, NONE, **numbers)
    ordered = [buffers[name] for name in ("input", "weight", "bias", "offset", "mask")]
    call("modulated_deform_conv_backward", *tensors, NONE, *ordered, grad, **numbers)
    return output, buffers


def directly(name, *tensors, **numbers):
    return getattr(deform_conv_extension, name)(*tensors, **numbers)


@pytest.mark.parametrize("with_bias", [True, False])
def test_dcnv2(device, call, with_bias):
    given, grad = operands(device), torch.randn(3, 4, 3, 8, dtype=torch.float64, device=device)
    result, gradients = expected({name: x for name, x in given.items() if with_bias or name != "bias"}, grad)
    given.update(offset=with_gaps(given["offset"]), mask=with_gaps(given["mask"]))
    given["bias"] = given["bias"] if with_bias else grad.new_ones(1)
    output, buffers = modulated(call, given, with_gaps(grad), {**V2, **GROUPS, "with_bias": with_bias}, start=1)
    assert_matches(output, result)
    for name, gradient in gradients.items():
        assert_matches(buffers[name], gradient + (name not in ("offset", "mask")), name)
    assert with_bias or buffers["bias"].item() == 1


def square(kernel, stride, padding):
    sizes = [size for size in (kernel, stride, padding, 1) for _ in "hw"]
    return {**dict(zip(V2, sizes)), "group": 1, "deformable_group": 1, "with_bias": True}


def test_golden_values(device, dtype):
    def tensor(values, shape=(1, 1, 1, 2)):
        return torch.tensor(values, dtype=dtype, device=device).view(shape)

    given = {name: tensor(values, shape) for name, (shape, values, _) in GOLDEN.items()}
    output, buffers = modulated(directly, given, tensor(GOLDEN_GRAD), square(2, 2, 0))
    assert output.flatten().tolist() == GOLDEN_OUTPUT
    assert {name: buffers[name].flatten().tolist() for name in GOLDEN} == {name: x[2] for name, x in GOLDEN.items()}


def test_a_new_layer_has_no_slope_in_its_padding(device):
    shapes = {"input": (1, 1, 1, 1), "offset": (1, 18, 1, 1), "mask": (1, 9, 1, 1), "weight": (1, 1, 3, 3), "bias": 1}
    given = {name: torch.ones(shape, device=device) * (name != "offset") for name, shape in shapes.items()}
    _, buffers = modulated(directly, given, given["input"], square(3, 1, 1))
    # Only the centre tap is inside, and the next pixel along either axis is 0.
    assert buffers["offset"].flatten().tolist() == [0] * 8 + [-1, -1] + [0] * 8


def test_autocast_does_not_change_an_extensions_dtype(device):
    input, offset, mask, weight, bias = operands(device, torch.float32, groups=1).values()
    arguments = (input, weight, bias, offset, mask, *V2.values(), 3)
    with torch.autocast(device):
        output = dcnv2_extension.dcn_v2_forward(*arguments)
    assert_close(output, dcnv2_extension.dcn_v2_forward(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_h": 2, "kernel_w": 3}, r"weight must have a window of \[2, 3\], got shape \[4, 3, 3, 2\]"),
        ({"group": 1}, "input must have 3 channels for group=1, got 6"),
        ({"deformable_group": 1}, "offset must have 12 channels for deformable_group=1, got 36"),
        ({"deformable_group": 0}, "deformable_group must be between 1"),
        ({"stride_w": 0}, "stride must be"),
        ({"stride_w": 2}, "offset must have shape"),
        ({"mask": torch.zeros(3, 18, 3, 7)}, "mask must have shape"),
        ({"bias": torch.zeros(1)}, "bias must have shape"),
        ({"input": torch.zeros(6, 5, 7)}, "input must have"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given, numbers = operands("cpu", torch.float32), {**V2, **GROUPS, "with_bias": True}
    (given if change.keys() <= given.keys() else numbers).update(change)
    with pytest.raises(ValueError, match=message) as raised:
        modulated(directly, given, torch.zeros(3, 4, 3, 8), numbers)
    assert isinstance(raised.value, RuntimeError)  # As the originals raise.


@pytest.mark.parametrize("name", ["input", "offset"])
def test_a_buffer_of_another_shape_is_rejected(name):
    input, offset, _, weight, _ = operands("cpu").values()
    buffers = {"input": torch.zeros_like(input), "offset": torch.zeros_like(offset)}
    buffers[name] = buffers[name][None]
    tensors = (input, offset, input.new_zeros(3, 4, 3, 8), *buffers.values(), weight, NONE)
    with pytest.raises(ValueError, match=f"grad_{name} must have"):
        deform_conv_extension.deform_conv_backward_input(*tensors, **V1, **GROUPS, im2col_step=1)


def test_the_dcnv2_repository(device, install):
    install({"project/DCNv2/dcn_v2.py": "import _ext as backend"})
    dropin.enable()
    backend = importlib.import_module("project.DCNv2.dcn_v2").backend
    given, grad = operands(device, groups=1), torch.randn(3, 4, 3, 8, dtype=torch.float64, device=device)
    result, gradients = expected(given, grad)
    tensors = [given[name] for name in ("input", "weight", "bias", "offset", "mask")]
    assert_matches(backend.dcn_v2_forward(*tensors, *V2.values(), 3), result)
    assert_close([x.cpu() for x in backend.dcn_v2_backward(*tensors, grad, *V2.values(), 3)], list(gradients.values()))
    with pytest.raises(NotImplementedError, match="not its deformable RoI pooling"):
        backend.dcn_v2_psroi_pooling_forward()


@pytest.mark.parametrize("build", [{}, {"_ext.so": "?"}])
@pytest.mark.parametrize("is_near", [True, False])
def test_ext_is_dcnv2s_only_near_its_python(install, build, is_near):
    install({**build, "dcn_v2.py" if is_near else "elsewhere/dcn_v2.py": ""})
    dropin.enable()
    if is_near:
        assert importlib.import_module("_ext").__fatops__
    else:
        with pytest.raises(ImportError):
            importlib.import_module("_ext")


@pytest.mark.parametrize("is_edited", [False, True])
def test_centernets_copy(install, monkeypatch, is_edited):
    layers, functions = "from .dcn_v2_func import DCNv2Function\nDCN = 'theirs'\n", "from ._ext import dcn_v2\n"
    published = {"centernet_layers": layers, "centernet_functions": functions}
    listed = {name: [_originals.python_fingerprint(text)] for name, text in published.items()}
    monkeypatch.setattr(_originals, "_listed", {"python": listed, "c++": {}}.get)
    install({"centernet/DCNv2/dcn_v2.py": layers + "EDIT = 1" * is_edited, "centernet/DCNv2/dcn_v2_func.py": functions})
    dropin.enable()
    module = importlib.import_module("centernet.DCNv2.dcn_v2")
    assert (module.DCN == "theirs") is is_edited
    given = operands("cpu")
    assert_close(module.DCNv2Function(*GEOMETRY.values(), 3)(*given.values()), reference(**given, **GEOMETRY))


def test_centernets_layer(device):
    layer = centernet_layers.DCN(6, 4, kernel_size=(3, 2), **GEOMETRY, deformable_groups=3).to(device, torch.float64)
    assert list(layer.state_dict()) == ["weight", "bias", "conv_offset_mask.weight", "conv_offset_mask.bias"]
    assert 0.15 < layer.weight.abs().max() <= 1 / 6
    input = operands(device)["input"]
    assert_close(layer(input), conv2d(input, layer.weight, **GEOMETRY) / 2)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    predicted = layer.conv_offset_mask(input)
    result = reference(input, predicted[:, :36], layer.weight, layer.bias, **GEOMETRY, mask=predicted[:, 36:].sigmoid())
    assert_close(layer(input), result)


def test_centernets_optional_nms_only_imports(install):
    program = "try:\n  import external.nms\n  found = True\nexcept ImportError:\n  found = False"
    install({"external/__init__.py": "", "program.py": program})
    dropin.enable()
    with pytest.raises(ImportError):
        importlib.import_module("external.nms")
    install({"external/nms.pyx": ""})
    assert not importlib.import_module("program").found
    with pytest.raises(NotImplementedError, match=r"does not provide external\.nms\.soft_nms"):
        importlib.import_module("external.nms").soft_nms()


def test_an_old_mmdetection3d_imports(install):
    install({"mmdet3d/ops/voxel/__init__.py": "from .voxel_layer import hard_voxelize"})
    dropin.enable()
    with pytest.raises(NotImplementedError, match="hard_voxelize, and the original is not installed"):
        importlib.import_module("mmdet3d.ops.voxel").hard_voxelize()


TORCHVISION = {
    "torchvision/__init__.py": "from . import ops\n__version__ = '0.25'",
    "torchvision/ops/__init__.py": "from .deform_conv import DeformConv2d, deform_conv2d",
    "torchvision/ops/deform_conv.py": """
        import torch
        from fatops.reference.deform_conv_with_torch import deform_conv2d as reference

        def deform_conv2d(*arguments, **options):
            return reference(*arguments, **options)

        class DeformConv2d(torch.nn.Module):
            def forward(self, **given):
                return deform_conv2d(**given)
    """,
    "restorers.py": """
        import functools
        import torch
        import torchvision
        import torchvision.ops as operators
        from torchvision.ops import DeformConv2d, deform_conv2d as renamed

        class ThroughThePackage(torch.nn.Module):
            def forward(self, **given):
                assert torchvision.__version__ == "0.25"
                return torchvision.ops.deform_conv2d(**given)

        class ThroughAHelper(torch.nn.Module):
            def forward(self, **given):
                return helper(given)

        def helper(given):
            return operators.deform_conv.deform_conv2d(**given)

        class Renamed(torch.nn.Module):
            def forward(self, **given):
                return renamed(**given)

        class Held(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.convolve = functools.partial(renamed, bias=None)

            def forward(self, **given):
                return self.convolve(**given)

        def deform_conv2d(x):
            return torchvision.__version__

        class Namesake(torch.nn.Module):
            def forward(self, x):
                return deform_conv2d(x)
    """,
}


@pytest.fixture
def restorers(install):
    install(TORCHVISION)
    yield importlib.import_module("restorers")
    dropin.unpatch()


@pytest.mark.parametrize("name", ["DeformConv2d", "ThroughThePackage", "ThroughAHelper", "Renamed", "Held"])
def test_patch_takes_every_way_to_torchvision(device, restorers, launches, name):
    layer, other = getattr(restorers, name)(), getattr(restorers, name)()
    given = {key: tensor.requires_grad_() for key, tensor in operands(device).items()}

    def results(model):
        launches.clear()
        output = model(**given, **GEOMETRY)
        return output, torch.autograd.grad(output.square().sum(), list(given.values()))

    assert dropin.patch(layer) == ["convolve" if name == "Held" else "forward"]
    theirs = results(other)
    assert not launches
    for model in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(results(model), theirs)
        assert launches == ["deform_conv2d", "deform_conv2d_backward"]
        dropin.unpatch(model)
        results(model)
        assert not launches


def test_patch_leaves_a_namesake(restorers):
    with pytest.raises(ValueError, match="got a Namesake with none"):
        dropin.patch(restorers.Namesake())


def test_a_patched_layer_keeps_its_inputs_dtype_under_autocast(device, restorers):
    layer, given = restorers.Renamed(), {**operands(device, torch.float32), **GEOMETRY}
    dropin.patch(layer)
    with torch.autocast(device):
        output = layer(**given)
    assert_close(output, fatops.deform_conv2d(**given), rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs PyTorch 2")
def test_a_patched_layer_compiles_to_the_operator(restorers):
    layer, given, graphs = restorers.ThroughThePackage(), {**operands("cpu"), **GEOMETRY}, []
    dropin.patch(layer)
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_close(compiled(**given), reference(**given))
    assert "fatops.deform_conv2d" in graphs[0]
