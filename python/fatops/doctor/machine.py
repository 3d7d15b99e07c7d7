"""A machine as plain facts, with no opinion on them."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from fatops.binaries.contents import Fatbins
from fatops.binaries.cuda_releases import JETSONS, Version
from fatops.binaries.driver import Driver, Gpu


@dataclass(frozen=True)
class Selection:
    """What fatops runs for arrays on one device. A GPU with no usable image has the kind "cpu"."""

    device: str
    image: str | None
    kind: str | None
    reason: str
    confirmed: bool = False
    """Whether a kernel of every operator was launched there, and wrote what that image writes."""
    error: str | None = None


@dataclass(frozen=True)
class Library:
    """This build of fatops."""

    version: str
    toolkit: Version | None
    images: tuple[str, ...]
    dropins_enabled: bool = False


@dataclass(frozen=True)
class Torch:
    version: str | None = None
    cuda: Version | None = None
    images: tuple[str, ...] = ()
    known_archs: tuple[str, ...] | None = None
    """What its extension builder accepts in `TORCH_CUDA_ARCH_LIST`, such as "8.6"; None if it would not say."""
    error: str | None = None
    """Why it cannot be imported."""


@dataclass(frozen=True)
class Extension:
    module: str
    path: str
    fatbins: tuple[Fatbins, ...] = ()
    needs_torch: bool = True
    load_error: str | None = None
    """The dynamic loader's message, with PyTorch already imported."""


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: Version
    capabilities: tuple[int, ...]
    newest_gcc: int | None = None

    @property
    def home(self) -> str:
        return os.path.dirname(os.path.dirname(self.path))


@dataclass(frozen=True)
class Toolchain:
    """What PyTorch's extension builder would use."""

    home: str | None = None
    nvcc: Nvcc | None = None
    """The one in `home`."""
    others: tuple[Nvcc, ...] = ()
    """Those in the other usual folders, to which `CUDA_HOME` could point."""
    gcc: int | None = None
    links_cudart: bool = True
    cudart_elsewhere: str | None = None
    """A libcudart that the linker would miss."""
    stale_locks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Machine:
    python: Version
    fatops: Library
    selected: tuple[Selection, ...]
    """The GPUs in order, then the CPU."""
    driver: Driver | None = None
    has_card: bool = False
    """Whether the PCI bus shows an NVIDIA GPU, which takes no driver."""
    processor: str = "x86_64"
    wsl: bool = False
    container: bool = False
    torch: Torch | None = None
    extensions: tuple[Extension, ...] = ()
    toolchain: Toolchain = Toolchain()
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.driver.gpus if self.driver else ()

    @property
    def capabilities(self) -> list[int]:
        return sorted({gpu.capability for gpu in self.gpus})

    @property
    def is_jetson(self) -> bool:
        return any(capability in JETSONS for capability in self.capabilities)

    @property
    def driver_cuda(self) -> Version | None:
        return self.driver.cuda if self.driver else None
