"""What the benchmark suite measures, and what it refuses to."""

import functools
import sys
import types

import numpy as np
import pytest
import torch

import fatops
from fatops.bench import clouds, peers, results, timing, worker
from fatops.bench.cases import Cloud, cases_of
from fatops.bench.measure import Measurer
from fatops.reference import with_torch

CPU = torch.device("cpu")
CONTEXT = {
    "copy_bytes_per_second": 1e9,
    "flop_per_second": {"fp32": 1e12},
    "images": dict.fromkeys(fatops.OPERATORS, "image"),
}


def quick_case(name, cloud=None):
    (case,) = (case for case in cases_of("quick", [cloud or clouds.shell("small_shell")]) if f"{name}/" in case.name)
    return case


def our_rows(case):
    messages = []
    worker.run_case(case, CPU, CONTEXT, set(), lambda *message: messages.append(message))
    return [row for kind, row in messages if kind == "row" and row["name"].endswith("fatops")]


@pytest.fixture
def install(monkeypatch):
    def add(name, **attributes):
        module = types.ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)

    peers._imported.cache_clear()
    yield add
    peers._imported.cache_clear()


@pytest.mark.parametrize("suite", ["gpu", "cpu", "quick"])
def test_cases_have_unique_names_and_cover_every_operator(suite):
    cases = cases_of(suite, [clouds.shell("small_shell")])
    assert len({case.name for case in cases}) == len(cases)
    assert {case.operator for case in cases} == set(fatops.OPERATORS)


def test_a_users_voxels_are_unique_shifted_and_in_order_of_first_occurrence(tmp_path):
    np.save(tmp_path / "scan.npy", [[2.5, 0, 0], [-0.5, 1, 0], [2.1, 0, 0], [0, 0, -3]])
    voxels = [[3, 0, 3], [0, 1, 3], [1, 0, 0]]
    cloud = clouds.user_cloud(f"{tmp_path}/scan.npy:1:2")
    assert cloud.coordinates.tolist() == [[batch, *voxel] for batch in (0, 1) for voxel in voxels]


def test_the_roofline_is_the_traffic_at_the_copys_rate():
    case = quick_case("bias_act/small")
    array_bytes = 4 * np.prod(case.parameters["shape"])
    floors = [row["floor_time"] for row in our_rows(case)]
    assert floors == pytest.approx([2 * array_bytes / 1e3, 3 * array_bytes / 1e3], rel=1e-3)


@pytest.mark.parametrize("factor", [1.001, float("nan")])
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("small_local", "ms_deform_attn"),
        ("bias_act/small", "bias_act"),
        ("small_blur", "upfirdn2d"),
        ("c32", "sparse_conv"),
    ],
)
def test_a_wrong_answer_is_not_timed(name, function, factor, monkeypatch):
    right = getattr(fatops, function)
    monkeypatch.setattr(fatops, function, lambda *operands, **options: factor * right(*operands, **options))
    rows = our_rows(quick_case(name))
    assert len(rows) == 2
    assert all("relative error" in results.trouble(row) and row["iterations"] == 0 for row in rows)


def test_a_wrong_map_is_not_timed(monkeypatch):
    right = fatops.KernelMap.neighbors.fget
    monkeypatch.setattr(fatops.KernelMap, "neighbors", property(lambda self: right(self).flip(1)))
    (row,) = our_rows(quick_case("map_training"))
    assert "relative error" in results.trouble(row)


def test_a_case_that_does_not_fit_is_skipped():
    case = quick_case("bias_act/small")
    rows = our_rows(case._replace(parameters={**case.parameters, "shape": [2**14] * 4}))
    assert [results.trouble(row) for row in rows] == ["skipped: it needs more memory than the device has free"] * 2


def test_a_cloud_that_cannot_be_had_is_skipped():
    (row,) = our_rows(quick_case("map_training", Cloud("scan", None, "install it")))
    assert results.trouble(row) == "skipped: install it"


def test_calls_go_through_separate_copies_of_the_operands(monkeypatch):
    monkeypatch.setattr(Measurer, "_number_of_sets", lambda self: (3, True))
    monkeypatch.setattr(Measurer, "_check", lambda *arguments: 0.0)
    workload = worker.workload_of(quick_case("bias_act/small"), CPU)
    addresses = set()
    spy = workload.implementations()[0]._replace(function=lambda x, b: addresses.add(x.data_ptr()) or x + b[0])
    assert Measurer(workload, CONTEXT).measure(spy, "backward")["cache"] == "cold"
    assert len(addresses) == 3


