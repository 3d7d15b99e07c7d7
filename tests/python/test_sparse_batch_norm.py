"""A norm, a sum and an activation run as one kernel. Nothing but the time may differ from PyTorch's three layers."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref
from unittest import mock

import pytest
import torch
from minkowski import cloud, engine  # noqa: F401
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fatops import sparse
from fatops._backends.tracing import CAN_HIDE_TABLES
from fatops.sparse import _deferred, _fused

pytestmark = pytest.mark.usefixtures("poisoned")
needs_recent = pytest.mark.skipif(torch.__version__ < "2.4", reason="needs PyTorch 2.4")
on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture(autouse=True)
def _even_small_outputs_wait(monkeypatch):
    monkeypatch.setattr(_deferred, "_MIN_ELEMENTS_WITHOUT_GRADIENTS", 0)


class Scene:
    """Layers on sparse tensors or, if `is_plain`, PyTorch's own on plain ones. Both get the same numbers."""

    def __init__(self, is_plain, device, training=True, dtype=torch.float64, rows=40, channels=8, **options):
        torch.manual_seed(1)
        self.is_plain = is_plain
        cells = nn.functional.pad(torch.arange(rows)[:, None], [1, 0]).to(device)
        self.leaves = [(torch.randn(rows, channels) + 1).to(device, dtype).requires_grad_() for _ in range(2)]
        self.rows = sparse.SparseTensor(self.leaves[0], cells)
        layer = sparse.BatchNorm(channels, **options).to(device, torch.promote_types(dtype, torch.float32))
        self.module = layer.train(training).bn
        for array in (*layer.parameters(), *layer.buffers()):
            array.data.copy_(torch.rand(array.shape) + 0.5)
        self.norm = self.module if is_plain else layer

    def fresh(self, index=0):
        """A layer's result, which nothing has read."""
        leaf = self.leaves[index]
        return leaf + leaf if self.is_plain else self.rows.with_features(leaf) + self.rows.with_features(leaf)

    def relu(self, x, inplace=True, slope=None):
        module = nn.ReLU(inplace) if slope is None else nn.LeakyReLU(slope, inplace)
        return module(x) if self.is_plain else sparse.Pointwise(module)(x)

    def read(self, x):
        return x if isinstance(x, torch.Tensor) else x.features

    def outcome(self, program):
        results = [self.read(result) for result in program(self)]
        inputs = [*self.leaves, *self.module.parameters()]
        loss = sum((result.double() + 1).sin().sum() for result in results if result.requires_grad)
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True) if torch.is_tensor(loss) else ()
        kinds = [(result.requires_grad, result.is_inference()) for result in results]
        return results, gradients, self.module.state_dict(), kinds


def block(s, slope=None):
    y = s.norm(s.fresh())
    y += s.fresh(1)
    return [s.relu(y, True, slope)]


def concatenated(s):
    """The norm's gradient is a range of the columns of a wider array."""
    y = s.read(block(s)[0])
    return [torch.cat([s.leaves[1][:, :2], y, s.leaves[0]], 1)]


def activated_in_place(s):
    y = s.norm(s.fresh())
    return [s.relu(y), y]


@torch.no_grad()
def both_sides_of_an_activation(s):
    y = s.norm(s.fresh())
    return [s.relu(y, False), s.relu(y, False, 0.2), y]


@torch.no_grad()
def sums_out_of_place(s):
    y, residual = s.norm(s.fresh()), s.fresh(1)
    return [s.relu(residual + y), y + residual + residual, y + y, y, residual]


def gradient_of_the_norms_own_output(s):
    """As attribution methods take it, from an output that a hook has kept."""
    results = []
    for follow in (lambda y: s.relu(y, False), lambda y: y + s.fresh(1)):
        _deferred._read_directly.clear()
        y = s.norm(s.fresh())
        results += torch.autograd.grad(s.read(follow(y)).sin().sum(), s.read(y))
    return results


def own_input_as_residual(s):
    x = s.fresh()
    y = s.norm(x)
    y += x
    y += y
    return [s.relu(y)]


def exposed_residual(s):
    y, residual = s.norm(s.fresh()), s.fresh(1)
    alias = s.read(residual)
    y += residual
    alias.mul_(3)
    return [s.relu(y)]


