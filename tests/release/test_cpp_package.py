"""C++ programs against the wheel and against `cmake --install`: the examples, and the first one of docs/cpp.md."""

import os
import re
import shlex
import sys

import pytest
import torch

import fatops

SONAME = f"libfatops.so.{fatops.__version__.rpartition('.')[0]}"
FAMILIES = ["deform_attn", "bias_act", "upfirdn2d", "filtered_lrelu", "sparse_conv"]


@pytest.fixture(scope="module")
def installed(build_folder, output_of, tmp_path_factory):
    """A prefix that has moved since the install."""
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", build_folder, "--prefix", folder / "before")
    return (folder / "before").rename(folder / "after")


@pytest.fixture(scope="module")
def wheel_folder(wheel_environment, output_of):
    return lambda flag: output_of(sys.executable, "-m", "fatops", flag, env=wheel_environment).strip()


@pytest.fixture
def build_example(root, output_of, tmp_path):
    def build(name, *options):
        flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
        output_of("cmake", "-S", root / "examples" / name, "-B", tmp_path, "-G", "Ninja", flags, *options)
        output_of("cmake", "--build", tmp_path)
        return tmp_path

    return build


def families_found_right(printed):
    return re.findall(r"^(\w+) +ok +error \S+ +image \w+$", printed, re.MULTILINE)


@pytest.mark.parametrize(("package", "compiler"), [("wheel", "g++"), ("install", "clang++")])
def test_infer_builds_without_cuda_and_checks_its_results(
    package, compiler, build_example, installed, wheel_folder, site, output_of
):
    where = f"-Dfatops_DIR={wheel_folder('--cmake-dir')}" if package == "wheel" else f"-Dfatops_ROOT={installed}"
    pinned = os.environ["CXX"] if compiler == "g++" else compiler
    folder = build_example("cpp", where, f"-DCMAKE_CXX_COMPILER={pinned}")
    printed = output_of(folder / "infer")
    assert families_found_right(printed) == FAMILIES
    assert "images present: " in printed
    assert f"{SONAME} => {site if package == 'wheel' else installed}/" in output_of("ldd", folder / "infer")
    headers = output_of("ninja", "-C", folder, "-t", "deps")
    assert "/fatops/view.h" in headers
    assert not re.search(r"/(cuda[^/]*|driver_types)\.h$", headers, re.MULTILINE)


def test_infer_builds_as_a_cuda_program(build_example, wheel_folder, output_of):
    options = ["-DINFER_CUDA=ON", f"-DCMAKE_CUDA_HOST_COMPILER={os.environ['CXX']}", "-DCMAKE_CUDA_ARCHITECTURES=75"]
    folder = build_example("cpp", f"-Dfatops_DIR={wheel_folder('--cmake-dir')}", *options)
    assert "sm_75" in output_of("cuobjdump", folder / "infer")
    if not fatops.cuda_device_count():
        pytest.skip("built, but there is no GPU to run it on")
    on_a_stream, _, as_a_graph = output_of(folder / "infer").partition("As a captured graph")
    assert families_found_right(on_a_stream) == families_found_right(as_a_graph) == FAMILIES


@pytest.mark.parametrize("package", ["wheel", "install"])
def test_pkg_config_builds_the_example_of_the_docs(package, installed, wheel_folder, root, output_of, tmp_path):
    folder = wheel_folder("--pkgconfig-dir") if package == "wheel" else next(installed.glob("lib*/pkgconfig"))

    def ask(*options):
        return shlex.split(output_of("pkg-config", *options, "fatops", env={**os.environ, "PKG_CONFIG_PATH": folder}))

    source, program = tmp_path / "example.cpp", tmp_path / "example"
    source.write_text(re.search(r"```cpp\n(.*?)```", (root / "docs" / "cpp.md").read_text(), re.DOTALL)[1])
    flags = [*ask("--cflags", "--libs"), f"-Wl,-rpath,{ask('--variable=libdir')[0]}"]
    # The old ABI of libstdc++ shows that the caller's does not matter.
    output_of(os.environ["CXX"], "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", source, *flags, "-o", program)
    assert output_of(program) == "0 0 2 4 "
    assert ask("--modversion") == [fatops.__version__]


def test_models_exported_from_python_give_the_same_results_under_libtorch(
    build_example, wheel_folder, wheel_environment, root, output_of
):
    options = [f"-DTorch_ROOT={torch.utils.cmake_prefix_path}"]
    folder = build_example("libtorch", f"-Dfatops_DIR={wheel_folder('--cmake-dir')}", *options)
    output_of(sys.executable, root / "examples" / "libtorch" / "export.py", folder, env=wheel_environment)
    models = ["attention.pt2", "style.pt2", "sparse.pt2"]
    printed = output_of(folder / "run_models", *models, cwd=folder)
    assert re.findall(r"^ok +error \S+ +(\S+)$", printed, re.MULTILINE) == models
    assert "libpython" not in output_of("ldd", folder / "run_models")
