"""The MinkowskiEngine drop-in's names and conventions. test_minkowski_golden.py has its numbers."""

import copyreg
import importlib
import io
import pickle

import numpy as np
import pytest
import torch
from minkowski import by_coordinate, cloud, engine  # noqa: F401
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def x(ME, device):
    coordinates = cloud(25, extent=3)
    return ME.SparseTensor(torch.randn(len(coordinates), 2).double(), coordinates, device=device, requires_grad=True)


def tensor(ME, coordinates, values, **options):
    return ME.SparseTensor(torch.tensor(values).float()[:, None], torch.IntTensor(coordinates), **options)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("MinkowskiEngine.MinkowskiOps", "SparseTensor"),
        ("MinkowskiEngine.MinkowskiOps", "cat"),
        ("MinkowskiEngine.MinkowskiSparseTensor", "SparseTensor"),
        ("MinkowskiEngine.MinkowskiPooling", "MinkowskiAvgPooling"),
        ("MinkowskiEngine.MinkowskiKernelGenerator", "KernelGenerator"),
        ("MinkowskiEngine.MinkowskiConvolution", "MinkowskiConvolution"),
        ("MinkowskiConvolution", "MinkowskiConvolution"),
        ("MinkowskiNonlinearity", "MinkowskiReLU"),
        ("MinkowskiEngineBackend._C", "RegionType"),
    ],
)
def test_every_import_path_gives_the_one_object(ME, module, name):
    assert getattr(importlib.import_module(module), name) is getattr(ME, name)


def test_a_missing_name_says_so(ME):
    assert ME.__version__ == "0.5.4"
    for owner, name in [(ME, "MinkowskiAvgUnpooling"), (ME.utils, "voxelize"), (ME.MinkowskiFunctional, "conv")]:
        with pytest.raises(AttributeError, match=f"fatops' drop-in .* does not provide {owner.__name__}.{name}"):
            getattr(owner, name)


def test_seeded_weights_and_their_shapes(ME):
    for layer, shape, fan in [
        (lambda: ME.MinkowskiConvolution(2, 5, 3, bias=True, dimension=2), (9, 2, 5), 18),
        (lambda: ME.MinkowskiConvolution(2, 5, 1, bias=True, dimension=2), (2, 5), 2),
        (lambda: ME.MinkowskiConvolution(2, 5, 1, 2, bias=True, dimension=2), (1, 2, 5), 2),
        (lambda: ME.MinkowskiConvolutionTranspose(2, 5, 2, 2, bias=True, dimension=2), (4, 2, 5), 20),
        (lambda: ME.MinkowskiGenerativeConvolutionTranspose(2, 5, 2, 2, bias=True, dimension=2), (4, 2, 5), 20),
        (lambda: ME.MinkowskiChannelwiseConvolution(5, 1, bias=True, dimension=2), (1, 5), 5),
        (lambda: ME.MinkowskiDepthwiseConvolution(5, 3, bias=True, dimension=2), (9, 5), 45),
    ]:
        torch.manual_seed(3)
        state = layer().state_dict()
        torch.manual_seed(3)
        drawn = [torch.empty(size).uniform_(-(fan**-0.5), fan**-0.5) for size in (shape, (1, 5))]
        assert_close(dict(state), dict(zip(["kernel", "bias"], drawn)))
    assert not issubclass(ME.MinkowskiConvolutionTranspose, ME.MinkowskiConvolution)
    assert not issubclass(ME.MinkowskiGenerativeConvolutionTranspose, ME.MinkowskiConvolutionTranspose)
    assert list(ME.MinkowskiPReLU().state_dict()) == ["module.weight"]
    for shape, mode, fan in [((9, 2, 5), "fan_in", 18), ((9, 2, 5), "fan_out", 45), ((2, 5), "fan_in", 5)]:
        torch.manual_seed(3)
        weight = ME.utils.kaiming_normal_(torch.empty(shape), mode=mode, nonlinearity="relu")
        torch.manual_seed(3)
        assert_close(weight, torch.randn(shape) * (2 / fan) ** 0.5)