def residual_edited_later(s):
    y, residual = s.norm(s.fresh()), s.fresh(1)
    y += residual
    residual += y
    return [s.relu(y), residual]


@torch.no_grad()
def input_edited_later(s):
    results = []
    for edit in (lambda x: s.read(x).data.zero_(), s.relu, lambda x: x.__imul__(2)):
        _deferred._read_directly.clear()
        x = s.relu(s.fresh(), slope=0.5)
        y = s.norm(x)
        edit(x)
        results.append(s.relu(y))
    return results


@torch.no_grad()
def input_edited_through_an_alias(s):
    first = s.fresh()
    x = s.relu(first)
    alias = s.read(first)
    y = s.norm(x)
    alias.zero_()
    return [s.relu(y)]


@torch.no_grad()
def state_read_and_edited_later(s):
    y = s.norm(s.fresh())
    seen = [array.clone() for array in s.module.buffers()]
    for array in s.module.state_dict().values():
        array.data.add_(1)
    s.module.eps = 3.0
    s.module.train(not s.module.training)
    return [s.relu(y), *seen]


def frozen_for_a_while(s):
    y = s.norm(s.fresh())
    s.module.requires_grad_(False)
    y = s.relu(y)
    assert not any(parameter.requires_grad for parameter in s.module.parameters())
    s.module.requires_grad_(True)
    return [y]


def output_dropped(s):
    s.norm(s.fresh(1))
    return block(s)


def read_without_gradients(s):
    y = s.norm(s.fresh())
    with torch.no_grad():
        z = s.relu(y, False)
    return [y, z]


def read_in_inference_mode(s):
    y = s.norm(s.fresh())
    with torch.inference_mode():
        return [s.read(y)]


def made_in_other_modes(s):
    with torch.no_grad():
        y = s.norm(s.fresh())
    with torch.inference_mode():
        z = s.norm(s.fresh())
    y += s.fresh(1)
    return [s.relu(y), z]


def residual_of_another_dtype(s):
    y = s.norm(s.fresh())
    y += s.fresh(1).to(torch.float32)
    return [s.relu(y)]


def copied(s):
    with torch.no_grad():
        return [clone(s.norm(s.fresh())) for clone in (copy.copy, lambda y: pickle.loads(pickle.dumps(y)))]


def second_derivatives(s):
    y = s.read(block(s, slope=0.1)[0]) + s.read(s.relu(s.norm(s.fresh())))
    return torch.autograd.grad(y.square().sum(), [*s.leaves, *s.module.parameters()], create_graph=True)


PROGRAMS = [
    block,
    activated_in_place,
    both_sides_of_an_activation,
    sums_out_of_place,
    gradient_of_the_norms_own_output,
    own_input_as_residual,
    exposed_residual,
    residual_edited_later,
    input_edited_later,
    input_edited_through_an_alias,
    state_read_and_edited_later,
    frozen_for_a_while,
    output_dropped,
    read_without_gradients,
    read_in_inference_mode,
    made_in_other_modes,
    residual_of_another_dtype,
    copied,
    concatenated,
    second_derivatives,
]


def assert_same_outcome(program, device, tolerance=1e-9, **options):
    got, expected = (Scene(is_plain, device, **options).outcome(program) for is_plain in (False, True))
    assert_close(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("program", PROGRAMS)
def test_programs_cannot_tell(device, program, training):
    assert_same_outcome(program, device, training=training)


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}, {"momentum": None}, {"eps": 1}])
@pytest.mark.parametrize("training", [True, False])
def test_every_kind_of_norm(device, options, training):
    assert_same_outcome(block, device, training=training, **options)


@pytest.mark.parametrize(("rows", "channels"), [(2, 3), (5000, 96), (3001, 33)])
def test_sizes_in_single_precision(device, rows, channels):
    assert_same_outcome(block, device, 1e-3, dtype=torch.float32, rows=rows, channels=channels)


@on_gpu
@pytest.mark.parametrize("channels", [192, 200, 201])
def test_large_arrays_in_wide_tiles(device, channels):
    assert_same_outcome(block, device, 1e-7, rows=70001, channels=channels)


