"""The library's descriptions of its operators, and what Python adds to each."""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple, Sequence

from fatops import _native
from fatops._arguments import Array, as_float, as_int


class Operand(NamedTuple):
    name: str
    kind: str
    """"floats", "indices", "numbers", or "table" for one that may be on the host."""
    is_optional: bool


class Attribute(NamedTuple):
    """As `fatops_attribute` in fatops/c.h. A default that is not a finite number is None."""

    name: str
    type: str
    length: int
    default: float | None
    lowest: int
    highest: int
    choices: tuple[str, ...]


class Result(NamedTuple):
    """What a shape rule says of an output. It is on the first input's device, and by default in its dtype."""

    shape: Sequence[int]
    dtype: Any = None
    channels_last: bool = False


def like(array: Array | None) -> Result | None:
    return None if array is None else Result(array.shape, array.dtype)


def is_channels_last(tensor: Array) -> bool:
    return tensor.ndim == 4 and not tensor.is_contiguous() and tensor.permute(0, 2, 3, 1).is_contiguous()


def widened(tensor: Array) -> Array:
    """For composed forms, which compute 16-bit types in fp32 as the kernels do."""
    return tensor.float() if tensor.element_size() == 2 else tensor


_DESCRIPTIONS = {name: (index, *rest) for index, (name, *rest) in enumerate(_native.operators())}
FAMILIES = tuple(dict.fromkeys(family for _, family, *_ in _DESCRIPTIONS.values()))
DEFINITIONS: dict[str, Definition] = {}


class Definition:
    """The operator that the library describes as `name`.

    Its arguments are positional: the inputs, the attributes and, if it has optional outputs, a bool for each output
    that says whether it is wanted. None, or leaving an argument off the end, takes the default.

    Args:
        shapes: The arguments to a `Result`, or None, for each output. It serves PyTorch's compilers, whose sizes are
            symbolic. An operator that has none is not registered with PyTorch.
        record: `record(run, ctx, *arguments)` is the `forward` of its autograd Function. `run(operator, arguments)`
            computes with no autograd history.
        backward: The Function's `backward`, which may leave off the Nones at the end; or why there is no gradient.
        adjoint: In place of those two, for an operator with one output: the operator that gives its gradients. It takes
            the output's gradient and then the operands and attributes of the same names. A list of no fixed length
            must be a copy of the caller's. `<input>_dtype` is that input's dtype, if it needs a gradient.
        differentiable: How many of the first inputs `backward` serves; by default all.
        composed: The same result from PyTorch's own functions. It is slow, and stands in wherever the kernels do not
            reach: under torch.func, in forward mode, and for the gradients of the other inputs.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[..., Sequence[Any]] | None = None,
        record: Callable[..., Any] | None = None,
        backward: Callable[..., tuple[Any, ...]] | str = "",
        differentiable: int | None = None,
        composed: Callable[..., Any] | None = None,
        adjoint: Definition | None = None,
    ) -> None:
        self.index, self.family, inputs, attributes, outputs = _DESCRIPTIONS[name]
        self.name, self.shapes, self.record, self.composed, self.adjoint = name, shapes, record, composed, adjoint
        self.backward = backward or f"fatops::{name} has no gradient"
        self.inputs = tuple(Operand(*fields) for fields in inputs)
        self.outputs = tuple(Operand(*fields) for fields in outputs)
        self.attributes = tuple(
            Attribute(*fields)._replace(default=fields[3] if math.isfinite(fields[3]) else None)
            for fields in attributes
        )
        self.floating = sum(operand.kind in ("floats", "numbers") for operand in self.inputs)
        self.differentiable = 0 if shapes is None else self.floating if differentiable is None else differentiable
        self.takes_wanted = any(operand.is_optional for operand in self.outputs)
        # PyTorch's back end sets these: the registered operator, and the Functions for any tensors and for plain ones.
        self.overload: Any = None
        self.apply: Any = None
        self.apply_plain: Any = None
        DEFINITIONS[name] = self

    def normalised(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """All the arguments, with the attributes checked and in their one plain form."""
        first, last = len(self.inputs), len(self.inputs) + len(self.attributes)
        given = [*arguments, *[None] * (last + 1 - len(arguments))]
        values = [_plain(attribute, value) for attribute, value in zip(self.attributes, given[first:last])]
        if self.takes_wanted:
            values.append(None if given[last] is None else list(given[last][: len(self.outputs)]))
        return (*given[:first], *values)


def _plain(attribute: Attribute, value: Any) -> Any:
    if attribute.type == "boolean":
        return bool(value)
    if attribute.type == "choice":
        if value is not None and (not isinstance(value, str) or value not in attribute.choices):
            raise ValueError(f"{attribute.name} must be one of {', '.join(attribute.choices)}, got {value!r}")
        return value or attribute.choices[0]
    if value is None and attribute.default is not None:
        value = attribute.default if attribute.type == "real" else int(attribute.default)
    if attribute.type == "dtype" and value is not None and "float" not in str(value):
        raise ValueError(f"{attribute.name} must be float16, bfloat16, float32 or float64, got {value!r}")
    if value is None or attribute.type == "dtype":
        return value
    if attribute.length == 1:
        return _number(attribute, value)
    is_list = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    if attribute.length == 0:
        if not is_list:
            raise TypeError(f"{attribute.name} must be a list, got {value!r}")
        rows = [row if isinstance(row, (list, tuple)) else [row] for row in value]
        return [_number(attribute, item) for row in rows for item in row] or None
    counts = [count for count in range(2, attribute.length + 1) if attribute.length % count == 0]
    if is_list and len(value) not in counts:
        lengths = f" or {counts[0]}" if len(counts) == 1 else ", or " + " or ".join(map(str, counts))
        raise ValueError(f"{attribute.name} must be an integer{lengths} of them, got {value!r}")
    items = [_number(attribute, item) for item in (value if is_list else [value])]
    return [item for item in items for _ in range(attribute.length // len(items))]


def _number(attribute: Attribute, value: Any) -> Any:
    if attribute.type == "real":
        number = as_float(attribute.name, value)
        # AOTInductor cannot load a model with an infinite argument, and no clamp is what None stands for.
        return None if number == math.inf and attribute.name == "clamp" else number
    if type(value).__name__ == "SymInt":  # Reading a symbolic size would fix it.
        return value
    return as_int(attribute.name, value, attribute.lowest, attribute.highest)
