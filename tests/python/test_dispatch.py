"""The image report, the choice of CPU instruction set, and the fallback. Most of it needs a fresh process."""

import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from samples import run_every_operator

import fatops
from fatops import _native
from fatops._backends import fallback
from fatops._backends.tensors import TorchBackend

HERE = Path(__file__).parent


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments], env={**os.environ, **environment}, capture_output=True, text=True, timeout=900
    )


def run_code(code, **environment):
    return run_python("-c", textwrap.dedent(code), **environment)


@pytest.mark.parametrize("operator", fatops.OPERATORS)
def test_report(device, operator):
    report = fatops.selected_image(operator, device)
    assert report.image in report.present
    assert report.reason
    if device == "cpu":
        assert (report.device, report.kind) == ("cpu", "cpu")
        return
    assert (report.device, report.device_name) == ("cuda:0", torch.cuda.get_device_name(0))
    assert report.kind == ("sass" if report.image.startswith("sm_") else "ptx")
    capability = "{}{}".format(*torch.cuda.get_device_capability(0))
    assert report.image == (
        os.environ.get("FATOPS_EXPECT_IMAGE") or _native.choose_image(report.present, int(capability))
    )


def test_a_gpu_that_cannot_be_used_reports_the_cpu_and_why():
    result = run_code("import fatops; print(*fatops.selected_image(device='cuda')[::4])", CUDA_VISIBLE_DEVICES="")
    assert result.stdout.startswith("cpu fatops: "), result.stderr
    assert "Images present: " in result.stdout or "this build has no GPU image" in result.stdout


def test_bad_report_arguments():
    with pytest.raises(ValueError, match=r"operator must be one of deform_attn, .* got 'conv'"):
        fatops.selected_image("conv")
    with pytest.raises(ValueError, match=r"device must be 'cpu', .* got 'tpu'"):
        fatops.selected_image(device="tpu")


def test_importing_needs_only_numpy_and_leaves_cuda_alone():
    result = run_code(
        "import sys, fatops; print('torch' in sys.modules, 'libcuda.so' in open('/proc/self/maps').read())"
    )
    assert result.stdout.split() == ["False", "False"], result.stderr


def test_log_names_each_new_shape_once():
    code = "import fatops, numpy; [fatops.bias_act(numpy.ones(n, 'float32')) for n in (3, 3, 4)]"
    lines = run_code(code, FATOPS_LOG="1").stderr.splitlines()
    image = fatops.selected_image(device="cpu").image
    assert lines == [f"fatops: bias_act float32 [{n}] on cpu: image {image}, variant flat blocks" for n in (3, 4)]


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
def test_narrower_instruction_sets(isa):
    report = fatops.selected_image(device="cpu")
    if isa not in report.present[: report.present.index(report.image)]:
        pytest.skip(f"{isa} is not narrower than this processor's {report.image}")
    chosen = run_code("import fatops; print(fatops.selected_image(device='cpu').image)", FATOPS_CPU_ISA=isa)
    assert chosen.stdout.strip() == isa
    files = [str(HERE / f"test_{operator}.py") for operator in fatops.OPERATORS]
    selection = "cpu and not for_each_pixel and not many_heads and not large_cloud and not crowded"
    result = run_python("-m", "pytest", "-qx", "-pno:cacheprovider", "-k", selection, *files, FATOPS_CPU_ISA=isa)
    assert result.returncode == 0, result.stdout


def test_an_unknown_instruction_set_is_refused():
    result = run_code("import fatops, numpy; fatops.bias_act(numpy.ones(3))", FATOPS_CPU_ISA="neon9")
    assert "FATOPS_CPU_ISA must name an instruction set that this processor runs (baseline" in result.stderr


def test_threads_work_after_fork():
    result = run_code("""
        import os, signal, fatops, numpy
        x = numpy.ones(1 << 22, 'float32')
        fatops.bias_act(x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(fatops.bias_act(x, gain=7).min()))
        print(os.WEXITSTATUS(os.wait()[1]))
    """)
    assert result.stdout.strip() == "7", result.stderr


def test_compiling_as_the_first_use():
    if not hasattr(torch.library, "custom_op"):
        pytest.skip("needs PyTorch 2.4")
    result = run_code("""
        import fatops, torch
        triple = torch.compile(lambda x: fatops.bias_act(x, gain=3), fullgraph=True, backend='eager')
        print(triple(torch.ones(1)).item())
    """)
    assert result.stdout.strip() == "3.0", result.stderr


@pytest.fixture(params=["simulated", "real"])
def stranded_device(request, monkeypatch):
    """A device on which no image runs."""
    monkeypatch.setattr(fallback, "_reported", set())
    if request.param == "real":
        if not torch.cuda.is_available() or fatops.selected_image(device="cuda").kind != "cpu":
            pytest.skip("needs a GPU for which this build has no image")
        return "cuda"

    run = _native.run

    def to_host(self, tensor):
        copy = tensor.detach().clone()
        copy.is_on_host = True
        return copy

    def refusing(backend, index, arguments):
        if not all(hasattr(item, "is_on_host") for item in arguments if torch.is_tensor(item)):
            raise fatops.NoImageError("no image runs. Images present: sm_1.")
        return run(backend, index, arguments)

    monkeypatch.setattr(_native, "run", refusing)
    monkeypatch.setattr(TorchBackend, "to_host", to_host)
    monkeypatch.setattr(TorchBackend, "to_device", lambda self, tensor, like: tensor.clone())
    return "cpu"


@pytest.mark.usefixtures("without_tf32")
def test_fallback_warns_once_and_computes(stranded_device, launches, monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = run_every_operator(stranded_device)
    assert set(launches) == {name for name, *_ in _native.operators()}
    (message,) = [str(warning.message) for warning in caught if warning.category is fatops.FallbackWarning]
    assert "Images present: " in message
    assert stranded_device == "cpu" or torch.cuda.get_device_name(0) in message
    assert all(tensor.device.type == stranded_device for tensor in results)
    monkeypatch.undo()
    torch.testing.assert_close(results, run_every_operator("cpu"), check_device=False)


def test_fallback_can_be_an_error(stranded_device, monkeypatch):
    monkeypatch.setenv("FATOPS_FALLBACK", "error")
    with pytest.raises(fatops.NoImageError, match="Images present: "):
        fatops.bias_act(torch.ones(3, device=stranded_device))
