"""Prints the microseconds that small eager calls take, which the host decides: the best of several batches' means."""

from __future__ import annotations

import argparse
import json
import time
from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import fatops


class Negate(torch.autograd.Function):
    """The least that any Python `Function` costs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.neg()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.neg()


class Spy(TorchFunctionMode):
    """Learns the call of `torch.ops.fatops` that a function makes under a compiler."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if str(function).startswith("fatops."):
            self.call = lambda: function(*arguments)
        return function(*arguments, **(keywords or {}))


def small_calls(device: str) -> dict[str, tuple[Callable[..., Tensor], list[Tensor]]]:
    """Functions with their differentiable operands. On the CPU they are tiny, so that the kernels take no time."""
    on_gpu = device != "cpu"
    side, queries, channels, rows = (8, 100, 32, 2000) if on_gpu else (2, 1, 4, 2)

    def draw(*shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.rand(shape, device=device) for shape in shapes]

    levels, heads = [(side, side), (side // 2, side // 2)], 8 if on_gpu else 1
    shapes, starts = torch.tensor(levels, device=device), torch.tensor([0, side * side], device=device)
    value, samples = (1, side * side * 5 // 4, heads, channels), (1, queries, heads, 2, 4)
    cells = torch.nn.functional.pad(torch.ones(16, 16, 16).nonzero()[torch.randperm(4096)[:rows]], [1, 0])
    kernel_map = fatops.KernelMap(fatops.CoordinateMap(cells.to(device)))
    image, flow, features = (1, 1, side, side), (1, 2, side, side), (4, 512) if on_gpu else (1, 4)
    blur, taps = draw((4, 4), (12,) if on_gpu else (2,))
    return {
        "torch.add": (torch.add, draw(features, features)),
        "neg in a Function": (Negate.apply, draw(features)),
        "bias_act": (lambda x, b: fatops.bias_act(x, b, act="lrelu"), draw(features, features[1:])),
        "attention": (
            lambda value, at, weights: fatops.ms_deform_attn(value, shapes, starts, at, weights),
            draw(value, (*samples, 2), samples),
        ),
        "sparse_conv": (
            lambda x, weight: fatops.sparse_conv(x, weight, kernel_map),
            draw((rows, channels), (27, channels, channels)),
        ),
        "attention, levels in a list": (
            lambda value, at, weights: fatops.ms_deform_attn(value, levels, None, at, weights),
            draw(value, (*samples, 2), samples),
        ),
        "fused attention": (
            lambda value, *others: fatops.ms_deform_attn_fused(value, shapes, starts, *others),
            draw(value, (1, queries, 2, 2), (*samples, 2), samples),
        ),
        "upfirdn2d": (lambda x: fatops.upfirdn2d(x, blur, padding=[2, 1, 2, 1]), draw(image)),
        "upsample2d": (lambda x: fatops.upsample2d(x, blur), draw(image)),
        "filtered_lrelu": (
            lambda x, b: fatops.filtered_lrelu(x, taps, taps, b, up=2, down=2, padding=len(taps) - 1),
            draw(image, (1,)),
        ),
        "flow_projection": (fatops.flow_projection, draw(flow)),
        "filter_interpolation": (fatops.filter_interpolation, draw(image, flow, (1, 16, side, side))),
        "correlation": (lambda a, b: fatops.correlation(a, b, 4 if on_gpu else 1), draw(image, image)),
    }


def microseconds(call: Callable[[], Any], device: str, batches: int, calls: int) -> float:
    times = []
    for _ in range(batches):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append(time.perf_counter() - start)
        if device != "cpu":
            torch.cuda.synchronize()
    return min(times) / calls * 1e6


def forms_of(function: Callable[..., Tensor], operands: list[Tensor]) -> dict[str, Callable[[], Any]]:
    leaves = [operand.clone().requires_grad_() for operand in operands]
    grad = torch.ones_like(function(*operands))
    forms = {
        "no gradient": lambda: function(*operands),
        "recording": lambda: function(*leaves),
        "with backward": lambda: torch.autograd.grad(function(*leaves), leaves, grad),
    }
    with Spy() as spy:
        function(*operands)
    return {**forms, "torch.ops": spy.call} if hasattr(spy, "call") else forms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batches", type=int, default=7)
    parser.add_argument("--calls", type=int, default=100, help="in a batch (default: %(default)s)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.autograd.set_multithreading_enabled(False)
    results = {
        name: {
            form: round(microseconds(call, options.device, options.batches, options.calls), 1)
            for form, call in forms_of(*given).items()
        }
        for name, given in small_calls(options.device).items()
    }
    print(json.dumps(results) if options.json else "\n".join(f"{name:28} {row}" for name, row in results.items()))


if __name__ == "__main__":
    main()
