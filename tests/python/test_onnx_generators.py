"""A patched StyleGAN has no convolution with a group for each image, so it exports with a dynamic batch."""

import pytest
import torch
from generators import Second, Third
from onnx_models import exported, run

from fatops import dropin

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.filterwarnings("ignore:Constant folding")
@pytest.mark.parametrize("version", [Second, Third], ids=["stylegan2", "stylegan3"])
@torch.no_grad()
def test_a_patched_generator_runs_on_another_batch(version, tmp_path):
    network = version.SynthesisNetwork().eval().requires_grad_(False)
    ws = torch.randn(3, network.num_ws, network.w_dim)
    expected = network(ws, noise_mode="const")
    assert dropin.patch(torch.nn.ModuleDict({"synthesis": network}))
    model = exported(tmp_path / "model.onnx", lambda ws: network(ws, noise_mode="const"), [torch.randn_like(ws[:2])])
    (image,) = run(model, [ws])
    assert (image - expected).norm() < 1e-5 * expected.norm()