@pytest.mark.parametrize("slope", [None, 0.2])
def test_joining_changes_no_bit(device, dtype, slope):
    if (device, dtype) == ("cpu", torch.float16) and torch.__version__ < "2.2":
        pytest.skip("this PyTorch has no fp16 layers on the CPU")

    def apart(s):
        y = s.norm(s.fresh())
        s.read(y)
        y += s.fresh(1)
        return [s.relu(y, slope=slope)]

    joined, separate = (
        Scene(False, device, dtype=dtype, rows=3000).outcome(program)
        for program in (lambda s: block(s, slope=slope), apart)
    )
    assert_close(joined, separate, rtol=0, atol=0)


@needs_recent
def test_three_layers_are_one_pass_and_one_node(device, launches):
    s = Scene(False, device)
    launches.clear()
    result = block(s)[0].features
    result.sum().backward()
    assert launches == ["batch_norm_rows", "batch_norm_rows_output", "batch_norm_rows_backward"]
    assert result.grad_fn.name() == "fatops_batch_norm_rowsBackward"
    s.read(s.norm(s.fresh()))
    launches.clear()
    s.read(s.norm(s.fresh()))
    assert launches == ["batch_norm_rows"]


def test_non_finite_values_stay_in_their_channels(device):
    def program(s):
        s.leaves[0].data[3, :2] = torch.tensor([torch.nan, torch.inf])
        s.leaves[1].data[4, 2:4] = torch.tensor([torch.nan, -torch.inf])
        return [s.read(block(s)[0]).detach()]

    got, expected = (Scene(is_plain, device).outcome(program)[0] for is_plain in (False, True))
    assert_close(got, expected, equal_nan=True)


def test_one_row_is_refused_in_training():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        block(Scene(False, "cpu", rows=1))


@needs_recent
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_start_or_end_between_the_layers(device, reentrant):
    def program(s):
        y, one = s.norm(s.fresh()), s.leaves[1][0, 0]
        first = checkpoint(lambda factor: s.read(s.relu(y, False)).sin() * factor, one, use_reentrant=False)
        return [first, checkpoint(lambda factor: s.read(block(s)[0]) * factor, one, use_reentrant=reentrant)]

    outcomes = []
    for s in (Scene(False, device), Scene(True, device)):
        sum(result.sum() for result in program(s)).backward()
        outcomes.append([[array.grad for array in (*s.leaves, *s.module.parameters())], s.module.state_dict()])
    assert_close(*outcomes)


@needs_recent
def test_vectorised_gradients_and_a_compiler_that_gets_a_waiting_output():
    def program(s):
        y = s.read(block(s)[0])
        many = torch.autograd.grad(y, s.leaves, torch.randn(3, *y.shape).to(y), is_grads_batched=True)
        torch.compiler.reset()
        return [*many, torch.compile(lambda x: s.read(x).cos(), backend="eager", fullgraph=True)(s.norm(s.fresh()))]

    assert_same_outcome(program, "cpu")


def test_a_waiting_output_is_freed_without_the_cycle_collector():
    s = Scene(False, "cpu")
    gc.disable()
    try:
        x = s.fresh()
        y = s.norm(x)
        y += x
        held = [weakref.ref(item) for item in (y, x._array)]
        del x, y
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


@needs_recent
def test_a_thread_may_read_an_output_while_another_writes_it(monkeypatch):
    late_output, seen = _deferred.Deferred.late_output, []

    def overtaken(deferred):
        monkeypatch.undo()
        thread = threading.Thread(target=lambda: seen.append(y.features))
        thread.start()
        thread.join()
        return late_output(deferred)

    s, plain = Scene(False, "cpu"), Scene(True, "cpu")
    y = s.norm(s.fresh())
    monkeypatch.setattr(_deferred.Deferred, "late_output", overtaken)
    assert y.features is seen[0]
    assert_close(seen[0], plain.norm(plain.fresh()))


