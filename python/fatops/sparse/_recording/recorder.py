"""Runs a model on traced tensors, and checks the recording on a second cloud."""

from __future__ import annotations

import inspect
import threading
import traceback
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from fatops.sparse._checks import as_numbers, expect_floating
from fatops.sparse._recordable import recorders
from fatops.sparse._recording import results, torch_calls
from fatops.sparse._recording.file import write_network
from fatops.sparse._recording.fusion import fuse
from fatops.sparse._recording.graph import Graph, Unrecordable, Value
from fatops.sparse._recording.network import Network
from fatops.sparse._recording.site_calls import SiteCalls
from fatops.sparse._recording.sparse_calls import SparseCalls
from fatops.sparse._recording.torch_functions import autocast_dtype
from fatops.sparse._recording.traced import Tape, features_of, is_traced, plain
from fatops.sparse._sites import SiteRows
from fatops.sparse._tensor import Rows, SparseTensor, expect_features, expect_points

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FEWEST_POINTS = 8
# Of the result's norm. It is there to catch a wrong graph and an overflow, which are off by far more than rounding is.
_TOLERANCE = 0.1


class _Recording(NamedTuple):
    contents: bytes
    outputs: list[torch.Tensor]
    has_dense: bool
    batch_column: int


def record(
    model: Callable[..., Any], features: torch.Tensor, coordinates: torch.Tensor, dtype: torch.dtype | None = None
) -> Network:
    """Records a model in evaluation mode as a `Network`, which gives its result on any other cloud.

    Args:
        model: Takes `(features, coordinates)`, or a sparse tensor of them. For any other signature, pass a function.
        features, coordinates: An example, [n, C] and [n, 1 + D], of at least 8 points.
        dtype: That of the products and the results. By default it is the model's own, under autocast too.

    Raises:
        RuntimeError: If the model does something that a network cannot. The message names the module.
    """
    _check_arguments(model, features, coordinates, dtype)
    call, coordinates = _with_two_arguments(model), as_numbers("coordinates", coordinates)
    try:
        first = _record_once(call, features, coordinates, dtype)
        other_cloud = _another_cloud(features, coordinates, first.has_dense, first.batch_column)
        second = _record_once(call, *other_cloud, dtype)
        if first.contents != second.contents:
            raise Unrecordable("steps or constants that change with the cloud, such as a number of rows or coordinates")
    except Unrecordable as error:
        raise RuntimeError(f"{_culprit(error, model)} cannot be recorded, because of {error}") from error
    network = Network(first.contents)
    for output, expected in zip(network._run(*other_cloud)[0], second.outputs):
        _check_output(output.features, expected)
    return network


def _check_arguments(model: Any, features: torch.Tensor, coordinates: torch.Tensor, dtype: Any) -> None:
    if not callable(model):
        raise TypeError(f"model must be a module or a function, got {type(model).__name__}")
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"dtype must be None or one of {list(_DTYPES)}, got {dtype!r}")
    expect_points("coordinates", coordinates)
    expect_features(features, len(coordinates), coordinates.device)
    expect_floating(features)
    if len(features) < _FEWEST_POINTS:
        raise ValueError(f"the example must have at least {_FEWEST_POINTS} points, got {len(features)}")
    for name, module in model.named_modules() if isinstance(model, nn.Module) else ():
        if module.training:
            raise ValueError(
                f"model must be in evaluation mode, got {_describe(name, module)} in training: call eval()"
            )


def _with_two_arguments(model: Any) -> Callable[..., Any]:
    parameters = inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    if sum(each.kind in positional and each.default is each.empty for each in parameters) != 1:
        return model
    # A drop-in's layers want its own sparse tensor, which lies in the same package.
    modules = model.modules() if isinstance(model, nn.Module) else ()
    packages = {kind.__module__.rpartition(".")[0] for module in modules for kind in type(module).__mro__} - {""}
    packages |= {package.partition(".")[0] for package in packages}
    known: list[Any] = [*SparseTensor.__subclasses__(), *SiteRows.__subclasses__()]
    # A drop-in that was turned off and on again has left its earlier classes behind.
    current = [kind for kind in known if results.imported(kind.__module__, kind.__name__) is kind]
    kinds = [kind for kind in current if kind.__module__.rpartition(".")[0] in packages]
    kind = kinds[0] if kinds else SparseTensor
    try:
        inspect.signature(kind).bind("features", "coordinates")
    except TypeError as error:
        wanted = f"a function of (features, coordinates) that makes the {kind.__name__}"
        raise TypeError(f"model must be {wanted}, got a module that takes one ({error})") from None
    return lambda features, coordinates: model(kind(features, coordinates))


