"""No command loses a file: a failed write changes nothing, and an input or a stranger's page is never replaced."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from test_bench_files import ROW, text_of

from fatops._files import write_whole
from fatops.cli import main

RESULTS = text_of([ROW, {**ROW, "name": "upfirdn2d/a/fp32/forward/fatops"}]).encode()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.json").write_bytes(RESULTS)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(capsys, words, cause):
    before = snapshot()
    assert main(words) == 2
    assert cause in capsys.readouterr().err
    assert snapshot() == before


def test_a_full_disk_leaves_every_file_as_it_was():
    Path("small").write_bytes(b"old")
    before, limits = snapshot(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: 'run\.json'"):
            write_whole({Path("small"): b"new", Path("absent"): b"new", Path("run.json"): bytes(101)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot() == before


def test_a_link_stays_a_link_and_a_private_file_private():
    os.symlink("run.json", "latest")
    os.chmod("run.json", 0o600)
    write_whole({Path("latest"): b"new", Path("n" * 255): b"long"})
    assert (os.readlink("latest"), Path("run.json").read_bytes()) == ("run.json", b"new")
    assert os.stat("run.json").st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["latest", "n" * 255, "run.json"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write any file")
def test_a_read_only_file_stays(capsys):
    Path("kept.json").write_bytes(RESULTS)
    os.chmod("kept.json", 0o444)
    assert_refused(capsys, ["bench", "--load", "run.json", "--json", "kept.json"], "Permission denied")


def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_whole({Path("pipe"): b"through"})
        assert reader.read() == b"through"


def test_standard_output_stays_the_file_that_the_shell_opened():
    Path("log").write_bytes(b"earlier\n")
    with open("log", "ab") as log:
        command = [sys.executable, "-m", "fatops", "bench", "--load", "run.json", "--json", "/dev/stdout"]
        subprocess.run(command, stdout=log, check=True)
    text = Path("log").read_text("utf-8")
    assert text.startswith("earlier\n")
    assert "Times are microseconds" in text
    assert '"benchmarks"' in text


@pytest.mark.parametrize("option", ["--image", "--points"])
@pytest.mark.parametrize("output", ["mine", "./folder/../mine", "soft", "hard"])
def test_the_demo_keeps_its_inputs(capsys, option, output):
    pytest.importorskip("matplotlib")
    Path("mine").write_bytes(b"mine")
    os.mkdir("folder")
    os.symlink("mine", "soft")
    os.link("mine", "hard")
    words = ["demo", "--image", "other", "--points", "other", option, "mine", "--output", output]
    assert_refused(capsys, words, f"would overwrite the file of {option}")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--load run.json --filter typo --json old.json", "no case in run.json matches 'typo'"),
        ("--load empty.json --json old.json", "there is no case in empty.json"),
        ("--compare run.json old.json --filter typo", "no case in run.json or old.json matches"),
        ("--load run.json --filter bias_act --json ./run.json", "would overwrite the file of --load"),
        ("--quick --points scan.npy:0.1 --json scan.npy", "would overwrite the file of --points"),
    ],
)
def test_the_benchmark_keeps_old_results_and_its_inputs(capsys, words, cause):
    Path("old.json").write_bytes(RESULTS)
    Path("empty.json").write_text(text_of([]), "utf-8")
    np.save("scan.npy", np.eye(3))
    assert_refused(capsys, ["bench", *words.split()], cause)


@pytest.mark.parametrize("name", ["index.html", "upfirdn2d.svg"])
def test_a_report_replaces_only_a_report(capsys, name):
    pytest.importorskip("matplotlib")
    report = ["bench", "--load", "run.json", "--report", "site"]
    for words in (report, [*report, "--filter", "bias_act"], report):
        assert main(words) == 0
    assert_refused(capsys, [*report, "--json", "site/index.html"], "would overwrite the file of --report")
    Path("site", name).write_text("<title>mine</title>")
    assert_refused(capsys, report, f"would overwrite site/{name}, which fatops did not write")