def residual_block(ME, kind, device):
    blocks = ME.modules.resnet_block
    inputs, stride = {"identity": (8, 1), "wider": (4, 1), "strided": (8, 2), "bottleneck": (4, 1), "bare": (4, 1)}[
        kind
    ]
    shortcut = nn.Sequential(ME.MinkowskiConvolution(inputs, 8, 1, stride, dimension=2), ME.MinkowskiBatchNorm(8))
    options = {"downsample": {"identity": None, "bare": shortcut[0]}.get(kind, shortcut), "dimension": 2}
    model = (
        blocks.Bottleneck(4, 2, **options) if kind == "bottleneck" else blocks.BasicBlock(inputs, 8, stride, **options)
    )
    for name, array in model.state_dict().items():
        if ".bn." in name:
            array.copy_(torch.rand(array.shape) + 0.5)
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.register_forward_hook(lambda *_: None)  # So that each is called, down to PyTorch's own.
    coordinates = cloud(300, extent=9, device=device)
    features = torch.randn(len(coordinates), inputs, device=device, requires_grad=True)
    return model.to(device), twin.to(device), features, coordinates


@pytest.mark.parametrize("mode", ["training", "frozen", "inference", "calibration", "autocast"])
@pytest.mark.parametrize("kind", ["identity", "wider", "strided", "bottleneck", "bare"])
def test_the_drop_ins_blocks_make_one_call_for_each_norm(ME, device, launches, mode, kind):
    model, twin, features, coordinates = residual_block(ME, kind, device)
    has_gradients, outcomes = mode not in ("inference", "calibration"), []
    for network in (model, twin):
        network.train(mode not in ("frozen", "inference"))
        with torch.set_grad_enabled(has_gradients), torch.autocast(device, torch.bfloat16, mode == "autocast"):
            x = ME.SparseTensor(features.bfloat16() if mode == "autocast" else features, coordinates)
            y = network(x).F
        if network is model and kind != "bare" and CAN_HIDE_TABLES:
            norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
            assert launches == ["sparse_conv_batch_norm"] * len(norms)
        outcomes.append([y, *network.state_dict().values()])
        for again in [True, False] if has_gradients else []:
            inputs = [features, *network.parameters()]
            outcomes[-1] += torch.autograd.grad(y.float().sin().sum(), inputs, retain_graph=again)
    for ours, truth in zip(*outcomes):
        assert ours.dtype == truth.dtype
        assert (ours - truth).float().norm() <= (0.05 if mode == "autocast" else 1e-4) * truth.float().norm()


def assert_alike(outcomes):
    assert len(outcomes[0]) == len(outcomes[1])
    for ours, truth in zip(*outcomes):
        assert (ours - truth).norm() <= 1e-4 * truth.norm()


@pytest.mark.parametrize("kind", ["identity", "wider", "strided"])
@pytest.mark.parametrize("as_if_large", [False, True])
def test_any_one_input_of_a_block_may_be_the_only_one_to_learn(ME, device, monkeypatch, kind, as_if_large):
    if as_if_large:
        monkeypatch.setattr(_fused, "_MIN_ELEMENTS_TO_FREE_EARLY", 0)
    model, twin, features, coordinates = residual_block(ME, kind, device)
    outcomes = [[], []]
    for network, outcome in zip((model, twin), outcomes):
        inputs = [features, *network.parameters()]
        for chosen in inputs:
            for tensor in inputs:
                tensor.requires_grad_(tensor is chosen)
            outcome += torch.autograd.grad(network(ME.SparseTensor(features, coordinates)).F.sin().sum(), chosen)
    assert_alike(outcomes)


