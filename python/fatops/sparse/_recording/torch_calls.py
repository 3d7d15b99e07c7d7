"""Follows PyTorch's calls on traced tensors: what they compute, and which of them share memory."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from fatops.sparse._recording.graph import Unrecordable, Value
from fatops.sparse._recording.torch_functions import FUNCTIONS, along_channels
from fatops.sparse._recording.traced import Columns, Traced, features_of, is_traced, plain, traced_in

# A model that computes with a number of rows gives another graph on the second cloud, and is refused then.
_QUESTIONS = {
    *("shape", "size", "ndim", "dim", "ndimension", "len", "numel", "stride", "is_contiguous", "layout", "dtype"),
    *("element_size", "is_floating_point", "is_complex", "device", "get_device", "is_cuda", "is_cpu", "is_meta"),
    *("is_sparse", "is_quantized", "is_nested", "requires_grad", "grad_fn", "is_leaf", "version", "is_inference"),
    *("repr", "hash"),
}
_HOST_READS = {"item", "tolist", "numpy", "array", "bool", "int", "index", "nonzero", "format"}
_COPIES = {
    *("clone", "contiguous", "detach", "data", "pos", "to", "type", "type_as", "cuda", "cpu", "resolve_neg"),
    *("float", "double", "half", "bfloat16", "int", "long"),
}
_RESHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze"}
_PERMUTATIONS = {"transpose", "permute"}
_SLICES = {"getitem", "narrow", "split", "chunk"}


def follow(function: Any, arguments: Any, keywords: Any) -> Any:
    """Runs the call on the real tensors, and returns its result as a traced one."""
    name = _name_of(function)
    subject = traced_in([arguments, keywords])[0]
    # It is turned into steps first, so that a call that is refused has changed nothing.
    value = _steps_for(name, arguments, keywords) if name in FUNCTIONS else None
    if value is None and not any(name in names for names in (_QUESTIONS, _COPIES, _RESHAPES, _PERMUTATIONS, _SLICES)):
        raise Unrecordable(f"reading features on the host, with {name}" if name in _HOST_READS else f"PyTorch's {name}")
    result = function(*plain(arguments), **plain(keywords))
    if value is not None:
        return _computed(name, value, result, subject, arguments)
    if name in _QUESTIONS or (name == "type" and isinstance(result, str)):
        return result
    if not isinstance(result, (torch.Tensor, tuple)):
        raise Unrecordable(f"reading features on the host, with {name}")
    if not arguments or arguments[0] is not subject:
        return result  # It gave only its dtype or its shape to another tensor.
    if name in _SLICES:
        return _sliced(name, subject, result, arguments, keywords)
    assert isinstance(result, torch.Tensor)
    return _copied(subject, result) if name in _COPIES else _reshaped(name, subject, result)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        return ("" if name == "__get__" else "assignment to ") + function.__self__.__name__.strip("_")
    return "functional.batch_norm" if function is torch.nn.functional.batch_norm else name.strip("_")


def _steps_for(name: str, arguments: Any, keywords: Any) -> Value:
    try:
        inspect.signature(FUNCTIONS[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise Unrecordable(f"PyTorch's {name} with these arguments ({error})") from None
    return FUNCTIONS[name](*arguments, **keywords)


def _expect_rows(name: str, result: torch.Tensor, rows: int, channels: int) -> None:
    """Rows come first, and at most one other axis is longer than 1."""
    if result.shape[:1] != (rows,) or result.numel() != rows * channels or channels not in (1, *result.shape[1:]):
        raise Unrecordable(
            f"PyTorch's {name} with a result of shape {list(result.shape)}, and not [{rows}, {channels}]"
        )


def _computed(name: str, value: Value, result: torch.Tensor, subject: Traced, arguments: Any) -> Traced:
    _expect_rows(name, result, len(subject.plain), value.channels)
    if value.graph.dtype is None:
        value = value.to(torch.promote_types(value.dtype, result.dtype))
    if not arguments or result is not plain(arguments[0]):
        return subject.tape.trace(result, value)
    if not is_traced(arguments[0]):
        raise Unrecordable("writing features in place to a tensor that does not come from them")
    if name not in ("dropout", "alpha_dropout"):
        subject.held.write(value)
    return subject


def _sharing(subject: Traced, result: torch.Tensor) -> Traced:
    """The same numbers, perhaps in the same memory."""
    if result is subject.plain:
        return subject
    is_view = result.data_ptr() == subject.plain.data_ptr()
    return subject.tape.trace(result, subject.held if is_view else subject.held.read())


def _copied(subject: Traced, result: torch.Tensor) -> Traced:
    source = subject.plain
    if result.device != source.device:
        raise Unrecordable(f"moving a tensor from {source.device} to {result.device}")
    if result.dtype == source.dtype:
        return _sharing(subject, result)
    if subject.held.read().kind != "points" and result.is_floating_point():
        return subject.tape.trace(result, features_of(subject).to(result.dtype))
    # A network takes the coordinates as they come, so only a conversion that changes none can be left out.
    exact = (torch.float32, torch.float64, torch.int32, torch.int64)
    if result.dtype in exact and (
        not source.is_floating_point() or torch.promote_types(source.dtype, result.dtype) == result.dtype
    ):
        return _sharing(subject, result)
    raise Unrecordable(f"converting {source.dtype} to {result.dtype}; give the model the dtype that it needs")


def _reshaped(name: str, subject: Traced, result: torch.Tensor) -> Traced:
    held = subject.held.read()
    if result.dtype != subject.plain.dtype:
        raise Unrecordable("viewing features as another dtype")
    if isinstance(held, Value) and held.kind == "dense" and name in _RESHAPES:
        attributes = {**held.attributes, "shape": list(result.shape)}
        return subject.tape.trace(
            result, Value(held.graph, "dense", held.rows, held.channels, held.dtype, **attributes)
        )
    _expect_rows(name, result, len(subject.plain), features_of(subject).channels)
    if name in _PERMUTATIONS and result.stride(0) != subject.plain.stride(0):
        raise Unrecordable(f"a {name} that moves the rows")
    return _sharing(subject, result)


def _sliced(name: str, subject: Traced, result: Any, arguments: Any, keywords: Any) -> Any:
    whole = subject.plain
    if name == "getitem":
        index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
        is_basic = all(item is None or item is Ellipsis or isinstance(item, (int, slice)) for item in index)
        if not is_basic or not index or index[0] not in (Ellipsis, slice(None)):
            raise Unrecordable("indexing features by anything but a range of channels")
    else:
        position = 1 if name == "narrow" else 2
        along_channels(subject, arguments[position] if len(arguments) > position else keywords.get("dim", 0))
    channels = features_of(subject).channels
    pitch = whole.stride(whole.shape.index(channels, 1)) if channels > 1 else 1

    def part(view: torch.Tensor) -> Traced:
        count = view[0].numel()
        _expect_rows(name, view, len(whole), count)
        if count == 0 or (count > 1 and view.stride(view.shape.index(count, 1)) != pitch):
            raise Unrecordable("indexing features by anything but a range of channels")
        first = (view.storage_offset() - whole.storage_offset()) // pitch
        return subject.tape.trace(view, subject.held if count == channels else Columns(subject.held, first, count))

    return tuple(map(part, result)) if isinstance(result, tuple) else part(result)
