"""Recognises NVIDIA's synthesis networks, and gives them a class whose `forward` is fatops'.

A `.pkl` brings its own version of the source, so no list of known files would do. Instead a network must read only the
attributes that fatops knows, and a miniature of its class must give the same image and gradients both ways.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from types import ModuleType
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from fatops._for_dropins import convolution, is_unobserved
from fatops.dropin._bytecode import names_in
from fatops.dropin._subclasses import subclass
from fatops.dropin._synthesis import is_as_built, stylegan2, stylegan3

_KNOWN = {
    "SynthesisNetwork": "block_resolutions img_channels img_resolution input layer_names num_ws output_scale w_dim",
    "SynthesisBlock": "architecture channels_last const conv0 conv1 fused_modconv_default img_channels in_channels "
    "is_last num_conv num_torgb resample_filter resolution torgb training use_fp16 w_dim",
    "SynthesisLayer": "act_gain activation affine bias conv_clamp conv_kernel down_factor down_filter in_channels "
    "in_size is_torgb magnitude_ema magnitude_ema_beta noise_const noise_strength out_channels out_size padding "
    "resample_filter resolution up up_factor up_filter use_fp16 use_noise w_dim weight",
    "ToRGBLayer": "affine bias conv_clamp weight weight_gain",
    "SynthesisInput": "affine bandwidth channels freqs phases sampling_rate size transform weight",
    "FullyConnectedLayer": "activation bias bias_gain weight weight_gain",
}
"""The attributes that each class's `forward` may read."""

_MINIATURE = {"w_dim": 6, "img_resolution": 16, "img_channels": 3, "channel_base": 64, "channel_max": 6}
# Of the L2 error. One sample that rounds to the other side of a kink changes the gradient by up to 1%.
_TOLERANCES = {"image": 1e-3, "gradient": 5e-2}


class ForkError(Exception):
    """Why a synthesis network is left alone."""


def patched_class(network: nn.Module, on_copy: Callable[[Any], None]) -> type:
    """The class for a module named SynthesisNetwork, or ForkError. `on_copy` is given each deep copy."""
    original = type(network)
    synthesise = stylegan2 if hasattr(network, "block_resolutions") else stylegan3
    for module in network.modules():
        _check_source(module)
    try:
        verified = _verified_forwards(network, synthesise)
    except ForkError:
        raise
    except Exception as error:
        raise ForkError(f"a miniature of it could not be run ({type(error).__name__}: {error})") from error
    if not all(type(module).forward in verified for module in network.modules()):
        raise ForkError("it has layers that its constructor does not make")

    def forward(self: Any, ws: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or not _is_usual(self, ws, options, verified, synthesise is stylegan2):
            return original.forward(self, ws, *arguments, **options)
        return synthesise(self, ws, options.get("noise_mode", "random"), bool(options.get("force_fp32")))

    def reduce(self: Any, protocol: int) -> Any:
        """A pickle holds the original class, so that a snapshot loads without fatops."""
        twin: Any = object.__new__(original)
        vars(twin).update(vars(self))
        return twin.__reduce__()

    def deepcopy(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        on_copy(twin)
        return twin

    members = {"forward": forward, "__reduce_ex__": reduce, "__deepcopy__": deepcopy, "_unpatched_class": original}
    return subclass(original, (original,), members)


def _is_usual(network: Any, ws: Any, options: dict[str, Any], verified: Any, is_second: bool) -> bool:
    """Whether fatops computes all that this call would do. The original also words the errors."""
    known = ("noise_mode", "force_fp32", "update_emas", *(["fused_modconv"] if is_second else []))
    if any(name not in known for name in options) or (options.get("update_emas") and not is_second):
        return False
    if options.get("noise_mode", "random") not in ("random", "const", "none"):
        return False
    if not isinstance(ws, Tensor) or ws.shape[1:] != (network.num_ws, network.w_dim):
        return False
    if convolution.is_autocasting(ws.float()):
        return False
    _, *layers = modules = list(network.modules())
    are_known = all(type(layer).forward in verified and is_unobserved(layer) for layer in layers)
    return are_known and all(map(is_as_built, modules))


def _check_source(module: nn.Module) -> None:
    """A miniature cannot show what a switch does that is now off, so `forward` may read none."""
    name, forward = type(module).__name__, type(module).forward
    if name not in _KNOWN or not hasattr(forward, "__code__") or "forward" in vars(module):
        raise ForkError(f"it has a layer of the class {name}, which fatops does not know")
    names = names_in(forward.__code__)
    own = {key for key in names if hasattr(module, key) and (key == "training" or not hasattr(nn.Module, key))}
    scope = forward.__globals__
    switches = {key for key in names & scope.keys() if not isinstance(scope[key], (ModuleType, Callable))}  # type: ignore[arg-type]
    lookups = names & ({"hasattr"} if name == "SynthesisNetwork" else {"hasattr", "getattr"})
    unknown = (own - set(_KNOWN[name].split())) | switches | lookups
    if unknown:
        raise ForkError(f"its {name} uses {', '.join(sorted(unknown))}")


def _verified_forwards(network: Any, synthesise: Callable[..., Tensor]) -> frozenset[Any]:
    """The `forward` of each class in a miniature, on which fatops and the original agree."""
    with _ordinary_cpu_state():
        torch.default_generator.manual_seed(0)
        miniature = type(network)(**{**getattr(network, "init_kwargs", {}), **_MINIATURE})
        _disturb(miniature)
        ws = torch.randn(2, miniature.num_ws, miniature.w_dim, requires_grad=True)
        leaves = [ws, *miniature.parameters()]

        def outcome(run: Callable[..., Tensor], *arguments: Any, **options: Any) -> list[Tensor]:
            torch.default_generator.manual_seed(1)
            image = run(*arguments, **options)
            grads = torch.autograd.grad(image, leaves, torch.randn(image.shape), allow_unused=True)
            return [image.detach(), torch.cat([grad.flatten() for grad in grads if grad is not None])]

        for training, mode in ((True, "random"), (False, "const")):
            theirs = outcome(miniature.train(training), ws, noise_mode=mode, force_fp32=True)
            ours = outcome(synthesise, miniature, ws, mode, True)
            for (what, tolerance), expected, actual in zip(_TOLERANCES.items(), theirs, ours):
                if expected.shape != actual.shape or not (actual - expected).norm() <= tolerance * expected.norm():
                    raise ForkError(f"it computes another {what} than NVIDIA's")
    return frozenset(type(module).forward for module in miniature.modules())


@contextlib.contextmanager
def _ordinary_cpu_state() -> Iterator[None]:
    """Whatever the caller has set, and without disturbing its random numbers."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.empty(0).device.type != "cpu" and hasattr(torch.device, "__enter__"):
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


@torch.no_grad()
def _disturb(miniature: nn.Module) -> None:
    """As it starts, a network has no biases, noise or motion, and reaches no clamp."""
    for parameter in miniature.parameters():
        parameter.add_(0.3 * torch.randn_like(parameter))
    for name, buffer in miniature.named_buffers():
        if name.endswith(("magnitude_ema", "transform")):
            buffer.add_(0.5 * torch.rand_like(buffer))
    for module in miniature.modules():
        if getattr(module, "conv_clamp", None) is not None:
            module.conv_clamp = 2.0  # type: ignore[assignment]
