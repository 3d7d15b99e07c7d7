"""Which CUDA release brought what, from NVIDIA's PTX release history and the toolkits' release notes."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Tuple

Version = Tuple[int, int]

# Release: its PTX version and its driver.
_RELEASES = {
    (6, 5): (41, 340),
    (7, 0): (42, 346),
    (7, 5): (43, 352),
    (8, 0): (50, 367),
    (9, 0): (60, 384),
    (9, 1): (61, 390),
    (9, 2): (62, 396),
    (10, 0): (63, 410),
    (10, 1): (64, 418),
    (10, 2): (65, 440),
    (11, 0): (70, 450),
    (11, 1): (71, 455),
    (11, 2): (72, 460),
    (11, 3): (73, 465),
    (11, 4): (74, 470),
    (11, 5): (75, 495),
    (11, 6): (76, 510),
    (11, 7): (77, 515),
    (11, 8): (78, 520),
    (12, 0): (80, 525),
    (12, 1): (81, 530),
    (12, 2): (82, 535),
    (12, 3): (83, 545),
    (12, 4): (84, 550),
    (12, 5): (85, 555),
    (12, 6): (85, 560),
    (12, 7): (86, 565),
    (12, 8): (87, 570),
    (12, 9): (88, 575),
    (13, 0): (90, 580),
    (13, 1): (91, 590),
    (13, 2): (92, 595),
}

NEWEST = max(_RELEASES)
"""The tables end here. No later release is ever named, unless a program on the machine reports it."""

TOOLKITS = tuple(release for release in _RELEASES if release != (12, 7))
"""Those that can be installed. Driver 565 reports CUDA 12.7, but there was no such toolkit."""

JETSONS = (32, 53, 62, 72, 87, 101, 110)

# The first and last toolkits in `_RELEASES` that compile for these capabilities. None means that the newest still does.
_TOOLKITS: dict[tuple[int, ...], tuple[Version, Version | None]] = {
    (20, 21): ((6, 5), (8, 0)),
    (30, 32): ((6, 5), (10, 2)),
    (35, 37): ((6, 5), (11, 8)),
    (50,): ((6, 5), (12, 9)),
    (52, 53): ((7, 0), (12, 9)),
    (60, 61, 62): ((8, 0), (12, 9)),
    (70,): ((9, 0), (12, 9)),
    (72,): ((9, 2), (12, 9)),
    (75,): ((10, 0), None),
    (80,): ((11, 0), None),
    (86,): ((11, 1), None),
    (87,): ((11, 4), None),
    (89, 90): ((11, 8), None),
    (100, 120): ((12, 8), None),
    (101,): ((12, 8), (12, 9)),
    (103, 121): ((12, 9), None),
    (88, 110): ((13, 0), None),
}


class LastDriver(NamedTuple):
    """The last series of drivers for some GPUs. A later driver does not show them at all."""

    series: int
    cuda: Version
    capabilities: range
    cards: str


LAST_DRIVERS = (
    LastDriver(390, (9, 1), range(20, 30), "sm_20 and sm_21 (Fermi)"),
    LastDriver(470, (11, 4), range(30, 50), "sm_30 to sm_37 (Kepler, such as the K80)"),
    LastDriver(580, (13, 0), range(50, 75), "sm_50 to sm_70 (GTX 750 to GTX 1080, P100, V100)"),
)


def dotted(version: Version | int) -> str:
    """A version, or a capability such as 86, as people write it."""
    major, minor = divmod(version, 10) if isinstance(version, int) else version
    return f"{major}.{minor}"


def from_number(number: int) -> Version:
    """CUDA's own functions give 12090 for 12.9."""
    return number // 1000, number % 1000 // 10


def release_of_ptx(ptx_version: int) -> Version:
    """The first release whose driver compiles PTX of this version: (12, 9) for 88.

    Beyond `NEWEST` it is an estimate, which is fit for comparing with a driver but not for showing.
    """
    known = (release for release, (ptx, _) in _RELEASES.items() if ptx >= ptx_version)
    return next(known, (ptx_version // 10 + 4, ptx_version % 10))


def last_driver(capabilities: Iterable[int]) -> LastDriver | None:
    """The newest that drives all of these GPUs, or None if no driver is known to have dropped one."""
    oldest = min((each for each in capabilities if each not in JETSONS), default=0)
    return next((last for last in LAST_DRIVERS if oldest in last.capabilities), None)


def can_drive(release: Version, capabilities: Iterable[int]) -> bool:
    """Whether some driver both knows this release and drives all of these GPUs."""
    last = last_driver(capabilities)
    return last is None or release <= last.cuda


def driver_for(release: Version, capabilities: Iterable[int] = ()) -> str:
    """The drivers that know `release`, and if possible drive all of these GPUs."""
    first = next((series for known, (_, series) in _RELEASES.items() if known >= release), None)
    last = last_driver(capabilities)
    if first is None:
        return "the newest driver"
    if last is None or first > last.series:
        return f"driver {first} or later"
    return f"driver {first}" + (f" to {last.series}" if first < last.series else "")


def driver_release_for(toolkit: Version) -> Version:
    """What a driver must know to run this toolkit's machine code: since CUDA 11, only its major version."""
    return (toolkit[0], 0) if toolkit[0] >= 11 else toolkit


def toolkit_range(capability: int) -> tuple[Version, Version | None] | None:
    return next((toolkits for capabilities, toolkits in _TOOLKITS.items() if capability in capabilities), None)


def toolkits_for(capability: int) -> str:
    first, last = toolkit_range(capability) or (None, None)
    if first is None:
        return f"a CUDA toolkit that knows sm_{capability}"
    return f"CUDA {dotted(first)} " + (f"to {dotted(last)}" if last else "or later")


def capabilities_of(toolkit: Version) -> list[int]:
    ranges = _TOOLKITS.items()
    return sorted(each for group, (first, last) in ranges for each in group if first <= toolkit <= (last or toolkit))
