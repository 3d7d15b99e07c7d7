"""A module that does nothing."""

from __future__ import annotations

from typing import Any

from torch import nn


class Identity(nn.Module):
    def forward(self, input: Any) -> Any:
        return input
