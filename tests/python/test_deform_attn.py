import itertools
import math

import pytest
import torch
from comparing import assert_matches, check_with_gradients, misaligned, with_gaps

import fatops
from fatops.reference import with_torch

pytestmark = pytest.mark.usefixtures("poisoned")

SHAPES = [(6, 4), (9, 11), (1, 3)]
ENCODER = [(37, 70), (19, 35), (5, 9)]


def off_the_kinks(*shape):
    """Locations in and round the maps. Odd multiples of 1/512 are exact in fp32 and never on a pixel's centre."""
    return (2 * torch.randint(-40, 296, shape) + 1) / 512


def operands(device, dtype, shapes=SHAPES, batch=2, queries=7, heads=2, channels=8, points=3):
    per_head = (sum(points),) if isinstance(points, list) else (len(shapes), points)
    wide = torch.promote_types(dtype, torch.float32)
    return {
        "value": torch.randn(batch, sum(h * w for h, w in shapes), heads, channels).to(device, dtype),
        "locations": off_the_kinks(batch, queries, heads, *per_head, 2).to(device, wide),
        "weights": torch.randn(batch, queries, heads, *per_head).to(device, wide),
    }


def starts_of(shapes):
    return [0, *itertools.accumulate(h * w for h, w in shapes)][:-1]


def check(arrays, shapes=SHAPES, **options):
    device = arrays["value"].device
    tables = torch.tensor(shapes, device=device), torch.tensor(starts_of(shapes), device=device)
    return check_with_gradients(
        lambda value, **rest: fatops.ms_deform_attn(value, *tables, **rest, **options),
        lambda value, **rest: with_torch.ms_deform_attn(value, shapes, **rest, **options),
        arrays,
    )


def gradients_of(arrays, shapes, starts=None, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in arrays.values()]
    output = fatops.ms_deform_attn(leaves[0], shapes, starts, *leaves[1:])
    return [output, *torch.autograd.grad(output, leaves, torch.ones_like(output) if grad is None else grad)]


@pytest.mark.parametrize("channels", [1, 3, 4, 16, 24, 32, 71, 136, 520])
def test_any_head_width(device, dtype, channels):
    check(operands(device, dtype, channels=channels))


@pytest.mark.parametrize("channels", [5, 12, 32, 64, 132])
@pytest.mark.parametrize("repeatable", [False, True])
def test_one_query_for_each_pixel(device, dtype, channels, repeatable, request):
    if repeatable:
        request.getfixturevalue("deterministic")
    queries = sum(h * w for h, w in ENCODER)
    check(operands(device, dtype, ENCODER, batch=1, queries=queries, channels=channels), ENCODER)


def test_many_heads_and_queries(device):
    check(operands(device, torch.float16, ENCODER, queries=9000, heads=8, channels=32, points=2), ENCODER)


@pytest.mark.parametrize(
    ("shapes", "points", "queries"),
    [
        ([*ENCODER, (3, 5)], 4, None),
        (ENCODER[::-1], 4, None),
        (ENCODER, [8, 12, 4], 3001),
        ([(131, 23)], 4, None),
        ([(2, 1500), (40, 3)], 8, None),
        ([(50, 60), (1, 7), (7, 1)], 4, None),
        ([(2, 4100)], 4, 3001),
    ],
)
def test_queries_that_fill_the_gpu(device, dtype, shapes, points, queries):
    if device == "cpu" or dtype == torch.float64:
        pytest.skip("its kernel does not depend on the number of queries")
    queries = queries or sum(h * w for h, w in shapes)
    arrays = operands(device, dtype, shapes, batch=5, queries=queries, heads=6, channels=32, points=points)
    for tensor in arrays.values():
        tensor.view(-1)[[0, 1001, 20002, -1]] = tensor.new_tensor([math.nan, math.inf, -math.inf, math.inf])
    tables, ragged = (torch.tensor(shapes, device=device), None), points if isinstance(points, list) else None
    got, expected = (
        fatops.ms_deform_attn(value, *tables, arrays["locations"], arrays["weights"], points_per_level=ragged)
        for value in (arrays["value"], arrays["value"].double())
    )
    assert_matches(got, expected)


@pytest.mark.parametrize("queries", [1500, 5000])
@pytest.mark.parametrize("repeatable", [False, True])
def test_samples_crowded_into_a_few_cells(device, dtype, queries, repeatable, request):
    if repeatable:
        request.getfixturevalue("deterministic")
    arrays = operands(device, dtype, ENCODER, batch=1, queries=queries)
    arrays["locations"] = (2 * (arrays["locations"] * 6).floor() + 201) / 512
    check(arrays, ENCODER)


@pytest.mark.parametrize("queries", [9, 2100])
@pytest.mark.parametrize("discrete", [False, True])
def test_ragged_and_discrete(device, dtype, queries, discrete):
    points = [3, 37, 0] if queries < 100 else [3, 6, 1]
    check(operands(device, dtype, queries=queries, points=points), points_per_level=points, discrete=discrete)


