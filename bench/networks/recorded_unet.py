"""Times MinkUNet34C in fp16, maps included: eager, recorded, and recorded in a CUDA graph.

    fatops run bench/networks/recorded_unet.py FILE[:VOXEL[:COPIES]] ...

Each copy of a cloud is turned by its own angle, since equal copies would flatter the sort of the rows.
"""

from __future__ import annotations

import argparse
import statistics
from typing import Callable

import torch
from sparse_unet import UNet, turned_copies

from fatops import sparse
from fatops.bench import timing

ROUNDS = 5


def peak_mebibytes(call: Callable[[], object]) -> float:
    """Above what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def compare(model: UNet, coordinates: torch.Tensor) -> None:
    device, half = coordinates.device, coordinates.is_cuda
    features = torch.randn(len(coordinates), 3, device=device)
    network = sparse.record(model, features, coordinates, torch.float16 if half else None)

    def eager() -> None:
        with torch.no_grad(), torch.autocast(device.type, enabled=half):
            model(features, coordinates)

    calls: dict[str, Callable[[], object]] = {"eager": eager, "recorded": lambda: network(features, coordinates)}
    if half:
        weights = sum(weight.numel() * weight.element_size() for weight in model.parameters())
        for (name, call), size in zip(calls.items(), (weights, network.weight_bytes)):
            print(f"  {name}: {peak_mebibytes(call):.0f} MiB at the peak, beside {size / 2**20:.0f} MiB of weights")
        capacity = [rows + rows // 8 for rows in network.count_rows(features, coordinates)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            network.run_padded(features, coordinates, capacity)
        calls["graph, with an eighth to spare"] = graph.replay
        calls["recorded, waiting for each frame"] = lambda: (network(features, coordinates), torch.cuda.synchronize())

    def milliseconds(call: Callable[[], object]) -> float:
        def run(count: int) -> None:
            for _ in range(count):
                call()

        return timing.steady_wall_time(run, device) / 1000

    # The host's speed drifts, so the ways take turns.
    rounds = [[milliseconds(call) for call in calls.values()] for _ in range(ROUNDS if half else 1)]
    for name, times in zip(calls, zip(*rounds)):
        print(f"  {name}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clouds", nargs="+", metavar="FILE[:VOXEL[:COPIES]]")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        given = [turned_copies(text) for text in parser.parse_args().clouds]
    except ValueError as error:
        parser.error(str(error))
    model = UNet(3, 20).to(device).eval()
    for name, cells in given:
        print(f"{name}, {len(cells)} voxels on {device}, in {'fp16' if device.type == 'cuda' else 'fp32'}")
        compare(model, torch.as_tensor(cells, device=device))


if __name__ == "__main__":
    main()
