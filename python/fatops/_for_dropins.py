"""What the drop-ins need beyond the public API. It is the only private module that they may import."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fatops._arguments import as_finite, as_float, as_int, as_ints, expect_rank
from fatops._backends.description import DEFINITIONS, widened
from fatops._backends.onnx_export import export_into, refuse_onnx_export
from fatops._backends.pytorch import TORCH, call, checked_in_full
from fatops._backends.tensor_checks import expect_floats, expect_tensor
from fatops._backends.tracing import is_compiling, is_exporting_onnx, is_tracing, is_transforming, route
from fatops._cached.with_torch import CachedTensors, is_differentiated
from fatops._coordinates import MAX_CORNER_AXES
from fatops._offsets import Displacements
from fatops._ops import convolution, image_groups, modulation
from fatops._ops.dcn import V3_BACKWARD as DCNV3_BACKWARD
from fatops._ops.dcn import V4_BACKWARD as DCNV4_BACKWARD
from fatops._ops.deform_attn import attention_gradients
from fatops._ops.deform_conv import FORWARD as DEFORM_CONV
from fatops._ops.points import expect_counts
from fatops._ops.reduce_rows import GROUP_LINKS
from fatops._ops.reduce_rows import WITH_RECORD as REDUCE_WITH_RECORD
from fatops._ops.upfirdn2d import centred_padding, filter_size, parse_factors, parse_padding, upsampling_gain
from fatops.sparse._cache import Family, Stride
from fatops.sparse._checks import as_index, as_numbers
from fatops.sparse._data import as_positions, as_tensor
from fatops.sparse._dense import as_corner, dense_index, dense_rows, expect_dense, grid_coordinates
from fatops.sparse._fused import fused_block
from fatops.sparse._inner import RELU, is_unobserved
from fatops.sparse._layers import activate
from fatops.sparse._links import winning_rows
from fatops.sparse._manager import expect_name
from fatops.sparse._naming import Naming
from fatops.sparse._site_layers import Tail, convolve_sites, dense_sites, expect_shape, multiply_rows, reduce_sites
from fatops.sparse._sites import (
    GridStep,
    Located,
    Route,
    SiteRows,
    Sites,
    ascending_order,
    planned,
    reached_sites,
    sorted_sites,
)
from fatops.sparse._tensor import (
    Rows,
    Self,
    expect_features,
    expect_kind,
    expect_one_manager,
    expect_points,
    expect_same_rows,
)

__all__ = [
    "DCNV3_BACKWARD",
    "DCNV4_BACKWARD",
    "DEFORM_CONV",
    "GROUP_LINKS",
    "MAX_CORNER_AXES",
    "REDUCE_WITH_RECORD",
    "RELU",
    "CachedTensors",
    "Displacements",
    "Family",
    "GridStep",
    "Located",
    "Naming",
    "Route",
    "Rows",
    "Self",
    "SiteRows",
    "Sites",
    "Stride",
    "Tail",
    "activate",
    "as_corner",
    "as_finite",
    "as_float",
    "as_index",
    "as_int",
    "as_ints",
    "as_numbers",
    "as_positions",
    "as_tensor",
    "ascending_order",
    "attention_gradients",
    "centred_padding",
    "checked_arguments",
    "convolution",
    "convolve_sites",
    "dense_index",
    "dense_rows",
    "dense_sites",
    "expect_counts",
    "expect_dense",
    "expect_features",
    "expect_floats",
    "expect_kind",
    "expect_name",
    "expect_one_manager",
    "expect_points",
    "expect_rank",
    "expect_same_rows",
    "expect_shape",
    "expect_tensor",
    "export_into",
    "filter_size",
    "fused_block",
    "grid_coordinates",
    "image_groups",
    "is_compiling",
    "is_differentiated",
    "is_exporting_onnx",
    "is_tracing",
    "is_transforming",
    "is_unobserved",
    "modulation",
    "multiply_rows",
    "parse_factors",
    "parse_padding",
    "planned",
    "reached_sites",
    "reduce_sites",
    "refuse_onnx_export",
    "run_into",
    "sorted_sites",
    "upsampling_gain",
    "widened",
    "winning_rows",
]


def checked_arguments(operator: str, *arguments: Any) -> tuple[Any, ...]:
    """Checks a call of a described operator without running it. Returns its arguments, with the defaults filled in."""
    return checked_in_full(DEFINITIONS[operator], arguments)


def run_into(operator: str, arguments: tuple[Any, ...], *outputs: Tensor | None, resize: bool = False) -> None:
    """Runs a described operator into the caller's tensors, with no autograd history. None leaves an output out."""
    op = DEFINITIONS[operator]
    # The checks below take longer than a small kernel. They are repeated natively, and only word the errors better.
    if not resize and not is_compiling() and route(op.floating, op.floating, arguments) is not None:
        try:
            return TORCH.run_into(op, arguments, outputs)
        except (TypeError, ValueError):
            pass
    if is_exporting_onnx():
        results = call(op, *arguments)
        for output, result in zip(outputs, results if len(op.outputs) > 1 else [results]):
            if output is not None:
                export_into(output, result.detach(), resize)
        return None
    given = [item.resolve_neg() if isinstance(item, Tensor) else item for item in TORCH.checked(op, arguments)]
    for operand, output in zip(op.outputs, outputs):
        TORCH.expect_array(operand.name, output, operand.is_optional)
    if resize and op.shapes is not None:
        expect_rank(op.inputs[0].name, given[0], 4, "[N, C, H, W]")
        for output, result in zip(outputs, op.shapes(*given)):
            if output is not None and result is not None:
                output.resize_(result.shape)
    return TORCH.run_into(op, tuple(given), outputs)
