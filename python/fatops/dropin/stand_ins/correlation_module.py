"""fatops in place of DAIN's `Correlation`, whose autograd Function is of a kind that PyTorch no longer runs."""

from __future__ import annotations

from torch import Tensor, nn

from fatops import correlation

__all__ = ["Correlation"]


class Correlation(nn.Module):
    """The defaults are the original's, although a `kernel_size` of 0 is of no use. `corr_multiply` is ignored."""

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        self.pad_size = pad_size
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride1 = stride1
        self.stride2 = stride2
        self.corr_multiply = corr_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return correlation(
            input1,
            input2,
            self.max_displacement,
            kernel_size=self.kernel_size,
            stride1=self.stride1,
            stride2=self.stride2,
            padding=self.pad_size,
        )
