"""What the recorded cases of TorchSparse leave out: repeated cells, the two dictionaries, loaders, and version 2."""

import importlib
import pickle

import numpy as np
import pytest
import torch
from grid_dropins import (  # noqa: F401
    along_pairs,
    assert_same_with_gradients,
    cells,
    pairs_onto_itself,
    served_torchsparse,
)

from fatops import _native


def tensor(ts, device="cpu", dtype=torch.float64, **options):
    coords = (cells(**options) - torch.tensor([0, 3, 3, 3], dtype=torch.int32)).roll(-1, 1).to(device)
    return ts.SparseTensor(torch.randn(len(coords), 3, dtype=dtype, device=device, requires_grad=True), coords)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 1), (2, 2), (3, 2), (1, 2)])
def test_repeated_cells_there_and_back(ts, device, size, stride):
    x = tensor(ts, device, repeats=True)
    down, up = (ts.nn.Conv3d(3, 3, size, stride, 1, True, back).to(device).double() for back in (False, True))
    y = down(x)
    rows, offsets = x.C.roll(1, 1).tolist(), ts.nn.utils.get_kernel_offsets(size).tolist()
    if stride == 1:
        pairs = pairs_onto_itself(rows, offsets)
    else:
        wanted = [
            ([batch, *(a + b for a, b in zip(position, offset))], tap, output)
            for output, (*position, batch) in enumerate(y.C.tolist())
            for tap, offset in enumerate(offsets)
        ]
        pairs = [(rows.index(cell), tap, output) for cell, tap, output in wanted if cell in rows]
    coarse = along_pairs(x.F, down.kernel.view(-1, 3, 3), down.bias, pairs, len(y.C))
    expected = along_pairs(coarse, up.kernel.view(-1, 3, 3), up.bias, [pair[::-1] for pair in pairs], len(rows))
    assert up(y).C is x.C
    assert_same_with_gradients(up(y).F, expected, [x.F, *down.parameters(), *up.parameters()])


def test_maps_travel_with_the_two_dictionaries(ts, monkeypatch):
    built, build = [], _native.build_map
    monkeypatch.setattr(_native, "build_map", lambda *given: built.append(1) or build(*given))
    x, down, up = tensor(ts, dtype=torch.float32), ts.nn.Conv3d(3, 3, 2, 2), ts.nn.Conv3d(3, 3, 2, 2, transposed=True)
    y = ts.nn.Conv3d(3, 3)(down(x))
    assert len(built) == 2
    assert down(x).C is y.C is x.cmaps[2, 2, 2]
    rebuilt = ts.SparseTensor(y.F, y.C, 2)
    with pytest.raises(KeyError, match=r"earlier forward one with kernel_size \(2, 2, 2\)"):
        up(rebuilt)
    rebuilt.cmaps, rebuilt.kmaps = y.cmaps, y.kmaps
    assert torch.equal(up(rebuilt).F, up(y).F)
    assert ts.cat([y, y + y]).kmaps is x.kmaps


def test_dilation_changes_nothing_and_warns_once(ts):
    x, layer = tensor(ts, dtype=torch.float32), ts.nn.Conv3d(3, 3, dilation=2)
    with pytest.warns(UserWarning, match="dilation") as caught:
        results = [layer(x).F, layer(x).F]
    assert len(caught) == 1
    assert torch.equal(results[0], ts.nn.functional.conv3d(x, layer.kernel, 3).F)


def test_no_rows_give_no_rows(ts, device):
    x = tensor(ts, device, count=0)
    for size in (2, 3):
        assert ts.nn.Conv3d(3, 4, size, 2).to(device).double()(x).F.shape == (0, 4)
    assert ts.nn.GlobalAvgPool()(x).shape == (0, 3)


def test_seeds_give_the_originals_weights(ts):
    torch.manual_seed(3)
    layer = ts.nn.Conv3d(3, 4, 2, bias=True, transposed=True)
    torch.manual_seed(3)
    for parameter in (layer.kernel, layer.bias):
        assert torch.equal(parameter, torch.empty(parameter.shape).uniform_(-(32**-0.5), 32**-0.5))


