"""The scripts under bench/networks run, on small input. No time is asserted."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from fatops import dropin
from fatops.bench import timing

NETWORKS = Path(__file__).resolve().parents[2] / "bench" / "networks"


@pytest.fixture
def output_of(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(NETWORKS / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("options", [[], ["--own-blocks"]])
def test_the_sparse_unet_has_the_weights_of_minkunet34c(output_of, tmp_path, options):
    np.save(tmp_path / "cloud.npy", np.arange(30.0).reshape(10, 3))
    dropin.enable()
    try:
        output = output_of("sparse_unet.py", *options, tmp_path / "cloud.npy")
    finally:
        dropin.disable()
    assert "37.9 million weights" in output
    assert re.search(r"cloud, 10 voxels, fp32: inference [\d.]+ ms.*with backward [\d.]+ ms", output)


def test_each_copy_of_a_cloud_is_turned(tmp_path):
    np.save(tmp_path / "line.npy", np.array([[10.5, 0.5, 0.5], [20.5, 0.5, 1.5]]))
    dropin.enable()
    try:
        name, cells = runpy.run_path(str(NETWORKS / "sparse_unet.py"))["turned_copies"](f"{tmp_path / 'line.npy'}:1:2")
    finally:
        dropin.disable()
    assert (name, cells.tolist()) == ("line_x2", [[0, 10, 0, 0], [0, 20, 0, 1], [1, 7, 7, 0], [1, 14, 14, 1]])


def test_a_detector_is_timed_before_and_after_the_patch(output_of, monkeypatch):
    pytest.importorskip("transformers", minversion="5")
    microseconds = iter([4000, 9000, 3000, 7000])
    monkeypatch.setattr(timing, "steady_wall_time", lambda run, device: next(microseconds))
    output = output_of("detectors.py", "--batch", 1, "--scale", 0.05, "deformable_detr")
    assert output == "deformable_detr [1, 3, 40, 67]: inference 4.0 to 3.0 ms; with backward 9.0 to 7.0 ms\n"


def test_spconvs_models_run_eagerly_and_recorded(output_of, tmp_path):
    np.save(tmp_path / "cloud.npy", np.random.default_rng(0).uniform(0, 1, (40, 3)))
    output = output_of("spconv_models.py", tmp_path / "cloud.npy", tmp_path / "cloud.npy")
    assert (output.count("fatops, recorded:"), output.count("training under autocast")) == (1, 2)
    assert all(float(error) < 0.02 for error in re.findall(r"differ by (\S+)", output))
