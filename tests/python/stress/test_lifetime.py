"""What a long-lived process does to the library: many streams, a graph first, no memory left, and many calls."""

import concurrent.futures
import functools
import gc
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from samples import NAMES, geometric_calls, sample_call, with_gradients
from torch.testing import assert_close
from workloads import WORKLOADS, assert_alike

pytestmark = [pytest.mark.stress, pytest.mark.parametrize("device", ["cuda"], indirect=True)]

STREAMS = 8
MEGABYTE = 2**20
SAMPLES = [*NAMES, "modulated_conv2d"]
# Memory is the host code's business, so one call of each operator tests it. Streams and graphs need every kernel.
OPERATORS = [
    *SAMPLES,
    *geometric_calls(torch.clone),
    *("wide_sparse_conv", "sparse_batch_norm", "recorded_network"),
]
CALLS = list(dict.fromkeys([*OPERATORS, *WORKLOADS]))
CAPTURABLE = [name for name in CALLS if name not in WORKLOADS or not WORKLOADS[name].synchronises]


def prepare(name, device):
    """A function from a list of operands to a list of results, some operands, and a comparison of two such results."""
    if name in SAMPLES:
        function, operands = sample_call(name, lambda tensor: tensor.to(device))
        return functools.partial(with_gradients, function), operands, assert_close
    if name == "nms":
        nms, operands = geometric_calls(lambda tensor: tensor.to(device))[name]
        return lambda given: [nms(*given)], operands, assert_close
    workload = WORKLOADS[name]

    def assert_same(results, expected):
        for pair in zip(results, expected):
            assert_alike(*pair, workload.dtype)

    return workload, workload.few_items(device), assert_same


def capture_the_first_call(name):
    call, operands, assert_same = prepare(name, "cuda")
    if name.startswith("modulated_conv2d"):  # It calls PyTorch's cuDNN and cuBLAS, which cannot start in a capture.
        with_gradients(lambda x: torch.conv2d(x @ x, x), [torch.ones(8, 8, 3, 3, device="cuda")])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call(operands)
    for _ in range(2):
        operands[0].mul_(0.5)
        graph.replay()
        assert_same(captured, call(operands))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("name", CALLS)
def test_each_thread_on_a_stream_of_its_own(device, name):
    call, (first, *rest), assert_same = prepare(name, device)
    operands = [[first / (1 + index), *rest] for index in range(STREAMS)]
    expected = [call(own) for own in operands]
    torch.cuda.synchronize()
    together = threading.Barrier(STREAMS, timeout=60)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            together.wait()
            for results in [call(operands[index]) for _ in range(50)]:
                assert_same(results, expected[index])

    with concurrent.futures.ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(work, range(STREAMS)))


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_graph_can_capture_the_first_call_of_a_process(device, name):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, __file__, name]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def use_up_memory(device):
    """Forbids PyTorch more memory from the driver, and takes what it has cached."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9)
    held, size = [], 2**30
    while size >= 512:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device=device))
        except RuntimeError:
            size //= 2
    return held


@pytest.mark.parametrize("name", OPERATORS)
def test_running_out_of_memory_is_pytorchs_error_and_the_next_call_works(device, name):
    call, operands, assert_same = prepare(name, device)
    expected = call(operands)
    gc.collect()
    held = use_up_memory(device)
    try:
        with pytest.raises(getattr(torch.cuda, "OutOfMemoryError", RuntimeError), match="out of memory"):
            call(operands)
    finally:
        held.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_same(call(operands), expected)


@pytest.mark.parametrize("name", OPERATORS)
def test_ten_thousand_calls_leak_nothing(device, name):
    call, operands, _ = prepare(name, device)

    def use_after(calls):
        for _ in range(calls):
            call(operands)
        gc.collect()
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0], resident_bytes()

    (allocated, free, resident), (allocated_after, free_after, resident_after) = use_after(1000), use_after(10_000)
    assert (allocated_after, free_after) == (allocated, free)
    assert resident_after - resident < MEGABYTE


if __name__ == "__main__":
    capture_the_first_call(sys.argv[1])
