"""The wheels as packages."""

import re
import sys
import zipfile
from email import message_from_string
from pathlib import Path

import pytest
from targets import IS_CROSS, TARGET

WHEELS = sorted((Path(__file__).resolve().parents[2] / "dist").glob(f"fatops-*_{TARGET.machine}.whl"))
each_wheel = pytest.mark.parametrize("path", WHEELS, ids=lambda path: path.name.split("-")[3])

# The package's caches rely on the GIL, so importing it must turn it on in a free-threaded Python.
WITH_ONLY_NUMPY = """
import sys
sys.modules["torch"] = sys.modules["cupy"] = None
import numpy, fatops
result = fatops.bias_act(numpy.array([-1.0, 2.0]), act="relu", gain=3)
print(fatops.__file__, result.tolist(), getattr(sys, "_is_gil_enabled", lambda: True)())
"""


def test_the_wheel_is_under_45_megabytes(wheel):
    assert wheel.stat().st_size < 45_000_000


@each_wheel
def test_auditwheel_agrees_with_the_tag(path, output_of, tmp_path):
    """The libtorch library needs the user's libtorch, which no tag allows for. test_linking.py checks that one."""
    assert set(path.stem.split("-")[-1].split(".")) == TARGET.tags
    output_of(sys.executable, "-m", "wheel", "unpack", path, "--dest", tmp_path)
    (folder,) = tmp_path.iterdir()
    (folder / "fatops" / "libfatops_torch.so").unlink()
    output_of(sys.executable, "-m", "wheel", "pack", folder, "--dest-dir", tmp_path)
    report = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", *tmp_path.glob("*.whl")).split())
    deserved = re.search(
        rf'is consistent with the following platform tag: "manylinux_2_(\d+)_{TARGET.machine}"', report
    )
    assert deserved, report
    assert int(deserved[1]) <= TARGET.glibc, report


@each_wheel
def test_every_wheel_has_the_same_core_and_runs_without_pytorch(path, library, python_for, output_of, tmp_path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "fatops" / library.name).read_bytes() == library.read_bytes()
    printed = output_of(python_for(path), "-c", WITH_ONLY_NUMPY, env={"PYTHONPATH": str(tmp_path)})
    assert printed == f"{tmp_path}/fatops/__init__.py [0.0, 6.0] True\n"


def test_the_metadata_describes_the_package(site):
    (metadata,) = (message_from_string(path.read_text()) for path in site.glob("*.dist-info/METADATA"))
    assert metadata["License"] == "MIT"
    assert metadata["Description-Content-Type"] == "text/markdown"
    assert {"demo", "onnx"} < set(metadata.get_all("Provides-Extra"))
    assert len(list(site.glob("*.dist-info/**/LICENSE"))) == 1


def test_the_wheel_installs_no_foreign_top_level_name(site):
    assert {path.name for path in site.iterdir() if not path.name.endswith(".dist-info")} == {
        "fatops",
        "fatops-run.pth",
    }


def test_the_wheel_holds_every_file_of_the_package(site, root):
    def files(folder):
        paths = [path for path in folder.rglob("*") if path.is_file() and not {".so", ".pyc"} & set(path.suffixes)]
        names = {path.relative_to(folder) for path in paths}
        return {name for name in names if name.parts[0] not in ("cmake", "include", "pkgconfig")}

    assert files(site / "fatops") == files(root / "python" / "fatops")
    assert files(site / "fatops" / "include") == files(root / "include")


@pytest.mark.skipif(IS_CROSS, reason="the emulated Python has only NumPy")
def test_the_demo_runs_from_the_wheel(wheel_environment, output_of, tmp_path):
    output_of(sys.executable, "-m", "fatops", "demo", cwd=tmp_path, env=wheel_environment)
    assert len(list(tmp_path.glob("*.png"))) == 1
