"""Hash maps of integer coordinates, and the kernel maps between them.

A coordinate is an int32 row (batch, x1 .. xD) in units of the finest grid: a map of tensor stride 4 holds multiples of
4. Maps are built on the device that holds the coordinates, and are repeatable.
"""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple, Sequence

from fatops import _native
from fatops._arguments import as_float, as_int, as_ints, backend_of, expect_array, expect_rank
from fatops._backend import Array
from fatops._offsets import MAX_DIMENSION, Displacements, displacements_of
from fatops._workspace import launch_with_workspace

_MAX_POINTS = 2**29
MAX_CORNER_AXES = 16


def scaled_stride(tensor_stride: Sequence[int], stride: Any, transposed: bool) -> tuple[int, ...]:
    """The tensor stride after a convolution."""
    pairs = list(zip(tensor_stride, as_ints("stride", stride, len(tensor_stride), 1)))
    if not transposed:
        return tuple(as_int("the tensor stride times stride", own * step) for own, step in pairs)
    if any(own % step for own, step in pairs):
        raise ValueError(f"stride must divide the tensor stride {list(tensor_stride)}, got {stride}")
    return tuple(own // step for own, step in pairs)


def _dimension_of(name: str, coordinates: Array) -> int:
    backend_of(name, coordinates)
    expect_rank(name, coordinates, 2, "[n, 1 + D]")
    dimension = coordinates.shape[1] - 1
    if not 1 <= dimension <= MAX_DIMENSION:
        raise ValueError(
            f"{name} must have a batch column and from 1 to {MAX_DIMENSION} spatial ones, "
            f"got shape {list(coordinates.shape)}"
        )
    return dimension


def _resolved(points: Array) -> Array:
    """PyTorch may hold a negation back, and DLPack would drop it."""
    return points.resolve_neg() if hasattr(points, "resolve_neg") else points


class CoordinateMap:
    """The unique rows of `coordinates` [n, 1 + D] (int32 or int64), in order of first occurrence, hashed.

    Building a map waits for the GPU once, to learn its size.

    Attributes:
        coordinates: int32 [rows, 1 + D].
        unique_index: int64 [rows], so that `self.coordinates == coordinates[unique_index]`.
        inverse: int64 [n], so that `coordinates == self.coordinates[inverse]`. In a strided map these two relate it to
            the finer map's rows; in a generated one to the pairs (row, offset), with -1 for those that were dropped.
        tensor_stride: D integers.
    """

    def __init__(self, coordinates: Array, tensor_stride: Any = 1) -> None:
        self._build(coordinates, as_ints("tensor_stride", tensor_stride, _dimension_of("coordinates", coordinates), 1))

    @classmethod
    def of_points(cls, points: Array, tensor_stride: Any = 1, voxel_size: Any = 1) -> CoordinateMap:
        """The cells that hold `points` [n, 1 + D] of any dtype: floor(x / voxel_size), rounded down to the stride.

        `voxel_size` is a number, or one for each axis. The division is fp32, or fp64 for fp64 and for integers.
        """
        dimension = _dimension_of("points", points)
        stride = as_ints("tensor_stride", tensor_stride, dimension, 1)
        is_list = hasattr(voxel_size, "__len__") and getattr(voxel_size, "ndim", 1) > 0
        sizes = [as_float("voxel_size", size) for size in (voxel_size if is_list else [voxel_size] * dimension)]
        if len(sizes) != dimension:
            raise ValueError(f"voxel_size must be a number or {dimension} of them, got {voxel_size!r}")
        return cls._of(points, stride, stride if any(step > 1 for step in stride) else None, voxel_size=sizes)

    def __len__(self) -> int:
        return self.coordinates.shape[0]

    def __repr__(self) -> str:
        return f"CoordinateMap({len(self)} rows, tensor_stride={list(self.tensor_stride)})"

    @property
    def dimension(self) -> int:
        return len(self.tensor_stride)

    def strided(self, stride: Any) -> CoordinateMap:
        """The cells of a grid `stride` times as coarse that hold a row: the output of a strided convolution."""
        if type(stride) is int and stride == 1:
            return self
        return self._coarsened(scaled_stride(self.tensor_stride, stride, transposed=False))

    def generated(
        self, kernel_size: Any = 3, stride: Any = 1, dilation: Any = 1, *, transposed: bool = False, offsets: Any = None
    ) -> CoordinateMap:
        """Every point that a kernel reaches from a row: the output of a convolution that expands its coordinates.

        If `transposed`, the tensor stride is divided by `stride`. Otherwise it is multiplied, and only points
        on the coarser grid stay.
        """
        result = scaled_stride(self.tensor_stride, stride, transposed)
        shifts = displacements_of(kernel_size, dilation, offsets, result if transposed else self.tensor_stride)
        return self._of(self.coordinates, result, None if transposed else list(result), shifts.rows)

    def pruned(self, keep: Array) -> CoordinateMap:
        """The rows where `keep` (bool or uint8 [rows]) is not 0, in their order."""
        backend = backend_of("coordinates", self.coordinates)
        expect_array(backend, "keep", keep)
        if str(keep.dtype).endswith("bool"):
            mask, keep = keep, backend.empty(keep, keep.shape, "uint8")
            keep[...] = mask
        return self._of(self.coordinates, self.tensor_stride, keep=keep)

    def locate(self, points: Array, exact: bool = False) -> Array:
        """int32 [n, 1]: the row whose cell holds each of `points` [n, 1 + D], or -1.

        If `exact`, positions are rounded down to integers, and not to multiples of the tensor stride.
        """
        return self._locate(points, [1] * self.dimension if exact else list(self.tensor_stride), None)[0]

    def corners(self, points: Array, dtype: Any) -> tuple[Array, Array]:
        """The rows (int32, or -1) at the corners of each point's cell, and their multilinear weights: [n, 2 ** D]."""
        as_int("the dimension for interpolation", self.dimension, 1, MAX_CORNER_AXES)
        if dtype is None:
            raise TypeError("dtype must be a floating-point type for the weights, got None")
        return self._locate(points, list(self.tensor_stride), dtype)

    def _coarsened(self, coarse: tuple[int, ...]) -> CoordinateMap:
        return self if coarse == self.tensor_stride else self._of(self.coordinates, coarse, list(coarse))

    def _locate(self, points: Array, cell: list[int], weight_dtype: Any) -> tuple[Array, Array]:
        backend = backend_of("coordinates", self.coordinates)
        expect_array(backend, "points", points)
        if points.ndim != 2 or points.shape[1] != 1 + self.dimension:
            shape = f"[n, {1 + self.dimension}], with the batch index first"
            raise ValueError(f"points must have shape {shape}, got {list(points.shape)}")
        rows = backend.empty(points, (points.shape[0], 1 if weight_dtype is None else 2**self.dimension), "int32")
        weights = None if weight_dtype is None else backend.empty(points, rows.shape, weight_dtype)
        backend.launch(_native.locate_points, [_resolved(points), self.coordinates, self._table, cell], [rows, weights])
        return rows, weights

    @classmethod
    def _of(cls, *arguments: Any, **keywords: Any) -> CoordinateMap:
        result = cls.__new__(cls)
        result._build(*arguments, **keywords)
        return result

    def _build(
        self,
        source: Array,
        tensor_stride: Sequence[int],
        cell: list[int] | None = None,
        displacements: list[list[int]] | None = None,
        voxel_size: Sequence[float] = (),
        keep: Array | None = None,
    ) -> None:
        backend = backend_of("coordinates", source)
        points, columns = source.shape
        points = as_int("the number of points", points * len(displacements or [0]), 0, _MAX_POINTS)
        coordinates, inverse = (
            backend.empty(source, (points, columns), "int32"),
            backend.empty(source, (points,), "int64"),
        )
        table = backend.empty(coordinates, (_native.coordinate_table_size(points),))
        outputs = [coordinates, table, backend.empty(inverse, (points,)), inverse]
        rows = ctypes.c_int64()
        inputs = [_resolved(source) if voxel_size else source, cell, displacements, keep]
        kind = ("build_coordinate_map", columns, points.bit_length())
        address = ctypes.addressof(rows)
        launch_with_workspace(backend, kind, _native.build_coordinate_map, inputs, outputs, address, voxel_size)
        count = rows.value
        self.coordinates: Array = coordinates if count == points else coordinates[:count]
        self._table: Array = table
        self.unique_index: Array = outputs[2] if count == points else outputs[2][:count]
        self.inverse: Array = inverse
        self.tensor_stride = tuple(tensor_stride)


class NeighborTable(NamedTuple):
    neighbors: Array
    order: Array
    mirrored: bool


def _find_neighbors(rows: CoordinateMap, among: CoordinateMap, displacements: list[list[int]]) -> NeighborTable:
    backend = backend_of("coordinates", rows.coordinates)
    count, volume = len(rows), len(displacements)
    neighbors = backend.empty(rows.coordinates, (count, volume))
    order = backend.empty(rows.coordinates, (count,))
    inputs = [rows.coordinates, among.coordinates, among._table, displacements]
    kind = ("find_neighbors", volume, count.bit_length())
    launch_with_workspace(backend, kind, _native.find_neighbors, inputs, [neighbors, order])
    return NeighborTable(neighbors, order, False)


class _Links:
    """The arrays behind a kernel map and its transpose. Side 0 is the finer map; the kernel sits on side 1."""

    def __init__(self, fine: CoordinateMap, coarse: CoordinateMap, displacements: Displacements) -> None:
        self.maps = (fine, coarse)
        self.displacements = displacements
        self.tables: list[NeighborTable | None] = [None, None]
        self.pairs: tuple[Array, Array, Array] | None = None

    def table(self, side: int) -> NeighborTable:
        """For each row of `side`, its neighbours on the other."""
        table = self.tables[side]
        if table is None:
            fine, coarse = self.maps
            if side == 1:
                table = _find_neighbors(coarse, fine, self.displacements.rows)
            elif fine is coarse and self.displacements.symmetric:
                table = NeighborTable(*self.table(1)[:2], True)
            else:
                table = _find_neighbors(fine, coarse, self.displacements.negated)
            self.tables[side] = table
        return table

    def pair_lists(self) -> tuple[Array, Array, Array]:
        """Each offset's rows on side 0 and on side 1, and their number."""
        if self.pairs is None:
            neighbors = self.table(1).neighbors
            backend = backend_of("neighbors", neighbors)
            shape = (len(self.displacements.rows), min(map(len, self.maps)))
            lists = [
                backend.empty(neighbors, shape),
                backend.empty(neighbors, shape),
                backend.empty(neighbors, shape[:1]),
            ]
            kind = ("list_pairs", shape[0], shape[1].bit_length())
            launch_with_workspace(backend, kind, _native.list_pairs, [neighbors], lists)
            self.pairs = (lists[0], lists[1], lists[2])
        return self.pairs


class KernelMap:
    """Which row of `input` meets which row of `output` under each offset of a kernel. It needs no wait for the GPU.

    Output u reads the inputs at `u + offset * dilation * input.tensor_stride`. If `transposed`, input v instead adds to
    the outputs at `v + offset * dilation * output.tensor_stride`.

    Args:
        output: By default `input`, which gives a submanifold convolution.
        kernel_size, dilation: An integer, or one for each axis.
        offsets: [K, D], in place of the cube of `kernel_size`; see `kernel_offsets`.
        backward: Builds what the gradients need now. Otherwise it is built when first needed, which cannot be under
            `torch.compile`.
    """

    def __init__(
        self,
        input: CoordinateMap,
        output: CoordinateMap | None = None,
        kernel_size: Any = 3,
        dilation: Any = 1,
        *,
        transposed: bool = False,
        offsets: Any = None,
        backward: bool = True,
    ) -> None:
        output = input if output is None else output
        for name, value in (("input", input), ("output", output)):
            if not isinstance(value, CoordinateMap):
                raise TypeError(f"{name} must be a CoordinateMap, got {type(value).__name__}")
        if type(output.coordinates) is not type(input.coordinates) or output.dimension != input.dimension:
            kinds = [f"dimension {side.dimension} in {type(side.coordinates).__module__}" for side in (input, output)]
            raise ValueError(f"output must be like input, of {kinds[0]}, got {kinds[1]}")
        fine, coarse = (output, input) if transposed else (input, output)
        self._build(fine, coarse, displacements_of(kernel_size, dilation, offsets, fine.tensor_stride), transposed)
        if backward:
            self._backward_map()

    def __repr__(self) -> str:
        return f"KernelMap({len(self.input)} to {len(self.output)} rows, {self.volume} offsets)"

    @property
    def input(self) -> CoordinateMap:
        return self._links.maps[1 - self._output_side]

    @property
    def output(self) -> CoordinateMap:
        return self._links.maps[self._output_side]

    @property
    def volume(self) -> int:
        """K, the number of offsets."""
        return len(self._links.displacements.rows)

    @property
    def neighbors(self) -> Array:
        """int32 [output rows, K]: the input row under each offset, or -1. Do not write to it."""
        table = self._forward_table()
        return table.neighbors[:, list(range(self.volume - 1, -1, -1))] if table.mirrored else table.neighbors

    def pair_lists(self) -> tuple[Array, Array, Array]:
        """int32 `inputs`, `outputs` and `counts`: offset j joins inputs[j, i] to outputs[j, i] for i < counts[j]."""
        pairs = self._links.pair_lists()
        return pairs[1 - self._output_side], pairs[self._output_side], pairs[2]

    def transpose(self) -> KernelMap:
        """The map of the convolution that goes the other way. It shares this one's arrays."""
        other = object.__new__(type(self))
        other._links, other._output_side = self._links, 1 - self._output_side
        return other

    @classmethod
    def _of(cls, *arguments: Any) -> KernelMap:
        """For a manager, whose maps and windows are checked already."""
        result = cls.__new__(cls)
        result._build(*arguments)
        return result

    def _build(
        self, fine: CoordinateMap, coarse: CoordinateMap, displacements: Displacements, transposed: bool
    ) -> None:
        self._links = _Links(fine, coarse, displacements)
        self._output_side = 0 if transposed else 1
        self._forward_table()

    def _forward_table(self) -> NeighborTable:
        return self._links.tables[self._output_side] or self._links.table(self._output_side)

    def _backward_map(self) -> tuple[Any, ...]:
        """Whether the reverse table is mirrored, its two arrays, and the pairs' inputs, outputs and counts."""
        links, side = self._links, self._output_side
        neighbors, order, mirrored = links.tables[1 - side] or links.table(1 - side)
        pairs = links.pairs or links.pair_lists()
        return mirrored, neighbors, order, pairs[1 - side], pairs[side], pairs[2]
