"""`fatops.dropin.patch` on StyleGAN's synthesis networks."""

import copy
import pickle

import pytest
import torch
from generators import Second, Third
from torch import nn

from fatops import dropin

pytestmark = pytest.mark.usefixtures("without_tf32")
each_network = pytest.mark.parametrize("version", [Second, Third], ids=["stylegan2", "stylegan3"])


def pair_of(version, device="cpu"):
    """A network, a patched copy, and latents."""
    original = version.SynthesisNetwork().to(device)
    patched = copy.deepcopy(original)
    assert dropin.patch(nn.ModuleDict({"synthesis": patched})) == ["synthesis.forward"]
    return original, patched, torch.randn(3, original.num_ws, original.w_dim, device=device)


def seeded(network, *arguments, **options):
    torch.manual_seed(5)
    return network(*arguments, **options)


def distance(got, expected):
    return float((got - expected).detach().norm() / expected.detach().norm())


@each_network
@pytest.mark.parametrize("noise_mode", ["random", "const", "none"])
@torch.no_grad()
def test_images_match(device, version, noise_mode, launches):
    original, patched, ws = pair_of(version, device)
    expected = seeded(original, ws, noise_mode=noise_mode, force_fp32=True)
    launches.clear()
    image = seeded(patched, ws, noise_mode=noise_mode, force_fp32=True)
    assert image.is_contiguous()
    assert distance(image, expected) < 1e-5
    # After the input's, there is one pass for each convolution, and in StyleGAN3 one for the colours.
    passes = launches.count("modulated_activation") + launches.count("filtered_lrelu_scaled")
    assert passes == launches.count("modulate_weight") + (1 if version is Second else 2)
    assert distance(seeded(patched, ws, noise_mode=noise_mode), expected) < 5e-3


@each_network
def test_gradients_match_with_and_without_path_length_regularisation(device, version):
    original, patched, ws = pair_of(version, device)

    def gradients(network, regularises):
        latents = ws.clone().requires_grad_()
        image = seeded(network, latents, force_fp32=True)
        loss = (image * torch.randn(image.shape).to(image)).sum()
        if regularises:
            (slopes,) = torch.autograd.grad(loss, latents, create_graph=True)
            loss = (slopes.square().sum(2).mean(1).sqrt() - 1).square().mean()
        leaves = [latents, *network.parameters()]
        found = torch.autograd.grad(loss, leaves, allow_unused=True)
        return [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, found)]

    for regularises in (False, True):
        for got, expected in zip(gradients(patched, regularises), gradients(original, regularises)):
            # A sample that rounds across a kink changes a gradient by far more than rounding.
            assert (got - expected).norm() <= 2e-2 * expected.norm()


def test_the_noise_can_be_optimised():
    original, patched, ws = pair_of(Second)
    grads = []
    for network in (original, patched):
        noise = network.requires_grad_(False).b16.conv0.noise_const.requires_grad_()
        grads += torch.autograd.grad(network(ws, noise_mode="const").square().sum(), noise)
    assert distance(grads[1], grads[0]) < 1e-3


@each_network
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@torch.no_grad()
def test_a_graph_follows_new_latents_and_weights(device, version):
    _, patched, ws = pair_of(version, device)
    patched(ws)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        image = patched(ws, noise_mode="const")
    for tensor in (ws, *patched.parameters()):
        tensor.add_(0.1)
    graph.replay()
    assert distance(image, patched(ws, noise_mode="const")) < 1e-3


