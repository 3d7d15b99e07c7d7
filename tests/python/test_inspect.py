"""`fatops inspect`, on files made byte by byte. test_inspect_nvcc.py holds the format itself to cuobjdump."""

import json
import os
import re
import struct
import sys
import zipfile

import pytest
from made_binaries import LZ4, NO_KERNEL, ZSTD, archive, coff_object, dll, elf, fatbin, library

from fatops import _native
from fatops.binaries import wheels
from fatops.binaries.driver import Driver, Gpu
from fatops.cli import main


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Gives the exit status, the entries and the standard error. Bytes among the words become files."""
    monkeypatch.chdir(tmp_path)

    def run(*words, driver=None, as_json=True):
        monkeypatch.setattr("fatops.cli.inspect.find_driver", lambda: driver)
        for number, word in enumerate(words):
            if isinstance(word, bytes):
                (tmp_path / f"file{number}").write_bytes(word)
        names = [f"file{number}" if isinstance(word, bytes) else word for number, word in enumerate(words)]
        status = main(["inspect", *names, *["--json"] * as_json])
        out, err = capsys.readouterr()
        return status, json.loads(out)["files"] if as_json else out, err

    return run


def archs(images):
    return [image["arch"] for image in images]


def write_wheel(path, members, method=zipfile.ZIP_DEFLATED, declared_size=None):
    with zipfile.ZipFile(path, "w", method) as wheel:
        for name, contents in members.items():
            wheel.writestr(name, contents)
            wheel.getinfo(name).file_size = declared_size or len(contents)


def test_the_json_layout(inspect):
    status, (entry,), _ = inspect(library(fatbin("compute_80", "sm_86")), "--for", "sm_86")
    assert (status, entry["path"], entry["runs"]) == (0, "file0", True)
    assert entry["images"] == [{"arch": "sm_86", "kind": "sass"}, {"arch": "compute_80", "kind": "ptx"}]
    assert entry["selected"] == [{"arch": "sm_86", "kind": "sass"}]


@pytest.mark.parametrize(
    ("images", "gpu", "selected"),
    [
        ("sm_80 sm_86 sm_90", "sm_89", "sm_86"),
        ("sm_80 compute_86", "8.6", "sm_80"),
        ("sm_86", "sm_80", None),
        ("sm_86", "sm_90", None),
        ("sm_86 compute_50 compute_80 compute_120", "90", "compute_80"),
        ("compute_80", "sm_75", None),
        ("sm_90 sm_90a", "sm_90", "sm_90a"),
        ("sm_100a", "10.3", None),
        ("sm_100f", "10.3", "sm_100f"),
        ("compute_90a", "sm_100", None),
        ("compute_100f", "sm_120", None),
        ("sm_50 sm_52", "sm_35", None),
        ("sm_86 sm_87", "sm_87", "sm_87"),
        ("sm_86 compute_80", "sm_87", "compute_80"),
        ("sm_80 sm_87", "sm_89", "sm_80"),
        ("compute_87", "sm_89", "compute_87"),
        ("sm_120", "sm_121", "sm_120"),
    ],
)
def test_the_drivers_rule(inspect, images, gpu, selected):
    status, (entry,), _ = inspect(fatbin(*images.split()), "--for", gpu)
    assert (status, entry["runs"], archs(entry["selected"])) == ((0, True, [selected]) if selected else (1, False, []))


@pytest.mark.parametrize(
    ("image", "gpu"),
    [("50", "53"), ("61", "62"), ("70", "72"), ("86", "87"), ("100f", "101"), ("87", "89"), ("72", "75")],
)
def test_nothing_is_promised_between_a_jetson_and_a_desktop_gpu(inspect, image, gpu):
    status, (entry,), _ = inspect(fatbin(f"sm_{image}"), "--for", gpu)
    assert (status, entry["runs"], entry["targets"][0]["uncertain"]) == (1, False, True)
    text = inspect(fatbin(f"sm_{image}"), "--for", gpu, as_json=False)[1]
    assert f"may not run on sm_{gpu}" in text
    assert f"code=sm_{gpu}" in text


@pytest.mark.parametrize(
    ("ptx_version", "gpu", "driver", "runs", "text"),
    [
        (65, 75, (10, 2), True, "driver 440 or later"),
        (65, 75, (10, 1), False, "driver 440 or later"),
        (86, 89, (12, 4), False, "driver 565 or later"),
        (88, 61, (12, 4), False, "install driver 575 to 580, or"),
        (78, 37, (11, 4), False, "driver 470 is the last for sm_37\n    fix: rebuild"),
        (99, 89, (13, 0), False, "install the newest driver"),
    ],
)
def test_ptx_is_given_a_driver_that_exists(inspect, ptx_version, gpu, driver, runs, text):
    machine = Driver(None, driver, (Gpu(0, "GPU", gpu),))
    status, printed, _ = inspect(fatbin("compute_35", ptx_version=ptx_version), driver=machine, as_json=False)
    assert status == (0 if runs else 1)
    assert text in printed
    assert not re.search(r"CUDA (10\.5|12\.7|13\.9)", printed)


WINDOWS = {
    "a.pyd": dll({".text": b"code", ".nv_fatbin": fatbin("sm_75") + bytes(8) + fatbin("sm_75")}),
    "a.obj": coff_object(".nv_fatbin", fatbin("sm_75")),
    "big.obj": coff_object(".nv_fatbin", fatbin("sm_75"), big=True),
    "a.lib": archive(b"\0\0\xff\xff" + bytes(60), coff_object("__nv_relfatbin", fatbin("sm_75"))),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_binaries_are_read_alone_in_a_wheel_and_in_a_folder_of_wheels(inspect, name):
    os.mkdir("dist")
    others = {"cpu.dll": dll({".text": b"code"}), "names.txt": b"MZ is a name", "data": b"\x64\x86" + bytes(range(99))}
    write_wheel("dist/p.whl", {name: WINDOWS[name], **others})
    status, entries, _ = inspect(WINDOWS[name], "dist/p.whl", "dist", "--for", "sm_120")
    assert (status, [archs(entry["images"]) for entry in entries]) == (1, [["sm_75"]] * 3)


def test_a_device_linked_dll_keeps_the_ptx_of_its_inputs(inspect):
    wrapper = struct.pack("<IIQQ", 0x466243B1, 2, 0x180001000, 0)
    sections = {".nv_fatbin": fatbin("sm_80"), "__nv_relfatbin": fatbin("compute_80"), ".nvFatBinSegment": wrapper}
    assert archs(inspect(dll(sections))[1][0]["images"]) == ["sm_80", "compute_80"]


@pytest.mark.parametrize("name", ["a.pyd", "a.obj", "big.obj"])
def test_no_part_of_a_windows_binary_passes_for_one_without_kernels(name):
    whole = WINDOWS[name]
    for size in range(whole.index(fatbin("sm_75")) + len(fatbin("sm_75"))):
        with pytest.raises(ValueError, match=r"cut short|another format|an empty one"):
            _native.fatbins(whole[:size])


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("32-bit.so", b"\x7fELF\x01\x01" + bytes(58) + fatbin("sm_53")),
        ("mac.dylib", b"\xcf\xfa\xed\xfe" + bytes(60) + fatbin("sm_61")),
        ("lto.a", archive(b"BC\xc0\xde" + fatbin("sm_86"))),
        ("pkg-ops-1.0.tar.zst", b"packed"),
        ("dist/inner.whl", b"packed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_member_that_cannot_be_read_does_not_pass_for_one_without_kernels(inspect, name, contents):
    write_wheel("p.zip", {name: contents, "harmless.dylib": b"\xcf\xfa\xed\xfe" + bytes(60)})
    status, (entry,), _ = inspect("p.zip")
    assert (status, entry["path"]) == (2, f"p.zip/{name}")


def test_every_fatbin_with_kernels_needs_an_image(inspect):
    file = library(fatbin("sm_80", "sm_90"), fatbin("sm_80", "sm_90"), fatbin("sm_86"))
    status, (entry,), _ = inspect(file, "--for", "sm_86")
    assert (status, archs(entry["selected"])) == (0, ["sm_80", "sm_86"])
    status, text, _ = inspect(file, "--for", "sm_90", as_json=False)
    assert status == 1
    assert "does not run on sm_90: in 1 of 3 fatbins, the images (sm_86)" in text
    assert "CUDA 11.8 or later and `-gencode arch=compute_90,code=sm_90`" in text


def test_a_fatbin_with_no_kernel_does_not_count(inspect):
    status, (entry,), _ = inspect(library(fatbin("sm_86"), fatbin("compute_90", code=NO_KERNEL)), "--for", "sm_86")
    assert (status, archs(entry["images"]), archs(entry["images_without_kernels"])) == (0, ["sm_86"], ["compute_90"])


def test_a_file_with_no_gpu_code_runs_anywhere(inspect):
    status, (entry,), _ = inspect(sys.executable, "--for", "sm_50")
    assert (status, entry["images"], entry["runs"]) == (0, [], True)


def test_with_no_gpu_it_only_lists(inspect):
    status, (entry,), _ = inspect(fatbin("sm_86"))
    assert (status, archs(entry["images"]), entry["runs"], entry["selected"]) == (0, ["sm_86"], None, [])
    assert "--for" in inspect(fatbin("sm_86"), as_json=False)[1]


def test_judges_for_each_gpu_and_the_drivers_age(inspect):
    driver = Driver("570.86", (12, 8), (Gpu(0, "RTX 3090", 86), Gpu(1, "RTX 5090", 120)))
    known, too_new = (fatbin("sm_86", "compute_86", ptx_version=version) for version in (87, 88))
    status, (first, second), _ = inspect(known, too_new, driver=driver)
    assert (status, first["runs"], archs(first["selected"])) == (1, True, ["sm_86", "compute_86"])
    assert [target["runs"] for target in second["targets"]] == [True, False]
    assert second["targets"][1]["fix"].startswith("install driver 575 or later")


def test_a_wheel_gives_an_entry_for_each_member_with_gpu_code(inspect):
    members = {
        "p/a.so": library(fatbin("sm_86")),
        "p/b.so": library(),
        "p/c.py": b"",
        "p/d.a": archive(fatbin("sm_70")),
    }
    write_wheel("p.whl", members)
    status, entries, _ = inspect("p.whl", "--for", "sm_86")
    assert (status, [(each["path"], each["runs"]) for each in entries]) == (
        1,
        [("p.whl/p/a.so", True), ("p.whl/p/d.a", False)],
    )


@pytest.mark.parametrize("name", ["some_ops", "some_ops._C", "Some.Project", "site"])
def test_an_installed_package_is_read_without_importing_it(inspect, tmp_path, monkeypatch, name):
    package, record = tmp_path / "site/some_ops", tmp_path / "site/some_project-1.0.dist-info/RECORD"
    package.mkdir(parents=True)
    record.parent.mkdir()
    record.write_text("some_ops/__init__.py,,\nsome_ops/_C.so,,\nsome_ops/gone.so,,\n")
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "_C.so").write_bytes(library(fatbin("sm_86")))
    (package / "twin.so").symlink_to("_C.so")
    (package / "loop").symlink_to(".")
    os.mkfifo(package / "pipe")
    monkeypatch.syspath_prepend(str(tmp_path / "site"))
    status, (entry,), _ = inspect(name, "--for", "sm_86")
    assert (status, os.path.abspath(entry["path"])) == (0, str(package / "_C.so"))


def nested(depth):
    return archive(nested(depth - 1)) if depth else fatbin("sm_86")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "got an empty one"),
        (b"print('hello')\n", "got another format"),
        (b"\x7fELF\x01\x01" + bytes(58), "64-bit ELF"),
        (fatbin("sm_86")[:-1], "cut short"),
        (library(fatbin("sm_86"))[:-1], "cut short"),
        (archive(fatbin("sm_86"))[:-2], "cut short"),
        (fatbin("sm_86", code=elf({}, machine=190)[:70]), "cut short"),
        (library(b"not a fatbin"), "a fatbin must start at offset 0"),
        (struct.pack("<IHHQ", 0xBA55ED50, 1, 0, 0), "at least 16 bytes, got 0"),
        (struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 48) + bytes(48), "at least 48 bytes, got 0"),
        (struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 2**64 - 16), "cut short"),
        (fatbin("sm_0"), "from 1 to 9999, got 0"),
        (fatbin(*(f"sm_{arch}" for arch in range(20, 85))), "at most 64 different images"),
        (fatbin() * 100_001, "at most 100000 fatbins"),
        (archive(fatbin() * 60_000, fatbin() * 60_000), "at most 100000 fatbins"),
        (nested(5), "nested 4 deep"),
        (b"MZ" + bytes(100), "must have a PE signature"),
        (dll({".nv_fatb": fatbin("sm_86"), ".nv_fatbin": fatbin("sm_86")}), "one .nv_fatbin section, got several"),
        (b"!<thin>\n", "thin archive"),
        (b"!<arch>\n" + b"-" * 58 + b"`\n", "decimal number"),
        (b"PK\x03\x04" + bytes(100), "the wheel is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_and_the_rest_are_still_read(inspect, contents, cause):
    status, (bad, good), err = inspect(contents, nested(4), "--for", "sm_50")
    assert (status, bad["runs"], archs(good["images"])) == (2, None, ["sm_86"])
    assert err == f"fatops inspect: cannot read file0: {bad['error']}\n"
    assert cause in err


def test_what_is_not_a_file_is_refused_without_waiting(inspect):
    os.mkfifo("pipe")
    os.symlink("nowhere", "link")
    status, entries, _ = inspect("pipe", "link", "no_such_thing", "no/such.so", "")
    assert status == 2
    causes = ["expected a regular file", "No such file", *["there is no such file, folder or installed package"] * 3]
    assert [each["error"][: len(cause)] for each, cause in zip(entries, causes)] == causes


@pytest.mark.parametrize("codec", [LZ4, ZSTD])
@pytest.mark.parametrize("size", [0, 100, 2**63])
def test_code_that_cannot_be_unpacked_counts_as_having_kernels(codec, size):
    assert _native.fatbins(fatbin("compute_80", code=NO_KERNEL, flags=codec, unpacked_size=size)) == [
        (["compute_80"], 88, True)
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"declared_size": 100 << 30}, "may unpack to at most 268,435,456 bytes, got 107,374,182,400"),
        ({"method": zipfile.ZIP_BZIP2}, "must be stored or deflated"),
        ({"declared_size": 70}, "p.whl/a.so: it cannot be unpacked"),
    ],
)
def test_a_wheel_beyond_the_limits_is_refused(inspect, options, cause):
    write_wheel("p.whl", {"a.so": library(fatbin("sm_86"))}, **options)
    status, _, err = inspect("p.whl")
    assert status == 2
    assert cause in err


def test_a_wheel_with_too_many_members_is_refused(inspect, monkeypatch):
    monkeypatch.setattr(wheels, "MAX_MEMBERS", 2)
    write_wheel("p.whl", dict.fromkeys("abc", b""))
    assert inspect("p.whl")[::2] == (
        2,
        "fatops inspect: cannot read p.whl: a wheel may have at most 2 members, got 3\n",
    )


def test_odd_names_are_printed_as_escapes(inspect):
    write_wheel("p.whl", {"\x1b[2J.so": fatbin("sm_86")})
    assert inspect("p.whl", as_json=False)[1].startswith("p.whl/\\x1b[2J.so\n")


@pytest.mark.parametrize("gpu", ["ampere", "sm_8", "12", "8.6.1", "sm_-86", ""])
def test_a_wrong_gpu_is_refused(gpu, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "x", f"--for={gpu}"])
    assert f"expected a GPU such as sm_86 or 8.6, got {gpu!r}" in capsys.readouterr().err
