"""`fatops.sparse.record` gives the model's result on other clouds, or says what it cannot record."""

import pytest
import torch
from minkowski import engine  # noqa: F401
from networks import UNet, assert_same_result, scan, stage, trained
from torch import nn
from torch.nn import functional

from fatops import sparse
from fatops.sparse._recording.file import metadata_of


def check_on_other_clouds(model, device, call=None, convert=lambda cloud: cloud):
    network = sparse.record(model, *convert(scan(device=device, dtype=torch.float64)))
    for count, batches in [(1, 1), (150, 1), (700, 5)]:
        cloud = convert(scan(count, batches, device=device, dtype=torch.float64))
        with torch.no_grad():
            assert_same_result(network(*cloud), (call or model)(*cloud), 1e-9)
    return network


def steps_of(network):
    lines = metadata_of(network._contents)["graph"].splitlines()
    return [line.split()[0] for line in lines if line.split()[1].startswith("v")]


def test_a_unet_is_one_step_for_each_product(device):
    network = check_on_other_clouds(trained(UNet()).to(device).double(), device)
    products = ["convolve"] * 3
    assert steps_of(network) == [
        "input",
        "pointwise",
        *products,
        "concatenate",
        *products,
        "convolve",
        "pointwise",
        "output",
    ]
    assert (network.dimension, network.in_channels, network.maps) == (3, 4, 2)


