"""StyleGAN's drop-ins, imported by their foreign names from repositories whose own operators fail to build."""

import functools
import importlib
import inspect
import math
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import fatops
from fatops import dropin
from fatops._ops import image_groups

NO_COMPILER = "raise OSError('CUDA_HOME environment variable is not set')"
LEAVES = ["bias_act", "upfirdn2d", "filtered_lrelu", "conv2d_gradfix", "grid_sample_gradfix"]

NETWORK_SOURCE = """
import torch
from torch_utils.ops import bias_act, filtered_lrelu, upfirdn2d

def run(x, b):
    f = upfirdn2d.setup_filter([1, 3, 3, 1])
    x = bias_act.bias_act(upfirdn2d.upsample2d(x=x, f=f), b, act="lrelu")
    return filtered_lrelu.filtered_lrelu(x=x, fu=f, fd=f, b=b, up=2, down=2, padding=3)
"""
PERSISTENCE = """
def reconstruct(source):
    namespace = {}
    exec(source, namespace)
    return namespace["run"]
"""
MMCV_UPFIRDN2D = """
def upfirdn2d(*arguments): raise RuntimeError('no kernel image is available')
def filter2d(input, filter): return upfirdn2d(input, filter, padding=1)
"""
MMCV_LAYER = """
def fused_bias_leakyrelu(*arguments): raise RuntimeError('no kernel image is available')
class FusedBiasLeakyReLU: pass
"""


@pytest.fixture
def repository(install):
    """Writes a repository's files, with an `__init__.py` in every folder, and turns the drop-ins on."""

    def write(files):
        folders = {folder for name in files for folder in list(Path(name).parents)[:-1]}
        install({**{f"{folder}/__init__.py": "" for folder in folders}, **files})
        dropin.enable()

    return write


@pytest.fixture
def ops(repository):
    repository({f"torch_utils/ops/{leaf}.py": NO_COMPILER for leaf in LEAVES})
    for leaf in LEAVES:
        importlib.import_module(f"torch_utils.ops.{leaf}")
    return sys.modules["torch_utils.ops"]


def rosinality_files(folder):
    return {f"{folder}/{stem}.py": NO_COMPILER for stem in ("__init__", "fused_act", "upfirdn2d")}


@pytest.fixture
def op(repository):
    repository(rosinality_files("op"))
    return importlib.import_module("op")


def mmcv_modules(repository, *stems):
    texts = {"upfirdn2d": MMCV_UPFIRDN2D, "fused_bias_leakyrelu": MMCV_LAYER}
    repository({f"mmcv/ops/{stem}.py": texts.get(stem, f"def {stem}(): pass") for stem in stems})
    return [importlib.import_module(f"mmcv.ops.{stem}") for stem in stems]


