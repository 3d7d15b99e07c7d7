"""The torch_scatter drop-in, against a loop over the groups."""

import math

import pytest
import torch
from torch.testing import assert_close

from fatops import dropin
from fatops.dropin.stand_ins import torch_scatter

# PyTorch 1.12 raises for a Function that has a result without a tangent.
HAS_FORWARD_MODE = torch.__version__ >= "2"
INDEX = [3, 0, 3, 1, 0, 3, 3]  # Groups 2 and 4 are empty.
REDUCTIONS = pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
COMPILED = "from .part import mark\nimport torch\n{}  # torch.ops.load_library\n"


def by_loop(src, index, size, reduce):
    functions = {"sum": torch.sum, "mean": torch.mean, "min": torch.amin, "max": torch.amax, "mul": torch.prod}
    groups = [src[index == group] for group in range(size)]
    return torch.stack([functions[reduce](rows, 0) if len(rows) else src[0] * 0 + (reduce == "mul") for rows in groups])


def test_a_working_original_is_left_in_place(install):
    install({"torch_scatter/__init__.py": COMPILED.format("pass"), "torch_scatter/part.py": "mark = 1"})
    dropin.enable()
    import torch_scatter as found

    assert (found.mark, dropin.replaced()) == (1, [])


def test_an_alias_replaces_a_working_original(install):
    install({"torch_scatter/__init__.py": COMPILED.format("pass"), "torch_scatter/part.py": "mark = 1"})
    dropin.enable(aliases={"torch_scatter": "torch_scatter"})
    import torch_scatter as found

    assert found.scatter_add(torch.ones(3), torch.tensor([1, 1, 0])).tolist() == [1, 2]


