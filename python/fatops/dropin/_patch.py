"""Redirects models that use plain PyTorch or torchvision, and so import nothing that the hook could serve."""

from __future__ import annotations

import functools
import weakref
from typing import Any

_CAPTURED = "ms_deformable_attn_core"
_UNPATCHED = "_unpatched_functions"  # It stays with the layer, so that a copy of the layer can be unpatched too.

_patched: weakref.WeakSet[Any] = weakref.WeakSet()
"""Weak, so that a patched model can still be freed."""


def patch(model: Any) -> list[str]:
    """Makes a model run fatops' deformable attention, deformable convolution and modulated convolution.

    It knows the attention of transformers, RT-DETR, D-FINE, RF-DETR, mmcv, GroundingDINO and detrex, torchvision's
    `deform_conv2d`, and NVIDIA's StyleGAN2 and StyleGAN3 generators.

    Only this model's layers change, and their parameters and `state_dict` stay as they are.

    Returns:
        The names of the places that now call fatops.
    """
    from fatops.dropin._subclasses import redirected_methods

    places, forks = [], []
    for path, layer in _named_layers(model):
        _restore(layer)
        if type(layer).__name__ == "SynthesisNetwork":
            from fatops.dropin._generators import ForkError, patched_class

            try:
                layer.__class__ = patched_class(layer, _patched.add)
            except ForkError as error:
                forks.append(f"{path or 'model'} is left alone, because {error}")
                continue
            _patched.add(layer)
            places.append(f"{path}.forward".lstrip("."))
            continue
        layer_class: type = type(layer)
        changed = redirected_methods(layer_class)
        if changed:
            layer.__class__ = _patched_class(layer_class)
        ours = _redirected_attributes(layer)
        if ours:
            vars(layer)[_UNPATCHED] = {name: vars(layer)[name] for name in ours}
            vars(layer).update(ours)
            changed += ours
        if changed:
            _patched.add(layer)
        places += [f"{path}.{name}".lstrip(".") for name in changed]
    if forks and not places:
        raise ValueError(f"model must have a StyleGAN synthesis network like NVIDIA's, but {'; '.join(forks)}")
    if not places:
        raise ValueError(
            "model must have a deformable attention layer or convolution, or a StyleGAN synthesis network, that "
            f"fatops can patch, got a {type(model).__name__} with none. A model that imports a compiled extension "
            "needs `fatops run` or fatops.dropin.enable() instead"
        )
    return places


def unpatch(model: Any = None) -> None:
    """Undoes `patch` for `model`, or for every model that it was given."""
    for layer in list(_patched) if model is None else [layer for _, layer in _named_layers(model)]:
        _restore(layer)


def _named_layers(model: Any) -> list[tuple[str, Any]]:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _redirected_attributes(layer: Any) -> dict[str, Any]:
    """For the functions that a layer holds, bare or in a `functools.partial`."""
    from fatops.dropin._attention_functions import BY_FOREIGN_NAME
    from fatops.dropin._torchvision import for_torchvision

    found = {}
    for name, value in vars(layer).items():
        bound = value if isinstance(value, functools.partial) else None
        theirs = bound.func if bound else value
        attention = BY_FOREIGN_NAME.get(getattr(theirs, "__name__", "")) if name == _CAPTURED else None
        ours = attention or for_torchvision(theirs)
        if ours is not theirs:
            found[name] = functools.partial(ours, *bound.args, **bound.keywords) if bound else ours
    return found


def _restore(layer: Any) -> None:
    if "_unpatched_class" in vars(type(layer)):
        layer.__class__ = layer._unpatched_class
    vars(layer).update(vars(layer).pop(_UNPATCHED, {}))
    _patched.discard(layer)


@functools.lru_cache(maxsize=None)
def _patched_class(original: type) -> type:
    """Unlike a method bound to the layer, a class also serves the replicas that `DataParallel` makes."""
    from fatops.dropin._subclasses import redirected_class

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name, which here leads to the original.
        return (_new_patched_layer, (original,), *object.__reduce_ex__(layer, 2)[2:])

    return redirected_class(original, {"_unpatched_class": original, "__reduce_ex__": reduce})


def _new_patched_layer(original: type) -> Any:
    layer: Any = object.__new__(_patched_class(original))
    _patched.add(layer)
    return layer
