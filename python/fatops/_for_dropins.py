"""What the drop-ins need beyond the public API. It is the only private module that they may import."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._arguments import as_float, as_int, as_ints, expect_rank
from fatops._backends.description import DEFINITIONS
from fatops._backends.pytorch import TORCH, checked_in_full
from fatops._backends.tensor_checks import expect_floats, expect_tensor
from fatops._backends.tracing import is_tracing, is_transforming
from fatops._ops.deform_attn import attention_gradients
from fatops._ops.upfirdn2d import centred_padding, filter_size, parse_factors, parse_padding

__all__ = [
    "as_float",
    "as_int",
    "as_ints",
    "attention_gradients",
    "centred_padding",
    "checked_arguments",
    "expect_floats",
    "expect_rank",
    "expect_tensor",
    "filter_size",
    "is_tracing",
    "is_transforming",
    "parse_factors",
    "parse_padding",
    "run_into",
]


def checked_arguments(operator: str, *arguments: Any) -> tuple[Any, ...]:
    """Checks a call of a described operator without running it. Returns its arguments, with the defaults filled in."""
    return checked_in_full(DEFINITIONS[operator], arguments)


def run_into(operator: str, arguments: tuple[Any, ...], *outputs: Tensor | None, resize: bool = False) -> None:
    """Runs a described operator into the caller's tensors, with no autograd history. None leaves an output out."""
    op = DEFINITIONS[operator]
    given = [item.resolve_neg() if isinstance(item, Tensor) else item for item in TORCH.checked(op, arguments)]
    for operand, output in zip(op.outputs, outputs):
        TORCH.expect_array(operand.name, output, operand.is_optional)
    if resize and op.shapes is not None:
        expect_rank(op.inputs[0].name, given[0], 4, "[N, C, H, W]")
        for output, result in zip(outputs, op.shapes(*given)):
            if output is not None and result is not None:
                output.resize_(result.shape)
    TORCH.run_into(op, tuple(given), outputs)
