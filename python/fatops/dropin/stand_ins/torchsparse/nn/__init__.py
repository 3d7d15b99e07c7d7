"""The layers."""

from . import functional, modules, utils
from .modules import *  # noqa: F403

__all__ = ["functional", "utils"]
__all__ += modules.__all__
