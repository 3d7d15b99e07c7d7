"""Subclasses of a layer whose methods call fatops, while the layer's class and its other users stay as they are."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

from fatops.dropin._attention_functions import BY_FOREIGN_NAME, layer_forward
from fatops.dropin._bytecode import globals_in, names_in, with_globals_renamed
from fatops.dropin._torchvision import for_torchvision


def redirected_methods(layer_class: type) -> list[str]:
    """The names of the methods that `redirected_class` changes."""
    return list({name: None for base in layer_class.__mro__ for name in _own_redirected_methods(base)})


def redirected_class(original: type, extras: dict[str, Any]) -> type:
    """Each changed method goes just before its own class in the resolution order, where `super()` still finds it."""
    changed = [base for base in original.__mro__ if _own_redirected_methods(base)]
    bases = [subclass(base, (base,), _own_redirected_methods(base)) for base in changed]
    return subclass(original, tuple(bases if changed[0] is original else [original, *bases]), extras)


def subclass(original: type, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, bases, {**members, **names})


@functools.lru_cache(maxsize=None)
def _own_redirected_methods(layer_class: type) -> dict[str, Any]:
    if _is_transformers_core(layer_class):
        return {"forward": layer_forward}
    if layer_class.__module__.startswith("torch.nn."):
        return {}
    methods = {name: value for name, value in vars(layer_class).items() if name != "__init__"}
    redirected = {name: _redirect(method, ()) for name, method in methods.items()}
    return {name: method for name, method in redirected.items() if method is not methods[name]}


def _is_transformers_core(layer_class: type) -> bool:
    """mmcv and others give the same name to a whole layer, with projections and other arguments."""
    if layer_class.__name__ != "MultiScaleDeformableAttention":
        return False
    code = getattr(vars(layer_class).get("forward"), "__code__", None)
    return code is not None and code.co_varnames[1:4] == ("value", "value_spatial_shapes", "value_spatial_shapes_list")


def _redirect(function: Any, callers: tuple[Any, ...]) -> Any:
    """A copy of `function` that reaches fatops, directly, through a decorator or through its module's helpers.

    Anything that does not reach a function that fatops replaces is returned as it is.
    """
    if isinstance(function, staticmethod):
        inner = _redirect(function.__func__, callers)
        return function if inner is function.__func__ else staticmethod(inner)
    if not isinstance(function, FunctionType) or function in callers:
        return function
    callers, scope = (*callers, function), function.__globals__
    changes = {}
    names = names_in(function.__code__)
    for name in globals_in(function.__code__) & scope.keys():
        is_helper = isinstance(scope[name], FunctionType) and scope[name].__globals__ is scope
        ours = BY_FOREIGN_NAME.get(name) or for_torchvision(scope[name], names)
        if is_helper and ours is scope[name]:
            ours = _redirect(ours, callers)
        if ours is not scope[name]:
            changes[name] = ours
    cells = function.__closure__ or ()
    closure = tuple(_redirect_cell(cell, names, callers) for cell in cells)
    if not changes and all(new is old for new, old in zip(closure, cells)):
        return function
    # The copy shares the module's variables, which may change later. Only it reads the private names that are added.
    renamed = {name: f"_fatops_{name}" for name in changes}
    scope.update({renamed[name]: ours for name, ours in changes.items()})
    code = with_globals_renamed(function.__code__, renamed)
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.wraps(function)(copy)


def _redirect_cell(cell: Any, names: set[str], callers: tuple[Any, ...]) -> Any:
    try:
        content = cell.cell_contents
    except ValueError:  # The variable was never assigned.
        return cell
    ours = _redirect(for_torchvision(content, names), callers)
    return cell if ours is content else (lambda: ours).__closure__[0]  # type: ignore[index]
