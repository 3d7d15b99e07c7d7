"""The shapes of layers' outputs. The functions on raw pairs are not served."""

from ..ops import ConvAlgo, get_conv_output_size, get_deconv_output_size

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]
