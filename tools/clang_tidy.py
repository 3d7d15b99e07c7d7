"""Runs clang-tidy over a CMake build's C++ and CUDA sources, in parallel, printing each finding once."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# *_cpu.cpp is compiled once for each instruction set. One pass sees nearly all of its code.
SKIPPED_DEFINITIONS = {"-DFATOPS_ISA=baseline", "-DFATOPS_ISA=avx512"}
SKIPPED_FLAGS = {"-Werror", "-mstringop-strategy=libcall"}
FINDING_START = re.compile(r"^(?=(?:\S+:\d+:\d+: )?(?:warning|error): )", re.MULTILINE)


def cuda_flags(nvcc_words: list[str]) -> list[str]:
    """clang parses kernels in its host pass too, but understands none of nvcc's own options."""
    toolkit = Path(os.environ["CUDACXX"]).parent.parent
    (target,) = (toolkit / "targets").iterdir()
    shared = [word for word in nvcc_words if word.startswith(("-D", "-I", "-std="))]
    options = ["-x", "cuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
    return [*options, f"--cuda-path={target}", "-isystem", str(target / "include"), *shared]


def read_flags(build: Path) -> dict[Path, list[str]]:
    """The flags with which clang should parse each source."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]), shlex.split(entry["command"])
        if source.suffix == ".cu":
            flags[source] = cuda_flags(words)
        elif source not in flags or SKIPPED_DEFINITIONS.isdisjoint(words):
            flags[source] = [word for word in words[1 : words.index("-o")] if word not in SKIPPED_FLAGS]
    # A build with CUDA leaves out the file that stands in for it.
    core = ROOT / "ops" / "core"
    flags.setdefault(core / "no_gpu.cpp", flags[core / "memory.cpp"])
    return flags


def with_includers(files: set[Path], sources: set[Path]) -> set[Path]:
    """A header is checked through the sources that include it, directly or not."""
    headers = [
        path
        for part in ("adapters", "include", "ops", "python", "tests", "bench", "examples")
        for path in (ROOT / part).rglob("*.*h")
    ]
    included = {path: re.findall(r'#include "(.+)"', path.read_text()) for path in {*headers, *sources}}
    found: set[Path] = set()
    while files:
        found |= files
        files = {
            path for path, names in included.items() if any(f.match(name) for f in files for name in names)
        } - found
    return found & sources


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured CMake folder")
    parser.add_argument("files", type=Path, nargs="+", help="sources and headers")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    flags = read_flags(arguments.build)
    sources = with_includers({path.resolve() for path in arguments.files}, set(flags))

    def check(source: Path) -> subprocess.CompletedProcess[str]:
        command = ["clang-tidy", "--quiet", str(source), "--", *flags[source]]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    seen: set[str] = set()
    failures = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for result in pool.map(check, sorted(sources)):
            failures += result.returncode != 0
            # A crash leaves its only trace on the standard error.
            report = result.stdout or (result.stderr if result.returncode else "")
            for finding in FINDING_START.split(report):
                headline = finding.partition("\n")[0]
                if headline not in seen:
                    seen.add(headline)
                    print(finding, end="", flush=True)
    print(f"clang-tidy: {failures} of {len(sources)} sources have findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
