"""The names of MinkowskiEngine's compiled module that scripts and pickles use."""

from __future__ import annotations

from importlib import import_module

_engine = import_module("MinkowskiEngine")
_SHARED = (
    *import_module("MinkowskiEngine._enums").__all__,
    *import_module("MinkowskiEngine.diagnostics").__all__,
    "CoordinateMapKey",
)
globals().update({name: getattr(_engine, name) for name in _SHARED})
__getattr__ = import_module("MinkowskiEngine._missing").refusal(__name__)

_quantization = import_module("MinkowskiEngine.utils.quantization")
quantize_th = quantize_np = _quantization.quantize
quantize_label_th = quantize_label_np = _quantization.quantize_label
