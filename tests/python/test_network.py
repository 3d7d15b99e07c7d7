"""A recorded network as a file, with a capacity, on streams and from several threads."""

import copy
import json
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from networks import UNet, assert_same_result, scan, stage, trained

from fatops import sparse


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return trained(UNet())


@pytest.fixture(scope="module")
def network(model):
    return sparse.record(model, *scan())


def with_metadata(contents, **changes):
    (length,) = struct.unpack_from("<Q", contents)
    header = json.loads(contents[8 : 8 + length])
    header["__metadata__"].update(changes)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + contents[8 + length :]


def test_a_saved_pickled_or_copied_network_gives_the_same_bits_on_any_device(model, network, device, tmp_path):
    network.save(tmp_path / "unet.safetensors")
    cloud = scan(500, 3, device=device)
    expected = network(*cloud)
    assert_same_result(expected.cpu(), model(*(part.cpu() for part in cloud)), 1e-5)
    loaded = sparse.Network.load(tmp_path / "unet.safetensors")
    for other in (loaded, pickle.loads(pickle.dumps(network)), copy.deepcopy(network)):
        assert torch.equal(other(*cloud), expected)


def test_a_damaged_file_is_refused(network, tmp_path):
    path = tmp_path / "network.safetensors"
    with pytest.raises(FileNotFoundError):
        sparse.Network.load(path)
    for contents, message in [
        (b"", "the file's size in bytes"),
        (b"not a network at all", "must be safetensors"),
        (network._contents[:-1], "bytes that its header describes"),
        (with_metadata(network._contents, version="2"), "format version 1, got '2'"),
        (with_metadata(network._contents, result='{"output": 1}'), "must describe the model's result"),
        (with_metadata(network._contents, result="[" * 100000), "must describe the model's result"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            sparse.Network.load(path)


def test_a_file_cannot_choose_what_is_called():
    contents = sparse.record(stage(4, 4).eval(), *scan())._contents
    layout = {
        "output": 0,
        "kind": "sparse",
        "tensor_stride": [1] * 3,
        "classes": [["builtins", "dict"], ["sys", "exit"]],
    }
    result = sparse.Network(with_metadata(contents, result=json.dumps(layout)))(*scan())
    assert (type(result), type(result.manager)) == (sparse.SparseTensor, sparse.CoordinateManager)


def test_any_form_of_input_gives_the_same_result(network, device):
    features, coordinates = scan(device=device)
    expected = network(features, coordinates)
    assert torch.equal(network(features.t().contiguous().t().requires_grad_(), coordinates.long()), expected)
    assert torch.equal(network(features.double(), coordinates.short().t().contiguous().t()), expected)
    with torch.inference_mode():
        assert torch.equal(network(features.clone(), coordinates.clone()), expected)


def test_wrong_input_is_named(network):
    features, coordinates = scan()
    with pytest.raises(TypeError, match="features must be a PyTorch tensor, got ndarray"):
        network(features.numpy(), coordinates)
    with pytest.raises(ValueError, match=r"features must have shape \[400, 4\], got \[400, 3\]"):
        network(features[:, :3], coordinates)
    with pytest.raises(ValueError, match="coordinates must be int32 or int64, got float32"):
        network(features, coordinates.float())
    with pytest.raises(ValueError, match="coordinates must fit int32"):
        network(features, coordinates.long() << 32)
    with pytest.raises(ValueError, match="capacity"):
        network.run_padded(features, coordinates, [1, 2, 3])
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError, match="while PyTorch traces"):
            torch.jit.trace(lambda given: network(given, coordinates), features)


def test_a_capacity_pads_and_reports_overflow(network, device):
    features, coordinates = scan(device=device)
    count = torch.tensor([300], dtype=torch.int32, device=device)
    rows = network.count_rows(features[:300], coordinates[:300])
    assert rows[0] == len(coordinates[:300].unique(dim=0))
    result, report = network.run_padded(features, coordinates, [rows[0] + 9, rows[1]], count)
    assert report.tolist() == [0, *rows]
    assert_same_result(result[:300], network(features[:300], coordinates[:300]), 1e-5)
    assert not result[300:].any()

    result, report = network.run_padded(features, coordinates, [rows[0], rows[1] - 1], count)
    assert report.tolist() == [1, *rows]
    assert result.isnan().all()


def test_a_captured_graph_serves_other_clouds(network, device):
    if device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    features, coordinates = scan(600, device=device)
    count = torch.tensor([600], dtype=torch.int32, device=device)
    network.run_padded(features, coordinates, 600, count)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="only with run_padded"):
            network(features, coordinates)
        result, report = network.run_padded(features, coordinates, 600, count)
    for points in (450, 0, 600):
        features[:points], coordinates[:points] = scan(points, 3, device=device)
        count.fill_(points)
        graph.replay()
        assert report[0] == 0
        assert_same_result(result[:points], network(features[:points], coordinates[:points]), 1e-5)


def test_eight_threads_share_a_network(network, device):
    clouds = [scan(300 + 50 * index, device=device) for index in range(8)]
    expected = [network(*cloud).cpu() for cloud in clouds]
    fresh = copy.copy(network)

    def run(cloud):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [fresh(*cloud).cpu() for _ in range(3)]

    with ThreadPoolExecutor(8) as pool:
        for results, wanted in zip(pool.map(run, clouds), expected):
            assert all(torch.equal(result, wanted) for result in results)