@each_network
def test_only_the_given_network_changes(version):
    original = version.SynthesisNetwork()
    patched, keys, state = copy.deepcopy(original), list(original.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        dropin.patch(patched)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(original) is version.SynthesisNetwork is not type(patched)
    assert list(patched.state_dict()) == keys
    assert type(copy.deepcopy(patched)) is type(patched)
    assert b"fatops" not in pickle.dumps(patched)
    assert list(pickle.loads(pickle.dumps(patched)).state_dict()) == keys
    dropin.unpatch(patched)
    assert type(patched) is version.SynthesisNetwork


@torch.no_grad()
def test_hooks_and_replaced_layers_still_run():
    original, patched, ws = pair_of(Second)
    for network in (original, patched):
        network.b8.conv1.register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(seeded(patched, ws), seeded(original, ws))
    original, patched, ws = pair_of(Third)
    original.L1.affine = patched.L1.affine = nn.Linear(8, 19)
    assert torch.equal(patched(ws), original(ws))


@pytest.mark.parametrize(
    ("version", "place", "name", "value"),
    [
        (Second, "b8.conv1", "noise_const", torch.arange(64.0).view(1, 1, 8, 8).sin()),
        (Second, "b8.conv0", "noise_const", torch.arange(8.0)),
        (Second, "b8.conv1", "noise_const", torch.arange(16.0).view(16, 1, 1)),
        (Second, "b8.conv1", "noise_strength", nn.Parameter(torch.arange(16.0).view(16, 1, 1))),
        (Second, "b8.conv1.affine", "activation", "relu"),
        (Second, "b8.torgb.affine", "bias", None),
        (Second, "b8", "architecture", "orig"),
        (Third, "L1.affine", "activation", "relu"),
        (Third, "L1", "is_torgb", True),
        (Third, "L3", "is_torgb", False),
        (Third, "L3", "padding", [1, 0, 0, 0]),
    ],
)
def test_a_setting_that_has_been_edited_counts(device, version, place, name, value):
    original, patched, ws = pair_of(version, device)
    images = []
    for network in (original, patched):
        setattr(network.get_submodule(place), name, copy.deepcopy(value))
        images.append(network.to(device)(ws, noise_mode="const", force_fp32=True))
    assert distance(*images) < 1e-5


@torch.no_grad()
def test_unusual_calls_go_to_the_original():
    original, patched, ws = pair_of(Third)
    assert torch.equal(patched(ws, update_emas=True), original(ws, update_emas=True))
    assert torch.equal(patched.L2.magnitude_ema, original.L2.magnitude_ema)
    if hasattr(torch.library, "register_fake"):  # An old PyTorch has no 16-bit convolution on the CPU.
        _, second, latents = pair_of(Second)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(seeded(second, latents), seeded(Second.SynthesisNetwork.forward, second, latents))
    with pytest.raises(AssertionError, match="wrong latents"):
        patched(ws[:, 1:])
    with pytest.raises(TypeError, match="truncation"):
        patched(ws, truncation=0.5)


@each_network
@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")
@torch.no_grad()
def test_it_compiles(version):
    _, patched, ws = pair_of(version)
    compiled = torch.compile(patched, backend="eager")
    assert distance(compiled(ws, noise_mode="const"), patched(ws, noise_mode="const")) < 1e-5


USUAL = Second.ToRGBLayer.forward


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x, w: USUAL(self, x, w) * 1.01, "it computes another image"),
        (lambda self, x, w: USUAL(self, x.detach(), w), "it computes another gradient"),
        (lambda self, x, w: USUAL(self, x, w) * (-1 if self.inverts else 1), "its ToRGBLayer uses inverts"),
        (lambda self, x, w: USUAL(self, x, w) + getattr(self, "offset", 0), "its ToRGBLayer uses getattr"),
        (lambda self, x, w: USUAL(self, x, w) * (0 if self.training else 1), "its ToRGBLayer uses training"),
        (lambda self, x, w, mask: USUAL(self, x, w) * mask, "a miniature of it could not be run .*mask"),
    ],
)
def test_forks_are_left_alone(monkeypatch, forward, reason):
    monkeypatch.setattr(Second.ToRGBLayer, "forward", forward)
    monkeypatch.setattr(Second.ToRGBLayer, "inverts", False, raising=False)
    network = Second.SynthesisNetwork()
    with pytest.raises(ValueError, match=f"model is left alone, because {reason}"):
        dropin.patch(network)
    assert type(network) is Second.SynthesisNetwork


def test_a_network_with_another_layer_is_left_alone():
    network = Third.SynthesisNetwork()
    network.L1.attention = nn.Identity()
    with pytest.raises(ValueError, match="it has a layer of the class Identity, which fatops does not know"):
        dropin.patch(network)
