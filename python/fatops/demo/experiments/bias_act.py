"""bias_act as two tone curves."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud
from fatops.demo.panels import label, show_image
from fatops.reference import with_numpy as reference

# Pixels span 0 .. 8, as wide as the sigmoid's slope.
_WHITE = 8
_CURVES: list[tuple[str, list[float], dict[str, Any]]] = [
    ("sigmoid(x + b): more contrast, and cooler", [-4.4, -3.6, -2.6], {"act": "sigmoid"}),
    ("clamp(0.3 lrelu(x + b), 1): burnt-out highlights", [-0.3, -0.6, -0.9], {"act": "lrelu", "gain": 0.3, "clamp": 1}),
]


def prepare(photo: np.ndarray, cloud: Cloud, device: Device) -> Experiment:
    x = _WHITE * photo.transpose(2, 0, 1)[None]
    calls = [(np.array(bias, np.float32), options) for _, bias, options in _CURVES]
    device_x = device.upload(x)
    device_calls = [(device.upload(bias), options) for bias, options in calls]

    def run() -> list[Any]:
        return [fatops.bias_act(device_x, bias, **options) for bias, options in device_calls]

    def draw(axes: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        show_image(axes[0], f"Input x: 0 (black) to {_WHITE} (white)", photo)
        _plot_curves(axes[1], x, results)
        for panel, (title, _, _), result in zip(axes[2:], _CURVES, results):
            show_image(panel, title, result[0].transpose(1, 2, 0))

    expected = [reference.bias_act(x, bias, **options) for bias, options in calls]
    summary = "a bias for each channel, an activation, a gain and a clamp in one pass"
    return Experiment("bias_act", "bias_act", summary, run, expected, draw)


def _plot_curves(axes: Any, x: np.ndarray, results: Sequence[np.ndarray]) -> None:
    """The curves are the operator's own results, pixel against pixel."""
    for channel, colour in enumerate(["#d62728", "#2ca02c", "#1f77b4"]):
        values, pixels = np.unique(x[0, channel], return_index=True)
        for (_, _, options), result, style in zip(_CURVES, results, ["-", "--"]):
            name = options["act"] if channel == 2 else None
            axes.plot(values, result[0, channel].ravel()[pixels], style, color=colour, linewidth=1.4, label=name)
    axes.set(xlim=(-0.9, _WHITE + 0.3), ylim=(-0.2, 1.08), xticks=range(0, _WHITE + 1, 2), yticks=[0, 0.5, 1])
    # The panels leave no margin, so the scales go inside.
    axes.tick_params(axis="x", direction="in", pad=-13, labelsize=8)
    axes.tick_params(axis="y", direction="in", pad=-19, labelsize=8)
    axes.legend(loc=(0.68, 0.16), fontsize=9, frameon=False)
    label(axes, "Output against input, in red, green and blue")
