"""The part of cumm that spconv's voxeliser needs."""

from . import tensorview

__all__ = ["tensorview"]
