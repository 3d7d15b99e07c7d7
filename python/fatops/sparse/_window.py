"""The geometry of a convolution or a pooling."""

from __future__ import annotations

import functools
from typing import Any

from fatops._arguments import as_int, as_ints
from fatops._coordinates import scaled_stride
from fatops._offsets import Displacements, as_offsets, cube_displacements, kernel_offsets

# Every step has a new manager, and asks the same questions of its windows.
_scaled_stride = functools.lru_cache(maxsize=256)(scaled_stride)


class Window:
    """Which cells a layer reads, and how much it coarsens the grid. It must not be changed once it is made.

    Args:
        kernel_size, stride, dilation: An integer, or one for each axis.
        region: "cube" or "cross"; see `fatops.kernel_offsets`.
        offsets: [K, dimension], in place of `kernel_size` and `region`.
    """

    def __init__(
        self,
        dimension: int = 3,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        region: str = "cube",
        offsets: Any = None,
    ) -> None:
        self.dimension = as_int("dimension", dimension, 1, 1023)
        self.stride = tuple(as_ints("stride", stride, dimension, 1))
        self.dilation = tuple(as_ints("dilation", dilation, dimension, 1))
        self.kernel_size = tuple(as_ints("kernel_size", kernel_size, dimension, 1)) if offsets is None else None
        self.offsets = (
            kernel_offsets(kernel_size, dimension, region) if offsets is None else as_offsets(offsets, dimension)
        )
        self.volume = len(self.offsets)
        self.is_cube = offsets is None and region == "cube"
        self.is_pointwise = self.volume == 1 and set(self.stride) == {1} and not any(self.offsets[0])
        self.tiles = self.kernel_size == self.stride
        """Whether a pooling reads exactly the cells of the coarser grid."""
        # Layers find their maps by these at every call, and a string remembers its hash.
        self.pattern = f"{self.offsets}{self.dilation}"
        self.signature = f"{self.pattern}{self.stride}"

    def __repr__(self) -> str:
        shape = f"kernel_size={list(self.kernel_size or ())}" if self.is_cube else f"{self.volume} offsets"
        return f"{shape}, stride={list(self.stride)}, dilation={list(self.dilation)}"

    def output_stride(self, tensor_stride: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
        return _scaled_stride(tensor_stride, self.stride, transposed)

    def displacements(self, tensor_stride: tuple[int, ...]) -> Displacements:
        """The offsets on the finer of a layer's two grids."""
        if self.is_cube:
            return cube_displacements(self.kernel_size, self.dilation, tensor_stride)
        return Displacements(self.offsets, self.dilation, tensor_stride)

    def map_arguments(self) -> dict[str, Any]:
        """The keywords that describe this window to `KernelMap` and `CoordinateMap.generated`."""
        shape = {"kernel_size": self.kernel_size} if self.is_cube else {"offsets": self.offsets}
        return {"dilation": self.dilation, **shape}
