"""The operators under each array library, and under PyTorch's compilers, tracers, streams and graphs."""

import concurrent.futures

import numpy as np
import pytest
import torch
from samples import NAMES, sample_call, with_gradients
from torch.testing import assert_close

import fatops

each_operator = pytest.mark.parametrize("name", NAMES)
needs_registration = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")
on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def on(device):
    return lambda tensor: tensor.to(device)


def expected_output(name):
    function, operands = sample_call(name, on("cpu"))
    return function(*operands)


@each_operator
def test_numpy_or_cupy_in_gives_the_same_out(device, name):
    library = np if device == "cpu" else pytest.importorskip("cupy")
    function, operands = sample_call(name, lambda tensor: library.asarray(tensor.numpy()))
    output = function(*operands)
    assert isinstance(output, library.ndarray)
    assert_close(torch.tensor(output.tolist()), expected_output(name))


def test_a_lazy_negation_is_honoured():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert negated.is_neg()
    assert fatops.bias_act(negated).tolist() == [-2]


WITH_PADDING = {
    "dcnv3": lambda x, padding: fatops.dcnv3(x, x[..., :2], x[..., :1], 1, 4, padding),
    "dcnv4": lambda x, padding: fatops.dcnv4(x, x, 1, 4, padding),
    "deform_conv2d": lambda x, padding: fatops.deform_conv2d(x, x[:, :2, :1, :2], x[:, :, :1, :1], None, 4, padding),
    "upfirdn2d": lambda x, padding: fatops.upfirdn2d(x, None, down=4, padding=padding),
    "filtered_lrelu": lambda x, padding: fatops.filtered_lrelu(x, down=4, padding=padding),
}


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
@pytest.mark.parametrize("name", WITH_PADDING)
def test_an_argument_may_change_before_the_backward_pass(device, name, kind):
    shape = (2, 1, 1, 8) if name.startswith("dcn") else (2, 2, 2, 6)
    x, padding = torch.rand(shape, device=device, requires_grad=True), kind([0, 0])
    (expected,) = torch.autograd.grad(WITH_PADDING[name](x, (0, 0)).sum(), x)
    output = WITH_PADDING[name](x, padding)
    padding[0] = 1  # With a stride of 4, the result's shape does not show it.
    assert_close(torch.autograd.grad(output.sum(), x)[0], expected)


def test_numpy_views():
    x = np.random.default_rng(0).normal(size=(2, 6, 5, 3)).astype(np.float16).transpose(0, 3, 1, 2)
    x.flags.writeable = False
    assert fatops.bias_act(x).strides == x.strides
    np.testing.assert_array_equal(fatops.bias_act(x[:, ::-1], gain=2), 2 * x[:, ::-1])
    np.testing.assert_array_equal(fatops.upfirdn2d(x[..., ::-2], None), x[..., ::-2])
    with pytest.raises(ValueError, match=r"x must be float16, .* got float32 in swapped byte order"):
        fatops.bias_act(x.astype(">f4"))


@needs_registration
@each_operator
def test_compiling_does_not_walk_the_table_of_modules(name):
    """The walk can import a lazy module, and then fails because the table has changed."""
    torch.compiler.reset()
    function, operands = sample_call(name, on("cpu"))
    guards = []
    torch._dynamo.optimize("eager", nopython=True, guard_export_fn=guards.extend)(function)(*operands)
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]


@needs_registration
@each_operator
def test_compiles_as_one_graph(device, name):
    torch.compiler.reset()
    function, operands = sample_call(name, on(device))
    compiled = torch.compile(function, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_close(with_gradients(compiled, operands), with_gradients(function, operands))


@needs_registration
def test_compiles_with_dynamic_shapes():
    def block(x, b, f):
        return fatops.bias_act(fatops.downsample2d(x, f), b, act="lrelu")

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (10, 17):
        x, b, f = torch.randn(2, 3, size, size + 1), torch.randn(3), torch.rand(4, 4)
        assert_close(*(with_gradients(lambda x, b, g=form, f=f: g(x, b, f), [x, b]) for form in (compiled, block)))


@needs_registration
@each_operator
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracers_record_the_operator(device, name):
    from torch.fx.experimental.proxy_tensor import make_fx

    function, operands = sample_call(name, on(device))
    others = [operand.flip(0) for operand in operands]
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none.
        assert_close(torch.jit.trace(function, operands)(*others), function(*others))
    assert_close(make_fx(lambda *given: function(*given))(*operands)(*others), function(*others))


@on_gpu
@each_operator
def test_cuda_graphs(device, name):
    function, operands = sample_call(name, on(device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(function, operands)
    operands[0].mul_(0.5)
    graph.replay()
    assert_close(captured, with_gradients(function, operands))


@on_gpu
@each_operator
def test_work_goes_on_the_current_stream(device, name):
    function, operands = sample_call(name, on(device))
    late = torch.zeros_like(operands[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        output = function(late.copy_(operands[0]), *operands[1:]).cpu()
    assert_close(output, expected_output(name))


@on_gpu
def test_operands_on_different_devices(device):
    with pytest.raises(ValueError, match="bias_act: b must be on cuda:0, got cpu"):
        fatops.bias_act(torch.zeros(2, 3, device=device), torch.zeros(3))


def test_calls_from_many_threads(device):
    x, f = torch.randn(4, 8, 65, 65, device=device), torch.rand(4, 4, device=device)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda gain: fatops.filter2d(x, f, gain=gain), [1, 2, 4] * 8))
    for gain, result in zip([1, 2, 4] * 8, results):
        assert torch.equal(result, gain * results[0])
