"""examples/onnxruntime against the wheel."""

import re
import sys

import onnx


def test_a_detector_and_a_sparse_network_run_with_no_python(
    build_example, wheel_folder, wheel_environment, root, output_of
):
    folder = build_example("onnxruntime", f"-Dfatops_DIR={wheel_folder('--cmake-dir')}")
    output_of(sys.executable, root / "examples" / "onnxruntime" / "export.py", folder, env=wheel_environment)
    nodes = {"detector.onnx": {"deform_attn"}, "segmenter.onnx": {"SparseNetwork"}}
    for name, types in nodes.items():
        assert {node.op_type for node in onnx.load(folder / name).graph.node if node.domain} == types
    printed = output_of(folder / "run_onnx", *nodes, cwd=folder)
    assert re.findall(r"^ok +error \S+ +(\S+)$", printed, re.MULTILINE) == list(nodes)
    assert "libpython" not in output_of("ldd", folder / "run_onnx")
