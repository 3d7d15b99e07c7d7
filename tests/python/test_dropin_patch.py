"""`fatops.dropin.patch`, on layers that stand for RT-DETR's and D-FINE's, and on transformers' own models."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch

from fatops import dropin
from fatops.dropin._level_views import join_levels
from fatops.reference import with_torch

SHAPES, POINTS = [(3, 5), (4, 2)], [3, 1]


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    dropin.unpatch()


def deformable_attention_core_func_v2(value, shapes, locations, weights, num_points_list, method="default"):
    if isinstance(value, tuple):
        value = torch.cat(value, dim=3).permute(0, 3, 1, 2)
    return with_torch.ms_deform_attn(value, shapes, locations, weights, num_points_list, method == "discrete")


def deformable_attention_core_func(value, shapes, locations, weights):
    return with_torch.ms_deform_attn(value, shapes, locations, weights)


class RaggedLayer(torch.nn.Module):
    def __init__(self, method="default"):
        super().__init__()
        self.ms_deformable_attn_core = functools.partial(deformable_attention_core_func_v2, method=method)

    def forward(self, value, locations, weights):
        return self.ms_deformable_attn_core(value, SHAPES, locations, weights, POINTS)


class FirstVersionLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ms_deformable_attn_core = deformable_attention_core_func

    def forward(self, value, locations, weights):
        return self.ms_deformable_attn_core(value, SHAPES, locations.unflatten(3, (2, 2)), weights.unflatten(3, (2, 2)))


def split_levels(memory):
    return memory.reshape(len(memory), 23, 2, -1).permute(0, 2, 3, 1).split([15, 8], dim=-1)


def operands(device="cpu"):
    sizes = [(2, 23, 2, 4), (2, 5, 2, 4, 2), (2, 5, 2, 4)]
    return [torch.rand(size, dtype=torch.float64, device=device, requires_grad=True) for size in sizes]


@pytest.mark.parametrize("kind", ["v1", "v2", "v2 discrete", "views"])
def test_patched_layer_gives_the_same_results(device, launches, kind):
    layer = FirstVersionLayer() if kind == "v1" else RaggedLayer("discrete" if "discrete" in kind else "default")
    inputs = value, locations, weights = operands(device)

    def results():
        output = layer(split_levels(value) if kind == "views" else value, locations, weights)
        return [output, *torch.autograd.grad(output.square().sum(), inputs[::2] if "discrete" in kind else inputs)]

    expected = results()
    assert "0.ms_deformable_attn_core" in dropin.patch(torch.nn.Sequential(layer))
    torch.testing.assert_close(results(), expected)
    assert launches == ["deform_attn", "deform_attn_backward"]
    dropin.unpatch()
    results()
    assert len(launches) == 2


def multi_scale_deformable_attention_v2(value, shapes, locations, weights, num_points_list):
    return with_torch.ms_deform_attn(value, shapes, locations, weights, num_points_list)


def sample(value, locations, weights):
    return multi_scale_deformable_attention_v2(value, SHAPES, locations, weights, POINTS)


def decorated(method):
    @functools.wraps(method)
    def wrapper(*arguments):
        return method(*arguments)

    return wrapper


class CallingLayer(torch.nn.Module):
    def forward(self, value, locations, weights):
        return multi_scale_deformable_attention_v2(value, SHAPES, locations, weights, POINTS)


class DerivedLayer(CallingLayer):
    def forward(self, *inputs):
        return super().forward(*inputs) * 2


class DecoratedLayer(torch.nn.Module):
    @decorated
    def forward(self, *inputs):
        return sample(*inputs)


class MultiScaleDeformableAttention(torch.nn.Module):
    def forward(self, value, value_spatial_shapes, value_spatial_shapes_list, starts, locations, weights, step):
        return with_torch.ms_deform_attn(value, value_spatial_shapes_list, locations, weights)


class CoreLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core = MultiScaleDeformableAttention()

    def forward(self, value, locations, weights):
        return self.core(value, None, SHAPES, None, locations.unflatten(3, (2, 2)), weights.unflatten(3, (2, 2)), 64)


each_layer = pytest.mark.parametrize("make", [RaggedLayer, CallingLayer, DerivedLayer, DecoratedLayer, CoreLayer])


@pytest.fixture
def ran_on_fatops(launches):
    def run(layer):
        before = len(launches)
        layer(*operands())
        return len(launches) > before

    return run


@each_layer
def test_patch_changes_only_the_model_that_it_is_given(ran_on_fatops, make):
    layers, inputs, before = [make(), make(), make()], operands(), dict(globals())
    assert dropin.patch(layers[0]) == dropin.patch(layers[0]) == dropin.patch(layers[1])
    assert [ran_on_fatops(layer) for layer in (*layers, make())] == [True, True, False, False]
    torch.testing.assert_close(layers[0](*inputs), layers[2](*inputs))
    assert repr(layers[0]) == repr(layers[2])
    assert all(globals()[name] is value for name, value in before.items())
    dropin.unpatch(layers[0])
    assert [ran_on_fatops(layer) for layer in layers] == [False, True, False]
    dropin.unpatch()
    assert not ran_on_fatops(layers[1])
    assert type(layers[1]) is make


class SwitchedLayer(torch.nn.Module):
    def forward(self, *inputs):
        global calls
        calls += 1
        return [sample(*inputs) * gain for gain in GAINS]


GAINS, calls = [1], 0


def test_a_patched_layer_shares_its_modules_variables(ran_on_fatops, monkeypatch):
    layer, inputs = SwitchedLayer(), operands()
    dropin.patch(layer)
    monkeypatch.setitem(globals(), "GAINS", [2])
    monkeypatch.setitem(globals(), "calls", 5)
    torch.testing.assert_close(layer(*inputs), [2 * sample(*inputs)])
    assert calls == 6
    assert ran_on_fatops(layer)


class LayerWithAMethod(torch.nn.Module):
    def sample(self, result):
        return -result

    def forward(self, *inputs):
        return self.sample(sample(*inputs))


def test_a_method_may_have_the_name_of_a_function(ran_on_fatops):
    layer, inputs = LayerWithAMethod(), operands()
    dropin.patch(layer)
    torch.testing.assert_close(layer(*inputs), -sample(*inputs))
    assert ran_on_fatops(layer)


@each_layer
def test_patched_model_can_be_copied_pickled_and_freed(ran_on_fatops, make):
    layer, inputs = make(), operands()
    dropin.patch(layer)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(*inputs), layer(*inputs))
        assert ran_on_fatops(twin)
        dropin.unpatch(twin)
        assert (ran_on_fatops(twin), ran_on_fatops(layer)) == (False, True)
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")
@each_layer
def test_patched_layer_compiles_whole(device, make):
    layer, (value, *rest), targets = make(), operands(device), []
    expected = layer(value, *rest)
    dropin.patch(layer)

    def backend(graph, inputs):
        targets.extend(str(node.target) for part in graph.modules() for node in part.graph.nodes)
        return graph

    torch._dynamo.reset()
    cut = split_levels if make is RaggedLayer else torch.clone
    compiled = torch.compile(lambda value: layer(cut(value), *rest), fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(value), expected)
    assert any("fatops" in target for target in targets)


def test_patch_rejects_bad_input():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        dropin.patch("a name")
    with pytest.raises(ValueError, match="got a Linear with none"):
        dropin.patch(torch.nn.Linear(1, 1))
    layer = RaggedLayer("nearest")
    dropin.patch(layer)
    with pytest.raises(ValueError, match="method must be 'default' or 'discrete', got 'nearest'"):
        layer(*operands())
    with pytest.raises(ValueError, match=r"value must be .* got \[\[3\]\]"):
        join_levels([torch.ones(3)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batch", [1, 2])
def test_views_of_one_tensor_are_joined_without_a_copy(mode, batch):
    with mode():
        memory = torch.rand(batch, 23, 8, requires_grad=True) * 2
        whole = join_levels(split_levels(memory))
        assert whole.data_ptr() == memory.data_ptr()
        assert torch.equal(whole.flatten(2), memory)


CUTS = {
    "copies": lambda memory: [level.clone() for level in split_levels(memory)],
    "swapped": lambda memory: split_levels(memory)[::-1],
    "part of the batch": lambda memory: split_levels(memory[1:]),
    "one level detached": lambda memory: [split_levels(memory)[0], split_levels(memory)[1].detach()],
    "axes swapped": lambda memory: [level.transpose(1, 2) for level in split_levels(memory)],
    "channels first": lambda memory: memory.view(2, 2, 4, 23).split([15, 8], dim=-1),
}


@pytest.mark.parametrize("cut", CUTS)
def test_other_levels_keep_their_values_and_gradients(cut):
    memory = torch.rand(2, 23, 8, requires_grad=True)
    levels = CUTS[cut](memory)
    ours, expected = join_levels(levels), torch.cat(list(levels), dim=3).permute(0, 3, 1, 2)
    assert torch.equal(ours, expected)
    grad = torch.randn(expected.shape)
    assert torch.equal(*(torch.autograd.grad(whole, memory, grad, retain_graph=True)[0] for whole in (ours, expected)))
    with torch.no_grad():
        assert torch.equal(join_levels(levels), expected)


def tiny_transformers_model(name):
    transformers = pytest.importorskip("transformers", minversion="5")
    stages = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
    last_three = {**stages, "out_indices": [2, 3, 4]}
    layers = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 6}
    if name == "deformable_detr":
        backbone = transformers.ResNetConfig(**last_three)
        config = transformers.DeformableDetrConfig(backbone_config=backbone, d_model=32, **layers)
        return transformers.DeformableDetrModel(config), "last_hidden_state"
    if name == "mask2former":
        backbone = transformers.ResNetConfig(**stages, out_indices=[1, 2, 3, 4])
        widths = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32}
        config = transformers.Mask2FormerConfig(backbone_config=backbone, **widths, **layers)
        return transformers.Mask2FormerModel(config), "pixel_decoder_last_hidden_state"
    options = {"backbone_config": transformers.RTDetrResNetConfig(**last_three), "encoder_in_channels": [8, 16, 16]}
    options.update(layers, d_model=32, encoder_hidden_dim=32, decoder_in_channels=[32] * 3)
    if name == "d_fine":
        config = transformers.DFineConfig(**options, decoder_n_points=[3, 6, 3])
        return transformers.DFineModel(config), "last_hidden_state"
    config = transformers.RTDetrV2Config(**options, decoder_method="discrete" if "discrete" in name else "default")
    return transformers.RTDetrV2Model(config), "last_hidden_state"


@pytest.mark.parametrize("name", ["deformable_detr", "mask2former", "rt_detr_v2", "rt_detr_v2 discrete", "d_fine"])
def test_transformers_models(device, launches, name):
    model, field = tiny_transformers_model(name)
    model.to(device, torch.float64).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Fresh offsets sample exactly on pixel borders, where the slope is a matter of rounding.
            parameter += 0.05 * torch.randn_like(parameter)
    image = torch.rand(2, 3, 64, 96, dtype=torch.float64, device=device)

    def results():
        model.zero_grad(set_to_none=True)
        output = model(pixel_values=image)[field]
        output.sin().sum().backward()
        # The discrete mode gives the offsets zeros, where indexing gives them nothing.
        return [output, *(torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())]

    expected = results()
    assert not launches
    dropin.patch(model)
    torch.testing.assert_close(results(), expected, rtol=1e-6, atol=1e-6)
    assert set(launches) == {"deform_attn", "deform_attn_backward"}


def ms_deform_attn_core_pytorch(value, shapes, locations, weights, value_spatial_shapes_hw=None, grid_sample=None):
    if weights.ndim == 4:
        value, weights = value.permute(0, 3, 1, 2), weights.unflatten(3, (2, 2))
    return with_torch.ms_deform_attn(value, SHAPES, locations.reshape(*weights.shape, 2), weights)


class NamesakeLayer(torch.nn.Module):
    def forward(self, value, locations, weights, form):
        shapes, split, maps = torch.tensor(SHAPES), locations.unflatten(3, (2, 2)), value.permute(0, 2, 3, 1)
        if form == "Deformable-DETR":
            return ms_deform_attn_core_pytorch(value, shapes, split, weights.unflatten(3, (2, 2)))
        if form == "RF-DETR":
            return ms_deform_attn_core_pytorch(maps.contiguous(), shapes, split, weights)
        return ms_deform_attn_core_pytorch(
            maps, shapes, locations, weights, value_spatial_shapes_hw=SHAPES, grid_sample=None
        )


@pytest.mark.parametrize("form", ["Deformable-DETR", "RF-DETR", "RF-DETR's export"])
def test_rf_detr_is_told_from_its_namesake(device, form, launches):
    layer, inputs = NamesakeLayer(), operands(device)

    def results():
        output = layer(*inputs, form)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    expected = results()
    assert dropin.patch(layer) == ["forward"]
    torch.testing.assert_close(results(), expected)
    assert launches == ["deform_attn", "deform_attn_backward"]
