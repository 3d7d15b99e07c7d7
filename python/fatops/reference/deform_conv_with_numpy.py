"""Deformable convolution in plain float64 NumPy, with one group, one offset group and a stride of 1."""

from __future__ import annotations

import itertools

import numpy as np


def deform_conv2d(input: np.ndarray, offset: np.ndarray, weight: np.ndarray, padding: int = 0) -> np.ndarray:
    batch, _, height, width = input.shape
    items, rows, columns = np.ogrid[:batch, : offset.shape[2], : offset.shape[3]]
    output = np.zeros((batch, *offset.shape[2:], len(weight)))
    for tap, (i, j) in enumerate(np.ndindex(*weight.shape[2:])):
        y = rows - padding + i + offset[:, 2 * tap].astype(np.float64)
        x = columns - padding + j + offset[:, 2 * tap + 1].astype(np.float64)
        for down, right in itertools.product((0, 1), repeat=2):
            row, column = np.floor(y).astype(int) + down, np.floor(x).astype(int) + right
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            fraction = inside * (1 - abs(y - row)) * (1 - abs(x - column))
            output += fraction[..., None] * input[items, :, row * inside, column * inside] @ weight[:, :, i, j].T
    return output.transpose(0, 3, 1, 2)
