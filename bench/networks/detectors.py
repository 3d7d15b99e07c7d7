"""Times three of transformers' models, with random weights, before and after `fatops.dropin.patch`.

python bench/networks/detectors.py [--batch N] [--scale FACTOR] [MODELS...]
"""

from __future__ import annotations

import argparse

import torch
import transformers
from torch import nn

from fatops import dropin
from fatops.bench import timing


def deformable_detr() -> nn.Module:
    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
    return transformers.DeformableDetrModel(transformers.DeformableDetrConfig(backbone_config=backbone))


def mask2former() -> nn.Module:
    backbone = transformers.ResNetConfig(out_indices=[1, 2, 3, 4])
    return transformers.Mask2FormerModel(transformers.Mask2FormerConfig(backbone_config=backbone))


def rt_detr_v2() -> nn.Module:
    return transformers.RTDetrV2Model(transformers.RTDetrV2Config())


# Each model on ResNet-50, its usual image, and the output that is differentiated.
MODELS = {
    "deformable_detr": (deformable_detr, (800, 1333), "last_hidden_state"),
    "mask2former": (mask2former, (1024, 1024), "transformer_decoder_last_hidden_state"),
    "rt_detr_v2": (rt_detr_v2, (640, 640), "last_hidden_state"),
}


def milliseconds(model: nn.Module, images: torch.Tensor, field: str, backward: bool) -> float:
    def run(calls: int) -> None:
        for _ in range(calls):
            with torch.set_grad_enabled(backward):
                output = model(pixel_values=images)[field]
            if backward:
                output.square().mean().backward()
                model.zero_grad(set_to_none=True)

    run(1)
    return timing.steady_wall_time(run, images.device) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1, help="shrinks or enlarges the images")
    arguments = parser.parse_args()
    if not set(arguments.models) <= set(MODELS):
        parser.error(f"models must be among {list(MODELS)}, got {arguments.models}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name in arguments.models or MODELS:
        make, size, field = MODELS[name]
        model = make().to(device).eval()
        images = torch.rand(arguments.batch, 3, *(round(side * arguments.scale) for side in size), device=device)
        before = [milliseconds(model, images, field, backward) for backward in (False, True)]
        dropin.patch(model)
        after = [milliseconds(model, images, field, backward) for backward in (False, True)]
        dropin.unpatch()
        inference, step = (f"{old:.1f} to {new:.1f} ms" for old, new in zip(before, after))
        print(f"{name} {list(images.shape)}: inference {inference}; with backward {step}")


if __name__ == "__main__":
    main()
