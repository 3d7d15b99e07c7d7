"""DCNv4's attention layer."""

from fatops.nn import MSDeformAttn


class FlashDeformAttn(MSDeformAttn):
    """It has the parameters of Deformable-DETR's layer. Unlike the original, it never rounds the locations to fp16."""
