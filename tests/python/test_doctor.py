"""Each fault, from a described machine."""

import dataclasses
import json
import re
from pathlib import Path

import pytest

import fatops
from fatops.binaries.contents import Fatbins
from fatops.binaries.cuda_releases import capabilities_of
from fatops.binaries.driver import Driver, Gpu
from fatops.cli import main
from fatops.cli.doctor import as_text
from fatops.doctor import judge
from fatops.doctor.judge import fatops_can_run, find_problems
from fatops.doctor.machine import Extension, Library, Machine, Nvcc, Selection, Toolchain, Torch


def sass(*archs):
    return tuple(f"sm_{arch}" for arch in archs)


def dotted(*archs):
    return tuple(f"{arch // 10}.{arch % 10}" for arch in archs)


def toolchain(version, **others):
    nvcc = Nvcc("/opt/cuda/bin/nvcc", version, tuple(capabilities_of(version)), newest_gcc=11)
    return Toolchain("/opt/cuda", nvcc, **{"gcc": 11, **others})


RELEASE = Library(
    "0.1.0", (12, 9), (*sass(50, 52, 60, 61, 70, 75, 80, 86, 89, "90a", 100, 120), "compute_80", "compute_120")
)
TORCH_1_13 = Torch("1.13.1+cu117", (11, 7), sass(37, 50, 60, 70, 75, 80, 86), dotted(35, 37, 50, 61, 70, 75, 80, 86))
CU126 = Torch("2.7.1+cu126", (12, 6), sass(50, 60, 70, 75, 80, 86, 90), dotted(50, 61, 75, 80, 86, 89, 90, 100, 120))
CU130 = Torch("2.11.0+cu130", (13, 0), sass(75, 80, 86, 90, 100, 120), CU126.known_archs)
OTHER_TOOLKITS = (Nvcc("/old/bin/nvcc", (10, 2), (70, 75)), Nvcc("/a b/bin/nvcc", (12, 6), (80, 86)))
CPU_TORCH = Torch("2.7.1+cpu")
# A card, its capability, and the image that the release runs there.
GEFORCE_920M = ("GeForce 920M", 35, None)
GTX_1080 = ("GeForce GTX 1080", 61, "sm_61")
RTX_3090 = ("GeForce RTX 3090", 86, "sm_86")
RTX_4090 = ("GeForce RTX 4090", 89, "sm_89")
RTX_5090 = ("GeForce RTX 5090", 120, "sm_120")


def unused(card):
    return (*card[:2], None)


def machine(*cards, cuda=(13, 0), **facts):
    """Healthy, but for `facts`."""
    gpus = tuple(Gpu(index, name, capability) for index, (name, capability, _) in enumerate(cards))
    selected = [
        Selection(gpu.device, image or "avx2", "sass" if image else "cpu", "a reason", confirmed=bool(image))
        for gpu, (_, _, image) in zip(gpus, cards)
    ]
    torch = facts.setdefault("torch", CU126)
    healthy = Machine(
        python=(3, 10),
        fatops=RELEASE,
        selected=(*selected, Selection("cpu", "avx2", "cpu", "a reason")),
        driver=Driver("580.65", cuda, gpus) if cuda else None,
        toolchain=toolchain((torch and torch.cuda) or (12, 9)),
    )
    return dataclasses.replace(healthy, **facts)


def expect(described, *faults):
    """Each fault is its name, and then texts that its statement or its remedy must hold."""
    problems = find_problems(described)
    assert [problem.name for problem in problems] == [name for name, *_ in faults]
    report = as_text(described, problems)
    for problem, (_, *texts) in zip(problems, faults):
        for text in texts:
            assert text in f"{problem.what}\n{problem.fix}"
        for command in re.findall(r"^    (.+)", problem.fix, re.MULTILINE):
            assert f" {command}\n" in report + "\n"


@pytest.mark.parametrize("torch", [CU126, CU130, None])
def test_a_healthy_machine_has_no_problem(torch):
    described = machine(RTX_3090, torch=torch)
    expect(described)
    assert "GeForce RTX 3090, sm_86: fatops runs sm_86, confirmed by a launch" in as_text(described, [])


