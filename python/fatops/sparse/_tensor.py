"""Features on the rows of a coordinate manager."""

from __future__ import annotations

import operator
from typing import Any, Callable, ClassVar, Sequence, TypeVar

import torch

from fatops._backends.tracing import PLAIN_TYPES, is_compiling
from fatops._cached.with_torch import CachedTensors, refuse_tracers
from fatops.sparse._checks import expect_tensor
from fatops.sparse._deferred import Deferred, Seal
from fatops.sparse._dense import to_dense
from fatops.sparse._inner import LINEAR, Activation
from fatops.sparse._links import RowLinks, expect_reduction
from fatops.sparse._manager import CoordinateManager, MapKey
from fatops.sparse._recordable import recordable

Self = TypeVar("Self", bound="Rows")


def expect_features(features: Any, rows: int, device: torch.device | None) -> None:
    expect_tensor("features", features)
    if features.ndim != 2 or features.shape[0] != rows:
        raise ValueError(f"features must have shape [{rows}, C], a row for each coordinate, got {list(features.shape)}")
    if features.device != device:
        raise ValueError(f"features and coordinates must be on one device, got {features.device} and {device}")


def expect_points(name: str, points: Any) -> int:
    """Returns their dimension."""
    expect_tensor(name, points)
    refuse_tracers(points)
    if points.ndim != 2 or points.shape[1] < 2:
        shape = "[n, 1 + D], the batch index and then the position"
        raise ValueError(f"{name} must have shape {shape}, got {list(points.shape)}")
    return points.shape[1] - 1


