"""Checks the implementations of one case against its reference, and times them."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from fatops.bench import results, timing
from fatops.bench.results import OURS, Row, rounded
from fatops.bench.workload import Implementation, Workload, allowing_tf32, size_in_bytes

_MAX_SETS = 48
_L2_MULTIPLE = 4  # The cache does not evict in order, so the sets together must be well above its size.


class WrongAnswerError(Exception):
    """An implementation disagrees with the reference."""


class Measurer:
    """Holds what the rows of one case share: the reference's answers and the copies of the operands."""

    def __init__(self, workload: Workload, context: dict[str, Any]) -> None:
        self.workload = workload
        self._context = context
        self._expected, self._grad_output = self._reference_answers()
        count, self._cold = self._number_of_sets()
        self._sets = [self._leaves(workload.operands)]
        self._sets += [self._leaves([operand.clone() for operand in workload.operands]) for _ in range(count - 1)]

    def measure(self, implementation: Implementation, pass_name: str) -> Row:
        workload, device = self.workload, self.workload.device
        with workload.settings(), timing.on_default_stream(device, implementation.needs_default_stream):
            call = self._backward(implementation) if pass_name == "backward" else self._forward(implementation)
            error = self._check(call(0), implementation.name, pass_name)
            extra_bytes = peak_extra_bytes(call) if device.type == "cuda" else None
            run = self._rotating(call)
            wall = timing.wall_time(run, device)
            taken = timing.gpu_time(run, device, implementation.method, wall, len(self._sets))

        cost = workload.cost(pass_name)
        rates = self._context["flop_per_second"]
        seconds = max(
            cost.bytes / self._context["copy_bytes_per_second"],
            cost.flop / rates.get(workload.arithmetic, rates["fp32"]),
        )
        row = results.new_row(workload.case.name, pass_name, implementation.name)
        row.update(
            iterations=taken.calls,
            real_time=rounded(taken.median),
            cpu_time=rounded(wall.median),
            spread=round(taken.spread, 3),
            method=taken.method,
            cache="cold" if self._cold else "warm",
            relative_error=rounded(error, 2),
        )
        if extra_bytes is not None:
            row["peak_extra_bytes"] = extra_bytes
        if implementation.name == OURS:
            row.update(cost._asdict(), floor_time=rounded(seconds * 1e6), **workload.sizes)
            row["label"] = self._context["images"][workload.case.operator]
        return row

    def _leaves(self, operands: Sequence[Tensor]) -> list[Tensor]:
        wanted = self.workload.differentiable
        return [operand.detach().requires_grad_(index in wanted) for index, operand in enumerate(operands)]

    def _gradients(self, output: Tensor, leaves: Sequence[Tensor], grad_output: Tensor) -> Sequence[Tensor]:
        wanted = [leaves[index] for index in self.workload.differentiable]
        return torch.autograd.grad(output, wanted, grad_output, retain_graph=True)

    def _reference_answers(self) -> tuple[dict[str, Sequence[Tensor]], Any]:
        """The results of each pass, and the output's gradient for which those of the backward pass hold."""
        workload = self.workload
        leaves = self._leaves([item.float() if item.is_floating_point() else item for item in workload.operands])
        with allowing_tf32(torch.backends.cudnn, False), allowing_tf32(torch.backends.cuda.matmul, False):
            output = workload.reference(*leaves)
            if not workload.differentiable:
                return {workload.case.passes[0]: [workload.comparable(output)]}, None
            grad_output = workload.normal(output.shape, workload.dtype)
            if workload.case.parameters.get("channels_last"):
                grad_output = grad_output.contiguous(memory_format=torch.channels_last)
            gradients = self._gradients(output, leaves, grad_output.float())
        return {"forward": [output.detach()], "backward": gradients}, grad_output

    def _number_of_sets(self) -> tuple[int, bool]:
        """How many copies of the operands the calls go through, and whether that keeps them out of the L2 cache."""
        if self.workload.device.type != "cuda" or not self.workload.rotates_inputs:
            return 1, False
        moved, l2_bytes = self.workload.cost("forward").bytes, self._context["l2_bytes"]
        if _MAX_SETS * moved < l2_bytes:
            return 1, False
        return min(max(math.ceil(_L2_MULTIPLE * l2_bytes / moved), 2), _MAX_SETS), True

    def _forward(self, implementation: Implementation) -> Callable[[int], Sequence[Any]]:
        function, sets = implementation.function, self._sets
        return lambda index: (function(*sets[index]),)

    def _backward(self, implementation: Implementation) -> Callable[[int], Sequence[Any]]:
        """The backward pass alone: each set's forward pass runs once, here."""
        outputs = [implementation.function(*leaves) for leaves in self._sets]
        grads = [self._grad_output.to(output.dtype, copy=True) for output in outputs]
        return lambda index: self._gradients(outputs[index], self._sets[index], grads[index])

    def _rotating(self, call: Callable[[int], Sequence[Any]]) -> timing.Run:
        count = len(self._sets)
        # A result that is dropped at once gives its memory, warm in the cache, to the next call.
        keep = self._cold and self.workload.rotates_outputs
        turns = itertools.cycle(range(count))

        def run(calls: int) -> None:
            kept: list[Any] = [None] * count
            for index in itertools.islice(turns, calls):
                if keep:
                    kept[index] = call(index)
                else:
                    call(index)

        return run

    def _check(self, answers: Sequence[Any], implementation: str, pass_name: str) -> float:
        """The largest relative L2 error of a pass's results."""
        limits = self.workload.tolerances(pass_name, implementation)
        return max(
            check_answer(f"result {index}", self.workload.comparable(answer), expected, limit)
            for index, (answer, expected, limit) in enumerate(zip(answers, self._expected[pass_name], limits))
        )


def check_answer(what: str, actual: Tensor, expected: Tensor, limit: float) -> float:
    """Returns the relative L2 error."""
    if actual.shape != expected.shape:
        raise WrongAnswerError(f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    error = ((actual - expected).square_().sum() / expected.square().sum()).sqrt().item()
    if not error <= limit:
        raise WrongAnswerError(f"{what} has a relative error of {error:.2g}, above {limit:.2g}")
    return error


def peak_extra_bytes(call: Callable[[int], Sequence[Any]]) -> int:
    """The most GPU memory that a call holds beyond its operands and the tensors that it returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    answers = [answer for answer in call(0) if isinstance(answer, Tensor)]
    return max(torch.cuda.max_memory_allocated() - before - size_in_bytes(*answers), 0)
