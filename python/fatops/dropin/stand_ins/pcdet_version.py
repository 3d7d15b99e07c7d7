"""The file that OpenPCDet's `setup.py` writes, and without which it does not import."""

__version__ = "0.6.0+0000000"
