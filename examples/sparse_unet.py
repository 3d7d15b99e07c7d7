"""Trains a small sparse U-Net to tell which way a scanned surface faces, and draws the result.

    python examples/sparse_unet.py [--points FILE] [--steps N] [--output FILE] [--export FOLDER]

The network sees only which voxels are occupied. Its targets are the normals of planes fitted around each voxel, and it
trains on two thirds of the scan. The default scan needs scikit-image, and the picture matplotlib.
With --export it also saves the network and the scan for `segment` in examples/cpp.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

from fatops import datasets, sparse

VOXELS_ACROSS = 160


def stage(inputs: int, outputs: int, size: int = 3, stride: int = 1, transposed: bool = False) -> nn.Module:
    convolution = sparse.Convolution(inputs, outputs, size, stride, transposed=transposed)
    return nn.Sequential(convolution, sparse.BatchNorm(outputs), sparse.Pointwise(nn.ReLU()))


class UNet(nn.Module):
    def __init__(self, inputs: int, outputs: int, width: int = 16) -> None:
        super().__init__()
        self.stem = stage(inputs, width)
        self.down = nn.Sequential(stage(width, 2 * width, 2, 2), stage(2 * width, 2 * width))
        self.up = stage(2 * width, width, 2, 2, transposed=True)
        self.head = nn.Sequential(stage(2 * width, width), sparse.Linear(width, outputs))

    def forward(self, x: sparse.SparseTensor) -> sparse.SparseTensor:
        fine = self.stem(x)
        return self.head(sparse.cat(fine, self.up(self.down(fine))))


def occupancy(coordinates: torch.Tensor) -> sparse.SparseTensor:
    return sparse.SparseTensor(torch.ones(len(coordinates), 1, device=coordinates.device), coordinates)


def fitted_normals(coordinates: torch.Tensor) -> torch.Tensor:
    """The direction in which the 5 x 5 x 5 neighbours of each voxel spread least."""
    positions = coordinates[:, 1:].double()
    moments = torch.cat([positions, (positions[:, :, None] * positions[:, None]).flatten(1)], 1)
    means = sparse.Pooling("mean", 5)(sparse.SparseTensor(moments, coordinates)).features.cpu()
    covariances = means[:, 3:].view(-1, 3, 3) - means[:, :3, None] * means[:, None, :3]
    return torch.linalg.eigh(covariances)[1][:, :, 0].float().to(coordinates.device)


def alignment(predicted: torch.Tensor, normals: torch.Tensor) -> torch.Tensor:
    """The cosine between two lines: a normal's sign means nothing."""
    return nn.functional.cosine_similarity(predicted, normals).abs().clamp(max=1)


def train(network: nn.Module, coordinates: torch.Tensor, normals: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
    for step in range(steps):
        # A new shift makes new coarse cells, so every step builds its own maps.
        shift = nn.functional.pad(torch.randint(2, (3,)), [1, 0]).to(coordinates)
        loss = (1 - alignment(network(occupancy(coordinates + shift)).features, normals) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


def draw(voxels: np.ndarray, panels: dict[str, torch.Tensor], border: float, credit: str, file: str) -> None:
    """Seen from above, with the highest voxels drawn last."""
    order = np.argsort(voxels[:, 2])
    figure = Figure((12, 5), layout="constrained")
    for axes, (title, normals) in zip(figure.subplots(1, len(panels)), panels.items()):
        colours = nn.functional.normalize(normals).abs().clamp(max=1).cpu().numpy()
        axes.scatter(*voxels[order, :2].T, c=colours[order], s=8, marker="s", linewidths=0)
        axes.axvline(border, color="black", linestyle="--")
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.supxlabel(f"Trained left of the line. {credit}", fontsize="small")
    figure.savefig(file)


def export(network: nn.Module, coordinates: torch.Tensor, points: np.ndarray, voxel_size: float, folder: Path) -> None:
    """Each point's scores are the sizes of its normal's components, so its label is the axis that it faces."""

    def scores(features: torch.Tensor, coordinates: torch.Tensor) -> torch.Tensor:
        x = sparse.SparseTensor(features, coordinates)
        return network(x).slice(x).features.abs()

    folder.mkdir(parents=True, exist_ok=True)
    sparse.record(scores, occupancy(coordinates).features, coordinates).save(folder / "unet.safetensors")
    np.savetxt(folder / "scan.xyz", points, "%.7g")
    print(f"now run: segment {folder / 'unet.safetensors'} {voxel_size:.6g} {folder / 'scan.xyz'} > labels.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", help="a .npy, .npz, .ply, .bin or text cloud with z up (default: the motorcycle)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", default="sparse-unet.png")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="where to save the network and the scan")
    arguments = parser.parse_args()
    if arguments.points and Path(arguments.points).resolve() == Path(arguments.output).resolve():
        parser.error("--output would overwrite the file of --points")
    torch.manual_seed(0)

    try:
        points = (
            datasets.read_points(arguments.points) if arguments.points else datasets.motorcycle_scan()[0] * [1, -1, -1]
        )
        voxel_size = np.ptp(points, axis=0).max() / VOXELS_ACROSS
        voxels = sparse.quantize(points, voxel_size).coordinates
    except ValueError as error:
        parser.error(str(error))
    coordinates = sparse.batch_coordinates([voxels], device=arguments.device)
    normals = fitted_normals(coordinates)
    border = float(np.quantile(voxels[:, 0].numpy(), 2 / 3))
    seen = coordinates[:, 1] < border

    network = UNet(1, 3).to(arguments.device)
    train(network, coordinates[seen], normals[seen], arguments.steps)
    with torch.no_grad():
        predicted = network.eval()(occupancy(coordinates)).features
    degrees = alignment(predicted, normals)[~seen].acos().rad2deg().median()
    print(f"median error on {int((~seen).sum())} unseen voxels of {len(voxels)}: {degrees:.1f} degrees")

    credit = "" if arguments.points else datasets.MOTORCYCLE_CREDIT
    draw(voxels.numpy(), {"fitted planes": normals, "U-Net": predicted}, border, credit, arguments.output)
    print(f"wrote {arguments.output}")
    if arguments.export:
        export(network, coordinates, points, voxel_size, arguments.export)


if __name__ == "__main__":
    main()
