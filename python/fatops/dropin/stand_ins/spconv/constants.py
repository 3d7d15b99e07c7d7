"""The settings that projects read or assign."""

import os

SAVED_WEIGHT_LAYOUT = os.environ.get("SPCONV_SAVED_WEIGHT_LAYOUT", "")
"""The layout of the checkpoints that layers made from now on will load: "RSKC", "RSCK", or else their own."""

SPCONV_USE_DIRECT_TABLE = True
"""It has no effect."""