def test_the_dtype_is_that_of_the_products_and_the_result(device, dtype):
    model, cloud = trained(UNet()).to(device), scan(600, 3, device=device)
    network = sparse.record(model, *scan(device=device), dtype=dtype)
    assert network(*cloud).dtype == dtype
    assert_same_result(network(*cloud), model(*cloud), {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(dtype, 1e-5))
    assert network(cloud[0][:0], cloud[1][:0]).shape == (0, 5)


def test_autocast_chooses_the_dtype(device):
    model, cloud = trained(UNet()).to(device), scan(device=device)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    with torch.autocast(device, dtype):
        network = sparse.record(model, *cloud)
    assert network._contents == sparse.record(model, *cloud, dtype=dtype)._contents


class Level(nn.Module):
    """Of a U-Net, whose result has `4 + inner` channels."""

    def __init__(self, *inside, inner=4):
        super().__init__()
        self.body = nn.Sequential(stage(4, 4, 2, 2), *inside, stage(inner, inner, 2, 2, transposed=True))

    def forward(self, x):
        return sparse.cat(self.body(x), x)


LAYERS = {
    "skips within skips": lambda: Level(Level(Level(), inner=8), inner=12),
    "dilated cross": lambda: sparse.Convolution(4, 6, sparse.Window(3, 3, dilation=2, region="cross"), bias=True),
    "strided by axis": lambda: nn.Sequential(stage(4, 6, 3, (2, 1, 3)), stage(6, 4, 3, (2, 1, 3), transposed=True)),
    "expanding": lambda: nn.Sequential(stage(4, 3, 3, 2, expand=True), stage(3, 2, 2, 2, transposed=True, expand=True)),
    "channelwise": lambda: sparse.ChannelwiseConvolution(4, 3, 2, bias=True),
    "pooling over cells": lambda: nn.Sequential(sparse.Pooling("max", 2, 2), sparse.Unpooling(2, 2)),
    "pooling over windows": lambda: nn.Sequential(sparse.Pooling("mean", 3, 2), sparse.Unpooling(3, 2)),
    "generative unpooling": lambda: nn.Sequential(sparse.Pooling("sum", 2, 2), sparse.Unpooling(2, 2, expand=True)),
    "global pooling": lambda: nn.Sequential(sparse.GlobalPooling("max"), sparse.Linear(4, 3)),
    "instance norm": lambda: nn.Sequential(sparse.Convolution(4, 4), sparse.InstanceNorm(4)),
    "norm after activation": lambda: nn.Sequential(stage(4, 4), sparse.BatchNorm(4), sparse.Pointwise(nn.PReLU(4))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_of_one_argument_gets_and_gives_a_sparse_tensor(name, device):
    model = trained(LAYERS[name]()).to(device).double()
    check_on_other_clouds(model, device, lambda *cloud: model(sparse.SparseTensor(*cloud)))


def _changes_in_place(x):
    view, part, before = x.unsqueeze(1), x[:, 1:3], x.clone()
    x.mul_(2).clamp_(min=-1)
    x -= before.sigmoid()
    return torch.cat([view.squeeze(1), part, before], 1)


ROW, MATRIX = torch.arange(1.0, 5).double(), torch.linspace(-1, 1, 12).view(3, 4).double()
ACTIVATIONS = ["elu", "celu", "selu", "gelu", "silu", "mish", "relu6", "hardtanh", "hardsigmoid", "hardswish"]
ACTIVATIONS += ["logsigmoid", "softplus", "softsign", "tanhshrink"]
FUNCTIONS = {
    "arithmetic": lambda x: (2 - x) * ROW.to(x) / 3 + (1 / (x * x + 1)) - torch.add(x, x.abs(), alpha=0.5) + -x,
    "powers": lambda x: x.abs().pow(1.5) + 2**x + x**2 + (x.abs() + 1).rsqrt() + x.exp().log() + x.abs().sqrt(),
    "extremes": lambda x: torch.maximum(x, -x) + x.clamp(-0.5, 0.5) + torch.min(x, ROW.to(x)) + x.amax(1, keepdim=True),
    "sums": lambda x: torch.cat([x.sum(1, keepdim=True), x.mean(-1)[:, None], x.norm(dim=1, p=3, keepdim=True)], 1),
    "normalize": lambda x: functional.normalize(x) + x / torch.norm(x, p=2, dim=1, keepdim=True),
    "softmax": lambda x: x.softmax(1) + functional.log_softmax(x * 30, dim=-1),
    "layer norm": lambda x: functional.layer_norm(x, [4], ROW.to(x), ROW.to(x)),
    "products": lambda x: functional.linear(x, MATRIX.to(x), ROW[:3].to(x)) + x @ MATRIX.to(x).t(),
    "conv1d": lambda x: torch.conv1d(x.unsqueeze(-1).transpose(-1, -2), MATRIX.to(x)[None, :1, :3], padding=1).flatten(
        1
    ),
    "columns": lambda x: torch.cat([x.chunk(2, 1)[1] * x[:, :2], x[..., 3].unsqueeze(1), x.narrow(1, 0, 1)], dim=-1),
    "in place": _changes_in_place,
    "the input itself": lambda x: functional.dropout(x.detach().contiguous(), training=False),
    **{name: getattr(functional, name) for name in ACTIVATIONS},
    "gelu by tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_functions_on_features(name, device):
    def model(features, coordinates):
        return FUNCTIONS[name](features.clone())

    # On a GPU, PyTorch's own hard sigmoid has only the accuracy of fp32.
    check_on_other_clouds(model, device, lambda features, coordinates: model(features.cpu(), None).to(device))


@pytest.mark.parametrize("reduction", ["first", "mean", "max"])
def test_fields_and_nested_results(reduction, device):
    down = trained(stage(4, 4, 2, 2)).to(device).double()

    def model(features, points):
        field = sparse.TensorField(features, points)
        coarse = down(field.voxelize(2, reduction))
        pooled = sparse.functional.global_pool(field, "sum")
        spread = sparse.broadcast(pooled, coarse) * coarse
        return {"points": coarse.slice(field), "rest": (pooled, [spread, spread.features, None])}

    def with_fractions(cloud):
        return cloud[0], cloud[1] + functional.pad(torch.rand(len(cloud[1]), 3), [1, 0]).to(device)

    check_on_other_clouds(model, device, convert=with_fractions)


def test_duplicates_constant_features_and_a_dense_result(device):
    down = trained(stage(5, 3, 3, 2)).to(device).double()

    def model(features, coordinates):
        x = sparse.SparseTensor(features, coordinates, reduction="sum")
        ones = x.with_features(torch.ones(len(x), 1, dtype=x.dtype, device=device))
        return down(sparse.cat(x, ones)).to_dense([9, 3, 8, 8, 8], -8).view(9, 24, 8, 8)

    network = check_on_other_clouds(model, device)
    with pytest.raises(ValueError, match="must lie within the dense output"):
        network(*scan(extent=20, device=device))


def test_a_drop_in_gets_and_gives_its_own_tensors(ME, device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(ME.MinkowskiConvolution(4, 6, 3, 2, dimension=3), ME.MinkowskiBatchNorm(6))
            self.pool, self.scale = ME.MinkowskiGlobalPooling(), ME.MinkowskiBroadcastMultiplication()

        def forward(self, x):
            y = self.body(x)
            y = ME.MinkowskiFunctional.relu(self.scale(y, self.pool(y)))
            return ME.SparseTensor(y.F + 1, y.C, tensor_stride=y.tensor_stride)

    model = trained(Model()).to(device).double()
    network = check_on_other_clouds(model, device, lambda *cloud: model(ME.SparseTensor(*cloud)))
    result = network(*scan(device=device, dtype=torch.float64))
    assert len(ME.MinkowskiMaxPooling(3, dimension=3)(result).F) == len(result)
    assert len(model.pool(result).F) == 2


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.features.cumsum(0), "PyTorch's cumsum"),
        (lambda x: x if x.features.sum(1).tolist() else None, "reading features on the host, with tolist"),
        (lambda x: x.features - x.features.mean(0), "any axis but the channels"),
        (lambda x: x.features[:1000], "indexing features by anything but a range of channels"),
        (lambda x: x.features[:, ::2], "indexing features by anything but a range of channels"),
        (lambda x: x.features[:, :2].mul_(2), "writing in place to some of a tensor's channels"),
        (lambda x: x.features + x.coordinates, "a tensor with a row for each point"),
        (lambda x: sparse.prune(x, x.coordinates[:, 1] > 0), "PyTorch's"),
        (lambda x: sparse.SparseTensor(x.features, x.coordinates + 1), "new coordinates"),
        (lambda x: x.to_dense(origin=-7), "to_dense without a shape"),
        (lambda x: functional.dropout(x.features), "dropout that is switched on"),
    ],
)
def test_what_cannot_be_recorded_names_the_module(function, reason):
    model = nn.Sequential(stage(4, 4), nn.Sequential(Holder(function))).eval()
    with pytest.raises(RuntimeError, match=rf"module '1\.0' \(Holder\) cannot be recorded, because of .*{reason}"):
        sparse.record(model, *scan())
    assert type(model[0](sparse.SparseTensor(*scan())).features) is torch.Tensor


@pytest.mark.parametrize("number", [len, lambda x: x.coordinates.max(), lambda x: len(x.batch_rows())])
def test_a_number_that_depends_on_the_cloud_is_not_baked_in(number):
    with pytest.raises(RuntimeError, match="change with the cloud"):
        sparse.record(Holder(lambda x: x.features / number(x)).eval(), *scan())


def test_an_overflow_of_float16_is_refused():
    layer = sparse.Linear(4, 4).eval()
    model = Holder(lambda x: layer(x * 1e6).features.tanh()).eval()
    with pytest.raises(RuntimeError, match="may leave the range of float16"):
        sparse.record(model, *scan(), dtype=torch.float16)


def test_recording_changes_neither_the_model_nor_the_example():
    model, (features, coordinates) = stage(4, 4), scan()
    with pytest.raises(ValueError, match=r"evaluation mode, got the model \(Sequential\) in training"):
        sparse.record(model, features, coordinates)
    with pytest.raises(RuntimeError, match=r"module '1.bn' \(BatchNorm1d\) .* statistics from the batch"):
        sparse.record(lambda x: model(x), features, coordinates)
    assert not model[1].bn.running_mean.any()

    kept, before = [], features.clone()
    sparse.record(lambda given, _: kept.append(given.relu_()) or given, features, coordinates)
    assert torch.equal(features, before)
    assert torch.equal(kept[0].cumsum(0), before.relu().cumsum(0))