def test_hashes_and_queries(ts, device):
    F = ts.nn.functional
    hashes = F.sphash(torch.tensor([[0, 0, 0, 0], [1, -2, 3, 1], [0, 0, 0, 0]], dtype=torch.int32, device=device))
    assert hashes.tolist() == [947293587111810033, 32427603014239841, 947293587111810033]
    assert F.sphashquery(torch.stack([hashes, hashes + 1]), hashes).tolist() == [[0, 1, 0], [-1, -1, -1]]
    assert F.sphashquery(hashes, hashes[:0]).tolist() == [-1, -1, -1]
    with pytest.raises(ValueError, match="coords must be int32"):
        F.sphash(torch.zeros(2, 4))


def test_points_and_voxels_skip_what_is_absent_and_keep_their_dtype(ts, device):
    F = ts.nn.functional
    index, feats = torch.tensor([0, -1, 2, 0, 9], device=device), torch.arange(4001.0, 4006, device=device)[:, None]
    assert F.spcount(index.int(), 3).tolist() == [2, 0, 1]
    with torch.autocast(device):
        assert F.spvoxelize(feats, index, torch.tensor([2, 1, 0], device=device)).tolist() == [[4002.5], [0], [0]]
    mixed = F.spdevoxelize(feats.new_ones(3, 1).half(), index[None], feats.new_full((1, 5), 0.5))
    assert (mixed.dtype, mixed.tolist()) == (torch.float16, [[1.5]])


def test_a_loader_quantises_and_collates(ts):
    quantize = importlib.import_module("torchsparse.utils.quantize").sparse_quantize
    collate = importlib.import_module("torchsparse.utils.collate").sparse_collate_fn
    points = np.array([[5.5, 1, 1], [-0.5, 4, 9], [5.1, 1.9, 0], [-0.5, 2, 0]], np.float32)
    voxels, first, inverse = quantize(points, [1, 2, 2], return_index=True, return_inverse=True)
    assert voxels.tolist() == [[-1, 1, 0], [-1, 2, 4], [5, 0, 0]]
    assert (first.tolist(), inverse.tolist()) == ([3, 1, 0], [2, 1, 2, 0])
    sample = pickle.loads(
        pickle.dumps({"x": ts.SparseTensor(points[first], voxels), "more": {"a": first}, "name": "n"})
    )
    batch = collate([sample, sample])
    assert (batch["x"].C.dtype, batch["x"].C[:, 3].tolist()) == (torch.int32, [0, 0, 0, 1, 1, 1])
    assert (batch["more"]["a"].shape, batch["name"]) == ((2, 3), ["n", "n"])


def test_crop(ts):
    x = tensor(ts)
    inside = [row for row in x.C.tolist() if min(row[:3]) >= -1 and row[0] < 2]
    assert ts.nn.SparseCrop((-1, -1, -1), (2, 9, 9))(x).C.tolist() == inside


@pytest.mark.parametrize(
    "use",
    [
        lambda ts: tensor(ts).spatial_range,
        lambda ts: tensor(ts)._caches,
        lambda ts: ts.SparseTensor(None, None, spatial_range=(1, 1, 1, 1)),
        lambda ts: ts.nn.Conv3d(3, 3, padding=1),
        lambda ts: ts.nn.Conv3d(3, 3, 3, 1, 0),
        lambda ts: ts.nn.Conv3d(3, 3, generative=True),
        lambda ts: importlib.import_module("torchsparse.backend"),
        lambda ts: importlib.import_module("torchsparse.utils.tensor_cache"),
    ],
)
def test_the_names_of_version_2_say_which_is_served(ts, use):
    with pytest.raises((AttributeError, TypeError, ValueError, ImportError), match=r"provides TorchSparse 1\.4\.0"):
        use(ts)
