"""Describing a machine, on stand-ins for its driver, toolkit, PyTorch and extensions."""

import json
import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from made_binaries import fatbin, library

from fatops.binaries.contents import Fatbins
from fatops.binaries.driver import Driver, Gpu, find_driver
from fatops.doctor.gather import has_nvidia_card, pytorch
from fatops.doctor.gather.extensions import find_extensions
from fatops.doctor.gather.toolchain import find_toolchain
from fatops.doctor.machine import Extension, Nvcc, Torch

DRIVER = """
#include <string.h>
int cuDriverGetVersion(int* version) { *version = 12040; return 0; }
int cuInit(int flags) { return STATUS; }
int cuGetErrorName(int status, const char** name) { if (status == 100) *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, device ? "New" : "Old"); return 0; }
int cuDeviceGetAttribute(int* value, int part, int device) { *value = part == 75 ? 3 + 9 * device : 1; return 0; }
int nvmlInit_v2(void) { return STATUS; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char* release, unsigned size) { strcpy(release, "550.54"); return 0; }
"""


@pytest.fixture
def write(tmp_path):
    def write_file(name, contents=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        path.chmod(0o755)
        return str(path)

    return write_file


@pytest.fixture
def compile_library(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("no C compiler")

    def run(name, source, *options):
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", name, *options]
        subprocess.run(command, input=source.encode(), cwd=tmp_path, check=True)
        return str(tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0, Driver("550.54", (12, 4), (Gpu(0, "Old", 31), Gpu(1, "New", 121)))),
        (100, Driver(None, (12, 4), error="CUDA_ERROR_NO_DEVICE")),
        (34, Driver(None, (12, 4), error="CUDA_ERROR_STUB_LIBRARY")),
    ],
)
def test_the_driver(compile_library, status, expected):
    path = compile_library("driver.so", DRIVER, f"-DSTATUS={status}")
    assert find_driver(path, path) == expected
    assert find_driver(path + ".missing") is None


@pytest.mark.parametrize(
    ("vendor", "kind", "found"),
    [("0x10de", "0x030200", True), ("0x10de", "0x040300", False), ("0x8086", "0x03", False)],
)
def test_a_card_is_seen_without_a_driver(write, tmp_path, vendor, kind, found):
    write("0000:01:00.0/vendor", vendor)
    write("0000:01:00.0/class", kind)
    assert has_nvidia_card(tmp_path) == found