def test_residual_blocks(ME, x):
    blocks, gated = ME.modules.resnet_block, ME.modules.senet_block
    wide = ME.MinkowskiConvolution(2, 8, 1, 2, dimension=2)
    basic = blocks.BasicBlock(2, 2, dimension=2).to(x.F)
    assert list(dict(basic.named_children())) == ["conv1", "norm1", "conv2", "norm2", "relu"]
    branch = basic.norm2(basic.conv2(ME.MinkowskiFunctional.relu(basic.norm1(basic.conv1(x)))))
    assert_close(basic(x).F, (branch.F + x.F).relu())
    for block in (blocks.Bottleneck(2, 2, 2, 1, wide, dimension=2), gated.SEBottleneck(2, 2, 2, 1, wide, 2, 4)):
        result = block.to(x.F)(x)
        assert (result.shape[1], result.tensor_stride, block.conv2.kernel_generator.kernel_stride) == (
            8,
            [2, 2],
            [2, 2],
        )
        assert all(
            gradient.isfinite().all() for gradient in torch.autograd.grad(result.F.sum(), list(block.parameters()))
        )


def test_keys_decide_where_a_layer_lands(ME):
    first = tensor(ME, [[0, 0], [0, 5]], [1, 2])
    second = tensor(ME, [[0, 0], [0, 5]], [1, 2], coordinate_manager=first.coordinate_manager)
    assert first.coordinate_map_key == ME.CoordinateMapKey([1], "") != second.coordinate_map_key
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(second)
    assert coarse.coordinate_map_key.get_key() == ([2], second.coordinate_map_key.get_key()[1])
    up = ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1)
    assert {up(coarse).coordinate_map_key} == {first.coordinate_map_key}
    assert up(coarse, second.coordinate_map_key).coordinate_map_key == second.coordinate_map_key
    placed = up(coarse, torch.IntTensor([[0, 1], [0, 9]]))
    assert placed.tensor_stride == [1]
    assert placed.F[:, 0].tolist() == [up.kernel[1].item(), 0]
    with pytest.raises(ValueError, match="one coordinate map key"):
        first += second


def test_custom_and_cross_regions(ME, x):
    cross = ME.KernelGenerator(3, region_type=ME.RegionType(1), dimension=2)
    region, offsets, volume = cross.get_kernel([1, 1], False)
    assert (region, volume) == (ME.RegionType.HYPER_CROSS, 5)
    custom = ME.KernelGenerator(region_type=ME.RegionType.CUSTOM, region_offsets=offsets.flip(0), dimension=2)
    one, other = (ME.MinkowskiChannelwiseConvolution(2, kernel_generator=made).to(x.F) for made in (cross, custom))
    other.load_state_dict({"kernel": one.kernel.flip(0)})
    assert_close(one(x).F, other(x).F)


def test_the_manager_lists_pairs_and_hands_out_copies(ME, device):
    x = tensor(ME, [[1, 3], [0, 1], [1, 3], [0, 0]], [1, 2, 3, 4], device=device)
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(key, 2)
    for _ in range(2):
        pairs, back = manager.kernel_map(key, coarse, 2, 3), manager.kernel_map(coarse, key, 2, 3, is_transpose=True)
        assert {j: rows.tolist() for j, rows in pairs.items()} == {1: [[2], [1]], 2: [[0, 1], [0, 1]]}
        assert {j: rows.flip(0).tolist() for j, rows in back.items()} == {j: r.tolist() for j, r in pairs.items()}
        arrays = [*manager.stride_map(key, coarse), manager.get_coordinates(coarse), x.unique_index, x.inverse_mapping]
        assert [array.tolist() for array in arrays] == [[0, 1, 2], [0, 1, 1], [[1, 2], [0, 0]], [0, 1, 3], [0, 1, 0, 2]]
        batches, rows = manager.origin_map(key)
        assert (batches.tolist(), [item.tolist() for item in rows]) == ([0, 1], [[1, 2], [0]])
        for array in (*pairs.values(), *arrays, *rows, batches, x.C):
            array.fill_(7)
    union = ME.CoordinateMapKey(2)
    assert [rows[1].tolist() for rows in manager.union_map([key, coarse], union)] == [[0, 1, 2], [3, 2]]
    assert (manager.size(union), union.get_tensor_stride()) == (4, [1])


