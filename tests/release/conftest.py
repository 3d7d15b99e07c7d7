"""Checks on what `./dev wheel` leaves in dist/ and build/all. Run them with `./dev run pytest tests/release`."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from targets import IS_CROSS, TARGET

# The others build and run programs for this machine.
FOR_ANY_TARGET = ("test_fatbins.py", "test_launch_limits.py", "test_linking.py", "test_wheel.py")


def pytest_ignore_collect(collection_path):
    return (IS_CROSS and collection_path.suffix == ".py" and collection_path.name not in FOR_ANY_TARGET) or None


def pytest_addoption(parser):
    parser.addoption(
        "--install-with",
        action="append",
        default=[],
        metavar="NVCC",
        help="also install the sdist and the git URL with this nvcc, or with 'none'; takes minutes; may be repeated",
    )


def pytest_generate_tests(metafunc):
    if "nvcc" in metafunc.fixturenames:
        not_asked = pytest.param(None, marks=pytest.mark.skip(reason="needs --install-with"))
        metafunc.parametrize("nvcc", metafunc.config.getoption("install_with") or [not_asked])


@pytest.fixture(scope="session")
def root():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def output_of():
    def run(*command, **options):
        done = subprocess.run(list(map(str, command)), check=False, stdout=subprocess.PIPE, text=True, **options)
        assert done.returncode == 0, done.stdout
        return done.stdout

    return run


@pytest.fixture
def put_program(tmp_path):
    """Writes a shell script that stands in for a program, below `tmp_path`."""

    def put(name, script):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return put


@pytest.fixture
def cmake_result(root, tmp_path):
    """Runs `code` after the module cmake/`module`.cmake, on a machine whose files are those below `tmp_path`.

    Returns the variable `result`, or None after an error, and all that CMake printed, on one line.
    """
    (tmp_path / "bin").mkdir(exist_ok=True)
    (tmp_path / "bin" / "env").symlink_to(shutil.which("env"))

    def run(module, code, **environment):
        script, result = tmp_path / "script.cmake", tmp_path / "result"
        script.write_text(
            "cmake_minimum_required(VERSION 3.24)\n"
            f'set(FATOPS_SYSTEM_ROOT "{tmp_path}")\n'
            f'include("{root}/cmake/{module}.cmake")\n{code}\n'
            f'file(WRITE "{result}" "${{result}}")\n'
        )
        command = [shutil.which("cmake"), "-P", script]
        environment = {"PATH": str(tmp_path / "bin"), **environment}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return None if done.returncode else result.read_text(), " ".join((done.stdout + done.stderr).split())

    return run


@pytest.fixture(scope="session")
def build_folder(root):
    """The CMake folder that the wheel came from."""
    name = re.sub(r"[^A-Za-z0-9.+-]", "_", os.environ.get("FATOPS_CUDA_ARCHS") or "all")
    return root / "build" / (f"{TARGET.machine}-{name}" if IS_CROSS else name)


@pytest.fixture(scope="session")
def python_for(root):
    """The interpreter that a wheel was built for."""

    def find(wheel):
        version = "3." + wheel.name.split("-")[3][len("cp3") :].rstrip("m")
        if IS_CROSS:
            return root / "build" / "environments" / f"{TARGET.machine}-{version}" / "bin" / "emulated-python"
        is_this = version == f"3.{sys.version_info.minor}"
        return sys.executable if is_this else root / "build" / "environments" / version / "bin" / "python"

    return find


@pytest.fixture(scope="session")
def wheel(root):
    """The one for this Python."""
    wheels = list((root / "dist").glob(f"fatops-*-cp3{sys.version_info.minor}-*_{TARGET.machine}.whl"))
    assert len(wheels) == 1, "dist/ must hold one wheel for this Python: run ./dev wheel"
    return wheels[0]


@pytest.fixture(scope="session")
def site(wheel, tmp_path_factory):
    """A folder with the wheel's contents."""
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="session")
def wheel_environment(site):
    """Environment variables under which `import fatops` finds the wheel."""
    return {**os.environ, "PYTHONPATH": str(site)}


@pytest.fixture(scope="session")
def wheel_folder(wheel_environment, output_of):
    return lambda flag: output_of(sys.executable, "-m", "fatops", flag, env=wheel_environment).strip()


@pytest.fixture(scope="session")
def build_example(root, output_of, tmp_path_factory):
    def build(name, *options):
        folder, flags = tmp_path_factory.mktemp(name), "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
        output_of("cmake", "-S", root / "examples" / name, "-B", folder, "-G", "Ninja", flags, *options)
        output_of("cmake", "--build", folder)
        return folder

    return build


@pytest.fixture(scope="session")
def library(site):
    (path,) = (site / "fatops").glob("libfatops.so.*")
    return path


@pytest.fixture(scope="session")
def module(site):
    (path,) = (site / "fatops").glob("_native.*.so")
    return path
