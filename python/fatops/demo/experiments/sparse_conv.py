"""Sparse convolution finds the surface's direction, pools the colours, and interpolates them back."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import VoxelCamera, show_image
from fatops.reference import with_numpy as reference

_STRIDE = 3


def _cube(first: int, last: int) -> np.ndarray:
    """Offsets [K, 3], first axis fastest."""
    steps = range(first, last + 1)
    return np.array([(x, y, z) for z in steps for y in steps for x in steps])


_AROUND, _CELL, _TENT = _cube(-2, 2), _cube(0, _STRIDE - 1), _cube(1 - _STRIDE, _STRIDE - 1) + _STRIDE // 2


def _weights() -> list[np.ndarray]:
    """For the neighbours' moments up to the second, for the sum over a cell, and for trilinear interpolation."""
    terms = np.hstack([_AROUND, np.ones((len(_AROUND), 1))])
    moments = np.zeros((len(_AROUND), 4, 16))
    moments[:, 3] = (terms[:, :, None] * terms[:, None, :]).reshape(-1, 16)
    pooling = np.tile(np.eye(4), (len(_CELL), 1, 1))
    tent = (1 - abs(_TENT - _STRIDE // 2) / _STRIDE).prod(axis=1)[:, None, None] * np.eye(4)
    return [weight.astype(np.float32) for weight in (moments, pooling, tent)]


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    fine = reference.unique_coordinates(cloud.voxels)
    coarse = reference.unique_coordinates(fine, _STRIDE)
    # A voxel takes the colour of its first point, and voxels are in the order of those.
    first_points = np.sort(np.unique(cloud.voxels, axis=0, return_index=True)[1])
    # The channel of ones counts voxels, which turns sums into means.
    features = np.hstack([cloud.colours[first_points], np.ones((len(fine), 1), np.float32)])
    weights = _weights()
    device_voxels, device_features = device.upload(cloud.voxels), device.upload(features)
    device_weights = [device.upload(weight) for weight in weights]

    def run() -> list[Any]:
        fine_map = fatops.CoordinateMap(device_voxels)
        coarse_map = fine_map.strided(_STRIDE)
        if len(fine_map) != len(fine):  # The features would be refused; the coordinates show what went wrong.
            return [fine_map.coordinates] * 5
        submanifold = fatops.KernelMap(fine_map, kernel_size=5, backward=False)
        strided = fatops.KernelMap(fine_map, coarse_map, offsets=_CELL, backward=False)
        transposed = fatops.KernelMap(coarse_map, fine_map, offsets=_TENT, transposed=True, backward=False)
        moments = fatops.sparse_conv(device_features, device_weights[0], submanifold)
        pooled = fatops.sparse_conv(device_features, device_weights[1], strided)
        restored = fatops.sparse_conv(pooled, device_weights[2], transposed)
        return [moments, pooled, restored, fine_map.coordinates, coarse_map.coordinates]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        camera = VoxelCamera(fine, cloud.eye)
        normals = camera.normal_colours(fine, _normals(results[0]))
        pooled, restored = _means(results[1]), _means(results[2])
        show_image(axes[0], f"Input: {len(fine):,} voxels", camera.render(fine, features[:, :3]))
        show_image(axes[1], "Submanifold 5³: moments, shown as normals", camera.render(fine, normals))
        show_image(
            axes[2], f"Stride {_STRIDE}: pooled to {len(coarse):,} voxels", camera.render(coarse, pooled, _STRIDE)
        )
        show_image(axes[3], "Transposed: interpolated back to the fine voxels", camera.render(fine, restored))

    pooled = reference.sparse_conv(features, weights[1], fine, coarse, _CELL)
    moments = reference.sparse_conv(features, weights[0], fine, fine, _AROUND)
    expected = [moments, pooled, reference.sparse_conv(pooled, weights[2], coarse, fine, -_TENT), fine, coarse]
    summary = f"{len(cloud.voxels):,} points hashed into voxels, then three convolutions"
    return Experiment("sparse_conv", "sparse_conv", summary, run, expected, draw)


def _means(sums: np.ndarray) -> np.ndarray:
    return sums[:, :-1] / np.maximum(sums[:, -1:], 1e-6)


def _normals(moments: np.ndarray) -> np.ndarray:
    """The direction in which each voxel's neighbours spread least."""
    means = moments.reshape(-1, 4, 4).astype(np.float64) / np.maximum(moments[:, -1, None, None], 1)
    covariances = means[:, :3, :3] - means[:, :3, 3:] * means[:, 3:, :3]
    return np.linalg.eigh(covariances)[1][:, :, 0]
