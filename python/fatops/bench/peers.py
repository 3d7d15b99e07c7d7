"""Other projects' implementations, where they are already installed."""

from __future__ import annotations

import functools
import importlib
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from fatops.bench.cases import LARGE_CLOUD
from fatops.bench.results import ORIGINAL
from fatops.bench.timing import on_default_stream
from fatops.bench.workload import Implementation

_IM2COL_STEP = 64


def deform_attn(also: Sequence[str]) -> list[Implementation]:
    """Deformable-DETR's extension, mmcv's and msda-triton, as functions of (shapes, starts, value, locations, weights).

    They want one dtype throughout, so 16-bit values are widened.
    """

    def widened(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda shapes, starts, value, *samples: function(shapes, starts, value.float(), *samples).to(value.dtype)

    def adapt(extension: Any, fills_gradients: bool) -> Callable[..., Tensor]:
        def forward(ctx: Any, shapes: Tensor, starts: Tensor, value: Tensor, *samples: Tensor) -> Tensor:
            ctx.save_for_backward(value, shapes, starts, *samples)
            return extension.ms_deform_attn_forward(value, shapes, starts, *samples, _IM2COL_STEP)

        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            value, _, _, *samples = saved = ctx.saved_tensors
            filled = [torch.zeros_like(tensor) for tensor in (value, *samples)] if fills_gradients else []
            made = extension.ms_deform_attn_backward(*saved, grad.contiguous(), *filled, _IM2COL_STEP)
            return (None, None, *(filled or made))

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type("PeerDeformAttn", (torch.autograd.Function,), methods)
        return widened(function.apply)

    def adapt_triton(module: Any) -> Callable[..., Tensor]:
        attend = module.multiscale_deformable_attention
        return widened(lambda shapes, _, value, *samples: attend(value, shapes, *samples, "zeros", False).flatten(2))

    entry = "ms_deform_attn_forward"
    found = _peer(ORIGINAL, "MultiScaleDeformableAttention", entry, lambda module: adapt(module, False), "graph")
    found += _peer("mmcv", "mmcv._ext", entry, lambda module: adapt(module, True), "graph")
    if "msda_triton" in also:
        found += _peer("msda_triton", "msda_triton", "multiscale_deformable_attention", adapt_triton, "graph")
    return found


def compiled(function: Callable[..., Tensor]) -> list[Implementation]:
    """The reference implementation under `torch.compile`, where PyTorch has that and Triton."""
    if not hasattr(torch, "compile") or not installed("triton"):
        return []
    config = importlib.import_module("torch._functorch.config")
    if hasattr(config, "donated_buffer"):
        config.donated_buffer = False  # type: ignore[attr-defined]  # The backward pass is timed many times over.
    return [Implementation("torch_compile", torch.compile(function, dynamic=False), "queued")]


def dcnv4(settings: tuple[float, ...]) -> list[Implementation]:
    """DCNv4's package, which picks its own launch settings."""

    def adapt(module: Any) -> Callable[..., Tensor]:
        return lambda *operands: module.DCNv4Function.apply(*operands, *settings, 256, 0)

    return _peer(ORIGINAL, "DCNv4.functions", "DCNv4Function", adapt, "graph")


def stylegan(operator: str, with_options: Callable[[Any], Callable[..., Tensor]]) -> list[Implementation]:
    """StyleGAN's plugin, if its repository is on the path, and mmcv's port of it."""

    def adapt(module: Any) -> Callable[..., Tensor]:
        return with_options(getattr(module, operator))

    return [
        *_peer(ORIGINAL, f"torch_utils.ops.{operator}", operator, adapt, "queued"),
        *_peer("mmcv", f"mmcv.ops.{operator}", operator, adapt, "queued"),
    ]


def sparse_conv(coordinates: Tensor, kernel: int) -> list[Implementation]:
    """MinkowskiEngine's submanifold convolution. Its manager keeps the map after the first call."""

    def adapt(engine: Any) -> Callable[..., Tensor]:
        @functools.lru_cache(maxsize=None)
        def prepared() -> tuple[Any, Any]:
            tensor = engine.SparseTensor(torch.ones(len(coordinates), 1, device=coordinates.device), coordinates)
            return tensor, engine.KernelGenerator(kernel_size=kernel, stride=1, dilation=1, dimension=3)

        def convolve(features: Tensor, weight: Tensor) -> Tensor:
            tensor, generator = prepared()
            key, mode = tensor.coordinate_map_key, engine.ConvolutionMode.DEFAULT
            function = engine.MinkowskiConvolutionFunction
            return function.apply(features, weight, generator, mode, key, key, tensor.coordinate_manager)

        return convolve

    return _peer(ORIGINAL, "MinkowskiEngine", "SparseTensor", adapt, "kernels")


def half_sparse_conv(coordinates: Tensor, weight: Tensor, also: Sequence[str]) -> list[Implementation]:
    """The 3 x 3 x 3 submanifold convolutions of spconv and FlexGEMM. Both keep the map of the first call."""
    # Their weights are [C_out, 3, 3, 3, C_in] with the last axis fastest, and those of fatops have the first fastest.
    indices = coordinates[:, [0, 3, 2, 1]].contiguous()
    batch, *grid = (indices.amax(0) + 1).tolist()
    _, inputs, outputs = weight.shape
    theirs = weight.detach().permute(2, 0, 1).reshape(outputs, 3, 3, 3, inputs).contiguous()
    theirs.requires_grad_()  # Within a peer's backward pass, a view says that it learns only if its base does.
    maps: dict[str, Any] = {}

    def adapt_spconv(spconv: Any) -> Callable[..., Tensor]:
        layer = spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key="map")
        del layer.weight

        def convolve(features: Tensor, weight: Tensor) -> Tensor:
            layer.weight = _InTheirLayout.apply(weight, theirs)
            if "spconv" not in maps:
                maps["spconv"] = layer(spconv.SparseConvTensor(features, indices, grid, batch))
            return layer(maps["spconv"].replace_feature(features)).features

        return convolve

    def adapt_flex(module: Any) -> Callable[..., Tensor]:
        bias = weight.new_zeros(outputs)  # Its backward pass fails without one.

        def call(features: Tensor, weight: Tensor) -> Tensor:
            shape = torch.Size([batch, inputs, *grid])
            output, maps["flex"] = module.sparse_submanifold_conv3d(
                features, indices, shape, weight, bias, maps.get("flex")
            )
            return output

        def convolve(features: Tensor, weight: Tensor) -> Tensor:
            if "flex" not in maps:
                # It builds its maps while it tunes, and is safe doing so only on the default stream.
                with on_default_stream(features.device):
                    output = call(features.detach().requires_grad_(), theirs.detach().requires_grad_())
                    output.backward(output.detach())
            return call(features, _InTheirLayout.apply(weight, theirs))

        return convolve

    found = _peer(ORIGINAL, "spconv.pytorch", "SubMConv3d", adapt_spconv, "queued") if "spconv" in also else []
    if "flexgemm" in also and len(coordinates) > LARGE_CLOUD:  # It tunes for minutes on each new size of cloud.
        found += _peer("flexgemm", "flex_gemm.ops.spconv", "sparse_submanifold_conv3d", adapt_flex, "queued")
    return found