def test_get_coords_map_relates_rows_to_coarser_ones(ME, device):
    x = tensor(ME, [[1, 3], [0, 1], [0, 0]], [1, 2, 3], device=device)
    y = ME.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert [rows.tolist() for rows in ME.utils.get_coords_map(x, y)] == [[0, 1, 2], [0, 1, 1]]
    with pytest.raises(ValueError, match=r"y's tensor stride must be a multiple of x's, \[2\], got \[1\]"):
        ME.utils.get_coords_map(y, x)


def test_adaptive_log_softmax_takes_a_target_for_each_row(ME, x):
    layer = ME.MinkowskiAdaptiveLogSoftmaxWithLoss(2, 5, [2], div_value=2).to(x.F)
    target = torch.randint(5, (len(x),), device=x.device)
    output, loss = layer(x, target)
    assert_close(output, layer.module.log_prob(x.F).gather(1, target[:, None])[:, 0])
    assert_close(loss, -output.mean())


def test_members_of_a_sparse_tensor(ME):
    with pytest.warns(UserWarning, match="rounded down"):
        x = ME.SparseTensor(torch.tensor([[1.0], [2], [3]]), torch.tensor([[2, 4.5], [0, -1.5], [2, 2]]), 2)
    assert [rows.tolist() for rows in x.decomposed_coordinates] == [[[-2]], [], [[4], [2]]]
    assert (x.features_at(2).tolist(), x.size(), x.size(1), x.D) == ([[1], [3]], (3, 1), 1, 1)
    assert x.double() is x
    assert x.dtype == torch.float64
    dense, corner, stride = x.dense(min_coordinate=torch.IntTensor([-2]))
    assert (dense[:, 0].tolist(), corner.tolist(), stride.tolist()) == (
        [[2, 0, 0, 0], [0] * 4, [0, 0, 3, 1]],
        [[-2]],
        [2],
    )
    assert torch.equal(x.sparse()[0].to_dense(), dense.transpose(1, 2))
    with pytest.raises(ValueError, match="must not be below the origin"):
        x.dense(min_coordinate=0)
    with pytest.raises(ValueError, match="distinct with NO_QUANTIZATION, got 1 duplicates"):
        tensor(ME, [[0, 1], [0, 1]], [1, 2], quantization_mode=ME.SparseTensorQuantizationMode.NO_QUANTIZATION)


def test_a_shared_manager(ME):
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        a, b = tensor(ME, [[0, 1]], [1]), tensor(ME, [[0, 2]], [2])
        assert by_coordinate(a + b) == {(0, 1): [1], (0, 2): [2]}
        ME.clear_global_coordinate_manager()
        assert tensor(ME, [[0, 1]], [1]).coordinate_manager is not a.coordinate_manager
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER)
        ME.clear_global_coordinate_manager()


def test_fields_keep_their_mode_and_slice_from_any_stride(ME):
    points, mode = torch.tensor([[0, 0.5], [0, 5.5], [0, 0.1], [0, 3]]), ME.SparseTensorQuantizationMode.MAX_POOL
    field = ME.TensorField(-torch.tensor([[4.0], [1], [2], [8]]), points, quantization_mode=mode)
    x = ME.MinkowskiToSparseTensor()(ME.MinkowskiLeakyReLU(0.5)(field + field))
    assert x.F[:, 0].tolist() == [-2, -1, -8]
    pairs = x.coordinate_manager.field_to_sparse_map(field.coordinate_key, x.coordinate_key)
    assert [rows.tolist() for rows in pairs] == [[0, 1, 0, 2], [0, 1, 2, 3]]
    sliced = ME.MinkowskiSumPooling(4, 4, dimension=1)(x).cat_slice(field)
    assert sliced.F.tolist() == [[-10, -4], [-1, -1], [-10, -2], [-10, -8]]
    assert ME.MinkowskiGlobalAvgPooling()(field).F.tolist() == [[-3.75]]
    doubled = tensor(ME, [[0, 1], [0, 2], [0, 1]], [1, 2, 3])
    assert (doubled.slice(doubled).F[:, 0].tolist(), doubled.slice(doubled).C.dtype) == ([1, 2, 1], torch.float32)


