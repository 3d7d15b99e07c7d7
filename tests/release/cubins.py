"""What each kernel of a library needs from a GPU, read from its SASS."""

import re
import struct
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

MAX_THREADS_ATTRIBUTE = 0x05
EXIT_OFFSETS_ATTRIBUTE = 0x1C
SIZED_FORMAT = 0x04
RESERVED_SHARED_BYTES = 1024


class Kernel(NamedTuple):
    registers: int
    stack_bytes: int  # Local memory: spilled registers, and the arguments of calls.
    shared_bytes: int
    most_threads: int
    last_exit: int  # The offset of that instruction.


def words_of(wanted, attributes):
    """The values of an attribute in a `.nv.info` section, if it is there."""
    while attributes:
        form, attribute, size = struct.unpack_from("<BBH", attributes)
        if attribute == wanted:
            return struct.unpack_from(f"<{size // 4}I", attributes, 4)
        attributes = attributes[4 + (size if form == SIZED_FORMAT else 0) :]
    return None


def kernel_of(registers, stack_bytes, shared_bytes, attributes):
    x, y, z = words_of(MAX_THREADS_ATTRIBUTE, attributes) or (1024, 1, 1)  # What `__launch_bounds__` promised.
    return Kernel(registers, stack_bytes, shared_bytes, x * y * z, max(words_of(EXIT_OFFSETS_ATTRIBUTE, attributes)))


def kernels_in(cubin, output_of):
    """The image's name, and its kernels by mangled name."""
    image = re.search(r"\.(sm_(\d+)[af]?)\.cubin$", cubin.name)
    usage = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", output_of("cuobjdump", "-res-usage", cubin)
    )
    # From sm_90 the figure includes what the driver keeps for itself, which the cards' limits leave out.
    reserved = RESERVED_SHARED_BYTES if int(image[2]) >= 90 else 0
    with cubin.open("rb") as file:
        sections = {part.name: part.data() for part in ELFFile(file).iter_sections() if ".nv.info." in part.name}
    return image[1], {
        name: kernel_of(int(registers), int(stack), max(int(shared) - reserved, 0), sections[f".nv.info.{name}"])
        for name, registers, stack, shared in usage
    }
