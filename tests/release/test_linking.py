"""What the wheel's binaries export and need, which decides where they load and what they can clash with."""

import re

import pytest
from targets import TARGET

GLIBC_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread)\.so\.\d|ld-linux-[\w-]+\.so\.\d")


@pytest.fixture(scope="module")
def dynamic_entries(output_of):
    return lambda binary, tag: re.findall(rf"\((?:{tag})\).*\[(.*)\]", output_of("readelf", "--dynamic", binary))


@pytest.fixture(scope="module")
def exports(output_of):
    options = ["--dynamic", "--defined-only", "--demangle", "--format=just-symbols"]
    return lambda binary: sorted(line.partition("(")[0] for line in output_of("nm", *options, binary).splitlines())


@pytest.fixture(scope="module")
def for_onnxruntime(library):
    return library.with_name("libfatops_onnxruntime.so")


@pytest.fixture(scope="module")
def for_libtorch(library):
    return library.with_name("libfatops_torch.so")


def test_the_library_exports_what_its_headers_declare_and_nothing_else(library, exports, root):
    headers = "".join(path.read_text() for path in (root / "include" / "fatops").glob("*.h"))
    declared = re.findall(r"^FATOPS_API [^(]*?(\w+)\(", headers, re.MULTILINE)
    assert "ms_deformable_im2col" in declared
    declared_in_c = re.findall(r"^FATOPS_C_API [^(]*?(\w+)\(", headers, re.MULTILINE)
    assert "fatops_run" in declared_in_c
    assert exports(library) == sorted([*(f"fatops::{name}" for name in declared), *declared_in_c])


def test_no_standard_library_type_crosses_the_boundary(library, output_of):
    assert "std::" not in output_of("nm", "--dynamic", "--demangle", library)


def test_the_module_and_the_adapters_export_only_their_entry_points(module, for_onnxruntime, for_libtorch, exports):
    assert exports(module) == ["PyInit__native"]
    assert exports(for_onnxruntime) == ["RegisterCustomOps"]
    assert exports(for_libtorch) == []


def test_nothing_but_glibc_is_needed(library, module, for_onnxruntime, for_libtorch, dynamic_entries):
    def beyond_glibc(binary):
        return [name for name in dynamic_entries(binary, "NEEDED") if not GLIBC_LIBRARY.fullmatch(name)]

    assert beyond_glibc(library) == []
    assert beyond_glibc(module) == beyond_glibc(for_onnxruntime) == [library.name]
    assert beyond_glibc(for_libtorch) == [library.name, "libtorch_cpu.so"]


def test_the_soname_has_the_minor_version_and_the_library_is_there_once(library, wheel, dynamic_entries):
    major, minor, _ = wheel.name.split("-")[1].split(".")
    assert dynamic_entries(library, "SONAME") == [library.name] == [f"libfatops.so.{major}.{minor}"]
    assert library.with_name("libfatops.so").read_text() == f"INPUT({library.name})\n"


@pytest.mark.parametrize("binary", ["library", "module", "for_onnxruntime", "for_libtorch"])
def test_the_glibc_of_the_wheels_tag_is_enough(binary, request, output_of):
    needs = output_of("readelf", "--version-info", request.getfixturevalue(binary)).partition("Version needs")[2]
    versions = re.findall(r"Name: (\S+)", needs)
    assert versions
    for version in versions:
        number = re.fullmatch(r"GLIBC_2\.(\d+)(\.\d+)?", version)
        assert number, version
        assert int(number[1]) <= TARGET.glibc, version


def test_no_search_path_leaves_the_package(library, module, for_onnxruntime, for_libtorch, dynamic_entries):
    assert dynamic_entries(library, "RPATH|RUNPATH") == []
    for binary in (module, for_onnxruntime, for_libtorch):
        assert dynamic_entries(binary, "RPATH|RUNPATH") == ["$ORIGIN"]
