"""What the recorded cases of spconv leave out: repeated cells, keys, edits in place, containers, loading and errors."""

import copy
import importlib
import itertools
import pickle

import numpy as np
import pytest
import torch
from grid_dropins import (  # noqa: F401
    along_pairs,
    assert_same_with_gradients,
    cells,
    pairs_onto_itself,
    served_spconv,
)
from torch import nn

from fatops import _native

SHAPE = [6, 7, 5]
TAPS = list(itertools.product(range(3), repeat=3))


def tensor(spconv, device="cpu", channels=3, dtype=torch.float64, **options):
    indices = cells(**options).to(device)
    features = torch.randn(len(indices), channels, dtype=dtype, device=device, requires_grad=True)
    return spconv.SparseConvTensor(features, indices, SHAPE, 2)


def matrices(layer):
    return layer.weight.flatten(1, -2).permute(1, 2, 0)


def window_pairs(fine, coarse):
    """Of size 3, stride 2 and padding 1."""
    rows = {tuple(row): index for index, row in enumerate(coarse.indices.tolist())}
    pairs = []
    for source, (batch, *position) in enumerate(fine.indices.tolist()):
        for tap, offset in enumerate(TAPS):
            cell = (batch, *((value + 1 - shift) / 2 for value, shift in zip(position, offset)))
            pairs += [(source, tap, rows[cell])] if cell in rows else []
    return pairs


@pytest.fixture
def maps_built(monkeypatch):
    built = []
    for name in ("build_map", "build_grid_map", "complete_kernel_map"):
        build = getattr(_native, name)
        monkeypatch.setattr(_native, name, lambda *given, n=name, build=build: built.append(n) or build(*given))
    return built


def test_the_names_that_projects_test_for(spconv):
    top = importlib.import_module("spconv")
    assert top.__version__ == "2.3.8"
    assert top.constants.SPCONV_USE_DIRECT_TABLE
    assert "replace_feature" in tensor(spconv).__dir__()
    assert issubclass(spconv.SubMConv4d, spconv.conv.SparseConvolution)
    assert not issubclass(top.SubMConv3d, spconv.conv.SparseConvolution)
    assert not issubclass(spconv.SubMConv3d, spconv.SparseConv3d)
    assert spconv.modules.is_spconv_module(spconv.SparseSequential())
    assert not spconv.modules.is_spconv_module(spconv.Identity())
    assert list(spconv.SubMConv3d(2, 3, 3, algo=spconv.ConvAlgo.Native).state_dict()) == ["weight", "bias"]
    with pytest.raises(NotImplementedError):
        top.utils.rbbox_iou()


def test_a_repeated_cell_keeps_its_rows_in_a_submanifold_layer(spconv, device):
    x, layer = tensor(spconv, device, repeats=True), spconv.SubMConv3d(3, 4, 3).to(device).double()
    pairs = pairs_onto_itself(x.indices.tolist(), [[shift - 1 for shift in tap] for tap in TAPS])
    expected = along_pairs(x.features, matrices(layer), layer.bias, pairs, len(x.indices))
    assert_same_with_gradients(layer(x).features, expected, [x.features, *layer.parameters()])


def test_repeated_inputs_add_up_and_all_return(spconv, device):
    x = tensor(spconv, device, repeats=True)
    down = spconv.SparseConv3d(3, 4, 3, 2, 1, indice_key="a").to(device).double()
    up = spconv.SparseInverseConv3d(4, 2, 3, "a").to(device).double()
    y = down(x)
    pairs = window_pairs(x, y)
    coarse = along_pairs(x.features, matrices(down), down.bias, pairs, len(y.indices))
    expected = along_pairs(coarse, matrices(up), up.bias, [pair[::-1] for pair in pairs], len(x.indices))
    assert up(y).indices is x.indices
    assert_same_with_gradients(up(y).features, expected, [x.features, *down.parameters(), *up.parameters()])


