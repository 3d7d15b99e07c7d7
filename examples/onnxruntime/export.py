"""Exports a small Deformable DETR and a small sparse network, each with inputs and PyTorch's result for them."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn

import fatops.onnx
from fatops import dropin, sparse


class Detector(nn.Module):
    """transformers' Deformable DETR, with few channels and random weights."""

    def __init__(self) -> None:
        super().__init__()
        backbone = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
        )
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 10}
        config = transformers.DeformableDetrConfig(backbone_config=backbone, **sizes)
        self.model = transformers.DeformableDetrForObjectDetection(config)
        for parameter in self.parameters():  # Many start at 0, and the result would not depend on the image.
            parameter += 0.05 * torch.randn_like(parameter)
        dropin.patch(self.model)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        detections = self.model(pixel_values=images)
        return detections.logits, detections.pred_boxes


class Segmenter(nn.Module):
    """Scores each point from its neighbours at two scales."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(sparse.Convolution(3, 16), sparse.BatchNorm(16), sparse.Pointwise(nn.ReLU()))
        self.coarse = nn.Sequential(sparse.Convolution(16, 16, 2, stride=2), sparse.Convolution(16, 16))
        self.head = nn.Linear(32, 5)

    def forward(self, features: Tensor, coordinates: Tensor) -> Tensor:
        points = sparse.SparseTensor(features, coordinates)
        fine = self.fine(points)
        return self.head(torch.cat([x.slice(points).features for x in (fine, self.coarse(fine))], 1))


def cloud(points: int) -> dict[str, Tensor]:
    cells = sparse.batch_coordinates([torch.randint(20, (points, 3))])
    return {"features": torch.randn(points, 3), "coordinates": cells}


def export(model: nn.Module | sparse.Network, example: dict[str, Tensor], path: Path) -> None:
    dynamic = {name: {0: "n"} for name in example}
    inputs = tuple(example.values())
    fatops.onnx.export(model, inputs, path, input_names=list(example), dynamic_axes=dynamic, dynamo=False)


def write_check(path: Path, *tensors: Tensor) -> None:
    lines = [[str(x.dtype).rpartition(".")[2], x.ndim, *x.shape, *x.flatten().tolist()] for x in tensors]
    path.write_text("\n".join(" ".join(map(str, line)) for line in lines))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the models")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    # The inputs to check with differ in size from those of the export, so a size frozen into it would show.
    detector, images = Detector().eval(), torch.rand(3, 3, 96, 128)
    export(detector, {"images": torch.rand(2, 3, 96, 128)}, folder / "detector.onnx")
    write_check(folder / "detector.onnx.check", images, detector(images)[0])

    segmenter, scan = Segmenter().eval(), cloud(2000)
    export(sparse.record(segmenter, *cloud(500).values()), cloud(500), folder / "segmenter.onnx")
    write_check(folder / "segmenter.onnx.check", *scan.values(), segmenter(**scan))


if __name__ == "__main__":
    main()
