"""`fatops bench` as its users run it. No test asserts a time."""

import importlib.util
import json
import re
import subprocess
import sys

import numpy as np
import pytest

import fatops
from fatops.bench import results
from fatops.bench.cases import cases_of
from fatops.bench.clouds import built_in_clouds
from fatops.cli import main


def bench(*words):
    command = [sys.executable, "-m", "fatops", "bench", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def rows_of(path):
    return {row["name"]: row for row in json.loads(path.read_text())["benchmarks"]}


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    """On the GPU, if there is one."""
    path = tmp_path_factory.mktemp("bench") / "quick.json"
    finished = bench("--quick", "--json", path)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return path, finished.stdout


def test_quick_times_every_pass_of_every_operator(quick_run):
    path, printed = quick_run
    rows = rows_of(path)
    cases = cases_of("quick", built_in_clouds(quick=True))
    assert {case.operator for case in cases} == set(fatops.OPERATORS)
    for case in cases:
        assert case.name in printed
        for pass_name in case.passes:
            row = rows[f"{case.name}/{pass_name}/fatops"]
            assert {"spread", "bytes", "flop", "floor_time", "cache", "relative_error", "label"} <= set(row)
            assert (f"{case.name}/{pass_name}/pytorch" in rows) != case.parameters.get("deterministic", False)
    assert not [name for name, row in rows.items() if results.trouble(row) and name.endswith(("fatops", "pytorch"))]


def test_json_has_the_layout_of_google_benchmark(quick_run):
    content = json.loads(quick_run[0].read_text())
    context = content["context"]
    assert context["format_version"] == results.FORMAT_VERSION
    assert context["images"]["bias_act"] == fatops.selected_image("bias_act", context["device"]).image
    for row in content["benchmarks"]:
        assert {"name", "run_type", "iterations", "real_time", "cpu_time", "time_unit"} <= set(row)


def test_report_shows_a_plot_for_each_operator(quick_run, tmp_path):
    assert main(["bench", "--load", str(quick_run[0]), "--report", str(tmp_path)]) == 0
    plots = re.findall(r'<img src="([^"]+)"', (tmp_path / "index.html").read_text())
    families = (*fatops.OPERATORS, "dcn")  # DCNv3 and DCNv4 run on attention's kernels.
    assert len(plots) == len(families)
    for operator in families:
        assert [plot for plot in plots if operator in plot and operator in (tmp_path / plot).read_text()]


def test_compare_marks_the_long_times_that_moved(quick_run, tmp_path, capsys):
    run = results.read(quick_run[0])
    for name, times in (("a", [10, 100, 100, 100]), ("b", [20, 102, 50])):
        rows = [{**row, "real_time": time} for row, time in zip(run.rows, times)]
        results.write(run._replace(rows=rows), tmp_path / name)
    assert main(["bench", "--compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    printed = capsys.readouterr().out
    assert [line.split()[0] for line in printed.splitlines() if line.endswith("2.00 *")] == [run.rows[2]["name"]]
    assert "1 of the 2 times" in printed
    assert "not timed in both runs: 1" in printed


def test_a_failure_of_ours_sets_the_exit_status(quick_run, tmp_path, capsys):
    run = results.read(quick_run[0])
    run.rows[0] = results.failed(results.new_row(*run.rows[0]["name"].rsplit("/", 2)), "it broke")
    results.write(run, tmp_path / "failed.json")
    assert main(["bench", "--load", str(tmp_path / "failed.json"), "--report", str(tmp_path)]) == 1
    assert "FAILED: it broke" in capsys.readouterr().out
    assert "FAILED: it broke" in (tmp_path / "index.html").read_text()


def test_points_adds_the_users_cloud(tmp_path, device):
    np.outer(np.arange(-20, 20) + 0.5, [1, 0, 0]).astype("<f4").tofile(tmp_path / "line.bin")
    cloud, path = ["--points", f"{tmp_path}/line.bin:2:3", "--columns", 3], tmp_path / "out.json"
    finished = bench("--quick", "--device", device, *cloud, "--filter", "line_x3/c32", "--json", path)
    assert finished.returncode == 0, finished.stderr
    row = rows_of(path)["sparse_conv/line_x3/c32/fp32/forward/fatops"]
    assert (row["voxels"], row["pairs"]) == (3 * 20, 3 * (20 + 2 * 19))


def test_a_peer_that_crashes_costs_only_its_rows(tmp_path, monkeypatch):
    (tmp_path / "MinkowskiEngine.py").write_text("import os\ndef SparseTensor(*operands):\n    os._exit(7)\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "out.json"
    assert main(["bench", "--quick", "--device", "cpu", "--filter", "/c32/|map_strided", "--json", str(path)]) == 0
    rows = results.read(path).rows
    assert len(rows) == len(rows_of(path)) == 8
    assert {row["name"].rsplit("/", 1)[1] for row in rows if results.trouble(row)} == {"original"}
    assert all("status 7" in results.trouble(row) for row in rows if row["name"].endswith("original"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--filter", "("], "regular expression"),
        (["--quick", "--filter", "no such case"], "no case of the quick suite"),
        (["--device", "tpu"], "--device must be"),
        (["--quick", "--device", "cuda:99"], "cannot time cuda:99"),
        (["--points", "absent.npy"], "absent.npy"),
        (["--points", "absent.npy:wide"], "FILE[:VOXEL[:COPIES]]"),
        (["--points", "absent.npy:0"], "VOXEL must be above 0"),
        (["--json", "."], "--json must name a file"),
        (["--load", __file__], "was not written by fatops bench"),
        (["--compare", "absent.json", "absent.json"], "absent.json"),
    ],
)
def test_mistakes_are_explained(words, message, capsys):
    assert main(["bench", *words]) == 2
    assert message in capsys.readouterr().err


def test_another_format_version_is_refused(tmp_path):
    results.write(results.Run({"format_version": results.FORMAT_VERSION + 1}, []), tmp_path / "future.json")
    with pytest.raises(ValueError, match="has format version"):
        results.read(tmp_path / "future.json")


def test_without_pytorch_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["bench", "--quick"]) == 2
    assert "pip install torch" in capsys.readouterr().err
