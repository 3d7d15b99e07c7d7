"""fatops in place of `detrex._C`. An original that loads keeps its DCNv3."""

from fatops.dropin.stand_ins.dcnv3_functions import dcnv3_backward, dcnv3_forward  # noqa: F401
from fatops.dropin.stand_ins.deform_attn_extension import ms_deform_attn_backward, ms_deform_attn_forward

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]
