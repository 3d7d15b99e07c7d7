"""C and C++ programs against the wheel and against `cmake --install`: examples/cpp, and the programs in the docs."""

import os
import re
import shlex

import numpy as np
import pytest
import torch

import fatops
from fatops import sparse

SONAME = f"libfatops.so.{fatops.__version__.rpartition('.')[0]}"
FAMILIES = ["deform_attn", "bias_act", "upfirdn2d", "filtered_lrelu", "sparse_conv"]


@pytest.fixture(scope="module")
def installed(build_folder, output_of, tmp_path_factory):
    """A prefix that has moved since the install."""
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", build_folder, "--prefix", folder / "before")
    return (folder / "before").rename(folder / "after")


def test_an_install_has_the_adapters_beside_the_library(installed):
    (library,) = installed.glob(f"lib*/{SONAME}")
    adapters = {path.name for path in library.parent.glob("libfatops_*")}
    assert adapters == {"libfatops_onnxruntime.so", "libfatops_torch.so"}


def families_found_right(printed):
    return re.findall(r"^(\w+) +ok +error \S+ +image \w+$", printed, re.MULTILINE)


@pytest.fixture(scope="module", params=[("wheel", "g++"), ("install", "clang++")], ids="-".join)
def built(request, build_example, installed, wheel_folder):
    """The package that examples/cpp was built against, and its build folder."""
    package, compiler = request.param
    where = f"-Dfatops_DIR={wheel_folder('--cmake-dir')}" if package == "wheel" else f"-Dfatops_ROOT={installed}"
    pinned = os.environ["CXX"] if compiler == "g++" else compiler
    return package, build_example("cpp", where, f"-DCMAKE_CXX_COMPILER={pinned}")


def test_infer_builds_without_cuda_and_checks_its_results(built, installed, site, output_of):
    package, folder = built
    printed = output_of(folder / "infer")
    assert families_found_right(printed) == FAMILIES
    assert "images present: " in printed
    assert f"{SONAME} => {site if package == 'wheel' else installed}/" in output_of("ldd", folder / "infer")
    headers = output_of("ninja", "-C", folder, "-t", "deps")
    assert "/fatops/view.h" in headers
    assert not re.search(r"/(cuda[^/]*|driver_types)\.h$", headers, re.MULTILINE)


def test_segment_labels_a_batch_of_scans_as_the_model_does(built, output_of, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(sparse.Convolution(2, 8), sparse.BatchNorm(8), sparse.Convolution(8, 3, 2, 2)).eval()
    scans = [torch.rand(points, 5) * 4 - 2 for points in (300, 0, 200)]
    paths = [tmp_path / f"{number}.xyz" for number in range(3)]
    for path, scan in zip(paths, scans):
        np.savetxt(path, scan)
    features = torch.cat(scans)[:, 3:]
    coordinates = sparse.batch_coordinates([(scan[:, :3] / 0.25).floor().int() for scan in scans])
    sparse.record(model, features[:50], coordinates[:50]).save(tmp_path / "network")

    printed = output_of(built[1] / "segment", "--threads", 8, tmp_path / "network", 0.25, *paths)
    cells, labels, scores = torch.tensor(np.loadtxt(printed.splitlines())).split([4, 1, 3], 1)
    expected = model(sparse.SparseTensor(features, coordinates))
    assert torch.equal(cells.int(), expected.coordinates)
    torch.testing.assert_close(scores.float(), expected.features)
    assert torch.equal(labels.long(), scores.argmax(1, keepdim=True))
    assert output_of(built[1] / "segment", tmp_path / "network", 0.25, paths[1]) == ""


def test_infer_builds_as_a_cuda_program(build_example, wheel_folder, output_of):
    options = ["-DINFER_CUDA=ON", f"-DCMAKE_CUDA_HOST_COMPILER={os.environ['CXX']}", "-DCMAKE_CUDA_ARCHITECTURES=75"]
    folder = build_example("cpp", f"-Dfatops_DIR={wheel_folder('--cmake-dir')}", *options)
    assert "sm_75" in output_of("cuobjdump", folder / "infer")
    if not fatops.cuda_device_count():
        pytest.skip("built, but there is no GPU to run it on")
    on_a_stream, _, as_a_graph = output_of(folder / "infer").partition("As a captured graph")
    assert families_found_right(on_a_stream) == families_found_right(as_a_graph) == FAMILIES


@pytest.fixture(params=["wheel", "install"])
def pkg_config(request, installed, wheel_folder, output_of):
    folder = wheel_folder("--pkgconfig-dir") if request.param == "wheel" else next(installed.glob("lib*/pkgconfig"))
    environment = {**os.environ, "PKG_CONFIG_PATH": folder}
    return lambda *options: shlex.split(output_of("pkg-config", *options, "fatops", env=environment))


@pytest.fixture
def run_from_docs(pkg_config, root, output_of, tmp_path):
    """Builds and runs each whole program on the page of `language`, and returns what they print."""

    def run(language, *compiler):
        source, program = tmp_path / f"example.{language}", tmp_path / "example"
        flags = [*pkg_config("--cflags", "--libs"), f"-Wl,-rpath,{pkg_config('--variable=libdir')[0]}"]
        printed = []
        for code in re.findall(
            rf"```{language}\n(#include.*?)```", (root / "docs" / f"{language}.md").read_text(), re.DOTALL
        ):
            source.write_text(code)
            output_of(*compiler, source, *flags, "-o", program)
            printed.append(output_of(program))
        return printed

    return run


def test_pkg_config_builds_the_cpp_example_of_the_docs(run_from_docs, pkg_config):
    # The old ABI of libstdc++ shows that the caller's does not matter.
    assert run_from_docs("cpp", os.environ["CXX"], "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0") == ["0 0 2 4 "]
    assert pkg_config("--modversion") == [fatops.__version__]


def test_pkg_config_builds_the_c_examples_of_the_docs(run_from_docs):
    result, listing = run_from_docs(
        "c", os.environ["CC"], "-std=c99", "-pedantic-errors", "-Wall", "-Wextra", "-Werror"
    )
    assert result == "0 0 2 4 "
    assert "bias_act: x b? dim= act= alpha= gain= clamp= -> y" in listing.splitlines()


def test_a_cmake_project_in_c_alone_links_the_library(wheel_folder, output_of, tmp_path):
    (tmp_path / "main.c").write_text('#include "fatops/c.h"\nint main(void) { return !fatops_operator_at(0); }\n')
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(main C)\nfind_package(fatops REQUIRED)\n"
        "add_executable(main main.c)\ntarget_link_libraries(main PRIVATE fatops::fatops)\n"
    )
    output_of("cmake", "-S", tmp_path, "-B", tmp_path, "-G", "Ninja", f"-Dfatops_DIR={wheel_folder('--cmake-dir')}")
    output_of("cmake", "--build", tmp_path)
    assert output_of(tmp_path / "main") == ""
