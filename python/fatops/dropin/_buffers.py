"""The tensors that an extension's caller allocates for its results."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from fatops._for_dropins import expect_tensor, export_into, is_exporting_onnx


def expect_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    expect_tensor(name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def fill(name: str, buffer: Tensor, values: Tensor) -> None:
    """`copy_` alone would broadcast."""
    expect_shape(name, buffer, values.shape)
    if is_exporting_onnx():
        export_into(buffer, values.detach())
    else:
        buffer.detach().copy_(values.detach())


def fill_start(name: str, buffer: Tensor, values: Tensor) -> None:
    """Fills the first rows."""
    expect_tensor(name, buffer)
    fill(name, buffer[: len(values)] if buffer.ndim else buffer, values)


def expect_boxes(columns: int, **boxes: Tensor) -> None:
    """The library would take another number of columns as another form of box."""
    for name, tensor in boxes.items():
        expect_tensor(name, tensor)
        if tensor.ndim != 2 or tensor.shape[1] != columns:
            raise ValueError(f"{name} must have shape [N, {columns}], got {list(tensor.shape)}")


def expect_beside(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} must be on {other.device}, like {other_name}, got {tensor.device}")
