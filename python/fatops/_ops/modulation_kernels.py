"""The kernels around a modulated convolution. modulation.py gives them their derivatives."""

from __future__ import annotations

from fatops._backends.operator import Operator

MODULATE_WEIGHT = Operator("modulate_weight")
ACTIVATE = Operator("modulated_activation")
ACTIVATE_BACKWARD = Operator("modulated_activation_backward")
CHANGE_LAYOUT = Operator("change_layout")
FILTER_SCALED = Operator("filtered_lrelu_scaled")
