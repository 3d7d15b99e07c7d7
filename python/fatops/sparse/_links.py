"""Links between two sets of rows, and the reductions along them."""

from __future__ import annotations

from typing import Any

import torch

from fatops._arguments import as_int, expect_rank
from fatops._backends.pytorch import TORCH
from fatops._backends.tracing import is_compiling
from fatops._cached.with_torch import CachedTensors, builds, refuse_tracers, unwrapped
from fatops._ops import reduce_rows
from fatops.sparse._checks import as_numbers

_REDUCTIONS = ("sum", "mean", "max")


def expect_reduction(reduction: str, *others: str) -> str:
    if not isinstance(reduction, str) or (reduction not in _REDUCTIONS and reduction not in others):
        raise ValueError(f"reduction must be one of {[*others, *_REDUCTIONS]}, got {reduction!r}")
    return reduction


def _expect_rows(features: torch.Tensor, rows: int) -> None:
    if features.ndim != 2 or features.shape[0] != rows:
        raise ValueError(f"features must have shape [{rows}, C], got {list(features.shape)}")


@builds
def _as_targets(index: torch.Tensor) -> torch.Tensor:
    index = as_numbers("index", index)
    if index.is_floating_point():
        index = index.double().nan_to_num(-1)
    if index.dtype != torch.int32:
        index = index.clamp(-1, 2**31 - 1)  # So that an absent link cannot wrap round to a row.
    return index.to(torch.int32).contiguous().view(-1, 1)


def _group_with_torch(targets: torch.Tensor, target_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For a compiled graph, which cannot ask whether the targets have been edited since they were grouped."""
    ordered, entries = targets.flatten().masked_fill(targets.flatten() < 0, target_rows).sort(stable=True)
    rows = torch.arange(target_rows + 1, dtype=torch.int32, device=targets.device)
    return torch.searchsorted(ordered, rows, out_int32=True), entries.int()


class RowLinks:
    """K links from each of n rows to `target_rows` others. Results and gradients are bit-repeatable.

    A row with no link reduces to 0, a mean divides by the links that are present, and a maximum sends its gradient to
    the first winner. Only sums take weights.

    Args:
        targets: int32 [n, K], contiguous. A value outside 0 .. target_rows - 1 is an absent link. Results follow
            edits in place.
        weights: [n, K], contiguous. They get no gradient.
    """

    def __init__(self, targets: torch.Tensor, target_rows: int, weights: torch.Tensor | None = None) -> None:
        TORCH.expect_array("targets", targets)
        TORCH.expect_array("weights", weights, optional=True)
        expect_rank("targets", targets, 2, "[n, K]")
        refuse_tracers(targets)
        self.target_rows = as_int("target_rows", target_rows, 0)
        self._targets, self._weights = targets, None if weights is None else weights.detach()
        self._owned: CachedTensors | None = None
        self._groups: tuple[int, CachedTensors] | None = None

    @classmethod
    def of_index(cls, index: torch.Tensor, target_rows: int) -> RowLinks:
        """One link from each row, to `index` [n]."""
        TORCH.expect_array("index", index)
        return cls(_as_targets(index), target_rows)

    def __getstate__(self) -> dict[str, Any]:
        return {"targets": self._current_targets(), "target_rows": self.target_rows, "weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._targets, self.target_rows, self._weights = state["targets"], state["target_rows"], state["weights"]
        self._owned = self._groups = None

    @property
    def targets(self) -> torch.Tensor:
        """The tensor that was given, or a copy if the links belong to a manager."""
        return self._targets if self._owned is None else self._current_targets().clone()

    @property
    def weights(self) -> torch.Tensor | None:
        return self._weights

    def groups(self) -> tuple[torch.Tensor, torch.Tensor]:
        """`starts` and `entries`: target t has the links numbered `entries[starts[t]:starts[t + 1]]`, ascending."""
        starts, entries = self._current_groups()
        return starts.clone(), entries.clone()

    def gather(
        self, features: torch.Tensor, reduction: str = "sum", channel_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[target rows, C] to [n, C]: out[r] reduces features[targets[r, j]] * weights[r, j] * channel_weights[j]."""
        return self._reduce(features, reduction, channel_weights, False)

    def scatter(
        self, features: torch.Tensor, reduction: str = "sum", channel_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[n, C] to [target rows, C]: the transpose of `gather`, in which each target reduces the rows linked to it."""
        return self._reduce(features, reduction, channel_weights, True)

    def copy(self, features: torch.Tensor) -> torch.Tensor:
        """`gather` over single links, which also takes integers such as labels."""
        TORCH.expect_array("features", features)
        if features.is_floating_point():
            return self.gather(features)
        _expect_rows(features, self.target_rows)
        # Both ends of the range name the added row.
        index = self._current_targets()[:, 0].long().clamp(-1, self.target_rows)
        return torch.cat([features, features.new_zeros(1, features.shape[1])])[index]

    def firsts(self) -> RowLinks:
        """Links from each target to the first row that is linked to it."""
        return CachedTensors.build(self._firsts)

    def _firsts(self) -> RowLinks:
        starts, entries = self._current_groups()
        padded = torch.cat([entries, entries.new_zeros(1)])
        rows = torch.div(padded[starts[:-1].long()], self._targets.shape[1], rounding_mode="floor")
        return RowLinks.of_index(rows.masked_fill(starts[1:] == starts[:-1], -1), len(self._targets))

    def _own(self) -> RowLinks:
        """Takes over targets that have just been written, and that no one else can edit, in order to keep them."""
        self._owned = CachedTensors((self._targets,))
        return self

    def _current_targets(self) -> torch.Tensor:
        return self._targets if self._owned is None else self._owned.get()[0]

    def _current_groups(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self._owned is None and is_compiling():
            return _group_with_torch(self._targets, self.target_rows)
        if self._owned is not None and self._groups is not None:
            return self._groups[1].get()
        return CachedTensors.complete(self._regroup)

    def _regroup(self) -> tuple[torch.Tensor, torch.Tensor]:
        targets = unwrapped(self._current_targets())
        # Nothing counts the edits of an inference tensor, nor those between the replays of a graph.
        if targets.is_inference() or CachedTensors.is_capturing(targets):
            return reduce_rows.GROUP_LINKS(targets, self.target_rows)
        if self._groups is None or self._groups[0] != targets._version:
            self._groups = (targets._version, CachedTensors(reduce_rows.GROUP_LINKS(targets, self.target_rows)))
        return self._groups[1].get()

    def _reduce(
        self, features: torch.Tensor, reduction: str, channel_weights: torch.Tensor | None, scatter: bool
    ) -> torch.Tensor:
        TORCH.expect_array("features", features)
        TORCH.expect_array("channel_weights", channel_weights, optional=True)
        targets = self._current_targets()
        rows = targets.shape[0]
        inputs, outputs = (rows, self.target_rows) if scatter else (self.target_rows, rows)
        _expect_rows(features, inputs)
        expect_reduction(reduction)
        groups = self._current_groups() if scatter or TORCH.wants_gradient(features) else (None, None)
        return reduce_rows.FORWARD(
            features, channel_weights, self._weights, targets, *groups, outputs, scatter, reduction
        )


def winning_rows(links: RowLinks, features: torch.Tensor) -> torch.Tensor:
    """For single links, int32 [target rows, C]: the row that gives each value of `scatter(features, "max")`, or -1."""
    operands = features, None, None, links._current_targets(), *links._current_groups()
    return reduce_rows.WITH_RECORD(*operands, links.target_rows, True, "max")[1]
