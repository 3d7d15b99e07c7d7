"""Maps and links are built once and kept. When and where that happened must never show in a result."""

import contextlib
import copy
import gc
import io
import weakref

import pytest
import torch
from minkowski import cloud, engine  # noqa: F401
from torch import nn
from torch.testing import assert_close

import fatops
from fatops import sparse

needs_compiler = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs PyTorch 2.4")
on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def layers(device="cpu"):
    """Between them they use every kind of table."""
    return nn.Sequential(
        sparse.Convolution(3, 4, dimension=2),
        sparse.Convolution(4, 4, 2, 2, dimension=2),
        sparse.Pooling("mean", 3, dimension=2),
        sparse.Pooling("sum", 2, 2, dimension=2),
        sparse.Unpooling(2, 2, dimension=2),
        sparse.Convolution(4, 3, 2, 2, dimension=2, transposed=True),
        sparse.InstanceNorm(3),
    ).to(device)


def inputs(device="cpu", **options):
    coordinates = cloud(device=device, **options)
    return torch.randn(len(coordinates), 3, device=device), coordinates


def with_gradient(model, x):
    features = x.features.detach().clone().requires_grad_()
    result = model(x.with_features(features)).features
    return result.detach(), torch.autograd.grad(result.sin().sum(), features)[0]


class Calling(nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, features, coordinates):
        return self.function(features, coordinates)


def under_fake_tensors(module, arguments):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        module(*map(mode.from_tensor, arguments))


def make_fx(**options):
    def trace(module, arguments):
        from torch.fx.experimental import proxy_tensor

        return proxy_tensor.make_fx(module, **options)(*arguments)

    return trace


def jit_trace(module, arguments):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    return torch.jit.trace(module, arguments, check_trace=False)


TRACERS = {
    "jit": jit_trace,
    "onnx": lambda module, arguments: torch.onnx.utils.export(module, arguments, io.BytesIO()),
    "make_fx": make_fx(),
    "pre_dispatch": make_fx(pre_dispatch=True),
    "fake": under_fake_tensors,
    "export": lambda module, arguments: torch.export.export(module, arguments, strict=False),
}


@needs_compiler
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_building_under_a_tracer_raises_and_spoils_nothing(tracer):
    features, coordinates = inputs()
    x, model = sparse.SparseTensor(features, coordinates), layers().requires_grad_(False)
    rows = x.manager[x.key]
    for function in [
        lambda f, c: sparse.SparseTensor(f, c).features,
        lambda f, c: sparse.TensorField(f, c.float()).voxelize().features,
        lambda f, c: model(x.with_features(f)).features,
        lambda f, c: sparse.GlobalPooling()(x.with_features(f)).features,
        lambda f, c: sparse.prune(x, f[:, 0] > 0).features,
        lambda f, c: x.sample(f),
        lambda f, c: sparse.quantize(f).inverse,
        lambda f, c: fatops.CoordinateMap(c).coordinates,
        lambda f, c: fatops.KernelMap(rows).neighbors,
        lambda f, c: sparse.RowLinks(c, 5).scatter(f),
    ]:
        with pytest.raises(RuntimeError, match=r"cannot build a sparse map .* fatops\.sparse\.record"):
            TRACERS[tracer](Calling(function), (features, coordinates))
    assert_close(with_gradient(model, x), with_gradient(model, sparse.SparseTensor(features, coordinates)))


@needs_compiler
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
def test_maps_that_were_built_before_are_constants_even_for_gradients(tracer):
    features, coordinates = inputs()
    x, model = sparse.SparseTensor(features, coordinates), layers().requires_grad_(False)
    model(x)
    module = Calling(lambda f, c: model(x.with_features(f)).features, model)
    traced = TRACERS[tracer](module, (features.requires_grad_(), coordinates))
    other = sparse.SparseTensor(torch.randn_like(features), coordinates)
    got = with_gradient(lambda y: y.with_features(traced(y.features, coordinates)), other)
    assert_close(got, with_gradient(model, other))


