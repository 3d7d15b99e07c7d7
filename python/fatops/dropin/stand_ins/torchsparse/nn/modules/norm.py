"""PyTorch's norms, on the features."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fatops._for_dropins import expect_shape

from ..functional.rows import batch_items
from ..utils import fapply


class BatchNorm(nn.BatchNorm1d):
    def forward(self, input: Any) -> Any:
        return fapply(input, super().forward)


class GroupNorm(nn.GroupNorm):
    """Normalises each batch item alone, over its rows and a group's channels."""

    def forward(self, input: Any) -> Any:
        items, features = batch_items(input), input.feats
        expect_shape(features, None, self.num_channels)
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        groups = wide.reshape(len(wide), self.num_groups, self.num_channels // self.num_groups)

        def mean_of(values: torch.Tensor) -> torch.Tensor:
            return items.gather(items.scatter(values.mean(2), "mean"))[:, :, None]

        centred = groups - mean_of(groups)
        result = (centred * (mean_of(centred * centred) + self.eps).rsqrt()).flatten(1)
        if self.affine:
            result = result * self.weight + self.bias
        return input._with(result.to(features.dtype))
