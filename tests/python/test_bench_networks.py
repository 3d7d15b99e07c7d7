"""`fatops bench --networks`, on small input. No time is asserted."""

import importlib
import sys

import numpy as np
import pytest
import torch

from fatops import dropin
from fatops.bench import clouds, results, tables, timing, worker
from fatops.bench.cases import networks_of
from fatops.bench.measure import WrongAnswerError
from fatops.bench.networks import minkowski_models
from fatops.bench.networks.measure import Race
from fatops.bench.networks.network import Network
from fatops.cli import main

CPU = torch.device("cpu")


@pytest.fixture
def cloud(tmp_path):
    np.save(tmp_path / "cloud.npy", np.random.RandomState(0).uniform(0, 3, (40, 3)))
    return str(tmp_path / "cloud.npy")


def quick_case(model, cloud=None):
    given = [clouds.user_cloud(cloud)] if cloud else []
    (case,) = (case for case in networks_of("quick", given) if case.family == f"network/{model}")
    return case


def rows_of(case):
    """By pass and implementation."""
    messages = []
    worker.run_case(case, CPU, {}, set(), lambda *message: messages.append(message))
    return {tuple(row["name"].split("/")[-2:]): row for kind, row in messages if kind == "row"}


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "eager_batch", lambda run, device, calls: 1000.0)


def test_the_command_writes_a_file_that_loads_and_reports(cloud, device, tmp_path, capsys):
    path = str(tmp_path / "run.json")
    chosen = ["--points", cloud, "--filter", "centerpoint_backbone/cloud"]
    assert main(["bench", "--networks", "--quick", "--device", device, *chosen, "--json", path]) == 0
    printed = capsys.readouterr().out
    inference, training = results.lines_of(results.read(tmp_path / "run.json").rows)
    assert set(inference.rows) == {"fatops", "fatops_recorded", *(["fatops_graph"] if device == "cuda" else [])}
    assert (tables.idle_fraction(training.rows["fatops"]) is None) == (device == "cpu")
    assert main(["bench", "--load", path, "--report", str(tmp_path)]) == 0
    assert tables.terminal_line(inference) in printed
    assert tables.terminal_line(inference) in capsys.readouterr().out
    assert "cloud fp32, inference: fatops_recorded" in (tmp_path / "index.html").read_text("utf-8")


@pytest.mark.usefixtures("untimed")
@pytest.mark.parametrize("model", ["minkunet34c", "spunet"])
def test_a_recorded_unet_matches_the_eager_one(model, cloud):
    rows = rows_of(quick_case(model, cloud))
    assert set(rows) == {("inference", "fatops"), ("inference", "fatops_recorded"), ("training", "fatops")}
    assert all(row["relative_error"] < 1e-5 and row["voxels"] == 40 for row in rows.values())


@pytest.mark.parametrize("own_blocks", [False, True])
def test_minkunet34c_has_the_published_number_of_weights(own_blocks):
    engine = importlib.import_module("fatops.dropin.stand_ins.minkowski_engine")
    model = minkowski_models.MinkUNet34C(engine, 3, own_blocks)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6, 1) == 37.9


@pytest.mark.usefixtures("untimed")
def test_a_detector_is_timed_with_and_without_the_patch():
    pytest.importorskip("transformers", minversion="5")
    rows = rows_of(quick_case("deformable_detr"))
    assert set(rows) == {(name, who) for name in ("inference", "training") for who in ("pytorch", "fatops")}
    assert 0 < rows["inference", "fatops"]["relative_error"] < 1e-5


@pytest.mark.usefixtures("untimed")
def test_a_generator_is_built_with_and_without_the_drop_ins(install, monkeypatch):
    generator = """
        import torch, fatops

        ON = fatops.dropin.is_enabled()

        class Generator(torch.nn.Linear):
            def __init__(self, *sizes, **options):
                super().__init__(512, 3)

            def forward(self, z, label, noise_mode):
                return super().forward(z) * (1.01 if ON else 1)
    """
    install({"torch_utils/persistence.py": "", "training/networks_stylegan2.py": generator})
    patched = []
    monkeypatch.setattr(dropin, "patch", patched.append)
    errors = {who: row["relative_error"] for (_, who), row in rows_of(quick_case("stylegan2")).items()}
    assert errors == {"original": 0, "fatops": 0.01, "fatops_patched": 0.01}
    assert (len(patched), dropin.is_enabled()) == (1, False)


def test_a_model_whose_package_is_absent_is_skipped(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    reasons = [results.trouble(row) for row in rows_of(quick_case("deformable_detr")).values()]
    assert len(reasons) == 2
    assert all(reason.startswith("skipped") and "it needs transformers 5" in reason for reason in reasons)


def test_implementations_take_turns_and_a_wrong_one_is_not_timed(cloud):
    calls = []

    def entrant(name, value):
        return name, lambda: lambda: calls.append(name) or torch.full([2], value)

    race = Race(Network(quick_case("spunet", cloud), CPU), "inference")
    race.enter(*entrant("original", 1.0))
    race.enter(*entrant("fatops", 1.0))
    with pytest.raises(WrongAnswerError, match=r"relative error of 0\.1"):
        race.enter(*entrant("fatops_recorded", 1.1))
    del calls[:]
    assert [row["name"].split("/")[-1] for row in race.run(lambda row: None)] == ["original", "fatops"]
    turns = [name for name, before in zip(calls, [None, *calls]) if name != before]
    assert turns == ["original", "fatops"] * 4


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_model_is_timed_on_the_default_stream(cloud, device, monkeypatch):
    streams = set()
    monkeypatch.setattr(timing, "eager_batch", lambda *_: streams.add(torch.cuda.current_stream()) or 1000.0)
    with timing.on_stream(torch.cuda.Stream()):
        worker.run_case(quick_case("centerpoint_backbone", cloud), torch.device(device), {}, set(), lambda *_: None)
    assert streams == {torch.cuda.default_stream()}


@pytest.mark.usefixtures("untimed")
def test_profiling_adds_the_gpus_time_to_the_rows_that_have_a_wall_time(cloud, monkeypatch):
    case = quick_case("centerpoint_backbone", cloud)
    rows = rows_of(case)
    rows["training", "fatops"] = results.failed(rows["training", "fatops"], "it broke")
    monkeypatch.setattr(timing, "busy_time", lambda step: 250.0)
    sent = []
    done = {rows["inference", "fatops_recorded"]["name"]}
    worker.profile_case(case, CPU, {row["name"]: row for row in rows.values()}, done, lambda *pair: sent.append(pair))
    (row,) = (row for kind, row in sent if kind == "row")
    assert (row["name"], tables.idle_fraction(row)) == (rows["inference", "fatops"]["name"], 0.75)


def test_each_copy_of_a_cloud_is_turned(tmp_path):
    np.save(tmp_path / "line.npy", np.array([[10.5, 0.5, 0.5], [20.5, 0.5, 1.5]]))
    cloud = clouds.user_cloud(f"{tmp_path / 'line.npy'}:1:2", turned=True)
    assert cloud.coordinates.tolist() == [[0, 0, 0, 0], [0, 10, 0, 1], [1, 0, 0, 0], [1, 7, 7, 1]]
