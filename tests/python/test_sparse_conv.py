import json
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import assert_matches, check_with_gradients, misaligned, with_gaps

import fatops
from fatops.bench.workload import allowing_tf32
from fatops.reference import with_torch

pytestmark = pytest.mark.usefixtures("poisoned")

GOLDEN = Path(__file__).parent / "golden" / "minkowski"


def voxels(device, count=700, extent=6):
    return fatops.CoordinateMap(
        (torch.randint(-extent, extent, (count, 4)) // torch.tensor([extent, 1, 1, 1])).to(device)
    )


def operands(kernel_map, dtype, in_channels=16, out_channels=24):
    shapes = {
        "features": (len(kernel_map.input), in_channels),
        "weight": (kernel_map.volume, in_channels, out_channels),
        "bias": (out_channels,),
    }
    return {name: torch.randn(shape).to(kernel_map.input.coordinates.device, dtype) for name, shape in shapes.items()}


def check(kernel_map, arrays, size=3, transposed=False):
    shifts = torch.tensor(fatops.kernel_offsets(size, 3)) * (-1 if transposed else 1)
    pairs = with_torch.kernel_pairs(kernel_map.input.coordinates.cpu(), kernel_map.output.coordinates.cpu(), shifts)
    return check_with_gradients(
        lambda **given: fatops.sparse_conv(kernel_map=kernel_map, **given),
        lambda **given: with_torch.sparse_conv(pairs=pairs, rows=len(kernel_map.output), **given),
        arrays,
    )


@pytest.mark.parametrize("channels", [(1, 1), (3, 20), (32, 32), (64, 64), (96, 136), (200, 7)])
def test_submanifold(device, dtype, channels):
    kernel_map = fatops.KernelMap(voxels(device))
    check(kernel_map, operands(kernel_map, dtype, *channels))


@pytest.mark.parametrize("channels", [(32, 32), (64, 96), (128, 256), (256, 256)])
@pytest.mark.parametrize(
    ("precision", "tf32", "limit"), [("float32", False, 1e-5), ("float32", True, 1e-3), ("float16", False, 5e-4)]
)
def test_long_sums_keep_their_accuracy(device, channels, precision, tf32, limit):
    """Positive operands, so that a bias in the rounding adds up. A GPU gets enough rows for its widest tiles."""
    kernel_map = fatops.KernelMap(voxels(device, 30000, 10) if device == "cuda" else voxels(device, 200, 2))
    features, weight, _ = (
        array.abs() / 8 for array in operands(kernel_map, getattr(torch, precision), *channels).values()
    )
    grad = torch.rand(len(features), channels[1]).to(features)

    def results(*arrays):
        leaves = [array.detach().requires_grad_() for array in arrays[:2]]
        output = fatops.sparse_conv(*leaves, kernel_map)
        return [output, *torch.autograd.grad(output, leaves, arrays[2])]

    with allowing_tf32(torch.backends.cuda.matmul, tf32):
        rounded = results(features, weight, grad)
    for got, exact in zip(rounded, results(features.double(), weight.double(), grad.double())):
        assert (got - exact).norm() < limit * exact.norm()


@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 2), (1, 2), (5, 1), (2, 1), (3, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_strided_and_transposed(device, dtype, size, stride, transposed):
    fine = voxels(device)
    sides = [fine, fine.strided(stride)][:: -1 if transposed else 1]
    kernel_map = fatops.KernelMap(*sides, size, transposed=transposed, backward=False)
    check(kernel_map, operands(kernel_map, dtype), size, transposed)


@pytest.mark.parametrize("precision", [torch.float16, torch.float32])
def test_a_large_cloud_repeats_every_bit(device, precision):
    kernel_map = fatops.KernelMap(voxels(device, 60000, 20))
    arrays = operands(kernel_map, precision, 8, 8)
    check(kernel_map, arrays)
    leaves = [tensor.requires_grad_() for tensor in arrays.values()]
    outputs = [fatops.sparse_conv(*leaves[:2], kernel_map, leaves[2]) for _ in range(2)]
    first, second = ([output, *torch.autograd.grad(output, leaves, outputs[0])] for output in outputs)
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("precision", [torch.float16, torch.float32])
@pytest.mark.parametrize("channels", [(32, 32), (64, 64), (48, 96), (128, 256)])
@pytest.mark.parametrize(("count", "extent"), [(3000, 8), (45000, 26), (200000, 45)])
def test_every_schedule_of_tiles_matches_and_repeats(device, precision, channels, count, extent):
    """From fewer tiles than blocks to several for each, with 1 to 27 offsets. Small integers make every sum exact."""
    if device == "cpu":
        pytest.skip("only a GPU schedules tiles")
    kernel_map = fatops.KernelMap(voxels(device, count, extent))
    features, weight, bias = (array.sign() for array in operands(kernel_map, precision, *channels).values())
    padded = torch.nn.functional.pad(features.float(), [0, 0, 0, 1])
    expected = bias + sum(padded[rows] @ matrix for rows, matrix in zip(kernel_map.neighbors.T.long(), weight.float()))
    for _ in range(2):
        assert torch.equal(fatops.sparse_conv(features, weight, kernel_map, bias), expected.to(precision))


@pytest.mark.parametrize("layout", [misaligned, with_gaps])
def test_any_strides(device, dtype, layout):
    kernel_map = fatops.KernelMap(voxels(device))
    check(kernel_map, {name: layout(tensor) for name, tensor in operands(kernel_map, dtype).items()})


def test_autocast_rounds_features_and_weight(device):
    kernel_map = fatops.KernelMap(voxels(device))
    features, weight, bias = operands(kernel_map, torch.float32).values()
    with torch.autocast(device, torch.bfloat16):
        output = fatops.sparse_conv(features, weight.requires_grad_(), kernel_map, bias)
    assert torch.equal(output, fatops.sparse_conv(features.bfloat16(), weight.bfloat16(), kernel_map, bias))
    output.float().sum().backward()
    exact = weight.detach().double().requires_grad_()
    fatops.sparse_conv(features.bfloat16().double(), exact, kernel_map).sum().backward()
    assert_matches(weight.grad, exact.grad)


@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
def test_the_short_route_gives_the_bits_of_the_registered_operator(device, dtype, wanted, monkeypatch):
    kernel_map = fatops.KernelMap(voxels(device), kernel_size=2, backward=False)
    arrays = list(operands(kernel_map, dtype).values())
    leaves = [arrays[index].requires_grad_() for index in wanted]

    def results():
        output = fatops.sparse_conv(*arrays[:2], kernel_map, arrays[2])
        return [output, *torch.autograd.grad(output, leaves, output.detach())]

    direct = results()
    monkeypatch.setattr("fatops._backends.pytorch.route", lambda *arguments: None)
    assert all(map(torch.equal, direct, results()))


def test_a_second_derivative_raises(device):
    kernel_map = fatops.KernelMap(voxels(device))
    features, weight, _ = (array.requires_grad_() for array in operands(kernel_map, torch.float32).values())
    (gradient,) = torch.autograd.grad(fatops.sparse_conv(features, weight, kernel_map).sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(("inputs", "outputs"), [(0, 0), (0, 5), (5, 0)])
def test_empty_maps(device, dtype, inputs, outputs):
    kernel_map = fatops.KernelMap(voxels(device, inputs), voxels(device, outputs))
    features, weight, bias = (tensor.requires_grad_() for tensor in operands(kernel_map, dtype).values())
    output = fatops.sparse_conv(features, weight, kernel_map, bias)
    output.sum().backward()
    assert torch.equal(output, bias.expand(len(kernel_map.output), -1))
    assert (features.grad == 0).all()
    assert (weight.grad == 0).all()
    assert (bias.grad == len(kernel_map.output)).all()


@pytest.mark.parametrize(
    "name",
    ["conv_k3_d3", "conv_k3_d4", "conv_k2_s2", "conv_k3_s2", "conv_k1_s2", "conv_anisotropic", "conv_dilated_ts2"],
)
def test_recorded_minkowski_convolutions(device, name):
    recorded = np.load(GOLDEN / f"{name}.npz")
    source, layer = json.loads(str(recorded["config"]))["steps"]
    load = lambda key: torch.from_numpy(recorded[key]).to(device)  # noqa: E731
    fine = fatops.CoordinateMap(load(f"in.{source['out']}.C"), source.get("kwargs", {}).get("tensor_stride", 1))
    options, result = layer["kwargs"], layer["out"]
    kernel_map = fatops.KernelMap(
        fine, fine.strided(options.get("stride", 1)), options["kernel_size"], options.get("dilation", 1)
    )
    bias = load(f"param.{result}.bias") if options.get("bias") else None
    output = fatops.sparse_conv(load(f"in.{source['out']}.F"), load(f"param.{result}.kernel"), kernel_map, bias)
    rows = fatops.KernelMap(kernel_map.output, fatops.CoordinateMap(load(f"out.{result}.C")), 1).neighbors[:, 0]
    assert sorted(rows.tolist()) == list(range(len(output)))
    assert_matches(output[rows.long()], load(f"out.{result}.F"))


def test_bad_arguments():
    kernel_map = fatops.KernelMap(fatops.CoordinateMap(torch.tensor([[0, 1], [0, 2]])))
    good = {"features": torch.zeros(2, 4), "weight": torch.zeros(3, 4, 5), "kernel_map": kernel_map}
    for change, error, message in [
        ({"features": torch.zeros(3, 4)}, ValueError, r"features must have shape \[2, C_in\], .* got \[3, 4\]"),
        ({"weight": torch.zeros(3, 6, 5)}, ValueError, r"weight must have shape \[3, 4, any\], got \[3, 6, 5\]"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must have shape \[5\], got \[4\]"),
        ({"kernel_map": None}, TypeError, "kernel_map must be a KernelMap, got NoneType"),
    ]:
        with pytest.raises(error, match=message):
            fatops.sparse_conv(**{**good, **change})
