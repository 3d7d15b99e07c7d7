"""What the stand-ins for DCNv1 and DCNv2 share."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence, TypeVar, cast

import torch
from torch import Tensor

from fatops._for_dropins import DEFORM_CONV, as_int, expect_floats, run_into
from fatops.dropin._buffers import expect_beside, expect_shape

_Method = TypeVar("_Method", bound=Callable[..., Any])


class ArgumentError(ValueError, RuntimeError):
    """fatops raises the first for a bad argument. The originals raise the second, and their callers expect it."""


def _raising_like_the_originals(method: _Method) -> _Method:
    @functools.wraps(method)
    def run(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except ValueError as error:
            raise ArgumentError(*error.args) from None

    return cast(_Method, run)


class Convolution:
    """One call of an extension. It states the window and the groups, which `deform_conv2d` reads from the shapes.

    `sizes` are the window, the stride, the padding and the dilation, each as height and then width.
    """

    @_raising_like_the_originals
    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        sizes: Sequence[int],
        group: int,
        deformable_group: int,
    ) -> None:
        expect_floats("input", input, 4, "[N, C, H, W]")
        expect_floats("offset", offset, 4, "[N, 2 * G * K, output height, output width]")
        expect_floats("weight", weight, 4, "[O, C / group, kh, kw]")
        if weight.shape[2:] != tuple(sizes[:2]):
            raise ValueError(f"weight must have a window of {list(sizes[:2])}, got shape {list(weight.shape)}")
        channels = as_int("group", group, 1) * weight.shape[1]
        if input.shape[1] != channels:
            raise ValueError(f"input must have {channels} channels for group={group}, got {input.shape[1]}")
        channels = 2 * as_int("deformable_group", deformable_group, 1) * sizes[0] * sizes[1]
        if offset.shape[1] != channels:
            raise ValueError(
                f"offset must have {channels} channels for deformable_group={deformable_group}, got {offset.shape[1]}"
            )
        self._operands = {"input": input, "offset": offset, "weight": weight, "bias": bias, "mask": mask}
        self._geometry = (sizes[2:4], sizes[4:6], sizes[6:])

    @_raising_like_the_originals
    def result(self) -> Tensor:
        with torch.no_grad():
            return DEFORM_CONV(*self._operands.values(), *self._geometry)

    @_raising_like_the_originals
    def write_result(self, output: Tensor) -> None:
        run_into("deform_conv2d", (*self._operands.values(), *self._geometry), output)

    @_raising_like_the_originals
    def gradients(self, grad_output: Tensor, *names: str) -> list[Tensor]:
        """Of the operands with these names."""
        found = {name: self._room_for(name) for name in names}
        self._differentiate(grad_output, found)
        return list(found.values())

    @_raising_like_the_originals
    def write_gradients(self, grad_output: Tensor, buffers: dict[str, Tensor], scale: float = 1) -> None:
        """Overwrites the buffers for `offset` and `mask`, and adds `scale` times their gradients to the others."""
        terms = {name: self._room_for(name) for name in buffers if name not in ("offset", "mask")}
        for name, term in terms.items():
            expect_floats(f"grad_{name}", buffers[name])
            expect_shape(f"grad_{name}", buffers[name], term.shape)
            expect_beside(f"grad_{name}", buffers[name], name, term)
        self._differentiate(grad_output, {**buffers, **terms})
        for name, term in terms.items():
            buffers[name].detach().add_(term, alpha=scale)

    def _room_for(self, name: str) -> Tensor:
        operand: Any = self._operands[name]
        expect_floats(name, operand)
        return torch.empty_like(operand)

    def _differentiate(self, grad_output: Tensor, results: dict[str, Tensor]) -> None:
        input, offset, weight, _, mask = self._operands.values()
        bias_dtype = results["bias"].dtype if "bias" in results else None
        arguments = (grad_output, input, offset, weight, mask, *self._geometry, bias_dtype)
        run_into("deform_conv2d_backward", arguments, *map(results.get, self._operands))
