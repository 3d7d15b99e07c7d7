"""fatops in place of InternImage's `DCNv3`."""

from __future__ import annotations

import importlib
import warnings

from fatops.dropin.stand_ins.dcnv3_functions import dcnv3_backward, dcnv3_forward

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def _state_version() -> None:
    """InternImage asks `pkg_resources`, and passes `remove_center` above 1.0. An installed original keeps its own."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it is deprecated.
            resources = importlib.import_module("pkg_resources")
    except ImportError:  # Then nothing can ask.
        return
    resources.working_set.add(resources.Distribution(project_name="DCNv3", version="1.1"))


_state_version()