@pytest.mark.parametrize("is_installed", [False, True])
def test_an_absent_or_broken_original_is_replaced(install, is_installed):
    if is_installed:
        source = COMPILED.format("from . import utils; raise OSError('undefined symbol')")
        install(
            {"torch_scatter/__init__.py": source, "torch_scatter/part.py": "mark = 1", "torch_scatter/utils.py": ""}
        )
    dropin.enable()
    import torch_scatter as found
    from torch_scatter.utils import broadcast

    assert found.scatter_add(torch.ones(3), torch.tensor([1, 1, 0])).tolist() == [1, 2]
    assert broadcast(torch.ones(3), torch.ones(3, 2), 0).shape == (3, 2)
    assert not hasattr(found, "mark")


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max", "mul"])
@pytest.mark.parametrize("form", ["rows", "last axis", "full index"])
def test_scatter_and_two_derivatives(device, form, reduce):
    src = torch.randn(7, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    index = torch.tensor(INDEX, device=device)

    def ours(src):
        if form == "last axis":
            return torch_scatter.scatter(src.movedim(0, -1), index, dim_size=5, reduce=reduce).movedim(-1, 0)
        return torch_scatter.scatter(src, index if form == "rows" else index[:, None].repeat(1, 2), 0, None, 5, reduce)

    def with_derivatives(output):
        (first,) = torch.autograd.grad(output.square().sum(), src, create_graph=True)
        return output, first, torch.autograd.grad(first.square().sum(), src)[0]

    assert_close(with_derivatives(ours(src)), with_derivatives(by_loop(src, index, 5, reduce)))


@REDUCTIONS
def test_rows_go_through_the_kernels(launches, reduce):
    assert len(torch_scatter.scatter(torch.ones(7, 2), torch.tensor(INDEX), 0, reduce=reduce)) == 4
    assert any(name.startswith("reduce_rows") for name in launches)


@pytest.mark.parametrize("shape", [(7,), (7, 1)], ids=["pytorch", "kernels"])
def test_the_first_extreme_takes_the_gradient_and_nan_wins(device, shape):
    src = torch.tensor([1, 2, 5, math.nan, 2, 5, 1], device=device).view(shape).requires_grad_()
    values, arguments = torch_scatter.scatter_max(src, torch.tensor(INDEX, device=device), 0)
    assert_close(values.flatten().cpu(), torch.tensor([2, math.nan, 0, 5]), equal_nan=True)
    assert arguments.flatten().tolist() == [1, 3, 7, 2]
    assert torch.autograd.grad(values.sum(), src)[0].flatten().tolist() == [0, 1, 1, 1, 0, 0, 0]


@pytest.mark.skipif(not HAS_FORWARD_MODE, reason="needs PyTorch 2")
@REDUCTIONS
def test_forward_mode(reduce):
    src, index = torch.randn(7, 2, dtype=torch.float64, requires_grad=True), torch.tensor(INDEX)
    assert torch.autograd.gradcheck(torch_scatter.scatter, (src, index, 0, None, 5, reduce), check_forward_ad=True)


def test_integers_and_a_given_output(device):
    src, index = torch.tensor([-1, 2, -2, 9, 5, 0, 0], device=device), torch.tensor(INDEX, device=device)
    assert torch_scatter.scatter_mean(src, index).tolist() == [3, 9, 0, -1]
    assert torch_scatter.scatter_sum(src, index, out=src.new_ones(4)).tolist() == [8, 10, 1, -2]
    values, arguments = torch_scatter.scatter_min(src, index, out=src.new_full([4], 3))
    assert (values.tolist(), arguments.tolist()) == ([2, 3, 3, -2], [1, 7, 7, 2])


@REDUCTIONS
def test_segments(device, reduce):
    src, indptr = torch.randn(9, 3, device=device), torch.tensor([1, 3, 3, 8], device=device)
    index = torch.tensor([0, 0, 2, 2, 2, 2, 2], device=device)
    expected = by_loop(src[1:8], index, 3, reduce)
    assert_close(torch_scatter.segment_csr(src, indptr, reduce=reduce), expected)
    assert_close(torch_scatter.segment_csr(src.T, indptr[None], reduce=reduce), expected.T)
    assert_close(torch_scatter.segment_coo(src[1:8], index, reduce=reduce), expected)
    assert_close(torch_scatter.gather_coo(expected, index), expected[index])
    assert_close(torch_scatter.gather_csr(expected, indptr)[1:], expected[index])


@REDUCTIONS
def test_rows_outside_every_segment_get_no_gradient(device, reduce):
    src = torch.randn(9, 3, dtype=torch.float64, device=device, requires_grad=True)
    arguments = src, torch.tensor([1, 3, 3, 8], device=device), None, reduce
    assert torch.autograd.gradcheck(torch_scatter.segment_csr, arguments, check_forward_ad=HAS_FORWARD_MODE)


def test_composites(device):
    src, index = torch.randn(7, 2, device=device) * 50, torch.tensor(INDEX, device=device)
    rows = src[index == 3]
    assert_close(torch_scatter.scatter_softmax(src, index, 0)[index == 3], rows.softmax(0))
    assert_close(torch_scatter.scatter_log_softmax(src, index, 0)[index == 3], rows.log_softmax(0))
    assert_close(torch_scatter.scatter_logsumexp(src, index, 0)[2:], torch.stack([rows[0] * 0, rows.logsumexp(0)]))
    assert_close(torch_scatter.scatter_std(src, index, 0)[2:], torch.stack([rows[0] * 0, rows.std(0)]))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_compiles_them():
    src, index = torch.randn(7, 2), torch.tensor(INDEX)
    for function, arguments in [
        (torch_scatter.scatter, (index, 0, None, None, "max")),
        (torch_scatter.segment_csr, (torch.tensor([0, 2, 7]), None, "mean")),
        (torch_scatter.scatter_softmax, (index, 0)),
    ]:
        assert_close(torch.jit.script(function)(src, *arguments), function(src, *arguments))


def test_bad_indices_are_refused(device):
    src, index = torch.ones(7, 2, device=device), torch.tensor(INDEX, device=device)
    with pytest.raises(IndexError, match="index must be between 0 and 2, got 3"):
        torch_scatter.scatter_mean(src, index, 0, dim_size=3)
    with pytest.raises(IndexError, match="got -1"):
        torch_scatter.scatter_max(src, index - 1, 0)
    for indptr in ([0, 8], [0, 4, 2], [-1, 3]):
        with pytest.raises(IndexError, match="indptr must ascend from at least 0 to at most 7"):
            torch_scatter.segment_csr(src, index.new_tensor(indptr))
    with pytest.raises(ValueError, match="index must be integers"):
        torch_scatter.scatter_sum(src, index.float(), 0)
