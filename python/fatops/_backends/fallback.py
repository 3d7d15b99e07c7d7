"""What happens to GPU arrays when no image runs on their GPU."""

from __future__ import annotations

import os
import warnings

from fatops._native import NoImageError


class FallbackWarning(RuntimeWarning):
    """GPU arrays are being copied to the CPU and computed there."""


_reported: set[str] = set()


def permit(error: NoImageError) -> None:
    """Warns, once for each cause, or raises `error` if FATOPS_FALLBACK says so."""
    mode = os.environ.get("FATOPS_FALLBACK") or "warn"
    if mode not in ("warn", "error"):
        raise ValueError(f"FATOPS_FALLBACK must be 'warn' or 'error', got {mode!r}") from error
    if mode == "error":
        raise error
    if str(error) not in _reported:
        _reported.add(str(error))
        message = f"{error} Computing on the CPU, which is much slower; FATOPS_FALLBACK=error raises instead."
        warnings.warn(message, FallbackWarning, stacklevel=2)
