"""Models of spconv and TorchSparse as recorded networks."""

import pickle

import pytest
import torch
from grid_dropins import cells, served_spconv, served_torchsparse  # noqa: F401
from networks import assert_same_result, trained
from torch import nn

from fatops import sparse

SHAPE = (9, 12, 11)


def cloud(device, count, batch_last=False, **options):
    coordinates = cells(count, SHAPE, **options)
    coordinates = (coordinates - torch.tensor([0, 5, 5, 5]).int()).roll(-1, 1) if batch_last else coordinates
    return torch.randn(len(coordinates), 4, device=device), coordinates.to(device)


class Backbone(nn.Module):
    def __init__(self, spconv):
        super().__init__()
        self.make = spconv.SparseConvTensor
        self.stem = spconv.SparseSequential(spconv.SubMConv3d(4, 4, 3, indice_key="a"), nn.BatchNorm1d(4), nn.ReLU())
        self.down = spconv.SparseSequential(
            spconv.SparseConv3d(8, 8, 3, 2, (0, 1, 1), bias=False, indice_key="b"),
            nn.BatchNorm1d(8),
            spconv.SparseMaxPool3d(2, indice_key="c"),
            spconv.SubMConv3d(8, 6, 1),
        )
        self.up = spconv.SparseSequential(
            spconv.SparseInverseConv3d(6, 8, 2, "c"), spconv.SparseInverseConv3d(8, 4, 3, "b")
        )
        self.grow = spconv.SparseSequential(spconv.SparseConvTranspose3d(6, 4, 3, 2, 1), spconv.SparseAvgPool3d(3, 1))

    def forward(self, features, coordinates):
        x = self.make(features, coordinates.int(), SHAPE, 2)
        fine = x + self.stem(x)
        coarse = self.down(fine.replace_feature(torch.cat([features, fine.features], 1)))
        return coarse, self.grow(coarse), coarse.dense().flatten(1, 2), (self.up(coarse) + x).features


def test_spconv(spconv, device):
    model = trained(Backbone(spconv)).to(device)
    network, frame = sparse.record(model, *cloud(device, 90)), cloud(device, 200)
    got, expected = network(*frame), model(*frame)
    for ours, theirs in zip(got[:2], expected[:2]):
        assert type(ours) is type(theirs)
        assert (ours.spatial_shape, ours.batch_size) == (theirs.spatial_shape, 2)
        assert_same_result([ours.features, ours.indices], [theirs.features, theirs.indices], 1e-5)
    assert_same_result(got[2:], expected[2:], 1e-5)
    assert network.maps == 5


def test_repeated_cells_are_refused(spconv, device):
    model = trained(Backbone(spconv)).to(device)
    network, frame = sparse.record(model, *cloud(device, 90)), cloud(device, 90, repeats=True)
    with pytest.raises(RuntimeError, match="repeated coordinates"):
        sparse.record(model, *frame)
    with pytest.raises(ValueError, match="must be distinct"):
        network(*frame)
    results, report = network.run_padded(*frame, 4000)
    assert report[0] == 4
    assert results[-1].isnan().all()
    assert network.run_padded(*cloud(device, 90), 4000)[1][0] == 0


def test_a_model_of_spconv_must_make_its_tensor(spconv):
    with pytest.raises(TypeError, match=r"function of .* that makes the SparseConvTensor"):
        sparse.record(spconv.SubMConv3d(4, 4, 3).eval(), *cloud("cpu", 50))


class UNet(nn.Module):
    def __init__(self, ts):
        super().__init__()
        self.cat, self.stem = ts.cat, nn.Sequential(ts.nn.Conv3d(4, 8), ts.nn.BatchNorm(8), ts.nn.ReLU(True))
        self.down = nn.Sequential(
            ts.nn.Conv3d(8, 8, 2, 2), ts.nn.Conv3d(8, 8, (2, 3, 1), bias=True), ts.nn.Conv3d(8, 8, 1)
        )
        self.up = ts.nn.Conv3d(8, 4, 2, 2, transposed=True)

    def forward(self, x):
        coarse = self.down(self.stem(x))
        return coarse, self.cat([x, self.up(coarse) + x])


def test_torchsparse_keeps_the_batch_index_last_and_its_rows_sorted(ts, device):
    model = trained(UNet(ts)).to(device)
    network = pickle.loads(pickle.dumps(sparse.record(model, *cloud(device, 90, True))))
    frame = cloud(device, 200, True)
    for ours, theirs in zip(network(*frame), model(ts.SparseTensor(*frame))):
        assert (type(ours), ours.s) == (type(theirs), theirs.s)
        assert_same_result([ours.F, ours.C], [theirs.F, theirs.C], 1e-5)


@pytest.mark.parametrize(("size", "message"), [(2, "return the sparse tensor"), (3, "lowest input")])
def test_what_torchsparse_cannot_record(ts, size, message):
    layer = ts.nn.Conv3d(4, 4, size, 2)
    with pytest.raises(RuntimeError, match=message):
        sparse.record(lambda f, c: layer(ts.SparseTensor(f, c)).F, *cloud("cpu", 50, True))
