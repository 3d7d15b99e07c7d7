"""The release library's GPU images, as cuobjdump reads them."""

import json
import re
import struct

import pytest
from elftools.elf.elffile import ELFFile
from targets import TARGET

FATBIN_MAGIC = 0xBA55ED50


@pytest.fixture(scope="module")
def fatbins(library, tmp_path_factory):
    """One file for each fatbin, since cuobjdump does not say where one ends and the next begins."""
    folder = tmp_path_factory.mktemp("fatbins")
    with library.open("rb") as file:
        rest, paths = ELFFile(file).get_section_by_name(".nv_fatbin").data(), []
    while rest:
        magic, _, header_bytes, body_bytes = struct.unpack_from("<IHHQ", rest)
        assert magic == FATBIN_MAGIC
        paths.append(folder / f"{len(paths)}.fatbin")
        paths[-1].write_bytes(rest[: header_bytes + body_bytes])
        rest = rest[header_bytes + body_bytes :].lstrip(b"\0")
    return paths


def images_in(dump):
    """From the plain dump, because --list-elf drops the suffix of sm_90a."""
    entries = re.findall(r"Fatbin (elf|ptx) code:\n=+\narch = sm_(\w+)", dump)
    return sorted(f"sm_{arch}" if kind == "elf" else f"compute_{arch}" for kind, arch in entries)


def test_there_is_one_fatbin_for_each_cuda_source(fatbins, root):
    assert len(fatbins) == len(list((root / "ops").rglob("*.cu")))


def test_every_fatbin_holds_exactly_the_release_images(fatbins, output_of):
    found = [images_in(output_of("cuobjdump", fatbin)) for fatbin in fatbins]
    assert found == [sorted(TARGET.images)] * max(len(fatbins), 1)


def test_the_library_reports_the_images_that_cuobjdump_finds(library, site, wheel, python_for, output_of):
    code = "import fatops, json; print(json.dumps([fatops.__file__, fatops.selected_image(device='cuda').present]))"
    origin, present = json.loads(output_of(python_for(wheel), "-c", code, env={"PYTHONPATH": str(site)}))
    assert origin.startswith(str(site))
    assert set(present) == set(images_in(output_of("cuobjdump", library)))
    assert present == TARGET.images
