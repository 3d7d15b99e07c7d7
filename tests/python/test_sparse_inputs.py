"""Wrong, extreme and hostile inputs to the maps, fatops.sparse and the MinkowskiEngine drop-in."""

from math import inf, nan

import numpy as np
import pytest
import torch
from minkowski import by_coordinate, engine  # noqa: F401
from torch import tensor, zeros

import fatops
from fatops import sparse
from fatops.sparse import RowLinks, SparseTensor, TensorField, Window, functional

pytestmark = pytest.mark.usefixtures("poisoned")

TOP, BOTTOM = 2**31 - 1, -(2**31)
COORDINATES = torch.IntTensor([[0, 0, 0], [0, 1, 0], [1, 4, 2]])
FEATURES = torch.arange(6.0).view(3, 2)


def assert_refused(table):
    for call, error, message in table:
        with pytest.raises(error, match=message):
            call()


def field(points, device="cpu"):
    return TensorField(tensor([[1.0], [2], [6]], device=device), tensor(points, device=device))


def test_wrong_types_ranks_and_devices():
    x, weight, cube, point = SparseTensor(FEATURES, COORDINATES), zeros(9, 2, 4), Window(2), Window(2, 1)
    labels, links = x.to(torch.int64), RowLinks(COORDINATES, 5)
    table = [
        (lambda: SparseTensor(FEATURES, COORDINATES * 1j), ValueError, "coordinates must be integers or real"),
        (lambda: TensorField(FEATURES, COORDINATES * 1j), ValueError, "points must be integers or real"),
        (lambda: SparseTensor(FEATURES.to_sparse(), COORDINATES), ValueError, "features must be a dense tensor"),
        (lambda: SparseTensor(FEATURES, COORDINATES, manager=3), TypeError, "must be a CoordinateManager, got int"),
        (lambda: SparseTensor(FEATURES, COORDINATES, reduction=[]), ValueError, "reduction must be one of"),
        (lambda: x.manager.insert(COORDINATES, name=5), TypeError, "name must be a string, got 5"),
        (lambda: x.manager[x.key].corners(COORDINATES, None), TypeError, "dtype must be a floating-point type"),
        (lambda: x.to_dense(5), ValueError, r"shape must be \[B, C\] and 2 more sizes, got 5"),
        (lambda: functional.convolve(x, weight.numpy(), None, cube), TypeError, "weight must be a PyTorch tensor"),
        (lambda: functional.convolve(x, weight, None, 3), TypeError, "window must be a Window, got int"),
        (lambda: functional.convolve(x, weight, zeros(2, 2), cube), ValueError, r"bias must have shape \[4\] or"),
        (lambda: functional.convolve(x, weight[0], zeros(3, 1), point), ValueError, r"bias must .* got \[3, 1\]"),
        (lambda: functional.convolve(x, weight[0].to("meta"), None, point), ValueError, "weight must be on cpu"),
        (lambda: functional.convolve(labels, weight[0], None, point), ValueError, "features must be float16, "),
        (lambda: functional.convolve(labels, weight, None, cube), ValueError, "features must be float16, "),
        (lambda: functional.convolve_channelwise(x, zeros(9, 2), FEATURES, cube), ValueError, "bias must have shape"),
        (lambda: functional.convolve_channelwise(x, zeros(()), None, cube), ValueError, "weight must have shape"),
        (lambda: functional.instance_norm(x, zeros(2, 2)), ValueError, "weight must have shape"),
        (lambda: functional.instance_norm(x, None, FEATURES), ValueError, "bias must have shape"),
        (lambda: functional.instance_norm(labels), ValueError, "features must be float16, "),
        (lambda: functional.pool(x, 3), TypeError, "window must be a Window, got int"),
        (lambda: sparse.from_dense(zeros(3)), ValueError, "must have a batch, a channel and a spatial axis"),
        (lambda: sparse.quantize(np.array([["a"]])), TypeError, "points must have a dtype that PyTorch has"),
        (lambda: sparse.batch_coordinates([FEATURES], np.int32), ValueError, "dtype must be torch.int32 or"),
        (lambda: sparse.batch_coordinates(None), TypeError, "clouds must be a list"),
        (lambda: links.copy(labels.features), ValueError, r"features must have shape \[5, C\], got \[3, 2\]"),
    ]
    assert_refused(table)


