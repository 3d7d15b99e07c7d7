"""Every operator under each of torch.func's transforms and in forward mode, against the kernels' own gradients."""

import functools

import pytest
import torch
from samples import FORMS, NAMES, sample_call
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import fatops
from fatops.dropin.stand_ins import stylegan_grid_sample
from fatops.reference import with_torch

func = pytest.importorskip("torch.func", reason="needs PyTorch 2.0")
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore::DeprecationWarning")
needs_registration = pytest.mark.skipif(not hasattr(torch.library, "register_fake"), reason="needs PyTorch 2.4")


class Case:
    """Three numbers to three, through an operator in fp64. `truth` is that Jacobian, from its backward kernels."""

    def __init__(self, name, device):
        def convert(tensor):
            return tensor.to(device, torch.float64 if tensor.is_floating_point() else None)

        self.operator, self.operands = sample_call(name, convert)
        self.directions = [torch.randn(3, *operand.shape).to(operand) for operand in self.operands]
        self.projection = torch.randn(3, self.operator(*self.operands).numel()).to(self.operands[0])
        self.point = self.projection.new_zeros(3)
        self.truth = jacobian(self, self.point)
        assert self.truth.abs().min() > 0

    def __call__(self, point):
        moved = [start + torch.tensordot(point, ways, 1) for start, ways in zip(self.operands, self.directions)]
        return self.projection @ self.operator(*moved).flatten()


@pytest.fixture(params=NAMES + FORMS)
def case(request, device):
    return Case(request.param, device)


def test_jvp(case):
    value, tangent = func.jvp(case, (case.point,), (torch.ones_like(case.point),))
    assert_close((value, tangent), (case(case.point), case.truth.sum(1)))


def test_dual_tensors(case):
    with forward_ad.dual_level():
        result = case(forward_ad.make_dual(case.point, torch.ones_like(case.point)))
        assert_close(forward_ad.unpack_dual(result).tangent, case.truth.sum(1))


def test_grad(case):
    assert_close(func.grad(lambda point: case(point).sum())(case.point), case.truth.sum(0))


@pytest.mark.parametrize("transform", ["jacfwd", "jacrev"])
def test_jacobians(case, transform):
    assert_close(getattr(func, transform)(case)(case.point), case.truth)


@needs_registration
def test_vectorized_jacobian(case):
    assert_close(jacobian(case, case.point, vectorize=True), case.truth)


@needs_registration
def test_vmap_over_an_ordinary_backward_pass(case):
    point = case.point.requires_grad_()
    result = case(point)
    rows = func.vmap(lambda row: torch.autograd.grad(result, point, row, retain_graph=True)[0])
    assert_close(rows(torch.eye(3).to(point)), case.truth)


def test_vmap_over_each_operand(case):
    for position, operand in enumerate(case.operands):

        def call(changed, position=position):
            return case.operator(*case.operands[:position], changed, *case.operands[position + 1 :])

        batch = torch.stack([operand, operand * 0.75])
        assert_close(func.vmap(call)(batch), torch.stack([call(item) for item in batch]))