@needs_recent
@pytest.mark.parametrize("kind", ["identity", "wider"])
def test_a_blocks_gradients_may_have_history_be_batched_checkpointed_or_watched(ME, device, kind):
    from torch.utils.flop_counter import FlopCounterMode

    model, twin, features, coordinates = residual_block(ME, kind, device)
    outcomes, many = [[], []], torch.randn(2, len(features), 8, device=device)
    for network, outcome in zip((model, twin), outcomes):
        x, weight = ME.SparseTensor(features, coordinates), network.norm2.bn.weight
        weight.register_hook(lambda grad: 2 * grad)
        y = network(x).F
        first = torch.autograd.grad(y.square().sum(), weight, create_graph=True)[0]
        outcome += [first, *torch.autograd.grad(first.square().sum(), network.conv2.kernel, retain_graph=True)]
        outcome += torch.autograd.grad(y, features, many, is_grads_batched=True, retain_graph=True)
        with FlopCounterMode(display=False):
            outcome += torch.autograd.grad(y, list(network.parameters()), many[1])
        outcome += torch.autograd.grad(checkpoint(network, x, use_reentrant=False).F, features, many[0])
        with torch.autograd.graph.save_on_cpu():
            y = network(x).F
        outcome += [*torch.autograd.grad(y, features, many[0]), *(array.double() for array in network.buffers())]
    assert_alike(outcomes)


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("conv2", lambda ME: ME.MinkowskiConvolution(5, 8, 3, dimension=2), "the layer's 5 channels, got 8"),
        ("norm1", lambda ME: ME.MinkowskiBatchNorm(5), "the layer's 5 channels, got 8"),
        ("conv1", lambda ME: ME.MinkowskiConvolution(8, 8, 3, 2, dimension=2), "one coordinate map key"),
    ],
)
def test_a_block_raises_its_layers_errors(ME, name, layer, message):
    model, _, features, coordinates = residual_block(ME, "identity", "cpu")
    setattr(model, name, layer(ME))
    with pytest.raises(ValueError, match=message):
        model(ME.SparseTensor(features, coordinates))


def test_every_hook_in_a_block_sees_its_own_layers_result(ME):
    model = ME.modules.resnet_block.BasicBlock(3, 3, dimension=2)
    coordinates = cloud()
    x = ME.SparseTensor(torch.randn(len(coordinates), 3), coordinates)

    def seen_by(modules):
        seen = []

        def note(module, inputs, output):
            seen.append((module, getattr(output, "F", output).clone()))

        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(module.register_forward_hook(note))
            model(x)
        return seen

    everything = seen_by(model.modules())
    for module in model.modules():
        assert_close([y for _, y in seen_by([module])], [y for owner, y in everything if owner is module])


def test_a_block_calls_a_forward_that_was_patched_on_its_class(ME, monkeypatch):
    model, _, features, coordinates = residual_block(ME, "identity", "cpu")
    for kind in (ME.MinkowskiConvolution, sparse.BatchNorm, sparse.Pointwise):
        calls = mock.create_autospec(kind.forward, side_effect=kind.forward)
        with monkeypatch.context() as patch:
            patch.setattr(kind, "forward", calls)
            model(ME.SparseTensor(features, coordinates))
        assert calls.call_count == 2


def test_a_loss_holds_no_table_after_its_last_backward_pass(ME):
    model, _, features, coordinates = residual_block(ME, "identity", "cpu")
    x = ME.SparseTensor(features, coordinates)
    loss = model(model.conv1(x)).F.sum()
    table = weakref.ref(x.manager.pairs(x.key, x.key, model.conv1.window)._forward_table().neighbors)
    del x
    loss.backward(retain_graph=True)
    assert table() is not None
    loss.backward()
    assert table() is None
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


@on_gpu
def test_a_stream_that_waited_for_the_norm_may_read_its_output(device):
    s, side = Scene(False, device), torch.cuda.Stream()
    expected = Scene(True, device).outcome(lambda t: [t.norm(t.fresh()) + 1])[0][0]
    y = s.norm(s.fresh())
    side.wait_stream(torch.cuda.current_stream())
    torch.cuda._sleep(100_000_000)
    features = y.features
    with torch.cuda.stream(side):
        result = features + 1
    torch.cuda.synchronize()
    assert_close(result, expected)


@on_gpu
@torch.no_grad()
def test_a_graph_writes_its_last_norm_and_updates_the_statistics(device):
    s, plain, graph = Scene(False, device), Scene(True, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = s.norm(s.fresh())
    for _ in range(2):
        for scene in (s, plain):
            scene.leaves[0].square_()
        graph.replay()
        assert_close((y.features, s.module.state_dict()), (plain.norm(plain.fresh()), plain.module.state_dict()))


@on_gpu
@torch.no_grad()
def test_a_replay_does_not_reach_a_norm_that_was_called_before_it(device):
    s, plain, graph = Scene(False, device), Scene(True, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x = s.fresh()
    graph.replay()
    y = s.norm(x)
    s.leaves[0].square_()
    graph.replay()
    assert_close(y.features, plain.norm(plain.fresh()))
