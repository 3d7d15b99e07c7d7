import importlib
import math
import sys
import textwrap

import pytest
import torch

import fatops
from fatops import _native


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Runs a test on the CPU and on the GPU, where it is skipped unless one of the library's images runs."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no GPU")
        if fatops.selected_image(device="cuda").kind == "cpu":
            pytest.skip("no image for this GPU")
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Tests that want TF32 ask for it.
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes files where they can be imported, and leaves no trace of them or of the drop-ins."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    fatops.dropin.disable()
    packages = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.split(".")[0] in packages]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _after_each_allocation(monkeypatch, act):
    from fatops._backends.tensors import TorchBackend

    resources = TorchBackend.resources

    def watched(*arguments):
        allocate, *others = resources(*arguments)
        return (lambda *layout: act(allocate(*layout)), *others)

    monkeypatch.setattr(TorchBackend, "resources", watched)


@pytest.fixture
def poisoned(monkeypatch):
    """Fills every result and workspace with NaN bytes first, so that an element left unwritten cannot pass."""
    _after_each_allocation(monkeypatch, lambda tensor: tensor.fill_(math.nan if tensor.is_floating_point() else 255))


@pytest.fixture
def allocations(monkeypatch):
    """The bytes of every result and workspace."""
    sizes = []
    _after_each_allocation(monkeypatch, lambda tensor: sizes.append(tensor.numel() * tensor.element_size()) or tensor)
    return sizes


@pytest.fixture
def launches(monkeypatch):
    """The names of the described operators that ran."""
    names, ran, run = [name for name, *_ in _native.operators()], [], _native.run

    def counted(backend, index, arguments):
        results = run(backend, index, arguments)
        ran.append(names[index])
        return results

    monkeypatch.setattr(_native, "run", counted)
    return ran


@pytest.fixture
def without_tf32(monkeypatch):
    """cuDNN's fp32 convolutions use TF32 by default."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
