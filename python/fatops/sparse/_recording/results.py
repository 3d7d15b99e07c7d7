"""How a network's outputs make up the model's result: tensors, sparse tensors and fields, in lists and dictionaries.

A layout is that result as JSON, with {"output": number, ...} for each tensor. It comes from a file, so nothing that it
names is ever imported or called unless it is one of fatops' own kinds of class.
"""

from __future__ import annotations

import sys
from typing import Any, Callable, NamedTuple

import torch

from fatops._coordinates import CoordinateMap, MapArrays
from fatops.sparse._manager import CoordinateManager
from fatops.sparse._recording.graph import Unrecordable
from fatops.sparse._sites import SiteRows, ascending_order
from fatops.sparse._tensor import Rows, SparseTensor, TensorField, new_rows


class Output(NamedTuple):
    features: torch.Tensor
    # Of its map, if it lies on one.
    coordinates: torch.Tensor | None
    table: torch.Tensor | None


def layout_of(result: Any, entry_of: Callable[[Any], dict[str, Any]]) -> Any:
    """`entry_of` is called for each tensor, sparse tensor and field, and gives at least its "output"."""
    if isinstance(result, torch.Tensor):
        return entry_of(result)
    if isinstance(result, SiteRows):
        return {**entry_of(result), "kind": "sites", "class": [type(result).__module__, type(result).__name__]}
    if isinstance(result, Rows):
        return {
            **entry_of(result),
            "kind": "field" if isinstance(result, TensorField) else "sparse",
            "tensor_stride": list(result.key.tensor_stride),
            "classes": [[kind.__module__, kind.__name__] for kind in (type(result), type(result.manager))],
        }
    if isinstance(result, (list, tuple)):
        return {"list" if isinstance(result, list) else "tuple": [layout_of(item, entry_of) for item in result]}
    if isinstance(result, dict) and all(isinstance(key, str) for key in result):
        return {"dict": {key: layout_of(item, entry_of) for key, item in result.items()}}
    if result is None:
        return None
    raise Unrecordable(f"a result of type {type(result).__name__}; return tensors, in lists, tuples or dictionaries")


def arrange(layout: Any, make: Callable[[dict[str, Any]], Any]) -> Any:
    """The result, with `make(entry)` for each tensor."""
    if layout is None:
        return None
    if "output" in layout:
        return make(layout)
    if "dict" in layout:
        return {key: arrange(item, make) for key, item in layout["dict"].items()}
    if "list" in layout:
        return [arrange(item, make) for item in layout["list"]]
    return tuple(arrange(item, make) for item in layout["tuple"])


def check_entry(entry: dict[str, Any], outputs: int, dimension: int) -> None:
    """Raises unless `as_result` can take it."""
    if type(entry["output"]) is not int or not 0 <= entry["output"] < outputs:
        raise ValueError(f"an output's number must be below {outputs}, got {entry['output']!r}")
    if entry.get("kind") == "sites":
        imported(*entry["class"])
        if not isinstance(entry["arguments"], dict) or not isinstance(entry["sorted"], bool):
            raise ValueError(f"a sparse result must have a dictionary of arguments and a flag, got {entry!r}")
    elif "kind" in entry:
        stride = entry["tensor_stride"]
        if len(stride) != dimension or not all(type(step) is int and 0 <= step < 2**31 for step in stride):
            raise ValueError(f"a tensor stride must be {dimension} integers, got {stride!r}")
        _classes_of(entry)


def as_result(entry: dict[str, Any], output: Output, points: torch.Tensor) -> Any:
    """A sparse tensor or field gets a manager of its own. `points` are the network's coordinates."""
    if "kind" not in entry:
        return output.features
    if entry["kind"] == "sites":
        return _on_sites(entry, output)
    kind, manager_kind = _classes_of(entry)
    manager, stride = manager_kind(points.shape[1] - 1), tuple(entry["tensor_stride"])
    if entry["kind"] == "field":
        key = manager._insert_field(points if output.coordinates is None else output.coordinates, stride)
    elif output.coordinates is None:
        raise ValueError("a sparse result must lie on a map, got an output that does not")
    elif any(stride):
        own = torch.arange(len(output.coordinates), device=points.device)
        rows = CoordinateMap._of_unique(MapArrays(output.coordinates, output.table, own, own), stride)
        manager.device, key = points.device, manager._add(rows)
        manager._note_batches(rows._cached)
    else:
        manager.insert(output.coordinates)
        key = manager.origins()
    return new_rows(kind, output.features, manager, key)


def _on_sites(entry: dict[str, Any], output: Output) -> Any:
    """A drop-in's tensor if its module has been imported, and otherwise (features, coordinates)."""
    features, coordinates, _ = output
    if coordinates is None:
        raise ValueError("a sparse result must lie on a map, got an output that does not")
    if entry["sorted"]:  # Only TorchSparse sorts, and it has the batch index last.
        order = ascending_order(coordinates.roll(1, 1))
        features, coordinates = features[order], coordinates[order]
    kind: Any = imported(*entry["class"])
    is_known = isinstance(kind, type) and issubclass(kind, SiteRows)
    return kind(features, coordinates, **entry["arguments"]) if is_known else (features, coordinates)


def imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _classes_of(entry: dict[str, Any]) -> list[Any]:
    """The model's own, such as a drop-in's, if their modules have been imported, and otherwise fatops' own."""
    bases = [TensorField if entry["kind"] == "field" else SparseTensor, CoordinateManager]
    found = [imported(module, name) for module, name in entry["classes"]]
    fit = len(found) == 2 and all(isinstance(kind, type) and issubclass(kind, base) for kind, base in zip(found, bases))
    return found if fit else bases
