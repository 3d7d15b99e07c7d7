"""A recorded network in Python: one call into the library for each frame."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import Any, Sequence

import torch

from fatops import _native
from fatops._arguments import as_ints
from fatops._backends import onnx_export, tracing
from fatops._backends.pytorch import TORCH
from fatops._cached.with_torch import CachedTensors
from fatops._files import write_whole
from fatops.sparse._checks import as_numbers, expect_tensor
from fatops.sparse._recording import results
from fatops.sparse._recording.file import metadata_of
from fatops.sparse._recording.results import Output


class Network:
    """A model as `fatops.sparse.record` has recorded it. It runs on the device of its input, and gives no gradients.

    Threads may share it. Its weights go to a device when it first runs there, and stay until it is deleted.

    Args:
        contents: The bytes of a file that `save` has written.

    Attributes:
        dimension: D, the number of spatial axes of the input.
        in_channels: C, the number of its channels.
        maps: The number of coordinate maps that a frame builds.
        weight_bytes: The memory that it holds on each device, outside PyTorch's allocator.
    """

    def __init__(self, contents: bytes) -> None:
        if not isinstance(contents, bytes):
            raise TypeError(f"contents must be bytes, got {type(contents).__name__}: Network.load takes a path")
        self.dimension, self.in_channels, self.maps, outputs, self.weight_bytes = _native.describe_network(contents)
        self._contents = contents
        self._layout = _layout_in(contents, outputs, self.dimension)
        self._batch_last = metadata_of(contents).get("batch_column") == "last"
        self._loaded: dict[torch.device, Any] = {}
        self._loading = threading.Lock()

    @classmethod
    def load(cls, path: str | os.PathLike) -> Network:
        """Reads a file that `save` has written. Nothing in it is run as code, and a damaged one is a ValueError."""
        os.stat(path)
        _native.describe_network_file(os.fsencode(path))  # What is not a network is refused before it is read.
        return cls(Path(path).read_bytes())

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file, which the C++ library reads too."""
        write_whole({Path(path): self._contents})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._contents,)

    def __repr__(self) -> str:
        sizes = f"dimension={self.dimension}, in_channels={self.in_channels}, maps={self.maps}"
        return f"Network({sizes}, weight_bytes={self.weight_bytes})"

    def __call__(self, features: torch.Tensor, coordinates: torch.Tensor) -> Any:
        """The model's result for `features` [n, C] at `coordinates` [n, 1 + D]."""
        if tracing.is_exporting_onnx():
            return self._export(features, coordinates)
        outputs, _ = self._run(features, coordinates)
        return results.arrange(
            self._layout, lambda entry: results.as_result(entry, outputs[entry["output"]], coordinates)
        )

    def count_rows(self, features: torch.Tensor, coordinates: torch.Tensor) -> list[int]:
        """The rows that each of the maps has for this cloud, from which to choose a capacity."""
        return self._run(features, coordinates, wants_report=True)[1][1:].tolist()

    def run_padded(
        self,
        features: torch.Tensor,
        coordinates: torch.Tensor,
        capacity: int | Sequence[int],
        count: torch.Tensor | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """Runs a frame without waiting for the GPU, so that it can be captured in a CUDA graph after one such run.

        Args:
            capacity: The rows to which each map is padded: one number, or one for each map.
            count: int32 [1] on the device: how many of the n rows are in use. By default all are.

        Returns:
            The result, in which a field is its features, a sparse tensor is (features, coordinates), and padding is 0
            in features and -1 in coordinates. And an int32 report [1 + maps] on the device: a fault, and then the rows
            that each map needs. The fault is 0 for none, 1 if a capacity was too small, 2 for a coordinate that is not
            finite or does not fit int32, 3 for a row outside a dense output, and 4 for repeated coordinates in a model
            of spconv or TorchSparse. After a fault all features are NaN.
        """
        rooms = as_ints("capacity", capacity, max(self.maps, 1), 0)
        outputs, report = self._run(features, coordinates, count, rooms, wants_report=True)
        return self._as_tensors(outputs), report

    def _as_tensors(self, outputs: Sequence[Output]) -> Any:
        def plain(entry: dict[str, Any]) -> Any:
            output = outputs[entry["output"]]
            return output[:2] if entry.get("kind") in ("sparse", "sites") else output.features

        return results.arrange(self._layout, plain)

    def _export(self, features: Any, coordinates: Any) -> Any:
        write = onnx_export.NETWORK_WRITER.get()
        if write is None:
            raise NotImplementedError(
                "a recorded network has no form in standard ONNX nodes: export it with fatops.onnx.export"
            )
        expect_tensor("features", features)
        expect_tensor("coordinates", coordinates)
        coordinates = as_numbers("coordinates", coordinates)
        if self._batch_last:
            coordinates = torch.cat([coordinates[:, -1:], coordinates[:, :-1]], 1)
        outputs = write(self._contents, self._run_batch_first, features, coordinates)
        if self._batch_last:
            outputs = [(values, torch.cat([rows[:, 1:], rows[:, :1]], 1)) for values, rows in outputs]
        return self._as_tensors([Output(values, rows, None) for values, rows in outputs])

    def _run_batch_first(self, features: torch.Tensor, coordinates: torch.Tensor) -> list[Any]:
        """The features and the coordinates of each output, as the library gives them."""
        _, *arrays = CachedTensors.build(TORCH.run_function, self._launch, features, coordinates, None, (), False)
        return list(zip(arrays[::3], arrays[1::3]))

    def _run(
        self,
        features: Any,
        coordinates: Any,
        count: Any = None,
        capacity: Sequence[int] = (),
        wants_report: bool = False,
    ) -> tuple[list[Output], Any]:
        expect_tensor("features", features)
        expect_tensor("coordinates", coordinates)
        if count is not None:
            expect_tensor("count", count)
        coordinates = as_numbers("coordinates", coordinates)
        frame = (features, coordinates.roll(1, -1) if self._batch_last else coordinates, count, capacity, wants_report)
        report, *arrays = CachedTensors.build(TORCH.run_function, self._launch, *frame)
        if self._batch_last:
            arrays[1::3] = [None if rows is None else rows.roll(-1, 1) for rows in arrays[1::3]]
        return [Output(*arrays[first : first + 3]) for first in range(0, len(arrays), 3)], report

    def _launch(
        self, backend: Any, features: Any, coordinates: Any, count: Any, capacity: Sequence[int], wants_report: bool
    ) -> list[Any]:
        loaded = self._loaded.get(features.device)
        if CachedTensors.is_capturing(features) and (loaded is None or not capacity):
            raise RuntimeError(
                "a network can be captured in a CUDA graph only with run_padded, and only once it has run on that GPU"
            )
        features, coordinates = features.detach().resolve_neg(), coordinates.resolve_neg()
        if loaded is None:
            with self._loading:
                loaded = self._loaded.get(features.device) or _native.Network(backend, features, self._contents)
                self._loaded[features.device] = loaded
        report = features.new_empty(1 + self.maps, dtype=torch.int32) if wants_report else None
        return [report, *loaded.run(backend, features, coordinates, report, count, capacity)]


def _layout_in(contents: bytes, outputs: int, dimension: int) -> Any:
    """A file from another writer may have none, and then gives its outputs in a tuple."""
    text = metadata_of(contents).get("result")
    try:
        layout = {"tuple": [{"output": number} for number in range(outputs)]} if text is None else json.loads(text)
        results.arrange(layout, lambda entry: results.check_entry(entry, outputs, dimension))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"the file's metadata must describe the model's result, got {error!r:.200}") from None
    return layout