def test_stacks_and_dense_conversions(ME, x):
    branches = (torch.nn.Identity(), ME.MinkowskiTanh())
    both = torch.stack([x.F, x.F.tanh()])
    assert_close(ME.MinkowskiStackCat(*branches)(x).F, torch.cat(list(both), 1))
    assert_close(ME.MinkowskiStackMean(*branches)(x).F, both.mean(0))
    assert_close(ME.MinkowskiStackVar(*branches)(x).F, both.var(0, unbiased=False))
    image = torch.randn(2, 3, 4, 5, device=x.device) * (torch.rand(2, 1, 4, 5, device=x.device) < 0.5)
    assert len(ME.MinkowskiToSparseTensor()(image)) == 40
    some = ME.to_sparse(image.movedim(1, 3), format="BXXC")
    assert len(some) == image[:, 0].count_nonzero()
    assert torch.equal(ME.MinkowskiToDenseTensor(image.shape)(some), image)


def test_autograd_functions(ME, x):
    key, manager, mode = x.coordinate_map_key, x.coordinate_manager, ME.PoolingMode
    generator = ME.KernelGenerator(3, 2, dimension=2)
    weight = torch.randn(9, 2, 1).to(x.F).requires_grad_()
    rows, columns, values = torch.tensor([0, 2, 0]), torch.tensor([1, 1, 3]), torch.tensor([2.0, 3, 4]).to(x.F)
    points = torch.tensor([[0, 0.3, -0.5], [1, -1.2, 1.5]]).to(x.F)
    for function, arguments in [
        (ME.MinkowskiConvolutionFunction, (x.F, weight, generator, None, key, None, manager)),
        (ME.MinkowskiLocalPoolingFunction, (x.F, mode.LOCAL_MAX_POOLING, generator, key, None, manager)),
        (ME.MinkowskiGlobalPoolingFunction, (x.F, mode.GLOBAL_AVG_POOLING_DEFAULT, key, None, manager)),
        (ME.MinkowskiInterpolationFunction, (x.F, points, key, manager)),
        (ME.MinkowskiSPMMFunction, (rows, columns, values, [3, len(x)], x.F)),
    ]:
        assert ME.utils.gradcheck(function(), arguments, fast_mode=True)
    one, three, zero = x.F[1], x.F[3], x.F[0] * 0
    for result, expected in [
        (ME.spmm(rows, columns, values, [3, len(x)], x.F), [2 * one + 4 * three, zero, 3 * one]),
        (ME.spmm(rows.float(), columns.double(), values, [3, len(x)], x.F), [2 * one + 4 * three, zero, 3 * one]),
        (ME.MinkowskiSPMMAverageFunction.apply(rows, columns, [3, len(x)], x.F), [(one + three) / 2, zero, one]),
        (ME.MinkowskiDirectMaxPoolingFunction.apply(columns, rows, x.F, 3), [one.max(three), zero, one]),
    ]:
        assert_close(result, torch.stack(expected))
    result, (corners, queries), weights = ME.MinkowskiInterpolation(True, True)(x, points)
    assert_close(result, torch.zeros_like(result).index_add(0, queries, x.F[corners.long()] * weights[:, None]))
    with pytest.raises(ValueError, match="output indices must be between 0 and 1, got 0 to 2"):
        ME.MinkowskiDirectMaxPoolingFunction.apply(columns, rows, x.F, 2)


