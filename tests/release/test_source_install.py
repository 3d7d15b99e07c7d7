"""Installing from source, outside the checkout. The trials that compile need `--install-with`."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def sdist(root, output_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    output_of(root / "dev", "sdist", folder)
    (path,) = folder.glob("*.tar.gz")
    return path


def test_the_sdist_holds_every_source_and_nothing_built(sdist, root, output_of):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    parts = ("CMakeLists.txt", "LICENSE", "adapters", "cmake", "include", "ops", "python")
    sources = set(output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", *parts, cwd=root).split())
    assert {name for name in names if name.startswith(parts) and ".egg-info/" not in name} == sources


def test_pip_shows_the_remedy_on_a_machine_with_a_gpu_and_no_usable_nvcc(sdist, put_program, tmp_path):
    put_program("bin/nvidia-smi", "echo 'GPU 0: NVIDIA GeForce GTX 1080 (UUID: GPU-0)'")
    nvcc = put_program("bin/nvcc", "echo 'Cuda compilation tools, release 10.1, V10.1.243'")
    environment = {"PATH": f"{nvcc.parent}:{os.environ['PATH']}", "CUDACXX": str(nvcc), "CXX": os.environ["CXX"]}
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", tmp_path / "site"]
    command = [sys.executable, "-m", "pip", "install", *options, sdist]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    printed = " ".join((done.stdout + done.stderr).split())
    assert done.returncode != 0
    assert "This machine has a GPU (NVIDIA GeForce GTX 1080)" in printed
    assert "Set FATOPS_CUDA_ARCHS=none for a CPU-only build" in printed
    assert "Traceback" not in printed


def users_environment(nvcc, temporary):
    """The system's compiler, and nothing of ./dev's but ccache, through which the two sources share their objects."""
    ours = ("PYTHON", "CC", "CXX", "CUDA", "CMAKE_PREFIX_PATH")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    path = [folder for folder in os.environ["PATH"].split(":") if Path(folder) != Path(sys.executable).parent]
    environment.update(PATH=":".join(path), TMPDIR=str(temporary), CCACHE_BASEDIR=str(temporary), CCACHE_NOHASHDIR="1")
    if shutil.which("ccache"):
        environment["CMAKE_ARGS"] = f"-DFATOPS_CCACHE={shutil.which('ccache')}"
    if nvcc == "none":
        return {**environment, "FATOPS_CUDA_ARCHS": "none"}
    assert shutil.which(nvcc), f"--install-with must be an nvcc or 'none', got {nvcc}"
    return {**environment, "FATOPS_CUDA_ARCHS": "80-real", "CUDACXX": os.path.abspath(shutil.which(nvcc))}


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_a_source_installs_and_runs_the_demo(source, nvcc, sdist, root, output_of, tmp_path):
    options = {"cwd": tmp_path, "env": users_environment(nvcc, tmp_path)}
    commit = output_of("git", "rev-parse", "HEAD", cwd=root).strip()
    url = sdist.as_uri() if source == "sdist" else f"git+{root.as_uri()}@{commit}"
    output_of(sys.executable, "-m", "venv", "venv", **options)
    programs = tmp_path / "venv" / "bin"
    output_of(programs / "pip", "install", "--no-cache-dir", "--no-compile", f"fatops[demo] @ {url}", **options)

    output_of(programs / "fatops", "demo", **options)
    assert len(list(tmp_path.glob("*.png"))) == 1
    code = "import fatops; print(*fatops.selected_image(device='cuda').present)"
    assert output_of(programs / "python", "-c", code, **options).split() == ([] if nvcc == "none" else ["sm_80"])
