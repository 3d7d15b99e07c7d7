"""Replays cases that spconv and TorchSparse themselves computed; golden/spconv/README.md describes them."""

import functools
import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from grid_dropins import served_spconv  # noqa: F401
from test_minkowski_golden import assert_close

GOLDEN = Path(__file__).parent / "golden"
CASES = sorted([*GOLDEN.glob("spconv/*.npz"), *GOLDEN.glob("torchsparse/*.npz")])

pytestmark = pytest.mark.usefixtures("poisoned", "spconv")


def find(path):
    module, _, names = path.partition(":")
    return functools.reduce(getattr, names.split("."), importlib.import_module(module))


class Replay:
    def __init__(self, arrays, device, dtype):
        self.arrays, self.device, self.dtype = arrays, device, dtype
        self.results, self.leaves = {}, {}

    def load(self, name):
        tensor = torch.tensor(self.arrays[name], device=self.device)
        return tensor.to(self.dtype) if tensor.dtype == torch.float64 else tensor

    def decode_all(self, values):
        return {name: self.decode(value) for name, value in (values or {}).items()}

    def decode(self, value):
        if isinstance(value, list):
            return [self.decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        return {
            "ref": lambda: self.results[content],
            "name": lambda: find(content),
            "new": lambda: find(content[0])(*self.decode(content[1]), **self.decode_all(content[2])),
            "tuple": lambda: tuple(self.decode(content)),
            "dict": lambda: self.decode_all(content),
            "slice": lambda: slice(*content),
            "device": lambda: torch.device(self.device),
        }[tag]()

    def layer(self, step):
        layer = self.decode(step["layer"]).to(self.device, self.dtype).train(bool(step.get("train")))
        prefix = f"param.{step['out']}."
        layer.load_state_dict({key[len(prefix) :]: self.load(key) for key in self.arrays if key.startswith(prefix)})
        self.leaves.update({f"{step['out']}.{key}": value for key, value in layer.named_parameters()})
        return layer

    def run(self, step):
        out, name = step["out"], step.get("name")
        arguments, keywords = self.decode(step.get("args") or []), self.decode_all(step.get("kwargs"))
        self.results[out] = {
            "features": lambda: self.leaves.setdefault(out, self.load(f"in.{out}").requires_grad_()),
            "tensor": lambda: self.load(f"in.{out}"),
            "numpy": lambda: self.arrays[f"in.{out}"],
            "layer": lambda: self.layer(step)(*arguments),
            "call": lambda: find(name)(*arguments, **keywords),
            "method": lambda: getattr(arguments[0], name)(*arguments[1:], **keywords),
            "get": lambda: getattr(arguments[0], name),
            "set": lambda: setattr(arguments[0], name, arguments[1]) or arguments[0],
        }[step["op"]]()

    def features_in_expected_order(self, name, is_ordered):
        result, prefix = self.results[name], f"out.{name}."
        if prefix + "C" not in self.arrays:
            return np.array(result) if isinstance(result, list) else result
        if prefix + "shape" in self.arrays:
            assert [result.batch_size, *result.spatial_shape] == self.arrays[prefix + "shape"].tolist(), name
            features, coordinates = result.features, result.indices
        else:
            assert list(result.stride) == self.arrays[prefix + "stride"].tolist(), name
            features, coordinates = result.feats, result.coords
        got, expected = coordinates.tolist(), self.arrays[prefix + "C"].tolist()
        assert coordinates.dtype == torch.int32, name
        assert got == expected if is_ordered else sorted(got) == sorted(expected), name
        return features if is_ordered else features[[got.index(row) for row in expected]]


def test_no_case_is_missing():
    assert len(CASES) == 21 + 8


@pytest.mark.parametrize("path", CASES, ids=[f"{path.parent.name}-{path.stem}" for path in CASES])
def test_recorded_case(device, path):
    with np.load(path) as file:
        arrays = dict(file)
    config = json.loads(str(arrays["config"]))
    for precision, tolerance in {"float32": 2e-4, config["dtype"]: config["tol"]}.items():
        replay = Replay(arrays, device, getattr(torch, precision))
        for step in config["steps"]:
            replay.run(step)
        losses = []
        for name in config["outputs"]:
            features = replay.features_in_expected_order(name, name in config["ordered"])
            assert_close(features, arrays[f"out.{name}.F"], tolerance, name)
            if f"out.{name}.G" in arrays:
                losses.append((features * replay.load(f"out.{name}.G")).sum())
        if losses:
            sum(losses).backward()
        for name in (name for name in arrays if name.startswith("grad.")):
            leaf = replay.leaves[name[len("grad.") :]]
            assert_close(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, arrays[name], tolerance, name)
