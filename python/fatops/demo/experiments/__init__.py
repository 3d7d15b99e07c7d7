"""One module for each operator, under its name. Its `prepare(photo, cloud, device)` returns its `Experiment`."""

from __future__ import annotations

import importlib
import pkgutil
from typing import Iterator

import fatops
from fatops.demo.devices import Device
from fatops.demo.experiment import Experiment
from fatops.demo.inputs import Cloud, Photo


def prepare_each(photo: Photo, cloud: Cloud, device: Device) -> Iterator[Experiment]:
    """One at a time, so that each row can be printed as soon as it is known."""
    for name in sorted((module.name for module in pkgutil.iter_modules(__path__)), key=fatops.OPERATORS.index):
        yield importlib.import_module(f"{__name__}.{name}").prepare(photo.pixels, cloud, device)
