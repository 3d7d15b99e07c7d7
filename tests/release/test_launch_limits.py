"""Every launch fits the cards that we cannot run on. tests/launches lists the launches; the images give the rest."""

import re
from collections import defaultdict
from typing import NamedTuple

import pytest
from cubins import kernels_in
from targets import EMULATOR, IS_CROSS, TARGET

KILOBYTE = 1024
REGISTERS_PER_BLOCK = 65536
SHARED_WITHOUT_OPT_IN = 48 * KILOBYTE
REGISTERS_OF_AN_EMPTY_KERNEL = 4
TIMED_IMAGE = "sm_90a"
HARMLESS_STACK_BYTES = 48
MOST_REGISTERS, STACK_BYTES_WITH_MOST_REGISTERS = 255, 64  # No launch bound can give such a kernel more.
STACK_BYTES_BEYOND_TIMED = 16


class Card(NamedTuple):
    name: str
    image: str
    multiprocessors: int
    shared_kilobytes: int  # For a block, with the opt-in, from the CUDA programming guide's table.


EVERY_CARD = [
    Card("GeForce 940M", "sm_50", 3, 48),
    Card("GTX 980", "sm_52", 16, 48),
    Card("P100", "sm_60", 56, 48),
    Card("GTX 1080", "sm_61", 20, 48),
    Card("V100", "sm_70", 80, 96),
    Card("T4", "sm_75", 40, 64),
    Card("A100", "sm_80", 108, 163),
    Card("RTX 3050 under a build for sm_80", "sm_80", 20, 99),
    Card("RTX 3090", "sm_86", 82, 99),
    Card("Jetson Orin Nano", "sm_87", 4, 163),
    Card("RTX 4090", "sm_89", 128, 99),
    Card("H100", "sm_90a", 132, 227),
    Card("B200", "sm_100", 148, 227),
    Card("Jetson Thor", "sm_110", 20, 227),
    Card("RTX 5090", "sm_120", 170, 99),
    Card("DGX Spark", "sm_120", 48, 99),
]
CARDS = [card for card in EVERY_CARD if card.image in TARGET.images]


class Launch(NamedTuple):
    threads: int
    dynamic_shared_bytes: int
    opted_in: int
    kernel: str


@pytest.fixture(scope="module")
def images(library, output_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cubins")
    output_of("cuobjdump", "--extract-elf", "all", library, cwd=folder)
    found = defaultdict(dict)
    for cubin in folder.iterdir():
        image, kernels = kernels_in(cubin, output_of)
        found[image].update(kernels)
    return dict(found)


@pytest.fixture(scope="module")
def launches(build_folder, output_of):
    output_of("cmake", "--build", build_folder, "--target", "fatops_launches")
    program = build_folder / "tests" / "launches" / "fatops_launches"

    def on(card):
        described = (card.image, card.multiprocessors, card.shared_kilobytes * KILOBYTE)
        lines = output_of(*EMULATOR, program, *described).splitlines()
        return [Launch(*map(int, numbers), kernel) for *numbers, kernel in map(str.split, lines)]

    return {card: on(card) for card in CARDS}


def block_registers(threads, registers):
    """A thread's registers come in eights, and a block's warps in fours, one for each register file."""
    return -(-threads // 128) * 128 * -(-registers // 8) * 8


def faults_of(launch, kernels, card):
    kernel = kernels[launch.kernel]
    # A kernel that stores one word needs no more registers than an empty one, but it ends later.
    if kernel.registers <= REGISTERS_OF_AN_EMPTY_KERNEL and kernel.last_exit == min(
        other.last_exit for other in kernels.values()
    ):
        yield "has no body in this image"
    if launch.threads > kernel.most_threads:
        yield f"has {launch.threads} threads, and was compiled for {kernel.most_threads}"
    if block_registers(launch.threads, kernel.registers) > REGISTERS_PER_BLOCK:
        yield f"has {launch.threads} threads of {kernel.registers} registers"
    limit = card.shared_kilobytes * KILOBYTE if launch.opted_in else SHARED_WITHOUT_OPT_IN
    if kernel.shared_bytes + launch.dynamic_shared_bytes > limit:
        yield f"has {kernel.shared_bytes} + {launch.dynamic_shared_bytes} bytes of shared memory, and room for {limit}"


def test_every_image_has_a_card(images):
    assert set(images) == {card.image for card in CARDS}


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
def test_every_launch_fits(card, launches, images):
    assert launches[card]
    kernels = images[card.image]
    faults = [f"{launch.kernel} {fault}" for launch in launches[card] for fault in faults_of(launch, kernels, card)]
    assert faults == []


@pytest.mark.skipif(IS_CROSS, reason="the Arm build has no image for such a card")
def test_the_launches_of_an_h100_would_not_fit_an_old_card(launches, images):
    old, new = CARDS[0], next(card for card in CARDS if card.name == "H100")
    faults = " ".join(f for launch in launches[new] for f in faults_of(launch, images[old.image], old))
    assert "has no body" in faults
    assert "bytes of shared memory" in faults


@pytest.mark.skipif(IS_CROSS, reason="some kernels are only for GPUs that the Arm build leaves out")
def test_every_kernel_of_ours_is_launched_on_some_card(launches, images):
    """One that is not either costs build time for nothing, or has escaped the check above."""
    built = {name for kernels in images.values() for name in kernels if "fatops6detail" in name}
    launched = {launch.kernel for some in launches.values() for launch in some}
    assert sorted(name for name in built - launched if "image_marker" not in name) == []


def kernel_name(signature):
    """With its template arguments, in the form that nvcc's build and the emulator's share."""
    plain = re.sub(r"\[abi:kernel\]|\(anonymous namespace\)::|_GLOBAL__N\w+::|^void ", "", signature)
    return re.match(r"[^(<]+(<.*?>(?=\())?", plain).group()


@pytest.mark.skipif(IS_CROSS, reason="the emulator needs x86-64")
@pytest.mark.parametrize(("arch", "image"), [(50, "sm_50"), (90, "sm_90a")])
def test_the_cpp_tests_run_every_kernel_that_a_card_launches(arch, image, launches, root, output_of):
    """So the emulator sees each one, and so does compute-sanitizer on that card."""
    listed = root / "build" / f"emulated-{arch}" / "launched.txt"
    if not listed.exists():
        pytest.skip(f"needs a whole run of ./dev emulate {arch}")
    card = next(card for card in CARDS if card.image == image)
    ours = {launch.kernel for launch in launches[card] if "fatops6detail" in launch.kernel}
    wanted = {kernel_name(line) for line in output_of("c++filt", *ours).splitlines() if "cub::" not in line}
    assert wanted
    assert sorted(wanted - set(map(kernel_name, listed.read_text().splitlines()))) == []


def allowed_stack_bytes(kernel, where_timed):
    harmless = STACK_BYTES_WITH_MOST_REGISTERS if kernel.registers == MOST_REGISTERS else HARMLESS_STACK_BYTES
    return max(harmless, where_timed + STACK_BYTES_BEYOND_TIMED)


def test_no_kernel_spills_much_more_than_where_it_was_timed(images):
    timed = {name: kernel.stack_bytes for name, kernel in images[TIMED_IMAGE].items()}
    assert any(timed.values())
    spills = [
        f"{name} has {kernel.stack_bytes} bytes of stack in {image}, and {timed.get(name)} in {TIMED_IMAGE}"
        for image, kernels in images.items()
        for name, kernel in kernels.items()
        if "fatops6detail" in name and kernel.stack_bytes > allowed_stack_bytes(kernel, timed.get(name, 0))
    ]
    assert spills == []