def expect_kind(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        wanted = "SparseTensor or a TensorField" if kind is Rows else kind.__name__
        raise TypeError(f"{name} must be a {wanted}, got {type(value).__name__}")


def _manager_for(dimension: int, given: CoordinateManager | None) -> CoordinateManager:
    if given is None:
        return CoordinateManager(dimension)
    expect_kind("manager", given, CoordinateManager)
    return given


def expect_one_manager(first: Rows, second: Rows) -> None:
    if first.manager is not second.manager:
        raise ValueError(
            "the tensors must have one coordinate manager, got two: give the first tensor's manager to the constructor "
            "of the second"
        )


def expect_same_rows(first: Rows, second: Rows) -> None:
    expect_kind("each tensor", second, Rows)
    expect_one_manager(first, second)
    if first.key != second.key:
        raise ValueError(f"the tensors must have one coordinate map key, got {first.key} and {second.key}")


def _binary(function: Callable[..., torch.Tensor], neutral: int) -> Callable[..., Any]:
    def method(self: Rows, other: Any) -> Any:
        if not isinstance(other, Rows):
            return self.with_features(function(self.features, other))
        if self.key == other.key and self.manager is other.manager:
            return self._sealed(function(self._read(), other._read()), self.key)
        if not isinstance(self, SparseTensor) or not isinstance(other, SparseTensor):
            expect_same_rows(self, other)
        expect_one_manager(self, other)
        union = self.manager.union([self.key, other.key])
        left, right = (self.manager.cell_links(union, side.key, exact=True) for side in (self, other))
        second = right.copy(other.features).masked_fill(right._current_targets() < 0, neutral)
        return self.on(function(left.copy(self.features), second), union)

    return method


def _reflected(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda self, other: self.with_features(function(other, self.features))


def _in_place(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def method(self: Rows, other: Any) -> Any:
        if isinstance(other, Rows):
            expect_same_rows(self, other)
            other = other._read()
        function(self._edit(), other)
        return self

    return method


class Rows:
    """What sparse tensors and fields share.

    Arithmetic with a number, a PyTorch tensor or a tensor of the same key is elementwise. Two sparse tensors with
    different keys meet on their union: a row that only `a` has keeps its value, and one that only `b` has is `0 op b`.

    Attributes:
        manager, key: Where the coordinates are. Tensors with one key have one order of rows.
    """

    manager: CoordinateManager
    key: MapKey
    # The classes of results, so that a family of subclasses keeps to itself.
    sparse_type: ClassVar[type[SparseTensor]]
    field_type: ClassVar[type[TensorField]]
    # While a norm is deferred the array is its input, which has the features' shape, dtype and device but not their
    # values. _deferred.py gives the rules.
    _array: torch.Tensor
    _deferred: Deferred | None = None
    _seal: Seal | None = None

    @property
    def features(self) -> torch.Tensor:
        """[rows, C]."""
        seal = self._seal
        if seal is None:
            return self._array
        features = self._edit()
        if self._deferred is None:
            seal.is_intact, self._seal = False, None
        return features

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        self._array, self._deferred, self._seal = features, None, None

    def on(self: Self, features: torch.Tensor, key: MapKey) -> Self:
        """A tensor of this kind and manager. It checks nothing, since layers call it for every result."""
        result: Any = object.__new__(self.sparse_type if isinstance(self, SparseTensor) else self.field_type)
        result._array, result.manager, result.key = features, self.manager, key
        return result

    def with_features(self: Self, features: torch.Tensor) -> Self:
        """Other features on the same rows."""
        expect_features(features, self._array.shape[0], self._array.device)
        return self.on(features, self.key)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_array", "_deferred", "_seal")}
        return {**state, "features": self.features}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.features = vars(self).pop("features")

    def __len__(self) -> int:
        return self._array.shape[0]

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(\n  coordinates={self.manager.points(self.key)},\n  features={self.features},\n"
            f"  tensor_stride={list(self.key.tensor_stride)}, name={self.key.name!r})"
        )

    @property
    def coordinates(self) -> torch.Tensor:
        """[rows, 1 + D], as a copy. A field's points keep their gradient."""
        return self.manager.points(self.key)

    @property
    def dimension(self) -> int:
        return self.manager.dimension

    @property
    def tensor_stride(self) -> list[int]:
        return list(self.key.tensor_stride)

    @property
    def shape(self) -> torch.Size:
        return self._array.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._array.dtype

    @property
    def device(self) -> torch.device:
        return self._array.device

    def batch_rows(self) -> list[torch.Tensor]:
        """The rows of each batch item, ascending. An item with no row has an empty list."""
        return self.manager.batch_rows(self.key)

    def to(self: Self, *arguments: Any, **keywords: Any) -> Self:
        """As `Tensor.to` on the features. On another device the result has the same rows in a new manager."""
        features = self.features.to(*arguments, **keywords)
        if features.device == self.features.device:
            return self.on(features, self.key)
        manager = type(self.manager)(self.dimension)
        points = self.manager._points(self.key).to(features.device)
        insert = manager.insert if isinstance(self, SparseTensor) else manager._insert_field
        is_pooled = not any(self.key.tensor_stride) and self.key == self.manager.origins()
        key = insert(points, 1 if is_pooled else self.key.tensor_stride)
        moved = self.on(features, manager.origins() if is_pooled else key)
        moved.manager = manager
        return moved

    def __neg__(self: Self) -> Self:
        return self.on(-self.features, self.key)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Rows):
            norm, residual = (other, self) if self._deferred is None else (self, other)
            deferred = norm._deferred
            if deferred is not None and self.manager is other.manager and deferred.may_join(in_place=False):
                result = self._waiting_for(deferred, norm.key)
                if result._join_residual(residual):
                    return result
        return self._add(other)

    def __iadd__(self, other: Any) -> Any:
        if self._deferred is not None and self._join_residual(other):
            return self
        return self._add_in_place(other)

    def _read(self) -> torch.Tensor:
        """The features, for a layer that neither changes them nor lets anyone else have them."""
        deferred = self._deferred
        if deferred is None:
            return self._array
        if is_compiling():
            features = deferred.traced_output()
        else:
            features = deferred.late_output()
            if CachedTensors.is_capturing(features):
                return features
        if self._deferred is deferred:  # Of two threads, the first one's output stays.
            self._array, self._deferred = features, None
        return self._array

    def _edit(self) -> torch.Tensor:
        """The features, for a layer that changes them in place."""
        seal = self._seal
        if seal is not None and seal.readers:
            for reader in [reference() for reference in seal.readers]:
                if reader is not None:
                    reader._read()
            seal.readers = ()
        return self._read()

    def _sealed(self: Self, features: torch.Tensor, key: MapKey) -> Self:
        """As `on`, for a new array that no one else holds."""
        result = self.on(features, key)
        result._seal = Seal.of(features)
        return result

    def _alias(self: Self) -> Self:
        """The result of a layer that has worked in place."""
        result = self.on(self._array, self.key)
        result._seal = self._seal
        return result

    def _can_add(self, other: Any, key: MapKey, like: torch.Tensor, shape: Sequence[int]) -> bool:
        """Whether a norm's kernel can add `other` to a result on `key`, of `shape`, and otherwise `like` that array."""
        if not isinstance(other, Rows) or other.manager is not self.manager or other.key != key:
            return False
        array = other._array
        is_plain = type(array) in PLAIN_TYPES and not array.is_neg()
        return is_plain and array.dtype is like.dtype and array.shape == shape and array.device == like.device

    def _waiting_for(self: Self, deferred: Deferred, key: MapKey) -> Self:
        result = self.on(deferred.input, key)
        result._deferred, result._seal = deferred, Seal()
        deferred.seal.add_reader(result)
        return result

    def _join_residual(self, other: Any) -> bool:
        deferred = self._deferred
        if deferred is None or deferred.residual is not None or other is self:
            return False
        array = deferred.input
        if not deferred.may_join(in_place=True) or not self._can_add(other, self.key, array, array.shape):
            return False
        deferred, seal = deferred._replace(residual=other._read()), other._seal
        if seal is not None and seal.is_intact:
            self._deferred = deferred
            seal.add_reader(self)
        else:
            self._array, self._deferred = deferred.output(LINEAR), None
        return True

    def _join_activation(self: Self, activation: Activation, in_place: bool) -> Self | None:
        deferred = self._deferred
        if deferred is None or not deferred.may_join(in_place):
            return None
        features = deferred.output(activation)
        if not in_place:
            return self._sealed(features, self.key)
        self._array, self._deferred = features, None
        return self._alias()

    _add = _binary(operator.add, 0)
    _add_in_place = _in_place(operator.iadd)
    __sub__ = _binary(operator.sub, 0)
    __mul__ = _binary(operator.mul, 1)
    __truediv__ = _binary(operator.truediv, 1)
    __pow__ = _binary(operator.pow, 1)
    __radd__ = _reflected(operator.add)
    __rsub__ = _reflected(operator.sub)
    __rmul__ = _reflected(operator.mul)
    __rtruediv__ = _reflected(operator.truediv)
    __isub__ = _in_place(operator.isub)
    __imul__ = _in_place(operator.imul)
    __itruediv__ = _in_place(operator.itruediv)


def new_rows(kind: type[Self], features: torch.Tensor, manager: CoordinateManager, key: MapKey) -> Self:
    result = object.__new__(kind)
    result.features, result.manager, result.key = features, manager, key
    return result


class SparseTensor(Rows):
    """Features on distinct cells of an integer grid, in the order in which the cells first occur.

    Args:
        features: [n, C].
        coordinates: [n, 1 + D] on the same device: the batch index, then the position in units of the finest grid.
            Floating-point ones are rounded down.
        manager: By default a new one. Tensors that are to be combined must share one.
        reduction: What rows with equal coordinates become: "first", "sum", "mean" or "max".
    """

    @recordable
    def __init__(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor,
        tensor_stride: Any = 1,
        manager: CoordinateManager | None = None,
        reduction: str = "first",
    ) -> None:
        dimension = expect_points("coordinates", coordinates)
        expect_features(features, coordinates.shape[0], coordinates.device)
        expect_reduction(reduction, "first")
        self.manager = _manager_for(dimension, manager)
        self.key = self.manager.insert(coordinates, tensor_stride)
        rows = self.manager[self.key]
        if len(rows) == coordinates.shape[0]:
            # A copy saves nothing for the backward pass, so several of those can go through one input.
            self.features = features.clone(memory_format=torch.contiguous_format)
        elif reduction == "first":
            self.features = features.index_select(0, rows._arrays().unique_index)
        else:
            self.features = RowLinks.of_index(rows._arrays().inverse, len(rows)).scatter(features, reduction)

    @recordable
    def slice(self, field: Rows) -> TensorField:
        """Gives each point of `field` the row of its cell, or 0.

        A sparse tensor stands for the coordinates from which it was made, duplicates included.
        """
        expect_kind("field", field, Rows)
        expect_one_manager(self, field)
        key = field.key if isinstance(field, TensorField) else self.manager.source_field(field.key)
        return new_rows(self.field_type, self.manager.cell_links(key, self.key).copy(self.features), self.manager, key)

    def sample(self, points: torch.Tensor) -> torch.Tensor:
        """Multilinear interpolation at `points` [n, 1 + D], which get no gradient. An absent corner counts as 0."""
        return self.manager.corner_links(points, self.key, self.dtype).gather(self.features)

    def interpolate(self, field: TensorField) -> TensorField:
        """`sample` at the points of a field."""
        expect_kind("field", field, TensorField)
        return field.on(self.sample(field.manager._points(field.key)), field.key)

    @recordable
    def to_dense(self, shape: Any = None, origin: Any = 0, contract: bool = True) -> torch.Tensor:
        """[B, C, X1 .. XD] with the row at x in `(x - origin) / tensor_stride`, and 0 elsewhere.

        `shape` defaults to the least that holds every row, and its C is ignored. Only `contract` divides.
        """
        steps = [max(step, 1) if contract else 1 for step in self.key.tensor_stride]
        return to_dense(self.features, self.manager._points(self.key), shape, origin, steps)


class TensorField(Rows):
    """Features on points anywhere. `points` [n, 1 + D] has the batch index first, and keeps its duplicates."""

    @recordable
    def __init__(self, features: torch.Tensor, points: torch.Tensor, manager: CoordinateManager | None = None) -> None:
        dimension = expect_points("points", points)
        expect_features(features, points.shape[0], points.device)
        self.features = features
        self.manager = _manager_for(dimension, manager)
        self.key = self.manager._insert_field(points)

    @recordable
    def voxelize(self, tensor_stride: Any = 1, reduction: str = "mean", onto: MapKey | None = None) -> SparseTensor:
        """Reduces the points of each cell: "first", "sum", "mean" or "max". `onto` gives the cells and their stride."""
        expect_reduction(reduction, "first")
        key = self.manager.voxelized(self.key, tensor_stride) if onto is None else self.manager._held(onto)
        links = self.manager.cell_links(self.key, key)
        first = reduction == "first"
        features = links.firsts().copy(self.features) if first else links.scatter(self.features, reduction)
        return new_rows(self.sparse_type, features, self.manager, key)

    def splat(self) -> SparseTensor:
        """Adds each point to the 2 ** D integer corners around it, with multilinear weights."""
        key = self.manager.splatted(self.key)
        links = self.manager.corner_links(self.manager._points(self.key), key, self.dtype)
        return new_rows(self.sparse_type, links.scatter(self.features), self.manager, key)


Rows.sparse_type = SparseTensor
Rows.field_type = TensorField