def test_quantize_returns_what_is_asked_for_in_the_originals_types(ME):
    points = np.array([[0.1, 0], [3, 0], [0.2, 0], [5, 0], [3.5, 0]])
    features, labels = np.arange(5.0)[:, None], np.array([1, 2, 1, 3, 4], np.uint8)
    results = ME.utils.sparse_quantize(points, features, labels, return_index=True, return_inverse=True)
    assert {type(result) for result in results} == {np.ndarray}
    assert [result.tolist() for result in results[2:]] == [[1, -100, 3], [0, 1, 3], [0, 1, 0, 2, 1]]
    assert list(map(type, ME.utils.sparse_quantize(points, features))) == [torch.Tensor, np.ndarray]
    assert ME.utils.sparse_quantize(points, labels=labels, return_maps_only=True).tolist() == [0, 1, 3]
    as_tensors = ME.utils.sparse_quantize(torch.tensor(points), None, torch.tensor(labels).long(), 255)
    assert as_tensors[1].tolist() == [1, 255, 3]
    assert ME.utils.sparse_quantize(points, labels=labels < 3)[1].tolist() == [1, -100, 0]
    assert ME.utils.fnv_hash_vec(np.array([[ord("a")]])).tolist() == [0xAF63BD4C8601B7BE]  # The published FNV-1 value.
    assert ME.utils.ravel_hash_vec(np.array([[1, -1], [0, 1], [1, 1]])).tolist() == [3, 2, 5]


def test_collation(ME):
    items = [
        (np.array([[-0.5], [1]]), np.ones((2, 3)), np.array([7])),
        (torch.ones(1, 1), torch.ones(1, 3), np.array(8)),
    ]
    coordinates, features, labels = ME.utils.batch_sparse_collate(items)
    assert (coordinates.tolist(), features.shape, labels.tolist()) == ([[0, -1], [0, 1], [1, 1]], (3, 3), [7, 8])
    assert ME.utils.batched_coordinates([items[0][0]], dtype=torch.float32).tolist() == [[0, -0.5], [0, 1]]
    with pytest.warns(UserWarning, match="leaves clouds out"):
        assert len(ME.utils.SparseCollation(2)(items)[0]) == 2
    with pytest.raises(ValueError, match=r"feats must have the rows of coords, \[2\], got \[1\]"):
        ME.utils.sparse_collate([items[0][0]], [items[1][1]])


def test_whole_models_unpickle_from_bare_module_names(ME):
    """The stream has the original's form: no attribute of ours, and enumerations that are made empty and then set."""

    class OriginalPickler(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, ME.RegionType):
                return copyreg.__newobj__, (ME.RegionType,), int(value)
            if isinstance(value, torch.nn.Module):
                ours = ("window", "expand", "transposed", "reduction")
                return copyreg.__newobj__, (type(value),), {k: v for k, v in vars(value).items() if k not in ours}
            return NotImplemented

    cross = ME.KernelGenerator(3, 2, region_type=ME.RegionType.HYPER_CROSS, dimension=1)
    model = torch.nn.Sequential(
        ME.MinkowskiConvolution(1, 2, kernel_generator=cross, dimension=1),
        ME.MinkowskiELU(),
        ME.MinkowskiMaxPooling(3, dimension=1),
        ME.MinkowskiGenerativeConvolutionTranspose(2, 1, 3, 2, dimension=1),
    )
    stream = io.BytesIO()
    OriginalPickler(stream, 2).dump(model)
    bare = stream.getvalue().replace(b"MinkowskiEngine._enums", b"MinkowskiEngineBackend._C")
    for content in (bare.replace(b"cMinkowskiEngine.", b"c"), pickle.dumps(model)):
        results = [network(tensor(ME, [[0, 1], [0, 4]], [1, 2])) for network in (model, pickle.loads(content))]
        assert by_coordinate(results[0]) == by_coordinate(results[1])


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64, np.int32])
@pytest.mark.parametrize("size", [0.1, [0.05, 0.1], (3, 7), np.float32([0.05, 0.1]), np.float64(0.1)])
def test_quantize_divides_as_the_points_own_library_does(ME, kind, size):
    points = (np.arange(-300, 300)[:, None] * ([1, 3] if kind == np.int32 else [0.01, 0.05])).astype(kind)
    as_tensor = torch.from_numpy(points)
    divisor = torch.Tensor(list(size)) if np.ndim(size) else size
    for given, expected in [
        (points, np.floor(points / (np.array(size) if np.ndim(size) else size))),
        (as_tensor, (as_tensor / divisor).double().floor()),
    ]:
        cells, inverse = ME.utils.sparse_quantize(given, return_inverse=True, quantization_size=size)
        assert cells[inverse].tolist() == expected.tolist()