def random(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def ran_on_fatops(result):
    return "fatops" in type(result.grad_fn).__name__


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


@pytest.mark.parametrize("prefix", ["", "third_party.stylegan3."])
def test_serves_the_leaves_and_leaves_the_rest_to_the_repository(repository, prefix):
    folder = prefix.replace(".", "/") + "torch_utils/ops"
    repository(
        {
            f"{folder}/conv2d_resample.py": "from .upfirdn2d import _get_filter_size, _parse_padding",
            **{f"{folder}/{leaf}.py": NO_COMPILER for leaf in LEAVES},
        }
    )
    for leaf in LEAVES:
        assert importlib.import_module(f"{prefix}torch_utils.ops.{leaf}").__fatops__
    theirs = importlib.import_module(f"{prefix}torch_utils.ops.conv2d_resample")
    assert not hasattr(theirs, "__fatops__")
    assert theirs._parse_padding([1, 2]) == (1, 1, 2, 2)
    assert (theirs._get_filter_size(None), theirs._get_filter_size(torch.ones(2, 3))) == ((1, 1), (3, 2))


def test_a_pickle_that_embeds_its_source_runs_in_a_fresh_process(repository, tmp_path):
    repository({"torch_utils/persistence.py": PERSISTENCE, "torch_utils/ops/bias_act.py": NO_COMPILER})

    class Network:
        def __reduce__(self):
            return importlib.import_module("torch_utils.persistence").reconstruct, (NETWORK_SOURCE,)

    x, b, f = torch.randn(1, 2, 4, 4), torch.randn(2), fatops.setup_filter([1, 3, 3, 1], "cpu")
    expected = fatops.filtered_lrelu(fatops.bias_act(fatops.upsample2d(x, f), b, act="lrelu"), f, f, b, 2, 2, 3)
    (tmp_path / "network.pkl").write_bytes(pickle.dumps((Network(), x, b)))
    script = "import pickle; run, x, b = pickle.load(open('network.pkl', 'rb')); run(x, b).numpy().tofile('y.bin')"
    (tmp_path / "generate.py").write_text(script)
    subprocess.run([sys.executable, "generate.py"], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.from_numpy(np.fromfile(tmp_path / "y.bin", np.float32)), expected.flatten())


def test_parameter_names(ops):
    tail = "padding flip_filter gain impl"
    assert parameters(ops.bias_act.bias_act) == "x b dim act alpha gain clamp impl"
    assert parameters(ops.upfirdn2d.upfirdn2d) == f"x f up down {tail}"
    assert parameters(ops.upfirdn2d.filter2d) == f"x f {tail}"
    assert parameters(ops.upfirdn2d.upsample2d) == f"x f up {tail}"
    assert parameters(ops.upfirdn2d.downsample2d) == f"x f down {tail}"
    assert parameters(ops.upfirdn2d.setup_filter) == "f device normalize flip_filter gain separable"
    assert (
        parameters(ops.filtered_lrelu.filtered_lrelu) == "x fu fd b up down padding gain slope clamp flip_filter impl"
    )
    assert ops.upfirdn2d._parse_scaling(scaling=[2, 3]) == (2, 3)
    assert all(getattr(ops, leaf)._init() is True for leaf in LEAVES[:3])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bias_act.bias_act", {"b": (6,), "dim": 2, "act": "lrelu", "alpha": 0.1, "gain": 2, "clamp": 1.5}),
        ("upfirdn2d.upfirdn2d", {"f": (2, 3), "up": [2, 3], "down": 2, "padding": [1, 2], "flip_filter": True}),
        ("upfirdn2d.filter2d", {"f": (4,), "padding": 1, "flip_filter": True, "gain": 3}),
        ("upfirdn2d.upsample2d", {"f": (4, 5), "up": [2, 3], "padding": -1, "flip_filter": True, "gain": 3}),
        ("upfirdn2d.downsample2d", {"f": (5, 4), "down": 3, "padding": [0, 2], "flip_filter": True, "gain": 3}),
        (
            "filtered_lrelu.filtered_lrelu",
            {"fu": (4,), "fd": (3, 3), "b": (3,), "up": 2, "down": 3, "padding": np.array([3, 2, 1, 4]), "gain": 2.5},
        ),
        ("filtered_lrelu.filtered_lrelu", {"fu": (2, 3), "slope": 0.4, "clamp": 0.7, "flip_filter": True}),
    ],
)
def test_kernels_by_default_and_plain_pytorch_for_ref(ops, device, name, options):
    leaf, function_name = name.split(".")
    module, x = getattr(ops, leaf), random(2, 3, 6, 7, device=device)
    options = {
        key: random(*value, device=device).detach() if isinstance(value, tuple) else value
        for key, value in options.items()
    }
    fast, plain = (getattr(module, function_name)(x=x, **options, **impl) for impl in ({}, {"impl": "ref"}))
    assert (ran_on_fatops(fast), ran_on_fatops(plain)) == (True, False)
    assert torch.equal(fast, getattr(fatops, function_name)(x, **options))
    torch.testing.assert_close(fast, plain)
    if leaf == function_name:
        assert torch.equal(getattr(module, f"_{leaf}_ref")(x, **options), plain)


@pytest.mark.parametrize("impl", ["cuda", "ref"])
def test_a_wider_bias_or_filter_does_not_widen_the_result(ops, impl):
    x, b, f = torch.randn(1, 2, 5, 5), torch.randn(2).double(), torch.randn(2).double()
    assert ops.bias_act.bias_act(x, b, impl=impl).dtype == torch.float32
    assert ops.upfirdn2d.filter2d(x, f, impl=impl).dtype == torch.float32
    assert ops.filtered_lrelu.filtered_lrelu(x, f, f, b, impl=impl).dtype == torch.float32


