"""fatops.sparse against dense PyTorch, and what it promises beyond the numbers."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from minkowski import by_coordinate, cloud
from torch import nn
from torch.nn import functional as dense
from torch.testing import assert_close

from fatops import _native, sparse
from fatops.sparse import _cache

pytestmark = pytest.mark.usefixtures("poisoned")

TOP, BOTTOM = 2**31 - 1, -(2**31)


def sample(device="cpu", channels=3, **options):
    coordinates = cloud(device=device, **options)
    return sparse.SparseTensor(torch.randn(len(coordinates), channels).to(device), coordinates)


def line(positions, values, device="cpu", **options):
    coordinates = torch.tensor([[0, position] for position in positions], device=device)
    return sparse.SparseTensor(torch.tensor(values, device=device).float()[:, None], coordinates, **options)


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            sparse.Convolution(3, 8, dimension=2), sparse.BatchNorm(8), sparse.Pointwise(nn.ELU())
        )
        self.coarse = nn.Sequential(
            sparse.Convolution(8, 8, 2, 2, bias=True, dimension=2),
            sparse.ChannelwiseConvolution(8, bias=True, dimension=2),
            sparse.Pooling("mean", 3, 2, dimension=2),
            sparse.Pooling("sum", 2, 2, dimension=2),
            sparse.Unpooling(2, 2, dimension=2),
            sparse.Unpooling(3, 2, dimension=2),
            sparse.Convolution(8, 8, 2, 2, dimension=2, transposed=True),
            sparse.InstanceNorm(8),
        )
        self.pool = sparse.GlobalPooling("mean")
        self.head = nn.Sequential(sparse.Convolution(16, 8, 1, bias=True, dimension=2), sparse.Linear(8, 2))

    def forward(self, x):
        x = self.stem(x)
        y = self.head(sparse.cat(x, self.coarse(x) + sparse.broadcast(self.pool(x), x)))
        return sparse.union(y, sparse.prune(y, y.coordinates[:, 1] > 0))


def with_gradients(model, x):
    result = model(x).features
    return [result, *torch.autograd.grad(result.float().square().sum(), list(model.parameters()))]


def test_layers_match_dense_ones_on_a_full_grid(device):
    image = torch.randn(2, 4, 6, 8, dtype=torch.float64, device=device)
    x = sparse.from_dense(image)
    convolution = sparse.Convolution(4, 5, bias=True, dimension=2).to(image)
    channelwise = sparse.ChannelwiseConvolution(4, stride=2, dimension=2).to(image)
    # The first axis varies fastest in a sparse kernel, and slowest in a dense one.
    full, own = convolution.kernel.view(3, 3, 4, 5).permute(3, 2, 1, 0), channelwise.kernel.view(3, 3, 1, 4)
    for layer, expected in [
        (convolution, dense.conv2d(image, full, convolution.bias[0], padding=1)),
        (channelwise, dense.conv2d(image, own.permute(3, 2, 1, 0), None, 2, 1, groups=4)),
        (sparse.Pooling("max", 3, 2, dimension=2), dense.max_pool2d(image, 3, 2, 1)),
        (sparse.Pooling("mean", 3, dimension=2), dense.avg_pool2d(image, 3, 1, 1, count_include_pad=False)),
        (sparse.Pooling("mean", 3, 3, dimension=2), dense.avg_pool2d(image, 3, ceil_mode=True)),
        (sparse.InstanceNorm(4).to(image), dense.instance_norm(image, eps=1e-8)),
        (sparse.GlobalPooling("max"), dense.adaptive_max_pool2d(image, 1)),
    ]:
        assert_close(layer(x).to_dense(), expected, msg=str(layer))
    points = torch.rand(20, 2, dtype=torch.float64, device=device) * 10 - 1
    grid = (points / points.new_tensor([5, 7]) * 2 - 1).flip(1)[None, None]
    assert_close(x.sample(dense.pad(points, [1, 0])), dense.grid_sample(image[:1], grid, align_corners=True)[0, :, 0].T)


@pytest.mark.parametrize(("low", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(device, low, tolerance, autocast):
    if (device, low) == ("cpu", torch.float16) and torch.__version__ < "2.2":
        pytest.skip("this PyTorch has no fp16 layers on the CPU")
    x, model = sample(device, count=300, extent=10), EveryLayer().to(device)
    expected = with_gradients(model, x)
    with torch.autocast(device, low, enabled=autocast):
        got = with_gradients(model, x) if autocast else with_gradients(model.to(low), x.to(low))
    assert got[0].dtype == low
    assert {gradient.dtype for gradient in got[1:]} == {torch.float32 if autocast else low}
    for ours, truth in zip(got, expected):
        assert (ours.float() - truth).norm() <= tolerance * truth.norm()


def test_training_is_bit_repeatable_even_unasked(device):
    x, model = sample(device, count=3000, extent=30), EveryLayer().to(device)
    first, second = (with_gradients(model, sparse.SparseTensor(x.features, x.coordinates)) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_empty_tensors_pass_through_every_layer(device):
    result, *gradients = with_gradients(EveryLayer().to(device), sample(device, count=0))
    assert result.shape == (0, 2)
    assert not any(gradient.any() for gradient in gradients)


def test_batch_items_may_be_missing_or_pruned_away(device):
    x = sample(device, batches=(5, 0, 2))
    pruned = sparse.prune(x, x.coordinates[:, 0] != 2)
    pooled = sparse.GlobalPooling("max")(pruned)
    assert pooled.coordinates.tolist() == [[0, 0, 0], [2, 0, 0], [5, 0, 0]]
    assert torch.equal(pooled.features[2], x.features[x.coordinates[:, 0] == 5].amax(0))
    assert not pooled.features[1].any()
    batches = pruned.coordinates[:, 0]
    assert [rows.tolist() for rows in pruned.batch_rows()] == [
        (batches == b).nonzero()[:, 0].tolist() for b in range(6)
    ]


def test_a_later_tensor_can_bring_new_batch_indices():
    first = sample(batches=(1,))
    early = sparse.GlobalPooling()(first)
    coordinates = cloud(batches=(0, 1))
    second = sparse.SparseTensor(coordinates[:, :1].float(), coordinates, manager=first.manager)
    assert sparse.GlobalPooling()(second).features.tolist() == [[0], [1]]
    assert len(sparse.broadcast(early, first)) == len(first)
    with pytest.raises(ValueError, match=r"a row for each batch index of the input, got only \[1\]"):
        sparse.broadcast(early, second)


def test_nothing_wraps_round_the_ends_of_int32(device):
    x = line([TOP, BOTTOM, TOP - 1, 2**24 + 1], [1, 10, 100, 1000], device)
    assert sparse.Pooling("sum", 3, dimension=1)(x).features[:, 0].tolist() == [101, 10, 101, 1000]
    coarse = sparse.Pooling("sum", 2, 2, dimension=1)(x)
    assert by_coordinate(coarse) == {(0, TOP - 1): [101], (0, BOTTOM): [10], (0, 2**24): [1000]}
    assert coarse.slice(x).features[:, 0].tolist() == [101, 10, 101, 1000]
    points = torch.tensor([[0, TOP + 0.5], [0, TOP + 1], [0, torch.nan]], dtype=torch.float64, device=device)
    assert x.sample(points)[:, 0].tolist() == [0.5, 0, 0]


def test_arithmetic_on_different_rows(device):
    a = line([3, 1], [6, 8], device)
    b = line([2, 1], [4, 2], device, manager=a.manager)
    b.features.requires_grad_()
    assert (a - b).coordinates[:, 1].tolist() == [3, 1, 2]
    assert [(result.features[:, 0].tolist()) for result in (a - b, a / b, a**b)] == [[6, 6, -4], [6, 4, 0], [6, 64, 0]]
    assert torch.autograd.grad((a / b).features.sum(), b.features)[0][:, 0].tolist() == [0, -2]
    assert (1 - 2 * -a / 4).features[:, 0].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("reduction", "cells"), [("first", [-1, 4]), ("sum", [-4, 4]), ("mean", [-2, 4]), ("max", [-1, 4])]
)
def test_fields_reduce_onto_cells_and_come_back(device, reduction, cells):
    points = torch.tensor([[0, -0.5], [0, 2.5], [0, -1.75]], device=device)
    field = sparse.TensorField(torch.tensor([[-1.0], [4], [-3]], device=device), points)
    x = field.voxelize(2, reduction)
    assert list(by_coordinate(x).items()) == [((0, -2), cells[:1]), ((0, 2), cells[1:])]
    assert x.to(torch.int64).slice(field).features[:, 0].tolist() == [*cells, cells[0]]
    other = line([8, -2], [0, 0], device, tensor_stride=2, manager=field.manager)
    assert field.voxelize(reduction=reduction, onto=other.key).features[:, 0].tolist() == [0, cells[0]]


def test_maps_are_built_once_for_layers_directions_and_transposes(monkeypatch):
    builders = [mock.Mock(wraps=getattr(_native, name)) for name in ("build_map", "complete_kernel_map")]
    monkeypatch.setattr(_native, "build_map", builders[0])
    monkeypatch.setattr(_native, "complete_kernel_map", builders[1])
    same = [sparse.Convolution(3, 3, dimension=2, transposed=flag) for flag in (False, False, True)]
    down, up = (sparse.Convolution(3, 3, 2, 2, dimension=2, transposed=flag) for flag in (False, True))
    with_gradients(nn.Sequential(*same, down, up, down, up, sparse.Pooling("max", 3, dimension=2)), sample())
    assert [builder.call_count for builder in builders] == [2, 2]


@torch.no_grad()
def test_a_u_net_builds_its_way_back_together_with_its_way_down(monkeypatch):
    monkeypatch.setattr(_cache, "_used_both_ways", set())
    monkeypatch.setattr(_native, "complete_kernel_map", mock.Mock(wraps=_native.complete_kernel_map))
    model = nn.Sequential(*(sparse.Convolution(3, 3, 2, 2, dimension=2, transposed=flag) for flag in (False, True)))
    x = sample()
    first, second = (model(sparse.SparseTensor(x.features, x.coordinates)).features for _ in range(2))
    assert torch.equal(first, second)
    assert _native.complete_kernel_map.call_count == 2 + 1


@pytest.mark.parametrize("bias", [False, True])
def test_a_kernel_of_one_cell_is_a_product_with_or_without_gradients(device, dtype, bias):
    x, layer = sample(device).to(dtype), sparse.Convolution(3, 20, 1, bias=bias, dimension=2).to(device)
    if (device, dtype) == ("cpu", torch.float16) and torch.__version__ < "2.2":
        pytest.skip("this PyTorch has no fp16 products on the CPU")
    expected = x.features.double() @ layer.kernel.to(dtype).double() + (layer.bias.double() if bias else 0)
    for has_gradients in (False, True):
        with torch.set_grad_enabled(has_gradients):
            got = layer(x).features
        assert (got.dtype, got.requires_grad) == (dtype, has_gradients)
        assert (got - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


def test_a_kept_loss_holds_no_map(device):
    x = sample(device)
    loss = sparse.Convolution(3, 8, dimension=2).to(device)(x).features.sum()
    rows = weakref.ref(x.manager[x.key])
    del x
    assert rows() is None
    loss.backward()


def test_memory_stays_flat_over_a_thousand_steps_without_the_cycle_collector(device, request):
    if hasattr(torch.autograd, "set_multithreading_enabled"):
        # A GPU's own autograd thread lets go of a step's last tensors some time after backward has returned.
        torch.autograd.set_multithreading_enabled(False)
        request.addfinalizer(lambda: torch.autograd.set_multithreading_enabled(True))
    model = nn.Sequential(sparse.Convolution(3, 4, 3, 2, dimension=2), sparse.GlobalPooling("max")).to(device)

    def train(network, steps):
        for step in range(steps):
            x = sample(device, count=5 + step % 40)
            with_gradients(network, x)
            yield weakref.ref(x.manager)

    def in_use():
        # memory_allocated() would leave a cycle of its own behind.
        on_gpu = device == "cuda" and torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"]
        return on_gpu, len(gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        managers = list(train(EveryLayer().to(device), 3)) + list(train(model, 40))
        assert not any(manager() for manager in managers)
        device_bytes, objects = in_use()
        counts = [objects]
        for _ in range(5):
            assert sum(1 for _ in train(model, 200)) == 200
            assert in_use()[0] == device_bytes
            counts.append(in_use()[1])
        # A leak shows in every round, and another thread's objects only in some.
        assert min(after - before for before, after in zip(counts, counts[1:])) < 20
    finally:
        gc.enable()


def test_models_and_tensors_can_be_copied_pickled_and_moved(device):
    x, model = sample(), EveryLayer().eval()
    expected = model(x).features
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        got = clone(model).to(device)(clone(x).to(device))
        assert got.coordinates.device.type == device
        assert_close(got.features.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_quantize_divides_in_the_precision_of_the_points(device):
    for dtype in (torch.float32, torch.float64):
        points = (torch.randint(-50, 50, (500, 2)).double() / 10).to(dtype)
        voxels = sparse.quantize(points.to(device), [0.1, 0.3])
        expected = (points / torch.tensor([0.1, 0.3], dtype=dtype)).floor().int()
        assert torch.equal(voxels.coordinates[voxels.inverse].cpu(), expected)
        assert torch.equal(voxels.coordinates.cpu(), expected[voxels.first_points.cpu()])


def test_the_usual_mistakes_are_named():
    x, other = sample(), sample()
    rows, coordinates = len(x), x.coordinates
    coarse = sparse.Pooling("max", 2, 2, dimension=2)(x)
    not_finite = torch.tensor([[0, 1], [0, torch.inf]])
    for call, error, message in [
        (lambda: sparse.Convolution(3, 4)(x), ValueError, "dimension 3 needs .* got 3 columns: they have no batch"),
        (lambda: sparse.Convolution(3, 4, 1)(x), ValueError, "no batch column"),
        (lambda: sparse.Pooling("max", 2, 2)(x), ValueError, "no batch column"),
        (lambda: sparse.SparseTensor(x.features[1:], coordinates), ValueError, rf"must have shape \[{rows}, C\]"),
        (lambda: sparse.SparseTensor(x.features.to("meta"), coordinates), ValueError, "one device, got meta and cpu"),
        (lambda: sparse.SparseTensor(x.features, coordinates.numpy()), TypeError, "PyTorch tensor, got ndarray"),
        (lambda: sparse.SparseTensor(not_finite, not_finite), ValueError, "must be finite and fit int32.* row 1"),
        (lambda: x + other, ValueError, "one coordinate manager, got two"),
        (lambda: sparse.cat(x, other), ValueError, "one coordinate manager, got two"),
        (lambda: sparse.cat(x, coarse), ValueError, "one coordinate map key"),
        (lambda: sparse.Convolution(5, 4, dimension=2)(x), ValueError, "the layer's 5 channels, got 3"),
        (lambda: sparse.Convolution(5, 4, 1, dimension=2)(x), ValueError, "the layer's 5 channels, got 3"),
        (lambda: sparse.ChannelwiseConvolution(5, dimension=2)(x), ValueError, "the layer's 5 channels, got 3"),
        (lambda: sparse.BatchNorm(5)(x), ValueError, "the layer's 5 channels, got 3"),
        (lambda: sparse.InstanceNorm(1)(x), ValueError, "the layer's 1 channels, got 3"),
        (lambda: sparse.Linear(5, 4)(x), ValueError, "the layer's 5 channels, got 3"),
        (lambda: sparse.Convolution(3, 4, dimension=2)(x.features), TypeError, "must be a SparseTensor, got Tensor"),
        (lambda: sparse.Unpooling(2, 2, dimension=2)(x), ValueError, "stride must divide the tensor stride"),
        (lambda: sparse.prune(x, torch.ones(rows)), TypeError, "mask must be a tensor of bool, got torch.float32"),
        (lambda: sparse.prune(x, torch.ones(2).bool()), ValueError, rf"mask must have shape \[{rows}\]"),
        (lambda: sparse.broadcast(coarse, x), ValueError, "must have one row for each batch item"),
        (lambda: x.to_dense(), ValueError, "must not be below the origin"),
        (lambda: x.to_dense([2, 3, 2, 2], -4), ValueError, r"shape must be at least \[2, 3, 8, 8\]"),
        (lambda: sparse.quantize(x.features, 0), ValueError, "voxel_size must be positive and finite, got 0"),
        (lambda: sparse.batch_coordinates([not_finite]), ValueError, "must be finite and fit int32.* cloud 0"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
@pytest.mark.parametrize(("training", "gradients"), [(True, True), (False, True), (False, False)])
def test_batch_norm_is_pytorchs(device, options, training, gradients):
    x, norm = sample(device), sparse.BatchNorm(3, eps=0.5, **options).to(device).train(training)
    for array in (*norm.parameters(), *norm.buffers()):
        array.data.random_(1, 4)
    twin = copy.deepcopy(norm.bn)
    with torch.set_grad_enabled(gradients):
        result, expected = norm(x).features, twin(x.features)
    assert_close((result, norm.bn.state_dict()), (expected, twin.state_dict()))
    assert result.requires_grad == expected.requires_grad


def test_the_inner_modules_hooks_are_called():
    x, norm, relu = sample(), sparse.BatchNorm(3).eval(), sparse.Pointwise(nn.ReLU())
    assert torch.equal(relu(x).features, x.features.relu())
    seen = []
    for register in (norm.bn.register_forward_hook, relu.module.register_forward_pre_hook):
        with register(lambda module, *_: seen.append(module)):
            relu(norm(x))
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        relu(norm(x))
    assert seen == [norm.bn, relu.module, norm.bn, norm, relu.module, relu]


def test_two_backward_passes_may_share_an_input(device):
    given = sample(device)
    features = given.features.detach().requires_grad_()
    x = sparse.SparseTensor(features, given.coordinates)
    for factor in (2, 3):
        (x * factor).features.sum().backward()
    assert torch.equal(features.grad, torch.full_like(features, 5))
