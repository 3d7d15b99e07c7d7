"""What the layers share."""

from __future__ import annotations

from typing import Any, Sequence, Union

import torch

from fatops._for_dropins import as_int, as_ints

__all__ = ["MinkowskiModuleBase", "convert_to_int_list", "convert_to_int_tensor"]

StrideType = Union[int, Sequence[int], torch.Tensor]


class MinkowskiModuleBase(torch.nn.Module):
    pass


class Function:
    """Stands for one of the original's autograd functions. `apply` is made of operators that have their gradients."""


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return as_ints("arg", arg, dimension)


def convert_to_int_tensor(arg: Any, dimension: int) -> torch.Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def prep_args(
    tensor_stride: Any, stride: Any, kernel_size: Any, dilation: Any, region_type: Any, D: int = -1
) -> tuple[Any, ...]:
    dimension = as_int("D", D, 1)
    sizes = (tensor_stride, stride, kernel_size, dilation)
    return (*(convert_to_int_tensor(value, dimension) for value in sizes), int(region_type))


def get_postfix(tensor: torch.Tensor) -> str:
    return "GPU" if tensor.is_cuda else "CPU"
