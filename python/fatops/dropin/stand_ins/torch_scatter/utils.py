"""How an index lines up with its source."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """`src` in the shape of `other`. With one axis it lies along `dim`, and with more it gains trailing ones."""
    leading = dim % other.dim() if src.dim() == 1 else 0
    shape = [1] * leading + list(src.shape)
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand(other.shape)
