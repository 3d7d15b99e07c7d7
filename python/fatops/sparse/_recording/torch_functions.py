"""PyTorch's functions on features, as steps of a graph. Each takes the arguments of its namesake."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch

from fatops.sparse._recording.graph import Unrecordable, Value, at_least_single, constant
from fatops.sparse._recording.traced import features_of, features_on, fixed, is_traced, plain, traced_in

FUNCTIONS: dict[str, Callable[..., Value]] = {}


def _named(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """That of a matrix product of fp32 tensors, if autocast changes it."""
    one = torch.ones(1, 1, device=device, dtype=torch.float32)
    dtype = one.mm(one).dtype
    return None if dtype == torch.float32 else dtype


def along_channels(tensor: Any, dim: Any) -> Value:
    """The tensor's value, if `dim` is the axis of its channels."""
    value, shape = features_of(tensor), plain(tensor).shape
    dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    if not isinstance(dim, int) or dim % len(shape) == 0 or shape[dim] != value.channels:
        raise Unrecordable("a step along any axis but the channels; pool over rows with the sparse layers")
    return value


def _operand(item: Any, beside: Any) -> Any:
    """A value, or a number for all channels or for each."""
    if is_traced(item):
        return features_of(item)
    item = plain(item)
    if isinstance(item, torch.Tensor) and item.ndim >= plain(beside).ndim and len(item) > 1:
        raise Unrecordable("a tensor with a row for each point that does not come from the model's features")
    return constant(item)


def _apply(function: str, swapped: str | None, left: Any, right: Any) -> Value:
    if is_traced(left):
        return features_of(left).then(function, _operand(right, left))
    if swapped is None:
        return (features_of(right) * _operand(left, right).log()).then("exp")
    return features_of(right).then(swapped, _operand(left, right))


def _sum(left: Any, right: Any, factor: float) -> Value:
    terms = [_operand(item, traced_in([left, right])[0]) for item in (left, right)]
    if factor == -1 and is_traced(left):
        return terms[0] - terms[1]
    scaled = terms[1] if factor == 1 else terms[1] * factor
    return terms[0] + scaled if is_traced(left) else scaled + terms[0]


@_named("pow", "ipow")
def _power(input: Any, exponent: Any) -> Value:
    if isinstance(exponent, (int, float)) and exponent in (2, 0.5):
        return features_of(input).then("square" if exponent == 2 else "sqrt")
    return _apply("power", None, input, exponent)


@_named("div", "divide", "truediv", "true_divide", "idiv", "itruediv")
def _divide(input: Any, other: Any, rounding_mode: Any = None) -> Value:
    if rounding_mode is not None:
        raise Unrecordable("a division that rounds")
    return _apply("divide", "divide_into", input, other)