def test_a_geforce_920m():
    described = machine(GEFORCE_920M, cuda=(11, 4), torch=TORCH_1_13)
    expect(
        described,
        ("gpu-too-old", "GeForce 920M, sm_35", "starts at sm_50", 'CUDA_VISIBLE_DEVICES=""'),
        ("pytorch-no-image", "for a newer GPU", "No official build of PyTorch 1.12 or later runs on sm_35"),
    )
    assert fatops_can_run(described)
    assert not fatops_can_run(dataclasses.replace(described, environment={"FATOPS_FALLBACK": "error"}))


def test_a_gtx_1080_under_a_cu130_pytorch():
    expect(
        machine(GTX_1080, torch=CU130),
        ("pytorch-no-image", "fatops cannot fix PyTorch's own kernels", '"torch==2.11.*"', "/whl/cu126"),
        ("build-nvcc-arch", "Unsupported gpu architecture 'compute_61'", "CUDA 8.0 to 12.9", "cuda-12.6.0"),
    )


def test_an_rtx_4090_under_pytorch_1_13_on_wsl():
    """PyTorch itself runs, on its sm_86 code."""
    missing_cudart = toolchain((11, 7), links_cudart=False, cudart_elsewhere="/opt/cuda/lib/libcudart.so.11.0")
    expect(
        machine(RTX_4090, torch=TORCH_1_13, wsl=True, toolchain=missing_cudart),
        ("build-nvcc-arch", "Unsupported gpu architecture 'compute_89'", 'TORCH_CUDA_ARCH_LIST="8.6+PTX"'),
        ("build-cudart", "cannot find -lcudart", "ln -sf libcudart.so.11.0 /opt/cuda/lib/libcudart.so"),
        ("build-unknown-arch", "Unknown CUDA arch (8.9)", 'TORCH_CUDA_ARCH_LIST="8.6+PTX"'),
    )


def test_an_rtx_3090_beside_an_rtx_5090():
    extension = Extension("ops", "/site/ops.so", (Fatbins(("sm_86",)),))
    environment = {"TORCH_CUDA_ARCH_LIST": "8.6", "CUDA_VISIBLE_DEVICES": "3,2"}
    expect(
        machine(RTX_3090, RTX_5090, extensions=(extension,), environment=environment),
        ("pytorch-no-image", "RTX 5090", '"torch==2.7.*"', "/whl/cu128", "export CUDA_VISIBLE_DEVICES=3"),
        ("extension-no-image", "RTX 5090", 'TORCH_CUDA_ARCH_LIST="8.6;9.0+PTX" python -m pip install'),
        ("build-nvcc-arch", "compute_120", "CUDA 12.8 or later"),
        ("build-arch-list", "leaves out cuda:1"),
    )


def test_gpus_of_which_this_build_covers_one():
    expect(
        machine(unused(GTX_1080), RTX_3090, fatops=Library("0.1.0", (12, 9), ("sm_86",))),
        ("fatops-no-image", "GTX 1080", 'FATOPS_CUDA_ARCHS="61;86"', "export CUDA_VISIBLE_DEVICES=1"),
    )


@pytest.mark.parametrize(
    ("cards", "facts", "texts"),
    [
        ([RTX_5090], {"torch": TORCH_1_13, "python": (3, 7)}, ["python=3.9", '"torch==2.7.*"', "cu128"]),
        ([GTX_1080, RTX_5090], {}, ["No official build supports all of these GPUs"]),
        ([("A later GPU", 130, "compute_120")], {}, ["machine code for sm_130", "--upgrade torch"]),
    ],
)
def test_which_pytorch_would_run(cards, facts, texts):
    problem = find_problems(machine(*cards, **facts))[0]
    assert problem.name == "pytorch-no-image"
    assert [text for text in texts if text not in problem.fix] == []


