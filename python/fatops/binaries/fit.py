"""Whether some GPU code runs on a GPU, by the driver's rule, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterable, Sequence

from fatops import _native
from fatops.binaries.contents import Fatbins, arch_of, images_in, in_order, kind_of
from fatops.binaries.cuda_releases import (
    JETSONS,
    NEWEST,
    Version,
    can_drive,
    dotted,
    driver_for,
    last_driver,
    toolkits_for,
)


@dataclass(frozen=True)
class Fit:
    runs: bool
    selected: tuple[str, ...]
    """The images that the driver takes, which may differ between fatbins. Empty unless it runs."""
    reason: str
    needs_driver_for: Version | None = None
    """Set if images fit, but the driver is too old to compile their PTX."""
    uncertain: bool = False
    """Set if it does not count as running only because NVIDIA promises nothing either way, as on a Jetson."""


def has_image_for(images: Iterable[str], capability: int) -> bool:
    return _native.choose_image(list(images), capability) is not None


def find_fit(fatbins: Sequence[Fatbins], capability: int, driver: Version | None = None) -> Fit:
    """`driver` is the CUDA version that the driver knows. With None, it is the newest for that GPU."""
    choices = [(group, _native.choose_image(list(group.images), capability)) for group in fatbins]
    lacking = [group for group, image in choices if image is None]
    if lacking:
        count, total = (sum(group.count for group in groups) for groups in (lacking, fatbins))
        reason = _why_none_fits(images_in(lacking), capability)
        if count < total:
            reason = f"in {count} of {total} fatbins, {reason} (code that picks kernels by GPU may never call those)"
        return Fit(False, (), reason, uncertain=all(_across_jetson(group.images, capability) for group in lacking))
    selected = in_order(image for _, image in choices if image)
    compiled = [group for group, image in choices if image and kind_of(image) == "ptx"]
    if not compiled:
        return Fit(True, selected, "machine code fits" if selected else "it has no kernel")
    needed = max((group.ptx_release for group in compiled if group.ptx_release), default=None)
    if needed is None:
        return Fit(True, selected, "the driver compiles its PTX")
    takes = driver_for(needed, [capability]) if needed <= NEWEST else "a driver as new as the toolkit that built it"
    last = last_driver([capability])
    if last and needed > last.cuda:
        reason = f"only PTX fits, which takes {takes}, and driver {last.series} is the last for sm_{capability}"
        return Fit(False, (), reason, needed)
    if driver is not None and driver < needed:
        return Fit(False, (), f"only PTX fits, which takes {takes}, and this one knows CUDA {dotted(driver)}", needed)
    return Fit(True, selected, f"the driver compiles its PTX, which takes {takes}")


def arch_list(capabilities: Iterable[int]) -> str:
    """As `TORCH_CUDA_ARCH_LIST` takes them, with PTX for later GPUs."""
    return ";".join(map(dotted, sorted(set(capabilities)))) + "+PTX"


def how_to_mend(fit: Fit, capability: int) -> str:
    rebuild = (
        f"with {toolkits_for(capability)} and `-gencode arch=compute_{capability},code=sm_{capability}`"
        f' (under PyTorch: `export TORCH_CUDA_ARCH_LIST="{arch_list([capability])}"`)'
    )
    if fit.needs_driver_for and can_drive(fit.needs_driver_for, [capability]):
        newer = "a newer JetPack" if capability in JETSONS else driver_for(fit.needs_driver_for, [capability])
        return f"install {newer}, or rebuild {rebuild}"
    return f"rebuild {rebuild}"


def _across_jetson(images: Iterable[str], capability: int) -> bool:
    """Whether some machine code would fit, were it not that either it or the GPU is a Jetson's."""
    archs = [arch_of(image) for image in images if kind_of(image) == "sass" and not image.endswith("a")]
    near = [arch for arch in archs if arch // 10 == capability // 10 and arch < capability]
    return any(arch in JETSONS or capability in JETSONS for arch in near)


def _why_none_fits(images: Sequence[str], capability: int) -> str:
    if not images:
        return "there is only intermediate code, which must be linked first"
    listed = " ".join(images)
    if all(arch_of(image) > capability for image in images):
        return f"every image ({listed}) is for a newer GPU than sm_{capability}"
    ptx = "no PTX that it can compile" if any(kind_of(image) == "ptx" for image in images) else "no PTX"
    if _across_jetson(images, capability):
        return (
            f"the images ({listed}) include no machine code for sm_{capability} itself, and {ptx};"
            " NVIDIA does not promise that Jetsons and other GPUs run each other's machine code"
        )
    return f"the images ({listed}) include no machine code that fits sm_{capability}, and {ptx}"
