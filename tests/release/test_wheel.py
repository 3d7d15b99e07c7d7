"""The wheels as packages."""

import re
import sys
import zipfile
from pathlib import Path

import pytest

WHEELS = sorted((Path(__file__).resolve().parents[2] / "dist").glob("fatops-*.whl"))
each_wheel = pytest.mark.parametrize("path", WHEELS, ids=lambda path: path.name.split("-")[2])

WITH_ONLY_NUMPY = """
import sys
sys.modules["torch"] = sys.modules["cupy"] = None
import numpy, fatops
print(fatops.__file__, fatops.bias_act(numpy.array([-1.0, 2.0]), act="relu", gain=3).tolist())
"""


def test_the_wheel_is_under_40_megabytes(wheel):
    assert wheel.stat().st_size < 40_000_000


@each_wheel
def test_auditwheel_agrees_with_the_tag_for_glibc_2_17(path, output_of):
    assert {"manylinux_2_17_x86_64", "manylinux2014_x86_64"} == set(path.stem.split("-")[-1].split("."))
    report = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", path).split())
    deserved = re.search(r'is consistent with the following platform tag: "manylinux_2_(\d+)_x86_64"', report)
    assert deserved, report
    assert int(deserved[1]) <= 17, report


@each_wheel
def test_every_wheel_has_the_same_core_and_runs_without_pytorch(path, library, root, output_of, tmp_path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "fatops" / library.name).read_bytes() == library.read_bytes()
    minor = int(path.name.split("-")[2][len("cp3") :])
    python = sys.executable if minor == sys.version_info.minor else root / f"build/environments/3.{minor}/bin/python"
    printed = output_of(python, "-c", WITH_ONLY_NUMPY, env={"PYTHONPATH": str(tmp_path)})
    assert printed == f"{tmp_path}/fatops/__init__.py [0.0, 6.0]\n"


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


def test_the_demo_runs_from_the_wheel(wheel_environment, output_of, tmp_path):
    output_of(sys.executable, "-m", "fatops", "demo", cwd=tmp_path, env=wheel_environment)
    assert len(list(tmp_path.glob("*.png"))) == 1