@needs_compiler
def test_compiling_breaks_the_graph_at_each_map():
    torch.compiler.reset()
    model = layers()[:3]

    def run(features, coordinates):
        return model(sparse.SparseTensor(features, coordinates)).features

    compiled = torch.compile(run, backend="aot_eager")
    for count in (60, 35):
        features, coordinates = inputs(count=count)
        results = [form(features.requires_grad_(), coordinates) for form in (compiled, run)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.sin().sum(), features) for result in results))


@needs_compiler
def test_layers_compile_as_one_graph_once_their_maps_are_built():
    torch.compiler.reset()
    model, x = layers(), sparse.SparseTensor(*inputs())
    expected = with_gradient(model, x)
    compiled = torch.compile(lambda f: model(x.with_features(f)).features, backend="aot_eager", fullgraph=True)
    assert_close(with_gradient(lambda y: y.with_features(compiled(y.features)), x), expected)


@needs_compiler
def test_modes_that_only_watch_may_build_maps():
    from torch.utils.flop_counter import FlopCounterMode

    model, given = layers(), inputs()
    with FlopCounterMode(display=False):
        result = model(sparse.SparseTensor(*given)).features
    assert_close(result, model(sparse.SparseTensor(*given)).features)


@needs_compiler
def test_maps_that_were_built_inside_a_transform_outlive_it():
    model, (features, coordinates) = layers(), inputs()
    x = sparse.SparseTensor(features, coordinates)

    def loss(scale):
        coarse = x.manager.strided(x.key, 2)
        x.manager.pairs(x.key, coarse, model[1].window).pair_lists()
        return (scale * sparse.SparseTensor(features, coordinates + 0).batch_rows()[1] * len(x.batch_rows()[0])).sum()

    expected = (coordinates[:, 0] == 1).nonzero().sum() * (coordinates[:, 0] == 0).sum()
    assert torch.func.grad(loss)(torch.tensor(1.0)) == expected
    assert_close(with_gradient(model, x), with_gradient(model, sparse.SparseTensor(features, coordinates)))
    with pytest.raises(RuntimeError, match="vmap cannot map over coordinates"):
        torch.func.vmap(lambda c: sparse.SparseTensor(features, c).features)(torch.stack([coordinates] * 2))


@pytest.mark.parametrize("tensor_too", [False, True])
def test_maps_from_inference_mode_can_be_trained_on(device, tensor_too):
    model, given = layers(device), inputs(device)
    x = sparse.SparseTensor(*given)
    with torch.inference_mode():
        x = sparse.SparseTensor(*given) if tensor_too else x
        model(x).slice(x)
    for network in (model, lambda y: y.slice(y)):
        assert_close(with_gradient(network, x), with_gradient(network, sparse.SparseTensor(*given)))


def test_editing_what_a_map_hands_out_changes_nothing(device):
    model, given = layers(device), inputs(device)
    x = sparse.SparseTensor(*given)
    expected, manager, coordinates = with_gradient(model, x), x.manager, given[1].clone()
    rows, coarse = manager[x.key], manager.strided(x.key, 2)
    pairs, links = manager.pairs(x.key, x.key, model[0].window), manager.window_links(coarse, coarse, model[2].window)
    arrays = [given[1], x.coordinates, manager.points(coarse), rows.coordinates, rows.inverse, rows.unique_index]
    for array in (*arrays, *manager.source_rows(x.key), pairs.neighbors, *pairs.pair_lists(), links.targets):
        array.zero_()
    for array in links.groups():
        array.zero_()
    assert_close(with_gradient(model, x), expected)
    assert torch.equal(x.coordinates, coordinates)
    assert torch.equal(x.slice(x).features, x.features)


