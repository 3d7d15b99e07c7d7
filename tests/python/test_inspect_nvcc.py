"""The readers against cuobjdump, on what nvcc writes. The layout of a fatbin is undocumented."""

import collections
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import fatops
from fatops.binaries.contents import images_in
from fatops.binaries.fit import find_fit
from fatops.binaries.sources import read_source

if not (shutil.which("nvcc") and shutil.which("cuobjdump")):
    pytest.skip("no nvcc and cuobjdump", allow_module_level=True)


def output_of(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True, timeout=300).stdout


if "compute_103" not in output_of("nvcc", "--list-gpu-arch"):
    pytest.skip("family images and the choice of compression take CUDA 12.9", allow_module_level=True)

MIXED = "-gencode=arch=compute_80,code=[sm_86,compute_80] -gencode=arch=compute_90a,code=sm_90a"
FAMILY = "-gencode=arch=compute_100f,code=[sm_100f,compute_100f]"
COMPRESSED = "-Xfatbin=-compress-all --compress-mode"
RECIPES = {
    "mixed.o": f"-c -Xcompiler=-fPIC {MIXED} kernel.cu",
    "relocatable.o": "-dc -Xcompiler=-fPIC -arch=sm_80 kernel.cu",
    "static.a": "-lib mixed.o relocatable.o",
    "program": "mixed.o",
    "lz4.so": f"-shared {COMPRESSED}=speed mixed.o",
    "zstd.so": f"-shared {COMPRESSED}=size mixed.o",
    "linked.so": "-shared -arch=sm_80 relocatable.o",
    "lz4.fatbin": f"-fatbin {FAMILY} {COMPRESSED}=speed kernel.cu",
    "zstd.fatbin": f"-fatbin {FAMILY} {COMPRESSED}=size kernel.cu",
    "sm_86.cubin": "-cubin -arch=sm_86 kernel.cu",
    "sm_90a.cubin": "-cubin -arch=sm_90a kernel.cu",
    "sm_100f.cubin": "-cubin -arch=sm_100f kernel.cu",
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvcc")
    (folder / "kernel.cu").write_text("__global__ void scale(float* x) { *x *= 2; }\nint main() {}\n")

    def make(name):
        if not (folder / name).exists():
            words = RECIPES[name].split()
            output_of("nvcc", *(make(word) if word in RECIPES else word for word in words), "-o", name, cwd=folder)
        return str(folder / name)

    return make


def read(path):
    (binary,) = read_source(path)
    assert binary.error is None
    return binary


def assert_agrees_with_cuobjdump(path):
    """The plain dump, because --list-elf drops suffixes."""
    entries = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", output_of("cuobjdump", path))
    expected = collections.Counter(f"sm_{arch}" if kind == "elf" else f"compute_{arch}" for kind, arch in entries)
    binary = read(path)
    groups = binary.fatbins + binary.without_kernels
    assert collections.Counter(image for group in groups for image in group.images * group.count) == expected
    return binary


@pytest.mark.parametrize("name", ["mixed.o", "relocatable.o", "static.a", "lz4.fatbin", "zstd.fatbin"])
def test_agrees_with_cuobjdump(build, name):
    binary = assert_agrees_with_cuobjdump(build(name))
    assert binary.fatbins
    assert not binary.without_kernels


@pytest.mark.parametrize("name", ["program", "lz4.so", "zstd.so"])
def test_the_fatbin_that_linking_adds_does_not_count(build, name):
    binary = assert_agrees_with_cuobjdump(build(name))
    assert images_in(binary.fatbins) == ("sm_86", "sm_90a", "compute_80")
    assert binary.without_kernels
    assert find_fit(binary.fatbins, 90).selected == ("sm_90a",)


def test_device_linked_code_keeps_the_ptx_of_its_inputs(build):
    assert images_in(read(build("linked.so")).fatbins) == ("sm_80", "compute_80")


@pytest.mark.parametrize("image", ["sm_86", "sm_90a", "sm_100f"])
def test_a_cubin_is_its_one_image(build, image):
    assert images_in(read(build(f"{image}.cubin")).fatbins) == (image,)


def test_ptx_needs_the_driver_of_its_toolkit(build):
    release = tuple(map(int, re.search(r"release (\d+)\.(\d+)", output_of("nvcc", "--version")).groups()))
    assert read(build("mixed.o")).fatbins[0].ptx_release == release


def test_agrees_with_cuobjdump_on_this_library():
    present = fatops.selected_image(device="cuda").present
    if not present:
        pytest.skip("this build has no GPU image")
    library = next(Path(fatops.__file__).parent.rglob("libfatops.so.*"))
    assert images_in(assert_agrees_with_cuobjdump(str(library)).fatbins) == present