def test_sizes_and_values_beyond_the_limits():
    one, far = zeros(1, 1), SparseTensor(zeros(1, 1), torch.full((1, 3), TOP))
    table = [
        (lambda: fatops.CoordinateMap(one.int().expand(2**28, 2**20)), ValueError, "from 1 to 1023 spatial ones"),
        (lambda: fatops.CoordinateMap(one.int().expand(2**30, 4)), ValueError, "number of points must be between"),
        (lambda: fatops.kernel_offsets(2**20 - 1, 1023, "cross"), ValueError, "at most 1048576 offsets"),
        (lambda: TensorField(one, zeros(1, 21)).splat(), ValueError, "interpolation must be between 1 and 16"),
        (far.to_dense, ValueError, r"at most 2\^48 elements"),
        (far.batch_rows, ValueError, f"at most 1048576 items empty .* up to {TOP}"),
        (lambda: sparse.batch_coordinates([one] * 258, torch.bfloat16), ValueError, "every batch index exactly"),
        # PyTorch has uint64 from 2.3 on.
        (lambda: sparse.quantize(np.array([[2**64 - 1]], np.uint64)), (ValueError, TypeError), "fit int32|uint64"),
    ]
    assert_refused(table)


@pytest.mark.parametrize("stray", [nan, inf, -1e20, 2**32])
def test_a_fields_stray_values(device, stray):
    with pytest.raises(ValueError, match="batch indices must be finite and fit int32"):
        functional.global_pool(field([[stray, 0], [0, 1], [0, 2]], device))
    lost = field([[0, stray], [0, 1], [0, 2]], device)
    assert functional.global_pool(lost).features.tolist() == [[3]]
    for make in (lost.voxelize, lost.splat):
        with pytest.raises(ValueError, match=r"fit int32.* row 0"):
            make()


def test_a_fractional_batch_index_loses_no_point(device):
    points = field([[0.9, 0], [0.5, 1], [-0.2, 2]], device)
    assert by_coordinate(points.voxelize()) == {(1, 0): [1], (0, 1): [2], (0, 2): [6]}
    assert points.splat().features.sum() == 9
    assert functional.global_pool(points, "sum").features.tolist() == [[8], [1]]


def test_unusual_inputs_get_the_right_answer(device):
    x = SparseTensor(FEATURES.to(device), COORDINATES.to(device, torch.int16))
    rows, coarse = x.manager[x.key], fatops.CoordinateMap(x.coordinates, TOP)
    absent = RowLinks(torch.IntTensor([[7], [-3], [1]]).to(device), 3)
    for got, expected in [
        (x.sample(x.coordinates.to(torch.uint8)), FEATURES.tolist()),
        (rows.pruned(x.coordinates[:, 0] > 0).coordinates, [[1, 4, 2]]),
        (fatops.CoordinateMap.of_points(tensor([[1j, 2j]], device=device).conj().imag).coordinates, [[-1, -2]]),
        (fatops.KernelMap(coarse, dilation=TOP, offsets=[[TOP, 0], [0, 0]]).neighbors, [[-1, 0], [-1, 1], [-1, 2]]),
        (absent.copy(x.features.long()), [[0, 0], [0, 0], [2, 3]]),
        (RowLinks.of_index(tensor([2**32 + 1, 1], device=device), 3).gather(x.features), [[0, 0], [2, 3]]),
        (RowLinks.of_index(tensor([nan, inf, 1], device=device), 3).gather(x.features), [[0, 0], [0, 0], [2, 3]]),
        (sparse.quantize(np.array([[1.5, -2]], ">f4")).coordinates, [[1, -2]]),
    ]:
        assert got.tolist() == expected


