"""A module that a project imports, though its models call nothing of it."""

from fatops.dropin._loaders import missing_operators

__getattr__ = missing_operators(__name__, None)