def _another_cloud(
    features: torch.Tensor, coordinates: torch.Tensor, stays_in_bounds: bool, batch: int
) -> tuple[Any, Any]:
    """A third of the points. Unless they must stay in a dense array, they are moved and repeated as new batch items."""
    features, coordinates = features[: len(features) // 3], coordinates[: len(features) // 3]
    if stays_in_bounds:
        return features, coordinates
    # Towards 0, so that it cannot leave int32.
    moved = coordinates - coordinates[:1].sign() * 3
    moved[:, batch] = coordinates[:, batch] + coordinates[:, batch].max() - coordinates[:, batch].min() + 1
    return torch.cat([features, features.flip(0)]), torch.cat([coordinates, moved])


def _record_once(call: Callable[..., Any], features: torch.Tensor, coordinates: torch.Tensor, dtype: Any) -> _Recording:
    products = dtype or (autocast_dtype(features.device) if features.dtype != torch.float64 else None)
    graph, tape = Graph(features, coordinates, products), Tape(torch_calls.follow)
    sparse, sites, thread = SparseCalls(graph, tape, coordinates), SiteCalls(graph, tape), threading.get_ident()
    if thread in recorders:
        raise Unrecordable("a call of record inside it")

    def follow_outermost(*call: Any) -> Any:
        del recorders[thread]
        try:
            return (sites if sites.follows(call[0]) else sparse).follow(*call)
        finally:
            recorders[thread] = follow_outermost

    outputs: list[Value] = []
    real: list[torch.Tensor] = []

    def entry_of(item: Any) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if isinstance(item, SiteRows):
            value, item, details = sites.output_of(item)
        elif isinstance(item, Rows):
            value, item = sparse.value_of(item), item.features
        else:
            value = _value_in(item, graph)
            sites.expect_in_order(value)
        real.append(plain(item))
        outputs.append(_as_output(value, outputs, dtype or real[-1].dtype))
        return {"output": len(outputs) - 1, **details}

    recorders[thread] = follow_outermost
    try:
        with torch.no_grad():
            # Copies, since the model may write to its arguments.
            result = call(
                tape.trace(features.detach().clone(), graph.features), tape.trace(coordinates.clone(), graph.points)
            )
        layout = results.layout_of(result, entry_of)
    finally:
        del recorders[thread]
        tape.is_running = False
    if not outputs:
        raise Unrecordable("a result that holds no features")
    lines = fuse(graph, outputs)
    contents = write_network(lines, outputs, layout, bool(sites.batch_last))
    return _Recording(contents, real, any(line.kind == "dense" for line in graph.lines), -1 if sites.batch_last else 0)


def _value_in(tensor: torch.Tensor, graph: Graph) -> Value:
    if not is_traced(tensor):
        raise Unrecordable(
            "a result that does not come from the features; a sparse tensor brings its coordinates along"
        )
    held: Any = tensor.held.read()  # type: ignore[attr-defined]
    return held if held.kind == "dense" else features_of(tensor)


def _as_output(value: Value, earlier: list[Value], dtype: torch.dtype) -> Value:
    """Every output has memory of its own."""
    if value.kind == "dense":
        return Value(value.graph, "dense", value.rows, value.channels, value.dtype, **value.attributes)
    return value.copy(dtype) if value.kind == "columns" or value in earlier else value.to(dtype)


def _check_output(output: torch.Tensor, expected: torch.Tensor) -> None:
    is_finite = expected.isfinite()
    wanted = expected.double()[is_finite]
    error = (output.reshape(expected.shape).double()[is_finite] - wanted).norm()
    if not error <= _TOLERANCE * wanted.norm():
        hint = "its numbers may leave the range of float16: try bfloat16 or float32"
        raise RuntimeError(
            f"the recording must match the model on a second cloud, got an error of {error:.3g} in a result of norm "
            f"{wanted.norm():.3g}. In {output.dtype}, {hint if output.dtype == torch.float16 else 'it may be unstable'}"
        )


def _describe(name: str, module: nn.Module) -> str:
    return f"module {name!r} ({type(module).__name__})" if name else f"the model ({type(module).__name__})"


def _culprit(error: Exception, model: Any) -> str:
    """The innermost module that was running, by its name in the outermost one."""
    selves = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [module for module in (model, *selves) if isinstance(module, nn.Module)]
    if not modules:
        return "the model"
    names = {id(module): name for name, module in modules[0].named_modules()}
    return _describe(names.get(id(modules[-1]), type(modules[-1]).__name__), modules[-1])