@pytest.mark.parametrize("mode", ["eager", "inference", pytest.param("compiled", marks=needs_compiler)])
def test_links_follow_edits_of_their_targets(device, mode):
    with torch.inference_mode(mode == "inference"):
        targets = torch.IntTensor([[0], [-1], [1], [7]]).to(device)
        links, values = sparse.RowLinks(targets, 2), torch.tensor([[1.0], [2], [4], [8]], device=device)
        scatter = torch.compile(links.scatter, backend="eager", fullgraph=True) if mode == "compiled" else links.scatter
        assert scatter(values).tolist() == links.scatter(values).tolist() == [[1], [4]]
        targets[1:3] -= targets[1:3]
        assert scatter(values).tolist() == [[7], [0]]


def test_a_fields_coordinates_keep_their_gradient(device):
    points = torch.tensor([[0, 0.25], [0, 2.5]], device=device, requires_grad=True)
    field = sparse.TensorField(torch.ones(2, 1, device=device), points)
    for _ in range(2):
        field.voxelize().slice(field).coordinates[:, 1].square().sum().backward()
    assert points.grad.tolist() == [[0, 1], [0, 10]]


@pytest.mark.parametrize("front_end", ["own", "drop-in"])
def test_maps_that_no_tensor_uses_are_freed_at_once(ME, front_end):
    features, coordinates = inputs()
    x = (sparse.SparseTensor if front_end == "own" else ME.SparseTensor)(features, coordinates)
    model, grow = layers(), sparse.Convolution(3, 3, dimension=2, expand=True)
    chained = [x]

    def prune_again():
        chained[0] = sparse.prune(chained[0], torch.ones(len(x), dtype=torch.bool))
        return chained[0]

    gc.disable()
    try:
        for make in [
            lambda: sparse.prune(x, torch.rand(len(x)) < 0.9),
            lambda: sparse.union(x, x),
            lambda: grow(x),
            lambda: model[0](x, coordinates).with_features(features),
            lambda: sparse.SparseTensor(features, coordinates, manager=x.manager),
            lambda: sparse.TensorField(features, coordinates.float(), x.manager).voxelize(),
            prune_again,
        ]:
            made = []
            for _ in range(12):
                y = make()
                model(y).slice(y)
                y.slice(x), x.slice(y), model[0](x, y)
                made += [weakref.ref(y.manager[y.key]), weakref.ref(y.manager[y.key]._cached)]
            assert sum(reference() is not None for reference in made) <= 6
    finally:
        gc.enable()
    assert len(x.manager._families) < 12


@torch.no_grad()
def test_a_key_keeps_its_map_and_a_name_is_kept_for_ever():
    x = sparse.SparseTensor(*inputs())
    key = x.manager.pruned(x.key, torch.arange(len(x)) < 3)
    x.manager.insert(x.coordinates[:2], name="target")
    assert (len(x.manager[key]), len(x.manager[sparse.MapKey((1, 1), "target")])) == (3, 2)
    y = sparse.Convolution(3, 3, dimension=2)(x, sparse.MapKey(*key))
    by_hand = sparse.MapKey(*key)
    del key
    assert len(copy.deepcopy(y).coordinates) == 3
    del y
    assert by_hand not in x.manager


@pytest.mark.parametrize("stride", [1, 2, 4])
@pytest.mark.parametrize("as_field", [False, True])
def test_a_second_tensor_behaves_as_if_it_were_alone(device, stride, as_field):
    down, up = (sparse.Convolution(3, 3, 2, 2, dimension=2, transposed=flag).to(device) for flag in (False, True))

    def halved(x):
        return sparse.prune(x, x.coordinates[:, 1:].sum(1) % 3 != 0)

    def make(features, coordinates, step, manager=None):
        if as_field:
            return sparse.TensorField(features, coordinates.float(), manager).voxelize(step)
        return sparse.SparseTensor(features, coordinates * coordinates.new_tensor([1, step, step]), step, manager)

    networks = [lambda x: up(down(x)), lambda x: up(halved(up(halved(down(down(x)))))), lambda x: up(down(x) + down(x))]
    one, other = inputs(device, extent=9), inputs(device, extent=20)
    first = make(*one, 1)
    second = make(*other, stride, first.manager)
    for network in networks:
        for x, alone in [(first, make(*one, 1)), (second, make(*other, stride))]:
            assert network(x).key == x.key
            assert torch.equal(network(x).features, network(alone).features)
    if stride > 1:
        assert torch.equal(up(second).coordinates, up(make(*other, stride)).coordinates)
    pruned = halved(second)
    assert up(halved(down(pruned))).key == pruned.key


