"""The wheel's libtorch library: its operators are Python's, and exported models run on them."""

import os
import re
import sys

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fatops._backends.description import DEFINITIONS

# In a process that has not imported fatops, whose own registration would take the names.
REPLAY = """
import sys, torch
torch.ops.load_library(sys.argv[2])
def replay(name, arguments):
    overload = getattr(torch.ops.fatops, name).default
    try:
        return str(overload._schema), overload(*arguments)
    except RuntimeError as error:
        return str(overload._schema), str(error)
torch.save([replay(*call) for call in torch.load(sys.argv[1])], sys.argv[1])
"""


@pytest.fixture(scope="module")
def folder(build_example, wheel_folder):
    places = [f"-Dfatops_DIR={wheel_folder('--cmake-dir')}", f"-DTorch_ROOT={torch.utils.cmake_prefix_path}"]
    return build_example("libtorch", *places)


@pytest.fixture
def replay(site, output_of, tmp_path):
    """Gives the schema, and the result or the error, of each (name, arguments) under the library's registration."""

    def run(calls):
        torch.save(calls, tmp_path / "calls.pt")
        output_of(sys.executable, "-c", REPLAY, tmp_path / "calls.pt", site / "fatops" / "libfatops_torch.so")
        return torch.load(tmp_path / "calls.pt")

    return run


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, overload, types, arguments=(), options=None):
        if overload.namespace == "fatops":
            self.calls.append((overload._opname, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)))
        return overload(*arguments, **(options or {}))


def test_every_operator_has_pythons_schema_and_results(replay, root, monkeypatch):
    monkeypatch.syspath_prepend(root / "tests" / "python")
    from samples import run_every_operator

    with Recorder() as recorder:
        run_every_operator("cpu")
    assert {name for name, _ in recorder.calls} == {name for name, op in DEFINITIONS.items() if op.overload}
    for (name, arguments), (schema, result) in zip(recorder.calls, replay(recorder.calls)):
        overload = DEFINITIONS[name].overload
        assert schema == str(overload._schema)
        torch.testing.assert_close(result, overload(*arguments), rtol=0, atol=0, check_stride=True)


def test_a_result_is_cut_to_the_rows_that_were_written(replay):
    points = torch.tensor([[0, 5], [0, 5], [0, 7]])
    ((_, (rows, *_)),) = replay([("build_coordinate_map", (points, None, None, None, None))])
    assert rows.tolist() == [[0, 5], [0, 7]]


def test_errors_name_the_argument(replay):
    x = torch.ones(2, 3)
    mistakes = {
        "act must be one of linear, ": (x, None, 1, "gelu"),
        "b must have shape [3]": (x, torch.ones(2), 1, "relu"),
        "x must be floating-point, int32, int64 or uint8, got ScalarType 11": (x.bool(), None, 1, "relu"),
    }
    outcomes = replay([("bias_act", (*arguments, 0.2, None, None)) for arguments in mistakes.values()])
    for expected, (_, message) in zip(mistakes, outcomes):
        assert expected in message


def test_a_gradient_is_refused_and_never_left_out(replay):
    x, boxes = torch.ones(2, 3), torch.rand(1, 2, 7, requires_grad=True)
    (_, message), (_, owners) = replay(
        [
            ("bias_act", (x, torch.ones(3, requires_grad=True), 1, "relu", 0.2, None, None)),
            ("points_in_boxes_mask", (x[None], boxes, *DEFINITIONS["points_in_boxes_mask"].normalised(())[2:])),
        ]
    )
    assert "b requires a gradient, which fatops::bias_act cannot give" in message
    assert not owners.is_floating_point()


def test_loading_it_beside_pythons_operators_leaves_them_working(site, wheel_environment, output_of):
    code = (
        "import sys, torch, fatops; x = torch.ones(1, 1, requires_grad=True); fatops.bias_act(x);"
        "torch.ops.load_library(sys.argv[1]);"
        "print(torch.ops.fatops.bias_act(x, None, 1, 'relu', 0.2, None, None).requires_grad)"
    )
    library = site / "fatops" / "libfatops_torch.so"
    assert output_of(sys.executable, "-c", code, library, env=wheel_environment) == "True\n"


def test_our_declarations_of_the_stable_interface_are_pytorchs(root, output_of):
    """Two declarations of a C function do not compile together unless they agree."""
    header = root / "adapters" / "libtorch" / "stable_abi.h"
    uses = [f"using {name}_type = decltype({name});" for name in re.findall(r"^\w+ (\w+)\(", header.read_text(), re.M)]
    assert len(uses) > 30
    lines = ["#include <torch/csrc/stable/c/shim.h>", *uses, f'#include "{header}"']
    flags = [f"-isystem{folder}" for folder in cpp_extension.include_paths()]
    flags += ["-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000", "-std=c++17", "-fsyntax-only"]
    assert output_of(os.environ["CXX"], *flags, "-xc++", "-", input="\n".join(lines)) == ""


def test_exported_models_give_the_same_results_with_no_python(folder, wheel_environment, root, output_of):
    output_of(sys.executable, root / "examples" / "libtorch" / "export.py", folder, env=wheel_environment)
    models = ["attention.pt2", "style.pt2", "sparse.pt2", "warp.pt2"]
    printed = output_of(folder / "run_models", *models, cwd=folder)
    assert re.findall(r"^ok +error \S+ +(\S+)$", printed, re.MULTILINE) == models
    assert "libpython" not in output_of("ldd", folder / "run_models")
