"""The extensions' entry points and the MSDeformAttn layer."""

import copy
import math

import pytest
import torch

from fatops.dropin.stand_ins import deform_attn_extension as extension
from fatops.dropin.stand_ins import mmcv_extension
from fatops.nn import MSDeformAttn, MSDeformAttnFunction, ms_deform_attn_core_pytorch
from fatops.reference import with_torch

SHAPES, STARTS, PIXELS = [(3, 5), (4, 2)], [0, 15], 23
needs_compile = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")


def tables(device):
    return torch.tensor(SHAPES, device=device), torch.tensor(STARTS, device=device)


def operands(device, batch=3):
    sizes = [(batch, PIXELS, 2, 5), (batch, 4, 2, 2, 3, 2), (batch, 4, 2, 2, 3)]
    return [torch.rand(size, dtype=torch.float64, device=device, requires_grad=True) for size in sizes]


def expected_results(value, locations, weights):
    output = ms_deform_attn_core_pytorch(value, torch.tensor(SHAPES), locations, weights)
    grad_output = torch.randn_like(output)
    return output, grad_output, list(torch.autograd.grad(output, (value, locations, weights), grad_output))


class RepositoryFunction(torch.autograd.Function):
    """How a repository wraps the extension."""

    @staticmethod
    def forward(ctx, *arguments):
        ctx.save_for_backward(*arguments)
        return extension.ms_deform_attn_forward(*arguments, 2)

    @staticmethod
    def backward(ctx, grad_output):
        for_value, for_locations, for_weights = extension.ms_deform_attn_backward(*ctx.saved_tensors, grad_output, 2)
        return for_value, None, None, for_locations, for_weights


@pytest.mark.parametrize("as_lists", [False, True])
def test_entry_points_ignore_im2col_step_and_record_no_history(device, as_lists):
    value, locations, weights = operands(device)
    arguments = (value, *((SHAPES, STARTS) if as_lists else tables(device)), locations, weights)
    output, grad_output, gradients = expected_results(value, locations, weights)
    ours = extension.ms_deform_attn_forward(*arguments, 2)
    our_gradients = extension.ms_deform_attn_backward(*arguments, grad_output, 2)
    assert isinstance(our_gradients, list)
    torch.testing.assert_close([ours, *our_gradients], [output, *gradients])
    assert not any(tensor.requires_grad for tensor in (ours, *our_gradients))


def test_entry_points_take_trackformers_arguments_without_level_starts(device):
    value, locations, weights = operands(device)
    arguments = (value, tables(device)[0], locations, weights)
    output, grad_output, gradients = expected_results(value, locations, weights)
    torch.testing.assert_close(extension.ms_deform_attn_forward(*arguments, 64), output)
    torch.testing.assert_close(extension.ms_deform_attn_backward(*arguments, grad_output, 64), gradients)


@pytest.mark.parametrize("apply", [RepositoryFunction.apply, lambda *inputs: MSDeformAttnFunction.apply(*inputs, 2)])
def test_functions_take_the_strided_gradient_of_a_sum(device, apply):
    inputs = value, locations, weights = operands(device)
    ours = torch.autograd.grad(apply(value, *tables(device), locations, weights).sum(), inputs)
    expected = torch.autograd.grad(ms_deform_attn_core_pytorch(value, SHAPES, locations, weights).sum(), inputs)
    torch.testing.assert_close(ours, expected)


def test_empty_batch(device):
    value, locations, weights = operands(device, batch=0)
    output = RepositoryFunction.apply(value, *tables(device), locations, weights)
    output.sum().backward()
    assert (output.shape, value.grad.shape) == ((0, 4, 10), value.shape)


def test_mmcv_backward_adds_to_one_buffer_and_overwrites_two(device):
    value, locations, weights = operands(device)
    output, grad_output, gradients = expected_results(value, locations, weights)
    shapes, starts = tables(device)
    keywords = {
        "value": value,
        "value_spatial_shapes": shapes,
        "value_level_start_index": starts,
        "sampling_locations": locations,
        "attention_weights": weights,
        "im2col_step": 64,
    }
    buffers = dict(zip(["grad_value", "grad_sampling_loc", "grad_attn_weight"], map(torch.ones_like, gradients)))
    torch.testing.assert_close(mmcv_extension.ms_deform_attn_forward(**keywords), output)
    assert mmcv_extension.ms_deform_attn_backward(**keywords, grad_output=grad_output, **buffers) is None
    torch.testing.assert_close(list(buffers.values()), [gradients[0] + 1, *gradients[1:]])

    buffers["grad_attn_weight"] = torch.zeros(2, *weights.shape, device=device)
    with pytest.raises(
        ValueError, match=r"grad_attn_weight must be .* \[3, 4, 2, 2, 3\] .* got .* \[2, 3, 4, 2, 2, 3\]"
    ):
        mmcv_extension.ms_deform_attn_backward(**keywords, grad_output=grad_output, **buffers)


def test_backward_names_a_bad_argument():
    value, locations, weights = operands("cpu")
    with pytest.raises(TypeError, match="grad_output"):
        extension.ms_deform_attn_backward(value, SHAPES, STARTS, locations, weights, None, 64)
    with pytest.raises(ValueError, match="grad_output"):
        extension.ms_deform_attn_backward(value, SHAPES, STARTS, locations, weights, value, 64)
    with pytest.raises(TypeError, match="spatial_shapes must be"):
        extension.ms_deform_attn_backward(value, "big", STARTS, locations, weights, value, 64)


def trained_layer(device, dtype=torch.float32):
    layer = MSDeformAttn(16, n_levels=2, n_heads=2, n_points=3)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer.to(device, dtype)


