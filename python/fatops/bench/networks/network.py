"""What every whole model tells the code that checks and times it."""

from __future__ import annotations

import contextlib
from typing import Callable, ContextManager

import torch
from torch import Tensor, nn

from fatops.bench.cases import Case
from fatops.bench.timing import captured, on_stream

Step = Callable[[], Tensor]
"""One inference, or one forward and backward pass. It returns the model's output."""


class Network:
    """One case's model and input. The constructor raises `ModuleNotFoundError` if a package that it needs is absent."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        self.sizes: dict[str, int] = {}
        """Facts about the input that the case's name does not give."""

    def implementations(self, pass_name: str) -> dict[str, Callable[[], Step]]:
        """A function for each implementation that builds its step. The others are checked against the first."""
        raise NotImplementedError

    def settings(self) -> ContextManager[object]:
        """PyTorch's global switches, where the model's own scripts change them."""
        return contextlib.nullcontext()

    def built(self, make: Callable[[], nn.Module]) -> nn.Module:
        """The model on the device, with the same random weights every time."""
        torch.manual_seed(0)
        return make().to(self.device)

    def step(self, model: nn.Module, forward: Step, pass_name: str, autocast: bool = False) -> Step:
        training = pass_name == "training"

        def run() -> Tensor:
            with torch.set_grad_enabled(training), torch.autocast(self.device.type, enabled=autocast):
                output = forward()
            if training:
                output.backward(output.detach())
                model.zero_grad(set_to_none=True)
            return output.detach()

        return run


def replayed(step: Step) -> Step:
    """`step` in a CUDA graph."""
    with on_stream(torch.cuda.Stream()):
        step()
        graph, output = captured(step)

    def replay(owner: Step = step) -> Tensor:  # The graph does not keep the weights alive.
        graph.replay()
        return output

    return replay
