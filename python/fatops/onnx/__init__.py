"""ONNX files in which an operator stays one node, and the library that runs such nodes in ONNX Runtime.

Plain `torch.onnx.export` needs nothing from here. Importing this needs neither PyTorch nor `onnx`.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

__all__ = ["export", "export_for_tensorrt", "library_path"]

_LIBRARY = Path(__file__).resolve().parents[1] / "libfatops_onnxruntime.so"


def export(model: Any, args: Any, f: str | os.PathLike, **options: Any) -> None:
    """Writes the file `f`, with each operator as one node of `ai.fatops` whose body is a function of standard nodes.

    A `fatops.sparse.Network` becomes one node with no body, which only fatops' library runs.

    Args:
        model, args, options: As for `torch.onnx.export`; `model` may also be such a network. The weights go into `f`
            itself, which holds at most 2 GB.
    """
    from fatops.onnx._export import with_our_nodes

    if not isinstance(f, (str, os.PathLike)):
        raise TypeError(f"f must be a path, got {type(f).__name__}")
    with_our_nodes(model, args, Path(f), options)


def export_for_tensorrt(model: Any, args: Any, f: Any, *, plugin_version: str = "1", **options: Any) -> Any:
    """`torch.onnx.export`, with deformable attention as TensorRT's own node wherever that node can compute it.

    Args:
        plugin_version: "1", or "2" from TensorRT 10.11.
    """
    from fatops.onnx._export import with_tensorrt_attention

    if plugin_version not in ("1", "2"):
        raise ValueError(f"plugin_version must be '1' or '2', got {plugin_version!r}")
    return with_tensorrt_attention(model, args, f, plugin_version, options)


def library_path() -> str:
    """The library of fatops' kernels, for `onnxruntime.SessionOptions.register_custom_ops_library`."""
    if not _LIBRARY.is_file():
        raise FileNotFoundError(
            f"{_LIBRARY} is missing, because this fatops was built without onnxruntime_c_api.h. Install conda-forge's "
            "onnxruntime-cpp, or set CMAKE_ARGS=-DFATOPS_ONNXRUNTIME_INCLUDE_DIR=FOLDER, and build it again"
        )
    return str(_LIBRARY)
