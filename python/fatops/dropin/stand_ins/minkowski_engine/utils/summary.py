"""A table of a model's layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def summary(model: nn.Module, summary_input: Any) -> tuple[int, int]:
    """Prints the table, and returns the numbers of all weights and of the trainable ones."""
    text, counts = minkowski_summary_string(model, summary_input)
    print(text)
    return counts


def pruned_weight_sparsity_string(module: nn.Module) -> float:
    """The share of zeros in the weight that `torch.nn.utils.prune` has masked, or 0."""
    masks = [mask for name, mask in module.named_buffers() if name.endswith("_mask")]
    return (masks[0] == 0).float().mean().item() if masks else 0.0


def size2list(size: torch.Size) -> list[int]:
    return list(size)


def minkowski_summary_string(model: nn.Module, summary_input: Any) -> tuple[str, tuple[int, int]]:
    """Runs the model once, and lists each module without children in the order of the calls."""
    rows = [("Layer", "Output shape", "Tensor stride", "Weights", "Sparsity")]

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        shape = str(list(output.shape)) if hasattr(output, "shape") else ""
        weights = sum(weight.numel() for weight in module.parameters())
        sparsity = f"{pruned_weight_sparsity_string(module):.0%}"
        rows.append((type(module).__name__, shape, str(getattr(output, "tensor_stride", "")), f"{weights:,}", sparsity))

    hooks = [module.register_forward_hook(note) for module in model.modules() if not list(module.children())]
    try:
        with torch.no_grad():
            model(summary_input)
    finally:
        for hook in hooks:
            hook.remove()
    total = sum(weight.numel() for weight in model.parameters())
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [
        f"Total params: {total:,}",
        f"Trainable params: {trainable:,}",
        f"Non-trainable params: {total - trainable:,}",
    ]
    return "\n".join(lines), (total, trainable)