class _InTheirLayout(torch.autograd.Function):
    """Hands over a weight that was laid out beforehand, so that no copy counts against a peer."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, theirs: Tensor) -> Tensor:
        return theirs.view_as(theirs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.flatten(1, 3).permute(1, 2, 0), None


def installed(module_name: str) -> Callable[[], Any] | None:
    """None if the module is absent or is a drop-in of fatops. Otherwise a function that gives it, or raises."""
    module = _imported(module_name)
    if module is None or vars(module).get("__fatops__"):
        return None

    def get() -> Any:
        if isinstance(module, Exception):
            raise ImportError(f"{module_name} is installed but does not import: {module}")
        return module

    return get


def _peer(
    name: str, module_name: str, entry: str, adapt: Callable[[Any], Callable[..., Tensor]], method: str
) -> list[Implementation]:
    """No implementation if the module is absent or is a drop-in of fatops, and one that raises if it is broken."""
    get = installed(module_name)
    if get is None:
        return []
    try:
        function = getattr(get(), entry, None)
    except ImportError:
        return [Implementation(name, lambda *operands: get(), method)]
    if function is None or (function.__module__ or "").split(".")[0] == "fatops":
        return []
    return [Implementation(name, adapt(get()), method)]


@functools.lru_cache(maxsize=None)
def _imported(name: str) -> Any:
    """The module, None if it is not installed, or what its import raised."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        return None if f"{name}.".startswith(f"{error.name}.") else error
    except Exception as error:
        return error
