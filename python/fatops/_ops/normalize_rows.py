"""Batch normalisation of feature rows: (features, running_mean, running_var, weight, bias, eps)."""

from __future__ import annotations

from fatops._backends.description import like
from fatops._backends.operator import Operator

FORWARD = Operator("normalize_rows", lambda features, *others: [like(features)])
