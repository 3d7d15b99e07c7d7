"""Replays cases that MinkowskiEngine 0.5.4 itself computed; golden/minkowski/README.md describes them."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from minkowski import engine  # noqa: F401

CASES = sorted(Path(__file__).parent.glob("golden/minkowski/*.npz"))

pytestmark = pytest.mark.usefixtures("poisoned")


class Replay:
    def __init__(self, ME, arrays, device, dtype):
        self.ME, self.arrays, self.device, self.dtype = ME, arrays, device, dtype
        self.results, self.leaves = {}, {}

    def run(self, step):
        arguments = [self.results[name] for name in step.get("args") or ()]
        keywords = {name: self.decode(value) for name, value in (step.get("kwargs") or {}).items()}
        self.results[step["out"]] = getattr(self, f"op_{step['op']}")(step, arguments, keywords)

    def find(self, name):
        return functools.reduce(getattr, name.split("."), self.ME)

    def decode(self, value):
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "KernelGenerator":
            return self.ME.KernelGenerator(**{name: self.decode(item) for name, item in content.items()})
        return self.find(content) if tag == "ME" else getattr(torch, tag)(content)

    def load(self, name):
        tensor = torch.from_numpy(self.arrays[name]).to(self.device)
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def op_sparse(self, step, arguments, keywords, kind="SparseTensor"):
        name = step["out"]
        features = self.leaves[name] = self.load(f"in.{name}.F").requires_grad_()
        manager = arguments[0].coordinate_manager if arguments else None
        return self.find(kind)(features, self.load(f"in.{name}.C"), coordinate_manager=manager, **keywords)

    def op_field(self, step, arguments, keywords):
        return self.op_sparse(step, arguments, keywords, "TensorField")

    def op_tensor(self, step, arguments, keywords):
        return self.load(f"in.{step['out']}")

    def op_numpy(self, step, arguments, keywords):
        return self.arrays[f"in.{step['out']}"]

    def op_layer(self, step, arguments, keywords):
        layer = self.find(step["name"])(**keywords).to(self.device, self.dtype).train(bool(step.get("train")))
        prefix = f"param.{step['out']}."
        layer.load_state_dict({name[len(prefix) :]: self.load(name) for name in self.arrays if name.startswith(prefix)})
        self.leaves.update({f"{step['out']}.{name}": value for name, value in layer.named_parameters()})
        return layer(*arguments)

    def op_call(self, step, arguments, keywords):
        return self.find(step["name"])(*arguments, **keywords)

    def op_method(self, step, arguments, keywords):
        return getattr(arguments[0], step["name"])(*arguments[1:], **keywords)

    def op_item(self, step, arguments, keywords):
        return arguments[0][step["index"]]

    def op_list(self, step, arguments, keywords):
        return arguments

    def op_mask(self, step, arguments, keywords):
        return arguments[0].C.sum(1) % step["modulus"] != 0


def assert_close(got, expected, tolerance, name):
    got = got.detach().cpu().numpy() if torch.is_tensor(got) else got
    assert got.shape == expected.shape, name
    is_float = expected.dtype.kind == "f"
    bound = tolerance * max(1, np.abs(expected).max(initial=0)) if is_float else 0
    np.testing.assert_allclose(got, expected, rtol=0, atol=bound, err_msg=name)


def test_no_case_is_missing():
    assert len(CASES) == 39


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("path", CASES, ids=[path.stem for path in CASES])
def test_recorded_case(ME, device, path, precision):
    with np.load(path) as file:
        arrays = dict(file)
    config = json.loads(str(arrays["config"]))
    tolerance = 2e-4 if (config["dtype"], precision) == ("float64", "float32") else config["tol"]
    replay = Replay(ME, arrays, device, getattr(torch, precision))
    for step in config["steps"]:
        replay.run(step)

    losses = []
    for name in config["outputs"]:
        result = replay.results[name]
        features = getattr(result, "F", result)
        if f"out.{name}.C" in arrays:
            rows = {tuple(row): index for index, row in enumerate(result.C.tolist())}
            expected = list(map(tuple, arrays[f"out.{name}.C"].tolist()))
            assert len(result) == len(expected), name
            assert list(rows) == expected if name in config["ordered"] else set(rows) == set(expected), name
            features = features[[rows[row] for row in expected]]
        if f"out.{name}.stride" in arrays:
            assert result.tensor_stride == arrays[f"out.{name}.stride"].tolist(), name
        assert_close(features, arrays[f"out.{name}.F"], tolerance, name)
        if f"out.{name}.G" in arrays:
            losses.append((features * replay.load(f"out.{name}.G")).sum())
    if losses:
        sum(losses).backward()
    for name in arrays:
        if name.startswith("grad."):
            assert_close(replay.leaves[name[len("grad.") :]].grad, arrays[name], tolerance, name)
