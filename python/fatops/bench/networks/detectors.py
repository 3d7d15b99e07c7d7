"""Three of transformers' detectors on ResNet-50, in which deformable attention is plain PyTorch."""

from __future__ import annotations

import copy
import functools
import importlib
from typing import Any, Callable

import torch
from torch import Tensor, nn

from fatops import dropin
from fatops.bench import peers
from fatops.bench.cases import Case
from fatops.bench.networks.network import Network, Step
from fatops.bench.results import OURS, PLAIN


class Detector(Network):
    """In evaluation mode in both passes, so that dropout does not make the implementations differ."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        transformers = importlib.import_module("transformers")
        given = case.parameters
        options = dict(given["options"])
        if given["stages"]:
            options["backbone_config"] = transformers.ResNetConfig(out_indices=given["stages"])
        config = getattr(transformers, f"{given['model']}Config")(**options)
        self._model = self.built(lambda: getattr(transformers, f"{given['model']}Model")(config)).eval()
        self._images = torch.rand(given["batch"], 3, *given["image"], device=device)

    def implementations(self, pass_name: str) -> dict[str, Callable[[], Step]]:
        changes: dict[str, Callable[[nn.Module], object]] = {PLAIN: lambda model: None}
        if self.device.type == "cuda" and _attention_layers(self._model):
            for peer in peers.deform_attn(self.case.parameters["peers"]):
                changes[peer.name] = functools.partial(_use_operator, peer.function)
        changes[OURS] = dropin.patch
        return {name: functools.partial(self._step, change, pass_name) for name, change in changes.items()}

    def _step(self, change: Callable[[nn.Module], object], pass_name: str) -> Step:
        model, field = copy.deepcopy(self._model), self.case.parameters["output"]
        change(model)
        return self.step(model, lambda: model(pixel_values=self._images)[field], pass_name)


def _attention_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer).__name__ == "MultiScaleDeformableAttention"]


def _use_operator(operator: Callable[..., Tensor], model: nn.Module) -> None:
    def forward(value: Tensor, shapes: Tensor, shapes_list: Any, starts: Tensor, *samples: Any) -> Tensor:
        return operator(shapes, starts, value, *samples[:2])

    for layer in _attention_layers(model):
        layer.forward = forward