def test_quantize_takes_a_column_of_labels_and_refuses_bad_sizes(ME):
    points, labels = np.float32([[0.1, 0], [0.2, 0], [1.5, 0], [1.6, 0]]), np.int32([[4], [5], [7], [7]])
    assert ME.utils.sparse_quantize(points, labels=labels, ignore_label=255)[1].tolist() == [255, 7]
    parts = ME.utils.quantization.quantize_label(points.astype(np.int32), labels[:, 0], 9)
    assert [part.tolist() for part in parts] == [[0, 2], [0, 0, 1, 1], [9, 7]]
    for size in (0, [1, -1], [1, 1, 1], np.inf):
        with pytest.raises(ValueError, match="quantization_size must be one positive, finite number or 2"):
            ME.utils.sparse_quantize(points, quantization_size=size)


def test_a_global_tensor_may_be_made_by_hand(ME, device):
    x = tensor(ME, [[0, 1], [1, 2], [0, 3]], [1, 2, 3], device=device)
    shared = {"coordinate_manager": x.coordinate_manager, "device": device}
    pooled = ME.MinkowskiGlobalAvgPooling()(x)
    for stride in (0, 1, 4):
        code = tensor(ME, [[1, 0], [0, 8]], [20, 10], tensor_stride=stride, **shared)
        assert ME.MinkowskiBroadcastAddition()(x, code).F[:, 0].tolist() == [11, 22, 13]
    copy = ME.SparseTensor(pooled.F, pooled.C, tensor_stride=pooled.tensor_stride)
    assert (by_coordinate(copy), copy.tensor_stride) == ({(0, 0): [2], (1, 0): [2]}, [0])


def test_a_region_may_be_an_integer(ME):
    x = tensor(ME, [[0, 0, 0], [0, 2, 0], [0, 2, 2]], [1, 2, 3], tensor_stride=2)
    manager, key = x.coordinate_manager, x.coordinate_map_key
    goal = manager.stride(manager.insert_and_map(torch.IntTensor([[0, 3, 3], [0, 3, 1]]), string_id="goal")[0], 2)
    for region in range(3):
        assert manager.kernel_map(key, goal, kernel_size=1, region_type=region)[0].tolist() == [[2, 1], [0, 1]]
    assert len(manager.kernel_map(key, key, region_type=1)) == 5
    assert ME.get_kernel_volume(ME.RegionType.HYPER_CROSS, [3, 5], None, None, 2) == 7


def test_hand_written_layers_get_their_output_keys(ME):
    key_for = importlib.import_module("MinkowskiEngine.MinkowskiSparseTensor")._get_coordinate_map_key
    x = tensor(ME, [[0, 0], [0, 2]], [1, 10], tensor_stride=2)
    manager, weight = x.coordinate_manager, torch.tensor([1.0, 2]).view(2, 1, 1)
    generator = ME.KernelGenerator(2, 2, expand_coordinates=True, dimension=1)
    for coordinates, expected in [(None, [1, 2, 10, 15]), (None, [1, 2, 10, 15]), (torch.IntTensor([[0, 1]]), [2])]:
        key = key_for(x, coordinates)
        features = ME.MinkowskiConvolutionTransposeFunction.apply(
            x.F, weight, generator, None, x.coordinate_map_key, key, manager
        )
        y = ME.SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)
        assert ME.MinkowskiFunctional._wrap_tensor(y, y.F.clamp(max=15)).F[:, 0].tolist() == expected
    assert key_for(x, y) == y.coordinate_map_key


