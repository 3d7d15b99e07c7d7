"""Each cell of the table in docs/operators/README.md says what the operator does."""

import re
from pathlib import Path

import pytest
import torch
from samples import NAMES, geometric_calls, sample_call

import fatops

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators" / "README.md"
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
COLUMNS = ("dtypes", "devices", "derivatives", "export", "onnx")
ROWS = {
    name: dict(zip(COLUMNS, cells.split(" | ")))
    for name, cells in re.findall(r"^\| \[`(\w+)`\]\S+ \| (.+) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
}
GEOMETRIC = list(geometric_calls(lambda tensor: tensor))
every_row = pytest.mark.parametrize("name", ROWS)


def sample_name(function):
    return function[len("ms_") :] if function.startswith("ms_") else function


def call_of(name, dtype=torch.float32, device="cpu"):
    def convert(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return geometric_calls(convert)[name] if name in GEOMETRIC else sample_call(sample_name(name), convert)


def works(action):
    try:
        action()
    except (RuntimeError, TypeError):
        return False
    return True


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


def test_every_operator_has_a_row():
    assert set(ROWS) <= set(fatops.__all__)
    assert {sample_name(name) for name in ROWS} == {*NAMES, "modulated_conv2d", *GEOMETRIC}


@every_row
def test_dtypes_and_devices(name, device):
    half = torch.ones(1, 1, 1, 1, dtype=torch.float16, device=device)
    if name == "modulated_conv2d" and not works(lambda: torch.conv2d(half, half)):
        pytest.skip("this PyTorch has no fp16 convolution on the CPU")

    def runs(dtype):
        function, operands = call_of(name, dtype, device)
        assert function(*operands).device.type == device

    taken = [label for label, dtype in DTYPES.items() if works(lambda dtype=dtype: runs(dtype))]
    assert taken == (ROWS[name]["dtypes"].split(", ") if device.upper() in ROWS[name]["devices"] else [])


@every_row
def test_derivatives(name):
    function, operands = call_of(name)
    leaves = [operand.requires_grad_() for operand in operands]

    def differentiate(times):
        results = [function(*leaves)]
        for _ in range(times):
            results = torch.autograd.grad(sum(part.square().sum() for part in results), leaves, create_graph=True)

    orders = [order for times, order in enumerate(("first", "second"), 1) if works(lambda n=times: differentiate(n))]
    assert (", ".join(orders) or "none") == ROWS[name]["derivatives"]


@every_row
def test_torch_export(name):
    if not hasattr(torch.library, "register_fake"):
        pytest.skip("needs PyTorch 2.4")
    function, operands = call_of(name)
    function(*operands)  # A kernel map builds its tables on first use.
    exports = works(lambda: torch.export.export(Calling(function), tuple(operands)))
    assert exports == (ROWS[name]["export"] == "yes")


@every_row
def test_onnx(name, tmp_path):
    onnx_models = pytest.importorskip("onnx_models")
    function, operands = call_of(name)
    exports = works(lambda: onnx_models.exported(tmp_path / "model.onnx", function, operands, axes=()))
    assert exports == (ROWS[name]["onnx"] == "yes")
