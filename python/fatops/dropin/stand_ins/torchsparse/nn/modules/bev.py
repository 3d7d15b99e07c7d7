"""The layers for a bird's-eye view, which can be imported and are not served."""

from __future__ import annotations

from typing import Any

from torch import nn


class _NotServed(nn.Module):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError(f"fatops' drop-in for TorchSparse 1.4.0 does not provide {type(self).__name__}")


class ToBEVConvolution(_NotServed):
    pass


class ToBEVHeightCompression(_NotServed):
    pass


class ToBEVReduction(_NotServed):
    pass


class ToDenseBEVConvolution(_NotServed):
    pass
