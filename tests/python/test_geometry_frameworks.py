"""The box and point operators, which have no gradient, under each array library, compilers, transforms and graphs."""

import numpy as np
import pytest
import torch
from samples import geometric_calls

each_operator = pytest.mark.parametrize("name", list(geometric_calls(lambda tensor: tensor)))
needs_registration = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")


def sample(name, device):
    return geometric_calls(lambda tensor: tensor.to(device))[name]


@each_operator
def test_numpy_or_cupy_in_gives_the_same_out(device, name):
    library = np if device == "cpu" else pytest.importorskip("cupy")
    function, operands = geometric_calls(lambda tensor: library.asarray(tensor.numpy()))[name]
    on_tensors, tensors = sample(name, "cpu")
    output = function(*operands)
    assert isinstance(output, library.ndarray)
    assert output.tolist() == on_tensors(*tensors).tolist()


@needs_registration
@each_operator
def test_compiles_as_one_graph(device, name):
    torch.compiler.reset()
    function, operands = sample(name, device)
    assert torch.equal(torch.compile(function, fullgraph=True, backend="aot_eager")(*operands), function(*operands))


@needs_registration
@each_operator
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_passes_through(device, name):
    function, operands = sample(name, device)
    expected = function(*operands)
    assert torch.equal(torch.func.vmap(function)(*[operand[None] for operand in operands])[0], expected)
    if not expected.is_floating_point():
        weighted = torch.func.grad(lambda first: first.sum() * function(first, *operands[1:]).sum())
        assert torch.equal(weighted(operands[0]), torch.ones_like(operands[0]) * expected.sum())


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@each_operator
def test_cuda_graphs(device, name):
    function, operands = sample(name, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(*operands)
    operands[0].square_()
    graph.replay()
    assert torch.equal(captured, function(*operands))