@pytest.fixture
def toolkit(write, tmp_path, monkeypatch):
    write(
        "cuda/bin/nvcc",
        '#!/bin/sh\n[ "$1" = --version ] && echo "release 11.7, V11.7.99" || echo compute_80 compute_35',
    )
    write("cuda/include/crt/host_config.h", "#error -- unsupported GNU version! gcc versions later than 11 are not")
    monkeypatch.setenv(
        "CC", write("cc", '#!/bin/sh\n[ "$1" = -dM ] && echo "#define __GNUC__ 13" || echo libcudart.so')
    )
    monkeypatch.setenv("PATH", str(tmp_path / "cuda/bin"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    for name in ("CUDA_HOME", "CUDA_PATH", "LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    return str(tmp_path / "cuda")


def test_the_compilers(toolkit, monkeypatch):
    found = find_toolchain()
    assert (found.home, found.nvcc, found.gcc) == (toolkit, Nvcc(f"{toolkit}/bin/nvcc", (11, 7), (35, 80), 11), 13)
    monkeypatch.setenv("CUDA_HOME", f"{toolkit}/bin")
    found = find_toolchain()
    assert (found.home, found.nvcc, found.others[0].home) == (f"{toolkit}/bin", None, toolkit)


def test_an_empty_lib64_hides_the_runtime_in_lib(toolkit, write, monkeypatch):
    runtime = write("cuda/lib/libcudart.so")
    assert find_toolchain().links_cudart
    os.mkdir(f"{toolkit}/lib64")
    found = find_toolchain()
    assert (found.links_cudart, found.cudart_elsewhere) == (False, runtime)
    monkeypatch.setenv("LIBRARY_PATH", f"{toolkit}/lib")
    assert find_toolchain().links_cudart


@pytest.mark.usefixtures("toolkit")
def test_a_lock_is_stale_unless_a_build_holds_it(write):
    from torch.utils.file_baton import FileBaton

    stale = write("cache/py310_cu117/bias_act_plugin/hash/lock")
    baton = FileBaton(os.path.join(os.environ["TORCH_EXTENSIONS_DIR"], "lock"))
    assert baton.try_acquire()
    assert find_toolchain().stale_locks == (stale,)
    baton.release()


def test_which_libraries_are_extensions(write, tmp_path):
    suffix, gpu_code = EXTENSION_SUFFIXES[0], library(fatbin("sm_86"))
    on_torch = library(needs=["libc10.so"])
    write("site/package/__init__.py")
    expected = [
        Extension("namespace._C", write(f"site/namespace/_C{suffix}", gpu_code), (Fatbins(("sm_86",)),), False),
        Extension("package.lib.ops", write("site/package/lib/ops.so", on_torch)),
        Extension("twice", write("site/inner/twice.so", on_torch)),
        Extension("in_egg", write(f"old.egg/in_egg{suffix}", on_torch)),
        Extension("edited", write(f"my project/edited{suffix}", on_torch)),
    ]
    origin = {"url": (tmp_path / "my project").as_uri(), "dir_info": {"editable": True}}
    write("site/edited-1.dist-info/direct_url.json", json.dumps(origin))
    write("site/other-1.dist-info/direct_url.json", "[")
    for name, contents in {
        "old.egg/package/__init__.py": "",
        "old.egg/package/lib/ops.so": on_torch,
        "site/for_another_python.cpython-27m.so": on_torch,
        "site/data/set/deep.so": on_torch,
        "site/torch/_C.so": on_torch,
        "site/package/libone_of_many.so": gpu_code,
        f"site/plain{suffix}": library(),
        f"site/damaged{suffix}": on_torch[:-1],
    }.items():
        write(name, contents)
    found = find_extensions([str(tmp_path / name) for name in ("site", "site/inner", "old.egg", "missing")])
    assert found == sorted(expected, key=lambda extension: extension.module)


@pytest.fixture
def beside_pytorch(write, tmp_path, monkeypatch):
    def run(source, extensions=()):
        if source is not None:
            write("torch/__init__.py", source)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(tmp_path)])
            return pytorch.try_pytorch(list(extensions))

    return run


FAKE_TORCH = """
print("chatter")
__version__ = "1.13.1+cu117"
class version: cuda = "11.7"
class _C: _cuda_getArchFlags = lambda: "sm_37 sm_86 compute_86"
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (None, None),
        (FAKE_TORCH, Torch("1.13.1+cu117", (11, 7), ("sm_37", "sm_86", "compute_86"))),
        ("raise OSError('libcudnn.so.9 is gone')", Torch(error="OSError: libcudnn.so.9 is gone")),
        ("import os; os.kill(os.getpid(), 9)", Torch(error="Python died of signal 9")),
        ("raise SystemExit(3)", Torch(error="Python exited with status 3")),
    ],
)
def test_a_pytorch_that_is_absent_or_broken(beside_pytorch, source, expected):
    assert beside_pytorch(source)[0] == expected


def test_a_broken_pytorch_still_gives_its_version(beside_pytorch, write):
    write("torch/version.py", "__all__ = ['__version__']\n__version__ = '2.16.0+cu132'\n")
    assert beside_pytorch("raise OSError('no')")[0] == Torch("2.16.0+cu132", error="OSError: no")


def test_a_library_beside_an_extension_is_loaded_first(beside_pytorch, compile_library):
    paths = [
        compile_library("libown.so", "", "-Wl,-soname,libown.so"),
        compile_library("ops.so", "", "-Wl,--no-as-needed", "-L.", "-lown"),
    ]
    _, extensions = beside_pytorch(FAKE_TORCH, (Extension("ops", path) for path in paths))
    assert [extension.load_error for extension in extensions] == [None, None]


def test_a_pytorch_that_hangs(beside_pytorch, monkeypatch):
    monkeypatch.setattr(pytorch, "TIMEOUT_SECONDS", 1)
    assert beside_pytorch("import time; time.sleep(60)")[0] == Torch(error="it had not finished after 1 seconds")


def test_extensions_are_loaded_one_by_one(beside_pytorch, compile_library):
    gone = compile_library("libc10_gone.so", "")
    paths = [
        compile_library("dies.so", "#include <signal.h>\n__attribute__((constructor)) void f(void) { raise(9); }"),
        compile_library("library.so", "", "-Wl,--no-as-needed", "-L.", "-lc10_gone"),
        compile_library("symbol.so", "void _ZN3c104goneEv(void); void f(void) { _ZN3c104goneEv(); }"),
        compile_library("fine.so", ""),
    ]
    os.remove(gone)
    _, extensions = beside_pytorch(FAKE_TORCH, (Extension("ops", path) for path in paths))
    assert [extension.load_error for extension in extensions] == [
        f"{paths[0]}: loading it killed Python with signal 9",
        "libc10_gone.so: cannot open shared object file: No such file or directory",
        f"{paths[2]}: undefined symbol: _ZN3c104goneEv",
        None,
    ]