def test_a_pytorch_that_is_a_cpu_build_or_broken_or_too_new_for_the_driver():
    expect(machine(RTX_3090, torch=CPU_TORCH), ("pytorch-cpu-build", "cannot fix", '"torch==2.7.*"', "cu128"))
    expect(machine(RTX_3090, torch=Torch(error="ImportError: x")), ("pytorch-broken", "ImportError: x", "pip install"))
    expect(machine(RTX_3090, torch=CU130, cuda=(12, 4)), ("pytorch-driver-too-old", '"torch==2.11.*"', "cu128"))


@pytest.mark.parametrize(
    ("card", "cuda", "torch", "text"),
    [
        (RTX_4090, (13, 2), Torch("2.16.0+cpu"), '"torch==2.16.*"'),
        (RTX_4090, (13, 2), Torch("3.0.1", error="ImportError"), '"torch==3.0.*"'),
        (RTX_5090, (13, 2), dataclasses.replace(CU126, version="2.16.0+cu126"), '"torch==2.16.*"'),
        (RTX_4090, (12, 8), dataclasses.replace(CU130, version="2.16.0+cu134", cuda=(13, 4)), "driver 580 or later"),
        (RTX_4090, (13, 2), dataclasses.replace(CU130, version="2.20.0+cu140", cuda=(14, 0)), "the newest driver"),
    ],
)
def test_a_pytorch_newer_than_the_table_is_not_downgraded(card, cuda, torch, text):
    fixes = [problem.fix for problem in find_problems(machine(card, cuda=cuda, torch=torch, toolchain=Toolchain()))]
    assert text in fixes[0]
    assert not re.search(r"\b2\.(\d|1[0-4])\b", "\n".join(fixes))


def test_a_downgrade_is_called_one():
    problem = find_problems(machine(GTX_1080, torch=dataclasses.replace(CU130, version="2.16.0+cu130")))[0]
    assert "This takes a downgrade, unless" in problem.fix
    assert '"torch==2.14.*"' in problem.fix


def test_a_toolkit_or_a_gpu_newer_than_the_table():
    dropped_turing = Toolchain("/opt/cuda", Nvcc("/opt/cuda/bin/nvcc", (14, 0), (80, 90)))
    (problem,) = find_problems(machine(("T4", 75, "sm_75"), torch=None, toolchain=dropped_turing))
    assert "or later" not in problem.what
    assert "cuda-12.9.0" in problem.fix
    later_gpu = machine(("A later GPU", 130, "compute_120"), torch=None, toolchain=Toolchain())
    expect(later_gpu, ("build-no-nvcc", "Install the newest CUDA toolkit"))


def test_the_toolkit_builds_for_the_card_and_pytorch_accepts_it():
    no_nvcc, *_ = find_problems(machine(RTX_4090, torch=TORCH_1_13, toolchain=Toolchain()))
    assert "Install CUDA 11.8" in no_nvcc.fix
    expect(machine(RTX_4090, torch=TORCH_1_13, toolchain=toolchain((11, 8))), ("build-unknown-arch",))


def test_a_driver_is_no_newer_than_the_last_for_the_card():
    old = machine(unused(GTX_1080), cuda=(11, 7), torch=TORCH_1_13)
    expect(old, ("driver-too-old", "driver 525 to 580", "nvidia-driver-580"))
    with_kepler = machine(GEFORCE_920M, unused(RTX_3090), cuda=(11, 4), torch=None, toolchain=toolchain((11, 4)))
    expect(with_kepler, ("gpu-too-old",), ("driver-too-old", "Driver 470 is the last for cuda:0", "525 or later"))


def test_a_jetson_is_not_given_a_desktops_packages():
    described = machine(
        ("Orin", 87, None), cuda=(12, 6), processor="aarch64", fatops=Library("0.1.0", (12, 6), sass(86))
    )
    problems = find_problems(described)
    assert [problem.name for problem in problems[:2]] == ["fatops-no-image", "pytorch-no-image"]
    assert "may not run" in problems[1].what
    assert "JetPack" in problems[1].fix
    assert not re.search("download.pytorch.org|ubuntu-drivers|release wheel", as_text(described, problems))