@_named("clamp", "clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Value:
    value = features_of(input)
    value = value if min is None else value.then("maximum", _operand(min, input))
    return value if max is None else value.then("minimum", _operand(max, input))


def _extreme(function: str) -> Callable[..., Value]:
    def extreme(input: Any, other: Any) -> Value:
        if not isinstance(other, torch.Tensor):
            raise Unrecordable("a maximum or minimum with its indices; amax gives the values alone")
        return _apply(function, function, input, other)

    return extreme


def _add(input: Any, other: Any, alpha: Any = 1) -> Value:
    return _sum(input, other, alpha)


def _subtract(input: Any, other: Any, alpha: Any = 1) -> Value:
    return _sum(input, other, -alpha)


_WITH_PARAMETERS: dict[str, Any] = {
    **dict.fromkeys(["add", "iadd", "radd"], _add),
    **dict.fromkeys(["sub", "subtract", "isub"], _subtract),
    **dict.fromkeys(
        ["mul", "multiply", "imul", "rmul"], lambda input, other: _apply("multiply", "multiply", input, other)
    ),
    **dict.fromkeys(["rdiv", "rtruediv"], lambda input, other: _divide(other, input)),
    **dict.fromkeys(["max", "maximum"], _extreme("maximum")),
    **dict.fromkeys(["min", "minimum"], _extreme("minimum")),
    "rsub": lambda input, other, alpha=1: _sum(other, input, -alpha),
    "rpow": lambda input, other: _power(other, input),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: features_of(input).then(
        "leaky_relu", negative_slope
    ),
    "prelu": lambda input, weight: features_of(input).then("leaky_relu", fixed(weight)),
    "elu": lambda input, alpha=1.0, inplace=False: features_of(input).then("elu", alpha),
    "celu": lambda input, alpha=1.0, inplace=False: (features_of(input) / alpha).then("elu", 1) * alpha,
    "softplus": lambda input, beta=1, threshold=20: (features_of(input) * beta).then("softplus") / beta,
}
FUNCTIONS.update(_WITH_PARAMETERS)


def _hard_sigmoid(x: Value) -> Value:
    return (x + 3).then("maximum", 0).then("minimum", 6) / 6


def _log_sigmoid(x: Value) -> Value:
    return (x * -1).then("softplus") * -1


_UNARY: dict[str, Callable[[Value], Value]] = {
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: x.then("divide_into", 1),
    "rsqrt": lambda x: x.then("sqrt").then("divide_into", 1),
    "relu6": lambda x: x.then("maximum", 0).then("minimum", 6),
    "selu": lambda x: x.then("elu", 1.6732632423543772) * 1.0507009873554805,
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: _hard_sigmoid(x) * x,
    "log_sigmoid": _log_sigmoid,
    "softsign": lambda x: x / (x.then("abs") + 1),
    "tanhshrink": lambda x: x - x.then("tanh"),
    "mish": lambda x: x.then("softplus").then("tanh") * x,
}


def _unary(name: str) -> Callable[..., Value]:
    compose = _UNARY.get(name, lambda x: x.then(name))
    return lambda input, inplace=False: compose(features_of(input))


FUNCTIONS.update(
    {name: _unary(name) for name in (*_UNARY, "square", "abs", "sqrt", "exp", "log", "tanh", "relu", "sigmoid", "silu")}
)


@_named("gelu")
def _gelu(input: Any, approximate: str = "none") -> Value:
    x = features_of(input)
    if approximate == "none":
        return x.then("gelu")
    gain = 2 * math.sqrt(2 / math.pi)
    return (((x.then("square") * (0.044715 * gain) + gain) * x).then("sigmoid") * x).to(x.dtype)


def _normalize_batch(input: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, eps: float) -> Value:
    if training or mean is None:
        raise Unrecordable("a batch norm that takes its statistics from the batch; call model.eval() first")
    scale = (constant(fixed(variance)) + eps).rsqrt() * (1 if weight is None else constant(fixed(weight)))
    shift = (0 if bias is None else constant(fixed(bias))) - constant(fixed(mean)) * scale
    return along_channels(input, 1) * scale + shift


@_named("functional.batch_norm")
def _functional_batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    return _normalize_batch(input, running_mean, running_var, weight, bias, training, eps)


@_named("batch_norm")
def _batch_norm(
    input: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: Any, eps: float, cudnn: Any
) -> Value:
    return _normalize_batch(input, mean, var, weight, bias, training, eps)


@_named("layer_norm")
def _layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    x = along_channels(input, [-1] * len(normalized_shape))
    centred = x - x.fold("sum") / x.channels
    deviation = (centred.then("square").fold("sum") / x.channels + eps).then("sqrt")
    return (centred / deviation * fixed(weight) + fixed(bias)).to(x.dtype)


def _product(input: Any, weight: torch.Tensor, bias: Any, axis: int = -1) -> Value:
    dtype = plain(input).dtype
    dtype = (dtype != torch.float64 and autocast_dtype(weight.device)) or dtype
    weight = weight if weight.ndim == 2 else weight.reshape(len(weight), 1)
    return along_channels(input, axis).convolve(weight, None, dtype) + (None if bias is None else _operand(bias, input))


@_named("mm", "matmul")
def _matrix_product(input: Any, other: Any) -> Value:
    features_of(input)
    return _product(input, fixed(other), None)


FUNCTIONS["linear"] = lambda input, weight, bias=None: _product(input, fixed(weight).t(), bias)
FUNCTIONS["addmm"] = lambda input, mat1, mat2: _product(mat1, fixed(mat2), input)


@_named("conv1d")
def _convolve_channels(input: Any, weight: Any, bias: Any = None, *geometry: Any, **keywords: Any) -> Value:
    """On [rows, 1, C], as in efficient channel attention, or on [rows, C, 1]. Either way it is a matrix."""
    x, shape, weight = features_of(input), plain(input).shape, fixed(weight)
    if len(shape) != 3:
        raise Unrecordable("a conv1d along the rows")
    identity = torch.eye(x.channels, dtype=torch.float64).reshape(-1, *shape[1:])
    matrix = torch.conv1d(identity, weight.detach().cpu().double(), None, *geometry, **keywords).flatten(1)
    return _product(input, matrix.to(weight.device), fixed(bias), 1 if shape[1] > 1 else 2)


@_named("cat", "concat", "concatenate")
def _concatenate(tensors: Any, dim: int = 0) -> Value:
    first = along_channels(traced_in(tensors)[0], dim)
    for tensor in traced_in(tensors):
        first = first.on(features_of(tensor).rows)
    return first.graph.concatenate([features_on(first.graph, first.rows, tensor) for tensor in tensors])


FUNCTIONS["hstack"] = lambda tensors: _concatenate(tensors, 1)
FUNCTIONS["sum"] = lambda input, dim=None, keepdim=False: along_channels(input, dim).fold("sum")
FUNCTIONS["amax"] = lambda input, dim=None, keepdim=False: along_channels(input, dim).fold("max")
FUNCTIONS["mean"] = lambda input, dim=None, keepdim=False: FUNCTIONS["sum"](input, dim) / features_of(input).channels


@_named("norm", "linalg_norm", "linalg_vector_norm")
def _norm(
    input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None, ord: Any = None
) -> Value:
    x, p = along_channels(input, dim), p if ord is None else ord
    if p in (2, "fro", None):
        return x.then("square").fold("sum").then("sqrt")
    if isinstance(p, str) or p <= 0 or out is not None:
        raise Unrecordable(f"the norm of order {p!r}")
    return (
        x.then("abs").fold("max") if p == math.inf else x.then("abs").then("power", p).fold("sum").then("power", 1 / p)
    )


@_named("normalize")
def _normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Value:
    return features_of(input) / _norm(input, p, dim, out=out).then("maximum", eps)


def _logits(input: Any, dim: Any) -> Value:
    x = along_channels(input, 1 if dim is None and plain(input).ndim == 2 else dim)
    return x.to(at_least_single(x.dtype)) - x.fold("max")


@_named("softmax")
def _softmax(input: Any, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> Value:
    powers = _logits(input, dim).then("exp")
    return powers / powers.fold("sum")


@_named("log_softmax")
def _log_softmax(input: Any, dim: Any = None, _stacklevel: Any = 3, dtype: Any = None) -> Value:
    logits = _logits(input, dim)
    return logits - logits.then("exp").fold("sum").then("log")


@_named("dropout", "alpha_dropout")
def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    if training and p > 0:
        raise Unrecordable("dropout that is switched on; call model.eval() first")
    return features_of(input)
