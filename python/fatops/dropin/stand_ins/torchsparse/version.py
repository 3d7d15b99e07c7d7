"""The version that is served."""

__version__ = "1.4.0"