def test_a_missing_driver():
    expect(machine(cuda=None, torch=CPU_TORCH, toolchain=Toolchain()), ("no-driver", "nothing needs fixing"))
    expect(machine(cuda=None, has_card=True, torch=CU130), ("no-driver", "GPU but no driver", "driver 580 or later"))
    expect(machine(cuda=None, wsl=True), ("no-driver", "driver 525 or later in Windows, never inside WSL"))
    expect(machine(cuda=None, container=True), ("no-driver", "--gpus all"))
    assert fatops_can_run(machine(cuda=None))


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("CUDA_ERROR_NO_DEVICE", "unset CUDA_VISIBLE_DEVICES"),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "sudo reboot"),
        ("CUDA_ERROR_STUB_LIBRARY", "LD_LIBRARY_PATH"),
        ("CUDA_ERROR_UNKNOWN", "nvidia-smi"),
    ],
)
def test_a_driver_that_shows_no_gpu(error, fix):
    described = machine(driver=Driver(None, (13, 0), error=error), environment={"CUDA_VISIBLE_DEVICES": "7"})
    expect(described, ("no-gpu", error, fix))


def test_a_driver_too_old_for_the_machine_code_or_the_ptx():
    expect(machine(unused(RTX_3090), cuda=(11, 7), torch=TORCH_1_13), ("driver-too-old", "driver 525 or later"))
    only_ptx = Library("0.1.0", (12, 9), ("compute_80",))
    expect(machine(unused(RTX_3090), cuda=(12, 4), fatops=only_ptx), ("driver-too-old-for-ptx", "driver 575 or later"))
    extension = Extension("ops", "/site/ops.so", (Fatbins(("compute_75",), (12, 8)),))
    expect(machine(RTX_3090, cuda=(12, 4), extensions=(extension,)), ("driver-too-old-for-ptx", "ops", "driver 570"))


def test_other_reasons_for_computing_on_the_cpu():
    expect(machine(unused(RTX_3090), fatops=Library("0.1.0", None, ())), ("fatops-no-image", "built without CUDA"))
    switched_off = machine(unused(RTX_3090), environment={"CUDA_FORCE_PTX_JIT": "1"})
    expect(switched_off, ("fatops-not-loaded", "unset CUDA_FORCE_PTX_JIT"))


def test_a_failed_launch_fails_the_command(monkeypatch, capsys):
    failed = tuple(Selection(device, None, None, "", error="out of luck") for device in ("cuda:0", "cpu"))
    described = machine(RTX_3090, selected=failed)
    expect(described, ("fatops-cpu", "unset FATOPS_CPU_ISA"), ("fatops-launch", "out of luck"))
    monkeypatch.setattr("fatops.cli.doctor.describe_machine", lambda: described)
    assert main(["doctor", "--json"]) == 1
    assert [problem["name"] for problem in json.loads(capsys.readouterr().out)["problems"]] == [
        "fatops-cpu",
        "fatops-launch",
    ]


def test_an_extension_that_does_not_load():
    def beside(torch, error):
        return machine(RTX_3090, torch=torch, extensions=(Extension("ops", "/site/ops.so", load_error=error),))

    missing = "{}: cannot open shared object file: No such file or directory".format
    expect(beside(CPU_TORCH, missing("libc10_cuda.so")), ("pytorch-cpu-build",), ("extension-library", "cu128"))
    expect(beside(CU126, missing("libcudart.so.11.0")), ("extension-library", "libcudart.so.11.0", "Rebuild it"))
    expect(beside(None, None), ("extension-library", "needs PyTorch"))
    symbol = "undefined symbol: _ZNK2at6Tensor7optionsEv"
    expect(beside(CU126, f"/site/ops.so: {symbol}"), ("extension-symbol", symbol, "--no-build-isolation"))
    expect(beside(CU126, missing("libopenblas.so.0")), ("extension-load", "the package that has libopenblas.so.0"))
    expect(beside(CU126, "version `GLIBCXX_3.4.30' not found"), ("extension-load", "GLIBCXX_3.4.30", "libstdcxx-ng"))
    expect(beside(CU126, "something new"), ("extension-load", '"something new"', "If `import ops` works", "Rebuild it"))


