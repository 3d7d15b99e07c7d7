"""A module of TorchSparse 2, which is not served."""

from .._version_2 import refusal

raise ImportError(refusal(__name__))
