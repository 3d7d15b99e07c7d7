"""ONNX files in which an operator stays one node. Plain `torch.onnx.export` needs nothing from here."""

from fatops.onnx._export import export, export_for_tensorrt
from fatops.onnx._format import DOMAIN, VERSION

__all__ = ["DOMAIN", "VERSION", "export", "export_for_tensorrt"]
