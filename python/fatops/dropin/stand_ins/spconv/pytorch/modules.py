"""The base class of the layers, and the container that mixes them with ordinary modules."""

from __future__ import annotations

import collections
from typing import Any

from torch import Tensor, nn

from fatops._for_dropins import Tail, as_int, is_unobserved

from .core import SparseConvTensor


class SparseModule(nn.Module):
    """Marks a module that takes a sparse tensor, and not its features."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


class SparseSequential(SparseModule):
    """Gives a `SparseModule` the sparse tensor, and any other module its features.

    A `BatchNorm1d` and a ReLU join the convolution before them in one call, unless a hook would notice.
    """

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__()
        is_dictionary = len(modules) == 1 and isinstance(modules[0], collections.OrderedDict)
        for name, module in (*(modules[0].items() if is_dictionary else enumerate(modules)), *named.items()):
            self.add(module, str(name))

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[as_int("the index", index)]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise KeyError(f"name must be new to the container, got {name!r} again")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        modules: list[Any] = list(self._modules.values())
        index = 0
        while index < len(modules):
            module, joined = modules[index], 0
            index += 1
            if not isinstance(module, _SPARSE_MODULES):
                input, joined = self._apply_ordinary(modules[index - 1 : index + 1], input)
            elif type(module).forward is getattr(type(module), "_joining_forward", None) and is_unobserved(module):
                input, joined = modules[index - 1]._forward_with(input, modules[index : index + 2])
            else:
                input = module(input)
            index += joined
        return input

    def _apply_ordinary(self, modules: list[Any], x: Any) -> tuple[Any, int]:
        """Applies the first of `modules`, and says how many of the others have joined it."""
        if not isinstance(x, SparseConvTensor):
            return modules[0](x), 0
        if x.indices.shape[0] == 0:
            return x, 0
        features = x._features
        tail = Tail.of(modules, features, *features.shape) if features.ndim == 2 else None
        if tail is None:
            return self._with_features(x, modules[0](features)), 0
        return self._with_features(x, tail.apply(features)), tail.modules - 1

    @staticmethod
    def _with_features(x: SparseConvTensor, features: Tensor) -> SparseConvTensor:
        return x.replace_feature(features)


class _OnFeatures(nn.Module):
    """Goes before one of PyTorch's modules in a class's bases, and lets it take a sparse tensor too."""

    def forward(self, input: Any) -> Any:
        if isinstance(input, SparseConvTensor):
            return input.replace_feature(super().forward(input._features))
        return super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


_SPARSE_MODULES = (SparseModule, _OnFeatures)


def is_spconv_module(module: Any) -> bool:
    return isinstance(module, _SPARSE_MODULES)


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