@pytest.mark.parametrize("impl", ["cuda", "ref"])
@pytest.mark.parametrize(
    ("leaf", "options", "message"),
    [
        ("bias_act", {"act": "gelu"}, "act must be one of linear, .* got 'gelu'"),
        ("bias_act", {"b": torch.ones(1)}, r"b must have shape \[3\], .* got \[1\]"),
        ("bias_act", {"clamp": -1}, "clamp must be at least 0, got -1"),
        ("bias_act", {"impl": "fast"}, "impl must be 'cuda' or 'ref', got 'fast'"),
        ("upfirdn2d", {"f": None, "up": 0}, "up must be between 1 and 65536, got 0"),
        ("upfirdn2d", {"f": None, "padding": [0, 0, 0, 2**28 + 1]}, "padding must be between"),
        ("upfirdn2d", {"f": torch.ones(1, 1, 1)}, r"f must have shape \[taps\] or"),
        ("upfirdn2d", {"f": None, "impl": "fast"}, "impl must be 'cuda' or 'ref', got 'fast'"),
        ("filtered_lrelu", {"b": torch.ones(1)}, r"b must have shape \[3\]"),
        ("filtered_lrelu", {"clamp": -1}, "clamp must be at least 0, got -1"),
        ("filtered_lrelu", {"impl": "fast"}, "impl must be 'cuda' or 'ref', got 'fast'"),
    ],
)
def test_bad_arguments(ops, impl, leaf, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(getattr(ops, leaf), leaf)(torch.zeros(1, 3, 4, 4), **{"impl": impl, **options})


def test_activation_table(ops):
    table, x = ops.bias_act.activation_funcs, random(9)
    assert [entry.cuda_idx for entry in table.values()] == list(range(1, 10))
    assert list(table) == ["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]
    assert [entry.ref for entry in table.values()] == ["", *"yyyyyyy", "x"]
    assert [entry.has_2nd_grad for entry in table.values()] == [False] * 3 + [True] * 6
    assert (table["lrelu"].def_alpha, table["lrelu"]["def_gain"], table["tanh"].def_gain) == (0.2, math.sqrt(2), 1)
    for name, entry in table.items():
        torch.testing.assert_close(entry.func(x, alpha=0.3), fatops.bias_act(x, act=name, alpha=0.3, gain=1))


def test_setup_filter_gives_a_tensor(ops, device):
    assert torch.equal(ops.upfirdn2d.setup_filter([1, 3]), torch.tensor([[1, 3], [3, 9]]) / 16)
    assert ops.upfirdn2d.setup_filter(None, device=torch.device(device)).device.type == device


def test_conv2d_gradfix_passes_through_and_restores_its_flag(ops):
    fix, x, weight = ops.conv2d_gradfix, random(1, 2, 4, 4), random(2, 2, 3, 3)
    fix.enabled = True
    with fix.no_weight_gradients(False):
        assert not fix.weight_gradients_disabled
    with fix.no_weight_gradients(), fix.no_weight_gradients(False):
        assert fix.weight_gradients_disabled
        assert torch.equal(fix.conv2d(input=x, weight=weight, padding=1), functional.conv2d(x, weight, padding=1))
        assert torch.equal(fix.conv_transpose2d(x, weight, stride=2), functional.conv_transpose2d(x, weight, stride=2))
    with pytest.raises(KeyError), fix.no_weight_gradients():
        raise KeyError
    assert not fix.weight_gradients_disabled


def test_grid_sample_has_the_second_derivative_that_r1_needs(ops, device):
    sample, image, grid = ops.grid_sample_gradfix.grid_sample, random(1, 2, 3, 4, device=device), random(1, 2, 3, 2)
    grid = (grid.detach().to(device) * 0.7).requires_grad_()
    assert torch.equal(sample(input=image, grid=grid), functional.grid_sample(image, grid, align_corners=False))
    check = functools.partial(torch.autograd.gradcheck, nondet_tol=1e-12)
    assert check(sample, (image, grid))

    def image_gradient(image, grid):
        return torch.autograd.grad(sample(image, grid).pow(3).sum(), image, create_graph=True)[0]

    assert check(image_gradient, (image, grid))
    (of_grid,) = torch.autograd.grad(sample(image, grid).sum(), grid, create_graph=True)
    with pytest.raises(RuntimeError, match="cannot differentiate its gradient for grid"):
        of_grid.sum().backward()


@pytest.mark.parametrize("name", ["op", "models.stylegan2.op"])
def test_rosinalitys_package_and_its_submodules(repository, name):
    folder = name.replace(".", "/")
    repository({**rosinality_files(folder), f"{folder}/extra.py": "from .fused_act import fused_leaky_relu"})
    package = importlib.import_module(name)
    assert package.upfirdn2d is importlib.import_module(f"{name}.upfirdn2d").upfirdn2d
    assert package.conv2d_gradfix is importlib.import_module(f"{name}.conv2d_gradfix")
    assert package.fused_leaky_relu is importlib.import_module(f"{name}.extra").fused_leaky_relu
    layer = pickle.loads(pickle.dumps(package.FusedLeakyReLU(3)))
    assert type(layer).__module__ == f"{name}.fused_act"


@pytest.mark.parametrize(
    "files", [{"op/upfirdn2d.py": ""}, {"op.py": "", "fused_act.py": "", "upfirdn2d.py": ""}], ids=["folder", "module"]
)
def test_another_projects_op_is_left_alone(repository, files):
    repository(files)
    assert not hasattr(importlib.import_module("op"), "__fatops__")


def test_rosinalitys_activation_honours_the_slope(op, device):
    x, bias = torch.tensor([[-3.0, 1]], device=device), torch.tensor([1.0, 2], device=device)
    assert op.fused_leaky_relu(input=x, bias=bias, negative_slope=0.25, scale=2).tolist() == [[-1, 6]]
    layer = op.FusedLeakyReLU(channel=2, negative_slope=0.5, scale=2).to(device)
    assert {name: value.tolist() for name, value in layer.state_dict().items()} == {"bias": [0, 0]}
    layer(x).sum().backward()
    assert layer.bias.grad.tolist() == [1, 2]
    bare = op.FusedLeakyReLU(2, bias=False)
    assert not bare.state_dict()
    torch.testing.assert_close(bare(x), functional.leaky_relu(x, 0.2) * math.sqrt(2))
    with pytest.raises(TypeError, match=r"bias must be True or False, got 0\.1"):
        op.FusedLeakyReLU(2, 0.1)


def test_rosinalitys_pair_is_before_and_after(op, device):
    one = torch.ones(1, 1, 1, 1, device=device)
    assert op.upfirdn2d(input=one, kernel=one[0, 0], pad=(1, 0))[0, 0].tolist() == [[0, 0], [0, 1]]
    row, kernel = torch.tensor([[[[1.0, 2, 3]]]], device=device), torch.tensor([[1.0, 10]], device=device)
    assert op.upfirdn2d(row, kernel, (2, 1), 1, (1, 0, 0, 0)).flatten().tolist() == [1, 10, 2, 20, 3, 30]
    with pytest.raises(ValueError, match=r"pad must be \(before, after\) or .* got 1"):
        op.upfirdn2d(row, kernel, pad=1)


def test_basicsr(repository):
    repository({f"basicsr/ops/{stem}/__init__.py": NO_COMPILER for stem in ("fused_act", "upfirdn2d")})
    from basicsr.ops.fused_act import FusedLeakyReLU, fused_leaky_relu
    from basicsr.ops.upfirdn2d import upfirdn2d

    x = torch.tensor([[-4.0, 1]])
    assert FusedLeakyReLU(2, 0.25, 3)(x).tolist() == fused_leaky_relu(x, torch.zeros(2), 0.25, 3).tolist() == [[-3, 3]]
    assert upfirdn2d(x[None, None], torch.ones(1, 1), pad=(0, 1))[0, 0].tolist() == [[-4, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("custom", [True, False])
def test_mmcv_2(repository, device, custom):
    modules = mmcv_modules(repository, "bias_act", "upfirdn2d", "filtered_lrelu", "fused_bias_leakyrelu")
    x = random(1, 2, 5, 6, device=device)
    b, f, g = (random(*shape, device=device).detach() for shape in [(2,), (3, 2), (4,)])
    keywords = {"input": x, "gain": 3, "use_custom_op": custom}
    results = [
        modules[0].bias_act(bias=b, act="lrelu", alpha=0.3, clamp=2, **keywords),
        modules[1].upfirdn2d(filter=f, up=3, down=2, padding=[1, 2], flip_filter=True, **keywords),
        modules[2].filtered_lrelu(filter_up=f, filter_down=g, bias=b, up=3, down=2, slope=0.3, clamp=2, **keywords),
    ]
    assert [ran_on_fatops(result) for result in results] == [custom] * 3
    expected = [
        fatops.bias_act(x, b, 1, "lrelu", 0.3, 3, 2),
        fatops.upfirdn2d(x, f, 3, 2, [1, 1, 2, 2], True, 3),
        fatops.filtered_lrelu(x, f, g, b, 3, 2, 0, 3, 0.3, 2),
    ]
    torch.testing.assert_close(results, expected)
    assert ran_on_fatops(modules[1].filter2d(x, f))
    assert torch.equal(modules[3].fused_bias_leakyrelu(x, b, 0.3, 3), fatops.bias_act(x, b, 1, "lrelu", 0.3, 3))
    assert modules[3].FusedBiasLeakyReLU.__module__ == "mmcv.ops.fused_bias_leakyrelu"


def test_mmcv_1_keeps_its_own_meaning_of_a_pair(repository):
    (module,) = mmcv_modules(repository, "upfirdn2d")
    one = torch.ones(1, 1, 1, 1)
    assert module.upfirdn2d(one, kernel=one[0, 0], pad=(1, 0))[0, 0].tolist() == [[0, 0], [0, 1]]
    with pytest.raises(ModuleNotFoundError, match="bias_act"):
        importlib.import_module("mmcv.ops.bias_act")


GROUPED = {
    "3 x 3": ("conv2d", (3 * 5, 19, 3, 3), {"padding": 2}),
    "1 x 1": ("conv2d", (3 * 8, 19, 1, 1), {}),
    "strided": ("conv2d", (3 * 16, 19, 1, 1), {"stride": 2, "padding": [0, 1]}),
    "transposed": ("conv_transpose2d", (3 * 19, 5, 3, 3), {"stride": 2}),
}


@pytest.mark.parametrize("case", GROUPED)
def test_conv2d_gradfix_convolves_groups_image_by_image(ops, device, monkeypatch, launches, case):
    monkeypatch.setattr(image_groups, "is_worthwhile", lambda *arguments, **options: True)
    name, shape, options = GROUPED[case]
    leaves = [random(1, 3 * 19, 6, 7, device=device), random(*shape, device=device)]

    def derivatives(module):
        y = getattr(module, name)(*leaves, groups=3, **options).add_(1)
        assert y.is_contiguous()
        first = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return y, first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    torch.testing.assert_close(derivatives(ops.conv2d_gradfix), derivatives(functional))
    assert "change_layout" in launches
    launches.clear()
    with torch.no_grad():
        torch.testing.assert_close(
            *(getattr(own, name)(*leaves, groups=3, **options) for own in (ops.conv2d_gradfix, functional))
        )
    assert ("change_layout" in launches) == (case != "1 x 1")
    if hasattr(torch.library, "register_fake"):
        ours, theirs = (
            torch.autograd.functional.jacobian(
                lambda x, m=module: getattr(m, name)(x, leaves[1], groups=3, **options)[0, :2, 1, 1],
                leaves[0],
                vectorize=True,
            )
            for module in (ops.conv2d_gradfix, functional)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_conv2d_gradfix_does_so_for_large_16_bit_images(ops, device, launches):
    x, weight = (
        torch.randn(1, 4 * 67, 534, 534, device=device).half(),
        torch.randn(4 * 35, 67, 3, 3, device=device).half(),
    )
    ours, expected = (
        module.conv2d(x, weight, padding=2, groups=4).float() for module in (ops.conv2d_gradfix, functional)
    )
    assert (ours - expected).norm() < 1e-3 * expected.norm()
    ops.conv2d_gradfix.conv2d(x[..., :9, :9].contiguous(), weight, groups=4)
    assert launches == ["change_layout"]