def test_an_installed_extension_is_checked_and_timed(install):
    def forward(value, shapes, starts, locations, weights, step):
        return with_torch.ms_deform_attn(value, shapes.tolist(), locations, weights)

    def backward(value, shapes, starts, locations, weights, grad, step):
        leaves = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
        with torch.enable_grad():
            return torch.autograd.grad(forward(leaves[0], shapes, starts, *leaves[1:], step), leaves, grad)

    install("MultiScaleDeformableAttention", ms_deform_attn_forward=forward, ms_deform_attn_backward=backward)
    workload = worker.workload_of(quick_case("small_local"), CPU)
    (original,) = peers.deform_attn([])
    original = original._replace(function=functools.partial(original.function, workload.shapes, workload.starts))
    row = Measurer(workload, CONTEXT).measure(original, "backward")
    assert row["name"].endswith("backward/original")
    assert row["relative_error"] < 1e-6


@pytest.mark.parametrize("is_drop_in", [False, True])
def test_a_drop_in_is_not_a_peer(install, is_drop_in):
    install("MinkowskiEngine", SparseTensor=types.SimpleNamespace, __fatops__=is_drop_in)
    assert len(peers.sparse_conv(torch.zeros(1, 4), 3)) == (0 if is_drop_in else 1)


@pytest.mark.usefixtures("install")
def test_a_broken_peer_says_so(tmp_path, monkeypatch):
    (tmp_path / "MinkowskiEngine.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "MinkowskiEngine", raising=False)
    (peer,) = peers.sparse_conv(torch.zeros(1, 4), 3)
    with pytest.raises(ImportError, match="is installed but does not import: undefined symbol"):
        peer.function()


def test_overlapping_kernels_count_once():
    assert timing.covered([(10, 11), (0, 4), (1, 2), (3, 6)]) == 7


@pytest.mark.parametrize(
    ("host_microseconds", "expected"), [(1000, (30, "queued")), (20_000, (30, "queued")), (1e9, (20, "kernels"))]
)
def test_a_late_host_is_never_counted_as_gpu_time(monkeypatch, host_microseconds, expected):
    def between_events(action, head_start):
        return 3000 + max(host_microseconds - head_start, 0), host_microseconds < head_start

    monkeypatch.setattr(timing, "_between_events", between_events)
    monkeypatch.setattr(timing, "busy_time", lambda action: 2000)
    taken = timing.gpu_time(print, torch.device("cuda"), "queued", timing.Timing(40, 0, 1), sets=1)
    assert (taken.median, taken.method) == expected


def test_a_slow_call_is_profiled_singly_however_many_sets_there_are(monkeypatch):
    monkeypatch.setattr(timing, "busy_time", lambda action: action() or 2000)
    counts = []
    timing.gpu_time(counts.append, torch.device("cuda"), "kernels", timing.Timing(10_000, 0, 1), sets=48)
    assert counts == [1, 1, 1]


@pytest.mark.parametrize(
    ("attempts", "median"),
    [([[100, 101, 102]], 101), ([[80, 90, 99], [100, 101, 102]], 101), ([[80, 90, 99], [95, 97, 99], [1, 2, 3]], 97)],
)
def test_unsteady_batches_are_taken_again(monkeypatch, attempts, median):
    times = [taken for attempt in attempts for taken in attempt]
    monkeypatch.setattr(timing, "busy_time", lambda action: times.pop(0))
    taken = timing.gpu_time(print, torch.device("cuda"), "kernels", timing.Timing(10_000, 0, 1), sets=1)
    assert (taken.median, times) == (median, [])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(("action", "method"), [(torch.sum, "queued"), (torch.nonzero, "kernels")])
def test_calls_that_wait_for_the_gpu_are_profiled(device, action, method):
    ones = torch.ones(2**20, device=device)

    def run(calls):
        for _ in range(calls):
            action(ones)

    run(1)
    assert timing.gpu_time(run, ones.device, "queued", timing.wall_time(run, ones.device), sets=1).method == method