@needs_registration
@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_recorded_graph_can_be_transformed(case, with_gradient):
    """It calls `torch.ops.fatops` itself."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph = make_fx(lambda point: case(point))(case.point.clone().requires_grad_(with_gradient))
    assert "fatops" in graph.code
    assert_close(func.vmap(graph)(case.point[None])[0], case(case.point))
    assert_close(func.jacfwd(graph)(case.point), case.truth)
    assert_close(func.jacrev(graph)(case.point), case.truth)
    if with_gradient:  # Only then does it hold the tables that the sparse kernels' gradients read.
        assert_close(jacobian(graph, case.point), case.truth)


@needs_registration
def test_a_transform_compiles():
    function, (x, b) = sample_call("bias_act", lambda tensor: tensor)
    per_sample = func.vmap(func.grad(lambda row: function(row[None], b).sum()))
    assert_close(torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x), per_sample(x))


@needs_registration
@pytest.mark.parametrize("name", ["smooth_bias_act", "upfirdn2d", "filtered_lrelu"])
def test_second_derivatives_agree_by_every_route(device, name):
    case = Case(name, device)

    def loss(point):
        return case(point).square().sum()

    truth = torch.autograd.functional.hessian(loss, case.point)
    assert_close(func.hessian(loss)(case.point), truth)
    assert_close(torch.autograd.functional.hessian(loss, case.point, vectorize=True), truth)
    point = case.point.requires_grad_()
    slopes = jacobian(loss, point, create_graph=True, vectorize=True)
    assert_close(torch.autograd.grad(slopes.sum(), point)[0], truth.sum(0))


@pytest.mark.parametrize("name", NAMES)
def test_a_transform_keeps_the_dtype_under_autocast(device, name):
    function, operands = sample_call(name, lambda tensor: tensor.to(device))
    with torch.autocast(device, torch.bfloat16):
        got, expected = func.vmap(function)(*[operand[None] for operand in operands])[0], function(*operands)
    assert got.dtype == expected.dtype
    # cuDNN may use TF32, and bf16 results may round the other way.
    assert_close(got, expected, rtol=1e-2, atol=1e-3)


def test_a_mistake_is_named_under_a_transform():
    with pytest.raises(ValueError, match=r"b must have shape \[3\], the size of axis 1 of x, got \[1\]"):
        func.vmap(fatops.bias_act)(torch.ones(2, 4, 3), torch.ones(2, 1))
    function, (value, *others) = sample_call("deform_attn", lambda tensor: tensor)
    with pytest.raises(ValueError, match="spatial_shapes"):
        func.grad(lambda value: function(value[:, 1:], *others).sum())(value)


def test_a_location_that_is_not_finite_has_no_tangent(device):
    function, (value, locations, weights) = sample_call("deform_attn", lambda tensor: tensor.to(device))
    locations[0, 0, 0, 0, :2] = torch.tensor([[float("nan"), 0.5], [0.5, float("inf")]])
    loss = lambda at: function(value, at, weights).sum()  # noqa: E731
    assert_close(func.jacfwd(loss)(locations), jacobian(loss, locations))


def test_stylegans_grid_sample_can_be_transformed():
    image, grid = torch.randn(1, 2, 4, 4), torch.rand(1, 3, 3, 2)
    sample = functools.partial(stylegan_grid_sample.grid_sample, grid=grid)
    assert_close(func.jacrev(sample)(image), jacobian(sample, image))


@pytest.mark.parametrize("shape", [(3,), (2, 3)], ids=["separable", "full"])
@pytest.mark.parametrize("name", ["upfirdn2d", "filtered_lrelu"])
def test_a_filter_gets_its_gradient(device, name, shape):
    x, f = (torch.randn(size, dtype=torch.float64, device=device, requires_grad=True) for size in ((1, 2, 4, 5), shape))
    if name == "upfirdn2d":
        function = functools.partial(fatops.upfirdn2d, up=(2, 1), down=(1, 2), padding=(1, 2, -1, 3), gain=3)
    else:
        function = lambda x, f: fatops.filtered_lrelu(x, f, 2 * f, up=2, down=2, padding=2, clamp=4)  # noqa: E731
    assert_close(function(x, f), function(x, f.detach()))
    # The differences are taken of the kernels.
    assert torch.autograd.gradcheck(function, (x, f), fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, (x, f), fast_mode=True, nondet_tol=1e-12)


@needs_registration
def test_a_compiled_filter_gets_its_gradient():
    x, f = torch.ones(1, 1, 8, 8), torch.ones(2, 2, requires_grad=True)
    torch.compile(fatops.upfirdn2d, fullgraph=True, backend="aot_eager")(x, f).sum().backward()
    assert f.grad.tolist() == [[49, 49], [49, 49]]


@pytest.mark.parametrize("options", [{}, {"flip_filter": True, "gain": 4}, {"separable": True, "normalize": False}])
def test_setup_filter_keeps_the_gradient_of_its_taps(options):
    taps = torch.tensor([1.0, 3.0, 2.0], requires_grad=True)
    f = fatops.setup_filter(taps, **options)
    assert_close(f, fatops.setup_filter(taps.detach(), **options))
    x = torch.randn(1, 1, 5, 5)
    (got,) = torch.autograd.grad(fatops.upfirdn2d(x, f).sum(), taps, retain_graph=True)
    assert_close(got, torch.autograd.grad(with_torch.upfirdn2d(x, f).sum(), taps)[0])
    assert got.abs().min() > 0


def test_a_number_that_requires_a_gradient_is_refused():
    with pytest.raises(TypeError, match="gain must be a plain number"):
        fatops.bias_act(torch.ones(2), gain=torch.tensor(2.0, requires_grad=True))
