"""Batch norms whose output is written only when it is needed, so that a following sum and activation can join it.

A model calls these as three layers, and must not be able to tell:

- The norm's call does everything that involves the module at once: it measures the batch, updates the running
  statistics and copies the parameters. Only the pass that writes the output waits.
- That pass reads the input and the residual, so both must be sealed: results of layers that nothing outside this
  package has been given. Asking for sealed features first writes every output that still waits on them.
- A sum or an activation joins only in the modes of the norm's own call, and only on the default stream. While
  gradients are recorded it must also be in place: otherwise the norm's own output stays within the model's reach, and
  has to lie on the gradient's path.
- Any other use of the output writes it as the norm's call would have, and that module does not wait again.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple, Tuple

import torch
from torch import Tensor

from fatops._backends.tracing import is_compiling, is_watched, may_hook_saved_tensors, raw_stream
from fatops._cached.with_torch import CachedTensors
from fatops.sparse._batch_norm import NormCall
from fatops.sparse._inner import LINEAR, Activation

Modes = Tuple[bool, bool]
"""Whether gradients are recorded, and whether this is inference mode."""

# Waiting costs the host more than a sum and a ReLU do. With gradients it also saves a node, and keeping their results.
_MIN_ELEMENTS_WITHOUT_GRADIENTS = 2**22
_read_directly: weakref.WeakSet[Any] = weakref.WeakSet()


class Seal:
    """Shared by the sparse tensors that hold one array of features."""

    is_intact = True
    readers: tuple[weakref.ref[Any], ...] = ()
    """The sparse tensors whose outputs may still be waiting to be computed from it."""

    @staticmethod
    def of(features: Tensor) -> Seal | None:
        """For a new array. None if it may belong to a CUDA graph, whose replays would write to it unnoticed."""
        return None if is_compiling() or (features.is_cuda and raw_stream(features.get_device())) else Seal()

    def add_reader(self, reader: Any) -> None:
        self.readers = (*(known for known in self.readers if known() is not None), weakref.ref(reader))


def _current_modes(features: Tensor) -> Modes | None:
    """None if no output may wait or join here."""
    if is_watched() or (features.is_cuda and raw_stream(features.get_device())):
        return None
    if torch.is_grad_enabled():
        # A checkpoint counts what is saved inside its function, so no saving may move across its edge.
        return None if may_hook_saved_tensors() else (True, torch.is_inference_mode_enabled())
    return False, torch.is_inference_mode_enabled()


class Deferred(NamedTuple):
    """What remains to be done to a norm's input. It never changes, so several threads may read one output."""

    module: Any
    call: NormCall
    modes: Modes
    input: Tensor
    seal: Seal
    residual: Tensor | None = None

    @staticmethod
    def start(module: Any, call: NormCall, features: Tensor, seal: Seal | None) -> Deferred | None:
        """None if the output must be written now."""
        if not torch.is_grad_enabled() and features.numel() < _MIN_ELEMENTS_WITHOUT_GRADIENTS:
            return None
        if seal is None or not seal.is_intact or module in _read_directly:
            return None
        modes = _current_modes(features)
        if modes is None:
            return None
        call.measure(features)
        return Deferred(module, call, modes, features, seal)

    def may_join(self, in_place: bool) -> bool:
        return (in_place or not self.modes[0]) and self.modes == _current_modes(self.input)

    def output(self, activation: Activation) -> Tensor:
        for parameter in self.call.arrays[:2]:
            if parameter is not None and not parameter.requires_grad:  # It was learning when the norm was called.
                parameter.requires_grad_(True)
                try:
                    return self.output(activation)
                finally:
                    parameter.requires_grad_(False)
        return self.call.output(self.input, self.residual, activation)

    def traced_output(self) -> Tensor:
        output = self.call.output_by_torch(self.input)
        output = output if self.residual is None else output + self.residual
        return output if self.modes[0] else output.detach()

    def late_output(self) -> Tensor:
        """The output as the norm's call would have left it, whatever the modes and the stream are now."""
        _read_directly.add(self.module)
        return CachedTensors.complete(self._in_its_modes)

    def _in_its_modes(self) -> Tensor:
        records, is_inference = self.modes
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(records))
            if records and may_hook_saved_tensors():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
            if self.input.is_cuda and not CachedTensors.is_capturing(self.input):
                stream = torch.cuda.default_stream(self.input.device)
                stack.enter_context(torch.cuda.stream(stream))
                # Any stream that has waited for the norm's call may read the output, and none can be told to wait more.
                stack.callback(stream.synchronize)
            return self.output(LINEAR)
