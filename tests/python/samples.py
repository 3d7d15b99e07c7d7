"""One small call of each operator, for the tests that treat them all alike."""

import torch

import fatops
from fatops import sparse
from fatops._ops import modulation, normalize_rows, sparse_conv
from fatops._ops.coordinates import BUILD_MAP, FIND_NEIGHBORS, LIST_PAIRS
from fatops._ops.modulation_kernels import CHANGE_LAYOUT

NAMES = [
    "deform_attn",
    "deform_attn_fused",
    "dcnv3",
    "dcnv4",
    "bias_act",
    "upfirdn2d",
    "filtered_lrelu",
    "sparse_conv",
    "flow_projection",
    "filter_interpolation",
    "correlation",
    "deform_conv2d",
]
# Other forms of the same operators, and those that take only tensors.
FORMS = [
    "ragged_attention",
    "discrete_attention",
    "fused_attention_on_points",
    "smooth_bias_act",
    "strided_correlation",
    "transposed_sparse_conv",
    "weighted_gather",
    "scatter_mean",
    "gather_max",
    "scatter_max",
    "modulated_conv2d",
]


def sample_call(name, convert):
    """A function and its differentiable operands. `convert` takes each CPU tensor to the library and device wanted."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shapes):
        return [convert(torch.rand(shape, generator=generator)) for shape in shapes]

    if name == "deform_attn":
        shapes = convert(torch.tensor([[3, 4], [2, 2]]))
        operands = draw((2, 16, 2, 8), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
        return lambda value, *rest: fatops.ms_deform_attn(value, shapes, None, *rest), operands
    if name == "deform_attn_fused":
        operands = draw((2, 16, 2, 8), (2, 5, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
        return lambda value, *rest: fatops.ms_deform_attn_fused(value, [(3, 4), (2, 2)], None, *rest), operands
    if name == "dcnv3":
        operands = draw((2, 4, 5, 6), (2, 2, 5, 24), (2, 2, 5, 12))
        return lambda *given: fatops.dcnv3(*given, (2, 3), (2, 1), (0, 1), 1, 2, 1.5), operands
    if name == "dcnv4":
        return lambda *given: fatops.dcnv4(*given, groups=2), draw((2, 4, 5, 32), (2, 4, 5, 56))
    if name == "bias_act":
        return lambda x, b: fatops.bias_act(x, b, act="lrelu", clamp=1.5), draw((2, 3, 5, 4), (3,))
    if name == "upfirdn2d":
        (f,) = draw((4, 4))
        return lambda x: fatops.upsample2d(x, f), draw((2, 3, 9, 12))
    if name == "filtered_lrelu":
        f = draw((12,))[0] / 6
        return lambda x, b: fatops.filtered_lrelu(x, f, f, b, up=2, down=2, padding=11), draw((2, 3, 9, 12), (3,))
    if name == "modulated_conv2d":
        (f,) = draw((4, 4))
        options = {"up": 2, "padding": 1, "resample_filter": f / 8, "act": "lrelu", "clamp": 3}
        operands = draw((2, 4, 5, 6), (4, 4, 3, 3), (2, 4), (2, 1, 1, 1), (4,))
        return lambda x, *rest: fatops.modulated_conv2d(x - 0.5, *rest, **options), operands
    if name == "flow_projection":
        return lambda flow, weight: fatops.flow_projection(flow, weight, True), draw((2, 2, 9, 12), (2, 1, 9, 12))
    if name == "filter_interpolation":
        return lambda *given: fatops.filter_interpolation(*given), draw((2, 8, 9, 12), (2, 2, 9, 12), (2, 16, 9, 12))
    if name == "correlation":
        return lambda a, b: fatops.correlation(a, b), draw((2, 3, 9, 12), (2, 3, 9, 12))
    if name == "deform_conv2d":
        operands = draw((2, 16, 5, 6), (2, 12, 5, 6), (4, 24), (4,), (2, 6, 5, 6))
        return lambda x, offset, weight, bias, mask: fatops.deform_conv2d(
            x, offset, weight.reshape(4, 8, 1, 3), bias, 1, (0, 2), (1, 2), mask
        ), operands
    if name in ("ragged_attention", "discrete_attention"):
        tables = convert(torch.tensor([[3, 4], [2, 2]])), convert(torch.tensor([4, 0]))
        options = {"points_per_level": [1, 3], "discrete": name == "discrete_attention"}
        operands = draw((2, 16, 2, 8), (2, 5, 2, 4, 2), (2, 5, 2, 4))
        return lambda value, at, weights: fatops.ms_deform_attn(
            value, *tables, 1.6 * at - 0.3, weights, **options
        ), operands
    if name == "fused_attention_on_points":
        operands = draw((2, 16, 2, 8), (2, 5, 1, 2), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
        return lambda value, *rest: fatops.ms_deform_attn_fused(value, [(3, 4), (2, 2)], [0, 12], *rest), operands
    if name == "smooth_bias_act":
        return lambda x, b: fatops.bias_act(x, b, dim=2, act="swish"), draw((2, 3, 5, 4), (5,))
    if name == "strided_correlation":
        return lambda a, b: fatops.correlation(a, b, 2, kernel_size=3, stride1=2, stride2=2), draw(*[(1, 3, 7, 8)] * 2)
    if name in ("weighted_gather", "scatter_mean", "gather_max", "scatter_max"):
        targets = convert(torch.randint(-1, 7, (6, 3), generator=generator, dtype=torch.int32))
        if name == "weighted_gather":
            links = sparse.RowLinks(targets, 6, *draw((6, 3)))
            return lambda features, scales: links.gather(features, "sum", scales), draw((6, 4), (3, 4))
        direction, reduction = name.split("_")
        reduce = getattr(sparse.RowLinks(targets, 6), direction)
        return lambda features: reduce(features, reduction), draw((6, 4))
    kernel_map = fatops.KernelMap(fatops.CoordinateMap(convert(torch.randint(0, 4, (90, 3), generator=generator))))
    if name == "transposed_sparse_conv":
        kernel_map = kernel_map.transpose()
    # A bias of two axes takes the general route, on which the operator is given every table.
    operands = draw((len(kernel_map.input), 8), (9, 8, 4), (4,) if name == "sparse_conv" else (1, 4))
    return lambda features, weight, bias: fatops.sparse_conv(features, weight, kernel_map, bias), operands


def geometric_calls(convert):
    """The operators that have no gradient: each name to a function and its floating-point operands."""
    generator = torch.Generator().manual_seed(3)
    points, boxes = (convert(torch.rand(shape, generator=generator)) for shape in ((2, 40, 3), (2, 6, 7)))
    counts = {name: convert(torch.tensor([15, 25])) for name in ("point_counts", "centre_counts")}
    return {
        "box_overlap": (lambda a, b: fatops.box_overlap(a, b), [boxes[0], boxes[1]]),
        "nms": (lambda own, scores: fatops.nms(own, scores, 0.1, padded=True), [boxes[0], boxes[1, :, 0]]),
        "points_in_boxes": (lambda *given: fatops.points_in_boxes(*given), [points, boxes]),
        "points_in_boxes_mask": (lambda *given: fatops.points_in_boxes_mask(*given), [points, boxes]),
        "furthest_point_sample": (lambda cloud: fatops.furthest_point_sample(cloud, 9), [points]),
        "ball_query": (lambda *given: fatops.ball_query(*given, 0.4, 5, **counts), [points[0], points[1]]),
    }


def with_gradients(function, operands):
    leaves = [operand.detach().requires_grad_() for operand in operands]
    output = function(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, output.detach())]


def run_every_operator(device):
    """Reaches each operator that the library describes, and returns the results."""
    results = []
    for name in NAMES + FORMS:
        function, operands = sample_call(name, lambda tensor: tensor.to(device))
        results += [function(*operands), *with_gradients(function, operands)]
        if name in ("smooth_bias_act", "filtered_lrelu"):
            leaves = [operand.requires_grad_() for operand in operands]
            first = torch.autograd.grad(function(*leaves).square().sum(), leaves[0], create_graph=True)[0]
            results += torch.autograd.grad(first.square().sum(), leaves)
    results += [function(*given) for function, given in geometric_calls(lambda tensor: tensor.to(device)).values()]
    generator = torch.Generator().manual_seed(2)
    image, scale = (torch.rand(shape, generator=generator).to(device) for shape in ((2, 3, 4, 5), (2, 3)))
    results.append(modulation.filter_scaled(image, scale, scale, None, None, scale[0]))
    results.append(CHANGE_LAYOUT(image, 4, True))
    cells = torch.randint(0, 4, (40, 3), generator=generator).to(device)
    results += fatops.CoordinateMap(cells).corners(cells + 0.25, torch.float32)
    features, mean, variance = (torch.rand(shape, generator=generator).to(device) for shape in ((40, 3), 3, 3))
    output, statistics = normalize_rows.BATCH(features, None, mean, variance)
    results += [normalize_rows.KNOWN(features, mean, variance), output, normalize_rows.OUTPUT(features, statistics)]
    rows = fatops.CoordinateMap(cells)
    table, tables = fatops.KernelMap(rows)._operands(True)
    kernel = torch.rand(9, 3, 3, generator=generator).to(device)
    layer = (features[: len(rows)], kernel)
    after, *saved = normalize_rows.AFTER_CONVOLUTION(*layer, None, mean, variance, *[None] * 3, *table[:2])
    results += [
        after,
        *saved,
        *normalize_rows.THROUGH_CONVOLUTION(after, *saved, None, *layer, None, *tables[1:6], *[None] * 4, tables[6]),
    ]
    results.append(sparse_conv.DENSE(features, kernel[0], mean))
    results += normalize_rows.BACKWARD(output, features, statistics)
    # The C API's single steps, which Python's maps take in one call.
    rows, table, *_ = BUILD_MAP(cells, None, None, None, ())
    neighbors, _ = FIND_NEIGHBORS(rows, rows, table, [[0, 1]])
    results += [neighbors, LIST_PAIRS(neighbors, len(rows))[2]]
    return results