def layer_inputs(device, dtype=torch.float32, reference_size=2):
    sizes = [(2, 4, 16), (2, 4, 2, reference_size), (2, PIXELS, 16)]
    floats = [torch.rand(size, device=device, dtype=dtype, requires_grad=True) for size in sizes]
    return (*floats, *tables(device), torch.rand(2, PIXELS, device=device) < 0.3)


def plain_layer(layer, query, references, pixels, shapes, starts, mask):
    value = (layer.value_proj(pixels) * ~mask[..., None]).view(2, PIXELS, 2, 8)
    offsets = layer.sampling_offsets(query).view(2, 4, 2, 2, 3, 2)
    logits = layer.attention_weights(query).view(2, 4, 2, 2, 3)
    locations, weights = with_torch.locations_and_weights(SHAPES, references, offsets, logits)
    return layer.output_proj(with_torch.ms_deform_attn(value, SHAPES, locations, weights))


def with_gradients(output, layer, inputs):
    return [output, *torch.autograd.grad(output.square().sum(), [*inputs[:3], *layer.parameters()])]


@pytest.mark.parametrize("reference_size", [2, 4])
def test_layer_matches_the_plain_form(device, reference_size):
    layer, inputs = trained_layer(device, torch.float64), layer_inputs(device, torch.float64, reference_size)
    ours, expected = layer(*inputs), plain_layer(layer, *inputs)
    torch.testing.assert_close(with_gradients(ours, layer, inputs), with_gradients(expected, layer, inputs))


def test_layer_starts_as_the_original_does():
    layer = trained_layer("cpu")
    layer._reset_parameters()
    names = ["sampling_offsets", "attention_weights", "value_proj", "output_proj"]
    assert list(layer.state_dict()) == [f"{name}.{kind}" for name in names for kind in ("weight", "bias")]
    nonzero = [name for name, tensor in layer.state_dict().items() if tensor.any()]
    assert nonzero == ["sampling_offsets.bias", "value_proj.weight", "output_proj.weight"]
    assert layer.value_proj.weight.abs().max() <= math.sqrt(6 / 32)

    steps = torch.tensor([[1.0, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    expected = torch.stack([steps * (point + 1) for point in range(4)], dim=1)[:, None].expand(8, 4, 4, 2)
    torch.testing.assert_close(MSDeformAttn().sampling_offsets.bias.view(8, 4, 4, 2), expected)


def test_layer_under_autocast(device):
    layer, inputs = trained_layer(device), layer_inputs(device)
    dtype = torch.float16 if device == "cuda" else torch.bfloat16
    with torch.autocast(device, dtype=dtype):
        output = layer(*inputs)
    assert output.dtype == dtype
    torch.testing.assert_close(output.float(), layer(*inputs), atol=0.03, rtol=0.03)
    assert all(tensor.isfinite().all() and tensor.any() for tensor in with_gradients(output.float(), layer, inputs))


@needs_compile
@pytest.mark.parametrize("as_lists", [False, True])
def test_layer_compiles_whole(device, as_lists):
    layer, inputs = trained_layer(device), layer_inputs(device)
    if as_lists:
        inputs = (*inputs[:3], SHAPES, STARTS, inputs[5])
    ours = torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)
    torch.testing.assert_close(with_gradients(ours, layer, inputs), with_gradients(layer(*inputs), layer, inputs))


@needs_compile
def test_a_repositorys_function_compiles_whole(device):
    inputs = value, locations, weights = operands(device)
    compiled = torch.compile(lambda *inputs: RepositoryFunction.apply(*inputs), fullgraph=True, backend="aot_eager")
    output, grad_output, gradients = expected_results(*inputs)
    ours = compiled(value, *tables(device), locations, weights)
    torch.testing.assert_close([ours, *torch.autograd.grad(ours, inputs, grad_output)], [output, *gradients])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_layer_is_captured_in_a_cuda_graph(device):
    layer, inputs = trained_layer(device), layer_inputs(device)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(*inputs)
        with torch.cuda.graph(graph):
            output = layer(*inputs)
        inputs[0].normal_()
        graph.replay()
        torch.testing.assert_close(output, layer(*inputs))


def test_layer_can_be_cloned():
    layer, inputs = trained_layer("cpu"), layer_inputs("cpu")
    assert torch.equal(copy.deepcopy(layer)(*inputs), layer(*inputs))


@pytest.mark.parametrize("extra_rows", [-1, 1])
def test_layer_gives_no_ordinary_answer_for_levels_that_do_not_add_up(device, extra_rows):
    layer, inputs = trained_layer(device), layer_inputs(device)
    inputs[3][0, 0] += extra_rows  # Either way each level still lies inside the values.
    if device == "cpu":
        with pytest.raises(ValueError, match="must cover input_flatten's 23 pixels"):
            layer(*inputs)
    else:
        output = layer(*inputs)
        assert output.isnan().all()
        assert torch.autograd.grad(output.sum(), inputs[0])[0].isnan().all()


def test_layer_rejects_bad_input():
    with pytest.raises(ValueError, match="d_model must be divisible by n_heads, got 30 and 8"):
        MSDeformAttn(30)
    with pytest.raises(ValueError, match="n_heads"):
        MSDeformAttn(n_heads=0)
    layer = trained_layer("cpu")
    with pytest.raises(ValueError, match=r"reference_points .* got \[2, 4, 2, 3\]"):
        layer(*layer_inputs("cpu", reference_size=3))
    for shapes in ([(3, 5), (2, 2)], torch.tensor([(3, 5), (2, 2)])):
        with pytest.raises(ValueError, match="23 pixels, got 19"):
            layer(*layer_inputs("cpu")[:3], shapes, STARTS)
