"""Builds libfatops.so and the Python module with CMake. docs/install.md lists the environment variables."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
REPOSITORY = os.environ.get("FATOPS_REPOSITORY_URL", "")  # The release workflow sets it.


def project_version() -> str:
    return re.findall(r"project\(fatops VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[0]


def description() -> str:
    """The README. An index cannot follow its relative links, so a release points them into the repository."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    if not REPOSITORY:
        return readme

    def absolute(link: re.Match[str]) -> str:
        return f"]({REPOSITORY}/{'raw' if link[1].endswith('.png') else 'blob'}/v{project_version()}/{link[1]})"

    return re.sub(r"\]\((?!https?:|#)([^)]+)\)", absolute, readme)


def project_urls() -> dict[str, str]:
    pages = {
        "Source": "",
        "Documentation": "#documentation",
        "Changelog": "/blob/HEAD/CHANGELOG.md",
        "Issues": "/issues",
    }
    return {name: REPOSITORY + path for name, path in pages.items() if REPOSITORY}


def cmake(*arguments: object, stdout: int | None = None) -> str:
    """A failure ends without a traceback, which would push CMake's message off the user's screen."""
    if not shutil.which("cmake"):
        sys.exit("fatops: building needs CMake 3.24 or later, and none is on the path. Run: pip install cmake ninja")
    done = subprocess.run(["cmake", *map(str, arguments)], stdout=stdout, text=True, check=False)
    if done.returncode:
        sys.exit("fatops: CMake failed; its message is above")
    return done.stdout


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        kept = os.environ.get("FATOPS_BUILD_DIR")
        self.folder = Path(kept or self.build_temp).resolve()
        # An earlier cache names that build's architectures, and tools in an environment that pip has since deleted.
        options = ["-UFATOPS_CUDA_ARCHS", "-UCMAKE_MAKE_PROGRAM"] if kept else ["--fresh"]
        if shutil.which("ninja") and not (kept and (self.folder / "CMakeCache.txt").exists()):
            options.append("-GNinja")
        options += ["-DFATOPS_BUILD_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
        cmake("-S", ROOT, "-B", self.folder, *options, *shlex.split(os.environ.get("CMAKE_ARGS", "")))
        jobs = cmake("-P", ROOT / "cmake" / "Jobs.cmake", stdout=subprocess.PIPE).strip()
        cmake("--build", self.folder, "--target", "_native", "--parallel", jobs)
        site = Path(self.get_ext_fullpath(ext.name)).resolve().parent.parent
        self.install_into(site)
        shutil.copy(ROOT / "python" / "fatops-run.pth", site)

    def copy_extensions_to_source(self) -> None:
        """An editable install also needs what lies beside the module."""
        self.install_into(ROOT / "python")

    def install_into(self, prefix: Path) -> None:
        # Installing compares whole seconds, which cannot tell two builds' libraries apart.
        os.environ["CMAKE_INSTALL_ALWAYS"] = "1"
        cmake("--install", self.folder, "--component", "python", "--prefix", prefix, "--strip")


setup(
    version=project_version(),
    license="MIT",
    long_description=description(),
    long_description_content_type="text/markdown",
    project_urls=project_urls(),
    ext_modules=[Extension("fatops._native", [])],
    cmdclass={"build_ext": CMakeBuild},
)
