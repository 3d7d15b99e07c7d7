"""The original's description of a window."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch

from fatops._for_dropins import as_int, as_ints
from fatops.sparse import Window

from ._enums import RegionType
from .MinkowskiCommon import MinkowskiModuleBase

__all__ = ["KernelGenerator", "KernelRegion", "convert_region_type", "get_kernel_volume"]


class KernelRegion(NamedTuple):
    kernel_size: Any
    kernel_stride: Any
    kernel_dilation: Any
    region_type: Any
    offset: Any
    D: int


class KernelGenerator:
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: Any = -1,
    ) -> None:
        region_type = RegionType(as_int("region_type", region_type, 0, len(RegionType.__members__) - 1))
        self.dimension = as_int("dimension", dimension, 1, 1023)
        self.kernel_size = as_ints("kernel_size", kernel_size, self.dimension)
        self.kernel_stride = as_ints("stride", stride, self.dimension)
        self.kernel_dilation = as_ints("dilation", dilation, self.dimension)
        self.region_type = region_type
        self.region_offsets = torch.empty(0, dtype=torch.int32) if region_offsets is None else region_offsets
        self.axis_types = axis_types
        self.expand_coordinates = expand_coordinates
        self.requires_strided_coordinates = set(self.kernel_stride) == {1}
        self.kernel_volume = self.window().volume

    def __repr__(self) -> str:
        return f"KernelGenerator({self.window()}, region_type={self.region_type}, dimension={self.dimension})"

    def window(self) -> Window:
        region = "cross" if self.region_type == RegionType.HYPER_CROSS else "cube"
        offsets = self.region_offsets if self.region_type == RegionType.CUSTOM else None
        return Window(self.dimension, self.kernel_size, self.kernel_stride, self.kernel_dilation, region, offsets)

    def get_kernel(self, tensor_stride: Any, is_transpose: bool) -> tuple[RegionType, torch.Tensor, int]:
        offsets = [] if self.region_type == RegionType.HYPER_CUBE else self.window().offsets
        return self.region_type, torch.tensor(offsets, dtype=torch.int32), self.kernel_volume


def get_kernel_volume(region_type: Any, kernel_size: Any, region_offset: Any, axis_types: Any, dimension: int) -> int:
    return KernelGenerator(kernel_size, 1, 1, False, region_type, region_offset, dimension=dimension).kernel_volume


def convert_region_type(
    region_type: Any,
    tensor_stride: Any,
    kernel_size: Any,
    up_stride: Any,
    dilation: Any,
    region_offset: Any,
    axis_types: Any,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, torch.Tensor, int]:
    """As `KernelGenerator.get_kernel`."""
    generator = KernelGenerator(kernel_size, 1, dilation, False, region_type, region_offset, dimension=dimension)
    return generator.get_kernel(tensor_stride, False)


def save_ctx(
    ctx: Any, kernel_generator: KernelGenerator, in_coords_key: Any, out_coords_key: Any, coordinate_manager: Any
) -> Any:
    ctx.kernel_generator, ctx.coordinate_manager = kernel_generator, coordinate_manager
    ctx.in_coordinate_map_key, ctx.out_coordinate_map_key = in_coords_key, out_coords_key
    return ctx


def generator_of(
    given: KernelGenerator | None, kernel_size: Any, stride: Any, dilation: Any, dimension: Any, expand: bool = False
) -> KernelGenerator:
    """A layer's own generator. One that is given is copied, since whether to expand is the layer's choice."""
    if given is None:
        return KernelGenerator(kernel_size, stride, dilation, expand_coordinates=expand, dimension=dimension)
    if not isinstance(given, KernelGenerator):
        raise TypeError(f"kernel_generator must be a KernelGenerator, got {type(given).__name__}")
    if dimension not in (None, -1, given.dimension):
        raise ValueError(f"dimension must be the kernel generator's, {given.dimension}, got {dimension}")
    generator = copy.copy(given)
    generator.expand_coordinates = expand
    return generator


class WindowedLayer(MinkowskiModuleBase):
    kernel_generator: KernelGenerator

    def _keep(self, generator: KernelGenerator) -> None:
        self.kernel_generator = generator
        self.dimension = generator.dimension

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of the original's layer has only the generator."""
        if "window" not in state:
            generator = state["kernel_generator"]
            state = {**state, "window": generator.window(), "expand": generator.expand_coordinates}
        super().__setstate__(state)
