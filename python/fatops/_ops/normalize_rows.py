"""Batch normalisation of feature rows. `fatops.sparse` calls these for plain tensors, and otherwise PyTorch's own."""

from __future__ import annotations

from fatops._backends.operator import Operator

KNOWN = Operator("normalize_rows")
BATCH = Operator("batch_norm_rows")
OUTPUT = Operator("batch_norm_rows_output")
BACKWARD = Operator("batch_norm_rows_backward")
AFTER_CONVOLUTION = Operator("sparse_conv_batch_norm")
THROUGH_CONVOLUTION = Operator("sparse_conv_batch_norm_backward")
