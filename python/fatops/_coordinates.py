"""Hash maps of integer coordinates, and the kernel maps between them.

A coordinate is an int32 row (batch, x1 .. xD) in units of the finest grid: a map of tensor stride 4 holds multiples of
4. Maps are built on the device that holds the coordinates, and are repeatable. They never
change: every array that they hand out is a copy.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from fatops import _native
from fatops._arguments import Array, as_float, as_int, as_ints, expect_rank
from fatops._backends.operator import backend_of
from fatops._cached import Cached, cache_type
from fatops._offsets import MAX_DIMENSION, Displacements, displacements_of
from fatops._ops.coordinates import LOCATE_POINTS

MAX_CORNER_AXES = 16
_STATE = ("coordinates", "_table", "unique_index", "inverse", "tensor_stride")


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


class MapArrays(NamedTuple):
    coordinates: Array
    table: Array
    unique_index: Array
    inverse: Array


class NeighborTable(NamedTuple):
    neighbors: Array
    order: Array
    mirrored: bool


class ConvolutionOperands(NamedTuple):
    table: NeighborTable
    backward: tuple[Any, ...]
    """The table's neighbours; the reverse table's arrays; the pairs' inputs, outputs and counts; and whether the
    reverse table is mirrored. If no gradient is wanted, all but the first are None."""


def expect_not_capturing(coordinates: Array) -> None:
    if cache_type(coordinates).is_capturing(coordinates):
        raise RuntimeError(
            "a coordinate map cannot be built while a CUDA graph is captured, because its size must reach the host: "
            "build the maps first, for example by running the model on the same SparseTensor"
        )


def _hash_rows(
    source: Array,
    cell: list[int] | None,
    displacements: list[list[int]] | None,
    voxel_size: Sequence[float],
    keep: Array | None,
) -> tuple[Cached, int]:
    backend, kind = backend_of("coordinates", source), cache_type(source)
    expect_not_capturing(source)
    if keep is not None and str(keep.dtype).endswith("bool"):
        keep = keep.view(backend.dtypes[-1])
    if hasattr(source, "resolve_neg"):  # PyTorch may hold a negation back, and DLPack would drop it.
        source = source.resolve_neg()
    shifts = [value for row in displacements or () for value in row]
    arrays = MapArrays(*backend.run_function(_native.build_map, source, keep, cell or (), shifts, voxel_size))
    return kind(arrays), arrays.coordinates.shape[0]


def _locate_points(points: Array, among: CoordinateMap, cell: list[int], weight_dtype: Any) -> tuple[Array, Array]:
    return LOCATE_POINTS(points, *among._arrays()[:2], cell, weight_dtype)


class CoordinateMap:
    """The unique rows of `coordinates` [n, 1 + D] (int32 or int64), in order of first occurrence, hashed.

    Building a map waits for the GPU once, to learn its size.

    Attributes:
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
        return self._rows

    def __repr__(self) -> str:
        return f"CoordinateMap({len(self)} rows, tensor_stride={list(self.tensor_stride)})"

    def __getstate__(self) -> dict[str, Any]:
        return dict(zip(_STATE, (*self._arrays(), self.tensor_stride)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        *arrays, self.tensor_stride = (state[name] for name in _STATE)
        self._cached, self._rows = cache_type(arrays[0])(MapArrays(*arrays)), len(arrays[0])

    @property
    def coordinates(self) -> Array:
        """int32 [rows, 1 + D]."""
        return self._cached.copy(self._arrays().coordinates)

    @property
    def unique_index(self) -> Array:
        """int64 [rows], so that `self.coordinates == coordinates[unique_index]`."""
        return self._cached.copy(self._arrays().unique_index)

    @property
    def inverse(self) -> Array:
        """int64 [n], so that `coordinates == self.coordinates[inverse]`.

        In a strided map this and `unique_index` relate it to the finer map's rows; in a generated one to the pairs
        (row, offset), with -1 for those that were dropped.
        """
        return self._cached.copy(self._arrays().inverse)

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
        return self._of(self._arrays().coordinates, result, None if transposed else list(result), shifts.rows)

    def pruned(self, keep: Array) -> CoordinateMap:
        """The rows where `keep` (bool or uint8 [rows]) is not 0, in their order."""
        coordinates = self._arrays().coordinates
        backend_of("coordinates", coordinates).expect_array("keep", keep)
        return self._of(coordinates, self.tensor_stride, keep=keep)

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

    def _arrays(self) -> MapArrays:
        """The map's own arrays, ready to be read on the current stream."""
        return self._cached.get()

    def _coarsened(self, coarse: tuple[int, ...]) -> CoordinateMap:
        return self if coarse == self.tensor_stride else self._of(self._arrays().coordinates, coarse, list(coarse))

    def _locate(self, points: Array, cell: list[int], weight_dtype: Any) -> tuple[Array, Array]:
        backend_of("coordinates", self._cached.value[0]).expect_array("points", points)
        if points.ndim != 2 or points.shape[1] != 1 + self.dimension:
            shape = f"[n, {1 + self.dimension}], with the batch index first"
            raise ValueError(f"points must have shape {shape}, got {list(points.shape)}")
        return self._cached.build(_locate_points, points, self, cell, weight_dtype)

    @classmethod
    def _of(cls, *arguments: Any, **keywords: Any) -> CoordinateMap:
        result = cls.__new__(cls)
        result._build(*arguments, **keywords)
        return result

    @classmethod
    def _of_unique(cls, arrays: MapArrays, tensor_stride: Sequence[int]) -> CoordinateMap:
        """For arrays that have just been built on the current stream."""
        result = cls.__new__(cls)
        result.__setstate__(dict(zip(_STATE, (*arrays, tuple(tensor_stride)))))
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
        self._cached, self._rows = cache_type(source).build(_hash_rows, source, cell, displacements, voxel_size, keep)
        self.tensor_stride = tuple(tensor_stride)


_PAIRS = 2


class _Links:
    """The arrays behind a kernel map and its transpose. Side 0 is the finer map; the kernel sits on side 1.

    Parts 0 and 1 are those sides' neighbour tables. Part 2 is each offset's rows on both sides, and their number.
    """

    def __init__(self, fine: CoordinateMap, coarse: CoordinateMap, displacements: Displacements) -> None:
        self.maps = (fine, coarse)
        self.displacements = displacements
        self.parts: list[Cached | None] = [None, None, None]
        self.operands: dict[tuple[int, bool, int], ConvolutionOperands] = {}
        """By the output's side, whether they serve gradients, and the stream that may read them with no more ado."""

    def __getstate__(self) -> dict[str, Any]:
        *tables, pairs = (part and part.get() for part in self.parts)
        return {"maps": self.maps, "displacements": self.displacements, "tables": tables, "pairs": pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.maps, self.displacements = state["maps"], state["displacements"]
        self.parts = [part and cache_type(part[0])(part) for part in (*state["tables"], state["pairs"])]
        self.operands = {}

    def part(self, index: int) -> Any:
        part = self.parts[index]
        return self.maps[0]._cached.complete(self._build, (index,))[0] if part is None else part.get()

    def with_pairs(self, side: int) -> Sequence[Any]:
        """A side's table and the pairs, which the gradients need together."""
        table, pairs = self.parts[side], self.parts[_PAIRS]
        if table is None or pairs is None:
            return self.maps[0]._cached.complete(self._build, (side, _PAIRS))
        return table.get(), pairs.get()

    def start(self, *indices: int) -> None:
        """Builds parts ahead of their use, unless they could not be kept. It goes through `Cached.build`."""
        rows = self.maps[0]._cached
        if not rows.is_capturing(rows.value[0]):
            self._build(indices)

    def _build(self, indices: Sequence[int]) -> list[Any]:
        """The library decides what else those parts need, and whether a table can serve as its own reverse."""
        values: list[Any] = [part and part.get() for part in self.parts]
        wanted = [index in indices and values[index] is None for index in (1, 0, _PAIRS)]
        rows, shifts = self.maps[0]._cached, self.displacements
        fine, coarse = rows.get(), self.maps[1]._cached.get()
        known = (None, None) if values[1] is None else values[1][:2]
        built = backend_of("coordinates", fine[0]).run_function(
            _native.complete_kernel_map, *fine[:2], *coarse[:2], *known, shifts.flat, shifts.stride, wanted
        )
        is_kept = not rows.is_capturing(fine[0])
        for index, value in enumerate((built[2:5], (*built[:2], False), built[5:])):
            if values[index] is None and value[0] is not None:
                values[index] = tuple(value) if index == _PAIRS else NeighborTable(*value)
                if is_kept:
                    self.parts[index] = type(rows)(values[index])
        return [values[index] for index in indices]


class KernelMap:
    """Which row of `input` meets which row of `output` under each offset of a kernel. It needs no wait for the GPU.

    Output u reads the inputs at `u + offset * dilation * input.tensor_stride`. If `transposed`, input v instead adds to
    the outputs at `v + offset * dilation * output.tensor_stride`.

    Args:
        output: By default `input`, which gives a submanifold convolution.
        kernel_size, dilation: An integer, or one for each axis.
        offsets: [K, D], in place of the cube of `kernel_size`; see `kernel_offsets`.
        backward: Builds what the gradients need now. Otherwise it is built when first needed, which breaks the
            graph under `torch.compile`.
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
        if type(output._cached) is not type(input._cached) or output.dimension != input.dimension:
            kinds = [f"dimension {side.dimension} in {type(side.coordinates).__module__}" for side in (input, output)]
            raise ValueError(f"output must be like input, of {kinds[0]}, got {kinds[1]}")
        fine, coarse = (output, input) if transposed else (input, output)
        self._build(
            fine, coarse, displacements_of(kernel_size, dilation, offsets, fine.tensor_stride), transposed, backward
        )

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
        """int32 [output rows, K]: the input row under each offset, or -1."""
        return self.input._cached.copy(self._neighbors())

    def pair_lists(self) -> tuple[Array, Array, Array]:
        """int32 `inputs`, `outputs` and `counts`: offset j joins inputs[j, i] to outputs[j, i] for i < counts[j]."""
        pairs = [self.input._cached.copy(array) for array in self._links.part(_PAIRS)]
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
        self,
        fine: CoordinateMap,
        coarse: CoordinateMap,
        displacements: Displacements,
        transposed: bool,
        backward: bool = False,
        both_ways: bool = False,
    ) -> None:
        self._links = _Links(fine, coarse, displacements)
        self._output_side = 0 if transposed else 1
        parts = (0, 1, _PAIRS) if backward else (0, 1) if both_ways else (self._output_side,)
        fine._cached.build(self._links.start, *parts)

    def _neighbors(self) -> Array:
        table = self._forward_table()
        return table.neighbors[:, list(range(self.volume - 1, -1, -1))] if table.mirrored else table.neighbors

    def _forward_table(self) -> NeighborTable:
        return self._links.part(self._output_side)

    def _operands(self, backward: bool) -> ConvolutionOperands:
        """Ready to be read on the current stream."""
        links, side = self._links, self._output_side
        rows = links.maps[0]._cached
        stream = rows.current_stream()
        known = None if stream is None else links.operands.get((side, backward, stream))
        if known is not None:
            return known
        table, others = links.part(side), (None,) * 6
        if backward:
            reverse, pairs = links.with_pairs(1 - side)
            others = (reverse.neighbors, reverse.order, pairs[1 - side], pairs[side], pairs[2], reverse.mirrored)
        operands = ConvolutionOperands(table, (table.neighbors, *others))
        if stream is not None and not rows.is_capturing(table.neighbors):
            links.operands[side, backward, stream] = operands
        return operands