@pytest.mark.parametrize("repeats", [False, True])
def test_pooling_with_negative_inputs_and_ties(spconv, device, repeats):
    x = tensor(spconv, device, repeats=repeats)
    x.features = x.features.detach().round().requires_grad_()
    largest, mean = spconv.SparseMaxPool3d(3, 2, 1)(x), spconv.SparseAvgPool3d(3, 2, 1)(x)
    present = torch.zeros(len(mean.indices), len(x.indices), dtype=torch.float64, device=device)
    sources, _, targets = zip(*window_pairs(x, mean))
    present[targets, sources] = 1
    assert_same_with_gradients(mean.features, present @ x.features / present.sum(1, True), [x.features])
    windows = present[:, :, None] * x.features.detach()
    assert torch.equal(largest.features, windows.amax(1).clamp(min=0))
    grad = torch.randn_like(largest.features)
    wins = present[:, :, None] * (windows == largest.features[:, None])
    torch.testing.assert_close(
        torch.autograd.grad(largest.features, x.features, grad)[0], (wins * grad[:, None]).sum(0)
    )


def test_global_pooling(spconv, device):
    x = tensor(spconv, device)
    items = [x.features[x.indices[:, 0] == item] for item in range(2)]
    torch.testing.assert_close(spconv.SparseGlobalAvgPool()(x), torch.stack([rows.mean(0) for rows in items]))
    torch.testing.assert_close(spconv.SparseGlobalMaxPool()(x), torch.stack([rows.amax(0) for rows in items]))


@pytest.mark.parametrize("kind", ["SparseConv3d", "SparseConvTranspose3d"])
def test_new_rows_ascend_by_batch_and_stay_below_the_batch_size(spconv, device, kind):
    x = tensor(spconv, device, batch_size=3)
    layer = getattr(spconv, kind)(3, 3, 3, 2, 1).to(device).double()
    for y in (layer(x), layer(layer(x))):
        batch = y.indices[:, 0].tolist()
        assert (batch, set(batch)) == (sorted(batch), {0, 1})


