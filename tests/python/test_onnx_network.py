"""A recorded sparse network is one ONNX node, which fatops' library runs in ONNX Runtime."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from onnx_models import Calling, library_or_skip, onnx, run, session_of

import fatops.onnx
from fatops import dropin, sparse

LIBRARY = library_or_skip()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def cloud(points, items=1):
    cells = [torch.randint(8, (points, 3)) for _ in range(items)]
    return torch.randn(points * items, 3), sparse.batch_coordinates(cells)


@pytest.fixture(scope="module")
def network():
    """Its results are a row for each point, a map with more rows than there are points, and a dense array."""
    down = sparse.Convolution(3, 4, 2, stride=2).eval()
    grow = sparse.Convolution(4, 2, 2, stride=2, transposed=True, expand=True).eval()

    def model(features, coordinates):
        x = sparse.SparseTensor(features, coordinates)
        coarse = down(x)
        return coarse.slice(x).features[:, 1:3], grow(coarse), coarse.to_dense((4, 4, 4, 4, 4))

    return sparse.record(model, *cloud(60))


def exported(path, model, example, dynamo=False, export=fatops.onnx.export):
    if dynamo:
        shapes = ({0: torch.export.Dim.DYNAMIC},) * 2
        options = {"dynamic_shapes": (shapes,) if isinstance(model, Calling) else shapes, "verbose": False}
    else:
        options = {"dynamic_axes": {"input0": {0: "points"}, "input1": {0: "points"}}}
    export(model, example, path, input_names=["input0", "input1"], dynamo=dynamo, **options)
    return onnx.load(str(path))


def flat(network, features, coordinates):
    scores, grown, grid = network(features, coordinates)
    return [scores, grown.features, grown.coordinates, grid]


@each_exporter
def test_a_network_is_one_node_that_runs_on_other_clouds(network, tmp_path, dynamo):
    model = exported(tmp_path / "model.onnx", network, cloud(30), dynamo)
    onnx.checker.check_model(model, full_check=True)
    (node,) = [node for node in model.graph.node if node.op_type != "Identity"]
    assert (node.domain, node.op_type, len(node.output)) == ("ai.fatops", "SparseNetwork", 6)
    network.save(tmp_path / "network")
    assert node.attribute[0].t.raw_data == (tmp_path / "network").read_bytes()
    for operands in (cloud(70), cloud(0), cloud(20, items=3)):
        torch.testing.assert_close(run(model, operands, LIBRARY), flat(network, *operands), rtol=0, atol=0)


@each_exporter
def test_the_rows_of_a_result_stay_unknown_to_the_nodes_after_it(network, tmp_path, dynamo):
    def head(features):
        return fatops.bias_act(features, act="relu").sum(0) / features.shape[0]

    def model(features, coordinates):
        _, (grown, _), _ = network(2 * features, coordinates)
        return head(grown)

    path, options = tmp_path / "model.onnx", {"input_names": ["input0", "input1"], "verbose": False}
    fatops.onnx.export(Calling(model).eval(), cloud(30), path, dynamo=dynamo, **options)
    features, coordinates = cloud(30)
    expected = head(network(2 * features, coordinates // 4)[1].features)
    torch.testing.assert_close(run(onnx.load(str(path)), (features, coordinates // 4), LIBRARY), [expected])


def test_threads_share_a_session(network, tmp_path):
    session = session_of(exported(tmp_path / "model.onnx", network, cloud(30)), LIBRARY)
    clouds = [cloud(points) for points in range(10, 90, 10)]
    with ThreadPoolExecutor(4) as pool:
        feeds = ({"input0": features.numpy(), "input1": cells.numpy()} for features, cells in clouds)
        for operands, results in zip(clouds, pool.map(lambda feed: session.run(None, feed), feeds)):
            assert torch.equal(torch.from_numpy(results[1]), flat(network, *operands)[1])


def test_a_model_with_the_batch_index_last_in_fp16(tmp_path):
    dropin.enable()
    try:
        layer = importlib.import_module("torchsparse.nn").Conv3d(3, 4, 3).eval()
        features, cells = torch.randn(27, 3), torch.ones(1, 3, 3, 3).nonzero().int().roll(-1, 1)
        network = sparse.record(layer, features, cells, dtype=torch.float16)
        model = exported(tmp_path / "model.onnx", network, (features, cells))
        expected = network(features[5:], cells[5:])
    finally:
        dropin.disable()
    results = run(model, (features[5:], cells[5:]), LIBRARY)
    torch.testing.assert_close(results, [expected.feats, expected.coords], rtol=0, atol=0)


def test_plain_export_says_what_to_call(network, tmp_path):
    with pytest.raises(NotImplementedError, match=r"export it with fatops\.onnx\.export"):
        exported(tmp_path / "model.onnx", Calling(network), cloud(30), export=torch.onnx.export)


def test_bad_nodes_and_inputs_get_clear_errors(network, tmp_path):
    model = exported(tmp_path / "model.onnx", network, cloud(30))
    features, coordinates = cloud(30)
    with pytest.raises(Exception, match="outside"):
        run(model, (features, coordinates + 100), LIBRARY)
    (node,) = [node for node in model.graph.node if node.domain]
    node.output.append("another")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("another", onnx.TensorProto.FLOAT, None))
    with pytest.raises(Exception, match="must have 6 outputs, got 7"):
        run(model, (features, coordinates), LIBRARY)
    node.attribute[0].t.raw_data = bytes(len(node.attribute[0].t.raw_data))
    with pytest.raises(Exception, match="header"):
        session_of(model, LIBRARY)
    del node.attribute[:]
    with pytest.raises(Exception, match="must have the attribute network"):
        session_of(model, LIBRARY)
