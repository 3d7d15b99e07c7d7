"""fatops in place of the deformable convolutions of `detectron2._C`. An original that loads keeps the rest."""

from __future__ import annotations

from fatops.dropin.stand_ins import deform_conv_extension
from fatops.dropin.stand_ins.deform_conv_extension import *  # noqa: F403

__all__ = [name.replace("parameters", "filter") for name in deform_conv_extension.__all__]

deform_conv_backward_filter = deform_conv_extension.deform_conv_backward_parameters


def get_compiler_version() -> str:
    """detectron2 logs this and the next two as it starts."""
    return "n/a"


get_cuda_version = get_compiler_version


def has_cuda() -> bool:
    return False
