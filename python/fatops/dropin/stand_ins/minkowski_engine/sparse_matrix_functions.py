"""Products of a matrix in coordinate form with a dense one."""

from __future__ import annotations

from typing import Any

import torch

from fatops._for_dropins import as_index, as_int, expect_rank, expect_tensor
from fatops.sparse import RowLinks

from .MinkowskiCommon import Function

__all__ = ["MinkowskiSPMMAverageFunction", "MinkowskiSPMMFunction", "spmm", "spmm_average"]


def _links(name: str, index: torch.Tensor, count: int, rows: int, device: torch.device) -> RowLinks:
    expect_tensor(f"the {name} indices", index)
    if index.is_floating_point() and torch.equal(index.long().to(index.dtype), index):  # The original casts them.
        index = index.long()
    index = as_index(f"the {name} indices", index)
    if index.shape != (count,):
        raise ValueError(f"the {name} indices must have shape [{count}], got {list(index.shape)}")
    if count:
        lowest, highest = torch.stack([index.min(), index.max()]).tolist()
        if not 0 <= lowest <= highest < rows:
            raise ValueError(f"the {name} indices must be between 0 and {rows - 1}, got {lowest} to {highest}")
    return RowLinks.of_index(index.to(device), rows)


def reduce_pairs(
    features: torch.Tensor,
    inputs: torch.Tensor,
    outputs: torch.Tensor,
    output_rows: int,
    reduction: str,
    values: torch.Tensor | None = None,
) -> torch.Tensor:
    """Row `outputs[i]` of the result reduces `features[inputs[i]] * values[i]`."""
    expect_tensor("features", features)
    expect_rank("features", features, 2, "[rows, C]")
    expect_tensor("the input indices", inputs)
    read = _links("input", inputs, inputs.numel(), len(features), features.device)
    write = _links("output", outputs, inputs.numel(), as_int("the output's rows", output_rows, 0), features.device)
    if values is not None:
        expect_tensor("vals", values)
        if values.numel() != inputs.numel():
            raise ValueError(f"vals must have shape [{inputs.numel()}], like the indices, got {list(values.shape)}")
        read = RowLinks(read.targets, read.target_rows, values.contiguous().view(-1, 1))
    return write.scatter(read.gather(features), reduction)


def _checked_rows(size: Any, mat: torch.Tensor) -> int:
    expect_tensor("mat", mat)
    expect_rank("mat", mat, 2, "[rows, C]")
    if not hasattr(size, "__len__") or len(size) != 2 or size[1] != len(mat):
        raise ValueError(f"size must be [rows, {len(mat)}], with a column for each row of mat, got {size!r}")
    return size[0]


def spmm(
    rows: torch.Tensor,
    cols: torch.Tensor,
    vals: torch.Tensor,
    size: Any,
    mat: torch.Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> torch.Tensor:
    """Only `mat` gets a gradient."""
    return reduce_pairs(mat, cols, rows, _checked_rows(size, mat), "sum", vals)


def spmm_average(
    rows: torch.Tensor, cols: torch.Tensor, size: Any, mat: torch.Tensor, cuda_spmm_alg: int = 1
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The mean of each row's entries, and the matrix that takes it: int32 indices [2, n], sorted by row, and values."""
    result = MinkowskiSPMMAverageFunction.apply(rows, cols, size, mat)
    ordered, order = rows.to(mat.device).long().sort(stable=True)
    values = 1 / ordered.bincount()[ordered].double()
    return result, torch.stack([ordered, cols.to(mat.device).long()[order]]).int(), values.to(mat.dtype)


class MinkowskiSPMMFunction(Function):
    apply = staticmethod(spmm)


class MinkowskiSPMMAverageFunction(Function):
    @staticmethod
    def apply(
        rows: torch.Tensor, cols: torch.Tensor, size: Any, mat: torch.Tensor, cuda_spmm_alg: int = 1
    ) -> torch.Tensor:
        return reduce_pairs(mat, cols, rows, _checked_rows(size, mat), "mean")
