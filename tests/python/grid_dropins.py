"""What the tests of the spconv and TorchSparse drop-ins share."""

import importlib

import pytest
import torch

import fatops


def _served(name):
    fatops.dropin.enable()
    yield importlib.import_module(name)
    fatops.dropin.disable()


@pytest.fixture(scope="module", name="spconv")
def served_spconv():
    yield from _served("spconv.pytorch")


@pytest.fixture(scope="module", name="ts")
def served_torchsparse():
    yield from _served("torchsparse")


def cells(count=80, shape=(6, 7, 5), batch_size=2, repeats=False):
    """int32 rows with the batch index first, in no order."""
    rows = torch.stack([torch.randint(size, (count,)) for size in (batch_size, *shape)], 1).unique(dim=0)
    if repeats:
        rows = torch.cat([rows, rows[::3], rows[::6]])
    return rows[torch.randperm(len(rows))].int()


def along_pairs(features, matrices, bias, pairs, rows):
    """The reference: each pair (input row, tap, output row) adds one product."""
    inputs, taps, outputs = torch.tensor(pairs, device=features.device).unbind(1)
    products = torch.einsum("ni,nio->no", features[inputs], matrices[taps])
    return products.new_zeros(rows, matrices.shape[2]).index_add(0, outputs, products) + bias


def pairs_onto_itself(rows, offsets):
    """A row reads itself at the centre, and elsewhere the first row of a cell. The batch index comes first."""
    first = {tuple(row): index for index, row in reversed(list(enumerate(rows)))}
    pairs = []
    for output, (batch, *position) in enumerate(rows):
        for tap, offset in enumerate(offsets):
            source = first.get((batch, *(a + b for a, b in zip(position, offset)))) if any(offset) else output
            pairs += [] if source is None else [(source, tap, output)]
    return pairs


def assert_same_with_gradients(got, expected, leaves):
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(got)
    ours, theirs = (torch.autograd.grad(result, leaves, grad, retain_graph=True) for result in (got, expected))
    torch.testing.assert_close(ours, theirs)