@pytest.mark.parametrize("queries", [9, 2100])
@pytest.mark.parametrize(("levels", "size", "points"), [(3, 2, 4), (3, 4, 4), (1, 4, [2, 4, 1])])
def test_fused(device, queries, levels, size, points):
    shapes = [(8, 4), (16, 32), (1, 2)]
    counts = points if isinstance(points, list) else None
    arrays = operands(device, torch.float32, shapes, queries=queries, points=points)
    references = off_the_kinks(2, queries, levels, size)
    references[..., 2:] = torch.randint(1, 4, references[..., 2:].shape) / 4
    fused = {
        "value": arrays["value"],
        "reference_points": references.to(device),
        "offsets": torch.randint(-4, 5, arrays["locations"].shape).to(device) / 2,
        "logits": 3 * arrays["weights"],
    }

    def reference(value, **rest):
        derived = with_torch.locations_and_weights(shapes, **rest, points_per_level=counts)
        return with_torch.ms_deform_attn(value, shapes, *derived, counts)

    check_with_gradients(
        lambda value, **rest: fatops.ms_deform_attn_fused(value, shapes, None, **rest, points_per_level=counts),
        reference,
        fused,
    )


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_each_operand_in_its_own_dtype(device, narrow):
    arrays = operands(device, torch.float32)
    arrays["locations"] = ((2 * torch.randint(0, 128, arrays["locations"].shape) + 1) / 256).to(device, narrow)
    arrays["weights"] = arrays["weights"].double()
    assert check(arrays).dtype == torch.float32


@pytest.mark.parametrize("layout", [misaligned, with_gaps])
def test_any_strides(device, dtype, layout):
    check({name: layout(tensor) for name, tensor in operands(device, dtype).items()})


@pytest.mark.parametrize(("x", "expected", "slope"), [(-1, 0, 0), (-0.5, 0.5, 4), (1.5, 3, 8), (3, 8, -32), (4, 0, 0)])
def test_borders_and_kinks(device, x, expected, slope):
    arrays = {
        "value": torch.tensor([1.0, 2, 4, 8], device=device).view(1, 4, 1, 1),
        "locations": torch.tensor([(x + 0.5) / 4, 0.5], device=device).view(1, 1, 1, 1, 1, 2),
        "weights": torch.ones(1, 1, 1, 1, 1, device=device),
    }
    output, _, of_location, _ = gradients_of(arrays, [(1, 4)])
    assert (output.item(), of_location.flatten()[0].item()) == (expected, slope)


@pytest.mark.parametrize("queries", [4, 3000])
def test_dead_samples_read_nothing(device, queries):
    arrays = operands(device, torch.float32, queries=queries)
    arrays["value"].fill_(math.nan)
    arrays["weights"].fill_(math.inf)
    dead = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1.0], device=device)
    arrays["locations"][..., 0] = dead[torch.randint(5, arrays["weights"].shape)]
    for result in gradients_of(arrays, SHAPES):
        assert (result == 0).all()


def test_pixel_centres_round_alike_on_every_device(device):
    shapes = [(100, 167)]
    arrays = operands("cpu", torch.float32, shapes, batch=1, queries=167, heads=1, points=1)
    arrays["locations"][...] = ((torch.arange(167) + 0.5) / 167).view(1, -1, 1, 1, 1, 1)
    columns = (arrays["locations"][..., 0].flatten() * 167 - 0.5).floor().long()
    arrays["value"][...] = (torch.arange(16700.0) % 167).square().view(1, -1, 1, 1) / 8
    arrays["locations"][..., 1] = 0.5
    arrays["weights"].fill_(1)
    slopes = gradients_of({name: tensor.to(device) for name, tensor in arrays.items()}, shapes)[2][..., 0].flatten()
    inner = slice(1, -1)
    torch.testing.assert_close(slopes.cpu()[inner], (167.0 * (2 * columns + 1))[inner])


@pytest.mark.parametrize("queries", [7, 3000])
@pytest.mark.parametrize("repeatable", [False, True])
def test_levels_lie_where_the_starts_say(device, queries, repeatable, request):
    if repeatable:
        request.getfixturevalue("deterministic")
    starts = [90, 3, 100]  # Out of order, overlapping, and leaving pixels unused.
    pixels = torch.cat([torch.arange(start, start + h * w) for start, (h, w) in zip(starts, SHAPES)])
    check_with_gradients(
        lambda value, **rest: fatops.ms_deform_attn(value, SHAPES, torch.tensor(starts, device=device), **rest),
        lambda value, **rest: with_torch.ms_deform_attn(value[:, pixels], SHAPES, **rest),
        operands(device, torch.float32, queries=queries),
    )


def test_tables_in_any_form(device):
    value, locations, weights = operands(device, torch.float32).values()
    expected = fatops.ms_deform_attn(value, SHAPES, None, locations, weights)
    forms = [list, torch.tensor, lambda table: torch.tensor(table).numpy()]
    forms.append(lambda table: with_gaps(torch.tensor(table, dtype=torch.int32, device=device)))
    for shapes_as, starts_as in itertools.product(forms, [*forms, lambda table: None]):
        got = fatops.ms_deform_attn(value, shapes_as(SHAPES), starts_as(starts_of(SHAPES)), locations, weights)
        assert torch.equal(got, expected)


