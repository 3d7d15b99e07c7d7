"""Every operator that the library describes, against what Python and PyTorch are told of it."""

import numpy as np
import pytest
import torch
from samples import NAMES, run_every_operator, sample_call

import fatops
from fatops import _native
from fatops._backends.description import DEFINITIONS
from fatops._backends.schema import empty_results

DESCRIBED = [name for name, *_ in _native.operators()]
REGISTERED = [name for name in DESCRIBED if DEFINITIONS[name].shapes is not None]
needs_registration = pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4")
_calls = {}


def calls_of(name, device):
    """The arguments with which the samples reach an operator."""
    if device not in _calls:
        calls, run = _calls.setdefault(device, {}), _native.run

        def recorded(backend, index, arguments):
            kept = [item.detach().clone() if torch.is_tensor(item) else item for item in arguments]
            calls.setdefault(DESCRIBED[index], []).append(DEFINITIONS[DESCRIBED[index]].normalised(kept))
            return run(backend, index, arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_native, "run", recorded)
            run_every_operator(device)
    return _calls[device][name]


def layouts(results):
    results = results if isinstance(results, tuple) else (results,)
    return [None if result is None else (result.shape, result.dtype, result.is_contiguous()) for result in results]


def test_each_description_is_defined_in_python():
    assert sorted(DEFINITIONS) == sorted(DESCRIBED)
    for op in DEFINITIONS.values():
        assert all(operand.kind in ("floats", "numbers") for operand in op.inputs[: op.floating]), op.name


@pytest.mark.parametrize("name", REGISTERED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_two_shape_rules_agree(name, dtype, layout):
    op = DEFINITIONS[name]
    for arguments in calls_of(name, "cpu"):
        # Saved pieces belong to one dtype and layout.
        if not any(operand.name == "pieces" for operand in op.inputs):
            floats = [None if item is None else item.to(dtype) for item in arguments[: op.floating]]
            if floats[0].ndim == 4:
                floats[0] = floats[0].contiguous(memory_format=layout)
            arguments = (*floats, *arguments[op.floating :])
        assert layouts(empty_results(op, arguments)) == layouts(op(*arguments))


@needs_registration
@pytest.mark.parametrize("name", REGISTERED)
def test_opcheck(device, name):
    op = DEFINITIONS[name]
    # A call that wanted no gradient may have left out what only the gradient needs.
    arguments = list(max(reversed(calls_of(name, device)), key=lambda call: sum(map(torch.is_tensor, call))))
    if not isinstance(op.backward, str):
        for position, tensor in enumerate(arguments[: op.differentiable]):
            arguments[position] = None if tensor is None else tensor.clone().requires_grad_()
    assert set(torch.library.opcheck(op.overload, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", DESCRIBED)
def test_errors_use_the_described_names(name):
    op = DEFINITIONS[name]
    arguments = calls_of(name, "cpu")[0]

    def refusal(position, value):
        with pytest.raises((TypeError, ValueError)) as caught:
            op(*arguments[:position], value, *arguments[position + 1 :])
        return str(caught.value)

    for position, operand in enumerate(op.inputs):
        assert f"{operand.name} must be" in refusal(position, "text")
        assert f"{operand.name} must be" in refusal(position, torch.zeros(2, dtype=torch.complex64))
    for position, attribute in enumerate(op.attributes, len(op.inputs)):
        if attribute.type != "boolean":
            assert f"{attribute.name} must be" in refusal(position, "text")
        if attribute.type == "integer" and attribute.length:
            assert f"{attribute.name} must be between" in refusal(position, attribute.highest + 1)


@pytest.mark.parametrize("name", NAMES)
def test_meta_tensors_give_the_shape(name):
    function, operands = sample_call(name, lambda tensor: tensor)
    if name == "sparse_conv" and hasattr(torch.library, "register_fake"):
        with pytest.raises(ValueError, match="neighbors must be on meta, got cpu"):
            function(*[operand.to("meta") for operand in operands])
    elif hasattr(torch.library, "register_fake"):
        on_meta, given = sample_call(name, lambda tensor: tensor.to("meta"))
        assert layouts(on_meta(*given)) == layouts(function(*operands))


def test_numbers_of_other_types_mean_the_same():
    x = torch.randn(1, 2, 6, 6)
    expected = fatops.upfirdn2d(x, None, [2, 1], 2, [1, 1, 0, 0], True, 0.5)
    for library in (lambda tensor: tensor, torch.Tensor.numpy):
        got = fatops.upfirdn2d(library(x), None, np.array([2, 1]), torch.tensor(2), (np.int8(1), 0), 1, np.float32(0.5))
        assert torch.equal(torch.as_tensor(got), expected)


def test_changing_a_list_after_the_call_leaves_its_gradient_alone():
    x, padding = torch.randn(1, 1, 4, 4, requires_grad=True), [1, 0, 0, 0]
    y = fatops.upfirdn2d(x, None, padding=padding)
    padding[:2] = [0, 1]
    assert torch.equal(torch.autograd.grad(y, x, y)[0], x)


def test_a_mistaken_size_is_refused_before_its_result_is_allocated(allocations):
    with pytest.raises(ValueError, match="kernel_size must be odd"):
        fatops.correlation(torch.ones(1, 1, 8, 8), torch.ones(1, 1, 8, 8), 10000, kernel_size=2)
    assert allocations == []
