"""Pickles that an earlier release wrote, each with the results that it computed from them. Never write them anew."""

import pickle
from pathlib import Path

import pytest
import torch
from minkowski import engine  # noqa: F401
from torch.testing import assert_close

from fatops import sparse


def load(name, device):
    return torch.load(Path(__file__).parent / "stored" / f"{name}.pt", device, pickle_module=pickle)


@pytest.mark.parametrize("name", ["sparse", "minkowski"])
def test_layers_and_tensors_give_their_results(ME, device, name):
    stored = load(name, device)
    for case in (stored, pickle.loads(pickle.dumps(stored))):
        y = case["model"](case["x"])
        assert_close(y.features, case["features"], rtol=1e-4, atol=1e-4)
        assert torch.equal(y.coordinates, case["coordinates"])
        assert y.key == case["x"].key


def test_fields_maps_and_links(device):
    case = load("sparse", device)
    x = case["x"]
    assert torch.equal(x.slice(case["field"]).features, case["sliced"])
    assert case["model"][4](case["pruned"]).key == x.key
    assert sparse.GlobalPooling()(x).coordinates[:, 0].tolist() == [0, 1]
    assert torch.equal(case["kernel_map"].neighbors, case["neighbors"])
    assert case["links"].scatter(torch.tensor([[1.0], [2], [4]], device=device)).tolist() == [[4], [3]]


def test_the_drop_ins_keys(ME):
    case = load("minkowski", "cpu")
    assert torch.equal(case["x"].coordinate_manager.get_coordinates(case["key"]), case["coordinates"])
    assert torch.equal(case["x"].inverse_mapping, case["inverse"])
