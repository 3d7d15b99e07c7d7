"""fatops/c.h through the ctypes script of docs/c.md, on either device. tests/c covers the rest from C."""

import ctypes
import re
import types
from ctypes import byref, c_int32, c_size_t, c_void_p, sizeof
from pathlib import Path

import pytest
import torch

PAGE = Path(__file__).resolve().parents[2] / "docs" / "c.md"


class Device(ctypes.Structure):
    _fields_ = (("kind", c_int32), ("index", c_int32))


Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, Device, c_size_t)


class Context(ctypes.Structure):
    """It ends before `release` and `state`, which its size tells the library."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("stream", c_void_p),
        *((name, c_int32) for name in ("threads", "deterministic", "allow_tf32")),
        ("allocate", Allocate),
    )


@pytest.fixture(scope="module")
def script():
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    return types.SimpleNamespace(**names)


def doubled_relu(script, x, context):
    y = torch.full(x.shape, float("nan"), device=x.device)
    inputs, outputs = (
        ctypes.pointer(script.View(t.data_ptr(), script.FLOAT32, t.is_cuda, 0, t.ndim, tuple(t.shape), t.stride()))
        for t in (x, y)
    )
    arguments = script.Arguments(sizeof(script.Arguments), inputs, 1, script.attributes, 4, outputs, 1)
    script.check(script.library.fatops_run(script.op, byref(arguments), context and byref(context)))
    return y


@pytest.fixture
def strided(device):
    """The operator copies it through workspace."""
    return torch.randn(128, 192, device=device)[:, ::2]


def test_the_script_gives_what_it_says(script):
    assert list(script.y) == [0, 0, 2, 10]


def test_the_library_allocates_for_a_caller_with_no_context(script, strided):
    assert torch.equal(doubled_relu(script, strided, None), 2 * strided.relu())


def test_workspace_comes_from_the_callback(script, strided):
    given = []

    @Allocate
    def allocate(state, device, size):
        given.append(torch.empty(size, dtype=torch.uint8, device=f"cuda:{device.index}" if device.kind else "cpu"))
        return given[-1].data_ptr()

    result = doubled_relu(script, strided, Context(sizeof(Context), allocate=allocate))
    assert torch.equal(result, 2 * strided.relu())
    assert [workspace.device for workspace in given] == [strided.device]


def test_a_failed_allocation_is_an_error(script, strided):
    with pytest.raises(RuntimeError, match=r"bias_act: context->allocate must give \d+ bytes, got null"):
        doubled_relu(script, strided, Context(sizeof(Context), allocate=Allocate(lambda *_: None)))
