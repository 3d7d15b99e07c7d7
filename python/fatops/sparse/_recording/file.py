"""Writes a graph as a safetensors file. The C++ library is its only reader."""

from __future__ import annotations

import json
import struct
from typing import Any, Sequence

import torch

from fatops.sparse._recording.graph import Line, Term, Value, Weight, at_least_single

FORMAT = "fatops.sparse.Network"
VERSION = "1"
_DTYPES = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64", torch.int32: "I32"}


def write_network(lines: Sequence[Line], outputs: Sequence[Value], result: Any, batch_last: bool = False) -> bytes:
    """`result` tells Python how to arrange the outputs, and `batch_last` where the model has its batch indices."""
    writer = _Writer()
    text = [writer.line(line) for line in lines] + [f"output {writer.names[value]}" for value in outputs]
    metadata = {"format": FORMAT, "version": VERSION, "graph": "\n".join(text), "result": json.dumps(result)}
    return _safetensors(writer.tensors, {**metadata, "batch_column": "last"} if batch_last else metadata)


def metadata_of(contents: bytes) -> dict[str, str]:
    """For a file that the library has checked."""
    (length,) = struct.unpack_from("<Q", contents)
    return json.loads(contents[8 : 8 + length].decode(errors="replace"))["__metadata__"]


class _Writer:
    def __init__(self) -> None:
        self.names: dict[Line, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}

    def line(self, line: Line) -> str:
        name = self.names[line] = f"{'v' if isinstance(line, Value) else line.kind[0]}{len(self.names)}"
        attributes = dict(line.attributes)
        dtype = line.dtype if isinstance(line, Value) else torch.float32
        if line.kind == "pointwise":
            attributes["dtype"] = dtype
        words = [line.kind, name]
        for key, item in attributes.items():
            if item is not None and item is not False:
                precision = torch.float64 if key == "slope" else dtype
                words.append(f"{key}={self._text(item, f'{name}.{key}', precision)}")
        return " ".join(words)

    def _text(self, item: Any, name: str, dtype: torch.dtype) -> str:
        """`name` and `dtype` are for a tensor."""
        if isinstance(item, Line):
            return self.names.get(item, item.kind)
        if isinstance(item, Term):
            operand = "" if item.operand is None else f":{self._text(item.operand, name, dtype)}"
            return item.function + operand + (f"@{self.names[item.table]}" if item.table else "")
        if isinstance(item, Weight):
            self.tensors[name] = (item.tensor.cpu().double() * item.scale).to(dtype)
            return name
        if isinstance(item, torch.Tensor):
            self.tensors[name] = item.detach().to("cpu", at_least_single(dtype))
            return name
        if isinstance(item, (list, tuple)):
            return ",".join(self._text(part, f"{name}.{index}", dtype) for index, part in enumerate(item))
        return _DTYPES[item] if isinstance(item, torch.dtype) else str(int(item) if isinstance(item, bool) else item)


def _safetensors(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> bytes:
    header: dict[str, Any] = {"__metadata__": metadata}
    pieces, end = [], 0
    # The widest elements first, so that every tensor is aligned with no gap before it.
    for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].element_size()):
        pieces.append(tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
        start, end = end, end + len(pieces[-1])
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *pieces])
