"""The box and point operators in plain NumPy, for checking. Boxes are computed in fp64, and distances in fp32."""

from __future__ import annotations

import numpy as np


def corners(box: np.ndarray) -> np.ndarray:
    """[4, 2], counter-clockwise, for a box of 5 or 7 columns."""
    x, y, width, height, angle = np.asarray(box, np.float64)[[0, 1, 3, 4, 6] if len(box) == 7 else slice(None)]
    own = np.array([[1, -1], [1, 1], [-1, 1], [-1, -1]]) * [width / 2, height / 2]
    return own @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + [x, y]


def _clipped(polygon: list[complex], start: complex, end: complex) -> list[complex]:
    """The part to the left of a line."""
    sides = [((point - start) * (end - start).conjugate()).imag for point in polygon]
    result = []
    for index, (point, side) in enumerate(zip(polygon, sides)):
        before, side_before = polygon[index - 1], sides[index - 1]
        if (side >= 0) != (side_before >= 0):
            result.append(before + (point - before) * side_before / (side_before - side))
        if side >= 0:
            result.append(point)
    return result


def _shared_area(polygon: list[complex], other: list[complex]) -> float:
    for index, end in enumerate(other):
        polygon = _clipped(polygon, other[index - 1], end)
    offsets = [point - other[0] for point in polygon]
    return sum((offsets[index - 1].conjugate() * point).imag for index, point in enumerate(offsets)) / 2


def box_overlap(a: np.ndarray, b: np.ndarray, measure: str = "iou") -> np.ndarray:
    """By clipping one polygon with each side of the other. The boxes must be finite, with sides above 0."""
    outlines = [np.array([corners(box) @ [1, 1j] for box in boxes]).reshape(-1, 4) for boxes in (a, b)]
    own, other = (abs(each[:, 1] - each[:, 0]) * abs(each[:, 2] - each[:, 1]) for each in outlines)
    reaches = [abs(each[:, 2] - each[:, 0]) / 2 for each in outlines]
    shared = np.zeros((len(a), len(b)))
    for row, column in np.argwhere(abs(outlines[0].mean(1)[:, None] - outlines[1].mean(1)) < np.add.outer(*reaches)):
        shared[row, column] = _shared_area(outlines[0][row].tolist(), outlines[1][column].tolist())
    divisors = {"iou": np.maximum(np.add.outer(own, other) - shared, 1e-8), "iof": own[:, None], "area": 1}
    return shared / divisors[measure]


def nms(ious: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
    """Given the IoU of every pair."""
    kept: list[int] = []
    for index in np.argsort(-scores, kind="stable"):
        if not (ious[kept, index] > threshold).any():
            kept.append(index)
    return np.array(kept, np.int64)


def points_in_boxes_mask(points: np.ndarray, boxes: np.ndarray, margin: float = 0.0) -> np.ndarray:
    """bool [B, T, N]."""
    boxes = boxes.astype(np.float64)[:, :, None]
    dx, dy, dz = np.moveaxis(points[:, None] - boxes[..., :3], -1, 0)
    cos, sin, half = np.cos(boxes[..., 6]), np.sin(boxes[..., 6]), boxes[..., 3:6] / 2
    is_along, is_across = (
        abs(dx * cos + dy * sin) < half[..., 0] + margin,
        abs(dy * cos - dx * sin) < half[..., 1] + margin,
    )
    return is_along & is_across & (abs(dz) <= half[..., 2])


def _squared_distances(cloud: np.ndarray, point: np.ndarray) -> np.ndarray:
    dx, dy, dz = (cloud.astype(np.float32) - point.astype(np.float32)).T
    return dx * dx + dy * dy + dz * dz


def furthest_point_sample(cloud: np.ndarray, picks: int) -> np.ndarray:
    """For one cloud [N, 3]."""
    distances = np.where(np.isfinite(cloud).all(1), np.float32(1e10), np.float32(0))
    result = np.zeros(picks, np.int32)
    for pick in range(1, picks):
        distances = np.fmin(distances, _squared_distances(cloud, cloud[result[pick - 1]]))
        result[pick] = distances.argmax()
    return result


def ball_query(cloud: np.ndarray, centres: np.ndarray, radius: float, neighbors: int) -> np.ndarray:
    """For one cloud [N, 3] and its centres [M, 3]."""
    result = np.empty((len(centres), neighbors), np.int32)
    for row, centre in zip(result, centres):
        hits = np.flatnonzero(_squared_distances(cloud, centre) < np.float32(radius) * np.float32(radius))[:neighbors]
        row[:] = hits[0] if len(hits) else -1
        row[: len(hits)] = hits
    return result