def test_a_fields_voxels_of_two_sizes_meet():
    field = sparse.TensorField(*inputs())
    fine, coarse = field.voxelize(1), field.voxelize(2)
    assert sparse.Pooling("sum", 2, 2, dimension=2)(fine).key == coarse.key


@contextlib.contextmanager
def busy(stream):
    """Queues about 50 ms of work first."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        yield


def zero_pools(*streams):
    """So that no allocation waits, and a table that is read too early is wrong but in bounds."""
    for stream in streams:
        with torch.cuda.stream(stream):
            pool = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in [2**26] + [2**19] * 32]
            del pool
    torch.cuda.synchronize()


def with_coordinate_maps(given):
    """Building these waits for the GPU, which would hide a race."""
    x = sparse.SparseTensor(*given)
    x.manager.strided(x.manager.strided(x.key, 2), 2)
    x.manager.origins()
    return x


@on_gpu
@pytest.mark.parametrize("first_is_default", [False, True])
def test_a_stream_waits_for_tables_that_another_builds(device, first_is_default):
    model, given = layers(device), inputs(device, count=3000, extent=30)
    expected, x = with_gradient(model, sparse.SparseTensor(*given)), with_coordinate_maps(given)
    first, second = torch.cuda.default_stream() if first_is_default else torch.cuda.Stream(), torch.cuda.Stream()
    zero_pools(first, second)
    with busy(first):
        early = with_gradient(model, x)
    with torch.cuda.stream(second):
        late = with_gradient(model, x)
    torch.cuda.synchronize()
    assert_close((early, late), (expected, expected))


@on_gpu
@torch.no_grad()
def test_tables_are_not_reused_while_another_stream_reads_them(device):
    model, given = layers(device), inputs(device, count=3000, extent=30)
    x, side = sparse.SparseTensor(*given), torch.cuda.Stream()
    expected, features = model(x).features, x.features
    zero_pools(side)
    with busy(side):
        result = model(x).features
    del x
    overwritten = [torch.zeros(size, dtype=torch.uint8, device=device) for size in (2**17, 2**15, 2**13) * 100]
    torch.cuda.synchronize()
    assert_close(result, expected)
    del features, overwritten


@on_gpu
@torch.no_grad()
def test_tables_from_a_capture_serve_only_that_graph(device):
    model, given = layers(device), inputs(device, count=3000, extent=30)
    expected, x = model(sparse.SparseTensor(*given)).features, with_coordinate_maps(given)
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(model(x).features)
            with pytest.raises(RuntimeError, match="coordinate map cannot be built while a CUDA graph is captured"):
                sparse.SparseTensor(*given)
    graphs[1].replay()
    assert_close((results[1], model(x).features), (expected, expected))


@on_gpu
def test_cupy_streams_wait_too(device):
    cupy = pytest.importorskip("cupy")
    features, coordinates = map(cupy.asarray, inputs(device, count=3000, extent=30))
    weight, rows = cupy.ones((4, 3, 2), "float32"), fatops.CoordinateMap(coordinates)
    expected = fatops.sparse_conv(features, weight, fatops.KernelMap(rows, kernel_size=2).transpose())
    pairs = fatops.KernelMap(rows, kernel_size=2, backward=False).transpose()
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with busy(torch.cuda.ExternalStream(first.ptr)), first:
        fatops.sparse_conv(features, weight, pairs)
    with second:
        result = fatops.sparse_conv(features, weight, pairs)
    torch.cuda.synchronize()
    assert (result == expected).all()