@pytest.mark.parametrize("queries", [7, 3000])
@pytest.mark.parametrize("bad", [(2**40, 2**40), (-3, -1), (1, 4)])
def test_a_level_outside_value_is_refused_or_gives_nan(device, queries, bad):
    arrays = operands(device, torch.float32, queries=queries)
    shapes = torch.tensor([*SHAPES[:2], bad], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"must put every level inside value's 126 pixels, got level 2"):
            gradients_of(arrays, shapes)
        return
    assert all(result.isnan().all() for result in gradients_of(arrays, shapes))


def test_the_fused_form_can_insist_that_the_levels_add_up(device):
    value, offsets, logits = operands(device, torch.float32).values()
    shapes = torch.tensor([*SHAPES[:2], (1, 2)], device=device)
    arguments = value, shapes, starts_of(SHAPES), torch.rand(2, 7, 1, 2, device=device), offsets, logits
    assert fatops.ms_deform_attn_fused(*arguments).isfinite().all()
    if device == "cpu":
        with pytest.raises(ValueError, match="must cover value's 126 pixels, got 125"):
            fatops.ms_deform_attn_fused(*arguments, levels_cover_value=True)
    else:
        assert fatops.ms_deform_attn_fused(*arguments, levels_cover_value=True).isnan().all()


@pytest.mark.parametrize("queries", [900, 6000])
@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_repeats_every_bit(device, queries):
    arrays = operands(device, torch.float32, queries=queries, channels=32)
    grad = torch.randn(2, queries, 64, device=device)
    first = gradients_of(arrays, SHAPES, grad=grad)
    for _ in range(3):
        assert all(map(torch.equal, first, gradients_of(arrays, SHAPES, grad=grad)))


@pytest.mark.parametrize("queries", [7, 3000])
@pytest.mark.parametrize("wanted", ["value", "locations", "weights"])
def test_one_gradient_alone(device, queries, wanted):
    arrays = operands(device, torch.float32, queries=queries)
    expected = gradients_of(arrays, SHAPES)[1 + list(arrays).index(wanted)]
    arrays[wanted].requires_grad_()
    fatops.ms_deform_attn(arrays["value"], SHAPES, None, arrays["locations"], arrays["weights"]).sum().backward()
    assert_matches(arrays[wanted].grad, expected.double())


@pytest.mark.parametrize("empty", ["batch", "queries", "heads", "channels", "points"])
def test_empty_sizes(device, dtype, empty):
    arrays = operands(device, dtype, **{empty: 0})
    output, *gradients = gradients_of(arrays, SHAPES)
    assert output.shape == (*arrays["locations"].shape[:2], arrays["value"].shape[2] * arrays["value"].shape[3])
    assert all((result == 0).all() for result in (output, *gradients))


def test_a_second_derivative_raises(device):
    value, locations, weights = operands(device, torch.float32).values()
    output = fatops.ms_deform_attn(value.requires_grad_(), SHAPES, None, locations.requires_grad_(), weights)
    (slope,) = torch.autograd.grad(output.sum(), locations, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (slope.sum() + output.sum()).backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": torch.zeros(2, 126, 16)}, ValueError, r"value must have shape \[N, S, M, D\], got \[2, 126, 16\]"),
        ({"value": torch.zeros(2, 126, 2, 8).int()}, ValueError, "value must be float16, .* got int32"),
        ({"value": torch.zeros(2, 130, 2, 8)}, ValueError, "must cover value's 130 pixels .* got 126"),
        (
            {"locations": torch.zeros(2, 7, 3, 3, 3, 2)},
            ValueError,
            r"locations must have shape \[2, any, 2, 3, any, 2\]",
        ),
        ({"weights": torch.zeros(2, 7, 2, 3, 4)}, ValueError, r"weights must have shape \[2, 7, 2, 3, 3\], got"),
        ({"weights": [1.0]}, TypeError, "weights must be a PyTorch array like the first argument, got list"),
        (
            {"spatial_shapes": torch.tensor(SHAPES).float()},
            ValueError,
            "spatial_shapes must be int32 or int64, got float32",
        ),
        ({"spatial_shapes": [(1.5, 2)]}, TypeError, "spatial_shapes must be an integer, got 1.5"),
        ({"level_starts": [0, 24]}, ValueError, r"level_starts must have shape \[3\], got \[2\]"),
        (
            {"points_per_level": [3, 3, 3]},
            ValueError,
            r"locations must have shape \[N, Q, M, T, 2\] with points_per_level",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {**operands("cpu", torch.float32), "spatial_shapes": SHAPES, "level_starts": None, **change}
    with pytest.raises(error, match=message):
        fatops.ms_deform_attn(**arguments)