def test_the_managers_fields(ME):
    manager, points = ME.CoordinateManager(D=1), torch.tensor([[0, 3.25], [0, 0.5], [0, 3.75]])
    key = manager.insert_field(points, [1])
    assert torch.equal(manager.get_coordinate_field(key), points)
    assert not manager.field_to_sparse_keys(key)
    cells, maps = manager.field_to_sparse_insert_and_map(key, [2])
    assert manager.get_coordinates(cells).tolist() == [[0, 2], [0, 0]]
    for rows in (maps, manager.get_field_to_sparse_map(key, cells)):
        assert [item.tolist() for item in rows] == [[0, 1], [0, 1, 0]]
    assert manager.exists_field_to_sparse(key, cells)
    field = ME.TensorField(torch.tensor([[1.0], [2], [5]]), coordinate_field_map_key=key, coordinate_manager=manager)
    assert field.sparse().F[:, 0].tolist() == [3, 2]


@pytest.mark.parametrize("first_look", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_fields_coordinates_keep_their_gradient(ME, device, first_look):
    points = torch.tensor([[0, 0.25], [0, 2.5]], dtype=torch.float64, requires_grad=True)
    field = ME.TensorField(torch.ones(2, 1), points, device=device)
    with first_look():
        assert field.C.dtype == torch.float32
    for coordinates in (field.C, field.sparse().slice(field).C, torch.cat(field.decomposed_coordinates)):
        gradient = torch.autograd.grad(coordinates[:, -1].square().sum(), points, retain_graph=True)[0]
        assert gradient.tolist() == [[0, 0.5], [0, 5]]


def test_spmm_average_gives_its_matrix(ME):
    result, index, values = ME.spmm_average(torch.tensor([2, 0, 2]), torch.tensor([0, 1, 1]), [3, 2], torch.eye(2))
    assert result.tolist() == [[0, 1], [0, 0], [0.5, 0.5]]
    assert (index.tolist(), values.tolist()) == ([[0, 2, 2], [1, 0, 1]], [1, 0.5, 0.5])


def test_base_classes_and_blocks_take_the_originals_arguments(ME, x):
    base = importlib.import_module("MinkowskiEngine.MinkowskiConvolution").MinkowskiConvolutionBase
    layers = [base(2, 3, 2, 2, is_transpose=True, dimension=2)]
    layers.append(ME.MinkowskiConvolutionTranspose(2, 3, 2, 2, dimension=2))
    layers[0].load_state_dict(layers[1].state_dict())
    coarse = ME.MinkowskiAvgPooling(2, 2, dimension=2)(x)
    assert_close(*(layer.to(x.F)(coarse).F for layer in layers))
    blocks = importlib.import_module("MinkowskiEngine.modules.senet_block")
    block = blocks.SEBottleneck(32, 8, 1, 1, None, 2, 4)
    assert (block.conv2.dimension, block.se.fc[0].linear.out_features) == (2, 8)
    ME.MinkowskiChannelwiseConvolution(2, 3, dimension=3).reset_parameters(is_transpose=True)
    ME.set_gpu_allocator(backend=ME.GPUMemoryAllocatorType.PYTORCH)


def test_summary(ME, capsys):
    model = torch.nn.Sequential(ME.MinkowskiConvolution(1, 4, 2, 2, dimension=1), ME.MinkowskiLinear(4, 3))
    model[0].requires_grad_(False)
    assert ME.utils.summary(model, tensor(ME, [[0, 0], [0, 1]], [1, 2])) == (23, 15)
    assert capsys.readouterr().out.splitlines()[1].split() == ["MinkowskiConvolution", "[1,", "4]", "[2]", "8", "0%"]
    assert not model[0]._forward_hooks
