"""The cases, which the C++ benchmarks read too. Each operator has a file here, and shared.json has filters and clouds.

An operator's file lists its families of cases. A family names its `Workload`, as "module.Class" in `fatops.bench`.
A case lists the dtypes in which it runs under "gpu", "cpu" and "quick", the three suites. Its other keys are its
parameters, which override its family's defaults; "passes" is one, if they are not "forward" and "backward". The sparse
families run once on each point cloud. "peers" names the peers that a case also times although they first have to tune
or compile. networks/cases.json lists the whole models in the same way, each with its `Network`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict, NamedTuple, Sequence

import numpy as np

import fatops
from fatops.bench.results import NETWORK

_FILES = {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in Path(__file__).parent.glob("*.json")}
SHARED = _FILES["shared"]
_OPERATOR_OF = {family["family"]: operator for operator in fatops.OPERATORS for family in _FILES.get(operator, [])}
_OPERATORS = {family["family"]: family for operator in fatops.OPERATORS for family in _FILES.get(operator, [])}
_NETWORK_FILE = Path(__file__).parents[1] / "networks" / "cases.json"
_NETWORKS = {f"{NETWORK}/{family['family']}": family for family in json.loads(_NETWORK_FILE.read_text("utf-8"))}
FAMILIES = {**_OPERATORS, **_NETWORKS}

# On the CPU the reference takes seconds per call on larger clouds, so they run only the cases marked "large_on_cpu".
LARGE_CLOUD = 100_000

Parameters = Dict[str, Any]


class Cloud(NamedTuple):
    name: str
    coordinates: np.ndarray | None
    """int32 [voxels, 4], unique and not negative; None if the cloud cannot be had."""
    why_absent: str = ""
    scans: Sequence[np.ndarray] = ()
    """The points [n, 3] of each batch item, in metres."""


class Case(NamedTuple):
    name: str
    """Such as "deform_attn/encoder_local/fp32" or "sparse_conv/shell/c32/fp16"."""
    family: str
    dtype: str
    parameters: Parameters
    cloud: Cloud | None = None

    @property
    def operator(self) -> str:
        """Whose kernels run it."""
        return _OPERATOR_OF[self.family]

    @property
    def passes(self) -> tuple[str, ...]:
        return tuple(self.parameters.get("passes", ("forward", "backward")))


def cases_of(suite: str, clouds: Sequence[Cloud]) -> list[Case]:
    """The cases of "gpu", "cpu" or "quick", cloud by cloud."""
    cases = []
    for cloud in (None, *clouds):
        for kind, family in _OPERATORS.items():
            if kind.startswith("sparse_conv") != (cloud is not None):
                continue
            prefix = kind if cloud is None else f"sparse_conv/{cloud.name}"
            for entry in family["cases"]:
                parameters = {**family["defaults"], **entry}
                if suite == "cpu" and _is_large(cloud) and not parameters["large_on_cpu"]:
                    continue
                for dtype in entry.get(suite, []):
                    cases.append(Case(f"{prefix}/{entry['name']}/{dtype}", kind, dtype, parameters, cloud))
    # These are timed with the profiler, which slows the launches that come after it.
    return sorted(cases, key=lambda case: case.family in ("boxes", "points", "sparse_conv_map"))


def networks_of(suite: str, clouds: Sequence[Cloud]) -> list[Case]:
    """The same for the whole models."""
    cases = []
    for kind, family in _NETWORKS.items():
        for cloud in clouds if family.get("on_clouds") else [None]:
            for entry in family["cases"]:
                name = "_".join(filter(None, [cloud and cloud.name, entry["name"]]))
                parameters = {**family["defaults"], **entry}
                cases += [
                    Case(f"{kind}/{name}/{dtype}", kind, dtype, parameters, cloud) for dtype in entry.get(suite, [])
                ]
    return cases


def _is_large(cloud: Cloud | None) -> bool:
    return cloud is not None and cloud.coordinates is not None and len(cloud.coordinates) > LARGE_CLOUD