def test_the_drop_in_refuses_by_name(ME):
    x, utils, index = ME.SparseTensor(FEATURES, COORDINATES), ME.utils, tensor([0])
    both, labels = [COORDINATES] * 2, zeros(3).int()
    table = [
        (lambda: ME.SparseTensor(FEATURES, COORDINATES, quantization_mode=[]), ValueError, "mode must be one of"),
        (lambda: ME.TensorField(FEATURES, COORDINATES * 1j), ValueError, "coordinates must be integers or real"),
        (lambda: x.features_at(1.0), TypeError, "batch_index must be an integer"),
        (lambda: x.sparse(tensor([2**32, 0])), ValueError, "min_coords must be between"),
        (lambda: x.sparse(0, tensor([1, 2, 3])), ValueError, "max_coords must be an integer or 2 of them"),
        (lambda: x.coordinate_manager.union_map([x.coordinate_map_key], None), TypeError, "out_key must be a"),
        (ME.MinkowskiUnion(), ValueError, "at least one tensor"),
        (lambda: ME.to_sparse(np.ones((1, 1, 1))), TypeError, "must be a PyTorch tensor, got ndarray"),
        (lambda: ME.to_sparse_all(zeros(3)), ValueError, "must have a batch, a channel and a spatial axis"),
        (lambda: ME.dense_coordinates([1, 1, 2.5]), TypeError, "shape must be an integer, got 2.5"),
        (lambda: ME.dense_coordinates([2**20] * 5), ValueError, r"at most 2\^48 elements"),
        (
            lambda: ME.spmm(index, zeros(1) + 0.5, zeros(1), [1, 3], FEATURES),
            ValueError,
            "input indices must be integers",
        ),
        (lambda: ME.spmm(index, index, zeros(2), [1, 3], FEATURES), ValueError, r"vals must have shape \[1\]"),
        (lambda: ME.spmm(index, index, zeros(1), [1.5, 3], FEATURES), TypeError, "rows must be an integer"),
        (lambda: utils.sparse_quantize(FEATURES, 3), TypeError, "features must be an array"),
        (lambda: utils.sparse_quantize(FEATURES, None, labels, 2**70), ValueError, "an integer that fits int64"),
        (lambda: utils.sparse_collate(both, [FEATURES, zeros(3, 5)]), ValueError, "feats must differ only in"),
        (lambda: utils.batch_sparse_collate([[*both, labels], both]), ValueError, r"got lengths \[2, 3\]"),
        (lambda: utils.fnv_hash_vec(np.array([[nan]])), ValueError, "arr must be finite and fit int64, got nan"),
        (lambda: utils.ravel_hash_vec(np.array([[0] * 3, [TOP] * 3])), ValueError, r"at most 2\^64 cells"),
    ]
    assert_refused(table)


def test_the_drop_ins_utilities_at_the_ends_of_their_ranges(ME):
    assert ME.utils.ravel_hash_vec(np.array([[BOTTOM], [TOP], [0]], np.int32)).tolist() == [0, 2**32 - 1, 2**31]
    assert ME.utils.ravel_hash_vec(np.zeros((0, 3))).shape == (0,)
    assert ME.utils.kaiming_normal_(zeros(0, 0, 3)).shape == (0, 0, 3)


@pytest.mark.parametrize("step", [[0, 0, 0], [2**16, 2**16, 0], [1, 0, 0]], ids=["equal", "lattice", "line"])
def test_hostile_coordinates_need_memory_in_proportion(device, step, allocations):
    model = torch.nn.Sequential(sparse.Convolution(2, 2), sparse.Convolution(2, 2, 2, 2), sparse.GlobalPooling())
    sizes = []
    for count in (3000, 30000):
        allocations.clear()
        coordinates = (torch.arange(count)[:, None] * tensor([0, *step])).to(device)
        x = SparseTensor(torch.ones(count, 2, device=device), coordinates, reduction="sum")
        model.to(device)(x).features.sum().backward()
        assert (len(x), x.features.sum()) == (count if any(step) else 1, 2 * count)
        sizes.append(sum(allocations))
    assert sizes[1] <= 12 * sizes[0]