def test_a_strided_layer_builds_one_map_and_layers_share_theirs(spconv, maps_built):
    layers = [spconv.SubMConv3d(3, 3, 3, indice_key=key) for key in ("a", "a", None, "b")]
    x = spconv.SparseSequential(*layers).double()(tensor(spconv))
    assert maps_built == ["build_map", "complete_kernel_map"]
    y = spconv.SparseConv3d(3, 3, 3, 2, 1, indice_key="down").double()(x)
    spconv.SparseInverseConv3d(3, 3, 3, "down").double()(y).features.sum().backward()
    assert maps_built[2:] == ["build_grid_map", "complete_kernel_map"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("first", ["SubMConv3d", "SparseConv3d"])
@pytest.mark.parametrize("then", [lambda x: x, copy.deepcopy])
def test_a_layer_sees_indices_that_were_scaled_in_place(spconv, device, mode, first, then):
    before, layer = (kind(3, 3, 3).to(device).double() for kind in (getattr(spconv, first), spconv.SubMConv3d))
    with mode():
        x = layer(before(tensor(spconv, device)))
        x.indices[:, 1:] *= 2
        torch.testing.assert_close(layer(then(x)).features, x.features @ matrices(layer)[13] + layer.bias)


def test_keys_flow_downstream_only_and_are_checked(spconv):
    x = tensor(spconv, dtype=torch.float32)
    y = spconv.SubMConv3d(3, 3, 3, indice_key="a")(x)
    z = spconv.SparseConv3d(3, 3, 2, 2, indice_key="a")(x)
    assert x.find_indice_pair("a") is None
    for layer, given, message in [
        (spconv.SubMConv3d(3, 3, 5, indice_key="a"), y, "as saved under"),
        (spconv.SubMConv3d(3, 3, 3, dilation=2, indice_key="a"), y, "as saved under"),
        (spconv.SubMConv3d(3, 3, 3, indice_key="a"), z, "must be new"),
        (spconv.SparseConv3d(3, 3, 3, indice_key="a"), y, "must be new"),
        (spconv.SparseMaxPool3d(2, indice_key="a"), z, "must be new"),
        (spconv.SparseInverseConv3d(3, 3, 3, "a"), y, "earlier strided"),
        (spconv.SparseInverseConv3d(3, 3, 2, "b"), z, r"one of \['a'\]"),
        (spconv.SparseInverseConv3d(3, 3, 3, "a"), z, "as saved under"),
        (spconv.SparseInverseConv3d(3, 3, 2, "a"), spconv.SparseMaxPool3d(2)(z), "as saved under"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, x: s.SparseConvTensor(x.features[0], x.indices, SHAPE, 2), "features must have shape"),
        (lambda s, x: s.SparseConvTensor(x.features, x.indices.long(), SHAPE, 2), "indices must be int32"),
        (lambda s, x: s.SparseConvTensor(x.features, x.indices, [4, 4], 2), r"int32 \[N, 3\]"),
        (lambda s, x: s.SparseConvTensor(x.features, x.indices, SHAPE, 0), "batch_size"),
        (lambda s, x: s.SparseConvTensor(x.features, x.indices, [2, 2, 2], 2).dense(), "shape must be at least"),
        (lambda s, x: s.SparseConvTensor(x.features, -x.indices, SHAPE, 2).dense(), "below the origin"),
        (lambda s, x: s.SubMConv3d(3, 3, 2)(x), "must be odd"),
        (lambda s, x: s.SubMConv3d(4, 3, 3)(x), r"must have shape \[\d+, 4\]"),
        (lambda s, x: s.SubMConv3d(3, 3, 3)(x.replace_feature(x.features[1:])), "a row for each"),
        (lambda s, x: s.SubMConv3d(3, 3, 3)(x.features), "must be a SparseConvTensor"),
        (lambda s, x: s.SubMConv2d(3, 3, 3)(x), "needs 2 spatial axes"),
        (lambda s, x: s.SparseConv3d(3, 3, 7)(x), "a cell on every axis"),
        (lambda s, x: s.SparseConv3d(3, 3, 1, padding=1), "padding must be 0"),
        (lambda s, x: s.SparseConv3d(4, 4, 3, groups=2), "groups must be 1"),
        (lambda s, x: s.SparseConv3d(3, 3, 1000), "product of kernel_size"),
    ],
)
def test_bad_input(spconv, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(spconv, tensor(spconv, dtype=torch.float32))


def stages(spconv, bias=False):
    return spconv.SparseSequential(
        *(spconv.SubMConv3d(3, 8, 3, bias=bias), nn.BatchNorm1d(8), nn.ReLU()),
        *(spconv.SparseConv3d(8, 8, 3, 2, 1, bias=bias, indice_key="a"), nn.BatchNorm1d(8, 1e-3, 0.01), nn.Tanh()),
        *(spconv.SubMConv3d(8, 8, 1), nn.BatchNorm1d(8), nn.LeakyReLU(0.1, True)),
        *(spconv.SparseInverseConv3d(8, 4, 3, "a", bias), nn.BatchNorm1d(4)),
    )


def test_no_rows_give_no_rows(spconv, device):
    x = tensor(spconv, device, count=0)
    y = stages(spconv).to(device).double()(x)
    y.features.sum().backward()
    assert (y.features.shape, x.features.grad.shape) == ((0, 4), (0, 3))
    assert spconv.SparseMaxPool3d(2)(y).dense().count_nonzero() == 0


@pytest.mark.parametrize(("bias", "repeats"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("training", [False, True])
def test_norms_join_their_convolutions_unless_hooked(spconv, device, launches, bias, repeats, training):
    x, joined = tensor(spconv, device, repeats=repeats), stages(spconv, bias).to(device).double().train(training)
    hooked, called = copy.deepcopy(joined), []
    for module in hooked:
        module.register_forward_hook(lambda module, *_: called.append(module))
    expected = hooked(x).features
    assert called == list(hooked)
    got = joined(x).features
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(got)
    gradients = [
        torch.autograd.grad(y, [x.features, *m.parameters()], grad) for y, m in ((got, joined), (expected, hooked))
    ]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(joined.state_dict(), hooked.state_dict())
    launches.clear()
    with torch.no_grad():
        torch.testing.assert_close(joined(x).features, expected)
    assert launches.count("sparse_conv_batch_norm") == (0 if bias or repeats else 3)


def test_a_subclass_is_called(spconv):
    class Zero(spconv.SubMConv3d):
        def forward(self, x):
            return x.replace_feature(super().forward(x).features * 0)

    model = spconv.SparseSequential(Zero(3, 3, 3), nn.BatchNorm1d(3)).double()
    assert not model(tensor(spconv)).features.any()


def test_autocast(spconv, device):
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    x, model = tensor(spconv, device, dtype=torch.float32), stages(spconv).to(device).eval()
    with torch.autocast(device, dtype):
        y = model(x).features
    y.float().sum().backward()
    assert (y.dtype, model[0].weight.grad.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(y.float(), model(x).features, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("package", "bound"), [("spconv.pytorch", 45**-0.5), ("spconv", (15 * 3 * 4 / 5) ** -0.5)])
def test_seeds_give_the_originals_weights(spconv, package, bound):
    torch.manual_seed(3)
    layer = importlib.import_module(package).SparseConv3d(3, 4, (5, 1, 3))
    torch.manual_seed(3)
    torch.testing.assert_close(layer.weight.detach(), torch.empty(layer.weight.shape).uniform_(-bound, bound))
    torch.testing.assert_close(layer.bias.detach(), torch.empty(4).uniform_(-(45**-0.5), 45**-0.5))


@pytest.mark.parametrize("size", [1, 3])
def test_an_old_checkpoint_loads_where_its_layout_is_named(spconv, monkeypatch, size):
    top, x = importlib.import_module("spconv"), tensor(spconv, dtype=torch.float32)
    old = top.SubMConv3d(3, 4, size)
    with pytest.raises(RuntimeError, match="size mismatch"):
        spconv.SubMConv3d(3, 4, size).load_state_dict(old.state_dict())
    for layout, weight in (("RSCK", old.weight), ("RSKC", old.weight.transpose(3, 4))):
        monkeypatch.setattr(top.constants, "SAVED_WEIGHT_LAYOUT", layout)
        new = pickle.loads(pickle.dumps(spconv.SubMConv3d(3, 4, size)))
        new.load_state_dict({"weight": weight if size > 1 else old.weight.reshape(weight.shape), "bias": old.bias})
        torch.testing.assert_close(new(x).features, old(x).features)


def test_mmdetection3d_can_replace_the_loading(spconv, monkeypatch):
    loaded = []
    monkeypatch.setattr(spconv.SparseModule, "_load_from_state_dict", lambda self, *_: loaded.append(self), False)
    layer = spconv.SubMConv3d(3, 3, 3)
    layer.load_state_dict({})
    assert loaded == [layer]


def test_version_1_edits_its_input_and_ignores_the_stride_of_size_1(spconv):
    top, x = importlib.import_module("spconv"), tensor(spconv, dtype=torch.float32)
    assert top.SparseSequential(nn.ReLU())(x) is x
    assert x.features.min() == 0
    assert top.SparseConv3d(3, 3, 1, 2, use_hash=True)(x).indices is x.indices
    top.SubMConv3d(3, 3, 3, indice_key="a")(x)
    with pytest.raises(ValueError, match="27 taps"):
        top.SubMConv3d(3, 3, (1, 3, 3), indice_key="a")(x)


def test_the_voxelisers_agree(spconv, device):
    utils, tensorview = importlib.import_module("spconv.utils"), importlib.import_module("cumm.tensorview")
    points, grid = (
        np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32),
        ([1, 0.5, 2], [-2, -1, -2, 2, 1, 2]),
    )
    on_tensors = spconv.utils.PointToVoxel(*grid, 4, 9, 5, device)
    expected = [part.cpu().numpy() for part in on_tensors(torch.tensor(points, device=device))]
    in_worker = pickle.loads(pickle.dumps(utils.Point2VoxelCPU3d(*grid, 4, 9, 5)))
    np.testing.assert_equal(
        [part.numpy() for part in in_worker.point_to_voxel(tensorview.from_numpy(points))], expected
    )
    np.testing.assert_equal(list(utils.VoxelGenerator(*grid, 5).generate(points, 9)), expected)
    second = utils.VoxelGeneratorV2(*grid, 5, 9)
    names = ("voxels", "coordinates", "num_points_per_voxel", "voxel_num")
    np.testing.assert_equal(second.generate(points), dict(zip(names, [*expected, 9])))
    assert (second.grid_size.tolist(), in_worker.grid_size) == ([4, 4, 2], [2, 4, 4])
    voxels, _, counts = on_tensors(torch.tensor(points, device=device), empty_mean=True)
    assert counts.min() < 5
    np.testing.assert_allclose(voxels.mean(1).cpu(), expected[0].sum(1) / expected[2][:, None], atol=1e-6)
