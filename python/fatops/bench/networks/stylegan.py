"""The generators of NVIDIA's StyleGAN3 repository, which must be on Python's path."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import warnings
from typing import Callable, ContextManager, Iterator

import torch

from fatops import dropin
from fatops.bench.cases import Case
from fatops.bench.networks.network import Network, Step, replayed
from fatops.bench.results import GRAPH, ORIGINAL, OURS, PATCHED
from fatops.bench.workload import assigned

_LATENT = 512


class Generator(Network):
    """From latents to images. The repository's defaults put the layers of high resolution in fp16."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        importlib.import_module("torch_utils.persistence")
        self._latents = torch.randn(case.parameters["batch"], _LATENT, device=device)

    def settings(self) -> ContextManager[object]:
        return assigned(torch.backends.cudnn, "benchmark", True)

    def implementations(self, pass_name: str) -> dict[str, Callable[[], Step]]:
        patched = functools.lru_cache(maxsize=None)(lambda: self._step(True, patch=True))
        found: dict[str, Callable[[], Step]] = {ORIGINAL: lambda: self._step(False), OURS: lambda: self._step(True)}
        found[PATCHED] = patched
        if self.device.type == "cuda":
            found[GRAPH] = lambda: replayed(patched())
        return found

    def _step(self, with_dropins: bool, patch: bool = False) -> Step:
        given = self.case.parameters
        with _imported_anew(with_dropins):
            make = importlib.import_module(f"training.{given['module']}").Generator
            model = self.built(lambda: make(_LATENT, 0, _LATENT, given["resolution"], 3, **given["options"]))
            model.eval().requires_grad_(False)
            if patch:
                dropin.patch(model)
        return self.step(model, lambda: model(self._latents, None, noise_mode="const"), "inference")


def _enable_dropins() -> None:
    with warnings.catch_warnings():
        # Other models' originals are loaded, and are meant to stay.
        warnings.filterwarnings("ignore", ".*came after the import")
        dropin.enable()


@contextlib.contextmanager
def _imported_anew(with_dropins: bool) -> Iterator[None]:
    """A model keeps the operators that its module imported, so one process can hold both kinds."""
    was_enabled = dropin.is_enabled()
    dropin.disable()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("torch_utils", "training")]:
        del sys.modules[name]
    if with_dropins:
        _enable_dropins()
    try:
        yield
    finally:
        if not was_enabled:
            dropin.disable()
        elif not with_dropins:
            _enable_dropins()