@pytest.mark.parametrize(
    ("module", "offered", "mended"),
    [
        ("MultiScaleDeformableAttention", True, True),
        ("groundingdino._C.inner", True, True),
        ("mmcv._ext", True, False),
        ("mmcv.other", False, False),
    ],
)
def test_a_dropin_is_offered_where_one_covers_the_extension(module, offered, mended):
    extensions = (Extension(module, "/site/x.so", (Fatbins(("sm_70",)),)),)
    (problem,) = find_problems(machine(RTX_3090, extensions=extensions))
    assert ("\n    fatops enable\n" in problem.fix) == offered
    enabled = dataclasses.replace(RELEASE, dropins_enabled=True)
    assert (find_problems(machine(RTX_3090, extensions=extensions, fatops=enabled)) == []) == mended


@pytest.mark.parametrize(
    ("tools", "environment", "fault"),
    [
        (Toolchain(), {}, ("build-no-nvcc", "CUDA_HOME environment variable is not set", "cuda-12.6.0")),
        (Toolchain("/x", others=OTHER_TOOLKITS), {"CUDA_HOME": "/x"}, ("build-cuda-home", "export CUDA_HOME='/a b'")),
        (toolchain((11, 8)), {}, ("build-cuda-mismatch", "The detected CUDA version (11.8) mismatches", "cuda-12.6.0")),
        (toolchain((12, 1)), {}, ("build-cuda-mismatch", "mostly harmless")),
        (toolchain((12, 6), gcc=14), {}, ("build-gcc", "unsupported GNU version", "export CC=gcc-11 CXX=g++-11")),
        (toolchain((12, 6), links_cudart=False), {}, ("build-cudart", "cuda-toolkit")),
        (toolchain((12, 6), stale_locks=("/a b/lock",)), {}, ("build-stale-lock", "rm '/a b/lock'")),
    ],
)
def test_faults_of_the_compilers(tools, environment, fault):
    expect(machine(RTX_3090, toolchain=tools, environment=environment), fault)


@pytest.mark.parametrize(
    ("archs", "fault"),
    [
        *[(fine, None) for fine in ("", "native", "8.0", "7.5+PTX", "6.1 8.6", "Ampere")],
        *[(short, "build-arch-list") for short in ("7.5", "8.9+PTX", "6.1;9.0", "Hopper")],
        *[(wrong, "build-unknown-arch") for wrong in ("86", "8.0,8.6", "8.6;", "8.8")],
        ("8.6;12.0", "build-nvcc-arch"),
    ],
)
def test_torch_cuda_arch_list(archs, fault):
    faults = [(fault, 'export TORCH_CUDA_ARCH_LIST="8.6+PTX"')] if fault else []
    expect(machine(RTX_3090, environment={"TORCH_CUDA_ARCH_LIST": archs}), *faults)


def test_the_troubleshooting_page_covers_every_problem():
    page = Path(__file__).resolve().parents[2] / "docs" / "troubleshooting.md"
    if not page.exists():
        pytest.skip("the docs are not packed with the tests")
    source = "".join(path.read_text() for path in Path(judge.__file__).parent.glob("*.py"))
    names = set(re.findall(r'Problem\(\s*"([\w-]+)"', source))
    assert len(names) > 20
    assert names == set(re.findall(r"`\[([\w-]+)\]`", page.read_text(encoding="utf-8")))


def test_this_machine(device, capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    expected = fatops.selected_image(device=device)
    (selected,) = (each for each in report["selected"] if each["device"] == expected.device)
    assert [selected[key] for key in ("image", "kind", "reason")] == [expected.image, expected.kind, expected.reason]
    assert selected["confirmed"] == (device == "cuda")
    assert report["torch"]["version"] == pytest.importorskip("torch").__version__
    assert "8.6" in report["torch"]["known_archs"]
    assert all(problem["what"] and problem["fix"] for problem in report["problems"])
